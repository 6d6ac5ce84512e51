//! The float network's outputs, kept for as many samples as memory allows, since every attempt compares with them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crate::calibrate::{Runnable, observe, refuse_non_finite};
use crate::error::Result;
use crate::sample::{Sample, Subset};
use crate::tensor::Tensor;

/// Outputs past this many bytes are computed again when they are needed.
const KEPT_BYTES: usize = 32 << 20;

pub struct Reference {
    pub float: Runnable,
    kept: Mutex<Kept>,
}

#[derive(Default)]
struct Kept {
    outputs: HashMap<(blake3::Hash, usize), Arc<Vec<Tensor>>>,
    bytes: usize,
}

impl Reference {
    pub fn new(float: Runnable) -> Self {
        Self { float, kept: Mutex::default() }
    }

    /// `sample` is the one at `index` of `samples`.
    pub fn outputs(&self, samples: &Subset<'_>, index: usize, sample: &Sample) -> Result<Arc<Vec<Tensor>>> {
        let known = self.kept.lock().expect("no thread panicked").outputs.get(&samples.key(index)).cloned();
        if let Some(outputs) = known {
            return Ok(outputs);
        }
        let outputs = observe(&self.float.program, std::slice::from_ref(sample), &mut [()])?.swap_remove(0);
        refuse_non_finite(&self.float, sample, &outputs)?;
        Ok(self.keep(samples, index, outputs))
    }

    pub fn keep(&self, samples: &Subset<'_>, index: usize, outputs: Vec<Tensor>) -> Arc<Vec<Tensor>> {
        let bytes: usize = outputs.iter().map(|output| output.bytes().len()).sum();
        let (outputs, mut kept) = (Arc::new(outputs), self.kept.lock().expect("no thread panicked"));
        if kept.bytes + bytes <= KEPT_BYTES && kept.outputs.insert(samples.key(index), outputs.clone()).is_none() {
            kept.bytes += bytes;
        }
        outputs
    }
}
