//! Flatbuffer tables, read with every offset checked.

use std::cell::Cell;

use bytemuck::Pod;
use bytes::Bytes;

use crate::error::{Error, Result, bail};

/// A flatbuffer, and how much may still be copied out of it.
pub struct File {
    pub bytes: Bytes,
    /// Tables may share their parts, so a small file could otherwise unfold without bound.
    allowance: Cell<usize>,
}

/// One table. Its fields go by their slot, counted from 0.
#[derive(Clone, Copy)]
pub struct Table<'a> {
    pub file: &'a File,
    start: usize,
    vtable: usize,
    slots: u16,
}

fn damaged() -> Error {
    Error::new("the file is cut short or damaged: an offset points outside it")
}

impl File {
    pub fn new(bytes: Bytes) -> Self {
        Self { allowance: Cell::new(bytes.len().saturating_mul(256).saturating_add(1 << 20)), bytes }
    }

    pub fn root(&self) -> Result<Table<'_>> {
        self.table(self.follow(0)?)
    }

    /// Counts memory that the file's content asks for.
    pub fn charge(&self, bytes: usize) -> Result<()> {
        let Some(left) = self.allowance.get().checked_sub(bytes) else {
            bail!("the content unfolds to more than 256 times the file's size");
        };
        self.allowance.set(left);
        Ok(())
    }

    pub fn span(&self, start: u64, length: u64) -> Result<Bytes> {
        let end = start.checked_add(length).filter(|&end| end <= self.bytes.len() as u64).ok_or_else(damaged)?;
        Ok(self.bytes.slice(start as usize..end as usize))
    }

    fn read<T: Pod>(&self, at: usize) -> Result<T> {
        let bytes = self.bytes.get(at..).and_then(|rest| rest.get(..size_of::<T>()));
        bytes.map(bytemuck::pod_read_unaligned).ok_or_else(damaged)
    }

    fn follow(&self, at: usize) -> Result<usize> {
        at.checked_add(self.read::<u32>(at)? as usize).ok_or_else(damaged)
    }

    fn table(&self, start: usize) -> Result<Table<'_>> {
        let vtable = start.checked_sub_signed(self.read::<i32>(start)? as isize).ok_or_else(damaged)?;
        let length = self.read::<u16>(vtable)?;
        self.charge(256 + usize::from(length))?;
        Ok(Table { file: self, start, vtable, slots: length.saturating_sub(4) / 2 })
    }
}

impl<'a> Table<'a> {
    /// Where in the file a field is.
    pub fn position(self, slot: u16) -> Result<Option<usize>> {
        let offset: u16 = if slot < self.slots { self.file.read(self.vtable + 4 + 2 * usize::from(slot))? } else { 0 };
        Ok((offset != 0).then(|| self.start + usize::from(offset)))
    }

    fn target(self, slot: u16) -> Result<Option<usize>> {
        self.position(slot)?.map(|at| self.file.follow(at)).transpose()
    }

    pub fn optional<T: Pod>(self, slot: u16) -> Result<Option<T>> {
        self.position(slot)?.map(|at| self.file.read(at)).transpose()
    }

    /// A scalar whose default is zero.
    pub fn scalar<T: Pod>(self, slot: u16) -> Result<T> {
        Ok(self.optional(slot)?.unwrap_or_else(T::zeroed))
    }

    /// The bytes of a vector whose elements are `width` bytes wide, shared with the file.
    pub fn shared(self, slot: u16, width: usize) -> Result<Bytes> {
        let Some(at) = self.target(slot)? else { return Ok(Bytes::new()) };
        self.file.span(at as u64 + 4, u64::from(self.file.read::<u32>(at)?) * width as u64)
    }

    pub fn vector<T: Pod>(self, slot: u16) -> Result<Vec<T>> {
        let bytes = self.shared(slot, size_of::<T>())?;
        self.file.charge(bytes.len())?;
        Ok(bytemuck::pod_collect_to_vec(&bytes))
    }

    pub fn text(self, slot: u16) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.vector(slot)?).into_owned())
    }

    pub fn table(self, slot: u16) -> Result<Option<Self>> {
        self.target(slot)?.map(|at| self.file.table(at)).transpose()
    }

    pub fn tables(self, slot: u16) -> Result<Vec<Self>> {
        let Some(at) = self.target(slot)? else { return Ok(Vec::new()) };
        let count = self.shared(slot, 4)?.len() / 4;
        (1..=count).map(|index| self.file.table(self.file.follow(at + 4 * index)?)).collect()
    }

    /// Every field that is present, without knowing its type: its slot, and as many of its bytes as
    /// its alignment and the next field allow. Those beyond its true width are never read back.
    pub fn fields(self) -> Result<Vec<(u16, Bytes)>> {
        let mut present = Vec::new();
        for slot in 0..self.slots {
            present.extend(self.position(slot)?.map(|at| (at, slot)));
        }
        present.sort_unstable();
        let ends = present.iter().skip(1).map(|&(at, _)| at).chain([self.file.bytes.len()]);
        let field = |(&(at, slot), end): (&(usize, u16), usize)| {
            let width = [8, 4, 2].into_iter().find(|&width| at.is_multiple_of(width) && at + width <= end);
            Ok((slot, self.file.span(at as u64, width.unwrap_or(1) as u64)?))
        };
        present.iter().zip(ends).map(field).collect()
    }

    /// Whether a field of unknown type would make sense as an offset.
    pub fn could_point(self, slot: u16) -> bool {
        let Ok(Some(at)) = self.position(slot) else { return false };
        let aimed = |to: usize| to > at && to.is_multiple_of(4) && to < self.file.bytes.len();
        at.is_multiple_of(4) && self.file.follow(at).is_ok_and(aimed)
    }
}
