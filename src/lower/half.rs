//! Rewrites an ONNX network to compute in float16, with Casts where the precision changes.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::mem;

use half::f16;
use half::slice::HalfFloatSliceExt;
use half::vec::HalfBitsVecExt;
use rayon::prelude::*;

use crate::error::{Result, bail};
use crate::format::onnx::dtype_code;
use crate::ir::{Attribute, Format, GraphId, Kind, Network, Node, NodeId, Value, ValueId};
use crate::passes::remove_needless_casts;
use crate::plan::half::lacks_half_form;
use crate::tensor::{DType, Tensor};

/// Makes the nodes in `half` compute in float16, except for any that has no such form.
///
/// Without `preserve_type`, the network's float32 inputs and outputs become float16.
pub fn convert(network: &mut Network, half: &BTreeSet<NodeId>, preserve_type: bool) -> Result<()> {
    if network.format != Format::Onnx {
        bail!("only ONNX networks can compute in float16");
    }
    let is_half = |node: &&Node| half.contains(&node.id) && lacks_half_form(network, node).is_none();
    let half: BTreeSet<_> = network.nodes().filter(is_half).map(|node| node.id).collect();
    let mut conversion = Conversion::new(network, &half, preserve_type);
    conversion.retype_values(network);
    for graph in network.live_graphs() {
        conversion.rewire(network, graph);
    }
    remove_needless_casts(network);
    Ok(())
}

/// In which types one float32 value is needed.
#[derive(Clone, Copy, Default)]
struct Demand {
    /// The type that its writer, or the caller of its graph, gives it. Constants have none.
    written: Option<DType>,
    /// The type that the value itself must have, as an output of the network.
    declared: Option<DType>,
    half: bool,
    single: bool,
}

/// The values that stand for one float32 value. It is always one of them itself.
#[derive(Clone, Copy, Default)]
struct Forms {
    half: Option<ValueId>,
    single: Option<ValueId>,
}

struct Conversion<'a> {
    half: &'a BTreeSet<NodeId>,
    /// The type of each graph's float inputs and outputs: that of the network's, or of the node that runs it.
    borders: Vec<DType>,
    demands: Vec<Demand>,
    forms: Vec<Forms>,
}

fn precision(half: bool) -> DType {
    if half { DType::F16 } else { DType::F32 }
}

impl<'a> Conversion<'a> {
    fn new(network: &Network, half: &'a BTreeSet<NodeId>, preserve_type: bool) -> Self {
        let borders = vec![precision(!preserve_type); network.graphs.len()];
        let mut this =
            Self { half, borders, demands: vec![Demand::default(); network.values.len()], forms: Vec::new() };
        for graph in network.live_graphs() {
            let border = this.borders[graph.0];
            for input in &network[graph].inputs {
                this.demands[input.0].written = Some(border);
            }
            for &output in &network[graph].outputs {
                this.request(output, border);
                if network.entries.contains(&graph) {
                    this.demands[output.0].declared = Some(border);
                }
            }
            for node in &network[graph].nodes {
                this.note(node);
            }
        }
        // A Cast can write either type. Writing float16 only to widen it again would round for nothing.
        for output in network.nodes().filter(|node| node.is("Cast")).flat_map(Node::output_values) {
            if this.demands[output.0].single {
                this.demands[output.0].written = Some(DType::F32);
            }
        }
        this
    }

    fn note(&mut self, node: &Node) {
        let is_half = self.half.contains(&node.id);
        for body in node.bodies() {
            self.borders[body.0] = precision(is_half);
        }
        for slot in 0..node.inputs.len() {
            let Some(input) = node.input(slot) else { continue };
            let casts_constant = node.is("Cast") && self.demands[input.0].written.is_none();
            if let Some(dtype) = self.read_type(node, slot).or(casts_constant.then_some(DType::F32)) {
                self.request(input, dtype);
            }
        }
        let keeps_outputs = node.operator().is_some_and(|operator| operator.f32_outputs);
        for slot in 0..node.outputs.len() {
            // The further outputs of LayerNormalization are statistics in the type that it sums in.
            let stays = keeps_outputs || slot > 0 && node.is("LayerNormalization");
            if let Some(output) = node.output(slot) {
                self.demands[output.0].written = Some(precision(is_half && !stays));
            }
        }
    }

    fn request(&mut self, value: ValueId, dtype: DType) {
        let demand = &mut self.demands[value.0];
        *if dtype == DType::F16 { &mut demand.half } else { &mut demand.single } = true;
    }

    /// The type in which a node reads a float input. `None` if it takes whichever is there.
    fn read_type(&self, node: &Node, slot: usize) -> Option<DType> {
        let stays = node.operator().is_some_and(|operator| operator.f32_inputs.contains(&slot));
        (!node.is("Cast") && node.kind() != Kind::Shape).then(|| precision(self.half.contains(&node.id) && !stays))
    }

