"""Finds how a chat template ends a turn, from its output alone.

The template has been rendered on chats whose messages are marker words. For ChatML two of them give:

    answer     <|im_start|>user QUESTION<|im_end|> <|im_start|>assistant ANSWER<|im_end|>
    dialogue   <|im_start|>user QUESTION<|im_end|> <|im_start|>assistant ANSWER<|im_end|> <|im_start|>user FOLLOW_UP...

`Analysis` cuts the gaps between the words into pieces, each a token or the text between two:

    _opening         before QUESTION            <|im_start|>
    _before_answer   QUESTION to ANSWER         <|im_end|>  <|im_start|>  "assistant"
    _after_last      after ANSWER, in answer    <|im_end|>
    _after_earlier   ANSWER to FOLLOW_UP        <|im_end|>  <|im_start|>  "user"

What the last two share always follows an answer, so <|im_end|> is the closer. The rest of this file is for the
templates in which they share several tokens, or nothing:

    <|end|></s> in both             either is enough to stop on, and the outermost is named  (_closer_among)
    <|return|> against <|end|>      the last answer's own token is the closer, as in gpt-oss (_answer_closer)
    nothing against <|user|>        the next role's opener is, as in GLM                     (_first_of)

A tool call is read the same way. Whatever stands between THOUGHT and ANSWER must not stop.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from itertools import takewhile
from typing import NamedTuple

from endmark.checks.stop.pieces import Piece, TemplateScanner, text_between
from endmark.contract.vocabulary import Vocabulary
from endmark.formats.template import probes
from endmark.formats.template.probes import ANSWER, ARGUMENT, BOS, EOS, FOLLOW_UP, QUESTION

# Tags that a parser must see in the reply, which they would not be in as CONTROL tokens.
_PARSED_TAG = re.compile(r"think|thought|reason|tool|function|answer|response", re.IGNORECASE)
_ANSWERER = re.compile(r"assistant|model|bot|gpt|response|\bai\b", re.IGNORECASE)
_SEPARATOR = Piece(probes.SEP, is_marker=True)


class Closer(NamedTuple):
    token: int
    enough: frozenset[int]
    """The tokens that always come at this end, `token` among them. Stopping on one is enough."""
    opens_next: bool = False
    """Whether it is the next role's opener, as in a template without closers."""


class Turns(NamedTuple):
    answer: Closer | None = None
    call: Closer | None = None
    """Set only where a tool call ends differently from an answer."""
    mid_turn: frozenset[int] = frozenset()
    """Tokens between reasoning and answer, on which generation must go on."""
    delimiters: tuple[int, ...] = ()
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
    """What is spelled like a turn marker, and is no token."""
    unwritten_prompt: str = ""
    """What opens an answer in a history, where the template leaves it off the end of a prompt."""


def _tokens(pieces: Iterable[Piece]) -> list[int]:
    return [piece.token for piece in pieces if piece.token is not None]


def _is_absent(piece: Piece) -> bool:
    is_stand_in = piece.text in (BOS, EOS)
    return piece.is_marker and piece.token is None and not is_stand_in and not _PARSED_TAG.search(piece.text)


