//! What each version of ONNX's operator set changed in the operators that it already had.

use super::{Site, required, resize};
use crate::error::{Result, bail};
use crate::format::onnx::dtype_code;
use crate::ir::{Attribute, Dim, Graph, Node, Value, ValueId};
use crate::passes::reshapes::position;
use crate::tensor::Tensor;

type Step = fn(&mut Site, &mut Node) -> Result<()>;

/// ReduceSum changed earlier than these.
const REDUCTIONS: &[&str] = &[
    "ReduceL1",
    "ReduceL2",
    "ReduceLogSum",
    "ReduceLogSumExp",
    "ReduceMax",
    "ReduceMean",
    "ReduceMin",
    "ReduceProd",
    "ReduceSumSquare",
];

/// Experimental operators that left the standard without a successor.
const WITHDRAWN: &[&str] =
    &["ATen", "ConstantFill", "Crop", "GRUUnit", "GivenTensorFill", "ParametricSoftplus", "ScaledTanh"];

/// The version that made a change, the operators that it concerns, and how to follow it. In rising order.
pub(super) const STEPS: &[(i64, &[&str], Step)] = &[
    (9, &["BatchNormalization"], drop_spatial),
    (9, &["Scan"], scan_each_of_batch),
    (9, &["Upsample"], |site, node| to_inputs(site, node, &["scales"])),
    (10, &["Slice"], |site, node| to_inputs(site, node, &["starts", "ends", "axes"])),
    (10, &["DynamicSlice"], |_, node| rename(node, "Slice")),
    (10, &["TopK"], |site, node| to_inputs(site, node, &["k"])),
    (10, &["Dropout"], keep_mask_type),
    (10, &["Affine", "ImageScaler", "Scale"], spell_out_scaling),
    (10, WITHDRAWN, |_, _| bail!("the operator was withdrawn from the standard")),
    (10, &["Upsample"], resize::from_upsample),
    (11, &["Resize"], resize::spell_out_coordinates),
    (11, &["Clip"], |site, node| to_inputs(site, node, &["min", "max"])),
    (11, &["Pad"], |site, node| to_inputs(site, node, &["pads", "value"])),
    (11, &["Scatter"], |_, node| rename(node, "ScatterElements")),
    (12, &["Dropout"], |site, node| to_inputs(site, node, &["ratio"])),
    (13, &["Resize"], resize::drop_placeholders),
    (13, &["Squeeze", "Unsqueeze", "ReduceSum"], |site, node| to_inputs(site, node, &["axes"])),
    (13, &["Split"], |site, node| to_inputs(site, node, &["split"])),
    (13, &["Softmax", "LogSoftmax", "Hardmax"], keep_flattening),
    (14, &["BatchNormalization"], refuse_training),
    (16, &["RoiAlign"], keep_pixel_corners),
    (18, REDUCTIONS, |site, node| to_inputs(site, node, &["axes"])),
    (18, &["Split"], count_outputs),
    (20, &["DFT"], pass_signal_axis),
    (20, &["GridSample"], rename_interpolation),
    (21, &["GroupNormalization"], spread_over_channels),
];

/// The attributes become the inputs after the first.
fn to_inputs(site: &mut Site, node: &mut Node, attributes: &[&str]) -> Result<()> {
    for (index, name) in attributes.iter().enumerate() {
        site.move_to_input(node, name, index + 1);
    }
    Ok(())
}

fn rename(node: &mut Node, op: &str) -> Result<()> {
    op.clone_into(&mut node.op);
    Ok(())
}

fn become_add(node: &mut Node, a: ValueId, b: ValueId) -> Result<()> {
    node.inputs = vec![Some(a), Some(b)];
    node.attributes.clear();
    rename(node, "Add")
}

/// `spatial = 0` allowed parameters for each position as well as each channel.
fn drop_spatial(site: &mut Site, node: &mut Node) -> Result<()> {
    let per_position = node.remove_attribute("spatial") == Some(Attribute::Int(0));
    if !per_position || site.network[required(node, 1)?].rank() == Some(1) {
        return Ok(());
    }
    refuse_training(site, node)?;
    let epsilon = site.float_constant(node, "epsilon", Tensor::scalar(node.float("epsilon").unwrap_or(1e-5)));
    let variance = site.compute("variance", "Add", &[required(node, 4)?, epsilon], &[]);
    let deviation = site.compute("deviation", "Sqrt", &[variance], &[]);
    let scale = site.compute("scale", "Div", &[required(node, 1)?, deviation], &[]);
    let centred = site.compute("centred", "Sub", &[required(node, 0)?, required(node, 3)?], &[]);
    let scaled = site.compute("scaled", "Mul", &[centred, scale], &[]);
    become_add(node, scaled, required(node, 2)?)
}

fn refuse_training(_: &mut Site, node: &mut Node) -> Result<()> {
    if node.output_values().count() > 1 {
        bail!("it returns the statistics of training");
    }
    node.outputs.truncate(1);
    Ok(())
}

