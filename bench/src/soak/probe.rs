//! Keeps numbered messages in flight on one link, and records what becomes of them. It never
//! blocks.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use outrigger_transport::{Disconnect, Error, Options, QUEUE_BYTES};

use super::recorder::SampleRecorder;
use crate::parallel::lock;
use crate::payload;
use crate::protocol::{
    ControlReply, ControlRequest, LinkEventKind, MAX_DURATION, Reply, Request, ServerStatus,
    Traffic, segment_counts,
};
use crate::server_link::{ServerEvent, ServerLink};
use crate::settings::{MAX_SIZE, SIZE};

/// The most messages in flight. Sending also stops while [`QUEUE_BYTES`] are in flight.
const MAX_IN_FLIGHT: usize = 8;
/// How often the probe asks the server for its counters.
const STATUS_PERIOD: Duration = Duration::from_millis(200);
/// How far a rate-limited sender that has fallen behind may catch up by sending faster.
const MAX_CATCH_UP: Duration = Duration::from_millis(10);
/// How long an ending probe waits for a connection.
const END_DIAL_TIMEOUT: Duration = Duration::from_secs(3);
/// The echo timeout allows for a link as slow as this many bytes a second.
const SLOWEST_RATE: u64 = 200_000;
/// The most that the echo timeout adds for the bytes in flight.
const MAX_TRANSFER_TIME: Duration = Duration::from_secs(45);

/// The dialling end of one soaked link. It sends checked messages, and verifies their echoes.
pub struct Probe {
    pub server: ServerLink,
    recorder: Arc<Mutex<SampleRecorder>>,
    traffic: Traffic,
    /// This probe's incarnation. The server learns it in the handshake, and both ends seed the
    /// payloads with it.
    incarnation: u64,
    silence_timeout: Duration,
    /// The number of the next message to send.
    next_number: u64,
    /// The earliest time of the next send that the bandwidth limit allows.
    next_send: Instant,
    connection: Option<Connection>,
    /// When the last connection was lost.
    lost_at: Option<Instant>,
    known_server: Option<KnownServer>,
    /// When the probe was told to finish.
    ending_since: Option<Instant>,
    is_paused: bool,
    started: Instant,
}

/// What a probe remembers of a server process from one connection to the next.
struct KnownServer {
    incarnation: u64,
    /// The damaged frames that this process has reported so far.
    damaged_frames: u64,
}

/// A probe's state for its current connection.
struct Connection {
    /// Each message's number, and when it was sent.
    in_flight: VecDeque<(u64, Instant)>,
    /// When the wait for the next echo began: at the last echo, or at a send with nothing in
    /// flight.
    waiting_since: Instant,
    /// Whether the current wait for an echo has been recorded as a stall.
    is_stalled: bool,
    has_welcome: bool,
    status: StatusPoll,
    /// Whether the server has sent its status since the last echo, so that the counts are complete.
    is_settled: bool,
    /// This end's TCP counters at the last status.
    local_segments: [u32; 3],
    /// The server's TCP counters at the last status.
    server_segments: [u32; 3],
}

/// Where a probe is in its periodic request for the server's status.
enum StatusPoll {
    /// The next request is to be sent at this time.
    Due(Instant),
    /// A request is pending. `after_all_echoes` says whether nothing was in flight when it was sent.
    Pending { after_all_echoes: bool },
}

impl Probe {
    pub fn new(
        mut server: ServerLink,
        recorder: Arc<Mutex<SampleRecorder>>,
        traffic: Traffic,
        options: &Options,
    ) -> Self {
        server.max_size = traffic.size;
        Self {
            server,
            recorder,
            traffic: Traffic { stall: traffic.stall.min(MAX_DURATION), ..traffic },
            incarnation: options.incarnation,
            silence_timeout: options.silence_timeout,
            next_number: 0,
            next_send: Instant::now(),
            connection: None,
            lost_at: None,
            known_server: None,
            ending_since: None,
            is_paused: false,
            started: Instant::now(),
        }
    }

    /// Does the work that is due. Returns when to call again, or `None` once the probe is done.
    pub fn poll(&mut self, now: Instant, is_ending: bool, is_paused: bool) -> Option<Instant> {
        self.is_paused = is_paused;
        if is_ending && self.ending_since.is_none() {
            self.ending_since = Some(now);
        }
        self.watch_echoes(now);
        let (outage, is_done) = match self.exchange(now) {
            Ok(()) => (self.server.link.outage().map(ToString::to_string), self.has_ended(now)),
            Err(error) => {
                self.record_event(LinkEventKind::Lost, format!("gave up: {error}"));
                (Some(error.to_string()), true)
            }
        };
        if is_done {
            self.forget_connection();
        }
        let mut recorder = lock(&self.recorder);
        recorder.sample.outage = outage;
        recorder.sample.is_done = is_done;
        if is_done {
            return None;
        }
        let may_send = self.may_send().then_some(self.next_send);
        let times = [self.server.link.wake_at(), may_send, Some(now + STATUS_PERIOD / 4)];
        times.into_iter().flatten().min()
    }

