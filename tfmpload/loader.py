"""`Loader`: batches of NumPy arrays from worker processes, and the consumer's place in them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from tfmpload import options
from tfmpload.batching.feed import Feed
from tfmpload.batching.pending import Batch
from tfmpload.cursor import Cursor, Progress
from tfmpload.errors import Error, SampleError
from tfmpload.order.plan import Position
from tfmpload.order.sampler import Sampler
from tfmpload.stats import Meter, pool_figures
from tfmpload.status import Place, Status, StatusCodec


class Loader:
    """Yields batches of NumPy arrays, loaded by `load(source[i])` in worker processes.

    The stream depends only on the source, the seed, the epoch and the position, never on the
    workers. Iterating gives one epoch.

    Args:
        source: Anything with `len()` and `[i]`, or a tuple or dict of such columns.
        load: Makes a sample from `source[i]`: arrays, numbers or strings, nested in tuples or
            dicts. May be `"file.py:name"`. None takes the item as it is.
        batch_size: Samples in a batch, for this shard. None: each item is already a batch.
        load_batches: `load` gets the list of a batch's items, and returns the whole batch.
        collate: Makes a batch from a list of samples, in the worker. None stacks them.
        setup: Called once in each worker, before its first sample.
        shuffle: A new order in each epoch.
        seed: Fixes the order and all random draws. None takes one from `numpy.random`.
        same_each_epoch: Every epoch repeats the first one's order and draws.
        drop_remainder: Leave out the last, short batch.
        sampler: `Balanced`, `Weighted`, `Buckets` or `Blocks`: it decides the order.
        shard: `(index, count)`: this host's part of each global batch.
        num_workers: None fits the count to the CPUs and memory. 0 loads in the caller.
        threads_per_worker: Samples loaded at once in each worker, for code that waits.
        capacity: Most batches loaded ahead. None is enough to keep every worker busy.
        retries: Further tries for a sample whose `load` raises.
        on_error: For a bad sample: "raise", "replace" it with another, or "drop" it.
        max_errors: Bad samples tolerated in one epoch.
        timeout: Seconds that one call of `load` may take, in a worker.
        backend: "processes" on this machine, or "ray" for actors on a Ray cluster.
    """

    def __init__(
        self,
        source: Any,
        load: Callable[[Any], Any] | str | None = None,
        *,
        batch_size: int | None,
        load_batches: bool = False,
        collate: Callable[[list[Any]], Any] | None = None,
        setup: Callable[[], object] | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        same_each_epoch: bool = False,
        drop_remainder: bool = False,
        sampler: Sampler | None = None,
        shard: tuple[int, int] | None = None,
        num_workers: int | None = None,
        threads_per_worker: int = 1,
        capacity: int | None = None,
        retries: int = 0,
        on_error: Literal["raise", "replace", "drop"] = "raise",
        max_errors: int = 100,
        timeout: float | None = None,
        backend: Literal["processes", "ray"] = "processes",
    ) -> None:
        recipe = options.recipe(source, load, collate, setup, load_batches, batch_size)
        faults = options.faults(retries, on_error, max_errors, drop_remainder)
        workers = options.workers(num_workers, threads_per_worker, capacity, timeout, backend)
        order = options.sampler(sampler, shuffle)
        plan = options.plan(
            len(recipe.source), batch_size, order, seed, same_each_epoch, drop_remainder, shard
        )
        self._feed = Feed(recipe, faults, workers, plan.order.batch_size)
        self._progress = Progress(plan, faults.max_errors)
        self._codec = StatusCodec(
            recipe.source,
            adopts_seed=seed is None,
            needs_batch_size=order.depends_on_batch_size or load_batches or batch_size is None,
        )
        self._meter = Meter()
        self._own_cursor: Cursor | None = None
        self._closings = 0
        weakref.finalize(self, self._feed.close).atexit = False

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        return self._progress.plan.steps

    def __repr__(self) -> str:
        order, options = self._progress.plan.order, self._feed.workers
        if self._feed.recipe.items_are_batches:
            size = f"{order.length} ready batches"
        else:
            size = f"{order.length} samples in {len(self)} batches of {order.batch_size}"
        if order.shard_count > 1:
            size += f", shard {order.shard_index} of {order.shard_count}"
        if options.count == 0 or self._feed.gatherer is not None:
            workers = "loading in the caller"
        elif running := len(self.stats()["workers"]):
            workers = f"{running} worker{'s' * (running > 1)}"
        else:
            workers = f"{options.count or 'automatic'} workers, not started"
        return f"<Loader: {size}; at epoch {self.epoch}, batch {self.batch_idx}; {workers}>"

    def __iter__(self) -> Iterator[Any]:
        """The rest of the epoch. `skip_epoch` and `set_status` end an iterator that has begun."""
        self._progress.rewind()
        return self._nested_pass()

    def get_batch(self) -> Any:
        """The next batch, on through the epochs without end."""
        while True:
            if self._own_cursor is None or self._own_cursor.generation != self._progress.generation:
                self._own_cursor = self._progress.cursor()
            if (batch := self._read(self._own_cursor, self._closings)) is not None:
                return batch.nested()

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._progress.position.epoch

    @property
    def batch_idx(self) -> int:
        """The batches of this epoch that have been handed over."""
        return self._progress.plan.batch_idx(self._progress.position)

    @property
    def global_step(self) -> int:
        """`epoch * len(loader) + batch_idx`."""
        return self.epoch * len(self) + self.batch_idx

    @property
    def data_ids(self) -> list[int]:
        """This epoch's order over all shards, as indices into the source."""
        return self.get_status(ids=True)["data_ids"]  # type: ignore[no-any-return]

    @property
    def errors(self) -> list[SampleError]:
        """The errors of the samples that have been replaced or dropped."""
        return list(self._progress.errors.values())

    def skip_epoch(self) -> None:
        """Goes to the start of the next epoch."""
        self._seek(Place(self._progress.plan, Position(self.epoch + 1, 0)))

    def get_status(self, ids: bool = False) -> Status:
        """The consumer's position, as a small dict for `json.dumps`. `ids` adds `data_ids`."""
        return self._codec.encode(self._progress.place(), ids=ids)

    def set_status(self, status: Mapping[str, Any]) -> None:
        """Goes on from a status. One that doesn't fit raises `StatusError`, and changes nothing."""
        self._seek(self._codec.decode(status, self._progress.place()))

    def state_dict(self) -> Status:
        """`get_status`, under the name that other loaders use."""
        return self.get_status()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """`set_status`, under the name that other loaders use."""
        self.set_status(state_dict)

    def stats(self) -> dict[str, Any]:
        """Throughput and waiting since the first read, and the buffer and workers right now."""
        pool = pool_figures(self._feed, self._progress.plan.order.batch_size)
        return {**self._meter.figures(), **pool, "bad_samples": len(self._progress.errors)}

    def start(self) -> Loader:
        """Starts the workers and has them load ahead, as the first read would."""
        if self._feed.buffer is None or self._progress.position == self._progress.start:
            self._feed.start(self._progress.plan, self._progress.start)
        return self

    def close(self) -> None:
        """Stops the workers. The position stays, and a later pass starts new ones."""
        self._closings += 1
        self._feed.close()

    def __enter__(self) -> Loader:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("A Loader can't be pickled or copied. Save its get_status() instead.")

    def _seek(self, place: Place) -> None:
        self._progress.seek(place)
        self._feed.nudge()

    def _nested_pass(self) -> Iterator[Any]:
        yield from map(Batch.nested, self._pass(self._progress.cursor()))

    def _pass(self, cursor: Cursor, most: int | None = None) -> Iterator[Batch]:
        """With `most`, yields groups of batches, which the progress's witness sees handed over."""
        closings, epoch = self._closings, cursor.position.epoch
        # After a restore, a look at the first batch may be a look at the epoch's last.
        cursor.may_be_a_look = cursor.position.offset > 0
        while cursor.position.epoch == epoch and (batch := self._read(cursor, closings, most)):
            yield batch
            del batch  # Its slot may be needed for the next one.
        self._progress.move_on(cursor)

    def _read(self, cursor: Cursor, closings: int, most: int | None = None) -> Batch | None:
        """The batch at the cursor, which moves on; None if a seek has made the cursor stale."""

        def is_stale() -> bool:
            if closings != self._closings:
                raise Error("The loader was closed while this iterator was open.")
            return cursor.generation != self._progress.generation

        with self._meter:
            batch = self._feed.take(cursor.plan, cursor.position, is_stale, most)
        if batch is None:
            return None
        if not self._progress.hand_over(cursor, batch.step.following, batch.errors, bool(most)):
            return None
        self._meter.count(batch, grouped=bool(most))
        return batch
