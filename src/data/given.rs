//! Arrays that a program hands over. They wait in a temporary file, and are then read as `.npz` files would be.

use std::fmt;
use std::sync::Arc;

use super::npy::{Array, ArrayFile};
use super::store::Spool;
use crate::error::Result;
use crate::tensor::Tensor;

/// Items of named arrays. Each stands for a file, so it may hold one sample or many.
#[derive(Clone, Default)]
pub struct Given {
    spool: Arc<Spool>,
    items: Vec<Vec<(String, Array)>>,
}

impl Given {
    pub fn add(&mut self, arrays: Vec<(String, Tensor)>) -> Result<()> {
        let spooled = arrays.into_iter().map(|(name, tensor)| Ok((name, Array::spooled(&tensor, &self.spool)?)));
        self.items.push(spooled.collect::<Result<_>>()?);
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.items.len()
    }

    /// `set` names all of the items in messages.
    pub(super) fn file(&self, set: &str, index: usize) -> ArrayFile {
        ArrayFile::of_arrays(format!("{set} item {index}").into(), self.items[index].clone())
    }
}

impl fmt::Debug for Given {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} items", self.count())
    }
}

impl PartialEq for Given {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.spool, &other.spool) && self.count() == other.count()
    }
}
