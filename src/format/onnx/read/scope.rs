//! What names mean at one place in a file.

use std::collections::HashMap;

use bytes::Bytes;

use crate::error::{Result, bail};
use crate::format::onnx::field::{attribute, node};
use crate::format::onnx::wire::Message;
use crate::ir::ValueId;

/// The names of one graph or one call of a function.
#[derive(Default)]
pub struct Scope<'a> {
    /// `None` for a function's input that the caller left out.
    names: HashMap<Bytes, Option<ValueId>>,
    outer: Option<&'a Scope<'a>>,
    call: Option<&'a Call<'a>>,
}

/// One use of a function.
pub struct Call<'a> {
    /// Goes before every name inside, to tell the uses apart.
    pub prefix: String,
    /// Each with the scope in which it was written, whose values a graph may read.
    pub arguments: HashMap<String, (Message, &'a Scope<'a>)>,
    pub defaults: HashMap<String, Message>,
}

impl<'a> Scope<'a> {
    /// A function sees none of its caller's names.
    pub fn of_call(call: &'a Call<'a>) -> Self {
        Self { call: Some(call), ..Self::default() }
    }

    /// The scope of a body, whose own names hide the ones around it.
    pub fn inner(&'a self) -> Self {
        Self { names: HashMap::new(), outer: Some(self), call: self.call }
    }

    pub fn label(&self, name: &[u8]) -> String {
        format!("{}{}", self.call.map_or("", |call| &call.prefix), String::from_utf8_lossy(name))
    }

    pub fn bind(&mut self, name: Bytes, value: Option<ValueId>) -> Result<()> {
        if self.names.insert(name.clone(), value).is_some() {
            bail!("the value `{}` is defined twice", self.label(&name));
        }
        Ok(())
    }

    pub fn local(&self, name: &[u8]) -> Option<ValueId> {
        self.names.get(name).copied().flatten()
    }

    /// `None` for an optional input or output that is left out.
    pub fn find(&self, name: &[u8]) -> Result<Option<ValueId>> {
        if name.is_empty() {
            return Ok(None);
        }
        match std::iter::successors(Some(self), |scope| scope.outer).find_map(|scope| scope.names.get(name)) {
            Some(value) => Ok(*value),
            None => bail!("nothing defines the value `{}`", self.label(name)),
        }
    }

    /// A node's attributes by name, with references to a function's own filled in or, if unset, left out.
    pub fn attributes(&'a self, node: &Message) -> Result<Vec<(String, Message, &'a Self)>> {
        let mut attributes = Vec::new();
        for given in node.messages(node::ATTRIBUTE) {
            let given = given?;
            let (name, reference) = (given.text(attribute::NAME), given.text(attribute::REFERENCE));
            let resolved = match self.call {
                _ if reference.is_empty() => Some((given, self)),
                Some(call) => {
                    let default = || Some((call.defaults.get(&reference)?.clone(), self));
                    call.arguments.get(&reference).cloned().or_else(default)
                }
                None => bail!("the attribute `{name}` refers to `{reference}` outside any function"),
            };
            attributes.extend(resolved.map(|(given, scope)| (name, given, scope)));
        }
        Ok(attributes)
    }
}
