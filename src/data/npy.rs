//! NumPy's `.npy` and `.npz` files, as arrays whose rows can be read one by one.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use itertools::Itertools;
use npyz::{Endianness, NpyHeader, Order, TypeChar};
use zip::{CompressionMethod, ZipArchive};

use super::entry::element_count;
use super::files::{self, refuse_lfs_pointer};
use super::store::{Region, Spool};
use crate::error::{Error, InFile, Result, bail};
use crate::tensor::{DType, Tensor};

const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own limit.
const MAX_HEADER_BYTES: usize = 10_000;
/// How much of an array in Fortran order is reordered at a time.
const BLOCK_BYTES: usize = 32 << 20;

/// A file of arrays. A `.npy` file has one, with an empty name.
pub struct ArrayFile {
    pub path: PathBuf,
    pub names: Vec<String>,
    /// For a `.npz` file: the archive, and where each name is in it.
    archive: Option<(ZipArchive<BufReader<File>>, Vec<usize>)>,
    /// The arrays themselves, where there is no file.
    given: Vec<Array>,
}

#[derive(Clone)]
struct Header {
    dtype: DType,
    shape: Vec<usize>,
    is_big_endian: bool,
    is_fortran: bool,
    /// Its own length in bytes.
    length: u64,
}

/// An array on disk whose rows, the slices along its first axis, are each in one piece.
#[derive(Clone)]
pub struct Array {
    header: Header,
    data: Region,
}

impl ArrayFile {
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = files::open(path)?;
        let mut start = Vec::new();
        (&mut file).take(32).read_to_end(&mut start).in_file(path)?;
        refuse_lfs_pointer(path, &start)?;
        if start.starts_with(MAGIC) {
            return Ok(Self { path: path.to_owned(), names: vec![String::new()], archive: None, given: Vec::new() });
        }
        let not_numpy = |what: &str| {
            Error::new(format!("{} is {what}", path.display()))
                .with_help("save arrays with `numpy.save` or `numpy.savez`")
        };
        match start[..] {
            [b'P', b'K', ..] => file.rewind().in_file(path)?,
            [0x80, ..] => return Err(not_numpy("a Python pickle, which is never loaded")),
            [] => return Err(not_numpy("empty")),
            _ => return Err(not_numpy("neither a .npy nor a .npz file")),
        }
        let archive = ZipArchive::new(BufReader::new(file));
        let archive =
            archive.map_err(|cause| format!("the archive is cut short or damaged ({cause})")).in_file(path)?;
        let members = archive.file_names().enumerate();
        let (indices, names): (Vec<_>, Vec<_>) =
            members.filter_map(|(index, name)| Some((index, name.ok()?.strip_suffix(".npy")?.to_owned()))).unzip();
        if names.is_empty() {
            return Err(not_numpy("an archive without NumPy arrays"));
        }
        Ok(Self { path: path.to_owned(), names, archive: Some((archive, indices)), given: Vec::new() })
    }

    /// `path` only names them in messages.
    pub fn of_arrays(path: PathBuf, arrays: Vec<(String, Array)>) -> Self {
        let (names, given) = arrays.into_iter().unzip();
        Self { path, names, archive: None, given }
    }

    /// Names one of the arrays in messages.
    pub fn title(&self, index: usize) -> String {
        match &*self.names[index] {
            "" => self.path.display().to_string(),
            name => format!("{}, array `{name}`", self.path.display()),
        }
    }

    /// The array of `self.names[index]`.
    pub fn array(&mut self, index: usize, spool: &Arc<Spool>) -> Result<Array> {
        let array = self.locate(index, spool).and_then(|array| array.with_whole_rows(spool).map_err(Error::new));
        array.map_err(|error| error.within(self.title(index)))
    }

    fn locate(&mut self, index: usize, spool: &Arc<Spool>) -> Result<Array> {
        if let Some(array) = self.given.get(index) {
            return Ok(array.clone());
        }
        let Some((archive, indices)) = &mut self.archive else {
            let mut file = files::open(&self.path)?;
            let size = file.metadata().map_err(Error::new)?.len();
            let header = Header::read(&mut file, size)?;
            return Ok(Array { data: Region::of_file(self.path.clone(), header.length), header });
        };
        let mut member = archive.by_index(indices[index]).map_err(Error::new)?;
        let size = member.size();
        let header = Header::read(&mut member, size)?;
        let size = size - header.length;
        let in_place = member.data_start().filter(|_| member.compression() == CompressionMethod::Stored);
        let data = match in_place {
            Some(start) => Region::of_file(self.path.clone(), start + header.length),
            None => Region::reserve(spool, size).map_err(Error::new)?,
        };
        // A stored member is read through as well, because the archive's checksum is tested at its end.
        let (mut block, mut done) = (Vec::new(), 0);
        let damaged = |cause| Error::new(format!("the archive is damaged ({cause})"));
        while done <= size && (&mut member).take(1 << 20).read_to_end(&mut block).map_err(damaged)? > 0 {
            if in_place.is_none() {
                data.write(done, &block[..block.len().min((size - done) as usize)]).map_err(Error::new)?;
            }
            done += block.len() as u64;
            block.clear();
        }
        if done != size {
            bail!("the archive is damaged: the array is not of the size that it states");
        }
        Ok(Array { header, data })
    }
}

