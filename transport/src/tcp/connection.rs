//! A TCP connection's bytes, with or without TLS.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};

use mio::net::TcpStream;

use super::tls::{FIRST_BYTE, Tls};
use super::tls_config;
use crate::source::forward_source;
use crate::{Segments, Stream};

/// A socket, and its TLS session if it has one.
///
/// The dialler chooses whether to encrypt. A listener accepts either choice, so that the handshake can
/// tell a dialler that chose wrongly why it is refused.
pub struct TcpConnection {
    socket: TcpStream,
    tls: Option<Box<Tls>>,
    /// Whether this is a listener's end that has not seen the dialler's first byte yet.
    awaits_first_byte: bool,
}

impl TcpConnection {
    pub fn dialled(socket: TcpStream, encrypts: bool) -> io::Result<Self> {
        let tls = if encrypts { Some(Box::new(Tls::new(tls_config::dial()?))) } else { None };
        Ok(Self { socket, tls, awaits_first_byte: false })
    }

    pub fn accepted(socket: TcpStream) -> Self {
        Self { socket, tls: None, awaits_first_byte: true }
    }

    /// The error with which the connection has ended, unless the peer simply closed it.
    #[cfg(feature = "rdma")]
    pub fn take_error(&self) -> Option<io::Error> {
        self.socket.take_error().ok().flatten()
    }

    /// Whether the connection has ended, with nothing left to read.
    #[cfg(feature = "rdma")]
    pub fn has_ended(&self) -> bool {
        self.socket
            .peek(&mut [0])
            .map_or_else(|error| error.kind() != ErrorKind::WouldBlock, |len| len == 0)
    }
}

impl Stream for TcpConnection {
    fn is_connected(&mut self) -> io::Result<bool> {
        if self.awaits_first_byte {
            let mut first = [0];
            match self.socket.peek(&mut first) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                peeked => peeked?,
            };
            self.awaits_first_byte = false;
            if first == [FIRST_BYTE] {
                self.tls = Some(Box::new(Tls::new(tls_config::accept()?)));
            }
        } else if !self.socket.is_connected()? {
            return Ok(false);
        }
        match &mut self.tls {
            Some(tls) => tls.handshake(&mut self.socket),
            None => Ok(true),
        }
    }

    fn short_means_would_block(&self) -> bool {
        self.tls.is_none()
    }

    fn write_slices(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => tls.write(&mut self.socket, slices),
            None => self.socket.write_slices(slices),
        }
    }

    fn send_buffered(&mut self) -> io::Result<bool> {
        self.tls.as_mut().map_or(Ok(true), |tls| tls.send_records(&mut self.socket))
    }

    fn check_peer(&self) -> io::Result<()> {
        self.socket.check_peer()?;
        self.tls.as_ref().map_or(Ok(()), |tls| tls.check_progress(&self.socket))
    }

    fn channel_binding(&self) -> Option<[u8; 32]> {
        self.tls.as_ref()?.channel_binding()
    }

    fn segments(&self) -> Option<Segments> {
        self.socket.segments()
    }
}

impl Read for TcpConnection {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => tls.read(&mut self.socket, &mut [IoSliceMut::new(target)]),
            None => self.socket.read(target),
        }
    }

    fn read_vectored(&mut self, targets: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => tls.read(&mut self.socket, targets),
            None => self.socket.read_vectored(targets),
        }
    }
}

impl Write for TcpConnection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_slices(&[IoSlice::new(bytes)])
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.send_buffered()? { Ok(()) } else { Err(ErrorKind::WouldBlock.into()) }
    }
}

forward_source!(TcpConnection, |connection, interest| (connection.socket, interest));
