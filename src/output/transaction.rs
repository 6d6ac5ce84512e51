//! Replaces several files as nearly at once as a file system allows.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;

use super::place::{names_beside, resolve};
use crate::cache::disk::{self, Temporary};
use crate::error::{Error, Result};

/// Files written in full and synced under temporary names. Dropping it leaves the destinations as they were.
pub struct Transaction {
    staged: Vec<(Temporary, PathBuf)>,
    obsolete: Vec<PathBuf>,
    _locks: Vec<Lock>,
}

impl Transaction {
    /// Makes the destinations' folders and waits until no other process is writing to them.
    pub fn begin(destinations: &[&Path]) -> Result<Self> {
        let mut resolved = destinations.iter().map(|path| resolve(path)).collect::<Result<Vec<_>>>()?;
        // Every process takes the locks in the same order, which prevents deadlock.
        resolved.sort();
        resolved.dedup();
        let mut locks = Vec::new();
        for destination in &resolved {
            destination.parent().map_or(Ok(()), fs::create_dir_all).map_err(|cause| unwritten(destination, &cause))?;
            // On a file system without locks, the renames still keep each file whole.
            if let Ok(lock) = Lock::wait_for(destination) {
                locks.push(lock);
                remove_leftovers(destination);
            }
        }
        Ok(Self { staged: Vec::new(), obsolete: Vec::new(), _locks: locks })
    }

    /// Prepares a file's new content. Returns false, and does nothing, if the file has that content already.
    pub fn stage(&mut self, path: &Path, chunks: &[Bytes]) -> Result<bool> {
        let destination = resolve(path)?;
        if holds(&destination, chunks) {
            return Ok(false);
        }
        let write = || {
            let (temporary, file) = Temporary::beside(&destination, chunks)?;
            if let Ok(earlier) = fs::metadata(&destination) {
                // Some file systems have no permissions to set.
                let _ = file.set_permissions(earlier.permissions());
            }
            file.sync_all().map(|()| temporary)
        };
        let temporary = write().map_err(|cause| unwritten(path, &cause).with_help("no earlier output was changed"))?;
        self.staged.push((temporary, destination));
        Ok(true)
    }

    pub(super) fn remove_afterwards(&mut self, paths: impl IntoIterator<Item = PathBuf>) {
        self.obsolete.extend(paths);
    }

    /// Renames the staged files to their destinations, in the order of staging. If one fails, all stay as they were.
    pub fn commit(self) -> Result<()> {
        disk::rename_together(&self.staged).map_err(|(path, cause)| unwritten(path, &cause))?;
        if !self.obsolete.is_empty() {
            // After a crash the earlier files could come back without their side files, unless the renames reach
            // the disk first. Errors are ignored because Windows cannot sync a folder.
            for folder in self.staged.iter().filter_map(|(_, path)| path.parent()) {
                let _ = File::open(folder).and_then(|folder| folder.sync_all());
            }
        }
        for path in &self.obsolete {
            let _ = fs::remove_file(path);
        }
        Ok(())
    }
}

fn unwritten(path: &Path, cause: &io::Error) -> Error {
    Error::new(format!("cannot write {}: {cause}", path.display()))
}

pub(super) fn holds(path: &Path, chunks: &[Bytes]) -> bool {
    disk::map(path).is_ok_and(|content| {
        chunks.iter().try_fold(&content[..], |rest, chunk| rest.strip_prefix(&chunk[..])).is_some_and(<[u8]>::is_empty)
    })
}

/// Removes what a killed run had staged for `destination` or its side file.
fn remove_leftovers(destination: &Path) {
    let own = destination.file_name().unwrap_or_default().to_string_lossy();
    for name in names_beside(destination) {
        if Temporary::destination_name(&name).is_some_and(|meant| meant == own || super::is_side_file(&own, meant)) {
            let _ = fs::remove_file(destination.with_file_name(name));
        }
    }
}

/// An exclusive lock on one destination. The system releases it if the process is killed.
struct Lock {
    name: Temporary,
    file: File,
}

impl Lock {
    /// A removed lock file gets this length, which tells a process that had already opened it to try again.
    const RETIRED: u64 = 4093;

