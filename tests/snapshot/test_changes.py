"""A change between passes reaches the next pass, and a pass without one keeps its read-ahead."""

import collections
import itertools
import textwrap
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support import is_idle, wait_until

import tfmpload


def values(loader):
    return np.concatenate(list(loader)).tolist()


@pytest.mark.slow
def test_each_kind_of_change_in_the_script_and_its_modules(run_script, tmp_path):
    module = """
        import sqlite3
        SCALE, TABLE = 1, {"a": [1]}
        class Store:
            size = 1
            def __init__(self):
                self.size, self.database = 1, sqlite3.connect(":memory:")
        STORE = Store()
        def text():
            return 1
        def load():
            return SCALE + TABLE["a"][0] + Store.size + STORE.size + text()
    """
    (tmp_path / "mine.py").write_text(textwrap.dedent(module))
    result = run_script("""
        import csv, importlib, os, pathlib, mine, numpy as np, tfmpload
        from PIL import ImageFile
        OFFSET = 1
        def helper():
            return 1
        class Rows:
            def __init__(self):
                self.scale, self.rows = 1, np.ones(8, int)
            def __len__(self):
                return 8
            def __getitem__(self, index):
                own = self.rows[index] + self.scale + OFFSET + helper() + self.method()
                libraries = ImageFile.MAXBLOCK + csv.field_size_limit()
                return own + mine.load() + libraries + int(os.environ.get("MORE", 0))
            def method(self):
                return 1

        rows, file = Rows(), pathlib.Path("mine.py")
        loader = tfmpload.Loader(rows, batch_size=4, num_workers=1)
        pool = tfmpload.Pool(rows.__getitem__, num_workers=1)
        changes = '''
            pass
            rows.scale = 2
            OFFSET = 2
            rows.rows[5] = 2
            def helper(): return 2
            Rows.method = lambda self: 2
            mine.SCALE = 2
            mine.TABLE["a"][0] = 2
            mine.Store.size = 2
            mine.STORE.size = 2
            ImageFile.MAXBLOCK += 1
            csv.field_size_limit(10**6)
            os.environ["MORE"] = "1"
            file.write_text(file.read_text().replace("rn 1", "rn 20")); importlib.reload(mine)
        '''
        seen, pids = set(), []
        for change in changes.strip().splitlines():
            exec(change.strip())
            expected = [rows[index] for index in range(8)]
            assert np.concatenate(list(loader)).tolist() == expected, change
            assert list(pool.map(range(8))) == expected, change
            seen.add(tuple(expected)), pids.append(loader.stats()["workers"][0]["pid"])
        print(len(seen), len(set(pids[:-2])))
    """)
    assert (result.stdout, result.stderr) == ("14 1\n", "")


def test_changes_to_mime_types_and_to_a_module_that_the_script_imports_late(run_script, tmp_path):
    (tmp_path / "late.py").write_text("SCALE = 1")
    result = run_script("""
        import mimetypes, os, tfmpload
        from mimetypes import guess_type as kind_of
        def load(item):
            import late
            return late.SCALE, [kind_of(name) for name in ("a.png", "a.mine", "a.png.z", "a.pz")]
        changes = '''
            mimetypes.init()
            import late; late.SCALE = 2
            mimetypes.add_type("image/mine", ".mine")
            mimetypes.encodings_map[".z"] = "mine"
            mimetypes.suffix_map[".pz"] = ".png.z"
            del mimetypes.types_map[".png"]
            mimetypes.init()
        '''
        with tfmpload.Pool(load, num_workers=1, setup=lambda: os.write(1, b"+")) as pool:
            first = list(pool.map([0]))
            for step, change in enumerate(changes.strip().splitlines()):
                exec(change.strip())
                assert list(pool.map([0])) == ([load(0)] if step else first), change
    """)
    assert result.stdout == "+" * 7  # The tables' first use is no change.


