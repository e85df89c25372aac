//! The measuring end of one connection. Calls block and drive the link themselves, so that no round
//! trip includes a hand-over between threads.

use std::time::{Duration, Instant};

use outrigger_transport::{self as transport, Address, Buf, Options, Poller, Pool};

use crate::protocol::{
    ControlReply, ControlRequest, Reply, Request, ServerStatus, Welcome, filler, json,
};
use crate::server_link::{ServerEvent, ServerLink};
use crate::settings::RECONNECT_TIMEOUT;
use crate::{Error, Machine, Stopper};

/// How long the server may be unreachable before a log line says so. Later lines come at doubling
/// intervals.
const FIRST_OUTAGE_LOG: Duration = Duration::from_secs(1);

/// A blocking connection to a bench [`Server`](crate::Server), over which latency and throughput
/// are measured. After an error, make a new client.
pub struct Client {
    server: ServerLink,
    poller: Poller,
    stopper: Stopper,
    /// How long a connected server may keep a call waiting.
    timeout: Duration,
    /// The length of outage at which the next log line is due.
    next_outage_log: Duration,
    /// The server's first message, with its limits and its host.
    welcome: Welcome,
    /// The payload of every timed message.
    body: Buf,
    /// A reply that the caller has not taken yet. The link is not read while there is one.
    unread_reply: Option<Received>,
}

/// A reply that a [`Client`] has received.
pub(crate) enum Received {
    /// A reply with test data, whose body had the size given to [`Client::prepare`].
    Data(Reply),
    Control(Box<ControlReply>),
}

impl Client {
    /// Dials for up to [`Options::reconnect_timeout`]. After a stop, calls give [`Error::Stopped`].
    pub fn connect(address: &Address, options: &Options, stopper: &Stopper) -> Result<Self, Error> {
        let poller = stopper.poller(options)?;
        let mut client = Self {
            server: ServerLink::new(address, options, &poller, 0, Pool::new()),
            poller,
            stopper: stopper.clone(),
            timeout: options.reconnect_timeout.max(options.silence_timeout),
            next_outage_log: FIRST_OUTAGE_LOG,
            welcome: Welcome::default(),
            body: Buf::default(),
            unread_reply: None,
        };
        match client.receive_control(Instant::now())? {
            ControlReply::Welcome(welcome) => Ok(Self { welcome, ..client }),
            _ => Err(client.protocol_error("sent no welcome")),
        }
    }

    /// The server's host.
    pub fn far_end(&self) -> &Machine {
        &self.welcome.machine
    }

    /// Fails if the server does not take messages of this size.
    pub fn check_size(&self, size: u64) -> Result<(), Error> {
        Error::check_size(self.server.link.peer(), size, self.welcome.max_size)
    }

    /// All the ports on which the server listens.
    pub(crate) fn ports(&self) -> &[u16] {
        &self.welcome.ports
    }

    /// Sets the size of the bodies that are sent and received from now on.
    pub(crate) fn prepare(&mut self, size: u64) -> Result<(), Error> {
        self.check_size(size)?;
        if self.body.len() as u64 != size {
            self.body = filler(size, &self.server.pool)?;
            self.server.max_size = size;
        }
        Ok(())
    }

    /// Whether the send queue can take another message.
    pub(crate) fn has_room(&self) -> bool {
        self.server.link.has_room()
    }

    /// Whether a sender that has queued `messages` should read the clock now: every 1024 messages,
    /// or when the queue is full. At those times it also fails if the client has been stopped.
    pub(crate) fn should_check_clock(&self, messages: u64) -> Result<bool, Error> {
        let is_due = messages > 0 && (messages.is_multiple_of(1024) || !self.has_room());
        if is_due && self.stopper.is_stopped() {
            return Err(Error::Stopped);
        }
        Ok(is_due)
    }

    /// Queues the prepared body, waiting only for room.
    pub(crate) fn send(&mut self, request: Request) -> Result<(), Error> {
        self.queue(request, self.body.clone())
    }

    /// Sends `request`, and waits until it has left the queue.
    pub(crate) fn send_control(&mut self, request: &ControlRequest) -> Result<(), Error> {
        self.queue(Request::Control, json(request, &self.server.pool)?)?;
        self.wait("take a message", Instant::now(), None, |client| client.server.link.is_flushed())
    }

