"""What each value of `tokenizer.ggml.pre` makes llama.cpp do, and which builds know it (src/llama-vocab.cpp).

The patterns are in the dialect of `tokenizers`. tests/real/test_pre_tokenizers.py runs each row in real builds.
"""

from functools import cache
from typing import NamedTuple

from endmark.contract.pre_tokenization import PreTokenizer
from endmark.engines.llama_cpp.builds import Build

DEFAULT = "default"
# A name that runs a SentencePiece vocabulary by its merges, and adds no space prefix.
SENTENCEPIECE_PRE = "sarvam-moe"


class PreBehaviour(NamedTuple):
    """What one value of the key does."""

    pre_tokenizer: PreTokenizer | None
    """None where the vocabulary is not byte-level."""
    ignores_merges: bool = False
    """Whether a piece that is a token stays whole, even if no merges lead to it."""
    escapes_spaces: bool = False
    """Whether the vocabulary is SentencePiece's, with `▁` for a space."""
    prepends: bool = False
    """Whether such a one gets a space before each stretch of text."""


def _splits(*patterns: str, ignores_merges: bool = False) -> PreBehaviour:
    return PreBehaviour(PreTokenizer(patterns), ignores_merges)


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"
_JAPANESE = "[一-龥぀-ゟ゠-ヿ]+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"


def _gpt4(digits: str, word: str = r"\p{L}+", signs: str = _SIGNS + r"[\r\n]*", spaces: str = _SPACES) -> str:
    return "|".join([_CONTRACTION, _LEAD + word, digits, signs, spaces])


def _cased_words(ending: str = "", marks: str = r"\p{M}") -> str:
    """A capital starts a new word."""
    upper, lower = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}{marks}]", rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}{marks}]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _gpt4o(digits: str, word: str) -> str:
    return "|".join([word, digits, _SIGNS + r"[\r\n/]*", _SPACES])


def _deepseek3(rest: str = r"[\r\n]*|" + _SPACES) -> str:
    return r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+" + rest


# Here the sources ask for cased words and for thousands, and this is what the engine makes of it.
_ANY_CASE_WORD = _LEAD + r"[\p{L}\p{M}]+" + _CONTRACTION + "?"
_AFTER_THOUSANDS = r"\P{N}*" + _THOUSANDS
_DEEPSEEK_ASIAN = "[一-龥ࠀ-一가-\ud7ff]+"
_AFMOE_ASIAN = "[一-鿿㐀-䶿\uf900-\ufaff぀-ゟ゠-ヿ･-ﾟ⼀-\u2fdfเ-\u0eff\u1780-\u17ffက-႟ꩠ-ꩿꧠ-\ua9ff가-\ud7afᄀ-ᇿ]+"
_YOUTU_ASIAN = "[가-힣ㄱ-ㆎ]+|[！…“”‘’—：；，、-〿︰-﹏]+|[ㄅ-ㄯ]+|" + _JAPANESE
_JAIS2_SPACES = r"\s*[\r\n]+|" + "".join(rf"\s{{{1 << n}}}(?!\S)|" for n in range(9, 1, -1)) + r"\s{1,2}(?!\S)|\s"
_KIMI_WORD = _LEAD + r"[\p{L}&&[^\p{Han}]]+" + _CONTRACTION + "?"
_GPT4O = _gpt4o(_THREE_DIGITS, _cased_words(_CONTRACTION + "?"))
_SENTENCEPIECE = PreBehaviour(None, escapes_spaces=True)
# The third is the newest build that could be run. What came after it was read in the sources.
RELEASES = _OLDEST, _B9222, _B11549, _LATER = ("b5649", "b9222", "b11549", "newest")

