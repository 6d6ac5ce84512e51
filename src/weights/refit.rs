//! Refit: ridge regression for the weights that best give the float layer's output from the quantized input.

use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve;
use faer::{Accum, Mat, MatMut, MatRef, Par, reborrow::ReborrowMut};
use rayon::prelude::*;

use super::hessian::Hessian;
use super::{LayerFit, Method};
use crate::error::Result;
use crate::plan::weights::{Matrix, STRIP};
use crate::tensor::Tensor;

pub struct Refit;

impl Method for Refit {
    fn needs_patches(&self) -> bool {
        true
    }

    fn improve(&self, fit: &mut LayerFit<'_>) -> Result<()> {
        if fit.layer.keeps_signs {
            return Ok(());
        }
        let (linear, input) = (&fit.layer.linear, fit.input);
        let (columns, mut matrix) =
            (linear.columns(), Matrix::stored(linear, fit.float_weights).strip(0..linear.rows()));
        let of_group = |(rows, hessian): (&mut [f32], &Hessian)| {
            let Some(factor) = hessian.factor(input) else { return };
            let quantized = hessian.gather(&input.patches.quantized, &input.mean.quantized);
            let excess = hessian.gather(&input.patches.float, &input.mean.float) - &quantized;
            rows.par_chunks_mut(STRIP * columns).for_each(|strip| {
                let mut ordered = hessian.ordered(strip);
                refit(ordered.as_mut(), factor, &quantized, &excess);
                for (index, row) in strip.chunks_exact_mut(columns).enumerate() {
                    hessian
                        .order
                        .iter()
                        .enumerate()
                        .for_each(|(position, &column)| row[column] = ordered[(index, position)]);
                }
            });
        };
        matrix.par_chunks_mut(linear.rows() / linear.groups() * columns).zip(fit.hessians()).for_each(of_group);
        fit.refitted = Some(linear.to_stored(&Tensor::vector(matrix)));
        Ok(())
    }
}

/// Moves rows of weights to those that best give the float output from the quantized input.
/// `excess` is the float input minus the quantized one.
fn refit(mut rows: MatMut<'_, f32>, factor: MatRef<'_, f32>, quantized: &Mat<f32>, excess: &Mat<f32>) {
    let mut missing = Mat::<f32>::zeros(rows.nrows(), excess.ncols());
    matmul(&mut missing, Accum::Replace, rows.rb_mut(), excess, 1.0, Par::Seq);
    let middle = excess.ncols() / 2;
    let [first, second] = [0..middle, middle..excess.ncols()].map(|half| {
        let mut pull = Mat::<f32>::zeros(rows.ncols(), rows.nrows());
        let (patches, missing) = (quantized.get(.., half.clone()), missing.get(.., half));
        matmul(&mut pull, Accum::Replace, patches, missing.transpose(), 1.0, Par::Seq);
        triangular_solve::solve_lower_triangular_in_place(factor, pull.as_mut(), Par::Seq);
        pull
    });
    // The change is trusted as far as the two halves of the samples agree on it. The rest would fit their noise.
    let (mut change, dispute) = (&first + &second, (first - second).squared_norm_l2());
    change *= faer::Scale((1.0 - dispute / change.squared_norm_l2()).max(0.0));
    triangular_solve::solve_upper_triangular_in_place(factor.transpose(), change.as_mut(), Par::Seq);
    if change.is_all_finite() {
        rows += change.transpose();
    }
}
