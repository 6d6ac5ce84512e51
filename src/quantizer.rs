//! The library's way in: a pipeline's work, for a network and tensors that are in memory.

mod network;
mod reservoir;

use std::path::Path;

use ndarray::{ArrayView, Dimension};

use crate::cache::Cache;
use crate::calibrate::{SampleRun, Statistics};
use crate::error::{Error, Result, nearest};
use crate::exec::Program;
use crate::ir::ValueId;
use crate::plan::ranges;
use crate::progress::Unwatched;
use crate::record::{Accuracy, Role};
use crate::sample::{Sample, Samples};
use crate::scheme::{Params, Range, Scheme};
use crate::settings::{InputId, Override, Settings};
use crate::stages::{self, Artifact, Context, Optimized};
use crate::tensor::{Element, Tensor};
use crate::{data, output};
pub use network::{Attribute, Network, NetworkBuilder, TensorId};
use reservoir::Reservoir;

/// One input of one sample.
#[derive(Debug, Clone)]
pub struct Input(InputId, Tensor);

impl Input {
    /// Copies an array for the input with this name or binding id. Its elements convert to the input's type.
    pub fn new<T: Element, D: Dimension>(input: impl Into<InputId>, array: ArrayView<'_, T, D>) -> Self {
        Self(input.into(), Tensor::from_array(array))
    }
}

/// Quantizes one network. Overrides and samples may come in any order, before or after an export.
///
/// Work runs on rayon's current thread pool.
pub struct Quantizer {
    optimized: Optimized,
    program: Option<Program>,
    /// The samples that the accuracy methods will work on: all of them, while they fit the memory budget.
    kept: Reservoir,
    /// Samples that `statistics` does not cover yet.
    pending: Reservoir,
    statistics: Statistics,
}

/// A quantized network, ready to be saved.
pub struct Quantized(Artifact);

impl Quantizer {
    /// Optimizes the network and plans its quantization.
    pub fn new(network: Network, settings: &Settings) -> Result<Self> {
        let optimized = stages::optimize(network.0, settings)?;
        let (kept, pending, statistics) = Default::default();
        Ok(Self { optimized, program: None, kept, pending, statistics })
    }

    /// Fixes the range of an input, by name or binding id. It wins over any samples.
    pub fn override_input_range(&mut self, input: impl Into<InputId>, min: f32, max: f32) -> Result<()> {
        let mut settings = self.optimized.settings.clone();
        settings.overrides.push(Override { input: Some(input.into()), range: Some([min, max]), ..Override::default() });
        self.optimized.replan(settings)
    }

    /// Adds one calibration sample, which must feed every input.
    ///
    /// Its shapes and values are checked now. Samples run later, many at a time on all threads, so an
    /// error that only running shows comes from a later call.
    pub fn refine(&mut self, inputs: impl IntoIterator<Item = Input>) -> Result<()> {
        let name = format!("of refine call {}", self.statistics.samples + self.pending.count() + 1);
        let inputs = inputs.into_iter().map(|Input(id, tensor)| (id, tensor)).collect();
        let sample: Sample = data::conform(&self.optimized.network, name, inputs)?;
        let (hash, budget) = (data::content_hash(&sample), self.optimized.settings.quantize.memory_budget_bytes());
        self.kept.add(hash, sample.clone());
        self.kept.trim(budget);
        self.pending.add(hash, sample);
        if self.pending.bytes() > budget { self.measure_pending() } else { Ok(()) }
    }

    /// A tensor's range: its override, or else the least and greatest value on the samples so far, or,
    /// before the first sample, the static table's.
    pub fn range(&mut self, tensor: &str) -> Result<Range> {
        self.measure_pending()?;
        let Optimized { network, plan, .. } = &self.optimized;
        let table = ranges::static_table(network, &plan.pins);
        let Some(&value) = table.keys().find(|&&value| network[value].name == tensor) else {
            let near = nearest(tensor, table.keys().map(|&value: &ValueId| network[value].name.as_str()), 3);
            return Err(Error::new(format!("the optimized network has no float activation `{tensor}`"))
                .with_help(format!("the nearest are {near}")));
        };
        if self.statistics.samples == 0 || plan.pins.contains_key(&value) {
            return Ok(table[&value]);
        }
        self.statistics.extent(value).ok_or_else(|| Error::new(format!("no sample gave `{tensor}` a finite value")))
    }

    /// Quantizes with the overrides and samples so far. Fails if the result has collapsed or misses a limit.
    pub fn export(&mut self) -> Result<Quantized> {
        let is_complete = self.kept.count() == self.statistics.samples + self.pending.count();
        if !is_complete {
            self.measure_pending()?;
        }
        let calibration = (self.kept.count() > 0).then_some(&self.kept as &dyn Samples);
        let context = Context { calibration, evaluation: None, cache: &Cache::disabled(), progress: &Unwatched };
        let refined =
            stages::refine_after(self.optimized.clone(), &context, (!is_complete).then_some(&self.statistics))?;
        let artifact = stages::quantize(&refined, &context)?;
        match artifact.record.shortfall {
            Some(shortfall) => Err(Error::new(shortfall.message).with_help(shortfall.help)),
            None => Ok(Quantized(artifact)),
        }
    }

    fn measure_pending(&mut self) -> Result<()> {
        let samples = std::mem::take(&mut self.pending);
        if samples.count() == 0 {
            return Ok(());
        }
        let Optimized { network, plan, .. } = &self.optimized;
        let program = match &mut self.program {
            Some(program) => program,
            none => none.insert(Program::new(network)?),
        };
        let pass =
            SampleRun { task: "Calibrating", samples: &samples, indices: 0..samples.count(), progress: &Unwatched };
        let measured = Statistics::collect(network, program, &self.optimized.binned(network, plan), &pass);
        // The sample at fault must not spoil every later export.
        self.statistics.merge(measured.inspect_err(|_| self.kept.remove_all(&samples))?);
        Ok(())
    }
}

impl Quantized {
    /// Writes the network, in the format that it came in. The file appears whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        output::save(&self.0.network, path.as_ref())
    }

    /// The scale and offset of an activation, if it is quantized.
    pub fn params(&self, tensor: &str) -> Option<Params> {
        let line = self.0.record.tensors.iter().find(|line| line.name == tensor && line.role == Role::Activation)?;
        let scheme: Scheme = toml::Value::from(line.storage.as_str()).try_into().ok()?;
        Some(Params { scheme, scale: line.scale?.min, offset: line.offset? })
    }

    /// The result against the float network, on some of the calibration samples, if there were any.
    pub fn accuracy(&self) -> Option<&Accuracy> {
        self.0.record.accuracy.as_ref()
    }
}
