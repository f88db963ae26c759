"""The script's settings and code reach the workers as the script has them."""

import io
import linecache
import os
import sqlite3
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from optional import needs_torch
from support import environment

import tfmpload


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("at_import", "in_script"),
    [
        ("None", "sqlite3.connect(':memory:')"),
        ("sqlite3.connect('a.db')", "sqlite3.connect('b.db')"),
        ("open(__file__, 'rb')", "open(__file__, 'rb')"),
        ("None", "types.SimpleNamespace(rows=(n for n in range(3)))"),
        ("None", "ctypes.addressof(ctypes.c_char.from_buffer(kept := mmap.mmap(-1, 1)))"),
    ],
)
def test_a_value_that_cant_travel_is_refused_unless_load_can_do_without(
    write, run_script, at_import, in_script
):
    write("store.py", f"import sqlite3\nDATA = {at_import}\ndef other(item): return 1")
    result = run_script(f"""
        import ctypes, mmap, sqlite3, types, store, tfmpload
        store.DATA = {in_script}
        load = lambda item: store.DATA is None
        print(tfmpload.Loader([0], lambda i: store.other(i), batch_size=1).get_batch())
        try:
            tfmpload.Loader([0], load, batch_size=1, on_error="drop").get_batch()
        except tfmpload.WorkerError as error:
            print(str(error).splitlines()[-1])
    """)
    first, error = result.stdout.splitlines()
    assert first == "[1]" and "has set store.DATA" in error and "setup()" in error


def test_setup_may_make_a_value_that_cant_travel(write, run_script):
    write("store.py", "DATABASE = None")
    result = run_script("""
        import sqlite3, store, tfmpload
        def setup():
            store.DATABASE = sqlite3.connect(":memory:")
        setup()
        load = lambda item: store.DATABASE.total_changes
        print(tfmpload.Loader([0], load, setup=setup, batch_size=1).get_batch())
    """)
    assert (result.stdout, result.stderr) == ("[0]\n", "")


def test_a_value_travels_whatever_its_name_and_whatever_handles_it_holds(write, seen):
    write(
        "mine.py",
        """
        import json as parser, sqlite3, threading
        CROPS_PER_GPU, PID, fd, MODE, scaler = 0, 0, 4, "cpu", None
        USE_CUDA = FLIP = BLUR = False
        def set_flip(value):
            global FLIP
            if value != FLIP:
                FLIP = value
        def enable_blur():
            global BLUR
            if not BLUR:
                BLUR = True
        class Store:
            def __init__(self):
                self.scale, self.database = 1, sqlite3.connect(":memory:")
        STORE, PARTS = Store(), {"lock": threading.Lock(), "size": 1, "gone": 0}
        def crop(size=1):
            return size, crop.margin
        def load():
            with scaler.lock, PARTS["lock"]:
                held = scaler.value, STORE.scale, STORE.database.total_changes
            others = len(PARTS), PARTS["size"], *crop(), parser.__name__
            return CROPS_PER_GPU, PID, fd, USE_CUDA, MODE, FLIP, BLUR, *held, *others
        """,
    )
    script = """
        import csv, threading, types, mine
        mine.CROPS_PER_GPU, mine.PID, mine.fd, mine.USE_CUDA, mine.MODE = 4, 7, 3, True, "gpu"
        mine.set_flip(True), mine.enable_blur()
        mine.scaler = types.SimpleNamespace(value=1, lock=threading.Lock())
        mine.STORE.scale, mine.PARTS["size"], mine.parser = 2, 3, csv
        mine.crop.__defaults__, mine.crop.margin = (5,), 6
        del mine.PARTS["gone"]
        load = mine.load
        print(load())
    """
    here, there = seen(script)[0].splitlines()
    assert there == here == "(4, 7, 3, True, 'gpu', True, True, 1, 2, 0, 2, 3, 5, 6, 'csv')"


