"""Random streams, mixes and packs. Run as a script, it writes the fixture of the golden ones.

That fixture holds what the release gives. Never write it again with a later version.
"""

import gzip
import hashlib
import json
import logging
import random
from pathlib import Path

import numpy as np

import tfmpload

FIXTURE = Path(__file__).parent / "fixtures" / "streams-golden.json.gz"
KINDS = ["stream", "endless", "mix", "pack"]
GOLDEN_SEEDS = range(75)

_PART, _SOURCE = 1000, 100_000  # An item is a number, whose digits tell where it is from.


class Seekable:
    """A part that a resume can enter in the middle."""

    def __init__(self, items):
        self.items, self.place = list(items), 0

    def __iter__(self):
        while self.place < len(self.items):
            self.place += 1
            yield self.items[self.place - 1]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def stream(draw, first, *, endless, shards, has_faults):
    count = shards * draw.choice([1, 2, 3, 5, 11])
    lengths = [
        draw.choice([0, 1, 7, draw.randint(2, 30), draw.randint(2, 90)]) for _ in range(count)
    ]
    lengths = [max(length, 2) for length in lengths] if shards > 1 or count < 3 else [5, *lengths]
    style = draw.choice(["plain", "plain", "draws", "seeks"])
    broken = {n: draw.randint(1, 9) for n in range(1, count) if has_faults and draw.random() < 0.15}

    def items(part):
        for number in range(lengths[part]):
            if broken.get(part) == number:
                raise OSError(f"part {part} is cut short")
            if style != "draws" or number < 2 or np.random.randint(4):
                yield first + part * _PART + number

    def read(part):
        return Seekable(items(part)) if style == "seeks" and part not in broken else items(part)

    interleave, window = shards * draw.choice([1, 2, 3, 8]), draw.choice([1, 4, 16, 50, 200])
    parts = list(range(len(lengths)))
    return tfmpload.Stream(parts, read, interleave=interleave, window=window, endless=endless)


def mix(draw, *, endless, shards, has_faults):
    def member(number):
        first = number * _SOURCE
        if draw.random() < 0.5 or (endless and not number):
            own = shards if endless else 1
            return stream(draw, first, endless=False, shards=own, has_faults=has_faults)
        return range(first, first + draw.choice([3, 10, draw.randint(3, 150)]))

    sources = [member(number) for number in range(draw.randint(1, 4))]
    weights = [draw.choice([1, 2, 0.3, 7.5, 0 if n else 1]) for n in range(len(sources))]
    is_sized = not any(isinstance(each, tfmpload.Stream) for each in sources)
    length = None if endless or (is_sized and draw.random() < 0.5) else draw.randint(20, 200)
    return tfmpload.Mix(sources, draw.choice([None, weights]), length=length)


def scenario(draw, kind):
    """The arguments of a loader with random sizes and faults, and whether its epochs end."""
    is_mix = kind == "mix" or (kind == "pack" and draw.random() < 0.3)
    endless = kind == "endless" or (kind != "stream" and draw.random() < 0.4)
    shards = draw.choice([1, 1, 2, 3]) if endless or kind != "pack" else 1
    every = draw.choice([0, 0, 11, 47])  # One in so many items is bad.
    on_error = draw.choice(["raise", "drop", "drop", "replace", "replace"])
    shape = {"endless": endless, "has_faults": bool(every) and (endless or shards == 1)}
    if is_mix:
        source = mix(draw, shards=shards, **shape)
    elif kind == "pack" and not endless and draw.random() < 0.4:
        source = range(draw.randint(30, 300))
    else:
        source = stream(draw, 0, shards=shards if endless else 1, **shape)

    def values(item):
        """NumPy promises the raw bits of a bit generator, but not its distributions."""
        if every and item % every == 5:
            raise ValueError(f"item {item} is bad")
        info, raw = tfmpload.sample_info(), int(tfmpload.rng().bit_generator.random_raw()) >> 1
        where = [*np.resize(info.index, 2).tolist(), info.epoch, info.source or 0]
        return np.array([item, raw, np.random.randint(2**31), random.getrandbits(32), *where], "i8")

    options = {
        "source": source,
        "load": values,
        "batch_size": draw.choice([1, 2, 3, 8, 13]),
        "shuffle": draw.random() < 0.75,
        "seed": draw.randrange(1000),
        "shard": (draw.randrange(shards), shards),
        "drop_remainder": on_error != "drop" and draw.random() < 0.2,
        "same_each_epoch": not endless and draw.random() < 0.15,
        "on_error": on_error,
        "max_errors": 10_000,
    }
    if kind == "pack":
        length, split, is_dict = draw.choice([8, 16, 50]), draw.random() < 0.5, draw.random() < 0.3
        longest = 2 * length if split else length + bool(every)

        def tokens(item):
            row = np.resize(values(item), 1 + item * item % 101 % longest)
            return {"ids": row, "mask": row % 2 == 0} if is_dict else row

        options |= {"load": tokens, "collate": tfmpload.Pack(length, split=split, value=is_dict)}
        options["batch_size"] = draw.choice([1, 2, 3])
    elif draw.random() < 0.15:
        options["collate"] = lambda rows: (np.stack(rows), np.int64(np.random.randint(2**31)))
    return options, not endless


