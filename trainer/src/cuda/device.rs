//! A GPU's streams and libraries, and the two kinds of memory that layers use.

use std::cell::Cell;
use std::rc::Rc;

use bytemuck::Pod;

use super::api::{
    AsyncCopy, Blas, Buffer, Context, Dnn, Kernels, Module, OutputSpan, Span, Stream,
};
use crate::error::Result;

/// One GPU, with the streams, library handles and kernels that a replica uses on it.
pub(super) struct Device {
    pub context: Context,
    pub uses_tf32: bool,
    pub blas: Blas,
    dnn: Option<Dnn>,
    pub module: Module,
    /// Runs the layers.
    pub compute: Rc<Stream>,
    /// Uploads weights and downloads gradients, while the layers run.
    pub transfer: Stream,
}

impl Device {
    pub fn open(id: u32, uses_tf32: bool, needs_dnn: bool) -> Result<Self> {
        let context = Context::open(id)?;
        let compute = Rc::new(Stream::new(context)?);
        let transfer = Stream::new(context)?;
        Ok(Self {
            context,
            uses_tf32,
            dnn: needs_dnn.then(|| Dnn::new(&compute, uses_tf32)).transpose()?,
            blas: Blas::new(&compute, uses_tf32)?,
            module: Module::load(context)?,
            compute,
            transfer,
        })
    }

    pub fn kernels(&self) -> Kernels<'_> {
        self.module.on(&self.compute)
    }

    pub fn has_dnn(&self) -> bool {
        self.dnn.is_some()
    }

    pub fn dnn(&self) -> &Dnn {
        self.dnn.as_ref().expect("a graph with a convolution has cuDNN")
    }
}

/// The values of a node or a parameter, and their gradient.
pub(super) struct Tensor {
    values: Buffer<f32>,
    /// Empty if the gradient is not needed.
    gradient: Buffer<f32>,
    /// Whether the gradient has been written since `reset`. Until then it counts as zero.
    is_gradient_written: Cell<bool>,
}

impl Tensor {
    pub fn new(context: Context) -> Self {
        Self {
            values: Buffer::new(context),
            gradient: Buffer::new(context),
            is_gradient_written: false.into(),
        }
    }

    /// Sizes the tensor for a new step. The gradient counts as zero again. The values stay if their
    /// length does.
    pub fn reset(&mut self, len: usize, needs_gradient: bool) -> Result<()> {
        self.values.resize(len)?;
        self.gradient.resize(if needs_gradient { len } else { 0 })?;
        self.is_gradient_written.set(false);
        Ok(())
    }

    pub fn values(&self) -> Span<'_, f32> {
        self.values.span()
    }

    pub fn needs_gradient(&self) -> bool {
        !self.gradient.span().is_empty()
    }

    /// Lets `add` contribute to the gradient, if the gradient is needed. `add` must write every
    /// value.
    pub fn add_gradient(&self, add: impl FnOnce(OutputSpan<'_>) -> Result<()>) -> Result<()> {
        let span = self.gradient.span();
        if span.is_empty() {
            return Ok(());
        }
        let adds = self.is_gradient_written.replace(true);
        add(OutputSpan { span, adds })
    }

    /// Returns the gradient. If nothing has been added to it, it is first zeroed on `stream`.
    pub fn gradient(&self, stream: &Stream) -> Result<Span<'_, f32>> {
        if !self.is_gradient_written.replace(true) {
            stream.zero(self.gradient.span())?;
        }
        Ok(self.gradient.span())
    }
}

/// A GPU's copy of values that the host works out for each batch.
pub(super) struct UploadBuffer<T> {
    copy: AsyncCopy,
    buffer: Buffer<T>,
}

impl<T: Pod> UploadBuffer<T> {
    pub fn new(context: Context) -> Result<Self> {
        Ok(Self { copy: AsyncCopy::new(context)?, buffer: Buffer::new(context) })
    }

    pub fn set(&mut self, device: &Device, values: &[T]) -> Result<Span<'_, T>> {
        let span = self.buffer.resize(values.len())?;
        self.copy.upload(&device.compute, values, span)?;
        Ok(span)
    }

    pub fn span(&self) -> Span<'_, T> {
        self.buffer.span()
    }
}
