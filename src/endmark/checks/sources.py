"""Where a source's own files disagree, with each other or with the GGUF."""

from collections.abc import Iterator

from endmark.checks.findings import Skipped
from endmark.checks.model import ResolvedModel
from endmark.checks.rule import Fault, Rule, note, warning
from endmark.formats.hf.files import SOURCE_BESIDE_GGUFS, Folder
from endmark.formats.hf.matching import MatchedSource
from endmark.text import excerpt

SOURCE_DISAGREES = Rule("""source-disagrees: A source's own files disagree.
    A flag contradicts the post-processor, the tokenizer's EOS is not among the generation config's, or a named token or
    id is no special token of the vocabulary. Or the source is an embedder, and the GGUF has a reranker's head. This is
    a warning.""")
CONVERSION_LOSES = Rule("""conversion-loses: Only the post-processor says that a source appends a token.
    Older converters miss it, which is how Qwen3-Embedding's GGUFs lost their suffix. This is a warning.""")
SOURCE_IGNORED = Rule("""source-ignored: The source files beside a GGUF were not used.
    They are unreadable, or belong to another model or another kind of model. This is a note.""")


def check_model(model: ResolvedModel) -> Iterator[Fault | Skipped]:
    matched, is_hf_folder = model.facts.source, model.facts.is_hf_folder
    if ignored := model.facts.ignored_source:
        yield note(SOURCE_IGNORED, "the files beside the model were not used", ignored)
    if matched is None:
        parts = "chat template" if model.generates else "pooling"
        yield Skipped(
            "source", f"the tokenizer, prefix, suffix and {parts} were not compared with a source's; --source does"
        )
        return
    if not matched.named and isinstance(files := matched.source.files, Folder) and matched.source.has_weights:
        yield source_not_checked(str(files.root / SOURCE_BESIDE_GGUFS[0]))
    if model.kind == "chat" and not model.facts.source_rendering:
        yield Skipped(
            "source", "the chat template was not compared, as the source has none; --source with one that has does"
        )
    if model.source_is_a_parent:
        summary = "the source may be the model's parent, and was not allowed to change its kind"
        evidence = "the source is an embedder, but the GGUF has a reranker's head, cls.output.weight"
        cure = "name the reranker's own source; if this is an embedder: `endmark fix --set pooling=MODE`"
        yield warning(SOURCE_DISAGREES, summary, evidence, cure)
    for evidence in _disagreements(model, matched) if is_hf_folder else _absent_tokens(matched):
        cure = "make the source's files agree" if is_hf_folder else "make sure that this is the source"
        fault = warning if matched.named else note
        yield fault(SOURCE_DISAGREES, "tools will differ, by the file that each reads", evidence, cure, evidence)
    if is_hf_folder:
        yield from _stated_once(model, matched)


def source_not_checked(name: str) -> Skipped:
    return Skipped("folder", f"the source beside it was not checked; name {name}")


def _absent_tokens(matched: MatchedSource) -> Iterator[str]:
    tokens, wrapping = matched.source.tokens, matched.source.wrapping
    for role in ("bos", "eos"):
        if (text := tokens.text_of(role)) and matched.by_text(text) is None:
            yield f"{tokens.named[role].file}: {role}_token is {excerpt(text)}, which is not in the vocabulary"
    for token in dict.fromkeys((wrapping.prefix or ()) + (wrapping.suffix or ())):
        if matched.token(token) is None:
            name = excerpt(token.text or f"id {token.id}")
            yield f"{wrapping.file}: {wrapping.key} adds {name}, which is not in the vocabulary"


def _disagreements(model: ResolvedModel, matched: MatchedSource) -> Iterator[str]:
    source, describe = matched.source, model.vocabulary.describe
    yield from _absent_tokens(matched)
    for flag, tokens in ("add_bos_token", source.wrapping.prefix), ("add_eos_token", source.wrapping.suffix):
        if tokens is not None and source.flags.get(flag, bool(tokens)) != bool(tokens):
            yield (
                f"tokenizer_config.json: {flag} is {str(not tokens).lower()}, but {source.wrapping.file}: "
                f"{source.wrapping.key}, which wins, adds {'a' if tokens else 'no'} token there"
            )
    if not model.generates:
        return
    for token in source.ends.usual[:8]:
        if not matched.is_special(token):
            yield f"{source.ends.file}: eos_token_id lists {describe(token)}, which is no special token"
    eos = matched.by_text(source.tokens.text_of("eos"))
    if eos is not None and source.ends.usual and eos not in source.ends.usual:
        yield (
            f"{source.tokens.named['eos'].file}: eos_token is {describe(eos)}, but {source.ends.file}: "
            f"eos_token_id lists {model.vocabulary.describe_all(source.ends.usual)}"
        )


def _stated_once(model: ResolvedModel, matched: MatchedSource) -> Iterator[Fault]:
    source = matched.source
    always_added = source.tokens.model_type in ("WordPiece", "Unigram")
    if model.kind == "chat" or always_added or not model.needed.suffix or source.flags.get("add_eos_token"):
        return
    summary = "a GGUF from an older converter will lack add_eos_token, and give wrong results"
    evidence = f"only {'; '.join(map(str, model.suffix.evidence))}"
    yield warning(CONVERSION_LOSES, summary, evidence, "after converting, look at the GGUF with `check --source`")
