//! When a layer's weights are packed for its kernel, and for how long they stay in memory.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::layer::Weights;
use crate::ir::Network;
use crate::tensor::Tensor;

/// The most bytes of constants for which copies of them all are kept in memory. Tests take the other way sooner.
const LARGE_BYTES: usize = if cfg!(test) { 8 << 20 } else { 1 << 30 };
/// Enough for threads that follow one another through two networks to find each one's layer still packed.
const RECENT_LAYERS: usize = 4;

/// The packed weights of the large networks' layers that ran last. All programs share it, so that an idle one holds none.
static RECENT: Mutex<VecDeque<Arc<Weights>>> = Mutex::new(VecDeque::new());

/// Gives a layer's weights as the network would store them. It must not start parallel work.
pub type WeightSource = Arc<dyn Fn() -> Tensor + Send + Sync>;

pub enum Packing {
    /// The source is dropped once it is packed, so that the weights are not in memory twice.
    Once { source: Mutex<Option<WeightSource>>, packed: OnceLock<Arc<Weights>> },
    /// In a large network, weights are packed whenever they are needed.
    Repeated { source: WeightSource, packed: Mutex<Weak<Weights>> },
}

/// Whether a network is worked on a layer at a time, beside its mapped file.
pub fn is_large(network: &Network) -> bool {
    let mut read = vec![false; network.values.len()];
    let inputs = network.nodes().flat_map(|node| node.input_values());
    let unique = inputs.filter(|value| !std::mem::replace(&mut read[value.0], true));
    unique.filter_map(|value| network[value].constant.as_ref()).map(|constant| constant.bytes().len()).sum::<usize>()
        > LARGE_BYTES
}

impl Packing {
    pub fn new(source: WeightSource, repeats: bool) -> Self {
        match repeats {
            true => Self::Repeated { source, packed: Mutex::default() },
            false => Self::Once { source: Mutex::new(Some(source)), packed: OnceLock::new() },
        }
    }

    pub fn repeats(&self) -> bool {
        matches!(self, Self::Repeated { .. })
    }

    /// Makes weights that are not packed yet stay packed only briefly.
    pub fn repeat(&mut self) {
        if let Self::Once { source, .. } = self
            && let Some(source) = source.get_mut().expect("nothing panics while taking").take()
        {
            *self = Self::new(source, true);
        }
    }

    /// The packed weights. While another thread packs them for good, this one calls `meanwhile` until that is false.
    pub fn get(&self, pack: impl Fn(&Tensor) -> Weights, mut meanwhile: impl FnMut() -> bool) -> Arc<Weights> {
        match self {
            Self::Once { packed, .. } => {
                if packed.get().is_none() {
                    self.pack_ahead(pack);
                }
                while packed.get().is_none() && meanwhile() {}
                packed.wait().clone()
            }
            Self::Repeated { source, packed } => {
                let mut packed = packed.lock().expect("nothing panics while packing");
                packed.upgrade().unwrap_or_else(|| {
                    let weights = Arc::new(pack(&source()));
                    let mut recent = RECENT.lock().expect("nothing panics while keeping");
                    recent.push_front(weights.clone());
                    recent.truncate(RECENT_LAYERS);
                    *packed = Arc::downgrade(&weights);
                    weights
                })
            }
        }
    }

    /// Packs weights that will stay, unless some thread has begun to.
    pub fn pack_ahead(&self, pack: impl Fn(&Tensor) -> Weights) {
        if let Self::Once { source, packed } = self {
            let source = source.lock().expect("nothing panics while taking").take();
            source.into_iter().for_each(|source| _ = packed.set(Arc::new(pack(&source()))));
        }
    }
}

impl Drop for Packing {
    fn drop(&mut self) {
        if let Self::Repeated { packed, .. } = self
            && let (Ok(packed), Ok(mut recent)) = (packed.get_mut(), RECENT.lock())
        {
            recent.retain(|kept| Arc::as_ptr(kept) != packed.as_ptr());
        }
    }
}