Record = collections.namedtuple("Record", "path label")
DATA = {
    "array": (lambda: np.zeros((3000, 20)), lambda d: d.__setitem__((1234, 7), 1)),
    "strided": (lambda: np.zeros((3000, 20))[:, ::2], lambda d: d.__setitem__((1234, 7), 1)),
    "paths": (
        lambda: [Record(Path(f"{n}.jpg"), n) for n in range(3000)],
        lambda d: d.__setitem__(1234, d[0]),
    ),
    "records": (lambda: [{"box": [n]} for n in range(3000)], lambda d: d[1234]["box"].append(1)),
    "objects": (
        lambda: [types.SimpleNamespace(n=n) for n in range(3000)],
        lambda d: setattr(d[1234], "n", 0),
    ),
    "dict": (lambda: dict.fromkeys(range(3000), "a"), lambda d: d.update({1234: "b"})),
    "frame": (
        lambda: pd.DataFrame({"name": ["a"] * 3000, "n": 0}).iloc,
        lambda d: d.__setitem__((1234, 0), "b"),
    ),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A value is being set on a copy")
@pytest.mark.parametrize("kind", DATA)
def test_one_changed_entry_counts_and_unchanged_data_is_sent_once(make_loader, log, kind):
    make, change = DATA[kind]
    data, noise = make(), np.random.default_rng()
    load = lambda index: repr(data[index]) + "" * noise.integers(2)  # noqa: E731
    loader = make_loader([1234], load, setup=lambda: log.add(0), batch_size=1, num_workers=1)
    for _ in range(3):
        assert values(loader) == [before := load(1234)]  # Its draw is no change.
    assert len(log.lines()) == 1
    change(data)
    assert values(loader) == [load(1234)] != [before]


def test_an_object_whose_state_is_made_anew_each_time_is_sent_once(make_loader, log):
    image = Image.new("L", (999, 99))
    load = lambda item: image.getpixel((item, 0))  # noqa: E731
    loader = make_loader([234], load, setup=lambda: log.add(0), batch_size=1, num_workers=1)
    assert values(loader) == values(loader) == [0] and len(log.lines()) == 1
    image.putpixel((234, 0), 1)
    assert values(loader) == [1]


def test_a_pass_over_unchanged_code_keeps_its_read_ahead(make_loader, log):
    def load(item):
        log.add(f"{tfmpload.sample_info().epoch} {item}")
        return item

    loader = make_loader(range(8), load, batch_size=4, num_workers=1, capacity=4)
    for _ in range(3):
        list(loader)
        wait_until(lambda: is_idle(loader))
    assert "3 0" in log.lines() and len(set(log.lines())) == len(log.lines())


@pytest.mark.slow
@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("kind", ["stream", "mix", "pack"])
def test_a_change_reaches_the_next_pass_of_a_stream(make_loader, kind, num_workers):
    state = types.SimpleNamespace(count=6, read=1, scale=1)
    stream = tfmpload.Stream(range(2), lambda part: [state.read] * state.count)
    source = tfmpload.Mix([stream, stream], length=20) if kind == "mix" else stream
    options = {"collate": tfmpload.Pack(2)} if kind == "pack" else {}
    load = lambda item: {"tokens": np.full(2, item * state.scale)}  # noqa: E731
    loader = make_loader(source, load, batch_size=2, num_workers=num_workers, **options)
    # A Mix goes on in the middle of its parts, so those have to stay what they are.
    of_parts = [] if kind == "mix" else [{"read": 3}, {"count": 9}, {"count": 2}]
    for change in [{}, {"scale": 2}, *of_parts, {"scale": 5}]:
        vars(state).update(change)
        tokens = np.concatenate([batch["tokens"][:, 0] for batch in loader]).tolist()
        assert tokens == [state.read * state.scale] * (20 if kind == "mix" else 2 * state.count)
        if num_workers:  # After this look, they have the next pass's first batches.
            next(iter(loader))


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("collate", [None, tfmpload.Pack(2)])
def test_a_change_reaches_the_next_pass_of_an_endless_stream(make_loader, collate, num_workers):
    scale = [1]
    stream = tfmpload.Stream([0], lambda part: range(500), endless=True)
    load = lambda item: {"tokens": np.full(2, scale[0])}  # noqa: E731
    loader = make_loader(stream, load, batch_size=2, collate=collate, num_workers=num_workers)
    for scale[0] in (1, 2, 3):
        batches = itertools.islice(loader, 3)
        assert {*np.ravel([batch["tokens"] for batch in batches])} == {scale[0]}


def test_get_batch_takes_up_a_change_at_an_epochs_end(make_loader):
    scale = [1]
    loader = make_loader(range(4), lambda item: scale[0], batch_size=2, num_workers=1)
    for scale[0] in (1, 2):
        assert [loader.get_batch().tolist() for _ in range(2)] == [scale * 2] * 2


@pytest.mark.slow
def test_a_small_change_in_large_data_is_never_missed(make_loader):
    data = np.zeros(1 << 26)
    loader = make_loader(range(40), lambda item: data[1], batch_size=1, num_workers=1)
    list(loader), list(loader)
    data[1] = 1
    try:
        assert values(loader) == [1] * 40
    except tfmpload.Error as error:
        assert "A large ndarray of shape (67108864,)" in str(error) and "close()" in str(error)
        assert loader.get_batch() == 1
    data[1] = 2
    loader.close()
    assert values(loader)[-1] == 2
    data += 1
    assert values(loader) == [3] * 40


def test_a_change_to_what_cant_travel_is_refused(make_loader):
    held = types.SimpleNamespace(rows=[1])
    loader = make_loader([0], lambda item: next(iter(held.rows)), batch_size=1, num_workers=1)
    assert values(loader) == [1]
    held.rows = (n for n in range(3))
    for _ in range(2):
        with pytest.raises(TypeError, match="load can't be sent"):
            list(loader)
    held.rows = [2]
    assert values(loader) == [2]
