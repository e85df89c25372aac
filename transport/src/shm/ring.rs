//! Two rings of bytes in shared memory, one for each direction. No system calls.
//!
//! Each end keeps its own position to itself, and only publishes a copy. It checks every position
//! that it reads from the other end, so nothing in the memory can make it leave the ring.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::sync::atomic::{Ordering, fence};

use super::mapping::Mapping;

/// The bytes in one ring. A power of two.
const RING_LEN: usize = 512 << 10;
/// The page before the rings, which holds their counters.
const HEADER_LEN: usize = 4096;
/// The size of a connection's memory.
pub const MEMORY_LEN: usize = HEADER_LEN + 2 * RING_LEN;
/// Each counter has this many bytes to itself, since processors fetch cache lines in pairs.
const COUNTER_SPACING: usize = 128;
/// An end publishes its position after this many bytes, so that the other end works alongside.
const PUBLISHED_LEN: usize = 32 << 10;
/// One read takes at most this many bytes, so that they are still in cache for their checksum.
const MAX_READ_LEN: usize = 128 << 10;

/// The two ends of a connection. Each writes into the ring with its own number.
#[derive(Clone, Copy)]
pub enum Side {
    Dialler,
    Listener,
}

/// The reading or the writing end of one ring.
pub struct RingEnd {
    /// The offset of the ring's bytes.
    data: usize,
    /// The offsets of this end's counters, and of the other end's.
    own: Counters,
    other: Counters,
    /// How far this end may be ahead of the other: a whole ring for a writer, and 0 for a reader.
    lead: u64,
    /// The bytes that this end has written or read in all. The count wraps.
    position: u64,
    /// The bytes that this end may take without looking at the other end's position again.
    available: usize,
}

/// The offsets of the two numbers that one end of a ring publishes.
#[derive(Clone, Copy)]
struct Counters {
    position: usize,
    /// This is not zero while the end wants to be woken.
    is_waiting: usize,
}

impl RingEnd {
    /// The reading end and the writing end of `side`.
    pub fn both_of(side: Side) -> (Self, Self) {
        let counters = |ring: usize, is_writer: bool| {
            let position = (4 * ring + 2 * usize::from(is_writer)) * COUNTER_SPACING;
            Counters { position, is_waiting: position + COUNTER_SPACING }
        };
        let end = |ring: usize, is_writer: bool| Self {
            data: HEADER_LEN + ring * RING_LEN,
            own: counters(ring, is_writer),
            other: counters(ring, !is_writer),
            lead: if is_writer { RING_LEN as u64 } else { 0 },
            position: 0,
            available: 0,
        };
        (end(1 - side as usize, false), end(side as usize, true))
    }

    /// The bytes that the other end's position allows. An honest peer never allows more than a ring.
    #[inline(always)]
    fn allowed(&self, memory: &Mapping) -> u64 {
        let other = memory.counter(self.other.position).load(Ordering::Acquire);
        other.wrapping_add(self.lead).wrapping_sub(self.position)
    }

    /// Whether a read or a write would do anything but block.
    #[inline(always)]
    pub fn is_ready(&self, memory: &Mapping) -> bool {
        self.available > 0 || self.allowed(memory) > 0
    }

    /// Starts to fetch the next few lines, which hold a small message, from the other core's cache.
    #[inline(always)]
    pub fn prefetch(&self, memory: &Mapping) {
        for line in 0..4 {
            memory
                .prefetch(self.data + (self.position as usize).wrapping_add(64 * line) % RING_LEN);
        }
    }

    /// Copies bytes out of the ring, and returns how many.
    #[inline]
    pub fn read(&mut self, memory: &Mapping, targets: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let start = self.position;
        for target in targets {
            let wanted =
                target.len().min(MAX_READ_LEN - self.position.wrapping_sub(start) as usize);
            let copied = self.advance(memory, wanted, |offset, done, len| {
                memory.copy_out(offset, &mut target[done..done + len]);
            })?;
            if copied < target.len() {
                break;
            }
        }
        Ok(self.publish_since(memory, start))
    }

