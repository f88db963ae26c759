"""Both backends keep the same promises, and Ray's keeps them on a cluster that loses a node."""

import contextlib
import ctypes
import gc
import ipaddress
import json
import logging
import os
import signal
import sys
import tempfile
import threading
import time
import warnings

import numpy as np
import psutil
import pytest
import ray
import scipy.sparse
import support
from ray.cluster_utils import Cluster
from support import as_bytes, first_time, noisy, wait_until

import tfmpload
from tfmpload.executor.protocol import ALL_ROWS, Activity, Message, Task
from tfmpload.executor.ray import landing
from tfmpload.executor.ray.actors import Report
from tfmpload.executor.ray.cluster import LOCAL_NODE, loopback_only
from tfmpload.executor.ray.in_flight import InFlight

pytestmark = pytest.mark.timeout(300)

SHUFFLED = {"batch_size": 4, "shuffle": True, "seed": 7}


@pytest.fixture(scope="module", autouse=True)
def own_ray():
    """No cluster but the tests' own, and no start of Ray with its defaults."""
    # The paths of Ray's sockets would be too long in pytest's folders.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # noqa: SIM117
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("RAY_ADDRESS", raising=False)
            patch.setenv("RAY_TMPDIR", folder)
            patch.setenv("HOME", folder)  # Ray leaves a token there.
            patch.setenv("RAY_ENABLE_AUTO_CONNECT", "0")
            patch.setattr("ray._private.auto_init_hook.enable_auto_connect", False)
            yield
            ray.shutdown()


@pytest.fixture(params=["processes", "ray"])
def on_backend(request, make_loader):
    def make(*arguments, num_workers=1, **options):
        return make_loader(*arguments, num_workers=num_workers, backend=request.param, **options)

    return make


def reference(*arguments, **options):
    return as_bytes(tfmpload.Loader(*arguments, num_workers=0, **options))


def descendants(title=""):
    found = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if child.status() != psutil.STATUS_ZOMBIE and title in " ".join(child.cmdline()):
                found.append(child)
    return found


