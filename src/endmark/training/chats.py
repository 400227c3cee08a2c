"""Renders many training chats with the chat template that will be served."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from endmark.checks.training.serving import Serving
from endmark.errors import DataError
from endmark.formats.data.examples import ChatExample
from endmark.formats.template.render import render_rows
from endmark.formats.template.skeleton import Skeleton, shape_of, skeleton_of
from endmark.text import excerpt

_MAX_REMEMBERED_SHAPES = 4096


class RenderedChat(NamedTuple):
    text: str = ""
    dropped: tuple[str, ...] = ()
    """The roles and other parts that the template leaves out."""
    failure: str = ""


class ChatRenderer:
    def __init__(self, serving: Serving) -> None:
        model = serving.model
        self.templates = model.metadata.chat_templates or (model.source.templates if model.source else {})
        self._variables = serving.variables
        self._dropped: dict[Hashable, tuple[str, ...]] = {}

    def render(self, chats: Sequence[tuple[str, ChatExample]]) -> Iterator[RenderedChat]:
        """Each chat comes with the name of its row."""
        if len(self._dropped) > _MAX_REMEMBERED_SHAPES:
            self._dropped.clear()
        rows, names = [chat.variables for _, chat in chats], [name for name, _ in chats]
        shapes = [(bool(row.get("tools")), shape_of(row["messages"])) for row in rows]
        skeletons: dict[Hashable, Skeleton] = {}
        for (name, chat), shape in zip(chats, shapes, strict=True):
            if shape not in self._dropped and shape not in skeletons:
                skeletons[shape] = skeleton_of(chat.variables["messages"])
                rows.append(chat.variables | {"messages": skeletons[shape].messages})
                names.append(name)
        results, broken = render_rows(self.templates, self._variables, rows) if rows else ([], None)
        if broken:
            name = names[min(len(results), len(names) - 1)]
            raise DataError(f"the chat template cannot be run on {name}: {excerpt(broken, 300)}")
        for (each, skeleton), result in zip(skeletons.items(), results[len(chats) :], strict=True):
            self._dropped[each] = skeleton.dropped_from(result["text"]) if "text" in result else ()
        for shape, result in zip(shapes, results, strict=False):
            if "text" in result:
                yield RenderedChat(result["text"], self._dropped[shape])
            else:
                yield RenderedChat(failure=f"the chat template raises an error: {excerpt(result['refusal'], 120)}")
