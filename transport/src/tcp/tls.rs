//! Moves one TLS session's records to and from a non-blocking socket.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::ops::Range;
use std::time::{Duration, Instant};

use mio::net::TcpStream;
use rustls::Connection;

use crate::{Damage, Stream};

/// The first byte of every TLS connection: the type of a handshake record.
pub const FIRST_BYTE: u8 = 22;
/// A record begins with its type, a version, and the length of the rest.
const RECORD_HEADER_LEN: usize = 5;
/// The type and the version of every record after the handshake. rustls overlooks changes to them.
const DATA_RECORD: [u8; 3] = [23, 3, 3];
/// The length of the longest record after its header (RFC 8446, section 5.2).
const MAX_RECORD_LEN: usize = (16 << 10) + 256;
/// The most ciphertext that one system call reads. rustls by itself would read 4 KiB at a time.
const READ_LEN: usize = 128 << 10;
/// About how much ciphertext one system call writes. That much stays in a core's cache.
const WRITE_LEN: usize = 256 << 10;
/// The most plaintext that rustls encrypts in one call. It allocates each record. With many more at
/// a time, malloc would return their memory to the kernel after each write, and fault it in again.
const ENCRYPT_LEN: usize = 64 << 10;
/// Nothing protects a record's length until the whole record has arrived. If damage has made the
/// length greater, the rest never comes, so a record may stay incomplete for only this long.
const MAX_INCOMPLETE: Duration = Duration::from_secs(10);

/// The most records in a row that may bring no plaintext. A sound peer sends a few in the handshake,
/// and one to change its keys. Without a limit, anybody could keep the thread busy with them.
const MAX_RECORDS_WITHOUT_DATA: u32 = 32;

/// A TLS session, with the ciphertext that is on its way in and out.
pub struct Tls {
    session: Connection,
    ciphertext: Box<[u8]>,
    /// The part of `ciphertext` that has been read from the socket, and not yet decrypted.
    unread: Range<usize>,
    /// How many bytes at the start of `unread` the session has been given already.
    given: usize,
    /// The records that the socket has not taken yet.
    outgoing: VecDeque<u8>,
    /// Since when the socket has had no more of a record that has begun to arrive.
    incomplete_since: Option<Instant>,
    records_without_data: u32,
}

impl Tls {
    pub fn new(mut session: Connection) -> Self {
        session.set_buffer_limit(Some(ENCRYPT_LEN));
        Self {
            session,
            ciphertext: vec![0; READ_LEN].into(),
            unread: 0..0,
            given: 0,
            outgoing: VecDeque::new(),
            incomplete_since: None,
            records_without_data: 0,
        }
    }