    /// Sends what is due, and handles everything that the server has sent.
    fn exchange(&mut self, now: Instant) -> Result<(), Error> {
        self.send_messages(now)?;
        self.request_status(now)?;
        while let Some(event) = self.server.poll(now)? {
            match event {
                ServerEvent::Connected { incarnation } => self.handle_connected(incarnation, now),
                ServerEvent::Lost(cause) => self.handle_lost(&cause, now),
                ServerEvent::Data(Reply::Checked { number, was_right }, body) => {
                    self.handle_echo(number, was_right, &body)
                }
                ServerEvent::Data(..) => self.server.reject(now),
                ServerEvent::Control(reply) => match (*reply, &mut self.connection) {
                    (ControlReply::Welcome(welcome), _) if welcome.max_size < self.traffic.size => {
                        let reason =
                            format!("its {MAX_SIZE} is {}; lower {SIZE}", welcome.max_size);
                        return Err(Error::Refused {
                            peer: self.server.link.peer().into(),
                            reason,
                        });
                    }
                    (ControlReply::Welcome(_), Some(connection)) => connection.has_welcome = true,
                    (ControlReply::Status(status), _) => self.handle_status(&status, now),
                    _ => self.server.reject(now),
                },
            }
        }
        Ok(())
    }

    fn may_send(&self) -> bool {
        // Always send a first message, so that even the shortest soak tests each link.
        let wants_more = (self.ending_since.is_none() && !self.is_paused) || self.next_number == 0;
        self.connection.as_ref().is_some_and(|Connection { in_flight, has_welcome, .. }| {
            let has_room = in_flight.len() < MAX_IN_FLIGHT && self.bytes_in_flight() < QUEUE_BYTES;
            wants_more && *has_welcome && has_room && self.server.link.has_room()
        })
    }

    fn bytes_in_flight(&self) -> u64 {
        let messages = self.connection.iter().flat_map(|connection| &connection.in_flight);
        messages.map(|&(number, _)| payload::size(number, self.traffic.size) as u64).sum()
    }

    /// How long the next echo may take on a link that is slow, but works.
    fn echo_timeout(&self) -> Duration {
        self.silence_timeout
            + Duration::from_secs(self.bytes_in_flight() / SLOWEST_RATE).min(MAX_TRANSFER_TIME)
    }

    fn send_messages(&mut self, now: Instant) -> Result<(), Error> {
        while self.next_send <= now
            && self.may_send()
            && let Some(connection) = &mut self.connection
        {
            let number = self.next_number;
            let mut body = self.server.pool.take(payload::size(number, self.traffic.size))?;
            payload::fill(&mut body, self.incarnation, number);
            if let Some(bandwidth) = self.traffic.bandwidth {
                let pause =
                    Duration::from_secs_f64(body.len().max(1) as f64 / bandwidth.max(1) as f64);
                self.next_send =
                    self.next_send.max(now.checked_sub(MAX_CATCH_UP).unwrap_or(now)) + pause;
            }
            self.server
                .link
                .send(Request::Check(number).message(body.freeze()))
                .expect("there is room");
            if connection.in_flight.is_empty() {
                connection.waiting_since = now;
            }
            connection.in_flight.push_back((number, Instant::now()));
            connection.is_settled = false;
            self.next_number += 1;
            lock(&self.recorder).sample.counts.sent += 1;
        }
        Ok(())
    }

    /// Asks for the server's status when that is due, or at once after an ending probe's last echo.
    fn request_status(&mut self, now: Instant) -> Result<(), Error> {
        let Some(connection) = &mut self.connection else { return Ok(()) };
        let StatusPoll::Due(due) = connection.status else { return Ok(()) };
        let after_all_echoes = connection.in_flight.is_empty();
        let is_due = now >= due || (after_all_echoes && self.ending_since.is_some());
        if is_due && self.server.send_control(&ControlRequest::Status)? {
            connection.status = StatusPoll::Pending { after_all_echoes };
        }
        Ok(())
    }

    /// Verifies an echo. `was_right` says whether the message had reached the server intact.
    fn handle_echo(&mut self, number: u64, was_right: bool, body: &[u8]) {
        let now = Instant::now();
        let Some(connection) = &mut self.connection else { return };
        let mut recorder = lock(&self.recorder);
        if connection.is_stalled {
            connection.is_stalled = false;
            let text = format!("echoes are back after {:.1?}", now - connection.waiting_since);
            recorder.record_event(LinkEventKind::Recovery, text);
        }
        connection.waiting_since = now;
        let Some((_, sent_at)) = connection.in_flight.pop_front().filter(|(due, _)| *due == number)
        else {
            recorder.sample.counts.wrong += 1;
            recorder
                .record_event(LinkEventKind::Damage, format!("message {number} came out of order"));
            self.server.link.reconnect(Disconnect::Dropped("its messages are out of order"), now);
            return;
        };
        // Release the lock while the payload is checked, which is slow for a large message.
        drop(recorder);
        let is_right = body.len() == payload::size(number, self.traffic.size)
            && payload::is_right(body, self.incarnation, number);

        let mut recorder = lock(&self.recorder);
        if was_right && is_right {
            recorder.sample.counts.verified += 1;
            recorder.sample.counts.bytes += body.len() as u64;
            recorder.round_trips.record(now - sent_at);
        } else {
            let way = if was_right { "back" } else { "out" };
            recorder.sample.counts.wrong += 1;
            recorder.record_event(
                LinkEventKind::Damage,
                format!("message {number} passed its CRC but was changed on the way {way}"),
            );
        }
    }

