//! Float rewrites that keep a network's outputs.

mod affine;
mod batch_norm;
mod constants;
mod conversions;
mod dead;
pub mod duplicates;
mod fused;
mod gemm;
mod halves;
mod identities;
mod means;
mod opset;
mod padding;
mod patch;
mod reshapes;
mod shapes;
mod sweep;
mod transposes;
#[cfg(test)]
pub mod sketch;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::format;
use crate::ir::{Format, Network};
use crate::settings::Optimize;
pub use constants::FoldedConstants;
pub use conversions::cast_type;
pub use halves::widen;
pub use opset::upgrade_opset;
pub use shapes::fix_input_shapes;
use sweep::{Rule, sweep};

/// One sweep does nearly everything. Later ones use the shapes that it revealed and the readers that it removed.
const MOST_SWEEPS: usize = 4;

/// One float rewrite and the nodes that it removed or changed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Rewrite {
    /// Its key in `[optimize]`, or another short name.
    pub pass: String,
    pub nodes: Vec<String>,
}

/// Applies the rewrites that are switched on, and says which nodes each one removed or changed.
///
/// A tensor or node whose name `keep` accepts is not merged away.
pub fn optimize(
    network: &mut Network,
    settings: &Optimize,
    keep: &dyn Fn(&str) -> bool,
    folded: &FoldedConstants,
) -> Result<Vec<Rewrite>> {
    // The first rule that accepts a node wins.
    let passes: [(&str, bool, &[Rule]); 10] = [
        ("split-fused", true, &[fused::split]),
        ("remove-dead-nodes", settings.remove_dead_nodes, &[dead::remove]),
        ("remove-identities", settings.remove_identities, &[identities::remove]),
        ("fold-constants", settings.fold_constants, &[constants::fold, constants::take_branch, gemm::simplify]),
        ("merge-transposes", settings.merge_transposes, &[transposes::merge]),
        ("merge-reshapes", settings.merge_reshapes, &[reshapes::merge]),
        ("merge-means", settings.merge_means, &[means::merge]),
        ("cancel-conversions", settings.cancel_conversions, &[conversions::cancel]),
        ("fold-padding", settings.fold_padding, &[padding::fold]),
        ("fold-batch-norm", settings.fold_batch_norm, &[affine::fold, batch_norm::split]),
    ];
    let rules = passes.map(|(_, on, rules)| if on { rules } else { &[] });
    let mut rewrites = passes.map(|(pass, ..)| Rewrite { pass: pass.to_owned(), nodes: Vec::new() });
    for _ in 0..MOST_SWEEPS {
        let changes = sweep(network, &rules, keep, folded);
        if changes.is_empty() {
            break;
        }
        for (pass, node) in changes {
            rewrites[pass].nodes.push(node);
        }
        if network.format == Format::Onnx {
            format::onnx::infer_types(network);
        }
    }
    let shared = settings.fold_constants.then(|| duplicates::share_weights(network, keep));
    Ok(rewrites.into_iter().chain(shared).filter(|rewrite| !rewrite.nodes.is_empty()).collect())
}
