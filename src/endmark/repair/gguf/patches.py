"""The writer for a GGUF: turns an edit into the keys and tensors that make one engine obey it. No I/O.

Engines read the same keys differently, so a candidate counts only if the engine's profile shows that it works.
"""

from collections.abc import Sequence
from itertools import combinations, takewhile

from endmark.checks.eos import gguf_eos
from endmark.checks.kind import has_classifier_head
from endmark.checks.model import ResolvedModel
from endmark.checks.stop.rules import answers_never_stop
from endmark.checks.token_keys import add_stops, refill
from endmark.checks.tokenizer import restoring
from endmark.checks.tokenizer.needed import lacks_pre
from endmark.contract.values import Edit, Ids, Pair
from endmark.contract.vocabulary import TokenType
from endmark.engines.llama_cpp.builds import NEWEST
from endmark.engines.llama_cpp.vocab import load_vocab
from endmark.engines.profile import EngineView
from endmark.formats.gguf import keys
from endmark.formats.gguf.key_patches import (
    changes,
    make_control,
    remove,
    set_flag,
    set_integers,
    set_pooling,
    set_text,
    set_token,
)
from endmark.formats.gguf.metadata import NewTensor, Patch
from endmark.formats.gguf.values import Value, ValueType, uint32
from endmark.repair.gguf.hyperparameters import hyperparameter_patches
from endmark.text import excerpt

Patches = tuple[Patch, ...]
# The flag for each of a tokenizer's settings.
_SETTING_KEYS = {
    "tokenizer.space_prefix": keys.SPACE_PREFIX,
    "tokenizer.squeezes_spaces": keys.SQUEEZE_SPACES,
    "tokenizer.lowercases": keys.LOWERCASE,
    "tokenizer.strips_accents": keys.STRIP_ACCENTS,
    "tokenizer.composes": keys.NFC,
}


def gguf_patches(model: ResolvedModel, view: EngineView, edit: Edit) -> Patches:
    """Empty if no change to the GGUF makes the edit."""
    metadata, value = model.metadata, edit.value
    match edit.aspect, edit.action:
        case "stop", "add":
            return _add_stops(model, view, value) if keys.EOT in view.id_keys else _replace_eos(model, view)
        case "stop", "remove":
            return _remove_stop(model, view, value)
        case "eos", _:
            return refill(model, keys.EOS)
        case "special_tokens", _:
            return (make_control(metadata, [t for t in value if model.vocabulary.type(t) == TokenType.NORMAL]),)
        case "prefix", _:
            return _prefix(model, view, value)
        case "prefix.token", _:
            return refill(model, keys.BOS)
        case "prefix.chat", _:
            return (set_flag(keys.ADD_BOS, True),)
        case "suffix", action:
            return (remove(view.suffix_key),) if action == "remove" else _suffix(model, view, value)
        case "pair", _:
            return _pair(model, view, value)
        case "infill", _:
            return tuple(set_token(metadata, key, token) for key, token in value.items())
        case "pooling", "remove":
            return (remove(metadata.pooling_key),)
        case "pooling", _:
            # Rank pooling without a head gives meaningless numbers that look like scores.
            lacks_head = value == "rank" and metadata.tensors and not has_classifier_head(metadata)
            return () if lacks_head and not _yes_no_head(model) else (set_pooling(metadata, value),)
        case "pooling.attention", _:
            return (set_flag(metadata.key(keys.CAUSAL), False),)
        case "pooling.dense", _:
            return _dense_layers(model, view, value)
        case "rerank.head", _:
            return _yes_no_head(model)
        case "rerank.prompt", _:
            return _first_that_works(
                model, view, edit, [(set_text(keys.RERANK_PROMPT, value) if value else remove(keys.RERANK_PROMPT),)]
            )
    group, _, name = edit.aspect.partition(".")
    if group == "hyperparameters":
        return _first_that_works(model, view, edit, [hyperparameter_patches(metadata, name, value)])
    return _tokenizer(model, view, edit)


def _first_that_works(model: ResolvedModel, view: EngineView, edit: Edit, options: Sequence[Patches]) -> Patches:
    return next((each for each in options if each and not model.compared_with(view.name, each).of(edit.aspect)), ())


