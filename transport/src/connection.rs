//! One channel with its handshake: the part that links and servers share.

use std::io;
use std::time::Instant;

use mio::{Interest, Registry, Token};

use crate::handshake::{Handshake, HandshakeOutcome};
use crate::{
    BufMut, Channel, Disconnect, Event, Full, Message, Options, Readiness, Received, Segments,
};

/// How many times a link or server polls its connections before it returns to its caller's event
/// loop.
pub(crate) const POLL_BUDGET: u32 = 128;
/// A longer body is a bulk transfer. A connection is not probed for a reply to one.
const MAX_SMALL_BODY: u64 = 32 << 10;
/// How many times `move_bytes` receives. Each time takes in up to a frame, so a thread that waits
/// for the call to end is held up for only a few megabytes.
const MOVE_BUDGET: u32 = 32;

/// What one poll of a connection achieved.
pub(crate) enum PollOutcome {
    /// There is an event for the user.
    Event(Event),
    /// There is nothing to report yet, but there may be more to do: poll again.
    Busy,
    /// There is nothing to do until the next I/O event or timer.
    Idle,
}

/// A channel that first runs the handshake, and then passes the user's messages.
pub(crate) struct Connection {
    channel: Box<dyn Channel>,
    state: ConnectionState,
    /// The error of a failed write. It is reported only after all input has been read, because the
    /// peer's last message may say why it left.
    send_failure: Option<Disconnect>,
    /// What `probe` or `move_bytes` found, for the next `poll`.
    probed: Option<Result<Received, Disconnect>>,
    /// Whether the last message on the connection was a small one that this side sent. Only then is
    /// probing worthwhile: during a long transfer, probes would only hold up the kernel.
    expects_reply: bool,
    /// The bytes of the large bodies that were queued since the queue was last empty. While there
    /// are any, the connection is waiting for room to write, and not for input.
    outgoing_bulk: u64,
    /// The length of the body that has been announced and is not complete, if it is large.
    incoming_bulk: u64,
    /// When anything last arrived from the peer.
    pub last_heard: Instant,
    /// Whether a head has been reported and `land` has not answered it yet.
    pub awaiting_buffers: bool,
    /// Whether both sides proved the same token in the handshake.
    pub is_authenticated: bool,
}

/// How far a [`Connection`] is in its life.
enum ConnectionState {
    Handshake {
        handshake: Box<Handshake>,
        /// The head of the last handshake message, kept until its empty body has arrived.
        head: Vec<u8>,
    },
    Open,
    /// The connection sends what is queued, and ignores what the peer sends.
    Closing,
}

impl Connection {
    pub fn dialled(
        channel: Box<dyn Channel>,
        options: &Options,
        was_authenticated: bool,
        now: Instant,
    ) -> Self {
        let (handshake, greeting) = Handshake::dial(options, was_authenticated);
        let mut connection = Self::new(channel, handshake, now);
        connection.send_head(greeting);
        connection
    }

    pub fn accepted(
        channel: Box<dyn Channel>,
        requires_encryption: Option<bool>,
        now: Instant,
    ) -> Self {
        Self::new(channel, Handshake::listen(requires_encryption), now)
    }

    fn new(channel: Box<dyn Channel>, handshake: Handshake, now: Instant) -> Self {
        let state = ConnectionState::Handshake { handshake: Box::new(handshake), head: Vec::new() };
        Self {
            channel,
            state,
            send_failure: None,
            probed: None,
            expects_reply: false,
            outgoing_bulk: 0,
            incoming_bulk: 0,
            last_heard: now,
            awaiting_buffers: false,
            is_authenticated: false,
        }
    }

