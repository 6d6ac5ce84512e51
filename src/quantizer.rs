//! The library's way in: a pipeline's work, for a network and tensors that are in memory.

mod network;
mod spool;

use std::path::Path;

use ndarray::{ArrayView, Dimension};

use crate::cache::Cache;
use crate::calibrate::{Cut, Runnable, SampleRun, Statistics, Wanted, observe, refuse_non_finite};
use crate::error::{Error, ErrorKind, Result, nearest};
use crate::evaluate::{Accuracy, UnknownClass};
use crate::ir::ValueId;
use crate::plan::ranges;
use crate::progress::{Progress, Unwatched};
use crate::record::{Role, Storage};
use crate::sample::{Sample, Samples, Subset};
use crate::scheme::{Params, Range};
use crate::settings::{InputId, Override, Settings};
use crate::stages::{self, Artifact, Context, Optimized};
use crate::tensor::{Element, Tensor};
use crate::{data, output, unroll};
pub use network::{Attribute, Network, NetworkBuilder, TensorId};
use spool::Spool;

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
    calibration: Spool,
    evaluation: Spool,
    /// What [`Self::range`] has measured, and how many calibration samples had been added by then.
    extents: (Statistics, usize),
    progress: Box<dyn Progress + Send>,
}

/// A quantized network, ready to be saved.
pub struct Quantized(Artifact);

impl Quantizer {
    /// Optimizes the network and plans its quantization.
    pub fn new(network: Network, settings: &Settings) -> Result<Self> {
        let optimized = stages::optimize(network.0, settings)?;
        let (calibration, evaluation, extents) = Default::default();
        Ok(Self { optimized, calibration, evaluation, extents, progress: Box::new(Unwatched) })
    }

    /// Reports later work to `progress`, which can also cancel it. A cancelled call loses nothing, and can be made again.
    pub fn set_progress(&mut self, progress: impl Progress + Send + 'static) {
        self.progress = Box::new(progress);
    }

    /// Fixes the range of an input, by name or binding id. It wins over any samples.
    pub fn override_input_range(&mut self, input: impl Into<InputId>, min: f32, max: f32) -> Result<()> {
        let mut settings = self.optimized.settings.clone();
        settings.overrides.push(Override { input: Some(input.into()), range: Some([min, max]), ..Override::default() });
        self.optimized.replan(settings)
    }

    /// Adds one calibration sample, which must feed every input.
    ///
    /// Its shapes and values are checked now. Samples run later, many at a time on all threads. If the network fails on
    /// one, that later call returns the error and removes that sample alone, so it can be made again.
    pub fn refine(&mut self, inputs: impl IntoIterator<Item = Input>) -> Result<()> {
        let name = format!("of refine call {}", self.calibration.added + 1);
        self.calibration.add([step(&self.optimized, name, inputs)].into_iter())
    }

    /// Adds one calibration sequence for a network with a [state](Settings::states). Each step feeds every input but
    /// the state, which starts at zero.
    pub fn refine_sequence(&mut self, steps: impl IntoIterator<Item: IntoIterator<Item = Input>>) -> Result<()> {
        add_sequence(&self.optimized, &mut self.calibration, "refine", steps)
    }

    /// Adds one evaluation sequence, as [`Self::refine_sequence`] does.
    pub fn evaluate_sequence(&mut self, steps: impl IntoIterator<Item: IntoIterator<Item = Input>>) -> Result<()> {
        add_sequence(&self.optimized, &mut self.evaluation, "evaluate", steps)
    }

    /// Adds one evaluation sample, with its class if that is known. Without any, some calibration samples are held out.
    pub fn evaluate(&mut self, inputs: impl IntoIterator<Item = Input>, label: Option<usize>) -> Result<()> {
        let (hash, sample) = step(&self.optimized, format!("of evaluate call {}", self.evaluation.added + 1), inputs)?;
        self.evaluation.add([Ok((hash, Sample { label: label.map(|label| label as i64), ..sample }))].into_iter())
    }

    /// A tensor's range: its override, or else the least and greatest value on the samples so far, or,
    /// before the first sample, the static table's.
    pub fn range(&mut self, tensor: &str) -> Result<Range> {
        self.measure_extents().map_err(|error| self.without_failing_sample(error))?;
        let Optimized { network, plan, .. } = &self.optimized;
        let table = ranges::static_table(network, &plan.pins);
        let Some(&value) = table.keys().find(|&&value| network[value].name == tensor) else {
            let near = nearest(tensor, table.keys().map(|&value: &ValueId| network[value].name.as_str()), 3);
            return Err(Error::new(format!("the optimized network has no float activation `{tensor}`"))
                .with_help(format!("the nearest are {near}"))
                .of_kind(ErrorKind::Settings));
        };
        if self.extents.0.samples == 0 || plan.pins.contains_key(&value) {
            return Ok(table[&value]);
        }
        self.extents.0.extent(value).ok_or_else(|| Error::new(format!("no sample gave `{tensor}` a finite value")))
    }

