"""A chat template that writes special tokens which the vocabulary lacks, and so is probably another model's."""

from collections.abc import Iterator

from endmark.checks.findings import Problem, Rule, warning
from endmark.checks.model import ResolvedModel
from endmark.checks.stop.turns import Turns
from endmark.contract.vocabulary import SPECIAL_TOKEN_SHAPE
from endmark.formats.template.probes import EOS
from endmark.models.families import TURN_FORMATS
from endmark.text import excerpt, listed

MARKER_ABSENT = Rule("""marker-absent: The chat template writes special tokens that are not in the vocabulary.
    It is then another model's template, and the repair writes the source's, if that works. Role headers in plain text,
    as in Zephyr or Llama 2, count only where the vocabulary or the source shows another chat format. It is a warning
    where the source's template renders the same and the vocabulary has no other chat tokens, because the model may
    then write its end-of-turn text as several tokens.""")


def absent_tokens(
    model: ResolvedModel, turns: Turns, whose: str, matches_source: bool, advice: str
) -> Iterator[Problem]:
    vocabulary = model.vocabulary
    ending = match[0] if (match := SPECIAL_TOKEN_SHAPE.match(turns.ending_text.strip())) else None
    stops_anyway = (EOS, *(model.manifest.stop_strings if model.manifest else ()))
    absent_end = [ending] if ending and ending not in stops_anyway and vocabulary.find(ending) is None else []
    # The end-of-turn tokens of the known chat formats that the vocabulary has and this template does not use.
    unused = [
        end
        for end, header in TURN_FORMATS.items()
        if (token := vocabulary.find(header)) is not None and token not in turns.delimiters
    ]
    eos = "" if model.needed.eos is None else vocabulary.text(model.needed.eos)
    end = vocabulary.text(turns.answer.token) if turns.answer else ""
    in_source = model.stops.source_turns
    source_has_tokens = in_source is not None and not in_source.absent and len(in_source.delimiters) > 1
    is_another_format = eos in unused or TURN_FORMATS.get(end) in turns.absent or source_has_tokens
    if not absent_end and not (turns.absent and is_another_format and not matches_source):
        return
    absent = dict.fromkeys([*turns.absent, *absent_end])
    evidence = f"the {whose} writes {listed(map(excerpt, absent))}, for which the vocabulary has no token"
    if matches_source and not unused:
        advice = (
            "if the model writes that text as several tokens, send it as a stop string; if not, the template is wrong"
        )
        yield warning(MARKER_ABSENT, "answers may not stop", evidence, advice, whose)
    else:
        yield Problem(MARKER_ABSENT, "the model will not know where turns begin and end", evidence, advice, topic=whose)
