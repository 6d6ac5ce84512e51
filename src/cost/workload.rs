//! The work in a network, as charges that apply according to the kernels in which its nodes run.

use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;

use super::{Kernel, Sizes, Table, Terms};
use crate::ir::{Kind, Linear, Network, Node, NodeId, ValueId, Wiring};
use crate::target::Target;

/// Vector kernels take channels in blocks of this many.
const CHANNEL_BLOCK: usize = 16;

/// When a charge applies.
#[derive(Debug, Clone, PartialEq)]
pub enum When {
    Runs(NodeId, Kernel),
    /// Some node of the first list runs in integers, and some node of the second does not. `None` in the second
    /// stands for what is float in any case, such as the network's inputs and outputs.
    Mixed(Vec<NodeId>, Vec<Option<NodeId>>),
}

/// Some work, and where a table has its rates.
#[derive(Debug, Clone)]
pub struct Charge {
    pub when: When,
    /// The node to which the report ascribes it.
    pub node: NodeId,
    pub form: &'static str,
    pub class: String,
    pub amounts: Vec<(&'static str, f64)>,
}

pub struct Workload {
    pub charges: Vec<Charge>,
}

impl When {
    pub fn holds(&self, kernel: &impl Fn(NodeId) -> Kernel) -> bool {
        let is_integer = |node: NodeId| kernel(node) == Kernel::Integer;
        match self {
            Self::Runs(node, own) => kernel(*node) == *own,
            Self::Mixed(integer, float) => {
                integer.iter().any(|&node| is_integer(node)) && float.iter().any(|node| !node.is_some_and(is_integer))
            }
        }
    }
}

/// Layers that runtimes give the same kernel.
fn layer_class(linear: &Linear) -> String {
    let Some(window) = &linear.window else { return "dense".to_owned() };
    let taps: usize = window.kernel.iter().product();
    let ragged = if linear.rows().is_multiple_of(CHANNEL_BLOCK) { "" } else { "-ragged" };
    match taps {
        _ if window.transposed => "transposed".to_owned(),
        1 | 9 | 25 if linear.is_depthwise() => format!("depthwise-{taps}{ragged}"),
        _ if linear.is_depthwise() => format!("depthwise{ragged}"),
        _ if window.groups > 1 => "grouped".to_owned(),
        // Gathering such short patches takes longer than multiplying them.
        ..=9 if linear.group_inputs() < CHANNEL_BLOCK / 2 => "stem".to_owned(),
        1 => format!("pointwise{ragged}"),
        _ => "convolution".to_owned(),
    }
}

impl Workload {
    pub fn new(network: &Network, sizes: &Sizes, target: &Target) -> Self {
        let (wiring, mut workload) = (Wiring::new(network), Self { charges: Vec::new() });
        // For each value: the layer whose kernel could still fuse its writer, and the convolutions that set its layout.
        let mut fuser: HashMap<ValueId, NodeId> = HashMap::new();
        let mut convolutions: HashMap<ValueId, BTreeSet<NodeId>> = HashMap::new();
        for node in network.nodes().filter(|node| node.kind() != Kind::Shape) {
            let inputs =
                node.input_values().map(|input| sizes.elements(input)).filter(|&elements| elements > 0.0).collect_vec();
            let outputs: f64 = node.output_values().map(|output| sizes.elements(output)).sum();
            let Some(output) = node.output(0).filter(|_| outputs > 0.0 || !inputs.is_empty()) else { continue };
            let earlier: BTreeSet<_> =
                node.input_values().filter_map(|input| convolutions.get(&input)).flatten().copied().collect();
            let (linear, products) = (network.linear(node), sizes.products(network, node));
            if let Some(linear) = &linear {
                let patches = outputs / linear.outputs() as f64 * (linear.columns() * linear.groups()) as f64;
                let weights = (linear.rows() * linear.columns()) as f64;
                let amounts = vec![
                    ("products", products),
                    ("elements", outputs),
                    ("patches", patches),
                    ("weights", weights),
                    ("calls", 1.0),
                ];
                for (form, kernel) in [
                    ("float", Kernel::Float),
                    ("integer", Kernel::Integer),
                    ("runtime", Kernel::Runtime),
                    ("packed", Kernel::Packed),
                ] {
                    workload.add(node, When::Runs(node.id, kernel), form, layer_class(linear), amounts.clone());
                }
                fuser.insert(output, node.id);
                if linear.window.is_some() {
                    workload.add_layout_changes(node, &earlier, inputs.first().copied().unwrap_or(0.0));
                    convolutions.insert(output, BTreeSet::from([node.id]));
                }
                continue;
            }
            let matrices = network.weight_inputs(node);
            if products > 0.0 && !matrices.is_empty() && node.kind() == Kind::Other {
                // Each of its matrices is a dense layer's work.
                let weights = matrices.iter().map(|matrix| matrix.count() as f64).sum::<f64>();
                let results = matrices.iter().map(|matrix| matrix.rows() as f64).sum::<f64>() * products / weights;
                let amounts = vec![
                    ("products", products),
                    ("elements", results),
                    ("weights", weights),
                    ("calls", matrices.len() as f64),
                ];
                for (form, kernel) in [("float", Kernel::Float), ("runtime", Kernel::Runtime)] {
                    workload.add(node, When::Runs(node.id, kernel), form, "dense".to_owned(), amounts.clone());
                }
                continue;
            }
            let is_elementwise =
                matches!(node.kind(), Kind::Function(_) | Kind::Clamp | Kind::Add | Kind::Sub | Kind::Mul);
            let is_broadcast = is_elementwise
                && node.input_values().count() > 1
                && node.input_values().any(|input| sizes.elements(input) < outputs);
            let class = if is_broadcast && node.kind() != Kind::Clamp {
                format!("{}-broadcast", node.op)
            } else {
                node.op.clone()
            };
            let elements =
                if node.kind() == Kind::Lookup { outputs } else { inputs.iter().copied().fold(outputs, f64::max) };
            let amounts = vec![("products", products), ("elements", elements), ("calls", 1.0)];
            workload.add(node, When::Runs(node.id, Kernel::Integer), "integer", class.clone(), amounts.clone());
            match node.input_values().filter_map(|input| fuser.get(&input).copied()).max().filter(|_| is_elementwise) {
                // Behind a float layer it may cost next to nothing. An integer layer breaks that fusion.
                Some(layer) => {
                    workload.add(node, When::Runs(node.id, Kernel::Float), "fused", class.clone(), amounts.clone());
                    workload.add(node, When::Mixed(vec![layer], vec![Some(node.id)]), "unfused", class, amounts);
                    fuser.insert(output, layer);
                }
                None => workload.add(node, When::Runs(node.id, Kernel::Float), "float", class, amounts),
            }
            if is_elementwise || matches!(node.kind(), Kind::Resample | Kind::Join) {
                convolutions.insert(output, earlier.last().copied().into_iter().collect());
            }
        }
        for value in (0..network.values.len()).map(ValueId).filter(|&value| sizes.elements(value) > 0.0) {
            workload.add_conversions(&wiring, target, value, sizes.elements(value));
        }
        workload
    }

