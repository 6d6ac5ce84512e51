//! Results kept on disk under a hash of everything that they depend on.
//!
//! An entry is a checksum followed by its content, and appears by rename, so concurrent runs need
//! no lock. Whatever goes wrong with an entry, the result is simply computed again.

pub mod disk;

use std::fs::{self, File};
use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use crate::error::Result;
use disk::Temporary;

const ENTRY_EXTENSION: &str = "qlcache";
/// No run takes this long to write an entry, so an older partial one was left by a kill.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

/// The file that holds this code, where that is a library in another program.
pub static LIBRARY: OnceLock<PathBuf> = OnceLock::new();

/// A folder of results, or nothing at all.
pub struct Cache(Option<Store>);

struct Store {
    folder: PathBuf,
    limit: u64,
    /// The running program's content hash, which is part of every key.
    build: blake3::Hash,
}

/// The place of one result in the cache.
pub struct Slot<'a> {
    store: &'a Store,
    key: blake3::Hash,
}

impl Cache {
    /// Neither reads nor writes, and hashes no key.
    pub fn disabled() -> Self {
        Self(None)
    }

    /// Keeps at most `limit` bytes in `folder`, dropping what was used longest ago.
    pub fn open(folder: &Path, limit: u64) -> Self {
        let build = LIBRARY
            .get()
            .cloned()
            .or_else(|| std::env::current_exe().ok())
            .and_then(|program| disk::hash_files(&[program]).ok());
        Self(build.map(|build| Store { folder: folder.to_owned(), limit, build }))
    }

    /// Where the result for `key` is kept. `None` when the cache is disabled.
    pub fn slot(&self, key: &impl Hash) -> Option<Slot<'_>> {
        let store = self.0.as_ref()?;
        let mut hasher = KeyHasher(blake3::Hasher::new_keyed(store.build.as_bytes()));
        key.hash(&mut hasher);
        Some(Slot { store, key: hasher.0.finalize() })
    }

    /// The kept result for `key`, or else that of `compute`, which is then kept. Errors are not kept.
    pub fn memo<T: Serialize + DeserializeOwned>(
        &self,
        key: &impl Hash,
        compute: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let Some(slot) = self.slot(&(std::any::type_name::<T>(), key)) else { return compute() };
        slot.read_value().map_or_else(|| compute().inspect(|value| slot.write_value(value)), Ok)
    }
}

impl Slot<'_> {
    pub fn read(&self) -> Option<Bytes> {
        let mut checksum = disk::map(&self.path()).ok().filter(|entry| entry.len() >= blake3::OUT_LEN)?;
        let content = checksum.split_off(blake3::OUT_LEN);
        (self.checksum(std::slice::from_ref(&content)) == *checksum).then(|| {
            // Eviction goes by this time. A read-only cache still serves.
            let _ = File::options().write(true).open(self.path()).and_then(|file| file.set_modified(SystemTime::now()));
            content
        })
    }

    /// Keeps the chunks as one content, if the folder can be written and has room.
    pub fn write(&self, chunks: &[Bytes]) {
        let size = disk::size(chunks) + blake3::OUT_LEN as u64;
        let Some(room) = self.store.limit.checked_sub(size) else { return self.store.shrink_to(self.store.limit) };
        let entry = [&[Bytes::copy_from_slice(self.checksum(chunks).as_bytes())], chunks].concat();
        self.store.shrink_to(room);
        let _ = fs::create_dir_all(&self.store.folder)
            .and_then(|()| Temporary::beside(&self.path(), &entry))
            .and_then(|(temporary, _)| disk::rename_together(&[(temporary, self.path())]).map_err(|(_, cause)| cause));
    }

    pub fn read_value<T: DeserializeOwned>(&self) -> Option<T> {
        postcard::from_bytes(&self.read()?).ok()
    }

    pub fn write_value(&self, value: &impl Serialize) {
        if let Ok(bytes) = postcard::to_vec(value) {
            self.write(&[bytes.into()]);
        }
    }

    fn path(&self) -> PathBuf {
        self.store.folder.join(format!("{}.{ENTRY_EXTENSION}", self.key))
    }

    /// Keyed, so that a whole entry under another's name counts as damaged too.
    fn checksum(&self, chunks: &[Bytes]) -> blake3::Hash {
        blake3::keyed_hash(self.key.as_bytes(), disk::hash_chunks(chunks).as_bytes())
    }
}

