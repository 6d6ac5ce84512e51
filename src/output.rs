//! Writes results so that no fault leaves a half-written file, or a network without its weights.

mod place;
mod transaction;

use std::path::{Path, PathBuf};

use crate::cache::disk;
use crate::error::Result;
use crate::format::{self, Encoded};
use crate::ir::Network;
pub use place::Identity;
pub use transaction::Transaction;

const SIDE_EXTENSION: &str = ".data";
const SIDE_HASH_DIGITS: usize = 16;

/// A network as the bytes of its files.
pub struct NetworkFiles {
    pub encoded: Encoded,
    /// It holds a hash of the side file, so new weights never replace those that the earlier network reads.
    pub side_name: String,
    /// The BLAKE3 hash of the file. With a side file, it covers that too, and leaves out its name.
    pub hash: String,
}

impl NetworkFiles {
    /// `path` matters only to a network that needs a side file.
    pub fn encode(network: &Network, path: &Path) -> Result<Self> {
        let encoded = format::encode(network, "")?;
        let hash =
            disk::hash_chunks(&[&encoded.main[..], encoded.side.as_deref().unwrap_or_default()].concat()).to_string();
        let Some(side) = &encoded.side else { return Ok(Self { encoded, side_name: String::new(), hash }) };
        let main_name = place::resolve(path)?.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let side_name =
            format!("{main_name}.{}{SIDE_EXTENSION}", &disk::hash_chunks(side).to_hex()[..SIDE_HASH_DIGITS]);
        drop(encoded);
        Ok(Self { encoded: format::encode(network, &side_name)?, side_name, hash })
    }

    /// Whether the network at `path`, with its side file, is this one.
    pub fn is_at(&self, path: &Path) -> bool {
        let side_is_there = |side: &Vec<_>| {
            place::resolve(path).is_ok_and(|main| transaction::holds(&main.with_file_name(&self.side_name), side))
        };
        transaction::holds(path, &self.encoded.main) && self.encoded.side.iter().all(side_is_there)
    }

    pub fn size(&self) -> u64 {
        disk::size(&self.encoded.main) + self.encoded.side.as_deref().map_or(0, disk::size)
    }

    /// Returns whether the network at `path` changes. Its earlier side files go, unless they are among `inputs`.
    pub fn stage(&self, transaction: &mut Transaction, path: &Path, inputs: &[PathBuf]) -> Result<bool> {
        let main = place::resolve(path)?;
        if let Some(side) = &self.encoded.side {
            transaction.stage(&main.with_file_name(&self.side_name), side)?;
        }
        let main_name = main.file_name().unwrap_or_default().to_string_lossy();
        let is_input = |side: &PathBuf| inputs.iter().any(|input| Identity::of(input).ok() == Identity::of(side).ok());
        let earlier =
            place::names_beside(&main).filter(|name| is_side_file(&main_name, name) && *name != self.side_name);
        transaction.remove_afterwards(earlier.map(|name| main.with_file_name(name)).filter(|side| !is_input(side)));
        transaction.stage(path, &self.encoded.main)
    }
}

fn is_side_file(main_name: &str, name: &str) -> bool {
    let hash = name.strip_prefix(main_name).and_then(|rest| rest.strip_prefix('.')?.strip_suffix(SIDE_EXTENSION));
    hash.is_some_and(|hash| hash.len() == SIDE_HASH_DIGITS && hash.bytes().all(|digit| digit.is_ascii_hexdigit()))
}

/// Writes a network, and its side file if it needs one, in place of whatever is at `path`.
pub fn save(network: &Network, path: &Path) -> Result<()> {
    let files = NetworkFiles::encode(network, path)?;
    let mut transaction = Transaction::begin(&[path])?;
    files.stage(&mut transaction, path, &[])?;
    transaction.commit()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_side_file_goes_only_after_the_network_that_reads_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("m.onnx");
        let side = |digit: &str| folder.path().join(format!("m.onnx.{}.data", digit.repeat(SIDE_HASH_DIGITS)));
        let (earlier, input, new, unrelated) = (side("a"), side("b"), side("c"), folder.path().join("m.onnx.data"));
        [&path, &earlier, &input, &unrelated].iter().for_each(|file| fs::write(file, "earlier").unwrap());

        let encoded = Encoded { main: vec!["graph".into()], side: Some(vec!["weights".into()]) };
        let files = NetworkFiles {
            encoded,
            side_name: new.file_name().unwrap().to_str().unwrap().to_owned(),
            hash: String::new(),
        };
        let mut transaction = Transaction::begin(&[&path]).unwrap();
        files.stage(&mut transaction, &path, std::slice::from_ref(&input)).unwrap();
        assert!(earlier.exists() && !new.exists());
        transaction.commit().unwrap();

        assert_eq!([&path, &new].map(|file| fs::read_to_string(file).unwrap()), ["graph", "weights"]);
        assert_eq!([earlier, input, unrelated].map(|file| file.exists()), [false, true, true]);
    }
}