    pub fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        registry.register(&mut *self.channel, token, Interest::READABLE | Interest::WRITABLE)
    }

    pub fn notify(&mut self, readiness: Readiness) {
        self.channel.notify(readiness);
    }

    pub fn peek(&mut self) -> Option<bool> {
        self.channel.peek()
    }

    pub fn resume_events(&mut self) -> bool {
        self.channel.resume_events()
    }

    pub fn is_open(&self) -> bool {
        matches!(self.state, ConnectionState::Open)
    }

    /// Whether the peer has passed the token's check, and the rest of the handshake is still to come.
    pub fn awaits_introduction(&self) -> bool {
        matches!(&self.state, ConnectionState::Handshake { handshake, .. } if handshake.awaits_introduction())
    }

    pub fn has_room(&self) -> bool {
        self.channel.has_room()
    }

    pub fn segments(&self) -> Option<Segments> {
        self.channel.segments()
    }

    pub fn send_failed(&self) -> bool {
        self.send_failure.is_some()
    }

    pub fn send(&mut self, message: Message) -> Result<(), Full> {
        let bulk = bulk_len(message.body_len());
        self.expects_reply = bulk == 0;
        self.outgoing_bulk += bulk;
        self.channel.send(message)
    }

    fn send_head(&mut self, head: Vec<u8>) {
        self.send(Message::new(head, Vec::new())).expect("a handshake cannot fill the queue");
    }

    pub fn heartbeat(&mut self) {
        self.channel.heartbeat();
    }

    pub fn land(&mut self, buffers: Vec<BufMut>) {
        self.awaiting_buffers = false;
        self.channel.land(buffers);
    }

    /// Sends what it can, and returns whether the queue is now empty. If sending fails, `poll`
    /// reports the failure once there is no more input.
    pub fn flush(&mut self) -> bool {
        if self.send_failed() {
            return false;
        }
        match self.channel.flush() {
            Ok(true) => {
                self.outgoing_bulk = 0;
                true
            }
            Ok(false) => false,
            Err(cause) => {
                self.send_failure = Some(cause);
                false
            }
        }
    }

    pub fn start_closing(&mut self) {
        self.state = ConnectionState::Closing;
    }

    /// Ends the connection, and returns the buffers of a body that was never reported.
    pub fn close(mut self, registry: &Registry) -> Vec<BufMut> {
        let _ = registry.deregister(&mut *self.channel);
        let unfilled = self.channel.close();
        if let Some(Ok(Received::Body(buffers))) = self.probed { buffers } else { unfilled }
    }

    /// Looks for input without waiting for an event, and returns whether `poll` has something to
    /// do. Returns `None` if the connection should not be probed now.
    pub fn probe(&mut self) -> Option<bool> {
        let may_read = self.is_open() && !self.awaiting_buffers && self.has_room();
        if !may_read || !self.expects_reply || self.outgoing_bulk > 0 {
            return None;
        }
        if self.probed.is_none() {
            self.probed = self.channel.probe().transpose();
        }
        Some(self.probed.is_some())
    }

    /// See [`Link::bulk_bytes`](crate::Link::bulk_bytes).
    pub fn bulk_bytes(&self) -> u64 {
        self.outgoing_bulk + if self.awaiting_buffers { 0 } else { self.incoming_bulk }
    }

    /// Receives up to the next thing that `poll` must report, and flushes. Returns whether there may
    /// be more to receive, because the budget ran out.
    pub fn move_bytes(&mut self, now: Instant) -> bool {
        let mut budget = MOVE_BUDGET;
        while budget > 0 && self.probed.is_none() {
            match self.channel.receive().transpose() {
                Some(Ok(Received::Activity)) => self.last_heard = now,
                None => break,
                found => self.probed = found,
            }
            budget -= 1;
        }
        self.flush();
        budget == 0 && self.probed.is_none()
    }

    #[inline(always)]
    pub fn poll(&mut self, now: Instant, options: &Options) -> Result<PollOutcome, Disconnect> {
        let received = if self.probed.is_some() {
            self.probed.take().transpose()
        } else {
            self.channel.receive()
        };
        // The event is built field by field, because copying a whole enum that was just written
        // stalls the processor.
        let event = match received {
            Ok(Some(Received::Head { head, body_len })) if self.is_open() => {
                self.awaiting_buffers = true;
                self.expects_reply = false;
                self.incoming_bulk = bulk_len(body_len);
                Event::Head { head, body_len }
            }
            Ok(Some(Received::Body(buffers))) if self.is_open() => {
                self.incoming_bulk = 0;
                Event::Body(buffers)
            }
            other => return self.handle(other, now, options),
        };
        self.last_heard = now;
        Ok(PollOutcome::Event(event))
    }

    /// The slow path of `poll`: handles everything but the heads and bodies of an open connection.
    fn handle(
        &mut self,
        received: Result<Option<Received>, Disconnect>,
        now: Instant,
        options: &Options,
    ) -> Result<PollOutcome, Disconnect> {
        let received = match received {
            Ok(Some(received)) => received,
            Ok(None) => {
                return match self.send_failure.take() {
                    Some(cause) => Err(cause),
                    None => Ok(PollOutcome::Idle),
                };
            }
            // A failed write consumes the socket's error, and leaves only an end of file to read.
            Err(Disconnect::Closed) => {
                return Err(self.send_failure.take().unwrap_or(Disconnect::Closed));
            }
            Err(cause) => return Err(cause),
        };
        self.last_heard = now;
        match (&mut self.state, received) {
            (ConnectionState::Open | ConnectionState::Closing, _) | (_, Received::Activity) => {
                Ok(PollOutcome::Busy)
            }
            (
                ConnectionState::Handshake { head: pending, .. },
                Received::Head { head, body_len: 0 },
            ) => {
                *pending = head;
                self.channel.land(Vec::new());
                Ok(PollOutcome::Busy)
            }
            (ConnectionState::Handshake { .. }, Received::Head { .. }) => {
                Err(Disconnect::Protocol("a body before the handshake".into()))
            }
            (ConnectionState::Handshake { handshake, head }, Received::Body(_)) => {
                let outcome = handshake.handle(head, self.channel.channel_binding(), options)?;
                self.advance_handshake(outcome)
            }
        }
    }

    fn advance_handshake(&mut self, outcome: HandshakeOutcome) -> Result<PollOutcome, Disconnect> {
        match outcome {
            HandshakeOutcome::Continue { reply } => self.send_head(reply),
            HandshakeOutcome::SendAndTrust { reply } => {
                self.send_head(reply);
                self.channel.trust_peer()?;
            }
            HandshakeOutcome::TrustAndSend { reply } => {
                self.channel.trust_peer()?;
                self.send_head(reply);
            }
            HandshakeOutcome::Refuse { reply, reason } => {
                self.send_head(reply);
                self.start_closing();
                let cause = Disconnect::Refused(reason);
                return Ok(PollOutcome::Event(Event::Lost { cause, unfilled: Vec::new() }));
            }
            HandshakeOutcome::Done { reply, peer_incarnation, is_authenticated } => {
                self.is_authenticated = is_authenticated;
                if let Some(reply) = reply {
                    self.send_head(reply);
                }
                self.state = ConnectionState::Open;
                return Ok(PollOutcome::Event(Event::Connected { incarnation: peer_incarnation }));
            }
        }
        Ok(PollOutcome::Busy)
    }
}

/// The length of a body if it is large, and otherwise 0.
fn bulk_len(body_len: u64) -> u64 {
    if body_len > MAX_SMALL_BODY { body_len } else { 0 }
}
