//! Convolutions and dense layers with constant weights, which are packed when they are first needed.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use itertools::iproduct;

use super::Op;
use crate::error::{Result, bail};
use crate::exec::array::{Array, Layout};
use crate::exec::buffer::Buffer;
use crate::exec::call::{Call, Outcome, Scope};
use crate::exec::foreign::isolate;
use crate::exec::kernels::copy::Walk;
use crate::exec::kernels::gemm::{Packed, Strided};
use crate::exec::kernels::geometry::{Axis, Geometry};
use crate::exec::kernels::sliding::{self, Fold};
use crate::exec::kernels::{LANES, convolution, winograd};
use crate::ir::{Linear, Network, Node, Padding, TFLITE_DOMAIN, Value, ValueId, Window};
use crate::tensor::{ChannelAxis, DType};

/// A linear node.
pub struct Layer {
    pub weights: ValueId,
    linear: Linear,
    packed: OnceLock<Weights>,
    /// Some thread has begun to pack.
    claimed: AtomicBool,
}

/// The weights as the layer's kernel wants them.
enum Weights {
    Matrices(Vec<Packed>),
    Winograd(winograd::Filters),
    /// `[kernel position][output channel]`
    Depthwise(Buffer),
}

impl Layer {
    pub fn new(network: &Network, node: &Node) -> Option<Self> {
        let linear = network.linear(node)?;
        linear.window.as_ref().is_none_or(|window| window.kernel.len() <= 3).then_some(())?;
        let weights = node.input(linear.weight_slot)?;
        Some(Self { weights, linear, packed: OnceLock::new(), claimed: AtomicBool::new(false) })
    }

    pub fn release(&mut self) {
        (self.packed, self.claimed) = Default::default();
    }

    pub fn run(&self, call: &mut Call<'_>) -> Result<Outcome> {
        let Self { linear, .. } = self;
        let input = call.input(linear.input_slot)?.arranged(linear.channels == ChannelAxis::Second)?;
        let (geometry, layout) = match &linear.window {
            Some(window) => self.place(call.node, window, &input)?,
            None => self.place_rows(call.node, &input)?,
        };
        let bias = match linear.bias_slot.map_or(Ok(None), |slot| call.optional(slot))? {
            Some(bias) => bias.floats()?,
            None => vec![0.0; linear.outputs()].into(),
        };
        let (weights, input) = (self.packed(call)?, input.floats()?);
        call.produce(layout, |sink| match weights {
            Weights::Matrices(groups) if linear.is_transposed() => {
                convolution::spread(&geometry, &input, groups, &bias, sink)
            }
            Weights::Matrices(groups) => convolution::convolve(&geometry, &input, groups, &bias, sink),
            Weights::Winograd(filters) => filters.convolve(&geometry, &input, &bias, sink),
            Weights::Depthwise(weights) => {
                let copies = bias.len() / geometry.channels;
                let repeated = (copies > 1).then(|| {
                    let mut repeated = Buffer::scratch(input.len() * copies);
                    Walk::new(0, &[input.len(), copies], &[1, 0]).copy(&input, 0, &mut repeated);
                    repeated
                });
                let (geometry, fold) =
                    (Geometry { channels: bias.len(), ..geometry }, Fold::Weighted { weights, bias: &bias });
                sliding::slide(&geometry, repeated.as_deref().unwrap_or(&input), fold, sink);
            }
        })
    }

    /// A dense layer is a convolution of width one over its input's rows.
    fn place_rows(&self, node: &Node, input: &Array) -> Result<(Geometry, Layout)> {
        let (columns, outputs) = (self.linear.columns(), self.linear.outputs());
        let rows = input.count() / columns;
        let shape = match input.shape() {
            [leading @ .., last] if *last == columns => [leading, &[outputs]].concat(),
            _ if node.domain == TFLITE_DOMAIN && input.count().is_multiple_of(columns) => vec![rows, outputs],
            shape => bail!("the input has the shape {shape:?}, but the weights need rows of {columns}"),
        };
        Ok((Geometry::new(1, columns, &[Axis { input: rows, output: rows, ..Axis::UNIT }]), Layout::standard(shape)))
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

    /// While another thread packs this layer, this one packs the layers that follow.
    fn packed(&self, call: &Call<'_>) -> Result<&Weights> {
        let claim = |layer: &Self| !layer.claimed.swap(true, Ordering::Relaxed);
        if let Some(weights) = self.packed.get() {
            return Ok(weights);
        }
        if !claim(self) {
            for step in call.following.iter().take(256).take_while(|_| self.packed.get().is_none()) {
                if let Op::Layer(later) = &step.op
                    && claim(later)
                {
                    later.pack_once(call.scope)?;
                }
            }
        }
        self.pack_once(call.scope)
    }

    fn pack_once(&self, scope: Scope<'_>) -> Result<&Weights> {
        let stored = scope.array(self.weights)?.bytes().as_chunks().0;
        Ok(self.packed.get_or_init(|| pack(&self.linear, stored)))
    }
}

/// A convolution or Gemm whose weights or bias are computed, or of another float type. They are packed on every run.
pub fn with_computed_weights(call: &mut Call<'_>) -> Result<Outcome> {
    let mut alone = isolate(call.node, &call.scope.program.opsets);
    let node = alone.main().nodes[0].clone();
    for slot in 1..node.inputs.len() {
        if let (Some(value), Some(array)) = (node.input(slot), call.optional(slot)?) {
            alone[value] = Value::constant("", array.cast(DType::F32)?.to_tensor()?);
        }
    }
    match (Layer::new(&alone, &node), alone.constant_input(&node, 1)) {
        (Some(layer), Some(weights)) if call.input(0)?.dtype.is_float() => {
            layer.packed.get_or_init(|| pack(&layer.linear, weights.bytes().as_chunks().0));
            layer.run(call)
        }
        _ => Ok(Outcome::Declined),
    }
}

/// One spatial axis of a convolution or pool over an input of `size`.
pub fn window_axis(window: &Window, index: usize, size: usize) -> Axis {
    let (before, output) = window.place(index, size);
    let (kernel, stride, dilation) = (window.kernel[index], window.strides[index], window.dilations[index]);
    Axis { input: size, output, kernel, stride, dilation, before }
}

/// One axis of the convolution that a transposed one undoes.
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

fn pack(linear: &Linear, stored: &[[u8; 4]]) -> Weights {
    // The kernels multiply from the left, so the matrix's columns are their rows.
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
    let is_plain_3x3 =
        |window: &Window| window.kernel == [3, 3] && window.strides == [1, 1] && window.dilations == [1, 1];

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
    } else if groups == 1 && inputs.min(whole.width) >= LANES && linear.window.as_ref().is_some_and(is_plain_3x3) {
        Weights::Winograd(winograd::Filters::new(whole))
    } else {
        let width = whole.width / groups;
        let part = |group| Strided { data: &stored[group * width * column_stride..], width, ..whole };
        Weights::Matrices((0..groups).map(|group| Packed::new(part(group), Buffer::lasting)).collect())
    }
}
