"""A terminal's Ctrl-C, which goes to the script and its workers, while `fit` waits for a batch."""

import pytest

SCRIPT = """
    import os, signal, sys, threading, time
    from pathlib import Path
    import keras, numpy as np, tfmpload

    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def load(index):
        while index == 4 and not os.path.exists("go"):
            time.sleep(0.02)
        return np.float32([index]), np.float32(1)

    def press():
        for _ in range(int(sys.argv[1])):
            time.sleep(0.5)
            os.killpg(0, signal.SIGINT)
        if sys.argv[1] == "1":
            time.sleep(2)
            Path("go").touch()

    class Press(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch == 2:
                threading.Thread(target=press).start()

    def fit(model, *callbacks):
        model.fit(dataset, verbose=0, shuffle=False, callbacks=list(callbacks))
        return model.get_weights()[0]

    def build():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "ones")])
        model.compile("sgd", "mse")
        return model

    dataset = tfmpload.make_dataset(range(10), load, batch_size=2, num_workers=1)
    model, saver = build(), tfmpload.CheckpointCallback("run", dataset)
    try:
        fit(model, Press(), saver)
    except KeyboardInterrupt:
        print(int(model.optimizer.iterations), len(os.listdir("run")))
    Path("go").touch()
    print(fit(model, saver) == fit(build()), dataset.loader.stats()["restarts"])
"""


@pytest.mark.parametrize(("presses", "steps_and_saves"), [(1, "3 1"), (2, "2 0")])
def test_the_first_waits_for_the_step_and_the_second_does_not(run_forked, presses, steps_and_saves):
    result = run_forked(SCRIPT, presses)
    assert result.stdout.splitlines() == [steps_and_saves, "[[ True]] 0"]
    assert presses == 2 or "Press Ctrl-C again" in result.stderr
