//! The handles that Python holds between a pull and its push.

use std::collections::BTreeMap;

use numpy::{PyArray1, PyReadonlyArray1};
use outrigger_pserver::{self as core, Buf, Error, Pool};
use pyo3::prelude::*;

use crate::fork::ForkGuard;
use crate::lookup::{BagOptions, Pooling};
use crate::rows;

/// A batch's keys, deduplicated and grouped by shard.
#[pyclass(frozen, module = "outrigger._native")]
pub struct Keys(ForkGuard<(core::Keys, Pool)>);

#[pymethods]
impl Keys {
    /// Whether these are the keys that were routed, in the same order.
    fn matches(&self, keys: PyReadonlyArray1<'_, u64>) -> PyResult<bool> {
        let (routed, keys) = (self.routed()?, keys.as_slice()?);
        let (distinct, slots) = (routed.distinct(), routed.slots());
        let differences = |all, (&slot, key): (&u32, &u64)| all | (distinct[slot as usize] ^ key);
        Ok(slots.len() == keys.len() && slots.iter().zip(keys).fold(0, differences) == 0)
    }

    fn pooling(&self, bags: Option<BagOptions<'_>>) -> PyResult<Pooling> {
        let (keys, pool) = self.0.get()?.clone();
        Pooling::routed(keys, pool, bags)
    }
}

impl Keys {
    pub fn new(routed: core::Keys, pool: &Pool) -> Self {
        Self(ForkGuard::new((routed, pool.clone())))
    }

    pub fn route(keys: &[u64], client: &core::Client) -> Result<Self, Error> {
        Ok(Self::new(client.route(keys)?, client.pool()))
    }

    pub fn routed(&self) -> PyResult<&core::Keys> {
        Ok(&self.0.get()?.0)
    }
}

/// One table's gradient for a push: its keys, if the table is sparse, and its values. Python cannot
/// reach this memory, since a replay may send it again.
#[pyclass(frozen, module = "outrigger._native")]
pub struct Gradient(pub ForkGuard<(Option<core::Keys>, Buf)>);

#[pymethods]
impl Gradient {
    /// A copy of the keys and of the values. The order of the keys depends on the shards.
    #[allow(clippy::type_complexity)]
    fn to_arrays<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<(Bound<'py, PyArray1<u64>>, Bound<'py, PyArray1<f32>>)> {
        let (keys, values) = self.0.get()?;
        let keys = keys.as_ref().map_or(&[][..], core::Keys::distinct);
        Ok((PyArray1::from_slice(py, keys), PyArray1::from_slice(py, values.as_slice())))
    }
}

/// Converts gradients by table number into what the client pushes.
pub fn for_tables(gradients: &BTreeMap<usize, Py<Gradient>>) -> PyResult<Vec<core::Gradient>> {
    let for_table = |(&table, gradient): (&usize, &Py<Gradient>)| {
        Ok(match gradient.get().0.get()?.clone() {
            (None, values) => core::Gradient::Dense(table, values),
            (Some(keys), values) => core::Gradient::Rows(table, keys, values),
        })
    };
    gradients.iter().map(for_table).collect()
}

impl Gradient {
    /// Copies a dense table's values, or sums a sparse one's rows for each distinct key.
    pub fn new(keys: Option<&core::Keys>, values: &[f32], pool: &Pool) -> Result<Self, Error> {
        let merged = match keys {
            Some(keys) if !rows::is_in_callers_order(keys) => {
                let width = width_of(values.len(), keys.slots().len())?;
                rows::sum(values.chunks_exact(width), width, keys, pool)?
            }
            _ => pool.copy(values)?,
        };
        Ok(Self(ForkGuard::new((keys.cloned(), merged))))
    }

    /// Sums several gradients of one sparse table, in the order given.
    pub fn add(parts: &[&(Option<core::Keys>, Buf)], client: &core::Client) -> Result<Self, Error> {
        let keys = parts.iter().flat_map(|(keys, _)| keys).flat_map(core::Keys::distinct);
        let keys = client.route(&keys.copied().collect::<Vec<_>>())?;
        let values = || parts.iter().map(|(_, values)| values.as_slice::<f32>());
        let width = width_of(values().map(<[f32]>::len).sum(), keys.slots().len())?;
        let rows = values().flat_map(|values| values.chunks_exact(width));
        let sums = rows::sum(rows, width, &keys, client.pool())?;
        Ok(Self(ForkGuard::new((Some(keys), sums))))
    }
}

/// The values in a row. With no rows any width would do, and it is 1.
fn width_of(values: usize, rows: usize) -> Result<usize, Error> {
    let width = values.checked_div(rows).unwrap_or(1).max(1);
    if width * rows != values {
        return Err(Error::Invalid(format!("{values} values make no {rows} rows")));
    }
    Ok(width)
}
