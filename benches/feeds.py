"""The user's images, sentences and arrays as a network's inputs, one sample at a time."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from catalog import CROP, MEAN, RESIZE, STD, TEXT_NETWORKS, TOKENS, reads_text, tokenizer_of
from numpy.typing import NDArray
from PIL import Image
from tokenizers import Padding, Tokenizer, Truncation

Feed = dict[str, NDArray[Any]]
Labelled = tuple[Feed, int | None]


def read(network: Path, source: Path) -> Iterator[Labelled]:
    if source.suffix == ".npy":
        return (({"x": np.array(sample[None])}, None) for sample in np.load(source, mmap_mode="r"))
    return sentences(network, source) if reads_text(network) else images(source)


def table(path: Path, **dialect: Any) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, **dialect))


def images(folder: Path) -> Iterator[Labelled]:
    """Labels come from the CSV file that is named as the folder, if there is one."""
    listing = folder.parent / f"{folder.name}.csv"
    labels = {row["file"]: int(row["label"]) for row in table(listing)} if listing.exists() else {}
    mean, deviation = np.array([MEAN, STD], np.float32)
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.suffix.lower() not in (".jpg", ".jpeg", ".png", ".bmp", ".webp"):
            continue
        picture = Image.open(path).convert("RGB")
        width, height = (round(side * RESIZE / min(picture.size)) for side in picture.size)
        x, y = (width - CROP) // 2, (height - CROP) // 2
        centre = picture.resize((width, height), Image.Resampling.BICUBIC).crop((x, y, x + CROP, y + CROP))
        normalized = (np.asarray(centre, np.float32) / 255 - mean) / deviation
        yield {"input": np.moveaxis(normalized, 2, 0)[None].copy()}, labels.get(path.name)


def sentences(network: Path, source: Path) -> Iterator[Labelled]:
    settings = Tokenizer.from_file(tokenizer_of(network))
    settings.padding, settings.truncation = Padding(length=TOKENS), Truncation(TOKENS)
    tokenizer = settings.compile()
    for row in table(source, delimiter="\t", quoting=csv.QUOTE_NONE):
        tokens = tokenizer.encode(row["text"])
        inputs = {"input_ids": tokens.ids, "attention_mask": tokens.attention_mask, "token_type_ids": tokens.type_ids}
        # Known by name, because reading the network for its inputs would add to a peer's time.
        if network.stem in TEXT_NETWORKS.keys() - {"minilm"}:
            del inputs["token_type_ids"]
        feed = {name: np.array([numbers], np.int64) for name, numbers in inputs.items()}
        yield feed, int(row["label"]) if "label" in row else None
