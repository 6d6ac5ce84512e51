//! Puts nodes in an order in which they can run.

use std::collections::{BTreeSet, HashMap};
use std::mem;

use crate::error::{Result, bail};
use crate::ir::{GraphId, Network, ValueId};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Visit {
    Waiting,
    Open,
    Placed(usize),
}

/// Sorts a graph and its bodies, leaving a valid order as it is. Returns the values that it reads from outside.
pub fn sort(network: &mut Network, graph: GraphId) -> Result<BTreeSet<ValueId>> {
    let nodes = mem::take(&mut network[graph].nodes);
    let mut writers = HashMap::new();
    for (position, node) in nodes.iter().enumerate() {
        writers.extend(node.output_values().map(|output| (output, position)));
    }
    let mut captures: BTreeSet<_> =
        network[graph].outputs.iter().copied().filter(|output| !writers.contains_key(output)).collect();
    let mut needs = Vec::with_capacity(nodes.len());
    for node in &nodes {
        let mut reads: Vec<_> = node.input_values().collect();
        for body in node.bodies() {
            reads.extend(sort(network, body)?);
        }
        captures.extend(reads.iter().filter(|&&read| network[read].constant.is_none() && !writers.contains_key(&read)));
        needs.push(reads.iter().filter_map(|read| writers.get(read).copied()).collect::<Vec<_>>().into_iter());
    }

    // Depth first, on a stack of our own, since a chain can be as long as the graph.
    let mut visits = vec![Visit::Waiting; nodes.len()];
    let mut placed = 0;
    let mut path = Vec::new();
    for start in 0..nodes.len() {
        path.extend((visits[start] == Visit::Waiting).then_some(start));
        while let Some(&current) = path.last() {
            visits[current] = Visit::Open;
            match needs[current].next().map(|need| (need, visits[need])) {
                Some((need, Visit::Waiting)) => path.push(need),
                Some((need, Visit::Open)) => {
                    bail!("node `{}` depends on its own output: the graph has a cycle", network.label(&nodes[need]))
                }
                Some((_, Visit::Placed(_))) => {}
                None => {
                    visits[current] = Visit::Placed(placed);
                    placed += 1;
                    path.pop();
                }
            }
        }
    }
    let mut ranked: Vec<_> = visits.into_iter().zip(nodes).collect();
    ranked.sort_by_key(|(visit, _)| *visit);
    network[graph].nodes = ranked.into_iter().map(|(_, node)| node).collect();
    Ok(captures)
}
