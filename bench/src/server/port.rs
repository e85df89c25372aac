//! Echoes, counts, checks and streams for any number of clients, on one thread.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Display;
use std::mem;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use outrigger_transport::{
    Buf, BufMut, ConnectionId, Disconnect, Event, Options, Poller, Pool, Server,
};

use super::deputy::Deputies;
use crate::machine::{Usage, cpu_seconds};
use crate::protocol::{
    Answer, Ask, LONGEST, MAX_JSON, Reply, Request, Status, Welcome, filler, json, segment_counts,
};
use crate::{Error, Stopper, content};

/// The clients whose damaged frames are remembered for their next connection.
const REMEMBERED_CLIENTS: usize = 1024;
const USAGE_PERIOD: Duration = Duration::from_secs(1);

pub struct Port {
    server: Server,
    poller: Poller,
    pool: Pool,
    welcome: Welcome,
    sessions: BTreeMap<ConnectionId, Session>,
    streams: BTreeMap<ConnectionId, Stream>,
    /// By incarnation, the least recent first.
    damaged_frames: VecDeque<(u64, u64)>,
    usage: Option<(Usage, Instant)>,
    deputies: Deputies,
}

struct Session {
    address: SocketAddr,
    incarnation: u64,
    /// The request whose body is arriving.
    request: Request,
    sunk: (u64, u64),
    /// Where the last body that was only counted landed. The next of its size does too.
    sink: Vec<BufMut>,
    /// Kept from the warm-up, so that filling it is not timed.
    stream_body: Buf,
}

struct Stream {
    body: Buf,
    until: Instant,
    messages: u64,
}

