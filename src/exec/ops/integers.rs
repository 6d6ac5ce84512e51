//! Exact arithmetic on integers and truth values, which is mostly arithmetic on shapes, and comparisons.

use std::cmp::Ordering;

use super::Op;
use crate::error::{Error, Result, bail};
use crate::exec::array::{Array, Layout, broadcast};
use crate::exec::call::{Call, Outcome};
use crate::exec::kernels::pointwise::Unary;
use crate::tensor::{DType, Tensor};

/// The first two inputs, stretched to their joint shape in standard layout.
fn operands(call: &Call<'_>) -> Result<[Array; 2]> {
    if call.node.attribute("axis").is_some() {
        bail!("cannot broadcast along `axis`, as operator sets before 7 did");
    }
    let (left, right) = (call.input(0)?, call.input(1)?);
    let layout = Layout::standard(broadcast(left.shape(), right.shape())?);
    Ok([left.stretched(layout.clone())?, right.stretched(layout)?])
}

fn like(model: &Array, values: Vec<i64>) -> Result<Outcome> {
    Ok(Array::from(Tensor::from_vec(model.shape(), values)).cast(model.dtype)?.into())
}

/// The values as `i64`. Fails for unsigned ones that are too large for it.
fn signed(array: &Array) -> Result<Vec<i64>> {
    let values = array.integers()?;
    if array.dtype == DType::U64 && values.iter().any(|&value| value < 0) {
        bail!("cannot compute with integers beyond 63 bits");
    }
    Ok(values)
}

pub fn arithmetic(call: &mut Call<'_>) -> Result<Outcome> {
    let first = call.input(0)?;
    if first.dtype.is_float() {
        return Ok(Outcome::Declined);
    }
    let each = |function: &dyn Fn(i64) -> i64| like(first, signed(first)?.into_iter().map(function).collect());
    let function: fn(i64, i64) -> Option<i64> = match (call.node.op.as_str(), &call.step.op) {
        ("Neg", _) => return each(&i64::wrapping_neg),
        ("Abs", _) => return each(&i64::wrapping_abs),
        ("Sign", _) => return each(&i64::signum),
        ("Not", _) => return each(&|x| i64::from(x == 0)),
        (_, Op::Unary(Unary::Clamp(..))) => {
            let bound = |slot, open| {
                Ok::<_, Error>(call.list(slot, "")?.and_then(|list| list.first().copied()).unwrap_or(open))
            };
            let (low, high) = (bound(1, if call.node.is("Relu") { 0 } else { i64::MIN })?, bound(2, i64::MAX)?);
            return each(&|x| x.max(low).min(high));
        }
        ("Add" | "Sum", _) => |a, b| Some(a.wrapping_add(b)),
        ("Sub", _) => |a, b| Some(a.wrapping_sub(b)),
        ("Mul", _) => |a, b| Some(a.wrapping_mul(b)),
        ("Div", _) => i64::checked_div,
        ("Pow", _) if !call.input(1)?.dtype.is_float() => |a, b| a.checked_pow(b.try_into().ok()?),
        ("Mod", _) if call.flag("fmod", false) => i64::checked_rem,
        ("Mod", _) => {
            |a, b| a.checked_rem(b).map(|rest| if rest != 0 && (rest < 0) != (b < 0) { rest + b } else { rest })
        }
        ("Min", _) => |a, b| Some(a.min(b)),
        ("Max", _) => |a, b| Some(a.max(b)),
        ("And", _) => |a, b| Some(i64::from(a != 0 && b != 0)),
        ("Or", _) => |a, b| Some(i64::from(a != 0 || b != 0)),
        ("Xor", _) => |a, b| Some(i64::from((a != 0) != (b != 0))),
        _ => return Ok(Outcome::Declined),
    };
    let [left, right] = operands(call)?;
    let apply = |(a, b)| function(a, b).ok_or_else(|| Error::new(format!("{a} and {b} have no integer result")));
    like(&left, signed(&left)?.into_iter().zip(signed(&right)?).map(apply).collect::<Result<_>>()?)
}

pub fn compare(call: &mut Call<'_>) -> Result<Outcome> {
    let accepts = match call.node.op.as_str() {
        "Equal" => Ordering::is_eq,
        "Less" => Ordering::is_lt,
        "LessOrEqual" => Ordering::is_le,
        "Greater" => Ordering::is_gt,
        _ => Ordering::is_ge,
    };
    fn fill<T: PartialOrd>(out: &mut [u8], left: &[T], right: &[T], accepts: fn(Ordering) -> bool) {
        let [less, equal, greater] = [Ordering::Less, Ordering::Equal, Ordering::Greater].map(accepts);
        for ((truth, a), b) in out.iter_mut().zip(left).zip(right) {
            *truth = u8::from((less & (a < b)) | (equal & (a == b)) | (greater & (a > b)));
        }
    }
    let [left, right] = operands(call)?;
    let layout = left.layout.clone();
    let truths = if left.dtype.is_float() {
        let (left, right) = (left.floats()?, right.floats()?);
        Array::build(DType::Bool, layout, |out, _| fill(out, &left, &right, accepts))
    } else {
        let (left, right) = (signed(&left)?, signed(&right)?);
        Array::build(DType::Bool, layout, |out, _| fill(out, &left, &right, accepts))
    };
    Ok(truths?.into())
}

pub fn range(call: &mut Call<'_>) -> Result<Outcome> {
    let bounds = [call.input(0)?, call.input(1)?, call.input(2)?];
    if bounds.iter().any(|bound| bound.count() != 1) || bounds[2].floats()?[0] == 0.0 {
        bail!("start, limit and delta must be single numbers, and delta not zero");
    }
    let values = if bounds[0].dtype.is_float() {
        let (start, limit, delta) = (bounds[0].floats()?[0], bounds[1].floats()?[0], bounds[2].floats()?[0]);
        let count =
            Layout::standard([(f64::from(limit - start) / f64::from(delta)).ceil() as usize]).checked_count()?;
        Tensor::vector((0..count).map(|index| start + index as f32 * delta).collect())
    } else {
        let (start, limit, delta) = (bounds[0].integers()?[0], bounds[1].integers()?[0], bounds[2].integers()?[0]);
        let span = if (limit > start) == (delta > 0) { limit.abs_diff(start) } else { 0 };
        let count = Layout::standard([span.div_ceil(delta.unsigned_abs().max(1)) as usize]).checked_count()?;
        Tensor::vector((0..count as i64).map(|index| start.wrapping_add(index.wrapping_mul(delta))).collect())
    };
    Ok(Array::from(values).cast(bounds[0].dtype)?.into())
}
