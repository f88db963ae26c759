"""CheckpointCallback and dataset.trackable within one process."""

import os
import shutil
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from models import At, Crash, Recorder
from support import FIXTURES
from training import compiled_model, noisy_dataset, values

import tfmpload
from tfmpload import CheckpointCallback, StatusError
from tfmpload.adapters.keras import internals
from tfmpload.adapters.keras.checkpoint.folders import folder_at
from tfmpload.adapters.keras.checkpoint.store import Store
from tfmpload.adapters.origin import origin

FIXTURE = FIXTURES / "checkpoint-format-1.npz"


def numbers(length=10, batch_size=3, seed=0, **options):
    return tfmpload.make_dataset(
        range(length), batch_size=batch_size, shuffle=True, seed=seed, num_workers=0, **options
    )


def stream(epochs):
    loader = numbers().loader
    return [item for _ in range(epochs) for batch in loader for item in batch.tolist()]


def fit(model, dataset, *callbacks, **options):
    return model.fit(dataset, callbacks=list(callbacks), verbose=0, shuffle=False, **options)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(autouse=True)
def sigterms():
    """The SIGTERMs that have reached a handler of the user's own."""
    received = []
    previous = signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    yield received
    signal.signal(signal.SIGTERM, previous)


@pytest.fixture
def script(tmp_path):
    """Runs a whole script, which makes all its objects anew, and gives its model."""

    def run(*callbacks, dataset=None, then=lambda dataset: dataset, saves=None, **options):
        model, dataset = Recorder(), numbers() if dataset is None else dataset
        checkpoint = CheckpointCallback(tmp_path, dataset, **(saves or {"every_steps": 1}))
        try:
            fit(model, then(dataset), checkpoint, *callbacks, **options)
        except Crash:
            assert any(isinstance(each, At) for each in callbacks)
        return model

    return run


def test_a_finished_run_trains_nothing_more_and_more_epochs_go_on(script):
    first, again, longer = script(epochs=2), script(epochs=2), script(epochs=3)
    assert (again.seen, values(again)) == ([], values(first))
    assert again.history.history == first.history.history
    assert first.seen + longer.seen == stream(3)
    assert longer.history.epoch == [0, 1, 2]
    assert script(epochs=1).seen == []


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize(
    ("then", "options"),
    [
        (lambda dataset: dataset.map(abs, num_parallel_calls=2).prefetch(9), {}),
        (lambda dataset: dataset.repeat().prefetch(9), {"steps_per_epoch": 3}),
        (lambda dataset: dataset.repeat(3), {"steps_per_epoch": 4}),
        (lambda dataset: dataset, {"steps_per_epoch": 4}),
        (lambda dataset: dataset, {"steps_per_epoch": 3}),
        (lambda dataset: dataset, {"initial_epoch": 1}),
    ],
)
def test_a_crash_at_each_step_repeats_and_skips_nothing(script, then, options):
    unbroken = Recorder()
    history = fit(unbroken, then(numbers()), epochs=3, **options)
    runs = [script(At(1), then=then, epochs=3, **options)]
    while len(runs[-1].history.epoch) < len(history.epoch):
        runs.append(script(At(1), then=then, epochs=3, **options))
    assert [item for run in runs for item in run.seen] == unbroken.seen
    assert (runs[-1].history.epoch, runs[-1].history.history) == (history.epoch, history.history)


def test_a_run_resumes_with_another_batch_size(script):
    first = script(At(1), epochs=2)
    assert first.seen + script(dataset=numbers(batch_size=2), epochs=2).seen == stream(2)


def test_a_later_initial_epoch_wins_over_the_checkpoints(script):
    script(epochs=1)
    assert script(epochs=5, initial_epoch=4).history.epoch == [0, 4]


def test_a_status_set_before_the_first_run_is_where_it_starts(script):
    dataset = numbers()
    dataset.loader.get_batch()
    dataset.loader.set_status(dataset.loader.get_status())
    first = script(At(1), dataset=dataset, epochs=2)
    assert first.seen + script(epochs=2).seen == stream(2)[3:]


