//! The arithmetic of an embedding layer: from a batch's keys to distinct rows, and back.
//!
//! Every sum follows the batch's order. The bits therefore depend neither on the order of the
//! distinct keys, which follows the shards, nor on threads.

use hashbrown::HashMap;
use numpy::{PyArray1, PyArrayMethods, PyReadonlyArray1};
use outrigger_pserver::{self as core, BufMut, Pool};
use pyo3::prelude::*;

use crate::arrays;
use crate::error::{OrRaise, usage};
use crate::fork::ForkGuard;
use crate::tensors::Gradient;

type Array<'py, T> = Bound<'py, PyArray1<T>>;

/// A linear map from a row for each distinct key of a batch to the layer's output.
#[pyclass(frozen, module = "outrigger._native")]
pub struct Pooling(ForkGuard<Terms>);

/// The terms of the output's sums.
struct Terms {
    keys: Numbering,
    /// Without bags, each key has an output row of its own.
    bags: Option<Bags>,
    pool: Pool,
}

/// A batch's distinct keys, and for each key of the batch its index among them.
enum Numbering {
    Routed(core::Keys),
    /// For a table in this process. The keys are in order of appearance.
    Local {
        distinct: Vec<u64>,
        indices: Vec<u32>,
    },
}

/// The start of each bag and the end of the last, the padding key, a factor for each key, and
/// whether to take the mean.
#[derive(FromPyObject)]
pub struct BagOptions<'py>(
    PyReadonlyArray1<'py, i64>,
    Option<u64>,
    Option<PyReadonlyArray1<'py, f32>>,
    bool,
);

/// Rows of `width` values, which start `stride` values apart.
#[derive(Clone, Copy)]
struct Rows<'a> {
    values: &'a [f32],
    width: usize,
    stride: usize,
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

    fn max_key(&self) -> PyResult<Option<u64>> {
        Ok(self.0.get()?.keys.distinct().iter().copied().max())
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
        let rows = Rows::new(&rows, terms.keys.distinct().len(), width, width)?;
        arrays::lend(py, py.detach(|| terms.forward(rows)).or_raise()?)
    }

    /// Turns the gradient of the output's rows into a gradient for each distinct key.
    fn backward<'py>(
        &self,
        py: Python<'py>,
        gradient: PyReadonlyArray1<'_, f32>,
        width: usize,
    ) -> PyResult<Array<'py, f32>> {
        arrays::lend(py, self.sums(py, &gradient, width, width)?)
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
        let (keys, sums) = (self.routed_keys()?.clone(), self.sums(py, &gradient, width, stride)?);
        Ok(Gradient(ForkGuard::new((Some(keys), sums.freeze()))))
    }
}

impl Pooling {
    pub fn routed(keys: core::Keys, pool: Pool, bags: Option<BagOptions<'_>>) -> PyResult<Self> {
        Self::of(Numbering::Routed(keys), pool, bags)
    }

    pub fn routed_keys(&self) -> PyResult<&core::Keys> {
        match &self.0.get()?.keys {
            Numbering::Routed(keys) => Ok(keys),
            Numbering::Local { .. } => Err(usage("these keys were not routed")),
        }
    }

    fn of(keys: Numbering, pool: Pool, bags: Option<BagOptions<'_>>) -> PyResult<Self> {
        let bags = bags.map(|options| Bags::new(options, &keys)).transpose()?;
        Ok(Self(ForkGuard::new(Terms { keys, bags, pool })))
    }

    fn sums(
        &self,
        py: Python<'_>,
        gradient: &PyReadonlyArray1<'_, f32>,
        width: usize,
        stride: usize,
    ) -> PyResult<BufMut> {
        let terms = self.0.get()?;
        let gradient = Rows::new(gradient, terms.outputs(), width, stride)?;
        py.detach(|| terms.backward(gradient)).or_raise()
    }
}

impl Terms {
    fn outputs(&self) -> usize {
        self.bags.as_ref().map_or(self.keys.indices().len(), |bags| bags.bounds.len() - 1)
    }

    fn is_identity(&self) -> bool {
        let indices = self.keys.indices();
        self.bags.is_none() && indices.iter().copied().eq(0..indices.len() as u32)
    }

    fn forward(&self, rows: Rows<'_>) -> Result<BufMut, core::Error> {
        self.sum_rows(rows, self.outputs(), |output, row| (row, output))
    }

    fn backward(&self, gradient: Rows<'_>) -> Result<BufMut, core::Error> {
        self.sum_rows(gradient, self.keys.distinct().len(), |output, row| (output, row))
    }

    /// Makes `count` sums of rows of `sources`. For each term, `direction(output row, distinct
    /// row)` gives its source and its sum.
    fn sum_rows(
        &self,
        sources: Rows<'_>,
        count: usize,
        direction: impl Fn(usize, usize) -> (usize, usize),
    ) -> Result<BufMut, core::Error> {
        let mut buffer = self.pool.take(size_of::<f32>() * count * sources.width)?;
        let sums = buffer.as_mut_slice::<f32>();
        match sources.width {
            _ if sources.stride == sources.width && self.is_identity() => {
                sums.copy_from_slice(sources.values);
            }
            // For rows this short, the compiler unrolls the loops only if it knows the width.
            8 => self.add_short_rows::<8>(sources, sums, direction),
            16 => self.add_short_rows::<16>(sources, sums, direction),
            32 => self.add_short_rows::<32>(sources, sums, direction),
            _ => self.add_rows(sources, sums, direction),
        }
        Ok(buffer)
    }

