//! Copies between the host and a GPU, which run while the caller goes on.

use std::convert::Infallible;
use std::ffi::c_void;
use std::{mem, ptr, slice};

use bytemuck::Pod;
use outrigger_pserver::{Buf, BufMut};

use super::pinned::{MIN_PINNED_BYTES, Pinning, StagingMemory};
use super::stream::Event;
use super::{Context, Span, Stream};
use crate::error::Result;

/// Runs one asynchronous copy at a time between the host and a GPU, and owns the host memory until
/// the copy is done.
pub struct AsyncCopy {
    context: Context,
    staging: StagingMemory,
    /// Recorded after each copy.
    done: Event,
    /// Whether a copy has been queued and not yet waited for.
    is_busy: bool,
    in_flight: InFlightBuffer,
}

/// The host buffer that a copy reads or writes, held so that it cannot be freed or reused
/// meanwhile.
#[derive(Default)]
enum InFlightBuffer {
    #[default]
    None,
    /// The GPU reads this pinned buffer.
    Uploading { _source: Buf },
    /// The GPU writes this pinned buffer.
    Downloading(BufMut),
    /// The GPU writes this many bytes of the staging memory. A pooled download then copies them to
    /// the buffer.
    Staged(usize, BufMut),
}

impl AsyncCopy {
    pub fn new(context: Context) -> Result<Self> {
        let (staging, done) = (StagingMemory::new(context), Event::new(context)?);
        Ok(Self { context, staging, done, is_busy: false, in_flight: InFlightBuffer::None })
    }

    /// Starts to copy `values` to the GPU, through the staging memory.
    pub fn upload<T: Pod>(&mut self, stream: &Stream, values: &[T], to: Span<'_, T>) -> Result<()> {
        assert_eq!(values.len(), to.len);
        self.clear()?;
        if values.is_empty() {
            return Ok(());
        }
        let staged = self.staging.reserve(to.bytes())?;
        // SAFETY: the staging memory has room and is aligned, and no copy is using it. Nothing
        // writes to it again before `clear`.
        unsafe {
            ptr::copy_nonoverlapping(values.as_ptr(), staged.cast(), values.len());
            self.start_upload(stream, staged, to)
        }
    }

    /// Starts to copy a pooled buffer to the GPU. A large buffer is pinned and read in place.
    pub fn upload_pooled(
        &mut self,
        stream: &Stream,
        values: &Buf,
        to: Span<'_, f32>,
    ) -> Result<()> {
        assert_eq!(values.len(), to.bytes());
        let pin = || values.attachment(|_| true, |block| Ok(Pinning::new(self.context, block)));
        if !try_pin(values, pin) {
            return self.upload(stream, values.as_slice(), to);
        }
        self.clear()?;
        self.in_flight = InFlightBuffer::Uploading { _source: values.clone() };
        // SAFETY: `self.in_flight` keeps these bytes alive and unchanged.
        unsafe { self.start_upload(stream, values.as_ptr().cast(), to) }
    }

    /// Starts a copy to the host. [`downloaded`](Self::downloaded) waits for it and returns the
    /// values.
    pub fn download<T: Pod>(&mut self, stream: &Stream, from: Span<'_, T>) -> Result<()> {
        self.stage_download(stream, from, BufMut::default())
    }

    /// Starts a copy into a pooled buffer. A large buffer is pinned and written in place.
    /// [`Self::downloaded_pooled`] gives the buffer back.
    pub fn download_pooled(
        &mut self,
        stream: &Stream,
        from: Span<'_, f32>,
        mut to: BufMut,
    ) -> Result<()> {
        assert_eq!(to.len(), from.bytes());
        let pin = || to.attachment(|_| true, |block| Ok(Pinning::new(self.context, block)));
        if !try_pin(&to, pin) {
            return self.stage_download(stream, from, to);
        }
        self.clear()?;
        let start = to.as_mut_ptr().cast();
        self.in_flight = InFlightBuffer::Downloading(to);
        // SAFETY: `self.in_flight` is the only view of these bytes.
        unsafe { self.start_download(stream, from, start) }
    }

