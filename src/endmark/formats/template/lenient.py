"""The Jinja prelude that `--lenient` puts before a chat template, so that it accepts the chats that agents send.

The prelude rebuilds `messages`: it merges a late system message into a user message, and joins consecutive user
messages. It uses only features that both Python's Jinja and llama.cpp's have. It reads no `content` unless it joins two
messages, because llama.cpp detects what a template supports by watching which values it reads.
"""

from collections.abc import Mapping

from endmark.formats.template.chats import LATE_SYSTEM, SECOND_SYSTEM, TWO_USERS, WITH_SYSTEM
from endmark.formats.template.probes import Rendering

_MARK = "{#- endmark:"
# `host` is the index of the last user message, or of a leading system message. A late system message is appended to
# that one. After an assistant message it becomes a user message instead, to which the next user message is joined.
_PRELUDE = """{#- endmark: fold a late system message in, and join user messages in a row, where needed -#}
{%- set emk = namespace(out=[], host=-1, role='', folded=false) -%}
{%- for emk_m in messages -%}
{%- set emk_late = FOLDS and not loop.first and emk_m.role in ['system', 'developer'] -%}
{%- set emk_again = emk_m.role == 'user' and emk.role == 'user' and (JOINS or emk.folded) -%}
{%- if emk_again or (emk_late and emk.role != 'assistant' and emk.host >= 0) -%}
{%- set emk_a = emk.out[emk.host].content -%}
{%- set emk_b = emk_m.content -%}
{%- if emk_a is string and emk_b is string -%}
{%- set emk_both = emk_a + '\\n\\n' + emk_b -%}
{%- else -%}
{%- set emk_a = [{'type': 'text', 'text': emk_a}] if emk_a is string else emk_a -%}
{%- set emk_b = [{'type': 'text', 'text': emk_b}] if emk_b is string else emk_b -%}
{%- set emk_both = emk_a + [{'type': 'text', 'text': '\\n\\n'}] + emk_b -%}
{%- endif -%}
{%- set emk_joined = {'role': emk.out[emk.host].role, 'content': emk_both} -%}
{%- set emk.out = emk.out[:emk.host] + [emk_joined] + emk.out[emk.host + 1:] -%}
{%- else -%}
{%- set emk.role = 'user' if emk_late else emk_m.role -%}
{%- if emk.role == 'user' or (loop.first and emk.role in ['system', 'developer']) -%}
{%- set emk.host = emk.out | length -%}
{%- endif -%}
{%- set emk.out = emk.out + [{'role': 'user', 'content': emk_m.content} if emk_late else emk_m] -%}
{%- endif -%}
{%- set emk.folded = emk_late -%}
{%- endfor -%}
{%- set messages = emk.out %}
"""


def mishandled(rendering: Rendering) -> list[str]:
    """The agent-style chats on which the template raises an error or leaves out a message."""
    lost = {*rendering.refusals, *rendering.drops}
    # Where a first system message is lost too, llama-server merges that one into the user's.
    chats = (LATE_SYSTEM, TWO_USERS) if WITH_SYSTEM in lost else (LATE_SYSTEM, SECOND_SYSTEM, TWO_USERS)
    return [chat for chat in chats if chat in lost]


def with_prelude(templates: Mapping[str, str], rendering: Rendering) -> dict[str, str]:
    """The templates with a prelude that does only what they need, or unchanged if they need none."""
    lost = mishandled(rendering)
    if not lost or rendering.failure or any(text.startswith(_MARK) for text in templates.values()):
        return dict(templates)
    folds, joins = lost != [TWO_USERS], TWO_USERS in lost
    prelude = _PRELUDE.replace("FOLDS", str(folds).lower()).replace("JOINS", str(joins).lower())
    return {name: prelude + text if name in ("default", "tool_use") else text for name, text in templates.items()}
