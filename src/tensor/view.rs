//! Borrowed float activations, as the executor holds them.

/// Where a layer's activations keep their channels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ChannelAxis {
    /// `[batch, channel, spatial...]`
    Second,
    /// `[..., channel]`
    Last,
}

/// A float activation, or a run of whole innermost rows of it.
#[derive(Debug, Clone, Copy)]
pub struct View<'a> {
    /// The shape of the whole tensor, as the network sees it.
    pub shape: &'a [usize],
    /// Axis 1 of `shape` is stored innermost; the other axes keep their order.
    pub channels_last: bool,
    /// The position of `data[0]` in the whole tensor's storage.
    pub offset: usize,
    pub data: &'a [f32],
}

impl View<'_> {
    /// The number of channels, and how many neighbouring stored elements belong to one channel.
    pub fn channel_layout(&self, axis: ChannelAxis) -> (usize, usize) {
        match (axis, self.shape, self.channels_last) {
            (ChannelAxis::Second, [_, channels, ..], true) => (*channels, 1),
            (ChannelAxis::Second, [_, channels, spatial @ ..], false) => (*channels, spatial.iter().product()),
            (_, [_, second, .., last], true) => (*last, *second),
            (_, shape, _) => (shape.last().copied().unwrap_or(1), 1),
        }
    }
}
