"""The buffer for `num_workers=0`: an entry is loaded by the consumer, when it asks for it."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from tfmpload.errors import WorkerError
from tfmpload.executor.protocol import Job, Region
from tfmpload.executor.work import Size, Work
from tfmpload.samples.arrays import Array
from tfmpload.samples.draws import borrowed_generators


class CallerLane:
    """A lane with no deadline, no shared memory and nobody watching."""

    in_caller = True

    def begin(self, task: int, row: int) -> bool:
        return True

    def rest(self) -> None:
        pass

    def view(self, region: Region, *, fills: bool = False) -> Array:
        raise LookupError("This lane shares no memory, so no task of it can have a slot.")

    def spread(self, function: Callable[[Any, slice], Any], count: int) -> list[Any]:
        return [function(self, slice(count))]


class InlineBuffer:
    """Stands in for `Buffer`."""

    has_slots = False
    seconds_per_row: float | None = None

    def __init__(self, job: Job) -> None:
        self.window: deque[Work] = deque()
        self.error: BaseException | None = None
        self.lock = threading.RLock()
        self._job = job
        try:
            with borrowed_generators():
                job.setup()
        except Exception as error:
            raise WorkerError(f"Loading could not start: {error!r}") from error

    def capacity(self, typical: Work | Size) -> int:
        return 1

    def needed(self, typical: Work | Size) -> int:
        return 1

    def extend(self, works: Iterable[Work], *, can_wait: bool = False) -> None:
        self.window.extend(works)

    def rearrange(self, works: list[Work]) -> None:
        self.window = deque(works)

    def front(self, gives_up: Callable[[], bool] = lambda: False) -> Work | None:
        work = self.window[0]
        while work.waiting:
            task = work.claim(len(work.waiting), lambda nbytes: None)
            try:
                with borrowed_generators():
                    result = self._job.run(task, CallerLane())
            except BaseException:
                work.requeue(task.rows)
                raise
            finally:
                work.running -= 1
            work.accept(task, result)
        return work

    def nudge(self) -> None:
        pass

    def close(self) -> None:
        pass
