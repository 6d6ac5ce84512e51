//! Gradients of products that are no layer, such as those of two activations. Each is another product.

use itertools::Itertools;

use super::arrays::{reshape, scale, sum_to};
use crate::error::{Result, bail};
use crate::exec::Program;
use crate::exec::array::{Array, broadcast};
use crate::exec::call::Call;
use crate::exec::ops::movers::permute;
use crate::ir::Node;

/// Swaps the last two axes.
fn transposed(matrices: &Array) -> Result<Array> {
    let Some(rows) = matrices.rank().checked_sub(2) else { bail!("only matrices can be transposed") };
    permute(matrices, &(0..rows).chain([rows + 1, rows]).collect_vec())
}

/// The gradient of one of two factors. `product` runs a MatMul.
fn of_factor(product: &Program, [left, right]: [Array; 2], slot: usize, gradient: Array) -> Result<Array> {
    match slot {
        0 => sum_to(&product.apply([gradient, transposed(&right)?])?, left.shape()),
        _ => sum_to(&product.apply([transposed(&left)?, gradient])?, right.shape()),
    }
}

pub fn matmul(product: &Program, call: &Call<'_>, slot: usize, gradient: &Array) -> Result<Array> {
    let (left, right) = (call.input(0)?, call.input(1)?);
    // A vector counts as a row on the left and as a column on the right.
    let left = if left.rank() == 1 { reshape(left, &[1, left.count()])? } else { left.clone() };
    let right = if right.rank() == 1 { reshape(right, &[right.count(), 1])? } else { right.clone() };
    let ([left_batch @ .., height, _], [right_batch @ .., _, width]) = (left.shape(), right.shape()) else {
        bail!("a factor has no axes");
    };
    let gradient = reshape(gradient, &[broadcast(left_batch, right_batch)?, vec![*height, *width]].concat())?;
    reshape(&of_factor(product, [left, right], slot, gradient)?, call.input(slot)?.shape())
}

pub fn gemm(product: &Program, call: &Call<'_>, slot: usize, gradient: &Array) -> Result<Array> {
    let factor = |name| call.node.float(name).unwrap_or(1.0);
    if slot >= 2 {
        return scale(&sum_to(gradient, call.input(slot)?.shape())?, factor("beta"));
    }
    let oriented = |slot: usize, matrix: &Array| {
        if call.flag(["transA", "transB"][slot], false) { transposed(matrix) } else { Ok(matrix.clone()) }
    };
    let factors = [oriented(0, call.input(0)?)?, oriented(1, call.input(1)?)?];
    oriented(slot, &of_factor(product, factors, slot, scale(gradient, factor("alpha"))?)?)
}

/// For each operand of an Einsum, the equation of its gradient: that operand and the result trade places.
/// `None` if the result is implicit, or an operand has a diagonal or an axis that no other term has.
pub fn einsum_gradients(node: &Node) -> Option<Vec<String>> {
    let equation = node.text("equation")?.replace(' ', "");
    let (operands, result) = equation.split_once("->")?;
    let operands = operands.split(',').collect_vec();
    (operands.len() == node.inputs.len()).then_some(())?;
    let swapped = |slot: usize| {
        let mut terms = operands.clone();
        let own = std::mem::replace(&mut terms[slot], result);
        let terms = terms.join(",");
        let is_plain = own.chars().filter(|&label| label != '.').all_unique();
        (is_plain && own.chars().all(|label| terms.contains(label))).then(|| format!("{terms}->{own}"))
    };
    (0..operands.len()).map(swapped).collect()
}

/// `swapped` runs the slot's equation from [`einsum_gradients`].
pub fn einsum(swapped: &Program, call: &Call<'_>, slot: usize, gradient: &Array) -> Result<Array> {
    let operand = |index| if index == slot { Ok(gradient.clone()) } else { call.input(index).cloned() };
    let operands: Vec<_> = (0..call.node.inputs.len()).map(operand).try_collect()?;
    sum_to(&swapped.apply(operands)?, call.input(slot)?.shape())
}
