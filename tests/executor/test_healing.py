"""Workers that die, hang, leak or can't start: on a bare loader, and inside `fit`."""

import logging
import os
import resource
import signal
import threading
import time

import numpy as np
import pytest
from faults import hang_holding_the_gil, hang_sleeping, os_exit, segfault, sigkill
from support import as_bytes, first_time, is_idle, wait_until, worker_processes

import tfmpload
from tfmpload.executor import resources, supervisor

NAMES = [f"{i}.jpg" for i in range(24)]


def draw(name):
    return np.random.rand(3).astype(np.float32), int(name.split(".")[0])


def with_fault(fault, when=lambda: True, at="9.jpg"):
    def load(name):
        sample = draw(name)
        # The next epoch is being loaded too, and may get to this name first.
        if name == at and tfmpload.sample_info().epoch == 0 and when():
            fault()
        return sample

    return load


@pytest.fixture(params=["loader", "fit"])
def read(request, make_loader, make_dataset):
    """Reads one epoch of `NAMES`; returns the batches, as the loop or the model got them."""

    def with_loader(load, **options):
        run.loader = make_loader(NAMES, load, batch_size=4, seed=0, **options)
        return list(run.loader)

    def with_fit(load, **options):
        import keras
        import tensorflow as tf

        seen = []

        class Recorder(keras.Model):
            def call(self, inputs):
                return inputs

            def train_step(self, data):
                tf.numpy_function(lambda *batch: seen.append(batch), data, [])
                return {"steps": tf.constant(0.0)}

        signature = (tf.TensorSpec((None, 3), tf.float32), tf.TensorSpec((None,), tf.int64))
        dataset = make_dataset(
            NAMES, load, batch_size=4, seed=0, output_signature=signature, **options
        )
        run.loader = dataset.loader
        model = Recorder()
        model.compile(jit_compile=False)
        model.fit(dataset, verbose=0, shuffle=False)
        return seen

    run = with_loader if request.param == "loader" else with_fit
    return run


def error_text(read, load, **options):
    """The exception's type and text. tf.data passes on both as text."""
    with pytest.raises(Exception) as caught:
        read(load, **options)
    return f"{type(caught.value).__name__}: {caught.value}"


@pytest.fixture
def clean(make_loader):
    return as_bytes(make_loader(NAMES, draw, batch_size=4, seed=0, num_workers=0))


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "tfmpload"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", [sigkill, segfault, os_exit])
def test_stream_is_unchanged_when_a_worker_dies(read, clean, caplog, tmp_path, fault):
    load = with_fault(fault, lambda: first_time(tmp_path / "once"))
    assert as_bytes(read(load)) == clean
    (warning,) = warnings_in(caplog)
    assert "sample 9 ('9.jpg')" in warning
    assert "replaced" in warning


def test_stream_is_unchanged_when_a_worker_dies_in_the_middle_of_a_write(read, clean, tmp_path):
    class Dying:
        """A tuple's second part, which is read after the first has gone into the slot."""

        def __array__(self, dtype=None, copy=None):
            sigkill()

    def load(name):
        if name == "9.jpg" and first_time(tmp_path / "once"):
            return np.full(3, -1, np.float32), Dying()
        return draw(name)

    assert as_bytes(read(load)) == clean
    assert (tmp_path / "once").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"), [(sigkill, "SIGKILL"), (segfault, "SIGSEGV"), (os_exit, "exit code 3")]
)
def test_a_sample_that_always_kills_its_worker_is_named(read, fault, cause):
    text = error_text(read, with_fault(fault))
    assert "SampleError: sample 9 ('9.jpg') kills its worker every time" in text
    assert cause in text
    assert ("in segfault" in text) == (fault is segfault)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"threads_per_worker": 4},
        {"threads_per_worker": 4, "collate": np.stack},
        {"load_batches": True},
    ],
    ids=["threads", "threads and collate", "load_batches"],
)
def test_the_neighbours_of_a_deadly_sample_are_not_blamed(make_loader, options):
    def load(item):
        time.sleep(0.01)  # So that the threads are all at work.
        if np.any(np.equal(item, 9)):
            segfault()
        return item

    loader = make_loader(range(24), load, batch_size=8, on_error="drop", **options)
    assert np.concatenate(list(loader)).tolist() == [i for i in range(24) if i != 9]
    assert [error.index for error in loader.errors] == [9]


