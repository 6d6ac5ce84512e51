//! Operators that move elements, and those that make and read shapes.

use itertools::Itertools;

use super::{Results, Translator, is_set};
use crate::ir::Attribute::{Int, Text};
use crate::ir::{Node, ValueId};
use crate::tensor::{DType, Tensor};

/// Past the end of any axis.
const FAR: i64 = i32::MAX as i64;

impl Translator {
    pub(super) fn movement(&mut self, node: &Node) -> Results {
        let (x, dtype) = (node.input(0)?, self.dtype(node.output(0)?));
        let result = match node.op.as_str() {
            "RESHAPE" | "SQUEEZE" | "EXPAND_DIMS" => self.reshape(node, x)?,
            "TRANSPOSE" => {
                let axes = self.constant_ints(node, 1)?;
                self.transposed(x, &axes.iter().map(|axis| axis.rem_euclid(axes.len() as i64)).collect_vec())
            }
            "CONCATENATION" => self.along("Concat", &node.input_values().collect_vec(), node.int("axis")?),
            "PACK" => {
                let axis = node.int("axis")?;
                let slices = node.input_values().map(|input| self.listed("Unsqueeze", input, &[axis])).collect_vec();
                self.along("Concat", &slices, axis)
            }
            "UNPACK" => {
                let axis = node.int("axis")?;
                return Some((0..node.outputs.len() as i64).map(|index| self.pick(x, axis, index)).collect());
            }
            "SPLIT" | "SPLIT_V" => return self.split(node),
            "PAD" | "PADV2" => {
                let pads = self.pads(node, 1)?;
                let filler = node.input(2).map(|filler| self.listed("Reshape", filler, &[]));
                self.op("Pad", &[x, pads].into_iter().chain(filler).collect_vec())
            }
            "MIRROR_PAD" => self.mirror_pad(node, x)?,
            "SLICE" => {
                let (starts, sizes) = (self.index_input(node, 1)?, self.index_input(node, 2)?);
                let (zero, far) = (self.list(&[0]), self.list(&[FAR]));
                let is_open = self.typed(DType::Bool, "Less", &[sizes, zero], &[]);
                let ends = self.op("Add", &[starts, sizes]);
                let ends = self.typed(DType::I64, "Where", &[is_open, far, ends], &[]);
                self.op("Slice", &[x, starts, ends])
            }
            "STRIDED_SLICE" => self.strided_slice(node, x)?,
            "REVERSE_V2" => self.constant_ints(node, 1)?.into_iter().fold(x, |x, axis| {
                let (start, end) = (self.list(&[-1]), self.list(&[-FAR]));
                self.slice(x, axis, [start, end], -1)
            }),
            "GATHER" => self.gather(node, x)?,
            "EMBEDDING_LOOKUP" => self.op("Gather", &[node.input(1)?, x]),
            "GATHER_ND" | "TILE" | "BROADCAST_TO" => {
                let second = self.index_input(node, 1)?;
                let op = [("GATHER_ND", "GatherND"), ("TILE", "Tile")].into_iter().find(|(op, _)| *op == node.op);
                self.op(op.map_or("Expand", |(_, twin)| twin), &[x, second])
            }
            "FILL" => {
                let shape = self.index_input(node, 0)?;
                self.op("Expand", &[node.input(1)?, shape])
            }
            "ZEROS_LIKE" => {
                let (zero, shape) = (self.constant(Tensor::scalar(0i32).cast(dtype)?), self.shape(x));
                self.op("Expand", &[zero, shape])
            }
            "SHAPE" => {
                let shape = self.shape(x);
                self.cast(shape, dtype)
            }
            "RANK" => self.constant(Tensor::scalar(self.network[x].rank()? as i32)),
            "ONE_HOT" => {
                let values = [node.input(3)?, node.input(2)?].map(|value| self.listed("Reshape", value, &[1]));
                let values = self.along("Concat", &values, 0);
                self.typed(dtype, "OneHot", &[x, node.input(1)?, values], &[("axis", Int(node.int("axis")?))])
            }
            "DEPTH_TO_SPACE" => {
                let attributes = [("blocksize", Int(node.int("block_size")?)), ("mode", Text("DCR".to_owned()))];
                self.channels_first(x, |this, x| Some(this.with("DepthToSpace", &[x], &attributes)))?
            }
            "SPACE_TO_DEPTH" => {
                let block = node.int("block_size")?;
                let blocks = self.blocks(x, &[block; 2], &[0; 4])?;
                let gathered = self.transposed(blocks.value, &[0, 1, 3, 2, 4, 5]);
                self.listed("Reshape", gathered, &[0, 0, 0, -1])
            }
            "SPACE_TO_BATCH_ND" => self.space_to_batch(node, x)?,
            "BATCH_TO_SPACE_ND" => self.batch_to_space(node, x)?,
            _ => return None,
        };
        Some(vec![result])
    }

