//! Runs the float network along sequences, and records each step with the state that it met.
//!
//! A recorded step is a sample like any other, so calibration needs to know nothing of sequences.

mod decoder;
mod steps;
#[cfg(test)]
mod tests;

use crate::calibrate::{Runnable, SampleRun, observe, refuse_non_finite};
use crate::data::{Entry, States};
use crate::error::{Error, Result};
use crate::sample::{Place, Sample, Samples, Subset};
use crate::tensor::Tensor;
use decoder::Decoder;
use steps::{Recorder, Steps};

/// One text in this many ends in cached steps. Each takes nearly as long as a whole prompt, and shows only one token.
const CACHED_ONE_IN: usize = 4;
const CACHED_STEPS: usize = 4;

/// Whether the samples have to be unrolled before anything is measured on them.
pub fn is_needed(states: &States, samples: &dyn Samples) -> bool {
    !states.pairs.is_empty() || (0..samples.count()).any(|index| matches!(samples.place(index), Place::Prompt(_)))
}

pub fn unroll(float: &Runnable, states: &States, run: &SampleRun<'_>) -> Result<Subset<'static>> {
    let network = &float.network;
    if states.pairs.iter().any(|pair| pair.output >= float.own_outputs[&pair.graph]) {
        return Err(Error::new("the state comes from an operator that cannot be executed")
            .with_help("`quantline plan` names it; weights alone can be quantized without samples")
            .at_key("state"));
    }
    let decoder = Decoder::of(network, &Entry::all(network)[0], states);
    let mut steps = Steps::new(run.samples.digest(), states);
    let spool = steps.spool();
    let of_sequence = |given: &mut dyn Iterator<Item = Result<(usize, Sample)>>| {
        let mut sequence = Sequence { float, states, recorder: Recorder::new(&spool), latest: None, outputs: None };
        for step in given {
            let (index, sample) = step?;
            match (run.samples.place(index), &decoder) {
                (Place::Prompt(most), Some(decoder)) => sequence.decode(decoder, &sample, most)?,
                (Place::Prompt(_), None) => {
                    return Err(Error::new("the network cannot decode: it takes no tokens, or a fixed number of them")
                        .with_help("use the merged decoder or the one without a cache, or give prepared `arrays`")
                        .at_key("network.path"));
                }
                (_, Some(decoder)) if states.is_cache => sequence.read(decoder, sample, index % CACHED_ONE_IN == 0)?,
                _ => sequence.push(sample)?,
            }
        }
        sequence.finish()
    };
    run.each_sequence(of_sequence, |recorded| steps.extend(recorded))?;
    Ok(Subset::owning(steps))
}

/// One sequence while it is being recorded. A step runs only if something needs its outputs.
struct Sequence<'a> {
    float: &'a Runnable,
    states: &'a States,
    recorder: Recorder<'a>,
    latest: Option<Sample>,
    outputs: Option<Vec<Tensor>>,
}

impl Sequence<'_> {
    fn latest_outputs(&mut self) -> Result<&[Tensor]> {
        if let (Some(latest), None) = (&self.latest, &self.outputs) {
            let outputs = observe(&self.float.program, std::slice::from_ref(latest), &mut [()])?.swap_remove(0);
            refuse_non_finite(self.float, latest, &outputs)?;
            self.outputs = Some(outputs);
        }
        Ok(self.outputs.as_deref().unwrap_or_default())
    }

    /// Adds a step, with the state that the one before leaves.
    fn push(&mut self, mut sample: Sample) -> Result<()> {
        self.latest_outputs()?;
        if let Some((latest, outputs)) = self.latest.take().zip(self.outputs.take()) {
            self.recorder.record(&latest)?;
            self.states.carry(sample.graph, &(latest.inputs, outputs), &mut sample.inputs);
        }
        self.latest = Some(sample);
        Ok(())
    }

    /// Adds a text without its padding, as a prompt and perhaps some cached steps. Each step's label is the next token.
    fn read(&mut self, decoder: &Decoder, text: Sample, ends_in_cached_steps: bool) -> Result<()> {
        let Some(tokens) = decoder.tokens(&text, self.states) else { return self.push(text) };
        let prompt = if ends_in_cached_steps { tokens.len().saturating_sub(CACHED_STEPS).max(1) } else { tokens.len() };
        for end in prompt..=tokens.len() {
            let step = decoder.step(&text, &tokens[..end], if end == prompt { 0 } else { end - 1 });
            self.push(Sample { label: tokens.get(end).copied(), ..step })?;
        }
        Ok(())
    }

    /// Continues a prompt with the likeliest tokens. Past the end of its text a decoder repeats itself, which stops it.
    fn decode(&mut self, decoder: &Decoder, prompt: &Sample, most: usize) -> Result<()> {
        let mut tokens = decoder.tokens(prompt, self.states).unwrap_or_default();
        for count in 0..most {
            if self.states.pairs.is_empty() {
                // Without a cache, the last step holds all the others.
                (self.latest, self.outputs) = (None, None);
            }
            let cached = if count == 0 || self.states.pairs.is_empty() { 0 } else { tokens.len() - 1 };
            self.push(decoder.step(prompt, &tokens, cached))?;
            let next = decoder.likeliest(self.latest_outputs()?);
            self.latest.iter_mut().for_each(|latest| latest.label = Some(next));
            if count > 0 && tokens.last() == Some(&next) {
                break;
            }
            tokens.push(next);
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Vec<steps::Step>> {
        self.latest.iter().try_for_each(|latest| self.recorder.record(latest))?;
        Ok(self.recorder.steps)
    }
}
