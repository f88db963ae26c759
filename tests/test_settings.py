"""The script's settings and code reach the workers as they stood when those first started."""

import io
import os
import textwrap

import numpy as np
import pytest
from optional import needs_torch


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text), encoding="utf-8")

    return write


@pytest.fixture
def seen(run_script):
    """Runs the script, and gives what its `load` returns in a worker, and what it has logged."""

    def run(script, *arguments):
        ending = """
import tfmpload
with tfmpload.Pool(lambda item: repr(load()), num_workers=1) as pool:
    print(*pool.map([0]))
"""
        result = run_script(textwrap.dedent(script) + ending, *arguments)
        return result.stdout.strip(), result.stderr

    return run


def test_values_class_attributes_and_defaults_in_the_users_modules(write, seen):
    write("project/__init__.py", "")
    write(
        "project/settings.py",
        """
        import dataclasses
        SCALE, SIZES, UNNAMED, TRANSFORM = 1, {"crop": 1}, "old", None
        MISSING = object()
        class Config:
            flip = False
            class Inner:
                depth = 1
        @dataclasses.dataclass
        class Paths:
            root: str = "old"
        PATHS = Paths()
        def helper(): return "old"
        """,
    )
    write(
        "project/data.py",
        """
        from . import settings
        from .settings import MISSING, SIZES, Config
        def crop(sizes=SIZES, given=MISSING):
            return sizes["crop"], given is settings.MISSING
        def load():
            unnamed = getattr(settings, "unnamed".upper())
            values = settings.SCALE, settings.ADDED, unnamed, settings.PATHS.root
            code = settings.TRANSFORM(2), settings.helper()
            return *values, *code, Config.flip, Config.Inner.depth, *crop(), SIZES is settings.SIZES
        """,
    )
    script = """
        from project import settings
        from project.data import load
        settings.SCALE, settings.ADDED, settings.UNNAMED = 255, 7, "new"
        settings.SIZES["crop"], settings.PATHS.root = 224, "new"
        settings.Config.flip, settings.Config.Inner.depth = True, 3
        settings.TRANSFORM, settings.helper = lambda x: 2 * x, lambda: "new"
    """
    assert seen(script) == ("(255, 7, 'new', 'new', 4, 'new', True, 3, 224, True, True)", "")


def test_a_module_that_load_imports_itself_or_that_is_given_as_a_file(write, run_script):
    write("settings.py", "SCALE = 1")
    write("job.py", "def load(item):\n import settings\n return item * settings.SCALE")
    result = run_script("""
        import settings, tfmpload
        settings.SCALE = 255
        print(tfmpload.Loader([1], "job.py:load", batch_size=1).get_batch())
    """)
    assert result.stdout == "[255]\n"


def test_what_cant_be_pickled_or_unpickled_stops_nothing(write, seen):
    write(
        "store.py",
        """
        import sqlite3, threading
        class Client:
            def __reduce__(self): return int, ("no number",)
        LOCK, CLIENT, DATABASE, SCALE = threading.Lock(), Client(), sqlite3.connect(":memory:"), 1
        _is_open, _reader = False, None
        def read():
            global _is_open, _reader
            if not _is_open:
                _is_open, _reader = True, sqlite3.connect(":memory:")
            with LOCK:
                return type(CLIENT).__name__, DATABASE.total_changes, _reader.total_changes, SCALE
        """,
    )
    script = "import store\nstore.read()\nstore.SCALE = 2\nload = lambda: store.read()"
    assert seen(script)[0] == "('Client', 0, 0, 2)"


def test_a_setting_that_cant_travel_is_named(write, seen):
    write("store.py", "DATABASE = None")
    script = """
        import sqlite3, store
        store.DATABASE = sqlite3.connect(":memory:")
        load = lambda: store.DATABASE
    """
    value, said = seen(script)
    assert value == "None"
    assert said.count("store.DATABASE is a Connection in the script") == 1 and "setup()" in said


def test_a_worker_keeps_its_own_process_id_addresses_and_device(write, seen):
    write("place.py", "import os\nPID, AT, DEVICE, USE_GPU = os.getpid(), id(os), 'cpu', False")
    script = """
        import os, place
        place.DEVICE, place.USE_GPU = "cuda:0", True
        load = lambda: ((place.PID, place.AT) == (os.getpid(), id(os)), place.DEVICE, place.USE_GPU)
    """
    assert seen(script) == ("(True, 'cpu', False)", "")


def test_a_closure_from_a_module_sees_what_setup_has_set_there(write, run_script):
    write("job.py", "def setup():\n global T\n T = 5\ndef make(n): return lambda i: n * T")
    result = run_script("""
        import job, tfmpload
        print(tfmpload.Loader([1], job.make(2), setup=job.setup, batch_size=1).get_batch())
    """)
    assert result.stdout == "[10]\n"


def test_workers_import_no_module_just_for_its_settings(write, seen):
    write("heavy.py", "SIZES = [1, 2]")
    script = "import sys\nfrom heavy import SIZES\nload = lambda: (SIZES, 'heavy' in sys.modules)"
    assert seen(script) == ("([1, 2], False)", "")