    fn wait_for(destination: &Path) -> io::Result<Self> {
        let name = destination.file_name().unwrap_or_default().to_string_lossy();
        let path = destination.with_file_name(format!(".{name}.lock"));
        let attempt = || {
            let file = File::options().create(true).truncate(false).write(true).open(&path)?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => Err(io::ErrorKind::WouldBlock.into()),
                Ok(()) if file.metadata()?.len() == Self::RETIRED => Err(io::ErrorKind::WouldBlock.into()),
                Ok(()) => Ok(file),
                Err(TryLockError::Error(cause)) => fs::remove_file(&path).and(Err(cause)),
            }
        };
        loop {
            match Temporary::make(&path, attempt) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => std::thread::sleep(Duration::from_millis(5)),
                taken => return taken.map(|(name, file)| Self { name, file }),
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if self.name.remove() {
            let _ = self.file.set_len(Self::RETIRED);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listing(folder: &Path) -> Vec<String> {
        let mut names: Vec<_> = names_beside(&folder.join("any")).collect();
        names.sort();
        names
    }

    #[test]
    fn nothing_changes_before_the_commit() {
        let folder = tempfile::tempdir().unwrap();
        let [a, b] = ["a", "b"].map(|name| folder.path().join(name));
        fs::write(&a, "earlier").unwrap();
        let mut transaction = Transaction::begin(&[&a, &b]).unwrap();
        assert!(!transaction.stage(&a, &["ear".into(), "lier".into()]).unwrap());
        assert!(transaction.stage(&a, &["ear".into()]).unwrap() && transaction.stage(&b, &["new".into()]).unwrap());
        drop(transaction);
        assert_eq!((listing(folder.path()), fs::read_to_string(&a).unwrap()), (vec!["a".to_owned()], "earlier".into()));
    }

    #[test]
    fn a_failed_rename_undoes_the_earlier_ones() {
        let folder = tempfile::tempdir().unwrap();
        let paths = ["replaced", "new", "blocked"].map(|name| folder.path().join(name));
        fs::write(&paths[0], "earlier").unwrap();
        let mut transaction = Transaction::begin(&paths.each_ref().map(PathBuf::as_path)).unwrap();
        for path in &paths {
            assert!(transaction.stage(path, &["later".into()]).unwrap());
        }
        // A file cannot be renamed over a folder.
        fs::create_dir(&paths[2]).unwrap();
        let error = transaction.commit().unwrap_err().to_string();
        assert!(error.starts_with("cannot write") && error.contains("blocked"), "{error}");
        assert_eq!(fs::read_to_string(&paths[0]).unwrap(), "earlier");
        assert_eq!(listing(folder.path()), ["blocked", "replaced"]);
    }

    #[test]
    fn a_commit_leaves_no_backup() {
        let folder = tempfile::tempdir().unwrap();
        let [a, b] = ["a", "b"].map(|name| folder.path().join(name));
        fs::write(&a, "earlier").unwrap();
        let mut transaction = Transaction::begin(&[&a, &b]).unwrap();
        assert!(transaction.stage(&a, &["later".into()]).unwrap() && transaction.stage(&b, &["new".into()]).unwrap());
        transaction.commit().unwrap();
        assert_eq!(fs::read_to_string(&a).unwrap(), "later");
        assert_eq!(listing(folder.path()), ["a", "b"]);
    }

    #[test]
    fn transactions_on_the_same_files_take_turns() {
        let folder = tempfile::tempdir().unwrap();
        let counter = folder.path().join("counter");
        let increment = || {
            let mut transaction = Transaction::begin(&[&counter]).unwrap();
            let count = fs::read_to_string(&counter).map_or(0, |text| text.parse::<u32>().unwrap());
            transaction.stage(&counter, &[(count + 1).to_string().into()]).unwrap();
            transaction.commit().unwrap();
        };
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| (0..10).for_each(|_| increment())))));
        assert_eq!(fs::read_to_string(&counter).unwrap(), "40");
        assert_eq!(listing(folder.path()), ["counter"]);
    }
}
