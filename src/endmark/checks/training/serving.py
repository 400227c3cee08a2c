"""What the chosen engines will send to a model and stop on, as patterns to look for in a training row."""

import re
from collections.abc import Iterable, Sequence

from endmark.checks.model import ResolvedModel
from endmark.checks.stop.scanning import text_between
from endmark.checks.training.rows import Spellings
from endmark.contract.aspects import chat_start
from endmark.contract.values import Ids
from endmark.contract.vocabulary import SPECIAL_TOKEN_SHAPE
from endmark.formats.gguf import keys
from endmark.formats.template import chats, probes
from endmark.formats.template.probes import ANSWER, FOLLOW_UP, QUESTION
from endmark.models.special_tokens import BOS_NAMES, opens_or_closes_reasoning
from endmark.text import common_start

# After this much, a template may write the date.
_HEADER_LENGTH = 24
_NEVER = re.compile(b"(?!)")
_SPECIAL_TOKEN = re.compile(f"({SPECIAL_TOKEN_SHAPE.pattern})")


class Serving:
    def __init__(self, model: ResolvedModel, engines: Sequence[str], is_base_model: bool) -> None:
        """`model` is resolved as a chat model if it has a chat template, since training may make it one."""
        self.model, self.is_base_model = model, is_base_model
        self.spellings = Spellings(vocabulary := model.vocabulary)
        self.pad = model.stated.token(keys.PAD)
        applied = {view.name: view.applied for view in map(model.view, engines) if not view.failure}
        self.engines = tuple(applied)

        self.stops = {name: each.stops.certain for name, each in applied.items() if each.known_or_assumed("stop")}
        self.stops_everywhere = frozenset.intersection(*self.stops.values() or [frozenset(model.needed.stop)])
        ends = (token for end in (model.turns.answer, model.turns.call) if end for token in end.sufficient)
        tokens = {*ends, *model.needed.stop}.union(*self.stops.values()) - model.turns.mid_turn
        self.end_tokens: dict[bytes, int | None] = {self.spellings[t]: t for t in tokens if t in vocabulary}
        """What may end an answer. None is for what the chat template ends it with, and is not in the vocabulary."""
        for text in model.turns.absent:
            if model.turns.ending_text.lstrip().startswith(text):
                self.end_tokens[text.encode()] = None
        self.ends = _any_of(self.end_tokens)

        self.chat_starts = {name: chat_start(model.needed, each) for name, each in applied.items()}
        self.text_starts = {name: each.prefix for name, each in applied.items()}
        named = [model.stated.token(keys.BOS), *vocabulary.find_all(BOS_NAMES), *model.needed.prefix]
        named += (token for prefix in self.text_starts.values() for token in prefix)
        self.bos_tokens = {
            self.spellings[token]: token
            for token in named
            if token is not None and token in vocabulary and not vocabulary.is_plain_text(token)
        }
        self.bos = _any_of(self.bos_tokens)

        self.answer_header_text = self._answer_header()
        self.answer_header = self._pattern(self.answer_header_text)
        """What comes before every answer, from the end of the user's message on."""
        self.user_header = self._pattern(self._user_header())
        with_system = model.rendering.chats.get(chats.WITH_SYSTEM, "") if model.rendering else ""
        before_system = with_system.replace(probes.BOS, "").partition(chats.SYSTEM)[0]
        self.system_header = self._pattern(before_system[:_HEADER_LENGTH].strip())
        self.role_tokens = _any_of(self.spellings[token] for token in {*model.turns.answer_opening} - tokens)
        """The special tokens in a role header. They show a row in the template's format, whatever its roles."""

    @property
    def variables(self) -> dict[str, str]:
        """The special tokens that a chat template may use."""
        named = {"bos_token": keys.BOS, "eos_token": keys.EOS, "pad_token": keys.PAD, "unk_token": keys.UNK}
        tokens = {name: self.model.stated.token(key) for name, key in named.items()}
        return {name: self.model.vocabulary.text(token) for name, token in tokens.items() if token is not None}

    def leading_bos(self, start: Ids) -> int:
        return next((index for index, token in enumerate(start) if token not in self.bos_tokens.values()), len(start))

    def _output(self, probe: str) -> str:
        rendering, variables = self.model.rendering, self.variables
        output = rendering.outputs.get(probe, "") if rendering else ""
        output = output.replace(probes.BOS, variables.get("bos_token", ""))
        return output.replace(probes.EOS, variables.get("eos_token", ""))

    def _answer_header(self) -> str:
        """An answer may go on with reasoning or a tool call, so only what the generation prompt has too is certain."""
        before_answer = [text_between(self._output(probe), QUESTION, ANSWER) for probe in ("answer", "dialogue")]
        header = common_start(*filter(None, before_answer))
        shared = common_start(header, text_between(self._output("prompt"), QUESTION))
        candidates = [header] if self.model.turns.missing_generation_prompt else [shared, header]
        candidates = [cut for text in candidates for cut in (_before_reasoning(text), text)]
        # What also follows an answer ends every turn, and so is not a header.
        after_answer = text_between(self._output("dialogue"), ANSWER, FOLLOW_UP)
        return next((text for text in candidates if text.strip() and not after_answer.startswith(text)), "")

    def _user_header(self) -> str:
        first, later = self._output("dialogue").partition(QUESTION)[0], self._output("dialogue").partition(FOLLOW_UP)[0]
        header = common_start(first[::-1], later[::-1])[::-1]
        # After a default system prompt, both start with the end of a turn.
        end = self.ends.match(header.lstrip().encode())
        return (header.lstrip().removeprefix(end[0].decode()).strip() if end else "") or header.strip()

    def _pattern(self, text: str) -> re.Pattern[bytes]:
        """SentencePiece puts a space after a special token, and some special tokens swallow the spaces around them."""
        source = self.model.source
        is_exact = self.spellings.is_byte_level and not (source and source.tokens.strips_spaces)
        if not text:
            return _NEVER
        if is_exact:
            return re.compile(re.escape(text.encode()))
        parts = [re.escape(part.strip().encode()) for part in _SPECIAL_TOKEN.split(text) if part.strip()]
        return re.compile(rb"\s{0,4}".join(parts))


def _before_reasoning(header: str) -> str:
    """Whether an answer has reasoning decides which tags follow its header."""
    tags = (tag for tag in SPECIAL_TOKEN_SHAPE.finditer(header) if opens_or_closes_reasoning(tag[0]))
    return header[: next((tag.start() for tag in tags), len(header))].removesuffix("<")


def _any_of(texts: Iterable[bytes]) -> re.Pattern[bytes]:
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    return re.compile(b"|".join(map(re.escape, longest_first))) if longest_first else _NEVER
