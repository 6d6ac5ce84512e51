//! Gradients of the fused attention operators in which language models are exported.

use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatRef, Par};
use itertools::izip;

use super::arrays::{scale, zeros};
use crate::error::{Error, Result, bail};
use crate::exec::Program;
use crate::exec::array::{Array, Layout};
use crate::exec::call::Call;
use crate::exec::kernels::rows;

/// RotaryEmbedding, whose sines are in `sine_slot`. A rotation's transpose is the rotation by the opposite angle.
pub fn rotary_embedding(rotation: &Program, sine_slot: usize, call: &Call<'_>, gradient: &Array) -> Result<Array> {
    let given = |slot: usize| match call.optional(slot)? {
        Some(_) if slot == 0 => Ok(Some(gradient.clone())),
        Some(sines) if slot == sine_slot => scale(sines, -1.0).map(Some),
        other => Ok(other.cloned()),
    };
    let inputs: Result<Vec<_>> = (0..call.node.inputs.len()).map(given).collect();
    rotation.apply(inputs?.into_iter().flatten())
}

/// GroupQueryAttention: the gradient of its queries, keys or values, or of all three where they are packed in slot 0.
pub fn group_query(call: &Call<'_>, slot: usize, gradients: &[Option<Array>]) -> Result<Option<Array>> {
    let (0..=2, Some(Some(gradient))) = (slot, gradients.first()) else { return Ok(None) };
    if call.node.inputs.iter().skip(9).any(Option::is_some) || gradients.iter().skip(1).any(Option::is_some) {
        bail!("positions, biases and gradients of the cache have no rule");
    }
    // The cache that the operator returns has all keys, already rotated.
    let cached = |slot| {
        let value = call.node.output(slot).ok_or_else(|| Error::new("the cache is not returned"))?;
        call.scope.array(value)?.arranged(false)
    };
    let (input, keys, values, gradient) =
        (call.input(0)?.arranged(false)?, cached(1)?, cached(2)?, gradient.arranged(false)?);
    let (&[batch, length, width], &[_, key_heads, total, size]) = (gradient.shape(), keys.shape()) else {
        bail!("the shapes have no rule");
    };
    let (heads, input_width, packed_width) = (width / size, input.layout.row(), width + 2 * key_heads * size);
    let (input, keys, values, gradient) = (input.floats()?, keys.floats()?, values.floats()?, gradient.floats()?);
    let (rotary, scores) = (Rotary::of(call)?, Scores::of(call, size));
    let mut packed = zeros(batch * length * packed_width);
    for (item, last) in call.input(5)?.integers()?.into_iter().enumerate().take(batch) {
        let past = (last as usize + 1).saturating_sub(length);
        for head in 0..heads {
            let key_head = head / (heads / key_heads);
            // Each matrix has a column per token.
            let of_head = |data: &[f32], width: usize| {
                Mat::from_fn(size, length, |at, token| data[(item * length + token) * width + head * size + at])
            };
            let [keys, values] = [&keys, &values].map(|cache| {
                let own = &cache[(item * key_heads + key_head) * total * size..][..(past + length) * size];
                MatRef::from_column_major_slice(own, size, past + length)
            });
            let (mut queries, results) = (of_head(&input, input_width), of_head(&gradient, width));
            rotary.turn(&mut queries, past, 1.0);
            let mut weights = product(keys.transpose(), queries.as_ref());
            let mut slopes = product(values.transpose(), results.as_ref());
            for token in 0..length {
                scores.step_back(weights.col_as_slice_mut(token), slopes.col_as_slice_mut(token), past + token + 1);
            }
            let mut of_queries = product(keys, slopes.as_ref());
            let mut of_keys = product(queries.as_ref(), slopes.get(past.., ..).transpose());
            let of_values = product(results.as_ref(), weights.get(past.., ..).transpose());
            rotary.turn(&mut of_queries, past, -1.0);
            rotary.turn(&mut of_keys, past, -1.0);
            let places = [head, heads + key_head, heads + key_heads + key_head];
            for (place, part) in izip!(places, [of_queries, of_keys, of_values]) {
                for token in 0..length {
                    let sums = &mut packed[(item * length + token) * packed_width + place * size..];
                    izip!(sums, part.col_as_slice(token)).for_each(|(sum, term)| *sum += term);
                }
            }
        }
    }
    let packed = Array::from_buffer(Layout::standard([batch, length, packed_width]), packed);
    let (own, start) = (Layout::standard(call.input(slot)?.shape()), [0, width, width + key_heads * size][slot]);
    packed.picked(own.clone(), &own.walk(start, &packed.layout.strides())).map(Some)
}

