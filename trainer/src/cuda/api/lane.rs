//! Copies between the host and a GPU, which run while the caller goes on.

use std::convert::Infallible;
use std::ffi::c_void;
use std::{mem, ptr, slice};

use bytemuck::Pod;
use outrigger_pserver::{Buf, BufMut};

use super::pinned::{Pinning, Staging, WORTH_PINNING};
use super::stream::Event;
use super::{Context, Span, Stream};
use crate::error::Result;

/// Carries one copy at a time, and owns its host memory until it is done.
pub struct Lane {
    context: Context,
    staging: Staging,
    done: Event,
    is_busy: bool,
    cargo: Cargo,
}

#[derive(Default)]
enum Cargo {
    #[default]
    None,
    /// The GPU reads it.
    Lent { _source: Buf },
    /// The GPU writes it.
    Landing(BufMut),
    /// The GPU writes so many bytes of the staging memory, which may be meant for a buffer.
    Staged(usize, BufMut),
}

impl Lane {
    pub fn new(context: Context) -> Result<Self> {
        let (staging, done) = (Staging::new(context), Event::new(context)?);
        Ok(Self { context, staging, done, is_busy: false, cargo: Cargo::None })
    }

    pub fn upload<T: Pod>(&mut self, stream: &Stream, values: &[T], to: Span<'_, T>) -> Result<()> {
        assert_eq!(values.len(), to.len);
        self.clear()?;
        if values.is_empty() {
            return Ok(());
        }
        let staged = self.staging.reserve(to.bytes())?;
        // SAFETY: the staging memory has room and is aligned, and no copy is using it. None writes
        // to it again before `clear`.
        unsafe {
            ptr::copy_nonoverlapping(values.as_ptr(), staged.cast(), values.len());
            self.start_upload(stream, staged, to)
        }
    }

    /// A large buffer is read where it lies.
    pub fn upload_pooled(
        &mut self,
        stream: &Stream,
        values: &Buf,
        to: Span<'_, f32>,
    ) -> Result<()> {
        assert_eq!(values.len(), to.bytes());
        let pin = || values.attachment(|_| true, |block| Ok(Pinning::new(self.context, block)));
        if !is_pinned(values, pin) {
            return self.upload(stream, values.as_slice(), to);
        }
        self.clear()?;
        self.cargo = Cargo::Lent { _source: values.clone() };
        // SAFETY: the cargo keeps these bytes alive and unchanged.
        unsafe { self.start_upload(stream, values.as_ptr().cast(), to) }
    }

    /// Follow it with [`downloaded`](Self::downloaded).
    pub fn download<T: Pod>(&mut self, stream: &Stream, from: Span<'_, T>) -> Result<()> {
        self.stage_download(stream, from, BufMut::default())
    }

    /// A large buffer is written where it lies. [`landed`](Self::landed) gives it back.
    pub fn download_pooled(
        &mut self,
        stream: &Stream,
        from: Span<'_, f32>,
        mut to: BufMut,
    ) -> Result<()> {
        assert_eq!(to.len(), from.bytes());
        let pin = || to.attachment(|_| true, |block| Ok(Pinning::new(self.context, block)));
        if !is_pinned(&to, pin) {
            return self.stage_download(stream, from, to);
        }
        self.clear()?;
        let start = to.as_mut_ptr().cast();
        self.cargo = Cargo::Landing(to);
        // SAFETY: the cargo is the only view of these bytes.
        unsafe { self.start_download(stream, from, start) }
    }

    pub fn downloaded<T: Pod>(&mut self) -> Result<&[T]> {
        self.wait()?;
        let Cargo::Staged(bytes @ 1.., _) = self.cargo else { return Ok(&[]) };
        let start = self.staging.reserve(bytes)?;
        // SAFETY: the copy has written so many bytes there, and the next one needs `&mut self`.
        Ok(bytemuck::cast_slice(unsafe { slice::from_raw_parts(start.cast::<u8>(), bytes) }))
    }

    pub fn landed(&mut self) -> Result<BufMut> {
        self.wait()?;
        let mut buffer = match &mut self.cargo {
            Cargo::Landing(buffer) => return Ok(mem::take(buffer)),
            Cargo::Staged(_, buffer) => mem::take(buffer),
            _ => unreachable!("no download was started"),
        };
        buffer.copy_from_slice(self.downloaded()?);
        Ok(buffer)
    }

    /// Holds the later work of `stream` back until the copy is done.
    pub fn precede(&self, stream: &Stream) -> Result<()> {
        if self.is_busy { stream.await_event(&self.done) } else { Ok(()) }
    }

    /// Waits for the copy, and lets go of its memory.
    pub fn clear(&mut self) -> Result<()> {
        self.wait()?;
        self.cargo = Cargo::None;
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        if self.is_busy {
            self.done.wait()?;
            self.is_busy = false;
        }
        Ok(())
    }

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
        self.cargo = Cargo::Staged(from.bytes(), to);
        Ok(())
    }

    /// # Safety
    /// `from` has as many bytes as `to`, and they stay as they are until `wait`.
    unsafe fn start_upload<T>(
        &mut self,
        stream: &Stream,
        from: *const c_void,
        to: Span<'_, T>,
    ) -> Result<()> {
        // SAFETY: the caller's.
        stream.context.run(|| unsafe {
            call!(driver::cuMemcpyHtoDAsync_v2(to.address, from, to.bytes(), stream.raw))
        })?;
        self.mark(stream)
    }

    /// # Safety
    /// `to` has as many bytes as `from`, and nothing else touches them until `wait`.
    unsafe fn start_download<T>(
        &mut self,
        stream: &Stream,
        from: Span<'_, T>,
        to: *mut c_void,
    ) -> Result<()> {
        // SAFETY: the caller's.
        stream.context.run(|| unsafe {
            call!(driver::cuMemcpyDtoHAsync_v2(to, from.address, from.bytes(), stream.raw))
        })?;
        self.mark(stream)
    }

    fn mark(&mut self, stream: &Stream) -> Result<()> {
        self.is_busy = true;
        self.done.record(stream).inspect_err(|_| {
            // Nothing will tell when this copy ends, so its memory must never be used again.
            mem::forget(mem::take(&mut self.cargo));
            mem::forget(mem::replace(&mut self.staging, Staging::new(self.context)));
        })
    }
}

fn is_pinned(bytes: &[u8], pin: impl FnOnce() -> Result<Option<Pinning>, Infallible>) -> bool {
    bytes.len() >= WORTH_PINNING && pin().is_ok_and(|pinning| pinning.is_some_and(|it| it.holds()))
}

impl Drop for Lane {
    fn drop(&mut self) {
        if self.wait().is_err() {
            mem::forget(mem::take(&mut self.cargo));
        }
    }
}
