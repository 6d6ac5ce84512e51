//! Says so when a file has not shrunk as its user expects, and why.

use itertools::Itertools;

use super::{Files, Record};
use crate::plan::Compute;

impl Record {
    pub fn set_files(&mut self, files: Files) {
        let share = files.bytes as f64 / files.float_bytes as f64;
        let is_half = self.nodes.iter().any(|node| node.compute == Compute::Half);
        let is_quantized = self.nodes.iter().any(|node| node.compute != Compute::Float);
        if is_quantized && share > if is_half { 0.75 } else { 0.5 } {
            let change = if share > 1.0 { "grew" } else { "hardly shrank" };
            self.notes.push(format!(
                "The file {change}, to {:.0}% of its size: {}.",
                100.0 * share,
                self.cause_of_size(&files)
            ));
        }
        self.files = Some(files);
    }

    fn cause_of_size(&self, files: &Files) -> String {
        let unshrunk =
            self.nodes.iter().filter(|node| node.bytes > 0 && 2 * node.bytes > node.float_bytes).collect_vec();
        let (constants, unshrunk_bytes) = (
            self.nodes.iter().map(|node| node.bytes).sum::<u64>(),
            unshrunk.iter().map(|node| node.bytes).sum::<u64>(),
        );
        let float_constants: u64 = self.nodes.iter().map(|node| node.float_bytes).sum();
        if 4 * unshrunk_bytes > files.bytes {
            let largest = unshrunk.iter().sorted_by_key(|node| std::cmp::Reverse(node.bytes)).take(3);
            let mut named = largest.filter_map(|node| {
                Some(format!("`{}` of {} ({})", node.largest_constant.as_ref()?, node.op, node.reason))
            });
            format!("weights keep their size, most of all {}", named.join(", "))
        } else if 2 * float_constants > 3 * files.float_bytes {
            "the source file holds its weights in fewer bits already, or once for several layers".to_owned()
        } else {
            format!(
                "the weights are only {:.0}% of it, and the rest is the graph and its scales",
                100.0 * constants as f64 / files.bytes as f64
            )
        }
    }
}
