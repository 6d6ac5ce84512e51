//! The encoding of a node's attributes.

use bytes::Bytes;

use super::field::{attribute::*, sparse_tensor, tensor as stored};
use super::side_files::{SideDraft, SideFiles};
use super::tensor;
use super::wire::{Draft, Message};
use crate::error::{Result, bail};
use crate::ir::{Attribute, GraphId, Node};
use crate::tensor::{DType, Tensor};

/// The field that holds each kind of attribute that we interpret, in the order of their type codes from 1.
const KINDS: [u32; 7] = [FLOAT, INT, STRING, TENSOR, GRAPH, FLOATS, INTS];
const SPARSE_TENSOR_CODE: i64 = 11;
/// Where a Constant node holds a sparse tensor.
pub const SPARSE_VALUE: &str = "sparse_value";

/// The field that holds the attribute's value, if we interpret its kind. Old files give no type code.
fn kind(attribute: &Message) -> Result<Option<u32>> {
    Ok(match attribute.int(TYPE)? {
        0 => KINDS.into_iter().find(|&kind| attribute.has(kind)),
        code => (1..).zip(KINDS).find(|(known, _)| *known == code).map(|(_, kind)| kind),
    })
}

/// The graph that an attribute holds, if it is of that kind.
pub fn body(attribute: &Message) -> Result<Option<Message>> {
    (kind(attribute)? == Some(GRAPH)).then(|| attribute.message(GRAPH)).transpose()
}

/// The fields that are neither the name nor the value of an interpreted attribute.
pub fn notes(attribute: &Message) -> Bytes {
    attribute.except(&[&KINDS[..], &[NAME, TYPE, REFERENCE]].concat())
}

/// Reads any attribute but a [`body`].
pub fn read(attribute: &Message, side_files: &mut SideFiles) -> Result<Attribute> {
    Ok(match kind(attribute)? {
        Some(FLOAT) => Attribute::Float(attribute.floats(FLOAT)?.pop().unwrap_or_default()),
        Some(INT) => Attribute::Int(attribute.int(INT)?),
        Some(FLOATS) => Attribute::Floats(attribute.floats(FLOATS)?),
        Some(INTS) => Attribute::Ints(attribute.ints(INTS)?),
        Some(TENSOR) => Attribute::Tensor(tensor::read(&attribute.message(TENSOR)?, side_files)?),
        Some(STRING) if str::from_utf8(&attribute.bytes(STRING)).is_ok() => Attribute::Text(attribute.text(STRING)),
        _ => opaque(attribute)?,
    })
}

fn opaque(attribute: &Message) -> Result<Attribute> {
    let mut tensors: Vec<_> = attribute.messages(TENSORS).collect();
    for sparse in attribute.messages(SPARSE_TENSOR).chain(attribute.messages(SPARSE_TENSORS)) {
        let sparse = sparse?;
        tensors.extend([sparse.message(sparse_tensor::VALUES), sparse.message(sparse_tensor::INDICES)]);
    }
    for stored in tensors {
        // Written back unchanged, it would point at a file that is not beside the output.
        if tensor::is_external(&stored?)? {
            bail!("sparse tensors and lists of tensors cannot have their data in a side file");
        }
    }
    Ok(Attribute::Opaque(attribute.except(&[NAME])))
}

/// A sparse tensor as the [`SPARSE_VALUE`] of a Constant node.
pub fn from_sparse(sparse: &Bytes) -> Result<Attribute> {
    opaque(&Message::parse(Draft::default().bytes(SPARSE_TENSOR, sparse).int(TYPE, SPARSE_TENSOR_CODE).into_bytes())?)
}

/// The element type of a [`SPARSE_VALUE`].
pub fn sparse_dtype(opaque: &Bytes) -> Option<DType> {
    let sparse = Message::parse(opaque.clone()).ok()?.message(SPARSE_TENSOR).ok()?;
    sparse.message(sparse_tensor::VALUES).ok()?.int(stored::DATA_TYPE).ok().map(tensor::dtype_of_code)
}

/// A node's list of strings. Empty if it has none of that name.
pub fn texts(node: &Node, name: &str) -> Vec<String> {
    let fields = match node.attribute(name) {
        Some(Attribute::Opaque(fields)) => fields,
        Some(Attribute::Text(only)) => return vec![only.clone()],
        _ => return Vec::new(),
    };
    let fields = Message::parse(fields.clone()).unwrap_or_default();
    fields.all(STRINGS).map(|text| String::from_utf8_lossy(&text).into_owned()).collect()
}

/// What a Constant node with this attribute gives, unless that is sparse or text.
pub fn constant(attribute: &Attribute) -> Option<Tensor> {
    Some(match attribute {
        Attribute::Tensor(tensor) => tensor.clone(),
        Attribute::Int(value) => Tensor::scalar(*value),
        Attribute::Ints(values) => Tensor::vector(values.clone()),
        Attribute::Float(value) => Tensor::scalar(*value),
        Attribute::Floats(values) => Tensor::vector(values.clone()),
        _ => return None,
    })
}

/// Encodes an attribute. `body` gives the encoding of a graph.
pub fn write(
    name: &str,
    attribute: &Attribute,
    side: Option<&mut SideDraft>,
    body: impl FnOnce(GraphId, Option<&mut SideDraft>) -> Result<Draft>,
) -> Result<Draft> {
    let draft = Draft::default().text(NAME, name);
    let (kind, draft) = match attribute {
        Attribute::Float(value) => (FLOAT, draft.float(FLOAT, *value)),
        Attribute::Int(value) => (INT, draft.int(INT, *value)),
        Attribute::Text(text) => (STRING, draft.text(STRING, text)),
        Attribute::Tensor(value) => (TENSOR, draft.message(TENSOR, tensor::write(value, side))),
        Attribute::Graph(graph) => (GRAPH, draft.message(GRAPH, body(*graph, side)?)),
        Attribute::Floats(values) => (FLOATS, values.iter().fold(draft, |draft, &value| draft.float(FLOATS, value))),
        Attribute::Ints(values) => (INTS, values.iter().fold(draft, |draft, &value| draft.int(INTS, value))),
        Attribute::Opaque(fields) => return Ok(draft.raw(fields)),
        Attribute::Rounding(_) => bail!("a simulation cannot be written as ONNX"),
    };
    Ok(draft.int(TYPE, KINDS.iter().take_while(|&&known| known != kind).count() as i64 + 1))
}
