//! Matrix products through `gemm`, which picks its vector instructions at run time.
//!
//! The order of each sum depends only on the shapes, so all processors with AVX2 give the same bits.
//! Left to itself, `gemm` would cut long sums by the size of the cache, and some sums by the width
//! of the vectors. This module cuts the former, and computes the latter itself.

use std::marker::PhantomData;
use std::ops::Range;

use super::thread_pool::{MIN_PARALLEL_COST, ThreadPool, with_widest_simd};

/// The fewest rows or columns in a piece of a parallel product. Each piece packs one factor anew,
/// which a narrower piece would not repay.
const MIN_PIECE: usize = 128;
const MAX_PIECES: usize = 16;
/// `gemm` adds up to this many terms one after the other, whatever the processor's caches.
const MAX_DEPTH: usize = 512;
/// `gemm` computes a target of up to this many values by dot products, if the factors allow that.
const MAX_DOT_PRODUCTS: usize = 256;
/// `gemm` adds up to this many terms straight to the target, instead of summing them first.
const MAX_SHALLOW_DEPTH: usize = 2;

/// One dimension of a matrix: its length, and the distance in values between neighbours along it.
#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    stride: usize,
}

/// A matrix over a slice, in which every index is in bounds by construction.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    values: &'a [f32],
    /// Rows, then columns. Neither is empty.
    axes: [Axis; 2],
}

/// The matrix that a product overwrites or is added to. It has exclusive access to its values,
/// which may be interleaved with those of another such matrix.
pub(super) struct MatrixMut<'a> {
    start: *mut f32,
    axes: [Axis; 2],
    adds: bool,
    is_in_order: bool,
    borrowed: PhantomData<&'a mut [f32]>,
}

// SAFETY: a target is a unique borrow of its values, like the `&mut [f32]` that it came from.
#[allow(unsafe_code)]
unsafe impl Send for MatrixMut<'_> {}

fn row_after_row(len: usize, rows: usize) -> [Axis; 2] {
    let columns = len / rows;
    assert!(columns > 0 && rows * columns == len);
    [Axis { len: rows, stride: columns }, Axis { len: columns, stride: 1 }]
}

impl<'a> Matrix<'a> {
    /// Views `values` as `rows` rows, one after the other.
    pub fn new(values: &'a [f32], rows: usize) -> Self {
        Self { values, axes: row_after_row(values.len(), rows) }
    }

    pub fn transposed(self) -> Self {
        Self { axes: [self.axes[1], self.axes[0]], ..self }
    }

    pub fn columns(self, range: Range<usize>) -> Self {
        self.part(1, range)
    }

    fn part(mut self, axis: usize, range: Range<usize>) -> Self {
        assert!(range.start < range.end && range.end <= self.axes[axis].len);
        self.values = &self.values[range.start * self.axes[axis].stride..];
        self.axes[axis].len = range.len();
        self
    }
}

impl<'a> MatrixMut<'a> {
    /// The product replaces `values`, which are `rows` rows, one after the other.
    pub fn new(values: &'a mut [f32], rows: usize) -> Self {
        let axes = row_after_row(values.len(), rows);
        Self {
            start: values.as_mut_ptr(),
            axes,
            adds: false,
            is_in_order: false,
            borrowed: PhantomData,
        }
    }

    /// Chooses whether the product is added to the values, or replaces them.
    pub fn adding(self, adds: bool) -> Self {
        Self { adds, ..self }
    }

    /// Chooses whether every sum adds its terms one after the other, as those of a large product
    /// do. A value's bits then do not depend on how many rows and columns the target has.
    pub fn in_order(self, is_in_order: bool) -> Self {
        Self { is_in_order, ..self }
    }

    /// Splits the matrix into runs of `len` columns. The last run may be shorter.
    pub fn column_runs(self, len: usize) -> impl Iterator<Item = Self> + Send {
        self.runs(1, len).map(|(_, run)| run)
    }

    fn runs(self, axis: usize, len: usize) -> impl Iterator<Item = (Range<usize>, Self)> + Send {
        (0..self.axes[axis].len).step_by(len).map(move |first| {
            let whole = &self;
            let range = first..whole.axes[axis].len.min(first + len);
            let mut axes = whole.axes;
            axes[axis].len = range.len();
            (
                range,
                Self { start: whole.start.wrapping_add(first * axes[axis].stride), axes, ..*whole },
            )
        })
    }