# Each behaviour with its names, by the first build that has them so. A later row overrides an earlier one.
# Where several fit a model, a repair takes the first, so the plainest name of each comes first.
_ROWS: tuple[tuple[PreBehaviour, dict[str, str]], ...] = (
    (
        _splits(_GPT2),
        {
            _OLDEST: "gpt-2 phi-2 mpt olmo jais trillion gigachat roberta-bpe jina-es jina-de jina-v1-en "
            "jina-v2-es jina-v2-de jina-v2-code",
            _B9222: "a.x-4.0 mellum modern-bert exaone4 granite-docling",
        },
    ),
    (
        _splits(_DIGIT, _GPT2),
        {_OLDEST: "smollm starcoder refact command-r codeshell exaone minerva-7b", _B11549: "mellum2"},
    ),
    (
        _splits(_gpt4(_DIGIT)),
        {
            _OLDEST: "qwen2 deepseek-r1-qwen stablelm2 megrez bailingmoe",
            _B9222: "kormo f2llmv2 hunyuan solar-open grok-2 bailingmoe2 llada-moe",
            _LATER: "domyn-edge",
        },
    ),
    (_splits(_gpt4(_THREE_DIGITS)), {_OLDEST: "dbrx smaug-bpe chatglm-bpe glm4"}),
    (
        _splits(_gpt4(_THREE_DIGITS), ignores_merges=True),
        {
            _OLDEST: "llama-bpe llama3 llama-v3 falcon3 pixtral",
            _B9222: "falcon-h1 midm-2.0 jina-v5-nano lfm2",
            _B11549: "glm4 glm5",
        },
    ),
    (_splits(_gpt4(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")), {_B9222: "qwen35"}),
    (
        _splits(_gpt4o(_THREE_DIGITS, _cased_words(_CONTRACTION + "?", marks=""))),
        {_OLDEST: "gpt-4o llama4", _B9222: "kanana2 minimax-m2", _B11549: "talkie"},
    ),
    (_splits(_GPT4O), {_LATER: "gpt-4o llama4 kanana2 minimax-m2 talkie"}),
    (_splits(_GPT4O, ignores_merges=True), {_B11549: "granite-embed-multi-97m", _LATER: "inkling2"}),
    (_splits(_gpt4o(_DIGIT, _cased_words(marks="")), ignores_merges=True), {_OLDEST: "tekken"}),
    (_splits(_gpt4o(_DIGIT, _cased_words()), ignores_merges=True), {_LATER: "tekken pixtral nemotron-3.5-embed"}),
    (_splits(_gpt4o(_THOUSANDS, _cased_words()), ignores_merges=True), {_LATER: "tekken-num3"}),
    (
        _splits(_THREE_DIGITS, _JAPANESE, _deepseek3()),
        {_OLDEST: "deepseek-v3", _B9222: "hunyuan-dense joyai-llm", _B11549: "hy_v4"},
    ),
    (
        _splits(
            r"[\r\n]",
            r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
            r"\s?[!-/:-~！-／：-～‘-‟　-。]+",
            r"\s+\z",
            _DEEPSEEK_ASIAN,
            r"\p{N}+",
        ),
        {_OLDEST: "deepseek-llm"},
    ),
    (_splits(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, _DIGIT), {_OLDEST: "deepseek-coder"}),
    (_splits(r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"), {_OLDEST: "falcon"}),
    (_splits(_BLOOM), {_OLDEST: "bloom poro-chat gpt3-finnish"}),
    (_splits(_BLOOM, _DIGIT), {_OLDEST: "viking"}),
    (_splits(_gpt4(_DIGIT, signs=_SIGNS)), {_OLDEST: "seed-coder"}),
    (_splits(r"\p{N}+", r"(?=([0-9]{3})+(?![0-9]))"), {_OLDEST: "superbpe"}),
    (_splits(r"[\t\n]|    |  ", _DIGIT, r"[\p{P}!-/:-@\[-`{-~]", _GPT2), {_OLDEST: "chameleon"}),
    (_splits("|".join([r"\p{Han}+", _KIMI_WORD, _THREE_DIGITS, _SIGNS + r"[\r\n]*", _SPACES])), {_B9222: "kimi-k2"}),
    (_splits(_gpt4(_THREE_DIGITS, spaces=_JAIS2_SPACES)), {_B9222: "jais-2"}),
    (_splits(_YOUTU_ASIAN, _gpt4o(_DIGIT, _ANY_CASE_WORD), ignores_merges=True), {_B9222: "youtu"}),
    (_splits(_AFTER_THOUSANDS, _gpt4o(_THREE_DIGITS, _ANY_CASE_WORD)), {_B9222: "tiny_aya", _B11549: "cohere2moe"}),
    (_splits(_AFTER_THOUSANDS, _AFMOE_ASIAN, _deepseek3()), {_B9222: "afmoe"}),
    (
        _splits(_gpt4(_DIGIT, r"\p{L}[\p{L}\p{M}]*(?: \p{L}[\p{L}\p{M}]*)*", _SIGNS + r"[\r\n/]?")),
        {_B9222: "exaone-moe"},
    ),
    (_splits(_THREE_DIGITS, _gpt4(r"\p{N}+"), ignores_merges=True), {_B11549: "minicpm5"}),
    (_splits(_THREE_DIGITS, _JAPANESE, _deepseek3(r"|[\r\n]|\s+(?!\S)|\s+"), _DIGIT), {_B11549: "spark2_5"}),
    (_splits("|".join([_LEAD + r"\p{L}+", _DIGIT, _SIGNS + r"[\r\n]*", _SPACES])), {_B11549: "ufakzeka"}),
    (_splits(r"[^\n]+|\n+", _gpt4(_DIGIT)), {_B11549: "laguna"}),
    (_splits(_gpt4(_THREE_DIGITS, "[\\p{L}\\p{M}\u200c\u200d]+")), {_B11549: "k2-horizon"}),
    (
        _splits(_THREE_DIGITS, _JAPANESE, _ANY_CASE_WORD + r"| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES),
        {_LATER: "flint"},
    ),
    (_splits(_THREE_DIGITS + r"| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"), {_LATER: "zonos3"}),
    (_SENTENCEPIECE, {_B9222: "sarvam-moe gemma4", _B11549: "granite-embed-multi-311m", _LATER: "domyn-small"}),
    (PreBehaviour(None, escapes_spaces=True, prepends=True), {_B11549: "mmbert"}),
    (PreBehaviour(None), {_B11549: "whitespace", _LATER: "soprano"}),
    (_splits(r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"), {_OLDEST: DEFAULT}),
)


def pre_tokenizers(build: Build) -> dict[str, PreBehaviour]:
    """The names that a build knows. It refuses a BPE vocabulary with any other."""
    return names_in(build.name)


@cache
def names_in(release: str) -> dict[str, PreBehaviour]:
    return {
        name: behaviour
        for behaviour, names_by_build in _ROWS
        for first_build, names in names_by_build.items()
        if RELEASES.index(first_build) <= RELEASES.index(release)
        for name in names.split()
    }
