//! Gathers rows into samples for a network whose batch size is fixed above 1.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::entry::{Entry, element_count};
use super::{Identity, RowId};
use crate::error::{Error, Result};
use crate::sample::Sample;
use crate::tensor::Tensor;

/// How many rows like this one make a sample.
pub fn size(entry: &Entry, row: &Sample) -> usize {
    let mut inputs = entry.inputs.iter().zip(&row.inputs);
    inputs.find(|(input, tensor)| !input.fits(tensor.shape())).and_then(|(input, _)| input.size(0)).unwrap_or(1)
}

/// The rows of each sample, in order. A sample has one label, so a labelled row stays alone.
pub fn group(rows: &[(Identity, RowId)]) -> Vec<Vec<RowId>> {
    let mut samples: Vec<Vec<RowId>> = Vec::new();
    let mut filling = BTreeMap::<_, usize>::new();
    for (identity, id) in rows {
        let room = if identity.label.is_some() { 1 } else { identity.batch };
        match filling.get(&(identity.graph, room)) {
            Some(&index) if samples[index].len() < room => samples[index].push(*id),
            _ => {
                filling.insert((identity.graph, room), samples.len());
                samples.push(vec![*id]);
            }
        }
    }
    samples
}

/// Joins rows along the first axis, and repeats them where they are too few.
pub fn stack(entry: &Entry, mut rows: Vec<Sample>) -> Result<Sample> {
    let batch = size(entry, &rows[0]);
    if batch == 1 {
        return Ok(rows.swap_remove(0));
    }
    let name = rows.iter().map(|row| &row.name).join(" with ");
    let mut inputs = Vec::new();
    for (position, input) in entry.inputs.iter().enumerate() {
        let parts = rows.iter().map(|row| &row.inputs[position]);
        let first = &rows[0].inputs[position];
        let shape = [&[batch], first.shape().get(1..).unwrap_or_default()].concat();
        if first.shape().first() == Some(&1) && input.fits(&shape) && parts.clone().map(Tensor::shape).all_equal() {
            element_count(&shape)?;
            let bytes = parts.cycle().take(batch).map(|part| &part.bytes()[..]).collect_vec().concat();
            inputs.push(Tensor::from_bytes(first.dtype(), shape, bytes.into())?);
        } else if input.fits(first.shape()) && parts.clone().all_equal() {
            inputs.push(first.clone());
        } else {
            let message = format!("{name}: these do not make one batch of {batch} for input `{}`", input.name);
            return Err(Error::new(message).with_help("give all samples one shape, with `crop` or `length`"));
        }
    }
    Ok(Sample { name, graph: entry.graph, inputs, label: rows[0].label })
}
