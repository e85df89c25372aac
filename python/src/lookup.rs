//! The arithmetic of an embedding layer: from a batch's keys to distinct rows, and back.
//!
//! Distinct keys are numbered in order of appearance, and every sum follows the batch's order. The
//! bits therefore depend neither on the shards nor on threads.

use hashbrown::HashMap;
use numpy::{PyArray1, PyArrayMethods, PyReadonlyArray1};
use pyo3::prelude::*;

use crate::error::usage;

type Array<'py, T> = Bound<'py, PyArray1<T>>;

/// A linear map from a row for each distinct key of a batch to the layer's output.
#[pyclass(frozen, module = "outrigger._native")]
pub struct Pooling {
    distinct: Vec<u64>,
    /// For each key of the batch, its index in `distinct`.
    indices: Vec<u32>,
    /// Without bags, each key has an output row of its own.
    bags: Option<Bags>,
}

/// Says which keys are added into each output row.
struct Bags {
    /// Bag `n` holds the keys from `bounds[n]` up to `bounds[n + 1]`.
    bounds: Vec<usize>,
    /// The index of the padding key, which is left out of its bags.
    padding: Option<u32>,
    /// The factor on each key's row. With none, every factor is 1.
    factors: Option<Vec<f32>>,
}

#[pymethods]
impl Pooling {
    /// `bounds` holds the start of each bag, and then the end of the last one.
    #[new]
    #[pyo3(signature = (keys, bounds=None, padding=None, factors=None, is_mean=false))]
    fn new(
        py: Python<'_>,
        keys: PyReadonlyArray1<'_, u64>,
        bounds: Option<PyReadonlyArray1<'_, i64>>,
        padding: Option<u64>,
        factors: Option<PyReadonlyArray1<'_, f32>>,
        is_mean: bool,
    ) -> PyResult<Self> {
        let keys = keys.as_slice()?;
        if u32::try_from(keys.len()).is_err() {
            return Err(usage(format_args!("a batch has at most {} keys", u32::MAX)));
        }
        let (distinct, indices) = py.detach(|| deduplicate(keys));
        let Some(bounds) = bounds else { return Ok(Self { distinct, indices, bags: None }) };

        let bounds: Vec<_> = bounds.as_slice()?.iter().map(|&bound| bound as usize).collect();
        if bounds.first() != Some(&0) || !bounds.is_sorted() || bounds.last() > Some(&keys.len()) {
            return Err(usage("offsets must start at 0, never fall, and end within the input"));
        }
        let factors = factors.map(|factors| factors.to_vec()).transpose()?;
        if factors.as_ref().is_some_and(|factors| factors.len() != keys.len()) {
            return Err(usage("per_sample_weights must have the shape of the input"));
        }
        let padding = padding.and_then(|padding| distinct.iter().position(|&key| key == padding));
        let mut bags = Bags { bounds, padding: padding.map(|index| index as u32), factors };
        if is_mean {
            bags.factors = bags.mean_factors(&indices);
        }
        Ok(Self { distinct, indices, bags: Some(bags) })
    }

    fn distinct<'py>(&self, py: Python<'py>) -> Array<'py, u64> {
        PyArray1::from_slice(py, &self.distinct)
    }

    /// For each key of the batch, its index among the distinct keys.
    fn indices<'py>(&self, py: Python<'py>) -> Array<'py, i64> {
        PyArray1::from_iter(py, self.indices.iter().map(|&index| i64::from(index)))
    }

    /// Turns a row for each distinct key into the output's rows.
    fn forward<'py>(
        &self,
        py: Python<'py>,
        rows: PyReadonlyArray1<'_, f32>,
        width: usize,
    ) -> PyResult<Array<'py, f32>> {
        let rows = checked_rows(&rows, self.distinct.len(), width)?;
        let output = py.detach(|| {
            let mut output = vec![0.0; self.outputs() * width];
            self.for_each_term(|output_row, row, factor| {
                add_row(&mut output[output_row * width..][..width], &rows[row * width..], factor);
            });
            output
        });
        Ok(PyArray1::from_vec(py, output))
    }

    /// Turns the gradient of the output's rows into a gradient for each distinct key.
    fn backward<'py>(
        &self,
        py: Python<'py>,
        gradient: PyReadonlyArray1<'_, f32>,
        width: usize,
    ) -> PyResult<Array<'py, f32>> {
        let gradient = checked_rows(&gradient, self.outputs(), width)?;
        let sums = py.detach(|| {
            let mut sums = vec![0.0; self.distinct.len() * width];
            self.for_each_term(|output_row, row, factor| {
                add_row(&mut sums[row * width..][..width], &gradient[output_row * width..], factor);
            });
            sums
        });
        Ok(PyArray1::from_vec(py, sums))
    }
}

impl Pooling {
    fn outputs(&self) -> usize {
        self.bags.as_ref().map_or(self.indices.len(), |bags| bags.bounds.len() - 1)
    }

    /// Calls `visit(output row, distinct row, factor)` for each key that counts, in the batch's order.
    #[inline(always)]
    fn for_each_term(&self, mut visit: impl FnMut(usize, usize, f32)) {
        let Some(Bags { bounds, padding, factors }) = &self.bags else {
            for (position, &index) in self.indices.iter().enumerate() {
                visit(position, index as usize, 1.0);
            }
            return;
        };
        for (bag, range) in bounds.windows(2).enumerate() {
            for position in range[0]..range[1] {
                let index = self.indices[position];
                if Some(index) != *padding {
                    visit(bag, index as usize, factors.as_ref().map_or(1.0, |all| all[position]));
                }
            }
        }
    }
}

impl Bags {
    /// For each key, one over the number of keys in its bag that are not padding.
    fn mean_factors(&self, indices: &[u32]) -> Option<Vec<f32>> {
        let mut factors = vec![1.0; indices.len()];
        let mut has_longer_bag = false;
        for range in self.bounds.windows(2).filter(|range| range[1] - range[0] > 1) {
            let bag = &indices[range[0]..range[1]];
            let count = bag.iter().filter(|&&index| Some(index) != self.padding).count();
            factors[range[0]..range[1]].fill(1.0 / count.max(1) as f32);
            has_longer_bag = true;
        }
        has_longer_bag.then_some(factors)
    }
}

/// The distinct keys in order of appearance, and for each given key its index among them.
fn deduplicate(keys: &[u64]) -> (Vec<u64>, Vec<u32>) {
    let mut index_of = HashMap::with_capacity(keys.len());
    let mut distinct = Vec::with_capacity(keys.len());
    let indices = keys.iter().map(|&key| {
        *index_of.entry(key).or_insert_with(|| {
            distinct.push(key);
            distinct.len() as u32 - 1
        })
    });
    let indices = indices.collect();
    (distinct, indices)
}

fn checked_rows<'a>(
    values: &'a PyReadonlyArray1<'_, f32>,
    rows: usize,
    width: usize,
) -> PyResult<&'a [f32]> {
    let values = values.as_slice()?;
    if Some(values.len()) != rows.checked_mul(width) {
        return Err(usage(format_args!("{} values make no {rows} rows of {width}", values.len())));
    }
    Ok(values)
}

#[inline(always)]
fn add_row(sum: &mut [f32], row: &[f32], factor: f32) {
    for (sum, value) in sum.iter_mut().zip(row) {
        *sum += factor * value;
    }
}
