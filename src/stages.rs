//! The stages between load and export, as plain functions with a result type each.

mod attempt;
mod quantize;
mod ranges;
mod record;
mod refine;
mod sensitive;
mod source;
mod speed;
mod task_metric;

use std::collections::BTreeMap;

use crate::cache::Cache;
use crate::calibrate::Cut;
use crate::cost::{Sizes, Table};
use crate::data::States;
use crate::error::{Error, ErrorKind, Result};
use crate::evaluate::{self, Rule};
use crate::ir::{Format, Network, ValueId};
use crate::passes::{FoldedConstants, Rewrite};
use crate::plan::{self, Constraints, Plan};
use crate::progress::Progress;
use crate::recipe::{Basis, Recipe};
use crate::record::Record;
use crate::sample::Samples;
use crate::scheme::Scheme;
use crate::settings::{Activations, InputId, Integer, Settings, Strategy};
use crate::target::Target;
use crate::tensor::DType;
use crate::{format, lower, passes};
pub use quantize::quantize;
pub use record::dotted_keys;
pub use refine::refine;
pub use task_metric::{Scorer, TaskMetric};

/// The first opset with a scale per channel.
const PER_CHANNEL_OPSET: i64 = 13;

/// What the stages draw on.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub calibration: Option<&'a dyn Samples>,
    pub evaluation: Option<&'a dyn Samples>,
    pub metric: Option<TaskMetric<'a>>,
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
    pub folded: FoldedConstants,
    rewrites: Vec<Rewrite>,
    /// The target's kernel times.
    tables: Vec<Table>,
    pub states: States,
    /// Whether activations are float because the network is a decoder, and not because the settings say so.
    has_default_floats: bool,
    /// How each output is judged.
    rules: BTreeMap<ValueId, Rule>,
}

/// The quantized network, the recipe that gives it, and the account of it.
pub struct Artifact {
    pub network: Network,
    pub recipe: Recipe,
    pub record: Record,
}

pub fn optimize(network: Network, settings: &Settings) -> Result<Optimized> {
    optimize_with(network, settings, FoldedConstants::default())
}

/// As [`optimize`], with the folded constants of an earlier run.
pub fn optimize_with(mut network: Network, settings: &Settings, folded: FoldedConstants) -> Result<Optimized> {
    let target = Target::resolve(settings.quantize.target.as_deref(), network.format)?;
    plan::validate(settings, &target)?;
    passes::fix_input_shapes(&mut network, &settings.optimize.input_shapes)?;
    let mut rewrites = Vec::new();
    if network.format == Format::Onnx {
        rewrites.extend(
            passes::upgrade_opset(&mut network, PER_CHANNEL_OPSET)
                .map_err(|error| error.of_kind(ErrorKind::Network))?,
        );
    }
    // A float16 network needs nothing more for the scheme of that name.
    if settings.quantize.scheme != Some(Scheme::Float16) {
        rewrites.extend(passes::widen(&mut network));
    }
    let was_trained_quantized = source::has_fake_quantized_weights(&network);
    let is_named = |name: &str| {
        settings.overrides.iter().any(|rule| {
            [&rule.nodes, &rule.tensors].into_iter().flatten().any(|written| written == name)
                || matches!(&rule.input, Some(InputId::Name(written)) if written == name)
        })
    };
    rewrites.extend(passes::optimize(&mut network, &settings.optimize, &is_named, &folded)?);
    type_layer_inputs(&mut network);
    if !was_trained_quantized {
        source::refuse_quantized(&network)?;
    }
    source::refuse_non_finite(&network)?;
    let (states, tables) = (States::find(&network, &settings.states)?, Table::of_target(&target)?);
    let (asked, settings) = (settings.quantize.activations, &for_decoder(settings.clone(), &states, &target));
    let has_default_floats = asked != settings.quantize.activations;
    let plan = Plan::new(&network, settings, &target, &Constraints::default())?;
    let rules = evaluate::rules(&network, settings, &states)?;
    if settings.quantize.integer == Some(Integer::WhereFaster) && tables.is_empty() {
        return Err(Error::new(format!(
            "the target `{}` has no kernel times to tell where integers are faster",
            target.name
        ))
        .with_help("write `integer = \"everywhere\"`, or leave the key out")
        .at_key("quantize.integer"));
    }
    Ok(Optimized {
        network,
        settings: settings.clone(),
        plan,
        target,
        folded,
        rewrites,
        tables,
        states,
        has_default_floats,
        rules,
    })
}

