"""The loading code gets the script's per-thread values, on whatever thread it runs."""

import decimal
import importlib
import sys
import textwrap

import numpy as np
import pytest

SETTINGS = """
import contextvars, decimal, sqlite3, threading, numpy as np
MODE, LOCAL = contextvars.ContextVar("mode", default=0), threading.local()
def load(item):
    if not hasattr(LOCAL, "database"):
        LOCAL.database = sqlite3.connect(":memory:")
    LOCAL.database.execute("SELECT 1")
    options = np.geterr()["under"] == "raise", decimal.getcontext().prec
    return np.float32([MODE.get(), getattr(LOCAL, "size", 0), *options])
"""


@pytest.fixture
def settings(tmp_path, monkeypatch):
    (tmp_path / "thread_settings.py").write_text(SETTINGS)
    monkeypatch.syspath_prepend(tmp_path)
    with np.errstate(), decimal.localcontext():
        yield (module := importlib.import_module("thread_settings"))
    del sys.modules[module.__name__]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_fit_and_a_prefetch_read_with_the_values_of_their_caller(
    settings, make_dataset, num_workers
):
    import keras

    class Reporter(keras.Model):
        def call(self, batch):
            return batch

        def train_step(self, batch):
            return {f"value{n}": batch[-1, n] for n in range(4)}

    def choose(number):
        settings.MODE.set(number)
        settings.LOCAL.size = number
        np.seterr(under="raise" if number % 2 else "ignore")
        decimal.getcontext().prec = 10 + number

    choose(1)
    dataset = make_dataset(range(4), settings.load, batch_size=2, num_workers=num_workers)
    (model := Reporter()).compile()
    on_end = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: choose(epoch + 2))
    history = model.fit(dataset, epochs=2, callbacks=[on_end], verbose=0, shuffle=False).history
    assert np.transpose(list(history.values())).tolist() == [[1, 1, 1, 11], [2, 2, 0, 12]]
    assert [batch[0].numpy().tolist() for batch in dataset.prefetch(1)] == [[3, 3, 1, 13]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
def test_a_threads_options_may_change_between_passes(settings, make_loader, log, threads):
    options = {"num_workers": 1, "threads_per_worker": threads, "setup": lambda: log.add(0)}
    loader = make_loader(range(4), settings.load, batch_size=4, **options)

    def seen():
        return {tuple(row[2:]) for batch in loader for row in batch.tolist()}

    assert seen() == {(0, 28)}
    assert decimal.Decimal(1) / 3 and seen() == {(0, 28)}  # It sets a flag of the context.
    assert len(log.lines()) == 1
    np.seterr(under="raise")
    assert seen() == {(1, 28)}
    decimal.getcontext().prec = 3
    assert seen() == {(1, 3)}


def test_a_value_that_a_helper_has_set_is_no_cache(run_script, tmp_path):
    module = """
        import contextvars, threading
        A, B, C, D = (threading.local() for _ in range(4))
        E = contextvars.ContextVar("e")
        def set_a(size):
            A.size = int(size)
        def set_b(function):
            B.function = function
        def configure(**options):
            for name, value in options.items():
                setattr(C, name, value)
        def state():
            return D
        def set_e(size):
            E.set(int(size))
        def load(item):
            if not hasattr(A, "size"):
                set_a(1)
            if not hasattr(B, "function"):
                B.function = abs
            if not hasattr(C, "crop"):
                C.crop = 1
            if not hasattr(D, "depth"):
                D.depth = 1
            if E.get(None) is None:
                set_e(1)
            return A.size, B.function(-1), C.crop, D.depth, E.get()
    """
    (tmp_path / "mine.py").write_text(textwrap.dedent(module))
    result = run_script("""
        import mine, tfmpload
        mine.set_a("2"), mine.set_b(lambda x: 3), mine.configure(crop=4), mine.set_e("6")
        mine.state().depth = 5
        print(*tfmpload.Pool(mine.load, num_workers=1).map([0]))
    """)
    assert result.stdout == "(2, 3, 4, 5, 6)\n"
