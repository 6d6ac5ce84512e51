//! Bytes on disk that are read a piece at a time, so that memory does not grow with the samples.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

/// The most bytes that one source may unpack.
pub const MAX_UNPACKED_BYTES: u64 = 16 << 30;

/// A nameless temporary file for what had to be unpacked or reordered. The system removes it.
#[derive(Default)]
pub struct Spool {
    file: Mutex<Option<File>>,
    reserved: AtomicU64,
}

#[derive(Clone)]
enum Store {
    /// Opened for each read, since a source may have more files than a process may hold open.
    File(PathBuf),
    Spool(Arc<Spool>),
}

/// The bytes from some offset on.
#[derive(Clone)]
pub struct Region {
    store: Store,
    start: u64,
}

impl Region {
    pub fn of_file(path: PathBuf, start: u64) -> Self {
        Self { store: Store::File(path), start }
    }

    /// Room for `size` bytes, to be written.
    pub fn reserve(spool: &Arc<Spool>, size: u64) -> io::Result<Self> {
        let start = spool.reserved.fetch_add(size.min(MAX_UNPACKED_BYTES), Ordering::Relaxed);
        if start.saturating_add(size) > MAX_UNPACKED_BYTES {
            let limit = MAX_UNPACKED_BYTES >> 30;
            return Err(io::Error::other(format!("the arrays unpack to more than the limit of {limit} GiB")));
        }
        Ok(Self { store: Store::Spool(spool.clone()), start })
    }

    /// Fills `buffer` with `pieces` equal pieces that lie `stride` bytes apart.
    pub fn gather(&self, offset: u64, stride: u64, pieces: usize, buffer: &mut [u8]) -> io::Result<()> {
        let piece_size = (buffer.len() / pieces.max(1)).max(1);
        let piece_size = if piece_size as u64 == stride { buffer.len().max(1) } else { piece_size };
        self.with_file(|file| {
            buffer.chunks_mut(piece_size).zip(0..).try_for_each(|(piece, index)| {
                file.seek(SeekFrom::Start(self.start + offset + index * stride))?;
                file.read_exact(piece)
            })
        })
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let written = self.with_file(|file| {
            file.seek(SeekFrom::Start(self.start + offset))?;
            file.write_all(bytes)
        });
        written.map_err(|cause| io::Error::other(format!("cannot unpack into the temporary folder: {cause}")))
    }

    fn with_file(&self, work: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
        match &self.store {
            Store::File(path) => work(&mut File::open(path)?),
            Store::Spool(spool) => match &mut *spool.file.lock().unwrap_or_else(PoisonError::into_inner) {
                Some(file) => work(file),
                unmade => work(unmade.insert(tempfile::tempfile()?)),
            },
        }
    }
}