def _add_stops(model: ResolvedModel, view: EngineView, missing: Ids) -> Patches:
    def still_missing(patches: Patches) -> set[int]:
        return set(model.compared_with(view.name, patches).tokens("stop", "missing"))

    patches: Patches = ()
    if banned := sorted(view.applied.stops.suppressed.intersection(missing)):
        kept = [token for token in model.metadata.integers(keys.SUPPRESS) if token not in banned]
        patches = (set_integers(keys.SUPPRESS, kept, f"without {model.vocabulary.describe_all(banned)}"),)
    if view.stop_list_key:
        patches += (set_integers(view.stop_list_key, model.needed.stop, f"= {list(model.needed.stop[:16])}"),)
    in_need = still_missing(patches)
    # Where the free keys do not suffice for all, the most important tokens still get one.
    for count in range(len(missing), 0, -1):
        added = add_stops(model, [token for token in missing[:count] if token in in_need])
        if added is not None and still_missing(patches + added).isdisjoint(missing[:count]):
            return patches + added
    return ()


def _replace_eos(model: ResolvedModel, view: EngineView) -> Patches:
    """For an engine that reads only the EOS key. The old EOS stays if prompts have it too."""
    end, old = model.stops.end_of_answer, gguf_eos(model)
    if end is None or not answers_never_stop(model, model.compared_with(view.name)):
        return ()
    if old is not None and (model.turns.uses_eos or old in model.needed.suffix):
        return ()
    replaced = (set_token(model.metadata, keys.EOS, end),)
    kept = add_stops(model, [] if old is None else [old], replaced)
    return replaced + kept if kept is not None and end in model.view(view.name, replaced).applied.stops.certain else ()


def _remove_stop(model: ResolvedModel, view: EngineView, token: int) -> Patches:
    named_by = (key for key, held in view.applied.stops.by_key.items() if held == token)
    patches = tuple(each for key in named_by for each in (refill(model, key) if key == keys.EOS else (remove(key),)))
    return () if token in model.view(view.name, patches).applied.stop else patches


def _prefix(model: ResolvedModel, view: EngineView, wanted: Ids) -> Patches:
    patches = [set_token(model.metadata, keys.BOS, token) for token in wanted[:1]]
    patches += [] if model.always_adds_tokens else [set_flag(keys.ADD_BOS, bool(wanted))]
    return changes(model.metadata, patches) if model.view(view.name, patches).applied.prefix == wanted else ()


def _suffix(model: ResolvedModel, view: EngineView, wanted: Ids) -> Patches:
    metadata, old = model.metadata, model.metadata.token(keys.EOS)
    patches = [set_token(metadata, view.suffix_key, token) for token in wanted[:1]]
    if view.suffix_key == keys.EOS:
        patches.append(set_flag(keys.ADD_EOS, bool(wanted)))
        if wanted and old is not None and old not in wanted and not model.vocabulary.is_plain_text(old):
            # The old EOS still stops generation, as it does when the converter makes this change.
            free = [key for key in (keys.EOT, keys.EOM) if metadata.token(key) in (None, old, *wanted)]
            patches += [set_token(metadata, key, old) for key in free[:1]]
    return changes(metadata, patches) if model.view(view.name, patches).applied.suffix == wanted else ()


def _pair(model: ResolvedModel, view: EngineView, wanted: Pair) -> Patches:
    """The fewest keys that give the layout. There are only six, so every choice is tried."""
    in_force = view.llama_vocab.flags if view.llama_vocab else ()
    ids = {keys.BOS: wanted[0], keys.EOS: wanted[-1], keys.SEP: wanted[wanted.index("B") - 1]}
    flags = [set_flag(flag, flag not in in_force) for flag in keys.FLAGS]
    tokens = [set_token(model.metadata, key, token) for key, token in ids.items() if isinstance(token, int)]
    options = changes(model.metadata, flags + tokens)
    choices = [choice for count in range(len(options)) for choice in combinations(options, count + 1)]
    return _first_that_works(model, view, Edit("pair"), choices)


