"""The networks that are compared, the tools that quantize them, and the user's samples."""

from dataclasses import dataclass
from pathlib import Path

IMAGE_NETWORKS = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
    "mobilenetv3_small": "mobilenetv3_small_100.lamb_in1k",
    "convnext_atto": "convnext_atto.d2_in1k",
    "densenet121": "densenet121.ra_in1k",
    "deit_tiny": "deit_tiny_patch16_224.fb_in1k",
    "swin_tiny": "swin_tiny_patch4_window7_224.ms_in1k",
    "dinov2_small": "facebook/dinov2-small",
}
TEXT_NETWORKS = {
    "minilm": "Xenova/all-MiniLM-L6-v2",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "t5_encoder": "google-t5/t5-small",
    "distilgpt2": "distilbert/distilgpt2",
}
# These give features, among which there is no top class.
FEATURE_NETWORKS = {"dinov2_small", "minilm", "mpnet", "t5_encoder", "distilgpt2"}
NETWORKS = IMAGE_NETWORKS | TEXT_NETWORKS

RESIZE = 256
CROP = 224
MEAN = [0.485, 0.456, 0.406]
STD = [0.229, 0.224, 0.225]
TOKENS = 64

PEERS = ["ort-minmax", "ort-percentile", "ort-dynamic", "nncf", "onnxconverter-common"]
FAST = ["quantize.effort=fast", "accuracy.min-sqnr-db=-inf"]
# Each of our rows as its `--set` values.
OURS = {
    "fast": FAST,
    **{f"fast-{method}": [*FAST, f"refine.method={method}"] for method in ("percentile", "entropy", "mse")},
    "balanced": [],
    "everywhere": ["quantize.integer=everywhere", "accuracy.min-sqnr-db=-inf"],
    "best": ["quantize.effort=best"],
    # The peers of these two read no samples either.
    "runtime": ["quantize.activations=runtime", "calibration=[]"],
    "float16": ["quantize.scheme=Float16", "calibration=[]"],
}
ROWS = [*PEERS, *OURS]
TEXT_ONLY = {"ort-dynamic", "runtime"}
# A CPU says nothing about half precision's error or speed.
UNSCORED = {"onnxconverter-common", "float16"}


def tokenizer_of(network: Path) -> Path:
    return network.with_suffix(".tokenizer.json")


def reads_text(network: Path) -> bool:
    return tokenizer_of(network).exists()


@dataclass
class Result:
    """One tool on one network. The figures that were not measured are None."""

    network: str
    row: str
    seconds: float
    peak_mib: float
    failure: str | None = None
    megabytes: float | None = None
    sqnr_db: float | None = None
    estimated_speedup: float | None = None
    speedup: float | None = None
    integer_share: float | None = None
    agreement: float | None = None
    top1: float | None = None
    float_top1: float | None = None
