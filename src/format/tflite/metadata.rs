//! A file's metadata: what it says of the inputs, and what of it still holds after quantization.
//!
//! `TFLITE_METADATA` is a flatbuffer of its own, which MediaPipe Tasks and the TFLite Task Library read. It lists each
//! subgraph's inputs and outputs by position. The slots here are those of MediaPipe's `metadata_schema.fbs`.

#[cfg(test)]
pub mod tests;

use bytes::Bytes;
use flatbuffers::{FlatBufferBuilder, field_index_to_field_offset};
use itertools::Itertools;

use super::kept::{Kept, KeptModel};
use super::table::{File, Table};
use super::{quantization, stored_dtype};
use crate::error::{Error, Result, bail};
use crate::ir::{Network, Node, Value, ValueId};
use crate::scheme::Range;
use crate::tensor::DType;

const NAME: &str = "TFLITE_METADATA";
/// About tensor and operator numbers, the file's layout, its operator versions, or the converter's own quantization.
const STALE: [&str; 5] = [
    "OfflineMemoryAllocation",
    "model_control_dependencies",
    "buffer_location",
    "min_runtime_version",
    "CONVERSION_METADATA",
];
/// Lets a runtime compute in half precision, which nobody has checked for the quantized network.
const REDUCED_PRECISION: &str = "reduced_precision_support";

/// What the metadata says that an input holds.
#[derive(Debug, Clone, PartialEq)]
pub enum Content {
    Image(Option<Normalization>),
    /// Audio, boxes or features.
    Other,
}

/// An input is `(pixel - mean) / std`, for pixels of 0 to 255. Each list has one number, or one for each channel.
#[derive(Debug, Clone, PartialEq)]
pub struct Normalization {
    pub mean: Vec<f32>,
    pub std: Vec<f32>,
}

/// What a network's input holds, if the file says so.
pub fn content(network: &Network, input: ValueId) -> Result<Option<Content>> {
    let metadata = KeptModel::of(&network.extra).metadata.into_iter().find(|(name, _)| name == NAME);
    let file = metadata.map(|(_, data)| File::new(data.into()));
    let read = |file: &File| match described_tensors(network, file)?.into_iter().find(|(value, _)| *value == input) {
        Some((_, tensor)) => read_content(tensor, &network[input]),
        None => Ok(None),
    };
    file.as_ref().map_or(Ok(None), read).map_err(|error| error.within(NAME))
}

/// The range that an image input must have in uint8, for its codes to be the pixels themselves.
///
/// MediaPipe Tasks feeds such an input raw pixels, and ignores its scale. `None` where the metadata gives the input no
/// normalization. It is an error if no range can do it.
pub fn pixel_range(network: &Network, input: ValueId) -> Result<Option<Range>> {
    let Some(Content::Image(Some(Normalization { mean, std }))) = content(network, input)? else { return Ok(None) };
    // The mean becomes the zero point, which is one of the codes.
    if !(mean.iter().all_equal() && std.iter().all_equal() && (0.0..=255.0).contains(&mean[0]) && std[0] > 0.0) {
        let name = &network[input].name;
        return Err(Error::new(format!(
            "input `{name}` cannot take raw pixels as uint8: \
             no one scale and zero point stand for the mean {mean:?} and std {std:?} in its metadata"
        ))
        .with_help("keep the input float32, with `preserve-type = true`"));
    }
    Range::new((0.0 - mean[0]) / std[0], (255.0 - mean[0]) / std[0]).map(Some)
}

/// The file's named metadata, as far as it describes the network as it is now.
pub(super) fn updated(network: &Network, metadata: Vec<(String, Vec<u8>)>) -> Vec<(String, Vec<u8>)> {
    let is_quantized = network.nodes().flat_map(Node::input_values).any(|value| coding(&network[value]).is_some());
    let update = |(name, data): (String, Vec<u8>)| match name.as_str() {
        stale if STALE.contains(&stale) => None,
        REDUCED_PRECISION if is_quantized => None,
        // What cannot be read cannot be shown to hold.
        NAME => Some((name, with_stats_in_codes(network, data.into()).ok()?)),
        _ => Some((name, data)),
    };
    metadata.into_iter().filter_map(update).collect()
}

