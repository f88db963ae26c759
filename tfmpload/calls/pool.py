"""`Pool`: any function on the loader's self-healing workers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import numpy as np

from tfmpload import checks, options
from tfmpload.calls.job import CallJob
from tfmpload.calls.mapper import Mapper, Run
from tfmpload.errors import shown
from tfmpload.executor import functions


class Pool:
    """Runs `function(item)` in worker processes, for jobs beside training.

    A worker that dies or hangs is replaced, and its item is tried again. Large arrays travel
    through shared memory, both ways.

    Args:
        function: Takes one item, and returns anything that can be pickled. May be
            `"file.py:name"`, imported only in the workers.
        num_workers: None fits the count to the CPUs and memory. 0 runs in the caller.
        setup: Called once in each worker, before its first item.
        capacity: Most items read ahead of the results that have been taken. None is enough to
            keep every worker busy.
        timeout: Seconds that one call of `function` may take, in a worker.
    """

    def __init__(
        self,
        function: Callable[[Any], Any] | str,
        *,
        num_workers: int | None = None,
        setup: Callable[[], object] | None = None,
        capacity: int | None = None,
        timeout: float | None = None,
    ) -> None:
        workers = options.worker_options(num_workers, 1, capacity, timeout, "processes")
        job = CallJob(
            functions.checked("function", function),
            None if setup is None else functions.checked("setup", setup),
            int(np.random.randint(2**53, dtype=np.int64)),
        )
        self._mapper = Mapper(job, workers)
        self._mapper.executor.close_when_dropped(self, self._mapper.close)

    def map(
        self, items: Iterable[Any], on_error: Literal["raise", "return"] = "raise"
    ) -> Iterator[Any]:
        """Starts on the first items at once, and yields the results in order.

        It cancels an unfinished earlier map, whose iterator then raises `Error`.

        Args:
            items: Read as results are taken, so it may be endless.
            on_error: For a failed item: "raise" its `SampleError`, or "return" that in its place.
        """
        raises = checks.choice("on_error", on_error, "raise", "return") == "raise"
        if isinstance(items, (str, bytes)):
            raise TypeError(f"items must be a collection, not {shown(items)}. Put it in a list.")
        return self._results(self._mapper.begin(iter(items)), raises)

    def close(self) -> None:
        """Cancels the pending map and stops the workers. A later map starts new ones."""
        self._mapper.close()

    def __enter__(self) -> Pool:
        self._mapper.open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("A Pool can't be pickled or copied. Make one where it is used.")

    def _results(self, run: Run, raises: bool) -> Iterator[Any]:
        yield from run.results(raises=raises)  # As a method, this keeps the pool alive meanwhile.
