//! Convolutions and dense layers with constant weights, which are packed when they are first needed.

use std::borrow::Cow;
use std::sync::Arc;

use itertools::iproduct;

use super::Op;
use super::movers::concatenate;
use super::packed::{Packing, WeightSource};
use crate::error::{Result, bail};
use crate::exec::array::{Array, Layout};
use crate::exec::buffer::Buffer;
use crate::exec::call::{Call, Outcome, Scope};
use crate::exec::foreign::isolate;
use crate::exec::kernels::copy::Walk;
use crate::exec::kernels::gemm::{Packed, Strided};
use crate::exec::kernels::geometry::{Axis, Geometry};
use crate::exec::kernels::sliding::{self, Fold};
use crate::exec::kernels::{LANES, Sink, convolution, winograd};
use crate::exec::schedule::Step;
use crate::ir::{Linear, Network, Node, Padding, TFLITE_DOMAIN, Value, Window};
use crate::tensor::{ChannelAxis, DType, Tensor};

/// A convolution or dense layer, with its weights.
pub struct Layer {
    linear: Linear,
    pub packing: Packing,
}

/// The weights as the layer's kernel wants them.
pub enum Weights {
    Matrices(Vec<Packed>),
    Winograd(winograd::Filters),
    /// `[kernel position][output channel]`
    Depthwise(Buffer),
}

impl Layer {
    pub fn new(network: &Network, node: &Node) -> Option<Self> {
        let linear = network.linear(node)?;
        linear.window.as_ref().is_none_or(|window| window.kernel.len() <= 3).then_some(())?;
        let stored = network.constant_input(node, linear.weight_slot)?.clone();
        Some(Self::with_weights(linear, stored))
    }

    pub fn with_weights(linear: Linear, stored: Tensor) -> Self {
        Self { linear, packing: Packing::new(Arc::new(move || stored.clone()), false) }
    }

    /// The layer without a bias, on channels-last data that `geometry` describes.
    pub fn apply(&self, geometry: &Geometry, input: &[f32], result: &mut Buffer) {
        self.compute(&self.packed(&[]), geometry, input, &vec![0.0; self.linear.outputs()], result);
    }

    /// The input slot of the weights. The layer holds them, so the program's constants need not.
    pub fn weight_slot(&self) -> usize {
        self.linear.weight_slot
    }

    pub fn set_weights(&mut self, source: WeightSource) {
        self.packing = Packing::new(source, self.packing.repeats());
    }

    pub fn run(&self, call: &mut Call<'_>) -> Result<Outcome> {
        let (input, geometry, layout) = self.locate(call.scope, call.node)?;
        let (input, bias) = (input.floats()?, self.bias(call.scope, call.node)?);
        let weights = self.packed(call.following);
        call.produce(layout, |sink| self.compute(&weights, &geometry, &input, &bias, sink))
    }

    /// Whether the weights are too many to stay in cache from one sample to the next.
    pub fn has_large_weights(&self) -> bool {
        self.linear.rows() * self.linear.columns() >= 1 << 18
    }

    /// Whether the input is so small that reading or transforming the weights takes much of the layer's time.
    pub fn gains_from_batching(&self, scope: Scope<'_>, node: &Node) -> bool {
        let few = if suits_winograd(&self.linear) { 400 } else { 32 };
        let input = node.input(self.linear.input_slot).and_then(|input| scope.array(input).ok());
        self.has_large_weights()
            && input.is_some_and(|input| input.count() <= few * self.linear.group_inputs() * self.linear.groups())
    }

