//! Rounds a layer's weights for the least error in its output rather than in each weight.
//!
//! With `H` the Gram matrix of the layer's input patches, a row's output error is `e' H e`. One Cholesky
//! factor of the damped `H` serves both the ridge refit and the rounding.

use faer::linalg::matmul::matmul;
use faer::linalg::matmul::triangular::{BlockStructure, matmul as triangular_matmul};
use faer::linalg::{cholesky::llt, triangular_solve};
use faer::{Accum, Mat, MatMut, MatRef, Par, dyn_stack, reborrow::ReborrowMut};
use itertools::{Itertools, izip};
use rayon::prelude::*;

use crate::error::Result;
use crate::plan::weights::{Grid, Matrix, WeightParams, lane_sum, round_small};
use crate::plan::{Layer, Weights};
use crate::settings::{Granularity, Methods};

/// Columns that are rounded one by one before their errors are passed on in one product.
const BLOCK: usize = 48;
/// Columns of the Gram matrix that one thread takes at a time.
const PANEL: usize = 192;
/// Damping, as a share of a column's power: the least, and what is added at one patch per column. The rows of
/// a dense layer repeat each other more than a convolution's patches do, as the same words recur.
const LEAST_DAMPING: f32 = 0.002;
const PATCH_DAMPING: f32 = 0.5;
const ROW_DAMPING: f32 = 2.0;
/// Rows shorter than this owe more to luck in rounding than to clipping, so many scales are worth a try.
const SHORT_ROW: usize = 64;
/// The Gram matrix of a longer row takes too much time and memory.
const LONGEST_ROW: usize = 8192;

/// A layer's input in the float network and in the quantized one.
pub struct Observed {
    pub means: [Vec<f32>; 2],
    /// The same draw of patches from both, one after the other.
    pub patches: [Vec<f32>; 2],
}

/// What rounding needs to know of one group's input. Columns are in order of rising power.
struct Curvature {
    /// The matrix column at each position.
    order: Vec<usize>,
    /// By matrix column.
    powers: Vec<f32>,
    /// The lower Cholesky factor of the damped Gram matrix.
    factor: Option<Mat<f32>>,
    /// Patches of the quantized input, and what the float input has more, a row each.
    refit: Option<[Mat<f32>; 2]>,
}

/// With `centred`, a bias will take up the mean error, so only the rest counts.
pub fn requantize(
    layer: &Layer,
    matrix: &Matrix<'_>,
    floors: &[f32],
    observed: &Observed,
    methods: Methods,
    centred: bool,
) -> Result<Weights> {
    let (linear, grid) = (&layer.linear, layer.grid());
    let distrust = if linear.window.is_some() { PATCH_DAMPING } else { ROW_DAMPING };
    let of_group = |group: usize| {
        Curvature::new(observed, group * grid.columns..(group + 1) * grid.columns, methods, centred, distrust)
    };
    let groups: Vec<_> = (0..linear.groups()).into_par_iter().map(of_group).collect();
    let rows_per_group = linear.rows() / linear.groups();
    Weights::by_strips(linear, &grid, matrix, |first, strip| {
        let mut steps = Vec::new();
        let (mut row, mut rest) = (first, strip);
        while !rest.is_empty() {
            let count = (rows_per_group - row % rows_per_group).min(rest.len() / grid.columns);
            let (rows, later) = rest.split_at_mut(count * grid.columns);
            steps.extend(groups[row / rows_per_group].quantize(&grid, rows, &floors[row..], methods));
            (row, rest) = (row + count, later);
        }
        steps
    })
}

