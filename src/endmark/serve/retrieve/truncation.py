"""The token budget of an input, and how a longer input is truncated or refused. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from endmark.backends.errors import RequestError


@dataclass(frozen=True)
class TokenBudget:
    tokens: int
    """The maximum length of an input. A longer one is truncated, unless it exceeds `refused_above`."""
    refused_above: int | None
    truncates_left: bool
    truncated: set[int] = field(default_factory=set)
    """The indexes of the request's inputs that have been truncated."""

    def refuses(self, length: int) -> bool:
        return self.refused_above is not None and length > self.refused_above

    def truncate(self, ids: list[int], length: int) -> list[int]:
        return ids[max(0, len(ids) - length) :] if self.truncates_left else ids[:length]

    def check(self, length: int, fixed: int, field: str, index: int) -> None:
        """Records an input that must be truncated, or refuses it.

        `fixed` is the number of its tokens that must be kept.
        """
        if length <= self.tokens:
            return
        what = name_of(field, index) + (" with the query" if field == "documents" else "")
        if self.refuses(length):
            raise self.too_long(f"{what} has {length} tokens", field)
        if fixed > self.tokens:
            raise RequestError(
                f"{what} cannot be truncated to {self.tokens} tokens, "
                f"because {fixed} special or template tokens must be kept",
                field,
            )
        self.truncated.add(index)

    def too_long(self, what: str, field: str) -> RequestError:
        return RequestError(f'{what}, over the limit of {self.refused_above}; "truncate": true truncates it', field)

    def fit(self, ids: list[int], start: Sequence[int], end: Sequence[int], field: str, index: int) -> list[int]:
        """Truncates `ids` to the budget, keeping the tokens of `start` and `end`, such as BOS and EOS."""
        self.check(len(ids), len(start) + len(end), field, index)
        if len(ids) <= self.tokens:
            return ids
        middle = ids[len(start) : len(ids) - len(end)]
        return [*start, *self.truncate(middle, self.tokens - len(start) - len(end)), *end]


def name_of(field: str, index: int) -> str:
    """Returns what a message calls one text of a request."""
    return {"input": f"input {index}", "documents": f"document {index}"}.get(field, f"the {field}")


def truncated_pair_lengths(first: int, second: int, budget: int) -> tuple[int, int]:
    """Returns the lengths of a pair after the `longest_first` truncation of `tokenizers`."""
    if first + second <= budget:
        return first, second
    shorter = min(first, second, budget // 2)
    return (shorter, budget - shorter) if first <= second else (budget - shorter, shorter)
