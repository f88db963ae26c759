"""Checkpoints are written in the background, by one job, to a disk or an object store."""

import errno
import fcntl
import os
import signal
import threading
import traceback
import uuid
import warnings
from urllib.parse import parse_qs, unquote

import keras
import numpy as np
import pytest
from models import data, fit, plain, stop_after
from support import wait_until

import tfmpload
from tfmpload.adapters.keras.checkpoint import archive, claim
from tfmpload.adapters.keras.checkpoint.folders import folder_at
from tfmpload.adapters.keras.checkpoint.store import Store


def at_each_step(action):
    return keras.callbacks.LambdaCallback(on_train_batch_begin=lambda step, logs: action(step))


def is_locked(folder):
    other = folder_at(folder)
    try:
        return not other.lock()
    finally:
        other.unlock()


@pytest.fixture
def brief_claims(monkeypatch):
    monkeypatch.setattr(claim, "RENEWAL_SECONDS", 0.2)


def refuses_a_second_job(folder):
    def second_job(step):
        if step == 1:
            with pytest.raises(tfmpload.Error, match=f"Another job uses {folder}"):
                fit(plain(), folder, 1)

    return int(fit(plain(), folder, 2, at_each_step(second_job)).optimizer.iterations) == 8


def test_a_second_job_is_refused_and_the_first_goes_on(tmp_path):
    assert refuses_a_second_job(tmp_path) and not is_locked(tmp_path)


def test_a_fit_that_has_raised_gives_its_folder_up(tmp_path):
    with pytest.raises(ZeroDivisionError) as kept_as_in_a_notebook:
        fit(plain(), tmp_path, 1, at_each_step(lambda step: 1 / 0))
    wait_until(lambda: not is_locked(tmp_path))
    assert kept_as_in_a_notebook.traceback