    /// Computes `left × right` on this thread.
    pub fn multiply(mut self, left: Matrix<'_>, right: Matrix<'_>) {
        assert_eq!(
            [self.axes[0].len, left.axes[1].len, self.axes[1].len],
            [left.axes[0].len, right.axes[0].len, right.axes[1].len]
        );
        // The kernels are fastest on a column-major target, so a row-major one is computed as its
        // transpose, `rightᵀ × leftᵀ`.
        let (left, right) = if self.axes[1].stride < self.axes[0].stride {
            self.axes.reverse();
            (right.transposed(), left.transposed())
        } else {
            (left, right)
        };
        let ([rows, columns], depth) = (self.axes.map(|axis| axis.len), left.axes[1].len);
        let has_contiguous_terms = left.axes[1].stride == 1 && right.axes[0].stride == 1;
        let is_vector = rows.min(columns) == 1;
        let suits_dot_products =
            has_contiguous_terms && (rows * columns <= MAX_DOT_PRODUCTS || is_vector);
        if suits_dot_products && !self.is_in_order {
            return self.multiply_by_dot_products(left, right);
        }
        // For these shapes `gemm` has special kernels, which add in another order.
        let is_special = suits_dot_products || is_vector || depth <= MAX_SHALLOW_DEPTH;
        for terms in runs_of_terms(depth) {
            let (left, right) = (left.part(1, terms.clone()), right.part(0, terms));
            if self.is_in_order && is_special {
                self.multiply_term_by_term(left, right);
            } else {
                self.call_gemm(left, right);
            }
            self.adds = true;
        }
    }

    /// Gives the bits of `gemm`'s general kernel for any shape. The shapes must agree.
    #[allow(unsafe_code)]
    fn multiply_term_by_term(&mut self, left: Matrix<'_>, right: Matrix<'_>) {
        /// This many sums advance together, so that none waits for its previous term.
        const SUMS: usize = 8;
        let [rows, columns] = self.axes;
        let (rows, columns, left, right) = if rows.len >= columns.len {
            (rows, columns, left, right)
        } else {
            (columns, rows, right.transposed(), left.transposed())
        };
        let terms = left.axes[1];
        let span = (terms.len - 1) * terms.stride + 1;
        with_widest_simd(
            #[inline(always)]
            || {
                for first in (0..rows.len).step_by(SUMS) {
                    let lefts: [&[f32]; SUMS] = std::array::from_fn(|offset| {
                        let row = (first + offset).min(rows.len - 1);
                        &left.values[row * left.axes[0].stride..][..span]
                    });
                    for column in 0..columns.len {
                        let factors = &right.values[column * right.axes[1].stride..];
                        let mut sums = [0.0f32; SUMS];
                        for term in 0..terms.len {
                            let factor = factors[term * right.axes[0].stride];
                            for (sum, left) in sums.iter_mut().zip(lefts) {
                                *sum = left[term * terms.stride].mul_add(factor, *sum);
                            }
                        }
                        for (row, sum) in (first..rows.len).zip(sums) {
                            // SAFETY: the row and the column are within the target, whose values
                            // are borrowed uniquely.
                            let target = unsafe {
                                &mut *self.start.add(row * rows.stride + column * columns.stride)
                            };
                            *target = if self.adds { *target + sum } else { sum };
                        }
                    }
                }
            },
        );
    }

    /// The shapes must agree, and the terms of each sum must lie side by side in both factors.
    #[allow(unsafe_code)]
    fn multiply_by_dot_products(self, left: Matrix<'_>, right: Matrix<'_>) {
        let ([rows, columns], depth) = (self.axes, left.axes[1].len);
        with_widest_simd(
            #[inline(always)]
            || {
                for column in 0..columns.len {
                    let right = &right.values[column * right.axes[1].stride..][..depth];
                    for row in 0..rows.len {
                        let sum =
                            dot_in_lanes(&left.values[row * left.axes[0].stride..][..depth], right);
                        // SAFETY: the row and the column are within the target, whose values are
                        // borrowed uniquely.
                        let target = unsafe {
                            &mut *self.start.add(row * rows.stride + column * columns.stride)
                        };
                        *target = if self.adds { *target + sum } else { sum };
                    }
                }
            },
        );
    }

    /// The shapes must agree.
    #[allow(unsafe_code)]
    fn call_gemm(&mut self, left: Matrix<'_>, right: Matrix<'_>) {
        let ([rows, columns], depth) = (self.axes, left.axes[1]);
        let gemm = gemm_f32::gemm::f32::get_gemm_fn();
        // SAFETY: the shapes agree, and the shape and strides of each operand stay inside the memory
        // that it borrows. The target's values are borrowed uniquely, so neither factor holds them.
        unsafe {
            gemm(
                rows.len,
                columns.len,
                depth.len,
                self.start,
                columns.stride as isize,
                rows.stride as isize,
                self.adds,
                left.values.as_ptr(),
                left.axes[1].stride as isize,
                left.axes[0].stride as isize,
                right.values.as_ptr(),
                right.axes[1].stride as isize,
                right.axes[0].stride as isize,
                1.0,
                1.0,
                false,
                false,
                false,
                gemm_common::Parallelism::None,
            );
        }
    }

