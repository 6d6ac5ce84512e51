//! What a network's entries take, and the checks that make tensors into a sample.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::role::Role;
use super::source::Numbers;
use super::state::{self, States, head_size};
use crate::error::{Error, Result, bail, nearest};
use crate::format::tflite::signature_name;
use crate::ir::{Dim, Format, Graph, GraphId, Network, ValueId, Wiring};
use crate::sample::Sample;
use crate::settings::InputId;
use crate::tensor::{DType, Tensor};

/// The most elements in one input of one sample.
pub const MAX_ELEMENTS: usize = 1 << 28;

/// A graph that users call.
#[derive(Debug, Clone)]
pub struct Entry {
    pub graph: GraphId,
    pub name: String,
    pub format: Format,
    pub inputs: Vec<Input>,
    /// The sizes above 1 at which its outputs' axes are fixed. The number of classes is among them.
    pub output_sizes: Vec<usize>,
}

/// One input of an entry.
#[derive(Debug, Clone)]
pub struct Input {
    pub name: String,
    /// Its name in a TFLite signature, or else its name without TensorFlow's `:0`.
    pub short_name: String,
    pub dtype: DType,
    pub shape: Option<Vec<Dim>>,
    /// It is added to attention scores, so minus infinity is a proper value.
    is_additive_mask: bool,
}

#[cfg(any(test, fuzzing))]
pub fn conform(network: &Network, name: String, inputs: Vec<(InputId, Tensor)>) -> Result<Sample> {
    Ok(conform_step(network, &States::default(), name, inputs)?.1)
}

/// Checks tensors against the entry whose inputs they name, converts them to its types, and adds the state's zeros.
/// Also gives the hash by which a pipeline would order the sample.
pub fn conform_step(
    network: &Network,
    states: &States,
    name: String,
    inputs: Vec<(InputId, Tensor)>,
) -> Result<(blake3::Hash, Sample)> {
    let mut entries = Entry::all(network);
    let initial_states = states.take_out(&mut entries)?;
    let (entry, tensors) = first_fit(&entries, |entry| entry.arrange(entry.with_empty_cache(inputs.clone())))
        .map_err(|e| e.within(&name))?;
    let mut sample = entry.sample(name, tensors, None)?;
    for (input, tensor) in entry.inputs.iter().zip(&sample.inputs) {
        if !input.fits(tensor.shape()) {
            return Err(input.misfit(tensor.shape()).within(&sample.name));
        }
    }
    let hash = super::content_hash(&sample);
    state::start(&initial_states, &mut sample);
    Ok((hash, sample))
}

/// The entry that a sample feeds.
pub fn of<'a>(entries: &'a [Entry], sample: &Sample) -> &'a Entry {
    entries.iter().find(|entry| entry.graph == sample.graph).expect("samples are made by entries")
}

/// The entry of that name or, without a name, all of them.
pub fn named<'a>(entries: &'a [Entry], name: Option<&str>) -> Result<&'a [Entry]> {
    let Some(name) = name else { return Ok(entries) };
    let found = entries.iter().find(|entry| entry.name == name).map(std::slice::from_ref);
    found.ok_or_else(|| {
        let known = nearest(name, entries.iter().map(|entry| entry.name.as_str()), 8);
        Error::new(format!("the network has no signature `{name}`")).with_help(format!("it has {known}"))
    })
}

/// The first entry for which `attempt` succeeds. Failing all, the error is the first entry's.
pub fn first_fit<T>(entries: &[Entry], attempt: impl Fn(&Entry) -> Result<T>) -> Result<(&Entry, T)> {
    let mut first_error = None;
    for entry in entries {
        match attempt(entry) {
            Ok(made) => return Ok((entry, made)),
            Err(error) if entries.len() == 1 => return Err(error),
            Err(error) => {
                first_error.get_or_insert_with(|| error.within(format!("no signature fits; for `{}`", entry.name)));
            }
        }
    }
    Err(first_error.unwrap_or_else(|| Error::new("the network has nothing to call")))
}

