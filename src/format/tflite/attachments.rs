//! The zip archive of label lists and vocabularies that metadata tools append to a network.

use std::io::Cursor;

use zip::result::{ZipError, ZipResult};
use zip::{ZipArchive, ZipWriter};

use crate::error::{Error, Result};

/// The archive at the end of `bytes`, if any, rewritten to start at byte `start` of a file.
pub fn moved(bytes: &[u8], start: usize) -> Result<Vec<u8>> {
    let end_record = bytes.last_chunk::<22>();
    if !end_record.is_some_and(|record| record.starts_with(b"PK\x05\x06")) {
        return Ok(Vec::new());
    }
    let copy = || -> ZipResult<Vec<u8>> {
        let mut file = Cursor::new(Vec::new());
        file.set_position(start as u64);
        let mut writer = ZipWriter::new(file);
        let mut archive = ZipArchive::new(Cursor::new(bytes))?;
        if archive.has_overlapping_files()? {
            return Err(ZipError::UnsupportedArchive("they overlap"));
        }
        for index in 0..archive.len() {
            writer.raw_copy_file(archive.by_index_raw(index)?)?;
        }
        Ok(writer.finish()?.into_inner().split_off(start))
    };
    copy().map_err(|cause| Error::new(cause).within("the attached files"))
}