    /// Waits for the download, and returns the values in the staging memory.
    pub fn downloaded<T: Pod>(&mut self) -> Result<&[T]> {
        self.wait()?;
        let InFlightBuffer::Staged(bytes @ 1.., _) = self.in_flight else { return Ok(&[]) };
        let start = self.staging.reserve(bytes)?;
        // SAFETY: the copy has written `bytes` bytes there, and the next copy needs `&mut self`.
        Ok(bytemuck::cast_slice(unsafe { slice::from_raw_parts(start.cast::<u8>(), bytes) }))
    }

    /// Waits for a pooled download, and returns its buffer.
    pub fn downloaded_pooled(&mut self) -> Result<BufMut> {
        self.wait()?;
        let mut buffer = match &mut self.in_flight {
            InFlightBuffer::Downloading(buffer) => return Ok(mem::take(buffer)),
            InFlightBuffer::Staged(_, buffer) => mem::take(buffer),
            _ => unreachable!("no download was started"),
        };
        buffer.copy_from_slice(self.downloaded()?);
        Ok(buffer)
    }

    /// Makes the work that is queued on `stream` from now on wait until the copy is done.
    pub fn make_stream_wait(&self, stream: &Stream) -> Result<()> {
        if self.is_busy { stream.wait_for_event(&self.done) } else { Ok(()) }
    }

    /// Waits for the copy, and releases its host buffer.
    pub fn clear(&mut self) -> Result<()> {
        self.wait()?;
        self.in_flight = InFlightBuffer::None;
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        if self.is_busy {
            self.done.wait()?;
            self.is_busy = false;
        }
        Ok(())
    }

    /// Starts a copy into the staging memory. `to` is kept for [`Self::downloaded_pooled`] to fill.
    fn stage_download<T: Pod>(
        &mut self,
        stream: &Stream,
        from: Span<'_, T>,
        to: BufMut,
    ) -> Result<()> {
        self.clear()?;
        if !from.is_empty() {
            let staged = self.staging.reserve(from.bytes())?;
            // SAFETY: the staging memory has room, and nothing reads it before `wait`.
            unsafe { self.start_download(stream, from, staged) }?;
        }
        self.in_flight = InFlightBuffer::Staged(from.bytes(), to);
        Ok(())
    }

    /// # Safety
    /// `from` has as many bytes as `to`, and the bytes stay unchanged until `wait`.
    unsafe fn start_upload<T>(
        &mut self,
        stream: &Stream,
        from: *const c_void,
        to: Span<'_, T>,
    ) -> Result<()> {
        // SAFETY: the caller promises that `from` is valid for the whole copy.
        stream.context.run(|| unsafe {
            call!(driver::cuMemcpyHtoDAsync_v2(to.address, from, to.bytes(), stream.raw))
        })?;
        self.record_completion(stream)
    }

    /// # Safety
    /// `to` has as many bytes as `from`, and nothing else touches them until `wait`.
    unsafe fn start_download<T>(
        &mut self,
        stream: &Stream,
        from: Span<'_, T>,
        to: *mut c_void,
    ) -> Result<()> {
        // SAFETY: the caller promises that `to` is valid and unshared for the whole copy.
        stream.context.run(|| unsafe {
            call!(driver::cuMemcpyDtoHAsync_v2(to, from.address, from.bytes(), stream.raw))
        })?;
        self.record_completion(stream)
    }

    /// Records the event that tells when the copy, which was just queued on `stream`, is done.
    fn record_completion(&mut self, stream: &Stream) -> Result<()> {
        self.is_busy = true;
        let recorded = self.done.record(stream);
        if recorded.is_err() {
            // Nothing will tell when this copy ends, so its memory must never be used again.
            mem::forget(mem::take(&mut self.in_flight));
            mem::forget(mem::replace(&mut self.staging, StagingMemory::new(self.context)));
        }
        recorded
    }
}

/// Pins the buffer if it is large enough to be worth pinning. Returns whether the buffer is pinned.
fn try_pin(bytes: &[u8], pin: impl FnOnce() -> Result<Option<Pinning>, Infallible>) -> bool {
    bytes.len() >= MIN_PINNED_BYTES
        && pin().is_ok_and(|pinning| pinning.as_ref().is_some_and(Pinning::is_pinned))
}

impl Drop for AsyncCopy {
    fn drop(&mut self) {
        if self.wait().is_err() {
            mem::forget(mem::take(&mut self.in_flight));
        }
    }
}
