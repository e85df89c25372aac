//! What a channel carries.

use crate::Buf;

/// The unit that a connection carries: a small head, and a body of any length.
///
/// The body is one run of bytes on the wire: the receiver chooses its own buffers for it.
///
/// ```
/// use outrigger_transport::{Message, Pool};
///
/// let pool = Pool::new();
/// let body = vec![pool.copy(&[7u64, 9])?, pool.copy(&[0.5f32, 0.25])?];
/// let message = Message::new(b"keys and values".to_vec(), body);
/// assert_eq!(message.body_len(), 24);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Message {
    head: Vec<u8>,
    body: Vec<Buf>,
}

impl Message {
    /// The length of the longest head. It is small, because a receiver buffers a head before it
    /// knows anything about the sender.
    pub const MAX_HEAD: usize = 30 << 10;

    /// Joins a head and a body. Either may be empty.
    ///
    /// # Panics
    /// If the head is longer than [`Self::MAX_HEAD`].
    #[inline]
    pub fn new(head: Vec<u8>, body: Vec<Buf>) -> Self {
        assert!(head.len() <= Self::MAX_HEAD, "a head of {} bytes; use the body", head.len());
        Self { head, body }
    }

    /// The head.
    #[inline]
    pub fn head(&self) -> &[u8] {
        &self.head
    }

    /// The body's buffers.
    #[inline]
    pub fn body(&self) -> &[Buf] {
        &self.body
    }

    /// The body's length in bytes.
    #[inline]
    pub fn body_len(&self) -> u64 {
        self.body.iter().map(|buffer| buffer.len() as u64).sum()
    }

    /// The head and the body.
    #[inline]
    pub fn into_parts(self) -> (Vec<u8>, Vec<Buf>) {
        (self.head, self.body)
    }

    /// How many bytes the message counts for in a bounded queue. An empty message takes memory too.
    #[inline]
    pub fn footprint(&self) -> u64 {
        (size_of::<Self>() + self.head.len() + size_of_val(self.body.as_slice())) as u64
            + self.body_len()
    }
}
