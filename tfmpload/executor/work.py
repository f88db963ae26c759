"""One entry of the buffer, such as a batch: rows that wait, run, and may bring a worker down."""

from __future__ import annotations

import itertools
import pickle
import reprlib
import traceback
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cloudpickle

from tfmpload.errors import SampleError, SampleTimeout
from tfmpload.executor.protocol import Slot, Task, WorkerContext

Allocate = Callable[[int], Slot | None]

CRASHES_ALLOWED = 3  # A worker can also be killed from outside, through no fault of the row.
_ITEM_BYTES = 1 << 20

task_ids = itertools.count(1)


class Failure(NamedTuple):
    """Why a row has no result. A worker sends only text and bytes, which always get across."""

    summary: str  # Goes on from "sample 3 ...".
    traceback: str = ""
    item_text: str = ""
    item: bytes | None = None
    timed_out: bool = False
    cause: BaseException | None = None  # Only where it needs no pickling, for a debugger.

    @classmethod
    def of(cls, error: BaseException, lane: WorkerContext, *item: Any) -> Failure:
        if lane.in_caller and isinstance(error, KeyboardInterrupt):
            raise error
        described = traceback.TracebackException.from_exception(error)
        text = "".join(described.format_exception_only()).strip()
        cause = error if lane.in_caller else None
        failure = cls(f"raised {text}", "".join(described.format()), cause=cause)
        return failure.about(*item) if item else failure

    def about(self, item: Any) -> Failure:
        try:
            data = cloudpickle.dumps(item) if getattr(item, "nbytes", 0) < _ITEM_BYTES else None
        except Exception:
            data = None
        small = data is not None and len(data) < _ITEM_BYTES
        return self._replace(item_text=short_repr(item), item=data if small else None)

    def to_error(self, name: str, index: Any, epoch: int | None, *item: Any) -> SampleError:
        """`item`, if given, is the parent's own copy, which beats the one that was sent."""
        text = short_repr(*item) if item else self.item_text
        message = f"{name} ({text}) {self.summary}" if text else f"{name} {self.summary}"
        kind = SampleTimeout if self.timed_out else SampleError
        error = kind(message, index, item[0] if item else self._sent_item(), epoch, self.traceback)
        error.__cause__ = self.cause
        return error

    def _sent_item(self) -> Any:
        try:
            return None if self.item is None else pickle.loads(self.item)
        except Exception:
            return None


class _ShortRepr(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = 300

    def repr_ndarray(self, array: Any, level: int) -> str:
        return repr(array) if array.size <= 8 else f"<{array.dtype} array of shape {array.shape}>"


def short_repr(value: Any) -> str:
    return " ".join(line.strip() for line in _ShortRepr().repr(value).splitlines())


class Size(NamedTuple):
    """What decides how many entries of one kind a buffer should hold. See `Work`."""

    size: int
    width: int  # How many threads it can keep busy.
    divisible: bool
    nbytes: int | None


class Work(ABC):
    """The scheduler takes tasks out of this, and brings back results or the lack of them."""

    def __init__(self, rows: int) -> None:
        self.size = rows
        self.waiting = list(range(rows))
        self.running = 0  # Tasks, not rows.
        self.suspects: set[int] = set()
        self.cancelled = False
        self._strikes: Counter[tuple[int, bool]] | None = None

    @property
    def done(self) -> bool:
        return not self.waiting and not self.running

    @property
    @abstractmethod
    def divisible(self) -> bool:
        """Whether its rows may go to different workers."""

    @property
    def width(self) -> int:
        """How many threads it can keep busy."""
        return self.size

    @property
    @abstractmethod
    def nbytes(self) -> int | None:
        """The memory that the result is expected to take, once there is a basis for a guess."""

    @abstractmethod
    def task_for(self, rows: list[int], allocate: Allocate) -> Task: ...

    @abstractmethod
    def accept(self, task: Task, result: Any) -> None:
        """Takes what `Job.run` returned."""

    @abstractmethod
    def fail(self, row: int, failure: Failure) -> None:
        """Takes the news that a row, which is neither waiting nor running, will not succeed."""

    @abstractmethod
    def name(self, row: int) -> str:
        """The row as a warning should call it."""

    def claim(self, most: int, allocate: Allocate) -> Task:
        """A task with up to `most` of the waiting rows. A suspect gets one to itself."""
        if not self.divisible:
            rows, self.waiting = self.waiting, []
        elif suspects := self.suspects and [row for row in self.waiting if row in self.suspects]:
            rows = suspects[:1]
            self.waiting.remove(rows[0])
        else:
            rows, self.waiting = self.waiting[:most], self.waiting[most:]
        self.running += 1
        task = self.task_for(rows, allocate)
        return task._replace(alone=True) if self._any_suspect(rows) else task

    @property
    def has_suspect(self) -> bool:
        return self._any_suspect(self.waiting)

    def requeue(self, rows: Iterable[int]) -> None:
        self.waiting = sorted({*self.waiting, *rows})

    def strike(self, row: int, timed_out: bool) -> bool:
        """Counts a crash or a timeout against a row. True once it has had too many."""
        self._strikes = self._strikes or Counter()
        self._strikes[row, timed_out] += 1
        return self._strikes[row, timed_out] > (1 if timed_out else CRASHES_ALLOWED)

    def pardon(self, row: int) -> None:
        """Forgets what a row was suspected of, because it now stands for something else."""
        self.suspects.discard(row)
        if self._strikes:
            del self._strikes[row, True], self._strikes[row, False]

    def _any_suspect(self, rows: list[int]) -> bool:
        if not self.suspects or not rows:
            return False
        return not self.divisible or not self.suspects.isdisjoint(rows)
