//! Values as the executor holds them: tensors in either of two layouts, and sequences.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;

use super::buffer::Buffer;
use super::kernels::copy::Walk;
use crate::error::{Error, Result, bail};
use crate::tensor::{DType, Tensor, View};

/// The most elements in one activation.
pub const MAX_ELEMENTS: usize = 1 << 30;

/// What a node reads or writes.
#[derive(Clone)]
pub enum Item {
    Array(Array),
    Sequence(Arc<rten::Sequence>),
}

/// A tensor. Cloning shares the data.
#[derive(Clone)]
pub struct Array {
    pub dtype: DType,
    pub layout: Layout,
    data: Data,
}

#[derive(Clone)]
enum Data {
    Computed(Arc<Buffer>),
    /// A tensor's bytes, which may be unaligned.
    Shared(Bytes),
}

/// A shape, and the order in which its axes are stored.
#[derive(Debug, Clone, PartialEq)]
pub struct Layout {
    pub shape: Vec<usize>,
    /// Axis 1 is stored innermost. Only with three or more axes.
    pub channels_last: bool,
}

impl Item {
    pub fn array(&self) -> Result<&Array> {
        match self {
            Self::Array(array) => Ok(array),
            Self::Sequence(_) => bail!("a sequence stands where a tensor is needed"),
        }
    }
}

impl Layout {
    pub fn new(shape: impl Into<Vec<usize>>, channels_last: bool) -> Self {
        let shape = shape.into();
        Self { channels_last: channels_last && shape.len() > 2, shape }
    }

    pub fn standard(shape: impl Into<Vec<usize>>) -> Self {
        Self::new(shape, false)
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The number of elements, unless it is past the limit.
    pub fn checked_count(&self) -> Result<usize> {
        let bound = self.shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
        if bound.is_none() || self.count() > MAX_ELEMENTS {
            bail!("a tensor of shape {:?} is past the limit of {MAX_ELEMENTS} elements", self.shape);
        }
        Ok(self.count())
    }

    /// Reorders a list with an entry per axis into storage order, outermost first.
    pub fn stored<T: Copy>(&self, per_axis: &[T]) -> Vec<T> {
        let mut stored = per_axis.to_vec();
        if self.channels_last {
            stored[1..].rotate_left(1);
        }
        stored
    }

    /// Where an axis comes among the stored ones.
    pub fn position(&self, axis: usize) -> usize {
        match axis {
            1 if self.channels_last => self.shape.len() - 1,
            2.. if self.channels_last => axis - 1,
            _ => axis,
        }
    }

    /// The stride of each axis, in elements.
    pub fn strides(&self) -> Vec<isize> {
        let stored = self.stored(&self.shape);
        (0..stored.len()).map(|axis| stored[self.position(axis) + 1..].iter().product::<usize>() as isize).collect()
    }

    /// The product of the sizes stored outside an axis, and that of the sizes stored inside it.
    pub fn around(&self, axis: usize) -> (usize, usize) {
        let (stored, position) = (self.stored(&self.shape), self.position(axis));
        (stored[..position].iter().product(), stored[position + 1..].iter().product())
    }

    /// The length of the innermost stored axis.
    pub fn row(&self) -> usize {
        if self.channels_last { self.shape[1] } else { self.shape.last().copied().unwrap_or(1) }
    }

    /// Visits this layout's elements in storage order, in data that has these strides.
    pub fn walk(&self, start: usize, strides: &[isize]) -> Walk {
        Walk::new(start, &self.stored(&self.shape), &self.stored(strides))
    }

    /// A walk that broadcasts this layout's data to `target`, if the shapes allow it.
    pub fn stretch(&self, target: &Self) -> Option<Walk> {
        let added = target.shape.len().checked_sub(self.shape.len())?;
        let mut strides = vec![0; added];
        for ((&size, stride), &wanted) in self.shape.iter().zip(self.strides()).zip(&target.shape[added..]) {
            (size == wanted || size == 1).then_some(())?;
            strides.push(if size == 1 { 0 } else { stride });
        }
        Some(target.walk(0, &strides))
    }

    pub fn view<'a>(&'a self, offset: usize, data: &'a [f32]) -> View<'a> {
        View { shape: &self.shape, channels_last: self.channels_last, offset, data }
    }
}

/// The shape to which two shapes broadcast.
pub fn broadcast(a: &[usize], b: &[usize]) -> Result<Vec<usize>> {
    let size = |shape: &[usize], back: usize| shape.len().checked_sub(back).map_or(1, |axis| shape[axis]);
    let joint = |back| match (size(a, back), size(b, back)) {
        (1, size) | (size, 1) => Ok(size),
        (left, right) if left == right => Ok(left),
        _ => bail!("the shapes {a:?} and {b:?} do not broadcast"),
    };
    (1..=a.len().max(b.len())).rev().map(joint).collect()
}

impl From<Tensor> for Array {
    fn from(tensor: Tensor) -> Self {
        let layout = Layout::standard(tensor.shape());
        Self { dtype: tensor.dtype(), layout, data: Data::Shared(tensor.bytes().clone()) }
    }
}

impl Array {
    pub fn from_buffer(layout: Layout, buffer: Buffer) -> Self {
        Self { dtype: DType::F32, layout, data: Data::Computed(Arc::new(buffer)) }
    }

