"""The notebooks run in a real kernel, and the library behaves there as its user expects."""

import os
import re
import signal
import threading

import pytest
from support import wait_until, worker_processes

pytest.importorskip("nbclient")

import nbformat
from kernels import NOTEBOOKS, executed, kernel, outputs

pytestmark = pytest.mark.timeout(600)

SHOWN = {
    "1-quick-start": [r"Validation accuracy: 0\.(8[5-9]|9)", r"at epoch 8, batch 0"],
    "2-stop-and-resume": [
        r"The next batch is the same: True",
        r"Trained steps 41 to 116",
        r"bit for bit: True",
    ],
    "3-find-the-bottleneck": [r"input_wait: \d", r"Epoch 6/6"],
    "4-streams": [r"Stopped at step 70", r"bit for bit: True"],
    "5-find-a-bad-file": [r"The culprit: .*0700\.png", r"1 with NaN", r"Finite weights: True"],
}
by_name = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def text_of(outputs):
    return "".join(output.get("text", "") for output in outputs)


def pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@by_name
def test_notebook_runs_and_shows_what_it_was_saved_with(path):
    saved, fresh = nbformat.read(path, as_version=4), executed(path)
    assert pictures(fresh) == pictures(saved) > 0
    for pattern in SHOWN[path.stem]:
        assert re.search(pattern, text_of(outputs(fresh)))
        assert re.search(pattern, text_of(outputs(saved)))


@by_name
def test_saved_notebook_has_no_log_noise_and_no_paths(path):
    text = text_of(outputs(nbformat.read(path, as_version=4)))
    assert not re.search(r"(?i)warning|\.cc:\d|(^|\s)/\w+/", text)


class Session:
    def __init__(self, client):
        self._client = client
        self.pid = int(text_of(self.run("import os; print(os.getpid())")))

    def run(self, code, errors=()):
        cells = self._client.nb.cells
        cells.append(nbformat.v4.new_code_cell(code))
        shown = self._client.execute_cell(cells[-1], len(cells) - 1).outputs
        raised = [output for output in shown if output.output_type == "error"]
        assert [error.ename for error in raised] == list(errors), raised
        return shown

    def workers(self):
        return {worker.pid for worker in worker_processes(self.pid)}


@pytest.fixture(scope="module")
def session():
    with kernel(nbformat.v4.new_notebook(), allow_errors=True) as client:
        session = Session(client)
        session.run(
            """
import gc, threading, time, keras, numpy as np, tfmpload
gc.disable()  # A collection may be minutes away, so nothing may depend on one.
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
"""
        )
        yield session


CELL = """
def load(i):
    return np.float32([i]), np.float32({factor} * i)

dataset = tfmpload.make_dataset(range(8), load, batch_size=2, num_workers=2)
monitor = tfmpload.Monitor(dataset)
model.compile("sgd", "mse", steps_per_execution={factor})
callbacks = [monitor, tfmpload.CheckpointCallback("run{factor}", dataset)]
history = model.fit(dataset, validation_data=dataset, callbacks=callbacks, shuffle=False, verbose=0)
print("sum", sum(float(sum(y)) for _, y in dataset))
"""


def test_a_cell_run_again_uses_the_edited_function_and_leaves_no_old_workers(session):
    old = set()
    for factor in (1, 2, 3):
        assert f"sum {28.0 * factor}" in text_of(session.run(CELL.format(factor=factor)))
        wait_until(lambda old=old: not session.workers() & old)
        old = session.workers()
        assert len(old) == 2


def test_a_later_cell_may_redefine_a_function_and_a_traceback_shows_its_lines(session):
    session.run("""
def scaled(i):
    return i

loader = tfmpload.Loader([7], lambda i: scaled(i), batch_size=1, num_workers=1)
list(loader)
""")
    shown = session.run("def scaled(i):\n    return 2 * i\n\nprint(*loader)")
    assert "[14]" in text_of(shown)
    cell = """
def scaled(i):
    return {}["the" + " line"]

try:
    list(loader)
except tfmpload.SampleError as error:
    print(error.traceback)
loader.close()
"""
    assert 'return {}["the" + " line"]' in text_of(session.run(cell))


def test_a_workers_logs_and_warnings_show_in_the_cell(session):
    cell = """
import logging, warnings

def load(i):
    logging.getLogger("data").error("item %d is odd", i)
    warnings.warn("mind this")
    return i

with tfmpload.Loader([7], load, batch_size=1, num_workers=1) as loader:
    loader.get_batch()
"""
    shown = text_of(session.run(cell))
    assert "item 7 is odd" in shown and "UserWarning: mind this" in shown


def test_interrupting_a_fit_that_hangs_raises_once_and_the_dataset_works_again(session, log):
    session.run(
        f"""
def load(i):
    if (i, tfmpload.sample_info().epoch) == (5, 0) and not os.path.getsize({str(log.path)!r}):
        with open({str(log.path)!r}, "w") as file:
            print(os.getpid(), file=file)
        time.sleep(3600)
    return np.float32([i]), np.float32(i)

def note_the_wait():
    while int(model.optimizer.iterations) < 2 or not dataset.loader.stats()["is_waiting"]:
        time.sleep(0.01)
    open({str(log.path)!r} + ".waits", "w").close()

dataset = tfmpload.make_dataset(range(8), load, batch_size=2, num_workers=2)
model.compile("sgd", "mse")
callbacks = [tfmpload.Monitor(dataset)]
threading.Thread(target=note_the_wait, daemon=True).start()
"""
    )
    fit = "model.fit(dataset, callbacks=callbacks, shuffle=False, verbose=0)"

    def interrupt():
        wait_until(lambda: log.lines() and os.path.exists(f"{log.path}.waits"), seconds=300)
        os.killpg(os.getpgid(session.pid), signal.SIGINT)  # As Jupyter's button does.

    presser = threading.Thread(target=interrupt)
    presser.start()
    session.run(fit, errors=["KeyboardInterrupt"])
    presser.join()

    shown = session.run(f"{fit}\nprint([int(each) for _, y in dataset for each in y])")
    assert str(list(range(8))) in text_of(shown)
    wait_until(lambda: log.numbers()[0] not in session.workers())
