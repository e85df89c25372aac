//! An embedding layer's forward and backward pass, for flat arrays.

use numpy::{PyArray1, PyReadonlyArray1};
use outrigger_pserver::{self as core, BufMut, Error, Pool};
use pyo3::prelude::*;

use crate::arrays;
use crate::error::{OrRaise, usage};
use crate::fork::ForkGuard;
use crate::tensors::Gradient;
use crate::terms::{Bags, Numbering, Placement, Terms};
use crate::vectors::with_widest_simd;

type Array<'py, T> = Bound<'py, PyArray1<T>>;

/// A linear map from a row for each distinct key of a batch to the layer's output.
#[pyclass(frozen, module = "outrigger._native")]
pub struct Pooling(ForkGuard<Terms>);

/// The bounds of the bags, the padding key, a factor for each key, and whether to take the mean.
#[derive(FromPyObject)]
pub struct BagOptions<'py>(
    PyReadonlyArray1<'py, i64>,
    Option<u64>,
    Option<PyReadonlyArray1<'py, f32>>,
    bool,
);

#[pymethods]
impl Pooling {
    #[new]
    #[pyo3(signature = (keys, bags=None))]
    fn new(
        py: Python<'_>,
        keys: PyReadonlyArray1<'_, u64>,
        bags: Option<BagOptions<'_>>,
    ) -> PyResult<Self> {
        let keys = keys.as_slice()?;
        if u32::try_from(keys.len()).is_err() {
            return Err(usage(format_args!("a batch has at most {} keys", u32::MAX)));
        }
        Self::of(py.detach(|| Numbering::local(keys)), Pool::new(), bags)
    }

    fn distinct<'py>(&self, py: Python<'py>) -> PyResult<Array<'py, u64>> {
        Ok(PyArray1::from_slice(py, self.0.get()?.keys.distinct()))
    }

    /// For each key of the batch, its index among the distinct keys.
    fn indices<'py>(&self, py: Python<'py>) -> PyResult<Array<'py, i64>> {
        let indices = self.0.get()?.keys.indices();
        Ok(PyArray1::from_iter(py, indices.iter().map(|&index| i64::from(index))))
    }

    fn has_key(&self, key: u64) -> PyResult<bool> {
        Ok(self.0.get()?.keys.distinct().contains(&key))
    }

    /// The highest key, or 0 if there is none.
    fn max_key(&self) -> PyResult<u64> {
        let keys = self.0.get()?.keys.distinct();
        Ok(with_widest_simd(
            #[inline(always)]
            || keys.iter().fold(0, |max, &key| key.max(max)),
        ))
    }

    /// Whether the output is the distinct rows themselves.
    fn is_identity(&self) -> PyResult<bool> {
        Ok(self.0.get()?.is_identity())
    }

    /// Turns a row for each distinct key into the output's rows.
    fn forward<'py>(
        &self,
        py: Python<'py>,
        rows: PyReadonlyArray1<'_, f32>,
        width: usize,
    ) -> PyResult<Array<'py, f32>> {
        let terms = self.0.get()?;
        let part = (terms, rows.as_slice()?, width);
        arrays::lend(py, py.detach(|| pool_parts(&[part], terms.outputs())).or_raise()?)
    }

    /// Turns the gradient of the output's rows into a gradient for each distinct key.
    fn backward<'py>(
        &self,
        py: Python<'py>,
        gradient: PyReadonlyArray1<'_, f32>,
        width: usize,
    ) -> PyResult<Array<'py, f32>> {
        let (terms, gradient) = (self.0.get()?, gradient.as_slice()?);
        let sums = py.detach(|| terms.backward(gradient, terms.alone(width, width)));
        arrays::lend(py, sums.or_raise()?)
    }

    /// As `backward`, in the form in which the client that routed the keys pushes it. The rows of
    /// `gradient` start `stride` values apart.
    fn gradient(
        &self,
        py: Python<'_>,
        gradient: PyReadonlyArray1<'_, f32>,
        width: usize,
        stride: usize,
    ) -> PyResult<Gradient> {
        let (terms, gradient) = (self.0.get()?, gradient.as_slice()?);
        py.detach(|| gradient_to_push(terms, gradient, terms.alone(width, stride))).or_raise()
    }
}

