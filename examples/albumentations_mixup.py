"""Train with albumentations and mixup, stop halfway, and resume to the very same weights.

Neither needs any seeding: the generators inside the `Compose` belong to the sample, and the one
that mixup holds belongs to the batch.
"""

import os
import tempfile

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # Or each import asks for a newer version.

import albumentations
import keras
import numpy as np
from sklearn.datasets import load_digits

import tfmpload

EPOCHS = 10

digits = load_digits()
images = (digits.images[..., None] / 16).astype("float32")
targets = np.eye(10, dtype="float32")[digits.target]

augment = albumentations.Compose(
    [albumentations.Affine(rotate=(-10, 10)), albumentations.RandomBrightnessContrast()]
)
mixer = np.random.default_rng()


def load(item):
    image, target = item
    return augment(image=image)["image"], target


def mixup(samples):
    share, partners = np.float32(mixer.beta(0.2, 0.2)), mixer.permutation(len(samples))
    columns = map(np.stack, zip(*samples, strict=True))
    return tuple(share * column + (1 - share) * column[partners] for column in columns)


def train(folder, num_workers, stop_at_step=None):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input(images.shape[1:]),
            keras.layers.Flatten(),
            keras.layers.Dense(128, "relu"),
            keras.layers.Dense(10, "softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.005), "categorical_crossentropy", metrics=["accuracy"])

    def stop(step, logs):  # Stands in for a job that is preempted.
        model.stop_training = int(model.optimizer.iterations) == stop_at_step

    dataset = tfmpload.make_dataset(
        (images[300:], targets[300:]),
        load,
        collate=mixup,
        batch_size=64,
        shuffle=True,
        num_workers=num_workers,
    )
    callbacks = [
        keras.callbacks.LambdaCallback(on_train_batch_end=stop),
        tfmpload.CheckpointCallback(folder, dataset),
    ]
    model.fit(dataset, epochs=EPOCHS, shuffle=False, verbose=0, callbacks=callbacks)
    return model


def main():
    with tempfile.TemporaryDirectory() as folder:
        whole = train(f"{folder}/whole", num_workers=2)
        train(f"{folder}/stopped", num_workers=0, stop_at_step=100)
        resumed = train(f"{folder}/stopped", num_workers=1)

    pairs = zip(whole.get_weights(), resumed.get_weights(), strict=True)
    print(f"The same weights: {all(a.tobytes() == b.tobytes() for a, b in pairs)}")
    _, accuracy = resumed.evaluate(images[:300], targets[:300], verbose=0)
    print(f"Test accuracy: {accuracy:.4f}")


if __name__ == "__main__":
    main()
