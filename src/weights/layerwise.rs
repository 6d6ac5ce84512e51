//! Corrects layers in graph order, each on what the quantized network so far really feeds it.
//!
//! Samples run in step through the float and the quantized network. Few are held where activations are
//! large; more join as they shrink, so memory stays within the budget.

use itertools::izip;
use rayon::prelude::*;

use super::bias;
use super::gptq::{Observed, requantize};
use super::patches::Patches;
use crate::calibrate::{SampleRun, Tokens};
use crate::error::Result;
use crate::exec::{Program, State};
use crate::ir::{GraphId, Network, Node, ValueId};
use crate::lower::Simulation;
use crate::plan::weights::Matrix;
use crate::plan::{Layer, Plan, Quantization, Weights};
use crate::settings::Methods;
use crate::tensor::{ChannelAxis, Tensor};

/// Patches to draw for each matrix column, and the least worth drawing.
const PATCHES_PER_COLUMN: usize = 12;
const LEAST_PATCHES: usize = 8192;

pub struct Layerwise<'a> {
    pub network: &'a Network,
    pub float: &'a Program,
    pub plan: &'a Plan,
    pub methods: Methods,
    pub budget_bytes: usize,
    pub pass: SampleRun<'a>,
}

/// One sample on its way through the float network and the simulation.
struct Pair {
    states: [State; 2],
    tokens: Tokens,
}