def test_a_library_in_a_folder_of_the_users_shows_only_its_public_switches(write, seen):
    write("codec.py", "QUALITY, _handle = 1, 0")
    write("codec-1.0.dist-info/RECORD", "codec.py,,")
    script = """
        import codec
        codec.QUALITY, codec._handle = 2, 7
        load = lambda: (codec.QUALITY, codec._handle)
    """
    assert seen(script) == ("(2, 0)", "")


def test_command_line_flags(write, seen):
    write(
        "options.py",
        """
        import argparse
        from absl import flags
        DEPTH = flags.DEFINE_integer("depth", 1, "")
        parser = argparse.ArgumentParser()
        parser.add_argument("--size", type=int)
        ARGUMENTS = parser.parse_known_args()[0]
        """,
    )
    script = """
        import sys, options
        from absl import flags
        FLAGS = flags.FLAGS
        flags.DEFINE_list("names", [], "")
        flags.DEFINE_float("rate", 0.5, "")
        FLAGS(sys.argv, known_only=True)
        load = lambda: (FLAGS.names, FLAGS.rate, options.DEPTH.value, options.ARGUMENTS.size)
    """
    assert seen(script, "--names=a,b", "--depth=3", "--size=8") == ("(['a', 'b'], 0.5, 3, 8)", "")


def test_pillows_switches(make_loader, monkeypatch):
    from PIL import Image, ImageFile

    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    file = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(file, "JPEG")

    def load(data):
        return np.asarray(Image.open(io.BytesIO(data))), Image.MAX_IMAGE_PIXELS is None

    images, unlimited = make_loader([file.getvalue()[:-300]], load, batch_size=1).get_batch()
    assert images.shape == (1, 64, 64) and unlimited[0]


def test_the_configuration_of_libraries(seen):
    script = """
        import csv, matplotlib, numpy as np, pandas as pd, sklearn
        from PIL import Image, ImageFile, ImageOps

        class Plugin(ImageFile.ImageFile):
            format = "MINE"

        csv.field_size_limit(10**6)
        matplotlib.rcParams["figure.dpi"] = 33
        pd.options.display.precision = 2
        sklearn.set_config(assume_finite=True)
        Image.register_open("MINE", Plugin)
        Image.register_extension("MINE", ".mine")
        ImageOps.invert = lambda image: "patched"
        np.int = int

        def load():
            tables = csv.field_size_limit(), pd.options.display.precision
            images = Image.EXTENSION[".mine"], ImageOps.invert(0), matplotlib.rcParams["figure.dpi"]
            return *tables, *images, sklearn.get_config()["assume_finite"], np.int(2.5)
    """
    assert seen(script) == ("(1000000, 2, 'MINE', 'patched', 33.0, True, 2)", "")


@needs_torch
def test_the_configuration_of_torch(seen):
    script = """
        import torch
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        load = lambda: (torch.zeros(1).dtype, torch.is_grad_enabled())
    """
    assert seen(script)[0] == "(torch.float64, False)"


@pytest.mark.parametrize("threads", [1, 3])
def test_numpys_error_state_holds_on_every_thread(make_loader, threads):
    with np.errstate(divide="raise"):
        load = lambda item: np.geterr()["divide"]  # noqa: E731
        loader = make_loader(range(40), load, batch_size=40, threads_per_worker=threads)
        assert set(loader.get_batch()) == {"raise"}


@pytest.mark.parametrize("load", ["mine.load", "'mine.py:load'", "imports_it"])
@pytest.mark.parametrize("change", ["edit", "delete"])
def test_a_replaced_worker_runs_the_code_and_settings_of_the_first(write, run_script, load, change):
    write("mine.py", "import helper\nSCALE = 1\ndef load(i): return SCALE * helper.one()")
    write("helper.py", "def one(): return 1")
    result = run_script(f"""
        import os, pathlib, sys, tfmpload
        if {load == "mine.load"}:
            import mine

        def imports_it(item):
            import mine
            return mine.load(item)

        seen = set()
        with tfmpload.Loader(range(400), {load}, batch_size=8, num_workers=1, capacity=2) as loader:
            for step, batch in enumerate(loader):
                seen.update(batch.tolist())
                if step == 5:
                    setattr(sys.modules.get("mine", os), "SCALE", 3)
                    for name in ("mine.py", "helper.py"):
                        path = pathlib.Path(name)
                        path.write_text(path.read_text().replace("1", "255"))
                        if {change == "delete"}:
                            path.unlink()
                    os.kill(loader.stats()["workers"][0]["pid"], 9)
            print(seen, loader.stats()["restarts"])
    """)
    assert result.stdout == "{1} 1\n"


def test_an_edit_before_the_workers_start_is_warned_of_until_a_reload(write, run_script):
    write("mine.py", "def load(i): return 1")
    result = run_script("""
        import importlib, pathlib, sys, mine, tfmpload
        pathlib.Path("mine.py").write_text("def load(i): return 255")
        tfmpload.Loader([0], mine.load, batch_size=1).get_batch()
        pathlib.Path("mine.py").write_text("def load(i): return 12345")
        print("reloaded", file=sys.stderr)
        print(tfmpload.Loader([0], importlib.reload(mine).load, batch_size=1).get_batch())
    """)
    assert result.stdout == "[12345]\n"
    assert result.stderr.count("has been edited since it was imported") == 1
    assert result.stderr.endswith("reloaded" + os.linesep)
