//! What to do to a network: the tables of a pipeline file that name no file.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::scheme::Scheme;

/// Every choice that shapes the quantized network. The fields mirror the pipeline file's tables.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Settings {
    /// Float rewrites.
    pub optimize: Optimize,
    /// How ranges are found.
    pub refine: Refine,
    /// How tensors are stored.
    pub quantize: Quantize,
    /// Exceptions, in order; the last match wins.
    #[serde(rename = "override")]
    pub overrides: Vec<Override>,
    /// Limits to meet. They take the place of the default aim, and add to the floor.
    pub accuracy: Limits,
    /// How outputs are judged, in order; the last match wins.
    #[serde(rename = "output")]
    pub outputs: Vec<Output>,
    /// Outputs that are fed back as inputs.
    #[serde(rename = "state")]
    pub states: Vec<State>,
}

/// Declares a table of the pipeline file, in which every key may be left out.
macro_rules! table {
    ($(#[$doc:meta])* $name:ident { $($(#[$meta:meta])* $field:ident: $type:ty = $default:expr,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
        #[non_exhaustive]
        pub struct $name { $($(#[$meta])* pub $field: $type,)* }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }
    };
}

/// Declares a fixed set of lower-case words.
macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($(#[$meta:meta])* $word:ident,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
        #[serde(rename_all = "lowercase")]
        pub enum $name { $($(#[$meta])* $word,)* }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.serialize(f)
            }
        }
    };
}

table! {
    /// Float rewrites that keep the network's outputs. Each is on by default.
    Optimize {
        /// Compute at once what depends on constants alone.
        fold_constants: bool = true,
        /// Fold batch norm, and constant Mul and Add, into the layer before.
        fold_batch_norm: bool = true,
        /// Fold zero padding into the convolution after.
        fold_padding: bool = true,
        /// Remove nodes that no output depends on.
        remove_dead_nodes: bool = true,
        /// Remove nodes that change nothing.
        remove_identities: bool = true,
        /// Merge neighbouring transposes, and cancel those that undo each other.
        merge_transposes: bool = true,
        /// Merge neighbouring reshapes.
        merge_reshapes: bool = true,
        /// Turn a mean over all positions of a feature map into global average pooling.
        merge_means: bool = true,
        /// Cancel type conversions that undo each other.
        cancel_conversions: bool = true,
        /// Sizes for the open axes of an ONNX network's inputs: each input's whole shape, by its name.
        #[serde(skip_serializing_if = "BTreeMap::is_empty")]
        input_shapes: BTreeMap<String, Vec<usize>> = BTreeMap::new(),
    }
}

table! {
    /// How each tensor's range is found.
    Refine {
        /// Where ranges come from. With calibration samples the default is `dynamic`.
        strategy: Option<Strategy> = None,
        /// How a measured range is chosen. The default is `minmax` at `fast` effort, otherwise `sensitivity`.
        method: Option<Method> = None,
        /// The share of values, in percent, that the `percentile` method keeps inside the range.
        percentile: f64 = 99.999,
    }
}

table! {
    /// How tensors are stored, and how hard to work at it.
    Quantize {
        /// The runtime to write for: a built-in name, or the path of a target file ending in `.toml`.
        /// The default is `onnxruntime` for ONNX and `litert` for TFLite.
        target: Option<PathBuf> = None,
        /// The scheme of activations. The default is the target's.
        scheme: Option<Scheme> = None,
        /// Where integer kernels run. The default is `where-faster` on CPU targets. It is `everywhere` on the
        /// others, and with an integer `scheme`, the static strategy or `preserve-type = false`.
        integer: Option<Integer> = None,
        /// Which accuracy methods run.
        effort: Effort = Effort::Balanced,
        /// Bits per weight: 8 or 4.
        weight_bits: u8 = 8,
        /// How many weights share a scale.
        granularity: Granularity = Granularity::Channel,
        /// Weights per scale at `block` granularity.
        block_size: usize = 32,
        /// When activations get their ranges.
        activations: Activations = Activations::Calibrated,
        /// Inputs and outputs keep their float type. On, unless the target has no float kernels.
        preserve_type: Option<bool> = None,
        /// Even out channels where the error falls. On from `balanced` effort.
        channel_scaling: Option<bool> = None,
        /// Match each layer's mean output to the float network's. On from `balanced` effort.
        bias_correction: Option<bool> = None,
        /// Refit each layer's weights to its quantized input. On at `best` effort.
        refit: Option<bool> = None,
        /// Let later weights make up for the rounding of earlier ones. On at `best` effort, and at `balanced` with 4 bits.
        compensated_rounding: Option<bool> = None,
        /// Search each weight scale for the least error. On at `best` effort, and at `balanced` with 4 bits.
        weight_scale_search: Option<bool> = None,
        /// Mebibytes of activations that the accuracy methods may hold.
        /// The default is 1536 at `best` effort, 512 at `balanced` with 4 bits, and otherwise 64.
        memory_budget_mib: Option<usize> = None,
        /// The most networks that the search for precision may try after the first. It never tries more than 10.
        #[schemars(range(min = 1))]
        max_search_attempts: Option<usize> = None,
        /// Seconds after which the search makes one last attempt. The result then depends on the machine's speed.
        max_search_seconds: Option<u64> = None,
    }
}

table! {
    /// An exception: one selector (`input`, `tensors`, `nodes` or `op`) and what changes for its matches.
    Override {
        /// A network input, by name or by binding id (its position, from 0).
        input: Option<InputId> = None,
        /// Tensors by name; `*` and `?` are wildcards.
        tensors: Option<String> = None,
        /// Nodes by name; `*` and `?` are wildcards. A node without a name goes by its first output's.
        nodes: Option<String> = None,
        /// Nodes by operator.
        op: Option<String> = None,
        /// The range of the tensors, or of the nodes' outputs, as `[min, max]`.
        range: Option<[f32; 2]> = None,
        /// The scheme of the nodes, or of those that write and read the tensors. `Float32` leaves them float.
        scheme: Option<Scheme> = None,
        /// Bits per weight: 8 or 4.
        weight_bits: Option<u8> = None,
        /// How many weights share a scale.
        granularity: Option<Granularity> = None,
        /// Weights per scale at `block` granularity.
        block_size: Option<usize> = None,
        /// When the nodes' activations get their ranges.
        activations: Option<Activations> = None,
    }
}

table! {
    /// Limits on the loss against the float network, met by raising precision where it helps most.
    Limits {
        /// The least signal-to-noise ratio of any output, in decibels. `-inf` accepts anything.
        min_sqnr_db: Option<f64> = None,
        /// The least share of samples, 0 to 1, that get the float network's top class.
        min_agreement: Option<f64> = None,
        /// The most top-1 accuracy, 0 to 1, that may be lost. It needs labelled evaluation samples.
        max_top1_drop: Option<f64> = None,
        /// The most Kullback-Leibler divergence per token, in nats, of an output of kind `tokens`.
        max_kl: Option<f64> = None,
        /// The most that the `metric` given in Python may fall below the float network's, in its own unit.
        max_metric_drop: Option<f64> = None,
    }
}

table! {
    /// How some outputs are judged. Its limits replace those of `[accuracy]`, for these outputs alone.
    Output {
        /// Outputs by name; `*` and `?` are wildcards.
        name: Option<String> = None,
        /// What they hold. The default is inferred from the graph and the float outputs.
        kind: Option<OutputKind> = None,
        /// The least signal-to-noise ratio, in decibels. `-inf` accepts anything.
        min_sqnr_db: Option<f64> = None,
        /// The least share, 0 to 1, of top classes, tokens or ids that are the float network's.
        min_agreement: Option<f64> = None,
        /// The most top-1 accuracy, 0 to 1, that may be lost. It needs labelled evaluation samples.
        max_top1_drop: Option<f64> = None,
        /// The most Kullback-Leibler divergence per token, in nats.
        max_kl: Option<f64> = None,
    }
}

table! {
    /// An output that is fed back as an input at the next step. It starts at zero.
    State {
        /// The input that takes the state.
        input: Option<String> = None,
        /// The output that gives it.
        output: Option<String> = None,
    }
}

words! {
    /// What an output holds, which decides how it is judged.
    OutputKind {
        /// Scores of which the largest counts, per row or per pixel.
        Classes,
        /// Next-token logits.
        Tokens,
        /// Scores that are passed through a sigmoid.
        Logits,
        /// A vector whose direction counts.
        Embedding,
        /// Integers.
        Ids,
        /// Anything else.
        Values,
        /// A cache or a debugging output, which is not judged.
        Ignored,
    }
}

words! {
    /// Where integer kernels run.
    Integer {
        /// Only where they are faster than float kernels. Other layers still store integer weights.
        #[serde(rename = "where-faster")]
        WhereFaster,
        /// Wherever the target has them, as far as accuracy allows.
        Everywhere,
    }
}

words! {
    /// Where ranges come from.
    Strategy {
        /// Measured on the calibration samples.
        Dynamic,
        /// A fixed range per operator, without data.
        Static,
    }
}

words! {
    /// How a range is chosen from measured values.
    Method {
        /// The smallest and largest value.
        MinMax,
        /// All but the most extreme values.
        Percentile,
        /// The least Kullback-Leibler divergence.
        Entropy,
        /// The least squared error.
        Mse,
        /// The least error in the network's outputs, allowing for samples that reach further than those seen.
        Sensitivity,
    }
}

words! {
    /// How much time to spend on accuracy.
    Effort {
        /// Min/max ranges and nearest rounding.
        Fast,
        /// Ranges by sensitivity, channel scaling and bias correction.
        Balanced,
        /// Also refitted weights, error-compensated rounding and weight-scale search.
        Best,
    }
}

words! {
    /// How many weights share a scale.
    Granularity {
        /// All of a layer's.
        Tensor,
        /// Those of one output channel.
        Channel,
        /// `block-size` neighbours within one output channel.
        Block,
    }
}

words! {
    /// When activations get their ranges.
    Activations {
        /// Now, by the refine stage.
        Calibrated,
        /// At each inference.
        Runtime,
        /// Never: only weights are quantized.
        Float,
    }
}

/// Names one of the network's inputs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "an input's name, or its binding id counted from 0")]
pub enum InputId {
    /// The input's position, from 0.
    Binding(usize),
    /// The input's name.
    Name(String),
}

impl From<usize> for InputId {
    fn from(binding: usize) -> Self {
        Self::Binding(binding)
    }
}

impl From<&str> for InputId {
    fn from(name: &str) -> Self {
        Self::Name(name.to_owned())
    }
}

impl Settings {
    pub(crate) fn method(&self) -> Method {
        let by_effort = if self.quantize.effort == Effort::Fast { Method::MinMax } else { Method::Sensitivity };
        self.refine.method.unwrap_or(by_effort)
    }
}

/// The accuracy methods that are on, after `effort` has filled in the switches left out.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Methods {
    pub channel_scaling: bool,
    pub bias_correction: bool,
    pub refit: bool,
    pub compensated_rounding: bool,
    pub weight_scale_search: bool,
}

impl Methods {
    pub(crate) fn changes_weights(self) -> bool {
        self.refit || self.compensated_rounding || self.weight_scale_search
    }
}

impl Limits {
    pub(crate) fn are_set(&self) -> bool {
        *self != Self::default()
    }

    /// Whether the floor is switched off.
    pub(crate) fn waive_floor(&self) -> bool {
        self.min_sqnr_db == Some(f64::NEG_INFINITY)
    }

    pub(crate) fn accept_anything(&self) -> bool {
        *self == Self { min_sqnr_db: Some(f64::NEG_INFINITY), ..Self::default() }
    }
}

impl Output {
    /// Its own limits, and `others` where it has none.
    pub(crate) fn limits(&self, others: &Limits) -> Limits {
        Limits {
            min_sqnr_db: self.min_sqnr_db.or(others.min_sqnr_db),
            min_agreement: self.min_agreement.or(others.min_agreement),
            max_top1_drop: self.max_top1_drop.or(others.max_top1_drop),
            max_kl: self.max_kl.or(others.max_kl),
            max_metric_drop: others.max_metric_drop,
        }
    }
}

impl Quantize {
    pub(crate) fn methods(&self) -> Methods {
        let from = |effort, switch: Option<bool>| switch.unwrap_or(self.effort >= effort);
        // Nearest rounding to 4 bits loses too much for a default.
        let rounding = if self.weight_bits == 4 { Effort::Balanced } else { Effort::Best };
        Methods {
            channel_scaling: from(Effort::Balanced, self.channel_scaling),
            bias_correction: from(Effort::Balanced, self.bias_correction),
            refit: from(Effort::Best, self.refit),
            compensated_rounding: from(rounding, self.compensated_rounding),
            weight_scale_search: from(rounding, self.weight_scale_search),
        }
    }

    pub(crate) fn memory_budget_bytes(&self) -> usize {
        let by_effort = match (self.effort, self.weight_bits) {
            (Effort::Best, _) => 1536,
            (Effort::Balanced, 4) => 512,
            _ => 64,
        };
        self.memory_budget_mib.unwrap_or(by_effort).saturating_mul(1 << 20)
    }
}