    /// The result for each of several samples, from one pass over the weights. Empty if their spatial sizes differ.
    pub fn run_batched(&self, scopes: &[Scope<'_>], node: &Node, following: &[Step]) -> Result<Vec<Array>> {
        let located: Vec<_> = scopes.iter().map(|&scope| self.locate(scope, node)).collect::<Result<_>>()?;
        let mut joint = located[0].1;
        if self.linear.window.is_none() {
            joint = dense(located.iter().map(|each| each.1.output_pixels()).sum(), joint.channels);
        } else if located.iter().all(|each| each.1.axes == joint.axes) {
            joint.batch = located.iter().map(|each| each.1.batch).sum();
        } else {
            return Ok(Vec::new());
        }
        let counts: Vec<_> = located.iter().map(|each| each.2.checked_count()).collect::<Result<_>>()?;
        let flat = |(input, ..): &(Cow<'_, Array>, _, _)| input.relabelled(Layout::standard([input.count()]));
        let inputs = concatenate(&located.iter().map(flat).collect::<Vec<_>>(), 0)?;
        let mut results = Buffer::scratch(counts.iter().sum());
        if !results.is_empty() {
            let (weights, bias) = (self.packed(following), self.bias(scopes[0], node)?);
            self.compute(&weights, &joint, &inputs.floats()?, &bias, &mut results);
        }
        let (results, mut start) = (Array::from_buffer(Layout::standard([results.len()]), results), 0);
        let own = |((.., layout), count): ((_, _, Layout), usize)| {
            start += count;
            results.picked(layout, &Walk::new(start - count, &[count], &[1]))
        };
        located.into_iter().zip(counts).map(own).collect()
    }

    /// The input with its channels innermost, where the windows lie on it, and the result's layout.
    pub fn locate<'a>(&self, scope: Scope<'a>, node: &Node) -> Result<(Cow<'a, Array>, Geometry, Layout)> {
        let Some(input) = node.input(self.linear.input_slot) else { bail!("the input is missing") };
        let input = scope.array(input)?.arranged(self.linear.channels == ChannelAxis::Second)?;
        let (geometry, layout) = match &self.linear.window {
            Some(window) => self.place(node, window, &input)?,
            None => self.place_rows(node, &input)?,
        };
        Ok((input, geometry, layout))
    }

    fn bias<'a>(&self, scope: Scope<'a>, node: &Node) -> Result<Cow<'a, [f32]>> {
        match self.linear.bias_slot.and_then(|slot| node.input(slot)) {
            Some(bias) => scope.array(bias)?.floats(),
            None => Ok(vec![0.0; self.linear.outputs()].into()),
        }
    }

    fn compute(&self, weights: &Weights, geometry: &Geometry, input: &[f32], bias: &[f32], sink: &mut dyn Sink) {
        match weights {
            Weights::Matrices(groups) if self.linear.is_transposed() => {
                convolution::convolve_transposed(geometry, input, groups, bias, sink)
            }
            Weights::Matrices(groups) => convolution::convolve(geometry, input, groups, bias, sink),
            Weights::Winograd(filters) => filters.convolve(geometry, input, bias, sink),
            Weights::Depthwise(weights) => {
                let copies = bias.len() / geometry.channels;
                let repeated = (copies > 1).then(|| {
                    let mut repeated = Buffer::scratch(input.len() * copies);
                    Walk::new(0, &[input.len(), copies], &[1, 0]).copy(input, 0, &mut repeated);
                    repeated
                });
                let (geometry, fold) =
                    (Geometry { channels: bias.len(), ..*geometry }, Fold::Weighted { weights, bias });
                sliding::slide(&geometry, repeated.as_deref().unwrap_or(input), fold, sink);
            }
        }
    }

    fn place_rows(&self, node: &Node, input: &Array) -> Result<(Geometry, Layout)> {
        let (columns, outputs) = (self.linear.columns(), self.linear.outputs());
        let rows = input.count() / columns;
        let shape = match input.shape() {
            [leading @ .., last] if *last == columns => [leading, &[outputs]].concat(),
            _ if node.domain == TFLITE_DOMAIN && input.count().is_multiple_of(columns) => vec![rows, outputs],
            shape => bail!("the input has the shape {shape:?}, but the weights need rows of {columns}"),
        };
        Ok((dense(rows, columns), Layout::standard(shape)))
    }

    fn place(&self, node: &Node, window: &Window, input: &Array) -> Result<(Geometry, Layout)> {
        let linear = &self.linear;
        let channels = linear.group_inputs() * if window.transposed { 1 } else { window.groups };
        let stored = input.layout.stored(input.shape());
        let (batch, spatial) = match &stored[..] {
            [batch, spatial @ .., last] if *last == channels && spatial.len() == window.kernel.len() => {
                (*batch, spatial)
            }
            _ => bail!(
                "the input has the shape {:?}, but the weights need {channels} channels and {} spatial axes",
                input.shape(),
                window.kernel.len()
            ),
        };
        let axis = |(index, &size)| {
            if window.transposed {
                transposed_axis(node, window, index, size)
            } else {
                window_axis(window, index, size)
            }
        };
        let axes: Vec<_> = spatial.iter().enumerate().map(axis).collect();
        if axes.iter().any(|axis| axis.input == 0 || axis.output == 0) {
            bail!("the kernel {:?} does not fit the input of shape {:?}", window.kernel, input.shape());
        }
        let padded = axes.iter().map(Axis::reach).chain([batch, channels]);
        Layout::standard(padded.collect::<Vec<_>>()).checked_count()?;

        let mut shape = vec![batch];
        shape.extend(axes.iter().map(|axis| if window.transposed { axis.input } else { axis.output }));
        let channels_second = linear.channels == ChannelAxis::Second;
        shape.insert(if channels_second { 1 } else { shape.len() }, linear.outputs());
        Ok((Geometry::new(batch, channels, &axes), Layout::new(shape, channels_second)))
    }

    /// The packed weights. If another thread is packing them, this one packs later layers while it waits.
    fn packed(&self, following: &[Step]) -> Arc<Weights> {
        let layers = following.iter().take(256);
        let mut layers = layers.filter_map(|step| if let Op::Layer(later) = &step.op { Some(later) } else { None });
        let pack_next =
            || layers.next().inspect(|later| later.packing.pack_ahead(|stored| later.pack(stored))).is_some();
        self.packing.get(|stored| self.pack(stored), pack_next)
    }

    fn pack(&self, stored: &Tensor) -> Weights {
        pack(&self.linear, stored.bytes().as_chunks().0)
    }
}

