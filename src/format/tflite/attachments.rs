//! The zip archive of label lists and vocabularies that metadata tools append to a network.

use std::io::Cursor;

use zip::result::{ZipError, ZipResult};
use zip::{ZipArchive, ZipWriter};

use crate::error::{Error, Result};

/// The archive at the end of `bytes`, if any, rewritten to start at byte `start` of a file.
pub fn moved(bytes: &[u8], start: usize) -> Result<Vec<u8>> {
    if !ends_in_archive(bytes) {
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

/// An archive ends with a record of 22 bytes, whose last two give the length of a comment after it.
fn ends_in_archive(bytes: &[u8]) -> bool {
    let mut records = bytes.windows(22).rev().zip(0..=u16::MAX);
    records.any(|(record, after)| record.starts_with(b"PK\x05\x06") && record.ends_with(&after.to_le_bytes()))
}
