//! Corrects layers in graph order, each on what the quantized network so far really feeds it.
//!
//! Samples run in step through the float and the quantized network. Few are held where activations are
//! large; more join as they shrink, so memory stays within the budget.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use itertools::{Itertools, izip};
use rayon::prelude::*;

use super::patches::Patches;
use super::{Both, LayerFit, LayerInput, Method, methods};
use crate::calibrate::{Padding, SampleRun, Tokens};
use crate::error::Result;
use crate::exec::{Program, State};
use crate::ir::{GraphId, Network, Node, NodeId, ValueId};
use crate::lower::{Simulation, fixed_point_offsets, restored_weights};
use crate::plan::{Layer, Plan, Quantization};
use crate::progress;
use crate::sample::Samples;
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
    pub padding: Padding,
    /// For each layer, how much more an error costs that a sample has in all positions than one that varies.
    pub coherence: &'a BTreeMap<NodeId, f32>,
    pub run: SampleRun<'a>,
}

/// One sample on its way through the float network and the simulation.
struct Pair {
    states: Both<State>,
    tokens: Tokens,
}

/// One sample's input to a layer.
struct Drawn {
    positions: usize,
    sum: Vec<f32>,
    patches: Vec<f32>,
}

impl Layerwise<'_> {
    /// Improves the weights and biases in place, and returns the simulation that has them.
    pub fn correct(&self, quantization: &mut Quantization) -> Result<Program> {
        let simulation = Simulation::new(self.network, self.plan, quantization);
        let (simulated, mut program) = (simulation.layers.clone(), simulation.compile(|_| ())?);
        let methods = methods(self.methods);
        let needs_patches = methods.iter().any(|method| method.needs_patches());
        self.run.progress.begin(self.run.task, self.plan.layers.len());
        for &entry in &self.network.entries {
            let is_plain = |(_, layer): &(&Node, &Layer)| !layer.is_table && !layer.linear.is_transposed();
            let layers =
                self.network[entry].nodes.iter().filter_map(|node| Some((node, self.plan.layers.get(&node.id)?)));
            let mut layers: Vec<_> = layers.filter(is_plain).collect();
            // A language model's layers mostly have no bias, and then no sample has to run.
            let can_change =
                |(_, layer): &(&Node, &Layer)| layer.bias_site.is_some() || needs_patches && !layer.keeps_weights;
            layers.retain(can_change);
            let (mut waiting, mut pairs) = (0..self.run.samples.count(), Vec::new());
            for ((node, layer), capacity) in layers.iter().zip(self.capacities(entry, &layers, needs_patches)?) {
                self.admit(entry, &program, waiting.by_ref().take(capacity.saturating_sub(pairs.len())), &mut pairs)?;
                let advance = |Pair { states, .. }: &mut Pair| {
                    self.float.advance(&mut states.float, node.id)?;
                    program.advance(&mut states.quantized, node.id)
                };
                pairs.par_iter_mut().with_max_len(1).try_for_each(advance)?;

                let (ids, changes_codes) = (simulated[&node.id], needs_patches && !layer.keeps_weights);
                let inputs = node
                    .input(layer.linear.input_slot)
                    .zip(ids.input)
                    .map(|(float, quantized)| Both { float, quantized });
                if let Some(input) = inputs.and_then(|inputs| self.observe(node, layer, &inputs, &pairs, changes_codes))
                {
                    self.improve(node, layer, &input, &methods, quantization)?;
                    if changes_codes {
                        program.set_weights(ids.weight, restored_weights(layer, &quantization.weights[&node.id]));
                    }
                    if let Some(offsets) = ids.offsets {
                        program
                            .set_constant(offsets, Tensor::vector(fixed_point_offsets(self.plan, quantization, node)));
                    }
                    if let Some(bias) = ids.bias {
                        program.set_constant(bias, quantization.restored_bias(self.network, self.plan, node.id));
                    }
                }
                progress::step(self.run.progress)?;
            }
        }
        Ok(program)
    }

    /// For each layer, the samples that can be held from there to the end.
    fn capacities(&self, entry: GraphId, layers: &[(&Node, &Layer)], needs_patches: bool) -> Result<Vec<usize>> {
        let mut samples = (0..self.run.samples.count()).map(|index| self.run.samples.get(index));
        let Some(sample) = samples.find(|sample| sample.as_ref().is_ok_and(|sample| sample.graph == entry)) else {
            return Ok(Vec::new());
        };
        let mut state = self.float.start(&sample?)?;
        let held_at = |(node, _): &(&Node, &Layer)| self.float.advance(&mut state, node.id).map(|()| 2 * state.bytes());
        let mut bytes = layers.iter().map(held_at).collect::<Result<Vec<_>>>()?;
        (1..bytes.len()).rev().for_each(|layer| bytes[layer - 1] = bytes[layer - 1].max(bytes[layer]));
        // The drawn patches take the rest.
        let budget = if needs_patches { self.budget_bytes / 4 * 3 } else { self.budget_bytes };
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
            let sample = Some(self.run.samples.get(index)?).filter(|sample| sample.graph == entry);
            let pair = |sample| {
                let states = Both { float: self.float.start(&sample)?, quantized: program.start(&sample)? };
                Ok(Pair { states, tokens: self.padding.tokens(&sample) })
            };
            sample.map(pair).transpose()
        };
        let started: Result<Vec<_>> = indices.collect::<Vec<_>>().into_par_iter().map(start).collect();
        pairs.extend(started?.into_iter().flatten());
        Ok(())
    }

    /// The mean patch of the layer's input in both networks and, if `needs_patches`, a draw of patches.
    fn observe(
        &self,
        node: &Node,
        layer: &Layer,
        inputs: &Both<ValueId>,
        pairs: &[Pair],
        needs_patches: bool,
    ) -> Option<LayerInput> {
        let linear = &layer.linear;
        let width = linear.columns() * linear.groups();
        let affordable = self.budget_bytes / 4 / (2 * width * size_of::<f32>());
        let wanted = (PATCHES_PER_COLUMN * linear.columns()).max(LEAST_PATCHES).min(affordable);
        let quota = if needs_patches { wanted.div_ceil(pairs.len().max(1)) } else { 0 };
        let draw = |seed: usize, state: &State, input: ValueId, tokens: &Tokens| {
            let (shape, data) = state.rows(input, linear.channels)?;
            let rank = linear.window.as_ref().map_or(0, |window| window.kernel.len());
            let spatial = shape
                .get(if linear.channels == ChannelAxis::Second { 2.. } else { 1.. })?
                .get(..rank)
                .unwrap_or_default();
            let all = Patches::new(linear, &data, spatial, tokens.rows(shape));
            let chosen = fastrand::Rng::with_seed(seed as u64).choose_multiple(0..all.count(), quota.min(all.count()));
            let mut patches = vec![0.0; chosen.len() * width];
            izip!(chosen, patches.chunks_exact_mut(width)).for_each(|(index, patch)| all.copy(index, patch));
            Some(Drawn { positions: all.count(), sum: all.sum(), patches })
        };
        let of_pair = |(seed, Pair { states, tokens }): (usize, &Pair)| {
            let both = draw(seed, &states.float, inputs.float, tokens).zip(draw(
                seed,
                &states.quantized,
                inputs.quantized,
                tokens,
            ));
            both.filter(|(float, quantized)| float.positions == quantized.positions && float.positions > 0)
        };
        let (floats, quantized): (Vec<_>, Vec<_>) = pairs.par_iter().enumerate().filter_map(of_pair).unzip();
        let coherence = self.coherence.get(&node.id).copied().unwrap_or(1.0);
        let [(float_mean, float_patches), (mean, patches)] =
            [floats, quantized].map(|samples| pooled(samples, width, coherence));
        let is_sound = !float_mean.is_empty() && float_mean.iter().chain(&mean).all(|mean| mean.is_finite());
        is_sound.then_some(LayerInput {
            mean: Both { float: float_mean, quantized: mean },
            patches: Both { float: float_patches, quantized: patches },
        })
    }

    fn improve(
        &self,
        node: &Node,
        layer: &Layer,
        input: &LayerInput,
        methods: &[Box<dyn Method>],
        quantization: &mut Quantization,
    ) -> Result<()> {
        let float_bias = layer.float_bias(self.network);
        let mut fit = LayerFit {
            layer,
            input,
            float_weights: layer.float_weights(self.network),
            refitted: None,
            scale_floors: quantization.scale_floors(self.plan, node, float_bias.as_deref()),
            float_bias,
            is_centred: self.methods.bias_correction && layer.bias_site.is_some(),
            weights: quantization.weights.get_mut(&node.id).expect("every layer has weights"),
            hessians: OnceLock::new(),
        };
        // Those that need patches change the codes.
        let mut allowed = methods.iter().filter(|method| !(layer.keeps_weights && method.needs_patches()));
        allowed.try_for_each(|method| method.improve(&mut fit))
    }
}

/// The mean patch of some samples, and their patches. Each sample's own mean is added as a further patch, weighted
/// so that errors in it count as much as they do at the network's outputs.
fn pooled(samples: Vec<Drawn>, width: usize, coherence: f32) -> (Vec<f32>, Vec<f32>) {
    let positions: usize = samples.iter().map(|sample| sample.positions).sum();
    let column = |column: usize| samples.iter().map(|sample| sample.sum[column] / positions as f32).sum();
    let (mean, mut patches) = ((0..width).filter(|_| positions > 0).map(column).collect_vec(), Vec::new());
    for sample in samples.into_iter().filter(|sample| !sample.patches.is_empty()) {
        let weight = ((coherence - 1.0) * (sample.patches.len() / width) as f32).sqrt();
        patches.extend(sample.patches);
        if weight > 0.0 {
            patches.extend(
                izip!(&sample.sum, &mean)
                    .map(|(sum, mean): (_, &f32)| mean + weight * (sum / sample.positions as f32 - mean)),
            );
        }
    }
    (mean, patches)
}
