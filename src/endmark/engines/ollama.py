"""Ollama, in two generations. The profile `ollama` is right only where both are.

Releases up to 0.24 run many architectures in their own Go runner, and never run a GGUF's chat template. Releases from
0.30 run all in llama-server, and may prefer that template to the manifest's. Those are known by their source only.
"""

import re
from dataclasses import replace
from enum import Flag, auto
from functools import partial

from endmark.contract.values import ChatPrefix, Kind, Known, Unknown
from endmark.engines.chat_templates import gguf_template
from endmark.engines.llama_cpp.profiles import read
from endmark.engines.llama_cpp.tokenization import SENTENCEPIECE_BY_MERGES
from endmark.engines.profile import EngineView, Profile
from endmark.formats.gguf import keys
from endmark.formats.gguf.key_patches import set_text
from endmark.formats.gguf.metadata import Metadata
from endmark.formats.loaded_model import GoTemplate, LoadedModel, OllamaSettings
from endmark.formats.template.chats import ONE_TURN, SEVERAL_TURNS, SYSTEM, WITH_SYSTEM
from endmark.formats.template.probes import QUESTION, Rendering
from endmark.models.architectures import GEMMA4

# `OllamaEngineRequired` in fs/ggml/ggml.go, without the encoders.
_GO_RUNNER = (
    *("deepseek2", "deepseekocr", "gemma3", "gemma3n", "gemma4", "glm4moelite", "glmocr", "gptoss", "gpt-oss"),
    *("laguna", "lfm2", "llama4", "mistral3", "mllama", "nemotron_h", "nemotron_h_moe", "olmo3", "qwen25vl"),
    *("qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen3next", "qwen3vl", "qwen3vlmoe"),
)
# That runner also stops on the EOT key of these architectures, or else on this id.
_DEFAULT_EOT = {"gemma3": 106, GEMMA4: 106}
# `tokenizerAddsBOS` in llm/llama_server.go: the starts of the architectures and `pre` values that always add BOS.
_ALWAYS_ADD_BOS = (GEMMA4, "lfm2")
# Its WordPiece for this architecture does not lowercase, from 0.13.1 on (model/models/nomicbert).
_NEVER_LOWERCASED = "nomic-bert"
_FIRST_LATER_RELEASE = (0, 30)
_USES_MODELFILE = (
    "Ollama up to 0.24 uses the Modelfile's TEMPLATE and never the GGUF's; check ollama:NAME after `ollama create`"
)
# `chatTemplateHasToolRoundTrip` and `goTemplateHasToolRoundTrip` in server/images.go.
_RESULT_IN_JINJA = re.compile(r"""tool_response|tool_results|ipython|(role['"]\]|message\.role) == ['"]tool['"]""")
_RESULT_IN_GO = ('eq .Role "tool"', "tool_response", "TOOL_RESULTS")


class _Releases(Flag):
    EARLY = auto()
    LATER = auto()
    ALL = EARLY | LATER


def _read(model: LoadedModel, kind: Kind, releases: _Releases) -> EngineView:
    metadata, manifest = model.metadata, model.manifest
    if releases is _Releases.ALL and manifest and _requires_a_later_release(manifest):
        releases = _Releases.LATER
    is_early = _Releases.EARLY in releases
    if metadata.architecture == GEMMA4:
        # Ollama's own files of Gemma 4 call their tokenizer "llama", which it corrects as it loads them.
        metadata = metadata.edited([set_text(keys.TOKENIZER_MODEL, SENTENCEPIECE_BY_MERGES)])
    view, vocabulary = read(replace(model, metadata=metadata), kind, is_server=False), metadata.vocabulary
    stops, prefix = view.applied.stops, view.applied.prefix
    ids = set(stops.ids)
    if is_early and metadata.architecture == _NEVER_LOWERCASED and (tokenizer := view.applied.tokenizer):
        view = view.updated({"tokenizer": replace(tokenizer, lowercases=False)})
    if metadata.architecture in _GO_RUNNER and metadata.has_sizes:
        # The files of Ollama's library have keys of their own, and every release fills in what those lack.
        of_llama_cpp = None if manifest else view.applied.known_or_assumed("hyperparameters")
        reason = "Ollama has keys and defaults of its own for this architecture"
        view = view.updated({"hyperparameters": Unknown(reason, assumed=of_llama_cpp)})
    if is_early and metadata.architecture in _GO_RUNNER:
        ids &= _go_runner_stops(metadata)  # A token counts only if it stops both runners.
        view, stops = view._replace(stop_list_key=keys.EOS_LIST), stops._replace(reads_only_eos_key=True)
        if manifest or metadata.values.get(keys.TOKENIZER_MODEL) != model.metadata.values.get(keys.TOKENIZER_MODEL):
            # The files in Ollama's library count on that tokenizer, whatever their keys say.
            reason = (
                "Ollama may run this architecture with a tokenizer of its own; to check the keys: --engine llama.cpp"
            )
            view = view.updated({"tokenizer": Unknown(reason)})
    # Ollama 0.24 matches `stop` parameters against the text of special tokens too.
    strings = tuple(filter(None, manifest.stop_strings)) if manifest else ()
    spelled = vocabulary.find_all(strings if is_early else ())
    by_string = frozenset(token for token in spelled if not vocabulary.is_plain_text(token)) - ids
    # Ollama strips a chat template's BOS only if it knows that the tokenizer adds one.
    names = (metadata.architecture, metadata.text(keys.PRE_TOKENIZER))
    strips = metadata.flag(keys.ADD_BOS) or any(name.startswith(_ALWAYS_ADD_BOS) for name in names)
    return view.updated(
        {
            "stop": stops._replace(ids=tuple(sorted(ids | by_string)), by_string=by_string, strings=strings),
            "prefix.chat": ChatPrefix(prefix, prefix if strips or _follows_manifest(model, _Releases.LATER) else ()),
            "pooling.refuses_chat": metadata.pooling_key in metadata.values,
            "template": _template(model, kind, prefix, releases),
        }
    )


