"""The executor that runs a job on workers, and decides how far ahead of the consumer they go."""

from __future__ import annotations

import math
import os
import queue
import threading
import warnings
import weakref
from collections.abc import Callable

from tfmpload.errors import Error, WorkerError
from tfmpload.executor import resources
from tfmpload.executor.buffer import Buffer, Size, Work, task_ids
from tfmpload.executor.dispatcher import Dispatcher
from tfmpload.executor.executor import Executor, Figures, GivesUp
from tfmpload.executor.forks import ProcessLock
from tfmpload.executor.protocol import Backend, Slot, WorkerOptions
from tfmpload.snapshot.payload import Payload
from tfmpload.snapshot.relay import Relay
from tfmpload.snapshot.shipment import Shipper

# A buffer of the default size goes beyond what keeps the workers busy only within these.
_AMPLE_SECONDS = 1.0
_AMPLE_COUNT = 512


class WorkerExecutor(Executor):
    """`can_drop` says that the consumer adds again whatever goes missing from the buffer's back.

    `end_head_start` lets go of whatever has been started ahead of the first workers.
    """

    def __init__(
        self,
        backend: Callable[[Payload, int], Backend],
        packer: Shipper,
        options: WorkerOptions,
        *,
        can_drop: bool,
        end_head_start: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(packer.script_thread)
        self._end_head_start = weakref.finalize(self, end_head_start)
        self._backend, self._packer, self._options = backend, packer, options
        self._relay, self._relay_pid = Relay(packer.notices), os.getpid()
        self._can_drop = can_drop
        self._dispatcher: Dispatcher | None = None
        self._size: Size | None = None  # The latest that `capacity` was asked about.
        self._starting, self._wanted = ProcessLock(), list[bool]()  # See `_open`.
        self._earlier_restarts = 0
        self._has_warned_of_tensorflow = False

    def wait(self, buffer: Buffer, work: Work, gives_up: GivesUp) -> bool:
        with buffer.lock:
            is_ready = work.is_ready
        if not is_ready and not self._block(buffer, work, gives_up):
            return False
        self._relay.catch_up()
        if (edited := self._relay.edited) is not None:
            self.close()
            raise WorkerError(
                f"{edited} has been edited while the workers ran, and they have imported different "
                "texts of it. Import it in the script too: then all run the text that it has read."
            )
        dispatcher = self._dispatcher
        if dispatcher and dispatcher.supervisor.has_tensorflow:
            self._warn_of_tensorflow()
        return True

    def capacity(self, size: Size) -> int:
        if (dispatcher := self._dispatcher) is None:
            return 0
        options, workers = self._options, dispatcher.supervisor.wanted
        threads = workers * options.threads
        for_threads = math.ceil(2 * threads / max(size.width, 1))
        count = options.capacity or 2 + max(for_threads, workers if size.divisible else 2 * workers)
        if size.nbytes is None:
            return count
        nbytes, surplus = max(size.nbytes, 1), resources.surplus_bytes()
        if options.capacity is None and (seconds := dispatcher.scheduler.seconds_per_row):
            rate = threads / (seconds * max(size.rows, 1))
            count = max(count, int(min(_AMPLE_SECONDS * rate, surplus / nbytes, _AMPLE_COUNT)))
        count = min(count, max(1, resources.buffer_bytes() // nbytes))
        # All of a buffer's slots may come back at once, only to be needed again.
        self._size, dispatcher.spare_bytes = size, max(surplus, (count + 2) * nbytes)
        return count

    def shrink(self) -> None:
        if (size := self._size) is None or (buffer := self.buffer) is None:
            return
        room = (self.capacity(size) + 1) * (size.nbytes or 0)
        with buffer.lock:
            kept: list[Work] = []
            for work in buffer.window:
                room -= work.nbytes or 0
                if kept and room < 0 and self._can_drop:
                    break
                kept.append(work)
            buffer.rearrange(kept)

    def allocate(self, nbytes: int) -> Slot | None:
        dispatcher = self._dispatcher
        return dispatcher.backend.allocate(nbytes) if dispatcher else None

    def update(self, *, waits: bool = True) -> bool:
        dispatcher = self._dispatcher if self.buffer else None
        as_script, packer = self.script_thread.call, self._packer
        if dispatcher is None:
            return False
        since = min([work.created for work in dispatcher.buffer.entries()], default=math.inf)
        has_new_files = self._relay.files.begin_pass(since, next(task_ids))
        if not as_script(lambda: packer.watch.has_changed(waits=waits)):
            return has_new_files
        try:
            if (job := as_script(packer.repack)) is None or not dispatcher.backend.update(job):
                self.close()
        except BaseException:  # As from Ctrl-C. The packer may be ahead of the workers.
            self.close()
            raise
        return True

    def missed_change(self, *, waits: bool) -> str | None:
        return self._packer.watch.missed(waits=waits) if self.buffer else None

    def has_read_old_files(self) -> bool:
        return self._relay.files.has_late_change()

    def figures(self) -> Figures:
        if (dispatcher := self._dispatcher) is None or self.buffer is None:
            return Figures(self._earlier_restarts)
        supervisor, backend = dispatcher.supervisor, dispatcher.backend
        workers = () if dispatcher.buffer.error else supervisor.records.copy()
        pids = tuple(map(backend.pid, workers))
        if backend.shares_memory:  # On this machine, a worker without a pid does not exist yet.
            pids = tuple(filter(None, pids))
        return Figures(self._earlier_restarts + supervisor.restarts, pids)

    def close(self) -> None:
        super().close()
        self._end_head_start()

    def _block(self, buffer: Buffer, work: Work, gives_up: GivesUp) -> bool:
        def is_over() -> bool:
            return work.is_ready or gives_up() or buffer.error is not None

        try:
            with buffer.lock:
                buffer.awaited = work
                if work.waiting:  # The consumer may have sent rows back.
                    buffer.offer()
            buffer.changed.wait_for(is_over)
        except KeyboardInterrupt:
            buffer.stop(Error("Loading was stopped by Ctrl-C."))  # A worker may be hanging.
            raise
        finally:
            buffer.awaited = None
        if gives_up():
            return False
        if buffer.error is not None and not work.is_ready:
            buffer.is_error_due = False
            raise buffer.error
        return True

    def _open(self) -> Buffer:
        job = self.script_thread.call(self._packer.pack)
        if self._options.backend == "ray":  # Ray sets signal handlers as it starts.
            return self._start(job)
        # Ctrl-C reaches no other thread, so nothing is left half made. `_shut_down` waits for it.
        wanted, outcome = [True], queue.SimpleQueue[Buffer | BaseException]()

        def start() -> None:
            try:
                with self._starting():
                    outcome.put(self._start(job) if wanted else Error("The loader was closed."))
            except BaseException as error:
                outcome.put(error)

        self._wanted = wanted
        threading.Thread(target=start, name="tfmpload-start", daemon=True).start()
        if isinstance(found := outcome.get(), BaseException):
            raise found
        return found

    def _start(self, job: Payload) -> Buffer:
        try:
            backend = self._backend(job, self._options.threads)
        finally:
            self._end_head_start()
        if self._relay_pid != os.getpid():  # Its thread has stayed behind in a fork's parent.
            self._relay, self._relay_pid = Relay(self._packer.notices), os.getpid()
        self._relay.forget_files(are_local=backend.shares_memory)
        self.shares_memory = backend.shares_memory
        self._dispatcher = dispatcher = Dispatcher(
            backend, self._options, self._relay, self.cache_stats
        )
        resources.join_budget(self)
        dispatcher.spare_bytes = resources.surplus_bytes()
        dispatcher.start()
        return dispatcher.buffer

    def _shut_down(self) -> None:
        with self._starting():
            self._wanted.clear()
        resources.leave_budget(self)
        # A forked child has none of the workers, only the look of them.
        if (dispatcher := self._dispatcher) is not None and dispatcher.pid == os.getpid():
            dispatcher.buffer.stop(Error("The loader was closed."))  # `_open` may have been left.
            dispatcher.join()
            self._earlier_restarts += dispatcher.supervisor.restarts
        self._dispatcher = None

    def _warn_of_tensorflow(self) -> None:
        if not self._has_warned_of_tensorflow:
            self._has_warned_of_tensorflow = True
            warnings.warn(
                "The workers import TensorFlow, which costs seconds at their start and hundreds of "
                "MB, though no GPU. To avoid that, define load and the source's class in a "
                "module that doesn't import it, or in the script itself, and use NumPy in them.",
                stacklevel=2,
            )
