//! Estimates how long a network takes on a target, from tables of kernel times. Nothing is timed during a run.

mod table;
mod workload;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::calibrate::Statistics;
use crate::format;
use crate::ir::{Dim, Format, Kind, Network, Node, NodeId, ValueId};
use crate::plan::{Compute, Plan};
use crate::settings::Granularity;
pub use table::Table;
pub use workload::{Charge, When, Workload};

/// What an open axis is taken to hold where there are no samples: one for the first, and this for the others.
const OPEN_AXIS: usize = 128;

/// The kind of kernel in which a node runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kernel {
    /// With float weights, or integer ones that the runtime expands as it loads.
    Float,
    Integer,
    /// Integers, with the input's range taken at run time.
    Runtime,
    /// Floats on weights that stay integers in memory.
    Packed,
}

/// The estimated speed on one kind of CPU.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Speed {
    /// The runtime and CPU that the estimate describes.
    pub on: String,
    /// The float network's time over the quantized one's, on one thread.
    pub speedup: f64,
}

/// The elements in each value and the size of its last axis, for an average sample.
pub struct Sizes(Vec<Option<(f64, usize)>>);

impl Kernel {
    pub fn of(plan: &Plan, node: NodeId) -> Self {
        let is_packed = plan.layers.get(&node).is_some_and(|layer| {
            let is_narrow = layer.form.bits == 4 || layer.form.granularity == Granularity::Block;
            layer.linear.window.is_none() && (is_narrow || layer.in_block_kernel)
        });
        match plan.nodes.get(&node).map(|decision| decision.compute) {
            Some(Compute::Integer(_)) => Self::Integer,
            Some(Compute::Runtime) => Self::Runtime,
            Some(Compute::WeightsOnly) if is_packed => Self::Packed,
            _ => Self::Float,
        }
    }
}

impl Sizes {
    pub fn measured(network: &Network, statistics: &Statistics) -> Self {
        let size = |value| {
            let seen = statistics.get(ValueId(value))?;
            Some((seen.elements as f64 / statistics.samples as f64, seen.shape.last().copied().unwrap_or(1)))
        };
        Self((0..network.values.len()).map(size).collect())
    }

    /// From the shapes that the graph declares or implies. `None` if that leaves the size of some layer unknown.
    pub fn declared(network: &Network) -> Option<Self> {
        let mut fixed = network.clone();
        let guess = |axis: usize, size: &Dim| size.fixed().unwrap_or(if axis == 0 { 1 } else { OPEN_AXIS });
        for input in network.entries.iter().flat_map(|&entry| &network[entry].inputs) {
            fixed[*input]
                .shape
                .iter_mut()
                .flatten()
                .enumerate()
                .for_each(|(axis, size)| *size = Dim::Fixed(guess(axis, size)));
        }
        if network.format == Format::Onnx {
            format::onnx::infer_types(&mut fixed);
        }
        let size = |value: &crate::ir::Value| {
            let shape: Vec<_> = value
                .shape
                .as_ref()
                .filter(|_| value.is_f32() && value.constant.is_none())?
                .iter()
                .enumerate()
                .map(|(axis, size)| guess(axis, size))
                .collect();
            Some((shape.iter().map(|&size| size as f64).product(), shape.last().copied().unwrap_or(1)))
        };
        let sizes = Self(fixed.values.iter().map(size).collect());
        let mut layers = network.nodes().filter(|node| node.kind() == Kind::Weighted).flat_map(Node::output_values);
        layers.all(|output| sizes.0[output.0].is_some()).then_some(sizes)
    }

    /// The sizes in a transformed network, whose values each stand for one of these.
    pub fn through(&self, count: usize, origin: impl Fn(ValueId) -> ValueId) -> Self {
        Self((0..count).map(|value| self.0.get(origin(ValueId(value)).0).copied().flatten()).collect())
    }

    /// Zero for a constant, and for a value that no sample reached.
    pub fn elements(&self, value: ValueId) -> f64 {
        self.0.get(value.0).copied().flatten().map_or(0.0, |(elements, _)| elements)
    }

    fn rows(&self, value: ValueId) -> f64 {
        self.0.get(value.0).copied().flatten().map_or(0.0, |(elements, width)| elements / width.max(1) as f64)
    }

    /// A node's multiplications by weights, or by the elements of another matrix.
    pub fn products(&self, network: &Network, node: &Node) -> f64 {
        let [input, output] = [
            node.input_values().find(|&input| self.elements(input) > 0.0),
            node.output_values().find(|&output| self.elements(output) > 0.0),
        ];
        let elements = |value: Option<ValueId>| value.map_or(0.0, |value| self.elements(value));
        match (network.linear(node), matrix_weights(network, node)) {
            (Some(linear), _) if linear.is_transposed() => {
                elements(input) * (linear.rows() * linear.columns() / linear.group_inputs()) as f64
            }
            (Some(linear), _) => elements(output) * linear.columns() as f64,
            (None, 0) if node.kind() == Kind::Weighted => {
                elements(output) * input.map_or(0.0, |input| self.elements(input) / self.rows(input))
            }
            // A recurrent layer, an Einsum or a fused operator takes each row of its input through all its weights.
            (None, weights) => weights as f64 * input.map_or(0.0, |input| self.rows(input)),
        }
    }
}

/// The elements of the float matrices that a node multiplies by, whether or not they can be quantized.
pub fn matrix_weights(network: &Network, node: &Node) -> usize {
    let multiplies = matches!(node.kind(), Kind::Weighted | Kind::Other) && !node.op.contains("Embed");
    let constants = node.input_values().filter(|_| multiplies).filter_map(|input| network[input].constant.as_ref());
    let is_matrix = |shape: &[usize]| {
        node.kind() == Kind::Weighted && shape.len() > 1 || shape.iter().filter(|&&size| size > 1).count() > 1
    };
    constants
        .filter(|constant| constant.dtype().is_float() && is_matrix(constant.shape()))
        .map(|constant| constant.count())
        .sum()
}

/// The amount of each kind of work, by its dotted key in a table. The benchmark that fills the tables reads this.
pub type Terms = BTreeMap<String, f64>;
