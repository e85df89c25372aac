//! Products of row-major matrices, through cuBLAS.

use std::ptr;
use std::rc::Rc;

use cudarc::cublas::sys::{cublasHandle_t, cublasMath_t, cublasOperation_t};

use super::{Buffer, Context, OutputSpan, Span, Stream};
use crate::error::Result;

/// The workspace size that NVIDIA advises for Hopper. cuBLAS is deterministic only with a workspace
/// for each stream.
const WORKSPACE_BYTES: usize = 32 << 20;

/// A cuBLAS handle, which queues matrix products on one stream.
pub struct Blas {
    context: Context,
    raw: cublasHandle_t,
    workspace: Buffer<u8>,
    /// Keeps the stream alive for as long as the handle refers to it.
    _stream: Rc<Stream>,
}

/// A factor of a product: a row-major matrix on a GPU, which may be read transposed.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    values: Span<'a, f32>,
    /// The number of rows in memory, before any transposition.
    rows: usize,
    is_transposed: bool,
}

impl<'a> Matrix<'a> {
    pub fn new(values: Span<'a, f32>, rows: usize) -> Self {
        Self { values, rows, is_transposed: false }
    }

    pub fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    fn stride(self) -> usize {
        self.values.len / self.rows
    }

    fn shape(self) -> [usize; 2] {
        if self.is_transposed { [self.stride(), self.rows] } else { [self.rows, self.stride()] }
    }

    fn operation(self) -> cublasOperation_t {
        if self.is_transposed {
            cublasOperation_t::CUBLAS_OP_T
        } else {
            cublasOperation_t::CUBLAS_OP_N
        }
    }
}

impl Blas {
    /// Creates a handle that queues all its work on `stream`.
    pub fn new(stream: &Rc<Stream>, uses_tf32: bool) -> Result<Self> {
        let (context, mut raw) = (stream.context, ptr::null_mut());
        // SAFETY: the only pointer is to a local.
        context.run(|| unsafe { call!(cublas::cublasCreate_v2(&mut raw)) })?;
        let mut blas =
            Self { context, raw, workspace: Buffer::new(context), _stream: stream.clone() };
        let workspace = blas.workspace.resize(WORKSPACE_BYTES)?;
        let mode = if uses_tf32 {
            cublasMath_t::CUBLAS_TF32_TENSOR_OP_MATH
        } else {
            cublasMath_t::CUBLAS_DEFAULT_MATH
        };
        // SAFETY: `blas` keeps the stream and the workspace alive for as long as the handle. The
        // workspace is set last, since setting a stream resets it.
        context.run(|| unsafe {
            call!(cublas::cublasSetStream_v2(raw, stream.raw.cast()))?;
            call!(cublas::cublasSetMathMode(raw, mode))?;
            call!(cublas::cublasSetWorkspace_v2(raw, workspace.pointer(), workspace.len))
        })?;
        Ok(blas)
    }

    /// Computes `factor × left × right`. Neither matrix may be empty.
    pub fn multiply(
        &self,
        target: OutputSpan<'_>,
        factor: f32,
        left: Matrix<'_>,
        right: Matrix<'_>,
    ) -> Result<()> {
        let ([rows, depth], [right_rows, columns]) = (left.shape(), right.shape());
        assert!(depth == right_rows && target.span.len == rows * columns);
        let beta = f32::from(target.adds);
        // cuBLAS reads column by column, and so sees every matrix transposed: (AB)ᵀ = BᵀAᵀ.
        // SAFETY: the spans have these shapes, and the two factors are read before this returns.
        self.context.run(|| unsafe {
            call!(cublas::cublasSgemm_v2(
                self.raw,
                right.operation(),
                left.operation(),
                columns as i32,
                rows as i32,
                depth as i32,
                &factor,
                right.values.pointer(),
                right.stride() as i32,
                left.values.pointer(),
                left.stride() as i32,
                &beta,
                target.span.pointer(),
                columns as i32,
            ))
        })
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: the handle came from `cublasCreate`, and is destroyed only here.
        self.context.release(|| unsafe { call!(cublas::cublasDestroy_v2(self.raw)) });
    }
}