/// A decoder reads every weight for each token, so its speed depends on their size alone, and a few tokens would ruin
/// any range of activations. Unless the pipeline asks for integer kernels, its activations start as floats.
fn for_decoder(mut settings: Settings, states: &States, target: &Target) -> Settings {
    let quantize = &mut settings.quantize;
    let is_left_open = quantize.activations == Activations::Calibrated
        && quantize.scheme.is_none()
        && quantize.integer != Some(Integer::Everywhere)
        && quantize.preserve_type != Some(false)
        && settings.refine.strategy.is_none();
    if states.is_cache && is_left_open && target.runs_weights_only() && !target.costs.is_empty() {
        quantize.activations = Activations::Float;
    }
    settings
}

impl Optimized {
    /// What will be quantized, what stays float, and why, as far as can be told without samples.
    pub fn plan_record(&self) -> Result<Record> {
        let (sizes, mut recipe) = (Sizes::declared(&self.network), Recipe::default());
        if let Some(sizes) = &sizes {
            recipe.constraints = self.where_faster(recipe.constraints, sizes)?;
        }
        let mut record = record::planned(self, &recipe.plan(self.basis())?, sizes.as_ref(), None);
        if sizes.is_none() && self.integer() == Integer::WhereFaster {
            record.notes.push(
                "Some sizes show only on samples, so `run` may leave more in float kernels where those are faster."
                    .to_owned(),
            );
        }
        let cut = Cut::of(&self.network);
        if let Some(refusal) = &cut.refusal {
            let consequence = match self.ranges_behind(&cut).is_empty() {
                true => "Only the part of the network before that can be measured",
                false => "`run` will refuse to calibrate the network",
            };
            record.notes.push(format!("quantline {refusal}. {consequence}."));
        }
        Ok(record)
    }

    /// The network that a recipe gives. Its record has decisions and scales, and nothing that samples show.
    pub fn build(&self, recipe: Recipe) -> Result<Artifact> {
        let planned = recipe.plan(self.basis())?;
        let quantization = recipe.solve(&planned, &self.target)?;
        let network = lower::export(&planned.transformed.network, &planned.plan, &quantization, &self.target)?;
        Ok(Artifact { network, record: record::planned(self, &planned, None, Some(&quantization)), recipe })
    }

    /// The settings that have an effect, as dotted keys.
    pub fn listed_settings(&self) -> Vec<(String, String)> {
        record::listed(self)
    }

    fn basis(&self) -> Basis<'_> {
        Basis { network: &self.network, settings: &self.settings, target: &self.target }
    }

    fn is_static(&self) -> bool {
        self.settings.refine.strategy == Some(Strategy::Static)
    }

    /// A pipeline that says how its integers should run gets them wherever they can, as in Arm NN.
    fn integer(&self) -> Integer {
        let quantize = &self.settings.quantize;
        let is_spelled_out =
            quantize.scheme.is_some() || quantize.activations != Activations::Calibrated || self.is_static();
        let is_left_open = !is_spelled_out && self.plan.preserve_type && !self.tables.is_empty();
        quantize.integer.unwrap_or(if is_left_open { Integer::WhereFaster } else { Integer::Everywhere })
    }

    /// The tensors that would have to be calibrated behind an operator that cannot be executed.
    fn ranges_behind(&self, cut: &Cut) -> Vec<ValueId> {
        let behind = cut.before_layers(&self.network);
        self.plan.ranged_values(&self.network).filter(|value| !self.is_static() && behind.contains(value)).collect()
    }

    /// Plans again under other `[quantize]`, `[refine]` or override settings for the same target.
    pub fn replan(&mut self, settings: Settings) -> Result<()> {
        plan::validate(&settings, &self.target)?;
        self.plan = Plan::new(&self.network, &settings, &self.target, &Constraints::default())?;
        self.settings = settings;
        Ok(())
    }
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
