//! Blanks: keys of a table of samples whose value is `"?"`. `init` leaves them for what only the user can know.

use itertools::Itertools;

use crate::error::{Error, Result};

/// The value of a blank.
pub const BLANK: &str = "?";

/// The usual ways to scale pixels, a line each.
pub const PIXEL_SCALES: &str = "\
The input is (pixel / divide - mean) / std, as in the network's training. Common choices:
  0 to 255   divide = 1     mean = 0     std = 1
  0 to 1     divide = 255   mean = 0     std = 1
  -1 to 1    divide = 255   mean = 0.5   std = 0.5
  ImageNet   divide = 255   mean = [0.485, 0.456, 0.406]   std = [0.229, 0.224, 0.225]";

/// What to write for a key. `None` for a key that cannot be a blank.
pub fn hint(key: &str) -> Option<&'static str> {
    Some(match key {
        "images" => "a folder, or a glob such as \"photos/*.jpg\"",
        "arrays" => "a .npy or .npz file of prepared inputs; the first axis counts samples",
        "text" => "a .txt file of one sample a line; or .csv, .tsv or .jsonl with `column`",
        "tokenizer" => "the path of the network's Hugging Face tokenizer.json",
        "audio" => "a folder of WAV or FLAC files",
        "preprocessor" => "the path of the network's Hugging Face preprocessor_config.json",
        "sample-rate" => "the rate that the network was trained on, such as 16000",
        "encoder" => "the path of the float encoder",
        "prompt" => "the ids of the tokens that decoding starts from, such as [0]",
        "resize" => "[height, width], or one number for the shorter side",
        "channel-order" => "\"rgb\", or \"bgr\" if training kept OpenCV's order",
        "divide" => "a number",
        "mean" | "std" => "a number, or one for each channel",
        _ => return None,
    })
}

/// Fails at the first of a table's blanks.
pub(super) fn refuse(blanks: &[String], table: &str) -> Result<()> {
    let Some((key, others)) = blanks.split_first() else { return Ok(()) };
    let mut help = format!("replace \"{BLANK}\" with {}", hint(key).unwrap_or("a value"));
    if matches!(key.as_str(), "divide" | "mean" | "std") {
        help += &format!("\n{PIXEL_SCALES}");
    }
    if !others.is_empty() {
        help += &format!("\nAlso to fill in: `{}`", others.iter().join("`, `"));
    }
    Err(Error::new(format!("`{key}` is not filled in yet")).with_help(help).at_key(format!("{table}.{key}")))
}
