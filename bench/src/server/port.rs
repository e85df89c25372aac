//! One port of a bench server. It echoes, counts, checks and streams messages for any number of
//! clients, on one thread.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Display;
use std::mem;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use outrigger_transport::{
    Buf, BufMut, ConnectionId, Disconnect, Event, Options, Poller, Pool, Server,
};

use super::workers::Workers;
use crate::machine::{ResourceUsage, cpu_seconds};
use crate::protocol::{
    ControlReply, ControlRequest, MAX_DURATION, MAX_JSON, Reply, Request, ServerStatus, Welcome,
    filler, json, segment_counts,
};
use crate::settings::MAX_SIZE;
use crate::{Error, Stopper, payload};

/// The number of clients whose counts of damaged frames are kept for their next connection.
const REMEMBERED_CLIENTS: usize = 1024;
/// How long a reading of the process's resource usage is reused.
const USAGE_PERIOD: Duration = Duration::from_secs(1);

/// The event loop of one listening port, with the state of all its clients.
pub struct PortServer {
    server: Server,
    poller: Poller,
    pool: Pool,
    welcome: Welcome,
    sessions: BTreeMap<ConnectionId, ClientSession>,
    streams: BTreeMap<ConnectionId, OutgoingStream>,
    /// Pairs of a client's incarnation and its count of damaged frames, least recently updated
    /// first.
    damaged_frames: VecDeque<(u64, u64)>,
    /// The last reading of the process's resource usage, and when it was taken.
    usage: Option<(ResourceUsage, Instant)>,
    workers: Workers,
}

/// What a port keeps for one connected client.
struct ClientSession {
    address: SocketAddr,
    incarnation: u64,
    /// The request whose body is arriving.
    request: Request,
    /// The messages and the bytes of [`Request::Sink`] since the last status.
    sink_totals: (u64, u64),
    /// The buffer of the last `Sink` body, which the next body of the same size reuses.
    sink: Vec<BufMut>,
    /// The payload for streams. It is kept from the warm-up, so that filling it is not timed.
    stream_body: Buf,
}

/// A stream of messages that the port is sending to one client.
struct OutgoingStream {
    body: Buf,
    until: Instant,
    /// The messages queued so far.
    messages: u64,
}

impl PortServer {
    pub fn new(server: Server, poller: Poller, welcome: Welcome, options: &Options) -> Self {
        Self {
            workers: Workers::new(options, welcome.max_size, poller.waker()),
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
            self.workers.expire_soaks(now);
            while let Some((id, reply)) = self.workers.poll_reply() {
                self.send_control(id, &reply);
            }
            let until = Some(self.server.wake_at(now));
            self.poller.wait(until, &mut self.server)?;
        }
        Ok(())
    }

    fn handle(&mut self, id: ConnectionId, event: Event, now: Instant) {
        match event {
            Event::Connected { incarnation } => self.handle_connected(id, incarnation),
            Event::Head { head, body_len } => self.handle_head(id, &head, body_len),
            Event::Body(buffers) => self.handle_body(id, buffers, now),
            Event::Lost { cause, .. } => self.handle_lost(id, cause),
            _ => {}
        }
    }

    fn handle_connected(&mut self, id: ConnectionId, incarnation: u64) {
        let Some(address) = self.server.peer_address(id) else { return };
        tracing::info!("{address} connected");
        let session = ClientSession {
            address,
            incarnation,
            request: Request::Control,
            sink_totals: (0, 0),
            sink: Vec::new(),
            stream_body: Buf::default(),
        };
        self.sessions.insert(id, session);
        self.send_control(id, &ControlReply::Welcome(self.welcome.clone()));
    }

    /// Checks a request's head, and gives the transport a buffer for the body.
    fn handle_head(&mut self, id: ConnectionId, head: &[u8], size: u64) {
        let Some(session) = self.sessions.get_mut(&id) else { return };
        let Some(request) = Request::decode(head) else {
            self.drop_client(id, "an unknown request; run one release on both ends");
            return;
        };
        session.request = request;
        let max_size = if request == Request::Control { MAX_JSON } else { self.welcome.max_size };
        if size > max_size {
            self.drop_client(id, format_args!("{size} bytes is over {MAX_SIZE} {max_size}"));
            return;
        }
        let sink = mem::take(&mut session.sink);
        if sink.first().is_some_and(|buffer| buffer.len() as u64 == size) {
            self.server.land(id, sink);
            return;
        }
        // Free the old buffer before a new one is taken.
        drop(sink);
        match self.pool.take(size as usize) {
            Ok(buffer) => self.server.land(id, vec![buffer]),
            Err(error) => self.drop_client(id, error),
        }
    }

