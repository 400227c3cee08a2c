"""A source's vocabulary and its named special tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from endmark.contract.vocabulary import TokenType
from endmark.formats.hf.files import Files, Node, read_json, read_text
from endmark.models.gguf_conversion import looks_special

MAX_TOKENS = 1 << 21  # The largest vocabulary in use has 900,000.
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


class SourceToken(NamedTuple):
    """A token as a source's files refer to it: by the source's id, by its text, or by both."""

    id: int | None
    text: str | None


@dataclass(frozen=True)
class NamedToken:
    text: str | None
    """None where the file says null."""
    file: str


@dataclass(frozen=True)
class SourceTokens:
    texts: Mapping[int, str]
    complete: bool
    """False where only the added tokens are known, as beside a SentencePiece model."""
    added: Mapping[int, bool]
    """Added tokens, and whether each is marked special."""
    named: Mapping[str, NamedToken]
    """By role: `bos`, `eos` and so on."""
    model_type: str
    """`BPE`, `Unigram`, `WordPiece`, or empty if unknown."""
    strips_spaces: bool = False
    """Whether an added token takes in the white space beside it."""

    @cached_property
    def ids(self) -> dict[str, int]:
        return {text: token for token, text in self.texts.items()}

    def text_of(self, role: str) -> str | None:
        return self.named[role].text if role in self.named else None

    def gguf_type_of_added(self, token: int) -> TokenType:
        """The type that llama.cpp's converter gives to an added token."""
        text = self.texts[token]
        is_control = self.added[token] or looks_special(text) or any(text == each.text for each in self.named.values())
        return TokenType.CONTROL if is_control else TokenType.USER_DEFINED


def read_tokens(files: Files, folder: str, tokenizer: Node, config: Node) -> SourceTokens:
    texts, model_type = _from_tokenizer(tokenizer["model"]) if tokenizer else _from_plain_files(files, folder)
    complete = bool(texts)
    entries = [(_id(entry["id"]), entry) for entry in tokenizer["added_tokens"].items()]
    decoder = config["added_tokens_decoder"]
    for key in decoder.get(dict, {}):
        if not (key.isascii() and key.isdigit() and len(key) < 8 and int(key) < MAX_TOKENS):
            raise decoder.wrong("keyed by token id")
        entries.append((int(key), decoder[key]))
    added: dict[int, bool] = {}
    # In reverse, so that tokenizer.json has the last word on a token's text.
    for token, entry in reversed(entries):
        texts[token] = entry["content"].require(str)
        added[token] = added.get(token, False) or entry["special"].get(bool, False)
    if not entries:
        for text, token in _id_table(read_json(files, folder + "added_tokens.json")).items():
            texts[token], added[token] = text, False
    strips_spaces = any(entry["lstrip"].value or entry["rstrip"].value for _, entry in entries)
    return SourceTokens(texts, complete, added, _named(files, folder, config), model_type, strips_spaces)


def _from_tokenizer(model: Node) -> tuple[dict[int, str], str]:
    vocab = model["vocab"]
    if isinstance(vocab.value, list):
        if not all(type(entry) is list and entry and type(entry[0]) is str for entry in vocab.value):
            raise vocab.wrong("a list of [token, score] pairs")
        return {token: entry[0] for token, entry in enumerate(vocab.value)}, "Unigram"
    # Old files do not name their type.
    guessed = "WordPiece" if model["continuing_subword_prefix"].value == "##" else "BPE"
    return {token: text for text, token in _id_table(vocab).items()}, model["type"].get(str, guessed)


def _from_plain_files(files: Files, folder: str) -> tuple[dict[int, str], str]:
    if lines := read_text(files, folder + "vocab.txt"):
        return dict(enumerate(lines.rstrip("\n").split("\n"))), "WordPiece"
    table = _id_table(read_json(files, folder + "vocab.json"))
    return {token: text for text, token in table.items()}, "BPE" if table else ""


def _id_table(node: Node) -> dict[str, int]:
    table: dict[str, int] = node.get(dict, {})
    if all(type(token) is int and 0 <= token < MAX_TOKENS for token in table.values()):
        return table
    return {text: _id(node[text]) for text in table}


def _id(node: Node) -> int:
    token = node.require(int)
    if not 0 <= token < MAX_TOKENS:
        raise node.wrong(f"an id from 0 to {MAX_TOKENS - 1:,}")
    return token


def _named(files: Files, folder: str, config: Node) -> dict[str, NamedToken]:
    documents = [config]
    if "added_tokens_decoder" not in config:
        documents.append(read_json(files, folder + "special_tokens_map.json"))
    return {
        role: NamedToken(token_text(document[f"{role}_token"]), document.file)
        for document in documents
        for role in _ROLES
        if f"{role}_token" in document
    }


def token_text(node: Node) -> str | None:
    if isinstance(node.value, dict):
        return node["content"].require(str)
    if node and not isinstance(node.value, str):
        raise node.wrong('a token: a string, an object with "content", or null')
    return node.get(str, "") or None
