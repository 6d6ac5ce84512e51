//! Pooling, resizing and the convolutions that the executor has no kernel for, all with channels first.

use super::{Results, Translator, is_set};
use crate::ir::Attribute::{self, Int, Ints, Text};
use crate::ir::operators::tflite::{height_and_width, layer, window};
use crate::ir::{Dim, Linear, Node, Padding, ValueId, Window};
use crate::tensor::DType;

fn ints(sizes: &[usize]) -> Attribute {
    Ints(sizes.iter().map(|&size| size as i64).collect())
}

fn attributes(window: &Window) -> Vec<(&'static str, Attribute)> {
    let padding = if window.padding == Padding::SameUpper { "SAME_UPPER" } else { "VALID" };
    vec![("kernel_shape", ints(&window.kernel)), ("strides", ints(&window.strides)), ("auto_pad", Text(padding.into()))]
}

impl Translator {
    pub(super) fn window(&mut self, node: &Node) -> Results {
        let result = match node.op.as_str() {
            "MAX_POOL_2D" => self.pool(node, "MaxPool", node.input(0)?)?,
            "AVERAGE_POOL_2D" => self.pool(node, "AveragePool", node.input(0)?)?,
            "L2_POOL_2D" => {
                let squares = self.op("Mul", &[node.input(0)?; 2]);
                let mean = self.pool(node, "AveragePool", squares)?;
                self.op("Sqrt", &[mean])
            }
            "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR" => self.resize(node)?,
            "CONV_2D" | "DEPTHWISE_CONV_2D" | "TRANSPOSE_CONV" => self.convolution(node)?,
            _ => return None,
        };
        Some(vec![result])
    }

    pub(super) fn channels_first(
        &mut self,
        x: ValueId,
        work: impl FnOnce(&mut Self, ValueId) -> Option<ValueId>,
    ) -> Option<ValueId> {
        let planes = self.transposed(x, &[0, 3, 1, 2]);
        let result = work(self, planes)?;
        Some(self.transposed(result, &[0, 2, 3, 1]))
    }

    fn pool(&mut self, node: &Node, op: &str, x: ValueId) -> Option<ValueId> {
        let window = window(node, &height_and_width(node, "filter")?)?;
        self.channels_first(x, |this, planes| Some(this.with(op, &[planes], &attributes(&window))))
    }

    fn resize(&mut self, node: &Node) -> Option<ValueId> {
        let coordinates = match (is_set(node, "align_corners"), is_set(node, "half_pixel_centers")) {
            (true, _) => "align_corners",
            (_, true) => "half_pixel",
            _ => "asymmetric",
        };
        let attributes = [
            ("mode", if node.op == "RESIZE_BILINEAR" { "linear" } else { "nearest" }),
            ("coordinate_transformation_mode", coordinates),
            ("nearest_mode", if coordinates == "asymmetric" { "floor" } else { "round_prefer_ceil" }),
        ];
        self.channels_first(node.input(0)?, |this, planes| {
            let (shape, area) = (this.shape(planes), this.index_input(node, 1)?);
            let leading = this.part(shape, 0, 0, 2);
            let sizes = this.along("Concat", &[leading, area], 0);
            let resized = this.with("Resize", &[planes], &attributes.map(|(name, word)| (name, Text(word.into()))));
            this.nodes.last_mut()?.set_input(3, sizes);
            Some(resized)
        })
    }

    fn convolution(&mut self, node: &Node) -> Option<ValueId> {
        let weights = node.input(1).filter(|&weights| self.dtype(weights) == DType::F32)?;
        let shape: Vec<_> = self.network[weights].shape.as_ref()?.iter().map(Dim::fixed).collect::<Option<_>>()?;
        let Linear { input_slot, bias_slot, axes, window, .. } = layer(&self.network, node, &shape)?;
        let (x, window) = (node.input(input_slot)?, window?);
        let (output_axis, input_axis) = (axes[0] as i64, axes[3] as i64);
        let (op, order, attributes) = if window.transposed {
            ("ConvTranspose", [input_axis, output_axis, 1, 2], self.cropping(node, x, &window)?)
        } else {
            let more = [("dilations", ints(&window.dilations)), ("group", Int(window.groups as i64))];
            ("Conv", [output_axis, input_axis, 1, 2], attributes(&window).into_iter().chain(more).collect())
        };
        self.channels_first(x, |this, planes| {
            let inputs = [Some(planes), Some(this.transposed(weights, &order)), node.input(bias_slot?)];
            Some(this.with(op, &inputs.into_iter().flatten().collect::<Vec<_>>(), &attributes))
        })
    }

    /// What a transposed convolution cuts from its full result, or adds to it, to reach its output's size.
    fn cropping(&self, node: &Node, x: ValueId, window: &Window) -> Option<Vec<(&'static str, Attribute)>> {
        let (mut pads, mut added) = (vec![0; 4], vec![0; 2]);
        let is_same = window.padding == Padding::SameUpper;
        for axis in 0..2 {
            let (stride, kernel) = (window.strides[axis] as i64, window.kernel[axis] as i64);
            let asked = self.constant_ints(node, 0).and_then(|shape| i32::try_from(*shape.get(axis + 1)?).ok());
            let size = asked.map(i64::from).or_else(|| self.size(node.output(0)?, axis + 1));
            let excess = match (self.size(x, axis + 1), size) {
                (Some(input), Some(output)) => (input - 1) * stride + kernel - output,
                // Converters compute open sizes as the input's times the stride, with the overlap if unpadded.
                _ if is_same => kernel - stride,
                _ => (kernel - stride).min(0),
            };
            pads[axis] = if is_same { excess.max(0) / 2 } else { 0 };
            pads[axis + 2] = (excess - pads[axis]).max(0);
            added[axis] = (-excess).max(0);
        }
        Some(vec![
            ("kernel_shape", ints(&window.kernel)),
            ("strides", ints(&window.strides)),
            ("pads", Ints(pads)),
            ("output_padding", Ints(added)),
        ])
    }
}