def _requires_a_later_release(manifest: OllamaSettings) -> bool:
    return tuple(map(int, re.findall(r"[0-9]{1,9}", manifest.least_release))) >= _FIRST_LATER_RELEASE


def _follows_manifest(model: LoadedModel, releases: _Releases) -> bool:
    """Whether any of these releases sets the GGUF's template aside."""
    if (manifest := model.manifest) is None:
        return False
    if _Releases.EARLY in releases:
        return bool(manifest.has_renderer or manifest.template or model.own_rendering)
    own = model.metadata.text(keys.CHAT_TEMPLATE)
    return manifest.has_renderer or bool(manifest.template and not _prefers_jinja(own, manifest.template))


def _prefers_jinja(jinja: str, go: GoTemplate) -> bool:
    """`shouldPreferChatTemplate` counts what each of the two templates can do."""
    of_jinja = ["tools" in jinja or "tool_call" in jinja, "<think>" in jinja and "</think>" in jinja, False]
    of_go = [go.reads("Tools"), go.reads("Thinking"), go.reads("Suffix")]
    jinja_has_results = "tool_calls" in jinja and bool(_RESULT_IN_JINJA.search(jinja))
    go_has_results = go.reads("Tools") and go.reads("ToolCalls") and any(text in go.text for text in _RESULT_IN_GO)
    if sum(of_jinja) > sum(of_go):
        return jinja_has_results or not go_has_results
    return of_jinja == of_go and of_go[0] and jinja_has_results and not go_has_results


def _template(model: LoadedModel, kind: Kind, prefix: tuple[int, ...], releases: _Releases) -> Known | Unknown:
    manifest, follows_manifest = model.manifest, _follows_manifest(model, releases)
    value = gguf_template(model, _rendering(model, follows_manifest), prefix)
    rendered = value.assumed if isinstance(value, Unknown) else value
    assert rendered is not None
    if manifest is None and kind == "chat" and _Releases.EARLY in releases and isinstance(value, Known):
        return Unknown(_USES_MODELFILE, "ollama-template", value)
    if not (manifest and follows_manifest):
        return value
    may_be_own = _Releases.LATER in releases and not _follows_manifest(model, _Releases.LATER)
    known = Known(replace(rendered.value, is_from_manifest=True, may_be_own=may_be_own))
    if manifest.has_renderer:
        return Unknown("Ollama renders this model's chats with built-in code", assumed=known)
    if manifest.rendering and (failure := manifest.rendering.failure):
        return Unknown(f"the manifest's Go template could not be rendered: {failure}", "ollama-template", known)
    return known


def _rendering(model: LoadedModel, follows_manifest: bool) -> Rendering | None:
    manifest, own = model.manifest, model.own_rendering
    if manifest is None:
        return own
    if follows_manifest and not (manifest.template or manifest.has_renderer):
        return Rendering(chats={ONE_TURN: QUESTION})  # The default is `{{ .Prompt }}`.
    rendering = (manifest.rendering or Rendering()) if follows_manifest else own
    if not (rendering and manifest.system):
        return rendering
    # The manifest's system prompt goes before every chat that has none. That is its purpose, so it is a difference
    # only where it replaces the template's own default system prompt.
    chats = {name: text for name, text in rendering.chats.items() if name in (WITH_SYSTEM, SEVERAL_TURNS)}
    if own and WITH_SYSTEM in chats and _has_default_system(own):
        chats[ONE_TURN] = chats[WITH_SYSTEM].replace(SYSTEM, manifest.system)
    return Rendering(chats=chats)


def _has_default_system(rendering: Rendering) -> bool:
    alone, given = rendering.chats.get(ONE_TURN, ""), rendering.chats.get(WITH_SYSTEM, "").replace(SYSTEM, "")
    return len(alone) > len(given) > 0


def _go_runner_stops(metadata: Metadata) -> set[int | None]:
    default = _DEFAULT_EOT.get(metadata.architecture)
    end_of_turn = [metadata.token(keys.EOT) or default] if default else []
    return {metadata.token(keys.EOS), *metadata.integers(keys.EOS_LIST), *end_of_turn}


def _profile(name: str, releases: _Releases) -> Profile:
    return Profile(
        name=name,
        read=partial(_read, releases=releases),
        passes_on=lambda *_: (),  # Its own requests have text, and a call's arguments as an object.
        upgrade="use Ollama 0.30 or later",
        runs_manifests=True,
        only_if_chosen=releases is not _Releases.ALL,
    )


PROFILES = (
    _profile("ollama", _Releases.ALL),
    _profile("ollama@0.30", _Releases.LATER),
    _profile("ollama@0.24", _Releases.EARLY),
)
