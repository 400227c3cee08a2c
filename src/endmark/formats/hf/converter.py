"""What llama.cpp's converter looks up before it converts a folder: its architecture, and a hash of its tokenizer."""

from hashlib import sha256
from typing import TYPE_CHECKING

from endmark.contract.pre_tokenization import pre_tokenizer_document
from endmark.contract.tokenizer import BYTE_LEVEL, WORDPIECE
from endmark.formats.hf import steps
from endmark.formats.hf.files import read_text
from endmark.formats.hf.steps import StepsCannotRun
from endmark.models import converter
from endmark.models.hf_classes import GENERIC_TOKENIZERS, PATTERN_OF_TOKENIZER_CLASS

if TYPE_CHECKING:
    from endmark.formats.hf.source import Source


def converted_architecture(source: "Source") -> str | None:
    own = next(iter(source.architectures), None)
    return own if own in converter.ARCHITECTURES_THAT_IGNORE_TEXT_CONFIG else next(iter(source.text_architectures), own)


def pre_tokenizer_hashes(source: "Source") -> tuple[str, ...]:
    """The hashes that the converter may get, which depend on the release of transformers. Empty if it takes none.

    transformers 4 runs tokenizer.json and obeys `add_bos_token`. transformers 5 may use its class's pre-tokenizer.
    """
    is_hashed = converted_architecture(source) in converter.ARCHITECTURES_WITH_HASH
    if not is_hashed or source.tokenizer.kind not in (BYTE_LEVEL, WORDPIECE) or source.has_own_tokenizer_code:
        return ()
    document = read_text(source.files, source.folder + "tokenizer.json")
    if not document or source.files.has(source.folder + "tokenizer.model"):
        return ()
    pattern = PATTERN_OF_TOKENIZER_CLASS.get(source.tokenizer_class.removesuffix("Fast"))
    try:
        encodings = steps.encode(document, pattern and pre_tokenizer_document((pattern,)), converter.HASHED_TEXT)
    except StepsCannotRun:
        return ()

    def by_class(role: str) -> list[int]:
        token = source.tokens.ids.get(source.tokens.text_of(role) or "")
        return [token] if token is not None and source.adds_by_class(role) else []

    variants = [with_special for with_special, _ in encodings]
    if not source.tokenizer_class.startswith(GENERIC_TOKENIZERS) and source.flags:
        variants += [[*by_class("bos"), *plain, *by_class("eos")] for _, plain in encodings]
    return tuple(dict.fromkeys(sha256(str(ids).encode()).hexdigest() for ids in variants))
