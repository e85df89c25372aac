//! Reference-counted views of pooled memory.
//!
//! One rule makes the views safe: a byte that a [`BufMut`] covers is covered by no other view.

#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;

#[cfg(any(test, feature = "rdma"))]
use super::block::LeakFlag;
use super::free_list::BlockLease;
use crate::sync::lock;

/// A shared, read-only buffer from a [`Pool`](crate::Pool). Cloning and slicing copy nothing.
///
/// ```
/// use outrigger_transport::Pool;
///
/// let tensor = Pool::new().copy(&[1.0f32, 2.0, 3.0])?;
/// assert_eq!(tensor.slice(4..12).as_slice::<f32>(), [2.0, 3.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Buf {
    /// Keeps the block alive. `None` only if `len` is 0.
    lease: Option<Arc<BlockLease>>,
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a `Buf` is a view of a block, which is `Send` and `Sync`. Writing takes a `&mut BufMut`.
unsafe impl Send for Buf {}
// SAFETY: as above.
unsafe impl Sync for Buf {}

impl Default for Buf {
    fn default() -> Self {
        Self { lease: None, start: NonNull::dangling(), len: 0 }
    }
}

/// A writable buffer from a [`Pool`](crate::Pool), with one owner. It can be split, so that several
/// peers fill one tensor.
///
/// ```
/// use outrigger_transport::Pool;
///
/// let mut back = Pool::new().take(8)?;
/// let mut front = back.split_to(4);
/// front.as_mut_slice::<f32>()[0] = 1.0;
/// back.as_mut_slice::<f32>()[0] = 2.0;
/// front.join(back).expect("they are neighbours");
/// assert_eq!(front.freeze().as_slice::<f32>(), [1.0, 2.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Default)]
pub struct BufMut(Buf);

impl Buf {
    /// The bytes in `range`.
    ///
    /// # Panics
    /// If the range is out of bounds.
    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "{range:?} of {}", self.len);
        Self { lease: self.lease.clone(), start: self.address_of(range.start), len: range.len() }
    }

    /// The bytes as numbers.
    ///
    /// # Panics
    /// If the length, or the offset at which this was sliced, is no multiple of the size of `T`.
    pub fn as_slice<T: Pod>(&self) -> &[T] {
        if self.is_empty() { &[] } else { bytemuck::cast_slice(self) }
    }

    /// Makes the bytes writable again, or hands them back if anything else shares their block.
    #[inline]
    pub fn try_into_mut(mut self) -> Result<BufMut, Self> {
        let is_unshared = self.lease.as_mut().is_none_or(|lease| Arc::get_mut(lease).is_some());
        if is_unshared { Ok(BufMut(self)) } else { Err(self) }
    }

    /// For back ends: a device's handle on this buffer's whole block, such as a registration.
    ///
    /// Returns the attached `T` that `matches`, or else attaches the one that `make` builds from
    /// the block's memory. It stays through recycling, and is dropped before that memory is freed.
    /// An empty buffer may have no block, and then gives `None`. Both closures run under the
    /// block's lock, so they must not ask for its attachments.
    ///
    /// ```
    /// use outrigger_transport::Pool;
    ///
    /// #[derive(Clone)]
    /// struct Pinned(usize);
    ///
    /// let pool = Pool::new();
    /// let pin = |block: std::ptr::NonNull<[u8]>| Ok::<_, &str>(Pinned(block.len()));
    /// pool.take(1000)?.attachment(|_| true, pin)?;
    /// let recycled = pool.take(1000)?.attachment(|_: &Pinned| true, |_| Err("pinned twice"))?;
    /// assert!(matches!(recycled, Some(Pinned(1024))));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn attachment<T: Any + Clone + Send, E>(
        &self,
        matches: impl Fn(&T) -> bool,
        make: impl FnOnce(NonNull<[u8]>) -> Result<T, E>,
    ) -> Result<Option<T>, E> {
        let Some(block) = self.lease.as_deref().map(BlockLease::block) else { return Ok(None) };
        let mut attached = lock(&block.attachments);
        let mut of_this_type = attached.iter().filter_map(|any| any.downcast_ref::<T>());
        if let Some(found) = of_this_type.find(|candidate| matches(candidate)) {
            return Ok(Some(found.clone()));
        }
        let new_attachment = make(NonNull::slice_from_raw_parts(block.start(), block.capacity()))?;
        attached.push(Box::new(new_attachment.clone()));
        Ok(Some(new_attachment))
    }

    /// The flag that keeps this buffer's block from being freed. An empty buffer may have no block.
    #[cfg(any(test, feature = "rdma"))]
    pub(crate) fn leak_flag(&self) -> Option<&LeakFlag> {
        Some(&self.lease.as_ref()?.block().leak_flag)
    }

    /// The pool that this buffer's block returns to, unless it has no block or the pool is gone.
    #[cfg(feature = "rdma")]
    pub(crate) fn pool(&self) -> Option<super::Pool> {
        self.lease.as_ref()?.pool.upgrade().map(super::Pool)
    }

    fn address_of(&self, index: usize) -> NonNull<u8> {
        assert!(index <= self.len);
        // SAFETY: the address lies in this view's block, or just past its end.
        unsafe { self.start.add(index) }
    }
}

