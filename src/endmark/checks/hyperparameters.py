"""The numbers in a header that change the output: RoPE, sliding window, norm epsilon, softcapping, experts, context."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from endmark.advice import Advice, Command
from endmark.checks.findings import CONVERT_AGAIN, RESTORE, UPGRADE, WILL_NOT_LOAD, Problem, Rule, note, warning
from endmark.checks.model import ResolvedModel
from endmark.checks.preconditions.key_types import KEY_TYPE
from endmark.contract import hyperparameters as names
from endmark.contract.aspects import Difference
from endmark.contract.compare import Comparison
from endmark.contract.hyperparameters import Hyperparameters, is_same, spelled
from endmark.contract.values import NOT_APPLICABLE, AspectValue, Edit, Known, Origin
from endmark.engines.llama_cpp.builds import NEWEST
from endmark.engines.llama_cpp.hyperparameters import hyperparameters_of, unknown_architecture
from endmark.engines.llama_cpp.vocab import LlamaVocab
from endmark.formats.gguf import hyperparameter_keys as keys
from endmark.formats.gguf.hyperparameter_keys import keys_of, set_hyperparameter, stated
from endmark.formats.gguf.hyperparameter_limits import head_size, impossible_keys, why_impossible
from endmark.formats.gguf.key_patches import changes
from endmark.formats.hf.sizes import LAYERS, WIDTH, differing_sizes
from endmark.models.hyperparameters import ARCHITECTURES
from endmark.text import excerpt, listed

if TYPE_CHECKING:
    from endmark.formats.hf.hyperparameters import StatedHyperparameters

ROPE_BASE = Rule("""hyperparameter-rope-base: The RoPE base is not the source's `rope_theta`.
    Without `rope.freq_base`, llama.cpp takes 10,000. Short answers may look right, and the model gets worse as the text
    grows. Gemma 3 has a second base, for its sliding-window layers. The repair writes the key.""")
ROPE_DIMENSIONS = Rule("""hyperparameter-rope-dimensions: RoPE rotates another part of each head than in the source.
    GLM-4 and Phi-4-mini rotate only a part, and without `rope.dimension_count` llama.cpp rotates all. The repair writes
    the key.""")
ROPE_SCALING = Rule("""hyperparameter-rope-scaling: The RoPE scaling is not the source's.
    The repair writes the keys of linear and YaRN scaling. The frequency factors of Llama 3.1 and of LongRoPE are
    tensors, so a file without them must be converted again. Scaling that comes with a longer context than the source's
    is probably the publisher's choice. That is a warning, and is not repaired.""")
SLIDING_WINDOW = Rule("""hyperparameter-sliding-window: The sliding window is not the source's.
    Results differ once a text is longer than the smaller of the two. The repair writes the key.""")
NORM_EPSILON = Rule("""hyperparameter-norm-epsilon: The epsilon of the norm layers is not the source's.
    The repair writes the key.""")
SOFTCAP = Rule("""hyperparameter-softcap: The softcapping of the attention or final logits is not the source's.
    The repair writes the key.""")
EXPERTS = Rule("""hyperparameter-experts: Experts are chosen or weighted differently than in the source.
    That is the number of experts per token, the gating function, or the scale or normalization of their weights. The
    repair writes the key.""")
CONTEXT = Rule("""hyperparameter-context: The context length is shorter than the source's.
    llama-server then refuses inputs that the model can read. The repair writes the key. A longer context is no finding,
    except in a BERT, which does not load unless the key is the size of its table of positions.""")
SPELLING = Rule("""hyperparameter-spelling: A folder has its RoPE settings only as transformers 5 spells them.
    transformers 4 ignores `rope_parameters` and takes its defaults, such as a base of 10,000, and so does every tool
    that is built on it. This is a note. The repair adds `rope_theta` and `rope_scaling`, so that both agree. It is an
    error if `rope_scaling` was added by hand, which makes version 5 lose the base too, and a warning if the two
    spellings contradict each other.""")
NOT_TAKEN = Rule("""hyperparameter-not-taken: The file that `fix --from` names has other hyperparameters too.
    `--from` takes only the tokenizer's keys. This is a note, with the `--set` that takes the rest.""")

_WORSE = "results will be worse than the source's"
_WORSE_IF_LONG = f"{_WORSE}, most of all for long texts,"
_EPSILONS = (names.RMS_EPSILON, names.LAYER_NORM_EPSILON)
_OF_EXPERTS = (names.EXPERTS_USED, names.EXPERT_GATING, names.EXPERT_SCALE, names.EXPERT_NORM)
_RULES = {
    **dict.fromkeys((names.ROPE_BASE, names.LOCAL_ROPE_BASE), (ROPE_BASE, _WORSE_IF_LONG)),
    names.ROPE_DIMENSIONS: (ROPE_DIMENSIONS, "the model will give nonsense, or fail to load,"),
    **dict.fromkeys((names.ROPE_SCALING, names.ROPE_FACTORS), (ROPE_SCALING, _WORSE_IF_LONG)),
    names.SLIDING_WINDOW: (SLIDING_WINDOW, f"{_WORSE} for long texts"),
    **dict.fromkeys(_EPSILONS, (NORM_EPSILON, "results will differ from the source's")),
    **dict.fromkeys((names.ATTENTION_SOFTCAP, names.FINAL_SOFTCAP), (SOFTCAP, _WORSE)),
    **dict.fromkeys(_OF_EXPERTS, (EXPERTS, _WORSE)),
    names.CONTEXT: (CONTEXT, "long inputs will be refused or truncated"),
}
_REQUIRED = (names.CONTEXT, *_EPSILONS)