def test_bad_samples_are_counted_up_to_the_trained_step_only(script, tmp_path):
    bad = stream(1)[::3]
    dataset = numbers(load=lambda item: item // (item not in bad), on_error="drop")
    script(At(2), dataset=dataset, then=lambda dataset: dataset.prefetch(4))
    assert Store(folder_at(tmp_path), 1).newest()[1]["loaders"]["training"]["bad_samples"] == 2


def test_a_second_fit_goes_on_and_keeps_what_the_script_changed_in_between(tmp_path):
    model, dataset = Recorder(), numbers()
    checkpoint = CheckpointCallback(tmp_path, dataset.loader)
    fit(model, dataset, checkpoint, epochs=1)
    model.optimizer.learning_rate = 0.25
    assert fit(model, dataset, checkpoint, epochs=2).epoch == [0, 1]
    assert (model.seen, float(model.optimizer.learning_rate)) == (stream(2), 0.25)
    assert fit(model, dataset, epochs=1).epoch == [0]


def test_fit_called_again_after_an_exception_goes_back_to_the_checkpoint(tmp_path, script):
    model, dataset = Recorder(), numbers()
    checkpoint = CheckpointCallback(tmp_path / "retried", dataset, every_steps=2)
    with pytest.raises(Crash):
        fit(model, dataset, checkpoint, At(3), epochs=2)
    fit(model, dataset, checkpoint, epochs=2)
    assert values(model) == values(script(epochs=2))


def test_an_epoch_that_a_callback_cut_short_is_finished_by_the_next_run(script):
    stopper = At(5, lambda: setattr(stopper.model, "stop_training", True))
    first = script(stopper, epochs=3, saves={"every_steps": None})
    second = script(epochs=3)
    assert (first.seen + second.seen, second.history.epoch) == (stream(3), [0, 1, 2])


def test_more_patience_lets_a_run_that_stopped_early_go_on(script):
    def stopping(patience):
        return keras.callbacks.EarlyStopping("mix", 1e9, patience, mode="min")

    assert script(stopping(1), epochs=9).history.epoch == [0, 1]
    assert script(stopping(1), epochs=20).seen == []
    assert script(stopping(3), epochs=9).history.epoch == [0, 1, 2, 3]


def test_a_callback_with_a_state_dict_is_resumed_too(script):
    class Steps(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.batches = []

        def on_train_batch_end(self, batch, logs=None):
            self.batches.append(batch)

        def state_dict(self):
            return {"batches": self.batches}

        def load_state_dict(self, state):
            self.batches = state["batches"]

    script(Steps(), At(6), epochs=2)
    script(steps := Steps(), epochs=2)
    assert steps.batches == [0, 1, 2, 3] * 2


@pytest.mark.parametrize(
    ("saves", "steps"),
    [
        ({"every_steps": 3}, [3, 4, 6, 8]),
        ({"every_seconds": 1e-9}, [1, 2, 3, 4, 4, 5, 6, 7, 8, 8]),
        ({"every_seconds": None}, [4, 8]),
    ],
)
def test_saves_come_when_asked_for_and_at_each_epochs_end(script, tmp_path, saves, steps):
    script(epochs=2, saves={**saves, "keep": 99})
    found = []
    while newest := Store(folder_at(tmp_path), 1).newest():
        found.insert(0, newest[1]["total_steps"])
        (tmp_path / newest[0]).unlink()
    assert found == steps


def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(script, tmp_path):
    script(At(3))
    max(tmp_path.iterdir()).write_bytes(b"half")
    with pytest.warns(UserWarning, match="damaged"):
        assert script().seen == stream(1)[6:]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="It stands in for a full disk.")
def test_a_full_disk_leaves_the_old_checkpoints_whole_and_training_goes_on(script, tmp_path):
    script(At(3))
    before = files(tmp_path)
    (tmp_path / "checkpoint.partial").symlink_to("/dev/full")
    with pytest.warns(UserWarning, match="No space left"):
        assert script(saves={"every_steps": None}).seen == stream(1)[9:]
    assert files(tmp_path) == before


def test_a_handler_of_the_users_own_gets_sigterm_after_the_save(script, tmp_path):
    saved = []

    def handler(number, frame):
        saved.append(Store(folder_at(tmp_path), 1).newest()[1]["total_steps"])

    signal.signal(signal.SIGTERM, handler)
    senders = [At(step, lambda: signal.raise_signal(signal.SIGTERM)) for step in (1, 5)]
    script(*senders, epochs=2, saves={"every_steps": None})
    assert (saved, signal.getsignal(signal.SIGTERM)) == ([2, 6], handler)


def test_sigterm_is_not_held_back_after_fit_has_raised(script, sigterms):
    script(At(1))
    script(At(1))
    signal.raise_signal(signal.SIGTERM)
    assert sigterms == [signal.SIGTERM]


@pytest.mark.parametrize(
    ("then", "message"),
    [
        (lambda dataset: dataset.unbatch().batch(2).repeat(), "after Unbatch and Batch"),
        (lambda dataset: dataset.filter(lambda batch: batch[0] > 2), "after Filter"),
        (lambda dataset: dataset.shuffle(3), "after Shuffle"),
        (lambda dataset: dataset.cache(), "after Cache"),
        (lambda dataset: dataset.take(2), "after Take"),
        (lambda dataset: tf.data.Dataset.zip(dataset, dataset), "not that alone"),
        (lambda dataset: numbers(), "doesn't read the dataset"),
        (lambda dataset: np.arange(10), "doesn't read the dataset"),
    ],
)
def test_a_dataset_whose_steps_are_not_the_loaders_batches_is_refused(script, then, message):
    with pytest.raises(StatusError, match=message):
        script(then=then)


def test_a_checkpoint_of_another_stream_is_refused_and_nothing_is_deleted(script, tmp_path):
    script(At(2))
    before = files(tmp_path)
    with pytest.raises(StatusError, match=r"00002\.npz.* length is 10, and this loader's is 11"):
        script(dataset=numbers(11))
    assert files(tmp_path) == before


def test_a_checkpoint_of_another_model_is_refused_and_changes_nothing(tmp_path):
    shutil.copy(FIXTURE, tmp_path / "checkpoint-1.npz")
    model, dataset = compiled_model(width=5), noisy_dataset(14, 0, 0)
    before = files(tmp_path), dataset.loader.get_status(), model.get_weights()[0].tolist()
    with pytest.raises(StatusError, match=r"another model.*kernel \(6, 8\).*kernel \(6, 5\)"):
        fit(model, dataset, CheckpointCallback(tmp_path, dataset), epochs=3)
    assert (files(tmp_path), dataset.loader.get_status(), model.get_weights()[0].tolist()) == before


def test_format_1_is_still_read(tmp_path):
    """The fixture is this script's checkpoint after two steps of its second epoch."""
    shutil.copy(FIXTURE, tmp_path / "checkpoint-1.npz")
    model, dataset = compiled_model(), noisy_dataset(14, 0, 0)
    model.run_eagerly = True
    kernels = []
    look = At(0, lambda: kernels.append(model.get_weights()[0]))
    history = fit(model, dataset, CheckpointCallback(tmp_path, dataset), look, epochs=2)
    with np.load(FIXTURE, allow_pickle=False) as arrays:
        assert np.array_equal(kernels[0], arrays["0"])
    assert (history.epoch, int(model.optimizer.iterations)) == ([0, 1], 8)
    assert history.history["loss"] == pytest.approx([2.284528, 1.881573], rel=1e-3)


@pytest.mark.parametrize("eagerly", [False, True])
def test_a_custom_train_step_with_two_optimizers_and_unseeded_draws_resumes(tmp_path, eagerly):
    class Rivals(keras.Model):
        def __init__(self):
            super().__init__()
            self.players = [keras.layers.Dense(1), keras.layers.Dense(1)]
            self.second_optimizer = keras.optimizers.RMSprop()
            self.compile("adam", run_eagerly=eagerly)

        def train_step(self, batch):
            optimizers = self.optimizer, self.second_optimizer
            for player, optimizer in zip(self.players, optimizers, strict=True):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_sum(player(batch[0] + keras.random.normal((6,))) ** 2)
                optimizer.apply(tape.gradient(loss, player.weights), player.weights)
            return {"last": loss}

    def run(folder, *callbacks):
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(0)
        model, dataset = Rivals(), noisy_dataset(14, 0, 0, drop_remainder=True)
        model.built = True
        checkpoint = CheckpointCallback(tmp_path / folder, dataset, every_steps=1)
        history = fit(model, dataset, checkpoint, *callbacks)
        return values(model), history.history

    with pytest.raises(Crash):
        run("broken", At(2))
    assert run("broken") == run("unbroken")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"directory": None}, TypeError, "must be a path"),
        ({"directory": Path("memory://run")}, ValueError, "as a str"),
        ({"dataset": []}, TypeError, "what make_dataset returned"),
        ({"dataset": np.ones(3)}, TypeError, "what make_dataset returned"),
        ({"every_steps": 0}, ValueError, "every_steps"),
        ({"every_seconds": "5"}, TypeError, "every_seconds"),
        ({"keep": 0}, ValueError, "keep"),
    ],
)
def test_wrong_arguments_raise_at_once(change, error, message):
    with pytest.raises(error, match=message):
        CheckpointCallback(**{"directory": "run", "dataset": numbers(), **change})


