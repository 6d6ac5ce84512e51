"""Quantize public networks with quantline and its peers, and print the comparison as Markdown.

Needs Linux or macOS. Results are saved as they come; a later call measures only those that are missing.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

import catalog
from catalog import Result
from tables import Tables

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    splits = ("CALIBRATION", "EVALUATION")
    add = parser.add_argument
    add("--images", nargs=2, type=Path, metavar=splits, help="two folders; EVALUATION.csv may hold file,label rows")
    add(
        "--sentences", nargs=2, type=Path, metavar=splits, help="two TSV files with a `text` and maybe a `label` column"
    )
    add("--networks", nargs="+", default=list(catalog.NETWORKS), help="from the catalog, or NAME.onnx in --models")
    add("--rows", nargs="+", choices=catalog.ROWS, default=catalog.ROWS)
    add("--again", action="store_true", help="measure the chosen networks and rows even if they have results")
    add("--no-score", action="store_true", help="measure only time and memory")
    add("--out", type=Path, default=HERE / "out", help="for results, logs, networks and Python environments")
    add("--models", type=Path, help="a folder that has, or will get, the float networks (default: OUT/models)")
    add("--python", type=Path, help="an interpreter that has requirements.txt (default: one is set up)")
    add("--quantline", type=Path, help="the binary (default: it is built)")
    return parser.parse_args()


def environment(folder: Path, requirements: str) -> Path:
    python = folder / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([python, "-m", "pip", "install", "-qr", HERE / requirements], check=True, stdout=sys.stderr)
    return python


def build() -> Path:
    subprocess.run(["cargo", "build", "--release", "--target-dir", "target"], cwd=ROOT, check=True)
    return ROOT / "target" / "release" / "quantline"


def write_pipeline(network: Path, samples: Path, result: Path) -> Path:
    source: dict[str, object]
    if catalog.reads_text(network):
        tokenizer = str(catalog.tokenizer_of(network))
        source = {"text": str(samples), "column": "text", "tokenizer": tokenizer, "length": catalog.TOKENS}
    else:
        source = {"images": str(samples), "resize": catalog.RESIZE, "interpolation": "bicubic", "crop": catalog.CROP}
        source |= {"mean": catalog.MEAN, "std": catalog.STD}
    tables: dict[str, dict[str, object]]
    tables = {"[network]": {"path": str(network)}, "[[calibration]]": source, "[export]": {"path": result.name}}
    lines = []
    for head, table in tables.items():
        lines += [head, *(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in table.items())]
    pipeline = result.with_suffix(".toml")
    pipeline.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return pipeline


def timed(command: list[str | Path], log: Path) -> tuple[float, float, int]:
    """Seconds, peak MiB and exit status. A child's peak starts at ours, so this module loads nothing large."""
    with log.open("wb") as output:
        start = time.perf_counter()
        child = subprocess.Popen(command, stdout=output, stderr=output, cwd=log.parent)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
    child.returncode = os.waitstatus_to_exitcode(status)
    return seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), child.returncode


def estimate(snapshot: Path) -> float | None:
    """The speed that a snapshot predicts for this kind of CPU. Only Linux says which kind that is."""
    cpu = Path("/proc/cpuinfo")
    if not cpu.exists():
        return None
    kind = "with" if "vnni" in cpu.read_text() else "without"
    found = re.search(rf'{kind} VNNI" +times-float~([\d.]+)', snapshot.read_text(encoding="utf-8"))
    return float(found[1]) if found else None


def measure(options: argparse.Namespace, network: Path, row: str, samples: list[Path]) -> Result:
    calibration, evaluation = (path.resolve() for path in samples)
    folder = options.out / network.stem
    out, log = folder / f"{row}.onnx", folder / f"{row}.log"
    for earlier in (out, out.with_suffix(".snap"), out.with_suffix(".recipe")):
        earlier.unlink(missing_ok=True)
    if row in catalog.OURS:
        command = [options.quantline, "run", "--no-cache", write_pipeline(network, calibration, out)]
        command += [f"--set={setting}" for setting in catalog.OURS[row]]
    else:
        command = [options.python, HERE / "peers.py", row, network, calibration, out]
    seconds, peak_mib, status = timed(command, log)
    result = Result(network.stem, row, seconds, peak_mib)
    if status:
        return replace(result, failure=f"exit status {status}; see {log}")
    if row in catalog.OURS:
        result.estimated_speedup = estimate(out.with_suffix(".snap"))
    result.megabytes = out.stat().st_size / 1e6
    if options.no_score or row in catalog.UNSCORED:
        return result
    judge = [options.python, HERE / "judge.py", network, out, evaluation, folder / "reference.npy"]
    judged = subprocess.run(judge, stdout=subprocess.PIPE, check=False)
    if judged.returncode:
        return replace(result, failure="the output could not be scored")
    return replace(result, **json.loads(judged.stdout))


def main() -> None:
    options = arguments()
    options.out = options.out.resolve()
    models, saved = (options.models or options.out / "models").resolve(), options.out / "results.jsonl"
    models.mkdir(parents=True, exist_ok=True)
    results = [Result(**json.loads(line)) for line in saved.read_text().splitlines()] if saved.exists() else []
    latest = {(result.network, result.row): result for result in results}
    done = set() if options.again else {key for key, result in latest.items() if not result.failure}

    for name in options.networks:
        text = name in catalog.TEXT_NETWORKS or catalog.reads_text(models / f"{name}.onnx")
        rows = [row for row in options.rows if (name, row) not in done and (text or row not in catalog.TEXT_ONLY)]
        samples = options.sentences if text else options.images
        if rows and not samples:
            print(f"{name} is left out: it needs --{'sentences' if text else 'images'}", file=sys.stderr)
        if not rows or not samples:
            continue
        # Not resolved, since a link is how an interpreter belongs to its environment.
        options.python = (options.python or environment(options.out / "peers", "requirements.txt")).absolute()
        options.quantline = (options.quantline or build()).resolve()
        network = models / f"{name}.onnx"
        if not network.exists():
            exporter = environment(options.out / "exporter", "requirements-export.txt")
            subprocess.run([exporter, HERE / "fetch.py", name, models], check=True, stdout=sys.stderr)
        (options.out / name).mkdir(parents=True, exist_ok=True)
        (options.out / name / "reference.npy").unlink(missing_ok=True)
        # So that the first tool does not pay for the disk.
        with network.open("rb") as file:
            while file.read(2**20):
                pass
        for row in rows:
            latest[name, row] = measure(options, network, row, samples)
            line = json.dumps(asdict(latest[name, row]))
            print(line, file=sys.stderr)
            with saved.open("a") as file:
                print(line, file=file)

    print("\n".join(Tables(list(latest.values())).lines()))
    sys.exit(any(result.failure for result in latest.values()))


if __name__ == "__main__":
    main()