class TestBothBackends:
    def test_stream_is_the_same_and_batches_are_the_consumers_to_keep(self, on_backend):
        table = np.arange(5000.0)

        def load(item):
            image = tfmpload.rng().random((64, 64)) + table[item]
            return {"image": image, "name": f"n{item}", "rest": noisy(item)}

        loader = on_backend(range(103), load, num_workers=2, **SHUFFLED)
        kept = [*loader, *loader]
        loader.close()
        inline = tfmpload.Loader(range(103), load, num_workers=0, **SHUFFLED)
        assert as_bytes(kept) == as_bytes([*inline, *inline])
        for batch in kept:
            assert batch["image"].flags.writeable and batch["rest"][1].flags.writeable
        assert all(batch["image"].ctypes.data % 64 == 0 for batch in kept)

    def test_ragged_and_sparse_samples_follow_a_sampler_and_its_params(self, on_backend):
        def load(item):
            words = scipy.sparse.csr_array(([1.0], ([0], [item])), (1, 9))
            return [0.5, 1][: item % 3], words, tfmpload.sample_info().params["scale"] * item

        options = {"batch_size": 2, "collate": tfmpload.Ragged()}
        loader = on_backend(range(9), load, sampler=lambda epoch: [1, 2, 3, 6, epoch], **options)
        for epoch in range(2):
            loader.set_params({"scale": epoch + 1})
            lists, words, scaled = zip(*loader, strict=True)
            assert [each.values.tolist() for each in lists[:2]] == [[0.5, 0.5, 1], []]
            assert {each.values.dtype.name for each in lists} == {"float32"}
            assert scipy.sparse.vstack(words).indices.tolist() == [1, 2, 3, 6, epoch]
            assert scaled[0].tolist() == [epoch + 1, 2 * epoch + 2]

    def test_a_mixed_and_packed_stream_is_the_same_though_a_reader_dies(self, on_backend, tmp_path):
        def read(part):
            for number in range(40 * part):
                if (part, number) == (2, 50) and first_time(tmp_path / "flag"):
                    os.kill(os.getpid(), signal.SIGKILL)
                yield np.random.randint(9, size=9000 if number == 7 else number % 9)

        mix = tfmpload.Mix([tfmpload.Stream(range(4), read, window=32), [[1, 2]]], length=700)
        options = {"collate": tfmpload.Pack(500), **SHUFFLED}
        loader = on_backend(mix, num_workers=2, **options)
        assert as_bytes(loader) == reference(mix, **options)
        assert loader.stats()["restarts"] == 1

    def test_workers_share_a_cache_and_await_an_async_load(self, on_backend, log):
        async def load(item):
            return item

        cached = tfmpload.Cached(range(40), lambda item: log.add(item) or tfmpload.rng().random())
        with on_backend(cached, load, num_workers=2, **SHUFFLED) as loader:
            batches = as_bytes(loader)
            assert wait_until(lambda: loader.stats()["cache_bytes"])
        log.path.write_text("")
        assert as_bytes(on_backend(cached, load, **SHUFFLED)) == batches and not log.lines()

    def test_settings_generators_logs_and_warnings(self, on_backend, monkeypatch, caplog):
        from PIL import ImageFile

        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
        monkeypatch.setattr(support, "SCALE", 255, raising=False)
        monkeypatch.setenv("DATA_ROOT", "/data")
        caplog.set_level(logging.INFO, "data")
        held = np.random.default_rng()

        def load(item):
            logging.getLogger("data").info("item %d", item)
            warnings.warn("mind this", RuntimeWarning, stacklevel=1)
            settings = ImageFile.LOAD_TRUNCATED_IMAGES, support.SCALE, os.environ["DATA_ROOT"]
            return *settings, held.random()

        with (
            pytest.warns(RuntimeWarning, match="mind this"),
            on_backend(range(8), load, **SHUFFLED) as loader,
        ):
            batches = as_bytes(loader)
        assert {f"item {item}" for item in range(8)} <= set(caplog.messages)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert batches == reference(range(8), load, **SHUFFLED)

    def test_collate_may_reuse_its_buffer(self, on_backend):
        scratch = np.zeros((4, 9000))

        def collate(samples):
            scratch[:] = np.array(samples)[:, None]
            return scratch

        options = {"collate": collate, **SHUFFLED}
        assert as_bytes(on_backend(range(400), **options)) == reference(range(400), **options)

    def test_threads_load_at_once(self, on_backend):
        shared = {}

        def setup():
            shared["barrier"], shared["met"] = threading.Barrier(3), False

        def load(item):
            if item and not shared["met"]:
                shared["barrier"].wait()
                shared["met"] = True
            return tfmpload.rng().random()

        options = {"batch_size": 20, "seed": 1}
        loader = on_backend(range(200), load, setup=setup, threads_per_worker=3, **options)
        assert as_bytes(loader) == reference(
            range(200), lambda _: tfmpload.rng().random(), **options
        )

    def test_worker_is_light_and_finds_relative_paths(self, on_backend, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("MKL_NUM_THREADS", "3")
        (tmp_path / "word.txt").write_text("here")
        (tmp_path / "loading.py").write_text(
            "import os, sys\n"
            "def load(path):\n"
            "    seen = [os.getenv(key) for key in ('CUDA_VISIBLE_DEVICES', 'MKL_NUM_THREADS')]\n"
            "    return [open(path).read(), *seen, str('tensorflow' in sys.modules)]\n"
        )
        (batch,) = on_backend(["word.txt"], "loading.py:load", batch_size=1)
        assert batch.tolist() == [["here", "", "3", "False"]]

    def test_loading_ahead_stops_at_capacity(self, on_backend, log):
        def load(item):
            log.add(item)
            return item

        loader = on_backend(range(1000), load, batch_size=2, capacity=3)
        for taken in range(1, 6):
            loader.get_batch()
            wait_until(lambda taken=taken: len(set(log.numbers())) >= 2 * (taken + 3))
            assert max(log.numbers()) == 2 * (taken + 3) - 1

    def test_error_names_the_sample_after_the_batches_before_it(self, on_backend):
        batches = iter(on_backend(range(20), lambda item: 1 // (item - 9), batch_size=4))
        assert [len(next(batches)) for _ in range(2)] == [4, 4]
        with pytest.raises(tfmpload.SampleError, match=r"sample 9 .* ZeroDivisionError") as caught:
            next(batches)
        assert (caught.value.index, caught.value.item) == (9, 9)
        assert "item - 9" in caught.value.traceback

    def test_failed_setup_is_a_worker_error(self, on_backend):
        with pytest.raises(tfmpload.WorkerError, match="ZeroDivisionError"):
            on_backend(range(4), noisy, setup=lambda: 1 / 0, batch_size=2).get_batch()

    def test_slow_and_bad_samples_leave_the_stream_unchanged(self, on_backend, tmp_path):
        def load(item):
            if item % 7 == 3:
                raise ValueError("bad")
            return noisy(item)

        def slow_load(item):
            if item % 60 == 59 and first_time(tmp_path / str(item)):
                time.sleep(0.8)  # Its message is then late, and rows go to the other worker.
            return load(item)

        options = {"on_error": "replace", "batch_size": 16, "seed": 3}
        loader = on_backend(range(200), slow_load, num_workers=2, **options)
        assert as_bytes(loader) == reference(range(200), load, **options)
        assert [error.index for error in loader.errors] == list(range(3, 200, 7))

    @pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGSTOP])
    def test_stream_is_unchanged_when_a_worker_gets_a_signal(self, on_backend, tmp_path, number):
        def load(item):
            if item == 11 and first_time(tmp_path / "signalled"):
                os.kill(os.getpid(), number)
            return noisy(item)

        loader = on_backend(range(30), load, timeout=1, **SHUFFLED)
        assert as_bytes(loader) == reference(range(30), noisy, **SHUFFLED)
        assert (tmp_path / "signalled").exists()

    def test_sample_that_always_crashes_is_named_with_its_stack(self, on_backend):
        def decode(item):
            return ctypes.string_at(0) if item == 5 else item

        with pytest.raises(tfmpload.SampleError, match=r"sample 5 .* signal SIGSEGV") as caught:
            list(on_backend(range(8), decode, batch_size=4))
        assert "in decode" in caught.value.traceback

    def test_hang_that_holds_the_gil_is_a_timeout_with_its_stack(self, on_backend):
        def decode(item):
            return sum(range(10**15)) if item == 5 else item

        with pytest.raises(tfmpload.SampleTimeout, match="sample 5 ") as caught:
            list(on_backend(range(8), decode, batch_size=4, timeout=1))
        assert "in decode" in caught.value.traceback


class TestLocalCluster:
    def test_the_scripts_variables_arrive_outside_the_runtime_env(self, make_loader, monkeypatch):
        def load(_):
            shown = str(dict(ray.get_runtime_context().runtime_env))
            return os.environ.get("TRACKER_KEY", ""), "TRACKER_KEY" in shown

        make_loader([0], batch_size=1, num_workers=1, backend="ray").get_batch()  # Ray is up.
        monkeypatch.setenv("TRACKER_KEY", "made-up")
        key, is_shown = make_loader(
            [0], load, batch_size=1, num_workers=1, backend="ray"
        ).get_batch()
        assert (key[0], is_shown[0]) == ("made-up", False)

    def test_status_from_one_backend_loads_on_the_other(self, make_loader):
        local, remote = (
            make_loader(range(30), noisy, num_workers=1, backend=backend, **SHUFFLED)
            for backend in ("processes", "ray")
        )
        batches = []
        for reader, following in [(local, remote), (remote, local)] * 2:
            batches += [reader.get_batch(), reader.get_batch()]
            following.set_status(json.loads(json.dumps(reader.get_status())))
        assert as_bytes(batches) == reference(range(30), noisy, **SHUFFLED)

    def test_it_stays_on_loopback_and_close_leaves_no_actor(self, make_loader):
        loader = make_loader(range(8), noisy, batch_size=2, num_workers=None, backend="ray")
        loader.get_batch()
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        assert not descendants("dashboard/dashboard.py --")
        peers = []
        for process in descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                peers += [each.raddr.ip for each in process.net_connections() if each.raddr]
        assert peers
        assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in peers)

        assert descendants("ray::Worker") and descendants("ray::Lookout")
        loader.close()
        wait_until(lambda: not descendants("ray::Worker") and not descendants("ray::Lookout"))

    def test_module_that_workers_lack_is_named_with_the_remedy(self, make_loader):
        loader = make_loader(
            range(4), noisy, setup=lambda: __import__("not_sent"), batch_size=2, backend="ray"
        )
        with pytest.raises(tfmpload.WorkerError, match=r"(?s)'not_sent'.*working_dir"):
            loader.get_batch()

    def test_hang_is_still_noticed_after_the_lookout_has_died(self, make_loader, tmp_path):
        def load(item):
            if item == 5 and first_time(tmp_path / "hung"):
                time.sleep(1000)
            return item

        wait_until(lambda: not descendants("ray::Lookout"))
        options = {"batch_size": 1, "capacity": 1, "timeout": 5, "num_workers": 1}
        loader = make_loader(range(8), load, backend="ray", **options)
        assert loader.get_batch() == 0
        (lookout,) = descendants("ray::Lookout")
        lookout.kill()
        assert [loader.get_batch() for _ in range(7)] == list(range(1, 8))

    def test_large_batches_stay_in_a_part_of_the_store_and_outlive_ray(
        self, make_loader, monkeypatch
    ):
        def load(item):
            return np.full(1 << 19, item, np.int32), item

        monkeypatch.setattr(
            "tfmpload.executor.ray.cluster.store_bytes", lambda node: 4 * (21 << 20)
        )
        options = {"batch_size": 1, "capacity": 2, "num_workers": 1}
        loader = make_loader(range(30), load, backend="ray", **options)
        assert sum(1 for _ in loader) == 30
        kept = list(loader)
        loader.close()
        assert 7 << 21 <= sum(landing._lent.values()) <= 10 << 21
        ray.shutdown()
        for image, _ in kept:
            image += 1
            assert image.ctypes.data % 64 == 0
        assert [np.unique(image).tolist() for image, _ in kept] == [[i + 1] for i in range(30)]
        del kept, image, loader
        gc.collect()
        assert not landing._lent

    def test_only_the_modules_that_the_code_reaches_are_sent(
        self, make_loader, monkeypatch, tmp_path
    ):
        texts = {
            "sent_load": "def load(item):\n import sent_helper\n return sent_helper.SIZE",
            "sent_helper": "SIZE = 1",
            "kept_tracker": "IN_TEXT, AT_RUN_TIME = 'made-up-text', None",
        }
        monkeypatch.syspath_prepend(tmp_path)
        for name, text in texts.items():
            (tmp_path / f"{name}.py").write_text(text)
        loading, helper, tracker = map(__import__, texts)
        helper.SIZE, tracker.AT_RUN_TIME = 2, "made-up-" + "value"
        sent, put = [], ray.put
        monkeypatch.setattr(ray, "put", lambda value: sent.append(value) or put(value))
        loader = make_loader([0], loading.load, batch_size=1, num_workers=1, backend="ray")
        for name in texts:
            (tmp_path / f"{name}.py").unlink()  # As on another machine.
        assert loader.get_batch().tolist() == [2]
        data = ray.cloudpickle.dumps(sent)
        assert b"sent_helper.SIZE" in data
        assert b"made-up-text" not in data and tracker.AT_RUN_TIME.encode() not in data

    def test_a_librarys_key_is_sent_only_if_the_code_reaches_that(self, run_script, tmp_path):
        ray.shutdown()
        (folder := tmp_path / "site-packages").mkdir()
        (folder / "service.py").write_text("key = None")
        (folder / "client.py").write_text("import service\nsize = lambda: len(service.key)")
        (folder / "lazy.py").write_text("def size():\n import service\n return len(service.key)")
        result = run_script("""
            import os, sys, ray, tfmpload
            sys.path.append(os.path.abspath("site-packages"))
            import client, lazy, service
            service.key = "made-up-" + "key"
            put = ray.put
            ray.put = lambda value: sent.append(value) or put(value)
            for load in (abs, lambda i: client.size(), lambda i: lazy.size()):
                sent = []
                with tfmpload.Loader([0], load, batch_size=1, num_workers=1, backend="ray") as own:
                    try:
                        outcome = own.get_batch()[0]
                    except tfmpload.Error as error:
                        outcome = "refused" * ("has set service.key" in str(error))
                print(outcome, service.key.encode() in ray.cloudpickle.dumps(sent))
        """)
        assert result.stdout.splitlines() == ["0 False", "11 True", "refused False"]

    def test_shutdown_under_a_loader_is_an_error_and_starts_no_new_cluster(self, make_loader):
        options = {"batch_size": 2, "capacity": 1, "num_workers": 1}
        loader = make_loader(range(8), noisy, backend="ray", **options).start()
        wait_until(lambda: loader.stats()["buffer_fill"] == 1, 200)
        ray.shutdown()
        with pytest.raises(tfmpload.WorkerError, match="Ray was shut down"):
            list(loader)
        assert not ray.is_initialized()

    def test_script_fits_a_model_and_leaves_no_process(self, run_script):
        result = run_script("""
            import signal, threading
            import keras, numpy as np, psutil, tfmpload

            def load(item):
                return np.float32([item / 64]), np.float32([item / 32])

            loader = tfmpload.Loader(range(64), load, batch_size=8, num_workers=1, backend="ray")
            starter = threading.Thread(target=loader.start)  # The cluster must outlive it.
            starter.start()
            starter.join()
            assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
            model.compile(keras.optimizers.SGD(0.3), "mse")
            fitted = model.fit(tfmpload.make_dataset(loader), epochs=15, shuffle=False, verbose=0)
            assert fitted.history["loss"][-1] < 0.01, fitted.history
            print(*(child.pid for child in psutil.Process().children(recursive=True)))
        """)
        pids = [int(word) for word in result.stdout.splitlines()[-1].split()]
        assert len(pids) > 2

        def is_running(pid):
            with contextlib.suppress(psutil.NoSuchProcess):
                return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

        wait_until(lambda: not any(map(is_running, pids)))


