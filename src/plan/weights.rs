//! Weight scales and nearest rounding, a strip of matrix rows at a time.

use std::ops;

use rayon::prelude::*;

use crate::error::{Result, bail};
use crate::ir::Linear;
use crate::scheme::Range;
use crate::settings::Granularity;
use crate::stats::Extent;
use crate::tensor::Tensor;

/// Rows that are copied out together: few enough for the cache, enough to use whole cache lines.
pub const STRIP: usize = 32;
/// Two codes of one sign that add up to this keep their products with any two bytes within 16 bits.
const PAIR_LIMIT: f32 = 128.0;
/// The scale of a row of zeros. Its product with any activation scale is still a normal float.
const LEAST_SCALE: f32 = 1e-15;

/// How a layer's weights are stored. Codes are signed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct WeightForm {
    pub bits: u8,
    pub granularity: Granularity,
    pub block_size: usize,
    pub zero_points: bool,
    /// The kernel adds neighbouring products in 16 bits.
    pub saturates: bool,
    /// A range from an override.
    pub pin: Option<Range>,
}

/// `weight = scale * (code - zero)`
#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct WeightParams {
    pub scale: f32,
    pub zero: f32,
}

/// A layer's quantized weights.
#[derive(Debug, Clone)]
pub struct Weights {
    /// One `i8` each, in the stored weights' shape.
    pub codes: Tensor,
    /// For each matrix row, one step per span of [`Grid::spans`]. Per tensor, all are equal.
    pub steps: Vec<WeightParams>,
    /// In floats. Accuracy methods may have changed or added it.
    pub bias: Option<Vec<f32>>,
    pub range: Range,
    pub power: Power,
    /// Whether a method has chosen the codes or steps, so that a recipe must hold them.
    pub is_optimized: bool,
}

/// The sums of the squared weights and of their squared errors.
#[derive(Debug, Clone, Copy, Default)]
pub struct Power {
    pub signal: f64,
    pub noise: f64,
}

/// Float weights, read as matrix rows straight from their stored bytes.
pub struct Matrix<'a> {
    elements: &'a [[u8; 4]],
    rows: usize,
    row_stride: usize,
    column_offsets: Vec<usize>,
}

/// The codes that one matrix row can take.
#[derive(Clone)]
pub struct Grid {
    pub form: WeightForm,
    /// The runs of columns that share a step.
    pub spans: Vec<ops::Range<usize>>,
    pub columns: usize,
    /// Columns from one saturating pair to the next. With an odd channel count, kernels differ in
    /// which neighbours they pair, so all neighbours count.
    pair_stride: Option<usize>,
}

impl<'a> Matrix<'a> {
    pub fn stored(linear: &Linear, weights: &'a Tensor) -> Self {
        let stride = |axis: usize| linear.shape[axis + 1..].iter().product::<usize>();
        let column_offsets = linear.axes[1..].iter().fold(vec![0], |outer, &axis| {
            let (size, stride) = (linear.shape[axis], stride(axis));
            outer.iter().flat_map(|offset| (0..size).map(move |index| offset + index * stride)).collect()
        });
        let elements = weights.bytes().as_chunks().0;
        Self { elements, rows: linear.rows(), row_stride: stride(linear.axes[0]), column_offsets }
    }

    /// Some rows, one after the other.
    pub fn strip(&self, rows: ops::Range<usize>) -> Vec<f32> {
        let columns = self.column_offsets.len();
        let mut strip = vec![0.0; rows.len() * columns];
        if self.row_stride == 1 {
            for (column, offset) in self.column_offsets.iter().enumerate() {
                let source = &self.elements[offset + rows.start..offset + rows.end];
                for (row, bytes) in strip.chunks_exact_mut(columns).zip(source) {
                    row[column] = f32::from_le_bytes(*bytes);
                }
            }
        } else {
            for (row, out) in rows.zip(strip.chunks_exact_mut(columns)) {
                let source = &self.elements[row * self.row_stride..];
                out.iter_mut().zip(&self.column_offsets).for_each(|(x, &at)| *x = f32::from_le_bytes(source[at]));
            }
        }
        strip
    }

    /// Every strip of rows with its first row's number, in parallel.
    pub fn strips(&self) -> impl IndexedParallelIterator<Item = (usize, Vec<f32>)> {
        let firsts = (0..self.rows).into_par_iter().step_by(STRIP);
        firsts.map(|first| (first, self.strip(first..self.rows.min(first + STRIP))))
    }
}

