//! Uses of an operator that some runtimes lack, by the names that target files give them.

use serde::Deserialize;

use crate::ir::{Dim, Network, Node, ValueId};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Form {
    /// A convolution with groups.
    Grouped,
    /// A TFLite resize with this option.
    HalfPixelCentres,
    /// A TFLite resize with this option.
    AlignedCorners,
    /// A TFLite resize by another factor than 2, 4 or 8 on both axes, or than 2 if bilinear with half-pixel centres.
    UnevenFactor,
    /// A TFLite slice with a size of -1.
    OpenSize,
    /// A TFLite strided slice with an ellipsis or a new axis.
    EllipsisOrNewAxis,
    /// A TFLite strided slice that runs backwards, or strides over the batch or the channels.
    IrregularStride,
}

impl Form {
    pub fn fits(self, network: &Network, node: &Node) -> bool {
        let is_set = |option| node.int(option).unwrap_or(0) != 0;
        let integers = |slot| network.constant_input(node, slot).map(|it| it.to_i64()).unwrap_or_default();
        match self {
            Self::Grouped => network.linear(node).is_some_and(|linear| linear.groups() > 1),
            Self::HalfPixelCentres => is_set("half_pixel_centers"),
            Self::AlignedCorners => is_set("align_corners"),
            Self::UnevenFactor => has_even_factor(network, node) == Some(false),
            Self::OpenSize => integers(2).contains(&-1),
            Self::EllipsisOrNewAxis => is_set("ellipsis_mask") || is_set("new_axis_mask"),
            Self::IrregularStride => {
                let mut from_last = integers(3).into_iter().rev().enumerate();
                from_last.any(|(axis, stride)| stride < 0 || stride > 1 && !(1..=2).contains(&axis))
            }
        }
    }
}

fn has_even_factor(network: &Network, resize: &Node) -> Option<bool> {
    let area = |value: Option<ValueId>| -> Option<Vec<usize>> {
        network[value?].shape.as_ref()?.get(1..3)?.iter().map(Dim::fixed).collect()
    };
    let (from, to) = (area(resize.input(0))?, area(resize.output(0))?);
    let inset = usize::from(Form::AlignedCorners.fits(network, resize));
    let only_doubles = resize.op == "RESIZE_BILINEAR" && Form::HalfPixelCentres.fits(network, resize);
    let scales_by = |factor: usize| {
        from.iter()
            .zip(&to)
            .all(|(&from, &to)| (from, to) == (1, 1) || from.saturating_sub(inset) * factor + inset == to)
    };
    Some(from == [1, 1] || [1, 2, 4, 8].into_iter().take(if only_doubles { 2 } else { 4 }).any(scales_by))
}
