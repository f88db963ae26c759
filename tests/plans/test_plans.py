"""Nothing between a plan and the consumer looks inside a position, or needs a length."""

import numpy as np
import pytest

from tfmpload.chunks.job import BatchJob
from tfmpload.chunks.options import LoadOptions
from tfmpload.chunks.prefetch import Prefetcher
from tfmpload.cursor.passes import Bookmark, Consumer
from tfmpload.cursor.pipeline import Pipeline, Stages
from tfmpload.cursor.port import Port
from tfmpload.cursor.status.fields import Place
from tfmpload.executor.failure import ErrorPolicy
from tfmpload.executor.protocol import WorkerOptions
from tfmpload.plans.plan import Plan, Span


class Token:
    """A position that can only be compared for equality."""

    def __init__(self, epoch, batch):
        self._secret = epoch, batch

    def __eq__(self, other):
        return self._secret == other._secret


class Lengthening(Plan):
    """Epoch n has 50 + n batches, which it tells nobody."""

    seed, batch_size, start = 0, 2, Token(0, 0)

    def span(self, position, most):
        epoch, batch = position._secret
        count = max(1, min(most, 49 + epoch - batch))
        indices = np.arange(2 * batch, 2 * (batch + count))
        return Span(position, epoch, count, 2, indices, 2 * batch, 2, batch == 49 + epoch)

    def advance(self, position, batches):
        epoch, batch = position._secret
        batch += batches
        while batch >= 50 + epoch:
            epoch, batch = epoch + 1, batch - 50 - epoch
        return Token(epoch, batch)

    def epoch_of(self, position):
        return position._secret[0]

    def batch_idx(self, position):
        return position._secret[1]

    def next_epoch(self, position):
        return Token(position._secret[0] + 1, 0)

    def towards(self, position, step, now):
        return self, self.advance(self.start, step)

    def whole_epoch(self, position, policy):
        return self, Token(position._secret[0], 0)

    def stand_in(self, span, row, bad):
        return 0


def load(item):
    return item + 0 // (item - 41)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_plan_without_a_length_is_read_mended_and_resumed(num_workers):
    options, policy = LoadOptions(range(1000), load), ErrorPolicy(on_error="replace")
    workers = WorkerOptions(num_workers)
    prefetcher = Prefetcher(BatchJob(options, policy), workers, 2)
    stages = Stages(Lengthening(), prefetcher, prefetcher, codec=None)
    reader = Pipeline(stages, options, policy, workers, same_each_epoch=False)

    def one_epoch():
        return [item for batch in Port(reader).batches() for item in batch.tolist()]

    try:
        reader.cursor.open(Consumer(repeats=True))
        lagging = Bookmark(reader.cursor.current)
        for length in (100, 102, 104):
            assert one_epoch() == [0 if item == 41 else item for item in range(length)]
        lagging.advance(50 + 30)
        assert lagging.place == Place(reader.plan, Token(1, 30), 1)
        reader.cursor.seek(lagging.place)
        assert one_epoch() == list(range(60, 102))
        assert [error.epoch for error in reader.cursor.bad_samples.errors] == [0, 1, 2]
    finally:
        reader.close()
