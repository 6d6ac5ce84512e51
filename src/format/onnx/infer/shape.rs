//! The shape of each operator's outputs, where a few lines can tell it for certain.

use std::iter::repeat_n;

use crate::format::onnx::tensor::MAX_RANK;
use crate::format::onnx::value::MAX_SIZE;
use crate::ir::Dim::{self, Fixed, Unknown};
use crate::ir::operators::onnx::window;
use crate::ir::{Attribute, Kind, Network, Node};

type Shape = Vec<Dim>;

/// A node, with the shapes and constants of its inputs.
struct Shaped<'a> {
    network: &'a Network,
    node: &'a Node,
}

pub fn of_output(network: &Network, node: &Node, slot: usize) -> Option<Shape> {
    let shaped = Shaped { network, node };
    match (node.domain.as_str(), node.op.as_str()) {
        ("", _) => shaped.standard(slot),
        ("com.microsoft", "BiasGelu" | "FastGelu" | "Gelu" | "QuickGelu" | "QuantizeLinear" | "DequantizeLinear") => {
            shaped.input(0)
        }
        ("com.microsoft", "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization") if slot == 0 => {
            shaped.input(0)
        }
        ("com.microsoft", "Attention" | "EmbedLayerNormalization") if slot == 0 => {
            Some([shaped.input(0)?.get(..2)?, &[Unknown]].concat())
        }
        _ => None,
    }
}

fn unknown(rank: usize) -> Option<Shape> {
    (rank <= MAX_RANK).then(|| vec![Unknown; rank])
}

fn sized(size: Option<usize>) -> Dim {
    size.map_or(Unknown, Fixed)
}

/// An axis that may count from the end.
fn position(axis: i64, rank: usize) -> Option<usize> {
    usize::try_from(if axis < 0 { axis + rank as i64 } else { axis }).ok().filter(|&axis| axis < rank)
}

fn positions(axes: &[i64], rank: usize) -> Option<Vec<usize>> {
    axes.iter().map(|&axis| position(axis, rank)).collect()
}

fn product(dims: &[Dim]) -> Dim {
    match dims {
        [only] => only.clone(),
        _ => sized(dims.iter().try_fold(1usize, |count, dim| count.checked_mul(dim.fixed()?))),
    }
}

fn broadcast(a: &[Dim], b: &[Dim]) -> Shape {
    let rank = a.len().max(b.len());
    let padded = |dims: &[Dim]| repeat_n(Fixed(1), rank - dims.len()).chain(dims.to_vec());
    let both = |pair| match pair {
        (Fixed(1), dim) | (dim, Fixed(1)) | (dim @ Fixed(_), _) | (_, dim @ Fixed(_)) => dim,
        (a, b) if a == b => a,
        _ => Unknown,
    };
    padded(a).zip(padded(b)).map(both).collect()
}

