"""`preload`: runs `load` once over a source, and keeps the results as a source."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tfmpload import options
from tfmpload.calls.job import CallJob, Result
from tfmpload.calls.mapper import Mapper
from tfmpload.errors import shown
from tfmpload.executor import functions
from tfmpload.executor.protocol import Task, WorkerContext, WorkerOptions
from tfmpload.preloading.cached import SEED
from tfmpload.preloading.fingerprint import identify, released_fingerprint
from tfmpload.preloading.records import CHECKED_ITEMS, Record, encode, is_outdated
from tfmpload.preloading.source import Preloaded, in_memory
from tfmpload.sources.columns import as_source
from tfmpload.sources.inputs import Inputs, Recorder


def preload(
    source: Any,
    load: Callable[[Any], Any] | str,
    *,
    path: str | os.PathLike[str] | None = None,
    num_workers: int | None = None,
) -> Sequence[Any]:
    """Runs `load(source[i])` once for each item, in parallel, and returns the results as a source.

    Args:
        source: As for `Loader`.
        load: The costly part of loading that is the same in each epoch. It returns arrays of any
            shape, numbers, strings or bytes, nested in tuples, lists or dicts. May be
            `"file.py:name"`.
        path: An HDF5 file to keep the results in, which later runs reuse unless it is stale.
            None keeps them in memory.
        num_workers: None fits the count to the CPUs and memory. 0 loads in the caller.
    """
    source, checked = as_source(source), functions.checked("load", load)
    workers = options.worker_options(num_workers, 1, None, None, "processes")
    if path is None:
        with contextlib.closing(_records(_RecordJob(checked, source), workers, {})) as records:
            return in_memory(records)
    if not isinstance(path, (str, os.PathLike)) or "://" in str(path):
        raise TypeError(f"path must be the name of a local file or None, not {shown(path)}.")
    from tfmpload.preloading import file  # Only this needs h5py.

    target, identity = Path(path).expanduser().resolve(), identify(source, checked)
    job = _RecordJob(checked, source, identity.folders)
    released = functools.partial(released_fingerprint, source, checked)
    wanted = file.Wanted(identity, released, functools.partial(_outdated_item, job, workers))
    if (stored := file.reused(target, wanted)) is not None:
        return stored
    stamps = identity.held_files()
    with contextlib.closing(_records(job, workers, stamps)) as records:
        return file.built(target, wanted, records, stamps)


class _RecordJob(CallJob):
    """With `folders`, as for a `Recorder`, it also tells which files each item is made from."""

    def __init__(self, load: Any, source: Any, folders: list[str] | None = None) -> None:
        super().__init__(load, None, SEED, source)
        self._folders = folders

    def run(self, task: Task, context: WorkerContext) -> Iterator[tuple[int, Result]]:
        # The index decides the draws, also when only a few items are loaded.
        task = task._replace(body=task.body._replace(round=0, place=task.body.item.value))
        self._recorder = Recorder(self._folders or ())
        with contextlib.nullcontext() if self._folders is None else self._recorder.recording():
            results = list(super().run(task, context))
        yield from results

    def call(self, item: Any) -> tuple[Record, Inputs]:
        if self._folders is not None:
            self._recorder.note_item(item)
        return encode(super().call(item)), self._recorder.inputs()


def _records(
    job: _RecordJob, workers: WorkerOptions, stamps: dict[str, int]
) -> Generator[Record, None, None]:
    """Adds the stamps of the items' files to `stamps`."""
    source = job.parts["source"]
    with contextlib.closing(Mapper(job, workers)) as mapper:
        run = mapper.begin(iter(range(len(source))), source)
        for record, made_from in _with_progress(run.results(raises=True), len(source)):
            for name, value in {**made_from.named, **made_from.opened}.items():
                stamps.setdefault(name, value)
            yield record


def _outdated_item(job: _RecordJob, workers: WorkerOptions, stored: Preloaded) -> int | None:
    """Loads the first, the middle and the last item again, on one worker at most."""
    last = len(stored) - 1
    indices = sorted({last * step // (CHECKED_ITEMS - 1) for step in range(CHECKED_ITEMS)})
    one = dataclasses.replace(workers, count=int(workers.count != 0))
    with contextlib.closing(Mapper(job, one)) as mapper:

        def load(index: int) -> bytearray:
            record, _ = next(mapper.begin(iter([index])).results(raises=True))
            return record.data  # type: ignore[no-any-return]

        for index in indices:
            if is_outdated(stored._record(index), functools.partial(load, index)):
                return index
    return None


def _with_progress(records: Iterable[Any], total: int) -> Iterable[Any]:
    if not ("ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())):
        return records
    from tqdm import tqdm  # Even a disabled bar would start a thread.

    return tqdm(records, "preload", total, unit=" samples")  # type: ignore[no-any-return]
