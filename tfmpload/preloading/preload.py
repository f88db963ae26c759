"""`preload`: runs `load` once over a source, and keeps the results as a source."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from pathlib import Path
from typing import Any

from tfmpload import options
from tfmpload.calls.job import CallJob
from tfmpload.calls.mapper import Mapper
from tfmpload.executor import functions
from tfmpload.executor.protocol import WorkerOptions
from tfmpload.preloading.cached import SEED
from tfmpload.preloading.fingerprint import fingerprint
from tfmpload.preloading.records import Record, encode
from tfmpload.preloading.source import in_memory
from tfmpload.sources.columns import as_source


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
        path: An HDF5 file to keep the results in, which is reused while `source` and `load` stay
            the same. None keeps them in memory.
        num_workers: None fits the count to the CPUs and memory. 0 loads in the caller.
    """
    source, checked = as_source(source), functions.checked("load", load)
    workers = options.worker_options(num_workers, 1, None, None, "processes")
    if path is not None and not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be the name of a file or None, not {path!r:.80}.")
    with contextlib.closing(_records(source, checked, workers)) as records:
        if path is None:
            return in_memory(records)
        from tfmpload.preloading import file  # Only this needs h5py.

        target, digest = Path(path).expanduser().resolve(), fingerprint(source, checked)
        return file.reused(target, digest) or file.built(target, digest, records)


class _RecordJob(CallJob):
    def call(self, item: Any) -> Record:
        return encode(super().call(item))


def _records(source: Any, load: Any, workers: WorkerOptions) -> Generator[Record, None, None]:
    """Starts no worker until the first record is asked for."""
    with contextlib.closing(Mapper(_RecordJob(load, None, SEED, source), workers)) as mapper:
        run = mapper.begin(iter(range(len(source))), source)
        yield from _with_progress(run.results(raises=True), len(source))


def _with_progress(records: Iterable[Record], total: int) -> Iterable[Record]:
    if not ("ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())):
        return records
    from tqdm import tqdm  # Even a disabled bar would start a thread.

    return tqdm(records, "preload", total, unit=" samples")  # type: ignore[no-any-return]
