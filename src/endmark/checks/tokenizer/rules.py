"""Whatever else makes an engine's ids differ from the source's: kind, tokens, types, merges, spaces and normalizers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from endmark.checks.findings import Skipped
from endmark.checks.model import ResolvedModel
from endmark.checks.preconditions.tokenizer_keys import RESTORE
from endmark.checks.rule import CONVERT_AGAIN, NAME_THE_SOURCE, SERVE_WITH_SOURCE, Fault, Rule, choose_token, warning
from endmark.checks.tokenizer import array_edits
from endmark.checks.tokenizer.pre_tokenizer import shown_both_ways
from endmark.contract.compare import Differences, slight_mismatches
from endmark.contract.tokenizer import WORDPIECE, Aspect, Mismatch, Tokenizer
from endmark.engines.profile import View
from endmark.formats.gguf import keys
from endmark.formats.gguf.edits import remove, set_flag, set_text, set_token
from endmark.formats.gguf.metadata import Edit
from endmark.text import excerpt

TOKENIZER_TOKENS = Rule("""tokenizer-tokens: A token has another text than in the source.
    An ordinary token is misspelled, an added one was converted as padding, or unknown text gets another id. The
    repair writes the source's. It is a warning where a marker was renamed or has no row, as fine-tunes do that on
    purpose.""")
TOKENIZER_TYPES = Rule("""tokenizer-types: A token's type breaks it up or hides it.
    An added token that is not CONTROL or USER_DEFINED falls into pieces, and text that is CONTROL or UNUSED is
    missing from replies. The repair retypes those tokens alone.""")
TOKENIZER_MERGES = Rule("""tokenizer-merges: Tokens form in another order than in the source, or not at all.
    The merges or the scores are cut short or changed, and the repair writes the source's. Without a source, far too
    few merges or no scores are a doubt.""")
TOKENIZER_SPACES = Rule("""tokenizer-spaces: A space is added or dropped where the source does otherwise.
    The repair sets `add_space_prefix` or `remove_extra_whitespaces`. It is a warning that llama.cpp repeats the
    space after each marker, as no key changes that.""")
TOKENIZER_NORMALIZER = Rule("""tokenizer-normalizer: The engine normalizes text in another way than the source.
    The repair sets the keys for case, accents, NFC and SentencePiece's table. What no key expresses is an error if
    it touches plain English, and otherwise a warning, such as Qwen's NFC.""")
TOKENIZER_MARKERS = Rule("""tokenizer-markers: transformers splits some of a GGUF's special tokens into pieces.
    It leaves out those with characters such as `｜` in a byte-level vocabulary. This is a warning; `export` and
    `for_transformers` keep them whole.""")

# For each setting: its rule, what happens, and the flag that holds it.
_SETTINGS: dict[Aspect, tuple[Rule, str, str | None]] = {
    "space_prefix": (
        TOKENIZER_SPACES,
        "the first word of each text reaches the model as another token",
        keys.SPACE_PREFIX,
    ),
    "marker_space": (TOKENIZER_SPACES, "the first word after a marker reaches the model as another token", None),
    "squeezes_spaces": (TOKENIZER_SPACES, "runs of spaces reach the model as other tokens", keys.SQUEEZE_SPACES),
    "lowercases": (TOKENIZER_NORMALIZER, "words with capitals reach the model as other tokens", keys.LOWERCASE),
    "strips_accents": (TOKENIZER_NORMALIZER, "words with accents reach the model as other tokens", keys.STRIP_ACCENTS),
    "composes": (TOKENIZER_NORMALIZER, "decomposed accents reach the model as other tokens", keys.NFC),
    "charsmap": (TOKENIZER_NORMALIZER, "line breaks, ligatures and wide letters reach the model as other tokens", None),
    "rewrite": (TOKENIZER_NORMALIZER, "text that the source normalizes reaches the model as other tokens", None),
}
# A vocabulary of this size has real merges or scores, and at least one merge for every other token.
_REAL_SIZE = 1024


def check_model(model: ResolvedModel) -> Iterator[Skipped]:
    if model.source and model.source.tokenizer_gap and not model.facts.is_hf_folder:
        yield Skipped("tokenizer", f"how the source splits text is not known, as {model.source.tokenizer_gap}")


def check(model: ResolvedModel, view: View, differences: Differences) -> Iterator[Fault]:
    needed, applied = model.needed.tokenizer, view.applied.tokenizer
    if split := view.applied.lost_markers:
        first = excerpt(model.vocabulary.text(split[0]))
        evidence = f'it leaves out {model.vocabulary.describe_all(split)}, and so takes "{first}" letter by letter'
        cure = "use endmark.for_transformers(), or `endmark export`"
        summary = "special tokens will be split into pieces"
        yield Fault(TOKENIZER_MARKERS, summary, evidence, cure=cure, severity="warning", only_if_chosen=True)
    if not view.llama_vocab or applied is None or model.facts.is_hf_folder:
        return
    if needed is None or needed.kind is None:
        yield from _doubts(model, applied)
    if needed is None:
        return
    examples = [difference.example for difference in differences if difference.example]
    for example in (*examples, *slight_mismatches(model.needed, view.applied)):
        if fault := _fault(model, view, needed, applied, example):
            fault = replace(fault, topic=example.aspect)
            yield replace(fault, edits=(), severity="warning") if example.is_slight else fault


