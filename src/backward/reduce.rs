//! Gradients of reductions and global pools.

use super::arrays::{apply, collapsed, divide, equal, multiply, output, reshape, scale, subtract, sum_to};
use super::elementwise::sign;
use crate::error::{Result, bail};
use crate::exec::array::Array;
use crate::exec::call::Call;
use crate::exec::kernels::pointwise::Unary;
use crate::exec::ops::reduce::reduced_axes;

pub fn reduction(call: &Call<'_>, gradient: &Array) -> Result<Array> {
    let (x, reduced) = (call.input(0)?, reduced_axes(call)?);
    let kept = collapsed(x.shape(), |axis| reduced[axis]);
    let (gradient, y) = (reshape(gradient, &kept)?, reshape(output(call)?, &kept)?);
    let spread = |array: Array| array.stretched(x.layout.clone());
    match call.node.op.as_str() {
        "ReduceSum" => spread(gradient),
        "ReduceMean" | "GlobalAveragePool" => spread(scale(&gradient, y.count() as f32 / x.count() as f32)?),
        "ReduceMax" | "ReduceMin" | "GlobalMaxPool" => {
            // Elements that tie share the gradient.
            let is_extreme = equal(x, &y)?;
            multiply(&is_extreme, &divide(&gradient, &sum_to(&is_extreme, &kept)?)?)
        }
        "ReduceL1" => multiply(&sign(x)?, &gradient),
        "ReduceL2" => multiply(x, &divide(&gradient, &y)?),
        "ReduceSumSquare" => multiply(x, &scale(&gradient, 2.0)?),
        "ReduceLogSum" => spread(divide(&gradient, &sum_to(x, &kept)?)?),
        "ReduceLogSumExp" => multiply(&apply(Unary::Exp, subtract(x, &y)?)?, &gradient),
        "ReduceProd" => divide(&spread(multiply(&gradient, &y)?)?, x),
        other => bail!("`{other}` has no rule"),
    }
}
