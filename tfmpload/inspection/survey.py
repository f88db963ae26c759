"""Takes one epoch of records from a prefetcher whose job is examined, and keeps them compactly."""

from __future__ import annotations

import contextlib
import dataclasses
import heapq
import math
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfmpload.chunks.layout import Group
from tfmpload.chunks.prefetch import Prefetcher
from tfmpload.cursor.pipeline import Pipeline
from tfmpload.errors import SampleError
from tfmpload.inspection import examiner
from tfmpload.inspection.examiner import Examiner, Notes
from tfmpload.inspection.leaves import MOST_LEAVES, LeafTally
from tfmpload.plans.exclusions import Excluded, ids_of, public_index
from tfmpload.plans.plan import Plan, Position, Span
from tfmpload.samples.arrays import Array
from tfmpload.samples.spec import Shapes, Spec

# All that is kept of a sample: 40 bytes.
_ROW = np.dtype(
    [
        *[("source", "i4"), ("part", "i4"), ("number", "i8")],
        *[("digest", "u8"), ("item", "u8"), ("form", "u4"), ("shapes", "u4")],
    ]
)
_SLOWEST = 10
_MOST_SHAPES = 4096
_MOST_UNREAD = 10_000  # In a row. An endless stream of nothing but failures must end too.
_TRACED_SECONDS, _TRACED_SHARE = 0.3, 0.02


class Survey:
    """The findings for one loader. Making it loads the samples."""

    def __init__(self, pipeline: Pipeline, limit: int | None, *, digests_items: bool) -> None:
        self.samples, self.seconds, self.excluded = 0, 0.0, 0
        self.errors: dict[Any, SampleError] = {}  # By the index.
        self.other_errors: list[SampleError] = []  # Of whole batches, and of reading.
        self.not_finite: dict[Any, None] = {}
        self.leaves: dict[str, LeafTally] = {}
        self.forms: dict[int, Spec] = {}
        self.first_forms: list[Spec] = []  # Those of the first batch.
        self.shapes: dict[int, Shapes] = {}
        self.has_mixed_batch = False
        self.slowest: list[tuple[float, Any]] = []
        self._rows = bytearray()

        policy = dataclasses.replace(pipeline.policy, on_error="drop", max_errors=_MOST_UNREAD)
        own, position, _ = pipeline.cursor.place()
        loading, position = own.loaded_from(position)
        plan, start = loading.whole_epoch(position, policy)
        if limit is None and plan.is_open_ended(start):
            raise ValueError("The sampler's epoch may have no end. Pass limit=10_000 or the like.")
        self.epoch = plan.epoch_of(start)
        prefetcher = _prefetcher(pipeline, policy, digests_items=digests_items)
        self.profile = prefetcher.profile
        calls = pipeline.prefetcher.hook_calls or 2 * self.epoch
        with contextlib.closing(prefetcher), pipeline.prefetcher.source_after(plan.seed, calls | 1):
            self._read(prefetcher, plan, start, limit or math.inf)

    @property
    def rows(self) -> Array:
        """One for each sample that has loaded."""
        return np.frombuffer(self._rows, _ROW)

    def _read(self, prefetcher: Prefetcher, plan: Plan, position: Position, limit: float) -> None:
        batches = math.inf if plan.is_endless else plan.remaining(position) or math.inf
        with _progress_bar(min(batches, np.ceil(limit / plan.batch_size))) as advance:
            while (left := limit - self.samples - self.excluded) > 0:
                self.profile.ask_for(_TRACED_SECONDS + _TRACED_SHARE * self.seconds)
                ahead = min(left / plan.batch_size, batches, sys.maxsize) - 1
                prefetcher.most_ahead, batches = max(int(ahead), 0), batches - 1
                span = prefetcher.planned(plan, position)
                if is_cut := span.size > left:
                    span = span._replace(size=int(left), indices=span.indices[: int(left)])
                excluded = (
                    len(prefetcher.excluded.rows_in(span.indices)) if prefetcher.excluded else 0
                )
                self.samples += span.size - excluded
                self.excluded += excluded
                try:
                    if is_cut:
                        self._add(span, prefetcher.take_aside(plan, span))
                    else:
                        self._add(span, prefetcher.take(plan, position, lambda: False))
                except SampleError as error:
                    if not isinstance(error.index, list):  # `on_error` could not pass over it.
                        raise
                    self.other_errors.append(error)
                advance()
                if span.ends_epoch:
                    return
                position = plan.advance(position, 1)

    def _add(self, span: Span, group: Group | None) -> None:
        assert group is not None
        self.other_errors += [bad.error for bad in span.unread]
        for bad in group.bad_samples[len(span.unread) :]:
            index = public_index(ids_of(span.indices)[bad.key[2] - span.first_draw])
            bad.error.index, bad.error.__cause__ = index, None
            self.errors.setdefault(index, bad.error)
        if not group.shapes:
            return
        (records, texts), ids = group.first(), ids_of(group.indices(0))
        for text in filter(None, texts.tolist()):
            self._add_notes(pickle.loads(text))
        self.first_forms = self.first_forms or list(self.forms.values())
        rows = np.empty(len(ids), _ROW)
        for name, column in zip(_ROW.names or (), [*ids.T, *records.T], strict=False):
            rows[name] = column
        self._rows += rows.tobytes()
        self.has_mixed_batch |= bool((rows["shapes"] != rows["shapes"][0]).any())
        self.not_finite |= dict.fromkeys(
            map(public_index, ids[records[:, examiner.IS_FINITE] == 0])
        )
        seconds = records[:, examiner.NANOSECONDS] / 1e9
        self.seconds += float(seconds.sum())
        floor = self.slowest[-1][0] if len(self.slowest) == _SLOWEST else 0
        if (slow := np.flatnonzero(seconds > floor)).size:
            found = [(float(seconds[row]), public_index(ids[row])) for row in slow]
            longest = {index: time for time, index in sorted(self.slowest + found, key=_first)}
            pairs = [(time, index) for index, time in longest.items()]
            self.slowest = heapq.nlargest(_SLOWEST, pairs, _first)

    def _add_notes(self, notes: Notes) -> None:
        self.forms = notes.forms | self.forms
        if len(self.shapes) < _MOST_SHAPES:
            self.shapes |= notes.shapes
        for name, tally in notes.leaves.items():
            if name in self.leaves or len(self.leaves) < MOST_LEAVES:
                self.leaves.setdefault(name, LeafTally()).merge(tally)


