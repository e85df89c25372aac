//! One channel with its handshake: the part that links and servers share.

use std::io;
use std::time::Instant;

use mio::{Interest, Registry, Token};

use crate::handshake::{Handshake, Outcome};
use crate::{
    BufMut, Channel, Disconnect, Event, Full, Message, Options, Readiness, Received, Segments,
};

/// How many times a link or server asks its channels for more before it lets its caller poll.
pub(crate) const TURN_BUDGET: u32 = 128;
const PROBED_UP_TO: u64 = 32 << 10;

pub(crate) enum Progress {
    Event(Event),
    /// Nothing to report, but ask again.
    Busy,
    Idle,
}

pub(crate) struct Connection {
    channel: Box<dyn Channel>,
    stage: Stage,
    /// Reported only after what the peer sent has been read: that may say why it went.
    send_failure: Option<Disconnect>,
    /// What a probe found, for the next `poll`.
    probed: Option<Result<Received, Disconnect>>,
    /// The last message was a small one of ours. In a stream, probes would only hold up the kernel.
    expects_answer: bool,
    /// A large one has yet to leave, so it is room to write that is awaited.
    is_sending_bulk: bool,
    pub last_heard: Instant,
    pub awaiting_buffers: bool,
    /// Whether both sides proved the same token in the handshake.
    pub is_authenticated: bool,
}

enum Stage {
    Handshake {
        handshake: Box<Handshake>,
        head: Vec<u8>,
    },
    Open,
    /// Sending its last words, and ignoring the peer's.
    Closing,
}

impl Connection {
    pub fn dialled(channel: Box<dyn Channel>, options: &Options, now: Instant) -> Self {
        let (handshake, greeting) = Handshake::dial(options);
        let mut connection = Self::new(channel, handshake, now);
        connection.send_head(greeting);
        connection
    }

    pub fn accepted(channel: Box<dyn Channel>, now: Instant) -> Self {
        Self::new(channel, Handshake::listen(), now)
    }

    fn new(channel: Box<dyn Channel>, handshake: Handshake, now: Instant) -> Self {
        let stage = Stage::Handshake { handshake: Box::new(handshake), head: Vec::new() };
        Self {
            channel,
            stage,
            send_failure: None,
            probed: None,
            expects_answer: false,
            is_sending_bulk: false,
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

    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open)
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
        self.expects_answer = message.body_len() <= PROBED_UP_TO;
        self.is_sending_bulk |= !self.expects_answer;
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

    /// Says whether all was sent. If sending failed, the next `poll` to run dry reports it.
    pub fn flush(&mut self) -> bool {
        if self.send_failed() {
            return false;
        }
        let is_flushed = self.channel.flush().unwrap_or_else(|cause| {
            self.send_failure = Some(cause);
            false
        });
        self.is_sending_bulk &= !is_flushed;
        is_flushed
    }

    pub fn start_closing(&mut self) {
        self.stage = Stage::Closing;
    }

    pub fn close(mut self, registry: &Registry) -> Vec<BufMut> {
        let _ = registry.deregister(&mut *self.channel);
        let unfilled = self.channel.close();
        if let Some(Ok(Received::Body(buffers))) = self.probed { buffers } else { unfilled }
    }

    /// Says whether `poll` has something to do, or `None` if only an event can tell.
    pub fn probe(&mut self) -> Option<bool> {
        let may_read = self.is_open() && !self.awaiting_buffers && self.has_room();
        if !may_read || !self.expects_answer || self.is_sending_bulk {
            return None;
        }
        if self.probed.is_none() {
            self.probed = self.channel.probe().transpose();
        }
        Some(self.probed.is_some())
    }

    #[inline(always)]
    pub fn poll(&mut self, now: Instant, options: &Options) -> Result<Progress, Disconnect> {
        let received = match self.probed.is_some() {
            true => self.probed.take().transpose(),
            false => self.channel.receive(),
        };
        // Field by field: copying a whole enum that was just written stalls the processor.
        let event = match received {
            Ok(Some(Received::Head { head, body_len })) if self.is_open() => {
                (self.awaiting_buffers, self.expects_answer) = (true, false);
                Event::Head { head, body_len }
            }
            Ok(Some(Received::Body(buffers))) if self.is_open() => Event::Body(buffers),
            other => return self.handle(other, now, options),
        };
        self.last_heard = now;
        Ok(Progress::Event(event))
    }

    /// All but the messages of an open connection.
    fn handle(
        &mut self,
        received: Result<Option<Received>, Disconnect>,
        now: Instant,
        options: &Options,
    ) -> Result<Progress, Disconnect> {
        let received = match received {
            Ok(Some(received)) => received,
            Ok(None) => return self.send_failure.take().map_or(Ok(Progress::Idle), Err),
            // The failed write consumed the socket's error, and left only an end of file.
            Err(Disconnect::Closed) => {
                return Err(self.send_failure.take().unwrap_or(Disconnect::Closed));
            }
            Err(cause) => return Err(cause),
        };
        self.last_heard = now;
        match (&mut self.stage, received) {
            (Stage::Open | Stage::Closing, _) | (_, Received::Activity) => Ok(Progress::Busy),
            (Stage::Handshake { head: pending, .. }, Received::Head { head, body_len: 0 }) => {
                *pending = head;
                self.channel.land(Vec::new());
                Ok(Progress::Busy)
            }
            (Stage::Handshake { .. }, Received::Head { .. }) => {
                Err(Disconnect::Protocol("a body before the handshake".into()))
            }
            (Stage::Handshake { handshake, head }, Received::Body(_)) => {
                let outcome = handshake.handle(head, options)?;
                self.advance_handshake(outcome)
            }
        }
    }

    fn advance_handshake(&mut self, outcome: Outcome) -> Result<Progress, Disconnect> {
        match outcome {
            Outcome::Continue { reply } => self.send_head(reply),
            Outcome::Refuse { reply, reason } => {
                self.send_head(reply);
                self.start_closing();
                let cause = Disconnect::Refused(reason);
                return Ok(Progress::Event(Event::Lost { cause, unfilled: Vec::new() }));
            }
            Outcome::Done { reply, peer_incarnation, is_authenticated } => {
                self.is_authenticated = is_authenticated;
                self.channel.trust_peer()?;
                if let Some(reply) = reply {
                    self.send_head(reply);
                }
                self.stage = Stage::Open;
                return Ok(Progress::Event(Event::Connected { incarnation: peer_incarnation }));
            }
        }
        Ok(Progress::Busy)
    }
}
