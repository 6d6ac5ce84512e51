//! Sparse, float16 and integer weights as plain float32 constants.

use bytes::Bytes;
use itertools::Itertools;

use super::table::Table;
use super::{Quantization, is_state, quantization};
use crate::error::{Error, Result};
use crate::ir::operators::tflite::weight_slot;
use crate::ir::{Dim, Network, Node, Value};
use crate::tensor::{DType, Tensor};

/// One level of a sparse tensor's traversal.
struct Level {
    size: usize,
    /// How far one step along this level moves in the dense tensor.
    stride: usize,
    /// For each parent, a segment of the indices that are stored. A dense level has neither.
    compressed: Option<(Vec<usize>, Vec<usize>)>,
}

fn index_vector(level: Table<'_>, type_slot: u16) -> Result<Vec<usize>> {
    let Some(holder) = level.table(type_slot + 1)? else { return Ok(Vec::new()) };
    Ok(match level.scalar::<u8>(type_slot)? {
        1 => holder.vector::<u32>(0)?.into_iter().map(|index| index as usize).collect(),
        2 => holder.vector::<u16>(0)?.into_iter().map(usize::from).collect(),
        _ => holder.vector::<u8>(0)?.into_iter().map(usize::from).collect(),
    })
}

fn misfit() -> Error {
    Error::new("its sparse layout does not fit its shape and data")
}

/// The levels in storage order. The axes after the tensor's own are those of its blocks.
fn levels(sparsity: Table<'_>, shape: &[usize]) -> Result<Vec<Level>> {
    let (order, blocked, stored) = (sparsity.vector::<u32>(0)?, sparsity.vector::<u32>(1)?, sparsity.tables(2)?);
    let mut sorted = order.clone();
    sorted.sort_unstable();
    if stored.len() != order.len() || !sorted.into_iter().eq(0..(shape.len() + blocked.len()) as u32) {
        return Err(misfit());
    }
    let mut axes: Vec<_> = (0..shape.len()).map(|axis| (shape[axis], shape[axis + 1..].iter().product())).collect();
    for &axis in &blocked {
        let level = order.iter().position(|&known| known as usize == axes.len()).ok_or_else(misfit)?;
        let block = stored[level].scalar::<u32>(1)? as usize;
        let (size, stride): (usize, usize) = *axes.get(axis as usize).ok_or_else(misfit)?;
        if block == 0 || !size.is_multiple_of(block) {
            return Err(misfit());
        }
        axes[axis as usize] = (size / block, stride * block);
        axes.push((block, stride));
    }
    let level = |(&axis, table): (&u32, Table<'_>)| {
        let (size, stride) = axes[axis as usize];
        let is_dense = table.scalar::<u8>(0)? == 0;
        let compressed = if is_dense { None } else { Some((index_vector(table, 2)?, index_vector(table, 4)?)) };
        Ok(Level { size, stride, compressed })
    };
    order.iter().zip(stored).map(level).collect()
}

/// A sparse tensor's elements, with zeros for those that are left out.
pub fn densified(sparsity: Table<'_>, dtype: DType, shape: Vec<usize>, stored: &[u8]) -> Result<Tensor> {
    let width = dtype.bits().filter(|&bits| bits >= 8).ok_or_else(misfit)? / 8;
    let length = shape.iter().try_fold(width, |length, &size| length.checked_mul(size));
    let length = length.filter(|&length| length > 0).ok_or_else(misfit)?;
    sparsity.file.charge(length)?;
    let mut places = vec![0];
    for Level { size, stride, compressed } in levels(sparsity, &shape)? {
        let mut deeper = Vec::new();
        for (parent, &place) in places.iter().enumerate() {
            let Some((segments, indices)) = &compressed else {
                deeper.extend((0..size).map(|index| place + index * stride));
                continue;
            };
            let segment = segments.get(parent..parent + 2).and_then(|ends| indices.get(ends[0]..ends[1]));
            let segment = segment.filter(|segment| segment.len() <= size && segment.iter().all(|&index| index < size));
            deeper.extend(segment.ok_or_else(misfit)?.iter().map(|index| place + index * stride));
        }
        places = deeper;
    }
    if places.len() * width != stored.len() {
        return Err(misfit());
    }
    let mut dense = vec![0; length];
    for (place, element) in places.into_iter().zip(stored.chunks_exact(width)) {
        dense[place * width..][..width].copy_from_slice(element);
    }
    Tensor::from_bytes(dtype, shape, Bytes::from(dense))
}

/// The real numbers that a constant stands for, unless it has integers without a scale.
pub fn real(value: &Value) -> Option<Tensor> {
    let stored = value.constant.as_ref()?;
    if stored.dtype().is_float() {
        return stored.cast(DType::F32);
    }
    let Quantization { scales, offsets, axis } = quantization(value)?;
    let run = if scales.len() == 1 { stored.count() } else { stored.shape()[axis + 1..].iter().product() };
    let mut values = stored.cast(DType::F32)?.to_f32().into_owned();
    for (slice, (scale, &offset)) in values.chunks_mut(run.max(1)).zip(scales.iter().zip(&offsets).cycle()) {
        slice.iter_mut().for_each(|code| *code = (*code - offset as f32) * scale);
    }
    Some(Tensor::from_vec(stored.shape(), values))
}

/// Float32 weights as a RESHAPE or TRANSPOSE leaves them. Converters cannot fold these behind DEQUANTIZE.
fn rearranged(network: &Network, node: &Node) -> Option<Tensor> {
    let weights = network.constant_input(node, 0).filter(|weights| weights.dtype() == DType::F32)?;
    (!is_state(&network[node.input(0)?])).then_some(())?;
    let list = network.constant_input(node, 1)?.to_i64();
    if node.op == "TRANSPOSE" {
        let axes: Vec<_> = list.into_iter().map(usize::try_from).try_collect().ok()?;
        return axes.iter().copied().sorted().eq(0..weights.shape().len()).then(|| weights.permuted(&axes));
    }
    let shape = network[node.output(0)?].shape.as_ref()?.iter().map(Dim::fixed).collect::<Option<_>>()?;
    Tensor::from_bytes(DType::F32, shape, weights.bytes().clone()).ok()
}

/// Makes a constant of the result of a node that only unpacks or rearranges one. Says whether it did.
pub fn resolve(network: &mut Network, node: &Node) -> bool {
    let (Some(input), Some(output)) = (node.input(0), node.output(0)) else { return false };
    let constant = match node.op.as_str() {
        "DENSIFY" => network[input].constant.clone(),
        "DEQUANTIZE" => real(&network[input]),
        "RESHAPE" | "TRANSPOSE" => rearranged(network, node),
        _ => None,
    };
    let Some(constant) = constant else { return false };
    let name = std::mem::take(&mut network[output].name);
    // A scale's axis does not outlive a change of shape.
    let described_by = if node.inputs.len() == 1 { input } else { output };
    network[output] = Value { extra: network[described_by].extra.clone(), ..Value::constant(name, constant) };
    true
}

/// Gives a float layer with integer weights the float32 weights that they stand for.
pub fn resolve_hybrid(network: &mut Network, node: &mut Node) {
    let Some((slot, weights)) = weight_slot(node).and_then(|slot| Some((slot, node.input(slot)?))) else { return };
    let is_hybrid = node.output(0).is_some_and(|output| network[output].is_f32()) && !network[weights].is_f32();
    if is_hybrid && let Some(constant) = real(&network[weights]) {
        let value = Value { dtype: Some(DType::F32), constant: Some(constant), ..network[weights].clone() };
        node.set_input(slot, network.add_value(value));
    }
}