fn product(left: MatRef<'_, f32>, right: MatRef<'_, f32>) -> Mat<f32> {
    let mut result = Mat::zeros(left.nrows(), right.ncols());
    matmul(&mut result, Accum::Replace, left, right, 1.0, Par::Seq);
    result
}

/// How products of queries and keys become attention weights.
struct Scores {
    scale: f32,
    /// Scores pass a tanh of this height.
    cap: Option<f32>,
    window: usize,
}

impl Scores {
    fn of(call: &Call<'_>, head_size: usize) -> Self {
        let set = |name| call.node.float(name).filter(|&value| value != 0.0);
        let window = call.node.int("local_window_size").filter(|&size| size > 0);
        Self {
            scale: set("scale").unwrap_or((head_size as f32).sqrt().recip()),
            cap: set("softcap"),
            window: window.map_or(usize::MAX, |size| size as usize),
        }
    }

    /// For a query that sees the keys before `end`, turns its products into weights, and the weights' gradients into
    /// those of the products.
    fn step_back(&self, products: &mut [f32], gradients: &mut [f32], end: usize) {
        let start = end.saturating_sub(self.window);
        for row in [&mut *products, &mut *gradients] {
            row[..start].fill(0.0);
            row[end..].fill(0.0);
        }
        let (weights, gradients) = (&mut products[start..end], &mut gradients[start..end]);
        let mut slopes = vec![self.scale; weights.len()];
        for (score, slope) in izip!(&mut *weights, &mut slopes) {
            *score *= self.scale;
            if let Some(cap) = self.cap {
                let squashed = (*score / cap).tanh();
                (*score, *slope) = (cap * squashed, *slope * (1.0 - squashed * squashed));
            }
        }
        rows::softmax(weights, end - start);
        let mean: f32 = izip!(&*weights, &*gradients).map(|(weight, gradient)| weight * gradient).sum();
        izip!(gradients, &*weights, slopes).for_each(|(g, weight, slope)| *g = weight * (*g - mean) * slope);
    }
}

/// The rotary embedding that the operator applies itself. Without one, it has no pairs.
#[derive(Default)]
struct Rotary<'a> {
    cosines: std::borrow::Cow<'a, [f32]>,
    sines: std::borrow::Cow<'a, [f32]>,
    pairs: usize,
    is_interleaved: bool,
}

impl<'a> Rotary<'a> {
    fn of(call: &Call<'a>) -> Result<Self> {
        if !call.flag("do_rotary", false) {
            return Ok(Self::default());
        }
        let (cosines, sines) = (call.input(7)?, call.input(8)?);
        let (pairs, is_interleaved) = (cosines.layout.row(), call.flag("rotary_interleaved", false));
        Ok(Self { cosines: cosines.floats()?, sines: sines.floats()?, pairs, is_interleaved })
    }

    /// Turns each column by its position's angles, forwards or back. The first is at position `first`.
    fn turn(&self, tokens: &mut Mat<f32>, first: usize, direction: f32) {
        for token in 0..tokens.ncols() {
            let (x, row) = (tokens.col_as_slice_mut(token), (first + token) * self.pairs);
            for pair in 0..self.pairs {
                let (a, b) = if self.is_interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + self.pairs) };
                let (cosine, sine) = (self.cosines[row + pair], direction * self.sines[row + pair]);
                (x[a], x[b]) = (x[a] * cosine - x[b] * sine, x[a] * sine + x[b] * cosine);
            }
        }
    }
}