    /// Asks the server for its counters, and waits for the reply.
    pub(crate) fn status(&mut self) -> Result<ServerStatus, Error> {
        self.send_control(&ControlRequest::Status)?;
        match self.receive_control(Instant::now())? {
            ControlReply::Status(status) => Ok(status),
            _ => Err(self.protocol_error("sent no status")),
        }
    }

    /// Waits for a control reply. The timeout counts from `due`, when the reply is expected.
    pub(crate) fn receive_control(&mut self, due: Instant) -> Result<ControlReply, Error> {
        match self.receive(due, None)? {
            Some(Received::Control(reply)) => Ok(*reply),
            _ => Err(self.protocol_error("did not answer")),
        }
    }

    /// Waits for any reply. The timeout counts from `due`, when the reply is expected. Returns
    /// `None` if nothing has arrived by one last poll after `until`.
    pub(crate) fn receive(
        &mut self,
        due: Instant,
        until: Option<Instant>,
    ) -> Result<Option<Received>, Error> {
        self.wait("answer", due, until, |_| false)?;
        Ok(self.unread_reply.take())
    }

    pub(crate) fn protocol_error(&self, problem: impl Into<String>) -> Error {
        Error::Protocol { peer: self.server.link.peer().to_owned(), problem: problem.into() }
    }

    /// Queues one message, after waiting for room if the send queue is full.
    fn queue(&mut self, request: Request, body: Buf) -> Result<(), Error> {
        if !self.has_room() {
            self.wait("take a message", Instant::now(), None, Self::has_room)?;
        }
        let sent = self.server.link.send(request.message(body));
        sent.map_err(|_| self.protocol_error("sent a message that was not asked for"))
    }

    /// Drives the link until `done` holds, a reply has arrived, or `until` has passed. `action`
    /// names what the server is to do, for the error after a timeout.
    fn wait(
        &mut self,
        action: &'static str,
        due: Instant,
        until: Option<Instant>,
        done: impl Fn(&Self) -> bool,
    ) -> Result<(), Error> {
        let mut is_past_until = false;
        while !self.stopper.is_stopped() {
            let now = Instant::now();
            self.poll(now)?;
            if self.unread_reply.is_some() || done(self) || is_past_until {
                return Ok(());
            }
            is_past_until = until.is_some_and(|until| now >= until);
            let wake_at =
                [self.check_timeout(action, due, now)?, self.server.link.wake_at(), until];
            let wake_at = wake_at.into_iter().flatten().min();
            self.poller.wait(wake_at, &mut self.server.link)?;
        }
        Err(Error::Stopped)
    }

    /// Checks a wait that began at `due` against the timeout, and returns when to check it again.
    fn check_timeout(
        &mut self,
        action: &'static str,
        due: Instant,
        now: Instant,
    ) -> Result<Option<Instant>, Error> {
        let (peer, waited) = (self.server.link.peer(), now - due);
        // While there is no connection, the link enforces the timeout itself, and knows the cause.
        if let Some(outage) = self.server.link.outage() {
            if waited >= self.next_outage_log {
                let timeout = self.timeout;
                tracing::info!(
                    "waiting for {peer}, {waited:.0?} of {timeout:.0?} ({RECONNECT_TIMEOUT}): {outage}; is `outrigger bench serve` running there?"
                );
                self.next_outage_log = waited * 2;
            }
            return Ok(due.checked_add(self.next_outage_log));
        }
        if waited >= self.timeout {
            return Err(transport::Error::TimedOut { peer: peer.to_owned(), action, waited }.into());
        }
        Ok(due.checked_add(self.timeout))
    }

    /// Handles the link's events until a reply has arrived or no event is left. Never blocks.
    fn poll(&mut self, now: Instant) -> Result<(), Error> {
        while self.unread_reply.is_none()
            && let Some(event) = self.server.poll(now)?
        {
            let peer = || self.server.link.peer().to_owned();
            self.unread_reply = match event {
                ServerEvent::Connected { .. } => None,
                ServerEvent::Lost(cause) => return Err(Error::Lost { peer: peer(), cause }),
                ServerEvent::Data(_, body) if body.len() != self.body.len() => {
                    return Err(self.protocol_error("sent a message of the wrong size"));
                }
                ServerEvent::Data(reply, _) => Some(Received::Data(reply)),
                ServerEvent::Control(reply) => match *reply {
                    ControlReply::Failed(problem) => {
                        return Err(Error::Remote { peer: peer(), problem });
                    }
                    _ => Some(Received::Control(reply)),
                },
            };
        }
        Ok(())
    }
}
