//! Queues of work on a GPU, and the marks in them that can be waited for.

use std::ptr;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{CUevent, CUevent_flags, CUresult, CUstream, CUstream_flags};

use super::library::Fault;
use super::{Context, Span};
use crate::error::Result;

/// No step takes this long on a GPU that works.
const PATIENCE: Duration = Duration::from_secs(600);
/// Up to here a wait only yields, since a sleep lasts longer than most of them.
const BUSY_WAIT: Duration = Duration::from_millis(20);
const NAP: Duration = Duration::from_micros(100);

pub struct Stream {
    pub context: Context,
    pub(super) raw: CUstream,
    end: Event,
}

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

    /// Holds later work back until all that `other` has been given so far is done.
    pub fn follow(&self, other: &Self) -> Result<()> {
        other.end.record(other)?;
        self.await_event(&other.end)
    }

    pub(super) fn await_event(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive, and may belong to different contexts.
        self.context.run(|| unsafe { call!(driver::cuStreamWaitEvent(self.raw, event.raw, 0)) })
    }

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

    /// Copies what `owner`, a stream of any GPU, will have left in `source`.
    pub fn fetch(&self, target: Span<'_, f32>, owner: &Self, source: Span<'_, f32>) -> Result<()> {
        assert_eq!(target.len, source.len);
        if target.is_empty() {
            return Ok(());
        }
        self.follow(owner)?;
        let (to, from, bytes) = (target.address, source.address, source.bytes());
        // SAFETY: both spans are device memory of that length. No host memory is touched.
        self.context.run(|| unsafe {
            if self.context == owner.context {
                call!(driver::cuMemcpyDtoDAsync_v2(to, from, bytes, self.raw))
            } else {
                let (ours, theirs) = (self.context.raw, owner.context.raw);
                call!(driver::cuMemcpyPeerAsync(to, ours, from, theirs, bytes, self.raw))
            }
        })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: it came from `cuStreamCreate`, and is destroyed only here.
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

    /// Moves the mark to the end of `stream`. Those that wait for it already keep the old one.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both are alive.
        self.context.run(|| unsafe { call!(driver::cuEventRecord(self.raw, stream.raw)) })
    }

    /// Polls, since CUDA's own wait has no deadline.
    pub fn wait(&self) -> Result<()> {
        const NOT_READY: u32 = CUresult::CUDA_ERROR_NOT_READY as u32;
        // SAFETY: the event is alive.
        let is_done = || match unsafe { call!(driver::cuEventQuery(self.raw)) } {
            Err(Fault { status: Some(NOT_READY), .. }) => Ok(false),
            outcome => outcome.map(|()| true),
        };
        let start = Instant::now();
        while !self.context.run(is_done)? {
            match start.elapsed() {
                waited if waited > PATIENCE || Context::is_stuck() => {
                    return Err(self.context.give_up(format!("no answer for {PATIENCE:?}")));
                }
                waited if waited > BUSY_WAIT => std::thread::sleep(NAP),
                _ => std::thread::yield_now(),
            }
        }
        Ok(())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it came from `cuEventCreate`, and is destroyed only here.
        self.context.release(|| unsafe { call!(driver::cuEventDestroy_v2(self.raw)) });
    }
}
