"""The Jinja that `--lenient` puts before a chat template. Each piece rebuilds `messages` for one fault.

Engines read a template's text too. vLLM stops mapping the developer role if the text has that word in quotes, and
sends content as parts if the text loops over it; SGLang does so if the text names a kind of media. So only the piece
that maps the role quotes it, and none does the rest.
"""

import re

TITLE = "{#- endmark: rebuild the messages that agents send, as far as this template needs -#}\n"
NEXT = "{%- set messages = emk.out -%}\n"
END = "{%- set messages = emk.out %}\n"
# The repair of a folder may have put lines that set `bos_token` or `eos_token` before it.
WHOLE = re.compile(
    r"\A((?:\{% set \w+_token = [^\n]*\n)*+)\{#- endmark:.*?\{%- set messages = emk\.out %\}\r?\n", re.DOTALL
)

SHAPES = """{%- set emk = namespace(out=[]) -%}
{%- for emk_m in messages -%}
{%- set emk.m = emk_m -%}
STEPS{%- set emk.out = emk.out + [emk.m] -%}
{%- endfor -%}
"""
# Only Python's strings have `encode`. llama.cpp takes these steps itself, as it sees fit after watching which values a
# template reads, so it must see the same template as before.
ONLY_IN_PYTHON = "{%- if ''.encode is defined -%}\nSTEPS{%- endif -%}\n"
DEVELOPER = """{%- if emk.m.role == 'developer' and WHEN -%}
{%- set emk.m = dict(emk.m, role=ROLE) -%}
{%- endif -%}
"""
# A list with anything but text in it stays as it is, and so does a tool's empty list, which is data. Python's Jinja
# cannot change a message, and llama.cpp's cannot copy one.
PARTS = r"""{%- if emk_m.role in 'ROLES'.split() and emk_m.content is not string and emk_m.content is defined
    and emk_m.content is iterable and emk_m.content is not mapping and (emk_m.content or emk_m.role != 'tool')
    and not emk_m.content | rejectattr('type', 'eq', 'text') | list -%}
{%- set emk_text = emk_m.content | map(attribute='text') | join('\n') -%}
{%- if ''.encode is defined -%}
{%- set emk.m = dict(emk_m, content=emk_text) -%}
{%- else -%}
{%- set emk_m.content = emk_text -%}
{%- endif -%}
{%- endif -%}
"""
NULL_CONTENT = """{%- if emk.m.tool_calls and (emk.m.content is undefined or emk.m.content is none) -%}
{%- set emk.m = dict(emk.m, content='') -%}
{%- endif -%}
"""
# CONVERT sets `emk.arguments` anew.
ARGUMENTS = """{%- if emk.m.tool_calls -%}
{%- set emk.calls = [] -%}
{%- for emk_c in emk.m.tool_calls -%}
{%- if emk_c.function is mapping and emk_c.function.arguments is defined -%}
{%- set emk.arguments = emk_c.function.arguments -%}
CONVERT{%- set emk.calls = emk.calls + [dict(emk_c, function=dict(emk_c.function, arguments=emk.arguments))] -%}
{%- else -%}
{%- set emk.calls = emk.calls + [emk_c] -%}
{%- endif -%}
{%- endfor -%}
{%- set emk.m = dict(emk.m, tool_calls=emk.calls) -%}
{%- endif -%}
"""
TO_STRING = "{%- set emk.arguments = emk.arguments | tojson if emk.arguments is mapping else emk.arguments -%}\n"
# transformers has no filter that reads JSON. With escaped quotes respelled, every second piece between quotes is a
# string. `items` are those of the open list or object, and `outer` holds the rest. Bad JSON stays a string.
TO_OBJECT = r"""{%- if emk.arguments is string -%}
{%- set emk_json = namespace(items=[], outer=[], valid=true) -%}
{%- for emk_p in (emk.arguments or '{}').replace('\\\\', '\\u005c').replace('\\"', '\\u0022').split('"') -%}
{%- if loop.index is even -%}
{%- set emk_s = emk_p.replace('\\/', '/').encode('latin-1', 'backslashreplace').decode('unicode_escape', 'replace') -%}
{%- set emk_s = emk_s.encode('utf-16', 'surrogatepass').decode('utf-16', 'surrogatepass') -%}
{%- set emk_json.items = emk_json.items + [emk_s] -%}
{%- else -%}
{%- set emk_s = emk_p.replace(',', ' ').replace(':', ' ').replace('{', '[').replace('[', ' [ ') -%}
{%- for emk_t in emk_s.replace(']', ' ] ').replace('}', ' } ').split() -%}
{%- if emk_t == '[' -%}
{%- set emk_json.outer = emk_json.outer + [emk_json.items] -%}
{%- set emk_json.items = [] -%}
{%- elif emk_json.outer and (emk_t == ']' or (emk_t == '}' and emk_json.items | length is even
    and not emk_json.items[::2] | reject('string') | list)) -%}
{%- set emk_v = emk_json.items if emk_t == ']' else dict(emk_json.items | batch(2)) -%}
{%- set emk_json.items = emk_json.outer[-1] + [emk_v] -%}
{%- set emk_json.outer = emk_json.outer[:-1] -%}
{%- else -%}
{%- set emk_v = emk_t | int if emk_t.lstrip('-').isdigit() else emk_t | float(emk_t) -%}
{%- set emk_v = {'true': true, 'false': false, 'null': none}.get(emk_t, emk_v) -%}
{%- set emk_json.valid = emk_json.valid and emk_v is not string -%}
{%- set emk_json.items = emk_json.items + [emk_v] -%}
{%- endif -%}
{%- endfor -%}
{%- endif -%}
{%- endfor -%}
{%- if emk_json.valid and not emk_json.outer and emk_json.items | length == 1 and emk_json.items[0] is mapping -%}
{%- set emk.arguments = emk_json.items[0] -%}
{%- endif -%}
{%- endif -%}
"""

