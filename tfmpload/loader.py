"""`Loader`: batches of NumPy arrays from worker processes, and the consumer's place in them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from tfmpload import checks, options
from tfmpload.assembly import order_of, pipeline_for
from tfmpload.batchers.pack import Pack
from tfmpload.cursor.params import as_text
from tfmpload.cursor.passes import Bookmark, Consumer
from tfmpload.cursor.port import Port
from tfmpload.cursor.replay import StepBatch
from tfmpload.cursor.stats import worker_figures
from tfmpload.cursor.status.fields import Place, Status
from tfmpload.errors import Error, SampleError, shown
from tfmpload.plans.sampler import OwnOrder, Sampler
from tfmpload.plans.streams.mix import Mix
from tfmpload.plans.streams.stream import Stream
from tfmpload.system.locks import release_leaked

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from tfmpload.inspection.report import Report

_FOR_ORDER = "Pass sampler=function, which takes the epoch and returns its indices."
_FOR_LOAD = "To change what load does, call set_params(), and read sample_info().params there."
_REMEDIES = {
    **dict.fromkeys(("sampler", "batch_sampler", "shuffle"), _FOR_ORDER),
    **dict.fromkeys(("load", "params", "transform"), _FOR_LOAD),
}


class Loader(checks.Settled):
    """Yields batches of NumPy arrays, loaded by `load(source[i])` in worker processes.

    The batches depend only on the source, the seed, the epoch and the position, never on the
    workers. Iterating gives one epoch.

    Args:
        source: Anything with `len()` and `[i]`, or a tuple or dict of such columns; a `Stream`,
            a generator function or another iterable; or a `Mix`.
        load: Makes a sample from `source[i]`: arrays, numbers or strings, nested in tuples or
            dicts. May be `async`, or `"file.py:name"`. None takes the item as it is.
        batch_size: Samples in a batch, for this shard. None: each item is already a batch.
        load_batches: `load` gets the list of a batch's items, and returns the whole batch.
        collate: Makes a batch from a list of samples, in the worker. None stacks them.
            `Pad` and `Ragged` take different sizes, and `Pack` joins them into rows.
        setup: Called once in each worker, before its first sample.
        shuffle: A new order in each epoch.
        seed: Fixes the order and all random draws. None takes one from `numpy.random`.
        same_each_epoch: Every epoch repeats the first one's order and draws.
        drop_remainder: Leave out the last, short batch.
        sampler: Decides the order: `Balanced`, `Weighted`, `Buckets` or `Blocks`, a function that
            takes the epoch and returns its indices or batches of them, a torch sampler, or a list.
        shard: `(index, count)`: this host's part of each global batch.
        num_workers: None fits the count to the machine and the job. 0 loads in the caller.
        threads_per_worker: Samples loaded at once in each worker, for code that waits. For an
            `async` load, 1 stands for 64.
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
        collate: Callable[[list[Any]], Any] | Pack | None = None,
        setup: Callable[[], object] | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        same_each_epoch: bool = False,
        drop_remainder: bool = False,
        sampler: Sampler | OwnOrder | None = None,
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
        loading = options.load_options(source, load, collate, setup, load_batches, batch_size)
        policy = options.error_policy(retries, on_error, max_errors, drop_remainder)
        workers = options.worker_options(
            num_workers, threads_per_worker, capacity, timeout, backend
        )
        workers = options.with_calls_in_flight(workers, loading)
        order = options.order(
            batch_size,
            options.sampler(sampler, shuffle),
            seed,
            same_each_epoch,
            drop_remainder,
            shard,
        )
        self._pipeline = pipeline_for(
            loading, collate, order, policy, workers, adopts_seed=seed is None
        )
        self._cursor = self._pipeline.cursor
        self._own_mark: Bookmark | None = None  # That of `get_batch`.
        self._begins_epoch = True
        self._pipeline.prefetcher.executor.close_when_dropped(self, self._pipeline.close)
        checks.settle(self)

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        if (steps := (plan := self._pipeline.plan).expected_steps()) is None:
            reason = "its source is a stream or has no end, or it packs"
            reason = "its sampler decides that in each epoch" if plan.is_steered else reason
            raise TypeError(f"This loader has no len(): {reason}.")
        return steps

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        order, pipeline = order_of(self._pipeline.plan), self._pipeline
        source, steps = pipeline.options.source, pipeline.plan.steps
        if steps is None or pipeline.plan.is_endless or isinstance(source, Mix):
            size = repr(source).strip("<>") if isinstance(source, (Stream, Mix)) else "a source"
            size += (
                "" if pipeline.options.items_are_batches else f" in batches of {order.batch_size}"
            )
        elif pipeline.options.items_are_batches:
            size = f"{len(source)} ready batches"
        else:
            size = f"{len(source)} samples in {steps} batches of {order.batch_size}"
        if order.shard_count > 1:
            size += f", shard {order.shard_index} of {order.shard_count}"
        if pipeline.prefetcher.executor.in_caller:
            workers = "loading in the caller"
        elif running := len(self.stats()["workers"]):
            workers = f"{running} worker{'s' * (running > 1)}"
        else:
            workers = f"{pipeline.workers.count or 'automatic'} workers, not started"
        return f"<Loader: {size}; at epoch {self.epoch}, batch {self.batch_idx}; {workers}>"

    def __iter__(self) -> Iterator[Any]:
        """The next epoch, or the rest of a restored one. `skip_epoch` and `set_status` end it."""
        self._pipeline.prefetcher.executor.script_thread.follow_nobody()
        self._cursor.open(Consumer())
        return self._one_pass()

    def get_batch(self) -> Any:
        """The next batch, on through the epochs without end."""
        try:
            return self._next_batch()
        except KeyboardInterrupt:
            release_leaked()
            raise

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        plan, position, _ = self._cursor.place()
        return plan.epoch_of(position)

    @property
    def batch_idx(self) -> int:
        """The batches of this epoch that have been handed over."""
        plan, position, _ = self._cursor.place()
        return plan.batch_idx(position)

    @property
    def global_step(self) -> int:
        """`epoch * len(loader) + batch_idx`; without a length, the batches handed over so far."""
        plan, position, _ = self._cursor.place()
        return plan.global_step(position)

    @property
    def data_ids(self) -> list[int]:
        """This epoch's order over all shards, as indices into the source."""
        status = self._pipeline.envelope.encode(self._cursor.place(), ids=True)
        return status["data_ids"]  # type: ignore[no-any-return]

    @property
    def errors(self) -> list[SampleError]:
        """The errors of the samples that have been replaced or dropped: the latest 10,000."""
        return self._cursor.bad_samples.errors

    def skip_epoch(self) -> None:
        """Goes to the start of the next epoch."""
        plan, position, _ = self._cursor.place()
        self._cursor.seek(Place(*plan.after_epoch(position)))

    def set_params(self, params: Mapping[str, Any]) -> None:
        """JSON values for `load`, as `sample_info().params`, from the next epoch on.

        On an endless loader they hold from the next batch on.
        """
        text, (plan, position, _) = as_text(params), (place := self._cursor.place())
        own, are_new = self._cursor.current, text != self._pipeline.params.at(plan, position)
        if are_new and plan.is_open_ended(position) and plan.is_midway(position):
            raise Error(
                "New params hold from the next epoch on, and the sampler's epoch has no end in "
                "sight. Call skip_epoch() first, or give the sampler an end: with steps_per_epoch, "
                "fit goes on through the epochs."
            )
        self._pipeline.params.set(text)
        if plan.is_endless and are_new and own.read:
            if own.consumer.holder is None and own.read > own.delivered:
                self._cursor.seek(place)  # TensorFlow has the rest of a group.
            elif own.consumer.holder and own.consumer.is_open() and not own.consumer.is_training:
                self._pipeline.notices.say(
                    f"The batches that {own.consumer.holder} holds keep the earlier params, so the "
                    "step at which set_params takes effect depends on timing."
                )

    def batch_at(self, step: int) -> StepBatch:
        """The batch that was or will be delivered when `global_step` is `step`. Nothing moves.

        The result has `batch`, `indices`, `items`, `epoch` and `step`.
        """
        return self._pipeline.replay.batch_at(self._pipeline, checks.integer("step", step, 0))

    def show(self, step: int | None = None) -> Figure:
        """A matplotlib figure of this step's batch, or of the next, as the model gets it."""
        from tfmpload.inspection.show import draw

        found, pipeline = self.batch_at(self.global_step if step is None else step), self._pipeline
        has_row_for_each = pipeline.batcher.as_sample is None
        return draw(found, pipeline.options.source, has_row_for_each=has_row_for_each)

    def exclude(self, indices: Iterable[Any]) -> None:
        """Leaves these samples out from the next batch on. The others keep their places and draws.

        A stream's index is `(part, number)`, and that of a `Mix` is `(source, index)`.
        """
        self._pipeline.exclude(indices)

    def get_status(self, ids: bool = False) -> Status:
        """The consumer's position, as a small dict for `json.dumps`. `ids` adds `data_ids`."""
        return self._pipeline.status_at(self._cursor.exact_place(), ids=ids)

    def set_status(self, status: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Goes on from a status. One that doesn't fit raises `StatusError`, and changes nothing.

        An endless stream or `Mix` also takes the list of all hosts' statuses.
        """
        self._pipeline.restore(status)

    def state_dict(self) -> Status:
        """`get_status`, under the name that other loaders use."""
        return self.get_status()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """`set_status`, under the name that other loaders use."""
        self.set_status(state_dict)

    def stats(self) -> dict[str, Any]:
        """Throughput and waiting since the first read, and the buffer and workers right now."""
        pipeline = self._pipeline
        workers = worker_figures(
            pipeline.batcher, pipeline.prefetcher.executor, pipeline.workers.threads
        )
        return {
            **pipeline.meter.figures(),
            **workers,
            "bad_samples": self._cursor.bad_samples.count,
        }

    def start(self) -> Loader:
        """Starts the workers and has them load ahead, as the first read would."""
        self._pipeline.start()
        return self

    def close(self) -> None:
        """Stops the workers. The position stays, and a later pass starts new ones."""
        self._pipeline.close()

    def __enter__(self) -> Loader:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("A Loader can't be pickled or copied. Save its get_status() instead.")

    def _remedy(self, name: str) -> str | None:
        return _REMEDIES.get(name) or super()._remedy(name)

    def _next_batch(self) -> Any:
        cursor = self._cursor
        while True:
            if (mark := self._own_mark) is None or not cursor.is_open(mark.own):
                self._pipeline.prefetcher.executor.script_thread.follow_nobody()
                cursor.open(Consumer(repeats=True))
                mark = self._own_mark = Bookmark(cursor.current)
                self._begins_epoch = True
            if self._begins_epoch:
                self._pipeline.begin_epoch(mark)
            if (group := self._pipeline.read(mark)) is not None:
                self._begins_epoch = group.ends_epoch
                if group.ends_epoch:
                    mark.own.epoch_end = mark.count
                if group.shapes:
                    return group.first()

    def _one_pass(self) -> Iterator[Any]:
        """As a method, this keeps the loader alive for as long as the iterator."""
        yield from self._pipeline.batches()


def check(loader: Any, *others: Any, limit: int | None = None) -> Report:
    """Loads one epoch on the workers, and reports all that is wrong with it. No position moves.

    Args:
        loader: A `Loader`, or what `make_dataset` or `for_keras` returned.
        others: Further ones, such as a validation set's, that should share no sample with it.
        limit: Stop after so many samples of each. An endless source needs it.
    """
    from tfmpload.inspection.check import checked

    loaders = [getattr(each, "loader", each) for each in (loader, *others)]
    if wrong := [each for each in loaders if not isinstance(each, Loader)]:
        raise TypeError(
            "check takes a Loader, or what make_dataset or for_keras returned, before any map or "
            f"prefetch. It got {shown(wrong[0])}."
        )
    pipeline, *rest = [each._pipeline for each in loaders]
    return checked(pipeline, rest, checks.optional_integer("limit", limit, 1))


def port_of(loader: Loader) -> Port:
    """For tfmpload's adapters."""
    return Port(loader._pipeline)