def index_of_row(row: Any) -> Any:
    return public_index((row["source"], row["part"], row["number"]))


def _first(pair: tuple[float, Any]) -> float:
    return pair[0]


def _prefetcher(pipeline: Pipeline, policy: Any, *, digests_items: bool) -> Prefetcher:
    """The loader's own job on as many workers, with its params and exclusions."""
    batcher, job = pipeline.batcher, pipeline.prefetcher.job
    is_declared = batcher.checker.declared is not None and batcher.as_sample is None
    signature = batcher.checker.expected if is_declared else None
    own = Examiner(job.options, signature, batcher.as_sample, digests_items=digests_items)
    workers = dataclasses.replace(pipeline.workers, capacity=None)
    prefetcher = pipeline.prefetcher.another(workers, job.examined_by(own, policy))
    prefetcher.use_params(pipeline.params.latest)
    if (excluded := pipeline.exclusions.current) is not None:
        prefetcher.use_exclusions(Excluded(excluded.samples, fills_rows=False))
    return prefetcher


@contextlib.contextmanager
def _progress_bar(batches: float) -> Iterator[Callable[[], object]]:
    if not ("ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())):
        yield lambda: None
        return
    from tqdm import tqdm  # Even a disabled bar would start a thread.

    total = int(batches) if math.isfinite(batches) else None
    with tqdm(desc="check", total=total, unit=" batches") as bar:
        yield bar.update
