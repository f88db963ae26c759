"""What makes a preloaded file stale, and what doesn't."""

import functools
import importlib
import json
import shutil
import sys
import textwrap
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
from support import FIXTURES

import tfmpload
from tfmpload.executor import functions
from tfmpload.preloading.fingerprint import identify, released_fingerprint
from tfmpload.sources.columns import as_source

# Each has a 1 that becomes a 2, in something that `load` or `source` depends on.
SCRIPTS = {
    "constant": "load = lambda x: x + 1",
    "nested code": "load = lambda x: [y + 1 for y in x]",
    "default": "def load(x, k=1): return x + k",
    "keyword default": "def load(x, *, k=1): return x + k",
    "closure": "load = (lambda k: lambda x: x + k)(1)",
    "global": "K = {'size': [1]}\nload = lambda x: [K for _ in x]",
    "array": "K = np.full(5000, 1)[::3]\nload = lambda x: K",
    "set": "K = {'a', 'b', 1}\nload = lambda x: x in K",
    "pattern": "K = re.compile('1')\nload = lambda x: K.match(x)",
    "library function": "f = np.log1p if 1 % 2 else np.exp\nload = lambda x: f(x)",
    "recursive helper": "def f(x): return f(x) + 1\nload = lambda x: f(x)",
    "long chain": "load = lambda x: 1\nfor _ in range(999): load = (lambda f: lambda: f())(load)",
    "cached helper": "f = functools.lru_cache(lambda x: 1)\nload = lambda x: f(x)",
    "partial": "load = functools.partial(np.round, decimals=1)",
    "method": "class A:\n def f(self, x): return self.g()\n def g(self): return 1\nload = A().f",
    "base": "class A:\n k = property(lambda self: 1)\nclass B(A): pass\nload = lambda x: B().k",
    "attribute": "o = types.SimpleNamespace(k=1, lock=threading.Lock())\nload = lambda x: o.k",
    "class in a function": "def load(x):\n class A:\n  k: int = 1\n return A.k",
    "annotated class": "class A:\n k: int = 1\n def f(self, x: int) -> int: ...\nload = A().f",
    "dataclass": "@dataclasses.dataclass\nclass A:\n k: float = 1\nload = lambda x: A()",
    "named tuple": "class A(typing.NamedTuple):\n k: int = 1\nload = lambda x: A()",
    "typed dict": "class A(typing.TypedDict):\n k: int\nload = lambda x: A(k=1)",
    "annotated helper": "def load(x: int) -> int:\n def f(y: list[int]): return 1\n return f(x)",
    "items": "source = [('a', 0), ('b', 1)]",
    "columns": "source = {'x': np.zeros(2), 'y': np.array([0, 1])}",
    "shape": "source = np.zeros(4).reshape(1, -1 // 2)",
    "source's code": "class A(list):\n def __getitem__(self, i): return 1\nsource = A([0])",
    "source's items": "class A(list): pass\nsource = A([0, 1])",
}


def fingerprint(source, load):
    return identify(source, load).digest


def fingerprint_of(script):
    names = {"__name__": "__main__", "source": [0], "load": abs}
    modules = "dataclasses, functools, re, threading, types, typing, numpy as np"
    exec(f"import {modules}\n{script}", names)
    return fingerprint(as_source(names["source"]), functions.checked("load", names["load"]))


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_it_sees_a_change_and_not_what_is_beside_the_point(script):
    changed = script.replace("1", "2").replace("log2p", "log1p")
    assert fingerprint_of(script) != fingerprint_of(changed)
    for comments in ("# A comment.\n", "#\n" * 300):
        assert fingerprint_of(script) == fingerprint_of(f"{comments}unused = 3\n{script}")


@pytest.mark.parametrize(
    "script",
    [
        "import own_outer\nload = lambda x: own_outer.own_inner.f(x)",
        "from own_outer import g as load",
        "def load(x):\n from own_outer import g\n return g(x)",
        "load = 'own_outer.py:g'",
    ],
)
def test_it_follows_the_users_modules(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "own_outer.py").write_text("import own_inner\ndef g(x): return own_inner.f(x)")

    def with_helper(text):
        (tmp_path / "own_inner.py").write_text(text)
        importlib.invalidate_caches()
        try:
            return fingerprint_of(script)
        finally:
            sys.modules.pop("own_outer", None)
            sys.modules.pop("own_inner", None)

    first = with_helper("def f(x): return 1")
    assert first == with_helper("# A comment.\ndef f(x):\n    return 1")
    assert first != with_helper("def f(x): return 2")


def test_a_function_of_numbas_counts_as_its_code():
    pytest.importorskip("numba")
    script = "import numba\nf = numba.njit(lambda x: x + 1)\nload = lambda x: f(x)"
    assert fingerprint_of(script) == fingerprint_of(f"{script}\nf(0)")
    assert fingerprint_of(script) != fingerprint_of(script.replace("1", "2"))


def test_reading_a_librarys_object_does_not_change_it(tmp_path):
    zarr = pytest.importorskip("zarr")
    zarr.zeros(4, store=str(tmp_path), dtype="int8")[:] = 1
    before = fingerprint(source := as_source(zarr.open_array(tmp_path)), int)
    assert source[0] == 1 and fingerprint(source, int) == before


