"""Train the example network on Fashion-MNIST, and write it and its samples beside this file.

Needs torch, onnx, numpy and pillow, and the four idx files of the data set. Takes about two minutes on one core.
"""

import argparse
import gzip
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

HERE = Path(__file__).parent
EPOCHS = 4
BATCH = 128
CALIBRATION_SAMPLES = 128
EVALUATION_SAMPLES = 256
PICTURES = 12
MANIFEST_PASSES = 8

Bytes = NDArray[np.uint8]


def read_split(folder: Path, split: str) -> tuple[Bytes, Bytes]:
    """Images as N x 1 x 28 x 28, and their labels."""

    def read(kind: str, header: int) -> Bytes:
        packed = (folder / f"{split}-{kind}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(packed), np.uint8, offset=header).copy()

    return read("images-idx3", 16).reshape(-1, 1, 28, 28), read("labels-idx1", 8)


def convolution(inputs: int, outputs: int, size: int, groups: int = 1, relu: bool = True) -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv=nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups, bias=False),
        norm=nn.BatchNorm2d(outputs),
    )
    if relu:
        layers["relu"] = nn.ReLU()
    return nn.Sequential(layers)


class Classifier(nn.Module):
    """Takes pixels from 0 to 255, which the first batch norm brings to scale, and gives ten logits."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = convolution(1, 16, 3)
        self.widen = convolution(16, 32, 3)
        self.depthwise = convolution(32, 32, 3, groups=32)
        self.pointwise = convolution(32, 32, 1, relu=False)
        self.features = convolution(32, 64, 3)
        self.dense = nn.Linear(64, 10)

    def forward(self, images: Tensor) -> Tensor:
        x = self.widen(nn.functional.max_pool2d(self.stem(images), 2))
        x = torch.relu(x + self.pointwise(self.depthwise(x)))
        x = self.features(nn.functional.max_pool2d(x, 2))
        logits: Tensor = self.dense(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))
        # The loss wants logits; the exported network gives probabilities.
        return logits if self.training else logits.softmax(1)


def train(images: Bytes, labels: Bytes) -> Classifier:
    network = Classifier().to(memory_format=torch.channels_last)
    pixels, classes = torch.from_numpy(images), torch.from_numpy(labels).long()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=EPOCHS * -(-len(images) // BATCH))
    for epoch in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(BATCH):
            loss = nn.functional.cross_entropy(network(pixels[batch].float()), classes[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}", flush=True)
    return network.to(memory_format=torch.contiguous_format).eval()


def top1(network: Classifier, images: Bytes, labels: Bytes) -> float:
    with torch.no_grad():
        scores = torch.cat([network(batch.float()) for batch in torch.from_numpy(images).split(BATCH)])
    return float(np.mean(scores.argmax(1).numpy() == labels))


def export(network: Classifier) -> None:
    """Batch norms stay unfolded, so that the optimize stage has them to fold."""
    torch.onnx.export(
        network,
        (torch.zeros(1, 1, 28, 28),),
        HERE / "fashion.onnx",
        dynamo=False,
        opset_version=17,
        do_constant_folding=False,
        input_names=["images"],
        output_names=["probabilities"],
        dynamic_axes={"images": {0: "batch"}, "probabilities": {0: "batch"}},
    )


def write_arrays(name: str, images: Bytes, labels: Bytes, count: int) -> None:
    np.savez_compressed(HERE / name, images=images[:count], labels=labels[:count].astype(np.int64))


def write_pictures(images: Bytes) -> None:
    (HERE / "pictures").mkdir(exist_ok=True)
    for index, image in enumerate(images[:PICTURES]):
        Image.fromarray(image[0]).save(HERE / "pictures" / f"{index:02}.png", optimize=True)


def write_manifest(images: Bytes) -> None:
    """ArmnnQuantizer's format: rows of pass id, input binding id and a file of numbers as text."""
    (HERE / "tensors").mkdir(exist_ok=True)
    for index, image in enumerate(images[:MANIFEST_PASSES]):
        (HERE / "tensors" / f"{index}.txt").write_text(" ".join(map(str, image.flat)) + "\n")
    (HERE / "passes.csv").write_text("".join(f"{index}, 0, tensors/{index}.txt\n" for index in range(MANIFEST_PASSES)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", default=Path("/usr/share/datasets/fashion-mnist"))
    folder = parser.parse_args().data
    training, test = read_split(folder, "train"), read_split(folder, "t10k")
    write_arrays("calibration.npz", *training, CALIBRATION_SAMPLES)
    write_arrays("evaluation.npz", *test, EVALUATION_SAMPLES)
    write_pictures(training[0])
    write_manifest(training[0])

    torch.manual_seed(0)
    torch.set_num_threads(1)
    network = train(*training)
    export(network)
    print(f"top-1 on the test split: {top1(network, *test):.2%}")


if __name__ == "__main__":
    main()
