//! Branches, loops and composites. A TFLite body is handed its inputs, while an ONNX branch captures them.

use itertools::Itertools;

use super::{Results, Translator};
use crate::ir::{Attribute, Graph, GraphId, Node, ValueId};
use crate::tensor::{DType, Tensor};

fn body(node: &Node, option: &str) -> Option<GraphId> {
    if let Attribute::Graph(graph) = node.attribute(option)? { Some(*graph) } else { None }
}

impl Translator {
    pub(super) fn control(&mut self, node: &Node) -> Results {
        let inputs = node.input_values().collect_vec();
        let dtypes = node.output_values().map(|output| self.dtype(output)).collect_vec();
        match node.op.as_str() {
            "IF" => {
                let (&condition, arguments) = inputs.split_first()?;
                let then = self.graph(Vec::new(), |this| this.call(body(node, "then")?, arguments))?;
                let otherwise = self.graph(Vec::new(), |this| this.call(body(node, "else")?, arguments))?;
                Some(self.branch(condition, then, otherwise, &dtypes))
            }
            // Inside a branch, so that two callers of one body do not write the same values in one graph.
            "STABLEHLO_COMPOSITE" => {
                let called = self.graph(Vec::new(), |this| this.call(body(node, "body")?, &inputs))?;
                let always = self.truth()?;
                Some(self.branch(always, called, called, &dtypes))
            }
            "CALL_ONCE" => self.call(body(node, "body")?, &[]).map(|_| Vec::new()),
            "WHILE" => self.repeat(node, &inputs, &dtypes),
            _ => None,
        }
    }

    fn truth(&mut self) -> Option<ValueId> {
        Some(self.constant(Tensor::scalar(1u8).cast(DType::Bool)?))
    }

    /// A new graph of the nodes that `fill` appends.
    fn graph(&mut self, inputs: Vec<ValueId>, fill: impl FnOnce(&mut Self) -> Results) -> Option<GraphId> {
        let (around, variables) = (std::mem::take(&mut self.nodes), self.variables.clone());
        let outputs =
            fill(self).map(|results| results.into_iter().map(|result| self.op("Identity", &[result])).collect());
        let nodes = std::mem::replace(&mut self.nodes, around);
        // An assignment inside a body could not be seen outside it.
        (std::mem::replace(&mut self.variables, variables) == self.variables).then_some(())?;
        Some(self.network.add_graph(Graph { inputs, outputs: outputs?, nodes, ..Graph::default() }))
    }

    /// Appends a body's nodes, fed with `arguments`.
    fn call(&mut self, body: GraphId, arguments: &[ValueId]) -> Results {
        self.room = self.room.checked_sub(self.network[body].nodes.len() + 1)?;
        let body = self.network[body].clone();
        (body.inputs.len() == arguments.len()).then_some(())?;
        arguments.iter().zip(&body.inputs).for_each(|(&argument, &input)| self.copy(argument, input));
        body.nodes.iter().for_each(|node| self.translate_or_keep(node));
        Some(body.outputs)
    }

    fn results_of(&mut self, mut node: Node, dtypes: &[DType]) -> Vec<ValueId> {
        let results = dtypes.iter().map(|&dtype| self.value(dtype)).collect_vec();
        node.outputs = results.iter().copied().map(Some).collect();
        self.nodes.push(node);
        results
    }

    fn branch(&mut self, condition: ValueId, then: GraphId, otherwise: GraphId, dtypes: &[DType]) -> Vec<ValueId> {
        let node = self.network.make_node("If", &[condition], &[]);
        let node = node.with("then_branch", Attribute::Graph(then)).with("else_branch", Attribute::Graph(otherwise));
        self.results_of(node, dtypes)
    }

    /// A loop whose every turn tests the condition and, if it holds, runs the body.
    fn repeat(&mut self, node: &Node, initial: &[ValueId], dtypes: &[DType]) -> Results {
        let carried = dtypes.iter().map(|&dtype| self.value(dtype)).collect_vec();
        let inputs = [&[self.value(DType::I64), self.value(DType::Bool)], &carried[..]].concat();
        let turn = self.graph(inputs, |this| {
            let holds = *this.call(body(node, "condition")?, &carried)?.first()?;
            let step = this.graph(Vec::new(), |this| this.call(body(node, "body")?, &carried))?;
            let stay = this.graph(Vec::new(), |_| Some(carried.clone()))?;
            Some([vec![holds], this.branch(holds, step, stay, dtypes)].concat())
        })?;
        let mut repeated = self.network.make_node("Loop", &[], &[]).with("body", Attribute::Graph(turn));
        repeated.inputs = [None, self.truth()].into_iter().chain(initial.iter().copied().map(Some)).collect();
        Some(self.results_of(repeated, dtypes))
    }
}
