//! Mapping and hashing files, and temporary files that do not outlive an interrupt.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytes::Bytes;

use crate::error::{InFile, Result};
use crate::tensor::Tensor;

pub fn map(path: &Path) -> Result<Bytes> {
    File::open(path).and_then(|file| map_file(&file)).in_file(path)
}

/// Moves a tensor to a nameless temporary file, if there is room, so that the system need not keep it in memory.
pub fn spill(tensor: Tensor) -> Tensor {
    let written = |mut file: File| std::io::Write::write_all(&mut file, tensor.bytes()).and_then(|()| map_file(&file));
    let bytes = tempfile::tempfile().and_then(written).ok();
    bytes.and_then(|bytes| Tensor::from_bytes(tensor.dtype(), tensor.shape().to_vec(), bytes).ok()).unwrap_or(tensor)
}

fn map_file(file: &File) -> std::io::Result<Bytes> {
    // SAFETY: quantline replaces files by rename and never changes one in place. That no other
    // program truncates a file while it is read is the assumption of every mapping.
    Ok(Bytes::from_owner(unsafe { memmap2::Mmap::map(file) }?))
}

/// The BLAKE3 hash of the files' contents, one after another.
pub fn hash_files(paths: &[PathBuf]) -> Result<blake3::Hash> {
    Ok(hash_chunks(&paths.iter().map(|path| map(path)).collect::<Result<Vec<_>>>()?))
}

pub fn hash_chunks(chunks: &[Bytes]) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new();
    chunks.iter().for_each(|chunk| absorb(&mut hasher, chunk));
    hasher.finalize()
}

pub(super) fn absorb(hasher: &mut blake3::Hasher, bytes: &[u8]) {
    const WORTH_THREADS: usize = 1 << 20;
    if bytes.len() < WORTH_THREADS {
        hasher.update(bytes)
    } else {
        hasher.update_rayon(bytes)
    };
}

pub fn size(chunks: &[Bytes]) -> u64 {
    chunks.iter().map(|chunk| chunk.len() as u64).sum()
}

/// The paths of this process's temporary files. An interrupt waits while the lock is held.
fn temporaries() -> MutexGuard<'static, BTreeSet<PathBuf>> {
    static PATHS: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    PATHS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Removes every temporary file and ends the process, once any renames under way are complete.
pub fn clean_up_and_exit(code: i32) -> ! {
    let paths = temporaries();
    for path in paths.iter() {
        let _ = fs::remove_file(path);
    }
    std::process::exit(code)
}

/// A file that is removed when this is dropped or the process is interrupted.
pub struct Temporary(PathBuf);

impl Temporary {
    const SUFFIX: &str = ".partial";

    /// Writes the chunks to a new hidden file, with ordinary permissions, in the folder of `destination`.
    pub fn beside(destination: &Path, chunks: &[Bytes]) -> io::Result<(Self, File)> {
        let path = Self::path_beside(destination);
        let (temporary, file) = Self::make(&path, || File::create_new(&path))?;
        let mut writer = BufWriter::with_capacity(1 << 16, file);
        chunks.iter().try_for_each(|chunk| writer.write_all(chunk))?;
        Ok((temporary, writer.into_inner()?))
    }

    /// Keeps the content of `original` under a hidden name. `None` if there is no such file.
    fn backup(original: &Path) -> io::Result<Option<Self>> {
        if !original.try_exists()? {
            return Ok(None);
        }
        let (backup, ()) = Self::make(&Self::path_beside(original), || Ok(()))?;
        // Some file systems, such as FAT, have no hard links.
        fs::hard_link(original, &backup.0).or_else(|_| fs::copy(original, &backup.0).map(drop))?;
        Ok(Some(backup))
    }

    fn path_beside(destination: &Path) -> PathBuf {
        let name = destination.file_name().unwrap_or_default().to_string_lossy();
        destination.with_file_name(format!(".{name}.{:016x}{}", fastrand::u64(..), Self::SUFFIX))
    }

    /// Runs `make`, which creates the file at `path`, and registers the file. No interrupt comes between the two.
    pub fn make<T>(path: &Path, make: impl FnOnce() -> io::Result<T>) -> io::Result<(Self, T)> {
        let mut paths = temporaries();
        let made = make()?;
        paths.insert(path.to_owned());
        Ok((Self(path.to_owned()), made))
    }

    /// Removes the file now, and says whether that worked.
    pub fn remove(&mut self) -> bool {
        let (mut paths, path) = (temporaries(), std::mem::take(&mut self.0));
        paths.remove(&path) && fs::remove_file(&path).is_ok()
    }

    /// The name that a file made by [`Self::beside`] was meant to get.
    pub fn destination_name(file_name: &str) -> Option<&str> {
        Some(file_name.strip_prefix('.')?.strip_suffix(Self::SUFFIX)?.rsplit_once('.')?.0)
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        self.remove();
    }
}

/// Renames each file to its destination, in order. If one fails, the destinations before it are put back as they
/// were. An interrupt comes before all of the renames or after all.
pub fn rename_together(moves: &[(Temporary, PathBuf)]) -> Result<(), (&Path, io::Error)> {
    // No rename can fail after the last, so its destination needs no backup.
    let mut backups = Vec::new();
    for (_, destination) in &moves[..moves.len().saturating_sub(1)] {
        backups.push(Temporary::backup(destination).map_err(|cause| (destination.as_path(), cause))?);
    }
    let mut paths = temporaries();
    for (done, (temporary, destination)) in moves.iter().enumerate() {
        if let Err(mut cause) = fs::rename(&temporary.0, destination) {
            for ((_, replaced), backup) in moves[..done].iter().zip(&backups).rev() {
                let undone = match backup {
                    Some(backup) => fs::rename(&backup.0, replaced),
                    None => fs::remove_file(replaced),
                };
                if let Err(second) = undone {
                    let message = format!("{cause}, and cannot undo the writing of {}: {second}", replaced.display());
                    cause = io::Error::new(cause.kind(), message);
                }
            }
            return Err((destination, cause));
        }
        paths.remove(&temporary.0);
    }
    Ok(())
}
