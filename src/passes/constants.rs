//! Computes ONNX nodes that depend on constants alone, within a budget of size.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use itertools::{EitherOrBoth, Itertools};
use serde::{Deserialize, Serialize};

use super::conversions::cast_type;
use super::patch::{Patch, new_node};
use super::reshapes::{count, is_reshape, position, result_shape};
use super::sweep::Sweep;
use super::transposes::permutation;
use crate::exec;
use crate::ir::{Attribute, Kind, Network, Node, NodeId};
use crate::tensor::{DType, Tensor};

/// A result may have this many elements even if its inputs have fewer.
const SMALL_RESULT: usize = 1 << 16;
/// Repeated indices are never quantized, and a runtime folds them itself, so more than these would only add to the file.
const FEW_INDICES: usize = 256;
/// All constants together may double, and grow by this many elements more.
const SLACK: usize = 1 << 24;

/// The results of folded nodes whose last bits may depend on the CPU, such as Exp or MatMul. Folding takes a node's
/// result from here if it is here, and otherwise adds it, so that another machine can be given the same constants.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(from = "BTreeMap<NodeId, Vec<f32>>", into = "BTreeMap<NodeId, Vec<f32>>")]
pub struct FoldedConstants(Arc<Mutex<BTreeMap<NodeId, Vec<f32>>>>);

impl From<BTreeMap<NodeId, Vec<f32>>> for FoldedConstants {
    fn from(results: BTreeMap<NodeId, Vec<f32>>) -> Self {
        Self(Arc::new(Mutex::new(results)))
    }
}

impl From<FoldedConstants> for BTreeMap<NodeId, Vec<f32>> {
    fn from(folded: FoldedConstants) -> Self {
        folded.0.lock().expect("no thread panicked").clone()
    }
}

impl FoldedConstants {
    fn settle(&self, node: &Node, computed: Tensor) -> Tensor {
        // IEEE 754 fixes the results of these operators, and the others only move or compare values.
        let is_inexact = match node.kind() {
            Kind::Function(_) => !["Neg", "Abs", "Sqrt", "Floor", "Ceil", "Round", "Sign"].contains(&node.op.as_str()),
            Kind::Weighted | Kind::Softmax | Kind::Average => true,
            _ => {
                node.op.starts_with("Reduce")
                    || ["Pow", "Mean", "CumSum", "Range", "Exp", "Log", "Sin", "Cos"].contains(&node.op.as_str())
            }
        };
        if !is_inexact || computed.dtype() != DType::F32 {
            return computed;
        }
        let mut results = self.0.lock().expect("no thread panicked");
        let kept = results.entry(node.id).or_insert_with(|| computed.to_f32().into_owned());
        if kept.len() == computed.count() { Tensor::from_vec(computed.shape(), kept.clone()) } else { computed }
    }
}

pub fn fold(sweep: &Sweep, node: &Node) -> Option<Patch> {
    node.domain.is_empty().then_some(())?;
    let network = sweep.network();
    if node.is("Identity") {
        let source = node.input(0).filter(|&source| network[source].constant.is_some())?;
        // Readers then share one constant, which is stored once.
        if let Some(patch) = sweep.bypass(node, source) {
            return Some(patch);
        }
        (!sweep.is_output(node.output(0)?)).then_some(())?;
    }
    let results = if node.kind() == Kind::Shape { vec![measure(sweep, node)?] } else { compute(sweep, node)? };
    (results.len() >= node.outputs.len()).then_some(())?;
    let mut patch = sweep.patch();
    for (output, result) in node.outputs.iter().zip(results).filter_map(|(output, result)| Some(((*output)?, result))) {
        network[output].dtype.is_none_or(|dtype| dtype == result.dtype()).then_some(())?;
        if sweep.is_output(output) {
            // Runtimes want a node behind each output of a graph.
            let constant = patch.add_constant(format!("{}/constant", network[output].name), result);
            patch.nodes.push(new_node("", "Identity", &[constant], output));
        } else {
            patch.constants.push((output, result));
        }
    }
    Some(patch)
}

/// Replaces an If on a constant condition with the branch that it takes.
pub fn take_branch(sweep: &Sweep, node: &Node) -> Option<Patch> {
    (node.is("If") && !sweep.keeps_name(node)).then_some(())?;
    let network = sweep.network();
    let condition = network.constant_input(node, 0)?.to_i64().into_iter().exactly_one().ok()?;
    let name = if condition == 0 { "else_branch" } else { "then_branch" };
    let Attribute::Graph(branch) = node.attribute(name)? else { return None };
    let branch = Some(&network[*branch]).filter(|branch| branch.outputs.len() == node.outputs.len())?;
    let mut patch = sweep.patch();
    patch.nodes.clone_from(&branch.nodes);
    for (&result, &output) in branch.outputs.iter().zip(&node.outputs) {
        patch.nodes.extend(output.map(|output| new_node("", "Identity", &[result], output)));
    }
    Some(patch)
}

/// The result of Shape or Size.
fn measure(sweep: &Sweep, node: &Node) -> Option<Tensor> {
    let shape = sweep.known_shape(node.input(0)?)?;
    if node.is("Size") {
        return Some(Tensor::scalar(i64::try_from(count(&shape)?).ok()?));
    }
    let bound = |name, default| node.int(name).map_or(default, |axis| position(axis, shape.len()).unwrap_or(0));
    let sizes = shape.iter().take(bound("end", shape.len())).skip(bound("start", 0));
    node.is("Shape").then(|| Tensor::vector(sizes.map(|&size| size as i64).collect()))
}

