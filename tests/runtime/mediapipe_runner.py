"""Runs under the Python that has MediaPipe.

Usage: mediapipe_runner.py describe NETWORK, to add an image classifier's metadata to the file, or
mediapipe_runner.py classify NETWORK PIXELS.npy SCORES.npy, to run it in MediaPipe Tasks.
"""

import sys
from pathlib import Path

import mediapipe
import numpy as np
from mediapipe.tasks.python import vision
from mediapipe.tasks.python.metadata.metadata_writers import image_classifier, metadata_writer


def describe(path: Path) -> None:
    labels = metadata_writer.Labels().add([str(label) for label in range(8)])
    writer = image_classifier.MetadataWriter.create(bytearray(path.read_bytes()), [127.5], [127.5], labels)
    path.write_bytes(writer.populate()[0])


def classify(path: Path, pixels: Path, scores: Path) -> None:
    rows = []
    with vision.ImageClassifier.create_from_model_path(str(path)) as task:
        for picture in np.load(pixels):
            result = task.classify(mediapipe.Image(mediapipe.ImageFormat.SRGB, np.ascontiguousarray(picture)))
            categories = sorted(result.classifications[0].categories, key=lambda category: category.category_name)
            rows.append([category.score for category in categories])
    np.save(scores, np.array(rows))


if __name__ == "__main__":
    paths = [Path(argument) for argument in sys.argv[2:]]
    if sys.argv[1] == "describe":
        describe(*paths)
    else:
        classify(*paths)
