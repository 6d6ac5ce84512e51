//! Decides what is quantized and how, then solves for the numbers. Nothing here changes a network.

mod domains;
mod encodings;
mod fusions;
mod given;
pub mod half;
mod layers;
mod masks;
mod placement;
pub mod ranges;
mod refusals;
mod roundings;
mod sharing;
mod solve;
mod storage;
mod tail;
#[cfg(test)]
pub mod tests;
mod workarounds;
pub mod weights;
mod requests;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::data::States;
use crate::error::Result;
use crate::format::tflite;
use crate::ir::{Format, Kind, Linear, Network, Node, NodeId, ValueId, Wiring};
use crate::scheme::{Params, Range, Rounding, Scheme};
use crate::settings::{Activations, Settings, Strategy};
use crate::target::{BiasType, RoundingRule, Target};
pub use given::handles_codes;
pub use requests::{matching, validate};
pub use solve::Quantization;
pub use storage::StoredInput;
pub use weights::{WeightForm, Weights};

/// Every decision about one network, each with its reason. It needs no data.
#[derive(Debug, Clone, Default)]
pub struct Plan {
    /// Every node that reads or writes float32.
    pub nodes: BTreeMap<NodeId, Decision>,
    /// The nodes whose weights or embedding table are quantized.
    pub layers: BTreeMap<NodeId, Layer>,
    /// The other nodes with quantized weights, such as an LSTM. Those are rounded to nearest.
    pub stored_inputs: BTreeMap<NodeId, Vec<StoredInput>>,
    pub encodings: Vec<Encoding>,
    /// Values that exist only as codes: every reader, float or not, sees them rounded.
    pub stored: BTreeMap<ValueId, EncodingId>,
    /// The encoding in which a node wants the activation or constant in an input slot.
    /// Where the value is not stored in just that encoding, it is converted on the way.
    pub reads: BTreeMap<(NodeId, usize), EncodingId>,
    /// Stored values whose only reader is a clamp that the writer's kernel can apply, and that clamp's
    /// output. The two share an encoding.
    pub absorbed: BTreeMap<ValueId, ValueId>,
    /// Input slots that read a copy of their value, which hides from the runtime where it comes from. The slots that
    /// read one value share one copy.
    pub copied_reads: BTreeSet<(NodeId, usize)>,
    /// Layers that read a copy of their dequantized weights, which the runtime takes for float weights.
    pub copied_weights: BTreeSet<NodeId>,
    /// Float outputs that get an Identity, so that the runtime cannot move a later rounding in front of them.
    pub shielded_outputs: BTreeSet<ValueId>,
    /// Nodes whose result goes through a copy, so that the runtime cannot merge them with a later rounding.
    pub isolated: BTreeSet<NodeId>,
    /// Pools over a whole feature map that are written as a mean, whose output has a scale of its own.
    pub means: BTreeSet<NodeId>,
    /// Values whose scale must be one over a whole number.
    pub unit_fractions: BTreeSet<ValueId>,
    /// Integer nodes that the runtime runs in a float kernel between conversions.
    pub unfused: BTreeSet<NodeId>,
    /// Integer nodes whose kernel does not round to the nearest code.
    pub roundings: BTreeMap<NodeId, RoundingRule>,
    /// Likewise for conversions between two scales of one scheme.
    pub conversion_roundings: BTreeMap<Scheme, RoundingRule>,
    /// The entries' inputs and outputs that become float16.
    pub half_ends: BTreeSet<ValueId>,
    /// Ranges that overrides set. Such a tensor is called pinned.
    pub pins: BTreeMap<ValueId, RangeOverride>,
    /// Nodes whose scheme or activations an override sets, or that touch a tensor whose range one sets.
    pub overridden: BTreeSet<NodeId>,
    /// Layers whose bits per weight an override sets.
    pub overridden_bits: BTreeSet<NodeId>,
    /// When false, the entries' float32 inputs and outputs are `stored`, and become codes.
    pub preserve_type: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Decision {
    pub compute: Compute,
    pub reason: String,
}

/// What a node computes on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Compute {
    Integer(Scheme),
    /// Integer weights, and an input that is quantized at each inference.
    Runtime,
    /// Floats, with weights that are stored as integers.
    WeightsOnly,
    Half,
    Float,
    /// Whatever the file says, which has quantized it already.
    Given,
}

