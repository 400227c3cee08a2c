"""Patches to GGUF keys, each with the type that engines demand."""

from collections.abc import Iterable, Mapping

from endmark.contract.vocabulary import TokenType
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import Metadata, NonKeyPatch, Patch
from endmark.formats.gguf.values import Value, ValueType, boolean, int32_array, string, uint32
from endmark.text import excerpt, listed


def set_token(metadata: Metadata, key: str, token: int) -> Patch:
    return Patch(key, uint32(token), f"{key} = {token} ({excerpt(metadata.vocabulary.text(token))})")


def set_flag(key: str, flag: bool) -> Patch:
    return Patch(key, boolean(flag), f"{key} = {str(flag).lower()}")


def set_pooling(metadata: Metadata, mode: str) -> Patch:
    number = keys.POOLING_NAMES.index(mode)
    return Patch(metadata.pooling_key, uint32(number), f"{excerpt(metadata.pooling_key)} = {number} ({mode})")


def set_integers(key: str, numbers: Iterable[int], shown: str) -> Patch:
    return Patch(key, int32_array(numbers), f"{key} {shown}")


def set_text(key: str, text: str) -> Patch:
    return Patch(key, string(text), f'{key} = "{excerpt(text, 40)}"')


def set_templates(metadata: Metadata, templates: Mapping[str, str]) -> tuple[Patch, ...]:
    """Patches after which the file has just these. A named one that stayed would still be used, as for tools."""
    named = sorted(name for name in templates if name != "default")
    wanted = {keys.CHAT_TEMPLATE + ("" if name == "default" else f".{name}"): text for name, text in templates.items()}
    held = [keys.CHAT_TEMPLATE, *(f"{keys.CHAT_TEMPLATE}.{name}" for name in metadata.chat_templates)]
    patches = [remove(key) for key in held if key not in wanted]
    patches += [Patch(key, string(text), f'{excerpt(key)} = "{excerpt(text, 40)}"') for key, text in wanted.items()]
    if named != sorted(metadata.chat_templates.keys() - {"default"}):
        names = Value(ValueType.ARRAY, [name.encode() for name in named], ValueType.STRING)
        shown = f"{keys.TEMPLATE_NAMES} = {listed(map(excerpt, named))}"
        patches.append(Patch(keys.TEMPLATE_NAMES, names, shown) if named else remove(keys.TEMPLATE_NAMES))
    return tuple(patches)


def remove(key: str) -> Patch:
    return Patch(key, None, f"remove {excerpt(key)}")


def make_control(metadata: Metadata, tokens: Iterable[int]) -> Patch:
    vocabulary, retyped = metadata.vocabulary, sorted(tokens)
    types = [kind if 0 <= kind < 1 << 31 else TokenType.UNDEFINED for kind in vocabulary.types]
    types += [TokenType.NORMAL] * (len(vocabulary) - len(types))
    for token in retyped:
        types[token] = TokenType.CONTROL
    return set_integers(keys.TOKEN_TYPES, types, f"= CONTROL for {vocabulary.describe_all(retyped)}")


def changes(metadata: Metadata, patches: Iterable[Patch]) -> tuple[Patch, ...]:
    """The patches that make a difference."""
    return tuple(
        patch for patch in patches if isinstance(patch, NonKeyPatch) or metadata.values.get(patch.key) != patch.value
    )
