"""`logging` and `warnings` in a worker reach the script's handlers and filters."""

import logging
import os
import threading
import warnings

import psutil
import pytest
from support import first_time

import tfmpload


def test_a_record_arrives_whole_before_its_batch_and_only_at_the_scripts_level(make_loader, caplog):
    class Odd:
        def __str__(self):
            return "odd 100%"

    def load(item):
        if tfmpload.sample_info().epoch:
            return item
        logging.getLogger("data").debug("unwanted")
        try:
            raise KeyError(item)
        except KeyError:
            logging.getLogger("data").info("%s %d", Odd(), item, exc_info=True, extra={"n": item})
        return item

    caplog.set_level(logging.INFO, "data")
    loader = make_loader(range(40), load, batch_size=4)
    for batch in loader:
        assert {*batch} <= {record.n for record in caplog.records}
    assert sorted(caplog.messages) == sorted(f"odd 100% {item}" for item in range(40))
    assert {(each.name, each.funcName) for each in caplog.records} == {("data", "load")}
    assert os.getpid() not in {record.process for record in caplog.records}
    assert "KeyError: 7" in caplog.text


def test_a_module_that_sets_up_logging_gives_each_line_once(run_script, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import logging\n"
        "logging.basicConfig(filename='train.log', filemode='w', format='%(message)s', level=20)\n"
        "logging.getLogger('mine').addHandler(logging.StreamHandler())\n"
        "def load(item): return logging.getLogger('mine').info('item %d', item) or item\n"
    )
    result = run_script("""
        import logging, mine, tfmpload
        logging.info("start")
        list(tfmpload.Pool(mine.load).map([7]))
    """)
    assert (tmp_path / "train.log").read_text() == "start\nitem 7\n"
    assert result.stderr == "item 7\n"


def test_a_handler_that_setup_adds_still_works(run_script, tmp_path):
    result = run_script("""
        import logging, tfmpload
        setup = lambda: logging.basicConfig(filename="worker.log", format="%(message)s", level=20)
        load = lambda item: logging.warning("item %d", item) or item
        list(tfmpload.Pool(load, setup=setup).map([7]))
    """)
    assert ((tmp_path / "worker.log").read_text(), result.stderr) == ("item 7\n", "")


def test_loggers_that_load_sets_up_for_itself_give_each_line_once(run_script):
    result = run_script("""
        import logging, sys, tfmpload
        def load(item):
            log = logging.getLogger("late")
            if not log.handlers:
                log.propagate = False
                log.addHandler(logging.StreamHandler(sys.stdout))
            log.warning("item %d", item)
            log.addFilter(lambda record: record.args != (3,))
            return hasattr(logging.Logger.callHandlers, "__wrapped__")
        load(0)
        setup = lambda: logging.setLogRecordFactory(logging.LogRecord)
        print(any(tfmpload.Pool(load, setup=setup, num_workers=1).map([1, 2, 3])))
    """)
    assert (result.stdout, result.stderr) == ("item 0\nitem 1\nitem 2\nFalse\n", "")


def test_the_last_words_of_a_worker_arrive(make_loader, caplog, tmp_path):
    def load(item):
        if first_time(tmp_path / "once"):
            logging.getLogger("data").error("about to crash")
            os._exit(1)
        return item

    list(make_loader(range(4), load, batch_size=4))
    assert "about to crash" in caplog.messages

    def setup():
        logging.getLogger("data").error("no database")
        raise OSError

    with pytest.raises(tfmpload.WorkerError), make_loader([0], setup=setup, batch_size=1) as loader:
        loader.get_batch()
    assert "no database" in caplog.messages


def test_warnings_follow_the_scripts_filters(run_script):
    result = run_script("""
        import warnings, tfmpload

        class Fatal(UserWarning): pass
        class Mild(UserWarning): pass

        def load(item):
            warnings.warn("hidden", FutureWarning)
            warnings.warn("shown once", Mild)
            if item == 30:
                warnings.warn("bad file", Fatal)
            return item

        warnings.simplefilter("error", Fatal)
        warnings.filterwarnings("ignore", "hid")
        warnings.showwarning = lambda text, kind, file, line, *_: print(text, kind is Mild, line)
        loader = tfmpload.Loader(range(40), load, batch_size=4, num_workers=2, on_error="drop")
        list(loader)
        print([error.index for error in loader.errors])
    """)
    assert result.stdout == "shown once True 9\n[30]\n"


def test_a_warning_of_a_class_that_only_the_worker_has():
    def load(item):
        warnings.warn("mind this", type("Local", (RuntimeWarning,), {}), stacklevel=1)
        return item

    with pytest.warns(RuntimeWarning, match="mind this"):
        list(tfmpload.Pool(load).map([0]))


@pytest.mark.slow
def test_a_flood_into_a_handler_that_hangs_neither_blocks_nor_grows(make_loader, caplog):
    released = threading.Event()

    class Hanging(logging.Handler):
        def emit(self, record):
            released.wait(100)

    def load(item):
        for _ in range(1000):
            logging.getLogger("flood").warning("x" * 100_000)
        return item

    flood, before = logging.getLogger("flood"), psutil.Process().memory_info().rss
    flood.addHandler(handler := Hanging())
    flood.propagate = False
    try:
        loader = make_loader(range(60), load, batch_size=2)
        assert len(list(loader)) == 30
        assert psutil.Process().memory_info().rss - before < 100 << 20
    finally:
        released.set()
    loader.close()
    flood.removeHandler(handler)
    assert caplog.text.count("some of it is left out") == 1