def test_a_killed_job_leaves_no_lock_even_if_its_child_lives_on(tmp_path, run_script):
    script = """
        import os, signal, sys, time
        from tfmpload.adapters.keras.checkpoint.folders import folder_at
        assert (folder := folder_at(".")).lock()
        if not (child := os.fork()):
            os.close(1), os.close(2), time.sleep(60)
        print(child, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    child = int(run_script(script, returncode=-signal.SIGKILL).stdout)
    try:
        assert not is_locked(tmp_path)
    finally:
        os.kill(child, signal.SIGKILL)


def test_without_locks_a_second_job_is_refused_too(tmp_path, monkeypatch, brief_claims):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert refuses_a_second_job(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-00000001.npz", "checkpoint-00000002.npz"]


def large():
    model = plain()
    model.ballast = keras.Variable(np.zeros(4 << 20, "f"), trainable=False)
    return model


@pytest.fixture
def held_writes(monkeypatch):
    """Each write waits until the test releases this."""
    gate, write = threading.Semaphore(0), archive.write

    def held(*arguments):
        assert gate.acquire(timeout=60)
        write(*arguments)

    monkeypatch.setattr(archive, "write", held)
    return gate


def test_training_goes_on_during_a_save_which_holds_the_model_as_it_was(tmp_path, held_writes):
    model, steps = large(), []

    def step_on(step):
        steps.append(len(list(tmp_path.glob("*.npz"))))
        model.ballast.assign_add(np.ones(4 << 20, "f"))
        if len(steps) == 8:
            held_writes.release(2)

    fit(model, tmp_path, 2, at_each_step(step_on))
    assert steps == [0] * 8
    for path, value in zip(sorted(tmp_path.iterdir()), (4, 8), strict=True):
        with path.open("rb") as file:
            saved = [each["value"] for each in archive.read(file, "")["variables"]]
        assert set(max(saved, key=np.size)) == {value}


def test_sigterm_waits_for_the_save_in_flight_and_for_its_own(tmp_path, held_writes):
    seen = []

    def preempt(step):
        if step == 1 and not seen and int(model.optimizer.iterations) > 4:
            signal.raise_signal(signal.SIGTERM)
            held_writes.release(9)

    def handler(number, frame):
        seen.append(Store(folder_at(tmp_path), 2).newest()[1]["total_steps"])

    previous = signal.signal(signal.SIGTERM, handler)
    try:
        fit(model := large(), tmp_path, 2, at_each_step(preempt))
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert seen == [6]


def test_workers_outlast_sigterm_and_their_children_dont(make_loader):
    def load(item):
        import multiprocessing
        import subprocess

        os.kill(os.getpid(), signal.SIGTERM)
        with multiprocessing.get_context("fork").Pool(1) as pool:  # Its exit sends SIGTERM.
            pool.apply(abs, [1])
        return subprocess.run(["sh", "-c", "kill $$; exit 0"]).returncode

    loader = make_loader(range(4), load, batch_size=4, num_workers=1)
    assert loader.get_batch().tolist() == [-signal.SIGTERM] * 4
    assert loader.stats()["restarts"] == 0


@pytest.fixture(scope="module")
def s3():
    """A real S3 server on loopback. Nothing looks for credentials or settings elsewhere."""
    from moto.server import ThreadedMotoServer

    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        fixed = {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        for name, value in fixed.items():
            patch.setenv(name, value)
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        endpoint = "http://{}:{}".format(*server.get_host_and_port())
        patch.setenv("AWS_ENDPOINT_URL", endpoint)
        import fsspec

        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
        system = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
        system.mkdir("bucket")
        yield system
        server.stop()


@pytest.fixture
def url(s3):
    return f"s3://bucket/{uuid.uuid4()}/a run"


def names(s3, url):
    return [path.rpartition("/")[2] for path in s3.find(url)]


def test_a_run_resumes_from_an_object_store_and_keeps_the_newest(s3, url, tmp_path):
    def run(folder, *callbacks):
        keras.utils.set_random_seed(0)
        return fit(plain(), folder, 3, *callbacks).get_weights()[0].tobytes()

    run(url, stop_after(6))
    assert run(url) == run(tmp_path)
    assert names(s3, url) == ["checkpoint-00000003.npz", "checkpoint-00000004.npz"]
    s3.pipe(f"{url}/checkpoint-00000004.npz", b"half")
    with pytest.warns(UserWarning, match="damaged s3://bucket/.*00004"):
        assert run(url) == run(tmp_path)


@pytest.mark.parametrize("megabytes", [1, 60])  # The second is uploaded in parts.
def test_an_upload_that_breaks_off_leaves_no_checkpoint(s3, url, megabytes, monkeypatch):
    def break_off(file, *_):
        file.write(bytes(megabytes << 20))
        assert names(s3, url) == []
        raise ConnectionError

    monkeypatch.setattr(archive, "write", break_off)
    with pytest.raises(ConnectionError):
        Store(folder_at(url), 1).save(archive.encode({}))
    assert names(s3, url) == []
    assert not s3.list_multipart_uploads("bucket")


def test_a_download_that_fails_is_not_taken_for_damage(s3, url, monkeypatch):
    fit(plain(), url, 2)

    def fail(*_):
        raise ConnectionResetError

    with monkeypatch.context() as patch, pytest.raises(ConnectionResetError):
        patch.setattr("s3fs.core.S3File._fetch_range", fail)
        fit(plain(), url, 3)
    assert names(s3, url) == ["checkpoint-00000001.npz", "checkpoint-00000002.npz"]


def test_a_second_job_on_a_url_is_refused_and_the_first_goes_on(s3, url, brief_claims):
    assert refuses_a_second_job(url)
    assert names(s3, url) == ["checkpoint-00000001.npz", "checkpoint-00000002.npz"]


def test_a_job_that_ignores_the_claim_is_noticed_at_the_next_save(s3, url):
    write = at_each_step(lambda step: step or Store(folder_at(url), 1).save(archive.encode({})))
    with pytest.raises(tfmpload.Error, match=r"Another job uses s3://bucket.* has written"):
        fit(plain(), url, 1, write)
    assert names(s3, url) == ["checkpoint-00000001.npz"]


def test_a_missing_bucket_fails_before_the_first_step_and_is_not_created(s3):
    with pytest.raises(FileNotFoundError, match="mistyped, which is missing"):
        fit(model := plain(), "s3://mistyped/run", 1)
    assert int(model.optimizer.iterations) == 0 and not s3.exists("mistyped")


def test_a_policy_for_one_prefix_is_enough(s3, monkeypatch):
    """It refuses all that is asked of the bucket itself, but a listing of that prefix."""
    from moto.moto_server.werkzeug_app import DomainDispatcherApplication as Server

    serve, refused = Server.__call__, []

    def policy(server, request, respond):
        prefix = parse_qs(request["QUERY_STRING"]).get("prefix", [""])[0]
        if request["PATH_INFO"].startswith("/bucket/me/") or prefix.startswith("me/"):
            return serve(server, request, respond)
        refused.append(request["PATH_INFO"])
        respond("403 Forbidden", [])
        return [b"<Error><Code>AccessDenied</Code></Error>"]

    monkeypatch.setattr(Server, "__call__", policy)
    fit(plain(), "s3://bucket/me/run", 1)
    assert int(fit(plain(), "s3://bucket/me/run", 3).optimizer.iterations) == 12 and not refused
    with pytest.raises(PermissionError):
        fit(plain(), "s3://bucket/theirs/run", 1)


def registered(name, kind):
    pytest.importorskip("fsspec").register_implementation(name, kind, clobber=True)
    return f"{name}://"


def test_a_file_system_of_arrows_such_as_hdfs_works(tmp_path, brief_claims):
    import pyarrow.fs
    from fsspec.implementations.arrow import ArrowFSWrapper

    class LikeHadoop(ArrowFSWrapper):
        def __init__(self, **options):
            super().__init__(pyarrow.fs.LocalFileSystem(), **options)

    url = f"{registered('likehdfs', LikeHadoop)}{tmp_path}/new/run"
    assert refuses_a_second_job(url)
    assert int(fit(plain(), url, 3, stop_after(1)).optimizer.iterations) == 9
    assert len(os.listdir(tmp_path / "new/run")) == 2


@pytest.mark.parametrize("saves", [0, 1])
@pytest.mark.parametrize("part", [0, 0.01, 0.9])
@pytest.mark.filterwarnings("ignore:Passing over the damaged")
def test_a_partial_upload_that_the_store_has_committed_does_not_count(tmp_path, saves, part):
    """As on Azure. Behind a URL, a local file is written in place too."""
    store = Store(folder_at(tmp_path.as_uri()), 2)
    *whole, broken = [store.save(archive.encode({"n": n})) for n in range(saves + 1)]
    os.truncate(tmp_path / broken, int((tmp_path / broken).stat().st_size * part))
    found = (store := Store(store.folder, 2)).newest()
    assert (found and found[0]) == (whole[0] if whole else None)
    newest = store.save(archive.encode({}))
    assert sorted(os.listdir(tmp_path)) == [*whole, newest]


def test_an_upload_that_is_cut_short_without_an_error_replaces_no_checkpoint(tmp_path, monkeypatch):
    store = Store(folder_at(tmp_path.as_uri()), 1)
    whole = store.save(archive.encode({}))
    start = (tmp_path / whole).read_bytes()[:-30]
    monkeypatch.setattr(archive, "write", lambda file, *_: file.write(start))
    with pytest.raises(OSError, match="Only a part"):
        store.save(archive.encode({}))
    assert os.listdir(tmp_path) == [whole]


def test_a_killed_jobs_claim_ends(tmp_path, run_script, monkeypatch, brief_claims, caplog):
    script = """
        import os, signal, sys
        from tfmpload.adapters.keras.checkpoint import claim, folders
        claim.Claim(folders.folder_at(sys.argv[1]))
        os.kill(os.getpid(), signal.SIGKILL)
    """
    run_script(script, url := (tmp_path / "run").as_uri(), returncode=-signal.SIGKILL)
    monkeypatch.setattr(claim, "LIFE_SECONDS", 1)
    assert int(fit(plain(), url, 1).optimizer.iterations) == 4
    assert "Waiting up to 1 seconds" in caplog.text
    assert os.listdir(tmp_path / "run") == ["checkpoint-00000001.npz"]


@pytest.mark.parametrize("fault", [None, "__init__", "ls", "_open"])
def test_no_line_error_or_checkpoint_has_the_password_or_the_query(tmp_path, caplog, fault):
    from fsspec.implementations.local import LocalFileSystem

    login, query = "me:" + "hunter%32", "sig=" + "swordfish"

    class Talkative(LocalFileSystem):
        cachable = False

        @classmethod
        def _strip_protocol(cls, path):
            return path.rpartition("@host")[2].partition("?")[0]

    def fail(*_, **__):
        raise RuntimeError(f"No answer to {unquote(login[3:])} and {query} at {url}")

    url = f"{registered('talkative', Talkative)}{login}@host{tmp_path}?{query}"
    fit(plain(), url, 1)
    fit(plain(), url, 2)
    (tmp_path / "checkpoint-00000003.npz").touch()
    if fault:
        setattr(Talkative, fault, fail)
    with warnings.catch_warnings(record=True) as heard, pytest.raises(Exception) as raised:
        warnings.simplefilter("always")
        fit(plain(0.5), url, 2)
    texts = [caplog.text, *map(str, heard), *traceback.format_exception(raised.value)]
    texts += [str(path.read_bytes()) for path in tmp_path.iterdir()]
    assert "talkative://***@host" in str(raised.value)
    assert not [text for text in texts if "hunter" in text or "swordfish" in text]


def test_a_file_url_is_the_folder(tmp_path):
    fit(plain(), (tmp_path / "run").as_uri(), 1)
    assert int(fit(plain(), tmp_path / "run", 2, stop_after(1)).optimizer.iterations) == 5


def test_without_fsspec_the_error_names_the_extra(monkeypatch):
    monkeypatch.setattr("tfmpload.adapters.keras.checkpoint.folders.find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match=r"\[cloud\]"):
        tfmpload.CheckpointCallback("memory://run", data())