/// Rounds to the nearest integer, ties to even, in a form that every SIMD level has.
pub fn round_small(value: f32) -> f32 {
    const SHIFT: f32 = 12_582_912.0;
    (value + SHIFT) - SHIFT
}

fn extent(values: &[f32]) -> Extent {
    let mut extent = Extent::default();
    extent.add(values);
    extent
}

/// Sums in fixed lanes, which the compiler can vectorize without changing the result.
pub fn lane_sum(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    let mut lanes = [0.0; 16];
    let ((a_chunks, a_rest), (b_chunks, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        (0..16).for_each(|lane| lanes[lane] += term(a[lane], b[lane]));
    }
    lanes.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(&a, &b)| term(a, b)).sum::<f32>()
}

impl Grid {
    pub fn new(linear: &Linear, form: WeightForm) -> Self {
        let (columns, run) = (linear.columns(), linear.group_inputs());
        let blocks = |start: usize| {
            let firsts = (start..start + run).step_by(form.block_size);
            firsts.map(move |first| first..first.saturating_add(form.block_size).min(start + run))
        };
        let spans = match form.granularity {
            Granularity::Block => (0..columns).step_by(run).flat_map(blocks).collect(),
            _ => std::iter::once(0..columns).collect(),
        };
        Self { form, spans, columns, pair_stride: form.saturates.then_some(2 - run % 2) }
    }

    /// The lowest and highest code. Runtimes ask for symmetric 8-bit weights to leave out -128.
    pub fn codes(&self) -> (f32, f32) {
        match (self.form.bits, self.form.zero_points) {
            (4, _) => (-8.0, 7.0),
            (_, true) => (-128.0, 127.0),
            (_, false) => (-127.0, 127.0),
        }
    }

    /// The finest step, with a scale of at least `floor`, that holds `shrink` times a span's weights.
    pub fn fit(&self, weights: &[f32], floor: f32, shrink: [f32; 2]) -> WeightParams {
        let (lowest, highest) = self.codes();
        let range = self.form.pin.unwrap_or_else(|| extent(weights).range);
        let (min, max) = (range.min.min(0.0) * shrink[0], range.max.max(0.0) * shrink[1]);
        let floor = floor.max(LEAST_SCALE);
        if self.form.zero_points {
            let scale = ((max - min) / (highest - lowest)).max(floor);
            return WeightParams { scale, zero: round_small(lowest - min / scale).clamp(lowest, highest) };
        }
        // One less than the limit leaves room for both codes to round up.
        let pairs = self.pair_stride.map_or(0.0, |stride| {
            let sums: Vec<_> = weights.windows(2).step_by(stride).map(|pair| pair[0] + pair[1]).collect();
            extent(&sums).range.magnitude() * shrink[1] / (PAIR_LIMIT - 1.0)
        });
        WeightParams { scale: (max / highest).max(min / lowest).max(pairs).max(floor), zero: 0.0 }
    }

    /// The columns whose products a kernel may add to this column's in 16 bits.
    pub fn partners(&self, column: usize) -> impl Iterator<Item = usize> {
        let partners = match self.pair_stride {
            None => [None, None],
            Some(1) => [column.checked_sub(1), Some(column + 1)],
            Some(_) => [Some(column ^ 1), None],
        };
        partners.into_iter().flatten().filter(|&partner| partner < self.columns)
    }

    /// The code nearest to `code` that cannot saturate beside `partner`.
    pub fn beside(code: f32, partner: f32) -> f32 {
        code.clamp(-PAIR_LIMIT - partner.min(0.0), PAIR_LIMIT - partner.max(0.0))
    }

    /// Replaces a span's weights by their nearest codes.
    pub fn round(&self, weights: &mut [f32], step: WeightParams) {
        let (lowest, highest) = self.codes();
        weights.iter_mut().for_each(|w| *w = round_small((*w / step.scale + step.zero).clamp(lowest, highest)));
        match self.pair_stride {
            Some(1) => (1..weights.len()).for_each(|i| weights[i] = Self::beside(weights[i], weights[i - 1])),
            Some(_) => weights.as_chunks_mut().0.iter_mut().for_each(|[a, b]| *b = Self::beside(*b, *a)),
            None => {}
        }
    }

