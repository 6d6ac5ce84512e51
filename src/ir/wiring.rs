//! Who writes and who reads each value, across all graphs.

use super::{Network, Node, ValueId};

/// An index of a network that is not being changed.
pub struct Wiring<'a> {
    writers: Vec<Option<&'a Node>>,
    readers: Vec<Vec<(&'a Node, usize)>>,
    is_output: Vec<bool>,
}

impl<'a> Wiring<'a> {
    pub fn new(network: &'a Network) -> Self {
        let count = network.values.len();
        let mut wiring =
            Self { writers: vec![None; count], readers: vec![Vec::new(); count], is_output: vec![false; count] };
        for graph in network.live_graphs() {
            for output in &network[graph].outputs {
                wiring.is_output[output.0] = true;
            }
            for node in &network[graph].nodes {
                for (slot, input) in node.inputs.iter().enumerate() {
                    if let Some(input) = input {
                        wiring.readers[input.0].push((node, slot));
                    }
                }
                for output in node.output_values() {
                    wiring.writers[output.0] = Some(node);
                }
            }
        }
        wiring
    }

    pub fn writer(&self, value: ValueId) -> Option<&'a Node> {
        self.writers[value.0]
    }

    /// The nodes that read a value, each with the slot in which it does.
    pub fn readers(&self, value: ValueId) -> &[(&'a Node, usize)] {
        &self.readers[value.0]
    }

    /// Whether some graph, a body included, returns the value.
    pub fn is_output(&self, value: ValueId) -> bool {
        self.is_output[value.0]
    }

    /// The one reader of a value that nothing else uses.
    pub fn sole_reader(&self, value: ValueId) -> Option<(&'a Node, usize)> {
        match self.readers(value) {
            [only] if !self.is_output(value) => Some(*only),
            _ => None,
        }
    }
}
