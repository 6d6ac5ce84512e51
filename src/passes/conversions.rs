//! Cancels a Cast and its inverse, where the type between them loses nothing.

use super::patch::Patch;
use super::sweep::Sweep;
use crate::format::onnx::dtype_of_code;
use crate::ir::Node;
use crate::tensor::DType;

pub fn cancel(sweep: &Sweep, node: &Node) -> Option<Patch> {
    let last = cast_type(node)?;
    let first = sweep.bypassable_writer(node)?;
    let (between, source) = (cast_type(first)?, first.input(0)?);
    (sweep.network()[source].dtype == Some(last) && holds(between, last)).then(|| sweep.bypass(node, source))?
}

/// The type that a node converts to, if it is a Cast.
pub fn cast_type(node: &Node) -> Option<DType> {
    node.is("Cast").then(|| node.int("to").map(dtype_of_code))?
}

/// Whether every value of `narrow` is a value of `wide`.
fn holds(wide: DType, narrow: DType) -> bool {
    let (Some(wide), Some(narrow)) = (capacity(wide), capacity(narrow)) else { return false };
    wide.iter().zip(narrow).all(|(&wide, narrow)| wide >= narrow)
}

/// A type's bits of sign, of exponent and of magnitude.
fn capacity(dtype: DType) -> Option<[usize; 3]> {
    Some(match dtype {
        DType::Bool => [0, 0, 1],
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => [0, 0, dtype.bits()?],
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => [1, 0, dtype.bits()? - 1],
        DType::F16 => [1, 5, 11],
        DType::BF16 => [1, 8, 8],
        DType::F32 => [1, 8, 24],
        DType::F64 => [1, 11, 53],
        DType::I4 | DType::U4 | DType::Other(_) => return None,
    })
}
