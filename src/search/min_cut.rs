//! Decides for all nodes at once which keep their integer kernels, as a minimum cut.
//!
//! Every cost is either a node's own, or is due when some of one set of nodes are integer and some of another are
//! not: a conversion, a broken fusion, a rounded tensor. Such costs are the edges of a graph, and its minimum cut is
//! the exact optimum. Nodes on the source's side stay integer.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::algo::dinics;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Bfs, EdgeRef};

use crate::ir::NodeId;

/// Costs are counted in whole units of this, so that the flow is exact.
const RESOLUTION: f64 = 1e-9;
const LARGEST_COST: u64 = 1 << 40;
const UNCUTTABLE: u64 = 1 << 44;

pub struct Cut {
    graph: DiGraph<(), u64>,
    source: NodeIndex,
    sink: NodeIndex,
    free: BTreeMap<NodeId, NodeIndex>,
    /// Nodes that are integer in any case. All others that are not free are not.
    fixed: BTreeSet<NodeId>,
}

impl Cut {
    pub fn new(free: impl IntoIterator<Item = NodeId>, fixed: BTreeSet<NodeId>) -> Self {
        let mut graph = DiGraph::new();
        let (source, sink) = (graph.add_node(()), graph.add_node(()));
        let free = free.into_iter().map(|node| (node, graph.add_node(()))).collect();
        Self { graph, source, sink, free, fixed }
    }

    fn vertex(&self, node: Option<NodeId>) -> NodeIndex {
        let settled = if node.is_some_and(|node| self.fixed.contains(&node)) { self.source } else { self.sink };
        node.and_then(|node| self.free.get(&node).copied()).unwrap_or(settled)
    }

    fn edge(&mut self, from: NodeIndex, to: NodeIndex, capacity: u64) {
        if from != to
            && from != self.sink
            && to != self.source
            && (from, to) != (self.source, self.sink)
            && capacity > 0
        {
            self.graph.add_edge(from, to, capacity);
        }
    }

    fn units(cost: f64) -> u64 {
        ((cost / RESOLUTION) as u64).min(LARGEST_COST)
    }

    /// What a node costs as an integer one and otherwise.
    pub fn own(&mut self, node: NodeId, integer: f64, otherwise: f64) {
        let vertex = self.vertex(Some(node));
        self.edge(vertex, self.sink, Self::units(integer - otherwise));
        self.edge(self.source, vertex, Self::units(otherwise - integer));
    }

    /// A cost that is due when some of `integer` are integer, and some of `float` are not.
    pub fn mixed(&mut self, integer: &[NodeId], float: &[Option<NodeId>], cost: f64) {
        let from = self.any(integer.iter().map(|&node| self.vertex(Some(node))).collect(), self.source, self.sink);
        let to = self.any(float.iter().map(|&node| self.vertex(node)).collect(), self.sink, self.source);
        self.edge(from, to, Self::units(cost));
    }

    /// A vertex that is on the side of `side` whenever one of `vertices` is.
    fn any(&mut self, mut vertices: BTreeSet<NodeIndex>, side: NodeIndex, other_side: NodeIndex) -> NodeIndex {
        vertices.remove(&other_side);
        if vertices.contains(&side) {
            return side;
        }
        if vertices.len() < 2 {
            return vertices.pop_first().unwrap_or(other_side);
        }
        let any = self.graph.add_node(());
        for vertex in vertices {
            let (from, to) = if side == self.source { (vertex, any) } else { (any, vertex) };
            self.edge(from, to, UNCUTTABLE);
        }
        any
    }

    /// Keeps two nodes on one side.
    pub fn tie(&mut self, a: NodeId, b: NodeId) {
        let (a, b) = (self.vertex(Some(a)), self.vertex(Some(b)));
        self.edge(a, b, UNCUTTABLE);
        self.edge(b, a, UNCUTTABLE);
    }

    /// The free nodes that are better off without their integer kernels. On a tie they are.
    pub fn solve(self) -> BTreeSet<NodeId> {
        let (_, flows) = dinics(&self.graph, self.source, self.sink);
        let mut residual =
            self.graph.filter_map(|_, ()| Some(()), |edge, &capacity| (flows[edge.index()] < capacity).then_some(()));
        for edge in self.graph.edge_references().filter(|edge| flows[edge.id().index()] > 0) {
            residual.add_edge(edge.target(), edge.source(), ());
        }
        let mut walk = Bfs::new(&residual, self.source);
        let reached: BTreeSet<_> = std::iter::from_fn(|| walk.next(&residual)).collect();
        self.free.into_iter().filter(|(_, vertex)| !reached.contains(vertex)).map(|(node, _)| node).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cut_is_as_cheap_as_the_best_of_all_assignments() {
        const NODES: usize = 7;
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let own: Vec<_> = (0..NODES).map(|_| [random.f64(), random.f64()]).collect();
            let mut some = || (0..random.usize(1..4)).map(|_| NodeId(random.usize(..NODES + 1))).collect::<Vec<_>>();
            let mixed: Vec<_> = (0..6).map(|index| (some(), some(), 0.1 * f64::from(index))).collect();
            let mut cut = Cut::new((0..NODES).map(NodeId), BTreeSet::new());
            own.iter().enumerate().for_each(|(node, [integer, float])| cut.own(NodeId(node), *integer, *float));
            for (integer, float, cost) in &mixed {
                cut.mixed(integer, &float.iter().copied().map(Some).collect::<Vec<_>>(), *cost);
            }
            // The last node is not free, and so never integer.
            let total = |floats: usize| {
                let is_float = |node: &NodeId| node.0 == NODES || floats >> node.0 & 1 == 1;
                let due = mixed
                    .iter()
                    .filter(|(integer, float, _)| !integer.iter().all(is_float) && float.iter().any(is_float));
                due.map(|mixed| mixed.2).chain((0..NODES).map(|node| own[node][floats >> node & 1])).sum::<f64>()
            };
            let least = (0..1 << NODES).map(total).fold(f64::INFINITY, f64::min);
            assert!(total(cut.solve().iter().map(|node| 1 << node.0).sum()) < least + 1e-6);
        }
    }
}
