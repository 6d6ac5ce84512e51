//! The operators into which ONNX Runtime's optimizer fuses an encoder's embeddings and attention.

use itertools::iproduct;

use super::movers::{concatenate, gather, permute};
use crate::error::{Result, bail};
use crate::exec::array::{Array, Layout};
use crate::exec::buffer::Buffer;
use crate::exec::call::{Call, Outcome, sizes};
use crate::exec::kernels::gemm::{Packed, Rows, Start, Strided};
use crate::exec::kernels::pointwise::{Binary, Other};
use crate::exec::kernels::rows;
use crate::ir::Node;
use crate::tensor::Tensor;

/// Rows of `depth` times a matrix of `width` columns, whose rows and columns are `strides` apart.
fn multiply(
    left: &[f32],
    right: &[f32],
    [depth, width]: [usize; 2],
    strides: [usize; 2],
    start: Start<'_>,
) -> Vec<f32> {
    let offsets: Vec<_> = (0..depth).map(|row| row * strides[0]).collect();
    let right = Strided { data: bytemuck::cast_slice(right), rows: &offsets, width, column_stride: strides[1] };
    let (starts, run) = (Vec::from_iter((0..left.len()).step_by(depth)), 0..depth);
    let mut out = vec![0.0; starts.len() * width];
    let left = Rows { data: left, starts: &starts, runs: std::slice::from_ref(&run) };
    Packed::new(right, Buffer::scratch).multiply(left, start, &mut out, width, Default::default());
    out
}

/// Whether [`attention`] can run the node.
pub fn is_plain_attention(node: &Node) -> bool {
    ["do_rotary", "past_present_share_buffer"].iter().all(|name| node.int(name).unwrap_or(0) == 0)
}

/// The queries, keys and values, each as `[batch, head, token, channel]`.
fn project(call: &Call<'_>) -> Result<Vec<Array>> {
    let (input, weights) = (call.input(0)?.arranged(false)?, call.input(1)?);
    let heads = sizes(&[call.node.int("num_heads").unwrap_or(0)])?[0];
    let (&[batch @ (1..), tokens @ (1..), depth @ (1..)], &[rows, width]) = (input.shape(), weights.shape()) else {
        bail!("the input of shape {:?} does not fit weights of shape {:?}", input.shape(), weights.shape());
    };
    let widths = call.node.ints("qkv_hidden_sizes").map_or(Ok(vec![width / 3; 3]), sizes)?;
    let bias = call.optional(2)?.map_or(Ok(vec![0.0; width].into()), Array::floats)?;
    let fits_heads = |&own: &usize| (1..=width).contains(&own) && own.is_multiple_of(heads);
    let is_split = widths.len() == 3 && widths[0] == widths[1] && widths.iter().all(fits_heads);
    if !is_split || (rows, bias.len(), widths.iter().sum()) != (depth, width, width) {
        bail!("weights of shape {:?} do not fit the input, the bias or {heads} heads", weights.shape());
    }
    Layout::standard([batch, tokens, width]).checked_count()?;
    let (input, weights, mut first, mut parts) = (input.floats()?, weights.floats()?, 0, Vec::new());
    for own in widths {
        let product = multiply(&input, &weights[first..], [depth, own], [width, 1], Start::Bias(&bias[first..]));
        let split = Tensor::from_vec([batch, tokens, heads, own / heads], product).into();
        parts.push(permute(&split, &[0, 2, 1, 3])?);
        first += own;
    }
    Ok(parts)
}

/// For each sequence, query and key, whether the mask lets the one see the other.
fn visible(call: &Call<'_>, [batch, tokens, keys]: [usize; 3]) -> Result<Vec<bool>> {
    let Some(mask) = call.optional(3)? else { return Ok(vec![true; batch * tokens * keys]) };
    let values = mask.integers()?;
    let sees: &dyn Fn(usize, usize, usize) -> bool = match *mask.shape() {
        // The ends of the sequences, and then perhaps their starts.
        [count] if count == batch || count == 2 * batch => {
            &|row, _, key| (values.get(batch + row).copied().unwrap_or(0)..values[row]).contains(&(key as i64))
        }
        [rows, columns] if (rows, columns) == (batch, keys) => &|row, _, key| values[row * keys + key] > 0,
        _ if mask.shape() == [batch, tokens, keys] => {
            &|row, query, key| values[(row * tokens + query) * keys + key] > 0
        }
        _ => bail!("a mask of shape {:?} does not fit {batch} sequences of {keys} tokens", mask.shape()),
    };
    Ok(iproduct!(0..batch, 0..tokens, 0..keys).map(|(row, query, key)| sees(row, query, key)).collect())
}

