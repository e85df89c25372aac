//! The far end: echoes or counts what any number of clients send, on one thread.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::mem;
use std::net::SocketAddr;
use std::time::Instant;

use outrigger_transport::{
    self as transport, Address, Buf, BufMut, ConnectionId, Disconnect, Event, Options, Poller, Pool,
};

use crate::protocol::{Reply, Request};
use crate::{Error, Stopper};

/// Serves [`Client`](crate::Client)s. Each holds about two of its messages in memory here.
pub struct Server {
    server: transport::Server,
    poller: Poller,
    stopper: Stopper,
    pool: Pool,
    max_size: u64,
    sessions: BTreeMap<ConnectionId, Session>,
}

struct Session {
    address: SocketAddr,
    /// The request whose body is arriving.
    request: Option<Request>,
    counted_bytes: u64,
}

impl Server {
    /// Listens on `address`. A client that sends a body over `max_size` bytes is dropped.
    pub fn bind(address: &Address, max_size: u64, options: &Options) -> Result<Self, Error> {
        let poller = Poller::with_spin(options.spin)?;
        let server = transport::Server::bind(address, options, &poller, Instant::now())?;
        let stopper = Stopper::new(&poller);
        Ok(Self { server, poller, stopper, pool: Pool::new(), max_size, sessions: BTreeMap::new() })
    }

    /// Where it listens, with the real port if 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    /// Makes [`run`](Self::run) return.
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// Serves until it is stopped.
    pub fn run(mut self) -> Result<(), Error> {
        while !self.stopper.is_stopped() {
            let now = Instant::now();
            while let Some((id, event)) = self.server.poll(now) {
                self.handle(id, event);
            }
            let until = Some(self.server.wake_at(now));
            self.poller.wait(until, |token, readiness| self.server.notify(token, readiness))?;
        }
        Ok(())
    }

    fn handle(&mut self, id: ConnectionId, event: Event) {
        match event {
            Event::Connected { .. } => self.welcome(id),
            Event::Head { head, body_len } => self.land(id, &head, body_len),
            Event::Body(body) => self.answer(id, body),
            Event::Lost { cause, .. } => match (self.sessions.remove(&id), cause) {
                (Some(session), Disconnect::Closed) => tracing::info!("{} left", session.address),
                (Some(session), cause) => tracing::warn!("lost {}: {cause}", session.address),
                (None, _) => {}
            },
        }
    }

    fn welcome(&mut self, id: ConnectionId) {
        let Some(address) = self.server.peer_address(id) else { return };
        tracing::info!("{address} connected");
        self.sessions.insert(id, Session { address, request: None, counted_bytes: 0 });
        self.reply(id, Reply::Welcome { max_size: self.max_size }, Vec::new());
    }

    fn land(&mut self, id: ConnectionId, head: &[u8], size: u64) {
        let Some(session) = self.sessions.get_mut(&id) else { return };
        session.request = Request::decode(head);
        if session.request.is_none() {
            return self.drop_client(id, "an unknown request; run one release on both ends");
        }
        let max_size = self.max_size;
        let Some(len) = usize::try_from(size).ok().filter(|_| size <= max_size) else {
            return self
                .drop_client(id, format_args!("{size} bytes is over --max_size {max_size}"));
        };
        match self.pool.take(len) {
            Ok(buffer) => self.server.land(id, vec![buffer]),
            Err(error) => self.drop_client(id, error),
        }
    }

    fn answer(&mut self, id: ConnectionId, body: Vec<BufMut>) {
        let Some(session) = self.sessions.get_mut(&id) else { return };
        match session.request.take() {
            Some(Request::Echo) => {
                self.reply(id, Reply::Echo, body.into_iter().map(BufMut::freeze).collect());
            }
            Some(Request::Sink) => {
                session.counted_bytes += body.iter().map(|buffer| buffer.len() as u64).sum::<u64>();
            }
            Some(Request::Tally) => {
                let bytes = mem::take(&mut session.counted_bytes);
                self.reply(id, Reply::Tally { bytes }, Vec::new());
            }
            None => {}
        }
    }

    fn reply(&mut self, id: ConnectionId, reply: Reply, body: Vec<Buf>) {
        // The transport reads no request from a client whose queue is full, so one answer fits.
        if let Err(full) = self.server.send(id, reply.message(body)) {
            self.drop_client(id, full);
        }
    }

    fn drop_client(&mut self, id: ConnectionId, reason: impl Display) {
        if let Some(session) = self.sessions.remove(&id) {
            tracing::warn!("dropped {}: {reason}", session.address);
        }
        self.server.close(id);
    }
}