# This runs in llama.cpp too, so it uses only what that Jinja has, and reads no `content` unless it joins two messages.
# `host` is the index of the last user message, or of a leading system message. A late system message is appended to
# that one. After an assistant message it becomes a user message instead, to which the next user message is joined.
ORDER = r"""{%- set emk = namespace(out=[], host=-1, role='', folded=false) -%}
{%- for emk_m in messages -%}
{%- set emk_late = FOLDS and not loop.first and emk_m.role in 'system developer'.split() -%}
{%- set emk_again = emk_m.role == 'user' and emk.role == 'user' and (JOINS or emk.folded) -%}
{%- if emk_again or (emk_late and emk.role != 'assistant' and emk.host >= 0) -%}
{%- set emk_a = emk.out[emk.host].content -%}
{%- set emk_b = emk_m.content -%}
{%- if emk_a is string and emk_b is string -%}
{%- set emk_both = emk_a + '\n\n' + emk_b -%}
{%- else -%}
{%- set emk_a = [{'type': 'text', 'text': emk_a}] if emk_a is string else emk_a -%}
{%- set emk_b = [{'type': 'text', 'text': emk_b}] if emk_b is string else emk_b -%}
{%- set emk_both = emk_a + [{'type': 'text', 'text': '\n\n'}] + emk_b -%}
{%- endif -%}
{%- set emk_joined = {'role': emk.out[emk.host].role, 'content': emk_both} -%}
{%- set emk.out = emk.out[:emk.host] + [emk_joined] + emk.out[emk.host + 1:] -%}
{%- else -%}
{%- set emk.role = 'user' if emk_late else emk_m.role -%}
{%- if emk.role == 'user' or (loop.first and emk.role in 'system developer'.split()) -%}
{%- set emk.host = emk.out | length -%}
{%- endif -%}
{%- set emk.out = emk.out + [{'role': 'user', 'content': emk_m.content} if emk_late else emk_m] -%}
{%- endif -%}
{%- set emk.folded = emk_late -%}
{%- endfor -%}
"""
