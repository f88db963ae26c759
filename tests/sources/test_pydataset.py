"""An existing Keras `PyDataset` as the source."""

import os
import sys

import keras
import numpy as np
import pytest
from support import as_bytes

import tfmpload


def make_sequence(on_call=lambda name: None):
    class Shuffling(keras.utils.PyDataset):  # Defined here, it travels as a script's class does.
        def __init__(self):
            super().__init__()
            self.order = np.arange(12)
            self.begun = 0

        @property
        def num_batches(self):
            return 4

        def __getitem__(self, index):
            rows = self.order[3 * index : 3 * index + 3]
            facts = np.float32([self.begun, os.getpid(), "keras" in sys.modules])
            return rows[:, None].astype(np.float32) + np.random.rand(), facts

        def on_epoch_begin(self):
            on_call("begin")
            self.begun += 1

        def on_epoch_end(self):
            on_call("end")
            np.random.shuffle(self.order)

    return Shuffling()


def inputs_of(loader, epochs):
    return as_bytes(inputs for _ in range(epochs) for inputs, _ in loader)


def test_fit_runs_the_hooks_once_an_epoch_in_the_caller(make_dataset, log):
    sequence = make_sequence(lambda name: log.add(f"{name} {os.getpid()}"))
    dataset = make_dataset(sequence, batch_size=None)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mae")
    model.fit(dataset, epochs=3, verbose=0, shuffle=False)
    assert int(model.optimizer.iterations) == 12
    assert log.lines() == [f"begin {os.getpid()}", f"end {os.getpid()}"] * 3


def test_the_same_workers_see_each_epochs_state_without_importing_keras(make_loader):
    sequence = make_sequence()
    loader, pids = make_loader(sequence, batch_size=None, num_workers=1), set()
    for epoch in range(4):
        order = sequence.order.tolist()
        inputs, facts = map(np.array, zip(*loader, strict=True))
        assert inputs.astype(int).ravel().tolist() == order != sequence.order.tolist()
        assert facts[:, [0, 2]].tolist() == [[epoch + 1, False]] * 4
        pids.update(facts[:, 1])
    assert len(pids) == 1


def test_stream_is_the_same_for_any_workers_and_a_restore_replays_the_hooks(make_loader):
    def make(**options):
        return make_loader(make_sequence(), batch_size=None, **options)

    expected = inputs_of(make(seed=5, num_workers=0), 4)
    running = make(seed=5)
    head = [running.get_batch()[0] for _ in range(9)]
    assert as_bytes(head) == expected[:9]
    status = running.get_status()
    assert inputs_of(running, 1) == expected[12:]
    fresh = make()
    fresh.get_batch()  # Its hooks have now run under another seed.
    for loader in (fresh, running):
        loader.set_status(status)
        assert inputs_of(loader, 2) == expected[9:]


def test_an_exception_in_a_hook_surfaces_and_spoils_nothing(make_loader, tmp_path):
    def on_call(name):
        if name == "end" and not (tmp_path / "mended").exists():
            raise OSError("no index")

    loader = make_loader(make_sequence(on_call), batch_size=None, seed=5)
    with pytest.raises(OSError, match="no index"):
        list(loader)
    (tmp_path / "mended").touch()
    twin = make_loader(make_sequence(), batch_size=None, seed=5, num_workers=0)
    assert inputs_of(loader, 2) == inputs_of(twin, 3)[4:]


def test_what_a_pydataset_cant_be_is_refused(make_loader):
    class Growing(keras.utils.Sequence):
        size = 2

        def __len__(self):
            return self.size

        def __getitem__(self, index):
            return np.zeros(2)

        def on_epoch_end(self):
            self.size += 1

    class Endless(Growing):
        num_batches = None

    with pytest.raises(ValueError, match="batch_size=None"):
        make_loader(Growing(), batch_size=2)
    with pytest.raises(ValueError, match="endless"):
        make_loader(Endless(), batch_size=None, shuffle=True)
    loader = make_loader(Growing(), batch_size=None, num_workers=0)
    list(loader)
    with pytest.raises(tfmpload.Error, match="had 2 batches, and has 3 in epoch 1"):
        list(loader)