impl Layerwise<'_> {
    /// Improves the weights and biases in place, and returns the simulation that has them.
    pub fn correct(&self, quantization: &mut Quantization) -> Result<Program> {
        let simulation = Simulation::new(self.network, self.plan, quantization);
        let mut program = Program::new(&simulation.network)?;
        // The program lets go of each layer's weights once it has packed them, which only helps if we do too.
        let Simulation { network, layers: simulated } = simulation;
        drop(network);
        self.pass.progress.begin(self.pass.task, self.plan.layers.len());
        for &entry in &self.network.entries {
            let is_plain = |(_, layer): &(&Node, &Layer)| !layer.is_table && !layer.linear.is_transposed();
            let layers =
                self.network[entry].nodes.iter().filter_map(|node| Some((node, self.plan.layers.get(&node.id)?)));
            let layers: Vec<_> = layers.filter(is_plain).collect();
            let mut waiting = self.pass.indices.clone();
            let mut pairs = Vec::new();
            for ((node, layer), capacity) in layers.iter().zip(self.capacities(entry, &layers)?) {
                self.admit(entry, &program, waiting.by_ref().take(capacity.saturating_sub(pairs.len())), &mut pairs)?;
                let programs = [self.float, &program];
                let advance = |pair: &mut Pair| {
                    izip!(programs, &mut pair.states).try_for_each(|(p, state)| p.advance(state, node.id))
                };
                pairs.par_iter_mut().with_max_len(1).try_for_each(advance)?;

                let ids = simulated[&node.id];
                let inputs = node.input(layer.linear.input_slot).zip(ids.input).map(<[ValueId; 2]>::from);
                if let Some(observed) = inputs.and_then(|inputs| self.observe(layer, inputs, &pairs)) {
                    let restored = self.correct_layer(node, layer, &observed, quantization)?;
                    if self.methods.changes_weights() {
                        program.set_constant(ids.weight, layer.linear.to_stored(&Tensor::vector(restored)));
                    }
                    if let Some(bias) = ids.bias {
                        program.set_constant(bias, quantization.restored_bias(self.network, self.plan, node.id));
                    }
                }
                self.pass.progress.step();
            }
        }
        Ok(program)
    }

    /// For each layer, the samples that can be held from there to the end.
    fn capacities(&self, entry: GraphId, layers: &[(&Node, &Layer)]) -> Result<Vec<usize>> {
        let mut samples = self.pass.indices.clone().map(|index| self.pass.samples.get(index));
        let Some(sample) = samples.find(|sample| sample.as_ref().is_ok_and(|sample| sample.graph == entry)) else {
            return Ok(Vec::new());
        };
        let mut state = self.float.start(&sample?)?;
        let held_at = |(node, _): &(&Node, &Layer)| self.float.advance(&mut state, node.id).map(|()| 2 * state.bytes());
        let mut bytes = layers.iter().map(held_at).collect::<Result<Vec<_>>>()?;
        (1..bytes.len()).rev().for_each(|layer| bytes[layer - 1] = bytes[layer - 1].max(bytes[layer]));
        // The drawn patches take the rest.
        let budget = if self.methods.changes_weights() { self.budget_bytes / 4 * 3 } else { self.budget_bytes };
        Ok(bytes.into_iter().map(|bytes| (budget / bytes.max(1)).max(1)).collect())
    }

    fn admit(
        &self,
        entry: GraphId,
        program: &Program,
        indices: impl Iterator<Item = usize>,
        pairs: &mut Vec<Pair>,
    ) -> Result<()> {
        let start = |index| {
            let sample = Some(self.pass.samples.get(index)?).filter(|sample| sample.graph == entry);
            let pair = |sample| {
                Ok(Pair {
                    states: [self.float.start(&sample)?, program.start(&sample)?],
                    tokens: Tokens::of(self.network, &sample),
                })
            };
            sample.map(pair).transpose()
        };
        let started: Result<Vec<_>> = indices.collect::<Vec<_>>().into_par_iter().map(start).collect();
        pairs.extend(started?.into_iter().flatten());
        Ok(())
    }

    /// The mean patch of the layer's input in both networks and, if weights are to change, a draw of patches.
    fn observe(&self, layer: &Layer, inputs: [ValueId; 2], pairs: &[Pair]) -> Option<Observed> {
        let linear = &layer.linear;
        let width = linear.columns() * linear.groups();
        let affordable = self.budget_bytes / 4 / (2 * width * size_of::<f32>());
        let wanted = (PATCHES_PER_COLUMN * linear.columns()).max(LEAST_PATCHES).min(affordable);
        let quota = if self.methods.changes_weights() { wanted.div_ceil(pairs.len().max(1)) } else { 0 };
        let of_side = |seed: usize, pair: &Pair, side: usize| {
            let (shape, data) = pair.states[side].rows(inputs[side], linear.channels)?;
            let rank = linear.window.as_ref().map_or(0, |window| window.kernel.len());
            let spatial = shape
                .get(if linear.channels == ChannelAxis::Second { 2.. } else { 1.. })?
                .get(..rank)
                .unwrap_or_default();
            let patches = Patches::new(linear, &data, spatial, pair.tokens.rows(shape));
            let chosen =
                fastrand::Rng::with_seed(seed as u64).choose_multiple(0..patches.count(), quota.min(patches.count()));
            let mut drawn = vec![0.0; chosen.len() * width];
            izip!(chosen, drawn.chunks_exact_mut(width)).for_each(|(index, patch)| patches.copy(index, patch));
            Some((patches.count(), patches.sum(), drawn))
        };
        let of_pair = |(seed, pair)| of_side(seed, pair, 0).zip(of_side(seed, pair, 1)).filter(|(a, b)| a.0 == b.0);
        let samples: Vec<_> = pairs.par_iter().enumerate().filter_map(of_pair).collect();
        let count: usize = samples.iter().map(|(float, _)| float.0).sum();
        let mut observed = Observed { means: [vec![0.0; width], vec![0.0; width]], patches: Default::default() };
        for (float, quantized) in samples {
            for (means, patches, (_, sums, drawn)) in
                izip!(&mut observed.means, &mut observed.patches, [float, quantized])
            {
                means.iter_mut().zip(sums).for_each(|(mean, sum)| *mean += sum / count as f32);
                patches.extend(drawn);
            }
        }
        (count > 0 && observed.means.iter().flatten().all(|mean| mean.is_finite())).then_some(observed)
    }

    /// Returns the matrix that the layer's codes now stand for.
    fn correct_layer(
        &self,
        node: &Node,
        layer: &Layer,
        observed: &Observed,
        quantization: &mut Quantization,
    ) -> Result<Vec<f32>> {
        let (linear, grid) = (&layer.linear, layer.grid());
        let matrix = Matrix::stored(linear, layer.float_weights(self.network));
        let bias = layer.float_bias(self.network);
        let corrects_bias = self.methods.bias_correction && layer.bias_site.is_some();
        if self.methods.changes_weights() && !layer.keeps_signs {
            let mut floors = quantization.scale_floors(self.plan, node, bias.as_deref());
            grid.level(&matrix, &mut floors);
            let weights = requantize(layer, &matrix, &floors, observed, self.methods, corrects_bias)?;
            quantization.weights.insert(node.id, Weights { bias: bias.clone(), ..weights });
        }
        let weights = quantization.weights.get_mut(&node.id).expect("every layer has weights");
        let restored = weights.restored(linear, &grid);
        if corrects_bias {
            let mut corrected = bias::shifts(linear, &matrix, &restored, &observed.means, self.methods.refit);
            corrected.iter_mut().zip(bias.unwrap_or_default()).for_each(|(shift, bias)| *shift += bias);
            weights.bias = Some(corrected);
        }
        Ok(restored)
    }
}