impl Shaped<'_> {
    fn input(&self, slot: usize) -> Option<Shape> {
        self.network[self.node.input(slot)?].shape.clone()
    }

    fn flag(&self, name: &str, default: bool) -> bool {
        self.node.int(name).map_or(default, |flag| flag != 0)
    }

    fn axis(&self, default: i64, rank: usize) -> Option<usize> {
        position(self.node.int("axis").unwrap_or(default), rank)
    }

    /// A short list of integers that old operator sets give as an attribute, and new ones as an input.
    /// Empty if it is left out, and `None` if it is not constant.
    fn list(&self, name: &str, slot: usize) -> Option<Vec<i64>> {
        const LONGEST: usize = 2 * MAX_RANK;
        match self.node.input(slot) {
            Some(_) => {
                self.network.constant_input(self.node, slot).filter(|it| it.count() <= LONGEST).map(|it| it.to_i64())
            }
            None => Some(self.node.ints(name).unwrap_or_default()).filter(|it| it.len() <= LONGEST).map(Vec::from),
        }
    }

    /// The shape that an input spells out or, if it is not constant, one of its length.
    fn spelled(&self, slot: usize) -> Option<Shape> {
        match (self.list("shape", slot), self.input(slot).as_deref()) {
            (Some(sizes), _) => Some(sizes.into_iter().map(|size| sized(size.try_into().ok())).collect()),
            (None, Some([Fixed(rank)])) => unknown(*rank),
            _ => None,
        }
    }

    fn standard(&self, slot: usize) -> Option<Shape> {
        let node = self.node;
        match node.op.as_str() {
            "Split" => self.split(slot),
            "TopK" => {
                let count = self.list("", 1).and_then(|count| usize::try_from(*count.first()?).ok());
                self.along(-1, sized(count))
            }
            "LSTM" | "GRU" | "RNN" => unknown(if slot == 0 { 4 } else { 3 }),
            "If" => self.either_branch(slot),
            _ if slot > 0 => None,
            // Before operator set 7, the second operand was fitted to the first.
            _ if self.flag("broadcast", false) && !node.is("Gemm") => self.input(0),
            "Add" | "Sub" | "Mul" | "Div" | "Pow" | "Mod" | "Max" | "Min" | "Mean" | "Sum" | "Where" | "And" | "Or"
            | "Xor" | "Equal" | "Greater" | "GreaterOrEqual" | "Less" | "LessOrEqual" | "BitShift" | "BitwiseAnd"
            | "BitwiseOr" | "BitwiseXor" => {
                (0..node.inputs.len()).try_fold(Vec::new(), |shape, slot| Some(broadcast(&shape, &self.input(slot)?)))
            }
            "Identity"
            | "Cast"
            | "CastLike"
            | "Not"
            | "IsNaN"
            | "IsInf"
            | "Dropout"
            | "LogSoftmax"
            | "Hardmax"
            | "CumSum"
            | "Trilu"
            | "LRN"
            | "LayerNormalization"
            | "InstanceNormalization"
            | "GroupNormalization"
            | "RMSNormalization"
            | "LpNormalization"
            | "ScatterND"
            | "ScatterElements"
            | "RotaryEmbedding"
            | "QuantizeLinear"
            | "DequantizeLinear"
            | "DynamicQuantizeLinear" => self.input(0),
            "Conv" | "ConvInteger" | "ConvTranspose" => self.convolution(),
            "MaxPool" | "AveragePool" | "LpPool" => self.pool(),
            "GlobalAveragePool" | "GlobalMaxPool" | "GlobalLpPool" => {
                let mut shape = self.input(0)?;
                shape.get_mut(2..)?.fill(Fixed(1));
                Some(shape)
            }
            "Gemm" => {
                let side = |slot, axis: bool| self.input(slot).and_then(|shape| shape.get(usize::from(axis)).cloned());
                let sides = [side(0, self.flag("transA", false)), side(1, !self.flag("transB", false))];
                Some(sides.map(|side| side.unwrap_or(Unknown)).into())
            }
            "MatMul" | "MatMulInteger" => self.matrix_product(),
            "Einsum" => {
                let (_, result) =
                    node.text("equation")?.split_once("->").filter(|(_, result)| !result.contains('.'))?;
                unknown(result.chars().filter(char::is_ascii_alphabetic).count())
            }
            "Transpose" => match node.ints("perm") {
                Some(axes) => {
                    let shape = self.input(0).or_else(|| unknown(axes.len())).filter(|it| it.len() == axes.len())?;
                    axes.iter().map(|&axis| Some(shape[position(axis, shape.len())?].clone())).collect()
                }
                None => Some(self.input(0)?.into_iter().rev().collect()),
            },
            "Reshape" => self.reshape(),
            "Flatten" => self.flatten().or_else(|| unknown(2)),
            "Squeeze" => self.squeeze(),
            "Unsqueeze" => self.unsqueeze(),
            "Concat" => self.concat(),
            "Slice" => self.slice().or_else(|| unknown(self.input(0)?.len())),
            "Pad" => self.pad().or_else(|| unknown(self.input(0)?.len())),
            "Resize" | "Upsample" => self.resize().or_else(|| unknown(self.input(0)?.len())),
            "Gather" => {
                let shape = self.input(0)?;
                let axis = self.axis(0, shape.len())?;
                Some([&shape[..axis], &self.input(1)?, &shape[axis + 1..]].concat())
            }
            "GatherElements" => self.input(1),
            "Expand" => Some(broadcast(&self.input(0)?, &self.spelled(1)?)),
            "ConstantOfShape" => self.spelled(0),
            "Shape" => {
                let (start, end) = (node.int("start").unwrap_or(0), node.int("end").unwrap_or(i64::MAX));
                Some(vec![sized(self.input(0).and_then(|shape| slice_length(shape.len(), start, end, 1)))])
            }
            "Size" => Some(Vec::new()),
            "Range" => unknown(1),
            "NonZero" | "NonMaxSuppression" => unknown(2),
            "Tile" | "DepthToSpace" | "SpaceToDepth" | "GridSample" | "RoiAlign" => unknown(self.input(0)?.len()),
            "ArgMax" | "ArgMin" => self.reduce(&[node.int("axis").unwrap_or(0)]),
            op if op.starts_with("Reduce") && node.operator().is_some() => match self.list("axes", 1) {
                Some(axes) => self.reduce(&axes),
                None => unknown(self.input(0).filter(|_| self.flag("keepdims", true))?.len()),
            },
            _ => matches!(node.kind(), Kind::Clamp | Kind::Function(_) | Kind::Softmax | Kind::BatchNorm)
                .then(|| self.input(0))?,
        }
    }

    /// The first input's shape, with another size along the node's axis.
    fn along(&self, default_axis: i64, size: Dim) -> Option<Shape> {
        let mut shape = self.input(0)?;
        let axis = self.axis(default_axis, shape.len())?;
        shape[axis] = size;
        Some(shape)
    }

    fn either_branch(&self, slot: usize) -> Option<Shape> {
        let branch = |name| match self.node.attribute(name)? {
            Attribute::Graph(body) => self.network[*self.network[*body].outputs.get(slot)?].shape.as_ref(),
            _ => None,
        };
        let (a, b) = (branch("then_branch")?, branch("else_branch")?);
        (a.len() == b.len()).then(|| a.iter().zip(b).map(|(a, b)| if a == b { a.clone() } else { Unknown }).collect())
    }

    /// The batch, `channels`, and the number of places of a kernel along each spatial axis.
    fn slide(&self, channels: Dim, kernel: &[Dim]) -> Option<Shape> {
        let rank = kernel.len() + 2;
        let mut shape = self.input(0).or_else(|| unknown(rank)).filter(|shape| shape.len() == rank)?;
        let small = |dim: &Dim| dim.fixed().filter(|&size| size <= MAX_SIZE);
        let kernel: Option<Vec<_>> = kernel.iter().map(small).collect();
        let window = kernel.and_then(|kernel| window(self.node, &kernel));
        let window = window.filter(|window| !window.transposed && !self.flag("ceil_mode", false));
        for (axis, dim) in shape[2..].iter_mut().enumerate() {
            let places = window.as_ref().zip(small(dim)).map(|(window, size)| window.place(axis, size).1);
            // Runtimes differ on a kernel that is larger than its input.
            *dim = sized(places.filter(|&places| places > 0));
        }
        shape[1] = channels;
        Some(shape)
    }

    fn convolution(&self) -> Option<Shape> {
        let weights = self.input(1).or_else(|| unknown(self.input(0)?.len()))?;
        let ([first, second], kernel) = weights.split_first_chunk()?;
        let groups = sized(self.node.int("group").unwrap_or(1).try_into().ok());
        self.slide(
            if self.node.is("ConvTranspose") { product(&[second.clone(), groups]) } else { first.clone() },
            kernel,
        )
    }

    fn pool(&self) -> Option<Shape> {
        let kernel: Shape = self.node.ints("kernel_shape")?.iter().map(|&size| sized(size.try_into().ok())).collect();
        self.slide(self.input(0).and_then(|shape| shape.get(1).cloned()).unwrap_or(Unknown), &kernel)
    }

    fn matrix_product(&self) -> Option<Shape> {
        let (mut a, mut b) = (self.input(0)?, self.input(1)?);
        a.pop()?;
        let rows = a.pop();
        let columns = if b.len() > 1 { b.pop() } else { None };
        b.pop()?;
        Some(broadcast(&a, &b).into_iter().chain(rows).chain(columns).collect())
    }

    fn reshape(&self) -> Option<Shape> {
        let mut shape = self.spelled(1)?;
        let (Some(sizes), input) = (self.list("shape", 1), self.input(0)) else { return Some(shape) };
        for axis in (0..sizes.len()).filter(|&axis| sizes[axis] == 0 && !self.flag("allowzero", false)) {
            shape[axis] = input.as_ref().and_then(|input| input.get(axis)).cloned().unwrap_or(Unknown);
        }
        if let Some((free, input)) = sizes.iter().position(|&size| size == -1).zip(input) {
            shape[free] = Fixed(1);
            let counts = product(&input).fixed().zip(product(&shape).fixed());
            shape[free] = sized(counts.and_then(|(all, others)| all.checked_div(others)));
        }
        Some(shape)
    }

    fn flatten(&self) -> Option<Shape> {
        let shape = self.input(0)?;
        let at_end = self.node.int("axis").unwrap_or(1) == shape.len() as i64;
        let (outer, inner) = shape.split_at(if at_end { shape.len() } else { self.axis(1, shape.len())? });
        Some(vec![product(outer), product(inner)])
    }

    fn squeeze(&self) -> Option<Shape> {
        let shape = self.input(0)?;
        let axes = positions(&self.list("axes", 1)?, shape.len())?;
        if axes.is_empty() {
            // Runtimes differ on a list that is given and empty.
            let certain = self.node.input(1).is_none() && shape.iter().all(|dim| dim.fixed().is_some());
            return certain.then(|| shape.into_iter().filter(|dim| *dim != Fixed(1)).collect());
        }
        Some(shape.into_iter().enumerate().filter(|(axis, _)| !axes.contains(axis)).map(|(_, dim)| dim).collect())
    }

    fn unsqueeze(&self) -> Option<Shape> {
        let (mut dims, axes) = (self.input(0)?.into_iter(), self.list("axes", 1)?);
        let rank = dims.len() + axes.len();
        let axes = positions(&axes, rank)?;
        (0..rank).map(|axis| if axes.contains(&axis) { Some(Fixed(1)) } else { dims.next() }).collect()
    }

    fn concat(&self) -> Option<Shape> {
        let parts = || (0..self.node.inputs.len()).map(|slot| self.input(slot));
        // Runtimes let an empty part have any shape.
        let mut shape = parts().flatten().min_by_key(|part| part.contains(&Fixed(0)))?;
        let axis = self.axis(1, shape.len())?;
        shape[axis] = sized(parts().try_fold(0usize, |total, part| total.checked_add(part?.get(axis)?.fixed()?)));
        Some(shape)
    }

    fn split(&self, slot: usize) -> Option<Shape> {
        let shape = self.input(0)?;
        let (whole, parts) = (shape[self.axis(0, shape.len())?].fixed(), self.node.outputs.len());
        let size = self.list("split", 1).and_then(|sizes| match sizes.get(slot) {
            Some(&size) => size.try_into().ok(),
            None => whole.filter(|whole| sizes.is_empty() && whole.is_multiple_of(parts)).map(|whole| whole / parts),
        });
        self.along(0, sized(size))
    }

    fn slice(&self) -> Option<Shape> {
        let mut shape = self.input(0)?;
        let mut axes = positions(&self.list("axes", 3)?, shape.len())?;
        if axes.is_empty() {
            axes.extend(0..self.list("starts", 1)?.len());
        }
        let bounds = [self.list("starts", 1), self.list("ends", 2), self.list("steps", 4)];
        for (index, axis) in axes.into_iter().enumerate() {
            let dim = shape.get_mut(axis)?;
            *dim = sized(match (&bounds, dim.fixed()) {
                ([Some(starts), Some(ends), Some(steps)], Some(size)) => {
                    slice_length(size, *starts.get(index)?, *ends.get(index)?, *steps.get(index).unwrap_or(&1))
                }
                _ => None,
            });
        }
        Some(shape)
    }

    fn pad(&self) -> Option<Shape> {
        let (shape, pads) = (self.input(0)?, self.list("pads", 1)?);
        let (before, after) = pads.split_at_checked(shape.len())?;
        let padded = |(axis, dim): (usize, Dim)| match before[axis].saturating_add(after[axis]) {
            0 => dim,
            added => sized(dim.fixed().and_then(|size| size.checked_add_signed(added.try_into().ok()?))),
        };
        let every_axis = after.len() == shape.len() && self.node.input(3).is_none();
        every_axis.then(|| shape.into_iter().enumerate().map(padded).collect())
    }

    fn resize(&self) -> Option<Shape> {
        let node = self.node;
        let stretches = node.text("keep_aspect_ratio_policy").is_none_or(|policy| policy == "stretch");
        let crops = node.text("coordinate_transformation_mode") == Some("tf_crop_and_resize");
        (stretches && !crops && node.attribute("axes").is_none()).then_some(())?;
        if node.input(3).is_some() {
            return self.spelled(3).filter(|shape| !shape.is_empty());
        }
        let shape = self.input(0)?;
        let scales = self.network.constant_input(node, node.inputs.len().clamp(2, 3) - 1)?;
        // Only whole factors, since runtimes round the others in different precisions.
        let scaled = |(dim, &scale): (Dim, &f32)| match scale {
            1.0 => dim,
            _ if scale > 1.0 && scale.fract() == 0.0 => product(&[dim, Fixed(scale as usize)]),
            _ => Unknown,
        };
        (scales.count() == shape.len()).then(|| shape.into_iter().zip(scales.to_f32().iter()).map(scaled).collect())
    }

    fn reduce(&self, axes: &[i64]) -> Option<Shape> {
        let shape = self.input(0)?;
        let every = axes.is_empty() && !self.flag("noop_with_empty_axes", false);
        let axes = positions(axes, shape.len())?;
        let left = self.flag("keepdims", true).then_some(Fixed(1));
        let reduced = |(axis, dim)| if every || axes.contains(&axis) { left.clone() } else { Some(dim) };
        Some(shape.into_iter().enumerate().filter_map(reduced).collect())
    }
}

/// How many of `size` elements a forward slice takes.
fn slice_length(size: usize, start: i64, end: i64, step: i64) -> Option<usize> {
    let (size, step) = (i64::try_from(size).ok()?, usize::try_from(step).ok().filter(|&step| step > 0)?);
    let inside = |index: i64| (if index < 0 { index + size } else { index }).clamp(0, size) as usize;
    Some(inside(end).saturating_sub(inside(start)).div_ceil(step))
}
