//! Finds the patterns of plain ONNX operators that runtimes replace by one kernel.

use crate::ir::{Network, Node, ValueId, Wiring};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Pattern {
    Gelu,
    LayerNorm,
    Silu,
}

/// One occurrence of a pattern.
pub(super) struct Fusion<'a> {
    pub pattern: Pattern,
    /// The one activation that it reads, in several places.
    pub input: ValueId,
    pub nodes: Vec<&'a Node>,
}

impl Pattern {
    /// Whether its steps are accurate in integer kernels. Squares and cubes span too wide a range.
    pub fn suits_integers(self) -> bool {
        self == Self::Silu
    }
}

impl std::fmt::Display for Pattern {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Gelu => "GELU",
            Self::LayerNorm => "layer norm",
            Self::Silu => "SiLU",
        })
    }
}

/// The longest pattern, the tanh form of GELU with its cube as two products, has nine nodes.
const MOST_NODES: usize = 9;

pub(super) fn find<'a>(network: &'a Network, wiring: &Wiring<'a>) -> Vec<Fusion<'a>> {
    let matcher = Matcher { network, wiring };
    let fusion = |node: &'a Node| {
        let pattern = match node.op.as_str() {
            _ if !node.domain.is_empty() => return None,
            "Erf" | "Tanh" => Pattern::Gelu,
            "Sigmoid" => Pattern::Silu,
            "Sqrt" => Pattern::LayerNorm,
            _ => return None,
        };
        matcher.around(node, pattern)
    };
    network.nodes().filter_map(fusion).collect()
}

struct Matcher<'a, 'w> {
    network: &'a Network,
    wiring: &'w Wiring<'a>,
}

impl<'a> Matcher<'a, '_> {
    /// Each pattern multiplies or divides its input by a function of that input, in which `core` is the telling node.
    fn around(&self, core: &'a Node, pattern: Pattern) -> Option<Fusion<'a>> {
        let mut last = self.next(core)?;
        if pattern == Pattern::Gelu {
            last.is("Add").then_some(())?;
            last = self.next(last)?;
        }
        if pattern == Pattern::Gelu && self.has_constant(last) {
            last = self.next(last)?;
        }
        last.is(if pattern == Pattern::LayerNorm { "Div" } else { "Mul" }).then_some(())?;
        let (input, mut nodes) = self.back_to_one_input(last, core, pattern)?;
        let count = |op| nodes.iter().filter(|node| node.is(op)).count();
        let (fits, trailing): (_, &[_]) = match pattern {
            Pattern::Gelu => (nodes.len() >= 4, &["Mul"]),
            Pattern::LayerNorm => (count("ReduceMean") > 0, &["Mul", "Add"]),
            Pattern::Silu => (nodes.len() <= 3 && count("Mul") + 1 == nodes.len(), &[]),
        };
        for op in trailing {
            let Some(next) = self.next_with_constant(last, op) else { break };
            last = *nodes.push_mut(next);
        }
        fits.then_some(Fusion { pattern, input, nodes })
    }

    /// The nodes from `last` back past `core` to the nearest activation that all of them are computed from.
    fn back_to_one_input(&self, last: &'a Node, core: &Node, pattern: Pattern) -> Option<(ValueId, Vec<&'a Node>)> {
        let (mut nodes, mut open) = (vec![last], self.activations(last));
        while nodes.len() <= MOST_NODES {
            if let [input] = open[..]
                && nodes.iter().any(|node| node.id == core.id)
                && !(pattern == Pattern::LayerNorm && self.is_centred(input))
            {
                return Some((input, nodes));
            }
            // A value is inside the pattern once all of its readers are.
            let is_inside = |value: ValueId| {
                let mut readers = self.wiring.readers(value).iter();
                !self.wiring.is_output(value)
                    && readers.all(|(reader, _)| nodes.iter().any(|node| node.id == reader.id))
            };
            let steps = ["Add", "Sub", "Mul", "Div", "Pow", "ReduceMean"];
            let is_step = |node: &&Node| node.id == core.id || steps.iter().any(|op| node.is(op));
            let inner = |(position, &value): (usize, &ValueId)| {
                Some((position, self.wiring.writer(value).filter(is_step).filter(|_| is_inside(value))?))
            };
            let (position, writer) = open.iter().enumerate().find_map(inner)?;
            open.remove(position);
            let new: Vec<_> = self.activations(writer).into_iter().filter(|value| !open.contains(value)).collect();
            open.extend(new);
            nodes.push(writer);
        }
        None
    }

    /// Whether a value is another less its mean.
    fn is_centred(&self, value: ValueId) -> bool {
        let mean = |sub: &Node| self.wiring.writer(sub.input(1)?).filter(|mean| mean.input(0) == sub.input(0));
        self.wiring.writer(value).filter(|sub| sub.is("Sub")).and_then(mean).is_some_and(|mean| mean.is("ReduceMean"))
    }

    fn activations(&self, node: &Node) -> Vec<ValueId> {
        let mut values: Vec<_> = node.input_values().filter(|&value| self.network[value].constant.is_none()).collect();
        values.dedup();
        values
    }

    fn has_constant(&self, node: &Node) -> bool {
        node.input_values().any(|value| self.network[value].constant.is_some())
    }

    fn next(&self, node: &Node) -> Option<&'a Node> {
        self.wiring.sole_reader(node.output(0)?).map(|(reader, _)| reader)
    }

    fn next_with_constant(&self, node: &Node, op: &str) -> Option<&'a Node> {
        self.next(node).filter(|next| next.is(op) && self.has_constant(next))
    }
}
