//! Memory on a GPU. Host code never dereferences this memory, so kernels may write to it through a
//! shared reference.

use std::marker::PhantomData;
use std::ops::Range;

use super::{Context, allocations};
use crate::error::{Error, Result};

/// Kernels, cuBLAS and cuDNN count values in 32 bits.
const MAX_LEN: usize = i32::MAX as usize;

/// A reusable array in a GPU's memory. Its memory only grows, so a steady job allocates none.
pub struct Buffer<T> {
    context: Context,
    address: u64,
    capacity: usize,
    len: usize,
    values: PhantomData<T>,
}

/// A borrowed slice of a [`Buffer`]. A kernel receives an empty span as a null pointer.
#[derive(Clone, Copy, Default)]
pub struct Span<'a, T> {
    pub(super) address: u64,
    pub(super) len: usize,
    buffer: PhantomData<&'a Buffer<T>>,
}

/// The output of a kernel or a library call, which the result either overwrites or is added to.
#[derive(Clone, Copy)]
pub struct OutputSpan<'a> {
    pub span: Span<'a, f32>,
    /// Whether the result is added to `span` instead of overwriting it.
    pub adds: bool,
}

/// Chooses a buffer's new capacity. The first allocation is exact, as most sizes never change. A
/// buffer that has to grow will keep varying, and so gets 50% of headroom.
pub(super) fn next_capacity(capacity: usize, needed: usize) -> usize {
    if capacity == 0 { needed } else { needed + needed / 2 }
}

impl<T> Buffer<T> {
    pub fn new(context: Context) -> Self {
        Self { context, address: 0, capacity: 0, len: 0, values: PhantomData }
    }

    /// Sets the length, and returns the values. They are undefined if the buffer has grown.
    pub fn resize(&mut self, len: usize) -> Result<Span<'_, T>> {
        if len > MAX_LEN {
            let need = format!("{len} values in one piece, where the limit is 2^31");
            return Err(Error::GpuMemory { gpu: self.context.id, need });
        }
        if len > self.capacity {
            let capacity = next_capacity(self.capacity, len);
            *self = Self::new(self.context);
            self.address = allocate(self.context, capacity * size_of::<T>())?;
            self.capacity = capacity;
        }
        self.len = len;
        Ok(self.span())
    }

    pub fn span(&self) -> Span<'_, T> {
        let address = if self.len == 0 { 0 } else { self.address };
        Span { address, len: self.len, buffer: PhantomData }
    }
}

fn allocate(context: Context, bytes: usize) -> Result<u64> {
    let (mut address, mut free, mut total) = (0, 0, 0);
    allocations::count();
    // SAFETY: the only pointer is to a local.
    match context.run(|| unsafe { call!(driver::cuMemAlloc_v2(&mut address, bytes)) }) {
        Err(Error::GpuMemory { gpu, .. }) => {
            // SAFETY: the pointers are to locals.
            context.run(|| unsafe { call!(driver::cuMemGetInfo_v2(&mut free, &mut total)) })?;
            let (wanted, free, total) = (bytes.div_ceil(1 << 20), free >> 20, total >> 20);
            let need = format!("{wanted} MiB more, with {free} of {total} MiB free");
            Err(Error::GpuMemory { gpu, need })
        }
        outcome => outcome.map(|()| address),
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        if self.capacity > 0 {
            // SAFETY: the address came from `cuMemAlloc`, no span of the buffer is left, and the
            // GPU is idle.
            self.context.release(|| unsafe { call!(driver::cuMemFree_v2(self.address)) });
        }
    }
}

impl<T> Span<'_, T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "{range:?} of {}", self.len);
        let address = self.address + (range.start * size_of::<T>()) as u64;
        Self { address, len: range.len(), ..self }
    }

    pub(super) fn bytes(&self) -> usize {
        self.len * size_of::<T>()
    }

    /// Returns the device address as the pointer that cuBLAS and cuDNN take.
    pub(super) fn pointer<U>(&self) -> *mut U {
        std::ptr::without_provenance_mut(self.address as usize)
    }
}

impl<'a> Span<'a, f32> {
    pub fn overwritten(self) -> OutputSpan<'a> {
        OutputSpan { span: self, adds: false }
    }

    pub fn added_to(self) -> OutputSpan<'a> {
        OutputSpan { span: self, adds: true }
    }
}
