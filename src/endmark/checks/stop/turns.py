"""Finds a chat template's end-of-turn token, from the template's output alone.

The template has been rendered on probe chats whose messages are known texts. For ChatML, two of them give:

    answer     <|im_start|>user QUESTION<|im_end|> <|im_start|>assistant ANSWER<|im_end|>
    dialogue   <|im_start|>user QUESTION<|im_end|> <|im_start|>assistant ANSWER<|im_end|> <|im_start|>user FOLLOW_UP...

`TurnAnalysis` splits what lies between those texts into pieces, each a special token or the text between two:

    _opening         before QUESTION            <|im_start|>
    _before_answer   QUESTION to ANSWER         <|im_end|>  <|im_start|>  "assistant"
    _after_last      after ANSWER, in answer    <|im_end|>
    _after_earlier   ANSWER to FOLLOW_UP        <|im_end|>  <|im_start|>  "user"

What the last two start with always follows an answer, so <|im_end|> is the end-of-turn token. The rest of this file is
for the templates in which they share several tokens, or none:

    <|end|></s> in both             stopping on either is enough, and the outermost is named     (_end_among)
    <|return|> against <|end|>      the token after the last answer counts, as in gpt-oss        (_end_of_answer)
    nothing against <|user|>        the next role header ends the turn, as in GLM                (_first_after_answer)

The end of a tool call is found in the same way. No token between THOUGHT and ANSWER may stop generation.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from itertools import takewhile
from typing import NamedTuple

from endmark.checks.stop.scanning import Piece, TemplateScanner, text_between
from endmark.contract.vocabulary import Vocabulary
from endmark.formats.template import probes
from endmark.formats.template.probes import ANSWER, ARGUMENT, BOS, EOS, FOLLOW_UP, QUESTION
from endmark.models.special_tokens import is_parsed_tag

_ASSISTANT_NAMES = re.compile(r"assistant|model|bot|gpt|response|\bai\b", re.IGNORECASE)
_SEPARATOR = Piece(probes.SEP, is_special=True)


class EndOfTurn(NamedTuple):
    token: int
    sufficient: frozenset[int]
    """The tokens that always come at this end, `token` among them. Stopping on one is enough."""
    is_role_header: bool = False
    """Whether it is the next turn's role header, as in a template that has no end-of-turn token."""


class Turns(NamedTuple):
    answer: EndOfTurn | None = None
    call: EndOfTurn | None = None
    """Set only where a tool call ends differently from an answer."""
    mid_turn: frozenset[int] = frozenset()
    """Tokens between reasoning and answer, on which generation must go on."""
    delimiters: tuple[int, ...] = ()
    """The special tokens in role headers and at the end of turns."""
    opening: tuple[int, ...] = ()
    """The tokens with which every prompt starts."""
    answer_opening: tuple[int, ...] = ()
    """The tokens between a question and its answer."""
    uses_bos: bool = False
    uses_eos: bool = False
    """Whether the output depends on the `eos_token` variable."""
    ending_text: str = ""
    """What follows an answer, for a template that ends it with no token."""
    absent: tuple[str, ...] = ()
    """What is spelled like a special token, and is not in the vocabulary."""
    missing_generation_prompt: str = ""
    """The assistant's role header, if the template writes it before earlier answers but not at the end of a prompt."""


def _tokens(pieces: Iterable[Piece]) -> list[int]:
    return [piece.token for piece in pieces if piece.token is not None]


def _is_absent(piece: Piece) -> bool:
    is_placeholder = piece.text in (BOS, EOS)
    return piece.is_special and piece.token is None and not is_placeholder and not is_parsed_tag(piece.text)


