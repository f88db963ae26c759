"""What the benchmark needs to know about a loader."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from benchmarks import malloc

Settings = dict[str, Any]


@dataclass(frozen=True)
class Loader:
    """One way to turn a workload into a `tf.data.Dataset`.

    Attributes:
        open: `open(workload, **settings)` is a context manager for an endless, shuffled dataset.
        best: The settings for each workload that this loader runs.
        also: Settings that beat `best` on some machines. A comparison keeps the fastest of all.
        candidates: The settings that `--tune` tries on each workload.
        is_peer: Whether it competes for "best peer".
        sets_malloc: Whether it tunes malloc by itself. For any other, the benchmark does.
    """

    open: Callable[..., AbstractContextManager[Any]]
    best: Mapping[str, Settings]
    candidates: Mapping[str, Sequence[Settings]] = field(default_factory=dict)
    also: Mapping[str, Sequence[Settings]] = field(default_factory=dict)
    is_peer: bool = True
    sets_malloc: bool = False

    @contextmanager
    def opened(self, workload: Any, settings: Settings) -> Iterator[Iterator[Any]]:
        """The batches. Call it in a process of its own. The setting `one_arena` is for malloc."""
        own = dict(settings)
        one_arena = own.pop("one_arena", False)

        def tune_malloc() -> None:
            if not self.sets_malloc:
                malloc.keep_freed_memory(one_arena=one_arena)

        tune_malloc()
        with self.open(workload, **own) as dataset:
            next(batches := iter(dataset))
            tune_malloc()  # `from_generator` has set a trim threshold of its own by now.
            yield batches

    def finalists(self, workload: str) -> list[Settings]:
        """The settings that a comparison runs; none if the loader doesn't run the workload."""
        if workload not in self.best:
            return []
        return [self.best[workload], *self.also.get(workload, ())]


def grid(**choices: Sequence[Any]) -> list[Settings]:
    """Return every combination of the choices."""
    combinations = itertools.product(*choices.values())
    return [dict(zip(choices, values, strict=True)) for values in combinations]
