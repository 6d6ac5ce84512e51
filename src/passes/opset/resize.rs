//! Upsample and the older forms of Resize, whose rules for coordinates later became attributes.

use super::{Site, required};
use crate::error::{Result, bail};
use crate::ir::{Attribute, Node, ValueId};
use crate::tensor::Tensor;

const COORDINATES: &str = "coordinate_transformation_mode";
const ROUNDING: &str = "nearest_mode";

fn set_text(node: &mut Node, name: &str, text: &str) {
    node.set_attribute(name, Attribute::Text(text.to_owned()));
}

fn is_nearest(node: &Node) -> bool {
    node.text("mode").unwrap_or("nearest") == "nearest"
}

pub(super) fn from_upsample(site: &mut Site, node: &mut Node) -> Result<()> {
    "Resize".clone_into(&mut node.op);
    if node.text("mode") == Some("bilinear") {
        set_text(node, "mode", "linear");
    }
    // Upsample never shrinks, which the next step could not tell from computed scales.
    if site.target > 10 {
        set_text(node, ROUNDING, "floor");
    }
    Ok(())
}

/// Version 10 divides a coordinate by the scale. It rounds down on an axis that grows and up on one that shrinks.
pub(super) fn spell_out_coordinates(site: &mut Site, node: &mut Node) -> Result<()> {
    let (input, scales) = (required(node, 0)?, required(node, 1)?);
    let region = (site.target < 13).then(|| site.constant("roi", Tensor::vector(Vec::<f32>::new())));
    let configure = |node: &mut Node, input: ValueId, scales: ValueId, rounding: &str| {
        node.inputs = vec![Some(input), region, Some(scales)];
        set_text(node, COORDINATES, "asymmetric");
        set_text(node, ROUNDING, rounding);
    };
    let constant = site.network[scales].constant.as_ref();
    let all = |test: fn(&f32) -> bool| constant.is_some_and(|scales| scales.to_f32().iter().all(test));
    if !is_nearest(node) || node.text(ROUNDING).is_some() || all(|&scale| scale >= 1.0) {
        configure(node, input, scales, "floor");
    } else if all(|&scale| scale <= 1.0) {
        configure(node, input, scales, "ceil");
    } else {
        let one = site.constant("one", Tensor::scalar(1f32));
        let shrinking = site.compute("shrinking", "Min", &[scales, one], &[]);
        let growing = site.compute("growing", "Max", &[scales, one], &[]);
        let shrunk = site.value("shrunk");
        let mut shrink = site.network.make_node("Resize", &[], &[shrunk]);
        configure(&mut shrink, input, shrinking, "ceil");
        site.before.push(shrink);
        configure(node, shrunk, growing, "floor");
    }
    Ok(())
}

/// Version 13 leaves out the inputs that were given as empty tensors, and has one rule for coordinates less.
pub(super) fn drop_placeholders(site: &mut Site, node: &mut Node) -> Result<()> {
    let has_sizes = node.input(3).is_some();
    for slot in [1, 2] {
        let is_empty = site.network.constant_input(node, slot).is_some_and(|tensor| tensor.count() == 0);
        if node.input(slot).is_some() && (is_empty || slot == 2 && has_sizes) {
            node.inputs[slot] = None;
        }
    }
    if node.text(COORDINATES) == Some("tf_half_pixel_for_nn") {
        if !is_nearest(node) || node.text(ROUNDING) != Some("floor") {
            bail!("`tf_half_pixel_for_nn` has a successor only for the nearest pixel, rounded down");
        }
        // Its coordinates are those of `half_pixel` plus a half.
        set_text(node, COORDINATES, "half_pixel");
        set_text(node, ROUNDING, "round_prefer_ceil");
    }
    Ok(())
}
