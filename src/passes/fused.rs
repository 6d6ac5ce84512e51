//! Splits the layers that ONNX Runtime's tools have fused into plain operators. It fuses them again as it loads.

use super::patch::{Patch, new_node};
use super::sweep::Sweep;
use crate::ir::operators::onnx::fused_order;
use crate::ir::{Attribute, Node, Value, ValueId};
use crate::tensor::{DType, Tensor};

/// The nodes that take the place of a fused one, in order.
struct Steps<'a> {
    patch: Patch,
    label: &'a str,
}

pub fn split(sweep: &Sweep, node: &Node) -> Option<Patch> {
    let network = sweep.network();
    let (mut steps, output) = (Steps { patch: sweep.patch(), label: network.label(node) }, node.output(0)?);
    let is_f32 = network[output].is_f32();
    match (node.domain.as_str(), node.op.as_str()) {
        ("com.microsoft", "FusedConv") if is_f32 => {
            let mut sum = steps.core(node, "Conv", &node.inputs[..node.inputs.len().min(3)]);
            if let Some(addend) = node.input(3) {
                sum = steps.push("Add", &[sum, addend], []);
            }
            steps.convolution_activation(node, sum)?;
        }
        ("com.microsoft", "FusedGemm") if is_f32 => {
            let (product, op) = (steps.core(node, "Gemm", &node.inputs), node.text("activation")?);
            let own =
                node.attributes.iter().filter_map(|(name, it)| Some((name.strip_prefix("activation_")?, it.clone())));
            // The runtime also fuses two operators that ONNX has withdrawn.
            (!["ScaledTanh", "ParametricSoftplus"].contains(&op)).then(|| steps.push(op, &[product], own))?;
        }
        ("com.microsoft", "FusedMatMul") if is_f32 => {
            let mut operand = |slot: usize| {
                let value = node.input(slot)?;
                let order = fused_order(node, slot, network[value].rank()?);
                let perm = ("perm", Attribute::Ints(order.iter().map(|&axis| axis as i64).collect()));
                Some(if order.is_sorted() { value } else { steps.push("Transpose", &[value], [perm]) })
            };
            let operands = [Some(operand(0)?), Some(operand(1)?)];
            let product = steps.core(node, "MatMul", &operands);
            steps.patch.nodes.last_mut()?.attributes.clear();
            if let Some(alpha) = node.float("alpha").filter(|&alpha| alpha != 1.0) {
                let alpha = steps.number("alpha", alpha);
                steps.push("Mul", &[product, alpha], []);
            }
        }
        ("", "QLinearConv" | "QLinearMatMul") | ("com.microsoft", "QLinearAdd" | "QLinearMul") => {
            steps.between_conversions(sweep, node)?;
        }
        _ => return None,
    }
    steps.patch.nodes.last_mut()?.outputs = vec![Some(output)];
    Some(steps.patch)
}

