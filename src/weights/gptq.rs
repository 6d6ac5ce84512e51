//! Rounds a layer's weights for the least error in its output rather than in each weight: by GPTQ, in which the
//! columns that are still to be rounded make up for the errors of the others, and by a search for each row's scale.

use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatRef, Par};
use itertools::{Itertools, izip};
use rayon::prelude::*;

use super::hessian::Hessian;
use super::{LayerFit, Method};
use crate::error::Result;
use crate::plan::Weights;
use crate::plan::weights::{Grid, Matrix, WeightParams, lane_sum, round_small};
use crate::settings::Granularity;

/// Columns that are rounded one by one before their errors are passed on in one product.
const BLOCK: usize = 48;
/// Rows shorter than this owe more to luck in rounding than to clipping, so many scales are worth a try.
const SHORT_ROW: usize = 64;

/// With neither switch, it rounds to nearest.
#[derive(Clone, Copy)]
pub struct Rounding {
    pub compensates: bool,
    pub searches_scales: bool,
}

impl Method for Rounding {
    fn needs_patches(&self) -> bool {
        true
    }

    fn improve(&self, fit: &mut LayerFit<'_>) -> Result<()> {
        if fit.layer.keeps_signs {
            return Ok(());
        }
        let (linear, grid, hessians) = (&fit.layer.linear, fit.layer.grid(), fit.hessians());
        let matrix = Matrix::stored(linear, fit.refitted.as_ref().unwrap_or(fit.float_weights));
        let mut floors = fit.scale_floors.clone();
        grid.level(&matrix, &mut floors);
        let factors: Vec<_> =
            hessians.par_iter().map(|hessian| self.compensates.then(|| hessian.factor(fit.input))?).collect();
        let rows_per_group = linear.rows() / linear.groups();
        let rounded = Weights::by_strips(linear, &grid, &matrix, |first, strip| {
            let mut steps = Vec::new();
            let (mut row, mut rest) = (first, strip);
            while !rest.is_empty() {
                let (group, count) =
                    (row / rows_per_group, (rows_per_group - row % rows_per_group).min(rest.len() / grid.columns));
                let (rows, later) = rest.split_at_mut(count * grid.columns);
                steps.extend(hessians[group].quantize(&grid, rows, &floors[row..], factors[group], *self));
                (row, rest) = (row + count, later);
            }
            steps
        })?;
        *fit.weights = Weights { bias: fit.weights.bias.take(), is_optimized: true, ..rounded };
        Ok(())
    }
}

impl Hessian {
    /// Replaces rows of weights by their codes, and returns their steps. With a Cholesky factor, it uses GPTQ.
    fn quantize(
        &self,
        grid: &Grid,
        rows: &mut [f32],
        floors: &[f32],
        factor: Option<MatRef<'_, f32>>,
        method: Rounding,
    ) -> Vec<WeightParams> {
        let searches = method.searches_scales && grid.form.pin.is_none();
        let fit = |(row, &floor): (&[f32], &f32)| {
            let of_span = |span: &std::ops::Range<usize>| match grid.form.granularity {
                Granularity::Tensor => WeightParams { scale: floor, zero: 0.0 },
                _ if searches => search_step(grid, &row[span.clone()], &self.powers[span.clone()], floor),
                _ => grid.fit(&row[span.clone()], floor, [1.0; 2]),
            };
            grid.spans.iter().map(of_span).collect_vec()
        };
        let mut steps = rows.chunks_exact(grid.columns).zip(floors).flat_map(fit).collect_vec();
        match factor {
            Some(factor) => {
                let ordered = self.ordered(rows);
                let mut losses = self.gptq(grid, ordered.clone(), factor, &steps, rows);
                // The scale that suits nearest rounding is only a guess at the one that suits this.
                let (first, mut codes) = (steps.clone(), rows.to_vec());
                for change in scale_changes(grid).filter(|_| searches) {
                    let changed = |(step, floor): (&WeightParams, &f32)| WeightParams {
                        scale: (step.scale * change).max(*floor),
                        ..*step
                    };
                    let tried = first.iter().zip(floors).map(changed).collect_vec();
                    for (row, loss) in
                        self.gptq(grid, ordered.clone(), factor, &tried, &mut codes).into_iter().enumerate()
                    {
                        if loss < losses[row] {
                            (losses[row], steps[row]) = (loss, tried[row]);
                            let span = row * grid.columns..(row + 1) * grid.columns;
                            rows[span.clone()].copy_from_slice(&codes[span]);
                        }
                    }
                }
            }
            None => {
                for (row, steps) in rows.chunks_exact_mut(grid.columns).zip(steps.chunks_exact(grid.spans.len())) {
                    grid.spans.iter().zip(steps).for_each(|(span, &step)| grid.round(&mut row[span.clone()], step));
                }
            }
        }
        steps
    }

