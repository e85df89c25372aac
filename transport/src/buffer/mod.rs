//! Reference-counted views of pooled memory.
//!
//! The rule that makes them safe: a byte that a [`BufMut`] covers is covered by no other view.

#![allow(unsafe_code)]

mod block;
mod pool;

use std::any::Any;
use std::fmt;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;

use crate::sync::lock;
use pool::Loan;
pub use pool::Pool;

/// Bytes that any number of holders may read. Cloning and slicing copy nothing.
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
    /// `None` only where `len` is 0.
    loan: Option<Arc<Loan>>,
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: it is a view of a block, which is `Send` and `Sync`, and writing takes a `&mut BufMut`.
unsafe impl Send for Buf {}
// SAFETY: as above.
unsafe impl Sync for Buf {}

impl Default for Buf {
    fn default() -> Self {
        Self { loan: None, start: NonNull::dangling(), len: 0 }
    }
}

/// Bytes that one holder may write. It can be split, so that several peers fill one tensor.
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
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "{range:?} of {}", self.len);
        Self { loan: self.loan.clone(), start: self.address_of(range.start), len: range.len() }
    }

    /// The bytes as numbers.
    ///
    /// # Panics
    /// If the length, or the offset at which this was sliced, is no multiple of the size of `T`.
    pub fn as_slice<T: Pod>(&self) -> &[T] {
        if self.is_empty() { &[] } else { bytemuck::cast_slice(self) }
    }

    /// Makes the bytes writable again, or hands them back if anything else shares their block.
    pub fn try_into_mut(mut self) -> Result<BufMut, Self> {
        let alone = self.loan.as_mut().is_none_or(|loan| Arc::get_mut(loan).is_some());
        if alone { Ok(BufMut(self)) } else { Err(self) }
    }

    /// For back ends: a device's handle on this buffer's whole block, such as a registration.
    ///
    /// Returns the attached `T` that `matches`, or else attaches the one that `make` builds from
    /// the block's memory. It stays through recycling, and is dropped before that memory is freed.
    /// An empty buffer may have no block, and then gives `None`. Both closures run under the block's
    /// lock, so they must not ask for its attachments.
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
        let Some(block) = self.loan.as_deref().map(Loan::block) else { return Ok(None) };
        let mut attached = lock(&block.attachments);
        let mut of_this_type = attached.iter().filter_map(|any| any.downcast_ref::<T>());
        if let Some(found) = of_this_type.find(|candidate| matches(candidate)) {
            return Ok(Some(found.clone()));
        }
        let made = make(NonNull::slice_from_raw_parts(block.start(), block.capacity()))?;
        attached.push(Box::new(made.clone()));
        Ok(Some(made))
    }

    fn address_of(&self, index: usize) -> NonNull<u8> {
        assert!(index <= self.len);
        // SAFETY: it lies in this view's block, or just past its end.
        unsafe { self.start.add(index) }
    }
}

impl BufMut {
    fn new(loan: Loan, len: usize) -> Self {
        assert!(len <= loan.block().capacity());
        Self(Buf { start: loan.block().start(), loan: Some(Arc::new(loan)), len })
    }

    /// Gives up writing, so that the bytes can be shared.
    pub fn freeze(self) -> Buf {
        self.0
    }

    /// Takes the first `len` bytes off.
    ///
    /// # Panics
    /// If there are fewer.
    pub fn split_to(&mut self, len: usize) -> Self {
        let front = self.0.slice(0..len);
        self.0.start = self.0.address_of(len);
        self.0.len -= len;
        Self(front)
    }

    /// Undoes a split, or hands `next` back if it does not start where this ends.
    pub fn join(&mut self, next: Self) -> Result<(), Self> {
        let block = |buffer: &Self| buffer.0.loan.as_ref().map(Arc::as_ptr);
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

    /// As [`Buf::attachment`].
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
        // SAFETY: the range lies in a block that `loan` keeps alive and that was zeroed when made.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_written_apart_join_into_one_tensor_and_only_in_order() {
        let mut last = Pool::new().take(12).unwrap();
        let mut first = last.split_to(4);
        let mut middle = last.split_to(4);
        for (piece, value) in [(&mut first, 1.0), (&mut middle, 2.0), (&mut last, 3.0)] {
            piece.as_mut_slice::<f32>()[0] = value;
        }
        let last = first.join(last).unwrap_err();
        first.join(middle).unwrap();
        first.join(last).unwrap();
        assert_eq!(first.as_slice::<f32>(), [1.0, 2.0, 3.0]);
    }

    #[test]
    fn a_shared_buffer_cannot_be_written() {
        let buffer = Pool::new().copy(&[7u64, 8]).unwrap();
        let reader = buffer.slice(0..8);
        let buffer = buffer.try_into_mut().unwrap_err();
        drop(reader);
        assert_eq!(buffer.try_into_mut().unwrap().as_slice::<u64>(), [7, 8]);
    }

    #[test]
    fn an_attachment_outlives_recycling_but_not_the_pool() {
        let (pool, handle) = (Pool::new(), Arc::new(()));
        for _ in 0..3 {
            let make = |_| Ok::<_, ()>(handle.clone());
            pool.take(100).unwrap().attachment(|_| true, make).unwrap();
            assert_eq!(Arc::strong_count(&handle), 2);
        }
        drop(pool);
        assert_eq!(Arc::strong_count(&handle), 1);
    }
}
