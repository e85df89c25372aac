//! A stream of bytes through the rings. Its Unix socket carries only the memory, wake-ups and the
//! hang-up.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};

use mio::Interest;
use mio::net::UnixStream;

use super::mapping::Mapping;
use super::ring::{MEMORY_LEN, RingEnd, Side};
use super::socket;
use crate::source::forward_source;
use crate::{BitFlipper, Readiness, Stream};

/// One end of a connection through shared memory.
pub struct ShmStream {
    socket: UnixStream,
    /// `None` at a listener, until the dialler's memory has arrived.
    memory: Option<Mapping>,
    reader: RingEnd,
    writer: RingEnd,
    /// The directions in which the last call returned `WouldBlock`, and no event has followed.
    blocked: Readiness,
    /// Whether the caller peeks, so that the peer need not wake it.
    is_peeking: bool,
    has_peer_left: bool,
    bit_flipper: Option<BitFlipper>,
}

impl ShmStream {
    pub fn new(
        socket: UnixStream,
        memory: Option<Mapping>,
        side: Side,
        bit_flipper: Option<BitFlipper>,
    ) -> Self {
        let (reader, writer) = RingEnd::both_of(side);
        let blocked = Readiness::default();
        Self {
            socket,
            memory,
            reader,
            writer,
            blocked,
            is_peeking: false,
            has_peer_left: false,
            bit_flipper,
        }
    }

    /// Takes an event of the socket. A wake-up does not say for which direction it is.
    pub fn notify(&mut self, readiness: Readiness) -> Readiness {
        // Until the memory has arrived, the socket's first byte must stay, since it brings the memory.
        self.has_peer_left |=
            readiness.closed || (self.memory.is_some() && socket::take_wake_ups(&self.socket));
        self.blocked = Readiness::default();
        Readiness { readable: true, writable: true, closed: self.has_peer_left }
    }

    /// The event that is due, found without a system call. No wake-ups come until `resume_events`.
    #[inline]
    pub fn peek(&mut self) -> Option<Readiness> {
        let memory = self.memory.as_ref()?;
        if !self.is_peeking {
            self.is_peeking = true;
            self.reader.cancel_wake_up(memory);
            self.writer.cancel_wake_up(memory);
        }
        Some(self.unblock(RingEnd::is_ready))
    }

    /// Asks for wake-ups again, and returns the event that has become due since the last peek.
    pub fn resume_events(&mut self) -> Readiness {
        self.is_peeking = false;
        self.unblock(RingEnd::request_wake_up)
    }

    /// Takes those of the blocked directions for which `is_ready` holds.
    #[inline(always)]
    fn unblock(&mut self, is_ready: impl Fn(&RingEnd, &Mapping) -> bool) -> Readiness {
        let Some(memory) = &self.memory else { return Readiness::default() };
        let readable = self.blocked.readable && is_ready(&self.reader, memory);
        if readable {
            self.reader.prefetch(memory);
        }
        let writable = self.blocked.writable && is_ready(&self.writer, memory);
        self.blocked.readable &= !readable;
        self.blocked.writable &= !writable;
        Readiness { readable, writable, closed: false }
    }
}

impl Stream for ShmStream {
    fn is_connected(&mut self) -> io::Result<bool> {
        if self.memory.is_none()
            && let Some(file) = socket::receive_memory(&self.socket)?
        {
            self.memory = Some(Mapping::new(file, MEMORY_LEN)?);
        }
        Ok(self.memory.is_some())
    }
}

impl Read for ShmStream {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(target)])
    }

    fn read_vectored(&mut self, targets: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let memory = self.memory.as_ref().ok_or(ErrorKind::NotConnected)?;
        let len = self.reader.read(memory, targets)?;
        if len == 0 && self.has_peer_left {
            return Ok(0);
        }
        if let Some(flipper) = &self.bit_flipper {
            let mut left = len;
            for target in targets {
                let filled = left.min(target.len());
                flipper.apply(&mut target[..filled]);
                left -= filled;
            }
        }
        let waits_for_events = !self.is_peeking;
        finish_transfer(
            len,
            &self.reader,
            memory,
            &self.socket,
            waits_for_events,
            &mut self.blocked.readable,
        )
    }
}

impl Write for ShmStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, sources: &[IoSlice<'_>]) -> io::Result<usize> {
        let memory = self.memory.as_ref().ok_or(ErrorKind::NotConnected)?;
        if self.has_peer_left {
            return Err(ErrorKind::BrokenPipe.into());
        }
        let (len, waits_for_events) = (self.writer.write(memory, sources)?, !self.is_peeking);
        finish_transfer(
            len,
            &self.writer,
            memory,
            &self.socket,
            waits_for_events,
            &mut self.blocked.writable,
        )
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Gives the result of a read or a write of `len` bytes at `end`. After progress it wakes the peer if
/// the peer has asked for that. After none, it asks the peer for a wake-up if this side needs one.
#[inline(always)]
fn finish_transfer(
    len: usize,
    end: &RingEnd,
    memory: &Mapping,
    socket: &UnixStream,
    waits_for_events: bool,
    is_blocked: &mut bool,
) -> io::Result<usize> {
    if len > 0 {
        if end.take_wake_up_request(memory) {
            socket::wake(socket);
        }
        Ok(len)
    } else if waits_for_events && end.request_wake_up(memory) {
        Err(ErrorKind::Interrupted.into())
    } else {
        *is_blocked = true;
        Err(ErrorKind::WouldBlock.into())
    }
}

// Room in the ring is announced by a wake-up too, so the socket's own room is of no interest.
forward_source!(ShmStream, |stream, _| (stream.socket, Interest::READABLE));
