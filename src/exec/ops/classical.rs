//! The operators of `ai.onnx.ml` on numbers, as scikit-learn's converter writes them.

use std::collections::HashMap;

use itertools::{Itertools, izip};

use super::movers::{concatenate, gather};
use crate::error::{Error, Result, bail};
use crate::exec::array::{Array, Layout};
use crate::exec::call::{Call, Outcome, sizes};
use crate::exec::kernels::pointwise::Unary;
use crate::exec::kernels::rows;
use crate::format::onnx::texts;
use crate::ir::{Attribute, Node};
use crate::tensor::{DType, Tensor};

type Run = fn(&mut Call<'_>) -> Result<Outcome>;

/// `None` for an operator, or a form of one, that is not covered.
pub fn find(node: &Node) -> Option<Run> {
    let is_other_type = |name: &str| name.ends_with("_strings") || name.ends_with("_tensor");
    let is_known = matches!(node.text("post_transform"), None | Some("NONE" | "SOFTMAX" | "LOGISTIC"));
    (is_known && !node.attributes.iter().any(|(name, _)| is_other_type(name))).then_some(())?;
    Some(match node.op.as_str() {
        "Scaler" | "Binarizer" | "Imputer" => each_feature,
        "Normalizer" => normalize,
        "ArrayFeatureExtractor" => extract,
        "FeatureVectorizer" => join,
        "OneHotEncoder" => one_hot,
        "LabelEncoder" => relabel,
        "LinearRegressor" | "LinearClassifier" => linear,
        "SVMRegressor" if node.int("one_class").unwrap_or(0) == 0 => support_vectors,
        "TreeEnsembleRegressor" => trees,
        _ => return None,
    })
}

/// The input's values, and the number of features in each row.
fn features(call: &Call<'_>) -> Result<(Vec<f32>, usize)> {
    let input = call.input(0)?.arranged(false)?;
    Ok((input.floats()?.into_owned(), input.shape().last().map_or(1, |&width| width.max(1))))
}

/// A list that may be given as floats or as integers.
fn numbers(node: &Node, names: &[&str]) -> Vec<f32> {
    let of = |name: &&str| match node.attribute(name)? {
        Attribute::Floats(values) => Some(values.clone()),
        Attribute::Ints(values) => Some(values.iter().map(|&value| value as f32).collect()),
        Attribute::Float(value) => Some(vec![*value]),
        Attribute::Int(value) => Some(vec![*value as f32]),
        _ => None,
    };
    names.iter().find_map(of).unwrap_or_default()
}

/// The entry for a feature, of a list that has one for each or one for all.
fn entry(list: &[f32], feature: usize, default: f32) -> f32 {
    list.get(feature).or(list.first()).copied().unwrap_or(default)
}

fn like_input(call: &Call<'_>, values: Vec<f32>) -> Result<Array> {
    Ok(Tensor::from_vec(call.input(0)?.shape(), values).into())
}

fn each_feature(call: &mut Call<'_>) -> Result<Outcome> {
    let (node, (values, width)) = (call.node, features(call)?);
    let first = numbers(node, &["offset", "threshold", "replaced_value_float", "replaced_value_int64"]);
    let second = numbers(node, &["scale", "imputed_value_floats", "imputed_value_int64s"]);
    let apply = |(x, feature): (f32, usize)| match (node.op.as_str(), entry(&first, feature, 0.0)) {
        ("Scaler", offset) => (x - offset) * entry(&second, feature, 1.0),
        ("Binarizer", threshold) => f32::from(x > threshold),
        (_, missing) if x == missing || x.is_nan() && missing.is_nan() => entry(&second, feature, x),
        _ => x,
    };
    let result = like_input(call, values.into_iter().zip((0..width).cycle()).map(apply).collect())?;
    let dtype = call.input(0)?.dtype;
    Ok(if node.op == "Scaler" || dtype.is_float() { result } else { result.cast(dtype)? }.into())
}

fn normalize(call: &mut Call<'_>) -> Result<Outcome> {
    let (mut values, width) = features(call)?;
    for row in values.chunks_mut(width) {
        let norm = match call.node.text("norm") {
            Some("L1") => row.iter().map(|x| x.abs()).sum(),
            Some("L2") => row.iter().map(|x| x * x).sum::<f32>().sqrt(),
            _ => row.iter().copied().fold(f32::MIN, f32::max),
        };
        row.iter_mut().filter(|_| norm != 0.0).for_each(|x| *x /= norm);
    }
    Ok(like_input(call, values)?.into())
}

fn extract(call: &mut Call<'_>) -> Result<Outcome> {
    let (input, indices) = (call.input(0)?, call.input(1)?.integers()?);
    let input = if input.rank() > 1 { input.clone() } else { input.relabelled(Layout::standard([1, input.count()])) };
    Ok(gather(&input, input.rank() - 1, &[indices.len()], &indices)?.into())
}

fn join(call: &mut Call<'_>) -> Result<Outcome> {
    let widths = sizes(call.node.ints("inputdimensions").unwrap_or_default())?;
    let part = |(slot, width): (usize, usize)| {
        let input = call.input(slot)?.cast(DType::F32)?;
        let rows = if input.rank() > 1 { input.shape()[0] } else { 1 };
        if rows.checked_mul(width) != Some(input.count()) {
            bail!("input {slot}, of shape {:?}, does not have rows of {width}", input.shape());
        }
        Ok(input.arranged(false)?.relabelled(Layout::standard([rows, width])))
    };
    let parts = widths.into_iter().enumerate().map(part).collect::<Result<Vec<_>>>()?;
    if parts.is_empty() { bail!("`inputdimensions` is missing") } else { Ok(concatenate(&parts, 1)?.into()) }
}

fn one_hot(call: &mut Call<'_>) -> Result<Outcome> {
    let (input, known) = (call.input(0)?, call.node.ints("cats_int64s").unwrap_or_default());
    let shape = [input.shape(), &[known.len()]].concat();
    Layout::standard(&shape[..]).checked_count()?;
    let flags = input.integers()?.into_iter().cartesian_product(known).map(|(given, known)| f32::from(given == *known));
    Ok(Array::from(Tensor::from_vec(shape, flags.collect())).into())
}

fn relabel(call: &mut Call<'_>) -> Result<Outcome> {
    let (node, (given, _)) = (call.node, features(call)?);
    let keys = numbers(node, &["keys_floats", "keys_int64s"]);
    let position = |x: &f32| keys.iter().position(|key| key == x || key.is_nan() && x.is_nan());
    if let Some(values) = node.ints("values_int64s") {
        let label = |x| position(x).and_then(|at| values.get(at).copied()).or(node.int("default_int64")).unwrap_or(-1);
        return Ok(Array::from(Tensor::from_vec(call.input(0)?.shape(), given.iter().map(label).collect())).into());
    }
    let values = node.floats("values_floats").unwrap_or_default();
    let label = |x| position(x).and_then(|at| values.get(at).copied()).or(node.float("default_float")).unwrap_or(0.0);
    Ok(like_input(call, given.iter().map(label).collect())?.into())
}

/// Rows of scores after the node's `post_transform`.
fn scores(node: &Node, mut scores: Vec<f32>, width: usize) -> Array {
    match node.text("post_transform") {
        Some("SOFTMAX") => rows::softmax(&mut scores, width),
        Some("LOGISTIC") => Unary::Sigmoid.apply(&mut scores),
        _ => {}
    }
    Tensor::from_vec([scores.len() / width, width], scores).into()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    izip!(a, b).map(|(a, b)| a * b).sum()
}

fn linear(call: &mut Call<'_>) -> Result<Outcome> {
    let (node, (values, width)) = (call.node, features(call)?);
    let (weights, biases) = (numbers(node, &["coefficients"]), numbers(node, &["intercepts"]));
    let (count, labels) = (weights.len() / width, node.ints("classlabels_ints"));
    if count == 0 || count * width != weights.len() || labels.is_some_and(|labels| labels.len() != count) {
        bail!("{} coefficients do not fit rows of {width} features and the classes", weights.len());
    }
    Layout::standard([values.len() / width, count]).checked_count()?;
    let pairs = values.chunks(width).cartesian_product(weights.chunks(width).enumerate());
    let sums = pairs.map(|(row, (index, weights))| dot(row, weights) + entry(&biases, index, 0.0)).collect_vec();
    let best = |row: &[f32]| row.iter().position_min_by(|a, b| b.total_cmp(a)).unwrap_or(0);
    let chosen = labels.map(|labels| Tensor::vector(sums.chunks(count).map(|row| labels[best(row)]).collect()).into());
    Ok(chosen.into_iter().chain([scores(node, sums, count)]).collect_vec().into())
}

fn support_vectors(call: &mut Call<'_>) -> Result<Outcome> {
    let (node, (values, width)) = (call.node, features(call)?);
    let [weights, vectors, offset, parameters] =
        ["coefficients", "support_vectors", "rho", "kernel_params"].map(|name| numbers(node, &[name]));
    let [gamma, shift, degree] = [0, 1, 2].map(|at| parameters.get(at).copied().unwrap_or(0.0));
    let kernel = |row: &[f32], vector: &[f32]| match node.text("kernel_type") {
        Some("POLY") => (gamma * dot(row, vector) + shift).powf(degree),
        Some("SIGMOID") => (gamma * dot(row, vector) + shift).tanh(),
        Some("RBF") => (-gamma * izip!(row, vector).map(|(a, b)| (a - b) * (a - b)).sum::<f32>()).exp(),
        _ => dot(row, vector),
    };
    let sum = |row: &[f32]| match vectors.is_empty() {
        true => dot(row, &weights),
        false => izip!(vectors.chunks(width), &weights).map(|(vector, weight)| weight * kernel(row, vector)).sum(),
    };
    Ok(scores(node, values.chunks(width).map(|row| sum(row) + entry(&offset, 0, 0.0)).collect(), 1).into())
}

fn trees(call: &mut Call<'_>) -> Result<Outcome> {
    let (node, (values, width)) = (call.node, features(call)?);
    let ints = |name| node.ints(name).unwrap_or_default();
    let count = sizes(&[node.int("n_targets").unwrap_or(1).max(1)])?[0];
    Layout::standard([values.len() / width, count]).checked_count()?;
    let (modes, limits) = (texts(node, "nodes_modes"), numbers(node, &["nodes_values"]));
    let places: HashMap<_, _> = izip!(ints("nodes_treeids"), ints("nodes_nodeids")).zip(0usize..).collect();
    let leaves = izip!(ints("target_treeids"), ints("target_nodeids"))
        .zip(izip!(ints("target_ids"), numbers(node, &["target_weights"])))
        .into_group_map();
    let roots = izip!(ints("nodes_treeids"), ints("nodes_nodeids")).unique_by(|(tree, _)| **tree).collect_vec();
    let leaf = |row: &[f32], (tree, mut id)| {
        for _ in 0..places.len() {
            let at = *places.get(&(tree, id))?;
            if modes.get(at)? == "LEAF" {
                return Some((tree, id));
            }
            let (x, limit) = (*row.get(usize::try_from(*ints("nodes_featureids").get(at)?).ok()?)?, *limits.get(at)?);
            let holds = match modes[at].as_str() {
                _ if x.is_nan() && ints("nodes_missing_value_tracks_true").get(at) == Some(&1) => true,
                "BRANCH_LEQ" => x <= limit,
                "BRANCH_LT" => x < limit,
                "BRANCH_GTE" => x >= limit,
                "BRANCH_GT" => x > limit,
                "BRANCH_EQ" => x == limit,
                _ => x != limit,
            };
            id = ints(if holds { "nodes_truenodeids" } else { "nodes_falsenodeids" }).get(at)?;
        }
        None
    };
    let (bases, mut sums) = (numbers(node, &["base_values"]), Vec::new());
    for row in values.chunks(width) {
        let reached: Option<Vec<_>> = roots.iter().map(|&root| leaf(row, root)).collect();
        let reached =
            reached.ok_or_else(|| Error::new("a tree leads to no leaf, or reads a feature that is not there"))?;
        for target in 0..count {
            let votes = reached.iter().filter_map(|leaf| leaves.get(leaf)).flatten();
            let votes = votes.filter(|(id, _)| **id == target as i64).map(|(_, weight)| *weight);
            let vote = match node.text("aggregate_function") {
                Some("AVERAGE") => Some(votes.sum::<f32>() / roots.len() as f32),
                Some("MIN") => votes.reduce(f32::min),
                Some("MAX") => votes.reduce(f32::max),
                _ => Some(votes.sum()),
            };
            sums.push(vote.unwrap_or(0.0) + entry(&bases, target, 0.0));
        }
    }
    Ok(scores(node, sums, count).into())
}
