"""Time other shapes of work than compare.py does, and print Markdown. Run that first, with the same options."""

import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import catalog
from compare import HERE, ROOT, arguments, build, environment, timed, write_pipeline

Command = list[str | Path]
FAST = [f"--set={setting}" for setting in catalog.FAST]
SHAPES = {
    "detector": "640x640 detector",
    "audio": "1-D convolutions over 3,000 steps",
    "decoder": "Transposed convolutions",
    "attention": "Attention over 2,048 tokens",
}


def cases(
    quantline: Path, python: Path, models: Path, images: Path, work: Path
) -> Iterator[tuple[str, Command, Command]]:
    """A title, our command, and the peer's if there is one."""

    def run(pipeline: Path, *more: str) -> Command:
        return [quantline, "run", "--no-cache", pipeline, *more]

    def on_arrays(name: str) -> Path:
        keys = f'network.path = "{name}.onnx"\ncalibration = [{{ arrays = "{name}.npy" }}]\nexport.path = "out.onnx"\n'
        (work / f"{name}.toml").write_text(keys)
        return work / f"{name}.toml"

    def on_images(network: str, samples: Path) -> Path:
        return write_pipeline(models / f"{network}.onnx", samples, work / f"{network}-{samples.name}.onnx")

    def peer(network: Path, samples: Path) -> Command:
        return [python, HERE / "peers.py", "ort-minmax", network, samples, work / "peer.onnx"]

    examples = shutil.copytree(ROOT / "pipelines", work / "pipelines", dirs_exist_ok=True)
    for name, source in [("dynamic", "arrays"), ("images", "images"), ("manifest", "a manifest")]:
        yield f"The example, from {source}", run(examples / f"{name}.toml"), []
    resnet18, resnet50 = on_images("resnet18", images), on_images("resnet50", images)
    yield "`plan`, ResNet-50", [quantline, "plan", resnet50], []
    yield "`inspect`, ResNet-50", [quantline, "inspect", models / "resnet50.onnx"], []
    shutil.rmtree(work / "cache", ignore_errors=True)
    for state in ("an empty", "a full"):
        yield f"ResNet-50, {state} cache", [quantline, "run", resnet50, "--cache-dir", work / "cache"], []
    for threads in (1, 2):
        yield f"ResNet-50, `fast`, `--threads {threads}`", run(resnet50, *FAST, f"--threads={threads}"), []
    for copy in range(10):
        for image in images.iterdir():
            (work / "tenfold").mkdir(exist_ok=True)
            shutil.copyfile(image, work / "tenfold" / f"{copy}-{image.name}")
    yield "ResNet-18, `fast`", run(resnet18, *FAST), []
    yield "The same on ten times the samples", run(on_images("resnet18", work / "tenfold"), *FAST), []
    photos = run(on_images("resnet18", work / "photos"), *FAST)
    yield "The same on 32 photos of 12 megapixels", photos, peer(models / "resnet18.onnx", work / "photos")
    for name, title in SHAPES.items():
        yield f"{title}, `fast`", run(on_arrays(name), *FAST), peer(work / f"{name}.onnx", work / f"{name}.npy")
    for nodes in (5000, 50000):
        yield f"{nodes:,} nodes, `balanced`", run(on_arrays(f"nodes-{nodes}"), FAST[1]), []


def main() -> None:
    options = arguments()
    out = options.out.resolve()
    python = (options.python or environment(out / "peers", "requirements.txt")).absolute()
    quantline, work = (options.quantline or build()).resolve(), out / "wide"
    work.mkdir(parents=True, exist_ok=True)
    subprocess.run([python, HERE / "shapes.py", work], check=True)

    def cells(command: Command) -> str:
        if not command:
            return " |"
        seconds, peak_mib, status = timed(command, work / "last.log")
        if status:
            raise SystemExit(f"{command} failed; see {work / 'last.log'}")
        return f"{seconds:.2f} | {peak_mib:.0f}"

    print("| Work | Seconds | Peak MiB | ort-minmax, seconds | Peak MiB |\n|---|--:|--:|--:|--:|")
    models = (options.models or out / "models").resolve()
    for title, ours, theirs in cases(quantline, python, models, options.images[0].resolve(), work):
        print(f"| {title} | {cells(ours)} | {cells(theirs)} |", flush=True)


if __name__ == "__main__":
    main()
