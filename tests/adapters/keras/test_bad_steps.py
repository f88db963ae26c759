"""Finding the step that went wrong, and going on without its sample.

test_backends.py runs this file on the other backends.
"""

import math
import re

import keras
import numpy as np
import pytest
from support import one_hot

import tfmpload
from tfmpload import CheckpointCallback, Monitor, Stream, for_keras

pytestmark = pytest.mark.filterwarnings("error:Your input ran out")


def counting_model(**options):
    """Each weight goes up by 1 whenever its sample is trained on."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((64,)), dense])
    loss = keras.losses.MeanAbsoluteError(reduction="sum")
    model.compile(keras.optimizers.SGD(1.0), lambda y, out: loss(y * 1000, out), **options)
    return model


def counts_in(model):
    return model.get_weights()[0].ravel().round().astype(int).tolist()


@pytest.mark.parametrize(
    ("source", "excluded", "options"),
    [
        (range(64), [1, 8, 9, 10, 11, 40], {}),
        (Stream([64], range), [(0, n) for n in (1, 8, 9, 10, 11, 40)], {}),
        (range(64), [1, 8, 9, 10, 11, 40], {"steps_per_epoch": 15}),
    ],
)
def test_exclude_from_a_callback_takes_back_what_was_read_ahead(
    make_loader, source, excluded, options
):
    data, model = for_keras(make_loader(source, one_hot, batch_size=4)), counting_model()
    loader, seen = data.loader, []

    def after_step(batch, logs):
        if len(seen) < 4:
            seen.append(loader.batch_at(loader.global_step - 1).batch[0].argmax(1).tolist())
        if len(seen) == 2:
            loader.exclude(excluded)

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=after_step)
    model.fit(data, epochs=2, callbacks=[callback], verbose=0, **options)
    expected = np.full(64, 2)
    expected[[1, 8, 9, 10, 11, 40]] = [1, 0, 0, 0, 0, 0]
    assert counts_in(model) == expected.tolist()
    assert seen == [list(range(first, first + 4)) for first in (0, 4, 12, 16)]
    assert int(model.optimizer.iterations) == 30


def test_predict_gives_no_row_for_an_excluded_sample_and_refuses_a_stand_in(make_loader):
    short, full = (
        make_loader(range(8), one_hot, batch_size=4, drop_remainder=flag, num_workers=0)
        for flag in (False, True)
    )
    short.exclude([2])
    full.exclude([2])
    assert len(counting_model().predict(for_keras(short), verbose=0)) == 7
    with pytest.raises(ValueError, match="excluded sample another"):
        counting_model().predict(for_keras(full), verbose=0)


def regression(kind=keras.Sequential, **options):
    keras.utils.set_random_seed(0)
    model = kind([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-4), "mse", **options)
    return model


class Killed(Exception):
    pass


@pytest.mark.parametrize(("shard", "workers"), [(None, (0, 0, 0)), ((1, 2), (2, 1, 0))])
def test_a_file_makes_the_loss_nan_and_one_line_gets_the_run_past_it(
    make_loader, tmp_path, caplog, shard, workers
):
    paths = [str(tmp_path / f"{number}.npy") for number in range(48)]
    options = {"batch_size": 4, "shuffle": True, "seed": 0, "shard": shard}
    [_, bad, *_] = make_loader(range(48), **options, num_workers=0).batch_at(4).indices
    for number, path in enumerate(paths):
        np.save(path, np.float32([number / 48, np.nan if number == bad else 1]))

    def script(workers, excluded=(), killed_after=None):
        def load(path):
            return np.load(path) + np.float32(tfmpload.rng().normal(size=2)), np.float32([1])

        def after_step(batch, logs):
            if data.loader.global_step == killed_after:
                raise Killed

        data, model = (
            for_keras(make_loader(paths, load, **options, num_workers=workers)),
            regression(),
        )
        data.loader.exclude(excluded)
        monitor, saver = Monitor(data), CheckpointCallback(tmp_path / "run", data, every_steps=3)
        killer = keras.callbacks.LambdaCallback(on_train_batch_end=after_step)
        model.fit(data, epochs=3, callbacks=[monitor, saver, killer], verbose=0)
        return data.loader, model, monitor

    loader, model, monitor = script(workers[0])
    step, loss = monitor.spikes[0]
    assert step == 4 and math.isnan(loss)
    assert re.search(
        f"The loss of step 4 is nan. Its samples are .* {bad} .*{bad}.npy", caplog.text
    )
    found = loader.batch_at(step)
    [row] = np.flatnonzero(np.isnan(found.batch[0]).any(1))
    assert (found.indices[row], found.items[row]) == (bad, paths[bad])

    with pytest.raises(Killed):
        script(workers[1], [bad], killed_after=10)
    assert re.search(r"Resuming from \S+ epoch 0, after 3 of its steps.\n", caplog.text)
    loader, model, monitor = script(workers[2])  # The checkpoint has the exclusion.
    assert int(model.optimizer.iterations) == 3 * len(loader) and not monitor.spikes
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    assert loader.batch_at(4).indices == [index for index in found.indices if index != bad]


class OwnStep(keras.Sequential):
    """It logs each step's loss, and no mean."""

    def train_step(self, *arguments):
        result = super().train_step(*arguments)
        logs = result[0] if isinstance(result, tuple) else result
        logs["loss"] = keras.ops.mean(keras.ops.square(arguments[-1][1]))
        return result


@pytest.mark.parametrize(
    ("kind", "at_once"), [(keras.Sequential, 1), (keras.Sequential, 4), (OwnStep, 1)]
)
def test_a_spike_has_its_steps_own_loss_and_short_batches_raise_no_alarm(
    make_loader, caplog, kind, at_once
):
    def load(item):
        is_odd = (item, tfmpload.sample_info().epoch) == (8 * 60, 1)
        return np.zeros(2, np.float32), np.float32([40 if is_odd else tfmpload.rng().normal()])

    data = for_keras(make_loader(range(8 * 99 + 1), load, batch_size=8, seed=0, num_workers=0))
    data.loader.exclude(range(8 * 70, 8 * 70 + 7))
    monitor = Monitor(data)
    regression(kind, steps_per_execution=at_once).fit(
        data, epochs=2, callbacks=[monitor], verbose=0
    )
    labels = [data.loader.batch_at(160 + n).batch[1] for n in range(at_once)]
    assert monitor.spikes == [(160, pytest.approx(np.square(labels).mean(), rel=0.01))]
    assert "far above the recent ones. Its samples are 480, 481," in caplog.text
    pytest.importorskip("matplotlib")
    assert [text.get_text() for text in monitor.plot().axes[0].texts] == [" spike at step 160"]


def test_a_pydatasets_steps_come_again_though_its_hooks_follow_the_epochs_of_fit(make_loader):
    class Shuffling(keras.utils.PyDataset):
        def __init__(self):
            super().__init__()
            self.order = np.arange(16)

        def __len__(self):
            return 8

        def __getitem__(self, index):
            rows = self.order[2 * index : 2 * index + 2]
            return np.eye(64, dtype=np.float32)[rows], np.ones((2, 1), np.float32)

        def on_epoch_end(self):
            np.random.shuffle(self.order)

    data = for_keras(make_loader(Shuffling(), batch_size=None, num_workers=0))
    model = counting_model()
    model.fit(data, epochs=4, steps_per_epoch=3, verbose=0)
    again = sum(data.loader.batch_at(step).batch[0].sum(0) for step in range(12))
    assert again.tolist() == counts_in(model)
    assert "no fault found" in str(tfmpload.check(data))