/// A convolution or Gemm whose weights or bias are computed, or of another float type. They are packed on every run.
pub fn with_computed_weights(call: &mut Call<'_>) -> Result<Outcome> {
    let (alone, node) = with_constant_weights(call)?;
    match Layer::new(&alone, &node) {
        Some(layer) if call.input(0)?.dtype.is_float() => layer.run(call),
        _ => Ok(Outcome::Declined),
    }
}

/// The call's node in a network of its own, where this run's weights and bias are float32 constants.
pub fn with_constant_weights(call: &Call<'_>) -> Result<(Network, Node)> {
    let mut alone = isolate(call.node, &call.scope.program.opsets);
    let node = alone.main().nodes[0].clone();
    for slot in 1..node.inputs.len() {
        if let (Some(value), Some(array)) = (node.input(slot), call.optional(slot)?) {
            alone[value] = Value::constant("", array.cast(DType::F32)?.to_tensor()?);
        }
    }
    Ok((alone, node))
}

/// A dense layer is a convolution of width one over its input's rows.
fn dense(rows: usize, columns: usize) -> Geometry {
    Geometry::new(1, columns, &[Axis { input: rows, output: rows, ..Axis::UNIT }])
}

/// One spatial axis of a convolution or pool over an input of `size`.
pub fn window_axis(window: &Window, index: usize, size: usize) -> Axis {
    let (before, output) = window.place(index, size);
    let (kernel, stride, dilation) = (window.kernel[index], window.strides[index], window.dilations[index]);
    Axis { input: size, output, kernel, stride, dilation, before }
}

/// One axis of a transposed convolution, described as the plain convolution from its output to its input.
fn transposed_axis(node: &Node, window: &Window, index: usize, size: usize) -> Axis {
    let axis = Axis { output: size.max(1), ..window_axis(window, index, size) };
    // `output_shape` may list the batch and channels too.
    let listed = |name| {
        let list = node.ints(name)?;
        usize::try_from(*list.get(list.len().checked_sub(window.kernel.len())? + index)?).ok()
    };
    let full = axis.reach() + listed("output_padding").unwrap_or(0);
    let (before, length) = match (listed("output_shape"), &window.padding) {
        (None, Padding::Explicit(pads)) => (pads[index].0, full.saturating_sub(pads[index].0 + pads[index].1)),
        (given, padding) => {
            let length = given.unwrap_or(full.min(size * axis.stride));
            let excess = full.saturating_sub(length);
            (if *padding == Padding::SameUpper { excess / 2 } else { excess.div_ceil(2) }, length)
        }
    };
    Axis { input: length, output: size, before, ..axis }
}

fn suits_winograd(linear: &Linear) -> bool {
    let is_plain = |window: &Window| window.kernel == [3, 3] && window.strides == [1, 1] && window.dilations == [1, 1];
    let is_wide = linear.groups() == 1 && linear.group_inputs().min(linear.rows()) >= LANES;
    is_wide && !linear.is_transposed() && linear.window.as_ref().is_some_and(is_plain)
}

fn pack(linear: &Linear, stored: &[[u8; 4]]) -> Weights {
    // The kernels compute `input * weights`, so they need the transpose of the layer's matrix.
    let strides = Layout::standard(&linear.shape[..]).strides();
    let mut rows = vec![0];
    for &axis in &linear.axes[1..] {
        rows = iproduct!(rows, 0..linear.shape[axis])
            .map(|(start, index)| start + index * strides[axis] as usize)
            .collect();
    }
    let column_stride = strides[linear.axes[0]] as usize;
    let whole = Strided { data: stored, rows: &rows, width: linear.rows(), column_stride };
    let (groups, inputs) = (linear.groups(), linear.group_inputs());

    if linear.is_transposed() {
        let (inputs, width) = (inputs / groups, rows.len() / inputs * whole.width);
        let matrix = |group: usize| {
            let places = iproduct!(group * inputs..(group + 1) * inputs, rows.chunks(inputs * groups), 0..whole.width);
            let data: Vec<_> = places.map(|(input, tap, output)| stored[tap[input] + output * column_stride]).collect();
            let rows = Vec::from_iter((0..data.len()).step_by(width));
            Packed::new(Strided { data: &data, rows: &rows, width, column_stride: 1 }, Buffer::lasting)
        };
        Weights::Matrices((0..groups).map(matrix).collect())
    } else if groups > 1 && inputs == 1 {
        let mut weights = Buffer::lasting(stored.len());
        for (weight, (row, column)) in weights.iter_mut().zip(iproduct!(&rows, 0..whole.width)) {
            *weight = f32::from_le_bytes(stored[row + column * column_stride]);
        }
        Weights::Depthwise(weights)
    } else if suits_winograd(linear) {
        Weights::Winograd(winograd::Filters::new(whole))
    } else {
        let width = whole.width / groups;
        let part = |group| Strided { data: &stored[group * width * column_stride..], width, ..whole };
        Weights::Matrices((0..groups).map(|group| Packed::new(part(group), Buffer::lasting)).collect())
    }
}