impl Curvature {
    fn new(
        observed: &Observed,
        columns: std::ops::Range<usize>,
        methods: Methods,
        centred: bool,
        distrust: f32,
    ) -> Self {
        let width = observed.means[0].len();
        let count = observed.patches[0].len() / width;
        let patches = |side: usize| observed.patches[side].chunks_exact(width).map(|patch| &patch[columns.clone()]);
        let means = [0, 1].map(|side| {
            observed.means[side][columns.clone()].iter().map(|&m| if centred { m } else { 0.0 }).collect_vec()
        });
        let mut powers = vec![0.0; columns.len()];
        for patch in patches(1) {
            izip!(&mut powers, patch, &means[1]).for_each(|(power, x, mean)| *power += (x - mean) * (x - mean));
        }
        let order = (0..powers.len()).sorted_by(|&a, &b| powers[a].total_cmp(&powers[b])).collect_vec();
        if !(methods.refit || methods.compensated_rounding) || order.len() > LONGEST_ROW {
            return Self { order, powers, factor: None, refit: None };
        }
        // A patch in each column, so that filling one reads one.
        let gather = |side: usize| {
            let mut gathered = Mat::<f32>::zeros(order.len(), count);
            for (index, patch) in patches(side).enumerate() {
                izip!(gathered.col_as_slice_mut(index), &order)
                    .for_each(|(slot, &column)| *slot = patch[column] - means[side][column]);
            }
            gathered
        };
        let quantized = gather(1);
        let mut gram = lower_gram(quantized.as_ref());
        // Few patches make chance correlations, which the rounding would trust.
        let scarcity = order.len() as f32 / count.max(1) as f32;
        let damping = LEAST_DAMPING + distrust * scarcity;
        let typical = powers.iter().sum::<f32>() / powers.len() as f32;
        for (position, &column) in order.iter().enumerate() {
            gram[(position, position)] += damping * powers[column].midpoint(typical);
        }
        let mut scratch = dyn_stack::MemBuffer::new(llt::factor::cholesky_in_place_scratch::<f32>(
            order.len(),
            Par::Seq,
            Default::default(),
        ));
        let stack = dyn_stack::MemStack::new(&mut scratch);
        let factored =
            llt::factor::cholesky_in_place(gram.as_mut(), Default::default(), Par::Seq, stack, Default::default());
        let refit = methods.refit.then(|| {
            let excess = gather(0) - &quantized;
            [quantized, excess]
        });
        Self { order, powers, factor: factored.is_ok().then_some(gram), refit }
    }

    /// Replaces rows of weights by their codes, and returns their steps.
    fn quantize(&self, grid: &Grid, rows: &mut [f32], floors: &[f32], methods: Methods) -> Vec<WeightParams> {
        let count = rows.len() / grid.columns;
        let mut ordered =
            Mat::from_fn(count, grid.columns, |row, position| rows[row * grid.columns + self.order[position]]);
        if let (Some(factor), Some(patches)) = (&self.factor, &self.refit) {
            refit(ordered.as_mut(), factor.as_ref(), patches);
            for (position, &column) in self.order.iter().enumerate() {
                (0..count).for_each(|row| rows[row * grid.columns + column] = ordered[(row, position)]);
            }
        }
        let searches = methods.weight_scale_search && grid.form.pin.is_none();
        let fit = |(row, &floor): (&[f32], &f32)| {
            let of_span = |span: &std::ops::Range<usize>| match grid.form.granularity {
                Granularity::Tensor => WeightParams { scale: floor, zero: 0.0 },
                _ if searches => search_step(grid, &row[span.clone()], &self.powers[span.clone()], floor),
                _ => grid.fit(&row[span.clone()], floor, [1.0; 2]),
            };
            grid.spans.iter().map(of_span).collect_vec()
        };
        let mut steps = rows.chunks_exact(grid.columns).zip(floors).flat_map(fit).collect_vec();
        match self.factor.as_ref().filter(|_| methods.compensated_rounding) {
            Some(factor) => {
                let mut losses = self.compensate(grid, ordered.clone(), factor.as_ref(), &steps, rows);
                // The scale that suits nearest rounding is only a guess at the one that suits this.
                let (first, mut codes) = (steps.clone(), rows.to_vec());
                for change in scale_changes(grid).filter(|_| searches) {
                    let changed = |(step, floor): (&WeightParams, &f32)| WeightParams {
                        scale: (step.scale * change).max(*floor),
                        ..*step
                    };
                    let tried = first.iter().zip(floors).map(changed).collect_vec();
                    for (row, loss) in self
                        .compensate(grid, ordered.clone(), factor.as_ref(), &tried, &mut codes)
                        .into_iter()
                        .enumerate()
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
    fn compensate(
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

/// Moves rows of weights to those that best give the float output from the quantized input.
fn refit(mut rows: MatMut<'_, f32>, factor: MatRef<'_, f32>, [quantized, excess]: &[Mat<f32>; 2]) {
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
