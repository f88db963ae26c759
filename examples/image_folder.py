"""Train on a folder with one subfolder of images for each class, decoded in worker processes."""

import argparse
import tempfile
from pathlib import Path

import cv2
import keras
import numpy as np
from PIL import Image, ImageDraw

import tfmpload

SIZE = 24
EXTENSIONS = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".webp")


def make_images(folder):
    """Draw circles and crosses, in pictures of many sizes."""
    random = np.random.default_rng(0)
    for shape in ("circle", "cross"):
        (folder / shape).mkdir()
        for number in range(100):
            image = Image.new("RGB", tuple(random.integers(40, 60, 2)))
            draw, colour = ImageDraw.Draw(image), tuple(random.integers(128, 256, 3))
            x, y = random.integers(4, 14, 2)
            if shape == "circle":
                draw.ellipse((x, y, x + 24, y + 24), outline=colour, width=3)
            else:
                draw.line((x, y, x + 24, y + 24), colour, width=3)
                draw.line((x + 24, y, x, y + 24), colour, width=3)
            image.save(folder / shape / f"{number}.jpg")
    return folder


def decode(item):
    """The upright picture's middle square, as RGB."""
    path, label = item
    image = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB)
    if image is None:
        raise ValueError("The file is damaged, or no picture.")
    side = min(image.shape[:2])
    top, left = ((size - side) // 2 for size in image.shape[:2])
    square = image[top : top + side, left : left + side]
    return cv2.resize(square, (SIZE, SIZE), interpolation=cv2.INTER_AREA), label


def flip(sample):
    image, label = sample
    return tfmpload.random_flip(image), label


def train(paths, labels, class_names):
    keras.utils.set_random_seed(0)
    paths, is_test = np.array(paths), np.arange(len(paths)) % 5 == 0
    decoded = tfmpload.Cached((paths[~is_test], labels[~is_test]), decode)  # Only once.
    training = tfmpload.make_dataset(decoded, flip, batch_size=16, shuffle=True)
    test = tfmpload.make_dataset((paths[is_test], labels[is_test]), decode, batch_size=64)

    model = keras.Sequential(
        [
            keras.Input((SIZE, SIZE, 3)),
            keras.layers.Rescaling(1 / 255),  # The workers send uint8, a quarter of the bytes.
            keras.layers.Conv2D(16, 5, activation="relu"),
            keras.layers.GlobalMaxPooling2D(),
            keras.layers.Dense(len(class_names), activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["acc"])
    model.fit(training, epochs=6, shuffle=False, verbose=2)  # The dataset does the shuffling.
    print(f"Test accuracy: {model.evaluate(test, verbose=0)[1]:.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="DIR", help="the folder (default: drawn shapes)")
    with tempfile.TemporaryDirectory() as scratch:
        folder = parser.parse_args().data or make_images(Path(scratch))
        try:
            paths, labels, class_names = tfmpload.class_folders(folder, extensions=EXTENSIONS)
        except ValueError as error:
            parser.error(str(error))
        print(f"{len(paths)} images of {', '.join(class_names)}")
        train(paths, labels, class_names)


if __name__ == "__main__":
    main()