    /// Adds the server's counters of packets and damaged frames to the sample.
    fn handle_status(&mut self, status: &ServerStatus, now: Instant) {
        let (Some(connection), Some(known)) = (&mut self.connection, &mut self.known_server) else {
            return;
        };
        let was_last = matches!(connection.status, StatusPoll::Pending { after_all_echoes: true });
        connection.is_settled = was_last && connection.in_flight.is_empty();
        connection.status = StatusPoll::Due(now + STATUS_PERIOD);

        let mut recorder = lock(&self.recorder);
        recorder.sample.usage = status.usage;
        let counts = &mut recorder.sample.counts;
        if let Some((local, remote)) = self.server.link.segments().zip(status.segments) {
            counts.packets_out.advance(&mut connection.local_segments, segment_counts(local));
            counts.packets_back.advance(&mut connection.server_segments, remote);
        }
        let damaged = status.damaged_frames.saturating_sub(known.damaged_frames);
        known.damaged_frames = status.damaged_frames;
        counts.crc_errors = counts.crc_errors.saturating_add(damaged);
        if damaged > 0 {
            recorder.record_event(
                LinkEventKind::Damage,
                "a frame failed its checks on the way out".into(),
            );
        }
    }

    fn handle_connected(&mut self, incarnation: u64, now: Instant) {
        let has_restarted =
            self.known_server.as_ref().is_some_and(|known| known.incarnation != incarnation);
        if has_restarted || self.known_server.is_none() {
            self.known_server = Some(KnownServer { incarnation, damaged_frames: 0 });
        }
        self.connection = Some(Connection {
            in_flight: VecDeque::with_capacity(MAX_IN_FLIGHT),
            waiting_since: now,
            is_stalled: false,
            has_welcome: false,
            status: StatusPoll::Due(now),
            is_settled: false,
            local_segments: [0; 3],
            server_segments: [0; 3],
        });
        if let Some(lost_at) = self.lost_at {
            let to = if has_restarted { ", to a new process" } else { "" };
            lock(&self.recorder).sample.counts.reconnects += 1;
            self.record_event(
                LinkEventKind::Recovery,
                format!("connected again after {:.1?}{to}", now - lost_at),
            );
        } else if now - self.started >= self.traffic.stall {
            lock(&self.recorder).sample.counts.stalls += 1;
            self.record_event(
                LinkEventKind::Stall,
                format!("no connection for the first {:.1?}", now - self.started),
            );
        }
    }

    fn handle_lost(&mut self, cause: &Disconnect, now: Instant) {
        self.forget_connection();
        self.lost_at = Some(now);
        let mut recorder = lock(&self.recorder);
        recorder.sample.counts.lost_connections += 1;
        if let Disconnect::Damaged(_) = cause {
            recorder.sample.counts.crc_errors += 1;
            recorder.record_event(LinkEventKind::Damage, format!("{cause} on the way back"));
        } else {
            recorder.record_event(LinkEventKind::Lost, format!("lost the connection: {cause}"));
        }
    }

    /// Forgets the current connection, and counts its messages in flight as unconfirmed.
    fn forget_connection(&mut self) {
        let in_flight = self.connection.take().map_or(0, |connection| connection.in_flight.len());
        lock(&self.recorder).sample.counts.unconfirmed += in_flight as u64;
    }

    /// Records a stall if an echo is late, and reconnects if the echo is far too late.
    fn watch_echoes(&mut self, now: Instant) {
        let give_up_after = self.traffic.stall + 2 * self.silence_timeout + self.echo_timeout();
        let Some(connection) = &mut self.connection else { return };
        if connection.in_flight.is_empty() {
            return;
        }
        let waited = now - connection.waiting_since;
        if waited >= self.traffic.stall && !connection.is_stalled {
            connection.is_stalled = true;
            lock(&self.recorder).sample.counts.stalls += 1;
            self.record_event(LinkEventKind::Stall, format!("no echo for {waited:.1?}"));
        } else if waited >= give_up_after {
            // Heartbeats still come, so the path fails only on the way out, or for large packets.
            self.server.link.reconnect(Disconnect::Dropped("heartbeats came, but no echo"), now);
        }
    }

    /// Whether a probe that was told to finish has all its counts, or has waited long enough for
    /// them.
    fn has_ended(&self, now: Instant) -> bool {
        let Some(since) = self.ending_since else { return false };
        match &self.connection {
            None => now - since >= END_DIAL_TIMEOUT,
            Some(connection) if connection.is_settled && self.next_number > 0 => true,
            Some(connection) => now - since.max(connection.waiting_since) >= self.echo_timeout(),
        }
    }

    fn record_event(&self, kind: LinkEventKind, text: String) {
        lock(&self.recorder).record_event(kind, text);
    }
}