    /// Copies bytes into the ring, and returns how many.
    #[inline]
    pub fn write(&mut self, memory: &Mapping, sources: &[IoSlice<'_>]) -> io::Result<usize> {
        let start = self.position;
        for source in sources {
            let copied = self.advance(memory, source.len(), |offset, done, len| {
                memory.copy_in(offset, &source[done..done + len]);
            })?;
            if copied < source.len() {
                break;
            }
        }
        Ok(self.publish_since(memory, start))
    }

    /// Moves on by up to `wanted` bytes, and returns how many. Calls `copy(offset in the memory, bytes
    /// before, length)` for each piece. No piece crosses a multiple of `PUBLISHED_LEN`, and so none
    /// crosses the ring's end.
    #[inline(always)]
    fn advance(
        &mut self,
        memory: &Mapping,
        wanted: usize,
        mut copy: impl FnMut(usize, usize, usize),
    ) -> io::Result<usize> {
        let mut done = 0;
        while done < wanted {
            if self.available == 0 {
                self.available = match self.allowed(memory) {
                    0 => break,
                    allowed if allowed <= RING_LEN as u64 => allowed as usize,
                    _ => {
                        let problem = "the peer has put an impossible position into shared memory";
                        return Err(io::Error::new(ErrorKind::InvalidData, problem));
                    }
                };
            }
            let offset = self.position as usize % RING_LEN;
            let left_in_piece = PUBLISHED_LEN - offset % PUBLISHED_LEN;
            let len = (wanted - done).min(self.available).min(left_in_piece);
            copy(self.data + offset, done, len);
            self.position = self.position.wrapping_add(len as u64);
            self.available -= len;
            done += len;
            if len == left_in_piece {
                memory.counter(self.own.position).store(self.position, Ordering::Release);
            }
        }
        Ok(done)
    }

    /// Publishes this end's position if it has moved from `start`, and returns by how much.
    #[inline(always)]
    fn publish_since(&self, memory: &Mapping, start: u64) -> usize {
        if self.position != start {
            memory.counter(self.own.position).store(self.position, Ordering::Release);
        }
        self.position.wrapping_sub(start) as usize
    }

    /// Asks the other end for a wake-up when it next moves, and returns whether this end is ready
    /// after all.
    ///
    /// This end stores its wish and then loads the position, while the other stores its position and
    /// then loads the wish. With a fence on each side, at least one of them sees the other's store.
    pub fn request_wake_up(&self, memory: &Mapping) -> bool {
        memory.counter(self.own.is_waiting).store(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.is_ready(memory)
    }

    pub fn cancel_wake_up(&self, memory: &Mapping) {
        memory.counter(self.own.is_waiting).store(0, Ordering::Relaxed);
    }

    /// Whether the other end must be woken, now that this end has moved. Each wish is taken once.
    #[inline(always)]
    pub fn take_wake_up_request(&self, memory: &Mapping) -> bool {
        fence(Ordering::SeqCst);
        let is_waiting = memory.counter(self.other.is_waiting);
        is_waiting.load(Ordering::Relaxed) != 0 && is_waiting.swap(0, Ordering::Relaxed) != 0
    }
}

#[cfg(test)]
mod tests {
    use super::super::mapping::create_file;
    use super::*;

    fn one_ring() -> (Mapping, RingEnd, RingEnd) {
        let memory = Mapping::new(create_file(MEMORY_LEN).unwrap(), MEMORY_LEN).unwrap();
        (memory, RingEnd::both_of(Side::Listener).0, RingEnd::both_of(Side::Dialler).1)
    }

    #[test]
    fn bytes_pass_in_order_across_the_rings_end_and_the_counters_wrap() {
        let (memory, mut reader, mut writer) = one_ring();
        for end in [&mut reader, &mut writer] {
            end.position = u64::MAX - 1000;
            end.publish_since(&memory, 0);
        }
        let sent: Vec<u8> = (0..251).cycle().take(3 * RING_LEN).collect();
        let mut received = vec![0; sent.len()];
        let (mut written, mut read) = (writer.write(&memory, &[IoSlice::new(&sent)]).unwrap(), 0);
        assert_eq!((written, writer.is_ready(&memory)), (RING_LEN, false));
        while read < sent.len() {
            let (head, body) = received[read..].split_at_mut(77.min(sent.len() - read));
            read += reader.read(&memory, &mut [head, body].map(IoSliceMut::new)).unwrap();
            written += writer.write(&memory, &[IoSlice::new(&sent[written..])]).unwrap();
        }
        assert!(received == sent && !reader.is_ready(&memory));
    }

    #[test]
    fn an_impossible_position_is_an_error_at_either_end() {
        for position in [RING_LEN as u64 + 1, u64::MAX - RING_LEN as u64] {
            let (memory, mut reader, mut writer) = one_ring();
            for end in [&reader, &writer] {
                memory.counter(end.other.position).store(position, Ordering::Relaxed);
            }
            let read = reader.read(&memory, &mut [IoSliceMut::new(&mut [0])]);
            let written = writer.write(&memory, &[IoSlice::new(&[0])]);
            assert_eq!(
                [read, written].map(|it| it.unwrap_err().kind()),
                [ErrorKind::InvalidData; 2]
            );
        }
    }
}