def needed(model: ResolvedModel) -> dict[str, object]:
    if model.is_hf_folder:
        return {"hyperparameters": (model.source and model.source.hyperparameters.values) or NOT_APPLICABLE}
    return {"hyperparameters": _of_gguf(model) if model.metadata.has_sizes else NOT_APPLICABLE}


def _of_gguf(model: ResolvedModel) -> AspectValue:
    source, architecture = model.source, ARCHITECTURES.get(model.metadata.architecture)
    chosen = _set_by_user(model)
    assumed = Known(chosen) if chosen else None
    if architecture is None:
        return model.unverified(assumed, unknown_architecture(model.metadata))
    if source is None or not {LAYERS, WIDTH} & source.sizes.keys():
        return model.unverified(assumed, "the source has no config.json that describes the model's layers")
    if (config := source.hyperparameters).model_type not in architecture.model_types:
        kinds = f'the model type "{excerpt(config.model_type)}" as the architecture "{model.metadata.architecture}"'
        return model.unverified(assumed, f"endmark has no table of them for {kinds}")
    if other_size := next(differing_sizes(source.sizes, model.metadata), None):
        return model.unverified(assumed, f"the source has other sizes: {other_size[1]}")
    for name, value in config.values.items():
        if cause := why_impossible(model.metadata, name, value):
            return model.unverified(assumed, f"the source does not fit the GGUF: {config.evidence[name]}, but {cause}")
    values = Known({**config.values, **chosen})
    return model.unverified(values, config.why_incomplete) if config.why_incomplete else values


def _set_by_user(model: ResolvedModel) -> Hyperparameters:
    values = hyperparameters_of(model.stated, NEWEST) if model.overrides else {}
    return {name: values[name] for name in values if model.is_overridden(*map(model.metadata.key, keys_of(name)))}


def explain(model: ResolvedModel, comparison: Comparison) -> Iterator[Problem]:
    for difference in comparison.differences if comparison.applied.origin is Origin.GGUF else ():
        group, _, name = difference.aspect.partition(".")
        if group == "hyperparameters":
            yield _problem(model, comparison, name, difference)


def _problem(model: ResolvedModel, comparison: Comparison, name: str, difference: Difference) -> Problem:
    metadata, (rule, summary) = model.metadata, _RULES[name]
    held = [key for key in map(metadata.key, keys_of(name)) if key in metadata.values]
    is_chosen = name in _set_by_user(model)
    if is_chosen or model.source is None:
        because = f"--set makes the {name} {spelled(difference.needed)}"
    else:
        because = str(model.source.hyperparameters.evidence[name])
    evidence = f"{because}, but {_in_the_file(model, name, difference.applied, bool(held))}"
    if name in _REQUIRED and not held:
        summary = WILL_NOT_LOAD
    elif not is_chosen and (doubt := _why_uncertain(model, comparison, name, is_stated=bool(held))):
        return warning(rule, "results may differ from the source's", f"{evidence}; {doubt[0]}", doubt[1], name)
    is_unread = name == names.LOCAL_ROPE_BASE and hyperparameters_of(metadata, NEWEST)[name] != difference.applied
    advice = UPGRADE if is_unread else f"no key repairs this; {CONVERT_AGAIN}"
    return Problem(rule, summary, evidence, advice, edit=Edit(difference.aspect, difference.needed), topic=name)


def _in_the_file(model: ResolvedModel, name: str, value: object, is_stated: bool) -> str:
    if name == names.ROPE_FACTORS:
        return f"the GGUF has {f'the frequency factors of {value}' if value else 'no tensor of frequency factors'}"
    if name == names.ROPE_SCALING:
        return f"the scaling by the GGUF's {model.metadata.key('rope.scaling.*')} keys is {value}"
    key = excerpt(model.metadata.key(keys.KEY_OF[name]))
    if is_stated:
        is_as_stated = is_same(stated(model.metadata, keys.KEY_OF[name]), value)
        return f"{key} is {spelled(value)}" if is_as_stated else f"with this {key} the engine takes {spelled(value)}"
    return f"{key} is absent" + ("" if name in _REQUIRED else f", so the engine takes {spelled(value)}")


