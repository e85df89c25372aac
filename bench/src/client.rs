//! The measuring end of one connection, with calls that wait. A round trip crosses no thread.

use std::time::{Duration, Instant};

use outrigger_transport::{self as transport, Address, Buf, Options, Poller, Pool};

use crate::line::{Line, News};
use crate::protocol::{Answer, Ask, Reply, Request, Status, Welcome, filler, json};
use crate::{Error, Machine, Stopper};

/// While the server is away, a line says so after this long, and then ever more rarely.
const FIRST_NOTICE: Duration = Duration::from_secs(1);

/// A connection to a [`Server`](crate::Server). After an error, make a new one.
pub struct Client {
    line: Line,
    poller: Poller,
    stopper: Stopper,
    /// How long a server that sends heartbeats may keep us waiting.
    patience: Duration,
    next_notice: Duration,
    welcome: Welcome,
    /// What is sent and timed.
    body: Buf,
    /// Nothing more is read until this is taken.
    arrived: Option<Arrival>,
}

pub(crate) enum Arrival {
    /// Its body had the size that was prepared.
    Reply(Reply),
    Answer(Box<Answer>),
}

impl Client {
    /// Dials for up to [`Options::reconnect_timeout`]. After a stop, calls give [`Error::Stopped`].
    pub fn connect(address: &Address, options: &Options, stopper: &Stopper) -> Result<Self, Error> {
        let poller = stopper.poller(options)?;
        let mut client = Self {
            line: Line::new(address, options, &poller, 0, Pool::new()),
            poller,
            stopper: stopper.clone(),
            patience: options.reconnect_timeout.max(options.silence_timeout),
            next_notice: FIRST_NOTICE,
            welcome: Welcome::default(),
            body: Buf::default(),
            arrived: None,
        };
        match client.answer(Instant::now())? {
            Answer::Welcome(welcome) => Ok(Self { welcome, ..client }),
            _ => Err(client.misbehaved("sent no welcome")),
        }
    }

    /// The server's host.
    pub fn far_end(&self) -> &Machine {
        &self.welcome.machine
    }

    /// Fails if the server does not take messages of this size.
    pub fn check_size(&self, size: u64) -> Result<(), Error> {
        Error::check_size(self.line.link.peer(), size, self.welcome.max_size)
    }

    pub(crate) fn ports(&self) -> &[u16] {
        &self.welcome.ports
    }

    /// Sets the size of the bodies that are sent and received from now on.
    pub(crate) fn prepare(&mut self, size: u64) -> Result<(), Error> {
        self.check_size(size)?;
        if self.body.len() as u64 != size {
            self.body = filler(size, &self.line.pool)?;
            self.line.max_size = size;
        }
        Ok(())
    }

    pub(crate) fn has_room(&self) -> bool {
        self.line.link.has_room()
    }

    /// Says whether a sender of this many messages should look at the time. It fails after a stop.
    pub(crate) fn is_due_a_look(&self, messages: u64) -> Result<bool, Error> {
        let is_due = messages > 0 && (messages.is_multiple_of(1024) || !self.has_room());
        if is_due && self.stopper.is_stopped() { Err(Error::Stopped) } else { Ok(is_due) }
    }

    /// Queues the prepared body, waiting only for room.
    pub(crate) fn send(&mut self, request: Request) -> Result<(), Error> {
        self.queue(request, self.body.clone())
    }

    /// Returns once the question has left.
    pub(crate) fn ask(&mut self, ask: &Ask) -> Result<(), Error> {
        self.queue(Request::Ask, json(ask, &self.line.pool)?)?;
        self.wait("take a message", Instant::now(), None, |client| client.line.link.is_flushed())
    }

    pub(crate) fn status(&mut self) -> Result<Status, Error> {
        self.ask(&Ask::Status)?;
        match self.answer(Instant::now())? {
            Answer::Status(status) => Ok(status),
            _ => Err(self.misbehaved("sent no status")),
        }
    }

    /// Waits for an answer that is `due` then.
    pub(crate) fn answer(&mut self, due: Instant) -> Result<Answer, Error> {
        match self.receive(due, None)? {
            Some(Arrival::Answer(answer)) => Ok(*answer),
            _ => Err(self.misbehaved("did not answer")),
        }
    }

    /// Waits for a message that is `due` then. At `until` it looks once more, and gives `None`.
    pub(crate) fn receive(
        &mut self,
        due: Instant,
        until: Option<Instant>,
    ) -> Result<Option<Arrival>, Error> {
        self.wait("answer", due, until, |_| false)?;
        Ok(self.arrived.take())
    }

    pub(crate) fn misbehaved(&self, problem: impl Into<String>) -> Error {
        Error::Protocol { peer: self.line.link.peer().to_owned(), problem: problem.into() }
    }

    fn queue(&mut self, request: Request, body: Buf) -> Result<(), Error> {
        if !self.has_room() {
            self.wait("take a message", Instant::now(), None, Self::has_room)?;
        }
        let sent = self.line.link.send(request.message(body));
        sent.map_err(|_| self.misbehaved("sent a message that was not asked for"))
    }

    /// Drives the link until it is `done`, a message has arrived, or it is time.
    fn wait(
        &mut self,
        action: &'static str,
        due: Instant,
        until: Option<Instant>,
        done: impl Fn(&Self) -> bool,
    ) -> Result<(), Error> {
        let mut is_time = false;
        while !self.stopper.is_stopped() {
            let now = Instant::now();
            self.poll(now)?;
            if self.arrived.is_some() || done(self) || is_time {
                return Ok(());
            }
            is_time = until.is_some_and(|until| now >= until);
            let wake_at = [self.deadline(action, due, now)?, self.line.link.wake_at(), until];
            let wake_at = wake_at.into_iter().flatten().min();
            self.poller.wait(wake_at, &mut self.line.link)?;
        }
        Err(Error::Stopped)
    }

    /// When to look again at a wait for what was `due`, or an error if it has been too long.
    fn deadline(
        &mut self,
        action: &'static str,
        due: Instant,
        now: Instant,
    ) -> Result<Option<Instant>, Error> {
        let (peer, waited) = (self.line.link.peer(), now - due);
        // While there is no connection the link keeps the deadline, and knows the cause.
        if let Some(outage) = self.line.link.outage() {
            if waited >= self.next_notice {
                let patience = self.patience;
                tracing::info!(
                    "waiting for {peer}, {waited:.0?} of {patience:.0?} (--reconnect_timeout): {outage}; is `outrigger bench serve` running there?"
                );
                self.next_notice = waited * 2;
            }
            return Ok(due.checked_add(self.next_notice));
        }
        if waited >= self.patience {
            return Err(transport::Error::TimedOut { peer: peer.to_owned(), action, waited }.into());
        }
        Ok(due.checked_add(self.patience))
    }

    fn poll(&mut self, now: Instant) -> Result<(), Error> {
        while self.arrived.is_none()
            && let Some(news) = self.line.poll(now)?
        {
            let peer = || self.line.link.peer().to_owned();
            self.arrived = match news {
                News::Connected { .. } => None,
                News::Lost(cause) => return Err(Error::Lost { peer: peer(), cause }),
                News::Reply(_, body) if body.len() != self.body.len() => {
                    return Err(self.misbehaved("sent a message of the wrong size"));
                }
                News::Reply(reply, _) => Some(Arrival::Reply(reply)),
                News::Answer(answer) => match *answer {
                    Answer::Failed(problem) => return Err(Error::Remote { peer: peer(), problem }),
                    _ => Some(Arrival::Answer(answer)),
                },
            };
        }
        Ok(())
    }
}
