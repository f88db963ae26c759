"""Workers are forks of a template, and do exactly what fresh interpreters would."""

import json
import logging
import os
import resource
import signal
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import psutil
import pytest
from faults import os_exit, segfault
from support import as_bytes, first_time, noisy, template_processes, wait_until, worker_processes

import tfmpload

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has templates")

# Prints the items that forks and then fresh interpreters give, and whether the workers were forks.
BOTH_WAYS = """
import json, os, psutil, tfmpload

def both_ways(load, count=4, forks=1, **options):
    results = []
    for setting, workers in [("1", forks), ("0", 1)]:
        os.environ["TFMPLOAD_TEMPLATE"] = setting
        options.update(batch_size=1, num_workers=workers, seed=0)
        with tfmpload.Loader(range(count), load, **options) as loader:
            items = [batch.tolist()[0] for batch in loader]
            stats = loader.stats()
            parent = psutil.Process(stats["workers"][0]["pid"]).ppid()
            results.append([items, parent != os.getpid(), stats["restarts"]])
    print(json.dumps(results))
"""


@pytest.fixture
def both_ways(run_script, tmp_path):
    """Runs a script beside these modules. Gives the items, and whether a fork has loaded them."""

    def run(script, **modules):
        for name, text in modules.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        result = run_script(BOTH_WAYS + textwrap.dedent(script))
        (items, is_forked, restarts), fresh = json.loads(result.stdout.splitlines()[-1])
        assert [items, False, restarts] == fresh and not restarts, result.stderr
        run.stderr = result.stderr
        return items, is_forked

    return run


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Installs a text as `tokenizers`, which templates import. `imports` has who has done so."""

    def install(text=""):
        folder = tmp_path / "site-packages"
        (folder / "tokenizers").mkdir(parents=True)
        note = f"import os\nprint(os.getpid(), file=open({str(log)!r}, 'a'), flush=True)\n"
        (folder / "tokenizers/__init__.py").write_text(note + textwrap.dedent(text))
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        monkeypatch.delitem(sys.modules, "tokenizers", raising=False)

    (log := tmp_path / "imports").touch()
    install.imports = lambda: list(map(int, log.read_text().split()))
    return install


def pid_with_library(item):
    import tokenizers  # noqa: F401

    time.sleep(0.005)
    return os.getpid()


def pids_of(loader, count):
    seen = set()
    wait_until(lambda: seen.update(loader.get_batch().tolist()) or len(seen) >= count)
    return seen


def own_templates(before):
    return [each for each in template_processes() if each not in before]


@pytest.mark.slow
def test_one_import_serves_all_workers_their_replacements_and_other_loaders(make_loader, library):
    library()
    before = template_processes()
    first, second = (make_loader(range(999), pid_with_library, batch_size=2) for _ in "ab")
    (importer,) = wait_until(library.imports)  # Before the first read.
    os.kill(pids_of(first, 2).pop(), signal.SIGKILL)
    wait_until(lambda: first.get_batch() is not None and first.stats()["restarts"])
    pids_of(second, 2)
    with tfmpload.Pool(pid_with_library, num_workers=1) as pool:
        assert psutil.Process(next(pool.map([0]))).ppid() == importer
    assert library.imports() == [each.pid for each in own_templates(before)] == [importer]
    first.close()
    assert psutil.pid_exists(importer)
    second.close()
    assert not psutil.pid_exists(importer)


def test_stats_list_no_worker_that_has_yet_to_be_forked(make_loader, library, tmp_path):
    gate = tmp_path / "gate"
    library(f"import time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.01)")
    loader = make_loader(range(8), pid_with_library, batch_size=2, num_workers=2)
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(loader.get_batch)
        try:
            wait_until(lambda: library.imports() and loader.stats()["wait_seconds"] > 0.2)
            assert loader.stats()["workers"] == []
        finally:
            gate.touch()
        assert reading.result()[0] in [each["pid"] for each in loader.stats()["workers"]]


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_a_loader_that_is_never_read_leaves_nothing(ending):
    before, descriptors = template_processes(), psutil.Process().num_fds()
    loader = tfmpload.Loader(range(8), noisy, batch_size=2, num_workers=1)
    (template,) = wait_until(lambda: own_templates(before))
    loader.close() if ending == "close" else (loader := None)
    assert not template.is_running() and psutil.Process().num_fds() <= descriptors


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_a_template_that_hangs_in_an_import_ends_with_the_script(run_script, library, ending):
    library("import ctypes; ctypes.PyDLL(None).sleep(600)")
    script = f"""
        import os, time, warnings, tfmpload
        warnings.simplefilter("error")

        def load(item):
            import tokenizers

        loader = tfmpload.Loader(range(8), load, batch_size=2)
        while not os.path.getsize("imports"):
            time.sleep(0.01)
        {ending}
    """
    assert run_script(script, returncode=0 if ending == "pass" else -9).stderr == ""
    wait_until(lambda: is_gone(library.imports()[0]))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_slow_import_is_reported_with_its_place_and_close_ends_it(
    make_loader, library, caplog, monkeypatch
):
    library("import time\ndef stuck(): time.sleep(600)\nstuck()")
    monkeypatch.setattr("tfmpload.executor.supervisor.WARN_AFTER_SECONDS", 0.0)
    loader = make_loader(range(8), pid_with_library, batch_size=2)
    (template,) = wait_until(library.imports)
    loader.start()
    wait_until(lambda: "still starting" in caplog.text and "in stuck" in caplog.text)
    loader.close()
    assert not psutil.pid_exists(template)


@pytest.mark.slow
@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_template_is_replaced_and_its_workers_go_on(make_loader, tmp_path, caplog, blow):
    def load(item):
        if item == 30 and first_time(tmp_path / "once"):
            os_exit()
        return noisy(item)

    options, before = {"batch_size": 2, "seed": 0, "capacity": 2}, template_processes()
    loader = make_loader(range(60), load, **options)
    batches = [loader.get_batch()]
    (template,) = own_templates(before)
    template.send_signal(blow)
    batches += [loader.get_batch() for _ in range(29)]
    assert as_bytes(batches) == as_bytes(make_loader(range(60), noisy, num_workers=0, **options))
    assert wait_until(lambda: [each for each in own_templates(before) if each != template])
    assert loader.stats()["restarts"] == 1 and "sample 30" in caplog.text
    workers = [psutil.Process(each["pid"]) for each in loader.stats()["workers"]]
    loader.close()
    wait_until(lambda: all(is_gone(each.pid) for each in [template, *workers]), 3)


def test_a_template_that_is_killed_as_it_imports_is_replaced(make_loader, library, tmp_path):
    library(f"len(open({str(tmp_path / 'imports')!r}).readlines()) > 1 or os.kill(os.getpid(), 9)")
    loader = make_loader(range(999), pid_with_library, batch_size=2).start()
    assert {psutil.Process(pid).ppid() for pid in pids_of(loader, 2)} == {library.imports()[1]}


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["1", "0"], ids=["forked", "fresh"])
@pytest.mark.parametrize(("fault", "cause"), [(segfault, "SIGSEGV"), (os_exit, "exit code 3")])
def test_the_cause_of_a_death_is_told_both_ways(make_loader, monkeypatch, setting, fault, cause):
    monkeypatch.setenv("TFMPLOAD_TEMPLATE", setting)
    with pytest.raises(tfmpload.SampleError, match=cause):
        make_loader([0], lambda _: fault(), batch_size=1, num_workers=1).get_batch()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("import threading; threading.Timer(600, id).start()", "a thread"),
        ("file = open(__file__)", "descriptor"),
        ("import mmap; memory = mmap.mmap(-1, 4096)", "shared memory"),
        ("import subprocess; child = subprocess.Popen(['sleep', '600'])", "a child process"),
        ("import numpy; generator = numpy.random.default_rng()", "generator"),
        ("import logging; logging.basicConfig()", "logging"),
        ("import faults", "your module faults"),
    ],
)
def test_a_library_that_holds_something_gets_fresh_workers(
    make_loader, library, caplog, text, words
):
    library(text)
    caplog.set_level(logging.INFO, "tfmpload")
    loader = make_loader(range(9), pid_with_library, batch_size=1, num_workers=1)
    assert psutil.Process(int(loader.get_batch()[0])).ppid() == os.getpid()
    assert words in caplog.text and not psutil.pid_exists(library.imports()[0])


def test_a_failing_import_is_raised_where_the_code_makes_it(make_loader, library):
    library("1 / 0")
    with pytest.raises(tfmpload.SampleError, match=r"sample 0 .*ZeroDivisionError"):
        make_loader(range(9), pid_with_library, batch_size=1, num_workers=1).get_batch()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "value"),
    [
        ("from os import environ as variables; variables['MODE'] = 'new'", "new"),
        ("sys.modules['colorsys'] = None", "without"),
        ("sys.path.insert(0, 'other')", "other"),
        ("os.chdir('other')", "other"),
    ],
)
def test_what_setup_does_before_an_import_reaches_the_library(
    both_ways, library, tmp_path, before, value
):
    library("""
        MODE = os.getenv("MODE") or os.path.basename(os.getcwd())
        try:
            import colorsys
        except ImportError:
            MODE = "without"
    """)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/tokenizers.py").write_text("MODE = 'other'")
    script = f"""
        def load(item):
            import tokenizers
            return tokenizers.MODE

        both_ways(load, setup=lambda: exec({"import os, sys; " + before!r}))
    """
    assert both_ways(script) == ([value] * 4, False)


def test_a_file_that_sets_a_variable_for_its_library_imports_that_itself(both_ways, library):
    library("MODE = os.getenv('MODE')")
    loading = """
        import os
        os.environ["MODE"] = "new"
        import tokenizers
        load = lambda item: tokenizers.MODE
    """
    assert both_ways("both_ways('loading.py:load')", loading=loading) == (["new"] * 4, True)
    assert len(library.imports()) == 2  # No template has done so in vain.


def test_the_scripts_settings_outlast_those_of_a_module(both_ways, library):
    library("import csv; LEVEL = 0")
    mine = """
        import csv, tokenizers
        tokenizers.LEVEL = 1
        csv.field_size_limit(1)
        def load(item):
            return [tokenizers.LEVEL, csv.field_size_limit()]
    """
    script = """
        import csv, mine, tokenizers
        tokenizers.LEVEL = 2
        csv.field_size_limit(2)
        both_ways(mine.load, collate=lambda items: __import__("numpy").array(items))
    """
    assert both_ways(script, mine=mine) == ([[2, 2]] * 4, True)


@pytest.mark.slow
def test_a_function_that_the_script_has_put_into_numpy_reaches_a_librarys_import(
    both_ways, library
):
    library("from numpy import cbrt")
    script = """
        import numpy
        numpy.cbrt = lambda value: 7
        import tokenizers
        both_ways(lambda item: tokenizers.cbrt(item))
    """
    assert both_ways(script)[0] == [7] * 4


def test_an_import_has_its_effects_only_when_the_worker_makes_it(both_ways, library):
    library("""
        import logging, warnings
        from random import random
        os.environ["MODE"] = "set"
        warnings.filterwarnings("ignore", "harmless")
        logging.getLogger("tokenizers").warning("Hello from an import.")
    """)
    script = """
        import sys, warnings
        warnings.filterwarnings("error", "harmless")

        def load(item):
            if item < 2:
                return f"{'tokenizers' in sys.modules} {os.getenv('MODE')}"
            import tokenizers
            warnings.warn("harmless")
            return f"{tokenizers.random()} {os.getenv('MODE')}"

        both_ways(load, capacity=1)
    """
    items, is_forked = both_ways(script)
    assert is_forked and items[:2] == ["False None"] * 2 and items[3].endswith(" set")
    assert both_ways.stderr.count("Hello from an import.") == 2
    assert len(library.imports()) == 2


def test_workers_differ_in_what_they_draw_outside_of_samples(make_loader, library, log):
    library("import random; generator = random.Random(); fixed = random.Random(0)")

    def setup():
        import random

        import tokenizers

        own = [random.random(), np.random.rand(), tokenizers.generator.random()]
        log.add(json.dumps([tokenizers.fixed.random(), *own]))

    make_loader(range(9), noisy, batch_size=1, setup=setup).start()
    wait_until(lambda: len(log.lines()) == 2)
    first, second = map(json.loads, log.lines())
    assert (np.array(first) == second).tolist() == [True, False, False, False]
    assert len(library.imports()) == 1


def test_a_file_that_a_module_opens_is_each_workers_own_and_is_flushed(
    both_ways, library, tmp_path
):
    library("class Base:\n    kinds = []\n    def __init_subclass__(k): Base.kinds.append(k)")
    mine = """
        import os, tokenizers
        text, notes = open(__file__, "rb", buffering=0), open("notes", "a")
        first = text.read(20)
        class Load(tokenizers.Base):
            def __call__(self, item):
                notes.write(f"{item}\\n")
                return text.tell()
    """
    script = "import mine; both_ways(mine.Load(), 40, forks=2)"
    assert both_ways(script, mine=mine) == ([20] * 40, True)
    assert all((tmp_path / "notes").read_text().split().count(str(n)) >= 2 for n in range(40))


def surroundings(item):
    os.umask(mask := os.umask(0))
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return str([mask, limit, os.getcwd(), os.getenv("MODE"), os.fstat(1).st_ino, sys.path[0]])


@pytest.mark.slow
@pytest.mark.parametrize("change", ["umask", "limit", "folder", "variable", "stdout", "path"])
def test_workers_inherit_what_the_script_has_when_they_start(
    make_loader, monkeypatch, tmp_path, request, change
):
    running, made = (make_loader([0], surroundings, batch_size=1, num_workers=1) for _ in "ab")
    first = running.get_batch()[0]
    if change == "umask":
        request.addfinalizer(lambda mask=os.umask(0o071): os.umask(mask))  # noqa: B008
    elif change == "limit":
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        request.addfinalizer(lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits))
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits[0] - 1, limits[1]))
    elif change == "stdout":
        request.getfixturevalue("capfd")
    elif change == "variable":
        monkeypatch.setenv("MODE", "new")
    else:
        (monkeypatch.chdir if change == "folder" else monkeypatch.syspath_prepend)(tmp_path)
    assert made.get_batch()[0] == surroundings(0) != first


def test_workers_are_forks_also_where_blas_has_threads(both_ways, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    script = (
        "from numpy import ones; both_ways(lambda i: (ones((400, 400)) @ ones((400, 9))).max())"
    )
    assert both_ways(script) == ([400] * 4, True)


@pytest.mark.slow
def test_the_memory_of_a_library_counts_once(make_loader, library, monkeypatch):
    library("table = b'x' * (200 << 20)")
    monkeypatch.setattr("tfmpload.executor.resources.usable_cpus", lambda: 4)
    monkeypatch.setattr("tfmpload.executor.resources.total_memory", lambda: 800 << 20)
    loader = make_loader(range(999), pid_with_library, batch_size=4, num_workers=None)
    pids_of(loader, 4)
    memory = [worker["memory"] for worker in loader.stats()["workers"]]
    assert max(memory) < 50 << 20 and len(worker_processes()) >= 4


REAL = """
    import hashlib, io, os
    import albumentations as A, av, cv2, h5py, keras, numba, numpy as np, pandas, polars
    import torch, jax.numpy, pyarrow.compute, pyarrow.parquet, scipy.ndimage, sklearn.cluster
    from PIL import Image

    augment = A.Compose([A.Affine(rotate=(-30, 30)), A.Blur()])
    layer, double = keras.layers.RandomRotation(0.2, seed=1), numba.njit(lambda x: 2 * x)
    try:
        import tokenizers
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a")).compile()
    except ImportError:  # It needs Python 3.11.
        words = None

    def setup():
        with open("seeds", "a") as file:
            print(torch.initial_seed(), file=file)

    def video(image):
        with av.open(data := io.BytesIO(), "w", "avi") as file:
            stream = file.add_stream("mpeg4", width=32, height=32)
            file.mux([*stream.encode(av.VideoFrame.from_ndarray(image)), *stream.encode()])
        return next(av.open(io.BytesIO(data.getvalue())).decode()).to_ndarray()

    def stored(values):
        pyarrow.parquet.write_table(pyarrow.table({"x": values}), data := io.BytesIO())
        with h5py.File(io.BytesIO(), "w") as file:
            file["x"] = pyarrow.compute.abs(pyarrow.parquet.read_table(data)["x"])
            return file["x"][:]

    def load(item):
        image, values = np.random.randint(0, 256, (32, 32, 3), np.uint8), np.random.randn(99)
        table = {"key": values > 0, "x": values}
        parts = [
            augment(image=image)["image"],
            cv2.imdecode(cv2.imencode(".jpg", image)[1], 1),
            Image.fromarray(image).rotate(item),
            torch.rand(9, 9) @ torch.rand(9, 9),
            layer(image, training=True),
            jax.numpy.sin(values),
            double(values),
            video(image),
            stored(values),
            pandas.DataFrame(table).groupby("key").sum(),
            polars.DataFrame(table).sort("x")["x"],
            scipy.ndimage.rotate(image, item),
            sklearn.cluster.KMeans(2).fit(values[:, None]).cluster_centers_,
            [each.ids for each in words.encode_batch(["a", "b"] * 99)] if words else 0,
        ]
        return hashlib.md5(b"".join(np.asarray(each).tobytes() for each in parts)).hexdigest()
"""


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_real_libraries_give_the_same_bytes_both_ways(both_ways, monkeypatch, tmp_path):
    for name in ("albumentations", "av", "jax", "numba", "polars", "torch"):
        if find_spec(name) is None:
            pytest.skip(f"needs {name}")
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    script = "both_ways('real.py:load', 6, setup='real.py:setup', forks=2)"
    items, is_forked = both_ways(script, real=REAL)
    assert is_forked and len(set(items)) == 6
    assert len(set((tmp_path / "seeds").read_text().split())) == 3
    assert "came out different" not in both_ways.stderr
