//! The layout, channels and size of an input that takes images.

use super::entry::Input;
use super::source::Layout;
use crate::ir::Format;

/// How an input holds an image.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Geometry {
    pub layout: Layout,
    pub channels: usize,
    /// Otherwise three are assumed.
    pub has_fixed_channels: bool,
    /// The height and width, where the network fixes them.
    pub size: [Option<u32>; 2],
    pub(super) has_batch_axis: bool,
    has_channel_axis: bool,
}

impl Geometry {
    /// `None` where the shape is not an image's. Where it fits both layouts, the format's usual one holds.
    pub fn of(input: &Input, format: Format, layout: Option<Layout>) -> Option<Self> {
        let rank = input.rank().unwrap_or(4);
        let spatial = |first: usize| [first, first + 1].map(|axis| input.size(axis).map(|size| size as u32));
        let first = rank.checked_sub(3).filter(|&first| first <= 1)?;
        let with = |layout: Layout, assumed_channels: Option<usize>| {
            let (channel_axis, height_axis) =
                if layout == Layout::Nchw { (first, first + 1) } else { (first + 2, first) };
            let channels = input.size(channel_axis).or(assumed_channels).filter(|count| matches!(count, 1 | 3 | 4))?;
            Some(Self {
                layout,
                channels,
                has_fixed_channels: input.size(channel_axis).is_some(),
                size: spatial(height_axis),
                has_batch_axis: rank == 4,
                has_channel_axis: true,
            })
        };
        let layouts = match (layout, format) {
            (Some(layout), _) => [layout; 2],
            (None, Format::Onnx) => [Layout::Nchw, Layout::Nhwc],
            (None, Format::Tflite) => [Layout::Nhwc, Layout::Nchw],
        };
        let first_with = |assumed| layouts.iter().find_map(|&layout| with(layout, assumed));
        if rank == 4 {
            return first_with(None).or_else(|| first_with(Some(3)));
        }
        let grey = Self {
            layout: Layout::Nchw,
            channels: 1,
            has_fixed_channels: true,
            size: spatial(1),
            has_batch_axis: true,
            has_channel_axis: false,
        };
        first_with(None).or(Some(grey))
    }

    pub(super) fn shape(&self, [height, width]: [usize; 2]) -> Vec<usize> {
        let batch = self.has_batch_axis.then_some(1).into_iter();
        let channels = self.has_channel_axis.then_some(self.channels);
        match self.layout {
            Layout::Nchw => batch.chain(channels).chain([height, width]).collect(),
            Layout::Nhwc => batch.chain([height, width]).chain(channels).collect(),
        }
    }
}