def _common_start(first: list[Piece], second: list[Piece]) -> list[Piece]:
    return [pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


class TurnAnalysis:
    def __init__(
        self, outputs: Mapping[str, str], vocabulary: Vocabulary, bos: int | None, eos: int | None, declared: set[int]
    ) -> None:
        """`declared` holds the stop tokens that keys and source files name. They decide between equal candidates."""
        self._outputs = outputs
        self._vocabulary = vocabulary
        self._eos = eos
        self._declared = declared
        self._scanner = TemplateScanner(vocabulary, bos, eos)
        start = (outputs.get("dialogue") or outputs.get("answer", "")).partition(QUESTION)[0]
        self._opening = list(takewhile(lambda piece: piece.is_special, self._scanner.split(start)))
        self._bos = bos
        self._after_last = self._between("answer", ANSWER)
        self._after_earlier = self._between("dialogue", ANSWER, FOLLOW_UP)
        self._before_answer = self._between("dialogue", QUESTION, ANSWER)
        # An empty system turn puts an end-of-turn token among the first tokens, and text may come before them.
        first = [piece for piece in self._scanner.split(start) if piece.is_special and piece.token != bos][:1]
        closing = self._before_answer[:1]
        self._role_headers = [
            piece
            for piece in (*self._opening, *first)
            if piece.token not in declared and (piece in first or piece not in closing)
        ]
        self._mid_turn = frozenset(_tokens(self._between("reasoning", probes.THOUGHT, ANSWER)))

    def turns(self, separators: Collection[int]) -> Turns:
        answer = self._end_of_answer()
        answer = answer if answer and self._is_credible(answer, separators) else None
        call = self._end_of_call(answer)
        ends = {end.token for end in (answer, call) if end}
        ending = text_between(self._outputs.get("dialogue", ""), ANSWER, FOLLOW_UP)
        return Turns(
            answer=answer,
            call=call,
            mid_turn=self._mid_turn - ends,
            delimiters=tuple(sorted(ends | self._role_delimiters())),
            opening=tuple(_tokens(takewhile(lambda piece: piece.token is not None, self._opening))),
            answer_opening=tuple(_tokens(self._before_answer)),
            uses_bos=any(BOS in output for output in self._outputs.values()),
            uses_eos=any(EOS in output for output in self._outputs.values()),
            ending_text="" if answer else ending,
            absent=tuple(dict.fromkeys(piece.text for piece in self._between_roles() if _is_absent(piece))),
            missing_generation_prompt=self._missing_generation_prompt(),
        )

    def _between(self, probe: str, after: str, before: str | None = None) -> list[Piece]:
        return self._scanner.split(text_between(self._outputs.get(probe, ""), after, before))

    def _end_of_answer(self) -> EndOfTurn | None:
        last, earlier = self._after_last, self._after_earlier
        always = _common_start(last, earlier) if "dialogue" in self._outputs else last
        if any(piece.is_special for piece in always):
            return self._end_among(always)
        # Some templates end the final answer with a token of its own. Others always start a new one.
        first = next(iter(last[len(always) :]), None)
        if first and first.token is not None and first not in self._before_answer:
            return self._end_among([first])
        return self._first_after_answer(earlier)

    def _is_credible(self, end: EndOfTurn, separators: Collection[int]) -> bool:
        """Whether the template alone is reason enough to stop on a token that no key or file names as a stop token."""
        if end.token in self._declared:
            return True
        # A template spells its `sep_token` only as a default. That separates the turns, and the model never writes it.
        separates_turns = end.token in separators or self._between("separator", ANSWER)[:1] == [_SEPARATOR]
        if separates_turns or (end.token == self._bos and end.is_role_header):
            return False
        if self._vocabulary.is_control(end.token):
            return True
        # Baichuan's role headers are ordinary tokens, and a judge's template quotes answers in tags within a turn.
        is_tag = self._vocabulary.text(end.token).startswith("</")
        return not end.is_role_header and not (is_tag and any(t in self._declared for t in _tokens(self._after_last)))

    def _end_among(self, run: list[Piece]) -> EndOfTurn | None:
        """Of the pieces after a turn, the outermost special token. Inner ones only close part of the content."""
        special = [piece for piece in run if piece.is_special]
        special[1:] = takewhile(lambda piece: piece not in self._role_headers or piece.text == EOS, special[1:])
        candidates = [piece for piece in special if piece.token is not None and piece.token not in self._mid_turn]
        if not candidates:
            # Where the EOS itself separates reasoning from answer, each is a generation of its own.
            ends_on_eos = self._eos is not None and self._eos in _tokens(special)
            candidates = [piece for piece in special if ends_on_eos and piece.token == self._eos]
        tokens = _tokens(candidates)
        if not tokens:
            return None
        known = [token for token in tokens if token in self._declared]
        if len(candidates) > 1 and candidates[-1].text == EOS and candidates[-2] in self._before_answer[:1]:
            known = [tokens[-2]]  # Every role's turn ends on it; the EOS only follows.
        controls = [token for token in tokens if self._vocabulary.is_control(token)]
        if not known and not controls and special[-1].token is None:
            return None  # The real end of the turn is not a token, and what is left only closes content.
        return EndOfTurn((known or controls or tokens)[-1], frozenset(tokens), special[0] in self._opening)

    def _first_after_answer(self, gap: list[Piece]) -> EndOfTurn | None:
        """The end of a turn where the template writes nothing until the next message."""
        if not gap or gap[0].token is None or gap[0].token in self._mid_turn:
            return None
        tokens = _tokens(takewhile(lambda piece: piece.token is not None, gap))
        is_role_header = len(gap) == 1 or gap[0] in self._opening
        sufficient = tokens[:1] if is_role_header else tokens[:-1] or tokens
        token = next((token for token in sufficient if token in self._declared), tokens[0])
        return EndOfTurn(token, frozenset(sufficient), is_role_header)

    def _end_of_call(self, answer: EndOfTurn | None) -> EndOfTurn | None:
        last, earlier = self._between("call", ARGUMENT), self._between("result", ARGUMENT, probes.RESULT)
        if answer and not answer.sufficient.isdisjoint(_tokens(last + earlier)):
            return None
        always = _common_start(last, earlier)
        if answer and answer.is_role_header and (header := self._first_after_answer(earlier[len(always) :][:1])):
            return header if self._can_end_a_call(header.token) else None
        between_calls = self._between("calls", ARGUMENT, probes.NEXT_ARGUMENT)
        ending = [piece for piece in always if piece.is_special][-1:]
        if not always or always[-1:] != ending or ending[0] in between_calls or ending[0] in self._opening:
            return None
        end = self._end_among(ending)
        return end if end and self._can_end_a_call(end.token) else None

    def _can_end_a_call(self, token: int) -> bool:
        """A tag such as `</tool_call>` belongs to the call's own syntax, which the parser needs whole."""
        text = self._vocabulary.text(token)
        is_tag = text.startswith(("</", "[/")) or self._vocabulary.find(f"</{text[1:]}") is not None
        return token in self._declared or not is_tag

    def _missing_generation_prompt(self) -> str:
        given = text_between(self._outputs.get("prompt", ""), QUESTION).strip()
        lead = text_between(self._outputs.get("dialogue", ""), QUESTION, ANSWER).strip()
        if "prompt" not in self._outputs or not lead.startswith(given) or _ASSISTANT_NAMES.search(given):
            return ""
        rest = lead.removeprefix(given).strip()
        # `given` may be the end of the user's turn, or all that the format has, as `[/INST]` is.
        own = (piece for piece in self._scanner.split(rest) if piece.token is not None and piece not in self._opening)
        has_own_header = any(not is_parsed_tag(piece.text) for piece in own)
        return rest if has_own_header or _ASSISTANT_NAMES.search(rest) else ""

    def _between_roles(self) -> list[Piece]:
        return [*self._opening, *self._before_answer, *self._after_earlier, *self._between("prompt", QUESTION)]

    def _role_delimiters(self) -> set[int]:
        pieces = self._between_roles()
        parsed = (piece for piece in pieces if is_parsed_tag(piece.text))
        inside_turn = self._mid_turn - set(_tokens(self._after_earlier))
        # A BOS or EOS key that points at a comma does not make the comma a delimiter.
        special = {token for token in _tokens(pieces) if not self._vocabulary.is_plain_text(token)}
        return special - set(_tokens(parsed)) - inside_turn
