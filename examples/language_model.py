"""Train a small language model on two mixed corpora. Stop it at any time, and run it again.

    python examples/language_model.py run --kill-at 70   # It dies in the second epoch.
    python examples/language_model.py run                # It goes on from the last checkpoint.

The corpora are Python's own manual and source code, or else two folders of UTF-8 text files.
"""

import argparse
import hashlib
import os
import signal
import sysconfig
from pathlib import Path

import numpy as np

import tfmpload

CONTEXT = 64
END = 256  # The token after each paragraph. The others are bytes.


def paragraphs(lines):
    paragraph = []
    for line in lines:
        if line.strip():
            paragraph.append(line.rstrip())
        elif paragraph:
            yield "\n".join(paragraph)
            paragraph = []
    if paragraph:
        yield "\n".join(paragraph)


def read_file(path):
    with open(path, encoding="utf-8-sig") as lines:
        yield from paragraphs(lines)


def read_manual():
    from pydoc_data.topics import topics

    for text in topics.values():
        yield from paragraphs(text.splitlines())


def tokenize(paragraph):
    return np.array([*paragraph.encode(), END], np.int32)


def shift(batch):
    """Each token predicts the next one of its own paragraph."""
    tokens, segments = batch["tokens"], batch["segment_ids"]
    is_target = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
    return tokens[:, :-1], tokens[:, 1:], is_target


def train(corpora, folder, kill_at):
    import keras

    keras.utils.set_random_seed(0)
    dataset = tfmpload.make_dataset(
        tfmpload.Mix(corpora, [0.7, 0.3]),
        tokenize,
        collate=tfmpload.Pack(CONTEXT + 1),
        batch_size=16,
        shuffle=True,
        seed=0,
    )
    model = keras.Sequential(
        [
            keras.Input((CONTEXT,), dtype="int32"),
            keras.layers.Embedding(END + 1, 16),
            keras.layers.Conv1D(64, 4, padding="causal", activation="relu"),
            keras.layers.Dropout(0.1),
            keras.layers.Dense(END + 1),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.01), loss)

    def die(batch, logs):
        if int(model.optimizer.iterations) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    callbacks = [
        tfmpload.CheckpointCallback(folder, dataset, every_steps=20),
        keras.callbacks.LambdaCallback(on_train_batch_end=die),
    ]
    options = {"steps_per_epoch": 50, "epochs": 3, "shuffle": False, "verbose": 2}
    history = model.fit(dataset.map(shift), callbacks=callbacks, **options)
    weights = hashlib.sha256(b"".join(each.tobytes() for each in model.get_weights()))
    print(f"Loss: {history.history['loss'][-1]:.3f}, weights: {weights.hexdigest()[:16]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the checkpoints")
    parser.add_argument("--data", type=Path, nargs=2, metavar="DIR", help="two folders of *.txt")
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="die there, to try a resume")
    arguments = parser.parse_args()
    code = sorted(Path(sysconfig.get_path("stdlib"), "asyncio").glob("*.py"))
    corpora = [read_manual, tfmpload.Stream(code, read_file)]
    for number, folder in enumerate(arguments.data or ()):
        if not (files := sorted(folder.glob("[!.]*.[tT][xX][tT]"))):
            parser.error(f"There are no .txt files in {folder}.")
        corpora[number] = tfmpload.Stream(files, read_file)
    train(corpora, arguments.folder, arguments.kill_at)


if __name__ == "__main__":
    main()