    fn handle_body(&mut self, id: ConnectionId, mut buffers: Vec<BufMut>, now: Instant) {
        let Some(session) = self.sessions.get_mut(&id) else { return };
        let mut body = || buffers.pop().unwrap_or_default().freeze();
        match session.request {
            Request::Echo => self.reply(id, Reply::Echo, body()),
            Request::Sink => {
                let bytes = buffers.first().map_or(0, |buffer| buffer.len() as u64);
                let (total_messages, total_bytes) = &mut session.sink_totals;
                *total_messages += 1;
                *total_bytes += bytes;
                session.sink = buffers;
            }
            Request::Check(number) => {
                let body = body();
                let was_right = payload::is_right(&body, session.incarnation, number);
                self.reply(id, Reply::Checked { number, was_right }, body);
            }
            Request::Control => match serde_json::from_slice(&body()) {
                Ok(request) => match self.handle_control(id, request, now) {
                    Ok(None) => {}
                    Ok(Some(reply)) => self.send_control(id, &reply),
                    Err(error) => self.send_control(id, &ControlReply::Failed(error.to_string())),
                },
                Err(_) => self.drop_client(id, "an unknown question; run one release on both ends"),
            },
        }
    }

    /// Carries out a control request, and returns the reply, or `None` if the reply comes later.
    fn handle_control(
        &mut self,
        id: ConnectionId,
        request: ControlRequest,
        now: Instant,
    ) -> Result<Option<ControlReply>, Error> {
        let Some(session) = self.sessions.get_mut(&id) else { return Ok(None) };
        match request {
            ControlRequest::Status => {
                self.usage.take_if(|(_, read_at)| now - *read_at >= USAGE_PERIOD);
                let mut damage = self.damaged_frames.iter();
                let damage = damage.find(|(client, _)| *client == session.incarnation);
                Ok(Some(ControlReply::Status(ServerStatus {
                    sink_totals: mem::take(&mut session.sink_totals),
                    damaged_frames: damage.map_or(0, |(_, count)| *count),
                    segments: self.server.segments(id).map(segment_counts),
                    cpu_seconds: cpu_seconds(),
                    usage: self.usage.get_or_insert_with(|| (ResourceUsage::now(), now)).0,
                })))
            }
            ControlRequest::Stream { size, duration } => {
                self.workers.check_size(size)?;
                if session.stream_body.len() as u64 != size {
                    session.stream_body = filler(size, &self.pool)?;
                }
                let (body, until) = (session.stream_body.clone(), now + duration.min(MAX_DURATION));
                self.streams.insert(id, OutgoingStream { body, until, messages: 0 });
                Ok(None)
            }
            ControlRequest::Burst(burst) => {
                self.workers.start_burst(id, burst)?;
                Ok(None)
            }
            ControlRequest::Soak(request) => {
                let samples = self.workers.sample_soak(request, now)?;
                Ok(Some(ControlReply::Samples(samples)))
            }
        }
    }

    /// Fills the send queue of every stream, and ends the streams whose time is up.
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
            self.send_control(id, &ControlReply::Streamed { messages });
        }
    }

    fn send_control(&mut self, id: ConnectionId, reply: &ControlReply) {
        match json(reply, &self.pool) {
            Ok(body) => self.reply(id, Reply::Control, body),
            Err(error) => self.drop_client(id, error),
        }
    }

    fn reply(&mut self, id: ConnectionId, reply: Reply, body: Buf) {
        // The transport reads no request from a client whose queue is full, so one reply fits.
        if let Err(full) = self.server.send(id, reply.message(body)) {
            self.drop_client(id, full);
        }
    }

    fn handle_lost(&mut self, id: ConnectionId, cause: Disconnect) {
        let Some(ClientSession { address, incarnation, .. }) = self.remove_session(id) else {
            return;
        };
        if let Disconnect::Damaged(_) = cause {
            self.count_damaged_frame(incarnation);
        }
        match cause {
            Disconnect::Closed => tracing::info!("{address} left"),
            cause => tracing::warn!("lost {address}: {cause}"),
        }
    }

    /// Adds one to a client's count of damaged frames, and forgets the oldest client if the list is
    /// full.
    fn count_damaged_frame(&mut self, incarnation: u64) {
        let known = self.damaged_frames.iter().position(|(client, _)| *client == incarnation);
        let earlier = known.and_then(|index| self.damaged_frames.remove(index));
        let count = earlier.map_or(1, |(_, count)| count + 1);
        self.damaged_frames.push_back((incarnation, count));
        if self.damaged_frames.len() > REMEMBERED_CLIENTS {
            self.damaged_frames.pop_front();
        }
    }

    fn drop_client(&mut self, id: ConnectionId, reason: impl Display) {
        if let Some(session) = self.remove_session(id) {
            tracing::warn!("dropped {}: {reason}", session.address);
        }
        self.server.close(id);
    }

    fn remove_session(&mut self, id: ConnectionId) -> Option<ClientSession> {
        self.streams.remove(&id);
        self.workers.remove_client(id);
        self.sessions.remove(&id)
    }
}