def test_a_folder_that_cannot_be_written_fails_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    model, dataset = Recorder(), numbers()
    with pytest.raises(NotADirectoryError):
        fit(model, dataset, CheckpointCallback(tmp_path / "file" / "run", dataset))
    assert model.seen == []


def test_a_second_callback_that_resumes_is_refused(script, tmp_path):
    with pytest.raises(ValueError, match="Remove the other BackupAndRestore"):
        script(keras.callbacks.BackupAndRestore(tmp_path / "backup"))


def test_outside_fit_the_callback_points_to_the_trackable(tmp_path):
    with pytest.raises(tfmpload.Error, match=r"dataset\.trackable"):
        CheckpointCallback(tmp_path, numbers()).on_train_begin()


def test_the_private_names_of_keras_are_as_the_callback_expects():
    """If this fails after an upgrade of Keras or TensorFlow, mend adapters/keras/internals.py."""
    keras.backend.clear_session(free_memory=False)
    assert internals.global_seed() is None
    keras.random.normal(())
    assert internals.global_seed() is internals.global_seed(create=True)

    class Probe(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            call = internals.Fit()
            assert {"_initial_epoch", "_get_metrics_result_or_logs"} <= set(dir(call.model))
            assert {"_current_iterator", "data_adapter"} <= set(vars(call._epochs()))
            assert "_async_train" in vars(call._list)
            call.begin_at(1)
            call.filter_steps(lambda steps: (step for step in steps if step[0] >= 2))

    model = Recorder()
    assert (fit(model, numbers(), Probe(), epochs=2).epoch, model.seen) == ([1], stream(1)[:6])

    distributed = tf.distribute.OneDeviceStrategy("CPU").experimental_distribute_dataset
    dataset = numbers()
    chain = dataset.map(abs).apply(tf.data.experimental.assert_cardinality(4)).repeat(2)
    chain = chain.with_options(tf.data.Options()).prefetch(1)
    assert origin(distributed(chain)) == (dataset.loader, 8 / len(dataset.loader), [])


@pytest.mark.parametrize("kind", internals.CALLBACK_STATE, ids=lambda kind: kind.__name__)
def test_a_keras_callback_changes_only_the_attributes_that_are_saved(tmp_path, kind):
    watching = {"monitor": "loss", "mode": "min"}
    options = {
        "EarlyStopping": {**watching, "restore_best_weights": True},
        "ReduceLROnPlateau": watching,
        "ModelCheckpoint": {**watching, "filepath": tmp_path / "best.keras", "save_freq": 2},
        "SwapEMAWeights": {"swap_on_epoch": True},
        "TensorBoard": {"log_dir": tmp_path},
    }
    callback = kind(**options.get(kind.__name__, {}))
    before = dict(vars(callback))
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(use_ema=True), "mse", run_eagerly=True)
    fit(model, np.ones((2, 1)), callback, y=np.ones(2), epochs=2)
    changed = {name for name, value in vars(callback).items() if value is not before.get(name)}
    set_by_each_fit = {"params", "_model", "monitor_op", "min_delta", "_current_epoch"}
    set_by_each_fit |= {"_log_write_dir", "_train_dir", "_val_dir", "_writers", "_called_in_fit"}
    set_by_each_fit |= {"_should_write_train_graph", "_summary_module", "_file_writer"}
    assert changed - set_by_each_fit <= set(internals.CALLBACK_STATE[kind]) <= set(vars(callback))