    /// Rounds from the most powerful column down, each to cancel the errors of those before it.
    /// Returns each row's output error.
    fn gptq(
        &self,
        grid: &Grid,
        mut errors: Mat<f32>,
        factor: MatRef<'_, f32>,
        steps: &[WeightParams],
        codes: &mut [f32],
    ) -> Vec<f32> {
        let (count, (lowest, highest)) = (errors.nrows(), grid.codes());
        let mut losses = vec![0.0; count];
        // A partner that is not rounded yet sets no limit.
        codes.fill(0.0);
        for start in (0..grid.columns).step_by(BLOCK).rev() {
            let end = grid.columns.min(start + BLOCK);
            let mut carried = Mat::<f32>::zeros(count, end - start);
            let coupling = factor.get(end.., start..end);
            matmul(&mut carried, Accum::Replace, errors.get(.., end..), coupling, 1.0, Par::Seq);
            for position in (start..end).rev() {
                let column = self.order[position];
                let span = grid.spans.partition_point(|span| span.end <= column);
                // Until now this column of `errors` held the weights.
                let weights = errors.col_as_slice_mut(position);
                for (row, (weight, carried)) in
                    weights.iter_mut().zip(carried.col_as_slice(position - start)).enumerate()
                {
                    let (step, codes) = (steps[row * grid.spans.len() + span], &mut codes[row * grid.columns..]);
                    let ideal = (*weight + carried / factor[(position, position)]) / step.scale + step.zero;
                    let nearest = round_small(ideal.clamp(lowest, highest));
                    codes[column] =
                        grid.partners(column).fold(nearest, |code, partner| Grid::beside(code, codes[partner]));
                    *weight -= (codes[column] - step.zero) * step.scale;
                    losses[row] += (*weight * factor[(position, position)] + carried).powi(2);
                }
                for earlier in start..position {
                    let coupling = factor[(position, earlier)];
                    izip!(carried.col_as_slice_mut(earlier - start), &*weights)
                        .for_each(|(sum, error)| *sum += coupling * error);
                }
            }
        }
        losses
    }
}

/// The factors to try on a row's one scale.
fn scale_changes(grid: &Grid) -> impl Iterator<Item = f32> {
    let (count, least, spacing) = match (grid.form.granularity, grid.form.bits, grid.columns) {
        (Granularity::Channel, 4, ..SHORT_ROW) => (32, 0.7, 0.0225),
        (Granularity::Channel, 4, _) => (3, 0.9, 0.17),
        (Granularity::Channel, _, ..SHORT_ROW) => (16, 0.99, 0.007),
        _ => (0, 1.0, 0.0),
    };
    (0..count).map(move |index| least + spacing * index as f32)
}

/// The step whose nearest rounding has the least error, each weight counting by its input's power.
fn search_step(grid: &Grid, weights: &[f32], powers: &[f32], floor: f32) -> WeightParams {
    let least = if grid.form.bits == 4 { 0.4 } else { 0.7 };
    let mut codes = weights.to_vec();
    let mut error_of = |shrink: [f32; 2]| {
        let step = grid.fit(weights, floor, shrink);
        codes.copy_from_slice(weights);
        grid.round(&mut codes, step);
        izip!(&mut codes, weights).for_each(|(code, weight)| *code = weight - (*code - step.zero) * step.scale);
        (lane_sum(&codes, powers, |error, power| error * error * power), step)
    };
    let shrinks =
        |count: usize, least: f32| (0..count).map(move |index| 1.0 - (1.0 - least) * index as f32 / count as f32);
    let candidates = match (grid.form.zero_points, weights.len()) {
        (true, _) => shrinks(5, 0.7).cartesian_product(shrinks(5, 0.7)).map(<[f32; 2]>::from).collect_vec(),
        (false, ..SHORT_ROW) => shrinks(64, least).map(|shrink| [shrink; 2]).collect(),
        (false, _) => shrinks(16, least).map(|shrink| [shrink; 2]).collect(),
    };
    let best = candidates.into_iter().map(&mut error_of).min_by(|a, b| a.0.total_cmp(&b.0));
    best.map_or_else(|| grid.fit(weights, floor, [1.0; 2]), |(_, step)| step)
}