    /// With one scale for the whole tensor, raises every row's floor to the scale that the neediest takes.
    pub fn level(&self, matrix: &Matrix<'_>, floors: &mut [f32]) {
        if self.form.granularity == Granularity::Tensor {
            let of_strip = |(first, strip): (usize, Vec<f32>)| {
                let rows = strip.chunks_exact(self.columns).zip(&floors[first..]);
                rows.map(|(row, &floor)| self.fit(row, floor, [1.0; 2]).scale).fold(0.0, f32::max)
            };
            let shared = matrix.strips().map(of_strip).reduce(|| 0.0, f32::max);
            floors.fill(shared);
        }
    }
}

impl Weights {
    /// Quantizes a matrix strip by strip. `quantize` gets a strip's first row number and its weights,
    /// replaces them by their codes, and returns their steps.
    pub fn by_strips(
        linear: &Linear,
        grid: &Grid,
        matrix: &Matrix<'_>,
        quantize: impl Fn(usize, &mut [f32]) -> Vec<WeightParams> + Sync,
    ) -> Result<Self> {
        let mut codes = vec![0i8; linear.rows() * grid.columns];
        let of_strip = |((first, weights), out): ((usize, Vec<f32>), &mut [i8])| {
            let mut rounded = weights.clone();
            let steps = quantize(first, &mut rounded);
            out.iter_mut().zip(&rounded).for_each(|(out, &code)| *out = code as i8);
            restore(grid, &mut rounded, &steps);
            let power =
                [lane_sum(&weights, &weights, |w, _| w * w), lane_sum(&weights, &rounded, |w, r| (w - r) * (w - r))];
            (steps, extent(&weights), power)
        };
        let strips: Vec<_> = matrix.strips().zip(codes.par_chunks_mut(STRIP * grid.columns)).map(of_strip).collect();
        let (mut steps, mut whole, mut power) = (Vec::new(), Extent::default(), Power::default());
        for (strip_steps, extent, [signal, noise]) in strips {
            steps.extend(strip_steps);
            whole.merge(&extent);
            power = Power { signal: power.signal + f64::from(signal), noise: power.noise + f64::from(noise) };
        }
        if whole.non_finite {
            bail!("its weights hold NaN or infinity");
        }
        let codes = linear.to_stored(&Tensor::vector(codes));
        Ok(Self { codes, steps, bias: None, range: grid.form.pin.unwrap_or(whole.range), power, is_optimized: false })
    }

    /// The weights that the codes stand for, as matrix rows.
    pub fn restored(&self, linear: &Linear, grid: &Grid) -> Vec<f32> {
        let mut matrix = linear.to_matrix(&self.codes).to_f32().into_owned();
        restore(grid, &mut matrix, &self.steps);
        matrix
    }

    /// The same as the network stores them.
    pub fn restored_as_stored(&self, linear: &Linear, grid: &Grid) -> Tensor {
        if linear.axes != [1, 0] {
            return linear.to_stored(&Tensor::vector(self.restored(linear, grid)));
        }
        // Most dense layers are stored by columns, and turning them twice would take longer than the rest.
        let (rows, mut floats) = (linear.rows(), Vec::with_capacity(self.codes.count()));
        for (index, span) in grid.spans.iter().enumerate() {
            let steps: Vec<_> = self.steps[index..].iter().step_by(grid.spans.len()).copied().collect();
            for codes in self.codes.bytes()[span.start * rows..span.end * rows].chunks_exact(rows) {
                floats.extend(
                    codes.iter().zip(&steps).map(|(&code, step)| (f32::from(code as i8) - step.zero) * step.scale),
                );
            }
        }
        Tensor::from_vec(&linear.shape[..], floats)
    }

    /// The smallest and the largest scale.
    pub fn scales(&self) -> Range {
        self.steps.iter().map(|step| Range::of(step.scale, step.scale)).fold(Range::EMPTY, Range::union)
    }
}

/// Turns rows of codes back into weights.
fn restore(grid: &Grid, rows: &mut [f32], steps: &[WeightParams]) {
    for (row, steps) in rows.chunks_exact_mut(grid.columns).zip(steps.chunks_exact(grid.spans.len())) {
        for (span, step) in grid.spans.iter().zip(steps) {
            row[span.clone()].iter_mut().for_each(|code| *code = (*code - step.zero) * step.scale);
        }
    }
}