def manager_of(dataset, folder):
    return tf.train.CheckpointManager(tf.train.Checkpoint(data=dataset.trackable), folder, 2)


def items(batches):
    return [item for batch in batches for item in batch.numpy().tolist()]


@pytest.mark.parametrize("prefetches", [False, True])
def test_a_checkpoint_manager_resumes_a_custom_loop_after_any_batch(tmp_path, prefetches):
    dataset, seen = numbers(), []
    batches = dataset.map(abs).prefetch(9)
    manager = manager_of(dataset, tmp_path)
    for _ in range(2):
        for batch in dataset.trackable.follow(batches) if prefetches else dataset:
            seen += items([batch])
            manager.save()
            resumed = numbers(seed=None)
            manager_of(resumed, tmp_path).restore_or_initialize()
            assert seen + items(resumed) == stream(len(seen) // 10 + 1)


def test_after_a_break_out_of_follow_the_loader_stands_behind_the_last_batch():
    dataset, seen = numbers(), []
    for steps in (3, 6):
        for taken, batch in enumerate(dataset.trackable.follow(dataset.repeat().prefetch(9)), 1):
            seen += items([batch])
            if taken == 3:
                break
        assert dataset.loader.global_step == steps
    assert seen + items(dataset) == stream(2)


def test_a_checkpoint_of_another_stream_is_refused_by_the_trackable(tmp_path):
    manager_of(numbers(), tmp_path).save()
    with pytest.raises(StatusError, match="its seed is 0, and this loader's is 1"):
        manager_of(numbers(seed=1), tmp_path).restore_or_initialize()