def test_a_worker_that_always_dies_after_a_while_blames_no_sample(make_loader):
    loaded = []

    def load(item):
        loaded.append(item)
        if len(loaded) == 12:
            os_exit()
        return item

    loader = make_loader(range(40), load, batch_size=4, num_workers=1, capacity=4)
    assert np.concatenate(list(loader)).tolist() == list(range(40))


@pytest.mark.slow
@pytest.mark.parametrize("hang", [hang_sleeping, hang_holding_the_gil])
def test_a_hanging_sample_gets_one_retry_and_then_a_timeout_with_its_stack(read, log, hang):
    load = with_fault(hang, lambda: not log.add(os.getpid()))
    text = error_text(read, load, timeout=0.5)
    assert "SampleTimeout: sample 9 ('9.jpg') took longer than timeout=0.5" in text
    assert f"in {hang.__name__}" in text
    assert len(log.lines()) == len(set(log.lines())) == 2


def test_stream_is_unchanged_when_a_sample_hangs_once(read, clean, tmp_path):
    load = with_fault(hang_holding_the_gil, lambda: first_time(tmp_path / "once"))
    assert as_bytes(read(load, timeout=0.5)) == clean


@pytest.mark.slow
def test_a_thread_that_holds_the_gil_is_told_from_those_that_it_blocks(make_loader):
    def load(item):
        time.sleep(0.05)
        return hang_holding_the_gil() if item == 5 else item

    options = {"timeout": 1, "threads_per_worker": 4, "on_error": "drop"}
    loader = make_loader(range(16), load, batch_size=8, **options)
    assert np.concatenate(list(loader)).tolist() == [i for i in range(16) if i != 5]
    assert [type(error) for error in loader.errors] == [tfmpload.SampleTimeout]


@pytest.mark.slow
def test_without_a_timeout_a_hang_is_reported_once(read, clean, caplog, tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "WARN_AFTER_SECONDS", 1.0)

    def wait_for_the_warning():
        wait_until((tmp_path / "warned").exists)

    def release(record):
        if "still loading" in record.getMessage():
            (tmp_path / "warned").touch()
        return True

    monkeypatch.setattr(logging.getLogger("tfmpload"), "filters", [release])
    load = with_fault(wait_for_the_warning)
    assert as_bytes(read(load)) == clean
    (warning,) = [
        text for text in warnings_in(caplog) if "still loading sample 9 ('9.jpg')" in text
    ]
    assert "in wait_for_the_warning" in warning


@pytest.mark.slow
def test_a_stopped_worker_is_replaced_under_a_timeout(make_loader):
    loader = make_loader(range(40), batch_size=4, timeout=0.5, capacity=1, num_workers=1)
    batches = [loader.get_batch()]
    worker_processes()[0].suspend()
    batches += [loader.get_batch() for _ in range(9)]
    assert np.concatenate(batches).tolist() == list(range(40))


@pytest.mark.slow
def test_a_worker_that_is_stopped_between_retries_is_replaced_under_a_timeout(
    make_loader, tmp_path
):
    def load(item):
        if first_time(tmp_path / "once"):
            threading.Timer(0.03, os.kill, (os.getpid(), signal.SIGSTOP)).start()
            raise ConnectionError
        return item

    loader = make_loader(range(4), load, batch_size=4, retries=1, timeout=0.5, num_workers=1)
    assert loader.get_batch().tolist() == [0, 1, 2, 3]


def test_a_slow_start_is_reported_and_does_no_harm(make_loader, caplog, monkeypatch):
    monkeypatch.setattr(supervisor, "WARN_AFTER_SECONDS", 0.0)
    monkeypatch.setattr(supervisor, "REVIEW_SECONDS", 0.0)
    assert make_loader(range(4), batch_size=4).get_batch().tolist() == [0, 1, 2, 3]
    assert any("still starting" in text for text in warnings_in(caplog))


