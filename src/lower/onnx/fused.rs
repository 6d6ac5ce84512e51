//! ONNX Runtime's own operators on integer weights, for what it would not fuse by itself.

use super::{Qdq, compute, constant};
use crate::ir::{Attribute, Node, ValueId};
use crate::lower::edges::Draft;
use crate::plan::{Compute, Layer, Weights};
use crate::scheme::Rounding;
use crate::settings::Granularity;
use crate::tensor::{DType, Tensor};

const MICROSOFT: &str = "com.microsoft";
/// MatMulNBits rounds its input to 8 bits and sums in integers, as it does where the runtime makes the node.
const INTEGER_ACCURACY: i64 = 4;

fn sizes(draft: &mut Draft, after: ValueId, suffix: &str, sizes: &[usize]) -> ValueId {
    constant(draft, after, suffix, Tensor::vector(sizes.iter().map(|&size| size as i64).collect()))
}

/// Rows of signed 4-bit codes as unsigned pairs, each row filled up to `width`.
fn packed(codes: &[i8], columns: usize, width: usize) -> Vec<u8> {
    let row = |row: &[i8]| {
        let unsigned = |column: usize| (row.get(column).unwrap_or(&0) + 8) as u8;
        (0..width).step_by(2).map(|column| unsigned(column) | unsigned(column + 1) << 4).collect::<Vec<_>>()
    };
    codes.chunks(columns).flat_map(row).collect()
}

/// The codes as `[rows, blocks, bytes]`. Those of 8 bits are computed from the signed matrix, which a table or another
/// kernel can then share.
fn block_codes(draft: &mut Draft, layer: &Layer, weights: &Weights, blocks: usize, size: usize) -> ValueId {
    let (weight, rows, columns) = (layer.weight, layer.linear.rows(), layer.linear.columns());
    let matrix = layer.linear.to_matrix(&weights.codes);
    if layer.form.bits == 4 {
        let pairs = packed(bytemuck::cast_slice(matrix.bytes()), columns, blocks * size);
        return constant(draft, weight, "quantized", Tensor::from_vec([rows, blocks, size / 2], pairs));
    }
    let mut codes = constant(draft, weight, "quantized", matrix);
    if blocks * size > columns {
        let pads = sizes(draft, weight, "pads", &[0, 0, 0, blocks * size - columns]);
        codes = compute(draft, "Pad", &[codes, pads], (weight, "padded"), DType::I8);
    }
    let bytes = compute(draft, "Cast", &[codes], (weight, "bytes"), DType::U8);
    let sign = constant(draft, weight, "sign", Tensor::scalar(128u8));
    let unsigned = compute(draft, "BitwiseXor", &[bytes, sign], (weight, "unsigned"), DType::U8);
    let shape = sizes(draft, weight, "shape", &[rows, blocks, size]);
    compute(draft, "Reshape", &[unsigned, shape], (weight, "blocks"), DType::U8)
}

/// Appends the MatMulNBits that the runtime makes of a DequantizeLinear only if one node of the same graph reads it.
pub(super) fn block_product(draft: &mut Draft, layer: &Layer, weights: &Weights, [input, product]: [ValueId; 2]) {
    let (weight, form, rows, columns) = (layer.weight, layer.form, layer.linear.rows(), layer.linear.columns());
    let size = if let Some(Rounding::Blocks { size, .. }) = layer.input_rounding { size } else { form.block_size };
    let blocks = columns.div_ceil(size);
    let codes = block_codes(draft, layer, weights, blocks, size);
    let scales =
        Tensor::from_vec([rows, weights.steps.len() / rows], weights.steps.iter().map(|it| it.scale).collect());
    let mut scales = constant(draft, weight, "scale", scales);
    if form.granularity != Granularity::Block {
        let shape = sizes(draft, weight, "scales_shape", &[rows, blocks]);
        scales = compute(draft, "Expand", &[scales, shape], (weight, "scales"), DType::F32);
    }
    let mut inputs = vec![input, codes, scales];
    if form.zero_points {
        let zeros: Vec<_> = weights.steps.iter().map(|step| step.zero as i8).collect();
        let zeros = match form.bits {
            4 => packed(&zeros, blocks, blocks),
            _ => zeros.iter().map(|zero| zero.cast_unsigned() ^ 128).collect(),
        };
        inputs.push(constant(draft, weight, "zero_point", Tensor::from_vec([rows, zeros.len() / rows], zeros)));
    }
    let node = draft.emit("MatMulNBits", &inputs, &[product]);
    MICROSOFT.clone_into(&mut node.domain);
    for (name, value) in [("K", columns), ("N", rows), ("bits", form.bits.into()), ("block_size", size)] {
        node.set_attribute(name, Attribute::Int(value as i64));
    }
    node.set_attribute("accuracy_level", Attribute::Int(INTEGER_ACCURACY));
}

impl Qdq<'_> {
    /// Appends a node that is no plain layer, with its weights as integers.
    pub(super) fn with_stored_inputs(&mut self, draft: &mut Draft, mut node: Node) {
        let in_integers = self.plan.compute(&node) == Compute::Runtime;
        for (stored, weights) in self.quantization.stored_inputs(self.plan, node.id) {
            let (input, weight) = (&stored.input, stored.input.weight);
            let codes = input.to_stored(&weights.codes);
            let scales = Tensor::from_vec(input.row_shape(), weights.steps.iter().map(|step| step.scale).collect());
            if !in_integers {
                let [codes, scales] =
                    [("quantized", codes), ("scale", scales)].map(|(role, it)| constant(draft, weight, role, it));
                let mut unscaled = compute(draft, "Cast", &[codes], (weight, "codes"), DType::F32);
                if !stored.column_scales.is_empty() {
                    let columns = constant(draft, weight, "column_scale", Tensor::vector(stored.column_scales.clone()));
                    unscaled = compute(draft, "Mul", &[unscaled, columns], (weight, "balanced"), DType::F32);
                }
                node.set_input(input.slot, compute(draft, "Mul", &[unscaled, scales], (weight, "float"), DType::F32));
            } else if node.is("LSTM") {
                let scales = scales.reshaped(&input.shape[..2]);
                let zeros = Tensor::from_vec(scales.shape(), vec![0i8; scales.count()]);
                node.set_input(input.slot, constant(draft, weight, "quantized", codes.permuted(&[0, 2, 1])));
                node.set_input(6 + 2 * input.slot, constant(draft, weight, "scale", scales));
                node.set_input(7 + 2 * input.slot, constant(draft, weight, "zero_point", zeros));
            } else if let Some(floats) = node.input(0) {
                let [quantized, scale, zero] = Self::quantize_at_runtime(draft, floats).map(Some);
                let codes = Some(constant(draft, weight, "quantized", codes));
                let scales = Some(constant(draft, weight, "scale", scales.reshaped([input.rows()])));
                let [bias, mask, past] = [2, 3, 4].map(|slot| node.input(slot));
                node.inputs = vec![quantized, codes, bias, scale, scales, mask, zero, None, past];
            }
        }
        if in_integers {
            node.remove_attribute("layout");
            node.op = if node.is("LSTM") { "DynamicQuantizeLSTM" } else { "QAttention" }.to_owned();
            MICROSOFT.clone_into(&mut node.domain);
        }
        draft.nodes.push(node);
    }
}
