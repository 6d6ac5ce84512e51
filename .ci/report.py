"""Check the HTML report in headless Chromium, on a network of over 2,000 tensors with hostile names.

Needs onnx, numpy and playwright, and `chromium` on the path.
"""

import argparse
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from playwright.sync_api import Page, expect, sync_playwright

LAYERS = 700
WIDTH = 16
HOSTILE = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(2)>',
    "</title></svg></td><!--",
    "' onmouseover='alert(3)' &amp; ${alert(4)}",
    "long" * 100,
    "名前 שם",
]
PIPELINE = """
network.path = "chain.onnx"
calibration = [{ arrays = "samples.npy" }]
quantize.effort = "fast"
quantize.integer = "everywhere"
accuracy.min-sqnr-db = -inf
override = [{ nodes = "<script>*", scheme = "Float32" }]
export = { path = "int8.onnx", report = "report.html" }
"""


def write_project(folder: Path) -> None:
    """A chain of rotations, which keep the signal's size however many there are."""
    random = np.random.default_rng(0)
    names = HOSTILE + [f"/blocks.{index}/dense/Gemm" for index in range(len(HOSTILE), LAYERS)]
    nodes, constants, previous = [], [], "x"
    for name in names:
        weight = np.linalg.qr(random.normal(size=(WIDTH, WIDTH)))[0]
        bias = random.normal(0, 0.01, WIDTH)
        constants.append(numpy_helper.from_array(weight.astype(np.float32), f"{name}.weight"))
        constants.append(numpy_helper.from_array(bias.astype(np.float32), f"{name}.bias"))
        nodes.append(helper.make_node("Gemm", [previous, f"{name}.weight", f"{name}.bias"], [f"{name}:0"], name))
        previous = f"{name}:0"
    first, last = (helper.make_tensor_value_info(end, onnx.TensorProto.FLOAT, [1, WIDTH]) for end in ("x", previous))
    graph = helper.make_graph(nodes, "chain", [first], [last], constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), folder / "chain.onnx")
    np.save(folder / "samples.npy", random.normal(size=(32, WIDTH)).astype(np.float32))
    (folder / "chain.toml").write_text(PIPELINE)


def check_table(page: Page) -> None:
    rows, search = page.locator("tbody tr"), page.get_by_label("Search tensors")
    assert int(page.locator("#count").inner_text().split()[0]) > 2000
    expect(rows).to_have_count(100)
    page.locator("#more").click()
    expect(rows).to_have_count(400)

    for name in HOSTILE:
        search.fill(f"{name}:0".upper())
        expect(rows.first.locator("code").first).to_have_text(f"{name}:0")
    search.fill("")

    def own_errors_after_a_click() -> list[float]:
        page.get_by_role("button", name="Own dB").click()
        return [float(cell) for cell in rows.locator("td:nth-child(7)").all_inner_texts()]

    rising, falling = own_errors_after_a_click(), own_errors_after_a_click()
    assert rising == sorted(rising) and falling == sorted(falling, reverse=True) and rising[-1] < falling[-1]

    noisiest = page.locator("a.name").first
    noisiest.click()
    expect(search).to_have_value(noisiest.text_content() or "")
    expect(rows.first).to_contain_text(search.input_value())


def check_page(page: Page, report: Path, screenshots: Path | None) -> None:
    surprises: list[object] = []
    page.on("pageerror", lambda error: surprises.append(error))
    page.on("console", lambda message: surprises.append(message.text))
    page.add_init_script("window.alert = console.error")
    page.on("request", lambda request: surprises.append(request.url) if request.url != report.as_uri() else None)
    page.goto(report.as_uri())
    assert page.locator("script").count() == 1 and page.locator("img, [onmouseover]").count() == 0

    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        for width in (400, 1280):
            page.set_viewport_size({"width": width, "height": 1700})
            assert page.evaluate("document.documentElement.scrollWidth") <= width, f"wider than {width} pixels"
            if screenshots:
                page.screenshot(path=screenshots / f"{scheme}-{width}.png")
    assert len(backgrounds) == 2

    check_table(page)
    assert not surprises, surprises


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("quantline", type=Path, help="the binary")
    parser.add_argument("--screenshots", type=Path, help="a folder for pictures of the page")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        folder = Path(name)
        write_project(folder)
        subprocess.run([arguments.quantline.resolve(), "run", "chain.toml", "--no-cache"], cwd=folder, check=True)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        check_page(browser.new_page(offline=True), folder / "report.html", arguments.screenshots)
    print("the report works in Chromium")


if __name__ == "__main__":
    main()
