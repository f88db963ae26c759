"""test_libraries.py runs these in an environment that has KerasHub, and the Keras that it needs."""

import functools
import itertools
import sys

import keras
import keras_hub
import numpy as np
import pytest

import tfmpload

pytestmark = pytest.mark.filterwarnings("error:Your input ran out")

WORDS = ["good", "bad", "film", "plot"]
TEXTS = [" ".join(words) for words in itertools.product(WORDS[:2], WORDS[2:], WORDS[:3])]
ROWS = [(text, int(text.startswith("good"))) for text in TEXTS]
WEIGHTED = {"class_weight": {0: 1.0, 1: 2.0}}


def bert_parts(layers):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    backbone = keras_hub.models.BertBackbone(
        len(vocabulary), layers, 1, 4, 4, max_sequence_length=6
    )
    return backbone, keras_hub.models.BertTokenizer(vocabulary)


def classifier():
    backbone, tokenizer = bert_parts(1)
    preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, 6)
    return keras_hub.models.BertTextClassifier(backbone, 2, preprocessor), ROWS


def language_model():
    letters = ["<|endoftext|>", "Ġ", "go", *sorted(set("".join(WORDS)))]
    tokenizer = keras_hub.models.GPT2Tokenizer({text: n for n, text in enumerate(letters)}, ["g o"])
    backbone = keras_hub.models.GPT2Backbone(len(letters), 0, 1, 4, 4, max_sequence_length=16)
    preprocessor = keras_hub.models.GPT2CausalLMPreprocessor(tokenizer, 16)
    return keras_hub.models.GPT2CausalLM(backbone, preprocessor), TEXTS


def masked_model():
    backbone, tokenizer = bert_parts(0)
    options = {"mask_selection_rate": 0.5, "mask_selection_length": 3}
    preprocessor = keras_hub.models.BertMaskedLMPreprocessor(tokenizer, 6, **options)
    return keras_hub.models.BertMaskedLM(backbone, preprocessor), TEXTS


@functools.cache
def built(make):
    """Compiling takes far longer than these tests, so they share each task."""
    task, source = make()
    task.compile(keras.optimizers.SGD(0.1, momentum=0.9), jit_compile=False)
    task.optimizer.build(task.trainable_variables)
    start = [(each, each.numpy()) for each in task.variables + task.optimizer.variables]
    return task, source, task.preprocessor, start


def job(make, place, **options):
    task, source, preprocessor, start = built(make)
    for variable, value in start:
        variable.assign(value)

    def load(row):
        return preprocessor(*row) if isinstance(row, tuple) else preprocessor(row)

    task.preprocessor = None if place == "in_load" else preprocessor
    options = {"batch_size": 4, "seed": 0, "num_workers": 0, **options}
    return task, tfmpload.for_keras(source, load if place == "in_load" else None, **options)


class Crash(Exception):
    pass


def fit(make, place, folder, crash_at=None, workers=0, **options):
    def crash(batch, logs):
        if next(steps) == crash_at:
            raise Crash

    task, data = job(make, place, shuffle=True, num_workers=workers)
    steps, crasher = itertools.count(), keras.callbacks.LambdaCallback(on_train_batch_begin=crash)
    saver = tfmpload.CheckpointCallback(folder, data, every_steps=1)
    with data.loader:
        callbacks = [crasher, tfmpload.Monitor(data), saver]
        history = task.fit(data, epochs=2, callbacks=callbacks, verbose=0, **options)
    assert "input_wait" in history.history
    return int(task.optimizer.iterations), [each.tobytes() for each in task.get_weights()]


@pytest.mark.parametrize(
    ("make", "place", "options"),
    [
        (classifier, "own", WEIGHTED),
        (classifier, "in_load", WEIGHTED),
        (language_model, "own", {"steps_per_epoch": 4}),
        (language_model, "in_load", {}),
    ],
)
def test_a_task_resumes_to_the_same_bits(tmp_path, make, place, options):
    expected = fit(
        make, place, tmp_path / "unbroken", workers=int(make is language_model), **options
    )
    assert expected[0] == 2 * options.get("steps_per_epoch", 3)
    with pytest.raises(Crash):
        fit(make, place, tmp_path / "broken", 4, **options)
    assert fit(make, place, tmp_path / "broken", **options) == expected


def test_a_classifier_with_its_own_preprocessor_evaluates_and_predicts():
    task, data = job(classifier, "own")
    logits = np.concatenate([task.predict_on_batch(TEXTS[n : n + 4]) for n in (0, 4, 8)])
    assert np.allclose(task.predict(data, verbose=0), logits, atol=1e-6)
    loss = keras.losses.SparseCategoricalCrossentropy(True)(
        np.array(ROWS)[:, 1].astype(int), logits
    )
    assert task.evaluate(data, verbose=0)[0] == pytest.approx(float(loss), abs=1e-5)
    training = job(classifier, "own")[1]
    history = task.fit(training, validation_data=data, epochs=2, verbose=0, **WEIGHTED)
    assert len(history.history["val_loss"]) == 2 and data.loader.epoch == 4


def test_a_preprocessors_random_masks_are_resumed_or_announced(tmp_path, caplog):
    with pytest.raises(Crash):
        fit(masked_model, "own", tmp_path / "broken", 4)
    if sys.modules.get("tensorflow"):
        assert "random ops in the dataset's map" in caplog.text
    else:
        resumed = fit(masked_model, "own", tmp_path / "broken")
        assert resumed == fit(masked_model, "own", tmp_path / "unbroken")