impl Header {
    /// Reads the header of a `.npy` file of `size` bytes, and checks that its data is all there.
    fn read(reader: &mut impl Read, size: u64) -> Result<Self> {
        let bytes = header_bytes(reader)?;
        let parsed = NpyHeader::from_reader(&bytes[..]).map_err(|_| Error::new("the header is damaged"))?;
        if parsed.uses_pickled_array() {
            return Err(Error::new("it holds pickled Python objects, which are never loaded")
                .with_help("save arrays of numbers; samples that differ in shape go into separate files"));
        }
        let npyz::DType::Plain(element) = parsed.dtype() else { bail!("it holds records, not numbers") };
        let dtype = match (element.type_char(), element.size_field()) {
            (TypeChar::Bool, 1) => DType::Bool,
            (TypeChar::Float, 2) => DType::F16,
            (TypeChar::Float, 4) => DType::F32,
            (TypeChar::Float, 8) => DType::F64,
            (TypeChar::Int, 1) => DType::I8,
            (TypeChar::Int, 2) => DType::I16,
            (TypeChar::Int, 4) => DType::I32,
            (TypeChar::Int, 8) => DType::I64,
            (TypeChar::Uint, 1) => DType::U8,
            (TypeChar::Uint, 2) => DType::U16,
            (TypeChar::Uint, 4) => DType::U32,
            (TypeChar::Uint, 8) => DType::U64,
            _ => bail!("its type `{element}` is not an integer, a float of up to 64 bits or a bool"),
        };
        let length = bytes.len() as u64;
        let needed = parsed.len().saturating_mul(element.size_field()).saturating_add(length);
        if size < needed {
            bail!("it is cut short: {dtype}{:?} needs {needed} bytes, and it has {size}", parsed.shape());
        }
        if size > needed {
            return Err(Error::new(format!("it has {} more bytes after its array", size - needed))
                .with_help("save one array in each .npy file"));
        }
        let shape = parsed.shape().iter().map(|&size| size as usize).collect();
        let (is_big_endian, is_fortran) = (element.endianness() == Endianness::Big, parsed.order() == Order::Fortran);
        Ok(Self { dtype, shape, is_big_endian, is_fortran, length })
    }
}

