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
    assert inputs_of(running, 2) == expected[8:]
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
    assert inputs_of(loader, 2) == inputs_of(twin, 2)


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
        make_loader(Endless(), batch_size=None)
    loader = make_loader(Growing(), batch_size=None, num_workers=0)
    list(loader)
    with pytest.raises(tfmpload.Error, match="had 2 batches, and has 3 in epoch 1"):
        list(loader)
