"""Train on texts of very different lengths from JSONL shards, in batches of similar length.

Each line of DIR/*.jsonl is a record: {"text": "a fine film", "label": "good"}
"""

import argparse
import codecs
import json
import re
import tempfile
import unicodedata
import zlib
from collections import Counter
from pathlib import Path

import numpy as np

import tfmpload

VOCABULARY = 4096


def make_shards(folder):
    """Write reviews that are mostly short, and in which one word gives the verdict."""
    random = np.random.default_rng(0)
    filler = ["the", "film", "plot", "was", "and", "cast", "a", "very", "ending", "music"]
    verdicts = {"good": ["fine", "moving", "superb"], "bad": ["dull", "flat", "tedious"]}
    for shard in range(4):
        with (folder / f"{shard}.jsonl").open("w") as file:
            for label in random.choice(list(verdicts), 200):
                words = [*random.choice(filler, int(random.lognormal(2.5, 1)))]
                words.insert(random.integers(len(words) + 1), random.choice(verdicts[label]))
                print(json.dumps({"text": " ".join(words), "label": label}), file=file)
    return folder


def parse(line):
    """Return a line's tokens and class. Words are hashed to 1 and up, since 0 is the padding."""
    record = json.loads(line.decode("utf-8-sig"))
    if not isinstance(record, dict) or not isinstance(record.get("text"), str):
        raise ValueError('the record has no string as its "text"')
    label = record.get("label")
    if not isinstance(label, (str, int)) or not (label := str(label).strip()):
        raise ValueError('the record has no name or whole number as its "label"')
    words = re.findall(r"\w+", unicodedata.normalize("NFKC", record["text"]).casefold()) or [""]
    return np.array([1 + zlib.crc32(w.encode()) % (VOCABULARY - 1) for w in words], np.int32), label


def read_index(folder):
    """Return the path, byte offset, length and class of each record. No text stays in memory."""
    index = []
    for path in sorted(p for p in folder.glob("[!.]*") if p.suffix.lower() == ".jsonl"):
        with path.open("rb") as file:
            offset = 0
            for number, line in enumerate(file, 1):
                if line.removeprefix(codecs.BOM_UTF8).strip():
                    try:
                        tokens, label = parse(line)
                    except ValueError as error:
                        fault = error.msg if isinstance(error, json.JSONDecodeError) else error
                        raise ValueError(
                            f"{path}, line {number}: {fault}. Save it as UTF-8, with one "
                            'record like {"text": "...", "label": "..."} on each line.'
                        ) from None
                    index.append((str(path), offset, len(tokens), label))
                offset += len(line)
    if not index:
        raise ValueError(f"There are no records in {folder / '*.jsonl'}.")
    return index


def load(item):
    path, offset, label = item
    with open(path, "rb") as file:
        file.seek(offset)
        return parse(file.readline())[0], label


def bucketed(index, class_names):
    return tfmpload.make_dataset(
        [(path, offset, class_names.index(label)) for path, offset, _, label in index],
        load,
        batch_size=32,
        sampler=tfmpload.Buckets([length for _, _, length, _ in index]),
        collate=tfmpload.Pad(multiple_of=4),
    )


def train(index):
    import keras  # Only now: a mistake in a shard should not wait for TensorFlow to load.

    keras.utils.set_random_seed(0)
    class_names = sorted({label for *_, label in index})
    training = bucketed([entry for n, entry in enumerate(index) if n % 5], class_names)
    test = bucketed(index[::5], class_names)
    print("Tokens:", training.element_spec[0].shape)

    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            keras.layers.Embedding(VOCABULARY, 16),
            keras.layers.GlobalMaxPooling1D(),
            keras.layers.Dense(len(class_names), activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["acc"])
    model.fit(training, epochs=3, shuffle=False, verbose=2)  # The sampler decides the order.
    print(f"Test accuracy: {model.evaluate(test, verbose=0)[1]:.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help="default: shards made on the spot")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            index = read_index(parser.parse_args().data or make_shards(Path(scratch)))
        except (OSError, ValueError) as error:
            parser.error(str(error))
        _, _, lengths, labels = zip(*index, strict=True)
        print(f"Texts of {min(lengths)} to {max(lengths)} words:", dict(Counter(labels)))
        train(index)


if __name__ == "__main__":
    main()
