//! Makes labels into the unique names that a file needs.

use std::collections::{HashMap, HashSet};

/// A name for each label. The first to have a label keeps it, and later ones get a suffix that no label has.
pub fn unique(labels: &[&str]) -> Vec<String> {
    let taken: HashSet<_> = labels.iter().copied().collect();
    let mut last_suffixes = HashMap::new();
    let mut name = |label| {
        let suffix = last_suffixes.entry(label).or_insert(0usize);
        loop {
            *suffix += 1;
            let name = if *suffix == 1 { String::from(label) } else { format!("{label}_{suffix}") };
            if *suffix == 1 || !taken.contains(name.as_str()) {
                return name;
            }
        }
    };
    labels.iter().map(|&label| name(label)).collect()
}
