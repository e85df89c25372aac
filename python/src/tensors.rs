//! The handles that Python holds between a pull and its push.

use std::collections::BTreeMap;

use outrigger_pserver::{self as core, Buf, Error, Pool};
use pyo3::prelude::*;

use crate::fork::Unforked;
use crate::rows;

/// A batch's keys, merged and grouped by shard.
#[pyclass(frozen, module = "outrigger._native")]
pub struct Keys(pub Unforked<core::Keys>);

/// A table's part of a push, in memory that Python cannot reach, since a replay may send it again.
#[pyclass(frozen, module = "outrigger._native")]
pub struct Gradient(pub Unforked<(Option<core::Keys>, Buf)>);

#[pymethods]
impl Keys {
    fn has_repeats(&self) -> PyResult<bool> {
        self.0.get().map(|keys| keys.len() < keys.slots().len())
    }
}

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
    /// Copies a dense table's values, or sums a row for each key as it was routed.
    pub fn new(keys: Option<&core::Keys>, values: &[f32], pool: &Pool) -> Result<Self, Error> {
        let merged = match keys {
            Some(keys) if !rows::is_in_callers_order(keys) => {
                let width = width_of(values.len(), keys.slots().len())?;
                rows::sum(values.chunks_exact(width), width, keys, pool)?
            }
            _ => pool.copy(values)?,
        };
        Ok(Self(Unforked::new((keys.cloned(), merged))))
    }

    /// The sum of several for one sparse table, added in this order.
    pub fn add(parts: &[&(Option<core::Keys>, Buf)], client: &core::Client) -> Result<Self, Error> {
        let keys = parts.iter().flat_map(|(keys, _)| keys).flat_map(core::Keys::distinct);
        let keys = client.route(&keys.copied().collect::<Vec<_>>())?;
        let values = || parts.iter().map(|(_, values)| values.as_slice::<f32>());
        let width = width_of(values().map(<[f32]>::len).sum(), keys.slots().len())?;
        let rows = values().flat_map(|values| values.chunks_exact(width));
        let sums = rows::sum(rows, width, &keys, client.pool())?;
        Ok(Self(Unforked::new((Some(keys), sums))))
    }
}

/// Any width does for no rows.
fn width_of(values: usize, rows: usize) -> Result<usize, Error> {
    let width = values.checked_div(rows).unwrap_or(1).max(1);
    if width * rows != values {
        return Err(Error::Invalid(format!("{values} values make no {rows} rows")));
    }
    Ok(width)
}
