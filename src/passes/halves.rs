//! Makes a float16 or bfloat16 ONNX network a float32 one with the same input and output types.

use std::collections::HashMap;
use std::mem;

use super::Rewrite;
use crate::cache::disk;
use crate::exec;
use crate::format::onnx::{dtype_code, dtype_of_code, infer_types};
use crate::ir::{Attribute, Format, Kind, Network, Node, Value, ValueId};
use crate::tensor::{DType, Tensor};

fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

/// A network part of the way to float32, with the type that each of its 16-bit values had.
struct Widening<'a> {
    network: &'a mut Network,
    halves: HashMap<ValueId, DType>,
}

/// Does nothing to a network without a 16-bit weight matrix.
pub fn widen(network: &mut Network) -> Option<Rewrite> {
    let constants = network.nodes().flat_map(Node::input_values).filter_map(|input| network[input].constant.as_ref());
    let stored = constants.filter(|it| it.shape().len() > 1).map(|it| it.dtype()).find(|&dtype| is_half(dtype));
    let stored = stored.filter(|_| network.format == Format::Onnx)?;
    network.stored_floats = stored;

    let (mut halves, is_large) = (HashMap::new(), exec::is_large(network));
    let kept = |wide: Tensor| if is_large && wide.shape().len() > 1 { disk::spill(wide) } else { wide };
    for (id, value) in network.values.iter_mut().enumerate() {
        if let Some(dtype) = value.dtype.filter(|&dtype| is_half(dtype)) {
            halves.insert(ValueId(id), dtype);
            (value.dtype, value.constant) =
                (Some(DType::F32), value.constant.take().and_then(|it| it.cast(DType::F32)).map(kept));
        }
    }
    let mut widening = Widening { network, halves };
    for graph in widening.network.live_graphs() {
        let nodes = mem::take(&mut widening.network[graph].nodes);
        widening.network[graph].nodes = nodes.into_iter().flat_map(|node| widening.node(node)).collect();
    }
    widening.keep_ends();
    infer_types(network);
    Some(Rewrite { pass: format!("widen {stored} to float32"), nodes: Vec::new() })
}

impl Widening<'_> {
    /// A new value of the type that `wide` had, if that was a 16-bit one.
    fn narrow(&mut self, wide: ValueId) -> Option<ValueId> {
        let (dtype, Value { name, shape, .. }) = (*self.halves.get(&wide)?, &self.network[wide]);
        let value = Value { shape: shape.clone(), ..Value::new(format!("{name}_{dtype}"), dtype) };
        Some(self.network.add_value(value))
    }

    fn cast(&mut self, from: ValueId, to: ValueId) -> Node {
        let code = self.network[to].dtype.map_or(0, dtype_code);
        self.network.make_node("Cast", &[from], &[to]).with("to", Attribute::Int(code))
    }

    /// The node in float32 or, where its types cannot be told, as it was between Casts.
    fn node(&mut self, mut node: Node) -> Vec<Node> {
        let is_typed = node.input_values().chain(node.output_values()).all(|it| self.network[it].dtype.is_some());
        if node.kind() == Kind::Control || is_typed && node.operator().is_some() && !node.is("BitCast") {
            for (name, attribute) in &mut node.attributes {
                let names_type = ["to", "dtype", "output_dtype", "output_datatype"].contains(&name.as_str());
                match attribute {
                    Attribute::Int(code) if names_type && is_half(dtype_of_code(*code)) => {
                        *code = dtype_code(DType::F32)
                    }
                    Attribute::Tensor(fill) if is_half(fill.dtype()) => {
                        *fill = fill.cast(DType::F32).expect("floats convert");
                    }
                    _ => {}
                }
            }
            return vec![node];
        }
        let (mut before, mut after) = (Vec::new(), Vec::new());
        for input in node.inputs.iter_mut().flatten() {
            if let Some(narrow) = self.narrow(*input) {
                before.push(self.cast(mem::replace(input, narrow), narrow));
            }
        }
        for output in node.outputs.iter_mut().flatten() {
            if let Some(narrow) = self.narrow(*output) {
                self.network[narrow].extra = mem::take(&mut self.network[*output].extra);
                after.push(self.cast(narrow, mem::replace(output, narrow)));
            }
        }
        before.into_iter().chain([node]).chain(after).collect()
    }

    fn keep_ends(&mut self) {
        let (main, mut ends) = (self.network.entries[0], HashMap::new());
        let [inputs, outputs] = [&self.network[main].inputs, &self.network[main].outputs].map(Vec::clone);
        for &wide in inputs.iter().chain(&outputs) {
            let Some(narrow) = (!ends.contains_key(&wide)).then(|| self.narrow(wide)).flatten() else { continue };
            self.network.hand_over_name(wide, narrow, "float");
            ends.insert(wide, narrow);
            let (position, cast) = match inputs.contains(&wide) {
                true => (0, self.cast(narrow, wide)),
                false => (self.network[main].nodes.len(), self.cast(wide, narrow)),
            };
            self.network[main].nodes.insert(position, cast);
        }
        let graph = &mut self.network[main];
        for end in graph.inputs.iter_mut().chain(&mut graph.outputs) {
            *end = ends.get(end).copied().unwrap_or(*end);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::passes::sketch::{operators, sketch};

    #[test]
    fn the_ends_and_an_unknown_operator_keep_their_types() {
        let mut network =
            sketch(17, "input x 1,4; w = random 4,4; a = MatMul x w; b = Twist a; y = MatMul b w; return y");
        for value in &mut network.values {
            (value.dtype, value.constant) =
                (Some(DType::F16), value.constant.take().and_then(|it| it.cast(DType::F16)));
        }
        widen(&mut network).unwrap();
        assert_eq!(operators(&network), "Cast MatMul Cast Twist Cast MatMul Cast");
        assert_eq!(network.nodes().filter_map(|node| network.linear(node)).count(), 2);
        let ends =
            [network.main().inputs[0], network.main().outputs[0]].map(|end| (&*network[end].name, network[end].dtype));
        assert_eq!(ends, [("x", Some(DType::F16)), ("y", Some(DType::F16))]);
    }
}
