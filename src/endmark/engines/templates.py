"""A template's output as an engine gives it, with its own BOS and EOS in place of the stand-ins."""

from collections.abc import Iterable, Mapping

from endmark.contract.template import Template
from endmark.formats.gguf import keys
from endmark.formats.hf.matching import MatchedSource
from endmark.formats.loaded_model import LoadedModel
from endmark.formats.template import probes
from endmark.formats.template.lenient import mishandled
from endmark.formats.template.probes import Rendering


def in_gguf(loaded: LoadedModel, rendering: Rendering | None, prefix: Iterable[int]) -> Template | None:
    metadata, text = loaded.metadata, loaded.metadata.vocabulary.text
    # A default id is no part of what a template means to write, but a key that is absent shows elsewhere.
    source = loaded.source.source.tokens if loaded.source else None
    spellings = {}
    for stand_in, key, role in (probes.BOS, keys.BOS, "bos"), (probes.EOS, keys.EOS, "eos"):
        token = metadata.token(key)
        spellings[stand_in] = ((source and source.text_of(role)) or stand_in) if token is None else text(token)
    return _spelled(rendering, spellings, "".join(text(token) for token in prefix if token in metadata.vocabulary))


def in_source(loaded: LoadedModel) -> Template | None:
    if (matched := loaded.source) is None:
        return None
    tokens = matched.source.tokens
    spellings = {probes.BOS: tokens.text_of("bos") or "", probes.EOS: tokens.text_of("eos") or ""}
    start = "".join(token.text or "" for token in matched.source.wrapping.prefix or ())
    return _spelled(loaded.source_rendering, spellings | _renamed(matched), start)


def _renamed(matched: MatchedSource) -> dict[str, str]:
    """The GGUF's text for each marker that it holds under another name. The model gets the same id."""
    tokens, vocabulary = matched.source.tokens, matched.vocabulary
    special = (token for token, is_special in tokens.added.items() if is_special and token in vocabulary)
    return {tokens.texts[t]: vocabulary.text(t) for t in special if vocabulary.find(tokens.texts[t]) is None}


def _spelled(rendering: Rendering | None, spellings: Mapping[str, str], start: str) -> Template | None:
    if rendering is None:
        return None
    chats = dict(rendering.chats)
    for old, new in spellings.items():
        chats = {name: text.replace(old, new) for name, text in chats.items()}
    return Template({**chats, **dict.fromkeys(rendering.refusals)}, frozenset(mishandled(rendering)), start)
