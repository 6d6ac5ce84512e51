//! What a file declares about a value: its type, its shape and its notes.

use bytes::Bytes;

use super::field::{container_type, dim, shape, tensor_type, value_info, value_type};
use super::tensor::{MAX_RANK, dtype_code, dtype_of_code};
use super::wire::{Draft, Message};
use crate::error::{Result, bail};
use crate::ir::{Dim, Value};
use crate::tensor::DType;

// `Value::extra` is a message of our own, since one value may be both declared and stored.
const DECLARED_TYPE: u32 = 1;
const DECLARED_NOTES: u32 = 2;
const STORED_NOTES: u32 = 3;

/// Larger sizes count as unknown: exporters write such numbers to mean "any".
pub const MAX_SIZE: usize = i32::MAX as usize;
/// Longer names count as unknown, since inference copies a size's name to every value that has it.
const MAX_SIZE_NAME: usize = 256;

/// How much of a declared shape is believed.
#[derive(Clone, Copy, PartialEq)]
pub enum Trust {
    Shape,
    /// Sizes inside a network are often left over from tracing, or from before an input was resized.
    Rank,
}

fn keep(value: &mut Value, number: u32, bytes: &Bytes) {
    if !bytes.is_empty() {
        let others = Message::parse(value.extra.clone()).unwrap_or_default().except(&[number]);
        value.extra = Draft::default().raw(&others).bytes(number, bytes).into_bytes();
    }
}

fn kept(value: &Value, number: u32) -> Bytes {
    Message::parse(value.extra.clone()).unwrap_or_default().bytes(number)
}

pub fn keep_stored_notes(value: &mut Value, notes: &Bytes) {
    keep(value, STORED_NOTES, notes);
}

pub fn stored_notes(value: &Value) -> Bytes {
    kept(value, STORED_NOTES)
}

/// Applies a declaration. A constant's own data overrules it.
pub fn declare(value: &mut Value, info: &Message, trust: Trust) -> Result<()> {
    let declared = info.bytes(value_info::TYPE);
    let (dtype, mut shape) = read_type(&declared)?;
    if trust == Trust::Rank {
        shape.iter_mut().for_each(|shape| shape.fill(Dim::Unknown));
    }
    if value.constant.is_none() {
        value.dtype = dtype.or(value.dtype);
        value.shape = shape.or(value.shape.take());
    }
    keep(value, DECLARED_TYPE, &declared);
    keep(value, DECLARED_NOTES, &info.except(&[value_info::NAME, value_info::TYPE]));
    Ok(())
}

fn read_type(declared: &Bytes) -> Result<(Option<DType>, Option<Vec<Dim>>)> {
    let tensor = Message::parse(declared.clone())?.message(value_type::TENSOR)?;
    let dtype = Some(tensor.int(tensor_type::ELEMENT)?).filter(|&code| code > 0).map(dtype_of_code);
    if !tensor.has(tensor_type::SHAPE) {
        return Ok((dtype, None));
    }
    let shape = tensor.message(tensor_type::SHAPE)?;
    if shape.all(shape::DIM).count() > MAX_RANK {
        bail!("it has more axes than the limit of {MAX_RANK}");
    }
    Ok((dtype, Some(shape.messages(shape::DIM).map(|dim| read_dim(&dim?)).collect::<Result<_>>()?)))
}

fn read_dim(dim: &Message) -> Result<Dim> {
    let name = dim.text(dim::NAME);
    Ok(match usize::try_from(dim.int(dim::VALUE)?) {
        Ok(size @ ..=MAX_SIZE) if dim.has(dim::VALUE) => Dim::Fixed(size),
        _ if name.is_empty() || name == "?" || name.len() > MAX_SIZE_NAME => Dim::Unknown,
        _ => Dim::Named(name),
    })
}

/// The element type of the tensors in a value that is declared as a sequence or an optional.
pub fn contained_dtype(value: &Value) -> Option<DType> {
    let mut declared = kept(value, DECLARED_TYPE);
    for container in [value_type::OPTIONAL, value_type::SEQUENCE] {
        let outer = Message::parse(declared.clone()).ok()?;
        if outer.has(container) {
            declared = outer.message(container).ok()?.bytes(container_type::ELEMENT);
        }
    }
    read_type(&declared).ok()?.0
}

/// The type as the file gave it, unless the value has come to differ.
fn standing_type(value: &Value) -> Option<Bytes> {
    let declared = Some(kept(value, DECLARED_TYPE)).filter(|declared| !declared.is_empty())?;
    let (dtype, shape) = read_type(&declared).ok()?;
    let agrees = |(now, then): (&Dim, &Dim)| now == then || *now == Dim::Unknown;
    let same_shape = match (&value.shape, &shape) {
        (Some(now), Some(then)) => now.len() == then.len() && now.iter().zip(then).all(agrees),
        (now, _) => now.is_none(),
    };
    (dtype == value.dtype && same_shape).then_some(declared)
}

fn write_type(dtype: DType, shape: Option<&[Dim]>) -> Bytes {
    let write_dim = |dim: &Dim| match dim {
        Dim::Fixed(size) => Draft::default().int(dim::VALUE, *size as i64),
        Dim::Named(name) => Draft::default().text(dim::NAME, name),
        Dim::Unknown => Draft::default(),
    };
    let mut tensor = Draft::default().int(tensor_type::ELEMENT, dtype_code(dtype));
    if let Some(dims) = shape {
        let dims = dims.iter().fold(Draft::default(), |dims, dim| dims.message(shape::DIM, write_dim(dim)));
        tensor = tensor.message(tensor_type::SHAPE, dims);
    }
    Draft::default().message(value_type::TENSOR, tensor).into_bytes()
}

fn write_info(value: &Value, name: &str, encoded_type: Option<Bytes>) -> Draft {
    let info = Draft::default().text(value_info::NAME, name);
    let info = encoded_type.iter().fold(info, |info, encoded| info.bytes(value_info::TYPE, encoded));
    info.raw(&kept(value, DECLARED_NOTES))
}

/// Declares a graph's input or output.
pub fn write_port(value: &Value, name: &str) -> Draft {
    let current = || Some(write_type(value.dtype?, value.shape.as_deref()));
    write_info(value, name, standing_type(value).or_else(current))
}

/// Declares a value inside a graph, if the file said something of it that a runtime cannot work out.
pub fn write_inner(value: &Value, name: &str, standard_writer: bool) -> Option<Draft> {
    let encoded_type = if standard_writer { None } else { standing_type(value) };
    (encoded_type.is_some() || !kept(value, DECLARED_NOTES).is_empty()).then(|| write_info(value, name, encoded_type))
}
