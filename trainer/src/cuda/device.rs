//! A GPU's streams and libraries, and the two kinds of memory that layers use.

use std::cell::Cell;

use bytemuck::Pod;

use super::api::{Blas, Buffer, Context, Dnn, Kernels, Lane, Module, Span, Stream, Sum};
use crate::error::Result;

/// The libraries come before the streams, which must outlive them.
pub(super) struct Device {
    pub context: Context,
    pub uses_tf32: bool,
    pub blas: Blas,
    dnn: Option<Dnn>,
    pub module: Module,
    /// Runs the layers.
    pub compute: Stream,
    /// Brings weights in and gradients out meanwhile.
    pub transfer: Stream,
}

impl Device {
    pub fn open(id: u32, uses_tf32: bool, needs_dnn: bool) -> Result<Self> {
        let context = Context::open(id)?;
        let (compute, transfer) = (Stream::new(context)?, Stream::new(context)?);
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

    pub fn dnn(&self) -> &Dnn {
        self.dnn.as_ref().expect("a graph with a convolution has cuDNN")
    }
}

/// The values of a node or a parameter, and their gradient.
pub(super) struct Tensor {
    values: Buffer<f32>,
    /// Empty if it is not wanted.
    gradient: Buffer<f32>,
    is_begun: Cell<bool>,
}

impl Tensor {
    pub fn new(context: Context) -> Self {
        Self {
            values: Buffer::new(context),
            gradient: Buffer::new(context),
            is_begun: false.into(),
        }
    }

    /// The gradient counts as zero again. The values stay if their length does.
    pub fn reset(&mut self, len: usize, learns: bool) -> Result<()> {
        self.values.take(len)?;
        self.gradient.take(if learns { len } else { 0 })?;
        self.is_begun.set(false);
        Ok(())
    }

    pub fn values(&self) -> Span<'_, f32> {
        self.values.span()
    }

    pub fn learns(&self) -> bool {
        !self.gradient.span().is_empty()
    }

    /// Lets `add` contribute to the gradient, if that is wanted. It must put every value.
    pub fn learn(&self, add: impl FnOnce(Sum<'_>) -> Result<()>) -> Result<()> {
        let span = self.gradient.span();
        if span.is_empty() { Ok(()) } else { add(Sum { span, adds: self.is_begun.replace(true) }) }
    }

    /// What has been added up on `stream`, which may be nothing.
    pub fn gradient(&self, stream: &Stream) -> Result<Span<'_, f32>> {
        if !self.is_begun.replace(true) {
            stream.zero(self.gradient.span())?;
        }
        Ok(self.gradient.span())
    }
}

/// A GPU's copy of values that the host works out for each batch.
pub(super) struct Mirror<T> {
    lane: Lane,
    buffer: Buffer<T>,
}

impl<T: Pod> Mirror<T> {
    pub fn new(context: Context) -> Result<Self> {
        Ok(Self { lane: Lane::new(context)?, buffer: Buffer::new(context) })
    }

    pub fn set(&mut self, device: &Device, values: &[T]) -> Result<Span<'_, T>> {
        let span = self.buffer.take(values.len())?;
        self.lane.upload(&device.compute, values, span).map(|()| span)
    }

    pub fn span(&self) -> Span<'_, T> {
        self.buffer.span()
    }
}
