"""Which source was used, how far it was proved, and where its files disagree with each other or with the GGUF."""

from collections.abc import Iterator

from endmark.advice import Advice, Command
from endmark.checks.findings import Problem, Rule, Skipped, note, set_key, warning
from endmark.checks.model import ResolvedModel
from endmark.formats.gguf import keys
from endmark.formats.hf.files import SOURCE_BESIDE_GGUFS, Folder
from endmark.formats.hf.matching import MatchedSource
from endmark.formats.kinship import Kinship
from endmark.text import excerpt, listed

SOURCE_DISAGREES = Rule("""source-disagrees: A source's own files disagree.
    `add_bos_token` or `add_eos_token` contradicts the post-processor, the tokenizer's EOS is not among the stop tokens
    of `generation_config.json`, or a named token or id is not a special token of the vocabulary. Or two files give a
    token different ids, name different special tokens, or hold different chat templates. Or the source is an embedder,
    and the GGUF has a reranker's head. This is a warning.""")
CONVERSION_LOSES = Rule("""conversion-loses: Only the post-processor in `tokenizer.json` says that EOS is appended.
    Older converters miss it, which is how Qwen3-Embedding's GGUFs lost `add_eos_token`. This is a warning.""")
SOURCE_IGNORED = Rule("""source-ignored: The source files beside a GGUF were not used.
    They are unreadable, or belong to another model or another kind of model. This is a note.""")
SOURCE_RELATIVE = Rule("""source-relative: The source has the GGUF's sizes but other weights, as a base model has.
    It is still evidence for the tokenizer, the chat template and the hyperparameters. Its pooling, prompts, head and
    dense layers are used only with `fix --force` or `serve --force`. This is a note, and a warning for an embedder or a
    reranker.""")
SOURCE_FOUND = Rule("""source-found: A source was looked up, and its weights proved to be the GGUF's own.
    This is a note that says which one was used.""")


def check_model(model: ResolvedModel) -> Iterator[Problem]:
    if model.ignored_source:
        yield note(SOURCE_IGNORED, "the files beside the model were not used", model.ignored_source)
    if (matched := model.matched_source) is None:
        return
    if matched.found:
        yield note(SOURCE_FOUND, f"the source is {matched.found}", matched.proof.reason)
    if matched.proof.kinship is Kinship.RELATIVE:
        yield _relative(model, matched)
    elif model.source_is_base_model:
        summary = "the source may be only the base model of this reranker"
        evidence = f"the source is an embedder, but the GGUF has a reranker's head, {keys.CLASSIFIER}"
        advice = Advice("name the reranker's own source; if this is an embedder: ", set_key("pooling=MODE"))
        yield warning(SOURCE_DISAGREES, summary, evidence, advice)
    summary, report = (
        "engines will behave differently, depending on which file each reads",
        warning if matched.named else note,
    )
    if model.is_hf_folder:
        for evidence in _disagreements(model, matched):
            yield report(SOURCE_DISAGREES, summary, evidence, "make the source's files agree", evidence)
        for evidence in (each.evidence for each in matched.source.disagreements if each.is_harmless):
            yield note(SOURCE_DISAGREES, "a file is out of date, and transformers ignores it", evidence, topic=evidence)
        yield from _only_in_post_processor(model, matched)
    else:
        for evidence in _absent_tokens(matched):
            yield report(SOURCE_DISAGREES, summary, evidence, "make sure that this is the source", evidence)


def _relative(model: ResolvedModel, matched: MatchedSource) -> Problem:
    summary = "the source is a relative of this model, such as its base, and not its own source"
    evidence = f"{excerpt(matched.source.name, 200)} has the same sizes, but {matched.proof.reason}"
    advice = "name the model that the GGUF was converted from, since a fine-tune can have another template or tokens"
    if matched.withheld is None or (model.generates and not matched.withheld.declared):
        return note(SOURCE_RELATIVE, summary, evidence, advice)
    forced = listed(Command(name, "--force").hint for name in ("fix", "serve"))
    advice = f"name the model that the GGUF was converted from; {forced} use this one's pooling, head and dense layers"
    return warning(SOURCE_RELATIVE, summary, f"{evidence}, so its pooling, head and dense layers are not used", advice)


def left_unchecked(model: ResolvedModel) -> Iterator[Skipped]:
    if (matched := model.matched_source) and matched.proof.kinship is Kinship.UNPROVED:
        subject = "the source is" if matched.named else "the files beside the GGUF are"
        yield Skipped("source-unproved", f"{subject} used, but unproved to be the model's own: {matched.proof.reason}")
    if matched and model.failed_lookup:
        yield Skipped("source", f"no other source was found: {model.failed_lookup}")
    # A whole source model beside a GGUF is evidence for that GGUF, and is not itself checked.
    source = None if model.has_named_source else model.source
    if source and source.has_weights and isinstance(source.files, Folder):
        yield source_not_checked(str(source.files.root / SOURCE_BESIDE_GGUFS[0]))


def source_not_checked(name: str) -> Skipped:
    return Skipped("folder", f"the source beside it was not checked; name {name}")


def _absent_tokens(matched: MatchedSource) -> Iterator[str]:
    tokens, wrapping = matched.source.tokens, matched.source.added_tokens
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
    yield from (each.evidence for each in source.disagreements if not each.is_harmless)
    for flag, tokens in ("add_bos_token", source.added_tokens.prefix), ("add_eos_token", source.added_tokens.suffix):
        if tokens is not None and source.flags.get(flag, bool(tokens)) != bool(tokens):
            yield (
                f"tokenizer_config.json: {flag} is {str(not tokens).lower()}, but {source.added_tokens.file}: "
                f"{source.added_tokens.key}, which wins, adds {'a' if tokens else 'no'} token there"
            )
    if not model.generates:
        return
    for token in source.eos_ids.usual[:8]:
        if not matched.is_special(token):
            yield f"{source.eos_ids.file}: eos_token_id lists {describe(token)}, which is not a special token"
    eos = matched.by_text(source.tokens.text_of("eos"))
    if eos is not None and source.eos_ids.usual and eos not in source.eos_ids.usual:
        yield (
            f"{source.tokens.named['eos'].file}: eos_token is {describe(eos)}, but {source.eos_ids.file}: "
            f"eos_token_id lists {model.vocabulary.describe_all(source.eos_ids.usual)}"
        )


def _only_in_post_processor(model: ResolvedModel, matched: MatchedSource) -> Iterator[Problem]:
    source = matched.source
    always_added = source.tokens.model_type in ("WordPiece", "Unigram")
    if model.kind == "chat" or always_added or not model.needed.suffix or source.flags.get("add_eos_token"):
        return
    summary = "a GGUF from an older converter will lack add_eos_token, and give wrong results"
    evidence = f"only {'; '.join(map(str, model.suffix.evidence))}"
    yield warning(CONVERSION_LOSES, summary, evidence, "after converting, run `check --source` on the GGUF")
