//! The weights of operators that are no plain layer: recurrent ones, Einsum, and products of other forms.

use itertools::Itertools;

use super::{Network, Node, TFLITE_DOMAIN, ValueId};
use crate::tensor::Tensor;

/// A constant that a node multiplies by. As a matrix, it has a row for each result that it gives.
#[derive(Debug, Clone, PartialEq)]
pub struct WeightInput {
    pub slot: usize,
    pub weight: ValueId,
    /// The shape of the weights as stored.
    pub shape: Vec<usize>,
    /// The axes that make up a row, in rising order. A scale is the same along them.
    pub summed: Vec<usize>,
}

impl WeightInput {
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn columns(&self) -> usize {
        self.summed.iter().map(|&axis| self.shape[axis]).product()
    }

    pub fn rows(&self) -> usize {
        self.count() / self.columns()
    }

    /// The shape of a value per row that broadcasts against the stored weights.
    pub fn row_shape(&self) -> Vec<usize> {
        (0..self.shape.len()).map(|axis| if self.summed.contains(&axis) { 1 } else { self.shape[axis] }).collect()
    }

    fn order(&self) -> Vec<usize> {
        (0..self.shape.len()).filter(|axis| !self.summed.contains(axis)).chain(self.summed.iter().copied()).collect()
    }

    /// Stored weights as `[rows, columns]`.
    pub fn to_matrix(&self, stored: &Tensor) -> Tensor {
        stored.permuted(&self.order()).reshaped([self.rows(), self.columns()])
    }

    /// The inverse of [`Self::to_matrix`].
    pub fn to_stored(&self, matrix: &Tensor) -> Tensor {
        matrix.unpermuted(&self.shape, &self.order())
    }
}

impl Network {
    /// Empty for a node that [`Self::linear`] covers.
    pub fn weight_inputs(&self, node: &Node) -> Vec<WeightInput> {
        let of_slot = |slot: usize| {
            let weight = node.input(slot).filter(|&weight| self[weight].is_f32())?;
            let shape = self[weight].constant.as_ref()?.shape();
            (shape.len() > 1 && !shape.contains(&0)).then_some(())?;
            let rule = if node.domain == TFLITE_DOMAIN { tflite_axes } else { onnx_axes };
            let summed = rule(node, slot, shape.len()).filter(|summed| !summed.is_empty())?;
            Some(WeightInput { slot, weight, shape: shape.to_vec(), summed })
        };
        let inputs = (0..node.inputs.len()).filter_map(of_slot).collect_vec();
        if inputs.is_empty() || self.linear(node).is_some() { Vec::new() } else { inputs }
    }
}

/// The axis that a matrix product sums over in one operand.
fn depth_axis(slot: usize, rank: usize, is_transposed: bool) -> usize {
    if (slot == 0) == is_transposed { rank - 2 } else { rank - 1 }
}

fn onnx_axes(node: &Node, slot: usize, rank: usize) -> Option<Vec<usize>> {
    Some(match (node.domain.as_str(), node.op.as_str(), slot) {
        ("", "LSTM" | "GRU" | "RNN", 1 | 2) if rank == 3 => vec![2],
        ("", "MatMul" | "Gemm", 0 | 1) | ("com.microsoft", "FusedMatMul", 0 | 1) => {
            vec![depth_axis(slot, rank, node.int(["transA", "transB"][slot]).unwrap_or(0) != 0)]
        }
        ("", "Conv" | "DeformConv", 1) => (1..rank).collect(),
        ("", "ConvTranspose", 1) => (0..rank).filter(|&axis| axis != 1).collect(),
        ("", "Einsum", _) => einsum_axes(node.text("equation")?, slot, rank)?,
        ("com.microsoft", "Attention", 1) => vec![0],
        ("com.microsoft", "EmbedLayerNormalization", 2..=4) => vec![1],
        _ => return None,
    })
}

/// The axes of an operand whose letters the result lacks.
fn einsum_axes(equation: &str, slot: usize, rank: usize) -> Option<Vec<usize>> {
    let equation = equation.replace(' ', "");
    let (operands, result) = equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
    let term = operands.split(',').nth(slot).filter(|_| operands.contains(','))?;
    let (leading, trailing) = term.split_once("...").unwrap_or((term, ""));
    let first_trailing = rank.checked_sub(trailing.len()).filter(|&first| first >= leading.len())?;
    let is_summed =
        |letter: char| result.map_or(operands.matches(letter).count() > 1, |result| !result.contains(letter));
    let letters = leading.chars().zip(0..).chain(trailing.chars().zip(first_trailing..));
    Some(letters.filter(|&(letter, _)| is_summed(letter)).map(|(_, axis)| axis).collect())
}

/// A TFLite tensor's scales run along one axis only.
fn tflite_axes(node: &Node, slot: usize, rank: usize) -> Option<Vec<usize>> {
    let kept = match (node.op.as_str(), slot) {
        ("LSTM" | "UNIDIRECTIONAL_SEQUENCE_LSTM", 1..=8 | 16)
        | ("BIDIRECTIONAL_SEQUENCE_LSTM", 1..=8 | 16 | 18..=25 | 33)
        | ("RNN" | "UNIDIRECTIONAL_SEQUENCE_RNN" | "SVDF", 1 | 2)
        | ("BIDIRECTIONAL_SEQUENCE_RNN", 1 | 2 | 5 | 6)
        | ("FULLY_CONNECTED" | "CONV_2D", 1) => 0,
        ("BATCH_MATMUL", 0 | 1) => depth_axis(slot, rank, node.int(["adj_x", "adj_y"][slot]).unwrap_or(0) == 0),
        _ => return None,
    };
    Some((0..rank).filter(|&axis| axis != kept).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_einsum_sums_over_the_letters_that_its_result_lacks() {
        let cases: [(&str, usize, usize, Option<&[usize]>); 6] = [
            ("btd,dhk->bthk", 1, 3, Some(&[0])),
            ("hkd, bthk -> btd", 0, 3, Some(&[0, 1])),
            ("...d,...od->...o", 1, 4, Some(&[3])),
            ("ij,jk", 1, 2, Some(&[0])),
            ("ij->i", 0, 2, None),
            ("i,ijk->jk", 1, 2, None),
        ];
        for (equation, slot, rank, summed) in cases {
            assert_eq!(einsum_axes(equation, slot, rank).as_deref(), summed, "{equation}");
        }
    }

    #[test]
    fn each_head_of_a_product_has_rows_of_its_own() {
        let input = WeightInput { slot: 1, weight: ValueId(0), shape: vec![2, 2, 3], summed: vec![1] };
        let stored = Tensor::from_vec([2, 2, 3], (0..12i32).collect());
        let matrix = input.to_matrix(&stored);
        assert_eq!((matrix.shape(), &matrix.to_i64()[..8]), (&[6, 2][..], &[0, 3, 1, 4, 2, 5, 6, 9][..]));
        assert_eq!((input.to_stored(&matrix), input.row_shape()), (stored, vec![2, 1, 3]));
    }
}