def test_two_nodes_share_the_work_and_one_may_go(make_loader, tmp_path):
    ray.shutdown()
    (tmp_path / "sent").mkdir()
    (tmp_path / "sent" / "only_sent.py").write_text("OFFSET = 0")
    visited = tmp_path / "visited"
    with contextlib.ExitStack() as stack:
        stack.enter_context(loopback_only())
        cluster = Cluster(shutdown_at_exit=False)
        stack.callback(cluster.shutdown)
        stack.callback(ray.shutdown)
        checks = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
        cluster.add_node(_system_config=checks, **LOCAL_NODE)
        doomed = cluster.add_node(**LOCAL_NODE)
        doomed_id = doomed.node_id
        ray.init(cluster.address, runtime_env={"working_dir": str(tmp_path / "sent")})

        def load(item):
            from only_sent import OFFSET

            if ray.get_runtime_context().get_node_id() == doomed_id:
                if tfmpload.sample_info().epoch == 1:
                    visited.touch()
                    time.sleep(1000)  # The node goes with samples in hand.
            elif tfmpload.sample_info().epoch == 1:
                wait_until(visited.exists, 200)
            return large(item + OFFSET)

        def large(item):
            return item, np.random.rand(20_000)

        loader = make_loader(range(101), load, capacity=4, backend="ray", **SHUFFLED)
        stack.callback(loader.close)
        loader.set_status({**loader.get_status(), "epoch": 1})
        expected = tfmpload.Loader(range(101), large, num_workers=0, **SHUFFLED)
        expected.skip_epoch()
        batches = []
        reader = threading.Thread(target=lambda: batches.extend(loader), daemon=True)
        reader.start()
        wait_until(visited.exists, 200)
        cluster.remove_node(doomed, allow_graceful=False)
        reader.join()
        assert as_bytes(batches) == as_bytes(expected)


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"extra.*\[ray\]"):
        tfmpload.Loader(range(4), batch_size=2, backend="ray")