    fn add_short_rows<const WIDTH: usize>(
        &self,
        sources: Rows<'_>,
        sums: &mut [f32],
        direction: impl Fn(usize, usize) -> (usize, usize),
    ) {
        // Whether a term is its sum's first cannot be predicted, so it is quicker to start at zero.
        sums.fill(0.0);
        let (sums, _) = sums.as_chunks_mut::<WIDTH>();
        self.for_each(|output, row, factor| {
            let (source, sum) = direction(output, row);
            let source = &sources.values[source * sources.stride..][..WIDTH];
            let sum = &mut sums[sum];
            *sum = std::array::from_fn(|column| sum[column] + factor * source[column]);
        });
    }

    fn add_rows(
        &self,
        Rows { values, width, stride }: Rows<'_>,
        sums: &mut [f32],
        direction: impl Fn(usize, usize) -> (usize, usize),
    ) {
        // Each sum begins as its first term, which saves a pass to fill the buffer with zeros.
        let mut has_begun = vec![false; sums.len() / width];
        self.for_each(|output, row, factor| {
            let (source, sum) = direction(output, row);
            let is_first = !std::mem::replace(&mut has_begun[sum], true);
            let (sum, source) = (&mut sums[sum * width..][..width], &values[source * stride..]);
            if is_first && factor == 1.0 {
                sum.copy_from_slice(&source[..width]);
            } else if is_first {
                sum.iter_mut().zip(source).for_each(|(sum, value)| *sum = factor * value);
            } else {
                sum.iter_mut().zip(source).for_each(|(sum, value)| *sum += factor * value);
            }
        });
        for (sum, _) in has_begun.iter().enumerate().filter(|(_, has_begun)| !**has_begun) {
            sums[sum * width..][..width].fill(0.0);
        }
    }

    /// Calls `visit(output row, distinct row, factor)` for each key that counts, in the batch's order.
    #[inline(always)]
    fn for_each(&self, mut visit: impl FnMut(usize, usize, f32)) {
        let indices = self.keys.indices();
        let Some(Bags { bounds, padding, factors }) = &self.bags else {
            for (position, &index) in indices.iter().enumerate() {
                visit(position, index as usize, 1.0);
            }
            return;
        };
        for (bag, range) in bounds.windows(2).enumerate() {
            for position in range[0]..range[1] {
                let index = indices[position];
                if Some(index) != *padding {
                    visit(bag, index as usize, factors.as_ref().map_or(1.0, |all| all[position]));
                }
            }
        }
    }
}

impl Numbering {
    fn local(keys: &[u64]) -> Self {
        let mut index_of = HashMap::with_capacity(keys.len());
        let mut distinct = Vec::with_capacity(keys.len());
        let indices = keys.iter().map(|&key| {
            *index_of.entry(key).or_insert_with(|| {
                distinct.push(key);
                distinct.len() as u32 - 1
            })
        });
        let indices = indices.collect();
        Self::Local { distinct, indices }
    }

    fn distinct(&self) -> &[u64] {
        match self {
            Self::Routed(keys) => keys.distinct(),
            Self::Local { distinct, .. } => distinct,
        }
    }

    fn indices(&self) -> &[u32] {
        match self {
            Self::Routed(keys) => keys.slots(),
            Self::Local { indices, .. } => indices,
        }
    }
}

impl Bags {
    fn new(options: BagOptions<'_>, keys: &Numbering) -> PyResult<Self> {
        let (BagOptions(bounds, padding, factors, is_mean), indices) = (options, keys.indices());
        let bounds: Vec<_> = bounds.as_slice()?.iter().map(|&bound| bound as usize).collect();
        if bounds.first() != Some(&0) || !bounds.is_sorted() || bounds.last() > Some(&indices.len())
        {
            return Err(usage("offsets must start at 0, never fall, and end within the input"));
        }
        let factors = factors.map(|factors| factors.to_vec()).transpose()?;
        if factors.as_ref().is_some_and(|factors| factors.len() != indices.len()) {
            return Err(usage("per_sample_weights must have the shape of the input"));
        }
        let padding = padding.and_then(|key| keys.distinct().iter().position(|&it| it == key));
        let mut bags = Self { bounds, padding: padding.map(|index| index as u32), factors };
        if is_mean {
            bags.factors = bags.mean_factors(indices);
        }
        Ok(bags)
    }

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

impl<'a> Rows<'a> {
    fn new(
        values: &'a PyReadonlyArray1<'_, f32>,
        count: usize,
        width: usize,
        stride: usize,
    ) -> PyResult<Self> {
        let values = values.as_slice()?;
        let last_start = count.checked_sub(1).map(|last| last.saturating_mul(stride));
        if width == 0 || values.len() != last_start.map_or(0, |start| start.saturating_add(width)) {
            let len = values.len();
            return Err(usage(format_args!("{len} values make no {count} rows of {width}")));
        }
        Ok(Self { values, width, stride })
    }
}
