"""Streams under tf.data and Keras, within one process."""

import gc
import itertools
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from models import At, Crash, Recorder

import tfmpload
from tfmpload import CheckpointCallback, Mix, Pack, Stream

pytestmark = pytest.mark.filterwarnings("error:Your input ran out of data")

FIT = {"verbose": 0, "shuffle": False}


def growing():
    """10 items in the first epoch, 20 in the second, and so on."""
    return range(10 * tfmpload.sample_info().epoch + 10)


def test_the_cardinality_is_unknown_infinite_or_the_length(make_dataset):
    sources = [growing, Stream([3], range, endless=True), Mix([growing], length=7)]
    datasets = [make_dataset(source, batch_size=2, num_workers=0) for source in sources]
    assert [int(each.cardinality()) for each in datasets] == [-2, -1, 4]
    assert [len(list(each.take(9))) for each in datasets] == [5, 9, 4]


def test_a_short_first_epoch_cuts_off_no_later_one(make_dataset):
    dataset, model = make_dataset(growing, batch_size=2, num_workers=1), Recorder()
    dataset.loader.get_batch()
    dataset.loader.set_status(dataset.loader.get_status())
    history = model.fit(dataset.map(abs), epochs=3, callbacks=[tfmpload.Monitor(dataset)], **FIT)
    assert model.seen == [*range(2, 10), *range(20), *range(30)]
    assert all(0 <= wait <= 1 for wait in history.history["input_wait"])


@pytest.mark.parametrize(
    ("source", "options", "steps"),
    [
        (growing, {}, None),
        (Mix([growing, range(7)], length=11), {}, None),
        (Mix([growing, range(7)]), {}, 4),
        (growing, {"load": lambda n: [n] * (n % 4), "collate": Pack(3, split=False)}, None),
    ],
    ids=["finite", "mix", "endless", "packed"],
)
def test_fit_resumes_after_any_step(make_dataset, tmp_path, source, options, steps):
    def run(folder, *callbacks):
        dataset = make_dataset(source, batch_size=3, shuffle=True, seed=0, num_workers=0, **options)
        data = dataset.map(lambda batch: batch["tokens"][:, 0]) if options else dataset
        callbacks = [*callbacks, CheckpointCallback(tmp_path / folder, dataset, every_steps=1)]
        model.fit(data.prefetch(2), epochs=2, steps_per_epoch=steps, callbacks=callbacks, **FIT)

    model = Recorder()
    run("unbroken")
    expected, model = (model.seen, float(model.mix)), Recorder()
    for crashes in itertools.count():
        try:
            run("broken", At(1))
            break
        except Crash:
            assert crashes < 20
    assert (model.seen, float(model.mix)) == expected and crashes >= 5


def test_evaluate_and_predict_take_every_item_in_order(make_dataset):
    def generate():
        return ((np.float32([n]), np.float32([0])) for n in range(11))

    model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    model.compile(loss="mae")
    dataset = make_dataset(generate, batch_size=4, num_workers=1)
    assert model.predict(dataset, verbose=0).ravel().tolist() == list(range(11))
    assert model.evaluate(dataset, verbose=0) == pytest.approx(5)


def test_trackable_saves_the_place_in_a_packed_stream(make_dataset, tmp_path):
    def made():
        spec = dict.fromkeys(
            ("tokens", "segment_ids", "positions"), tf.TensorSpec([None, 5], "int32")
        )
        options = {"collate": Pack(5), "output_signature": spec, "num_workers": 0}
        return make_dataset(lambda: range(30), lambda n: [n] * 3, batch_size=2, **options)

    dataset, resumed = made(), made()
    batches = dataset.trackable.follow(dataset.prefetch(4))
    assert len(list(itertools.islice(batches, 4))) == 4
    path = tf.train.Checkpoint(data=dataset.trackable).write(tmp_path / "place")
    tf.train.Checkpoint(data=resumed.trackable).read(path)
    rest = [batch["tokens"].numpy().tolist() for batch in resumed]
    assert rest == [batch["tokens"].numpy().tolist() for batch in batches]
    assert rest[0][0] == [13, 13, 14, 14, 14]


def test_a_tfrecord_dataset_with_a_python_load(make_dataset, tmp_path):
    with tf.io.TFRecordWriter(path := str(tmp_path / "a.tfrecord")) as writer:
        for number in range(5000):
            writer.write(b"%d" % number)
    dataset = make_dataset(tf.data.TFRecordDataset(path), int, batch_size=100, shuffle=True)
    begun = list(dataset.take(45).as_numpy_iterator())
    dataset.loader.set_status(dataset.loader.get_status())
    assert sorted(np.concatenate([*begun, *dataset.as_numpy_iterator()])) == list(range(5000))


def test_a_pydataset_without_end(make_dataset):
    class Endless(keras.utils.PyDataset):
        num_batches = None

        def __getitem__(self, index):
            return np.array([index, -index])

    dataset, model = make_dataset(Endless(), batch_size=None, num_workers=1), Recorder()
    model.fit(dataset, epochs=2, steps_per_epoch=2, **FIT)
    assert model.seen == [0, 0, 1, -1, 2, -2, 3, -3] and dataset.loader.global_step == 4
    with pytest.raises(TypeError, match="no len"):
        len(dataset.loader)


def test_collections_on_the_loaders_threads_harm_no_other_thread(make_dataset):
    dataset = make_dataset(lambda: itertools.count(), batch_size=64, num_workers=1)
    batches, interval, thresholds = (
        iter(dataset.prefetch(999)),
        sys.getswitchinterval(),
        gc.get_threshold(),
    )
    next(batches)
    sys.setswitchinterval(1e-6)
    gc.set_threshold(20, 10**6)
    try:
        for _ in range(150):
            assert all(len(tuple(n for n in range(30))) == 30 for _ in range(50))
            next(batches)
    finally:
        sys.setswitchinterval(interval)
        gc.set_threshold(*thresholds)
