//! Protobuf messages without a schema: reading shares bytes, and writing copies no large ones.

use std::mem;

use bytes::Bytes;
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};

use crate::error::{Error, Result};

/// A sequence of well-formed fields. As in protobuf, the last of a singular field wins.
#[derive(Clone, Default)]
pub struct Message(Bytes);

/// A number's payload is its own encoding, so packed and unpacked lists read alike.
struct Field<'a> {
    number: u32,
    whole: &'a [u8],
    payload: &'a [u8],
}

fn damaged() -> Error {
    Error::new("the file is cut short, damaged or not ONNX").with_help("download or export the network again")
}

fn take_field<'a>(rest: &mut &'a [u8]) -> Option<Field<'a>> {
    let start = *rest;
    let (number, wire_type) = decode_key(rest).ok()?;
    let length = match wire_type {
        WireType::Varint => rest.iter().take(10).position(|byte| *byte < 0x80)? + 1,
        WireType::ThirtyTwoBit => 4,
        WireType::SixtyFourBit => 8,
        WireType::LengthDelimited => usize::try_from(decode_varint(rest).ok()?).ok()?,
        WireType::StartGroup | WireType::EndGroup => return None,
    };
    let payload = rest.split_off(..length)?;
    Some(Field { number, whole: &start[..start.len() - rest.len()], payload })
}

impl Message {
    pub fn parse(bytes: Bytes) -> Result<Self> {
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            take_field(&mut rest).ok_or_else(damaged)?;
        }
        Ok(Self(bytes))
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }

    fn fields(&self) -> impl Iterator<Item = Field<'_>> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || if rest.is_empty() { None } else { take_field(&mut rest) })
    }

    fn payloads(&self, number: u32) -> impl Iterator<Item = &[u8]> {
        self.fields().filter(move |field| field.number == number).map(|field| field.payload)
    }

    pub fn has(&self, number: u32) -> bool {
        self.payloads(number).next().is_some()
    }

    pub fn all(&self, number: u32) -> impl Iterator<Item = Bytes> {
        self.payloads(number).map(|payload| self.0.slice_ref(payload))
    }

    pub fn bytes(&self, number: u32) -> Bytes {
        self.all(number).last().unwrap_or_default()
    }

    pub fn text(&self, number: u32) -> String {
        String::from_utf8_lossy(&self.bytes(number)).into_owned()
    }

    pub fn messages(&self, number: u32) -> impl Iterator<Item = Result<Self>> {
        self.all(number).map(Self::parse)
    }

    /// An absent message reads as an empty one.
    pub fn message(&self, number: u32) -> Result<Self> {
        Self::parse(self.bytes(number))
    }

    pub fn ints(&self, number: u32) -> Result<Vec<i64>> {
        let mut values = Vec::new();
        for mut payload in self.payloads(number) {
            while !payload.is_empty() {
                values.push(decode_varint(&mut payload).map_err(|_| damaged())? as i64);
            }
        }
        Ok(values)
    }

    pub fn int(&self, number: u32) -> Result<i64> {
        Ok(self.ints(number)?.pop().unwrap_or_default())
    }

    /// A list of fixed-width numbers as little-endian bytes.
    pub fn joined(&self, number: u32) -> Bytes {
        match self.payloads(number).nth(1) {
            None => self.bytes(number),
            Some(_) => self.payloads(number).flatten().copied().collect(),
        }
    }

    pub fn floats(&self, number: u32) -> Result<Vec<f32>> {
        let bytes = self.joined(number);
        let (floats, []) = bytes.as_chunks() else { return Err(damaged()) };
        Ok(floats.iter().copied().map(f32::from_le_bytes).collect())
    }

    /// The encoded fields with these numbers.
    pub fn only(&self, numbers: &[u32]) -> Bytes {
        self.select(|number| numbers.contains(&number))
    }

    /// The encoded fields with any other number.
    pub fn except(&self, numbers: &[u32]) -> Bytes {
        self.select(|number| !numbers.contains(&number))
    }

    fn select(&self, keep: impl Fn(u32) -> bool) -> Bytes {
        let kept: Vec<_> = self.fields().filter(|field| keep(field.number)).map(|field| field.whole).collect();
        match kept[..] {
            [only] => self.0.slice_ref(only),
            _ => kept.concat().into(),
        }
    }
}

/// Bytes being written, as chunks.
#[derive(Clone, Default)]
pub struct Draft {
    chunks: Vec<Bytes>,
    chunk_bytes: usize,
    tail: Vec<u8>,
}

impl Draft {
    /// Anything shorter is cheaper to copy than to write by itself.
    const SHARED_BYTES: usize = 4096;

    pub fn size(&self) -> usize {
        self.chunk_bytes + self.tail.len()
    }

    /// Appends bytes as they are.
    pub fn raw(mut self, bytes: &Bytes) -> Self {
        if bytes.len() < Self::SHARED_BYTES {
            self.tail.extend_from_slice(bytes);
        } else {
            self.chunk_bytes = self.size() + bytes.len();
            self.chunks.extend([mem::take(&mut self.tail).into(), bytes.clone()]);
        }
        self
    }

    pub fn int(mut self, number: u32, value: i64) -> Self {
        encode_key(number, WireType::Varint, &mut self.tail);
        encode_varint(value as u64, &mut self.tail);
        self
    }

    pub fn float(mut self, number: u32, value: f32) -> Self {
        encode_key(number, WireType::ThirtyTwoBit, &mut self.tail);
        self.tail.extend(value.to_le_bytes());
        self
    }

    fn header(mut self, number: u32, length: usize) -> Self {
        encode_key(number, WireType::LengthDelimited, &mut self.tail);
        encode_varint(length as u64, &mut self.tail);
        self
    }

    pub fn text(self, number: u32, text: &str) -> Self {
        let mut draft = self.header(number, text.len());
        draft.tail.extend_from_slice(text.as_bytes());
        draft
    }

    pub fn bytes(self, number: u32, bytes: &Bytes) -> Self {
        self.header(number, bytes.len()).raw(bytes)
    }

    pub fn message(self, number: u32, message: Self) -> Self {
        let draft = self.header(number, message.size());
        message.into_chunks().iter().fold(draft, Self::raw)
    }

    pub fn into_chunks(mut self) -> Vec<Bytes> {
        self.chunks.push(self.tail.into());
        self.chunks
    }

    pub fn into_bytes(self) -> Bytes {
        self.into_chunks().concat().into()
    }
}
