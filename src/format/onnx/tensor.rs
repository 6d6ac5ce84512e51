//! Stored tensors and the codes of their element types.

use bytes::Bytes;

use super::field::tensor::*;
use super::side_files::{SideDraft, SideFiles};
use super::wire::{Draft, Message};
use crate::error::{Result, bail};
use crate::tensor::{DType, Tensor};

pub const MAX_RANK: usize = 64;
const MAX_ELEMENTS: u64 = 1 << 40;
/// The `data_location` of a tensor in a side file.
const EXTERNAL: i64 = 1;

/// A tensor of strings holds its encoded `string_data` fields as its bytes.
pub const STRING: DType = DType::Other(8);
const COMPLEX64: DType = DType::Other(14);
const COMPLEX128: DType = DType::Other(15);

const CODES: [(i64, DType); 15] = [
    (1, DType::F32),
    (2, DType::U8),
    (3, DType::I8),
    (4, DType::U16),
    (5, DType::I16),
    (6, DType::I32),
    (7, DType::I64),
    (9, DType::Bool),
    (10, DType::F16),
    (11, DType::F64),
    (12, DType::U32),
    (13, DType::U64),
    (16, DType::BF16),
    (21, DType::U4),
    (22, DType::I4),
];

/// ONNX's number for an element type, as in the `to` attribute of Cast.
pub fn dtype_code(dtype: DType) -> i64 {
    match dtype {
        DType::Other(code) => code.into(),
        _ => CODES.iter().find(|(_, known)| *known == dtype).map_or(0, |(code, _)| *code),
    }
}

/// The inverse of [`dtype_code`].
pub fn dtype_of_code(code: i64) -> DType {
    CODES.iter().find(|(known, _)| *known == code).map_or(DType::Other(code as i32), |(_, dtype)| *dtype)
}

/// The width of an element, also for the complex and narrow types that are only carried through.
fn bits(dtype: DType) -> Option<usize> {
    match dtype {
        COMPLEX64 => Some(64),
        COMPLEX128 => Some(128),
        DType::Other(17..=20 | 24) => Some(8),
        DType::Other(23) => Some(4),
        DType::Other(25 | 26) => Some(2),
        _ => dtype.bits(),
    }
}

pub fn is_external(stored: &Message) -> Result<bool> {
    Ok(stored.int(DATA_LOCATION)? == EXTERNAL)
}

/// The fields of a stored tensor that [`read`] passes over.
pub fn notes(stored: &Message) -> Bytes {
    let typed = [FLOAT_DATA, INT32_DATA, STRING_DATA, INT64_DATA, DOUBLE_DATA, UINT64_DATA];
    stored.except(&[[DIMS, DATA_TYPE, NAME, RAW_DATA, EXTERNAL_DATA, DATA_LOCATION], typed].concat())
}

pub fn read(stored: &Message, side_files: &mut SideFiles) -> Result<Tensor> {
    let dtype = match stored.int(DATA_TYPE)? {
        ..=0 => bail!("it has no element type"),
        code => dtype_of_code(code),
    };
    let shape = shape(&stored.ints(DIMS)?)?;
    let count: usize = shape.iter().product();
    let size = bits(dtype).map(|bits| count.saturating_mul(bits).div_ceil(8));
    let bytes = if dtype == STRING {
        let found = stored.all(STRING_DATA).count();
        if found != count {
            bail!("{found} strings do not fit the shape {shape:?}");
        }
        stored.only(&[STRING_DATA])
    } else if is_external(stored)? {
        side_files.read(stored, size)?
    } else {
        match stored.bytes(RAW_DATA) {
            raw if raw.is_empty() && count > 0 => typed_data(stored, dtype)?,
            raw => raw,
        }
    };
    if size.is_some_and(|size| size != bytes.len()) {
        bail!("{} bytes of data do not fit {dtype} of shape {shape:?}", bytes.len());
    }
    Tensor::from_bytes(dtype, shape, bytes)
}

fn shape(dims: &[i64]) -> Result<Vec<usize>> {
    if dims.len() > MAX_RANK {
        bail!("it has {} axes, and the limit is {MAX_RANK}", dims.len());
    }
    let Ok(shape) = dims.iter().map(|&size| usize::try_from(size)).collect::<Result<Vec<_>, _>>() else {
        bail!("the shape {dims:?} has a negative size");
    };
    // An empty axis counts as one, so that no product of some of the sizes can overflow either.
    if shape.iter().fold(1u64, |count, &size| count.saturating_mul(size.max(1) as u64)) > MAX_ELEMENTS {
        bail!("the shape {dims:?} is past the limit of 2^{} elements", MAX_ELEMENTS.ilog2());
    }
    Ok(shape)
}

/// The list of numbers that stands in for `raw_data`, in that field's layout.
fn typed_data(stored: &Message, dtype: DType) -> Result<Bytes> {
    let (number, width) = match (dtype, bits(dtype)) {
        (DType::F32 | COMPLEX64, _) => return Ok(stored.joined(FLOAT_DATA)),
        (DType::F64 | COMPLEX128, _) => return Ok(stored.joined(DOUBLE_DATA)),
        (DType::I64, _) => (INT64_DATA, 8),
        (DType::U32, _) => (UINT64_DATA, 4),
        (DType::U64, _) => (UINT64_DATA, 8),
        // Types narrower than a byte come packed, a byte to an entry.
        (_, Some(bits)) => (INT32_DATA, bits.div_ceil(8)),
        (_, None) => bail!("elements of type {} can be read only from `raw_data`", dtype_code(dtype)),
    };
    Ok(stored.ints(number)?.iter().flat_map(|value| value.to_le_bytes().into_iter().take(width)).collect())
}

/// Encodes all but the name. Large data goes to the side file, if there is one.
pub fn write(tensor: &Tensor, side: Option<&mut SideDraft>) -> Draft {
    // Shape inference reads small constants, and cannot follow them into a side file.
    const INLINE_BYTES: usize = 1024;
    let draft = tensor.shape().iter().fold(Draft::default(), |draft, &size| draft.int(DIMS, size as i64));
    let draft = draft.int(DATA_TYPE, dtype_code(tensor.dtype()));
    match side {
        _ if tensor.dtype() == STRING => draft.raw(tensor.bytes()),
        Some(side) if tensor.bytes().len() > INLINE_BYTES => {
            side.store(tensor.bytes(), draft).int(DATA_LOCATION, EXTERNAL)
        }
        _ => draft.bytes(RAW_DATA, tensor.bytes()),
    }
}
