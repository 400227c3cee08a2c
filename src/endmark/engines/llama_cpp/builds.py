"""What each known build of llama.cpp does in `llama_vocab::impl::load` (src/llama-vocab.cpp).

A new build should be a new row at the end.
"""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from endmark.formats.gguf import keys


class TokenizerDefaults(NamedTuple):
    """The defaults for one value of `tokenizer.ggml.model`."""

    ids: Mapping[str, int] = {}
    flags: frozenset[str] = frozenset()
    adds_tokens: Literal["by flags", "always", "never"] = "by flags"
    is_bpe: bool = False
    other_ids: Mapping[str, int] = {}
    """Default ids that are neither added to an input nor stop generation."""
    text_ends: tuple[str, ...] = ()
    """Ordinary text that the converter names as the EOT on purpose."""


class Jinja(NamedTuple):
    """The features of llama-server's own Jinja (common/jinja). A template that needs more stops it from starting."""

    statements: frozenset[str]
    syntax: frozenset[str]
    """Of the rarer spellings that the renderer reports."""
    functions: frozenset[str]
    """Filters, methods and global functions. It keeps the first two in one table."""
    tests: frozenset[str]

    def lacking(self, dialect: Iterable[tuple[str, str]]) -> list[str]:
        known = {"statement": self.statements, "syntax": self.syntax, "test": self.tests}
        return sorted(f"the {kind} {name}" for kind, name in dialect if name not in known.get(kind, self.functions))