/// Scan had a batch axis in front of everything. An outer Scan now walks along it.
fn scan_each_of_batch(site: &mut Site, node: &mut Node) -> Result<()> {
    if node.input(0).is_some() {
        bail!("later versions have no `sequence_lens`");
    }
    node.inputs.retain(Option::is_some);
    let mut one_of_batch = |value: ValueId| {
        let Value { name, dtype, shape, .. } = &site.network[value];
        let shape = shape.as_ref().and_then(|shape| Some(shape.get(1..)?.to_vec()));
        site.network.add_value(Value { name: format!("{name}/item"), dtype: *dtype, shape, ..Value::default() })
    };
    let inputs: Vec<_> = node.input_values().map(&mut one_of_batch).collect();
    let outputs: Vec<_> = node.output_values().map(&mut one_of_batch).collect();
    let mut inner = site.network.make_node("Scan", &inputs, &outputs);
    inner.attributes = std::mem::take(&mut node.attributes);
    if let Some(directions) = inner.remove_attribute("directions") {
        inner.set_attribute("scan_input_directions", directions);
    }
    let body = Graph { name: format!("{}/item", site.label), inputs, outputs, nodes: vec![inner], ..Graph::default() };
    node.set_attribute("num_scan_inputs", Attribute::Int(body.inputs.len() as i64));
    node.set_attribute("body", Attribute::Graph(site.network.add_graph(body)));
    Ok(())
}

/// The mask had the type of the data, and is now boolean.
fn keep_mask_type(site: &mut Site, node: &mut Node) -> Result<()> {
    if node.output(1).is_none_or(|mask| !site.used[mask.0]) {
        node.outputs.truncate(1);
    }
    let to = Attribute::Int(dtype_code(site.dtype(required(node, 0)?)));
    if let Some(cast) = site.follow(node, 1, "Cast", &[]) {
        cast.set_attribute("to", to);
    }
    Ok(())
}

/// Experimental operators for `scale * x + shift`. ImageScaler shifts each channel of an image.
fn spell_out_scaling(site: &mut Site, node: &mut Node) -> Result<()> {
    let scale = Tensor::scalar(node.float("scale").or(node.float("alpha")).unwrap_or(1.0));
    let shift = match node.attribute("bias") {
        Some(Attribute::Floats(bias)) if !bias.is_empty() => Tensor::from_vec([bias.len(), 1, 1], bias.clone()),
        _ => Tensor::scalar(node.float("beta").unwrap_or(0.0)),
    };
    let (scale, shift) = (site.float_constant(node, "scale", scale), site.float_constant(node, "shift", shift));
    let scaled = site.compute("scaled", "Mul", &[required(node, 0)?, scale], &[]);
    become_add(node, scaled, shift)
}

/// These worked on all axes from `axis` on as if they were one, and now work on that axis alone.
fn keep_flattening(site: &mut Site, node: &mut Node) -> Result<()> {
    let (input, axis) = (required(node, 0)?, node.int("axis").unwrap_or(1));
    let shape = site.network[input].shape.as_ref().or(node.output(0).and_then(|out| site.network[out].shape.as_ref()));
    let later_axes = shape.and_then(|shape| shape.get(position(axis, shape.len())? + 1..));
    if axis == -1 || later_axes.is_some_and(|sizes| sizes.iter().all(|size| *size == Dim::Fixed(1))) {
        node.set_attribute("axis", Attribute::Int(axis));
        return Ok(());
    }
    let shape = site.compute("shape", "Shape", &[input], &[]);
    node.set_input(0, site.compute("rows", "Flatten", &[input], &[("axis", axis)]));
    node.set_attribute("axis", Attribute::Int(-1));
    site.follow(node, 0, "Reshape", &[shape]);
    Ok(())
}

fn keep_pixel_corners(_: &mut Site, node: &mut Node) -> Result<()> {
    node.set_attribute("coordinate_transformation_mode", Attribute::Text("output_half_pixel".to_owned()));
    Ok(())
}

fn count_outputs(_: &mut Site, node: &mut Node) -> Result<()> {
    if node.input(1).is_none() {
        node.inputs.truncate(1);
        node.set_attribute("num_outputs", Attribute::Int(node.outputs.len() as i64));
    }
    Ok(())
}

/// The axis became an input, with another default.
fn pass_signal_axis(site: &mut Site, node: &mut Node) -> Result<()> {
    let axis = site.constant("axis", Tensor::scalar(node.int("axis").unwrap_or(1)));
    node.remove_attribute("axis");
    node.set_input(2, axis);
    Ok(())
}

fn rename_interpolation(_: &mut Site, node: &mut Node) -> Result<()> {
    if let Some(mode) = node.text("mode").and_then(|mode| mode.strip_prefix("bi")).map(str::to_owned) {
        node.set_attribute("mode", Attribute::Text(mode));
    }
    Ok(())
}

/// Scale and bias were given for each group, and are now given for each channel.
fn spread_over_channels(site: &mut Site, node: &mut Node) -> Result<()> {
    let Some(groups) = node.int("num_groups") else { bail!("`num_groups` is missing") };
    let channels = site.compute("channels", "Shape", &[required(node, 0)?], &[("start", 1), ("end", 2)]);
    let groups = site.constant("groups", Tensor::vector(vec![groups]));
    let group_size = site.compute("group_size", "Div", &[channels, groups], &[]);
    for (slot, role) in [(1, "scale"), (2, "bias")] {
        let column = site.compute(&format!("{role}_column"), "Flatten", &[required(node, slot)?], &[("axis", 1)]);
        let rows = site.compute(&format!("{role}_rows"), "Expand", &[column, group_size], &[]);
        node.set_input(slot, site.compute(role, "Reshape", &[rows, channels], &[]));
    }
    Ok(())
}
