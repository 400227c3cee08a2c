"""Ollama. Up to 0.24 a runner of its own takes many architectures; later releases run all in llama-server."""

from dataclasses import replace

from endmark.contract.values import Kind
from endmark.engines.llama_cpp.profiles import read_as_library
from endmark.engines.profile import Profile, View
from endmark.engines.templates import in_gguf
from endmark.formats.gguf import keys
from endmark.formats.gguf.edits import set_text
from endmark.formats.gguf.metadata import Metadata
from endmark.formats.loaded_model import LoadedModel
from endmark.formats.template.chats import ONE_TURN, SEVERAL_TURNS, SYSTEM, WITH_SYSTEM
from endmark.formats.template.probes import Rendering

# `OllamaEngineRequired` in fs/ggml/ggml.go, less the encoders.
_OWN_RUNNER = (
    *("deepseek2", "deepseekocr", "gemma3", "gemma3n", "gemma4", "glm4moelite", "glmocr", "gptoss", "gpt-oss"),
    *("laguna", "lfm2", "llama4", "mistral3", "mllama", "nemotron_h", "nemotron_h_moe", "olmo3", "qwen25vl"),
    *("qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen3next", "qwen3vl", "qwen3vlmoe"),
)
_GEMMA_END = 106


def _read(loaded: LoadedModel, kind: Kind) -> View:
    metadata, packaging = loaded.metadata, loaded.packaging
    if metadata.architecture == "gemma4":
        # Its own files of Gemma 4 call their tokenizer "llama", which it corrects as it loads them.
        metadata = metadata.edited([set_text(keys.TOKENIZER_MODEL, "gemma4")])
    view, vocabulary = read_as_library(replace(loaded, metadata=metadata), kind), metadata.vocabulary
    stop = set(view.applied.stop)
    if metadata.architecture in _OWN_RUNNER:
        stop &= _own_runners_stops(metadata)  # Both must stop.
        view = view._replace(stop_list_key=keys.EOS_LIST)
        if packaging or metadata.values.get(keys.TOKENIZER_MODEL) != loaded.metadata.values.get(keys.TOKENIZER_MODEL):
            # Its library's files count on that runner's own tokenizer, whatever their keys say.
            view = view._replace(applied=replace(view.applied, tokenizer=None))
    # 0.24 matches `stop` parameters against special tokens' text too.
    named = vocabulary.find_all(packaging.stop_strings if packaging else ())
    stop |= {token for token in named if not vocabulary.is_plain_text(token)}
    # `tokenizerAddsBOS` in llm/llama_server.go. It does not matter where the GGUF's template is not used.
    names = (metadata.architecture, metadata.text(keys.PRE_TOKENIZER))
    strips = metadata.flag(keys.ADD_BOS) or any(name.startswith(("gemma4", "lfm2")) for name in names)
    applied = replace(
        view.applied,
        stop=tuple(sorted(stop)),
        chat_strips=view.applied.prefix if strips or (packaging and packaging.displaces_template) else (),
        refuses_chat=metadata.pooling_key in metadata.values,
        stop_strings=tuple(filter(None, packaging.stop_strings)) if packaging else (),
        template=in_gguf(loaded, _rendering(loaded), view.applied.prefix),
    )
    return view._replace(applied=applied, runs_own_template=not (packaging and packaging.displaces_template))


def _rendering(loaded: LoadedModel) -> Rendering | None:
    packaging, own = loaded.packaging, loaded.own_rendering
    if packaging is None:
        return own
    rendering = (packaging.rendering or Rendering()) if packaging.displaces_template else own
    if not (rendering and packaging.system):
        return rendering
    # The `system` layer goes before every chat that has no system message. That is what it is for, and so it
    # counts only where it displaces the template's own text.
    chats = {name: text for name, text in rendering.chats.items() if name in (WITH_SYSTEM, SEVERAL_TURNS)}
    if own and WITH_SYSTEM in chats and _has_default_system(own):
        chats[ONE_TURN] = chats[WITH_SYSTEM].replace(SYSTEM, packaging.system)
    return Rendering(chats=chats)


def _has_default_system(rendering: Rendering) -> bool:
    alone, given = rendering.chats.get(ONE_TURN, ""), rendering.chats.get(WITH_SYSTEM, "").replace(SYSTEM, "")
    return len(alone) > len(given) > 0


def _own_runners_stops(metadata: Metadata) -> set[int | None]:
    gemma_end = [metadata.token(keys.EOT) or _GEMMA_END] if metadata.architecture in ("gemma3", "gemma4") else []
    return {metadata.token(keys.EOS), *metadata.integers(keys.EOS_LIST), *gemma_end}


PROFILE = Profile(name="ollama", read=_read, runs_packages=True)
