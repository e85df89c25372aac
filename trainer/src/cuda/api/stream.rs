//! CUDA streams, which are queues of work on a GPU, and the events in them that can be waited for.

use std::ptr;

use cudarc::driver::sys::{CUevent, CUevent_flags, CUstream, CUstream_flags};

use super::{Context, Span};
use crate::error::Result;

/// A CUDA stream: a queue of work that one GPU runs in order.
pub struct Stream {
    pub context: Context,
    pub(super) raw: CUstream,
    /// An event that is recorded at the stream's end whenever something must wait for the stream.
    end: Event,
}

/// A CUDA event: a point in a stream that the host or another stream can wait for.
pub(super) struct Event {
    context: Context,
    raw: CUevent,
}

impl Stream {
    pub fn new(context: Context) -> Result<Self> {
        let (end, mut raw) = (Event::new(context)?, ptr::null_mut());
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the only pointer is to a local.
        context.run(|| unsafe { call!(driver::cuStreamCreate(&mut raw, flags)) })?;
        Ok(Self { context, raw, end })
    }

    /// Makes this stream's later work wait for all the work that is queued on `other` so far.
    pub fn wait_for_stream(&self, other: &Self) -> Result<()> {
        other.end.record(other)?;
        self.wait_for_event(&other.end)
    }

    pub(super) fn wait_for_event(&self, event: &Event) -> Result<()> {
        // SAFETY: the stream and the event are alive. They may belong to different contexts.
        self.context.run(|| unsafe { call!(driver::cuStreamWaitEvent(self.raw, event.raw, 0)) })
    }

    /// Waits until all the queued work is done.
    pub fn finish(&self) -> Result<()> {
        self.end.record(self)?;
        self.end.wait()
    }

    pub fn zero(&self, target: Span<'_, f32>) -> Result<()> {
        if target.is_empty() {
            return Ok(());
        }
        // SAFETY: the span is device memory, which is not freed before this is done.
        self.context.run(|| unsafe {
            call!(driver::cuMemsetD32Async(target.address, 0, target.len, self.raw))
        })
    }

    /// Queues a copy from `source` to `target`. The copy waits for the work that is queued so far
    /// on `owner`, the stream that writes `source`, which may be on any GPU.
    pub fn copy_from(
        &self,
        target: Span<'_, f32>,
        owner: &Self,
        source: Span<'_, f32>,
    ) -> Result<()> {
        assert_eq!(target.len, source.len);
        if target.is_empty() {
            return Ok(());
        }
        self.wait_for_stream(owner)?;
        let (to, from, bytes) = (target.address, source.address, source.bytes());
        // SAFETY: both spans are device memory of that length. No host memory is touched.
        self.context.run(|| unsafe {
            if self.context == owner.context {
                call!(driver::cuMemcpyDtoDAsync_v2(to, from, bytes, self.raw))
            } else {
                let (target_context, source_context) = (self.context.raw, owner.context.raw);
                call!(driver::cuMemcpyPeerAsync(
                    to,
                    target_context,
                    from,
                    source_context,
                    bytes,
                    self.raw
                ))
            }
        })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream came from `cuStreamCreate`, and is destroyed only here.
        self.context.release(|| unsafe { call!(driver::cuStreamDestroy_v2(self.raw)) });
    }
}

impl Event {
    pub fn new(context: Context) -> Result<Self> {
        let (mut raw, flags) = (ptr::null_mut(), CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: the only pointer is to a local.
        context.run(|| unsafe { call!(driver::cuEventCreate(&mut raw, flags)) })?;
        Ok(Self { context, raw })
    }

    /// Moves the event to the end of `stream`. A stream that already waits for the event still
    /// waits for the earlier point.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the event and the stream are alive.
        self.context.run(|| unsafe { call!(driver::cuEventRecord(self.raw, stream.raw)) })
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        self.context.run(|| unsafe { call!(driver::cuEventSynchronize(self.raw)) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event came from `cuEventCreate`, and is destroyed only here.
        self.context.release(|| unsafe { call!(driver::cuEventDestroy_v2(self.raw)) });
    }
}
