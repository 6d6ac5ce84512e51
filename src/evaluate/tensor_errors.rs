//! The error of tensors inside a network, from an even draw of their elements.

use std::collections::BTreeMap;

use super::Judge;
use crate::calibrate::{SampleRun, Tokens, observe};
use crate::error::Result;
use crate::exec::{Observer, Program};
use crate::ir::ValueId;
use crate::sample::Sample;
use crate::scheme::{Params, Range};
use crate::stats::Histogram;
use crate::tensor::View;

/// Elements drawn from one tensor of one sample.
const DRAWN: usize = 2048;

/// A value to compare, and how the quantized network rounds it, if it does.
#[derive(Debug, Clone, Copy)]
pub struct Watch {
    pub value: ValueId,
    pub params: Option<Params>,
    /// Clipping beyond this is no error, since no reader can tell.
    pub relevant: Range,
}

/// Sums of squares.
#[derive(Debug, Clone, Default)]
pub struct TensorError {
    pub signal: f64,
    /// From rounding the float network's tensor.
    pub own: f64,
    /// From that and everything before it.
    pub accumulated: f64,
    /// Of the float network's drawn elements.
    pub histogram: Histogram,
}

/// Drawn elements, each with a tag of its position and layout so that only like is compared with like.
struct Draw {
    drawn: BTreeMap<ValueId, Vec<(u32, f32)>>,
    tokens: Tokens,
}

/// One error for each watch. `float` is the network that `simulation` simulates, so that their tensors match.
pub fn tensor_errors(
    judge: &Judge,
    float: &Program,
    simulation: &Program,
    watches: &[Watch],
    run: &SampleRun<'_>,
) -> Result<Vec<TensorError>> {
    let of_sample = |_, sample: &Sample| {
        let [mut floats, mut simulated] = [(); 2].map(|()| [Draw::new(watches, judge.padding.tokens(sample))]);
        let outputs = observe(float, std::slice::from_ref(sample), &mut floats)?.swap_remove(0);
        observe(simulation, &[judge.with_choices(sample, &outputs)], &mut simulated)?;
        Ok(floats[0].errors(&simulated[0], watches))
    };
    let mut total = vec![TensorError::default(); watches.len()];
    run.each(of_sample, |errors| total.iter_mut().zip(errors).for_each(|(total, error)| *total += error))?;
    Ok(total)
}

impl Draw {
    fn new(watches: &[Watch], tokens: Tokens) -> Self {
        Self { drawn: watches.iter().map(|watch| (watch.value, Vec::new())).collect(), tokens }
    }

    fn errors(&self, quantized: &Self, watches: &[Watch]) -> Vec<TensorError> {
        let of_watch = |watch: &Watch| {
            let told = |x: f32| f64::from(x.max(watch.relevant.min).min(watch.relevant.max));
            let round = |x: f32| told(watch.params.map_or(x, |params| params.dequantize(params.quantize(x))));
            let mut error = TensorError::default();
            let pairs = self.drawn[&watch.value].iter().zip(&quantized.drawn[&watch.value]);
            for (&(_, float), &(_, actual)) in pairs.filter(|(a, b)| a.0 == b.0 && a.1.is_finite() && b.1.is_finite()) {
                error.signal += told(float).powi(2);
                error.own += (told(float) - round(float)).powi(2);
                error.accumulated += (told(float) - round(actual)).powi(2);
                error.histogram.add(&[float]);
            }
            error
        };
        watches.iter().map(of_watch).collect()
    }
}

impl Observer for Draw {
    fn wants(&self, value: ValueId) -> bool {
        self.drawn.get(&value).is_some_and(|drawn| drawn.len() < 2 * DRAWN)
    }

    fn observe(&mut self, value: ValueId, part: View<'_>) {
        let Some(drawn) = self.drawn.get_mut(&value) else { return };
        // A stride that shares a factor with some axis would keep to a few of its channels.
        let count = part.shape.iter().product::<usize>().max(1);
        let stride = (count.div_ceil(DRAWN)..).find(|&stride| greatest_common_divisor(stride, count) == 1).unwrap_or(1);
        self.tokens.each_real(part, |real| {
            let positions = (real.offset.next_multiple_of(stride)..real.offset + real.data.len()).step_by(stride);
            drawn.extend(
                positions.map(|at| ((2 * at + usize::from(part.channels_last)) as u32, real.data[at - real.offset])),
            );
        });
    }
}

impl std::ops::AddAssign for TensorError {
    fn add_assign(&mut self, other: Self) {
        self.signal += other.signal;
        self.own += other.own;
        self.accumulated += other.accumulated;
        self.histogram.merge(&other.histogram);
    }
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