impl Entry {
    /// The main one first.
    pub fn all(network: &Network) -> Vec<Self> {
        // The library asks for each sample, and only a cache with an open axis needs the wiring.
        let wiring = LazyCell::new(|| Wiring::new(network));
        let entry = |&id: &GraphId| {
            let graph = &network[id];
            let masks = additive_masks(graph);
            let input = |id: &ValueId| {
                let value = &network[*id];
                let in_signature = (network.format == Format::Tflite).then(|| signature_name(value)).flatten();
                let mut shape = value.shape.clone();
                if let (Some([.., last @ (Dim::Named(_) | Dim::Unknown)]), Some(Role::Past)) =
                    (shape.as_deref_mut(), Role::of(&value.name))
                    && let Some(size) = head_size(network, &wiring, *id)
                {
                    *last = Dim::Fixed(size);
                }
                Input {
                    name: value.name.clone(),
                    short_name: in_signature.unwrap_or_else(|| value.name.trim_end_matches(":0").to_owned()),
                    dtype: value.dtype.unwrap_or(DType::F32),
                    shape,
                    is_additive_mask: masks.contains(id),
                }
            };
            let inputs = graph.inputs.iter().map(input).collect();
            let dims = graph.outputs.iter().flat_map(|&output| network[output].shape.iter().flatten());
            let output_sizes = dims.filter_map(Dim::fixed).filter(|&size| size > 1).collect();
            Self { graph: id, name: graph.name.clone(), format: network.format, inputs, output_sizes }
        };
        network.entries.iter().map(entry).collect()
    }

    pub(super) fn position(&self, id: &InputId) -> Result<usize> {
        let names = || self.inputs.iter().map(|input| input.name.as_str());
        match id {
            InputId::Binding(binding) if *binding < self.inputs.len() => Ok(*binding),
            InputId::Binding(binding) => {
                let known = names().enumerate().map(|(index, name)| format!("{index} is `{name}`")).join(", ");
                Err(Error::new(format!("the network has no input with binding id {binding}")).with_help(known))
            }
            InputId::Name(name) => {
                let by_short_name = || self.inputs.iter().position(|input| input.short_name == *name);
                names().position(|known| known == name).or_else(by_short_name).ok_or_else(|| {
                    Error::new(format!("the network has no input `{name}`"))
                        .with_help(format!("its inputs include {}", nearest(name, names(), 6)))
                })
            }
        }
    }

    /// For each input, what the pipeline's table `key` gives for it.
    pub(super) fn by_input<'a, T>(
        &self,
        table: Option<&'a BTreeMap<String, T>>,
        key: &str,
    ) -> Result<Vec<Option<&'a T>>> {
        let mut given = vec![None; self.inputs.len()];
        for (name, value) in table.into_iter().flatten() {
            let position = self.position(&name.as_str().into());
            given[position.map_err(|error| error.at_key(format!("{key}.{name}")))?] = Some(value);
        }
        Ok(given)
    }

    /// Adds what a decoder takes before its first token, for those of its inputs that are not given.
    fn with_empty_cache(&self, mut given: Vec<(InputId, Tensor)>) -> Vec<(InputId, Tensor)> {
        let fed: BTreeSet<_> = given.iter().filter_map(|(id, _)| self.position(id).ok()).collect();
        let absent = (0..self.inputs.len()).filter(|position| !fed.contains(position));
        given.extend(absent.filter_map(|position| Some((position.into(), self.empty_cache(position)?))));
        given
    }

    /// What an input takes before a decoder's first token, if it belongs to the cache.
    pub(super) fn empty_cache(&self, position: usize) -> Option<Tensor> {
        let role = |input: &Input| Role::of(&input.short_name);
        let is_cache = matches!(role(&self.inputs[position]), Some(Role::Past | Role::UsesCache))
            && self.inputs.iter().any(|input| role(input) == Some(Role::Ids));
        is_cache.then(|| self.inputs[position].filled(&Numbers::All(0.0), &[0; 3]))?.ok()
    }

    /// Puts one thing for each input into the inputs' order.
    pub(super) fn arrange<T>(&self, given: Vec<(InputId, T)>) -> Result<Vec<T>> {
        let mut slots = self.inputs.iter().map(|_| None).collect_vec();
        for (id, thing) in given {
            let position = self.position(&id)?;
            if slots[position].replace(thing).is_some() {
                bail!("input `{}` is given twice", self.inputs[position].name);
            }
        }
        let absent = |input: &Input| Error::new(format!("nothing is given for input `{}`", input.name));
        slots.into_iter().zip(&self.inputs).map(|(slot, input)| slot.ok_or_else(|| absent(input))).collect()
    }

    /// Checks and converts one tensor for each input. They may be one row of a fixed batch.
    pub(super) fn sample(&self, name: String, tensors: Vec<Tensor>, label: Option<i64>) -> Result<Sample> {
        let inputs: Result<_> = self.inputs.iter().zip(&tensors).map(|(input, tensor)| input.take(tensor)).collect();
        Ok(Sample { inputs: inputs.map_err(|error| error.within(&name))?, name, graph: self.graph, label })
    }
}

