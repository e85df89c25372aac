//! Lends pooled buffers to NumPy, so that what a pull received is not copied again.

#![allow(unsafe_code)]

use numpy::PyArray1;
use numpy::ndarray::ArrayViewMut1;
use outrigger_pserver::BufMut;
use pyo3::prelude::*;

use crate::fork::ForkGuard;

/// The `base` object of an array over a pooled buffer. The buffer returns to the pool
/// when the last view of the array is freed.
#[pyclass(frozen, module = "outrigger._native")]
struct PooledBase {
    _buffer: ForkGuard<BufMut>,
}

/// Wraps `buffer` in a NumPy array without copying it.
pub fn lend(py: Python<'_>, mut buffer: BufMut) -> PyResult<Bound<'_, PyArray1<f32>>> {
    let values = buffer.as_mut_slice::<f32>();
    let (start, len) = (values.as_mut_ptr(), values.len());
    let base = Bound::new(py, PooledBase { _buffer: ForkGuard::new(buffer) })?;
    // SAFETY: the values lie in a block that never moves, and that `base` keeps alive. No other
    // view overlaps a `BufMut`, and nothing reads this one again, so the array alone has them.
    unsafe {
        let view = ArrayViewMut1::from_shape_ptr(len, start);
        Ok(PyArray1::borrow_from_array(&view, base.into_any()))
    }
}