def golden_case(kind, seed):
    """A function that makes the loader, and how many batches to get. None is for whole passes."""
    draw = random.Random(f"{kind} {seed}")
    options, ends = scenario(draw, kind)
    count = None if ends and draw.random() < 0.5 else draw.choice([20, 60])
    return lambda **more: tfmpload.Loader(**{**options, "num_workers": 0, **more}), count


def read(loader, count):
    """What a consumer sees, up to the first error, and the status after each batch."""
    seen, statuses = [], []

    def note(batch):
        leaves = dict(enumerate(batch)) if isinstance(batch, tuple) else batch
        leaves = sorted(leaves.items()) if isinstance(leaves, dict) else [(0, leaves)]
        seen.append([(key, leaf.dtype.name, leaf.tolist()) for key, leaf in leaves])
        statuses.append(json.loads(json.dumps(loader.get_status())))

    try:
        for _ in range(count or 2):
            for batch in loader if count is None else [loader.get_batch()]:
                note(batch)
            seen.append("end" if count is None else loader.epoch)
    except tfmpload.SampleError as error:
        if "would leave it empty" not in str(error):  # Only the release stops there.
            seen.append(["error", error.index, error.epoch])
    except tfmpload.Error:  # As when `drop_remainder` leaves no batch.
        seen.append("refused")
    return seen, statuses


def digest(seen):
    return [len(seen), hashlib.sha256(json.dumps(seen).encode()).hexdigest()[:12]]


def agrees(seen, stored):
    """As far as the release has got."""
    return digest(seen[: stored[0]]) == stored


def has_all_of(status, stored):
    """But for where a seek leads and a reader's digest, which decide no item."""

    def without_marks(status):
        sources = json.loads(json.dumps(status["sources"]))
        for source in sources:
            source.pop("reader", None)
            for lane in source["lanes"].values() if source["parts"] else ():
                del lane[3]
        return status | {"sources": sources, "states": None}

    return without_marks(status) | without_marks(stored) == without_marks(status)


def resumed(make, status, batch_size):
    loader = make(**({"batch_size": batch_size} if batch_size else {}))
    loader.set_status(status)
    return read(loader, 8)[0]


def recorded(kind, seed):
    make, count = golden_case(kind, seed)
    seen, statuses = read(make(), count)
    draw, resumes = random.Random(seed), []
    for batch_size in (None, None, 1) if statuses else ():
        status = statuses[place := draw.randrange(len(statuses))]
        resumes.append([place, status, batch_size, digest(resumed(make, status, batch_size))])
    return {"digest": digest(seen), "resumes": resumes}


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    cases = {kind: [recorded(kind, seed) for seed in GOLDEN_SEEDS] for kind in KINDS}
    FIXTURE.write_bytes(gzip.compress(json.dumps(cases).encode(), mtime=0))