    /// Takes the TLS handshake as far as the socket allows, and returns whether it is done.
    pub fn handshake(&mut self, socket: &mut TcpStream) -> io::Result<bool> {
        loop {
            self.send_records(socket)?;
            if !self.session.is_handshaking() {
                return Ok(true);
            }
            if self.decrypt_record()? {
                continue;
            }
            match self.read_socket(socket) {
                Ok(0) => {
                    let cause = "closed by the peer during the TLS handshake";
                    return Err(io::Error::new(ErrorKind::UnexpectedEof, cause));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
        }
    }

    /// The value that only this session's two ends share (RFC 9266). `None` during the handshake.
    pub fn channel_binding(&self) -> Option<[u8; 32]> {
        self.session.export_keying_material([0; 32], b"EXPORTER-Channel-Binding", Some(&[])).ok()
    }

    /// Reads plaintext, as [`Read::read_vectored`] does. A connection that was cut short needs no
    /// error of its own, since the frames say where a message ends.
    pub fn read(
        &mut self,
        socket: &mut TcpStream,
        mut targets: &mut [IoSliceMut<'_>],
    ) -> io::Result<usize> {
        let mut total = 0;
        while let Some(target) = targets.first_mut() {
            match self.session.reader().read(target) {
                // The peer has ended the session.
                Ok(0) if !target.is_empty() => break,
                Ok(len) => {
                    total += len;
                    IoSliceMut::advance_slices(&mut targets, len);
                }
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                Err(_) => match self.decrypt_record() {
                    Ok(true) => {}
                    // Sound bytes are delivered first. The next call meets the same error.
                    Ok(false) | Err(_) if total > 0 => break,
                    Ok(false) if self.read_socket(socket)? == 0 => break,
                    Ok(false) => {}
                    Err(error) => return Err(error),
                },
            }
        }
        Ok(total)
    }

    /// Takes plaintext, as [`Write::write_vectored`] does. Its records wait for `send_records`, unless
    /// there are enough for a system call.
    pub fn write(&mut self, socket: &mut TcpStream, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        if self.outgoing.len() >= WRITE_LEN && !self.send_records(socket)? {
            return Err(ErrorKind::WouldBlock.into());
        }
        let len = self.session.writer().write_vectored(slices)?;
        self.collect_records()?;
        Ok(len)
    }

    /// Sends the waiting records, and returns whether the socket took them all.
    pub fn send_records(&mut self, socket: &mut TcpStream) -> io::Result<bool> {
        self.collect_records()?;
        while !self.outgoing.is_empty() {
            match socket.write_slices(&[IoSlice::new(self.outgoing.as_slices().0)]) {
                Ok(len) => _ = self.outgoing.drain(..len),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        // This makes the next records start at the front of the buffer, in one piece.
        self.outgoing.clear();
        Ok(true)
    }

    fn collect_records(&mut self) -> io::Result<()> {
        while self.session.wants_write() {
            self.session.write_tls(&mut self.outgoing)?;
        }
        Ok(())
    }

    /// Fails if the rest of a record has been missing for too long.
    pub fn check_progress(&self, socket: &TcpStream) -> io::Result<()> {
        let is_overdue = self.incomplete_since.is_some_and(|at| at.elapsed() >= MAX_INCOMPLETE);
        // This process may have been paused, so look at the socket before blaming the peer.
        if is_overdue && socket.peek(&mut [0]).is_err() {
            let cause = format!("a TLS record stayed incomplete for {MAX_INCOMPLETE:?}");
            return Err(io::Error::new(ErrorKind::TimedOut, cause));
        }
        Ok(())
    }

    fn read_socket(&mut self, socket: &mut TcpStream) -> io::Result<usize> {
        self.ciphertext.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        let outcome = socket.read(&mut self.ciphertext[self.unread.end..]);
        match outcome {
            Ok(len) => {
                self.unread.end += len;
                self.incomplete_since = None;
            }
            Err(_) if self.unread.is_empty() => {}
            Err(_) => _ = self.incomplete_since.get_or_insert_with(Instant::now),
        }
        outcome
    }

    /// Decrypts the next record, and returns whether all of one had arrived. After an error, every
    /// call returns that error again.
    fn decrypt_record(&mut self) -> io::Result<bool> {
        let unread = &self.ciphertext[self.unread.clone()];
        let Some(&[.., high, low]) = unread.first_chunk::<RECORD_HEADER_LEN>() else {
            return Ok(false);
        };
        let len = usize::from(u16::from_be_bytes([high, low]));
        if len > MAX_RECORD_LEN {
            return Err(self.explain(rustls::Error::PeerSentOversizedRecord));
        }
        if !self.session.is_handshaking() && !unread.starts_with(&DATA_RECORD) {
            return Err(self.explain(rustls::Error::DecryptError));
        }
        let record_len = RECORD_HEADER_LEN + len;
        if unread.len() < record_len {
            return Ok(false);
        }
        if self.records_without_data >= MAX_RECORDS_WITHOUT_DATA {
            return Err(io::Error::new(
                ErrorKind::InvalidData,
                "too many TLS records without data",
            ));
        }
        // The next record's first byte goes along, since rustls shrinks a buffer that it has emptied.
        let given = unread.len().min(record_len + 1);
        let mut record = &unread[self.given..given];
        // A session that has failed keeps returning its error, and must not get the record again.
        if self.session.process_new_packets().is_ok() {
            while !record.is_empty() && self.session.read_tls(&mut record)? > 0 {}
        }
        let state = self.session.process_new_packets().map_err(|error| self.explain(error))?;
        let has_data = state.plaintext_bytes_to_read() > 0;
        self.records_without_data = if has_data { 0 } else { self.records_without_data + 1 };
        self.unread.start += record_len;
        self.given = given - record_len;
        Ok(true)
    }

    fn explain(&self, error: rustls::Error) -> io::Error {
        if self.session.is_handshaking() || matches!(error, rustls::Error::AlertReceived(_)) {
            io::Error::new(ErrorKind::InvalidData, format!("TLS failed: {error}"))
        } else {
            io::Error::new(ErrorKind::InvalidData, Damage::Record)
        }
    }
}

#[cfg(test)]
#[test]
fn records_without_data_end_the_connection() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let dialled = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let [mut near, mut far] = [dialled, listener.accept().unwrap().0].map(|socket| {
        socket.set_nonblocking(true).unwrap();
        TcpStream::from_std(socket)
    });
    let [mut dialler, mut listener] = [super::tls_config::dial(), super::tls_config::accept()]
        .map(|session| Tls::new(session.unwrap()));
    let deadline = Instant::now() + Duration::from_secs(60);
    while !(dialler.handshake(&mut near).unwrap() & listener.handshake(&mut far).unwrap()) {
        assert!(Instant::now() < deadline);
    }
    let failure = loop {
        dialler.session.refresh_traffic_keys().unwrap();
        dialler.send_records(&mut near).unwrap();
        match listener.read(&mut far, &mut [IoSliceMut::new(&mut [0])]).unwrap_err() {
            error if error.kind() == ErrorKind::WouldBlock => assert!(Instant::now() < deadline),
            error => break error,
        }
    };
    assert_eq!(failure.to_string(), "too many TLS records without data");
}