/// A node with quantized weights. An embedding table counts as a matrix with a row per entry.
#[derive(Debug, Clone)]
pub struct Layer {
    pub linear: Linear,
    pub is_table: bool,
    pub form: WeightForm,
    /// The node and slot that hold or can take the bias: the layer's own, or those of the Add after it.
    pub bias_site: Option<(NodeId, usize)>,
    pub weight: ValueId,
    pub bias: Option<ValueId>,
    pub bias_type: BiasType,
    /// Its result goes into a logarithm, root or divisor. No method may change a weight's sign, or shift the bias.
    pub keeps_signs: bool,
    /// The runtime turns its weights into floats as it loads the network, so it runs just as the float layer does.
    pub is_folded: bool,
    /// No method may change its weights: other layers share them, or samples do not show what it reads.
    pub keeps_weights: bool,
    /// It runs in ONNX Runtime's MatMulNBits.
    pub in_block_kernel: bool,
    /// It is written as that operator, since the runtime would not make one of its own accord.
    pub is_nbits: bool,
    /// How its kernel rounds a float input at each inference.
    pub input_rounding: Option<Rounding>,
    /// The largest factor from sums to output codes that its kernel takes.
    pub largest_multiplier: Option<f32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct EncodingId(pub usize);

/// One scale and offset, shared by the tensors that are tied together.
#[derive(Debug, Clone)]
pub struct Encoding {
    pub scheme: Scheme,
    /// The values whose ranges it must cover; never empty.
    pub members: Vec<ValueId>,
    /// Dictated by a kernel.
    pub fixed: Option<Params>,
    pub pin: Option<RangeOverride>,
}

/// A range from an override.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct RangeOverride {
    pub range: Range,
    /// The override's position, from 0.
    pub index: usize,
}

/// What calibration and the search add to the settings.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Constraints {
    /// Values that no sample reached, or that never held a finite number.
    pub unmeasured: BTreeSet<ValueId>,
    /// Nodes that should compute otherwise than the `[quantize]` table says.
    pub adjusted: BTreeMap<NodeId, Adjustment>,
}

/// Changes one node as an `[[override]]` would. A key that the user's own override sets is left alone.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Adjustment {
    pub scheme: Option<Scheme>,
    pub activations: Option<Activations>,
    pub weight_bits: Option<u8>,
    pub reason: String,
}

impl Adjustment {
    pub fn to_scheme(scheme: Scheme, reason: impl Into<String>) -> Self {
        Self { scheme: Some(scheme), reason: reason.into(), ..Self::default() }
    }
}

impl Plan {
    /// Fails where an override matches nothing, or the target cannot run what is asked.
    pub fn new(network: &Network, settings: &Settings, target: &Target, constraints: &Constraints) -> Result<Self> {
        let wiring = Wiring::new(network);
        let requests = requests::Requests::resolve(network, &wiring, settings, target, constraints)?;
        let preserve_type = settings.quantize.preserve_type.unwrap_or(!target.integer_only);
        // Arm NN quantizes from end to end, and so do the two modes that follow it most closely.
        let is_static = settings.refine.strategy == Some(Strategy::Static);
        let end_to_end = !preserve_type || is_static;
        let mut context = Context {
            network,
            wiring: &wiring,
            target,
            requests: &requests,
            constraints,
            end_to_end,
            is_static,
            is_decoder: States::find(network, &[])?.is_cache,
            fusions: fusions::find(network, &wiring),
            padded: masks::Padded::find(network, &wiring),
            domain_limits: domains::find(network, &wiring),
            given: given::find(network, &wiring),
            follows_variable: placement::following_variables(network),
            tail: HashSet::new(),
        };
        context.tail = tail::find(&context, settings.quantize.scheme.is_some());
        let mut plan = Self { pins: requests.pins.clone(), preserve_type, ..Self::default() };
        (plan.overridden, plan.overridden_bits) = (requests.overridden.clone(), requests.overridden_bits.clone());
        plan.overridden.extend(&context.given);
        plan.nodes = placement::decide(&context);
        storage::decide(&context, &mut plan.nodes);
        encodings::assign(&context, &mut plan)?;
        refusals::check(&context, &plan)?;
        half::assign(&context, &mut plan);
        plan.layers = layers::decide(&context, &plan);
        plan.stored_inputs = storage::inputs(&context, &plan);
        roundings::assign(&context, &mut plan);
        workarounds::apply(&context, &mut plan);
        Ok(plan)
    }

    pub fn compute(&self, node: &Node) -> Compute {
        self.nodes.get(&node.id).map_or(Compute::Float, |decision| decision.compute)
    }

    pub fn quantizes_anything(&self) -> bool {
        self.nodes.values().any(|decision| decision.compute != Compute::Float)
    }

