"""None stands for an optional input, and never hides a failed read."""

import numpy as np
import pytest

from tfmpload import Pad, Ragged, SampleError

COLLATES = [None, Pad(), Ragged(varies=False)]


def optional(item):
    return {"a": np.full(2, item), "b": None}, item, None


def mostly_unread(item):
    return {"image": None if item % 4 else np.full(2, item), "label": item}


@pytest.mark.parametrize("collate", COLLATES)
def test_a_part_that_is_none_in_every_sample_is_none_in_the_batch(make_loader, collate):
    batches = list(make_loader(range(40), optional, batch_size=4, collate=collate))
    assert all(inputs["b"] is None and weights is None for inputs, _, weights in batches)
    assert np.concatenate([each[0]["a"][:, 0] for each in batches]).tolist() == list(range(40))


@pytest.mark.parametrize("collate", COLLATES)
def test_a_part_that_is_none_only_in_some_is_an_error(make_loader, collate):
    with pytest.raises(SampleError, match="None"):
        list(make_loader(range(8), mostly_unread, batch_size=4, collate=collate, num_workers=0))


@pytest.mark.parametrize("collate", COLLATES)
@pytest.mark.parametrize("size", [1, 2, 4])
def test_on_error_drops_the_samples_with_none_even_if_they_are_most(make_loader, collate, size):
    options = {"batch_size": size, "collate": collate, "on_error": "drop", "num_workers": 0}
    batches = make_loader(range(1, 13), mostly_unread, **options)
    assert np.concatenate([each["label"] for each in batches]).tolist() == [4, 8, 12]


@pytest.mark.parametrize("sample", [None, (None, 1), {"image": None}])
def test_the_inputs_cannot_all_be_none(make_loader, sample):
    with pytest.raises(SampleError, match="has None as"):
        make_loader(range(4), lambda _: sample, batch_size=2, num_workers=0).get_batch()
