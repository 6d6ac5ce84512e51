//! Which file a path means, whatever links and `..` it goes through, and whether or not it exists yet.

use std::fs;
use std::path::{Component, Path, PathBuf};

use crate::error::{InFile, Result, bail};

/// Equal for two paths to one file.
#[derive(Debug, PartialEq)]
pub enum Identity {
    Inode(u64, u64),
    Path(PathBuf),
}

impl Identity {
    /// Fails where `path` could not be an output: a folder, a device or a circle of links.
    pub fn of(path: &Path) -> Result<Self> {
        let resolved = resolve(path)?;
        #[cfg(unix)]
        if let Ok(about) = fs::metadata(&resolved) {
            use std::os::unix::fs::MetadataExt;
            return Ok(Self::Inode(about.dev(), about.ino()));
        }
        Ok(Self::Path(resolved))
    }
}

/// The absolute path, free of links, of the ordinary file that writing to `path` would fill.
pub(super) fn resolve(path: &Path) -> Result<PathBuf> {
    let resolved = follow(&std::path::absolute(path).in_file(path)?, &mut 40).in_file(path)?;
    match fs::metadata(path).or_else(|_| fs::metadata(&resolved)) {
        Ok(about) if about.is_dir() => bail!("{} is a folder, not a file", path.display()),
        Ok(about) if !about.is_file() => bail!("{} is not an ordinary file", path.display()),
        Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => Err(cause).in_file(path),
        _ => Ok(resolved),
    }
}

fn follow(path: &Path, links_left: &mut u32) -> Result<PathBuf> {
    if let Ok(existing) = fs::canonicalize(path) {
        return Ok(existing);
    }
    let (Some(parent), Some(last)) = (path.parent(), path.components().next_back()) else { return Ok(path.to_owned()) };
    let folder = follow(parent, links_left)?;
    if last == Component::ParentDir {
        return Ok(folder.parent().unwrap_or(&folder).to_owned());
    }
    let joined = folder.join(last);
    match fs::read_link(&joined) {
        Ok(_) if *links_left == 0 => bail!("its links go in a circle"),
        Ok(target) => {
            *links_left -= 1;
            follow(&folder.join(target), links_left)
        }
        Err(_) => Ok(joined),
    }
}

/// The names in the folder that holds `path`.
pub(super) fn names_beside(path: &Path) -> impl Iterator<Item = String> + use<> {
    let files = path.parent().and_then(|folder| fs::read_dir(folder).ok()).into_iter().flatten();
    files.filter_map(|file| file.ok()?.file_name().into_string().ok())
}
