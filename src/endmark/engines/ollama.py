"""Ollama. Up to 0.24 it runs many architectures in its own Go runner; later releases run all in llama-server."""

from dataclasses import replace

from endmark.contract.values import ChatPrefix, Kind, Known, Unknown
from endmark.engines.chat_templates import gguf_template
from endmark.engines.llama_cpp.profiles import read
from endmark.engines.llama_cpp.tokenization import SENTENCEPIECE_BY_MERGES
from endmark.engines.profile import EngineView, Profile
from endmark.formats.gguf import keys
from endmark.formats.gguf.key_patches import set_text
from endmark.formats.gguf.metadata import Metadata
from endmark.formats.loaded_model import LoadedModel
from endmark.formats.template.chats import ONE_TURN, SEVERAL_TURNS, SYSTEM, WITH_SYSTEM
from endmark.formats.template.probes import Rendering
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


def _read(model: LoadedModel, kind: Kind) -> EngineView:
    metadata, manifest = model.metadata, model.manifest
    if metadata.architecture == GEMMA4:
        # Ollama's own files of Gemma 4 call their tokenizer "llama", which it corrects as it loads them.
        metadata = metadata.edited([set_text(keys.TOKENIZER_MODEL, SENTENCEPIECE_BY_MERGES)])
    view, vocabulary = read(replace(model, metadata=metadata), kind, is_server=False), metadata.vocabulary
    stops, prefix = view.applied.stops, view.applied.prefix
    ids = set(stops.ids)
    if metadata.architecture in _GO_RUNNER:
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
    by_string = frozenset(token for token in vocabulary.find_all(strings) if not vocabulary.is_plain_text(token)) - ids
    # Ollama strips a chat template's BOS only if it knows that the tokenizer adds one.
    names = (metadata.architecture, metadata.text(keys.PRE_TOKENIZER))
    strips = metadata.flag(keys.ADD_BOS) or any(name.startswith(_ALWAYS_ADD_BOS) for name in names)
    return view.updated(
        {
            "stop": stops._replace(ids=tuple(sorted(ids | by_string)), by_string=by_string, strings=strings),
            "prefix.chat": ChatPrefix(prefix, prefix if strips or (manifest and manifest.replaces_template) else ()),
            "pooling.refuses_chat": metadata.pooling_key in metadata.values,
            "template": _template(model, prefix),
        }
    )


def _template(model: LoadedModel, prefix: tuple[int, ...]) -> Known | Unknown:
    value, manifest = gguf_template(model, _rendering(model), prefix), model.manifest
    if not (manifest and manifest.replaces_template):
        return value
    rendered = value.assumed if isinstance(value, Unknown) else value
    assert rendered is not None
    known = Known(replace(rendered.value, is_from_manifest=True))
    if manifest.rendering is None:
        return Unknown("Ollama renders this model's chats with built-in code", assumed=known)
    if failure := manifest.rendering.failure:
        return Unknown(f"the manifest's Go template could not be rendered: {failure}", "ollama-template", known)
    return known


def _rendering(model: LoadedModel) -> Rendering | None:
    manifest, own = model.manifest, model.own_rendering
    if manifest is None:
        return own
    rendering = (manifest.rendering or Rendering()) if manifest.replaces_template else own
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


PROFILE = Profile(name="ollama", read=_read, runs_manifests=True)