/// The values that reach a softmax or an attention operator through nothing but additions and moves.
fn additive_masks(graph: &Graph) -> BTreeSet<ValueId> {
    const KEEPERS: &[&str] = &[
        "add",
        "sum",
        "where",
        "cast",
        "identity",
        "reshape",
        "unsqueeze",
        "squeeze",
        "expand",
        "tile",
        "slice",
        "transpose",
        "concat",
        "expand_dims",
        "broadcast_to",
        "strided_slice",
        "concatenation",
    ];
    let (mut before_softmax, mut added) = (BTreeSet::new(), BTreeSet::new());
    for node in graph.nodes.iter().rev() {
        let op = node.op.to_ascii_lowercase();
        let feeds = |values: &BTreeSet<ValueId>| node.output_values().any(|output| values.contains(&output));
        if op.ends_with("softmax") {
            before_softmax.extend(node.input_values());
        } else if op.ends_with("attention") {
            added.extend(node.inputs.iter().skip(3).flatten());
        } else if KEEPERS.contains(&op.as_str()) {
            let reaches_softmax = feeds(&before_softmax);
            if feeds(&added) || reaches_softmax && matches!(op.as_str(), "add" | "sum") {
                added.extend(node.input_values());
            } else if reaches_softmax {
                before_softmax.extend(node.input_values());
            }
        }
    }
    added
}

/// Whether `shape` has the rank and the fixed sizes of `dims`.
pub fn agrees(dims: &[Dim], shape: &[usize]) -> bool {
    dims.len() == shape.len()
        && dims.iter().zip(shape).all(|(dim, &size)| dim.fixed().is_none_or(|fixed| fixed == size))
}

/// The number of elements in one input of one sample, if it is within the limit.
pub fn element_count(shape: &[usize]) -> Result<usize> {
    match shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size)) {
        Some(count) if count <= MAX_ELEMENTS => Ok(count),
        _ => bail!("a sample of shape {shape:?} is over the limit of {MAX_ELEMENTS} elements"),
    }
}

impl Input {
    pub fn rank(&self) -> Option<usize> {
        self.shape.as_ref().map(Vec::len)
    }

    /// The size of an axis, where the network fixes it.
    pub fn size(&self, axis: usize) -> Option<usize> {
        self.shape.as_ref()?.get(axis)?.fixed()
    }

    /// Its type and shape, such as `float32[batch, 3, 224, 224]`.
    pub fn described(&self) -> String {
        let Some(dims) = &self.shape else { return self.dtype.to_string() };
        let word = |dim: &Dim| match dim {
            Dim::Fixed(size) => size.to_string(),
            Dim::Named(name) => name.clone(),
            Dim::Unknown => "?".into(),
        };
        format!("{}[{}]", self.dtype, dims.iter().map(word).join(", "))
    }

    pub(super) fn fits(&self, shape: &[usize]) -> bool {
        self.shape.as_ref().is_none_or(|dims| agrees(dims, shape))
    }

