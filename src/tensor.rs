//! Typed, shaped, immutable data that shares its bytes with a mapped file or a vector.

mod dtype;
mod permute;
mod view;

use std::borrow::Cow;

use bytes::Bytes;
use half::{bf16, f16, slice::HalfFloatSliceExt};
use ndarray::{ArrayView, Dimension};

use crate::error::{Result, bail};
pub use dtype::{DType, Element};
pub use view::{ChannelAxis, View};

/// Row-major little-endian data. Cloning shares the bytes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    bytes: Bytes,
}

struct Owner<T>(Vec<T>);

impl<T: Element> AsRef<[u8]> for Owner<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

/// Converts every element of a tensor with `as`. Types without a numeric reading give nothing.
macro_rules! converted {
    ($tensor:expr, $to:ty) => {
        converted!($tensor, $to; F32 f32, F64 f64, I8 i8, U8 u8, Bool u8, I16 i16, U16 u16, I32 i32,
            U32 u32, I64 i64, U64 u64)
    };
    ($tensor:expr, $to:ty; $($dtype:ident $from:ty),*) => {
        match $tensor.dtype {
            $(DType::$dtype => $tensor.raw::<$from>().iter().map(|&x| x as $to).collect(),)*
            DType::F16 => $tensor.raw::<f16>().iter().map(|x| x.to_f32() as $to).collect(),
            DType::BF16 => $tensor.raw::<bf16>().iter().map(|x| x.to_f32() as $to).collect(),
            DType::I4 | DType::U4 => $tensor.nibbles().map(|x| x as $to).collect(),
            DType::Other(_) => Vec::new(),
        }
    };
}