impl Pooling {
    pub fn routed(keys: core::Keys, pool: Pool, bags: Option<BagOptions<'_>>) -> PyResult<Self> {
        Self::of(Numbering::Routed(keys), pool, bags)
    }

    fn of(keys: Numbering, pool: Pool, bags: Option<BagOptions<'_>>) -> PyResult<Self> {
        let read = |BagOptions(bounds, padding, factors, is_mean)| {
            let factors = factors.as_ref().map(|factors| factors.as_slice()).transpose()?;
            Bags::new(&keys, bounds.as_slice()?, padding, factors, is_mean).or_raise()
        };
        let bags = bags.map(read).transpose()?;
        Ok(Self(ForkGuard::new(Terms { keys, bags, pool })))
    }
}

/// Pools several tables straight into one matrix of `height` rows, in which their outputs lie side
/// by side. Each part is a pooling, the rows of its distinct keys, and their width. An output of
/// more than `height` rows, as of features that share a table, continues to the right.
#[pyfunction]
pub fn pool_side_by_side<'py>(
    py: Python<'py>,
    parts: Vec<(Py<Pooling>, PyReadonlyArray1<'_, f32>, usize)>,
    height: usize,
) -> PyResult<Array<'py, f32>> {
    let parts =
        parts.iter().map(|(it, rows, width)| Ok((it.get().0.get()?, rows.as_slice()?, *width)));
    let parts = parts.collect::<PyResult<Vec<_>>>()?;
    arrays::lend(py, py.detach(|| pool_parts(&parts, height)).or_raise()?)
}

/// Turns the gradient of a matrix from [`pool_side_by_side`] into each table's gradient for a push.
/// Each part is a pooling, its first column, and its width.
#[pyfunction]
pub fn gradients_side_by_side(
    py: Python<'_>,
    parts: Vec<(Py<Pooling>, usize, usize)>,
    matrix: PyReadonlyArray1<'_, f32>,
    height: usize,
    stride: usize,
) -> PyResult<Vec<Gradient>> {
    let parts = parts.iter().map(|&(ref pooling, column, width)| {
        Ok((pooling.get().0.get()?, Placement { width, height, column, stride }))
    });
    let (parts, matrix) = (parts.collect::<PyResult<Vec<_>>>()?, matrix.as_slice()?);
    let gradients = parts.iter().map(|&(terms, place)| gradient_to_push(terms, matrix, place));
    py.detach(|| gradients.collect::<Result<_, _>>()).or_raise()
}

fn pool_parts(parts: &[(&Terms, &[f32], usize)], height: usize) -> Result<BufMut, Error> {
    let Some((first, ..)) = parts.first() else { return Ok(BufMut::default()) };
    let columns_of = |&(terms, _, width): &(&Terms, &[f32], usize)| {
        terms.outputs().checked_div(height).unwrap_or(0).saturating_mul(width)
    };
    let stride = parts.iter().map(columns_of).fold(0, usize::saturating_add);
    let bytes = stride.saturating_mul(height).saturating_mul(size_of::<f32>());
    let (mut matrix, mut column) = (first.pool.take(bytes)?, 0);
    for part @ &(terms, rows, width) in parts {
        terms.forward(rows, matrix.as_mut_slice(), Placement { width, height, column, stride })?;
        column += columns_of(part);
    }
    Ok(matrix)
}

fn gradient_to_push(terms: &Terms, matrix: &[f32], place: Placement) -> Result<Gradient, Error> {
    let Numbering::Routed(keys) = &terms.keys else {
        return Err(Error::Invalid("these keys were not routed".into()));
    };
    let sums = terms.backward(matrix, place)?.freeze();
    Ok(Gradient(ForkGuard::new((Some(keys.clone()), sums))))
}