@pytest.mark.slow
def test_a_seek_gets_past_a_sample_that_hangs(make_loader, log):
    def load(item):
        if (item, tfmpload.sample_info().epoch) == (4, 0):
            log.add("hanging")
            hang_holding_the_gil()
        return item

    loader = make_loader(range(8), load, batch_size=2, num_workers=1)
    reader = threading.Thread(target=list, args=(loader,))
    reader.start()
    wait_until(log.lines)
    loader.skip_epoch()
    reader.join()
    assert np.concatenate(list(loader)).tolist() == list(range(8))


def test_retries_give_the_stream_without_the_fault(read, clean, tmp_path):
    def load(name):
        sample = draw(name)
        if sample[1] % 7 == 2 and any(first_time(tmp_path / f"{name}-{n}") for n in range(2)):
            raise ConnectionError
        return sample

    assert as_bytes(read(load, retries=2)) == clean
    assert len(list(tmp_path.iterdir())) == 8


@pytest.mark.slow
def test_retries_run_out_and_their_pauses_dont_count_as_a_timeout(make_loader, log):
    def load(item):
        log.add(np.random.rand())
        raise ConnectionError("no route")

    with pytest.raises(tfmpload.SampleError, match="no route") as caught:
        make_loader([0], load, batch_size=1, retries=4, timeout=0.7, capacity=1).get_batch()
    assert type(caught.value) is tfmpload.SampleError
    assert log.lines()[:5] == log.lines()[:1] * 5


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["replace", "drop"])
def test_a_bad_sample_is_logged_and_the_run_goes_on(read, tmp_path, policy):
    handler = logging.FileHandler(tmp_path / "errors.log")
    logging.getLogger("tfmpload").addHandler(handler)
    try:
        batches = read(with_fault(lambda: 1 / 0), on_error=policy)
    finally:
        logging.getLogger("tfmpload").removeHandler(handler)
        handler.close()
    labels = np.concatenate([labels for _, labels in batches]).tolist()
    assert len(batches) == 6
    assert 9 not in labels
    if policy == "replace":
        del labels[9]
    assert labels == [i for i in range(24) if i != 9]
    assert [(error.index, error.item) for error in read.loader.errors] == [(9, "9.jpg")]
    written = (tmp_path / "errors.log").read_text()
    assert written.count("sample 9 ('9.jpg') raised ZeroDivisionError") == 1
    assert "Traceback" in written


def often_bad(item):
    if item % 11 == 3:
        raise ValueError(item)
    return np.random.rand(4 if item % 13 == 5 else 3), item


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["replace", "drop"])
@pytest.mark.parametrize("collate", [None, lambda samples: np.array([s[0][0] for s in samples])])
def test_bad_samples_give_one_stream_for_any_workers_and_across_a_resume(
    make_loader, policy, collate
):
    options = {"batch_size": 8, "shuffle": True, "seed": 1, "on_error": policy, "collate": collate}
    loaders = [make_loader(range(96), often_bad, num_workers=n, **options) for n in (0, 1, 3)]
    streams = [as_bytes(loader) for loader in loaders]
    assert streams[0] == streams[1] == streams[2]
    bad = [i for i in range(96) if i % 11 == 3 or (i % 13 == 5 and not collate)]
    assert all(sorted(error.index for error in loader.errors) == bad for loader in loaders)
    stopped, resumed = (make_loader(range(96), often_bad, **options) for _ in "ab")
    head = [stopped.get_batch() for _ in range(5)]
    resumed.set_status(stopped.get_status())
    assert as_bytes([*head, *resumed]) == streams[0]


def test_max_errors_counts_within_an_epoch_and_across_a_resume(make_loader):
    def make(max_errors):
        options = {"batch_size": 5, "seed": 0, "on_error": "drop", "max_errors": max_errors}
        return make_loader(range(20), lambda i: 1 / (i % 5), num_workers=0, **options)

    tolerant = make(4)
    next(iter(tolerant))
    assert [len(list(tolerant)) for _ in range(3)] == [4] * 3
    stopped, resumed = make(3), make(3)
    stopped.get_batch(), stopped.get_batch()
    resumed.set_status(stopped.get_status())
    resumed.get_batch()
    with pytest.raises(tfmpload.SampleError, match="more than max_errors=3") as caught:
        resumed.get_batch()
    assert caught.value.index == 15