    /// A new array whose bytes `fill` writes, given the width of an element.
    pub fn build(dtype: DType, layout: Layout, fill: impl FnOnce(&mut [u8], usize)) -> Result<Self> {
        let Some(width @ 1..) = dtype.bits().map(|bits| bits / 8) else { bail!("cannot compute with {dtype}") };
        let length = layout.checked_count()? * width;
        let mut buffer = Buffer::scratch(length.div_ceil(size_of::<f32>()));
        if length > 0 {
            fill(&mut bytemuck::cast_slice_mut(&mut buffer)[..length], width);
        }
        Ok(Self { dtype, ..Self::from_buffer(layout, buffer) })
    }

    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    pub fn rank(&self) -> usize {
        self.shape().len()
    }

    pub fn count(&self) -> usize {
        self.layout.count()
    }

    /// The elements' bytes, in storage order.
    pub fn bytes(&self) -> &[u8] {
        match &self.data {
            Data::Computed(buffer) => {
                &bytemuck::cast_slice(buffer)[..(self.count() * self.dtype.bits().unwrap_or(0)).div_ceil(8)]
            }
            Data::Shared(bytes) => bytes,
        }
    }

    /// The elements as floats, in storage order. Copies only when the data is unaligned or of another type.
    pub fn floats(&self) -> Result<Cow<'_, [f32]>> {
        Ok(match bytemuck::try_cast_slice(self.bytes()) {
            Ok(floats) if self.dtype == DType::F32 => Cow::Borrowed(floats),
            _ => Cow::Owned(self.stored_tensor()?.to_f32().into_owned()),
        })
    }

    /// The elements as integers, in standard order.
    pub fn integers(&self) -> Result<Vec<i64>> {
        Ok(self.arranged(false)?.stored_tensor()?.to_i64())
    }

    pub fn to_tensor(&self) -> Result<Tensor> {
        self.arranged(false)?.tensor_of_bytes()
    }

    fn stored_tensor(&self) -> Result<Tensor> {
        if self.dtype.bits().is_none() {
            bail!("cannot compute with {}", self.dtype);
        }
        self.tensor_of_bytes()
    }

    fn tensor_of_bytes(&self) -> Result<Tensor> {
        let bytes = match &self.data {
            Data::Computed(_) => Bytes::copy_from_slice(self.bytes()),
            Data::Shared(bytes) => bytes.clone(),
        };
        Tensor::from_bytes(self.dtype, self.shape().to_vec(), bytes)
    }

    pub fn cast(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype {
            return Ok(self.clone());
        }
        let cast = self.stored_tensor()?.cast(dtype);
        let cast = cast.ok_or_else(|| Error::new(format!("cannot convert {} to {dtype}", self.dtype)))?;
        Ok(Self { layout: self.layout.clone(), ..cast.into() })
    }

    /// The same storage under another layout of as many elements.
    pub fn relabelled(&self, layout: Layout) -> Self {
        Self { dtype: self.dtype, layout, data: self.data.clone() }
    }

    /// The elements that a walk visits, as an array of `layout`. Shares the data when it can.
    pub fn picked(&self, layout: Layout, walk: &Walk) -> Result<Self> {
        if layout.checked_count()? == self.count() && walk.is_plain() {
            return Ok(self.relabelled(layout));
        }
        Self::build(self.dtype, layout, |out, width| walk.copy_bytes(self.bytes(), width, out))
    }

    pub fn stretched(&self, layout: Layout) -> Result<Self> {
        layout.checked_count()?;
        let Some(walk) = self.layout.stretch(&layout) else {
            bail!("the shape {:?} does not broadcast to {:?}", self.shape(), layout.shape);
        };
        self.picked(layout, &walk)
    }

    /// The same tensor, in channels-last or standard layout.
    pub fn arranged(&self, channels_last: bool) -> Result<Cow<'_, Self>> {
        if self.layout.channels_last == channels_last || self.rank() < 3 {
            return Ok(Cow::Borrowed(self));
        }
        self.stretched(Layout::new(self.shape(), channels_last)).map(Cow::Owned)
    }

    /// The storage, if it holds floats that nothing else shares.
    pub fn into_buffer(self) -> Result<Buffer, Self> {
        match self.data {
            Data::Computed(buffer) if self.dtype == DType::F32 => {
                Arc::try_unwrap(buffer).map_err(|buffer| Self { data: Data::Computed(buffer), ..self })
            }
            _ => Err(self),
        }
    }

    /// The memory that this holds on to.
    pub fn footprint(&self) -> usize {
        match &self.data {
            Data::Computed(buffer) => buffer.footprint(),
            Data::Shared(bytes) => bytes.len(),
        }
    }

    /// Moves the data to aligned storage of its own size, unless it is there already.
    pub fn settle(&mut self) {
        let unsettled = match &self.data {
            Data::Computed(buffer) => buffer.has_room_to_spare(),
            Data::Shared(bytes) => self.dtype == DType::F32 && !bytes.as_ptr().cast::<f32>().is_aligned(),
        };
        if unsettled {
            let bytes = self.bytes();
            let mut buffer = Buffer::lasting(bytes.len().div_ceil(size_of::<f32>()));
            bytemuck::cast_slice_mut(&mut buffer)[..bytes.len()].copy_from_slice(bytes);
            self.data = Data::Computed(Arc::new(buffer));
        }
    }
}
