"""Gives an edit to the writer for its target: a GGUF, a Hugging Face folder or a Modelfile. No I/O."""

from collections.abc import Mapping
from dataclasses import replace

from endmark.checks.model import ResolvedModel
from endmark.checks.resolve import resolve_patched
from endmark.checks.stop.rules import answers_never_stop
from endmark.checks.template.rules import template_defects
from endmark.contract.values import Edit, Origin
from endmark.engines.profile import EngineView
from endmark.formats.gguf import keys
from endmark.formats.gguf.key_patches import changes, set_templates, set_token
from endmark.formats.hf.chat_templates import TemplateInFile
from endmark.formats.hf.eos_ids import EosIdsPatch
from endmark.formats.loaded_model import GoTemplate, ModelfilePatch
from endmark.formats.template.lenient import is_more_lenient, with_prelude, without_prelude
from endmark.repair.gguf.patches import Patches, gguf_patches


def patches_for(model: ResolvedModel, view: EngineView, edit: Edit) -> Patches:
    """Empty if no change to the model's files makes the engine obey the edit."""
    match edit.aspect, edit.action:
        case "stop.strings", _:
            return (ModelfilePatch.without_stops(edit.value),)
        case "template.manifest", _:
            return _modelfile_template(model, view)
        case "template", "set":
            return _working_templates(model, view, edit.value)
        case "template.lenient", _:
            return lenient_patches(model)
    if model.is_hf_folder:
        return _folder_patches(model, view, edit)
    return gguf_patches(model, view, edit) if view.applied.origin is Origin.GGUF else ()


def _working_templates(model: ResolvedModel, view: EngineView, templates: Mapping[str, str]) -> Patches:
    """Only if the new templates have no error of their own."""
    if not (patches := changes(model.metadata, set_templates(model.metadata, templates))):
        return ()
    after = resolve_patched(model, patches)
    defects = template_defects(after, after.compared_with(view.name))
    return () if any(defect.severity == "error" for defect in defects) else patches


def lenient_patches(model: ResolvedModel) -> Patches:
    """Only if the prelude of `--lenient` repairs some mishandled chats, and changes no other.

    It takes the place of any prelude that is there already.
    """
    original = without_prelude(model.metadata.chat_templates)
    before = model.renderings.get(frozenset(original.items()))
    if before is None or not model.generates:
        return ()
    patches = changes(model.metadata, set_templates(model.metadata, with_prelude(original, before)))
    after = model.patched(patches).own_rendering
    return patches if after and is_more_lenient(before, after) else ()


def _modelfile_template(model: ResolvedModel, view: EngineView) -> Patches:
    """No TEMPLATE if the engine then runs the GGUF's, and otherwise one that renders alike."""
    without = (ModelfilePatch.without_template(),)
    if (template := model.view(view.name, without).applied.template) and not template.is_from_manifest:
        return without
    return (ModelfilePatch.with_template(written),) if isinstance(written := model.go_template, GoTemplate) else ()


def _folder_patches(model: ResolvedModel, view: EngineView, edit: Edit) -> Patches:
    source, describe = model.source, model.vocabulary.describe_all
    assert source is not None
    is_converted, eos_ids = view.applied.origin is Origin.CONVERTED_GGUF, source.eos_ids
    match edit.aspect, edit.action:
        case "stop", "add" if is_converted or (source.adapter is not None and eos_ids.generation is None):
            # The converter, and an adapter without a generation config, go by the tokenizer's EOS alone.
            end = model.stops.end_of_answer
            if (
                end is None
                or end in model.needed.suffix
                or not answers_never_stop(model, model.compared_with(view.name))
            ):
                return ()
            shown = f"the tokenizer's eos_token = {describe([end])}"
            return (replace(set_token(model.metadata, keys.EOS, end), shown=shown),)
        case "stop", "add":
            listed = eos_ids.config if eos_ids.generation is None else eos_ids.generation
            added = tuple(token for token in model.needed.stop if token not in listed)
            shown = f"generation_config.json: eos_token_id also lists {describe(added)}"
            return (EosIdsPatch(shown, shown, added=added),)
        case "stop", "remove" if not is_converted and edit.value != view.applied.eos:
            shown = f"eos_token_id no longer lists {describe([edit.value])}"
            return (EosIdsPatch(shown, shown, dropped=(edit.value,)),)
        case "template", "add" if "default" in edit.value:
            file = source.folder + "tokenizer_config.json"
            return (TemplateInFile(file, f"{file}: copy the processor's chat template into it", edit.value["default"]),)
    return ()


def in_processor_file(file: str, patches: Patches) -> Patches:
    """For a problem of the processor's chat template, which is then the template to change."""
    return tuple(
        TemplateInFile(file, f"{file}: {patch.shown}", patch.value.data)
        if patch.key == keys.CHAT_TEMPLATE and patch.value
        else patch
        for patch in patches
    )