@pytest.mark.parametrize(
    ("policy", "words"), [("drop", "leaves no batch"), ("replace", "can't be replaced")]
)
def test_a_batch_that_cant_be_saved_raises(read, policy, words):
    text = error_text(read, lambda name: 1 / 0, on_error=policy)
    assert "ZeroDivisionError" in text
    assert words in text


class NeedsAMissingModule:
    def __call__(self, item):
        return item

    def __reduce__(self):
        return __import__, ("module_that_is_not_there",)


def test_a_failed_import_is_a_worker_error(read):
    text = error_text(read, NeedsAMissingModule())
    assert "WorkerError" in text
    assert "No module named 'module_that_is_not_there'" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (segfault, "SIGSEGV"), (sigkill, "SIGKILL")],
)
def test_a_failed_setup_is_a_worker_error_and_no_restart_loop(read, log, fault, words):
    text = error_text(read, draw, setup=lambda: (log.add("start"), fault()), num_workers=1)
    assert "WorkerError" in text
    assert words in text
    wait_until(lambda: not worker_processes())
    assert len(log.lines()) <= 3


def test_an_exception_that_cant_be_pickled_still_arrives(read):
    class Stubborn(Exception):
        def __init__(self, text, lock):
            super().__init__(text)
            self.lock = lock

    def raise_it():
        raise Stubborn("its text", threading.Lock())

    text = error_text(read, with_fault(raise_it))
    assert "Stubborn: its text" in text
    assert "in raise_it" in text


@pytest.mark.slow
def test_a_leaking_worker_is_replaced(read, clean, caplog, monkeypatch, log):
    monkeypatch.setattr(resources, "growth_limit", lambda memory, workers: 40 << 20)
    leak = []

    def load(name):
        leak.append(np.ones(20 << 20, np.uint8))
        time.sleep(0.03)
        log.add(len(leak))
        return draw(name)

    assert as_bytes(read(load, num_workers=1, capacity=1)) == clean
    assert any("leak memory" in text for text in warnings_in(caplog))
    assert max(log.numbers()) < 16


def test_memory_that_malloc_keeps_is_not_taken_for_a_leak(make_loader, monkeypatch):
    monkeypatch.setattr(resources, "total_memory", lambda: 64 << 20)

    def load(item):
        time.sleep(0.03)
        scratch = [np.ones(10 << 20, np.uint8) for _ in range(5 * (item > 4))]
        return len(scratch)

    loader = make_loader(range(20), load, batch_size=1, num_workers=1, capacity=1)
    assert len(list(loader)) == 20
    assert loader.stats()["restarts"] == 0


def test_the_buffer_is_bounded_in_bytes(make_loader, monkeypatch, log):
    monkeypatch.setattr(resources, "available_memory", lambda: 1000 << 20)

    def load(item):
        log.add(item)
        return np.zeros(25 << 20, np.uint8)

    loader = make_loader(range(400), load, batch_size=4, capacity=50)
    assert loader.get_batch().nbytes == 100 << 20
    wait_until(lambda: len(set(log.lines())) >= 12)
    wait_until(lambda: is_idle(loader))
    assert set(log.numbers()) == set(range(12))  # Workers may load one again, to compare it.


@pytest.mark.parametrize("options", [{}, {"collate": np.stack}, {"num_workers": 0}])
def test_a_batch_that_cant_fit_in_memory_is_an_error(make_loader, options):
    loader = make_loader(
        range(10**5), lambda i: np.ones(10**8, np.uint8), batch_size=10**5, **options
    )
    with pytest.raises(tfmpload.Error, match=r"10000\.00 GB.*smaller batch_size"):
        loader.get_batch()


@pytest.mark.slow
def test_thousands_of_kept_batches_need_few_descriptors(make_loader):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        loader = make_loader(range(10_000), lambda i: np.full(4000, i), batch_size=2, capacity=4)
        kept = list(loader)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [batch[1, -1] for batch in kept] == list(range(1, 10_000, 2))
