//! The listening side, with calls that wait.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::{DEFAULT_MAX_BODY, assemble, buffers_for};
use crate::{Address, ConnectionId, Error, Event, Full, Message, Options, Poller, Pool};

/// Serves any number of clients from one thread, with calls that wait. A client that is slow or
/// dead holds up no other client.
#[derive(Debug)]
pub struct Server {
    server: crate::Server,
    poller: Poller,
    pool: Pool,
    max_body: u64,
    /// The heads whose bodies are arriving.
    heads: HashMap<ConnectionId, Vec<u8>>,
}

impl Server {
    /// Listens on `address`. An address beyond loopback needs a token, or [`Options::insecure`].
    pub fn bind(address: &Address, options: &Options) -> Result<Self, Error> {
        let poller = Poller::with_spin(options.spin)?;
        let server = crate::Server::bind(address, options, &poller, Instant::now())?;
        Ok(Self {
            server,
            poller,
            pool: Pool::new(),
            max_body: DEFAULT_MAX_BODY,
            heads: HashMap::new(),
        })
    }

    /// The address on which the server listens, with the real port if 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    /// Where a client connects from, while its connection lasts.
    pub fn peer_address(&self, client: ConnectionId) -> Option<SocketAddr> {
        self.server.peer_address(client)
    }

    /// The pool that received bodies come from. Take buffers to send from it too.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Sets the longest body that is accepted. A longer one ends its connection.
    pub fn set_max_body(&mut self, bytes: u64) {
        self.max_body = bytes;
    }

    /// Queues a message, which leaves during the next `receive`. There is always room for one
    /// answer to the message that was just received. Before dropping the server, give the last
    /// answers time to leave in [`receive_within`](Self::receive_within).
    pub fn send(&mut self, client: ConnectionId, message: Message) -> Result<(), Full> {
        self.server.send(client, message)
    }

    /// Waits for a message from any client.
    pub fn receive(&mut self) -> Result<(ConnectionId, Message), Error> {
        loop {
            if let Some(received) = self.receive_within(Duration::from_secs(3600))? {
                return Ok(received);
            }
        }
    }

    /// Waits for a message from any client, for at most `timeout`.
    pub fn receive_within(
        &mut self,
        timeout: Duration,
    ) -> Result<Option<(ConnectionId, Message)>, Error> {
        let deadline = Instant::now().checked_add(timeout);
        loop {
            let now = Instant::now();
            while let Some((id, event)) = self.server.poll(now) {
                if let Some(message) = self.handle(id, event) {
                    return Ok(Some((id, message)));
                }
            }
            let wake_at = self.server.wake_at(now);
            let until = deadline.map_or(wake_at, |deadline| deadline.min(wake_at));
            self.poller.wait(Some(until), &mut self.server)?;
            if deadline.is_some_and(|deadline| now >= deadline) {
                return Ok(None);
            }
        }
    }

    fn handle(&mut self, id: ConnectionId, event: Event) -> Option<Message> {
        match event {
            Event::Connected { .. } => {}
            Event::Head { head, body_len } => {
                match buffers_for(&self.pool, body_len, self.max_body) {
                    Ok(buffers) => {
                        self.heads.insert(id, head);
                        self.server.land(id, buffers);
                    }
                    Err(cause) => {
                        tracing::warn!(peer = ?self.server.peer_address(id), "dropped a client: {cause}");
                        self.server.close(id);
                    }
                }
            }
            Event::Body(buffers) => {
                return self.heads.remove(&id).map(|head| assemble(head, buffers));
            }
            Event::Lost { .. } => {
                self.heads.remove(&id);
            }
        }
        None
    }
}