impl Steps<'_> {
    /// Appends a node with a float result.
    fn push<'n>(
        &mut self,
        op: &str,
        inputs: &[ValueId],
        attributes: impl IntoIterator<Item = (&'n str, Attribute)>,
    ) -> ValueId {
        let name = format!("{}/{op}", self.label);
        let output = self.patch.add_value(Value::new(&name, DType::F32));
        let node = new_node(&name, op, inputs, output);
        self.patch.nodes.push(attributes.into_iter().fold(node, |node, (name, value)| node.with(name, value)));
        output
    }

    /// Appends the operator that takes over the fused node's name and attributes.
    fn core(&mut self, fused: &Node, op: &str, inputs: &[Option<ValueId>]) -> ValueId {
        let own = fused.attributes.iter().filter(|(name, _)| !name.starts_with("activation"));
        let output = self.push(op, &[], own.map(|(name, value)| (name.as_str(), value.clone())));
        let node = self.patch.nodes.last_mut().expect("it was just added");
        (node.id, node.name, node.inputs) = (fused.id, self.label.to_owned(), inputs.to_vec());
        output
    }

    fn number(&mut self, role: &str, value: f32) -> ValueId {
        self.patch.add_constant(format!("{}/{role}", self.label), Tensor::scalar(value))
    }

    fn convolution_activation(&mut self, node: &Node, input: ValueId) -> Option<ValueId> {
        let parameters = node.floats("activation_params").unwrap_or_default();
        Some(match (node.text("activation"), parameters) {
            (None, _) => input,
            (Some("Clip"), &[min, max]) => {
                let inputs = [input, self.number("min", min), self.number("max", max)];
                self.push("Clip", &inputs, [])
            }
            (Some(op @ ("Relu" | "Tanh" | "Sigmoid" | "HardSwish")), _) => self.push(op, &[input], []),
            (Some(op @ "LeakyRelu"), [_]) | (Some(op @ "HardSigmoid"), [_, _]) => self.push(
                op,
                &[input],
                ["alpha", "beta"].into_iter().zip(parameters.iter().map(|&it| Attribute::Float(it))),
            ),
            _ => return None,
        })
    }

    /// An operator on codes as its float form between conversions, with the same scales.
    fn between_conversions(&mut self, sweep: &Sweep, node: &Node) -> Option<()> {
        let (op, given) =
            (node.op.strip_prefix("QLinear")?, node.inputs.get(..8)?.iter().copied().collect::<Option<Vec<_>>>()?);
        let scales = |slot: usize| sweep.network().constant_input(node, slot).filter(|it| it.dtype() == DType::F32);
        (scales(1)?.count() == 1 && scales(4)?.shape().len() <= 1).then_some(())?;
        let axis = |axis| [("axis", Attribute::Int(axis))];
        let first = self.push("DequantizeLinear", &given[..3], []);
        let second = self.push("DequantizeLinear", &given[3..6], axis(if op == "Conv" { 0 } else { -1 }));
        let mut inputs = vec![Some(first), Some(second)];
        if let Some(bias) = node.input(8) {
            let scale = self.push("Mul", &[given[1], given[4]], []);
            inputs.push(Some(self.push("DequantizeLinear", &[bias, scale], axis(0))));
        }
        let result = self.core(node, op, &inputs);
        self.push("QuantizeLinear", &[result, given[6], given[7]], []);
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use crate::passes::sketch::{assert_close, run, sketch};
    use crate::passes::{FoldedConstants, optimize};
    use crate::settings::Optimize;

    #[test]
    fn a_fused_layer_becomes_the_operators_that_it_stands_for() {
        let cases = [
            (
                "input x 1,2,3,3; w = random 2,2,1,1",
                "y = FusedConv x w _ x activation=LeakyRelu activation_params=[0.3]",
                "a = Conv x w; b = Add a x; y = LeakyRelu b alpha=0.3",
            ),
            (
                "input x 2,3; w = random 4,3",
                "y = FusedGemm x w transB=1 activation=HardSigmoid activation_alpha=0.4",
                "a = Gemm x w transB=1; y = HardSigmoid a alpha=0.4",
            ),
            (
                "input x 2,3,4; w = random 5,2; k = float 0.5",
                "y = FusedMatMul x w transA=1 transBatchA=1 transB=1 alpha=0.5",
                "a = Transpose x perm=[1,2,0]; b = Transpose w; c = MatMul a b; y = Mul c k",
            ),
        ];
        for (given, fused, plain) in cases {
            let [mut network, plain] = [fused, plain].map(|nodes| sketch(17, &format!("{given}; {nodes}; return y")));
            "com.microsoft".clone_into(&mut network.graphs[0].nodes[0].domain);
            crate::format::onnx::infer_types(&mut network);
            optimize(&mut network, &Optimize::default(), &|_| false, &FoldedConstants::default()).unwrap();
            assert!(network.nodes().any(|node| network.linear(node).is_some()), "{fused}");
            assert_close(&run(&network), &run(&plain), fused);
        }
    }
}
