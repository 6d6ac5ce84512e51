//! Kernel times of one runtime on one kind of CPU, as `benches/costs/measure.py` measures them.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::Charge;
use crate::error::{Error, Result, nearest};
use crate::target::Target;

macro_rules! built_in {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!($name, ".toml")))),*] };
}

const BUILT_IN: &[(&str, &str)] = built_in![
    "onnxruntime-vnni",
    "onnxruntime-avx2",
    "openvino-vnni",
    "openvino-avx2",
    "litert-vnni",
    "litert-avx2",
    "nominal"
];

/// Nanoseconds per unit of work.
type Rates = BTreeMap<String, f64>;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    /// The runtime and CPU, as the summary names them.
    pub on: String,
    /// Its times rank precisions, and describe no runtime.
    #[serde(skip)]
    pub is_nominal: bool,
    /// By the form of a kernel and its class. The class `other` stands for those that are left out.
    nanoseconds: BTreeMap<String, BTreeMap<String, Rates>>,
}

impl Table {
    /// One table for each kind of CPU that a target runs on.
    pub fn of_target(target: &Target) -> Result<Vec<Self>> {
        let table = |written: &toml::Value| match written.as_str() {
            Some(name) => Self::built_in(name),
            None => written.clone().try_into().map_err(Error::caused_by),
        };
        let tables = target.costs.iter().map(table).collect::<Result<Vec<Self>>>();
        let is_sound = |table: &Self| {
            table
                .nanoseconds
                .values()
                .flat_map(BTreeMap::values)
                .flat_map(Rates::values)
                .all(|rate| (0.0..1e12).contains(rate))
        };
        let checked = tables.and_then(|tables| {
            if tables.iter().all(is_sound) { Ok(tables) } else { Err(Error::new("a time is negative or not finite")) }
        });
        checked
            .map_err(|error| error.within(format!("`costs` of the target `{}`", target.name)).at_key("quantize.target"))
    }

    /// Times in which more precision always costs more, for ranking what to raise where speed is not modelled.
    pub fn nominal() -> Self {
        Self { is_nominal: true, ..Self::built_in("nominal").expect("it is built in") }
    }

    fn built_in(name: &str) -> Result<Self> {
        let Some((_, text)) = BUILT_IN.iter().find(|(known, _)| *known == name) else {
            let known = nearest(name, BUILT_IN.iter().map(|(known, _)| *known), BUILT_IN.len());
            return Err(Error::new(format!("there is no table `{name}`")).with_help(format!("write one of {known}")));
        };
        toml::from_str(text).map_err(Error::caused_by)
    }

    pub fn has_form(&self, form: &str) -> bool {
        self.nanoseconds.contains_key(form)
    }

    /// A charge's time whenever it applies.
    pub fn time(&self, charge: &Charge) -> f64 {
        let in_form = |form: &str| {
            let classes = self.nanoseconds.get(form)?;
            let rates = classes.get(&charge.class).or(classes.get("other"))?;
            Some(charge.amounts.iter().map(|(unit, amount)| amount * rates.get(*unit).unwrap_or(&0.0)).sum())
        };
        let fallback = || in_form("float").filter(|_| matches!(charge.when, super::When::Runs(..)));
        in_form(charge.form).or_else(fallback).unwrap_or(0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_table_has_float_and_integer_kernels() {
        for (name, _) in BUILT_IN {
            let table = Table::built_in(name).unwrap();
            assert!(["float", "integer"].iter().all(|form| table.nanoseconds[*form].contains_key("other")), "{name}");
        }
    }
}
