"""What `make_dataset` promises to `fit`, `evaluate` and `predict`.

Each `load` is a lambda or a local function, and uses none of this module's own functions: those
would make the workers import this module, and TensorFlow with it.
"""

import json
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfmpload

pytestmark = [
    pytest.mark.filterwarnings("error:.*ran out of data"),
    pytest.mark.filterwarnings("error:.*repeat"),  # The warning about abandoned epochs.
    pytest.mark.filterwarnings("ignore:`shuffle=True` was passed"),  # It is the default of fit.
]

SAMPLES, BATCH_SIZE, STEPS = 46, 4, 12  # The last batch is short.


class Echo(keras.Model):
    """Returns its input, a sample's number, and counts how often it is trained on each."""

    def __init__(self, **compile_options):
        super().__init__()
        self.counts = self.add_weight(shape=(3 * SAMPLES,), initializer="zeros", trainable=False)
        self.bias = self.add_weight(shape=(), initializer="zeros")
        self.compile(keras.optimizers.SGD(0.0), "mae", **compile_options)

    def call(self, numbers, training=False):
        if training:
            rows = tf.one_hot(tf.cast(numbers[:, 0], tf.int32), 3 * SAMPLES)
            self.counts.assign_add(tf.reduce_sum(rows, axis=0))
        return numbers + self.bias

    def trained_on(self):
        return np.repeat(np.arange(3 * SAMPLES), self.counts.numpy().astype(int)).tolist()

    def steps(self):
        return int(self.optimizer.iterations.numpy())


@pytest.fixture
def numbered(make_dataset):
    """Makes datasets of (number, label). Numbers go on counting from one epoch to the next."""

    def load(i):
        return np.float32([tfmpload.sample_info().epoch * SAMPLES + i]), i % 2

    return lambda **options: make_dataset(range(SAMPLES), load, batch_size=BATCH_SIZE, **options)


@pytest.mark.parametrize(
    ("pipeline", "compile_options", "fit_options"),
    [
        (lambda dataset: dataset, {}, {}),
        (lambda dataset: dataset, {}, {"class_weight": {0: 1.0, 1: 3.0}}),
        (lambda dataset: dataset, {"steps_per_execution": 5}, {}),
        (lambda dataset: dataset.map(lambda x, y: (x, 1 - y)).prefetch(2), {}, {}),
    ],
    ids=["plain", "class_weight", "steps_per_execution", "map and prefetch"],
)
def test_fit_trains_once_on_each_sample_of_each_epoch(
    numbered, pipeline, compile_options, fit_options
):
    model = Echo(**compile_options)
    history = model.fit(pipeline(numbered(shuffle=True)), epochs=3, verbose=0, **fit_options)
    assert history.params["steps"] == STEPS
    assert model.steps() == 3 * STEPS
    assert model.trained_on() == list(range(3 * SAMPLES))


def test_steps_per_epoch_goes_on_through_a_repeated_dataset(numbered):
    model = Echo()
    model.fit(numbered(shuffle=True).repeat(), epochs=3, steps_per_epoch=8, verbose=0)
    assert model.steps() == 2 * STEPS
    assert model.trained_on() == list(range(2 * SAMPLES))


def test_validation_and_evaluate_cover_every_sample(numbered, make_dataset):
    validation = make_dataset(
        range(SAMPLES), lambda i: (np.float32([i]), 0.0), batch_size=BATCH_SIZE
    )
    steps = []
    count = keras.callbacks.LambdaCallback()
    count.on_test_batch_end = lambda step, logs: steps.append(step)
    model = Echo(metrics=["mae"])
    history = model.fit(
        numbered(), validation_data=validation, epochs=2, callbacks=[count], verbose=0
    )
    _, error = model.evaluate(validation, callbacks=[count], verbose=0)
    assert steps == list(range(STEPS)) * 3
    assert [*history.history["val_mae"], error] == pytest.approx([np.mean(range(SAMPLES))] * 3)


def test_predict_keeps_the_order_and_the_short_last_batch(numbered):
    assert Echo().predict(numbered(), verbose=0).ravel().tolist() == list(range(SAMPLES))


def test_a_list_of_inputs_and_sample_weights_reach_the_model(make_dataset):
    def load(i):
        return [np.float32([3 * i]), np.float32([i])], 0.0, float(i == 5)

    inputs = [keras.Input((1,)), keras.Input((1,))]
    model = keras.Model(inputs, inputs[0] - inputs[1])
    model.compile(loss="mae", weighted_metrics=["mae"])
    _, error = model.evaluate(make_dataset(range(6), load, batch_size=4), verbose=0)
    assert error == pytest.approx(3 * 5 - 5)


def test_the_item_and_the_traceback_of_an_error_survive_fit(make_dataset):
    def decode_header(path):
        if path == "cats/09.jpg":
            raise OSError("truncated file")
        return np.float32([0])

    paths = [f"cats/{i:02}.jpg" for i in range(20)]
    dataset = make_dataset(paths, lambda path: (decode_header(path), 0), batch_size=4)
    model = Echo()
    with pytest.raises(tf.errors.OpError) as caught:
        model.fit(dataset, verbose=0)
    for text in ("SampleError", "cats/09.jpg", "OSError: truncated file", "in decode_header"):
        assert text in str(caught.value)
    assert model.trained_on() == [0] * 8  # Not steps(): Keras 3.12 counts the one that fails.


def test_a_short_epoch_after_set_status_does_not_shorten_later_ones(numbered):
    dataset = numbered()
    dataset.loader.set_status({"batch_idx": 9, "data_ids": list(range(SAMPLES))})
    model = Echo()
    with warnings.catch_warnings():
        if tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16):
            warnings.filterwarnings("ignore", "Your input ran out")  # Said of any short epoch.
        model.fit(dataset, epochs=3, verbose=0)
    assert model.trained_on() == list(range(9 * BATCH_SIZE, 3 * SAMPLES))


@pytest.mark.parametrize(("width", "samples"), [(1, 46), (50_000, 98)], ids=["small", "in runs"])
def test_mirrored_strategy_gets_every_epoch_whole(run_forked, width, samples):
    result = run_forked(
        """
        import json, sys
        import keras, numpy as np, tensorflow as tf
        import tfmpload

        (cpu,) = tf.config.list_physical_devices("CPU")
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)

        width, samples = map(int, sys.argv[1:])

        def load(i):
            epoch = tfmpload.sample_info().epoch
            return np.full(width, i, np.float32), np.float32([100 * epoch + i])

        def label(y_true, y_pred):
            return y_true

        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            last = keras.layers.Lambda(lambda rows: rows[:, -1:])
            echo = keras.layers.Dense(1, kernel_initializer="ones")
            model = keras.Sequential([keras.Input((width,)), last, echo])
            model.compile(keras.optimizers.SGD(0.0), "mae", metrics=[label])

        dataset = tfmpload.make_dataset(range(samples), load, batch_size=4, num_workers=2)
        history = model.fit(dataset, epochs=3, verbose=0)
        report = {
            "mean labels": history.history["label"],
            "steps": int(model.optimizer.iterations.numpy()),
            "predictions": model.predict(dataset, verbose=0).ravel().tolist(),
        }
        print(json.dumps(report))
        """,
        width,
        samples,
    )
    assert json.loads(result.stdout) == {
        "mean labels": pytest.approx([100 * epoch + (samples - 1) / 2 for epoch in range(3)]),
        "steps": 3 * -(-samples // 4),
        "predictions": list(range(samples)),
    }
