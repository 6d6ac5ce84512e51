//! The stages between load and export, as plain functions with a result type each.

mod account;
mod limits;
mod quantize;
mod refine;
mod runnable;
mod search;

use crate::cache::Cache;
use crate::error::{Error, Result};
use crate::ir::{Format, Kind, Network, Node, ValueId};
use crate::plan::{self, Constraints, Plan};
use crate::progress::Progress;
use crate::record::{Record, Rewrite};
use crate::sample::Samples;
use crate::settings::{InputId, Settings};
use crate::target::Target;
use crate::tensor::DType;
use crate::{format, passes};
pub use quantize::{Artifact, quantize};
pub use refine::{refine, refine_after};

/// The first opset with a scale per channel.
const PER_CHANNEL_OPSET: i64 = 13;

/// What the stages draw on.
pub struct Context<'a> {
    pub calibration: Option<&'a dyn Samples>,
    pub evaluation: Option<&'a dyn Samples>,
    pub cache: &'a Cache,
    pub progress: &'a dyn Progress,
}

/// A float network after its rewrites, and the plan that the settings alone give for it.
#[derive(Clone)]
pub struct Optimized {
    pub network: Network,
    pub settings: Settings,
    pub plan: Plan,
    target: Target,
    rewrites: Vec<Rewrite>,
}

pub fn optimize(mut network: Network, settings: &Settings) -> Result<Optimized> {
    let target = Target::resolve(settings.quantize.target.as_deref(), network.format)?;
    plan::validate(settings, &target)?;
    refuse_quantized(&network)?;
    passes::fix_input_shapes(&mut network, &settings.optimize.input_shapes)?;
    let mut rewrites = Vec::new();
    if network.format == Format::Onnx {
        rewrites.extend(passes::upgrade_opset(&mut network, PER_CHANNEL_OPSET)?);
    }
    let is_named = |name: &str| {
        settings.overrides.iter().any(|rule| {
            [&rule.nodes, &rule.tensors].into_iter().flatten().any(|written| written == name)
                || matches!(&rule.input, Some(InputId::Name(written)) if written == name)
        })
    };
    rewrites.extend(passes::optimize(&mut network, &settings.optimize, &is_named, &Default::default())?);
    type_layer_inputs(&mut network);
    let plan = Plan::new(&network, settings, &target, &Constraints::default())?;
    Ok(Optimized { network, settings: settings.clone(), plan, target, rewrites })
}

impl Optimized {
    /// What will be quantized, what stays float, and why.
    pub fn plan_record(&self) -> Record {
        account::planned(self, &self.network, &self.plan, None)
    }

    /// Plans again under other `[quantize]`, `[refine]` or override settings for the same target.
    pub fn replan(&mut self, settings: Settings) -> Result<()> {
        plan::validate(&settings, &self.target)?;
        self.plan = Plan::new(&self.network, &settings, &self.target, &Constraints::default())?;
        self.settings = settings;
        Ok(())
    }
}

fn refuse_quantized(network: &Network) -> Result<()> {
    // A TFLite network with integer ends needs no conversion nodes.
    let holds_codes = |value: ValueId| {
        network.format == Format::Tflite
            && !network[value].is_f32()
            && format::tflite::quantization(&network[value]).is_some()
    };
    let is_quantized = |node: &&Node| node.kind() == Kind::Quantized || node.output_values().any(holds_codes);
    let Some(node) = network.nodes().find(is_quantized) else { return Ok(()) };
    let message = format!("the network is quantized already: it has the {} node `{}`", node.op, network.label(node));
    Err(Error::new(message).with_help("start from the float network that it was made from").at_key("network.path"))
}

/// Float32 weights say what an unknown operator before them writes.
fn type_layer_inputs(network: &mut Network) {
    let layers =
        network.nodes().filter_map(|node| Some([node.input(network.linear(node)?.input_slot)?, node.output(0)?]));
    let untyped: Vec<_> = layers.flatten().filter(|&value| network[value].dtype.is_none()).collect();
    untyped.iter().for_each(|&value| network[value].dtype = Some(DType::F32));
    if !untyped.is_empty() && network.format == Format::Onnx {
        format::onnx::infer_types(network);
    }
}