def _common_start(first: list[Piece], second: list[Piece]) -> list[Piece]:
    return [pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


class Analysis:
    def __init__(
        self, outputs: Mapping[str, str], vocabulary: Vocabulary, bos: int | None, eos: int | None, declared: set[int]
    ) -> None:
        """`declared` holds the ids that keys and source files call ends; they decide between equal candidates."""
        self._outputs = outputs
        self._vocabulary = vocabulary
        self._eos = eos
        self._declared = declared
        self._splitter = TemplateScanner(vocabulary, bos, eos)
        start = (outputs.get("dialogue") or outputs.get("answer", "")).partition(QUESTION)[0]
        self._opening = list(takewhile(lambda piece: piece.is_marker, self._splitter.split(start)))
        self._bos = bos
        self._after_last = self._between("answer", ANSWER)
        self._after_earlier = self._between("dialogue", ANSWER, FOLLOW_UP)
        self._before_answer = self._between("dialogue", QUESTION, ANSWER)
        # An empty system turn puts a closer among the first tokens, and a line of text may come before them.
        first = [piece for piece in self._splitter.split(start) if piece.is_marker and piece.token != bos][:1]
        closing = self._before_answer[:1]
        self._openers = [
            piece
            for piece in (*self._opening, *first)
            if piece.token not in declared and (piece in first or piece not in closing)
        ]
        self._mid_turn = frozenset(_tokens(self._between("reasoning", probes.THOUGHT, ANSWER)))

    def turns(self, separators: Collection[int]) -> Turns:
        answer = self._answer_closer()
        answer = answer if answer and self._is_credible(answer, separators) else None
        call = self._call_closer(answer)
        closers = {closer.token for closer in (answer, call) if closer}
        ending = text_between(self._outputs.get("dialogue", ""), ANSWER, FOLLOW_UP)
        return Turns(
            answer=answer,
            call=call,
            mid_turn=self._mid_turn - closers,
            delimiters=tuple(sorted(closers | self._role_delimiters())),
            opening=tuple(_tokens(takewhile(lambda piece: piece.token is not None, self._opening))),
            answer_opening=tuple(_tokens(self._before_answer)),
            uses_bos=any(BOS in output for output in self._outputs.values()),
            uses_eos=any(EOS in output for output in self._outputs.values()),
            ending_text="" if answer else ending,
            absent=tuple(dict.fromkeys(piece.text for piece in self._between_roles() if _is_absent(piece))),
            unwritten_prompt=self._unwritten_prompt(),
        )

    def _between(self, probe: str, after: str, before: str | None = None) -> list[Piece]:
        return self._splitter.split(text_between(self._outputs.get(probe, ""), after, before))

    def _answer_closer(self) -> Closer | None:
        last, earlier = self._after_last, self._after_earlier
        always = _common_start(last, earlier) if "dialogue" in self._outputs else last
        if any(piece.is_marker for piece in always):
            return self._closer_among(always)
        # Some templates end the final answer with a token of its own. Others always start a new one.
        first = next(iter(last[len(always) :]), None)
        if first and first.token is not None and first not in self._before_answer:
            return self._closer_among([first])
        return self._first_of(earlier)

    def _is_credible(self, closer: Closer, separators: Collection[int]) -> bool:
        """Whether the template alone is reason enough to stop on a token that nothing else calls an end."""
        if closer.token in self._declared:
            return True
        # A template spells its `sep_token` only as a default. That parts the turns, and the model never writes it.
        parts_turns = closer.token in separators or self._between("separator", ANSWER)[:1] == [_SEPARATOR]
        if parts_turns or (closer.token == self._bos and closer.opens_next):
            return False
        if self._vocabulary.is_control(closer.token):
            return True
        # Baichuan's openers are ordinary tokens, and a judge's template quotes answers in tags within a turn.
        is_tag = self._vocabulary.text(closer.token).startswith("</")
        return not closer.opens_next and not (is_tag and any(t in self._declared for t in _tokens(self._after_last)))

    def _closer_among(self, run: list[Piece]) -> Closer | None:
        """The closer in a run of pieces that follows a turn: the outermost, as inner ones close content."""
        markers = [piece for piece in run if piece.is_marker]
        markers[1:] = takewhile(lambda piece: piece not in self._openers or piece.text == EOS, markers[1:])
        candidates = [piece for piece in markers if piece.token is not None and piece.token not in self._mid_turn]
        if not candidates:
            # Where the EOS itself parts reasoning from answer, each is a generation of its own.
            ends_on_eos = self._eos is not None and self._eos in _tokens(markers)
            candidates = [piece for piece in markers if ends_on_eos and piece.token == self._eos]
        tokens = _tokens(candidates)
        if not tokens:
            return None
        known = [token for token in tokens if token in self._declared]
        if len(candidates) > 1 and candidates[-1].text == EOS and candidates[-2] in self._before_answer[:1]:
            known = [tokens[-2]]  # Every role's turn ends on it; the EOS only follows.
        controls = [token for token in tokens if self._vocabulary.is_control(token)]
        if not known and not controls and markers[-1].token is None:
            return None  # The real closer has no token, and what is left only closes content.
        return Closer((known or controls or tokens)[-1], frozenset(tokens), markers[0] in self._opening)

    def _first_of(self, gap: list[Piece]) -> Closer | None:
        """The closer where the template writes nothing until the next message."""
        if not gap or gap[0].token is None or gap[0].token in self._mid_turn:
            return None
        tokens = _tokens(takewhile(lambda piece: piece.token is not None, gap))
        opens_next = len(gap) == 1 or gap[0] in self._opening
        enough = tokens[:1] if opens_next else tokens[:-1] or tokens
        token = next((token for token in enough if token in self._declared), tokens[0])
        return Closer(token, frozenset(enough), opens_next)

    def _call_closer(self, answer: Closer | None) -> Closer | None:
        last, earlier = self._between("call", ARGUMENT), self._between("result", ARGUMENT, probes.RESULT)
        if answer and not answer.enough.isdisjoint(_tokens(last + earlier)):
            return None
        always = _common_start(last, earlier)
        if answer and answer.opens_next and (opener := self._first_of(earlier[len(always) :][:1])):
            return opener if self._can_end_a_call(opener.token) else None
        between_calls = self._between("calls", ARGUMENT, probes.NEXT_ARGUMENT)
        ending = [piece for piece in always if piece.is_marker][-1:]
        if not always or always[-1:] != ending or ending[0] in between_calls or ending[0] in self._opening:
            return None
        closer = self._closer_among(ending)
        return closer if closer and self._can_end_a_call(closer.token) else None

    def _can_end_a_call(self, token: int) -> bool:
        """A tag such as `</tool_call>` belongs to the call's own syntax, which the parser needs whole."""
        text = self._vocabulary.text(token)
        is_tag = text.startswith(("</", "[/")) or self._vocabulary.find(f"</{text[1:]}") is not None
        return token in self._declared or not is_tag

    def _unwritten_prompt(self) -> str:
        given = text_between(self._outputs.get("prompt", ""), QUESTION).strip()
        lead = text_between(self._outputs.get("dialogue", ""), QUESTION, ANSWER).strip()
        if "prompt" not in self._outputs or not lead.startswith(given) or _ANSWERER.search(given):
            return ""
        rest = lead.removeprefix(given).strip()
        # `given` may be the user's closer, or all that the format has, as `[/INST]` is.
        own = (piece for piece in self._splitter.split(rest) if piece.token is not None and piece not in self._opening)
        has_own_opener = any(not _PARSED_TAG.search(piece.text) for piece in own)
        return rest if has_own_opener or _ANSWERER.search(rest) else ""

    def _between_roles(self) -> list[Piece]:
        return [*self._opening, *self._before_answer, *self._after_earlier, *self._between("prompt", QUESTION)]

    def _role_delimiters(self) -> set[int]:
        pieces = self._between_roles()
        parsed = (piece for piece in pieces if _PARSED_TAG.search(piece.text))
        inside_turn = self._mid_turn - set(_tokens(self._after_earlier))
        # A BOS or EOS key that points at a comma does not make the comma a delimiter.
        markers = {token for token in _tokens(pieces) if not self._vocabulary.is_plain_text(token)}
        return markers - set(_tokens(parsed)) - inside_turn
