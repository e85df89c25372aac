//! The measuring end of one connection, with calls that wait. A round trip crosses no thread.

use std::time::{Duration, Instant};

use mio::Token;
use outrigger_transport::{self as transport, Address, Buf, Event, Link, Options, Poller, Pool};

use crate::protocol::{Reply, Request};
use crate::{Error, Stopper};

/// While the server is away, a line says so after this long, and then ever more rarely.
const FIRST_NOTICE: Duration = Duration::from_secs(1);

/// A connection to a [`Server`](crate::Server). After an error, make a new one.
pub struct Client {
    link: Link,
    poller: Poller,
    stopper: Stopper,
    pool: Pool,
    /// How long a server that sends heartbeats may keep us waiting.
    patience: Duration,
    next_notice: Duration,
    /// The server's limit, once it has said so.
    max_size: Option<u64>,
    /// The length of the body that the next reply must have. `None` while none is due.
    expected_len: Option<usize>,
    /// The reply whose body is arriving.
    arriving: Option<Reply>,
}

impl Client {
    /// A client that dials at its first measurement, for up to [`Options::reconnect_timeout`].
    pub fn new(address: Address, options: &Options) -> Result<Self, Error> {
        let poller = Poller::with_spin(options.spin)?;
        let peer = format!("the bench server at {address}");
        Ok(Self {
            link: Link::new(peer, address, options, &poller, Token(0), Instant::now()),
            stopper: Stopper::new(&poller),
            poller,
            pool: Pool::new(),
            patience: options.reconnect_timeout.max(options.silence_timeout),
            next_notice: FIRST_NOTICE,
            max_size: None,
            expected_len: None,
            arriving: None,
        })
    }

    /// Makes the running measurement, and any later one, return [`Error::Stopped`].
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// Connects, and makes a body of a size that the server takes.
    pub(crate) fn prepare(&mut self, size: u64) -> Result<Buf, Error> {
        let max_size = match self.max_size {
            Some(max_size) => max_size,
            None => match self.receive(0)? {
                Reply::Welcome { max_size } => *self.max_size.insert(max_size),
                _ => return Err(self.misbehaved("sent no welcome")),
            },
        };
        let Some(len) = usize::try_from(size).ok().filter(|_| size <= max_size) else {
            return Err(Error::TooLarge { peer: self.link.peer().to_owned(), size, max_size });
        };
        // Pages that were never written all map to one page of zeros, which never leaves the cache.
        let mut body = self.pool.take(len)?;
        body.iter_mut().enumerate().for_each(|(index, byte)| *byte = (index % 251) as u8);
        Ok(body.freeze())
    }

    /// Sends `body`, and waits until all of it is back and has passed its checksums.
    pub(crate) fn echo(&mut self, body: &Buf) -> Result<(), Error> {
        self.send(Request::Echo, vec![body.clone()])?;
        match self.receive(body.len())? {
            Reply::Echo => Ok(()),
            _ => Err(self.misbehaved("did not echo a message")),
        }
    }

    /// Queues `body` for the server to count, waiting only for room.
    pub(crate) fn sink(&mut self, body: &Buf) -> Result<(), Error> {
        self.send(Request::Sink, vec![body.clone()])
    }

    /// Waits until the server confirms that it has counted `sent` bytes since the last time.
    pub(crate) fn confirm(&mut self, sent: u64) -> Result<(), Error> {
        self.send(Request::Tally, Vec::new())?;
        match self.receive(0)? {
            Reply::Tally { bytes } if bytes == sent => Ok(()),
            Reply::Tally { bytes } => {
                Err(self.misbehaved(format!("counted {bytes} bytes of the {sent} that were sent")))
            }
            _ => Err(self.misbehaved("sent no tally")),
        }
    }

    fn send(&mut self, request: Request, body: Vec<Buf>) -> Result<(), Error> {
        if !self.link.has_room() {
            self.wait_for("take a message", |client, _| client.link.has_room().then_some(()))?;
        }
        self.link.send(request.message(body)).expect("there is room");
        Ok(())
    }

    fn receive(&mut self, body_len: usize) -> Result<Reply, Error> {
        self.expected_len = Some(body_len);
        self.wait_for("answer", |_, reply| reply)
    }

    /// Drives the link until `done` gives a value. It is shown the reply, if one has just come.
    fn wait_for<T>(
        &mut self,
        action: &'static str,
        done: impl Fn(&Self, Option<Reply>) -> Option<T>,
    ) -> Result<T, Error> {
        let start = Instant::now();
        let mut now = start;
        while !self.stopper.is_stopped() {
            let reply = self.poll(now)?;
            if let Some(value) = done(self, reply) {
                return Ok(value);
            }
            let deadline = self.deadline(action, start, now)?;
            let until = self.link.wake_at().into_iter().chain(deadline).min();
            self.poller.wait(until, |_, readiness| self.link.notify(readiness))?;
            now = Instant::now();
        }
        Err(Error::Stopped)
    }

    /// When to look again at a wait that began at `start`, or an error if it has been too long.
    fn deadline(
        &mut self,
        action: &'static str,
        start: Instant,
        now: Instant,
    ) -> Result<Option<Instant>, Error> {
        let (peer, waited) = (self.link.peer(), now - start);
        // While there is no connection the link keeps the deadline, and knows the cause.
        if let Some(outage) = self.link.outage() {
            if waited >= self.next_notice {
                tracing::info!("waiting for {peer}, {waited:.0?} so far: {outage}");
                self.next_notice = waited * 2;
            }
            return Ok(start.checked_add(self.next_notice));
        }
        if waited >= self.patience {
            return Err(transport::Error::TimedOut { peer: peer.to_owned(), action, waited }.into());
        }
        Ok(start.checked_add(self.patience))
    }

    /// Handles events until a reply is complete, or there are none.
    fn poll(&mut self, now: Instant) -> Result<Option<Reply>, Error> {
        while let Some(event) = self.link.poll(now)? {
            match event {
                Event::Connected { .. } => {}
                Event::Head { head, body_len } => {
                    let len = self.expected_len.take().filter(|&len| len as u64 == body_len);
                    let Some((reply, len)) = Reply::decode(&head).zip(len) else {
                        return Err(self.misbehaved("sent a message that was not asked for"));
                    };
                    self.arriving = Some(reply);
                    self.link.land(vec![self.pool.take(len)?]);
                }
                Event::Body(_) => return Ok(self.arriving.take()),
                Event::Lost { cause, .. } => {
                    return Err(Error::Lost { peer: self.link.peer().to_owned(), cause });
                }
            }
        }
        Ok(None)
    }

    fn misbehaved(&self, problem: impl Into<String>) -> Error {
        Error::Protocol { peer: self.link.peer().to_owned(), problem: problem.into() }
    }
}