def level_model():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mae")  # The loss is then the target.
    return model


def make_levels(*, has_hooks):
    class Levels(keras.utils.PyDataset):
        level = 0.0

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return np.zeros((2, 1), "f"), np.full((2, 1), self.level, "f")

    class Hooked(Levels):
        def on_epoch_end(self):
            pass

    return Hooked() if has_hooks else Levels()


@pytest.mark.parametrize("has_hooks", [False, True])
@pytest.mark.parametrize("event", ["on_epoch_begin", "on_epoch_end"])
def test_a_callbacks_change_reaches_the_next_epoch(make_dataset, has_hooks, event):
    levels = make_levels(has_hooks=has_hooks)
    dataset = make_dataset(levels, batch_size=None)
    levels.level = 1.0
    steer = {event: lambda epoch, logs: setattr(levels, "level", levels.level + 1)}
    callbacks = [keras.callbacks.LambdaCallback(**steer)]
    history = level_model().fit(dataset, epochs=3, verbose=0, shuffle=False, callbacks=callbacks)
    assert history.history["loss"] == ([2, 3, 4] if event == "on_epoch_begin" else [1, 2, 3])


def test_a_pydataset_that_stays_the_same_is_sent_once(make_loader, log):
    options = {"batch_size": None, "num_workers": 1, "setup": lambda: log.add("setup")}
    loader = make_loader(make_levels(has_hooks=False), **options)
    assert [len(list(loader)) for _ in range(3)] == [4] * 3
    assert log.lines() == ["setup"]


@pytest.mark.parametrize("shuffle", [False, True])
def test_widths_may_change_where_keras_allows_it(make_dataset, shuffle):
    class Widths(keras.utils.PyDataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return np.ones((2, 4 + index, 3), "f"), np.ones(2, "f")

    dataset = make_dataset(Widths(), batch_size=None, shuffle=shuffle, seed=0)
    assert dataset.element_spec[0].shape.as_list() == [None, None, 3]
    assert sorted(inputs.shape[1] for inputs, _ in dataset) == [4, 5, 6, 7, 8, 9]


def test_a_generator_without_a_seed_in_a_hook_is_seeded_and_one_with_a_seed_goes_on(make_loader):
    def make(seed):
        class Own(keras.utils.PyDataset):
            generator, order = np.random.default_rng(seed), np.arange(12)

            def __len__(self):
                return 1

            def __getitem__(self, index):
                return self.order

            def on_epoch_end(self):
                self.order = self.generator.permutation(12)

        loader = make_loader(Own(), batch_size=None, seed=0, num_workers=0)
        return [loader.get_batch().tolist() for _ in range(3)][1:]

    first, second = make(None)
    assert first != second and make(None) == [first, second]
    twin = np.random.default_rng(4)
    assert make(4) == [twin.permutation(12).tolist() for _ in range(2)]


@pytest.mark.filterwarnings("ignore:The workers import TensorFlow")
@pytest.mark.parametrize("seed", [None, 1])
def test_the_iterators_of_an_image_data_generator(make_loader, caplog, seed):
    from tensorflow.keras.preprocessing.image import ImageDataGenerator

    def make(**options):
        images = np.ones((24, 4, 4, 1), "f") * np.arange(4)[:, None]
        generator = ImageDataGenerator(channel_shift_range=1.0)
        flow = generator.flow(images, np.arange(24), batch_size=4, seed=seed)
        return make_loader(flow, batch_size=None, seed=0, **options)

    alone = make(num_workers=0)
    first, status, second = list(alone), alone.get_status(), list(alone)
    orders = [np.concatenate([labels for _, labels in each]).tolist() for each in (first, second)]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(24))
    assert orders[0] != orders[1] != sorted(orders[1])
    assert len({images.tobytes() for images, _ in first + second}) == 12
    parallel = make(num_workers=1)
    assert as_bytes([*parallel, *parallel]) == as_bytes(first + second)
    parallel.set_status(status)
    assert as_bytes(parallel) == as_bytes(second)
    assert "tfmpload" not in {record.name for record in caplog.records}
