//! The arithmetic of an embedding layer: from a row for each distinct key to the output, and back.
//!
//! Every sum follows the batch's order. The bits therefore depend neither on the order of the
//! distinct keys, which follows the shards, nor on the vector instructions.

use std::ops::Range;

use hashbrown::HashMap;
use outrigger_pserver::{BufMut, Error, Keys, Pool};

use crate::vectors::{prefetch, with_widest_simd};

/// How many rows of a matrix ahead a loop over some of its columns prefetches. Those values lie too
/// far apart for the processor to do so by itself.
const PREFETCHED_LINES: usize = 32;

/// The terms of the output's sums.
pub struct Terms {
    pub keys: Numbering,
    /// Without bags, each key has an output row of its own.
    pub bags: Option<Bags>,
    pub pool: Pool,
}

/// A batch's distinct keys, and for each key of the batch its index among them.
pub enum Numbering {
    Routed(Keys),
    /// For a table in this process. The keys are in order of appearance.
    Local {
        distinct: Vec<u64>,
        indices: Vec<u32>,
    },
}

/// Says which keys are added into each output row.
pub struct Bags {
    /// Bag `n` holds the keys from `bounds[n]` up to `bounds[n + 1]`. With none, it holds key `n`.
    bounds: Option<Vec<usize>>,
    /// The index of the padding key, which is left out of its bags.
    padding: Option<u32>,
    /// The factor on each key's row. With none, every factor is 1.
    factors: Option<Vec<f32>>,
}

/// Where the output's rows, or their gradients, lie in a matrix.
///
/// They fill `height` rows of the matrix from `column` on. Any further rows continue in blocks of
/// the same size to the right, as the features that share a table do.
#[derive(Clone, Copy)]
pub struct Placement {
    pub width: usize,
    pub height: usize,
    pub column: usize,
    /// The distance from the start of one row of the matrix to the next.
    pub stride: usize,
}

impl Terms {
    pub fn outputs(&self) -> usize {
        let bounds = self.bags.as_ref().and_then(|bags| bags.bounds.as_ref());
        bounds.map_or(self.keys.indices().len(), |bounds| bounds.len() - 1)
    }

    /// Whether the output is the distinct rows themselves.
    pub fn is_identity(&self) -> bool {
        let indices = self.keys.indices();
        self.bags.is_none() && indices.iter().copied().eq(0..indices.len() as u32)
    }

    /// The placement of an output that has a matrix to itself.
    pub fn alone(&self, width: usize, stride: usize) -> Placement {
        Placement { width, height: self.outputs(), column: 0, stride }
    }

    /// Turns a row for each distinct key into the output's rows, and writes those into `matrix`.
    pub fn forward(&self, rows: &[f32], matrix: &mut [f32], place: Placement) -> Result<(), Error> {
        let (count, width) = (self.keys.distinct().len(), place.width);
        if Some(rows.len()) != count.checked_mul(width) {
            let len = rows.len();
            return Err(Error::Invalid(format!("{len} values make no {count} rows of {width}")));
        }
        for (outputs, column) in place.blocks(self.outputs(), matrix.len())? {
            let (block, stride) = (&mut matrix[column..], place.stride);
            with_widest_simd(
                #[inline(always)]
                || match width {
                    // For rows this short, the compiler unrolls the loops only if it knows the width.
                    8 => self.pool_short_rows::<8>(rows, outputs, block, stride),
                    16 => self.pool_short_rows::<16>(rows, outputs, block, stride),
                    32 => self.pool_short_rows::<32>(rows, outputs, block, stride),
                    _ => self.pool_rows(rows, outputs, block, place),
                },
            );
        }
        Ok(())
    }

    /// Turns the gradient of the output's rows, in `matrix`, into a gradient for each distinct key.
    pub fn backward(&self, matrix: &[f32], place: Placement) -> Result<BufMut, Error> {
        let blocks = place.blocks(self.outputs(), matrix.len())?;
        let len = self.keys.distinct().len().saturating_mul(place.width);
        let mut buffer = self.pool.take(len.saturating_mul(size_of::<f32>()))?;
        let (sums, stride) = (buffer.as_mut_slice::<f32>(), place.stride);
        if matrix.len() == len && stride == place.width && self.is_identity() {
            sums.copy_from_slice(matrix);
            return Ok(buffer);
        }
        with_widest_simd(
            #[inline(always)]
            || match place.width {
                8 => self.sum_short_rows::<8>(matrix, blocks, stride, sums),
                16 => self.sum_short_rows::<16>(matrix, blocks, stride, sums),
                32 => self.sum_short_rows::<32>(matrix, blocks, stride, sums),
                _ => self.sum_rows(matrix, blocks, place, sums),
            },
        );
        Ok(buffer)
    }

