//! A run's record as text for people: the snapshot, the difference of two, a table of several, and the HTML page.

pub mod comparison;
pub mod diff;
pub mod html;
pub mod snapshot;
pub mod words;

use crate::record::{NodeRecord, Record};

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