/// The whole header, if it is small and flat enough for a parser that recurses and multiplies unchecked.
fn header_bytes(reader: &mut impl Read) -> Result<Vec<u8>> {
    let mut bytes = vec![0; 12];
    let cut_short = |_| Error::new("it is cut short or damaged in its header");
    reader.read_exact(&mut bytes).map_err(cut_short)?;
    let (text_start, text_length) = match bytes[MAGIC.len()..] {
        [1, _, low, high, ..] => (10, usize::from(u16::from_le_bytes([low, high]))),
        [_, _, a, b, c, d] => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        _ => (12, 0),
    };
    if !(2..=MAX_HEADER_BYTES).contains(&text_length) {
        bail!("the header is damaged, or over the limit of {MAX_HEADER_BYTES} bytes");
    }
    bytes.resize(text_start + text_length, 0);
    reader.read_exact(&mut bytes[12..]).map_err(cut_short)?;
    let text = String::from_utf8_lossy(&bytes[text_start..]);
    if text.matches(['(', '[', '{']).count() > 2 {
        bail!("it holds records, not numbers");
    }
    let mut numbers = text.split(|found: char| !found.is_ascii_digit()).filter(|digits| !digits.is_empty());
    if numbers.try_fold(1u64, |product, digits| product.checked_mul(digits.parse::<u64>().ok()?.max(1))).is_none() {
        bail!("its shape has too many elements");
    }
    Ok(bytes)
}

impl Array {
    pub fn spooled(tensor: &Tensor, spool: &Arc<Spool>) -> Result<Self> {
        let data = Region::reserve(spool, tensor.bytes().len() as u64).map_err(Error::caused_by)?;
        data.write(0, tensor.bytes()).map_err(Error::caused_by)?;
        let (dtype, shape) = (tensor.dtype(), tensor.shape().to_vec());
        Ok(Self { header: Header { dtype, shape, is_big_endian: false, is_fortran: false, length: 0 }, data })
    }

    pub fn shape(&self) -> &[usize] {
        &self.header.shape
    }

    fn width(&self) -> usize {
        self.header.dtype.bits().unwrap_or(8) / 8
    }

    fn row_shape(&self) -> &[usize] {
        self.shape().get(1..).unwrap_or_default()
    }

    /// Fortran order interleaves the rows, so they are copied apart. Each keeps that order inside.
    fn with_whole_rows(self, spool: &Arc<Spool>) -> io::Result<Self> {
        let (rows, width) = (self.shape().first().copied().unwrap_or(1), self.width());
        let elements = element_count(self.row_shape()).map_err(io::Error::other)?;
        if !self.header.is_fortran || rows < 2 || elements < 2 {
            return Ok(self);
        }
        let data = Region::reserve(spool, (rows * elements * width) as u64)?;
        let block_rows = (BLOCK_BYTES / (elements * width)).max(1);
        for first in (0..rows).step_by(block_rows) {
            let count = block_rows.min(rows - first);
            let mut block = vec![0; elements * count * width];
            self.data.gather((first * width) as u64, (rows * width) as u64, elements, &mut block)?;
            let block = Tensor::from_bytes(self.header.dtype, vec![elements, count], block.into());
            data.write((first * elements * width) as u64, block.map_err(io::Error::other)?.permuted(&[1, 0]).bytes())?;
        }
        Ok(Self { data, ..self })
    }

    /// `array[rows]`. An array without axes has one row.
    pub fn rows(&self, rows: std::ops::Range<usize>) -> Result<Tensor> {
        let Header { dtype, is_big_endian, is_fortran, .. } = self.header;
        let mut shape = [&[rows.len()], self.row_shape()].concat();
        let row_bytes = element_count(self.row_shape())? * self.width();
        let mut bytes = vec![0; element_count(&shape)? * self.width()];
        self.data.gather((rows.start * row_bytes) as u64, 0, 1, &mut bytes).map_err(Error::new)?;
        if is_big_endian {
            bytes.chunks_exact_mut(self.width()).for_each(<[u8]>::reverse);
        }
        let mut axes = (0..shape.len()).collect_vec();
        if is_fortran {
            shape[1..].reverse();
            axes[1..].reverse();
        }
        Ok(Tensor::from_bytes(dtype, shape, bytes.into())?.permuted(&axes))
    }
}
