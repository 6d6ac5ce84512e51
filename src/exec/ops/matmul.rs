//! Batched products of two activations.

use super::movers::permute;
use crate::error::{Result, bail};
use crate::exec::array::{Array, Layout, broadcast};
use crate::exec::buffer::Buffer;
use crate::exec::call::{Call, Outcome};
use crate::exec::kernels::gemm::{Packed, Rows, Start, Strided};
use crate::ir::operators::onnx::fused_order;
use crate::tensor::Tensor;

pub fn matmul(call: &mut Call<'_>) -> Result<Outcome> {
    product(call, call.input(0)?, call.input(1)?)
}

/// ONNX Runtime's FusedMatMul.
pub fn fused(call: &mut Call<'_>) -> Result<Outcome> {
    let operand = |slot| call.input(slot).and_then(|given| permute(given, &fused_order(call.node, slot, given.rank())));
    let (left, right, alpha) = (operand(0)?, operand(1)?, call.node.float("alpha").unwrap_or(1.0));
    let scaled = Tensor::vector(left.floats()?.iter().map(|x| x * alpha).collect());
    product(call, &Array::from(scaled).relabelled(left.layout), &right)
}

fn product(call: &mut Call<'_>, left: &Array, right: &Array) -> Result<Outcome> {
    // A vector counts as a row on the left and as a column on the right, and that axis is left out of the result.
    let (has_rows, has_columns) = (left.rank() != 1, right.rank() != 1);
    let left = if has_rows {
        left.arranged(false)?.into_owned()
    } else {
        left.relabelled(Layout::standard([1, left.count()]))
    };
    let right = if has_columns {
        right.arranged(false)?.into_owned()
    } else {
        right.relabelled(Layout::standard([right.count(), 1]))
    };
    let ([left_batch @ .., height, depth], [right_batch @ .., same, width]) = (left.shape(), right.shape()) else {
        return Ok(Outcome::Declined);
    };
    if depth != same {
        bail!("cannot multiply the shapes {:?} and {:?}", left.shape(), right.shape());
    }
    let (height, depth, width) = (*height, *depth, *width);
    let batch = Layout::standard(broadcast(left_batch, right_batch)?);
    let own_axes = has_rows.then_some(height).into_iter().chain(has_columns.then_some(width));
    let layout = Layout::standard(Vec::from_iter(batch.shape.iter().copied().chain(own_axes)));
    if layout.checked_count()? == 0 || depth == 0 {
        return Ok(Array::build(left.dtype, layout, |zeros, _| zeros.fill(0))?.into());
    }
    if !left.dtype.is_float() {
        // rten keeps the axis of a vector in some cases.
        return if has_rows && has_columns {
            Ok(Outcome::Declined)
        } else {
            bail!("cannot multiply a vector of integers")
        };
    }
    let pairs = matrix_numbers(left_batch, &batch)?.into_iter().zip(matrix_numbers(right_batch, &batch)?);

    let (left, right) = (left.floats()?, right.floats()?);
    let starts: Vec<_> = (0..height).map(|row| row * depth).collect();
    let rows: Vec<_> = (0..depth).map(|row| row * width).collect();
    let run = 0..depth;
    call.produce(layout, |sink| {
        let mut last = None;
        for (index, (first, second)) in pairs.enumerate() {
            last.take_if(|(number, _)| *number != second);
            let (_, packed) = last.get_or_insert_with(|| {
                let data = bytemuck::cast_slice(&right[second as usize * depth * width..]);
                (second, Packed::new(Strided { data, rows: &rows, width, column_stride: 1 }, Buffer::scratch))
            });
            let data = &left[first as usize * height * depth..];
            for block in packed.blocks(height) {
                let out = &mut sink.data()[(index * height + block.start) * width..];
                let left = Rows { data, starts: &starts[block.clone()], runs: std::slice::from_ref(&run) };
                packed.multiply(left, Start::Zero, out, width, Default::default());
                sink.finished((index * height + block.end) * width);
            }
        }
    })
}

/// For each product of the batch, the index of the operand's matrix that is broadcast to it.
fn matrix_numbers(own: &[usize], batch: &Layout) -> Result<Vec<i64>> {
    let numbers = (0..Layout::standard(own).checked_count()? as i64).collect();
    Array::from(Tensor::from_vec(own, numbers)).stretched(batch.clone())?.integers()
}