impl Store {
    /// Removes only files that a cache wrote, since the user may have named a folder that holds others.
    fn shrink_to(&self, room: u64) {
        let mut entries = Vec::new();
        for file in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let Ok((used, size)) = file.metadata().and_then(|about| Ok((about.modified()?, about.len()))) else {
                continue;
            };
            let name = file.file_name().to_string_lossy().into_owned();
            if name.ends_with(ENTRY_EXTENSION) {
                entries.push((used, size, file.path()));
            } else if Temporary::destination_name(&name).is_some_and(|name| name.ends_with(ENTRY_EXTENSION))
                && used.elapsed().is_ok_and(|age| age > ABANDONED_AFTER)
            {
                let _ = fs::remove_file(file.path());
            }
        }
        entries.sort();
        let mut kept = 0;
        for (_, size, path) in entries.iter().rev() {
            kept += size;
            if kept > room {
                let _ = fs::remove_file(path);
            }
        }
    }
}

struct KeyHasher(blake3::Hasher);

impl Hasher for KeyHasher {
    fn write(&mut self, bytes: &[u8]) {
        disk::absorb(&mut self.0, bytes);
    }

    fn finish(&self) -> u64 {
        bytemuck::pod_read_unaligned(&self.0.finalize().as_bytes()[..8])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cache_of(folder: &Path, limit: u64, build: &str) -> Cache {
        Cache(Some(Store { folder: folder.to_owned(), limit, build: blake3::hash(build.as_bytes()) }))
    }

    fn value_for(cache: &Cache, key: &str, fresh: u32) -> u32 {
        cache.memo(&key, || Ok(fresh)).unwrap()
    }

    #[test]
    fn a_result_is_reused_for_the_same_key_and_build_only() {
        let folder = tempfile::tempdir().unwrap();
        let cache = cache_of(folder.path(), 1000, "one build");
        assert_eq!([value_for(&cache, "a", 1), value_for(&cache, "a", 2), value_for(&cache, "b", 3)], [1, 1, 3]);
        assert_eq!(value_for(&cache_of(folder.path(), 1000, "another build"), "a", 4), 4);
        assert_eq!(value_for(&Cache::disabled(), "a", 5), 5);
    }

    #[test]
    fn a_damaged_entry_is_computed_again() {
        let folder = tempfile::tempdir().unwrap();
        let cache = cache_of(folder.path(), 1000, "");
        let [slot, other] = ["a", "b"].map(|key| cache.slot(&key).unwrap());
        slot.write_value(&7u8);
        other.write_value(&8u8);
        let whole = fs::read(slot.path()).unwrap();
        let flipped = [&whole[..32], &[9]].concat();
        for damaged in [&[][..], &whole[..20], &whole[..32], &flipped, &fs::read(other.path()).unwrap()] {
            fs::write(slot.path(), damaged).unwrap();
            assert_eq!(slot.read_value::<u8>(), None);
        }
    }

    #[test]
    fn the_entry_used_longest_ago_makes_room_and_other_files_stay() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("notes.txt"), [0; 500]).unwrap();
        let cache = cache_of(folder.path(), 300, "");
        let slots = ["a", "b", "c", "too large"].map(|key| cache.slot(&key).unwrap());
        for (slot, second) in slots[..2].iter().zip(1..) {
            slot.write(&[vec![0; 100].into()]);
            let file = File::options().write(true).open(slot.path()).unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(second)).unwrap();
        }
        slots[0].read().unwrap();
        slots[2].write(&[vec![0; 100].into()]);
        slots[3].write(&[vec![0; 300].into()]);
        assert_eq!(slots.map(|slot| slot.read().is_some()), [true, false, true, false]);
        assert!(folder.path().join("notes.txt").exists());
    }
}