    /// Gives each float32 value its new type and, if it is needed in both, a twin of the other.
    fn retype_values(&mut self, network: &mut Network) {
        self.forms = vec![Forms::default(); network.values.len()];
        for (index, demand) in self.demands.iter().enumerate() {
            let value = ValueId(index);
            if !network[value].is_f32() {
                continue;
            }
            let own = demand.declared.or(demand.written).unwrap_or(precision(demand.half && !demand.single));
            let other = precision(own == DType::F32);
            let needs_twin =
                demand.written == Some(other) || if own == DType::F32 { demand.half } else { demand.single };
            let twin = needs_twin.then(|| {
                let name = format!("{}/{other}", network[value].name);
                network.add_value(Value { name, extra: Default::default(), ..network[value].clone() })
            });
            let (half, single) = if own == DType::F16 { (Some(value), twin) } else { (twin, Some(value)) };
            self.forms[index] = Forms { half, single };
            if let Some(half) = half {
                network[half].dtype = Some(DType::F16);
            }
        }
        network.values.par_iter_mut().filter(|value| value.dtype == Some(DType::F16)).for_each(|value| {
            if let Some(constant) = value.constant.as_mut().filter(|constant| constant.dtype() == DType::F32) {
                *constant = to_half(constant);
            }
        });
    }

    /// What stands for a value in one type or, without one, as it is written. Other types are not touched.
    fn form(&self, value: ValueId, dtype: Option<DType>) -> ValueId {
        let Forms { half, single } = self.forms[value.0];
        dtype
            .or(self.demands[value.0].written)
            .and_then(|dtype| if dtype == DType::F16 { half } else { single })
            .unwrap_or(value)
    }

    fn rewire(&self, network: &mut Network, graph: GraphId) {
        let inputs = network[graph].inputs.clone();
        let mut nodes: Vec<_> = inputs.into_iter().filter_map(|input| self.cast(network, input)).collect();
        for mut node in mem::take(&mut network[graph].nodes) {
            for slot in 0..node.inputs.len() {
                node.inputs[slot] = node.input(slot).map(|input| self.form(input, self.read_type(&node, slot)));
            }
            let casts: Vec<_> = node.output_values().filter_map(|output| self.cast(network, output)).collect();
            if node.output(0).is_some_and(|output| self.forms[output.0].half == Some(self.form(output, None))) {
                name_half_type(&mut node);
            }
            for output in node.outputs.iter_mut().flatten() {
                *output = self.form(*output, None);
            }
            nodes.push(node);
            nodes.extend(casts);
        }
        network[graph].nodes = nodes;
        for output in &mut network[graph].outputs {
            *output = self.form(*output, Some(self.borders[graph.0]));
        }
    }

    /// The Cast from the form of a value that is written to its other one, if it has two.
    fn cast(&self, network: &mut Network, value: ValueId) -> Option<Node> {
        let other = precision(self.demands[value.0].written? == DType::F32);
        let (from, to) = (self.form(value, None), self.form(value, Some(other)));
        (from != to).then(|| network.make_node("Cast", &[from], &[to]).with("to", Attribute::Int(dtype_code(other))))
    }
}

/// Updates an output type that is an attribute. Other operators with one, such as the random ones, have no half form.
fn name_half_type(node: &mut Node) {
    if node.is("Cast") {
        node.set_attribute("to", Attribute::Int(dtype_code(DType::F16)));
    } else if node.is("ConstantOfShape") {
        let fill = match node.attribute("value") {
            Some(Attribute::Tensor(fill)) => to_half(fill),
            _ => Tensor::vector(vec![f16::ZERO]),
        };
        node.set_attribute("value", Attribute::Tensor(fill));
    }
}

/// Rounds a float32 tensor, ties to even. Finite numbers stay finite, because `0 * -inf` in a mask would be NaN.
fn to_half(tensor: &Tensor) -> Tensor {
    const PART: usize = 4096;
    let largest = f16::MAX.to_f32();
    let mut halves = vec![0u16; tensor.count()];
    let parts = tensor.bytes().as_chunks().0.par_chunks(PART);
    halves.par_chunks_mut(PART).zip(parts).with_min_len(16).for_each(|(halves, part)| {
        let mut singles = [0.0; PART];
        for (single, &bytes) in singles.iter_mut().zip(part) {
            let value = f32::from_le_bytes(bytes);
            *single = if value.is_finite() { value.clamp(-largest, largest) } else { value };
        }
        bytemuck::cast_slice_mut::<u16, f16>(halves).convert_from_f32_slice(&singles[..part.len()]);
    });
    Tensor::from_vec(tensor.shape(), halves.reinterpret_into::<f16>())
}