impl Tensor {
    /// Fails when the byte count does not fit the type and shape.
    pub fn from_bytes(dtype: DType, shape: Vec<usize>, bytes: Bytes) -> Result<Self> {
        let Some(count) = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size)) else {
            bail!("the shape {shape:?} has too many elements");
        };
        if let Some(bits) = dtype.bits()
            && count.checked_mul(bits).map(|total| total.div_ceil(8)) != Some(bytes.len())
        {
            bail!("{} bytes of data do not fit {dtype} of shape {shape:?}", bytes.len());
        }
        Ok(Self { dtype, shape, bytes })
    }

    /// The caller guarantees that `values` fills `shape`.
    pub fn from_vec<T: Element>(shape: impl Into<Vec<usize>>, values: Vec<T>) -> Self {
        let shape = shape.into();
        assert_eq!(shape.iter().product::<usize>(), values.len(), "values must fill {shape:?}");
        Self { dtype: T::DTYPE, shape, bytes: Bytes::from_owner(Owner(values)) }
    }

    pub fn vector<T: Element>(values: Vec<T>) -> Self {
        Self::from_vec([values.len()], values)
    }

    pub fn scalar<T: Element>(value: T) -> Self {
        Self::from_vec([], vec![value])
    }

    pub fn from_array<T: Element, D: Dimension>(array: ArrayView<'_, T, D>) -> Self {
        let ordered = array.as_standard_layout().into_owned();
        Self::from_vec(array.shape(), ordered.into_raw_vec_and_offset().0)
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether it has the type and axes of quantized weights.
    pub fn is_matrix_of_codes(&self) -> bool {
        self.shape.len() > 1 && matches!(self.dtype, DType::I8 | DType::I4)
    }

    /// The elements, if they are of type `T`. Copies only when the bytes are unaligned.
    pub fn values<T: Element>(&self) -> Option<Cow<'_, [T]>> {
        (self.dtype == T::DTYPE).then(|| self.raw())
    }

    pub fn to_f32(&self) -> Cow<'_, [f32]> {
        match self.dtype {
            DType::F32 => self.raw(),
            DType::F16 => self.raw::<f16>().to_f32_vec().into(),
            _ => Cow::Owned(converted!(self, f32)),
        }
    }

    pub fn to_i64(&self) -> Vec<i64> {
        converted!(self, i64)
    }

    /// The same numbers in another type, converted as `as` does. `None` for types that are not numeric.
    pub fn cast(&self, dtype: DType) -> Option<Self> {
        fn pack<T: Element>(values: Vec<T>) -> Bytes {
            Bytes::from_owner(Owner(values))
        }
        if dtype == self.dtype {
            return Some(self.clone());
        }
        self.dtype.bits()?;
        let bytes = match dtype {
            DType::F32 => pack(self.to_f32().into_owned()),
            DType::F64 => pack::<f64>(converted!(self, f64)),
            DType::F16 => {
                let mut halves = vec![f16::ZERO; self.count()];
                halves.convert_from_f32_slice(&self.to_f32());
                pack(halves)
            }
            DType::BF16 => pack(self.to_f32().iter().map(|&x| bf16::from_f32(x)).collect()),
            DType::I8 => pack::<i8>(converted!(self, i8)),
            DType::U8 => pack::<u8>(converted!(self, u8)),
            DType::I16 => pack::<i16>(converted!(self, i16)),
            DType::U16 => pack::<u16>(converted!(self, u16)),
            DType::I32 => pack::<i32>(converted!(self, i32)),
            DType::U32 => pack::<u32>(converted!(self, u32)),
            DType::I64 => pack(self.to_i64()),
            DType::U64 => pack::<u64>(converted!(self, u64)),
            DType::Bool => pack(self.to_f32().iter().map(|&x| u8::from(x != 0.0)).collect()),
            DType::I4 | DType::U4 => {
                let codes: Vec<u8> = converted!(self, u8);
                let pair = |two: &[u8]| two[0] & 15 | two.get(1).map_or(0, |high| high << 4);
                pack(codes.chunks(2).map(pair).collect())
            }
            DType::Other(_) => return None,
        };
        Some(Self { dtype, shape: self.shape.clone(), bytes })
    }

    /// The caller guarantees the same number of elements.
    pub fn reshaped(&self, shape: impl Into<Vec<usize>>) -> Self {
        let shape = shape.into();
        assert_eq!(shape.iter().product::<usize>(), self.count(), "{shape:?} must hold every element");
        Self { shape, ..self.clone() }
    }

    /// Axis `i` of the result is axis `axes[i]`. The caller guarantees a permutation and whole-byte elements.
    pub fn permuted(&self, axes: &[usize]) -> Self {
        fn permute<T: Element>(tensor: &Tensor, axes: &[usize]) -> Tensor {
            let shape: Vec<_> = axes.iter().map(|&axis| tensor.shape[axis]).collect();
            Tensor {
                dtype: tensor.dtype,
                ..Tensor::from_vec(shape, permute::permute(&tensor.raw::<T>(), &tensor.shape, axes))
            }
        }
        if axes.iter().filter(|&&axis| self.shape[axis] != 1).is_sorted() {
            return self.reshaped(axes.iter().map(|&axis| self.shape[axis]).collect::<Vec<_>>());
        }
        match self.dtype.bits() {
            Some(8) => permute::<u8>(self, axes),
            Some(16) => permute::<u16>(self, axes),
            Some(32) => permute::<u32>(self, axes),
            Some(64) => permute::<u64>(self, axes),
            _ => panic!("{} has no whole-byte elements to permute", self.dtype),
        }
    }

    /// The tensor of `shape` whose [`Self::permuted`] by `axes` has these elements.
    pub fn unpermuted(&self, shape: &[usize], axes: &[usize]) -> Self {
        let mut inverse = vec![0; axes.len()];
        for (position, &axis) in axes.iter().enumerate() {
            inverse[axis] = position;
        }
        self.reshaped(axes.iter().map(|&axis| shape[axis]).collect::<Vec<_>>()).permuted(&inverse)
    }

    fn raw<T: Element>(&self) -> Cow<'_, [T]> {
        bytemuck::try_cast_slice(&self.bytes)
            .map_or_else(|_| Cow::Owned(bytemuck::pod_collect_to_vec(&self.bytes)), Cow::Borrowed)
    }

    fn nibbles(&self) -> impl Iterator<Item = i8> {
        let signed = self.dtype == DType::I4;
        let halves = self.bytes.iter().flat_map(|&byte| [byte << 4, byte & 0xf0]);
        halves.take(self.count()).map(move |top| if signed { top as i8 >> 4 } else { (top >> 4) as i8 })
    }
}

impl std::fmt::Debug for Tensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)?;
        if self.count() <= 16 { write!(f, " {:?}", self.to_f32()) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn four_bit_values_pack_low_half_first() {
        let packed = Tensor::vector(vec![-8i8, 7, -1]).cast(DType::I4).unwrap();
        assert_eq!(packed.bytes().as_ref(), [0x78, 0x0f]);
        assert_eq!(packed.to_i64(), [-8, 7, -1]);
    }

    #[test]
    fn unaligned_bytes_read_the_same() {
        let shifted = Bytes::from([&[0u8][..], &1.5f32.to_le_bytes()].concat()).slice(1..);
        assert_eq!(*Tensor::from_bytes(DType::F32, vec![1], shifted).unwrap().to_f32(), [1.5]);
    }

    #[test]
    fn permuting_moves_elements() {
        let turned = Tensor::from_vec([2, 3], vec![1i32, 2, 3, 4, 5, 6]).permuted(&[1, 0]);
        assert_eq!((turned.shape(), turned.to_i64()), (&[3, 2][..], vec![1, 4, 2, 5, 3, 6]));
    }
}