def test_it_sees_the_data_of_a_table():
    pandas = pytest.importorskip("pandas")

    def digests(values):
        frame = pandas.DataFrame({"name": ["a", "b", "c"][: len(values)], "x": values})
        return {fingerprint(as_source(each), abs) for each in (frame, frame.name)}

    assert len(digests([1, 2]) | digests([1, 2, 3])) == 4


def test_it_is_the_same_in_each_run_of_a_script(run_script, monkeypatch):
    script = textwrap.dedent("""
        import abc, dataclasses, enum, logging, pathlib, threading, typing
        from random import random
        import numpy as np, tfmpload

        class Mode(enum.Enum):
            FAST = "fast"

        class Base(abc.ABC):
            @abc.abstractmethod
            def size(self): ...

        @dataclasses.dataclass
        class Settings(Base):
            words: frozenset = frozenset("abcdefgh")
            sizes: list = dataclasses.field(default_factory=list)

            def size(self):
                return len(self.words)

        class Sample(typing.NamedTuple):
            value: float

        settings, logger, lock = Settings(), logging.getLogger("script"), threading.Lock()
        noise = np.random.rand

        def load(item):
            with lock:
                logger.warning("loading")
            is_known = item.name in {"x", "y", "z", "w"} and Mode.FAST.value
            return Sample(settings.size() + random() + noise() + bool(is_known))

        for _ in range(2):
            samples = tfmpload.preload([pathlib.Path("x")], load, path="kept.h5", num_workers=0)
        print(type(samples[0]) is Sample, samples[0])
    """)
    results = []
    for hash_seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        results.append(run_script(script))
    assert not any("rebuilt" in result.stderr for result in results)
    assert results[0].stdout == results[1].stdout
    assert results[0].stdout.startswith("True Sample(")


GOLDEN = json.loads((FIXTURES / "golden.json").read_text())["fingerprints"]


def golden_cases(folder):
    """Sources and loads that reach tfmpload's own classes and functions.

    None has code of its own, whose bytecode would differ between versions of Python.
    """
    import pandas
    import pyarrow

    names = pandas.Series(["a", "b"], dtype=object)
    stored = tfmpload.preload([1], abs, path=folder / "inner.h5", num_workers=0)
    instances = [tfmpload.Pad(1, 8), tfmpload.preload([1], abs, num_workers=0)]
    instances += [tfmpload.Balanced([0, 1]), tfmpload.Blocks([2]), tfmpload.Weighted([1, 2])]
    instances += [tfmpload.Buckets([1, 2]), tfmpload.Pack(8), tfmpload.Ragged(True)]
    without_len = type("Array", (), {"shape": (2,), "__getitem__": abs})()  # Like Zarr 3's.
    tables = pyarrow.table({"x": [1]}), without_len
    instances += [type(as_source(table))([1, 2]) for table in tables]
    padded, ragged = tfmpload.Pad()([[1]]), tfmpload.Ragged()([np.ones(1)])
    info = tfmpload.preload([0], lambda _: tfmpload.sample_info(), num_workers=0)[0]
    loads = {name: getattr(tfmpload, name) for name in GOLDEN if name in tfmpload.__all__}
    loads |= {type(each).__name__ + "()": each for each in instances}
    loads |= {type(each).__name__: type(each) for each in (padded, ragged, info, stored._data)}
    loads |= {"module": tfmpload, "method": tfmpload.Loader.get_batch}
    cases = {name: ([0], functools.partial(repr, value)) for name, value in loads.items()}
    cases["columns"] = {"x": [1, 2], "y": (["a", "b"], range(2))}, repr
    cases["pandas"] = [0], functools.partial(repr, type(as_source(names)))
    return cases


@pytest.mark.slow
def test_it_never_changes_when_a_class_or_function_of_tfmpload_moves(tmp_path):
    cases = golden_cases(tmp_path).items()
    for digest in (released_fingerprint, fingerprint):
        assert {name: digest(as_source(source), load) for name, (source, load) in cases} == GOLDEN


def test_that_of_a_cached_source_never_changes(tmp_path):
    """Format 1 also covers where it is kept."""
    cached = tfmpload.Cached([1, 2], abs, directory=tmp_path, max_bytes=99)
    cached._place.directory = PurePosixPath("/cache")
    assert released_fingerprint(cached, repr)[:16] == "5f75526896d4ae67"
    assert fingerprint(cached, repr)[:16] == "e1550364018ce567"


def test_a_file_from_the_first_release_is_reused(tmp_path, caplog):
    path = Path(shutil.copy(FIXTURES / "preload-format-1-columns.h5", tmp_path))
    before = path.stat().st_ino
    samples = tfmpload.preload({"x": [1, 2], "y": ["a", "b"]}, repr, path=path)
    assert list(samples) == ["{'x': 1, 'y': 'a'}", "{'x': 2, 'y': 'b'}"]
    assert (path.stat().st_ino, caplog.text) == (before, "")
