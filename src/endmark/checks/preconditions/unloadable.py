"""The rules for a model that cannot be read or loaded at all."""

from endmark.checks.findings import RESTORE, WILL_NOT_LOAD, Finding, Problem, Rule
from endmark.errors import EndmarkError, RepairInterrupted
from endmark.formats.gguf.metadata import Metadata, Patch
from endmark.formats.gguf.values import ValueType
from endmark.text import excerpt

TOKENIZER_UNLOADABLE = Rule("""tokenizer-unloadable: llama.cpp refuses one of the tokenizer's keys.
    A key that it needs is absent, has the wrong type, is too short, or has a value that the build does not know. Or a
    default token id lies outside the vocabulary. The repair takes the value from the source, or from the file itself
    where only one value can be meant.""")
REPAIR_INTERRUPTED = Rule("""repair-interrupted: A repair in place began and did not finish.
    The header may be half written. `fix --in-place` finishes the repair, and `undo` restores the original.""")
UNREADABLE = Rule("""unreadable: One model in a run over several cannot be read.
    The others are still checked, and the exit status is 2.""")


def unloadable(key: str, cause: str, patches: tuple[Patch, ...] = (), advice: str = RESTORE) -> Problem:
    return Problem(TOKENIZER_UNLOADABLE, WILL_NOT_LOAD, f"{key} {cause}", advice, patches=patches, topic=key)


def state_of(metadata: Metadata, key: str) -> str:
    """In words, what a key holds that should hold a name."""
    if (value := metadata.values.get(key)) is None:
        return "is absent"
    return f'is "{excerpt(value.data)}"' if value.type is ValueType.STRING else f"is stored as {value.type_name}"


def finding_for(error: EndmarkError) -> Finding:
    if isinstance(error, RepairInterrupted):
        return Problem(REPAIR_INTERRUPTED, "the header may be half written", error.cause, error.advice).finding()
    return Problem(UNREADABLE, "the model could not be checked", error.message).finding()