    #[inline(always)]
    fn pool_short_rows<const WIDTH: usize>(
        &self,
        rows: &[f32],
        outputs: Range<usize>,
        block: &mut [f32],
        stride: usize,
    ) {
        let (rows, _) = rows.as_chunks::<WIDTH>();
        if let Some(indices) = self.sole_terms() {
            for (line, &index) in indices[outputs].iter().enumerate() {
                prefetch(block, (line + PREFETCHED_LINES) * stride, WIDTH);
                let sum = add([0.0; WIDTH], 1.0, &rows[index as usize]);
                block[line * stride..][..WIDTH].copy_from_slice(&sum);
            }
            return;
        }
        let bags = self.view();
        for (line, output) in outputs.enumerate() {
            prefetch(block, (line + PREFETCHED_LINES) * stride, WIDTH);
            let mut sum = [0.0; WIDTH];
            for (index, factor) in bags.terms_of(output) {
                sum = add(sum, factor, &rows[index]);
            }
            block[line * stride..][..WIDTH].copy_from_slice(&sum);
        }
    }

    #[inline(always)]
    fn pool_rows(&self, rows: &[f32], outputs: Range<usize>, block: &mut [f32], place: Placement) {
        let (Placement { width, stride, .. }, bags) = (place, self.view());
        for (line, output) in outputs.enumerate() {
            let (sum, mut has_begun) = (&mut block[line * stride..][..width], false);
            for (index, factor) in bags.terms_of(output) {
                accumulate(sum, &mut has_begun, factor, &rows[index * width..][..width]);
            }
            if !has_begun {
                sum.fill(0.0);
            }
        }
    }

    #[inline(always)]
    fn sum_short_rows<const WIDTH: usize>(
        &self,
        matrix: &[f32],
        blocks: impl Iterator<Item = (Range<usize>, usize)>,
        stride: usize,
        sums: &mut [f32],
    ) {
        // Whether a term is its sum's first cannot be predicted, so it is quicker to start at zero.
        sums.fill(0.0);
        let ((sums, _), bags) = (sums.as_chunks_mut::<WIDTH>(), self.view());
        for (outputs, column) in blocks {
            let gradient_at = |line: usize| {
                prefetch(matrix, column + (line + PREFETCHED_LINES) * stride, WIDTH);
                &matrix[column + line * stride..][..WIDTH]
            };
            if let Some(indices) = self.sole_terms() {
                for (line, &index) in indices[outputs].iter().enumerate() {
                    let sum = &mut sums[index as usize];
                    *sum = add(*sum, 1.0, gradient_at(line));
                }
                continue;
            }
            for (line, output) in outputs.enumerate() {
                let gradient = gradient_at(line);
                for (index, factor) in bags.terms_of(output) {
                    sums[index] = add(sums[index], factor, gradient);
                }
            }
        }
    }

    #[inline(always)]
    fn sum_rows(
        &self,
        matrix: &[f32],
        blocks: impl Iterator<Item = (Range<usize>, usize)>,
        Placement { width, stride, .. }: Placement,
        sums: &mut [f32],
    ) {
        let (mut has_begun, bags) = (vec![false; self.keys.distinct().len()], self.view());
        for (outputs, column) in blocks {
            for (line, output) in outputs.enumerate() {
                let gradient = &matrix[column + line * stride..][..width];
                for (index, factor) in bags.terms_of(output) {
                    let sum = &mut sums[index * width..][..width];
                    accumulate(sum, &mut has_begun[index], factor, gradient);
                }
            }
        }
        for (sum, _) in sums.chunks_exact_mut(width).zip(has_begun).filter(|(_, begun)| !begun) {
            sum.fill(0.0);
        }
    }

    /// If each output row is just one key's row, the index of that row for each.
    fn sole_terms(&self) -> Option<&[u32]> {
        let View { indices, bounds, padding, factors } = self.view();
        (bounds.is_none() && padding.is_none() && factors.is_none()).then_some(indices)
    }

    fn view(&self) -> View<'_> {
        let bags = self.bags.as_ref();
        View {
            indices: self.keys.indices(),
            bounds: bags.and_then(|bags| bags.bounds.as_deref()),
            padding: bags.and_then(|bags| bags.padding),
            factors: bags.and_then(|bags| bags.factors.as_deref()),
        }
    }
}

/// The keys' indices and the fields of [`Bags`], borrowed for a loop.
#[derive(Clone, Copy)]
struct View<'a> {
    indices: &'a [u32],
    bounds: Option<&'a [usize]>,
    padding: Option<u32>,
    factors: Option<&'a [f32]>,
}

impl View<'_> {
    /// The distinct row and the factor of each key that counts in an output row, in order.
    #[inline(always)]
    fn terms_of(self, output: usize) -> impl Iterator<Item = (usize, f32)> {
        let positions = self.bounds.map_or(output..output + 1, |it| it[output]..it[output + 1]);
        positions.filter_map(move |position| {
            let index = self.indices[position];
            let factor = self.factors.map_or(1.0, |factors| factors[position]);
            (Some(index) != self.padding).then_some((index as usize, factor))
        })
    }
}

