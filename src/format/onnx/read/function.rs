//! Replaces calls of a model's own functions by their nodes.

use std::collections::{BTreeSet, HashMap};

use super::scope::{Call, Scope};
use super::{Reader, domain, opsets};
use crate::error::{Result, bail};
use crate::format::onnx::field::{attribute, function, model, node};
use crate::format::onnx::wire::Message;
use crate::ir::{Network, Node, ValueId};

/// What all calls together may add to a network, since a few nested ones can stand for billions of nodes.
const MAX_INLINED_BYTES: usize = 512 << 20;
/// About the memory that a node or a value takes beside its name.
const ITEM_BYTES: usize = 256;

/// A model's functions, and the room that is left for inlining them.
pub struct Functions {
    /// By domain, name and overload.
    definitions: HashMap<(String, String, String), Message>,
    room: usize,
    open_calls: usize,
    /// Whether there are graphs that we carry through unread, and that may call functions.
    unread_graphs: bool,
}

impl Functions {
    pub fn of(model: &Message) -> Result<Self> {
        let mut definitions = HashMap::new();
        for stored in model.messages(model::FUNCTIONS) {
            let stored = stored?;
            let key = (domain(&stored, function::DOMAIN), stored.text(function::NAME), stored.text(function::OVERLOAD));
            definitions.insert(key, stored);
        }
        // A function's contents count once with it, and once more as attributes.
        let room = MAX_INLINED_BYTES + 2 * model.size();
        Ok(Self { definitions, room, open_calls: 0, unread_graphs: model.has(model::TRAINING_INFO) })
    }

    pub fn called_by(&self, node: &Node, stored: &Message) -> Option<Message> {
        // As in runtimes, a standard operator wins over a function of its name.
        if self.definitions.is_empty() || node.domain.is_empty() && node.operator().is_some() {
            return None;
        }
        self.definitions.get(&(node.domain.clone(), node.op.clone(), stored.text(node::OVERLOAD))).cloned()
    }

    fn charge(&mut self, bytes: usize) -> Result<()> {
        if self.open_calls > 0 {
            let Some(room) = self.room.checked_sub(bytes) else {
                bail!("inlining the functions would add more than the limit of {} MiB", MAX_INLINED_BYTES >> 20);
            };
            self.room = room;
        }
        Ok(())
    }

    /// Accounts for a new node or value.
    pub fn charge_item(&mut self, name: &str) -> Result<()> {
        self.charge(ITEM_BYTES + name.len())
    }

    pub fn note_attribute(&mut self, given: &Message) -> Result<()> {
        self.unread_graphs |= given.has(attribute::GRAPHS);
        self.charge(given.size())
    }

    /// Keeps the definitions if something may still call them, and otherwise drops their domains' imports.
    pub fn settle(self, model: &Message, network: &mut Network) {
        if self.unread_graphs {
            network.extra = model.except(&[model::GRAPH, model::OPSET_IMPORT]);
            return;
        }
        let mut unused: BTreeSet<_> = self.definitions.into_keys().map(|(domain, ..)| domain).collect();
        for node in network.nodes() {
            unused.remove(&node.domain);
        }
        network.opsets.retain(|domain, _| domain.is_empty() || !unused.contains(domain));
    }
}

impl Reader<'_> {
    /// Appends the nodes of `function`, wired to the inputs and outputs of `caller`.
    pub(super) fn inline(
        &mut self,
        function: &Message,
        caller: &Node,
        stored_caller: &Message,
        outer: &Scope,
        nodes: &mut Vec<Node>,
    ) -> Result<()> {
        self.functions.open_calls += 1;
        self.functions.charge(function.size())?;
        // ONNX requires a function's operators to mean the same under the model's versions.
        for (domain, version) in opsets(function, function::OPSET_IMPORT)? {
            self.network.opsets.entry(domain).or_insert(version);
        }
        let named = |default: Message| (default.text(attribute::NAME), default);
        let arguments = outer.attributes(stored_caller)?.into_iter();
        let call = Call {
            prefix: format!("{}/", self.network.label(caller)),
            arguments: arguments.map(|(name, given, scope)| (name, (given, scope))).collect(),
            defaults: function.messages(function::ATTRIBUTE_DEFAULT).map(|it| it.map(named)).collect::<Result<_>>()?,
        };
        let mut scope = Scope::of_call(&call);
        let (inputs, outputs): (Vec<_>, Vec<_>) =
            (function.all(function::INPUT).collect(), function.all(function::OUTPUT).collect());
        if caller.inputs.len() > inputs.len() || caller.outputs.len() > outputs.len() {
            bail!("it has more inputs or outputs than the function `{}`", caller.op);
        }
        for (slot, name) in inputs.into_iter().enumerate() {
            scope.bind(name, caller.input(slot))?;
        }

        let wanted = || outputs.iter().zip(&caller.outputs).filter_map(|(name, output)| Some((name, (*output)?)));
        let results: HashMap<_, _> = wanted().collect();
        let first_inner = ValueId(self.network.values.len());
        let body: Vec<_> = function.messages(function::NODE).collect::<Result<_>>()?;
        for name in body.iter().flat_map(|node| node.all(node::OUTPUT)).filter(|name| !name.is_empty()) {
            match results.get(&name) {
                Some(&result) => scope.bind(name, Some(result))?,
                None => _ = self.define(name, &mut scope)?,
            }
        }
        self.declare_inner(function, function::VALUE_INFO, &scope, first_inner)?;
        for node in &body {
            self.node(node, &scope, nodes)?;
        }
        // A function may return one of its inputs, or one value twice.
        for (name, result) in wanted() {
            match scope.find(name)? {
                Some(value) if value == result && !caller.inputs.contains(&Some(value)) => {}
                Some(value) => nodes.push(self.network.make_node("Identity", &[value], &[result])),
                None => bail!("nothing defines the output `{}`", scope.label(name)),
            }
        }
        self.functions.open_calls -= 1;
        Ok(())
    }
}