    fn add(&mut self, node: &Node, when: When, form: &'static str, class: String, amounts: Vec<(&'static str, f64)>) {
        self.charges.push(Charge { when, node: node.id, form, class, amounts });
    }

    /// Float and integer convolutions may each want their input laid out in their own way.
    fn add_layout_changes(&mut self, node: &Node, earlier: &BTreeSet<NodeId>, elements: f64) {
        for (integer, float) in earlier.iter().flat_map(|&other| [(other, node.id), (node.id, other)]) {
            self.add(
                node,
                When::Mixed(vec![integer], vec![Some(float)]),
                "border",
                "layout".to_owned(),
                vec![("elements", elements), ("calls", 1.0)],
            );
        }
    }

    fn add_conversions(&mut self, wiring: &Wiring<'_>, target: &Target, value: ValueId, elements: f64) {
        let readers = wiring
            .readers(value)
            .iter()
            .map(|(reader, _)| *reader)
            .filter(|reader| reader.kind() != Kind::Shape)
            .collect_vec();
        let (writer, amounts) = (wiring.writer(value), vec![("elements", elements), ("calls", 1.0)]);
        let ids = readers.iter().map(|reader| reader.id).collect_vec();
        if let Some(reader) = readers.first() {
            self.add(
                reader,
                When::Mixed(ids.clone(), vec![writer.map(|node| node.id)]),
                "border",
                "quantize".to_owned(),
                amounts.clone(),
            );
        }
        if let Some(writer) = writer.filter(|writer| !target.writes_floats(writer)) {
            let floats = ids.into_iter().map(Some).chain(wiring.is_output(value).then_some(None)).collect();
            self.add(writer, When::Mixed(vec![writer.id], floats), "border", "dequantize".to_owned(), amounts);
        }
    }

    /// The charges that apply when each node runs in `kernel`.
    pub fn due<'a>(&'a self, kernel: &'a impl Fn(NodeId) -> Kernel) -> impl Iterator<Item = &'a Charge> {
        self.charges.iter().filter(move |charge| charge.when.holds(kernel))
    }

    /// In nanoseconds.
    pub fn time(&self, table: &Table, kernel: &impl Fn(NodeId) -> Kernel) -> f64 {
        self.due(kernel).map(|charge| table.time(charge)).sum()
    }

    pub fn terms(&self, kernel: &impl Fn(NodeId) -> Kernel) -> Terms {
        let mut terms = Terms::new();
        for charge in self.due(kernel) {
            for (unit, amount) in charge.amounts.iter().filter(|(_, amount)| *amount > 0.0) {
                *terms.entry(format!("{}.{}.{unit}", charge.form, charge.class)).or_default() += amount;
            }
        }
        terms
    }
}
