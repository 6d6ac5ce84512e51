//! Recorded steps. They wait in a temporary file, so that memory does not grow with the sequences.

use std::sync::Arc;

use crate::data::{Region, Spool, States};
use crate::error::{Error, Result};
use crate::ir::GraphId;
use crate::sample::{Place, Sample, Samples};
use crate::tensor::{DType, Tensor};

pub struct Steps {
    spool: Arc<Spool>,
    steps: Vec<Step>,
    digest: blake3::Hash,
    is_cache: bool,
}

pub struct Step {
    name: String,
    graph: GraphId,
    label: Option<i64>,
    place: Place,
    inputs: Vec<Spooled>,
}

#[derive(Clone)]
struct Spooled {
    dtype: DType,
    shape: Vec<usize>,
    length: usize,
    region: Region,
}

/// Writes the steps of one sequence.
pub struct Recorder<'a> {
    spool: &'a Arc<Spool>,
    pub steps: Vec<Step>,
    previous: Vec<Tensor>,
}

fn unrecorded(cause: std::io::Error) -> Error {
    Error::caused_by(cause).within("cannot keep the steps and their states").with_help("use fewer or shorter sequences")
}

impl<'a> Recorder<'a> {
    pub fn new(spool: &'a Arc<Spool>) -> Self {
        Self { spool, steps: Vec::new(), previous: Vec::new() }
    }

    pub fn record(&mut self, sample: &Sample) -> Result<()> {
        let write = |(at, input): (usize, &Tensor)| match self.steps.last() {
            // What an encoder gives is large, and the same at every step.
            Some(step) if self.previous.get(at) == Some(input) => Ok(step.inputs[at].clone()),
            _ => {
                let (length, region) = (input.bytes().len(), Region::reserve(self.spool, input.bytes().len() as u64)?);
                region.write(0, input.bytes())?;
                Ok(Spooled { dtype: input.dtype(), shape: input.shape().to_vec(), length, region })
            }
        };
        let inputs = sample.inputs.iter().enumerate().map(write).collect::<Result<_, _>>().map_err(unrecorded)?;
        let place = if self.steps.is_empty() { Place::First } else { Place::Next };
        self.steps.push(Step { name: sample.name.clone(), graph: sample.graph, label: sample.label, place, inputs });
        self.previous.clone_from(&sample.inputs);
        Ok(())
    }
}

impl Steps {
    /// `given` is the digest of the samples that are unrolled.
    pub fn new(given: blake3::Hash, states: &States) -> Self {
        let digest = blake3::keyed_hash(given.as_bytes(), format!("{states:?}").as_bytes());
        Self { spool: Arc::default(), steps: Vec::new(), digest, is_cache: states.is_cache }
    }

    pub fn spool(&self) -> Arc<Spool> {
        self.spool.clone()
    }

    pub fn extend(&mut self, sequence: Vec<Step>) {
        self.steps.extend(sequence);
    }
}

impl Samples for Steps {
    fn count(&self) -> usize {
        self.steps.len()
    }

    fn get(&self, index: usize) -> Result<Sample> {
        let step = &self.steps[index];
        let read = |input: &Spooled| {
            let mut bytes = vec![0; input.length];
            input.region.gather(0, 0, 1, &mut bytes).map_err(unrecorded)?;
            Tensor::from_bytes(input.dtype, input.shape.clone(), bytes.into())
        };
        let inputs = step.inputs.iter().map(read).collect::<Result<_>>()?;
        Ok(Sample { name: step.name.clone(), graph: step.graph, inputs, label: step.label })
    }

    fn digest(&self) -> blake3::Hash {
        self.digest
    }

    fn place(&self, index: usize) -> Place {
        self.steps[index].place
    }

    /// A decoder's prompts come first, since each holds many tokens. All other steps come in a fixed random order.
    fn rank(&self, index: usize) -> u64 {
        match self.steps[index].place {
            Place::First if self.is_cache => index as u64,
            _ => fastrand::Rng::with_seed(index as u64).u64(1 << 32..),
        }
    }
}