class Build(NamedTuple):
    name: str
    tokenizers: Mapping[str, TokenizerDefaults]
    stop_names: frozenset[str]
    """Texts that stop whatever the keys say."""
    names_by_key: Mapping[str, tuple[str, ...]]
    """For each id key, the token texts that llama.cpp searches for if the key is absent."""
    flags_by_pre: Mapping[str, str]
    pre_without_bos: frozenset[str]
    pre_forcing_bos: frozenset[str] = frozenset()
    stop_names_by_pre: Mapping[str, tuple[str, ...]] = {}
    spares_harmony_end: bool = False
    """Whether `<|end|>` does not stop where `<|return|>` and `<|call|>`, or their like, end the turn."""
    spares_s_beside: tuple[str, ...] = ()
    """`</s>` does not stop if one of these does."""
    spares_s_with: tuple[str, ...] = ()
    """`</s>` does not stop if one of these is in the vocabulary."""
    dense_layers: Mapping[str, int] = {}
    """How many linear layers an architecture loads after its pooling."""
    yes_no_heads: tuple[str, ...] = ()
    """The architectures that score by two rows of the output table."""
    pooler_heads: tuple[str, ...] = ("bert",)
    """The architectures whose head is `cls`, tanh and `cls.output`."""
    jinja: Jinja | None = None
    """None for a build that starts whatever the template."""
    settings: frozenset[str] = frozenset({keys.SPACE_PREFIX, keys.SQUEEZE_SPACES})
    """The normalizer and whitespace keys that it reads."""
    needs_causal_key: bool = False
    reads_suppress: bool = False
    reads_local_rope_base: bool = False
    passes_parts_on: bool = False
    """Whether no message's text parts are joined for a template that loops over a user's (`jinja/caps.cpp`)."""
    reads_pair_keys: bool = False
    """Whether flags and a rerank prompt shape a pair. Before, it was always BOS A EOS SEP B EOS."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_DEEPSEEK_END = "<｜end▁of▁sentence｜>"
_BPE = TokenizerDefaults({keys.BOS: 11, keys.EOS: 11}, is_bpe=True)
_PLAMO = TokenizerDefaults({keys.BOS: 1, keys.EOS: 2})

B5649 = Build(
    name="b5649",
    tokenizers={
        "llama": TokenizerDefaults({keys.BOS: 1, keys.EOS: 2}, frozenset({keys.ADD_BOS})),
        "bert": TokenizerDefaults(
            {keys.BOS: 101, keys.SEP: 102},
            frozenset({keys.ADD_BOS, keys.ADD_SEP}),
            "always",
            other_ids={keys.UNK: 100, keys.MASK: 103},
        ),
        "gpt2": _BPE,
        "t5": TokenizerDefaults({keys.EOS: 1}, frozenset({keys.ADD_EOS}), other_ids={keys.UNK: 2}),
        "rwkv": TokenizerDefaults(adds_tokens="never", text_ends=("\n\n", "\\n\\n")),
    },
    stop_names=_names("<|eot_id|> <|im_end|> <|end|> <end_of_turn> <|endoftext|> <|eom_id|> <EOT> _<EOT>"),
    names_by_key={
        keys.EOT: (
            *("<|eot_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<EOT>", "_<EOT>"),
            _DEEPSEEK_END,
        ),
        keys.EOM: ("<|eom_id|>",),
        keys.FIM_PRE: ("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>"),
        keys.FIM_SUF: ("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>"),
        keys.FIM_MID: ("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>"),
        keys.FIM_PAD: ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>"),
        keys.FIM_REP: ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
        keys.FIM_SEP: ("<|file_sep|>",),
    },
    flags_by_pre=dict.fromkeys(_names("llama3 llama-v3 llama-bpe falcon3 pixtral tekken chameleon"), keys.ADD_BOS),
    pre_without_bos=_names("chatglm-bpe glm4"),
    needs_causal_key=True,
)


def _with_more_names(build: Build, added: Mapping[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    return {key: names + added.get(key, ()) for key, names in build.names_by_key.items()}


_B9222_JINJA = Jinja(
    statements=_names("set if elif else macro for break continue call filter generation"),
    syntax=frozenset(),
    functions=_names("""abs append capitalize default dictsort endswith first float get indent int items join keys last
        length list lower lstrip map namespace pop raise_exception range reject rejectattr replace reverse rsplit rstrip
        safe select selectattr slice sort split startswith strftime_now string strip title tojson trim upper values"""),
    tests=_names("""boolean callable defined divisibleby eq equalto even false float ge greaterthan gt in integer
        iterable lessthan lower lt mapping ne none number odd sequence string test true undefined upper"""),
)
_NEWEST_JINJA = _B9222_JINJA._replace(
    syntax=_names(r"** // \x"),
    functions=_B9222_JINJA.functions | _names("count d dict format max min sum unique"),
    tests=_B9222_JINJA.tests | {"sameas"},
)

B9222 = B5649._replace(
    name="b9222",
    reads_local_rope_base=True,
    needs_causal_key=False,
    dense_layers={"gemma-embedding": 2},
    yes_no_heads=("qwen3", "qwen3vl"),
    tokenizers={**B5649.tokenizers, "plamo2": _PLAMO, "gemma4": TokenizerDefaults(is_bpe=True)},
    stop_names=B5649.stop_names
    | _names("<|return|> <|call|> <|flush|> <|calls|> </s> [EOT] [EOS] <|end_of_text|> <end_of_utterance>")
    | _names(f"<eos> <turn|> <|tool_response> {_DEEPSEEK_END}"),
    names_by_key=_with_more_names(
        B5649,
        {
            keys.EOT: ("<|end_of_text|>", "[EOT]", "<end_of_utterance>"),
            keys.FIM_PRE: ("<|code_prefix|>", "<|prefix|>"),
            keys.FIM_SUF: ("<|code_suffix|>", "<|suffix|>"),
            keys.FIM_MID: ("<|code_middle|>", "<|middle|>"),
            keys.FIM_PAD: ("[PAD]",),
        },
    ),
    flags_by_pre={
        **B5649.flags_by_pre,
        **dict.fromkeys(_names("falcon-h1 midm-2.0 lfm2 jina-v5-nano"), keys.ADD_BOS),
        **dict.fromkeys(_names("jina-v1-en jina-v2-code roberta-bpe"), keys.ADD_SEP),
    },
    pre_forcing_bos=_names("gemma4"),
    jinja=_B9222_JINJA,
    spares_harmony_end=True,
    spares_s_beside=("<|tool_response>",),
    reads_pair_keys=True,
)

# Commit f5e6915c2, December 2026.
NEWEST = B9222._replace(
    name="newest",
    passes_parts_on=True,
    tokenizers={**B9222.tokenizers, "hybriddna": _BPE, "whitespace": _BPE, "plamo3": _PLAMO},
    stop_names=B9222.stop_names | _names("<|eot|> [e~[ <|ifm|im_end|>"),
    names_by_key=_with_more_names(
        B9222,
        {
            keys.FIM_PRE: ("<|plamo:fim_prefix|>",),
            keys.FIM_SUF: ("<|plamo:fim_suffix|>",),
            keys.FIM_MID: ("<|plamo:fim_middle|>",),
            keys.FIM_SEP: ("<|plamo:file_separator|>",),
        },
    ),
    flags_by_pre={**B9222.flags_by_pre, "tekken-num3": keys.ADD_BOS, "nemotron-3.5-embed": keys.ADD_BOS},
    pre_without_bos=B9222.pre_without_bos | _names("glm5 inkling2"),
    pre_forcing_bos=B9222.pre_forcing_bos | _names("granite-embed-multi-311m"),
    stop_names_by_pre={"flint": ("<|user|>", "<|observation|>")},
    spares_s_beside=("<|tool_response>", "<|plamo:eos|>"),
    spares_s_with=('<rfl:parameter name="',),
    jinja=_NEWEST_JINJA,
    reads_suppress=True,
    settings=B9222.settings | {keys.LOWERCASE, keys.STRIP_ACCENTS, keys.NFC, keys.PREPEND_SCHEME, keys.CLEAN_SPACES},
)

# The loader demands these tokens of any model with such a name.
TOKENS_BY_MODEL_NAME = dict.fromkeys(("phi-3", "phi3"), ("</s>", "<unk>", "<s>", "<|endoftext|>"))
BUILDS = (B5649, B9222, NEWEST)
