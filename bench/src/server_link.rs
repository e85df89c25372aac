//! A link to a bench server that receives and decodes the server's replies. It never blocks.

use std::time::Instant;

use mio::Token;
use outrigger_transport::{Address, BufMut, Disconnect, Error, Event, Link, Options, Poller, Pool};

use crate::protocol::{ControlReply, ControlRequest, MAX_JSON, Reply, Request, json};

/// A transport [`Link`] to one bench server, with the decoding of the bench protocol on top.
pub struct ServerLink {
    pub link: Link,
    pub pool: Pool,
    /// The largest data reply to accept. A larger one ends the connection.
    pub max_size: u64,
    /// The decoded head of the reply whose body is arriving.
    arriving: Option<Reply>,
}

/// What [`ServerLink::poll`] reports.
pub enum ServerEvent {
    Connected {
        incarnation: u64,
    },
    /// A reply that carries test data, with its body.
    Data(Reply, BufMut),
    Control(Box<ControlReply>),
    Lost(Disconnect),
}

impl ServerLink {
    /// Starts to dial `address`. `index` is the link's token in `poller`.
    pub fn new(
        address: &Address,
        options: &Options,
        poller: &Poller,
        index: usize,
        pool: Pool,
    ) -> Self {
        let peer = format!("the bench server at {address}");
        let link = Link::new(peer, address.clone(), options, poller, Token(index), Instant::now());
        Self { link, pool, max_size: 0, arriving: None }
    }

    /// Queues `request`. Returns `false` if there is no connection, or no room in its queue.
    pub fn send_control(&mut self, request: &ControlRequest) -> Result<bool, Error> {
        let message = Request::Control.message(json(request, &self.pool)?);
        Ok(self.link.send(message).is_ok())
    }

    /// Drives the link as [`Link::poll`] does. A reply that does not decode ends the connection.
    pub fn poll(&mut self, now: Instant) -> Result<Option<ServerEvent>, Error> {
        while let Some(event) = self.link.poll(now)? {
            match event {
                Event::Connected { incarnation } => {
                    return Ok(Some(ServerEvent::Connected { incarnation }));
                }
                Event::Lost { cause, .. } => return Ok(Some(ServerEvent::Lost(cause))),
                Event::Head { head, body_len } => {
                    let limit =
                        |reply| if reply == Reply::Control { MAX_JSON } else { self.max_size };
                    self.arriving = Reply::decode(&head).filter(|&reply| body_len <= limit(reply));
                    match self.arriving {
                        Some(_) => self.link.land(vec![self.pool.take(body_len as usize)?]),
                        None => self.reject(now),
                    }
                }
                Event::Body(mut buffers) => {
                    let body = buffers.pop().unwrap_or_default();
                    match self.arriving {
                        Some(Reply::Control) | None => match serde_json::from_slice(&body) {
                            Ok(reply) => return Ok(Some(ServerEvent::Control(reply))),
                            Err(_) => self.reject(now),
                        },
                        Some(reply) => return Ok(Some(ServerEvent::Data(reply, body))),
                    }
                }
                _ => {}
            }
        }
        Ok(None)
    }

    /// Ends the connection because the server sent a reply that was not requested.
    pub fn reject(&mut self, now: Instant) {
        let problem = "an unexpected reply; run one release on both ends";
        self.link.reconnect(Disconnect::Protocol(problem.into()), now);
    }
}
