//! Runs the elementwise steps that follow a result on each block of it, in place, while the block is in cache.

use std::borrow::Cow;

use super::Observer;
use super::array::{Array, Layout};
use super::buffer::Buffer;
use super::call::{Call, Outcome, Scope};
use super::kernels::copy::Walk;
use super::kernels::pointwise::{Binary, Other, Unary};
use super::kernels::{LANES, Sink};
use super::ops::Op;
use super::schedule::Step;
use crate::error::{Result, bail};
use crate::ir::ValueId;

/// The floats in a block, unless one row is longer. A block and its operands fit in the L1 cache.
const BLOCK: usize = 2048;
/// The most steps that are fused, which bounds the memory for their operands.
const MAX_LINKS: usize = 32;

/// A result that is being written, and the elementwise steps that are fused with it.
pub struct Chain<'a> {
    layout: Layout,
    buffer: Buffer,
    block: usize,
    done: usize,
    links: Vec<Link<'a>>,
    observer: &'a mut dyn Observer,
}

/// One step of a chain.
struct Link<'a> {
    value: Option<ValueId>,
    action: Action<'a>,
    wanted: bool,
    /// A copy of this link's result, which later links overwrite: one block if only they read it, and the whole
    /// value if a step after the chain does.
    copy: Option<Buffer>,
}

/// What a link does to a block.
pub enum Action<'a> {
    Nothing,
    Unary(Unary),
    Binary {
        function: Binary,
        other: Operand<'a>,
        swapped: bool,
    },
    /// The other operand is the copy that an earlier link keeps.
    WithEarlier {
        function: Binary,
        link: usize,
        swapped: bool,
    },
}

/// An array that is read block by block, as if it had the result's layout.
pub enum Operand<'a> {
    One(f32),
    /// It has the result's shape and layout.
    Alike(Cow<'a, [f32]>),
    /// The same for every block.
    Repeated(Buffer),
    Stretched(Cow<'a, [f32]>, Walk, Buffer),
}

/// The elements in a block. It holds whole rows and, if there are enough of them, whole vectors.
pub fn block_length(layout: &Layout) -> usize {
    let rows = (BLOCK / layout.row().max(1)).max(1);
    let rows = if rows > LANES { rows - rows % LANES } else { rows };
    (rows * layout.row()).min(layout.count()).max(1)
}

impl<'a> Operand<'a> {
    /// Fails unless `array` broadcasts to `layout`.
    pub fn new(array: &'a Array, layout: &Layout) -> Result<Self> {
        let Some(walk) = array.layout.stretch(layout) else {
            bail!("the shape {:?} does not broadcast to {:?}", array.shape(), layout.shape);
        };
        let (data, block) = (array.floats()?, block_length(layout));
        Ok(match *data {
            [value] => Self::One(value),
            _ if walk.is_plain() || layout.count() == 0 => Self::Alike(data),
            _ if walk.repeats_after(block) => {
                let mut repeated = Buffer::scratch(block);
                walk.copy(&data, 0, &mut repeated);
                Self::Repeated(repeated)
            }
            _ => Self::Stretched(data, walk, Buffer::scratch(block)),
        })
    }

    /// The operand's elements for the block that starts at `offset`.
    pub fn part(&mut self, offset: usize, length: usize) -> Other<'_> {
        match self {
            Self::One(value) => Other::One(*value),
            Self::Alike(data) => Other::Each(&data[offset..][..length]),
            Self::Repeated(data) => Other::Each(&data[..length]),
            Self::Stretched(data, walk, room) => {
                walk.copy(data, offset, &mut room[..length]);
                Other::Each(&room[..length])
            }
        }
    }
}

