"""Finding the step that went wrong, and going on without its sample.

test_backends.py runs this file on the other backends.
"""

import keras
import numpy as np
import pytest
from support import one_hot

from tfmpload import Stream, for_keras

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
