"""Train a KerasHub text classifier on any backend. Stop it at any time, and run it again.

    pip install "keras<3.16" "tokenizers<1" "keras-hub[grain]"
    python examples/keras_hub_classifier.py run
    python examples/keras_hub_classifier.py run --preset bert_tiny_en_uncased

It learns whether a line is from Python's manual or from its source code. Without a preset, it
trains a tiny BERT from scratch.
"""

import argparse
import re
import sysconfig
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import keras
import keras_hub
import numpy as np

import tfmpload

LENGTH = 24


def labelled_lines():
    files = sorted(Path(sysconfig.get_path("stdlib"), "encodings").glob("utf*.py"))
    files += sorted(Path(sysconfig.get_path("stdlib"), "asyncio").glob("*.py"))
    texts = ["\n".join(topics.values()), "\n".join(file.read_text("utf-8") for file in files)]
    labels = {
        line.strip(): label
        for label, text in enumerate(texts)
        for line in text.splitlines()
        if len(line.strip()) > 30
    }
    rows = list(labels.items())
    return [rows[index] for index in np.random.default_rng(0).permutation(len(rows))[:2400]]


def from_scratch(rows):
    counts = Counter(word for text, _ in rows for word in re.findall(r"[^\W_]+|\S", text))
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *dict(counts.most_common(500))]
    tokenizer = keras_hub.models.BertTokenizer(vocabulary)
    return keras_hub.models.BertTextClassifier(
        keras_hub.models.BertBackbone(len(vocabulary), 1, 2, 16, 32, max_sequence_length=LENGTH),
        num_classes=2,
        preprocessor=keras_hub.models.BertTextClassifierPreprocessor(tokenizer, LENGTH),
    )


def drop_words(row):
    """Runs in the workers. The task's own preprocessor then turns the text into tokens."""
    text, label = row
    return " ".join(word for word in text.split() if tfmpload.rng().random() > 0.1), label


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the checkpoints")
    parser.add_argument("--preset", help="a pretrained model to fine-tune")
    arguments = parser.parse_args()

    keras.utils.set_random_seed(0)
    rows = labelled_lines()
    training = tfmpload.for_keras(rows[400:], drop_words, batch_size=32, shuffle=True)
    validation = tfmpload.for_keras(rows[:400], batch_size=100)
    if arguments.preset:
        task = keras_hub.models.TextClassifier.from_preset(arguments.preset, num_classes=2)
        task.preprocessor.sequence_length = LENGTH
    else:
        task = from_scratch(rows[400:])
        task.compile(keras.optimizers.Adam(0.005))
    callbacks = [
        tfmpload.Monitor(training),
        tfmpload.CheckpointCallback(arguments.folder, training),
    ]
    task.fit(training, epochs=2, callbacks=callbacks, verbose=2)
    print(f"Test accuracy: {task.evaluate(validation, verbose=0)[1]:.3f}")


if __name__ == "__main__":
    main()
