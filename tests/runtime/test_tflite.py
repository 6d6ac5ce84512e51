"""What the binary writes for TFLite networks, judged on LiteRT, TFLite Micro, Arm NN and Vela."""

import io
import shutil
import zipfile

import numpy as np
import pytest
import tflite_runtimes as runtimes
from ai_edge_litert import schema_py_generated as schema
from onnx_support import ROOT, quantline, sqnr_db, summary
from tflite_cases import CASES, IMAGE, STEPS, Graph, detector, floats, mixed, network, options, steep_channel
from tflite_runtimes import litert, litert_outputs, operators, parsed

SAMPLES = floats(24, *IMAGE, scale=1)
INTEGER_ENDS = "quantize.preserve-type=false"
INT8 = "quantize.scheme=QAsymmS8"

# Settings, and the least SQNR that one operator may have under them.
MODES = {
    "int8": ([INT8, INTEGER_ENDS], 20),
    "float ends": (["quantize.scheme=QAsymmS8"], 20),
    "uint8": (["quantize.scheme=QAsymmU8", INTEGER_ENDS], 20),
    "symmetric": (["quantize.scheme=QSymmS8", "quantize.granularity=tensor"], 18),
    "16x8": (["quantize.scheme=QSymmS16", INTEGER_ENDS], 33),
    "runtime": (["quantize.activations=runtime"], 30),
    "weights": (["quantize.activations=float"], 33),
    "4-bit": ([INT8, "quantize.weight-bits=4"], 14),
    "float16": (["quantize.scheme=Float16"], 50),
}
# LiteRT's reference kernels lack these, or give other results than its usual ones.
NO_REFERENCE = {"elu", "tile", "depth_to_space", "sum", "local_response"}
LAYERS = ["conv_same", "conv_dilated", "depthwise", "depthwise_multiplied", "dense_flattening", "dense_rows"]
WEIGHTED = {"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "EMBEDDING_LOOKUP"}
# No operator of these runs in an integer kernel.
FLOAT_ONLY = {"cos", "neg", "sin", "square", "div", "local_response", "cumsum", "l2_pool", "top_two", "masked_softmax"}
# What every device runs.
COMMON = [
    *LAYERS,
    *("add", "sub", "mul", "maximum", "relu6", "leaky_relu", "logistic", "tanh", "softmax", "mean", "max_pool"),
    *("average_pool", "global_pool", "pad", "concatenation", "split", "transpose", "faint_channels", "joined_heads"),
]


def prepare(folder, content, samples=None, tables=""):
    (folder / "float.tflite").write_bytes(content)
    np.savez(folder / "samples.npz", **(samples or {"x": SAMPLES}))
    (folder / "net.toml").write_text(
        'network.path = "float.tflite"\nexport.path = "out.tflite"\naccuracy.min-sqnr-db = -inf\n'
        + (tables or '[[calibration]]\narrays = "samples.npz"\n[[evaluation]]\narrays = "samples.npz"\n')
    )
    return folder / "float.tflite"


def run(folder, *settings):
    quantline("run", "net.toml", *(f"--set={setting}" for setting in settings), cwd=folder)
    return folder / "out.tflite"


def float_error(folder, source, samples):
    """For each output, a bound on how far our float result is from LiteRT's, relative to its largest value.

    The network is made to subtract LiteRT's results from its own, and the scale that calibration gives
    the difference shows its extent.
    """
    expected = litert_outputs(source, samples, "builtin")
    model = parsed(source)
    model.signatureDefs = None
    graph = Graph(model, model.subgraphs[0])
    arrays, differences = {graph.subgraph.tensors[graph.subgraph.inputs[0]].name.decode(): samples}, []
    for index, (output, values) in enumerate(zip(graph.subgraph.outputs, expected, strict=True)):
        arrays[f"expected{index}"], shape = values, values.shape[1:]
        difference = graph.op("SUB", [output, graph.input(f"expected{index}", shape)], shape, options("Sub"))
        differences.append(graph.op("ADD", [difference, np.array([1e-9], np.float32)], shape, options("Add")))
    prepare(folder, graph.returns(*differences).file(), arrays)
    result = parsed(run(folder, "quantize.effort=fast", INTEGER_ENDS)).subgraphs[0]
    extents = [255 * result.tensors[output].quantization.scale[0] for output in result.outputs]
    return [extent / np.abs(values).max() for extent, values in zip(extents, expected, strict=True)]


@pytest.mark.parametrize("case", [*CASES, *STEPS])
def test_float_execution_matches_litert(tmp_path, case):
    source = prepare(tmp_path, network({**CASES, **STEPS}[case]).file())
    assert float_error(tmp_path, source, SAMPLES)[0] < 1e-4


def has_work(case, mode):
    """Whether a mode finds something to quantize in a case. Where it does not, the run is refused."""
    if mode in ("runtime", "weights"):
        names = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
        used = {names[code.builtinCode] for code in network(CASES[case]).model.operatorCodes}
        return case == "table_gather" or bool(used & WEIGHTED)
    return case not in FLOAT_ONLY or mode == "float16" or INTEGER_ENDS in MODES[mode][0]


@pytest.mark.parametrize(("case", "mode"), [(case, mode) for case in CASES for mode in MODES if has_work(case, mode)])
def test_operators_run_quantized_on_litert(tmp_path, case, mode):
    settings, least_db = MODES[mode]
    expected = litert(prepare(tmp_path, network(CASES[case]).file()), SAMPLES)
    result = run(tmp_path, *settings)
    for kernels in runtimes.KERNELS:
        if kernels != "reference" or case not in NO_REFERENCE:
            assert sqnr_db(expected, litert(result, SAMPLES, kernels)) > least_db, kernels


@pytest.mark.parametrize("form", ["activations=float", "activations=runtime", "scheme=QAsymmU8", "scheme=QSymmS16"])
@pytest.mark.parametrize("case", [*LAYERS, "transposed_same"])
def test_four_bit_weights_run_in_every_form(tmp_path, case, form):
    expected = litert(prepare(tmp_path, network(CASES[case]).file()), SAMPLES)
    result = run(tmp_path, "quantize.weight-bits=4", f"quantize.{form}")
    assert all(sqnr_db(expected, litert(result, SAMPLES, kernels)) > 14 for kernels in runtimes.KERNELS)


@pytest.mark.parametrize(
    ("target", "mode"), [("tflite-micro", "int8"), ("tflite-micro", "16x8"), ("armnn", "int8"), ("armnn", "uint8")]
)
@pytest.mark.parametrize("case", COMMON)
def test_operators_run_on_devices(tmp_path, case, target, mode):
    settings, least_db = MODES[mode]
    expected = litert(prepare(tmp_path, network(CASES[case]).file()), SAMPLES)
    result = run(tmp_path, f"quantize.target={target}", *settings)
    assert sqnr_db(expected, (runtimes.armnn if target == "armnn" else runtimes.micro)(result, SAMPLES)) > least_db


def test_xnnpack_loads_a_layer_with_a_steep_channel(tmp_path):
    expected = litert(prepare(tmp_path, network(steep_channel).file()), SAMPLES)
    result = run(tmp_path, INT8, "quantize.effort=fast")
    assert all(sqnr_db(expected, litert(result, SAMPLES, kernels)) > 25 for kernels in runtimes.KERNELS)


def test_a_global_average_gets_a_scale_of_its_own(tmp_path):
    """Its input's scale is about seven times too coarse for the average of 48 values."""
    expected = litert(prepare(tmp_path, network(CASES["global_pool"]).file()), SAMPLES)
    result = run(tmp_path, INT8, "quantize.effort=fast")
    assert operators(result) == ["QUANTIZE", "MEAN", "DEQUANTIZE"]
    assert sqnr_db(expected, litert(result, SAMPLES)) > 35


def test_weights_that_were_integers_keep_their_codes(tmp_path):
    prepare(tmp_path, network(CASES["dense_flattening"]).file())
    hybrid = run(tmp_path, "quantize.activations=runtime", "quantize.granularity=tensor").read_bytes()

    def codes(path):
        model = parsed(path)
        weights = next(tensor for tensor in model.subgraphs[0].tensors if list(tensor.shape) == [7, 192])
        return bytes(model.buffers[weights.buffer].data)

    assert codes(prepare(tmp_path, hybrid)) == codes(run(tmp_path, INT8))


@pytest.mark.parametrize(
    "case", ["conv_same", "depthwise", "transposed_same", "turned_weights", "attention", "layer_norm", "joined_heads"]
)
def test_integer_networks_hold_no_float(tmp_path, case):
    prepare(tmp_path, network(CASES[case]).file())
    types = {tensor.type for tensor in parsed(run(tmp_path, INTEGER_ENDS)).subgraphs[0].tensors}
    assert types <= {schema.TensorType.INT8, schema.TensorType.INT32}


@pytest.mark.parametrize("scheme", ["QAsymmS8", "QSymmS16"])
def test_biases_of_faint_channels_survive(tmp_path, scheme):
    prepare(tmp_path, network(CASES["faint_channels"]).file())
    results = litert(run(tmp_path, f"quantize.scheme={scheme}"), SAMPLES)
    assert np.abs(results[..., 1:] - [2, -2]).max() < 0.03


@pytest.mark.parametrize("first", ["QAsymmS8", "QAsymmU8", "QSymmS16", "Float16", "Float32"])
@pytest.mark.parametrize("second", ["QAsymmS8", "QAsymmU8", "QSymmS16"])
def test_schemes_mix_in_one_network(tmp_path, first, second):
    graph = network(lambda g, x: mixed(g, g.op("TANH", [mixed(g, x)], IMAGE, name="middle")))
    tables = f'[[calibration]]\narrays = "samples.npz"\n[[override]]\nnodes = "middle"\nscheme = "{first}"\n'
    expected = litert(prepare(tmp_path, graph.file(), tables=tables), SAMPLES)
    assert sqnr_db(expected, litert(run(tmp_path, f"quantize.scheme={second}"), SAMPLES)) > 25


@pytest.mark.parametrize("ends", ["true", "false"])
@pytest.mark.parametrize("scheme", ["QAsymmS8", "QAsymmU8", "QSymmS16", "Float16"])
def test_detections_stay_float32(tmp_path, scheme, ends):
    expected = litert_outputs(prepare(tmp_path, detector().file()), SAMPLES)
    result = run(tmp_path, f"quantize.scheme={scheme}", f"quantize.preserve-type={ends}", "accuracy.min-sqnr-db=25")
    runtime = runtimes.interpreter(result)
    assert [sink["dtype"] for sink in runtime.get_output_details()] == [np.float32] * 4
    assert (runtime.get_input_details()[0]["dtype"] == np.float32) == (ends == "true")
    boxes, _, scores, _ = litert_outputs(result, SAMPLES)
    assert np.abs(scores - expected[2]).max() < 0.03
    assert np.median(np.abs(boxes - expected[0])) < 0.01


def test_signatures_are_calibrated_and_kept(tmp_path):
    first = network(mixed)
    first.sign("first", ["pixels"], ["features"])
    second = Graph(first.model)
    second.returns(CASES["depthwise"](second, second.input("y", IMAGE))).sign("second", ["planes"], ["halved"])
    tables = "".join(f'[[calibration]]\narrays = "{key}.npz"\nsignature = "{key}"\n' for key in ["first", "second"])
    source = prepare(tmp_path, first.file(), tables=tables)
    np.savez(tmp_path / "first.npz", pixels=SAMPLES, unused=SAMPLES)
    np.savez(tmp_path / "second.npz", planes=SAMPLES * 50, unused=SAMPLES)
    result = run(tmp_path, INT8)
    for key, inputs in [("first", {"pixels": SAMPLES[0]}), ("second", {"planes": SAMPLES[0] * 50})]:
        expected, actual = (runtimes.interpreter(path).get_signature_runner(key)(**inputs) for path in (source, result))
        assert expected.keys() == actual.keys()
        assert all(25 < sqnr_db(expected[name], actual[name]) < 60 for name in expected)


def test_what_is_not_interpreted_survives(tmp_path):
    graph = network(mixed)
    buckets = graph.op("BUCKETIZE", graph.subgraph.outputs, IMAGE, options("Bucketize", boundaries=[0.5, 2]), np.int32)
    noise = graph.op("RANDOM_UNIFORM", [np.array([3], np.int32)], [3], options("Random", seed=1 << 40, seed2=7))
    graph.returns(graph.op("Mystery", [buckets, noise], IMAGE, b"settings"))
    graph.model.description = "a test"
    graph.model.metadata = [schema.MetadataT("notes", graph.buffer(b"kept"))]
    content = io.BytesIO(graph.file())
    with zipfile.ZipFile(content, "a") as attachments:
        attachments.writestr("labels.txt", "cat\ndog\n")
    prepare(tmp_path, content.getvalue())

    result = run(tmp_path, INT8)
    model = parsed(result)
    *_, buckets, noise, custom = model.subgraphs[0].operators
    assert list(buckets.builtinOptions.boundaries) == [0.5, 2]
    assert (noise.builtinOptions.seed, noise.builtinOptions.seed2) == (1 << 40, 7)
    assert (model.operatorCodes[custom.opcodeIndex].customCode, bytes(custom.customOptions)) == (
        b"Mystery",
        b"settings",
    )
    assert [(entry.name, bytes(model.buffers[entry.buffer].data)) for entry in model.metadata] == [(b"notes", b"kept")]
    assert model.description == b"a test"
    assert zipfile.ZipFile(result).read("labels.txt") == b"cat\ndog\n"


def test_float_layers_of_a_float16_source_keep_float16_weights(tmp_path):
    def build(g, x):
        weights = g.op("DEQUANTIZE", [floats(192, 192).astype(np.float16)], [192, 192])
        for _ in range(2):
            x = g.op("FULLY_CONNECTED", [x, weights, floats(192)], [1, 192], options("FullyConnected"))
        return x

    source = prepare(tmp_path, network(build).file())
    result = run(tmp_path, "quantize.scheme=Float32")
    assert result.stat().st_size < 1.01 * source.stat().st_size
    assert np.array_equal(litert(result, SAMPLES), litert(source, SAMPLES))


def test_sparse_weights_are_read_in_blocks(tmp_path):
    """Two of the four 2 x 2 blocks of a 4 x 4 matrix are stored: the upper right and the lower left."""

    def build(g, x):
        stored = g.constant(floats(8).astype(np.float16))
        segments, indices = schema.Uint8VectorT([0, 1, 2]), schema.Uint16VectorT([1, 0])
        dense = schema.DimensionMetadataT(denseSize=2)
        levels = [dense, schema.DimensionMetadataT(1, 0, 3, segments, 2, indices), dense, dense]
        g.subgraph.tensors[stored].shape = [4, 4]
        g.subgraph.tensors[stored].sparsity = schema.SparsityParametersT([0, 1, 2, 3], [0, 1], levels)
        weights = g.op("DEQUANTIZE", [g.op("DENSIFY", [stored], [4, 4], dtype=np.float16)], [4, 4])
        return g.op("FULLY_CONNECTED", [x, weights, floats(4)], [48, 4], options("FullyConnected"))

    assert float_error(tmp_path, prepare(tmp_path, network(build).file()), SAMPLES)[0] < 1e-4


@pytest.mark.parametrize("target", ["tflite-micro", "ethos-u"])
def test_integer_targets_name_what_would_stay_float(tmp_path, target):
    prepare(tmp_path, network(CASES["sin"]).file())
    assert "SIN" in quantline("plan", "net.toml", f"--set=quantize.target={target}", cwd=tmp_path, exits=2).stderr


EXAMPLE = ROOT / "pipelines" / "fashion"
IMAGES = np.load(EXAMPLE / "evaluation.npz")["images"][:, None].astype(np.float32)


def example(folder, name):
    """Runs an example. Gives its network, and the SQNR that the simulation promises."""
    pipelines = shutil.copytree(ROOT / "pipelines", folder / "pipelines")
    promised = summary(f"{name}.toml", cwd=pipelines)["accuracy"]["outputs"][0]["sqnr_db"]
    return pipelines / "out" / f"{name}.tflite", promised


def assert_as_promised(results, promised, slack_db=3):
    """The simulation rounds once, as XNNPACK does. The fixed-point kernels round twice."""
    achieved = sqnr_db(litert(EXAMPLE / "fashion.tflite", IMAGES), results)
    assert achieved > max(promised - slack_db, 18)


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "pipelines").glob("tflite-*.toml")))
def test_examples_run_on_litert(tmp_path, name):
    result, promised = example(tmp_path, name)
    for kernels in runtimes.KERNELS:
        assert_as_promised(litert(result, IMAGES, kernels), promised, 1 if kernels == "default" else 3)


@pytest.mark.parametrize(("name", "runtime"), [("tflite-armnn", runtimes.armnn), ("tflite-micro", runtimes.micro)])
def test_examples_run_on_their_devices(tmp_path, name, runtime):
    result, promised = example(tmp_path, name)
    assert_as_promised(runtime(result, IMAGES), promised)


def test_vela_places_the_whole_example_on_the_npu(tmp_path):
    on_cpu, on_npu = runtimes.vela_operators(example(tmp_path, "tflite-ethos-u")[0])
    assert (on_cpu, on_npu > 0) == (0, True)
