"""A model that could not be looked at."""

from endmark.checks.findings import Finding
from endmark.checks.rule import Fault, Rule
from endmark.errors import EndmarkError, RepairInterrupted

REPAIR_INTERRUPTED = Rule("""repair-interrupted: A repair in place has begun and not ended.
    The header may be half written. `fix --in-place` finishes the repair, and `undo` gives back the original.""")
UNREADABLE = Rule("""unreadable: One model in a run over several cannot be read.
    The others are still checked, and the exit status is 2.""")


def finding_for(error: EndmarkError) -> Finding:
    if isinstance(error, RepairInterrupted):
        return Fault(REPAIR_INTERRUPTED, "the header may be half written", error.cause, cure=error.cure).finding()
    return Fault(UNREADABLE, "the model could not be checked", str(error)).finding()
