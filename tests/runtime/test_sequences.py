"""Language models, decoders behind an encoder, and streams, each judged on ONNX Runtime through its own state."""

import subprocess
import sys
import wave

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser
from onnx_support import ROOT, kernels, quantline, session, sqnr_db, summary
from small_case import normal
from verdict_support import figures, matrix

BLOCKS = ["--set=quantize.weight-bits=4", "--set=quantize.granularity=block"]


def save(path, text, **stored):
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in stored.items())
    onnx.save(model, path)


def divergence(expected, actual):
    p, q = (side - np.logaddexp.reduce(side.astype(np.float64), -1, keepdims=True) for side in (expected, actual))
    return np.mean(np.sum(np.exp(p) * (p - q), -1))


def fill_in(folder, network, *values):
    """Runs `init`, and puts the values in place of its blanks."""
    quantline("init", network, cwd=folder)
    pipeline = (folder / network).with_suffix(".toml")
    pipeline.write_text(pipeline.read_text().replace('= "?"', "= {}").format(*values))
    return pipeline.name


@pytest.fixture
def language_model(tmp_path):
    sizes = ["--layers=3", "--width=128", "--words=200"]
    subprocess.run([sys.executable, "-B", ROOT / "benches" / "decoder.py", tmp_path, *sizes], check=True)
    return tmp_path


def cached_logits(path):
    """Of fresh texts: a prompt of 24 tokens, and then eight cached steps."""
    network, rows = session(path), []
    names = [given.name for given in network.get_inputs()[2:]]
    for ids in np.random.default_rng(5).integers(0, 200, (24, 1, 32)):
        past = [np.zeros((1, 1, 0, 64), np.float32)] * len(names)
        for start, end in zip([0, *range(24, 32)], range(24, 33), strict=True):
            feed = {"input_ids": ids[:, start:end], "attention_mask": np.ones((1, end), np.int64)}
            logits, *past = network.run(None, feed | dict(zip(names, past, strict=True)))
            rows.append(logits[0])
    return np.concatenate(rows)


def measured_and_reported(folder, *settings):
    (output,) = summary("model.toml", *settings, cwd=folder)["accuracy"]["outputs"]
    assert output["kind"] == "tokens" and "perplexity" in figures(output)
    return divergence(*map(cached_logits, (folder / "model.onnx", folder / "out" / "model.onnx"))), figures(output)[
        "kl"
    ]


def test_a_language_model_keeps_small_weights_as_it_runs_and_its_divergence_is_reported(language_model):
    measured, reported = measured_and_reported(language_model)
    assert measured < 0.01 and measured == pytest.approx(reported, rel=0.25)
    fused = kernels(language_model / "out" / "model.onnx")
    at_run_time = fused["DynamicQuantizeMatMul"] + fused["MatMulIntegerToFloat"]
    assert at_run_time > 0 and fused["MatMulNBits"] > 0 and at_run_time + fused["MatMulNBits"] == 16


def test_four_bits_use_the_samples_at_the_default_effort(language_model):
    anything = "--set=accuracy.min-sqnr-db=-inf"
    nearest, _ = measured_and_reported(language_model, *BLOCKS, anything, "--set=quantize.effort=fast")
    measured, reported = measured_and_reported(language_model, *BLOCKS, anything)
    assert measured < 0.8 * nearest and measured == pytest.approx(reported, rel=0.25)


def test_arrays_for_a_decoder_may_leave_out_its_cache(language_model):
    ids = np.loadtxt(language_model / "text.txt", np.int64)
    np.savez(language_model / "ids.npz", input_ids=ids, attention_mask=np.ones_like(ids))
    from_text = summary("model.toml", cwd=language_model)
    from_arrays = summary("model.toml", '--set=calibration=[{ arrays = "ids.npz" }]', cwd=language_model)
    assert from_arrays["accuracy"] == from_text["accuracy"]


def test_a_decoder_is_calibrated_from_sound_through_its_encoder(tmp_path):
    save(
        tmp_path / "encoder_model.onnx",
        """g (float[1,80,100] input_features) => (float[1,100,32] last_hidden_state) {
            frames = Transpose<perm=[0,2,1]>(input_features) last_hidden_state = MatMul(frames, w) }""",
        w=matrix(1, 80, 32),
    )
    save(
        tmp_path / "decoder_model.onnx",
        """g (int64[1,n] input_ids, float[1,t,32] encoder_hidden_states) => (float[1,n,128] logits) {
            e = Gather(table, input_ids) k = Transpose<perm=[0,2,1]>(encoder_hidden_states) s = MatMul(e, k)
            p = Softmax(s) c = MatMul(p, encoder_hidden_states) o = MatMul(c, w) h = Add(o, e)
            logits = MatMul(h, v) }""",
        table=normal(2, 128, 32),
        w=matrix(3, 32, 32),
        v=matrix(4, 32, 128),
    )
    (tmp_path / "preprocessor_config.json").write_text(
        '{"feature_extractor_type": "WhisperFeatureExtractor", "chunk_length": 1}'
    )
    (tmp_path / "generation_config.json").write_text('{"decoder_start_token_id": 7, "forced_decoder_ids": [[1, 9]]}')
    for index in range(8):
        with wave.open(str(tmp_path / f"{index}.wav"), "wb") as sound:
            sound.setparams((1, 2, 22050, 0, "NONE", ""))
            sound.writeframes((np.sin(np.arange(20000) ** 1.3 / (20 + 9 * index)) * 9000).astype("<i2").tobytes())
    assert summary(fill_in(tmp_path, "encoder_model.onnx", '"*.wav"'), cwd=tmp_path)["accuracy"]["samples"] == 8
    pipeline = fill_in(tmp_path, "decoder_model.onnx", '"*.wav"')
    assert "prompt = [7, 9]" in (tmp_path / pipeline).read_text()
    (output,) = summary(pipeline, cwd=tmp_path)["accuracy"]["outputs"]
    assert (output["kind"], output["samples"]) == ("tokens", 8) and 0 < figures(output)["kl"] < 0.01


def test_a_stream_holds_up_on_its_own_state(tmp_path):
    """Its state fades slowly, so errors that are small in one step add up over a hundred."""
    rotation = np.linalg.qr(normal(1, 48, 48))[0] * np.float32(0.995)
    save(
        tmp_path / "stream.onnx",
        """g (float[1,48] x, float[1,48] state) => (float[1,48] y, float[1,48] state_out) {
            a = MatMul(x, w) b = MatMul(state, r) state_out = Add(a, b) y = MatMul(state_out, v) }""",
        w=matrix(2, 48, 48),
        r=rotation,
        v=matrix(3, 48, 48),
    )
    for index in range(6):
        np.save(tmp_path / f"{index}.npy", normal(10 + index, 300, 48))
    (output,) = summary(fill_in(tmp_path, "stream.onnx", '"*.npy"'), cwd=tmp_path)["accuracy"]["outputs"]

    def streamed(path):
        network, state, rows = session(tmp_path / path), np.zeros((1, 48), np.float32), []
        for x in normal(99, 300, 1, 48):
            y, state = network.run(None, {"x": x, "state": state})
            rows.append(y)
        return np.array(rows)

    measured = sqnr_db(streamed("stream.onnx"), streamed("out/stream.int8.onnx"))
    assert (output["name"], output["samples"]) == ("y", 6)
    assert measured > 22 and measured == pytest.approx(output["sqnr_db"], abs=2)
