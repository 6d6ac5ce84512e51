//! The Hessian of a layer's output error in its weights: the Gram matrix `H` of its input patches.
//!
//! A row of weights with the error `e` has the output error `e' H e`. One Cholesky factor of the damped `H` serves
//! both the refit and GPTQ.

use std::ops::Range;
use std::sync::OnceLock;

use faer::linalg::cholesky::llt;
use faer::linalg::matmul::matmul;
use faer::linalg::matmul::triangular::{BlockStructure, matmul as triangular_matmul};
use faer::{Accum, Mat, MatMut, MatRef, Par, dyn_stack};
use itertools::{Itertools, izip};
use rayon::prelude::*;

use super::LayerInput;
use crate::ir::Linear;

/// Columns of the Gram matrix that one thread takes at a time.
const PANEL: usize = 192;
/// Damping, as a share of a column's power: the least, and what is added at one patch per column. The rows of
/// a dense layer repeat each other more than a convolution's patches do, as the same words recur.
const LEAST_DAMPING: f32 = 0.002;
const PATCH_DAMPING: f32 = 0.5;
const ROW_DAMPING: f32 = 2.0;
/// The Gram matrix of a longer row takes too much time and memory.
const LONGEST_ROW: usize = 8192;

/// For one group of a layer's rows. Its positions are the matrix's columns in order of rising power.
pub struct Hessian {
    /// The matrix column at each position.
    pub order: Vec<usize>,
    /// The power of the input, by matrix column.
    pub powers: Vec<f32>,
    /// The group's part of a patch.
    columns: Range<usize>,
    is_centred: bool,
    damping: f32,
    factor: OnceLock<Option<Mat<f32>>>,
}

impl Hessian {
    pub fn of_groups(linear: &Linear, input: &LayerInput, is_centred: bool) -> Vec<Self> {
        let (length, width) = (linear.columns(), input.mean.float.len());
        // Few patches make chance correlations, which the rounding would trust.
        let scarcity = length as f32 / (input.patches.float.len() / width).max(1) as f32;
        let damping = LEAST_DAMPING + scarcity * if linear.window.is_some() { PATCH_DAMPING } else { ROW_DAMPING };
        let of_group = |group: usize| {
            let (columns, mut powers) = (group * length..(group + 1) * length, vec![0.0; length]);
            for patch in input.patches.quantized.chunks_exact(width) {
                for (power, x, mean) in
                    izip!(&mut powers, &patch[columns.clone()], &input.mean.quantized[columns.clone()])
                {
                    *power += (x - if is_centred { *mean } else { 0.0 }).powi(2);
                }
            }
            let order = (0..length).sorted_by(|&a, &b| powers[a].total_cmp(&powers[b])).collect_vec();
            Self { order, powers, columns, is_centred, damping, factor: OnceLock::new() }
        };
        (0..linear.groups()).into_par_iter().map(of_group).collect()
    }

    /// The group's part of some patches, by position, with one patch in each column.
    pub fn gather(&self, patches: &[f32], mean: &[f32]) -> Mat<f32> {
        let mut gathered = Mat::<f32>::zeros(self.order.len(), patches.len() / mean.len());
        let centres =
            mean[self.columns.clone()].iter().map(|&mean| if self.is_centred { mean } else { 0.0 }).collect_vec();
        for (index, patch) in patches.chunks_exact(mean.len()).enumerate() {
            let patch = &patch[self.columns.clone()];
            izip!(gathered.col_as_slice_mut(index), &self.order)
                .for_each(|(slot, &column)| *slot = patch[column] - centres[column]);
        }
        gathered
    }

    /// The lower Cholesky factor of the damped Gram matrix, unless rows are too long or the input is constant.
    pub fn factor(&self, input: &LayerInput) -> Option<MatRef<'_, f32>> {
        if self.factor.get().is_none() {
            // Computing it inside `get_or_init` could deadlock, since a thread that waits takes on other work.
            _ = self.factor.set(self.factorize(input));
        }
        self.factor.get()?.as_ref().map(Mat::as_ref)
    }

    fn factorize(&self, input: &LayerInput) -> Option<Mat<f32>> {
        let size = Some(self.order.len()).filter(|&size| size <= LONGEST_ROW)?;
        let mut gram = lower_gram(self.gather(&input.patches.quantized, &input.mean.quantized).as_ref());
        let typical = self.powers.iter().sum::<f32>() / size as f32;
        for (position, &column) in self.order.iter().enumerate() {
            gram[(position, position)] += self.damping * self.powers[column].midpoint(typical);
        }
        let mut scratch = dyn_stack::MemBuffer::new(llt::factor::cholesky_in_place_scratch::<f32>(
            size,
            Par::Seq,
            Default::default(),
        ));
        let stack = dyn_stack::MemStack::new(&mut scratch);
        llt::factor::cholesky_in_place(gram.as_mut(), Default::default(), Par::Seq, stack, Default::default()).ok()?;
        Some(gram)
    }

    /// Rows of weights, with their columns by position.
    pub fn ordered(&self, rows: &[f32]) -> Mat<f32> {
        let length = self.order.len();
        Mat::from_fn(rows.len() / length, length, |row, position| rows[row * length + self.order[position]])
    }
}

/// The lower half of `patches * patches'`, in panels that do not depend on the thread count.
fn lower_gram(patches: MatRef<'_, f32>) -> Mat<f32> {
    let size = patches.nrows();
    let mut gram = Mat::zeros(size, size);
    let mut panels = Vec::new();
    let mut rest = gram.as_mut();
    for first in (0..size).step_by(PANEL) {
        let (panel, later) = rest.split_at_col_mut(PANEL.min(size - first));
        panels.push((first, panel));
        rest = later;
    }
    panels.into_par_iter().with_max_len(1).for_each(|(first, panel): (usize, MatMut<'_, f32>)| {
        let end = first + panel.ncols();
        let own = patches.get(first..end, ..);
        let (diagonal, below) = panel.get_mut(first.., ..).split_at_row_mut(end - first);
        let (lower, whole) = (BlockStructure::TriangularLower, BlockStructure::Rectangular);
        triangular_matmul(diagonal, lower, Accum::Replace, own, whole, own.transpose(), whole, 1.0, Par::Seq);
        matmul(below, Accum::Replace, patches.get(end.., ..), own.transpose(), 1.0, Par::Seq);
    });
    gram
}
