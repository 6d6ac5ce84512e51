//! The arithmetic on whole arrays from which the rules are built. Every result is float32.

use itertools::{Itertools, izip};

use crate::error::{Error, Result, bail};
use crate::exec::array::{Array, Layout};
use crate::exec::buffer::Buffer;
use crate::exec::call::Call;
use crate::exec::chain::{Operand, block_length};
use crate::exec::kernels::pointwise::{Other, Unary};
use crate::exec::kernels::{rows, vectorized};

/// The first output of the call's node, as the forward pass computed it.
pub fn output<'a>(call: &Call<'a>) -> Result<&'a Array> {
    call.scope.array(call.node.output(0).ok_or_else(|| Error::new("the first output is missing"))?)
}

pub fn zeros(count: usize) -> Buffer {
    let mut buffer = Buffer::scratch(count);
    buffer.fill(0.0);
    buffer
}

/// A function of each element.
pub fn map(array: &Array, function: impl Fn(f32) -> f32) -> Result<Array> {
    let (data, mut result) = (array.floats()?, Buffer::scratch(array.count()));
    let (data, out) = (&*data, &mut *result);
    vectorized(
        #[inline(always)]
        move || {
            for (out, &x) in out.iter_mut().zip(data) {
                *out = function(x);
            }
        },
    );
    Ok(Array::from_buffer(array.layout.clone(), result))
}

/// A function of each element of `first`, which sets the layout, and of `second`, which is broadcast to it.
pub fn zip(first: &Array, second: &Array, function: impl Fn(f32, f32) -> f32 + Copy) -> Result<Array> {
    let (layout, data) = (&first.layout, first.floats()?);
    let (mut second, block) = (Operand::new(second, layout)?, block_length(layout));
    let mut result = Buffer::scratch(data.len());
    for (index, (out, first)) in result.chunks_mut(block).zip(data.chunks(block)).enumerate() {
        let second = second.part(index * block, out.len());
        vectorized(
            #[inline(always)]
            move || match second {
                Other::One(y) => {
                    for (out, &x) in out.iter_mut().zip(first) {
                        *out = function(x, y);
                    }
                }
                Other::Each(second) => {
                    for (out, &x, &y) in izip!(out, first, second) {
                        *out = function(x, y);
                    }
                }
            },
        );
    }
    Ok(Array::from_buffer(layout.clone(), result))
}

pub fn multiply(first: &Array, second: &Array) -> Result<Array> {
    zip(first, second, |x, y| x * y)
}

pub fn subtract(first: &Array, second: &Array) -> Result<Array> {
    zip(first, second, |x, y| x - y)
}

pub fn divide(first: &Array, second: &Array) -> Result<Array> {
    zip(first, second, |x, y| x / y)
}

pub fn scale(array: &Array, factor: f32) -> Result<Array> {
    map(array, move |x| x * factor)
}

/// `gradient` where `mask` is not zero, and zero elsewhere.
pub fn masked(gradient: &Array, mask: &Array) -> Result<Array> {
    zip(gradient, mask, |g, mask| if mask == 0.0 { 0.0 } else { g })
}

/// One where the two are equal, and zero elsewhere.
pub fn equal(first: &Array, second: &Array) -> Result<Array> {
    zip(first, second, |x, y| f32::from(x == y))
}

/// Changes the elements in place, unless their storage is shared.
fn update(array: Array, change: impl FnOnce(&mut [f32])) -> Result<Array> {
    let layout = array.layout.clone();
    let mut buffer = match array.into_buffer() {
        Ok(buffer) => buffer,
        Err(shared) => {
            let mut copy = Buffer::scratch(shared.count());
            copy.copy_from_slice(&shared.floats()?);
            copy
        }
    };
    change(&mut buffer);
    Ok(Array::from_buffer(layout, buffer))
}

/// One of the executor's functions of each element.
pub fn apply(function: Unary, array: Array) -> Result<Array> {
    update(array, |data| function.apply(data))
}

/// Subnormal numbers go too, because arithmetic on them is very slow.
#[inline(always)]
fn normal_or_zero(x: f32) -> f32 {
    if (x.abs() >= f32::MIN_POSITIVE) & (x.abs() <= f32::MAX) { x } else { 0.0 }
}

/// The array with zeros in place of infinities and NaN.
pub fn finite(array: Array) -> Result<Array> {
    update(array, |data| {
        vectorized(
            #[inline(always)]
            move || {
                for x in data {
                    *x = normal_or_zero(*x);
                }
            },
        );
    })
}

/// The finite sum of two arrays of one layout.
pub fn add(first: Array, second: Array) -> Result<Array> {
    let layout = first.layout.clone();
    let (sum, term) = match first.into_buffer() {
        Ok(buffer) => (Array::from_buffer(layout, buffer), second),
        Err(shared) => (second, shared),
    };
    let terms = &*term.floats()?;
    update(sum, |sums| {
        vectorized(
            #[inline(always)]
            move || {
                for (sum, term) in sums.iter_mut().zip(terms) {
                    *sum = normal_or_zero(*sum + term);
                }
            },
        );
    })
}

/// The same elements in the same standard order, under another shape.
pub fn reshape(array: &Array, shape: &[usize]) -> Result<Array> {
    if shape.iter().product::<usize>() != array.count() {
        bail!("cannot reshape {:?} to {shape:?}", array.shape());
    }
    let keeps_channels = array.layout.channels_last && shape.len() > 2 && shape[..2] == array.shape()[..2];
    Ok(array.arranged(keeps_channels)?.relabelled(Layout::new(shape, keeps_channels)))
}

/// Sums over the axes along which an array of `shape` is broadcast to this one: the gradient of broadcasting.
pub fn sum_to(array: &Array, shape: &[usize]) -> Result<Array> {
    if Layout::standard(shape).stretch(&array.layout).is_none() {
        bail!("the shape {shape:?} does not broadcast to {:?}", array.shape());
    }
    let kept = Layout::new([&vec![1; array.rank() - shape.len()], shape].concat(), array.layout.channels_last);
    let axes = kept.stored(array.shape()).into_iter().zip(kept.stored(&kept.shape));
    let axes = axes.filter(|&(size, _)| size > 1).map(|(size, kept)| (size, kept == 1));
    // Neighbouring axes that are all summed, or all kept, act as one.
    let runs = axes.coalesce(|a, b| if a.1 == b.1 { Ok((a.0 * b.0, a.1)) } else { Err((a, b)) });
    let (mut sums, mut inner) = (array.clone(), array.count());
    for (length, is_summed) in runs {
        inner /= length;
        if is_summed {
            let mut fewer = Buffer::scratch(sums.count() / length);
            rows::sum_axis(&sums.floats()?, length, inner, 1.0, &mut fewer);
            sums = Array::from_buffer(Layout::standard([fewer.len()]), fewer);
        }
    }
    reshape(&sums.relabelled(kept), shape)
}

/// Like [`sum_to`], but averages.
pub fn mean_to(array: &Array, shape: &[usize]) -> Result<Array> {
    let sums = sum_to(array, shape)?;
    scale(&sums, sums.count() as f32 / array.count() as f32)
}

/// The shape with ones for the axes that are reduced.
pub fn collapsed(shape: &[usize], is_reduced: impl Fn(usize) -> bool) -> Vec<usize> {
    shape.iter().enumerate().map(|(axis, &size)| if is_reduced(axis) { 1 } else { size }).collect()
}
