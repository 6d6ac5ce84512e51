//! What the cost model says of a plan: where integer kernels pay, and how fast the result will be.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::Optimized;
use crate::cost::{Kernel, Sizes, Speed, Table, Terms, Workload};
use crate::error::Result;
use crate::ir::{Node, NodeId};
use crate::plan::{Compute, Constraints, Plan};
use crate::recipe::Planned;
use crate::search::{Choices, Situation};
use crate::sensitivity::ErrorSources;
use crate::settings::Integer;

/// A plan's speed on the target's CPUs.
pub struct Estimate {
    pub speeds: Vec<Speed>,
    /// Each node's share of the time, on the first kind of CPU.
    pub time_shares: BTreeMap<NodeId, f64>,
    /// Of the float network and of the quantized one.
    pub work: [Terms; 2],
}

impl Optimized {
    /// The times by which the search weighs precision. Where integers are wanted everywhere, they always count as cheaper.
    pub(super) fn search_tables(&self) -> Vec<Table> {
        if self.integer() == Integer::WhereFaster { self.tables.clone() } else { vec![Table::nominal()] }
    }

    /// Adds the nodes that are at least as fast in float kernels, if the settings leave that open.
    pub(super) fn where_faster(&self, mut constraints: Constraints, sizes: &Sizes) -> Result<Constraints> {
        if self.integer() == Integer::WhereFaster {
            let Self { network, settings, target, tables, .. } = self;
            let (plan, workload) =
                (&Plan::new(network, settings, target, &constraints)?, &Workload::new(network, sizes, target));
            let choice =
                Choices::new(&Situation { network, plan, target, workload, tables, errors: &ErrorSources::default() })
                    .at_price(0.0);
            for (node, mut adjustment) in
                choice.adjustments.into_iter().filter(|(node, _)| Kernel::of(plan, *node) == Kernel::Integer)
            {
                "float kernels are faster here".clone_into(&mut adjustment.reason);
                constraints.adjusted.insert(node, adjustment);
            }
        }
        Ok(constraints)
    }

    /// `None` where the target has no times, or none for the plan's schemes.
    pub(super) fn estimate(&self, planned: &Planned, sizes: &Sizes) -> Option<Estimate> {
        let (network, plan) = (&planned.transformed.network, &planned.plan);
        let is_timed = |node: &Node| match plan.compute(node) {
            Compute::Integer(scheme) => scheme == self.target.schemes[0] && !plan.is_unfused_layer(node),
            Compute::WeightsOnly => {
                plan.layers.get(&node.id).is_none_or(|layer| layer.linear.window.is_none() || layer.form.bits == 8)
            }
            compute => compute != Compute::Half,
        };
        let first = self.tables.first().filter(|_| network.nodes().all(is_timed))?;
        let through = sizes.through(network.values.len(), |value| planned.transformed.origin(value).0);
        let (float, workload) =
            (Workload::new(&self.network, sizes, &self.target), Workload::new(network, &through, &self.target));
        let (in_floats, kernel) = (|_| Kernel::Float, |node| Kernel::of(plan, node));
        let speed = |table: &Table| Speed {
            on: table.on.clone(),
            speedup: float.time(table, &in_floats).max(1.0) / workload.time(table, &kernel).max(1.0),
        };
        let total = workload.time(first, &kernel).max(1.0);
        let shares =
            workload.due(&kernel).map(|charge| (charge.node, first.time(charge) / total)).into_grouping_map().sum();
        Some(Estimate {
            speeds: self.tables.iter().map(speed).collect(),
            time_shares: shares.into_iter().collect(),
            work: [float.terms(&in_floats), workload.terms(&kernel)],
        })
    }
}
