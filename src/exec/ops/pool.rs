//! Max and average pooling.

use super::layer::window_axis;
use crate::error::{Result, bail};
use crate::exec::array::Layout;
use crate::exec::call::{Call, Outcome, sizes};
use crate::exec::kernels::geometry::Geometry;
use crate::exec::kernels::sliding::{Fold, slide};
use crate::ir::{Padding, operators};

pub fn pool(call: &mut Call<'_>) -> Result<Outcome> {
    let Some((geometry, fold, layout)) = windows(call)? else { return Ok(Outcome::Declined) };
    let input = call.input(0)?.arranged(true)?;
    let data = input.floats()?;
    call.produce(layout, |sink| slide(&geometry, &data, fold, sink))
}

/// Where the windows lie, what they compute and the result's layout. `None` for a form that has no kernel here.
pub fn windows(call: &Call<'_>) -> Result<Option<(Geometry, Fold<'static>, Layout)>> {
    let input = call.input(0)?;
    let kernel = sizes(call.node.ints("kernel_shape").unwrap_or_default())?;
    if !input.dtype.is_float() || !call.has_one_output() || !(1..=3).contains(&kernel.len()) {
        return Ok(None);
    }
    Layout::standard(&kernel[..]).checked_count()?;
    let Some(window) = operators::onnx::window(call.node, &kernel) else { bail!("its window is not well formed") };
    let misfit = || format!("the kernel {kernel:?} does not fit the input of shape {:?}", input.shape());
    let (batch, channels, spatial) = match input.shape() {
        [batch, channels, spatial @ ..] if spatial.len() == kernel.len() && !kernel.contains(&0) => {
            (*batch, *channels, spatial)
        }
        _ => bail!("{}", misfit()),
    };

    let mut axes = Vec::new();
    let mut padded = [usize::MAX; 3];
    for (index, &size) in spatial.iter().enumerate() {
        let mut axis = window_axis(&window, index, size);
        if let Padding::Explicit(pads) = &window.padding {
            let length = axis.before + size + pads[index].1;
            padded[3 - kernel.len() + index] = length;
            // One more window may hang over the end, as long as it starts before the padding there.
            let is_cut_short = axis.output == 0 || axis.reach() < length;
            axis.output += usize::from(
                call.flag("ceil_mode", false) && is_cut_short && axis.output * axis.stride < axis.before + size,
            );
        }
        if axis.output == 0 || size == 0 {
            bail!("{}", misfit());
        }
        axes.push(axis);
    }
    let fold = match call.node.op.as_str() {
        "MaxPool" => Fold::Max,
        _ => Fold::Mean { padded: call.flag("count_include_pad", false).then_some(padded) },
    };
    let shape: Vec<_> = [batch, channels].into_iter().chain(axes.iter().map(|axis| axis.output)).collect();
    Ok(Some((Geometry::new(batch, channels, &axes), fold, Layout::new(shape, true))))
}