class TestLateNews:
    """The worker's clock is 100 s ahead. Messages go out at 0, and are late after 0.5."""

    @pytest.fixture
    def ledger(self):
        ledger = InFlight(threads=1)
        ledger.compare_clocks(97, 0)  # This reply was slow on its way.
        ledger.compare_clocks(100, 0)
        for task in (1, 2, 3):
            message = Message([Task(task, [0, 1, 2], None)], 0.5, queued=task > 1)
            assert ledger.note_sent(message, 0) == 100.5
        return ledger

    def test_a_row_seen_before_the_deadline_does_not_pass_for_the_last(self, ledger):
        ledger.report = Report(100.4, [Activity(1, 0, 0.4)])
        assert ledger.activities(0.45) == [Activity(1, 0, 0.4)]
        assert ledger.activities(0.6) == [Activity(1, ALL_ROWS, None)]
        ledger.report = Report(100.55, [Activity(1, 1, 0.1)])
        assert ledger.activities(0.6) == [Activity(1, 1, 0.1)]

    def test_results_that_are_on_their_way_are_not_loaded_again(self, ledger):
        ledger.report = Report(101, [Activity(2, 0, 0.9)])
        assert [activity.task for activity in ledger.activities(1)] == [1, 2]
        ledger.report = Report(102, [])
        assert [activity.task for activity in ledger.activities(2)] == [1, 2, 3]

    def test_time_in_the_queue_is_no_reason_to_look_after_a_worker(self, ledger):
        assert ledger.longest_wait(0.25) == 0.25
        ledger.compare_clocks(100.25, 0.25)
        ledger.note_answer(1, 0.25)
        assert ledger.longest_wait(0.375) == 0.125

    def test_a_stopped_worker_shows_no_activity(self, ledger):
        ledger.report = Report(101, [], is_stopped=True)
        assert ledger.activities(1) == []