    pub(super) fn shape(&mut self, value: ValueId) -> ValueId {
        self.typed(DType::I64, "Shape", &[value], &[])
    }

    /// One index along an axis, which goes away.
    fn pick(&mut self, x: ValueId, axis: i64, index: i64) -> ValueId {
        let index = self.constant(Tensor::scalar(index));
        self.along("Gather", &[x, index], axis)
    }

    fn slice(&mut self, x: ValueId, axis: i64, [start, end]: [ValueId; 2], step: i64) -> ValueId {
        let (axes, steps) = (self.list(&[axis]), self.list(&[step]));
        self.op("Slice", &[x, start, end, axes, steps])
    }

    pub(super) fn part(&mut self, x: ValueId, axis: i64, start: i64, end: i64) -> ValueId {
        let ends = [self.list(&[start]), self.list(&[end])];
        self.slice(x, axis, ends, 1)
    }

    pub(super) fn reshape(&mut self, node: &Node, x: ValueId) -> Option<ValueId> {
        Some(match node.op.as_str() {
            "SQUEEZE" => match node.ints("squeeze_dims").unwrap_or_default() {
                [] => self.op("Squeeze", &[x]),
                axes => self.listed("Squeeze", x, axes),
            },
            "EXPAND_DIMS" => self.listed("Unsqueeze", x, &[self.constant_int(node, 1)?]),
            _ => {
                let is_given =
                    node.input(1).is_some_and(|shape| self.network[shape].rank().is_none_or(|rank| rank == 1));
                let shape = match node.ints("new_shape") {
                    _ if is_given => self.index_input(node, 1)?,
                    // Early files write a scalar's shape so.
                    Some([0]) => self.list(&[]),
                    option => self.list(option?),
                };
                self.with("Reshape", &[x, shape], &[("allowzero", Int(1))])
            }
        })
    }

    fn split(&mut self, node: &Node) -> Results {
        let is_even = node.op == "SPLIT";
        let (x, axis) = (node.input(is_even.into())?, self.constant_int(node, if is_even { 0 } else { 2 })?);
        let outputs = node.outputs.iter().map(|_| self.value(self.dtype(x))).collect_vec();
        let mut split = self.network.make_node("Split", &[x], &outputs).with("axis", Int(axis));
        if is_even {
            split.set_attribute("num_outputs", Int(outputs.len() as i64));
        } else {
            let mut sizes = self.constant_ints(node, 1)?;
            if let Some(open) = sizes.iter().position(|&size| size == -1) {
                let whole = self.size(x, axis.checked_rem_euclid(self.network[x].rank()? as i64)? as usize)?;
                sizes[open] = sizes.iter().try_fold(whole - 1, |left, &size| left.checked_sub(size))?;
            }
            split.set_input(1, self.list(&sizes));
        }
        self.nodes.push(split);
        Some(outputs)
    }

    /// Rows of before and after, as all that go before and then all that go after.
    fn pads(&mut self, node: &Node, slot: usize) -> Option<ValueId> {
        if let Some(pairs) = self.constant_ints(node, slot) {
            return Some(self.list(&unpaired(&pairs)));
        }
        let pairs = self.index_input(node, slot)?;
        let sides = self.transposed(pairs, &[1, 0]);
        Some(self.listed("Reshape", sides, &[-1]))
    }

    fn mirror_pad(&mut self, node: &Node, mut x: ValueId) -> Option<ValueId> {
        let skipped = i64::from(!is_set(node, "symmetric"));
        for (axis, (before, after)) in self.constant_ints(node, 1)?.into_iter().tuples().enumerate() {
            let mut side = |count: i64, start: i64, end: i64| {
                let ends = [self.list(&[start]), self.list(&[end])];
                (count > 0).then(|| self.slice(x, axis as i64, ends, -1))
            };
            let (before, after) = (before.clamp(0, FAR), after.clamp(0, FAR));
            let head = side(before, before - 1 + skipped, if skipped == 1 { 0 } else { -FAR });
            let tail = side(after, -1 - skipped, -1 - skipped - after);
            if head.is_some() || tail.is_some() {
                x = self.along("Concat", &head.into_iter().chain([x]).chain(tail).collect_vec(), axis as i64);
            }
        }
        Some(x)
    }

    /// One element of a list, as a list.
    fn element(&mut self, list: ValueId, index: usize) -> Option<ValueId> {
        Some(match self.network[list].constant.as_ref().map(Tensor::to_i64) {
            Some(values) => self.list(values.get(index..=index)?),
            None => self.part(list, 0, index as i64, index as i64 + 1),
        })
    }

