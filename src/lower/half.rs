//! Rounds constants to float16.

#[cfg(test)]
mod tests;

use half::f16;
use half::slice::HalfFloatSliceExt;
use half::vec::HalfBitsVecExt;
use rayon::prelude::*;

use crate::tensor::Tensor;

/// Rounds a float32 tensor, ties to even. Finite numbers stay finite, because `0 * -inf` in a mask would be NaN.
pub fn to_half(tensor: &Tensor) -> Tensor {
    const PART: usize = 4096;
    let largest = f16::MAX.to_f32();
    let mut halves = vec![0u16; tensor.count()];
    let parts = tensor.bytes().as_chunks().0.par_chunks(PART);
    halves.par_chunks_mut(PART).zip(parts).with_min_len(16).for_each(|(halves, part)| {
        let mut singles = [0.0; PART];
        for (single, &bytes) in singles.iter_mut().zip(part) {
            let value = f32::from_le_bytes(bytes);
            *single = if value.is_finite() { value.clamp(-largest, largest) } else { value };
        }
        bytemuck::cast_slice_mut::<u16, f16>(halves).convert_from_f32_slice(&singles[..part.len()]);
    });
    Tensor::from_vec(tensor.shape(), halves.reinterpret_into::<f16>())
}
