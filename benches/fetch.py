"""Get one public network as an ONNX file: fetch.py NAME FOLDER."""

import shutil
import sys
from functools import partial
from pathlib import Path

import timm
import torch
import transformers
from catalog import CROP, FEATURE_NETWORKS, IMAGE_NETWORKS, NETWORKS, tokenizer_of
from huggingface_hub import hf_hub_download


class Features(torch.nn.Module):
    """A transformer's features: for each token of a text, or one row for an image."""

    def __init__(self, source: str) -> None:
        super().__init__()
        model = transformers.AutoModel.from_pretrained(source, attn_implementation="eager")
        self.model = model.get_encoder() if model.config.is_encoder_decoder else model
        self.model.config.use_cache = False

    def forward(self, values: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        if mask is None:
            return self.model(values).pooler_output
        return self.model(values, attention_mask=mask).last_hidden_state


def export(module: torch.nn.Module, example: dict[str, torch.Tensor], free_axes: list[str], path: Path) -> None:
    output = "features" if isinstance(module, Features) else "logits"
    axes = {name: dict(enumerate(free_axes)) for name in example} | {output: {0: "batch"}}
    torch.onnx.export(
        module.eval(),
        tuple(example.values()),
        path,
        input_names=list(example),
        output_names=[output],
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )


def fetch(name: str, folder: Path) -> None:
    source, path, unfinished = NETWORKS[name], folder / f"{name}.onnx", folder / f"{name}.partial"
    if name in IMAGE_NETWORKS:
        is_timm = name not in FEATURE_NETWORKS
        module = timm.create_model(source, pretrained=True, exportable=True) if is_timm else Features(source)
        export(module, {"input": torch.zeros(1, 3, CROP, CROP)}, ["batch"], unfinished)
    elif name == "minilm":
        shutil.copyfile(hf_hub_download(source, "tokenizer.json"), tokenizer_of(path))
        shutil.copyfile(hf_hub_download(source, "onnx/model.onnx"), unfinished)
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        tokenizer.backend_tokenizer.save(str(tokenizer_of(path)))
        # Without padding in the example, the trace would leave out the mask.
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        padded = tokenizer(["one", "several more words"], padding=True, return_tensors="pt")
        classifier = partial(
            transformers.AutoModelForSequenceClassification.from_pretrained, attn_implementation="eager"
        )
        module = Features(source) if name in FEATURE_NETWORKS else classifier(source)
        export(module, {key: padded[key] for key in ("input_ids", "attention_mask")}, ["batch", "sequence"], unfinished)
    unfinished.replace(path)


if __name__ == "__main__":
    fetch(sys.argv[1], Path(sys.argv[2]))
