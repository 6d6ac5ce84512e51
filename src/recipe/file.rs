//! A recipe as a file: a line with its format, a checksum, and the deflated content in postcard's encoding.
//!
//! The order of fields and variants in every type that a recipe holds is part of the format.

use std::io::{Read, Write};

use flate2::Compression;
use flate2::read::DeflateDecoder;
use flate2::write::DeflateEncoder;
use serde::{Deserialize, Serialize};

use super::Recipe;
use crate::error::{Error, Result};
use crate::passes::FoldedConstants;
use crate::record::Input;

const HEADER: &str = "quantline recipe ";
const VERSION: u32 = 1;
/// Ends the first line. The zero byte makes git leave line ends alone.
const LINE_END: &[u8] = b"\n\0";
/// What a recipe may hold besides a byte or two for each byte of the float network.
const SLACK_BYTES: u64 = 16 << 20;

/// A recipe, with what it was made from and what it makes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RecipeFile {
    pub inputs: Vec<Input>,
    /// As the snapshot lists them.
    pub settings: Vec<(String, String)>,
    /// The keys of the tables of samples, but for their paths.
    pub sources: Vec<(String, String)>,
    /// The BLAKE3 hash of the quantized network.
    pub network_hash: String,
    pub folded: FoldedConstants,
    pub recipe: Recipe,
}

/// The format's version, and what follows the first line.
fn split(content: &[u8]) -> Option<(u32, &[u8])> {
    let rest = content.strip_prefix(HEADER.as_bytes())?;
    let (digits, rest) = rest.split_at(rest.iter().take_while(|byte| byte.is_ascii_digit()).count());
    Some((str::from_utf8(digits).ok()?.parse().ok()?, rest))
}

/// Fails on a recipe of a later format, which this program must neither judge nor overwrite.
pub fn refuse_newer(content: &[u8], file: &str) -> Result<()> {
    match split(content) {
        Some((version, _)) if version > VERSION => Err(Error::new(format!(
            "{file} is a recipe of format {version}, and this quantline reads formats up to {VERSION}"
        ))
        .with_help("install a newer quantline, or delete the recipe and run the pipeline again")),
        _ => Ok(()),
    }
}

pub(super) fn deflate(bytes: &[u8], level: Compression) -> Vec<u8> {
    let mut encoder = DeflateEncoder::new(Vec::new(), level);
    encoder.write_all(bytes).and_then(|()| encoder.finish()).expect("a vector takes any bytes")
}

/// At most the first `limit` bytes.
pub(super) fn inflate(deflated: &[u8], limit: u64) -> std::io::Result<Vec<u8>> {
    let mut inflated = Vec::new();
    DeflateDecoder::new(deflated).take(limit).read_to_end(&mut inflated).map(|_| inflated)
}

impl RecipeFile {
    pub fn encode(&self) -> Vec<u8> {
        Self::wrap(&self.content())
    }

    /// What the file holds before it is deflated. Equal recipes have equal content.
    pub fn content(&self) -> Vec<u8> {
        postcard::to_vec(self).expect("a recipe is plain data")
    }

    /// The file around some encoded content.
    pub fn wrap(content: &[u8]) -> Vec<u8> {
        let deflated = deflate(content, Compression::default());
        [format!("{HEADER}{VERSION}").as_bytes(), LINE_END, blake3::hash(&deflated).as_bytes(), &deflated].concat()
    }

    /// `file` names the content in messages. `float_bytes` is the size of the float network, which bounds the recipe's.
    pub fn decode(content: &[u8], file: &str, float_bytes: u64) -> Result<Self> {
        refuse_newer(content, file)?;
        let damaged = |cause: &str| {
            Error::new(format!("the recipe {file} is damaged: {cause}"))
                .with_help("restore it, or write it anew with `quantline run`")
        };
        let Some((VERSION, rest)) = split(content) else {
            let is_pointer = content.starts_with(b"version https://git-lfs");
            return Err(damaged(if is_pointer {
                "it is a Git LFS pointer, so fetch it with `git lfs pull`"
            } else {
                "it does not begin as a recipe does"
            }));
        };
        let (checksum, deflated) =
            rest.strip_prefix(LINE_END).and_then(|rest| rest.split_at_checked(blake3::OUT_LEN)).unwrap_or_default();
        if blake3::hash(deflated).as_bytes() != checksum {
            return Err(damaged("its checksum does not match"));
        }
        let limit = float_bytes.saturating_mul(2).saturating_add(SLACK_BYTES);
        let inflated = inflate(deflated, limit).map_err(|cause| damaged(&cause.to_string()))?;
        postcard::from_bytes_exact(&inflated).map_err(|_| damaged("its content is cut short, too large or malformed"))
    }
}
