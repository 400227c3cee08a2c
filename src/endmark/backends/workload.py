"""The requests that an engine is working on, and those that we have hung up on. No I/O."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(eq=False)
class Task:
    prompt_bytes: int
    """The size of the request, which has more bytes than its prompt has tokens. 0 once the answer has begun."""


class Workload:
    def __init__(self) -> None:
        self.awaited: set[Task] = set()
        self.cancelled_at: float | None = None
        """When we last hung up, unless the engine has since been seen to stop."""
        self._cancelled_prompt_bytes = 0

    @contextmanager
    def task(self, size: int) -> Iterator[Task]:
        self.awaited.add(task := Task(size))
        try:
            yield task
        except BaseException as error:
            if not isinstance(error, Exception):  # A cancellation, or a generator that is closed.
                self.cancelled_at = time.monotonic()
                self._cancelled_prompt_bytes += task.prompt_bytes
            raise
        finally:
            self.awaited.remove(task)

    @property
    def prompt_bytes(self) -> int:
        """Of the prompts that the engine may still be processing."""
        return self._cancelled_prompt_bytes + sum(task.prompt_bytes for task in self.awaited)

    def forget_cancellations(self) -> None:
        self.cancelled_at, self._cancelled_prompt_bytes = None, 0
