//! The dialling side, with calls that wait.

use std::mem;
use std::time::{Duration, Instant};

use mio::Token;

use super::{DEFAULT_MAX_BODY, assemble, buffers_for};
use crate::{Address, Error, Event, Link, Message, Options, Poller, Pool};

/// A connection to one server, whose calls wait until they are done.
///
/// When the connection breaks, one call returns [`Error::Lost`], and the next dials again. A server
/// may take up to [`Options::reconnect_timeout`] to appear, to take a message or to answer.
#[derive(Debug)]
pub struct Client {
    link: Link,
    poller: Poller,
    pool: Pool,
    timeout: Duration,
    max_body: u64,
    incoming: Incoming,
    /// A complete message that `receive` has not returned yet. A `send` can finish the message that
    /// a timed-out `receive` began.
    received: Option<Message>,
}

/// How much of the server's next message a [`Client`] has received.
#[derive(Debug)]
enum Incoming {
    Nothing,
    /// The head has arrived. The body is left in the connection until `receive` is called.
    Announced {
        head: Vec<u8>,
        body_len: u64,
    },
    /// The body is being received.
    Arriving {
        head: Vec<u8>,
    },
}

impl Client {
    /// Dials until the handshake is done.
    pub fn connect(address: &Address, options: &Options) -> Result<Self, Error> {
        let poller = Poller::with_spin(options.spin)?;
        let mut options = options.clone();
        // A blocking server sends no heartbeats while it computes.
        options.silence_timeout = options.reconnect_timeout.max(options.silence_timeout);
        let link = Link::new(
            address.to_string(),
            address.clone(),
            &options,
            &poller,
            Token(0),
            Instant::now(),
        );
        let mut client = Self {
            link,
            poller,
            pool: Pool::new(),
            timeout: options.reconnect_timeout,
            max_body: DEFAULT_MAX_BODY,
            incoming: Incoming::Nothing,
            received: None,
        };
        client.wait_until("answer", |client| client.link.has_room())?;
        Ok(client)
    }

    /// The pool that received bodies come from. Take buffers to send from it too.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Sets the longest body that is accepted. A longer one ends the connection.
    pub fn set_max_body(&mut self, bytes: u64) {
        self.max_body = bytes;
    }

    /// Sends a message, and returns once it has left the queue.
    pub fn send(&mut self, message: Message) -> Result<(), Error> {
        if !self.link.has_room() {
            self.wait_until("take a message", |client| client.link.has_room())?;
        }
        self.link.send(message).expect("there is room");
        self.wait_until("take a message", |client| client.link.is_flushed())
    }

    /// Waits for the next message.
    pub fn receive(&mut self) -> Result<Message, Error> {
        loop {
            self.wait_until("answer", |client| {
                client.received.is_some() || matches!(client.incoming, Incoming::Announced { .. })
            })?;
            if let Some(message) = self.received.take() {
                return Ok(message);
            }
            if let Incoming::Announced { head, body_len } =
                mem::replace(&mut self.incoming, Incoming::Nothing)
            {
                match buffers_for(&self.pool, body_len, self.max_body) {
                    Ok(buffers) => {
                        self.link.land(buffers);
                        self.incoming = Incoming::Arriving { head };
                    }
                    Err(cause) => self.link.reconnect(cause, Instant::now()),
                }
            }
        }
    }

    /// Drives the link until `done`. `action` says in a timeout's error what the server did not do.
    fn wait_until(
        &mut self,
        action: &'static str,
        done: impl Fn(&Self) -> bool,
    ) -> Result<(), Error> {
        let start = Instant::now();
        let mut now = start;
        while !done(self) {
            if self.poll(now)? || done(self) {
                continue;
            }
            // While there is no connection, the link enforces the timeout, and knows the cause.
            let is_connected = self.link.outage().is_none();
            let deadline = if is_connected { start.checked_add(self.timeout) } else { None };
            if deadline.is_some_and(|deadline| now >= deadline) {
                let peer = self.link.peer().to_owned();
                return Err(Error::TimedOut { peer, action, waited: now - start });
            }
            let until = [self.link.wake_at(), deadline].into_iter().flatten().min();
            self.poller.wait(until, &mut self.link)?;
            now = Instant::now();
        }
        Ok(())
    }

    /// Handles one event, and says whether there was one.
    fn poll(&mut self, now: Instant) -> Result<bool, Error> {
        let Some(event) = self.link.poll(now)? else { return Ok(false) };
        self.incoming = match (event, mem::replace(&mut self.incoming, Incoming::Nothing)) {
            (Event::Lost { cause, .. }, _) => {
                return Err(Error::Lost { peer: self.link.peer().to_owned(), cause });
            }
            (Event::Head { head, body_len }, _) => Incoming::Announced { head, body_len },
            (Event::Body(buffers), Incoming::Arriving { head }) => {
                self.received = Some(assemble(head, buffers));
                Incoming::Nothing
            }
            (_, unchanged) => unchanged,
        };
        Ok(true)
    }
}
