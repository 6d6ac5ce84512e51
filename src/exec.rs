//! Runs float networks and shows their activations to an observer.

use std::borrow::Cow;

use crate::error::Result;
use crate::ir::{Network, Node, NodeId, ValueId};
use crate::sample::Sample;
use crate::tensor::{ChannelAxis, Tensor, View};

/// Receives float activations while they are in cache.
pub trait Observer {
    fn wants(&self, value: ValueId) -> bool;
    fn observe(&mut self, value: ValueId, part: View<'_>);
}

impl Observer for () {
    fn wants(&self, _: ValueId) -> bool {
        false
    }
    fn observe(&mut self, _: ValueId, _: View<'_>) {}
}

/// A network, ready to run.
pub struct Program;

/// A sample part of the way through a program.
pub struct State;

impl Program {
    pub fn new(_network: &Network) -> Result<Self> {
        todo!()
    }
    pub fn run(&self, _sample: &Sample, _observer: &mut dyn Observer) -> Result<Vec<Tensor>> {
        todo!()
    }
    pub fn run_group(&self, _samples: &[Sample], _observers: &mut [impl Observer]) -> Result<Vec<Vec<Tensor>>> {
        todo!()
    }
    pub fn group_size(&self) -> usize {
        1
    }
    pub fn start(&self, _sample: &Sample) -> Result<State> {
        todo!()
    }
    pub fn advance(&self, _state: &mut State, _until: NodeId) -> Result<()> {
        todo!()
    }
    pub fn set_constant(&mut self, _value: ValueId, _tensor: Tensor) {
        todo!()
    }
    pub fn release(&mut self, _node: NodeId) {
        todo!()
    }
}

impl State {
    pub fn bytes(&self) -> usize {
        todo!()
    }
    pub fn rows(&self, _value: ValueId, _axis: ChannelAxis) -> Option<(&[usize], Cow<'_, [f32]>)> {
        todo!()
    }
}

pub fn evaluate(_network: &Network, _node: &Node, _inputs: &[Option<Tensor>]) -> Result<Vec<Tensor>> {
    todo!()
}

pub fn can_execute(_node: &Node) -> bool {
    todo!()
}
