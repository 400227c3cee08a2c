"""A model that was trained to look both ways, in an engine that lets each token see only those before it."""

from collections.abc import Iterator

from endmark.checks.model import ResolvedModel
from endmark.checks.preconditions.tokenizer_keys import WILL_NOT_LOAD
from endmark.checks.rule import Fault, Rule
from endmark.contract.compare import Differences
from endmark.engines.llama_cpp.tokenization import is_encoder
from endmark.engines.profile import View
from endmark.formats.gguf import keys
from endmark.formats.gguf.edits import set_flag
from endmark.formats.gguf.values import ValueType
from endmark.text import excerpt

TOKENIZER_ATTENTION = Rule("""tokenizer-attention: The file has lost `attention.causal = false`.
    The source says that its decoder looks both ways, and llama.cpp lets it look back only, so vectors differ. The
    repair writes the key. A BERT looks both ways regardless, but b5649 refuses one without the key.""")


def check(model: ResolvedModel, view: View, differences: Differences) -> Iterator[Fault]:
    metadata = model.metadata
    if not view.llama_vocab or model.facts.is_hf_folder:
        return
    key = metadata.key(keys.CAUSAL)
    value, edits = metadata.values.get(key), (set_flag(key, False),)
    if value and value.type is not ValueType.BOOL:
        flag = False if model.needed.is_bidirectional or is_encoder(metadata) else metadata.flag(key)
        evidence = f"{excerpt(key)} is stored as {value.type_name}, but must be BOOL"
        retyped = () if flag is None else (set_flag(key, flag),)
        yield Fault(TOKENIZER_ATTENTION, WILL_NOT_LOAD, evidence, retyped, "name the source with --source")
    elif found := differences.of("pooling.attention"):
        evidence = f"{found[0].because}, but {excerpt(key)} is {'true' if value else 'absent'}"
        yield Fault(
            TOKENIZER_ATTENTION, "tokens will not see what follows them, so results will differ", evidence, edits
        )
    elif value is None and is_encoder(metadata) and metadata.is_whole_model:
        needs_key = view.llama_vocab.build.needs_causal_key
        summary = WILL_NOT_LOAD if needs_key else "the file runs, but not in older builds such as b5649,"
        evidence = f"{excerpt(key)} is absent"
        yield Fault(TOKENIZER_ATTENTION, summary, evidence, edits, severity="error" if needs_key else "warning")
