//! Loops over plain slices, written once for every instruction set.
//!
//! Vectors have sixteen lanes everywhere and every sum has one fixed order, so all CPUs with fused
//! multiply-add give the same bits.

pub mod copy;
pub mod gemm;
pub mod geometry;
pub mod pointwise;
pub mod convolution;
pub mod rows;
pub mod sliding;
pub mod winograd;

use std::sync::atomic::{AtomicBool, Ordering};

use fearless_simd::{Level, f32x16, prelude::*};

/// The floats in a vector.
pub const LANES: usize = 16;

const LINE_BYTES: usize = 64;

static AVX2_AT_MOST: AtomicBool = AtomicBool::new(false);

#[cfg(test)]
thread_local! {
    /// Lets a test choose the instructions without disturbing the others.
    pub static FORCED: std::cell::Cell<Option<Level>> = const { std::cell::Cell::new(None) };
}

/// Keeps the whole process off AVX-512, to check and time the AVX2 kernels on a CPU that has both.
pub fn limit_to_avx2(limited: bool) {
    AVX2_AT_MOST.store(limited, Ordering::Relaxed);
}

pub fn level() -> Level {
    #[cfg(test)]
    if let Some(forced) = FORCED.get() {
        return forced;
    }
    let best = Level::new();
    #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
    if AVX2_AT_MOST.load(Ordering::Relaxed) {
        return best.as_avx2().map_or(best, Level::Avx2);
    }
    best
}

/// Evaluates an expression with the token of the best instruction set. x86-64 CPUs without AVX2 all
/// get the baseline, because a copy of every kernel for SSE4.2 would add a third to their build time.
macro_rules! with_simd {
    ($simd:ident => $work:expr) => {{
        let level = $crate::exec::kernels::level();
        #[cfg(target_arch = "x86_64")]
        match (level.as_avx512(), level.as_avx2(), level.as_sse2().expect("x86-64 includes SSE2")) {
            (Some($simd), ..) => $work,
            (_, Some($simd), _) => $work,
            (.., $simd) => $work,
        }
        #[cfg(not(target_arch = "x86_64"))]
        fearless_simd::dispatch!(level, $simd => $work)
    }};
}
pub(super) use with_simd;

/// Compiles plain loops for the best instruction set. `work` and what it calls must be `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    with_simd!(simd => simd.vectorize(work))
}

/// Whether one register holds a whole vector.
#[inline(always)]
pub fn has_wide_registers<S: Simd>(_: S) -> bool {
    S::f32s::LEN == LANES
}

/// Takes a result that a kernel writes from front to back.
pub trait Sink {
    fn data(&mut self) -> &mut [f32];
    /// Says that the first `count` elements are final. The kernel does not touch them again.
    fn finished(&mut self, count: usize);
    /// An operand of the result's size that a fused step will read, so that the kernel can prefetch it.
    fn fused_operand(&self) -> Option<&[f32]> {
        None
    }
}

#[inline(always)]
fn load<S: Simd>(simd: S, data: &[f32], at: usize) -> f32x16<S> {
    f32x16::from_slice(simd, &data[at..at + LANES])
}

#[inline(always)]
fn store<S: Simd>(vector: f32x16<S>, data: &mut [f32], at: usize) {
    vector.store_slice(&mut data[at..at + LANES]);
}

/// Loads fewer floats than a vector holds, and sets the other lanes to `filler`.
#[inline(always)]
fn load_part<S: Simd>(simd: S, part: &[f32], filler: f32) -> f32x16<S> {
    let mut lanes = [filler; LANES];
    // Most parts are empty, and the check saves a call to `memcpy`.
    if !part.is_empty() {
        lanes[..part.len()].copy_from_slice(part);
    }
    f32x16::load_array(simd, lanes)
}

#[inline(always)]
fn store_part(lanes: &[f32; LANES], part: &mut [f32]) {
    if !part.is_empty() {
        part.copy_from_slice(&lanes[..part.len()]);
    }
}

/// # Safety
/// Sixteen floats must be readable at `from`.
#[inline(always)]
unsafe fn read<S: Simd>(simd: S, from: *const f32) -> f32x16<S> {
    // SAFETY: the caller guarantees it, as the `Safety` section asks.
    f32x16::load_array_ref(simd, unsafe { &*from.cast() })
}

/// # Safety
/// Sixteen floats must be writable at `to`.
#[inline(always)]
unsafe fn write<S: Simd>(vector: f32x16<S>, to: *mut f32) {
    // SAFETY: the caller guarantees it, as the `Safety` section asks.
    vector.store_array(unsafe { &mut *to.cast() });
}

/// The starts of pieces of `size` that cover `0..count`. The last may overlap the one before it.
#[inline(always)]
fn covering(count: usize, size: usize) -> impl Iterator<Item = usize> {
    assert!(count >= size);
    (0..count.div_ceil(size)).map(move |piece| (piece * size).min(count - size))
}

/// Cuts `0..count` into the fewest pieces of at most `most`, as even as they can be.
#[inline(always)]
fn evenly(count: usize, most: usize) -> impl ExactSizeIterator<Item = std::ops::Range<usize>> + Clone {
    let pieces = count.div_ceil(most);
    let (size, longer) = (count / pieces.max(1), count % pieces.max(1));
    (0..pieces).map(move |piece| piece * size + piece.min(longer)..(piece + 1) * size + (piece + 1).min(longer))
}

/// Prefetches a line into the L2 cache. Stable Rust has the instruction only for x86-64.
#[inline(always)]
fn prefetch(_address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE, and a prefetch accepts any address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(std::ptr::without_provenance(_address));
    }
}

/// Memory that is about to be needed. It is only ever prefetched, so any addresses will do.
#[derive(Clone, Copy, Default)]
pub struct Ahead {
    start: usize,
    bytes: usize,
}

impl Ahead {
    /// `count` floats from position `at` on, which may pass the slice's end.
    pub fn of(data: &[f32], at: usize, count: usize) -> Self {
        Self { start: data.as_ptr().wrapping_add(at).addr(), bytes: count * size_of::<f32>() }
    }

    /// One of `parts` equal parts.
    fn part(self, index: usize, parts: usize) -> Self {
        let bytes = self.bytes.div_ceil(parts);
        Self { start: self.start + index * bytes, bytes }
    }

    /// Fetches the first `bytes`, and moves past them.
    #[inline(always)]
    fn fetch(&mut self, bytes: usize) {
        (self.start..self.start + bytes).step_by(LINE_BYTES).for_each(prefetch);
        self.start += bytes;
    }
}
