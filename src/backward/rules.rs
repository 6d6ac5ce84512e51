//! Which rule gives each operator's gradient.

use std::collections::HashSet;

use super::layer::{self, Adjoint};
use super::{attention, elementwise, movers, normalize, products, reduce, windows};
use crate::error::{Result, bail};
use crate::exec::array::Array;
use crate::exec::call::Call;
use crate::exec::ops::Op;
use crate::exec::{Program, Step};
use crate::ir::{Attribute, Kind, Network, Node, OWN_DOMAIN, ValueId};

/// From the gradient of a node's first output, the gradient of the input in a slot.
pub type Gradient = dyn Fn(&Call<'_>, usize, &Array) -> Result<Array> + Send + Sync;

/// From the gradients of all outputs, the gradient of the input in a slot, if it has one.
type JointGradient = fn(&Call<'_>, usize, &[Option<Array>]) -> Result<Option<Array>>;

/// What the backward pass does at one step.
pub enum Rule {
    /// No gradient crosses it, and a new one starts at its inputs.
    Barrier,
    /// No gradient crosses it, and none starts.
    Stop,
    /// Each float input gets a gradient.
    AllInputs(Box<Gradient>),
    /// The other inputs only give a size, a type or a rate.
    FirstInput(Box<Gradient>),
    /// It takes the gradients of several outputs.
    AllOutputs(JointGradient),
}

impl Rule {
    /// The gradient of one input, given those of the outputs. Fails at a form that the rule does not cover.
    pub fn apply(&self, call: &Call<'_>, slot: usize, gradients: &[Option<Array>]) -> Result<Option<Array>> {
        match (self, gradients) {
            (Self::Barrier | Self::Stop, _) => Ok(None),
            (Self::FirstInput(_), _) if slot > 0 => Ok(None),
            (Self::AllOutputs(rule), _) => rule(call, slot, gradients),
            (Self::AllInputs(rule) | Self::FirstInput(rule), [Some(first), others @ ..])
                if others.iter().all(Option::is_none) =>
            {
                rule(call, slot, first).map(Some)
            }
            _ => bail!("only the first output has a rule"),
        }
    }
}

/// A rule for each step of an entry.
pub fn choose(network: &Network, steps: &[Step], outputs: &[ValueId]) -> Vec<Rule> {
    let mut leads_to_output: HashSet<_> = outputs.iter().copied().collect();
    let mut rules = Vec::new();
    for step in steps.iter().rev() {
        if step.node.output_values().any(|value| leads_to_output.contains(&value)) {
            leads_to_output.extend(&step.reads);
            rules.push(rule(network, step).unwrap_or(Rule::Barrier));
        } else {
            rules.push(Rule::Stop);
        }
    }
    rules.reverse();
    rules
}

fn all(rule: impl Fn(&Call<'_>, usize, &Array) -> Result<Array> + Send + Sync + 'static) -> Rule {
    Rule::AllInputs(Box::new(rule))
}

fn first(rule: impl Fn(&Call<'_>, &Array) -> Result<Array> + Send + Sync + 'static) -> Rule {
    Rule::FirstInput(Box::new(move |call, _, gradient| rule(call, gradient)))
}

fn rule(network: &Network, step: &Step) -> Option<Rule> {
    let node = &step.node;
    if let Op::Layer(forward) = &step.op {
        let mut adjoint = Adjoint::new(network, node)?;
        if let (Adjoint::Swapped(layer) | Adjoint::Flipped(layer), true) = (&mut adjoint, forward.packing.repeats()) {
            layer.packing.repeat();
        }
        return Some(first(move |call, gradient| adjoint.gradient(call, gradient)));
    }
    let program = |node: &Node| Program::of_node(node, &network.opsets).ok();
    let name = match (node.domain.as_str(), node.op.as_str()) {
        ("", name) | ("com.microsoft", name @ ("Gelu" | "QuickGelu" | "RotaryEmbedding")) => name,
        ("com.microsoft", "GroupQueryAttention") => return Some(Rule::AllOutputs(attention::group_query)),
        ("com.microsoft", "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization") => {
            return Some(Rule::AllOutputs(normalize::skip_layer_norm));
        }
        (OWN_DOMAIN, _) => return Some(first(movers::reshaped)),
        _ => return None,
    };
    Some(match name {
        "Shape" | "Size" | "Range" | "OneHot" | "EyeLike" | "RandomNormalLike" | "RandomUniformLike" | "Sign"
        | "IsNaN" | "IsInf" | "Equal" | "Less" | "LessOrEqual" | "Greater" | "GreaterOrEqual" => Rule::Stop,
        // A rounded value follows its input on average, though its slope is zero: the straight-through estimator.
        "Floor" | "Ceil" | "Round" => first(movers::reshaped),
        "Cast" | "CastLike" | "Dropout" => first(movers::reshaped),
        "Conv" | "ConvTranspose" => all(layer::with_computed_weights),
        "MatMul" | "Gemm" => {
            let inputs = node.inputs.get(..2)?.to_vec();
            let product = program(&Node { op: "MatMul".to_owned(), inputs, attributes: Vec::new(), ..node.clone() })?;
            let rule = if name == "Gemm" { products::gemm } else { products::matmul };
            all(move |call, slot, gradient| rule(&product, call, slot, gradient))
        }
        "Einsum" => {
            let equations = products::einsum_gradients(node)?.into_iter();
            let with_equation = |equation| program(&node.clone().with("equation", Attribute::Text(equation)));
            let programs: Vec<_> = equations.map(with_equation).collect::<Option<_>>()?;
            all(move |call, slot, gradient| products::einsum(&programs[slot], call, slot, gradient))
        }
        // Before operator set 7, `axis` chose another way to broadcast.
        "Add" | "Sum" | "Mean" | "Sub" | "Mul" | "Div" | "Pow" | "PRelu" | "Where" if node.int("axis").is_none() => {
            all(elementwise::arithmetic)
        }
        "Min" | "Max" => all(elementwise::extreme),
        "Clip" if !matches!(step.op, Op::Unary(_)) => all(elementwise::extreme),
        "MaxPool" | "AveragePool" => first(windows::pool),
        "Resize" | "Upsample" if !matches!(step.op, Op::Foreign) => first(windows::resize),
        "GlobalAveragePool" | "GlobalMaxPool" => first(reduce::reduction),
        _ if name.starts_with("Reduce") => first(reduce::reduction),
        "CumSum" => {
            let reverse = Attribute::Int(i64::from(node.int("reverse").unwrap_or(0) == 0));
            let reversed = program(&node.clone().with("reverse", reverse))?;
            first(move |call, gradient| reversed.apply([gradient.clone(), call.input(1)?.clone()]))
        }
        "Softmax" | "LogSoftmax" => first(normalize::softmax),
        "LayerNormalization" | "RMSNormalization" | "SimplifiedLayerNormalization" => all(normalize::layer_norm),
        "InstanceNormalization" | "GroupNormalization" => all(normalize::group_norm),
        "BatchNormalization" => all(normalize::batch_norm),
        "LpNormalization" => first(normalize::lp_norm),
        "LRN" => first(normalize::response_norm),
        "Transpose" => first(movers::transpose),
        "Expand" => first(movers::expand),
        "Concat" => all(movers::concat),
        "Split" => {
            Rule::AllOutputs(|call, slot, gradients| (slot == 0).then(|| movers::split(call, gradients)).transpose())
        }
        "RotaryEmbedding" => {
            let (rotation, sine_slot) = (program(node)?, if node.domain.is_empty() { 2 } else { 3 });
            first(move |call, gradient| attention::rotary_embedding(&rotation, sine_slot, call, gradient))
        }
        _ if node.kind() == Kind::Reshape => first(movers::reshaped),
        _ if movers::only_moves(node) => {
            let mut mover = node.clone();
            // Padding must read as zero, which is no element's number.
            mover.remove_attribute("value");
            let mover = program(&mover)?;
            all(move |call, slot, gradient| movers::scatter_back(&mover, call, slot, gradient))
        }
        _ if matches!(node.kind(), Kind::Clamp | Kind::Function(_)) => first(elementwise::function),
        _ => return None,
    })
}