def test_a_worker_keeps_what_its_import_works_out_from_its_own_process(write, seen, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    write(
        "place.py",
        """
        import os
        OWNER, AT, NOTES = os.getpid(), id(os), os.open(__file__, os.O_RDONLY)
        FAST = os.environ["CUDA_VISIBLE_DEVICES"] != ""
        WHERE = "cuda:0" if FAST else "cpu"
        class Reader:
            def __init__(self):
                self.at, self.number, self.size = id(os), os.open(__file__, os.O_RDONLY), 1
        READER = Reader()
        def is_right(at, number):
            return at == id(os) and os.path.samestat(os.fstat(number), os.stat(__file__))
        """,
    )
    write("alias.py", "from place import FAST")
    script = """
        import os, alias, place
        place.READER.size = 2
        def load():
            own = place.is_right(place.AT, place.NOTES), place.OWNER == os.getpid()
            held = place.is_right(place.READER.at, place.READER.number), place.READER.size
            return *own, *held, place.WHERE, place.FAST, alias.FAST
    """
    assert seen(script) == ("(True, True, True, 2, 'cpu', False, False)", "")


@pytest.mark.skipif(sys.platform != "linux", reason="needs MAP_32BIT or an address of its choice")
def test_a_low_pointer_is_told_from_a_number_that_lies_in_memory_by_chance(write, seen):
    write(
        "codec.py",
        """
        import ctypes
        libc = ctypes.CDLL(None)
        libc.mmap.restype = ctypes.c_void_p
        libc.mmap(ctypes.c_void_p(0x20000000), 1 << 20, 3, 0x22, -1, 0)
        CONTEXT, MOST_BYTES = libc.mmap(None, 4096, 3, 0x62, -1, 0), 0x20000000
        ctypes.memset(CONTEXT, 7, 1)
        """,
    )
    script = """
        import ctypes, codec
        codec.MOST_BYTES += 5
        load = lambda: (ctypes.string_at(codec.CONTEXT, 1)[0], codec.MOST_BYTES % 16)
    """
    assert seen(script) == ("(7, 5)", "")


def test_a_number_that_the_script_assigns_is_never_taken_for_a_descriptor(write, seen):
    write(
        "mine.py",
        """
        import os
        FILES = [open(__file__) for _ in range(30)]
        SIZE, SIZES = int(os.environ.get("SIZE", 20)), [int("21")]
        """,
    )
    script = """
        import mine
        mine.SIZE = mine.SIZES[0] = 9
        load = lambda: (mine.SIZE, mine.SIZES)
    """
    assert seen(script) == ("(9, [9])", "")


C_LIBRARY = """
import ctypes
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
def new(flags):
    ctypes.memset(address := libc.mmap(None, 4096, 3, flags, -1, 0), 7, 1)
    return address
def init(flags):
    global LATER
    LATER = new(flags)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs MAP_32BIT")
@pytest.mark.parametrize("flags", [0x22, 0x62], ids=["high", "low"])
def test_no_pointer_is_sent_wherever_it_lies(write, run_script, flags):
    write("codec.py", f"{C_LIBRARY}LISTED, NAMED = [new({flags})], dict(a=new({flags}))")
    result = run_script(f"""
        import ctypes, codec, tfmpload
        read = lambda *addresses: sum(ctypes.string_at(each, 1)[0] for each in addresses)
        load = lambda item: read(*codec.LISTED, codec.NAMED["a"])
        print(tfmpload.Loader([0], load, batch_size=1).get_batch())
        codec.init({flags})
        try:
            tfmpload.Loader([0], lambda item: read(codec.LATER), batch_size=1).get_batch()
        except tfmpload.WorkerError as error:
            print("has set codec.LATER" in str(error))
    """)
    assert (result.stdout, result.stderr) == ("[14]\nTrue\n", "")


def test_patched_methods_and_values_beside_a_handle(write, seen):
    write(
        "mine.py",
        """
        import enum, sqlite3
        __version__ = 1
        class Rows:
            __slots__ = ("scale", "database")
            size = property(lambda self: 1)
            def __getitem__(self, index): return 1
        class Kind(enum.Enum):
            CAT = 1
        ROWS, PAIR = Rows(), [1, sqlite3.connect(":memory:")]
        ROWS.scale, ROWS.database = 1, PAIR[1]
        def load():
            return ROWS[0], ROWS.size, ROWS.scale, PAIR[0], Kind.CAT.weight, __version__
        """,
    )
    script = """
        import mine
        mine.Rows.__getitem__, mine.Rows.size = lambda self, index: 2, property(lambda self: 3)
        mine.ROWS.scale, mine.PAIR[0], mine.Kind.CAT.weight, mine.__version__ = 4, 5, 6, 7
        load = mine.load
    """
    assert seen(script) == ("(2, 3, 4, 5, 6, 7)", "")


def test_a_name_that_the_script_has_deleted_is_gone(write, run_script):
    write(
        "mine.py",
        """
        A = B = C = D = SPARE = 1
        if A:
            E = 1
        class Config:
            flip = True
        def forget():
            global C
            del C
        """,
    )
    write("other.py", "from mine import A, SPARE\ndef one(): return A")
    result = run_script("""
        import mine, other, tfmpload
        def load(item):
            left = [name for name in "ABCDE" if hasattr(mine, name)]
            left += "F" * hasattr(mine, "F")
            return "".join(left), hasattr(mine.Config, "flip"), other.one()
        del mine.A, mine.E, mine.SPARE, mine.Config.flip
        delattr(mine, "B"), mine.forget()
        mine.F = 1
        with tfmpload.Pool(load, num_workers=1) as pool:
            print(*pool.map([0]))
            del mine.D, mine.F
            print(*pool.map([0]))
    """)
    assert (result.stdout, result.stderr) == ("('DF', False, 1)\n('', False, 1)\n", "")


DISPATCHING = """
import functools, threading
LOCK = threading.Lock()
@functools.singledispatch
def size(value): return "any"
@size.register(int)
def _(value): return "int"
@size.register(str)
def _(value):
    with LOCK:
        return "str"
class Sizer:
    @functools.singledispatchmethod
    def size(self, value): return "any"
"""


def test_what_the_script_registers_with_singledispatch(write, run_script):
    write("mine.py", DISPATCHING)
    result = run_script("""
        import tfmpload
        from mine import Sizer, size
        class Box: pass
        size.register(Box, lambda value: "box")
        size.register(int, lambda value: "new")
        size.register(bytes, size.dispatch(str))
        Sizer.size.register(int, lambda self, value: "method")
        load = lambda item: " ".join([*map(size, [Box(), 1, "", b"", 0.5]), Sizer().size(1)])
        with tfmpload.Pool(load, num_workers=1) as pool:
            print(*pool.map([0]))
            size.register(float, lambda value: "late")
            print(*pool.map([0]))
    """)
    assert result.stdout == "box new str str any method\nbox new str str late method\n"


def test_a_registration_that_cant_travel_is_refused(write, run_script):
    write("mine.py", DISPATCHING)
    script = """
        import sqlite3, tfmpload
        from mine import size
        database = sqlite3.connect(":memory:")
        size.register(int, lambda value: database.total_changes)
        tfmpload.Loader([0], size, batch_size=1).get_batch()
    """
    assert "has set mine.size.register(builtins.int)" in run_script(script, returncode=1).stderr


@pytest.mark.parametrize(
    ("kind", "threads"), [("def", 1), ("def", 3), ("async def", 3)], ids=["one", "three", "async"]
)
def test_context_variables_and_thread_local_values(write, run_script, kind, threads):
    write(
        "mine.py",
        """
        import contextvars, threading
        MODE, LOCAL = contextvars.ContextVar("mode", default="train"), threading.local()
        class State(threading.local):
            def __init__(self):
                self.depth = 1
        class Config:
            state = State()
        def set_size(size):
            LOCAL.size = size
        def read():
            if not hasattr(LOCAL, "size"):
                LOCAL.size = int("1")
            return MODE.get(), getattr(LOCAL, "crop", None), LOCAL.size, Config.state.depth
        """,
    )
    result = run_script(f"""
        import mine, tfmpload
        {kind} load(item):
            import mine
            return repr(mine.read())
        token = mine.MODE.set("test")
        mine.LOCAL.crop, mine.Config.state.depth = [2], 4
        mine.set_size(3)
        with tfmpload.Loader(range(9), load, batch_size=9, threads_per_worker={threads}) as loader:
            for _ in range(2):
                print(*{{str(each) for batch in loader for each in batch}})
                if token:
                    token = mine.MODE.reset(token)
                    mine.LOCAL.crop.append(5)
    """)
    assert result.stdout == "('test', [2], 3, 4)\n('train', [2, 5], 3, 4)\n"


def test_what_load_caches_for_each_thread_stays_behind(write, run_script):
    write(
        "mine.py",
        """
        import contextvars, os, sqlite3, threading
        LOCAL, BY_NAME, OWNER = threading.local(), threading.local(), contextvars.ContextVar("o")
        here = lambda: f"{os.getpid()} {threading.get_ident()}"
        class Own(threading.local):
            def __init__(self):
                self.owner, self.database = here(), sqlite3.connect(":memory:")
        OWN, ALIASED = Own(), threading.local()
        def forget():
            LOCAL.path = LOCAL.database = None
        def cache(local, name, path):
            if not hasattr(local, name):
                setattr(local, name, sqlite3.connect(path))
        def load(item, path=":memory:"):
            if getattr(LOCAL, "path", None) != path:
                LOCAL.path = path
                LOCAL.database, LOCAL.owner = sqlite3.connect(path), here()
            cache(BY_NAME, "database", path)
            alias = ALIASED
            if not hasattr(alias, "owner"):
                alias.owner = here()
            if OWNER.get(None) is None:
                OWNER.set(here())
            for each in (LOCAL, BY_NAME, OWN):
                each.database.execute("SELECT 1")
            return LOCAL.owner == OWN.owner == OWNER.get() == alias.owner == here()
        """,
    )
    result = run_script("""
        import os, mine, tfmpload
        mine.LOCAL.path = None
        mine.load(0)
        setup = lambda: os.write(1, b"setup ")
        options = dict(batch_size=9, num_workers=1, threads_per_worker=3, setup=setup)
        with tfmpload.Loader(range(9), mine.load, **options) as loader:
            print([bool(batch.all()) for _ in range(2) for batch in loader])
    """)
    assert (result.stdout, result.stderr) == ("setup [True, True]\n", "")


@pytest.mark.parametrize("change", ["mine.LOCAL.database = database", "mine.VALUE.set(database)"])
def test_a_threads_value_that_cant_travel_is_refused(write, run_script, change):
    write(
        "mine.py",
        """
        import contextvars, threading
        LOCAL, VALUE = threading.local(), contextvars.ContextVar("value", default=None)
        def load(item): return getattr(LOCAL, "database", None) is VALUE.get()
        """,
    )
    script = f"""
        import sqlite3, mine, tfmpload
        database = sqlite3.connect(":memory:")
        {change}
        tfmpload.Loader([0], mine.load, batch_size=1).get_batch()
    """
    assert f"has set {change[:10]}" in run_script(script, returncode=1).stderr


@pytest.mark.parametrize("threads", [1, 3])
def test_the_decimal_context_and_added_mime_types(run_script, threads):
    result = run_script(f"""
        import decimal, mimetypes, tfmpload
        decimal.getcontext().prec = 3
        mimetypes.add_type("image/mine", ".mine")
        load = lambda item: f"{{decimal.Decimal(1) / 3}} {{mimetypes.guess_type('a.mine')[0]}}"
        loader = tfmpload.Loader(range(9), load, batch_size=9, threads_per_worker={threads})
        print(*{{str(each) for batch in loader for each in batch}})
        mimetypes.add_type("image/new", ".mine")
        print(*{{str(each) for batch in loader for each in batch}})
    """)
    assert result.stdout == "0.333 image/mine\n0.333 image/new\n"


def test_a_global_that_the_script_has_opened_by_a_trial_stays_behind(seen):
    script = """
        import sqlite3
        database = None
        def load():
            global database
            if database is None:
                database = sqlite3.connect(":memory:")
            return database.total_changes
        load()
    """
    assert seen(script) == ("0", "")


@pytest.mark.parametrize("folder", [".", "site-packages"])
def test_what_is_set_up_on_first_use_is_set_up_in_the_worker(write, run_script, folder):
    write(
        f"{folder}/lazy.py",
        """
        import codecs, ctypes
        ready, size, context, _names, _memory = False, 0, None, [], []
        def set_up(wanted):
            global ready, size
            codecs.register_error("lazy", lambda error: ("?", error.end))
            _names.append("one")
            ready, size = True, wanted
        def get(wanted=10):
            global context
            if not ready:
                set_up(wanted)
            if context is None:
                _memory.append(ctypes.create_string_buffer(b"\\7" * 10**6))
                context = ctypes.addressof(_memory[0])
            text = b"\\xff".decode(errors="lazy")
            return len(text), len(_names), size, ctypes.string_at(context, 1)[0]
        """,
    )
    result = run_script(f"""
        import os, sys, tfmpload
        sys.path.append(os.path.abspath("{folder}"))
        import lazy
        print(lazy.get(20))
        batch = tfmpload.Loader(range(3), lambda i: list(lazy.get()), batch_size=3).get_batch()
        print(*map(tuple, batch.tolist()), sep="\\n")
    """)
    assert (result.stdout, result.stderr) == ("(1, 1, 20, 7)\n" * 4, "")


def test_a_handle_that_the_script_has_opened_by_reading_an_item_stays_behind(make_loader):
    class Rows:
        database = None

        def __len__(self):
            return 2

        def __getitem__(self, index):
            if self.database is None:
                self.database = sqlite3.connect(":memory:")
            return self.database.execute("SELECT ?", [index]).fetchone()[0]

    loader = make_loader(rows := Rows(), batch_size=2, num_workers=1)
    for _ in range(2):
        assert [batch.tolist() for batch in loader] == [[rows[0], rows[1]]]
    rows.database.close()


def test_what_the_script_adds_to_a_library_is_there_for_the_imports(write, seen):
    write(
        "site-packages/old.py",
        "from PIL import Image\nfrom collections import Mapping\nX = Image.OLD",
    )
    write("mine.py", "import numpy, old\nKINDS = numpy.sctypes['float'], numpy.long_ago")
    write(
        "compat.py",
        """
        def patch():
            import collections.abc
            for name in ("Mapping", "Iterable"):
                setattr(collections, name, getattr(collections.abc, name))
        """,
    )
    script = """
        import sys, compat, numpy as np
        from PIL import Image, ImageColor
        sys.path.append("site-packages")
        compat.patch()
        np.sctypes, np.long_ago = {"float": [np.float32]}, int
        Image.OLD = Image.Resampling.LANCZOS
        Image.Image.area = lambda image: image.width * image.height
        ImageColor.colormap["mine"] = "#010203"
        import mine
        load = lambda: (len(mine.KINDS), Image.new("L", (2, 3)).area(), ImageColor.getrgb("mine"))
    """
    assert seen(script) == ("(2, 6, (1, 2, 3))", "")


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs lazy annotations")
def test_annotations_may_name_what_is_not_defined(write, run_script):
    text = """
        import dataclasses, functools, typing
        SCALE: Missing = 1
        @dataclasses.dataclass
        class Record:
            size: Missing = 2
        class Pair(typing.NamedTuple):
            first: Missing
        class Rows:
            limit: Missing
            def __len__(self) -> Missing: return 1
            def __getitem__(self, index: Missing) -> Pair: return Pair(Record().size)
        @functools.cache
        def double(value: Missing): return 2 * value
        def load(item: Missing) -> Missing: return double(item.first) * SCALE
    """
    write("mine.py", text)
    ending = """
        import mine, tfmpload
        mine.SCALE = 3
        for loader in [
            tfmpload.Loader(Rows(), load, batch_size=1, num_workers=1),
            tfmpload.Loader(mine.Rows(), mine.load, batch_size=1, num_workers=1),
        ]:
            print(*loader, *loader)
    """
    assert run_script(text + ending).stdout == "[4] [4]\n[12] [12]\n"


def test_a_module_with_a_class_of_its_own(seen):
    pytest.importorskip("zarr", minversion="3")  # Earlier ones have plain modules.
    script = """
        import types, zarr.storage
        assert type(zarr.storage) is not types.ModuleType
        load = lambda: zarr.storage.MemoryStore.__name__
    """
    assert seen(script)[0] == "'MemoryStore'"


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


def test_a_library_in_a_folder_of_the_users_keeps_its_private_state(write, seen):
    write("codec.py", "QUALITY, _handle = 1, 0\ndef use():\n global _handle\n _handle = 7")
    write("codec-1.0.dist-info/RECORD", "codec.py,,")
    script = """
        import codec
        codec.QUALITY = 2
        codec.use()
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.parametrize("text", ["ONE = 1", "ONE = 22"])
def test_workers_that_import_different_texts_by_themselves_raise(write, run_script, text):
    write("late.py", "ONE = 1")
    result = run_script(f"""
        import importlib, os, pathlib, tfmpload
        load = lambda item: importlib.import_module("LATE".lower()).ONE
        loader, seen = tfmpload.Loader(range(50), load, batch_size=1, num_workers=1, capacity=2), []
        try:
            for step, batch in enumerate(loader):
                seen += batch.tolist()
                if step == 5:
                    pathlib.Path("late.py").write_text("{text}")
                    os.kill(loader.stats()["workers"][0]["pid"], 9)
        except tfmpload.WorkerError as error:
            print("late.py has been edited" in str(error), end=" ")
        print(set(seen))
    """)
    assert result.stdout == ("{1}\n" if text == "ONE = 1" else "True {1}\n")


@pytest.mark.parametrize("has_bytecode", [True, False])
def test_workers_never_run_an_edit_until_a_reload(write, run_script, has_bytecode):
    write(
        "mine.py",
        "import functools\n@functools.cache\ndef one(): return 1\ndef load(i): return one()",
    )
    write("other.py", "def unused(): return 1")
    result = run_script(f"""
        import importlib, pathlib, sys, tfmpload
        sys.dont_write_bytecode = {not has_bytecode}
        import mine, other

        def edit(old, new, file=pathlib.Path("mine.py")):
            file.write_text(file.read_text().replace(old, new))

        def show(loader=None):
            try:
                print(*(loader or tfmpload.Loader([0], mine.load, batch_size=1)).get_batch())
            except tfmpload.WorkerError as error:
                print("refused" * ("importlib.reload(mine)" in str(error)))

        edit("1", "22", pathlib.Path("other.py"))
        edit("1", "22")
        show()
        importlib.reload(mine)
        edit("import", "# A comment does no harm.\\nimport")
        made_earlier = tfmpload.Loader([0], mine.load, batch_size=1)
        edit("22", "333")
        show(made_earlier)
        importlib.reload(mine)
        show()
    """)
    assert result.stdout.split() == ["1" if has_bytecode else "refused", "22", "333"]
    assert result.stderr == ""


@pytest.mark.parametrize("later", ["", "sys.path.insert(0, os.getcwd())"])
def test_workers_import_nothing_from_the_working_directory(write, tmp_path, later):
    for name in ("json", "keyword", "numpy", "csv", "sitecustomize"):
        write(f"shared/{name}.py", "open('imported', 'w').close()")
    write(
        "job.py",
        f"""
        import csv, os, sys, tfmpload
        loader = tfmpload.Loader([1], lambda item: csv.QUOTE_ALL, batch_size=1)
        os.chdir("shared")
        {later}
        print(loader.get_batch())
        """,
    )
    variables = environment()
    variables["PYTHONPATH"] += f"{os.pathsep}."
    output = subprocess.check_output([sys.executable, "job.py"], cwd=tmp_path, env=variables)
    assert output.strip() == b"[1]" and not (tmp_path / "shared/imported").exists()


@pytest.mark.slow
def test_jax_runs_on_the_cpu_whatever_the_trainer_has_pinned(write, seen, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    monkeypatch.setenv("JAX_PLATFORM_NAME", "gpu")
    write("mine.py", "import jax\njax.config.update('jax_platforms', 'cuda')")
    script = "import mine\nload = lambda: mine.jax.numpy.square(2).device.platform"
    assert seen(script)[0] == "'cpu'"


def test_a_traceback_shows_the_lines_of_a_notebook_cell(make_loader, monkeypatch):
    cell = "def inner(i):\n    return {}['inner']\n\ndef load(i):\n    return 1 + inner(i)\n"
    name, scope = "/nowhere/ipykernel_1/1.py", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(True), name))
    exec(compile(cell, name, "exec"), scope)
    with pytest.raises(tfmpload.SampleError) as caught:
        make_loader([0], scope["load"], batch_size=1, num_workers=1).get_batch()
    assert "return {}['inner']" in caught.value.traceback
    assert "return 1 + inner(i)" in caught.value.traceback
