"""Get one public network as an ONNX file: fetch.py NAME FOLDER."""

import shutil
import sys
from pathlib import Path

import timm
import torch
import transformers
from catalog import CROP, IMAGE_NETWORKS, NETWORKS, tokenizer_of
from huggingface_hub import hf_hub_download


def export(module: torch.nn.Module, example: dict[str, torch.Tensor], free_axes: list[str], path: Path) -> None:
    axes = {name: dict(enumerate(free_axes)) for name in example} | {"logits": {0: "batch"}}
    torch.onnx.export(
        module.eval(),
        tuple(example.values()),
        path,
        input_names=list(example),
        output_names=["logits"],
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )


def fetch(name: str, folder: Path) -> None:
    source, path, unfinished = NETWORKS[name], folder / f"{name}.onnx", folder / f"{name}.partial"
    if name in IMAGE_NETWORKS:
        module = timm.create_model(source, pretrained=True, exportable=True)
        export(module, {"input": torch.zeros(1, 3, CROP, CROP)}, ["batch"], unfinished)
    elif name == "minilm":
        shutil.copyfile(hf_hub_download(source, "tokenizer.json"), tokenizer_of(path))
        shutil.copyfile(hf_hub_download(source, "onnx/model.onnx"), unfinished)
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        tokenizer.backend_tokenizer.save(str(tokenizer_of(path)))
        # Without padding in the example, the trace would leave out the mask.
        padded = tokenizer(["one", "several more words"], padding=True, return_tensors="pt")
        module = transformers.AutoModelForSequenceClassification.from_pretrained(source, attn_implementation="eager")
        export(module, {key: padded[key] for key in ("input_ids", "attention_mask")}, ["batch", "sequence"], unfinished)
    unfinished.replace(path)


if __name__ == "__main__":
    fetch(sys.argv[1], Path(sys.argv[2]))