    fn strided_slice(&mut self, node: &Node, mut x: ValueId) -> Option<ValueId> {
        let (starts, ends) = (self.index_input(node, 1)?, self.index_input(node, 2)?);
        let steps = self.constant_ints(node, 3).filter(|steps| steps.len() <= 32)?;
        let has = |mask: &str, index: usize| node.int(mask).unwrap_or(0) >> index & 1 == 1;
        let rank = self.network[x].rank();
        let mut axis = 0;
        for (index, &step) in steps.iter().enumerate() {
            if has("ellipsis_mask", index) {
                let named = (0..steps.len()).filter(|&other| other != index && !has("new_axis_mask", other)).count();
                axis += rank?.checked_sub(named)? as i64;
            } else if has("new_axis_mask", index) {
                x = self.listed("Unsqueeze", x, &[axis]);
                axis += 1;
            } else if has("shrink_axis_mask", index) {
                let position = if has("begin_mask", index) { self.list(&[0]) } else { self.element(starts, index)? };
                let picked = self.along("Gather", &[x, position], axis);
                x = self.listed("Squeeze", picked, &[axis]);
            } else {
                let (first, past) = if step > 0 { (0, FAR) } else { (-1, -FAR) };
                let start = if has("begin_mask", index) { self.list(&[first]) } else { self.element(starts, index)? };
                let mut end = if has("end_mask", index) { self.list(&[past]) } else { self.element(ends, index)? };
                if is_set(node, "offset") && !has("end_mask", index) {
                    end = self.op("Add", &[start, end]);
                }
                if !(has("begin_mask", index) && has("end_mask", index) && step == 1) {
                    x = self.slice(x, axis, [start, end], step);
                }
                axis += 1;
            }
        }
        Some(x)
    }

    fn gather(&mut self, node: &Node, x: ValueId) -> Option<ValueId> {
        let (axis, batch_axes) = (node.int("axis")?, node.int("batch_dims").unwrap_or(0));
        if batch_axes == 0 {
            return Some(self.along("Gather", &[x, node.input(1)?], axis));
        }
        (batch_axes == axis && axis > 0).then_some(())?;
        let positions = self.index_input(node, 1)?;
        let positions = self.listed("Unsqueeze", positions, &[-1]);
        Some(self.with("GatherND", &[x, positions], &[("batch_dims", Int(batch_axes))]))
    }

    /// Pads the spatial axes and splits each in two: which block, and where in it.
    fn blocks(&mut self, mut x: ValueId, block: &[i64], pairs: &[i64]) -> Option<Blocks> {
        (pairs.len() == 2 * block.len()).then_some(())?;
        let count = |(axis, (&block, pads)): (usize, (&i64, &[i64]))| {
            self.size(x, axis + 1)?.checked_add(pads[0])?.checked_add(pads[1])?.checked_div(block)
        };
        let counts: Vec<_> = block.iter().zip(pairs.chunks(2)).enumerate().map(count).collect::<Option<_>>()?;
        let channels = self.size(x, block.len() + 1)?;
        if pairs.iter().any(|&pad| pad != 0) {
            x = self.listed("Pad", x, &unpaired(&[&[0, 0], pairs, &[0, 0]].concat()));
        }
        let shape = [-1].into_iter().chain(counts.iter().interleave(block).copied()).chain([channels]).collect_vec();
        Some(Blocks { value: self.listed("Reshape", x, &shape), counts, channels })
    }

    fn space_to_batch(&mut self, node: &Node, x: ValueId) -> Option<ValueId> {
        let block = self.constant_ints(node, 1)?;
        let Blocks { value, counts, channels } = self.blocks(x, &block, &self.constant_ints(node, 2)?)?;
        let last = 2 * block.len() as i64 + 1;
        let axes = (2..last).step_by(2).chain([0]).chain((1..=last).step_by(2)).collect_vec();
        let moved = self.transposed(value, &axes);
        Some(self.listed("Reshape", moved, &[&[-1], &counts[..], &[channels]].concat()))
    }

    fn batch_to_space(&mut self, node: &Node, x: ValueId) -> Option<ValueId> {
        let (block, crops) = (self.constant_ints(node, 1)?, self.constant_ints(node, 2)?);
        let rank = block.len() as i64;
        let sizes: Vec<_> = (1..block.len() + 2).map(|axis| self.size(x, axis)).collect::<Option<_>>()?;
        let split = self.listed("Reshape", x, &[&block[..], &[-1], &sizes].concat());
        let axes = [rank].into_iter().chain((rank + 1..=2 * rank + 1).interleave(0..rank)).collect_vec();
        let moved = self.transposed(split, &axes);
        let spread = sizes.iter().zip(block.iter().chain([&1])).map(|(size, block)| size.saturating_mul(*block));
        let shape = [-1].into_iter().chain(spread).collect_vec();
        let mut x = self.listed("Reshape", moved, &shape);
        for (axis, (before, after)) in (1..=rank).zip(crops.into_iter().tuples()) {
            x = self.part(x, axis, before, shape[axis as usize].saturating_sub(after));
        }
        Some(x)
    }
}

struct Blocks {
    value: ValueId,
    counts: Vec<i64>,
    channels: i64,
}

fn unpaired(pairs: &[i64]) -> Vec<i64> {
    pairs.iter().step_by(2).chain(pairs.iter().skip(1).step_by(2)).copied().collect()
}
