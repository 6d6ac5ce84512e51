"""Every kind of weight shrinks, is stored once, and gives the right values on the target's own runtime."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import tflite_runtimes
from onnx import helper, numpy_helper
from onnx_support import constants, kernels, session, sqnr_db, summary
from target_support import kernel, matrix, normal, onnx_model
from tflite_cases import RELU, TANH, Graph, options

MODES = {
    "calibrated": "",
    "integer": 'quantize.scheme = "QAsymmU8"',
    "runtime": 'quantize.activations = "runtime"',
    "float": 'quantize.activations = "float"',
    "blocks": 'quantize = { activations = "float", weight-bits = 4, granularity = "block" }',
    "gptq": 'quantize.effort = "best"',
}
ACCEPT = "accuracy.min-sqnr-db = -inf"


def network(text, opset=17, **stored):
    model = onnx_model(text, opset, **stored)
    model.opset_import.extend(helper.make_opsetid(name, 1) for name in ("com.microsoft", "ai.onnx.ml") if name in text)
    return model


def feeds(*shape, dtype=np.float32):
    return [{"x": x.astype(dtype)} for x in normal(64, *shape, seed=9)]


class Result:
    """Quantizes on the first 48 samples, and compares the first float output on the others."""

    def __init__(self, folder, model, samples, *lines, exits=0):
        suffix = "onnx" if isinstance(model, onnx.ModelProto) else "tflite"
        self.source, self.path, self.held = folder / f"float.{suffix}", folder / f"out.{suffix}", samples[48:]
        self.source.write_bytes(model.SerializeToString() if suffix == "onnx" else model.file())
        for index, sample in enumerate(samples[:48]):
            np.savez(folder / f"{index}.npz", **{name: value[None] for name, value in sample.items()})
        ends = [f'network.path = "{self.source.name}"', f'export.path = "{self.path.name}"']
        (folder / "net.toml").write_text("\n".join([*ends, 'calibration = [{ arrays = "*.npz" }]', *lines]))
        self.summary = summary("net.toml", "--threads=1", cwd=folder, exits=exits)
        if not exits and suffix == "onnx":
            onnx.checker.check_model(self.path)

    def size(self):
        return self.path.stat().st_size / self.source.stat().st_size

    def outputs(self, path):
        if path.suffix == ".tflite":
            return tflite_runtimes.litert(path, np.stack([sample["x"] for sample in self.held]))
        run = session(path).run
        firsts = (next(y for y in run(None, x) if getattr(y, "dtype", np.dtype(int)).kind == "f") for x in self.held)
        return np.concatenate([y.ravel() for y in firsts])

    def db(self):
        return sqnr_db(self.outputs(self.source), self.outputs(self.path))

    def reported_db(self):
        return self.summary["accuracy"]["outputs"][0]["sqnr_db"]

    def stored(self):
        return constants(onnx.load(self.path).graph)


def merged_decoder(width=64):
    def branch(p, join):
        return f"""{p} () => (float[1,n,512] {p}y, float[1,t,{width}] {p}keys) {{
            {p}e = Gather(table, input_ids) {p}q = MatMul({p}e, wq) {p}k = MatMul({p}e, wk) {p}keys = {join}
            {p}t = Transpose<perm=[0,2,1]>({p}keys) {p}s = MatMul({p}q, {p}t) {p}p = Softmax({p}s)
            {p}c = MatMul({p}p, {p}keys) {p}o = MatMul({p}c, wo) {p}h = Add({p}o, {p}e)
            {p}head = Transpose(table) {p}y = MatMul({p}h, {p}head) }}"""

    step, first = branch("a", "Concat<axis=1>(past, ak)"), branch("b", "Identity(bk)")
    return network(
        f"""g (int64[1,n] input_ids, float[1,p,{width}] past, bool[1] cached)
        => (float[1,n,512] logits, float[1,t,{width}] present) {{
        logits, present = If(cached) <then_branch = {step}, else_branch = {first}> }}""",
        table=normal(512, width),
        **{name: matrix(width, width, seed) / (8 if seed == 0 else 1) for seed, name in enumerate(["wq", "wk", "wo"])},
    )


def decoder_steps(is_cached, width=64):
    def step(index, cached):
        ids = np.random.default_rng(index).integers(0, 512, (1, 1 if cached else 6))
        return {"input_ids": ids, "past": normal(1, 6, width, seed=index), "cached": np.array([cached])}

    return [step(index, is_cached(index)) for index in range(64)]


@pytest.mark.parametrize("width", [64, 72])
@pytest.mark.parametrize("mode", MODES)
def test_a_merged_decoder_stores_its_tied_table_and_each_layer_once(tmp_path, mode, width):
    steps = decoder_steps(lambda index: index % 2 == 0, width)
    result = Result(tmp_path, merged_decoder(width), steps, MODES[mode], ACCEPT)
    assert result.size() < 0.33
    assert result.db() > (22 if mode == "blocks" else 30)


def test_a_branch_that_no_sample_reached_has_integer_weights(tmp_path):
    result = Result(tmp_path, merged_decoder(), decoder_steps(lambda index: index >= 48))
    assert result.size() < 0.33
    assert result.db() > 30


@pytest.mark.parametrize(("mode", "fused"), [("float", "MatMulNBits"), ("runtime", "DynamicQuantizeMatMul")])
def test_a_last_layer_that_is_tied_keeps_its_integer_kernel(tmp_path, mode, fused):
    text = """g (int64[1,4] input_ids, float[1,4,64] past) => (float[1,4,512] y, float[1,4,64] present) {
        table = Transpose(w) e = Gather(table, input_ids) present = Tanh(e) h = Add(e, past) y = MatMul(h, w) }"""
    steps = [{"input_ids": np.arange(4)[None] + 7 * i, "past": normal(1, 4, 64, seed=i)} for i in range(64)]
    result = Result(tmp_path, network(text, w=normal(64, 512)), steps, MODES[mode])
    assert result.size() < 0.29
    assert kernels(result.path)[fused] == 1


@pytest.mark.parametrize("mode", ["calibrated", "gptq", "blocks"])
def test_layers_that_share_weights_go_on_sharing_them(tmp_path, mode):
    block = "n{0} = LayerNormalization(h{0}, k) a{0} = MatMul(n{0}, w) r{0} = Tanh(a{0}) c{0} = MatMul(r{0}, v) "
    text = "".join(block.format(i) + f"h{i + 1} = Add(c{i}, h{i}) " for i in range(3))
    gains = np.where(np.arange(128) < 3, 8, 1).astype(np.float32)
    model = network(
        f"g (float[1,4,128] h0) => (float[1,4,128] h3) {{ {text} }}",
        k=gains,
        w=matrix(128, 256) / 2,
        v=matrix(256, 128),
    )
    result = Result(tmp_path, model, [{"h0": sample["x"]} for sample in feeds(1, 4, 128)], MODES[mode], ACCEPT)
    # The last layer keeps 8 bits, and so do those that share its weights.
    assert result.size() < (0.25 if mode == "blocks" else 0.3)
    assert result.db() > (18 if mode == "blocks" else 30)


@pytest.mark.parametrize("scheme", ["Float32", "Float16"])
def test_folding_a_transpose_does_not_store_float_weights_twice(tmp_path, scheme):
    text = "g (float[1,64] x) => (float[1,64] y) { h = MatMul(x, w) t = Transpose(w) y = MatMul(h, t) }"
    result = Result(tmp_path, network(text, w=matrix(64, 128)), feeds(1, 64), f'quantize.scheme = "{scheme}"')
    assert result.size() < (1.02 if scheme == "Float32" else 0.53)
    assert result.db() > 55


def test_a_batch_norm_after_each_use_does_not_copy_a_shared_kernel(tmp_path):
    text = """g (float[1,32,6,6] x) => (float[1,32,2,2] y) { a = Conv(x, w) b = BatchNormalization(a, s, z, z, s)
        c = Conv(b, w) y = BatchNormalization(c, t, z, z, s) }"""
    norms = {"s": np.linspace(1, 2, 32, dtype="f"), "t": np.linspace(2, 1, 32, dtype="f"), "z": np.zeros(32, "f")}
    result = Result(tmp_path, network(text, w=kernel(32, 32, 3, 3), **norms), feeds(1, 32, 6, 6))
    assert result.size() < 0.35
    assert result.db() > 28


def recurrent(op, attributes="", directions=1, hidden=96, more="", **others):
    rows = {"LSTM": 4, "GRU": 3, "RNN": 1}[op] * hidden
    return network(
        f"g (float[12,1,40] x) => (float[12,{directions},1,{hidden}] y) "
        f"{{ y = {op}<hidden_size={hidden}{attributes}>(x, w, r, b{more}) }}",
        w=normal(directions, rows, 40, scale=0.12),
        r=normal(directions, rows, hidden, scale=0.06),
        b=normal(directions, 2 * rows, scale=0.1),
        **others,
    )


RECURRENT = {
    "lstm": recurrent("LSTM"),
    "gru": recurrent("GRU"),
    "rnn": recurrent("RNN"),
    "both ways": recurrent("LSTM", ', direction="bidirectional"', 2),
    "spelled out": recurrent("LSTM", ', activations=["Sigmoid","Tanh","Tanh"]'),
    "peepholes": recurrent("LSTM", ", clip=2.0", more=", , , , p", p=normal(1, 288, scale=0.3)),
    "hard gates": recurrent(
        "GRU", ', activations=["HardSigmoid","Tanh"], activation_alpha=[0.2], activation_beta=[0.5]'
    ),
    "rectified": recurrent("RNN", ', activations=["Relu"]'),
}
RECURRENT["spelled out"].graph.node[0].input.extend([""] * 4)


@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_weights_shrink_and_the_summary_tells_their_error(tmp_path, name):
    result = Result(tmp_path, RECURRENT[name], feeds(12, 1, 40))
    assert result.size() < 0.32
    assert result.db() > 32
    assert result.reported_db() == pytest.approx(result.db(), abs=1)


@pytest.mark.parametrize(("hidden", "mode", "count"), [(96, "runtime", 1), (96, "float", 0), (16, "runtime", 0)])
def test_an_lstm_gets_an_integer_kernel_only_where_that_is_faster(tmp_path, hidden, mode, count):
    result = Result(tmp_path, recurrent("LSTM", hidden=hidden), feeds(12, 1, 40), MODES[mode])
    assert kernels(result.path)["DynamicQuantizeLSTM"] == count


def test_branches_that_reshape_the_same_weights_store_them_once(tmp_path):
    def branch(p):
        return f"""{p} () => (float[4,1,1,64] {p}y) {{ {p}w = Unsqueeze(w, zero) {p}r = Unsqueeze(r, zero)
            {p}y = LSTM<hidden_size=64>(x, {p}w, {p}r) }}"""

    text = f"""g (float[4,1,64] x, bool[1] first) => (float[4,1,1,64] y) {{
        y = If(first) <then_branch = {branch("a")}, else_branch = {branch("b")}> }}"""
    model = network(text, w=normal(256, 64, scale=0.1), r=normal(256, 64, scale=0.1, seed=1), zero=[0])
    samples = [sample | {"first": np.array([i % 2 == 0])} for i, sample in enumerate(feeds(4, 1, 64))]
    result = Result(tmp_path, model, samples)
    assert result.size() < 0.3
    assert result.db() > 32


def lite_lstm(cells, clip=0.0):
    g = Graph.main()
    x, states = g.input("x", [1, 12, 40]), [g.tensor([1, cells]), g.tensor([1, cells])]
    for state in states:
        g.subgraph.tensors[state].isVariable = True
    gates = [*normal(4, cells, 40, scale=0.2), *normal(4, cells, cells, scale=0.08)]
    operands = [x, *gates, None, None, None, *normal(4, cells, scale=0.2), None, None, *states, *[None] * 4]
    table = options("UnidirectionalSequenceLSTM", fusedActivationFunction=TANH, cellClip=clip)
    return g.returns(g.op("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, [1, 12, cells], table))


@pytest.mark.parametrize("clip", [0.0, 0.05])
@pytest.mark.parametrize("mode", ["calibrated", "float"])
def test_a_tflite_lstm_shrinks_and_is_simulated_with_its_cell_clip(tmp_path, mode, clip):
    result = Result(tmp_path, lite_lstm(96, clip), feeds(1, 12, 40), MODES[mode], ACCEPT)
    assert result.size() < 0.3
    assert result.db() > 28
    assert result.reported_db() == pytest.approx(result.db(), abs=1)


@pytest.mark.parametrize("activation", [RELU, TANH])
def test_a_tflite_rnn_shrinks_and_is_calibrated_through(tmp_path, activation):
    g = Graph.main()
    x, state = g.input("x", [1, 12, 40]), g.tensor([1, 128])
    g.subgraph.tensors[state].isVariable = True
    operands = [x, normal(128, 40, scale=0.15), normal(128, 128, scale=0.06), normal(128, scale=0.2), state]
    table = options("SequenceRNN", fusedActivationFunction=activation)
    steps = g.op("UNIDIRECTIONAL_SEQUENCE_RNN", operands, [1, 12, 128], table)
    y = g.op("FULLY_CONNECTED", [steps, matrix(64, 128), None], [12, 64], options("FullyConnected"))
    result = Result(tmp_path, g.returns(y), feeds(1, 12, 40), 'quantize.scheme = "QAsymmS8"')
    assert result.size() < 0.32
    assert result.db() > 28
    assert result.reported_db() == pytest.approx(result.db(), abs=1)


def test_a_tiny_weight_stays_float_and_repeated_indices_are_not_folded(tmp_path):
    text = """g (float[1,64] x) => (float[64,64] y) { a = MatMul(x, w) b = MatMul(a, v) c = MatMul(b, u)
        d = MatMul(c, t) i = Expand(row, shape) e = Expand(d, shape) y = GatherElements<axis=1>(e, i) }"""
    stored = {"w": matrix(64, 64), "v": matrix(64, 4), "u": matrix(4, 4), "t": matrix(4, 64)}
    model = network(text, row=list(range(64)), shape=[64, 64], **stored)
    result = Result(tmp_path, model, feeds(1, 64), MODES["float"])
    assert result.stored()["u"].dtype == np.float32
    assert result.size() < 0.45


PRODUCTS = {
    "einsum": ('y = Einsum<equation="btd,dhk->bthk">(x, w)', "1,6,4,64", (64, 4, 64)),
    "einsum on the left": ('y = Einsum<equation="hkd,...d->...hk">(w, x)', "1,6,4,64", (4, 64, 64)),
    "heads": ("y = MatMul(x, w)", "4,6,64", (4, 64, 64)),
    "left": ("t = Transpose<perm=[0,2,1]>(x) y = MatMul(w, t)", "1,256,6", (256, 64)),
    "left gemm": ("f = Flatten<axis=2>(x) y = Gemm<transA=1, transB=1>(w, f)", "256,6", (64, 256)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_of_any_form_has_a_scale_for_each_result(tmp_path, name):
    body, shape, sizes = PRODUCTS[name]
    model = network(f"g (float[1,6,64] x) => (float[{shape}] y) {{ {body} }}", w=normal(*sizes, scale=0.1))
    result = Result(tmp_path, model, feeds(1, 6, 64))
    assert result.size() < 0.28
    assert result.db() > 40
    assert result.stored()["w_scale"].size == 256


def test_a_tflite_product_with_a_matrix_per_head_shrinks(tmp_path):
    g = Graph.main()
    y = g.op("BATCH_MATMUL", [g.input("x", [4, 6, 64]), normal(4, 64, 64)], [4, 6, 64], options("BatchMatMul"))
    result = Result(tmp_path, g.returns(y), feeds(4, 6, 64), MODES["float"])
    assert result.size() < 0.28
    assert result.db() > 36


def cnn(kind="float", dtype=np.float32):
    stored = {"w": kernel(32, 3, 3, 3), "b": normal(32, scale=0.1), "v": kernel(64, 32, 3, 3), "u": matrix(64, 64)}
    text = f"""g ({kind}[1,3,8,8] x) => ({kind}[1,64] y) {{ a = Conv(x, w, b) r = Relu(a) d = Conv(r, v)
        s = LeakyRelu<alpha=0.2>(d) p = GlobalAveragePool(s) f = Flatten(p) o = Gemm(f, u) y = Tanh(o) }}"""
    return network(text, **{name: value.astype(dtype) for name, value in stored.items()})


@pytest.mark.parametrize("mode", ["calibrated", "float"])
def test_a_float16_source_halves_and_keeps_its_types(tmp_path, mode):
    result = Result(tmp_path, cnn("float16", np.float16), feeds(1, 3, 8, 8, dtype=np.float16), MODES[mode])
    graph = onnx.load(result.path).graph
    assert {end.type.tensor_type.elem_type for end in [*graph.input, *graph.output]} == {onnx.TensorProto.FLOAT16}
    assert result.size() < 0.6
    assert result.db() > 28


def test_a_bfloat16_source_halves_and_keeps_what_stays_float_in_16_bits(tmp_path):
    bfloat16 = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
    w, k = matrix(64, 512).astype(bfloat16), normal(512).astype(bfloat16)
    text = """g (float[1,64] x) => (float[1,512] y) { h = Cast<to=16>(x) a = MatMul(h, w) t = Tanh(a) m = Mul(t, k)
        y = Cast<to=1>(m) }"""
    result = Result(tmp_path, network(text, 22, w=w, k=k), feeds(1, 64), MODES["float"])
    expected = np.concatenate([np.tanh(sample["x"] @ w.astype("f"))[0] * k.astype("f") for sample in result.held])
    assert sqnr_db(expected, result.outputs(result.path)) > 35
    assert result.stored()["k_bfloat16"].dtype == bfloat16
    assert result.size() < 0.56


def test_a_cnn_that_the_runtime_has_fused_is_quantized_like_the_plain_one(tmp_path):
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    settings.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(cnn().SerializeToString(), settings)
    fused = onnx.load(tmp_path / "fused.onnx")
    assert {"FusedConv", "FusedGemm"} <= {node.op_type for node in fused.graph.node}
    result = Result(tmp_path, fused, feeds(1, 3, 8, 8), 'quantize.scheme = "QAsymmU8"')
    assert kernels(result.path)["QLinearConv"] == 2
    assert result.size() < 0.33
    assert result.db() > 26


@pytest.mark.parametrize(("width", "causal"), [(64, 0), (64, 1), (128, 0)])
def test_a_fused_encoder_is_calibrated(tmp_path, width, causal):
    text = f"""g (int32[1,12] input_ids, int32[1,12] mask) => (float[1,12,{width}] y) {{
        e, m = com.microsoft.EmbedLayerNormalization(input_ids, , words, places, , k, z, mask)
        a = com.microsoft.Attention<num_heads=4, unidirectional={causal}>(e, qkv, b, m)
        o = com.microsoft.FusedMatMul<alpha=0.5, transB=1>(a, wo)
        y = com.microsoft.SkipLayerNormalization<epsilon=1e-5>(o, e, k, z) }}"""
    stored = {"words": normal(500, width), "places": normal(12, width), "qkv": matrix(width, 3 * width)}
    vectors = {"k": np.ones(width, "f"), "z": np.zeros(width, "f"), "b": normal(3 * width, scale=0.1)}
    ids = np.random.default_rng(0).integers(0, 500, (64, 1, 12), np.int32)
    samples = [{"input_ids": row, "mask": np.int32(np.arange(12)[None] < 6 + i % 7)} for i, row in enumerate(ids)]
    result = Result(tmp_path, network(text, wo=4 * matrix(width, width), **stored, **vectors), samples)
    assert result.size() < 0.3
    assert result.db() > 30
    assert kernels(result.path)["QAttention"] == (width == 128)


def test_a_layer_that_is_quantized_already_keeps_its_codes_and_lends_its_scale(tmp_path):
    text = """g (float[1,64] x) => (float[1,64] y) { w = DequantizeLinear(q, s) a = MatMul(x, w)
        c = QuantizeLinear(a, t, z) d = DequantizeLinear(c, t, z) h = MatMul(d, v) r = Relu(h) y = MatMul(r, u) }"""
    codes = np.random.default_rng(0).integers(-60, 60, (64, 64), np.int8)
    model = network(text, q=codes, s=0.004, t=0.037, z=np.int8(3), v=matrix(64, 128), u=matrix(128, 64))
    result = Result(tmp_path, model, feeds(1, 64), 'quantize.scheme = "QAsymmU8"')
    stored = result.stored()
    assert np.array_equal(stored["q"], codes)
    assert (stored["d_scale"], stored["d_zero_point"]) == (np.float32(0.037), 131)
    assert result.size() < 0.36
    assert result.db() > 30


def test_a_qat_export_computes_the_same_on_folded_weights(tmp_path):
    text = """g (float[1,64] x) => (float[1,64] y) { i = QuantizeLinear(x, s, z) j = DequantizeLinear(i, s, z)
        q = QuantizeLinear(w, t, zs) d = DequantizeLinear(q, t, zs) y = MatMul(j, d) }"""
    scales, zeros = np.linspace(0.007, 0.01, 64, dtype="f"), np.zeros(64, np.int8)
    result = Result(tmp_path, network(text, w=matrix(64, 64), s=0.03, z=np.int8(0), t=scales, zs=zeros), feeds(1, 64))
    assert result.size() < 0.3
    assert result.db() > 100


def test_calibration_passes_through_an_operator_on_codes(tmp_path):
    text = """g (float[1,3,8,8] x) => (float[1,64,4,4] y) { i = QuantizeLinear(x, s, z)
        c = QLinearConv(i, s, z, q, t, zero, s, z, b) d = DequantizeLinear(c, s, z) y = Conv(d, v) }"""
    codes = np.random.default_rng(0).integers(-60, 60, (16, 3, 3, 3), np.int8)
    given = {"q": codes, "s": 0.03, "z": np.uint8(128), "t": 0.004, "zero": np.int8(0), "b": np.arange(16, dtype="i4")}
    result = Result(tmp_path, network(text, v=kernel(64, 16, 3, 3), **given), feeds(1, 3, 8, 8))
    assert kernels(result.path)["QLinearConv"] >= 1
    assert result.size() < 0.33
    assert result.reported_db() == pytest.approx(result.db(), abs=1)


def test_a_partly_quantized_tflite_network_is_finished(tmp_path):
    g = Graph.main()
    x = g.input("x", [1, 64])
    for seed in range(3):
        table = options("FullyConnected", fusedActivationFunction=seed < 2)
        x = g.op("FULLY_CONNECTED", [x, matrix(64, 64, seed), normal(64, scale=0.1)], [1, 64], table)
    last = g.subgraph.tensors[x].name
    kept = f'override = [{{ nodes = "{last}", scheme = "Float32" }}]'
    result = Result(tmp_path, g.returns(x), feeds(1, 64), 'quantize.scheme = "QAsymmS8"', kept)
    assert "QUANTIZE" in tflite_runtimes.operators(result.path)
    result.path.replace(result.source)
    pipeline = tmp_path / "net.toml"
    pipeline.write_text(pipeline.read_text().replace(kept, ""))
    result.summary = summary("net.toml", cwd=tmp_path)
    assert result.size() < 0.65
    assert result.db() > 28
    assert result.reported_db() == pytest.approx(result.db(), abs=1)


def test_layers_behind_a_resource_variable_are_right_when_streamed(tmp_path):
    def handle(graph):
        resource = graph.op("VAR_HANDLE", [], [], options("VarHandle", sharedName="memory"))
        graph.subgraph.tensors[resource].type = tflite_runtimes.schema.TensorType.RESOURCE
        return resource

    g = Graph.main()
    x, start = g.input("x", [1, 64]), Graph(g.model)
    start.operator("ASSIGN_VARIABLE", [handle(start), np.zeros((1, 64), np.float32)], [])
    g.operator("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=start.returns().index))
    memory, dense = handle(g), options("FullyConnected")
    joined = g.op(
        "CONCATENATION", [g.op("READ_VARIABLE", [memory], [1, 64]), x], [1, 128], options("Concatenation", axis=1)
    )
    hidden = g.op("FULLY_CONNECTED", [joined, matrix(128, 64).T.copy(), None], [1, 64], dense)
    g.operator("ASSIGN_VARIABLE", [memory, hidden], [])
    y = g.op("FULLY_CONNECTED", [hidden, matrix(64, 64), None], [1, 64], dense)
    result = Result(tmp_path, g.returns(y), feeds(1, 64), MODES["gptq"])
    assert result.size() < 0.33
    assert result.db() > 30


def between_layers(body, shape, opset=17, **stored):
    """A part that turns `a` into `z`, with a layer on either side whose ranges must be calibrated."""
    text = f"""g (float[{shape[0]},8] x) => (float[n,16] y) {{ a = MatMul(x, first) {body}
        rows = Reshape(z, flat) h = MatMul(rows, second) r = Relu(h) y = MatMul(r, third) }}"""
    layers = {"first": matrix(8, shape[1]), "second": matrix(shape[2], 64), "third": matrix(64, 16)}
    return network(text, opset, flat=[-1, shape[2]], **layers, **stored)


TREES = """nodes_treeids=[0,0,0,1], nodes_nodeids=[0,1,2,0], nodes_featureids=[1,0,0,0], nodes_values=[0.1,0.0,0.0,0.0],
    nodes_modes=["BRANCH_LEQ","LEAF","LEAF","LEAF"], nodes_truenodeids=[1,0,0,0], nodes_falsenodeids=[2,0,0,0],
    target_treeids=[0,0,1], target_nodeids=[1,2,0], target_ids=[0,1,1], target_weights=[2.0,3.0,-1.0], n_targets=2"""
SIX = "coefficients=[1.0,2.0,-1.0,0.5,0.3,-2.0]"
REGIONS = "m = Reshape(a, map) z = RoiAlign<output_height=2, output_width=3, {}>(m, boxes, images)"
EXECUTED = {
    "scaler": ("z = ai.onnx.ml.Scaler<offset=[1.0,2.0,3.0], scale=[2.0,0.5,1.0]>(a)", 3, 3),
    "normalizer": ('z = ai.onnx.ml.Normalizer<norm="L1">(a)', 3, 3),
    "binarizer": ("z = ai.onnx.ml.Binarizer<threshold=0.3>(a)", 3, 3),
    "imputer": ("p = Relu(a) z = ai.onnx.ml.Imputer<imputed_value_floats=[-4.0], replaced_value_float=0.0>(p)", 3, 3),
    "extractor": ("z = ai.onnx.ml.ArrayFeatureExtractor(a, images)", 3, 3),
    "vectorizer": ("p = Exp(a) z = ai.onnx.ml.FeatureVectorizer<inputdimensions=[3,3]>(a, p)", 3, 6),
    "one hot": ("i = Cast<to=7>(a) z = ai.onnx.ml.OneHotEncoder<cats_int64s=[-1,0,1]>(i)", 3, 3),
    "regressor": (f"z = ai.onnx.ml.LinearRegressor<{SIX}, intercepts=[1.0,5.0], targets=2>(a)", 3, 2),
    "classifier": (
        f"l, z = ai.onnx.ml.LinearClassifier<{SIX}, intercepts=[1.0,0.0,0.0], classlabels_ints=[0,1,2], "
        'post_transform="SOFTMAX">(a)',
        2,
        3,
    ),
    "support vectors": (
        'z = ai.onnx.ml.SVMRegressor<kernel_type="RBF", kernel_params=[0.5,0.0,3.0], n_supports=2, rho=[0.2], '
        "coefficients=[1.0,-2.0], support_vectors=[1.0,0.0,0.0,1.0]>(a)",
        2,
        1,
    ),
    "trees": (f"z = ai.onnx.ml.TreeEnsembleRegressor<{TREES}>(a)", 3, 2),
    "regions": (REGIONS.format("sampling_ratio=0"), 40, 6),
    "region peaks": (
        REGIONS.format(
            'mode="max", spatial_scale=0.5, sampling_ratio=2, coordinate_transformation_mode="output_half_pixel"'
        ),
        40,
        6,
    ),
    "attention": ("t = Reshape(a, tokens) z = com.microsoft.Attention<num_heads=2>(t, qkv, bias, seen)", 40, 8),
    "fused product": ("t = Reshape(a, tokens) z = com.microsoft.FusedMatMul<alpha=0.3, transA=1>(t, t)", 40, 8),
}


@pytest.mark.parametrize("name", EXECUTED)
def test_the_range_measured_behind_an_operator_is_the_runtimes(tmp_path, name):
    body, inputs, outputs = EXECUTED[name]
    boxes = np.array([[0, 0, 4, 3], [1.2, 0.4, 3.1, 2.9], [-2, 1, 7, 6]], np.float32)
    others = {"map": [2, 2, 4, 5], "boxes": boxes, "images": [1, 0, 1], "tokens": [2, 5, 8], "qkv": matrix(8, 24)}
    others |= {"bias": normal(24), "seen": np.int32([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])}
    model = between_layers(body, (2, inputs, outputs), **{key: it for key, it in others.items() if key in body})
    lines = ['quantize = { scheme = "QAsymmU8", effort = "fast" }', 'refine.method = "minmax"', ACCEPT]
    samples = feeds(2, 8)
    scale = Result(tmp_path, model, samples, *lines).stored()["r_scale"]
    model.graph.output.append(helper.make_tensor_value_info("r", onnx.TensorProto.FLOAT, None))
    run = session(model.SerializeToString()).run
    assert 255 * scale == pytest.approx(max(run(["r"], sample)[0].max() for sample in samples[:48]), rel=1e-4)


@pytest.mark.parametrize("draw", ["RandomNormalLike(a)", "RandomUniform<shape=[2,32]>()", "Bernoulli(chance)"])
def test_both_sides_of_the_comparison_get_the_same_random_numbers(tmp_path, draw):
    model = between_layers(f"chance = Sigmoid(k) n = {draw} z = Add(a, n)", (2, 32, 32), k=normal(32))
    result = Result(tmp_path, model, feeds(2, 8), 'quantize.scheme = "QAsymmU8"')
    assert result.reported_db() > 28


def test_a_predicted_length_is_the_float_networks_on_both_sides(tmp_path):
    body = """d = ReduceSumSquare<keepdims=0>(a) c = Ceil(d) n = Cast<to=7>(c) steps = Range(zero, n, one)
        f = Cast<to=1>(steps) column = Unsqueeze(f, axis) wave = Sin(column) z = Mul(wave, a)"""
    model = between_layers(body, (1, 32, 32), zero=np.int64(0), one=np.int64(1), axis=[1])
    result = Result(tmp_path, model, feeds(1, 8), 'quantize.scheme = "QAsymmU8"', 'quantize.effort = "fast"')
    assert result.reported_db() > 25


@pytest.mark.parametrize(
    ("output", "tail"),
    [
        ("string[1,1] z", "i = ArgMax<axis=1>(y) z = ai.onnx.ml.ArrayFeatureExtractor(names, i)"),
        ("seq(float[1,1]) z", "z = SplitToSequence<axis=1>(y)"),
        ("float[1] z", "m = Reshape(y, square) d = Det(m) z = Sigmoid(d)"),
    ],
)
def test_an_operator_that_no_layer_follows_does_not_stop_the_run(tmp_path, output, tail):
    text = f"g (float[1,64] x) => (float[1,4] y, {output}) {{ h = MatMul(x, w) r = Relu(h) y = MatMul(r, v) {tail} }}"
    model = network(text, w=matrix(64, 64), v=matrix(64, 4), square=[1, 2, 2])
    model.graph.initializer.append(numpy_helper.from_array(np.array(list("abcd"), object), "names"))
    result = Result(tmp_path, model, feeds(1, 64), 'quantize = { scheme = "QAsymmU16", target = "qnn" }')
    assert result.db() > 35


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_weights_that_are_not_numbers_are_the_networks_fault(tmp_path, bad):
    w = matrix(64, 64)
    w[3, 5] = bad
    model = network("g (float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=w)
    error = json.dumps(Result(tmp_path, model, feeds(1, 64), exits=2).summary["error"])
    assert "weights `w` hold NaN or infinity" in error
    assert "sample" not in error
