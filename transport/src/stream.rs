//! A [`Channel`] over any non-blocking stream of bytes.

use std::fmt;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};

use mio::event::Source;

use crate::frame::{Decoder, Encoder};
use crate::source::forward_source;
use crate::{BufMut, Channel, Damage, Disconnect, Full, Message, Readiness, Received, Segments};

/// A reliable, non-blocking stream of bytes, such as a socket. [`StreamChannel`] makes it a
/// [`Channel`].
///
/// After a call has returned `WouldBlock`, an event must follow when the call can make progress.
/// [`Write::flush`] is never called, so a stream that holds bytes back must implement
/// [`send_buffered`](Self::send_buffered).
pub trait Stream: Read + Write + Source + Send {
    /// Whether the stream has finished connecting. It is not called again after `true`.
    fn is_connected(&mut self) -> io::Result<bool> {
        Ok(true)
    }

    /// Whether a short read or write means that the next one would return `WouldBlock`, which saves
    /// a system call each way. Linux promises this for sockets and pipes, provided that the stream
    /// passes vectored calls on too.
    fn short_means_would_block(&self) -> bool {
        false
    }

    /// Writes from at most 1,024 slices, none of them empty. By default it is
    /// [`Write::write_vectored`], which on a socket raises `SIGPIPE` if the peer has gone.
    fn write_slices(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.write_vectored(slices)
    }

    /// Sends the bytes that earlier writes accepted and held back, and returns whether all are
    /// gone. After `false`, an event must follow when there is room.
    fn send_buffered(&mut self) -> io::Result<bool> {
        Ok(true)
    }

    /// See [`Channel::channel_binding`].
    fn channel_binding(&self) -> Option<[u8; 32]> {
        None
    }

    /// Fails if the peer's host seems to have vanished, although no read or write has failed yet.
    /// It is called before each heartbeat.
    fn check_peer(&self) -> io::Result<()> {
        Ok(())
    }

    /// See [`Channel::segments`].
    fn segments(&self) -> Option<Segments> {
        None
    }
}

/// Frames messages over a [`Stream`]. The TCP back end is this over a socket.
///
/// ```
/// use outrigger_transport::{Channel, Message, StreamChannel, mio};
///
/// let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
/// let socket = std::net::TcpStream::connect(listener.local_addr()?)?;
/// socket.set_nonblocking(true)?;
/// let mut channel = StreamChannel::new(mio::net::TcpStream::from_std(socket));
/// channel.send(Message::new(b"hello".to_vec(), Vec::new()))?;
/// assert!(channel.flush()?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct StreamChannel<S> {
    stream: S,
    connected: bool,
    readiness: Readiness,
    encoder: Encoder,
    decoder: Decoder,
    /// An error that `send` or `heartbeat` has met, kept for `flush` to report.
    send_failure: Option<Disconnect>,
}

impl<S: Stream> StreamChannel<S> {
    /// Wraps a stream that has carried nothing yet.
    pub fn new(stream: S) -> Self {
        Self {
            stream,
            connected: false,
            readiness: Readiness { readable: true, writable: true, closed: false },
            encoder: Encoder::default(),
            decoder: Decoder::new(),
            send_failure: None,
        }
    }

    pub(crate) fn stream_mut(&mut self) -> &mut S {
        &mut self.stream
    }

    /// The buffers of a body that never finished. Nothing may be received afterwards.
    pub(crate) fn take_unfilled(&mut self) -> Vec<BufMut> {
        self.decoder.take_unfilled()
    }

    fn is_connected(&mut self) -> io::Result<bool> {
        if !self.connected {
            self.connected = self.stream.is_connected()?;
        }
        Ok(self.connected)
    }