impl Placement {
    /// The output rows and the first column of each block, which must lie within `len` values.
    fn blocks(
        self,
        outputs: usize,
        len: usize,
    ) -> Result<impl Iterator<Item = (Range<usize>, usize)>, Error> {
        let Self { width, height, column, stride } = self;
        let count = outputs.checked_div(height).unwrap_or(0);
        let last_start = height.saturating_sub(1).saturating_mul(stride).saturating_add(column);
        let end = last_start.saturating_add(count.saturating_mul(width));
        if width == 0 || count * height != outputs || (count > 0 && end > len) {
            return Err(Error::Invalid(format!("{len} values hold no {outputs} rows of {width}")));
        }
        Ok((0..count).map(move |n| (n * height..(n + 1) * height, column + n * width)))
    }
}

impl Numbering {
    pub fn local(keys: &[u64]) -> Self {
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

    pub fn distinct(&self) -> &[u64] {
        match self {
            Self::Routed(keys) => keys.distinct(),
            Self::Local { distinct, .. } => distinct,
        }
    }

    pub fn indices(&self) -> &[u32] {
        match self {
            Self::Routed(keys) => keys.slots(),
            Self::Local { indices, .. } => indices,
        }
    }
}

impl Bags {
    /// `bounds` has the start of each bag and the end of the last, counted from its first entry.
    pub fn new(
        keys: &Numbering,
        bounds: &[i64],
        padding: Option<u64>,
        factors: Option<&[f32]>,
        is_mean: bool,
    ) -> Result<Self, Error> {
        let indices = keys.indices();
        let has_one_key_each = bounds.len() == indices.len() + 1 && rises_by_one(bounds);
        let bounds = if has_one_key_each { None } else { Some(from_zero(bounds, indices.len())?) };
        if factors.is_some_and(|factors| factors.len() != indices.len()) {
            return Err(Error::Invalid(
                "per_sample_weights must have the shape of the input".into(),
            ));
        }
        let padding = padding.and_then(|key| keys.distinct().iter().position(|&it| it == key));
        let padding = padding.map(|index| index as u32);
        let mut bags = Self { bounds, padding, factors: factors.map(<[f32]>::to_vec) };
        if is_mean {
            bags.factors = bags.mean_factors(indices);
        }
        Ok(bags)
    }

    /// For each key, one over the number of keys in its bag that are not padding.
    fn mean_factors(&self, indices: &[u32]) -> Option<Vec<f32>> {
        let bounds = self.bounds.as_ref()?;
        let mut factors = vec![1.0; indices.len()];
        let mut has_longer_bag = false;
        for range in bounds.windows(2).filter(|range| range[1] - range[0] > 1) {
            let bag = &indices[range[0]..range[1]];
            let count = bag.iter().filter(|&&index| Some(index) != self.padding).count();
            factors[range[0]..range[1]].fill(1.0 / count.max(1) as f32);
            has_longer_bag = true;
        }
        has_longer_bag.then_some(factors)
    }
}

fn rises_by_one(bounds: &[i64]) -> bool {
    let pairs = bounds.iter().zip(&bounds[1..]);
    with_widest_simd(
        #[inline(always)]
        || pairs.fold(0, |all, (start, end)| all | (end.wrapping_sub(*start) ^ 1)) == 0,
    )
}

/// Subtracts the first bound from all, and checks that they cut `len` keys into bags.
fn from_zero(bounds: &[i64], len: usize) -> Result<Vec<usize>, Error> {
    let first = bounds.first().copied().unwrap_or(0);
    let bounds: Vec<_> = bounds.iter().map(|bound| bound.wrapping_sub(first) as usize).collect();
    if bounds.last().is_none_or(|&last| last > len) || !bounds.is_sorted() {
        return Err(Error::Invalid(
            "offsets must start at 0, never fall, and end within the input".into(),
        ));
    }
    Ok(bounds)
}

#[inline(always)]
fn add<const WIDTH: usize>(mut sum: [f32; WIDTH], factor: f32, row: &[f32]) -> [f32; WIDTH] {
    let row = &row[..WIDTH];
    for column in 0..WIDTH {
        sum[column] += factor * row[column];
    }
    sum
}

/// Adds a term to a sum. A sum begins as its first term, which saves a pass to fill it with zeros.
#[inline(always)]
fn accumulate(sum: &mut [f32], has_begun: &mut bool, factor: f32, row: &[f32]) {
    if std::mem::replace(has_begun, true) {
        for (sum, value) in sum.iter_mut().zip(row) {
            *sum += factor * value;
        }
    } else if factor == 1.0 {
        sum.copy_from_slice(row);
    } else {
        for (sum, value) in sum.iter_mut().zip(row) {
            *sum = factor * value;
        }
    }
}