impl<'a> Chain<'a> {
    /// `first` turns what gets written to `buffer` into the result of the call's own step.
    pub fn new(call: &'a mut Call<'_>, layout: Layout, buffer: Buffer, first: Action<'a>) -> Self {
        let link = |step: &Step, action| {
            let value = step.node.output(0);
            Link { value, action, wanted: value.is_some_and(|value| call.observer.wants(value)), copy: None }
        };
        let mut links = vec![link(call.step, first)];
        for step in call.following.iter().take(MAX_LINKS) {
            let Some(action) = follow(call.scope, step, &links, &layout) else { break };
            links.push(link(step, action));
        }

        let (block, fused) = (block_length(&layout), &call.following[..links.len() - 1]);
        for index in 0..fused.len() {
            let is_freed = |value| fused.iter().any(|step| step.frees.contains(&value));
            let reads_it = |link: &Link<'_>| matches!(link.action, Action::WithEarlier { link, .. } if link == index);
            if !links[index].value.is_none_or(is_freed) {
                links[index].copy = Some(Buffer::scratch(buffer.len()));
            } else if links.iter().any(reads_it) {
                links[index].copy = Some(Buffer::scratch(block));
            }
        }
        Self { layout, buffer, block, done: 0, links, observer: call.observer }
    }

    /// Takes its data from `source`, block by block.
    pub fn copy_from(&mut self, source: &[f32]) {
        for part in source.chunks(self.block) {
            self.buffer[self.done..][..part.len()].copy_from_slice(part);
            self.run_block(part.len());
        }
    }

    /// Runs the links on the remaining blocks. The kernel must have written all of the data.
    pub fn close(mut self) -> Outcome {
        while self.done < self.buffer.len() {
            self.run_block(self.block.min(self.buffer.len() - self.done));
        }
        let (fused, count) = (self.links.len() - 1, self.buffer.len());
        self.links[fused].copy = Some(self.buffer);
        let live_value = |link: Link<'_>| {
            Some((link.value?, Array::from_buffer(self.layout.clone(), link.copy.filter(|copy| copy.len() == count)?)))
        };
        Outcome::Chained { fused, live: self.links.into_iter().filter_map(live_value).collect() }
    }

    fn run_block(&mut self, length: usize) {
        let (offset, count) = (self.done, self.buffer.len());
        let block = &mut self.buffer[offset..][..length];
        let part_of = |copy: &Buffer| if copy.len() == count { offset..offset + length } else { 0..length };
        for index in 0..self.links.len() {
            let (earlier, [link, ..]) = self.links.split_at_mut(index) else { break };
            match &mut link.action {
                Action::Nothing => {}
                Action::Unary(function) => function.apply(block),
                Action::Binary { function, other, swapped } => {
                    function.apply(block, other.part(offset, length), *swapped)
                }
                Action::WithEarlier { function, link: read, swapped } => {
                    let copy = earlier[*read].copy.as_ref().expect("links that are read keep a copy");
                    function.apply(block, Other::Each(&copy[part_of(copy)]), *swapped);
                }
            }
            if let (true, Some(value)) = (link.wanted, link.value) {
                self.observer.observe(value, self.layout.view(offset, block));
            }
            if let Some(copy) = &mut link.copy {
                let part = part_of(copy);
                copy[part].copy_from_slice(block);
            }
        }
        self.done += length;
    }
}

impl Sink for Chain<'_> {
    fn data(&mut self) -> &mut [f32] {
        &mut self.buffer
    }

    fn fused_operand(&self) -> Option<&[f32]> {
        self.links.iter().find_map(|link| match &link.action {
            Action::Binary { other: Operand::Alike(data), .. } => Some(&**data),
            _ => None,
        })
    }

    fn finished(&mut self, count: usize) {
        while self.done + self.block <= count {
            self.run_block(self.block);
        }
    }
}

/// The step as the next link, if it reads the last one and keeps its shape.
fn follow<'a>(scope: Scope<'a>, step: &Step, links: &[Link<'_>], layout: &Layout) -> Option<Action<'a>> {
    let last = links.last()?.value?;
    let slot = step.node.inputs.iter().position(|&input| input == Some(last))?;
    match step.op {
        Op::Unary(function) if slot == 0 => Some(Action::Unary(function)),
        Op::Binary(function) => {
            let (value, swapped) = (step.node.input(1 - slot)?, slot == 1);
            if let Some(link) = links.iter().position(|link| link.value == Some(value)) {
                return Some(Action::WithEarlier { function, link, swapped });
            }
            let other = scope.array(value).ok().filter(|array| array.dtype.is_float())?;
            Some(Action::Binary { function, other: Operand::new(other, layout).ok()?, swapped })
        }
        _ => None,
    }
}
