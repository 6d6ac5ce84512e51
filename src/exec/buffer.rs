//! Float storage that starts on a cache line and is reused by its thread, because fresh pages are slow.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

/// The floats in a cache line.
const LINE: usize = 16;
/// The most floats and buffers that one thread keeps for reuse.
const SPARE_FLOATS: usize = 32 << 20;
const SPARE_BUFFERS: usize = 32;

thread_local! {
    /// Freed storage. The most recent, which is likeliest to be in cache, comes last.
    static SPARE: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

/// Aligned floats.
pub struct Buffer {
    storage: Vec<f32>,
    start: usize,
    len: usize,
    reusable: bool,
}

impl Buffer {
    /// A buffer with arbitrary contents, reused if this thread has one of about the size.
    pub fn scratch(len: usize) -> Self {
        let needed = len + LINE;
        let spare = SPARE.with_borrow_mut(|spare| {
            let fits = |storage: &Vec<f32>| (needed..4 * needed).contains(&storage.len());
            spare.iter().rposition(fits).map(|position| spare.remove(position))
        });
        Self::within(spare.unwrap_or_else(|| vec![0.0; needed]), len, true)
    }

    /// A zeroed buffer of exactly this size, for data that is kept for long.
    pub fn lasting(len: usize) -> Self {
        Self::within(vec![0.0; len + LINE], len, false)
    }

    fn within(storage: Vec<f32>, len: usize, reusable: bool) -> Self {
        let start = (storage.as_ptr().addr() / size_of::<f32>()).wrapping_neg() % LINE;
        Self { storage, start, len, reusable }
    }

    /// The memory that this holds on to.
    pub fn footprint(&self) -> usize {
        size_of_val(self.storage.as_slice())
    }

    pub fn has_room_to_spare(&self) -> bool {
        self.storage.len() > self.len + self.len / 8 + LINE
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // The allocator is quick with small blocks, and they would crowd out the large ones.
        if !self.reusable || self.storage.len() < 1024 {
            return;
        }
        // While a thread ends its list may be gone, and the storage is simply freed.
        let _ = SPARE.try_with(|spare| {
            let mut spare = spare.borrow_mut();
            spare.push(std::mem::take(&mut self.storage));
            while spare.len() > SPARE_BUFFERS || spare.iter().map(Vec::len).sum::<usize>() > SPARE_FLOATS {
                spare.remove(0);
            }
        });
    }
}

impl Deref for Buffer {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        &self.storage[self.start..][..self.len]
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.storage[self.start..][..self.len]
    }
}
