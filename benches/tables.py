"""The results as Markdown tables."""

from collections.abc import Callable, Iterator
from statistics import geometric_mean

from catalog import OURS, PEERS, ROWS, Result

RIVALS = {
    "fast": "ort-minmax",
    "fast-percentile": "ort-percentile",
    "fast-entropy": "ort-percentile",
    "fast-mse": "ort-percentile",
    "balanced": "nncf",
    "runtime": "ort-dynamic",
    "float16": "onnxconverter-common",
}
FIGURES = [
    ("Output SQNR, dB", "sqnr_db", ".1f"),
    ("Agreement with the float network's top class", "agreement", ".1%"),
    ("Top-1 accuracy", "top1", ".1%"),
    ("Top-1 accuracy of the float network", "float_top1", ".1%"),
    ("Inference speed against the float network", "speedup", ".2f"),
    ("Its estimate", "estimated_speedup", ".2f"),
    ("Share of weighted layers in integer kernels", "integer_share", ".2f"),
    ("File size, MB", "megabytes", ".1f"),
    ("Seconds to quantize", "seconds", ".2f"),
    ("Peak memory, MiB", "peak_mib", ".0f"),
]
Figures = list[float | None]


class Tables:
    def __init__(self, results: list[Result]) -> None:
        self.failures = [result for result in results if result.failure]
        self.results = {(result.row, result.network): result for result in results if not result.failure}
        self.networks = list(dict.fromkeys(result.network for result in results))

    def figures(self, row: str, name: str) -> Figures:
        return [getattr(self.results.get((row, network)), name, None) for network in self.networks]

    def best_peer(self, name: str) -> Figures:
        columns = zip(*(self.figures(peer, name) for peer in PEERS), strict=True)
        return [max((figure for figure in column if figure is not None), default=None) for column in columns]

    def table(self, title: str, style: str, rows: dict[str, Figures], last_column: str | None = None) -> Iterator[str]:
        filled = {label: row for label, row in rows.items() if any(figure is not None for figure in row)}
        if filled:
            heads = [*self.networks, *filter(None, [last_column])]
            yield from (f"### {title}", "", f"| | {' | '.join(heads)} |", "|---|" + "--:|" * len(heads))
            for label, row in filled.items():
                yield f"| {label} | {' | '.join('' if figure is None else format(figure, style) for figure in row)} |"
            yield ""

    def ratios(self, title: str, name: str) -> Iterator[str]:
        rows: dict[str, Figures] = {}
        for row, rival in RIVALS.items():
            ratios = paired(self.figures(rival, name), self.figures(row, name), lambda theirs, ours: theirs / ours)
            if known := [ratio for ratio in ratios if ratio is not None]:
                rows[f"`{row}` against {rival}"] = [*ratios, geometric_mean(known)]
        return self.table(title, ".2f", rows, "Geometric mean")

    def against_best_peer(self, name: str, compare: Callable[[float, float], float]) -> dict[str, Figures]:
        return {label(row): paired(self.figures(row, name), self.best_peer(name), compare) for row in OURS}

    def lines(self) -> Iterator[str]:
        margins = self.against_best_peer("sqnr_db", lambda ours, theirs: ours - theirs)
        yield from self.table("SQNR above the best peer's, dB", "+.1f", margins)
        speeds = self.against_best_peer("speedup", lambda ours, theirs: ours / theirs)
        yield from self.table("Inference speed against the fastest peer's network", ".2f", speeds)
        yield from self.ratios("Times as fast as the peer", "seconds")
        yield from self.ratios("The peer's peak memory over ours", "peak_mib")
        for title, name, style in FIGURES:
            rows = {label(row): self.figures(row, name) for row in ROWS}
            if name == "float_top1":
                rows = {"float": [next(filter(None, column), None) for column in zip(*rows.values(), strict=True)]}
            yield from self.table(title, style, rows)
        for result in self.failures:
            yield f"- {label(result.row)} on {result.network}: {result.failure}"


def label(row: str) -> str:
    return f"`{row}`" if row in OURS else row


def paired(left: Figures, right: Figures, combine: Callable[[float, float], float]) -> Figures:
    return [None if a is None or b is None else combine(a, b) for a, b in zip(left, right, strict=True)]