fn compute(sweep: &Sweep, node: &Node) -> Option<Vec<Tensor>> {
    let network = sweep.network();
    let is_readable = |tensor: &Tensor| tensor.dtype().bits().is_some_and(|bits| bits >= 8);
    let is_usable = |tensor: &Tensor| is_readable(tensor) || node.is("QuantizeLinear");
    node.input_values().all(|input| network[input].constant.as_ref().is_some_and(is_usable)).then_some(())?;
    let first = network.constant_input(node, 0)?;
    if node.is("Identity") {
        return Some(vec![first.clone()]);
    }
    if is_reshape(node) {
        return Some(vec![first.reshaped(result_shape(network, node, first.shape())?)]);
    }

    let given: usize =
        node.input_values().unique().filter_map(|v| network[v].constant.as_ref()).map(Tensor::count).sum();
    let (at_start, now) = sweep.constant_elements();
    let room = (2 * at_start + SLACK).saturating_sub(now);
    let repeats_indices = matches!(first.dtype(), DType::I32 | DType::I64) && (node.is("Expand") || node.is("Tile"));
    let small = if repeats_indices { FEW_INDICES } else { SMALL_RESULT };
    (most_elements(network, node)? <= given.max(small).min(room)).then_some(())?;
    match node.op.as_str() {
        // These are weights that the file has quantized already.
        "Cast" if first.is_matrix_of_codes() => None,
        "Transpose" => Some(vec![first.permuted(&permutation(node, first.shape().len())?)]),
        "Cast" => Some(vec![first.cast(cast_type(node)?).filter(is_readable)?]),
        "CastLike" => Some(vec![first.cast(network.constant_input(node, 1)?.dtype())?]),
        _ => {
            let inputs: Vec<_> =
                (0..node.inputs.len()).map(|slot| network.constant_input(node, slot).cloned()).collect();
            // The executor has no arithmetic of these types, and would round differently.
            let is_exact = |tensor: &Tensor| !matches!(tensor.dtype(), DType::F64 | DType::F16 | DType::BF16);
            (inputs.iter().flatten().all(is_exact) && exec::can_execute(node)).then_some(())?;
            let results = exec::evaluate(network, node, &inputs).ok()?;
            Some(results.into_iter().map(|result| sweep.folded.settle(node, result)).collect())
        }
    }
}

/// A bound on the elements of a node's results, found without computing them.
///
/// Only operators that have one are folded. That leaves out random operators, those on codes, and control flow.
fn most_elements(network: &Network, node: &Node) -> Option<usize> {
    let input = |slot| network.constant_input(node, slot);
    let inputs = || (0..node.inputs.len()).filter_map(input);
    let sizes = |slot| input(slot)?.to_i64().into_iter().map(|size| size.try_into().ok()).collect::<Option<Vec<_>>>();
    let first = input(0)?;
    match node.op.as_str() {
        "Add" | "Sub" | "Mul" | "Div" | "Pow" | "Mod" | "Min" | "Max" | "Sum" | "Mean" | "PRelu" | "Where"
        | "Equal" | "Less" | "LessOrEqual" | "Greater" | "GreaterOrEqual" | "And" | "Or" | "Xor" => {
            count(&inputs().fold(Vec::new(), |shape, tensor| broadcast(&shape, tensor.shape())))
        }
        "Expand" => count(&broadcast(first.shape(), &sizes(1)?)),
        "ConstantOfShape" => count(&sizes(0)?),
        "Tile" => first.count().checked_mul(count(&sizes(1)?)?),
        "Concat" => Some(inputs().map(Tensor::count).sum()),
        "Gather" => {
            let length = first.shape().get(position(node.int("axis").unwrap_or(0), first.shape().len())?)?;
            first.count().checked_div(*length)?.checked_mul(input(1)?.count())
        }
        "GatherElements" => Some(input(1)?.count()),
        "MatMul" => {
            let depth = *first.shape().last()?;
            first.count().checked_div(depth)?.checked_mul(input(1)?.count() / depth)
        }
        "Pad" => {
            let added = input(1)?.to_i64().iter().try_fold(0usize, |sum, &pad| sum.checked_add(pad.max(0) as usize))?;
            count(&first.shape().iter().map(|size| size.saturating_add(added)).collect::<Vec<_>>())
        }
        "Range" => {
            let scalar = |slot| input(slot)?.cast(DType::F64)?.values::<f64>()?.first().copied();
            Some(((scalar(1)? - scalar(0)?) / scalar(2)?).ceil()).filter(|steps| steps.is_finite()).map(|n| n as usize)
        }
        "NonZero" => first.count().checked_mul(first.shape().len()),
        "Transpose" | "Cast" | "CastLike" | "Slice" | "Split" | "Trilu" | "CumSum" | "Not" | "Neg" | "Sqrt" | "Exp"
        | "Log" | "Reciprocal" | "Floor" | "Ceil" | "Round" | "Sign" | "Sin" | "Cos" | "ScatterND"
        | "ScatterElements" | "ArgMax" | "ArgMin" | "QuantizeLinear" => Some(first.count()),
        // Reducing an axis of no elements makes some.
        op if op.starts_with("Reduce") => Some(first.count()).filter(|&count| count > 0),
        _ => matches!(node.kind(), Kind::Function(_) | Kind::Clamp | Kind::Softmax).then(|| first.count()),
    }
}

/// No axis of the broadcast of two shapes is longer than this.
fn broadcast(a: &[usize], b: &[usize]) -> Vec<usize> {
    let size = |sizes: EitherOrBoth<&usize>| *sizes.reduce(Ord::max);
    let mut shape: Vec<_> = a.iter().rev().zip_longest(b.iter().rev()).map(size).collect();
    shape.reverse();
    shape
}
