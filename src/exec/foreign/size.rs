//! Checks the result's size for operators that can make a tensor much larger, since rten has no limit of its own.

use std::collections::HashMap;

use crate::error::Result;
use crate::exec::array::{Array, Item, Layout, broadcast};
use crate::ir::Node;

/// Refuses a node whose result, or largest intermediate, is past the limit. Wrong shapes are left to rten.
pub fn check(node: &Node, present: &[Item]) -> Result<()> {
    let mut present = present.iter();
    let inputs: Vec<_> = node.inputs.iter().map(|slot| slot.and_then(|_| present.next()?.array().ok())).collect();
    largest_shape(node, &inputs).map_or(Ok(()), |shape| Layout::standard(shape).checked_count().map(drop))
}

fn largest_shape(node: &Node, inputs: &[Option<&Array>]) -> Option<Vec<usize>> {
    let input = |slot: usize| *inputs.get(slot)?;
    let shape = |slot| input(slot).map(Array::shape);
    let number = |slot| input(slot)?.floats().ok()?.first().map(|&number| number as usize);
    let first = shape(0)?;
    let rows = |shape: &[usize]| Some(shape.split_last()?.1.to_vec());
    Some(match node.op.as_str() {
        "Sum" | "Mean" | "Min" | "Max" => {
            inputs.iter().flatten().try_fold(Vec::new(), |all, one| broadcast(&all, one.shape()).ok())?
        }
        "OneHot" => [first, &[number(1)?]].concat(),
        "DFT" => {
            let axis = input(2).and_then(|axis| axis.integers().ok()?.first().copied()).or(node.int("axis"));
            let mut shape = first.to_vec();
            shape[axis.unwrap_or(-2).checked_rem_euclid(first.len() as i64)? as usize] = number(1)?;
            shape
        }
        "STFT" => {
            let frame = number(3).or(input(2).map(Array::count))?;
            vec![first.first().copied()?, first.get(1)?.checked_div(number(1)?)? + 1, frame]
        }
        "GatherND" => {
            let indexed = usize::try_from(node.int("batch_dims").unwrap_or(0)).ok()?.checked_add(*shape(1)?.last()?)?;
            [&rows(shape(1)?)?, first.get(indexed..)?].concat()
        }
        "GridSample" => [&rows(shape(1)?)?, first.get(1..2)?].concat(),
        "Attention" => [&rows(first)?[..], &[*rows(shape(1)?)?.last()?]].concat(),
        "Einsum" => einsum(node.text("equation")?, inputs),
        _ => return None,
    })
}

/// The sizes of the letters that the result keeps, and of the axes that an ellipsis stands for.
fn einsum(equation: &str, inputs: &[Option<&Array>]) -> Vec<usize> {
    let equation = equation.replace(' ', "");
    let (terms, result) = equation.split_once("->").unzip();
    let terms = terms.unwrap_or(&equation);
    let (mut sizes, mut unnamed) = (HashMap::new(), Vec::new());
    for (term, shape) in terms.split(',').zip(inputs.iter().flatten().map(|input| input.shape())) {
        let (before, after) = term.split_once("...").unwrap_or((term, ""));
        for (letter, &size) in before.chars().zip(shape).chain(after.chars().rev().zip(shape.iter().rev())) {
            sizes.entry(letter).and_modify(|known: &mut usize| *known = size.max(*known)).or_insert(size);
        }
        let middle = shape.get(before.len()..shape.len().saturating_sub(after.len())).unwrap_or_default();
        unnamed = broadcast(&unnamed, middle).unwrap_or(unnamed);
    }
    let is_kept = |letter: char| result.map_or(terms.matches(letter).count() == 1, |result| result.contains(letter));
    unnamed.extend(terms.chars().filter(|&letter| is_kept(letter)).filter_map(|letter| sizes.remove(&letter)));
    unnamed
}
