//! Matrix products through `gemm`, which picks its vector instructions at run time.

/// A matrix over a slice, in which every index is in bounds by construction.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    values: &'a [f32],
    rows: usize,
    columns: usize,
    row_stride: usize,
    column_stride: usize,
}

impl<'a> Matrix<'a> {
    /// Views `values` as `rows` rows, one after the other.
    pub fn new(values: &'a [f32], rows: usize) -> Self {
        let columns = values.len() / rows;
        assert_eq!(rows * columns, values.len());
        Self { values, rows, columns, row_stride: columns, column_stride: 1 }
    }

    pub fn transposed(self) -> Self {
        let Self { values, rows, columns, row_stride, column_stride } = self;
        Self {
            values,
            rows: columns,
            columns: rows,
            row_stride: column_stride,
            column_stride: row_stride,
        }
    }
}

/// `sum += left × right`, where `sum` lies row after row.
#[allow(unsafe_code)]
pub(super) fn add_product(sum: &mut [f32], left: Matrix<'_>, right: Matrix<'_>) {
    assert_eq!(left.columns, right.rows);
    assert_eq!(Some(sum.len()), left.rows.checked_mul(right.columns));
    // SAFETY: a `Matrix`'s shape and strides stay inside its slice, and the assertions say the same
    // of `sum` and make the shapes agree. `sum` is borrowed uniquely, so it overlaps neither factor.
    unsafe {
        gemm::gemm(
            left.rows,
            right.columns,
            left.columns,
            sum.as_mut_ptr(),
            1,
            right.columns as isize,
            true,
            left.values.as_ptr(),
            left.column_stride as isize,
            left.row_stride as isize,
            right.values.as_ptr(),
            right.column_stride as isize,
            right.row_stride as isize,
            1.0,
            1.0,
            false,
            false,
            false,
            gemm::Parallelism::None,
        );
    }
}

/// `sum += factor × values`
#[inline(always)]
pub(super) fn add_scaled(sum: &mut [f32], factor: f32, values: &[f32]) {
    sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}

/// `sum += values`
pub(super) fn add(sum: &mut [f32], values: &[f32]) {
    sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
}
