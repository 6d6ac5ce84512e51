//! NonMaxSuppression.

use crate::error::{Result, bail};
use crate::exec::array::Array;
use crate::exec::call::{Call, Outcome};
use crate::tensor::Tensor;

/// The interval that a box covers on each of its two axes.
type Sides = [(f32, f32); 2];

pub fn suppress(call: &mut Call<'_>) -> Result<Outcome> {
    let (boxes, scores) = (call.input(0)?.arranged(false)?, call.input(1)?.arranged(false)?);
    let (classes, count) = match (boxes.shape(), scores.shape()) {
        (&[batch, count, 4], &[images, classes, scored]) if (batch, count) == (images, scored) => (classes, count),
        (boxes, scores) => bail!("boxes of shape {boxes:?} do not fit scores of shape {scores:?}"),
    };
    let number = |slot| call.optional(slot)?.map_or(Ok(None), |array| array.floats().map(|list| list.first().copied()));
    let (most, overlap_limit, threshold) = (number(2)?.unwrap_or(0.0) as usize, number(3)?.unwrap_or(0.0), number(4)?);
    let sides = |&[a, b, c, d]: &[f32; 4]| match call.flag("center_point_box", false) {
        true => [(a - c / 2.0, a + c / 2.0), (b - d / 2.0, b + d / 2.0)],
        false => [(a.min(c), a.max(c)), (b.min(d), b.max(d))],
    };
    let boxes: Vec<Sides> = boxes.floats()?.as_chunks().0.iter().map(sides).collect();

    let mut selected = Vec::new();
    for (row, scores) in scores.floats()?.chunks(count.max(1)).enumerate() {
        let (image, class) = (row / classes, row % classes);
        let boxes = &boxes[image * count..];
        let mut ranked: Vec<_> =
            (0..count).filter(|&index| threshold.is_none_or(|least| scores[index] > least)).collect();
        ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let mut kept: Vec<usize> = Vec::new();
        for index in ranked {
            if kept.len() < most && !kept.iter().any(|&other| overlap(boxes[index], boxes[other]) > overlap_limit) {
                kept.push(index);
                selected.extend([image, class, index].map(|number| number as i64));
            }
        }
    }
    Ok(Array::from(Tensor::from_vec([selected.len() / 3, 3], selected)).into())
}

/// Intersection over union.
fn overlap(a: Sides, b: Sides) -> f32 {
    let area = |sides: Sides| sides.iter().map(|(low, high)| (high - low).max(0.0)).product::<f32>();
    let shared = area([0, 1].map(|axis| (a[axis].0.max(b[axis].0), a[axis].1.min(b[axis].1))));
    shared / (area(a) + area(b) - shared)
}
