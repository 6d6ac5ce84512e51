//! Tensor files without a type or a shape: numbers as text, or raw bytes. The input supplies what they lack.

use std::path::Path;

use itertools::Itertools;

use super::entry::{Input, element_count};
use super::files::{MAX_FILE_BYTES, at_line, has_extension, read_bytes, read_text};
use super::table::excerpt;
use crate::error::{Error, Result};
use crate::tensor::Tensor;

const USE_NUMPY: &str = "save the samples as .npy or .npz files, and name them with `arrays`";

/// The content tells text from raw bytes, since people end the names of both in `.raw`.
pub fn read(path: &Path, input: &Input) -> Result<Tensor> {
    if !has_extension(path, &["txt"]) {
        let bytes = read_bytes(path, MAX_FILE_BYTES)?;
        let is_of_number = |byte: u8| byte.is_ascii_graphic() || byte.is_ascii_whitespace();
        if !encoding_rs::UTF_8.decode(&bytes).0.bytes().all(is_of_number) {
            return from_raw(bytes, input).map_err(|error| error.within(path.display()));
        }
        // A dull image's bytes may all be characters.
        return from_text(path, input).or_else(|error| match input.dtype.bits() {
            Some(8) => from_raw(bytes, input).map_err(|_| error),
            _ => Err(error),
        });
    }
    from_text(path, input)
}

fn from_text(path: &Path, input: &Input) -> Result<Tensor> {
    let text = read_text(path, MAX_FILE_BYTES)?;
    // Parsed in the input's own width, so that floats are rounded once and large integers stay exact.
    let values = if input.dtype.is_float() {
        Tensor::vector(numbers::<f32>(path, &text)?)
    } else {
        Tensor::vector(numbers::<f64>(path, &text)?)
    };
    let shape = shape_for(input, values.count()).map_err(|error| error.within(path.display()))?;
    Ok(values.reshaped(shape))
}

/// An open batch is 1, or else elements of a wider type would pass for more samples.
fn from_raw(bytes: Vec<u8>, input: &Input) -> Result<Tensor> {
    let width = input.dtype.bits().unwrap_or(8).div_ceil(8);
    let shape = shape_with_room(input, bytes.len() / width)?;
    let has_open_batch = shape.len() > 1 && input.size(0).is_none();
    let shape = if has_open_batch { [&[1], &shape[1..]].concat() } else { shape };
    let needed = element_count(&shape)? * width;
    if bytes.len() != needed {
        let (name, wanted, found) = (&input.name, input.described(), bytes.len());
        return Err(Error::new(format!("it has {found} bytes, but input `{name}` takes {needed}, as {wanted}"))
            .with_help(format!("a raw file holds one sample in the input's own type; or {USE_NUMPY}")));
    }
    Tensor::from_bytes(input.dtype, shape, bytes.into())
}

fn numbers<T: std::str::FromStr>(path: &Path, text: &str) -> Result<Vec<T>> {
    let mut values = Vec::new();
    for (words, line) in text.lines().zip(1..) {
        for word in words.split_whitespace() {
            values.push(word.parse().map_err(|_| {
                Error::new(format!("{}: {} is not a number", at_line(path, line), excerpt(word)))
                    .with_help("separate numbers by spaces or line breaks, and write decimals with a point")
            })?);
        }
    }
    Ok(values)
}

/// The input's shape with room for about `count` values. An open batch is 1 unless it is the only open axis.
fn shape_with_room(input: &Input, count: usize) -> Result<Vec<usize>> {
    let unknowable = || {
        Error::new(format!("a tensor file has no shape, and input `{}` leaves it open", input.name))
            .with_help(USE_NUMPY)
    };
    let rank = input.rank().ok_or_else(unknowable)?;
    let mut shape = (0..rank).map(|axis| input.size(axis).unwrap_or(1)).collect_vec();
    let fixed_count = element_count(&shape)?;
    match (0..rank).filter(|&axis| input.size(axis).is_none()).collect_vec()[..] {
        [] => {}
        [axis] | [0, axis] => shape[axis] = (count / fixed_count.max(1)).max(1),
        _ => return Err(unknowable()),
    }
    Ok(shape)
}

fn shape_for(input: &Input, count: usize) -> Result<Vec<usize>> {
    let shape = shape_with_room(input, count)?;
    let needed = element_count(&shape)?;
    if needed != count {
        let (name, wanted) = (&input.name, input.described());
        return Err(Error::new(format!("it has {count} numbers, but input `{name}` takes {needed}, as {wanted}")));
    }
    Ok(shape)
}
