//! A run's account as text for people: the snapshot, the difference of two, and the HTML page.

pub mod diff;
pub mod html;
pub mod snapshot;
pub mod words;

use serde::Serialize;

use crate::ir::Format;
use crate::record::{NodeRecord, Record};

/// What went into a run and what came of it.
#[derive(Debug, Clone)]
pub struct Account {
    pub inputs: Vec<Input>,
    pub format: Format,
    /// Bytes on disk of the float and the quantized network, side files included.
    pub size: [u64; 2],
    pub record: Record,
}

/// Something that a run read, by its content.
#[derive(Debug, Clone, Hash, Serialize)]
pub struct Input {
    /// `network`, `calibration`, `evaluation` or `target`.
    pub role: &'static str,
    pub hash: String,
    pub samples: Option<usize>,
}

/// The nodes that stay float, grouped by reason, in the order of each group's first node.
pub fn float_groups(record: &Record) -> Vec<(&str, Vec<&NodeRecord>)> {
    let floats = record.nodes.iter().filter(|node| node.stays_float);
    grouped(floats, |node| node.reason.as_str())
}

/// Groups items by a key, keeping the order in which keys and items first appear.
pub fn grouped<T, K: Ord + Copy>(items: impl IntoIterator<Item = T>, key_of: impl Fn(&T) -> K) -> Vec<(K, Vec<T>)> {
    let mut positions = std::collections::BTreeMap::new();
    let mut groups = Vec::new();
    for item in items {
        let key = key_of(&item);
        let position = *positions.entry(key).or_insert_with(|| {
            groups.push((key, Vec::new()));
            groups.len() - 1
        });
        groups[position].1.push(item);
    }
    groups
}