    /// Whether the target runs an integer convolution or product in a float kernel all the same.
    pub fn is_unfused_layer(&self, node: &Node) -> bool {
        node.kind() == Kind::Weighted && self.unfused.contains(&node.id)
    }

    /// The slots in which a node reads integer weights, and how those are stored.
    pub fn weight_forms(&self, node: NodeId) -> impl Iterator<Item = (usize, WeightForm)> {
        let of_layer = self.layers.get(&node).map(|layer| (layer.linear.weight_slot, layer.form));
        of_layer
            .into_iter()
            .chain(self.stored_inputs.get(&node).into_iter().flatten().map(|it| (it.input.slot, it.form)))
    }

    /// How many of a node's weights are stored as integers.
    pub fn weight_count(&self, node: NodeId) -> usize {
        let of_layer = self.layers.get(&node).map_or(0, |layer| layer.linear.rows() * layer.linear.columns());
        of_layer + self.stored_inputs.get(&node).into_iter().flatten().map(|it| it.input.count()).sum::<usize>()
    }

    /// The encoding of an integer layer's input.
    pub fn layer_input(&self, node: NodeId) -> Option<EncodingId> {
        self.reads.get(&(node, self.layers.get(&node)?.linear.input_slot)).copied()
    }

    /// The activations whose ranges decide some scale.
    pub fn ranged_values<'a>(&'a self, network: &'a Network) -> impl Iterator<Item = ValueId> {
        let free = self.encodings.iter().filter(|encoding| encoding.fixed.is_none() && encoding.pin.is_none());
        free.flat_map(|encoding| encoding.members.iter().copied()).filter(|&value| network[value].constant.is_none())
    }
}

impl Compute {
    pub fn scheme(self) -> Option<Scheme> {
        if let Self::Integer(scheme) = self { Some(scheme) } else { None }
    }
}

impl std::fmt::Display for Compute {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Integer(scheme) => scheme.fmt(f),
            Self::Runtime => f.write_str("runtime"),
            Self::WeightsOnly => f.write_str("weights-only"),
            Self::Given => f.write_str("as-given"),
            Self::Half => Scheme::Float16.fmt(f),
            Self::Float => Scheme::Float32.fmt(f),
        }
    }
}

/// What the steps of planning all read.
struct Context<'a> {
    network: &'a Network,
    wiring: &'a Wiring<'a>,
    target: &'a Target,
    requests: &'a requests::Requests,
    constraints: &'a Constraints,
    /// Integers run from the network's inputs to its outputs.
    end_to_end: bool,
    /// Scales are Arm NN's, bit for bit.
    is_static: bool,
    /// It takes a cache of past keys and values, and so mostly runs on one token.
    is_decoder: bool,
    fusions: Vec<fusions::Fusion<'a>>,
    padded: masks::Padded,
    /// Nodes whose rounding could take a function's input out of its domain, with that function.
    domain_limits: HashMap<NodeId, &'a str>,
    /// Nodes that the file has quantized already.
    given: HashSet<NodeId>,
    /// Nodes that depend on a resource variable, of which samples show only the first value.
    follows_variable: HashSet<NodeId>,
    /// Nodes that should write floats, because their results go straight into a float output.
    tail: HashSet<NodeId>,
}

impl Context<'_> {
    /// The scales of a float constant that its file held as integers.
    fn stored_quantization(&self, constant: ValueId) -> Option<tflite::Quantization> {
        (self.network.format == Format::Tflite).then(|| tflite::quantization(&self.network[constant]))?
    }

    /// The float32 data inputs of a node, without a layer's weights.
    fn operands(&self, node: &Node) -> Vec<(usize, ValueId)> {
        let input_slot = self.network.linear(node).map(|linear| linear.input_slot);
        let is_operand = |&(slot, value): &(usize, ValueId)| {
            self.network[value].is_f32() && input_slot.is_none_or(|input_slot| slot == input_slot)
        };
        node.data_inputs().filter(is_operand).collect()
    }

    /// The float32 outputs of a node.
    fn results(&self, node: &Node) -> impl Iterator<Item = ValueId> {
        node.output_values().filter(|&value| self.network[value].is_f32())
    }

    /// The float32 inputs and outputs of the entries.
    fn boundary(&self) -> (Vec<ValueId>, Vec<ValueId>) {
        let entries = || self.network.entries.iter().map(|&entry| &self.network[entry]);
        let is_f32 = |value: &ValueId| self.network[*value].is_f32();
        (
            entries().flat_map(|graph| &graph.inputs).copied().filter(is_f32).collect(),
            entries().flat_map(|graph| &graph.outputs).copied().filter(is_f32).collect(),
        )
    }
}