/// Each input and output that has a `TensorMetadata` table, with that table.
fn described_tensors<'a>(network: &Network, file: &'a File) -> Result<Vec<(ValueId, Table<'a>)>> {
    let mut tensors = Vec::new();
    for (graph, described) in network.graphs.iter().zip(file.root()?.tables(3)?) {
        tensors.extend(graph.inputs.iter().copied().zip(described.tables(2)?));
        tensors.extend(graph.outputs.iter().copied().zip(described.tables(3)?));
    }
    Ok(tensors)
}

fn read_content(tensor: Table<'_>, input: &Value) -> Result<Option<Content>> {
    const IMAGE_PROPERTIES: u8 = 2;
    Ok(match tensor.table(3)?.map_or(Ok(0), |content| content.scalar(0))? {
        IMAGE_PROPERTIES => Some(Content::Image(read_normalization(tensor)?)),
        // MediaPipe asks no more of an image than four axes and a normalization.
        0 if input.rank() == Some(4) => read_normalization(tensor)?.map(|found| Content::Image(Some(found))),
        0 => None,
        _ => Some(Content::Other),
    })
}

fn read_normalization(tensor: Table<'_>) -> Result<Option<Normalization>> {
    const NORMALIZATION_OPTIONS: u8 = 1;
    for unit in tensor.tables(4)? {
        if let (NORMALIZATION_OPTIONS, Some(options)) = (unit.scalar(0)?, unit.table(1)?) {
            let (mean, std) = (options.vector::<f32>(0)?, options.vector::<f32>(1)?);
            let is_sound = |numbers: &[f32]| !numbers.is_empty() && numbers.iter().all(|number| number.is_finite());
            if !is_sound(&mean) || !is_sound(&std) || std.contains(&0.0) {
                bail!("an image cannot be normalized with the mean {mean:?} and std {std:?}");
            }
            return Ok(Some(Normalization { mean, std }));
        }
    }
    Ok(None)
}

/// The function from real numbers to a value's codes, not yet rounded, if it holds codes.
fn coding(value: &Value) -> Option<impl Fn(f32) -> f32> {
    let (lowest, highest) = match value.dtype? {
        DType::U8 => (0.0, 255.0),
        DType::I4 => (-8.0, 7.0),
        DType::I8 => (-128.0, 127.0),
        DType::I16 => (-32768.0, 32767.0),
        _ => return None,
    };
    let quantization = quantization(value)?;
    let (scale, offset) = (*quantization.scales.first()?, *quantization.offsets.first()? as f32);
    Some(move |real: f32| (real / scale + offset).clamp(lowest, highest))
}

/// Gives the `stats` of inputs and outputs that have become integers in codes, as the metadata tools do.
///
/// The normalization holds as it is, since the schema applies it before quantization. New tables are appended and
/// pointed to, so that fields which we do not know survive.
fn with_stats_in_codes(network: &Network, data: Bytes) -> Result<Vec<u8>> {
    const STATS: u16 = 5;
    let (mut patched, file) = (data.to_vec(), File::new(data));
    for (id, tensor) in described_tensors(network, &file)? {
        let code = coding(&network[id]).filter(|_| stored_dtype(&network[id]).is_some_and(DType::is_float));
        let (Some(code), Some(stats), Some(pointer)) = (code, tensor.table(STATS)?, tensor.position(STATS)?) else {
            continue;
        };
        let mut builder = FlatBufferBuilder::new();
        let mut bounds = Vec::new();
        // The maximum, then the minimum. Rounding outwards keeps them bounds.
        for (slot, round) in (0..).zip([f32::ceil, f32::floor]) {
            let codes = stats.vector::<f32>(slot)?.into_iter().map(&code).map(round).collect_vec();
            bounds.extend((!codes.is_empty()).then(|| (slot, builder.create_vector(&codes))));
        }
        let table = builder.start_table();
        for (slot, bound) in bounds {
            builder.push_slot_always(field_index_to_field_offset(slot), bound);
        }
        let table = builder.end_table(table);
        patched.resize(patched.len().next_multiple_of(4), 0);
        builder.finish_minimal(table);
        patched.extend(builder.finished_data());
        // A builder counts positions from the end of its bytes.
        let offset = (patched.len() - table.value() as usize - pointer) as u32;
        patched[pointer..][..4].copy_from_slice(&offset.to_le_bytes());
    }
    Ok(patched)
}