def _why_uncertain(model: ResolvedModel, comparison: Comparison, name: str, is_stated: bool) -> tuple[str, str] | None:
    """The reason why the file may be right after all, and the advice."""
    wanted, actual = model.needed.hyperparameters, comparison.applied.hyperparameters
    is_longer = 0 < (wanted.get(names.CONTEXT) or 0) < (actual.get(names.CONTEXT) or 0)
    stretches = (name == names.ROPE_BASE and actual[name] > wanted[name]) or (
        name == names.ROPE_SCALING and actual[name].factor > wanted[name].factor
    )
    if is_longer and stretches:
        contexts = f"{actual[names.CONTEXT]} tokens and the source's {wanted[names.CONTEXT]}"
        key, value = keys.KEY_OF.get(name, keys.SCALING_FACTOR), getattr(wanted[name], "factor", wanted[name])
        back = Command("fix", "--set", f"{key}={spelled(value)}", "--set", f"context_length={wanted[names.CONTEXT]}")
        advice = Advice("short texts may get a little worse; if you need no long ones: ", back)
        return f"the GGUF's context is {contexts}, so its publisher has probably extended it on purpose", advice
    # A fine-tune may have been trained with other values than its base, most often for a longer context.
    has_same_context = wanted.get(names.CONTEXT) == actual.get(names.CONTEXT)
    is_lost = not is_stated and has_same_context and name not in (names.ROPE_SCALING, names.ROPE_FACTORS)
    if model.matched_source and not (model.matched_source.is_trusted or is_lost):
        settle = "to be sure, check again with the model's own source, weights included, as --source"
        return "the source may be another training run, with other settings", settle
    return None


def check_header(model: ResolvedModel, comparison: Comparison, vocab: LlamaVocab) -> Iterator[Problem]:
    """Keys with which the file does not load, whatever the source says."""
    metadata = model.metadata
    if not (metadata.has_sizes and metadata.architecture in ARCHITECTURES):
        return
    for key in (key for name in hyperparameters_of(metadata, vocab.build) for key in keys_of(name)):
        value, wanted = metadata.values.get(metadata.key(key)), keys.TYPES[key]
        if value and value.type is not wanted and value.item_type is None:
            meant = stated(metadata, key)
            patches = () if meant is None else (set_hyperparameter(metadata, key, meant),)
            evidence = f"{metadata.key(key)} is stored as {value.type_name}, but must be {wanted.name}"
            yield Problem(KEY_TYPE, WILL_NOT_LOAD, evidence, CONVERT_AGAIN, patches=patches, topic=key)
    for name, evidence in impossible_keys(metadata):
        if not comparison.of(f"hyperparameters.{name}"):  # Otherwise the source gives the value.
            is_whole = name == names.ROPE_DIMENSIONS and ARCHITECTURES[metadata.architecture].rotates_whole_heads
            patches = (set_hyperparameter(metadata, keys.KEY_OF[name], head_size(metadata)),) if is_whole else ()
            yield Problem(_RULES[name][0], "the model will not run", evidence, RESTORE, patches=patches, topic=name)
    key, table = keys.KEY_OF[names.CONTEXT], metadata.tensors.get(keys.POSITION_EMBEDDINGS)
    rows, context = table.shape[1] if table and len(table.shape) == 2 else 0, stated(metadata, key)
    if 0 < rows < 1 << 32 and context != rows:
        evidence = f"{metadata.key(key)} is {spelled(context)}, but {keys.POSITION_EMBEDDINGS} has {rows} rows"
        patches = (set_hyperparameter(metadata, key, rows),)
        yield Problem(CONTEXT, WILL_NOT_LOAD, evidence, patches=patches, explains=(f"hyperparameters.{names.CONTEXT}",))


def check_model(model: ResolvedModel) -> Iterator[Problem]:
    if model.source:
        yield from _spelling(model.source.hyperparameters, model.is_hf_folder)
    if left := changes(model.metadata, model.hyperparameters_of_other):
        settings = (word for patch in left for word in ("--set", patch.shown.replace(" = ", "=")))
        evidence = f"it has {listed(patch.shown for patch in left)}, and --from takes only the tokenizer's keys"
        advice = Advice("to take these too: ", Command("fix", *settings))
        yield note(NOT_TAKEN, "the other file also has other hyperparameters", evidence, advice)


def _spelling(config: "StatedHyperparameters", is_the_model: bool) -> Iterator[Problem]:
    if config.contradiction and is_the_model:
        summary = "transformers 4 and 5 will run the model with different RoPE settings"
        yield warning(SPELLING, summary, config.contradiction, "give both the value that the model was trained with")
    if not (patches := config.unread_by_version_4):
        return
    file, lacking = excerpt(patches[0].file), listed(patch.key for patch in patches)
    if config.loses_base_in_version_5:
        summary = f"transformers will run the {'model' if is_the_model else 'source'} with the wrong RoPE base"
        evidence = f"{file} has rope_scaling, so rope_parameters is ignored, and it lacks {lacking}"
        yield (
            Problem(SPELLING, summary, evidence, patches=patches)
            if is_the_model
            else warning(SPELLING, summary, evidence, "run `fix` on the source")
        )
    elif is_the_model:
        summary = "transformers 4, and every tool that is built on it, will run the model with the wrong RoPE settings"
        evidence = f"{file} has rope_parameters, which only transformers 5 reads, and lacks {lacking}"
        yield Problem(SPELLING, summary, evidence, patches=patches, severity="note")