pub fn attention(call: &mut Call<'_>) -> Result<Outcome> {
    let mut parts = project(call)?;
    if let Some(past) = call.optional(4)? {
        for (index, part) in (0..).zip(&mut parts[1..]) {
            *part = concatenate(&[gather(past, 0, &[], &[index])?, part.clone()], 2)?;
        }
    }
    let [queries, keys, values] = [parts[0].arranged(false)?, parts[1].arranged(false)?, parts[2].arranged(false)?];
    let (&[batch, heads, tokens, depth], &[.., total, width]) = (queries.shape(), values.shape()) else {
        bail!("the past keys and values must have five axes");
    };
    let all_scores = Layout::standard([batch, heads, tokens, total]);
    all_scores.checked_count()?;
    let bias = call.optional(5)?.map(|bias| bias.stretched(all_scores)).transpose()?;
    let (bias, visible) = (bias.as_ref().map(Array::floats).transpose()?, visible(call, [batch, tokens, total])?);
    let scale = call.node.float("scale").filter(|&scale| scale != 0.0).unwrap_or((depth as f32).sqrt().recip());
    let (filter, is_causal) =
        (call.node.float("mask_filter_value").unwrap_or(-1e4), call.flag("unidirectional", false));

    let (query_data, key_data, value_data, mut mixed) =
        (queries.floats()?, keys.floats()?, values.floats()?, Vec::new());
    for (head, queries) in query_data.chunks(tokens * depth).enumerate() {
        let mut scores = multiply(queries, &key_data[head * total * depth..], [depth, total], [1, depth], Start::Zero);
        for (at, (score, &is_seen)) in scores.iter_mut().zip(&visible[head / heads * tokens * total..]).enumerate() {
            let added = bias.as_ref().map_or(0.0, |bias| bias[head * tokens * total + at]);
            let is_ahead = is_causal && at % total > at / total + total - tokens;
            *score = if is_ahead { f32::MIN } else { *score * scale + added + if is_seen { 0.0 } else { filter } };
        }
        rows::softmax(&mut scores, total);
        mixed.extend(multiply(&scores, &value_data[head * total * width..], [total, width], [width, 1], Start::Zero));
    }
    let mixed = permute(&Tensor::from_vec([batch, heads, tokens, width], mixed).into(), &[0, 2, 1, 3])?;
    let mut outputs = vec![mixed.arranged(false)?.relabelled(Layout::standard([batch, tokens, heads * width]))];
    if !call.has_one_output() {
        let stacked = [&keys, &values].map(|part| part.relabelled(Layout::standard([&[1], part.shape()].concat())));
        outputs.push(concatenate(&stacked, 0)?);
    }
    Ok(outputs.into())
}

/// EmbedLayerNormalization: the normalized sum of three lookups, each sequence's length, and the sum itself.
pub fn embed(call: &mut Call<'_>) -> Result<Outcome> {
    let (ids, gain, shift) = (call.input(0)?, call.input(5)?.floats()?, call.input(6)?.floats()?);
    let (&[batch, tokens @ (1..)], width @ 1..) = (ids.shape(), gain.len()) else {
        bail!("the token ids must have two axes, not the shape {:?}", ids.shape());
    };
    let counted = Array::from(Tensor::vector((0..tokens as i64).collect()));
    let layout = Layout::standard([batch, tokens, width]);
    let mut sum = vec![0.0; layout.checked_count()?];
    for (indices, table) in [(Some(ids), 2), (call.optional(8)?.or(Some(&counted)), 3), (call.optional(1)?, 4)] {
        if let Some((indices, table)) = indices.zip(call.optional(table)?) {
            let rows = gather(table, 0, indices.shape(), &indices.integers()?)?.stretched(layout.clone())?;
            Binary::Add.apply(&mut sum, Other::Each(&rows.floats()?), false);
        }
    }
    let mut normalized = sum.clone();
    rows::standardize(&mut normalized, width, call.node.float("epsilon").unwrap_or(1e-12));
    for (x, (gain, shift)) in normalized.iter_mut().zip(gain.iter().zip(shift.iter()).cycle()) {
        *x = *x * gain + shift;
    }
    let mask = call.optional(7)?.map_or(Ok(vec![0; batch * tokens]), Array::integers)?;
    let lengths = mask.chunks(tokens).map(|row| row.iter().filter(|&&it| it == 1).count() as i32).collect();
    let [normalized, sum] = [normalized, sum].map(|values| Tensor::from_vec(&layout.shape[..], values));
    Ok(Vec::from([normalized, Tensor::vector(lengths), sum].map(Array::from)).into())
}
