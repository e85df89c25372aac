//! What a pull asks for, and how its result is arranged for Python.

use numpy::PyArray1;
use outrigger_pserver::{self as core, Buf, BufMut, Error, Pool, Pulled, Want};
use pyo3::prelude::*;

use crate::fork::ForkGuard;
use crate::tensors::Keys;
use crate::{arrays, rows};

/// Tables by number, each with its keys if it is sparse.
pub struct Wanted(pub Vec<(usize, Option<core::Keys>)>);

/// A pull that has been started. Dropping it gives the pull up.
#[pyclass(frozen, module = "outrigger._native")]
pub struct PendingPull(pub ForkGuard<(core::PendingPull, Wanted)>);

impl Wanted {
    pub fn new(given: &[(usize, Option<Py<Keys>>)]) -> PyResult<Self> {
        let entries = given.iter().map(|(table, keys)| {
            Ok((*table, keys.as_ref().map(|keys| keys.get().routed().cloned()).transpose()?))
        });
        entries.collect::<PyResult<_>>().map(Self)
    }

    pub fn wants(&self) -> Vec<Want<'_>> {
        let wants = self.0.iter().map(|(table, keys)| match keys {
            None => Want::Dense(*table),
            Some(keys) => Want::Rows(*table, keys),
        });
        wants.collect()
    }

    /// All of each dense table, and for a sparse one a row for each key that was routed.
    pub fn spread(&self, pulled: Pulled, pool: &Pool) -> Result<Vec<BufMut>, Error> {
        let arrange = |(values, (_, keys)): (Buf, &(usize, Option<core::Keys>))| match keys {
            Some(keys) => rows::spread(values, keys, pool),
            None => rows::writable(values, pool),
        };
        pulled.values.into_iter().zip(&self.0).map(arrange).collect()
    }
}

/// The values as they came, so with a row for each distinct key.
pub fn as_received(pulled: Pulled, pool: &Pool) -> Result<Vec<BufMut>, Error> {
    pulled.values.into_iter().map(|values| rows::writable(values, pool)).collect()
}

pub fn lend_all(py: Python<'_>, all: Vec<BufMut>) -> PyResult<Vec<Bound<'_, PyArray1<f32>>>> {
    all.into_iter().map(|values| arrays::lend(py, values)).collect()
}