impl Port {
    pub fn new(server: Server, poller: Poller, welcome: Welcome, options: &Options) -> Self {
        Self {
            deputies: Deputies::new(options, welcome.max_size, poller.waker()),
            server,
            poller,
            pool: Pool::new(),
            welcome,
            sessions: BTreeMap::new(),
            streams: BTreeMap::new(),
            damaged_frames: VecDeque::new(),
            usage: None,
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    pub fn run(mut self, stopper: &Stopper) -> Result<(), Error> {
        while !stopper.is_stopped() {
            let now = Instant::now();
            while let Some((id, event)) = self.server.poll(now) {
                self.handle(id, event, now);
            }
            self.feed_streams(now);
            while let Some((id, answer)) = self.deputies.poll(now) {
                self.answer(id, &answer);
            }
            let until = Some(self.server.wake_at(now));
            self.poller.wait(until, &mut self.server)?;
        }
        Ok(())
    }

    fn handle(&mut self, id: ConnectionId, event: Event, now: Instant) {
        match event {
            Event::Connected { incarnation } => self.welcome(id, incarnation),
            Event::Head { head, body_len } => self.land(id, &head, body_len),
            Event::Body(buffers) => self.serve(id, buffers, now),
            Event::Lost { cause, .. } => self.lose(id, cause),
            _ => {}
        }
    }

    fn welcome(&mut self, id: ConnectionId, incarnation: u64) {
        let Some(address) = self.server.peer_address(id) else { return };
        tracing::info!("{address} connected");
        let (request, sunk, stream_body) = (Request::Ask, (0, 0), Buf::default());
        self.sessions.insert(
            id,
            Session { address, incarnation, request, sunk, sink: Vec::new(), stream_body },
        );
        self.answer(id, &Answer::Welcome(self.welcome.clone()));
    }

    fn land(&mut self, id: ConnectionId, head: &[u8], size: u64) {
        let Some(session) = self.sessions.get_mut(&id) else { return };
        let Some(request) = Request::decode(head) else {
            return self.drop_client(id, "an unknown request; run one release on both ends");
        };
        session.request = request;
        let max_size = if request == Request::Ask { MAX_JSON } else { self.welcome.max_size };
        if size > max_size {
            return self
                .drop_client(id, format_args!("{size} bytes is over --max_size {max_size}"));
        }
        let sink = mem::take(&mut session.sink);
        if sink.first().is_some_and(|buffer| buffer.len() as u64 == size) {
            return self.server.land(id, sink);
        }
        drop(sink);
        match self.pool.take(size as usize) {
            Ok(buffer) => self.server.land(id, vec![buffer]),
            Err(error) => self.drop_client(id, error),
        }
    }

    fn serve(&mut self, id: ConnectionId, mut buffers: Vec<BufMut>, now: Instant) {
        let Some(session) = self.sessions.get_mut(&id) else { return };
        let mut body = || buffers.pop().unwrap_or_default().freeze();
        match session.request {
            Request::Echo => self.reply(id, Reply::Echo, body()),
            Request::Sink => {
                let bytes = buffers.first().map_or(0, |buffer| buffer.len() as u64);
                (session.sunk, session.sink) =
                    ((session.sunk.0 + 1, session.sunk.1 + bytes), buffers);
            }
            Request::Check(number) => {
                let body = body();
                let was_right = content::is_right(&body, session.incarnation, number);
                self.reply(id, Reply::Checked { number, was_right }, body);
            }
            Request::Ask => match serde_json::from_slice(&body()) {
                Ok(ask) => match self.consider(id, ask, now) {
                    Ok(None) => {}
                    Ok(Some(answer)) => self.answer(id, &answer),
                    Err(error) => self.answer(id, &Answer::Failed(error.to_string())),
                },
                Err(_) => self.drop_client(id, "an unknown question; run one release on both ends"),
            },
        }
    }

    /// Gives `None` if the answer comes later.
    fn consider(
        &mut self,
        id: ConnectionId,
        ask: Ask,
        now: Instant,
    ) -> Result<Option<Answer>, Error> {
        let Some(session) = self.sessions.get_mut(&id) else { return Ok(None) };
        match ask {
            Ask::Status => {
                self.usage.take_if(|(_, read_at)| now - *read_at >= USAGE_PERIOD);
                let mut damage = self.damaged_frames.iter();
                let damage = damage.find(|(client, _)| *client == session.incarnation);
                Ok(Some(Answer::Status(Status {
                    sunk: mem::take(&mut session.sunk),
                    damaged_frames: damage.map_or(0, |(_, count)| *count),
                    segments: self.server.segments(id).map(segment_counts),
                    cpu_seconds: cpu_seconds(),
                    usage: self.usage.get_or_insert_with(|| (Usage::now(), now)).0,
                })))
            }
            Ask::Stream { size, duration } => {
                self.deputies.check_size(size)?;
                if session.stream_body.len() as u64 != size {
                    session.stream_body = filler(size, &self.pool)?;
                }
                let (body, until) = (session.stream_body.clone(), now + duration.min(LONGEST));
                self.streams.insert(id, Stream { body, until, messages: 0 });
                Ok(None)
            }
            Ask::Burst(burst) => self.deputies.burst(id, burst).map(|()| None),
            Ask::Soak(order) => Ok(Some(Answer::Samples(self.deputies.soak(order, now)?))),
        }
    }

    fn feed_streams(&mut self, now: Instant) {
        let mut ended = Vec::new();
        for (&id, stream) in &mut self.streams {
            while self.server.has_room(id) {
                if now >= stream.until && stream.messages > 0 {
                    ended.push((id, stream.messages));
                    break;
                }
                let _ = self.server.send(id, Reply::Stream.message(stream.body.clone()));
                stream.messages += 1;
            }
        }
        for (id, messages) in ended {
            self.streams.remove(&id);
            self.answer(id, &Answer::Streamed { messages });
        }
    }

    fn answer(&mut self, id: ConnectionId, answer: &Answer) {
        match json(answer, &self.pool) {
            Ok(body) => self.reply(id, Reply::Answer, body),
            Err(error) => self.drop_client(id, error),
        }
    }

    fn reply(&mut self, id: ConnectionId, reply: Reply, body: Buf) {
        // The transport reads no request from a client whose queue is full, so one reply fits.
        if let Err(full) = self.server.send(id, reply.message(body)) {
            self.drop_client(id, full);
        }
    }

    fn lose(&mut self, id: ConnectionId, cause: Disconnect) {
        let Some(Session { address, incarnation, .. }) = self.forget(id) else { return };
        if let Disconnect::Damaged(_) = cause {
            let known = self.damaged_frames.iter().position(|(client, _)| *client == incarnation);
            let earlier = known.and_then(|index| self.damaged_frames.remove(index));
            self.damaged_frames.push_back((incarnation, earlier.map_or(1, |(_, count)| count + 1)));
            self.damaged_frames
                .drain(..self.damaged_frames.len().saturating_sub(REMEMBERED_CLIENTS));
        }
        match cause {
            Disconnect::Closed => tracing::info!("{address} left"),
            cause => tracing::warn!("lost {address}: {cause}"),
        }
    }

    fn drop_client(&mut self, id: ConnectionId, reason: impl Display) {
        if let Some(session) = self.forget(id) {
            tracing::warn!("dropped {}: {reason}", session.address);
        }
        self.server.close(id);
    }

    fn forget(&mut self, id: ConnectionId) -> Option<Session> {
        self.streams.remove(&id);
        self.deputies.dismiss(id);
        self.sessions.remove(&id)
    }
}
