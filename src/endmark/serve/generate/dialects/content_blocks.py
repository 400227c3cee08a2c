"""Turns Anthropic's content blocks into the parts of a chat message. None is dropped in silence."""

from collections.abc import Iterator
from typing import Any

from endmark.backends.client import Json
from endmark.backends.errors import RequestError
from endmark.text import excerpt


def left_out(what: str) -> str:
    return f"[{what} was left out here, because this model cannot read it.]"


def chat_parts(content: Any, takes_images: bool) -> list[Json]:
    """`content` is a text, a block or a list of blocks."""
    blocks = content if isinstance(content, list) else [content] if content else []
    found = (part for block in blocks for part in _parts(block, takes_images))
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in found]


def _parts(block: Any, takes_images: bool) -> Iterator[Json | str]:
    match block:
        case str(text) | {"type": "text", "text": str(text)}:
            yield text
        case {"type": "image", "source": {"url": str(url)}} if takes_images:
            yield {"type": "image_url", "image_url": {"url": url}}
        case {"type": "image", "source": {"data": str(data)} as source} if takes_images:
            url = f"data:{source.get('media_type', 'image/jpeg')};base64,{data}"
            yield {"type": "image_url", "image_url": {"url": url}}
        case {"type": "image"}:
            yield left_out("An image")
        case {"type": "tool_reference", "tool_name": str(name)}:
            yield f"The tool {name} is now available."
        case {"type": "search_result"}:
            yield from _headings(block, "title", "source")
            yield from chat_parts(block.get("content"), takes_images)
        case {"type": "document", "source": dict(source)}:
            yield from _headings(block, "title", "context")
            if source.get("type") in ("text", "content"):
                yield from chat_parts(source.get("data") or source.get("content"), takes_images)
            else:
                yield left_out("A file" if source.get("type") == "file" else "A PDF")
        case {"type": str(kind)} if kind != "text":
            yield left_out(f"A block of the type {excerpt(kind)}")
        case _:
            raise RequestError("messages has a content block without a type, or a text block without text", "messages")


def _headings(block: Json, *fields: str) -> Iterator[str]:
    return (f"{field.capitalize()}: {block[field]}" for field in fields if block.get(field))
