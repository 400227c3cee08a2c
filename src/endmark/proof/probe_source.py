"""Probes whether a server gives the source's token ids, chat prompts and log-probabilities, by whatever it offers."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from math import isclose
from pathlib import Path
from typing import Any

from endmark.backends.client import Client, Json
from endmark.backends.errors import EngineError
from endmark.backends.hf_tokenizer import HfTokenizer
from endmark.checks.model import ResolvedModel
from endmark.contract.pre_tokenization import TEXTS
from endmark.contract.tokenizer import BYTE_LEVEL
from endmark.contract.values import with_prefix
from endmark.errors import SourceError
from endmark.formats.template.chats import ONE_TURN, PLAIN, TWO_TURNS, WITH_SYSTEM
from endmark.formats.template.probes import BOS, EOS
from endmark.formats.template.render import render_probes
from endmark.models.hf_classes import GENERIC_TOKENIZER, PATTERN_OF_TOKENIZER_CLASS
from endmark.proof.chats import ChatEngine, compare_chats, probe_requests
from endmark.proof.logprobs import compare_logprobs
from endmark.proof.next_tokens import NextTokens
from endmark.proof.outcome import MALFORMED, Outcome, Unobservable
from endmark.proof.probe_base import Check, Probe, Verdict
from endmark.proof.token_ids import PLAIN_TEXTS, same_ids
from endmark.proof.tokens import readable_pieces, reference_tokenizer, source_chat_ids, why_no_reference
from endmark.text import counted, excerpt

# The words around a text keep a chat template from trimming it, or its ends from merging with the template's.
_FRAME = "Say {} now"
_LEAST_BITS_OF_A_FLOAT = 15


class SourceProbe(Probe):
    _reference: HfTokenizer

    def __init__(
        self, client: Client, resolved: ResolvedModel | None, name: str, entry: Json, file: Path | None
    ) -> None:
        """`entry` is the model's in `/v1/models`, and `file` the GGUF that the user named, if it is here."""
        super().__init__(client, resolved, name)
        self._entry, self._file = entry, file

    def checks(self) -> dict[str, Check]:
        return {"ids": self._ids, "chats": self._chats, "logprobs": self._logprobs}

    async def prepare(self) -> None:
        if not (self._known_model and self._known_model.source):
            raise Unobservable("it needs the source model, as --model FOLDER_OR_HUB_NAME or as --source")
        try:
            reference = None if self.resolved.distrusts_source_tokenizer else reference_tokenizer(self.resolved)
        except SourceError as error:
            raise Unobservable(str(error)) from error
        if reference is None:
            raise Unobservable(why_no_reference(self.resolved).as_hints())
        self._reference = reference

    async def _call(self, path: str, body: Json) -> Any:
        return await self.client.call(path, {"model": self.name} | body)

    async def _tokenize(self, text: str, add_special: bool = False) -> list[int]:
        """With the fields of llama-server, and those of vLLM and SGLang."""
        body = {"content": text, "add_special": add_special, "prompt": text, "add_special_tokens": add_special}
        return await self._tokenized(body)

    async def _tokenized(self, body: Json) -> list[int]:
        """The ids of a text, or of a chat on a server whose `/tokenize` takes one."""
        return list(map(int, (await self._call("/tokenize", body))["tokens"]))

    async def _count(self, chat: Json) -> int:
        """The tokens of a chat's prompt, or for an embedder those of its one message."""
        if self.resolved.generates:
            reply = await self._call("/v1/chat/completions", chat | {"max_tokens": 1})
        else:
            reply = await self._call("/v1/embeddings", {"input": chat["messages"][0]["content"]})
        if (count := int(reply["usage"]["prompt_tokens"])) < 1:
            raise Unobservable("the server has no /tokenize, and does not count a prompt's tokens")
        return count

    async def _ids(self) -> Verdict | list[Outcome]:
        # With other kinds of tokenizer, llama.cpp treats whitespace differently even for a correct file.
        is_byte_level = self.resolved.source is not None and self.resolved.source.tokenizer.kind == BYTE_LEVEL
        texts = list(dict.fromkeys([*PLAIN_TEXTS, *filter(str.isascii, TEXTS if is_byte_level else ())]))
        with suppress(EngineError, *MALFORMED):
            ids = [await self._tokenize(text) for text in texts]
            outcome = same_ids("ids", self.resolved, texts, ids, self._reference)
            cause = self._by_tokenizer_class(texts, ids) if outcome.status == "fail" else ""
            return [outcome._replace(detail=outcome.detail + cause)]
        framed = [_FRAME.format(text) for text in ("it", *texts)]
        ours = [await self._count({"messages": [{"role": "user", "content": text}]}) for text in framed]
        theirs = list(map(len, self._reference.encode(framed)))
        surplus = [(our - ours[0]) - (their - theirs[0]) for our, their in zip(ours, theirs, strict=True)][1:]
        if not (wrong := [(text, more) for text, more in zip(texts, surplus, strict=True) if more]):
            return True, f"by usage.prompt_tokens, {len(texts)} texts get as many tokens as in the source"
        example = f'"{excerpt(wrong[0][0])}" gets {_more_or_fewer(wrong[0][1])} than in the source'
        return False, f"by usage.prompt_tokens, {len(wrong)} of {len(texts)} texts are split differently; {example}"

    def _by_tokenizer_class(self, texts: list[str], ids: list[list[int]]) -> str:
        """The cause, if the server splits text as transformers 5 does for the source's tokenizer class."""
        assert self.resolved.source is not None
        name = self.resolved.source.tokenizer_class
        pattern = PATTERN_OF_TOKENIZER_CLASS.get(name.removesuffix("Fast"))
        if pattern is None or self._reference.split_by(pattern).encode(texts) != ids:
            return ""
        cause = f"that is how transformers 5 splits text for a {excerpt(name)}, whatever tokenizer.json says"
        return f'; {cause}, so if the server is built on it, set tokenizer_class to "{GENERIC_TOKENIZER}"'

    async def _rendered_ids(self, body: Json) -> list[int]:
        return await self._tokenize((await self._call("/apply-template", body))["prompt"], add_special=True)

    async def _chats(self) -> Verdict | list[Outcome]:
        if not (self.resolved.generates and self.resolved.source and self.resolved.source.templates):
            raise Unobservable("the source is no chat model")
        routes: list[Callable[[Json], Awaitable[list[int]]]] = [self._rendered_ids, self._tokenized]
        for route in routes:
            with suppress(EngineError, *MALFORMED):
                if await route(dict(probe_requests())[ONE_TURN]):
                    engine = ChatEngine(route, await self._differing_by_template(), may_lack_bos=True)
                    return await compare_chats(self.resolved, engine, self._reference, None)
        return await self._chat_counts()

    async def _differing_by_template(self) -> list[str]:
        """llama-server shows its template, which tells a wrong one from its own way of formatting tools."""
        right = self.resolved.source_rendering
        with suppress(EngineError, *MALFORMED):
            props = await self.client.call("/props")
            named = {"default": props["chat_template"], "tool_use": props.get("chat_template_tool_use")}
            shown = render_probes({name: str(text) for name, text in named.items() if text})
            if right and shown and not shown.failure:
                return [
                    chat for chat in right.chats if self._spelled(right.chats, chat) != self._spelled(shown.chats, chat)
                ]
        return []

    def _spelled(self, prompts: Any, chat: str) -> str:
        """A template may spell out the tokens for which another has variables."""
        assert self.resolved.source is not None
        bos, eos = (self.resolved.source.tokens.text_of(role) or "" for role in ("bos", "eos"))
        return str(prompts.get(chat, "")).replace(BOS, bos).replace(EOS, eos).removeprefix(bos)

    async def _chat_counts(self) -> Verdict:
        surplus, prompts = {}, {}
        for name, body in (each for each in probe_requests() if each[0] in PLAIN):
            with suppress(SourceError):
                ids = prompts[name] = source_chat_ids(self.resolved, self._reference, body)
                count = await self._count(body)
                surplus[name] = 0 if count == len(with_prefix(ids, self.resolved.needed.prefix)) else count - len(ids)
        if not surplus:
            raise Unobservable("the source's chat template renders none of the probe chats")
        if not (wrong := [name for name in surplus if surplus[name]]):
            return True, f"by usage.prompt_tokens, {len(surplus)} probe chats get as many tokens as in the source"
        pieces = readable_pieces(self.resolved, prompts[wrong[0]])
        prompt = excerpt("".join(pieces[token] for token in prompts[wrong[0]]), 240)
        example = f'{wrong[0]} gets {_more_or_fewer(surplus[wrong[0]])} than the source\'s "{prompt}"'
        return False, f"by usage.prompt_tokens, the prompts part {_where(surplus)}; {example}"

    async def _logprobs(self) -> list[Outcome]:
        if not self.resolved.generates:
            raise Unobservable(f"the model's kind is {self.resolved.kind}")
        file, metadata = self._file, self.resolved.metadata
        is_quantized = metadata.is_quantized if file else None
        with suppress(*MALFORMED, ZeroDivisionError):  # llama-server gives the size of its weights.
            size, count = self._entry["meta"]["size"], self._entry["meta"]["n_params"]
            is_quantized = 8 * size / count < _LEAST_BITS_OF_A_FLOAT
            # The user may have named another quantization than the one that it runs.
            if not isclose(size, sum(tensor.size or 0 for tensor in metadata.tensors.values()), rel_tol=1e-3):
                file = None
        server = NextTokens(self.client, self.name, self.resolved, self._reference)
        return [await compare_logprobs(self.resolved, server, file, None, is_quantized)]


def _more_or_fewer(surplus: int) -> str:
    return f"{counted(abs(surplus), 'token')} {'more' if surplus > 0 else 'fewer'}"


def _where(surplus: dict[str, int]) -> str:
    """What the differences in length show, from one chat to another."""
    alone = surplus.get(ONE_TURN, 0)
    if surplus.get(TWO_TURNS, alone) != alone:
        return "at each turn"
    if surplus.get(WITH_SYSTEM, alone) != alone:
        return "at the system message" if surplus[WITH_SYSTEM] else "at the default system message"
    return "at their start or end"
