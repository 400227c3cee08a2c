"""`verify`'s tokenizer checks: compares the engine's token ids with the source's, on plain and on hard texts."""

from endmark.advice import Advice, Command
from endmark.backends.engine import Engine
from endmark.backends.hf_tokenizer import HfTokenizer
from endmark.checks.catalogue import ABOUT_IDS
from endmark.checks.model import ResolvedModel
from endmark.contract.pre_tokenization import EVERYDAY_TEXTS, TEXTS
from endmark.contract.tokenizer import PLAIN_TEXT, UNIGRAM
from endmark.proof.outcome import Outcome
from endmark.proof.tokens import TokenComparison, why_no_reference
from endmark.repair.diagnosis import Diagnosis
from endmark.text import excerpt

# Every correct conversion tokenizes these like its source.
PLAIN_TEXTS = (
    PLAIN_TEXT,
    "Unquestionably idiosyncratic photosynthesizers",
    *(text for text in EVERYDAY_TEXTS if text == " ".join(text.split())),
)
_HARD = (*(text for text in TEXTS if text not in PLAIN_TEXTS), "ﬁne Ａ café 🦙 \u2603\U0001d11e")
_MOST_ADDED_TOKENS = 512


async def compare_ids(
    resolved: ResolvedModel, engine: Engine, reference: HfTokenizer | None, limitation: str | None
) -> list[Outcome]:
    """`limitation` is the result of `known_limitation`."""
    if resolved.source is None:
        return []
    if reference is None:
        return [Outcome("ids", "skip", why_no_reference(resolved))]
    added = [
        text for token in resolved.source.tokens.added if (text := resolved.source.tokens.texts[token]).strip("▁ ")
    ]
    hard = [*_HARD, *added[:_MOST_ADDED_TOKENS]]
    if resolved.source.tokenizer.kind == UNIGRAM:
        hard = [text.strip() for text in hard]  # SentencePiece strips outer whitespace, and tokenizer.json may not.
    outcomes = []
    for name, texts in ("ids", list(PLAIN_TEXTS)), ("ids-hard-texts", hard):
        outcome = same_ids(name, resolved, texts, await engine.tokenize(texts, parse_special=True), reference)
        if outcome.status == "fail" and texts is hard and limitation:
            cause = f"{outcome.detail}; this cannot be fixed in GGUF metadata, see {limitation} in "
            outcome = Outcome(name, "skip", Advice(cause, Command("check")))
        outcomes.append(outcome)
    return outcomes


def same_ids(
    name: str, resolved: ResolvedModel, texts: list[str], ids: list[list[int]], reference: HfTokenizer
) -> Outcome:
    both = zip(texts, ids, reference.encode(texts), strict=True)
    if not (wrong := [(text, ours, theirs) for text, ours, theirs in both if ours != theirs]):
        return Outcome(name, "pass", f"the engine gives the source's ids for {len(texts)} texts")
    text, ours, theirs = wrong[0]
    example = _shown(text, TokenComparison.of(resolved, ours, theirs))
    return Outcome(name, "fail", f"{len(wrong)} of {len(texts)} texts get different ids; {example}")


def _shown(text: str, tokens: TokenComparison) -> str:
    ours, theirs = tokens.spelled()
    return f'the engine tokenizes "{excerpt(text)}" as "{excerpt(ours)}" and the source as "{excerpt(theirs)}"'


def known_limitation(diagnosis: Diagnosis) -> str | None:
    """Returns the id of a rule that explains differing ids as an engine limitation, unless the tokenizer also has an
    error.
    """
    (profile,) = diagnosis.engines
    found = [each for each in diagnosis.findings if each.rule in ABOUT_IDS and profile in each.engines]
    return found[0].rule if found and found[0].severity != "error" else None