def _yes_no_head(model: ResolvedModel) -> Patches:
    """A yes/no reranker's head is two rows of its output table, which is the embedding table where they are tied."""
    metadata, answers = model.metadata, model.needed.answers
    table = metadata.tensors.get(keys.OUTPUT) or metadata.tensors.get(keys.EMBEDDINGS)
    loads_a_head = metadata.architecture in NEWEST.yes_no_heads and model.can_add_tensors
    if not (loads_a_head and answers and table and table.size and table.shape[1:] == (len(model.vocabulary),)):
        return ()
    labels = Value(ValueType.ARRAY, [model.vocabulary.tokens[token] for token in answers], ValueType.STRING)
    key, rows = metadata.key(keys.CLASSIFIER_LABELS), model.vocabulary.describe_all(answers)
    shown = f"add {keys.CLASSIFIER}, the rows of {rows}"
    return NewTensor(keys.CLASSIFIER, shown, (table.shape[0], 2), table.name, answers), Patch(
        key, labels, f"{key} = {rows}"
    )


def _dense_layers(model: ResolvedModel, view: EngineView, count: int) -> Patches:
    """The source's layers as tensors, if the engine loads just such layers: linear, with no bias or activation."""
    metadata, loaded_counts = model.metadata, view.llama_vocab.build.dense_layers if view.llama_vocab else {}
    modules = [module for module in model.source.modules if module.type != "Transformer"] if model.source else []
    layers = [(module.folder, module.dense) for module in takewhile(lambda m: m.dense, modules[1:]) if module.dense]
    widths = [metadata.integer(metadata.key("embedding_length")), *(dense.outputs for _, dense in layers)]
    fits = (
        len(layers) == loaded_counts.get(metadata.architecture) == count
        and all(dense.activation == "Identity" and not dense.has_bias for _, dense in layers)
        and not any(dense.adds_input or dense.is_per_token for _, dense in layers)
        and [dense.inputs for _, dense in layers] == widths[:-1]
        and all(0 < dense.outputs < 1 << 31 for _, dense in layers)
        and widths[0] == widths[-1]
    )
    if not (fits and model.can_add_tensors and model.has_named_source):
        return ()
    patches: list[Patch] = []
    for number, (folder, dense) in enumerate(layers, start=2):
        if (name := f"dense_{number}.weight") not in metadata.tensors:
            shape = (dense.inputs, dense.outputs)
            patches.append(NewTensor(name, f"add {name} from {excerpt(folder)}", shape, folder))
        for side, size in ("in", dense.inputs), ("out", dense.outputs):
            key = metadata.key(f"dense_{number}_feat_{side}")
            patches.append(Patch(key, uint32(size), f"{key} = {size}"))
    return changes(metadata, patches)


def _tokenizer(model: ResolvedModel, view: EngineView, edit: Edit) -> Patches:
    value = edit.value
    match edit.aspect.removeprefix("tokenizer."):
        case "pre_tokenizer":
            return _pre_tokenizer(model, value)
        case "merges":
            return restoring.merges(model)
        case "scores":
            return restoring.scores(model)
        case "texts":
            return restoring.tokens(model, value)
        case "types":
            return restoring.types(model, value)
        case "unknown":
            return (set_token(model.metadata, keys.UNK, value),) if value in model.vocabulary else ()
        case "charsmap":
            return _first_that_works(model, view, edit, [restoring.charsmap(model)])
    options: list[Patches] = [(set_flag(key, value),)] if (key := _SETTING_KEYS.get(edit.aspect)) else []
    if key == keys.SPACE_PREFIX:
        options.append((set_text(keys.PREPEND_SCHEME, "first") if value else remove(keys.PREPEND_SCHEME),))
    return _first_that_works(model, view, edit, options)


def _pre_tokenizer(model: ResolvedModel, name: str) -> Patches:
    """A name also sets the defaults of the `add_*` flags. Those that the old name gave on purpose are kept."""
    patch = set_text(keys.PRE_TOKENIZER, name)
    before, after = model.llama_vocab, load_vocab(model.metadata.edited([patch]), NEWEST)
    if model.source or lacks_pre(model.metadata) or not (before and after):
        return (patch,)
    return patch, *(set_flag(flag, flag in before.flags) for flag in sorted(before.flags ^ after.flags))
