"""A real `fit` on any system. tests/wine.sh runs this on Windows."""

import pytest
from faults import KILLED

SCRIPT = """
    import hashlib, os, sys, threading, time, signal
    import keras, numpy as np, tfmpload

    folder, event = sys.argv[1:]

    def load(item):
        if event == "interrupt" and tfmpload.sample_info().epoch:
            time.sleep(600)
        return np.float32(np.cos(np.arange(6) * item) + tfmpload.rng().normal(size=6)), item % 3

    class Saboteur(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            step = int(self.model.optimizer.iterations)
            if (event, step) == ("kill", 8):
                os.kill(os.getpid(), 9)
            if (event, step) == ("interrupt", 5):
                threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()

    signal.signal(signal.SIGINT, signal.default_int_handler)
    keras.utils.set_random_seed(0)
    paths = [os.path.join("data", str(n)) for n in range(20)]
    dataset = tfmpload.make_dataset(
        paths, lambda path: load(int(path[5:])), batch_size=4, shuffle=True, num_workers=1
    )
    layers = keras.layers
    model = keras.Sequential([keras.Input((6,)), layers.Dropout(0.3), layers.Dense(3, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    checkpoints = tfmpload.CheckpointCallback(folder, dataset, every_steps=1)
    callbacks = [Saboteur(), checkpoints, tfmpload.Monitor(dataset)]
    try:
        history = model.fit(dataset, epochs=3, shuffle=False, verbose=0, callbacks=callbacks)
    except KeyboardInterrupt:
        sys.exit(5)
    assert 0 <= history.history["input_wait"][-1] <= 1
    print(hashlib.sha256(b"".join(each.tobytes() for each in model.get_weights())).hexdigest())
"""


@pytest.mark.timeout(1800)
@pytest.mark.skipif("os.name == 'posix'", reason="test_checkpoint_kills.py has this for POSIX")
def test_a_fit_that_is_interrupted_and_killed_resumes_to_the_same_weights(run_script):
    unbroken = run_script(SCRIPT, "unbroken", "none")
    run_script(SCRIPT, "broken", "interrupt", returncode=5)
    run_script(SCRIPT, "broken", "kill", returncode=KILLED)
    resumed = run_script(SCRIPT, "broken", "none")
    assert "Resuming from" in resumed.stderr and resumed.stdout == unbroken.stdout