    /// Computes `left × right` in pieces, which the thread pool shares.
    pub fn multiply_parallel(self, threads: &ThreadPool, left: Matrix<'_>, right: Matrix<'_>) {
        let [rows, columns] = self.axes.map(|axis| axis.len);
        let cost = (rows * columns).saturating_mul(left.axes[1].len);
        let axis = usize::from(rows < columns.min(2 * MIN_PIECE));
        let len = self.axes[axis].len;
        let pieces = (len / MIN_PIECE).min(cost / MIN_PARALLEL_COST).clamp(1, MAX_PIECES);
        let run = len.div_ceil(1 << pieces.ilog2()).next_multiple_of(16);
        threads.run_tasks(cost, self.runs(axis, run), |(range, piece), _| match axis {
            0 => piece.multiply(left.part(0, range), right),
            _ => piece.multiply(left, right.part(1, range)),
        });
    }
}

/// Cuts a sum of `depth` terms into runs of about equal length, which are added up one by one.
fn runs_of_terms(depth: usize) -> impl Iterator<Item = Range<usize>> {
    let len = depth.div_ceil(depth.div_ceil(MAX_DEPTH));
    (0..depth).step_by(len).map(move |first| first..depth.min(first + len))
}

/// A dot product as 16 interleaved sums, however many of them fit a vector.
#[inline(always)]
pub(super) fn dot_in_lanes(left: &[f32], right: &[f32]) -> f32 {
    let ((left, left_rest), (right, right_rest)) =
        (left.as_chunks::<16>(), right.as_chunks::<16>());
    let mut lanes = [0.0f32; 16];
    for (left, right) in left.iter().zip(right) {
        lanes = std::array::from_fn(|lane| left[lane].mul_add(right[lane], lanes[lane]));
    }
    let eight: [f32; 8] = std::array::from_fn(|lane| lanes[lane] + lanes[lane + 8]);
    let four: [f32; 4] = std::array::from_fn(|lane| eight[lane] + eight[lane + 4]);
    let sum = (four[0] + four[2]) + (four[1] + four[3]);
    left_rest.iter().zip(right_rest).fold(sum, |sum, (left, right)| left.mul_add(*right, sum))
}

/// Transposes `source`, which has `rows` rows: calls `put` with each value and its slot in
/// `target`.
#[inline(always)]
pub(super) fn transpose(
    source: &[f32],
    rows: usize,
    target: &mut [f32],
    put: impl Fn(&mut f32, f32),
) {
    // This many rows stay in the cache together, even if their starts map to the same cache set.
    const BAND: usize = 8;
    let columns = source.len() / rows;
    for (band, first) in source.chunks(BAND * columns).zip((0..).step_by(BAND)) {
        for (column, target) in target.chunks_exact_mut(rows).enumerate() {
            for (target, row) in target[first..].iter_mut().zip(band.chunks_exact(columns)) {
                put(target, row[column]);
            }
        }
    }
}

pub(super) fn set(target: &mut f32, value: f32) {
    *target = value;
}

/// `sum += factor × values`
#[inline(always)]
pub(super) fn add_scaled(sum: &mut [f32], factor: f32, values: &[f32]) {
    sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}

/// `sum += values`
#[inline(always)]
pub(super) fn add(sum: &mut [f32], values: &[f32]) {
    sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
}

/// Adds each row of `rows` to `sum`.
#[inline(always)]
pub(super) fn add_rows(sum: &mut [f32], rows: &[f32]) {
    rows.chunks_exact(sum.len()).for_each(|row| add(sum, row));
}

/// Computes a dot product in double precision, where no product of two values overflows.
pub(crate) fn dot(left: &[f32], right: &[f32]) -> f64 {
    let product = |(&left, &right): (&f32, &f32)| f64::from(left) * f64::from(right);
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<8>(), right.as_chunks::<8>());
    let mut lanes = [0.0; 8];
    for (left, right) in left.iter().zip(right) {
        lanes
            .iter_mut()
            .zip(left.iter().zip(right))
            .for_each(|(lane, pair)| *lane += product(pair));
    }
    lanes.into_iter().chain(left_rest.iter().zip(right_rest).map(product)).sum()
}
