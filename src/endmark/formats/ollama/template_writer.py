"""Writes a Go template from what a Jinja chat template renders: the text between one role's message and the next's."""

import re
import time
from collections.abc import Mapping

from endmark.contract.template import around_difference
from endmark.formats.loaded_model import GoTemplate
from endmark.formats.template.chats import ONE_TURN, PLAIN, SYSTEM, TWO_TURNS, WITH_SYSTEM
from endmark.formats.template.probes import ANSWER, BOS, EOS, FOLLOW_UP, PROBE_TIME, QUESTION, Rendering
from endmark.formats.template.render import render_go_probes, render_probes

# Ollama joins all system messages in .System, and messages of one role in a row. A tool's result counts as a user's.
_LAYOUT = """
{{- if .System }}<before_system>{{ .System }}<after_system>{{ else }}<without_system>{{ end }}
{{- $previous := "user" }}{{ $first := true }}
{{- range .Messages }}{{ if ne .Role "system" }}
{{- $role := "user" }}{{ if eq .Role "assistant" }}{{ $role = "assistant" }}{{ end }}
{{- if eq $role $previous }}{{ if not $first }}{{ "\\n\\n" }}{{ end }}
{{- else if eq $role "assistant" }}<before_answer>{{ else }}<after_answer>{{ end }}
{{- .Content }}{{ $previous = $role }}{{ $first = false }}
{{- end }}{{ end }}
{{- if eq $previous "user" }}<generation_prompt>{{ end }}""".lstrip()
_DAY = 24 * 60 * 60
# Its year, month and day all differ from those of the probes, and the day has one digit.
_ANOTHER_TIME = 1_930_000_000
_DATE_FORMAT = re.compile(r"""strftime_now\(\s*(["'])(.{1,64}?)\1""")
_DATE_FIELDS = {"%Y": "0 4", "%m": "5 7", "%d": "8 10"}
_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905


def go_template_like(templates: Mapping[str, str]) -> GoTemplate | str:
    """A Go template that renders the plain probe chats as `templates` do, or else why there is none."""
    rendering = render_probes(templates)
    assert rendering is not None
    texts = _texts_between_messages(rendering)
    if isinstance(texts, str):
        return texts
    dates = _date_actions("".join(templates.values()))
    lead = BOS if texts["before_system"].startswith(BOS) and texts["without_system"].startswith(BOS) else ""
    texts |= {name: texts[name].removeprefix(lead) for name in ("before_system", "without_system")}
    text = lead + re.sub(r"<(\w+)>", lambda slot: _literal(texts[slot[1]], dates), _LAYOUT)
    for now in (PROBE_TIME, _ANOTHER_TIME) if dates else (PROBE_TIME,):
        if cause := _difference(render_probes(templates, now) or rendering, render_go_probes(text, now)):
            return cause
    return GoTemplate(text, render_go_probes(text))


def with_tokens(template: GoTemplate, bos: str, eos: str, adds_bos: bool) -> str:
    """The text for a Modelfile. Ollama would not strip a BOS that the tokenizer adds too."""
    text = template.text.removeprefix(BOS) if adds_bos else template.text
    spellings = {BOS: bos, EOS: eos}
    return re.sub("|".join(map(re.escape, spellings)), lambda found: _literal(spellings[found[0]], {}), text)


def _texts_between_messages(rendering: Rendering) -> dict[str, str] | str:
    def split(chat: str, *messages: str) -> list[str]:
        """Empty unless the chat's prompt has each message exactly once, in this order."""
        texts = re.split(f"({'|'.join(messages)})", rendering.chats.get(chat, ""))
        return texts[::2] if tuple(texts[1::2]) == messages else []

    alone, turns = split(ONE_TURN, QUESTION), split(TWO_TURNS, QUESTION, ANSWER, FOLLOW_UP)
    if not (alone and turns):
        return f"the GGUF's template does not write each message of {TWO_TURNS if alone else ONE_TURN} exactly once"
    # For a template without a system role, llama-server puts the system message before the user's, in this way.
    system = split(WITH_SYSTEM, SYSTEM, QUESTION) or [alone[0], "\n"]
    return {
        "before_system": system[0],
        "after_system": system[1],
        "without_system": alone[0],
        "before_answer": turns[1],
        "after_answer": turns[2],
        "generation_prompt": alone[1],
    }


def _difference(jinja: Rendering, go: Rendering) -> str | None:
    if go.failure:
        return f"the Go template would not work, as {go.failure}"
    for chat in PLAIN:
        if chat in jinja.chats and chat not in jinja.drops and jinja.chats[chat] != go.chats.get(chat):
            theirs, ours = around_difference(jinja.chats[chat], go.chats.get(chat))
            return f"for the chat {chat} the GGUF's template gives {theirs}, and the closest Go template {ours}"
    return None


def _date_actions(jinja: str) -> dict[str, str]:
    """For each way in which the template may write the day of the probes: the Go that writes the real day so."""
    if "strftime_now" not in jinja:
        return {}

    def spelled(layout: str, now: int = PROBE_TIME) -> str:
        return time.strftime(layout, time.gmtime(now))

    actions = {spelled("%Y-%m-%d"): "{{ currentDate }}", spelled("%Y-%m-%d", PROBE_TIME - _DAY): "{{ yesterdayDate }}"}
    for _, layout in _DATE_FORMAT.findall(jinja):
        if re.fullmatch(r"(?:%[YmdbB][ ,./-]*){2,}", layout):
            actions.setdefault(spelled(layout), re.sub("%.", lambda field: _date_field(field[0]), layout))
    return actions


def _date_field(field: str) -> str:
    if field in _DATE_FIELDS:
        return f"{{{{ slice currentDate {_DATE_FIELDS[field]} }}}}"
    names = (month[:3] if field == "%b" else month for month in _MONTHS)
    cases = (f'if eq $month "{number:02}" }}}}{name}' for number, name in enumerate(names, 1))
    return f"{{{{ $month := slice currentDate {_DATE_FIELDS['%m']} }}}}{{{{ {'{{ else '.join(cases)}{{{{ end }}}}"


def _literal(text: str, dates: Mapping[str, str]) -> str:
    """A brace could open an action, and a Modelfile loses what cannot be printed, so those are quoted."""

    def quoted(found: re.Match[str]) -> str:
        if found[0] in dates:
            return dates[found[0]]
        if found[0] == "{":
            return '{{ "{" }}'
        return found[0] if found[0].isprintable() else f'{{{{ "\\u{ord(found[0]):04x}" }}}}'

    longest_first = map(re.escape, sorted(dates, key=len, reverse=True))
    return re.sub("|".join((*longest_first, r"[{\x00-\x08\x0b-\x1f\x7f-\uffff]")), quoted, text)
