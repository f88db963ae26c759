"""The job of a stream's workers: they read lanes, and load the items that any of them has read."""

from __future__ import annotations

import functools
import pickle
import secrets
from collections.abc import Callable, Iterator
from typing import Any

from tfmpload.chunks.job import BatchJob, fetched
from tfmpload.chunks.options import LoadOptions
from tfmpload.executor.failure import ErrorPolicy
from tfmpload.executor.functions import Function
from tfmpload.executor.protocol import Task, WorkerContext
from tfmpload.plans.streams.block import Read
from tfmpload.plans.streams.config import BLANK, NOTHING
from tfmpload.plans.streams.mix import Mix
from tfmpload.plans.streams.opening import StreamCode
from tfmpload.plans.streams.reading import OpenLanes, names_of_code
from tfmpload.plans.streams.seeds import UserSeeds
from tfmpload.samples.draws import is_worker
from tfmpload.samples.items import DATA, NUMBER, SOURCE, Item
from tfmpload.script.generators import Generators
from tfmpload.snapshot import data_files
from tfmpload.sources.arrow_values import Restore
from tfmpload.sources.columns import Composite
from tfmpload.sources.guard import guarded


class Sources(Composite):
    """A column for each source: the source if it is sized, and a stream's parts.

    It takes an `Item` for an index. `restorers` are for the items of streams, by their source.
    """

    view: Any = None  # That of a `WorkerContext`.

    def __init__(self, columns: list[Any], restorers: dict[int, Restore]) -> None:
        self.columns, self._restorers = columns, restorers

    def with_columns(self, columns: list[Any]) -> Sources:
        return Sources(columns, self._restorers)

    def __getitem__(self, item: Item) -> Any:
        if (data := item[DATA]) is None:
            return self.columns[item[SOURCE] or 0][item[NUMBER]]
        if type(data) is not bytes:
            data = self.view(data.address)[data.start : data.end]
        elif data == BLANK:
            return NOTHING
        if self._restorers and (restore := self._restorers.get(item[SOURCE] or 0)):
            return restore(pickle.loads(data))
        return pickle.loads(data)


class _Pickles:
    def __getitem__(self, data: bytes) -> Any:
        return pickle.loads(data)


_PICKLES = _Pickles()


def read_name(source: int, sources: int) -> str:
    return "read" if sources == 1 else f"read of source {source}"


class StreamJob(BatchJob):
    """With `load_through`, a sample is `load_through(load, item)`. `Pack` uses that."""

    def __init__(
        self, options: LoadOptions, policy: ErrorPolicy, load_through: Function | None = None
    ) -> None:
        super().__init__(options, policy)
        self._load_through, self._name = load_through, secrets.token_hex(4)

    def run(self, task: Task, context: WorkerContext) -> Iterator[tuple[int, Any]]:
        if type(task.body) is Read:
            return data_files.reported(task.id, self._readers.run(task, context))
        self._source.view = context.view  # All of a worker's threads see the same.
        return super().run(task, context)

    def items_at(self, indices: Any, given: Any) -> Callable[[], list[Any]]:
        sources, pairs = given.sources if isinstance(given, Mix) else [given], []
        for item in indices.tolist():
            if (data := item[DATA]) is None:
                pairs.append((sources[item[SOURCE] or 0], item[NUMBER]))
            else:  # A copy, so that the item's slot can be reused.
                own = data if type(data) is bytes else data.slot.memory[data.start : data.end]
                pairs.append((_PICKLES, bytes(own)))
        names_of_code(self._name, self.parts)  # A pickle may refer to a class of the script's.
        return functools.partial(fetched, pairs)

    def _generators_of(self, parts: dict[str, Any]) -> Generators:
        columns = self.options.source.columns
        named = {read_name(source, len(columns)): each for source, each in enumerate(columns)}
        reading = {name: (parts[name], each) for name, each in named.items() if name in parts}
        loading = {name: each for name, each in (named | parts).items() if name not in reading}
        del loading["source"]
        self._seeds = UserSeeds(reading, loading)
        return Generators(parts, self._seeds.may_seed)

    def _prepare(self, parts: dict[str, Any]) -> None:
        columns, streams = self.options.source.columns, {}
        for source, column in enumerate(columns):
            if (name := read_name(source, len(columns))) in parts:
                own = guarded(column, self.generators.key_types)
                if is_worker():
                    own = data_files.NamedFiles.around(own, {name: parts[name]})
                streams[source] = StreamCode(name, own, parts[name], self.generators, self._seeds)
        self._readers = OpenLanes(streams, self.policy.retries, names_of_code(self._name, parts))
        if self._load_through is not None:
            load = functools.partial(self._load_through, self._attempts.load)
            self._attempts = self._attempts._replace(load=load)