impl BufMut {
    pub(super) fn new(lease: BlockLease, len: usize) -> Self {
        assert!(len <= lease.block().capacity());
        Self(Buf { start: lease.block().start(), lease: Some(Arc::new(lease)), len })
    }

    /// Gives up writing, so that the bytes can be shared.
    #[inline]
    pub fn freeze(self) -> Buf {
        self.0
    }

    /// Splits off the first `len` bytes, and returns them.
    ///
    /// # Panics
    /// If the buffer is shorter than `len`.
    #[inline]
    pub fn split_to(&mut self, len: usize) -> Self {
        let front = self.0.slice(0..len);
        self.0.start = self.0.address_of(len);
        self.0.len -= len;
        Self(front)
    }

    /// Undoes a split, or hands `next` back if it does not start where this ends.
    pub fn join(&mut self, next: Self) -> Result<(), Self> {
        let block = |buffer: &Self| buffer.0.lease.as_ref().map(Arc::as_ptr);
        if self.is_empty() {
            *self = next;
        } else if block(self) == block(&next) && self.0.address_of(self.0.len) == next.0.start {
            self.0.len += next.0.len;
        } else if !next.is_empty() {
            return Err(next);
        }
        Ok(())
    }

    /// The bytes as numbers. Panics where [`Buf::as_slice`] does.
    pub fn as_slice<T: Pod>(&self) -> &[T] {
        self.0.as_slice()
    }

    /// The bytes as writable numbers. Panics where [`Buf::as_slice`] does.
    pub fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        if self.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(self) }
    }

    /// See [`Buf::leak_flag`].
    #[cfg(feature = "rdma")]
    pub(crate) fn leak_flag(&self) -> Option<&LeakFlag> {
        self.0.leak_flag()
    }

    /// See [`Buf::pool`].
    #[cfg(feature = "rdma")]
    pub(crate) fn pool(&self) -> Option<super::Pool> {
        self.0.pool()
    }

    /// See [`Buf::attachment`].
    pub fn attachment<T: Any + Clone + Send, E>(
        &self,
        matches: impl Fn(&T) -> bool,
        make: impl FnOnce(NonNull<[u8]>) -> Result<T, E>,
    ) -> Result<Option<T>, E> {
        self.0.attachment(matches, make)
    }
}

impl Deref for Buf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies in a block that `lease` keeps alive and that was zeroed when made.
        // Only a `BufMut` writes, and none but the owner of `self` overlaps this range.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl Deref for BufMut {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for BufMut {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: valid as for `Buf`. No other view overlaps it: a `BufMut` comes from a block's
        // only view, or from splitting or joining others, and its inner `Buf` is never shared.
        unsafe { std::slice::from_raw_parts_mut(self.0.start.as_ptr(), self.0.len) }
    }
}

impl fmt::Debug for Buf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buf({} bytes)", self.len)
    }
}

impl fmt::Debug for BufMut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BufMut({} bytes)", self.len())
    }
}
