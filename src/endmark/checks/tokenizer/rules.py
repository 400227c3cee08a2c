"""Whatever makes an engine's ids differ from the source's: token texts and types, merges, spaces and normalizers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from endmark.advice import Advice, Command
from endmark.checks.findings import (
    CONVERT_AGAIN,
    NAME_THE_SOURCE,
    RESTORE,
    SERVE_WITH_SOURCE,
    Problem,
    Rule,
    choose_token,
    warning,
)
from endmark.checks.model import ResolvedModel
from endmark.checks.tokenizer import pre_tokenizer
from endmark.checks.tokenizer.needed import needed_tokenizer
from endmark.contract.compare import Comparison
from endmark.contract.tokenizer import SENTENCEPIECE, WORDPIECE, Mismatch, Tokenizer
from endmark.contract.values import Edit, Known, Origin, Unknown
from endmark.engines.llama_cpp.tokenization import applied_tokenizer
from endmark.engines.llama_cpp.vocab import LlamaVocab
from endmark.engines.registry import PROFILES
from endmark.formats.gguf import keys
from endmark.text import excerpt

TOKENIZER_TOKENS = Rule("""tokenizer-tokens: A token has another text than in the source.
    An ordinary token is misspelled, an added token was converted as padding, or the unknown token has another id. The
    repair writes the source's. It is a warning where a special token was renamed or has no embedding row, because
    fine-tunes do that on purpose.""")
TOKENIZER_TYPES = Rule("""tokenizer-types: A token has the wrong type in `token_type`.
    An added token that is neither CONTROL nor USER_DEFINED is split into several tokens, and ordinary text that is
    CONTROL or UNUSED is missing from replies. The repair retypes only those tokens.""")
TOKENIZER_MERGES = Rule("""tokenizer-merges: The BPE merges or the token scores are not the source's.
    They are truncated or changed, so words are split into other tokens. The repair writes the source's. Without a
    source, far too few merges or no scores are a warning.""")
TOKENIZER_SPACES = Rule("""tokenizer-spaces: The engine adds or drops a space where the source does not.
    The repair sets `add_space_prefix` or `remove_extra_whitespaces`. llama.cpp also repeats the space prefix after each
    special token. No key changes that, so it is a warning.""")
TOKENIZER_NORMALIZER = Rule("""tokenizer-normalizer: The engine normalizes text differently from the source.
    The repair sets the keys for lowercasing, accents, NFC and SentencePiece's `precompiled_charsmap`. What no key can
    express is an error if it changes plain English, and otherwise a warning, such as Qwen's NFC. Ollama 0.13.1 to
    0.24 has this error with `nomic-bert`, for which it does not lowercase.""")

# For each setting: its rule, and the text that is then tokenized differently.
_SETTINGS = {
    "space_prefix": (TOKENIZER_SPACES, "the first word of each text is"),
    "space_after_special": (TOKENIZER_SPACES, "the first word after a special token is"),
    "squeezes_spaces": (TOKENIZER_SPACES, "runs of spaces are"),
    "lowercases": (TOKENIZER_NORMALIZER, "words with capitals are"),
    "strips_accents": (TOKENIZER_NORMALIZER, "words with accents are"),
    "composes": (TOKENIZER_NORMALIZER, "decomposed accents are"),
    "charsmap": (TOKENIZER_NORMALIZER, "line breaks, ligatures and full-width letters are"),
    "rewrite": (TOKENIZER_NORMALIZER, "text that the source normalizes is"),
}
# A vocabulary of this size has real merges or scores, and at least one merge for every other token.
_REAL_SIZE = 1024


def needed(model: ResolvedModel) -> dict[str, object]:
    turn_tokens = frozenset({*model.stops.reasons, *model.turns.delimiters})
    tokenizer, source = needed_tokenizer(model, turn_tokens, model.source_tokenizer_mismatch), model.source
    if source is None or tokenizer is None:
        return {"tokenizer": model.unverified(Known(tokenizer))}
    if not model.is_hf_folder and (gap := source.why_tokenizer_unknown or _ambiguity(tokenizer)):
        return {"tokenizer": Unknown(f"the source's is known only in part: {gap}", "tokenizer", Known(tokenizer))}
    return {"tokenizer": tokenizer}


def _ambiguity(tokenizer: Tokenizer) -> str | None:
    settings = {SENTENCEPIECE: ("space_prefix",), WORDPIECE: ("lowercases", "strips_accents")}
    is_unsettled = any(getattr(tokenizer, name) is None for name in settings.get(tokenizer.kind or "", ()))
    return "tokenizer_config.json contradicts the tokenizer's own settings" if is_unsettled else None


def check_header(model: ResolvedModel, comparison: Comparison, vocab: LlamaVocab) -> Iterator[Problem]:
    needed, applied = model.needed.tokenizer, comparison.applied.tokenizer
    if applied is None or comparison.applied.origin is not Origin.GGUF:
        return
    if needed is None or needed.kind is None:
        yield from _implausible(model, applied)
    is_uncased = applied_tokenizer(model.metadata, vocab).lowercases and not (needed and needed.lowercases is False)
    if is_uncased and applied.lowercases is False:
        yield _never_lowercased(comparison.engine)
    yield from pre_tokenizer.check_name(model, comparison, vocab.build)


def _never_lowercased(engine: str) -> Problem:
    return Problem(
        TOKENIZER_NORMALIZER,
        "words with capitals will become the unknown token",
        "the model is uncased, but the engine does not lowercase for it, so different texts can get the same vector",
        Advice(f"{PROFILES[engine].upgrade}, lowercase the texts yourself, or use ", Command("serve")),
        explains=("tokenizer.lowercases",),
    )


def _implausible(model: ResolvedModel, applied: Tokenizer) -> Iterator[Problem]:
    size = len(model.vocabulary)
    if size < _REAL_SIZE:
        return
    summary = "words are probably split into too many tokens"
    if applied.merges is not None and 2 * len(applied.merges) < size - _REAL_SIZE:
        evidence = f"{keys.MERGES} has {len(applied.merges):,} entries for {size:,} tokens"
        yield warning(TOKENIZER_MERGES, summary, evidence, NAME_THE_SOURCE)
    elif applied.scores is not None and _are_all_equal(applied.scores[: size // 2]):
        state = "is the same for all tokens" if keys.SCORES in model.metadata.values else "is absent"
        yield warning(TOKENIZER_MERGES, summary, f"{keys.SCORES} {state}, so no token is preferred", NAME_THE_SOURCE)


def _are_all_equal(scores: Sequence[float]) -> bool:
    return bool(scores) and all(score == scores[0] for score in scores)


def explain(model: ResolvedModel, comparison: Comparison) -> Iterator[Problem]:
    for difference in *comparison.differences, *comparison.tolerated:
        if (example := difference.example) and (problem := _problem(model, comparison, example)):
            problem = replace(problem, topic=example.part)
            if not example.is_slight:
                yield problem
            else:
                unfixable = (problem,) if problem.if_unfixable is None else problem.if_unfixable
                yield from (replace(each, edit=None, severity="warning") for each in unfixable)


def _problem(model: ResolvedModel, comparison: Comparison, example: Mismatch) -> Problem | None:
    """None for the tokenizer type and the pre-tokenizer, which are checked together with their keys."""
    match example.part:
        case "merges" | "scores":
            return _merges(model, comparison, example)
        case "unknown":
            return _unknown_token(model, example)
        case "misspelled" | "absent" | "renamed" | "beyond":
            return _texts(model, example)
        case "not_whole" | "mistyped":
            return _types(model, comparison, example)
        case part if part in _SETTINGS:
            return _setting(model, example)
    return None


def _merges(model: ResolvedModel, comparison: Comparison, example: Mismatch) -> Problem:
    needed, applied = model.needed.tokenizer, comparison.applied.tokenizer
    assert needed is not None and applied is not None
    if needed.merges is not None and applied.merges is not None:
        sizes = f"{keys.MERGES} has {len(applied.merges):,} entries and the source {len(needed.merges):,}"
        evidence = f"{sizes}; at the first that differs, {pre_tokenizer.both_results(example)}"
    else:
        ours, theirs = map(example.quoted, (example.applied, example.needed))
        evidence = f"for {excerpt(example.text)}, {keys.SCORES} gives {ours} and the source {theirs}"
        evidence += "" if keys.SCORES in model.metadata.values else ", because the key is absent"
    edit = Edit(f"tokenizer.{example.part}")
    return Problem(TOKENIZER_MERGES, "words are split into the wrong tokens", evidence, RESTORE, edit=edit)


def _unknown_token(model: ResolvedModel, example: Mismatch) -> Problem:
    theirs, ours = map(model.vocabulary.describe, example.tokens)
    return Problem(
        TOKENIZER_TOKENS,
        "text outside the vocabulary becomes an ordinary token, and not the unknown token",
        f"{keys.UNK} makes it {ours}, and the source {theirs}",
        choose_token(keys.UNK),
        edit=Edit("tokenizer.unknown", example.tokens[0]),
    )


def _texts(model: ResolvedModel, example: Mismatch) -> Problem:
    vocabulary, first = model.vocabulary, example.tokens[0]
    held = f'"{excerpt(vocabulary.text(first))}"' if first in vocabulary else "absent"
    others = f", and {len(example.tokens) - 1:,} more differ in that way" if len(example.tokens) > 1 else ""
    return Problem(
        TOKENIZER_TOKENS,
        "a token of the source is split into several tokens",
        f'id {first} is "{excerpt(example.needed[0])}" in the source and {held} here{others}',
        "nothing needs doing unless prompts hold that text" if example.is_slight else CONVERT_AGAIN,
        edit=Edit("tokenizer.texts", example.tokens),
    )


def _types(model: ResolvedModel, comparison: Comparison, example: Mismatch) -> Problem | None:
    # The chat template's special tokens have a rule of their own.
    of_template = set(comparison.tokens("special_tokens", "split"))
    if not (tokens := [token for token in example.tokens if token not in of_template]):
        return None
    named, typed = model.vocabulary.describe_all(tokens), f"{keys.TOKEN_TYPES} has {example.applied[0]} there"
    if example.part == "not_whole":
        summary = "added tokens will each be split into several tokens"
        evidence = f"the source has {named} as added tokens, but {typed}"
    else:
        summary = "some text will be missing from replies, or be taken for a special token in prompts"
        evidence = f"the source has {named} as ordinary text, but {typed}"
    return Problem(TOKENIZER_TYPES, summary, evidence, RESTORE, edit=Edit("tokenizer.types", tokens))


def _setting(model: ResolvedModel, example: Mismatch) -> Problem:
    needed, (rule, subject) = model.needed.tokenizer, _SETTINGS[example.part]
    assert needed is not None
    evidence = pre_tokenizer.both_results(example)
    if example.part == "charsmap":
        result, text = excerpt(example.needed[0]), excerpt(example.text)
        evidence = f'{keys.CHARSMAP} is not the table of the source, which turns "{text}" into "{result}"'
    by_ids = "this cannot be fixed in GGUF metadata; send token ids from the source's tokenizer"
    summary = f"{subject} tokenized wrongly"
    problem = Problem(rule, summary, evidence, by_ids if model.generates else SERVE_WITH_SOURCE)
    unfixable = replace(problem, severity="warning" if example.part == "composes" else "error", topic=example.part)
    return replace(
        problem,
        edit=Edit(f"tokenizer.{example.part}", bool(getattr(needed, example.part))),
        # Only an older build cannot be told WordPiece's settings, and `tokenizer-differs` reports that.
        if_unfixable=() if needed.kind == WORDPIECE else (unfixable,),
    )