    /// Quantizes with the overrides and samples so far, just as a pipeline would. Fails if the result is under the
    /// floor or a limit.
    pub fn export(&mut self) -> Result<Quantized> {
        let artifact = self.quantize().map_err(|error| self.without_failing_sample(error))?;
        match artifact.record.shortfall {
            Some(shortfall) => {
                Err(Error::new(shortfall.message).with_help(shortfall.help).of_kind(ErrorKind::Accuracy))
            }
            None => Ok(Quantized(artifact)),
        }
    }

    fn quantize(&self) -> Result<Artifact> {
        let [calibration, evaluation] = [&self.calibration, &self.evaluation].map(|spool| spool.view(0));
        let [calibration, evaluation] =
            [&calibration, &evaluation].map(|view| view.as_ref().map(|view| view as &dyn Samples));
        let context =
            Context { calibration, evaluation, metric: None, cache: &Cache::disabled(), progress: &*self.progress };
        stages::quantize(&stages::refine(self.optimized.clone(), context)?)
    }

    fn measure_extents(&mut self) -> Result<()> {
        if let Some(samples) = self.calibration.view(self.extents.1) {
            let float = Runnable::new(&self.optimized.network, &Cut::default())
                .map_err(|error| error.of_kind(ErrorKind::Network))?;
            let mut run =
                SampleRun { task: "Calibrating", samples: Subset::whole(&samples), progress: &*self.progress };
            if self.optimized.states.are_named() {
                run.samples = unroll::unroll(&float, &self.optimized.states, &run)?;
            }
            self.extents.0.merge(&Statistics::collect(&float, &Wanted::default(), &run, &|_, _| ())?);
        }
        self.extents.1 = self.calibration.added;
        Ok(())
    }

    /// Removes the first sample that has an unknown label or on which the float network fails, and returns that failure
    /// in place of `error`.
    fn without_failing_sample(&mut self, error: Error) -> Error {
        if let Some(unknown) = std::error::Error::source(&error).and_then(|cause| cause.downcast_ref::<UnknownClass>())
        {
            self.evaluation.remove(&unknown.sample);
            return error;
        }
        let network = &self.optimized.network;
        let Some(Ok(float)) = (error.kind() == ErrorKind::Samples).then(|| Runnable::new(network, &Cut::of(network)))
        else {
            return error;
        };
        let failure = |sample: Sample| {
            let outputs = observe(&float.program, std::slice::from_ref(&sample), &mut [()]);
            outputs
                .and_then(|outputs| refuse_non_finite(&float, &sample, &outputs[0]))
                .err()
                .map(|error| (sample.name, error))
        };
        for spool in [&mut self.calibration, &mut self.evaluation] {
            let found =
                spool.view(0).and_then(|view| (0..view.count()).find_map(|index| failure(view.get(index).ok()?)));
            if let Some((name, error)) = found {
                spool.remove(&name);
                return error;
            }
        }
        error
    }
}

fn step(
    optimized: &Optimized,
    name: String,
    inputs: impl IntoIterator<Item = Input>,
) -> Result<(blake3::Hash, Sample)> {
    let inputs = inputs.into_iter().map(|Input(id, tensor)| (id, tensor)).collect();
    data::conform_step(&optimized.network, &optimized.states, name, inputs)
        .map_err(|error| error.of_kind(ErrorKind::Samples))
}

fn add_sequence(
    optimized: &Optimized,
    spool: &mut Spool,
    verb: &str,
    steps: impl IntoIterator<Item: IntoIterator<Item = Input>>,
) -> Result<()> {
    if !optimized.states.are_named() {
        return Err(Error::new("a sequence needs a state").with_help("name it in `Settings::states`").at_key("state"));
    }
    let call = spool.added + 1;
    let name = |index| format!("of {verb} call {call}, step {index}");
    spool.add(steps.into_iter().enumerate().map(|(index, inputs)| step(optimized, name(index), inputs)))
}

impl Quantized {
    /// Writes the network, in the format that it came in. The file appears whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        output::save(&self.0.network, path.as_ref())
    }

    /// The scale and offset of an activation, if it is quantized.
    pub fn params(&self, tensor: &str) -> Option<Params> {
        let line = self.0.record.tensors.iter().find(|line| line.name == tensor && line.role == Role::Activation)?;
        let Storage::Encoded(scheme) = line.storage else { return None };
        Some(Params { scheme, scale: line.scale?.min, offset: line.offset? })
    }

    /// The result against the float network, on samples that nothing was tuned on. `None` without two samples.
    pub fn accuracy(&self) -> Option<&Accuracy> {
        self.0.record.accuracy.as_ref()
    }
}