def _doubts(model: ResolvedModel, applied: Tokenizer) -> Iterator[Fault]:
    size = len(model.vocabulary)
    if size < _REAL_SIZE:
        return
    summary = "words are probably split into more pieces than in training"
    if applied.merges is not None and 2 * len(applied.merges) < size - _REAL_SIZE:
        evidence = f"{keys.MERGES} has {len(applied.merges):,} entries for {size:,} tokens"
        yield warning(TOKENIZER_MERGES, summary, evidence, NAME_THE_SOURCE)
    elif applied.scores is not None and _are_all_alike(applied.scores[: size // 2]):
        state = "is the same for all" if keys.SCORES in model.metadata.values else "is absent"
        yield warning(TOKENIZER_MERGES, summary, f"{keys.SCORES} {state}, so no token is preferred", NAME_THE_SOURCE)


def _are_all_alike(scores: Sequence[float]) -> bool:
    return bool(scores) and all(score == scores[0] for score in scores)


def _fault(model: ResolvedModel, view: View, needed: Tokenizer, applied: Tokenizer, example: Mismatch) -> Fault | None:
    match example.aspect:
        case "merges" | "scores":
            return _merges(model, needed, applied, example)
        case "misspelled" | "absent" | "renamed" | "beyond" | "unknown":
            return _texts(model, example)
        case "broken_up" | "mistyped":
            return _types(model, view, example)
        case aspect if aspect in _SETTINGS:
            return _setting(model, view, needed, example)
    return None


def _merges(model: ResolvedModel, needed: Tokenizer, applied: Tokenizer, example: Mismatch) -> Fault:
    summary = "words are split into other pieces than in training"
    if needed.merges is not None and applied.merges is not None:
        sizes = f"{keys.MERGES} has {len(applied.merges):,} entries and the source {len(needed.merges):,}"
        evidence = f"{sizes}; at the first that differs, {shown_both_ways(example)}"
        return Fault(TOKENIZER_MERGES, summary, evidence, array_edits.merges(model), RESTORE)
    ours, theirs = map(example.quoted, (example.applied, example.needed))
    evidence = f"for {excerpt(example.text)}, {keys.SCORES} gives {ours} and the source {theirs}"
    evidence += "" if keys.SCORES in model.metadata.values else ", as the key is absent"
    return Fault(TOKENIZER_MERGES, summary, evidence, array_edits.scores(model), RESTORE)


def _texts(model: ResolvedModel, example: Mismatch) -> Fault:
    vocabulary, first = model.vocabulary, example.tokens[0]
    if example.aspect == "unknown":
        theirs, ours = map(vocabulary.describe, example.tokens)
        evidence = f"{keys.UNK} makes it {ours}, and the source {theirs}"
        edits: tuple[Edit, ...] = (set_token(model.metadata, keys.UNK, first),) if first in vocabulary else ()
        return Fault(
            TOKENIZER_TOKENS,
            "text that no token spells reaches the model as a word",
            evidence,
            edits,
            choose_token(keys.UNK),
        )
    held = f'"{excerpt(vocabulary.text(first))}"' if first in vocabulary else "absent"
    others = f", and {len(example.tokens) - 1:,} more differ so" if len(example.tokens) > 1 else ""
    evidence = f'id {first} is "{excerpt(example.needed[0])}" in the source and {held} here{others}'
    cure = "none is needed unless prompts hold that text" if example.is_slight else CONVERT_AGAIN
    edits = () if example.is_slight else array_edits.tokens(model, example.tokens)
    return Fault(TOKENIZER_TOKENS, "a token of the source's falls into pieces", evidence, edits, cure)


def _types(model: ResolvedModel, view: View, example: Mismatch) -> Fault | None:
    vocabulary = model.vocabulary
    # The turn markers have a rule of their own.
    tokens = [t for t in example.tokens if not (t in model.needed.markers and view.applied.splits(t))]
    if not tokens:
        return None
    typed = f"{vocabulary.describe_all(tokens)}, but {keys.TOKEN_TYPES} has {example.applied[0]} there"
    if example.aspect == "broken_up":
        summary, evidence = "added tokens will be split into pieces", f"the source matches whole {typed}"
    else:
        summary = "some text will be missing from replies, or be cut out of prompts"
        evidence = f"the source has as plain text {typed}"
    return Fault(TOKENIZER_TYPES, summary, evidence, array_edits.types(model, tokens), RESTORE)


def _setting(model: ResolvedModel, view: View, needed: Tokenizer, example: Mismatch) -> Fault | None:
    rule, summary, flag = _SETTINGS[example.aspect]

    def cures(edits: tuple[Edit, ...]) -> bool:
        return bool(edits) and not model.differences(view.name, edits).of(f"tokenizer.{example.aspect}")

    wanted = bool(getattr(needed, example.aspect))
    options: list[tuple[Edit, ...]] = [(set_flag(flag, wanted),)] if flag else []
    if example.aspect == "space_prefix":
        options.append((set_text(keys.PREPEND_SCHEME, "first") if wanted else remove(keys.PREPEND_SCHEME),))
    elif example.aspect == "charsmap":
        options.append(array_edits.charsmap(model))
    edits = () if example.is_slight else next(filter(cures, options), ())
    if not edits and needed.kind == WORDPIECE:
        return None  # An older build, of which `tokenizer-differs` tells.
    evidence = shown_both_ways(example)
    if example.aspect == "charsmap":
        result, text = excerpt(example.needed[0]), excerpt(example.text)
        evidence = f'{keys.CHARSMAP} is not the table of the source, which makes "{result}" of "{text}"'
    cure = "no key cures it; send ids from the source's tokenizer" if model.generates else SERVE_WITH_SOURCE
    is_rare = not edits and example.aspect == "composes"
    return Fault(rule, summary, evidence, edits, cure, severity="warning" if is_rare else "error")
