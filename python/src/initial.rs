//! Computes a table's initial values as the shards do, with no job.

use numpy::{PyArray1, PyReadonlyArray1};
use outrigger_pserver::Initializer;
use pyo3::prelude::*;

use crate::error::usage;
use crate::table;

/// The seed that a job derives for the initial values of the table of this name.
#[pyfunction]
pub fn initial_seed(job_seed: u64, table_name: &str) -> u64 {
    Initializer::table_seed(job_seed, table_name)
}

/// A row of `width` initial values for each key. A dense table is the one row with key 0.
#[pyfunction]
pub fn initial_values<'py>(
    py: Python<'py>,
    init: Bound<'py, PyAny>,
    seed: u64,
    keys: PyReadonlyArray1<'_, u64>,
    width: usize,
) -> PyResult<Bound<'py, PyArray1<f32>>> {
    let initializer = Initializer { init: table::read_init("", init)?, seed };
    let keys = keys.as_slice()?;
    let (len, mut values) = (keys.len().saturating_mul(width), Vec::new());
    values.try_reserve_exact(len).map_err(|_| {
        usage(format_args!("there is no memory for {} rows of {width} values", keys.len()))
    })?;
    py.detach(|| {
        values.resize(len, 0.0);
        for (&key, row) in keys.iter().zip(values.chunks_exact_mut(width.max(1))) {
            initializer.fill(key, 0, row);
        }
    });
    Ok(PyArray1::from_vec(py, values))
}