    /// Whether `shape` fits, or is one row of a batch that does.
    pub(super) fn fits_as_row(&self, shape: &[usize]) -> bool {
        match (self.shape.as_deref(), shape) {
            (Some([first, dims @ ..]), [1, rest @ ..]) if first.fixed() != Some(0) => agrees(dims, rest),
            _ => self.fits(shape),
        }
    }

    pub(super) fn misfit(&self, shape: &[usize]) -> Error {
        let error =
            Error::new(format!("input `{}` takes {}, but the sample is {shape:?}", self.name, self.described()));
        let &[batch, a, b, c] = shape else { return error };
        let turn = |found: &str, wanted: &str, axes: &str| {
            format!(
                "the sample has its channels {found} and the input has them {wanted}: save `array.transpose({axes})`"
            )
        };
        if self.fits_as_row(&[batch, c, a, b]) {
            error.with_help(turn("last", "first", "0, 3, 1, 2"))
        } else if self.fits_as_row(&[batch, b, c, a]) {
            error.with_help(turn("first", "last", "0, 2, 3, 1"))
        } else {
            error
        }
    }

    /// One row that repeats `numbers`. Open axes take their sizes from the end of `trailing`, or else 1.
    pub(super) fn filled(&self, numbers: &Numbers, trailing: &[usize]) -> Result<Tensor> {
        let numbers = numbers.as_slice();
        let rank = self.rank().unwrap_or(1);
        let size = |axis: usize| match self.size(axis) {
            Some(size) if axis > 0 || rank == 1 && size == numbers.len() => size,
            None if axis + 1 == rank && numbers.len() > 1 => numbers.len(),
            None if axis > 0 => trailing.iter().rev().nth(rank - 1 - axis).copied().unwrap_or(1),
            _ => 1,
        };
        let shape = (0..rank).map(size).collect_vec();
        let count = element_count(&shape)?;
        if numbers.len() != 1 && numbers.len() != count {
            bail!("`fill` has {} numbers for input `{}`, which takes {}", numbers.len(), self.name, self.described());
        }
        Ok(Tensor::from_vec(shape, numbers.iter().copied().cycle().take(count).collect()))
    }

    /// Zeros, as a state starts. Its open axes hold one element, or none in a cache.
    pub(super) fn initial_state(&self) -> Result<Tensor> {
        let open = |axis: usize| usize::from(axis == 0 || Role::of(&self.short_name) != Some(Role::Past));
        let shape = (0..self.rank().unwrap_or(0)).map(|axis| self.size(axis).unwrap_or(open(axis))).collect_vec();
        self.take(&Tensor::from_vec(&shape[..], vec![0f32; element_count(&shape)?]))
    }

    /// The tensor in this input's type, if its shape fits and its values survive.
    fn take(&self, tensor: &Tensor) -> Result<Tensor> {
        if !self.fits_as_row(tensor.shape()) {
            return Err(self.misfit(tensor.shape()));
        }
        let Some(converted) = tensor.cast(self.dtype) else {
            bail!("input `{}` takes {}, which cannot be made from {}", self.name, self.dtype, tensor.dtype());
        };
        let lost = if self.dtype.is_float() {
            let improper = |value: f32| !value.is_finite() & !(self.is_additive_mask & (value < 0.0));
            let values = converted.to_f32();
            // The scan without an early exit is vectorized.
            let any = values.iter().fold(false, |any, &value| any | improper(value));
            any.then(|| values.iter().position(|&value| improper(value))).flatten()
        } else if tensor.dtype() == self.dtype {
            None
        } else {
            let (before, after) = (tensor.to_f32(), converted.to_f32());
            before.iter().zip(after.iter()).position(|(before, after)| before != after)
        };
        let Some(index) = lost else { return Ok(converted) };
        let value = tensor.to_f32()[index];
        if value.is_finite() {
            bail!("input `{}` takes {}, which cannot hold {value} (element {index})", self.name, self.dtype);
        }
        let message = format!("input `{}` has {value} at element {index}", self.name);
        Err(Error::new(message).with_help("samples must be finite: repair this one or leave it out"))
    }
}
