"""Detect squares, of which an image has any number. Their boxes stay ragged up to the loss."""

import dataclasses

import numpy as np

import tfmpload

SIZE, CELL = 32, 8
GRID = SIZE // CELL


@dataclasses.dataclass
class Scene:
    image: np.ndarray
    boxes: np.ndarray  # Top, left, bottom and right of each. Its shape is (0, 4) for none.


def load(_):
    random = tfmpload.rng()
    image = random.normal(0, 0.2, (SIZE, SIZE, 1)).astype(np.float32)
    boxes = []
    for cell in random.choice(GRID * GRID, random.integers(5), replace=False):
        top, left = CELL * np.array(divmod(cell, GRID)) + random.integers(4, size=2)
        side = random.integers(3, 6)
        image[top : top + side, left : left + side] += 1
        boxes.append([top, left, top + side, left + side])
    return Scene(image, np.array(boxes, np.float32).reshape(-1, 4))


def main():
    import keras  # Only here: the workers need no TensorFlow.
    import tensorflow as tf

    def occupied(boxes):
        """Return for each image and cell whether the centre of a box lies in it."""
        centres = (boxes.values[:, :2] + boxes.values[:, 2:]) / 2
        row, column = tf.unstack(tf.cast(centres // CELL, tf.int32), axis=1)
        cells = boxes.with_values(tf.one_hot(row * GRID + column, GRID * GRID))
        return tf.reduce_sum(cells, axis=1)

    class Detector(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return tf.reduce_mean(keras.losses.binary_crossentropy(occupied(y), y_pred))

    def scenes(count, seed):
        options = {"batch_size": 32, "collate": tfmpload.Ragged(), "seed": seed}
        dataset = tfmpload.make_dataset(range(count), load, **options)
        return dataset.map(lambda scene: (scene["image"], scene["boxes"]))

    keras.utils.set_random_seed(0)
    training, test = scenes(1024, seed=0), scenes(256, seed=1)
    print("Boxes:", type(training.element_spec[1]).__name__, training.element_spec[1].shape)
    layers = keras.layers
    model = Detector(
        [
            keras.Input((SIZE, SIZE, 1)),
            layers.Conv2D(8, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(CELL),
            layers.Dense(1, activation="sigmoid"),
            layers.Flatten(),
        ]
    )
    model.compile(keras.optimizers.Adam(0.03), jit_compile=False)
    model.fit(training, epochs=4, shuffle=False, verbose=2)
    right = [np.all((model(images) > 0.5) == (occupied(boxes) > 0), 1) for images, boxes in test]
    print(f"Test accuracy: {np.concatenate(right).mean():.4f}")  # Images with every cell right.


if __name__ == "__main__":
    main()
