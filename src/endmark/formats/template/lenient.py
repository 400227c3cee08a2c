"""Chooses the prelude that `--lenient` puts before a chat template, so that it accepts the chats that agents send."""

from collections.abc import Iterator, Mapping

from endmark.formats.template import prelude, shapes
from endmark.formats.template.chats import AGENT_CHATS, LATE_SYSTEM, SECOND_SYSTEM, TWO_USERS, WITH_SYSTEM
from endmark.formats.template.probes import Rendering

_CHAT_TEMPLATES = ("default", "tool_use")


def mishandled(rendering: Rendering) -> list[str]:
    """The agent-style chats on which the template raises an error or leaves out a message."""
    # Where a first system message is lost too, llama-server merges that one into the user's.
    chats = (LATE_SYSTEM, TWO_USERS) if _loses(rendering, WITH_SYSTEM) else (LATE_SYSTEM, SECOND_SYSTEM, TWO_USERS)
    return [chat for chat in chats if _loses(rendering, chat)]


def _loses(rendering: Rendering, chat: str) -> bool:
    return chat in rendering.refusals or chat in rendering.drops


def is_more_lenient(before: Rendering, after: Rendering) -> bool:
    """Whether `after` loses only some of what `before` loses, and renders every other chat as that does."""
    lost, still_lost = ({*mishandled(each), *each.lost_shapes} for each in (before, after))
    others = (chat for chat in before.chats if chat not in AGENT_CHATS)
    return still_lost < lost and all(after.chats.get(chat) == before.chats[chat] for chat in others)


def without_prelude(templates: Mapping[str, str]) -> dict[str, str]:
    """Every release's prelude has the same first words and the same last line."""
    return {name: prelude.WHOLE.sub(r"\1", text) for name, text in templates.items()}


def with_prelude(templates: Mapping[str, str], rendering: Rendering) -> dict[str, str]:
    """Templates that have no prelude, with one that does only what they need, or unchanged if they need none."""
    steps = _parts_step(rendering)
    if in_python := "".join(_steps_in_python(rendering)):
        steps += prelude.ONLY_IN_PYTHON.replace("STEPS", in_python)
    lead = prelude.SHAPES.replace("STEPS", steps) if steps else ""
    if mishandled(rendering):
        lead += (prelude.NEXT if lead else "") + _order_step(rendering)
    if not lead or rendering.failure:
        return dict(templates)
    lead = prelude.TITLE + lead + prelude.END
    return {name: lead + text if name in _CHAT_TEMPLATES else text for name, text in templates.items()}


def _parts_step(rendering: Rendering) -> str:
    roles = " ".join(role for shape, role in shapes.PARTS.items() if shape in rendering.lost_shapes)
    return roles and prelude.PARTS.replace("ROLES", roles.replace("system", "system developer"))


def _steps_in_python(rendering: Rendering) -> Iterator[str]:
    lost = rendering.lost_shapes
    if any(shape in lost for shape in shapes.DEVELOPER_MESSAGES):
        step = prelude.DEVELOPER.replace("WHEN", "true" if shapes.DEVELOPER in lost else "not loop.first")
        yield step.replace("ROLE", "'user'" if _loses(rendering, WITH_SYSTEM) else "'system'")
    if shapes.NULL_CONTENT in lost:
        yield prelude.NULL_CONTENT
    if shapes.STRING_ARGUMENTS in lost or shapes.OBJECT_ARGUMENTS in lost:
        convert = prelude.TO_OBJECT if shapes.STRING_ARGUMENTS in lost else prelude.TO_STRING
        yield prelude.ARGUMENTS.replace("CONVERT", convert)


def _order_step(rendering: Rendering) -> str:
    lost = mishandled(rendering)
    step = prelude.ORDER.replace("FOLDS", str(lost != [TWO_USERS]).lower())
    return step.replace("JOINS", str(TWO_USERS in lost).lower())
