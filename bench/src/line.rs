//! A link to a bench server, with its replies landed and decoded. It never blocks.

use std::time::Instant;

use mio::Token;
use outrigger_transport::{Address, BufMut, Disconnect, Error, Event, Link, Options, Poller, Pool};

use crate::protocol::{Answer, Ask, MAX_JSON, Reply, Request, json};

pub struct Line {
    pub link: Link,
    pub pool: Pool,
    /// A longer body ends the connection, unless it is an answer.
    pub max_size: u64,
    arriving: Option<Reply>,
}

pub enum News {
    Connected { incarnation: u64 },
    Reply(Reply, BufMut),
    Answer(Box<Answer>),
    Lost(Disconnect),
}

impl Line {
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

    /// Says whether there was a connection, and room on it.
    pub fn ask(&mut self, ask: &Ask) -> Result<bool, Error> {
        Ok(self.link.send(Request::Ask.message(json(ask, &self.pool)?)).is_ok())
    }

    /// As [`Link::poll`]. A reply that makes no sense loses the connection.
    pub fn poll(&mut self, now: Instant) -> Result<Option<News>, Error> {
        while let Some(event) = self.link.poll(now)? {
            match event {
                Event::Connected { incarnation } => {
                    return Ok(Some(News::Connected { incarnation }));
                }
                Event::Lost { cause, .. } => return Ok(Some(News::Lost(cause))),
                Event::Head { head, body_len } => {
                    let limit =
                        |reply| if reply == Reply::Answer { MAX_JSON } else { self.max_size };
                    self.arriving = Reply::decode(&head).filter(|&reply| body_len <= limit(reply));
                    match self.arriving {
                        Some(_) => self.link.land(vec![self.pool.take(body_len as usize)?]),
                        None => self.reject(now),
                    }
                }
                Event::Body(mut buffers) => {
                    match (self.arriving, buffers.pop().unwrap_or_default()) {
                        (Some(Reply::Answer) | None, body) => match serde_json::from_slice(&body) {
                            Ok(answer) => return Ok(Some(News::Answer(answer))),
                            Err(_) => self.reject(now),
                        },
                        (Some(reply), body) => return Ok(Some(News::Reply(reply, body))),
                    }
                }
                _ => {}
            }
        }
        Ok(None)
    }

    /// Ends the connection for a reply that was not asked for.
    pub fn reject(&mut self, now: Instant) {
        let problem = "an unexpected reply; run one release on both ends";
        self.link.reconnect(Disconnect::Protocol(problem.into()), now);
    }
}