    fn write_until_blocked(&mut self) -> Result<(), Disconnect> {
        if let Some(cause) = self.send_failure.take() {
            return Err(cause);
        }
        while !self.encoder.is_empty() && self.readiness.writable && self.is_connected()? {
            match self.encoder.drain(|slices| write(&mut self.stream, slices)) {
                Ok(took_all) => {
                    self.readiness.writable = took_all || !self.stream.short_means_would_block()
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.readiness.writable = false
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

impl<S> fmt::Debug for StreamChannel<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamChannel").field("readiness", &self.readiness).finish_non_exhaustive()
    }
}

impl<S: Stream> Channel for StreamChannel<S> {
    fn notify(&mut self, readiness: Readiness) {
        self.readiness.readable |= readiness.readable || readiness.closed;
        self.readiness.writable |= readiness.writable || readiness.closed;
        self.readiness.closed |= readiness.closed;
    }

    fn has_room(&self) -> bool {
        self.encoder.has_room()
    }

    fn send(&mut self, message: Message) -> Result<(), Full> {
        self.encoder.send(message)?;
        if self.encoder.is_worth_writing() && self.readiness.writable {
            self.send_failure = self.write_until_blocked().err();
        }
        Ok(())
    }

    fn heartbeat(&mut self) {
        if let Err(error) = self.stream.check_peer() {
            self.send_failure.get_or_insert(error.into());
        }
        self.encoder.heartbeat();
    }

    fn flush(&mut self) -> Result<bool, Disconnect> {
        // Trim before writing, so that memory is freed only by a flush that has nothing to write.
        self.encoder.trim();
        self.write_until_blocked()?;
        Ok(self.encoder.is_empty() && (!self.connected || self.stream.send_buffered()?))
    }

    fn receive(&mut self) -> Result<Option<Received>, Disconnect> {
        if let Some(received) = self.decoder.poll()? {
            return Ok(Some(received));
        }
        if self.decoder.is_awaiting_buffers() || !self.readiness.readable || !self.is_connected()? {
            return Ok(None);
        }
        loop {
            match self.decoder.fill(|slices| read(&mut self.stream, slices)) {
                Ok(outcome) if outcome.bytes == 0 => return Err(Disconnect::Closed),
                Ok(outcome) => {
                    // A hang-up that came with the last bytes gets no event of its own.
                    self.readiness.readable = outcome.is_full
                        || self.readiness.closed
                        || !self.stream.short_means_would_block();
                    return Ok(Some(self.decoder.poll()?.unwrap_or(Received::Activity)));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.readiness.readable = false;
                    return Ok(None);
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => {
                    return Err(error.downcast::<Damage>().map_or_else(Into::into, Into::into));
                }
            }
        }
    }

    fn land(&mut self, buffers: Vec<BufMut>) {
        self.decoder.land(buffers);
    }

    fn segments(&self) -> Option<Segments> {
        self.stream.segments()
    }

    fn channel_binding(&self) -> Option<[u8; 32]> {
        self.stream.channel_binding()
    }

    fn close(mut self: Box<Self>) -> Vec<BufMut> {
        self.take_unfilled()
    }
}

fn write(stream: &mut impl Stream, slices: &[IoSlice<'_>]) -> io::Result<usize> {
    match stream.write_slices(slices)? {
        0 => Err(ErrorKind::WriteZero.into()),
        written => Ok(written),
    }
}

/// Reads a single slice with the plain call. On a socket that is `recv`, which skips the file layer
/// that `readv` goes through.
fn read(stream: &mut impl Read, slices: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
    match slices {
        [only] => stream.read(only),
        _ => stream.read_vectored(slices),
    }
}

forward_source!(StreamChannel<S: Stream>, |channel, interest| (channel.stream, interest));

#[cfg(test)]
mod tests {
    use mio::net::UnixStream;

    use super::*;
    use crate::Pool;

    /// A stream that moves a few bytes at a time, and at most one slice, as std's vectored calls do
    /// by default.
    struct Trickle(UnixStream);

    impl Stream for Trickle {}

    impl Read for Trickle {
        fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
            (&self.0).take(100).read(target)
        }
    }

    impl Write for Trickle {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.write(bytes)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    forward_source!(Trickle, |trickle, interest| (trickle.0, interest));

    #[test]
    fn a_stream_that_comes_up_short_is_used_until_it_would_block() {
        let (sender, receiver) = UnixStream::pair().unwrap();
        let [mut sender, mut receiver] =
            [sender, receiver].map(|end| StreamChannel::new(Trickle(end)));
        let pool = Pool::new();
        sender.send(Message::new(Vec::new(), vec![pool.copy(&[7u8; 1000]).unwrap()])).unwrap();
        assert!(sender.flush().unwrap());
        let body = loop {
            match receiver.receive().unwrap().expect("all of it has been written") {
                Received::Head { .. } => receiver.land(vec![pool.take(1000).unwrap()]),
                Received::Body(buffers) => break buffers,
                Received::Activity => {}
            }
        };
        assert_eq!(*body[0], [7; 1000]);
    }
}
