//! Tells real tokens from padding, which must stay out of statistics.

use crate::ir::Network;
use crate::sample::Sample;
use crate::tensor::View;

/// For each token of a padded sample, whether it is real. Empty where there is no padding.
#[derive(Default)]
pub struct Tokens(Vec<bool>);

impl Tokens {
    /// Reads an input named like a mask that holds zeros and ones, a row per sequence.
    pub fn of(network: &Network, sample: &Sample) -> Self {
        let mut inputs = network[sample.graph].inputs.iter().zip(&sample.inputs);
        let mask = inputs.find(|(input, mask)| {
            let name = network[**input].name.to_lowercase();
            // A padding mask has the opposite sense.
            name.contains("mask") && !name.contains("pad") && mask.shape().len() == 2
        });
        let flags = mask.map(|(_, mask)| mask.to_f32()).unwrap_or_default();
        let is_padded = flags.contains(&0.0) && flags.contains(&1.0) && flags.iter().all(|&x| x == 0.0 || x == 1.0);
        Self(if is_padded { flags.iter().map(|&flag| flag == 1.0).collect() } else { Vec::new() })
    }

    /// A flag for each innermost row, if a tensor of this shape has a row per token.
    pub fn rows(&self, shape: &[usize]) -> Option<&[bool]> {
        let per_token =
            matches!(shape.len(), 2 | 3) && shape[..shape.len() - 1].iter().product::<usize>() == self.0.len();
        (per_token && !shape.contains(&0)).then_some(&self.0)
    }

    /// Visits the runs of a part that are not padding.
    pub fn each_real(&self, part: View<'_>, mut visit: impl FnMut(View<'_>)) {
        let Some(real) = self.rows(part.shape).filter(|_| !part.channels_last) else { return visit(part) };
        let width = part.shape[part.shape.len() - 1];
        let mut start = 0;
        for run in real[part.offset / width..][..part.data.len() / width].chunk_by(|a, b| a == b) {
            let end = start + run.len() * width;
            if run[0] {
                visit(View { offset: part.offset + start, data: &part.data[start..end], ..part });
            }
            start = end;
        }
    }
}
