"""A chat template's output as an engine gives it, with the real BOS and EOS in place of the placeholders."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from endmark.contract.template import Template
from endmark.contract.values import Known, Unknown
from endmark.formats.gguf import keys
from endmark.formats.hf.matching import MatchedSource
from endmark.formats.loaded_model import LoadedModel
from endmark.formats.template import probes
from endmark.formats.template.lenient import mishandled
from endmark.formats.template.probes import Rendering


def gguf_template(
    model: LoadedModel, rendering: Rendering | None, prefix: Iterable[int], unsupported: tuple[str, ...] = ()
) -> Known | Unknown:
    """`rendering` with the GGUF's tokens. The value is None if there is no template."""
    metadata, text = model.metadata, model.metadata.vocabulary.text
    # Where a key is absent, the engine's default is not what the template means to write. Another rule reports that.
    spellings = {}
    for placeholder, key, role in (probes.BOS, keys.BOS, "bos"), (probes.EOS, keys.EOS, "eos"):
        token, in_source = metadata.token(key), model.source.tokens.text_of(role) if model.source else None
        spellings[placeholder] = (in_source or placeholder) if token is None else text(token)
    bos = "".join(text(token) for token in prefix if token in metadata.vocabulary)
    template = _with_tokens(rendering, spellings, bos)
    return _value(template and replace(template, unsupported=unsupported), rendering)


def source_template(model: LoadedModel) -> Known | Unknown:
    assert model.matched_source is not None and model.source is not None
    tokens = model.source.tokens
    spellings = {probes.BOS: tokens.text_of("bos") or "", probes.EOS: tokens.text_of("eos") or ""}
    bos = "".join(token.text or "" for token in model.source.added_tokens.prefix or ())
    template = _with_tokens(model.source_rendering, spellings | _renamed_tokens(model.matched_source), bos)
    return _value(template, model.source_rendering)


def not_rendered(rendering: Rendering, assumed: Known) -> Unknown:
    return Unknown(f"a chat template could not be rendered: {rendering.failure}", "chat-template", assumed)


def _value(template: Template | None, rendering: Rendering | None) -> Known | Unknown:
    return not_rendered(rendering, Known(template)) if rendering and rendering.failure else Known(template)


def _renamed_tokens(matched: MatchedSource) -> dict[str, str]:
    """The GGUF's text for each special token that it holds under another name. The model gets the same id."""
    tokens, vocabulary = matched.source.tokens, matched.vocabulary
    special = (token for token, is_special in tokens.added.items() if is_special and token in vocabulary)
    return {tokens.texts[t]: vocabulary.text(t) for t in special if vocabulary.find(tokens.texts[t]) is None}


def _with_tokens(rendering: Rendering | None, spellings: Mapping[str, str], bos: str) -> Template | None:
    if rendering is None:
        return None
    chats = dict(rendering.chats)
    for old, new in spellings.items():
        chats = {name: text.replace(old, new) for name, text in chats.items()}
    return Template({**chats, **dict.fromkeys(rendering.refusals)}, frozenset(mishandled(rendering)), bos)
