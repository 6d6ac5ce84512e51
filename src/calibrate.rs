//! Runs a float network over samples, and gathers what its activations hold.

mod axes;
mod padding;
mod peaks;
mod run;
mod runnable;
mod statistics;

pub use axes::{Axes, channel_axes, channel_rows};
pub use padding::{Padding, Tokens};
pub use peaks::{KEPT_PEAKS, Peaks, extremes};
pub use run::{SampleRun, observe, refuse_non_finite};
pub use runnable::{Cut, Runnable, SelectionKind};
pub use statistics::{Statistics, Wanted};
