//! Keeps numbered messages going round one link, and notes what becomes of them. It never blocks.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use outrigger_transport::{Disconnect, Error, Options, QUEUE_BYTES};

use super::notebook::Notebook;
use crate::content;
use crate::line::{Line, News};
use crate::protocol::{
    Answer, Ask, EventKind, LONGEST, Reply, Request, Status, Traffic, segment_counts,
};
use crate::threads::lock;

/// The most messages on their way. No more follow while those hold [`QUEUE_BYTES`].
const WINDOW: usize = 8;
const STATUS_PERIOD: Duration = Duration::from_millis(200);
/// A limited sender that is late may catch up by this much.
const BURST: Duration = Duration::from_millis(10);
/// How long an ending probe waits for a connection.
const LAST_DIAL: Duration = Duration::from_secs(3);
/// An echo is given the time that it takes at this many bytes a second, up to `LONGEST_TRANSFER`.
const SLOWEST_RATE: u64 = 200_000;
const LONGEST_TRANSFER: Duration = Duration::from_secs(45);

pub struct Probe {
    pub line: Line,
    notebook: Arc<Mutex<Notebook>>,
    traffic: Traffic,
    /// Ours. The server knows it from the handshake, so it names the link in the content.
    incarnation: u64,
    silence_timeout: Duration,
    next_number: u64,
    next_send: Instant,
    connection: Option<Connection>,
    lost_at: Option<Instant>,
    /// The server's incarnation, and the damaged frames that it has reported.
    server: Option<(u64, u64)>,
    ending_since: Option<Instant>,
    is_paused: bool,
    started: Instant,
}

struct Connection {
    /// Each message's number, and when it was sent.
    in_flight: VecDeque<(u64, Instant)>,
    /// The last echo or the start, or a later send with nothing in flight.
    waiting_since: Instant,
    is_stalled: bool,
    is_welcome: bool,
    status: Asking,
    /// Whether the server has given its status since the last echo.
    is_settled: bool,
    near_segments: [u32; 3],
    far_segments: [u32; 3],
}

enum Asking {
    Due(Instant),
    Asked { after_all_echoes: bool },
}

impl Probe {
    pub fn new(
        mut line: Line,
        notebook: Arc<Mutex<Notebook>>,
        traffic: Traffic,
        options: &Options,
    ) -> Self {
        line.max_size = traffic.size;
        Self {
            line,
            notebook,
            traffic: Traffic { stall: traffic.stall.min(LONGEST), ..traffic },
            incarnation: options.incarnation,
            silence_timeout: options.silence_timeout,
            next_number: 0,
            next_send: Instant::now(),
            connection: None,
            lost_at: None,
            server: None,
            ending_since: None,
            is_paused: false,
            started: Instant::now(),
        }
    }

    /// Does what is due. Gives the time at which to come back, or `None` once it is done.
    pub fn turn(&mut self, now: Instant, is_ending: bool, is_paused: bool) -> Option<Instant> {
        self.is_paused = is_paused;
        self.ending_since = self.ending_since.or(is_ending.then_some(now));
        self.watch_echoes(now);
        let (outage, is_done) = match self.exchange(now) {
            Ok(()) => (self.line.link.outage().map(ToString::to_string), self.has_ended(now)),
            Err(error) => {
                self.note(EventKind::Lost, format!("gave up: {error}"));
                (Some(error.to_string()), true)
            }
        };
        if is_done {
            self.hang_up();
        }
        let mut notebook = lock(&self.notebook);
        (notebook.sample.outage, notebook.sample.is_done) = (outage, is_done);
        let may_send = self.may_send().then_some(self.next_send);
        let times = [self.line.link.wake_at(), may_send, Some(now + STATUS_PERIOD / 4)];
        times.into_iter().flatten().min().filter(|_| !is_done)
    }

    fn exchange(&mut self, now: Instant) -> Result<(), Error> {
        self.send(now)?;
        while let Some(news) = self.line.poll(now)? {
            match news {
                News::Connected { incarnation } => self.connect(incarnation, now),
                News::Lost(cause) => self.lose(&cause, now),
                News::Reply(Reply::Checked { number, was_right }, body) => {
                    self.judge(number, was_right, &body)
                }
                News::Reply(..) => self.line.reject(now),
                News::Answer(answer) => match (*answer, &mut self.connection) {
                    (Answer::Welcome(welcome), _) if welcome.max_size < self.traffic.size => {
                        let reason =
                            format!("its --max_size is {}; lower --size", welcome.max_size);
                        return Err(Error::Refused { peer: self.line.link.peer().into(), reason });
                    }
                    (Answer::Welcome(_), Some(connection)) => connection.is_welcome = true,
                    (Answer::Status(status), _) => self.take_status(&status, now),
                    _ => self.line.reject(now),
                },
            }
        }
        Ok(())
    }

    fn may_send(&self) -> bool {
        // However short the soak, it tests each link once.
        let wants_more = (self.ending_since.is_none() && !self.is_paused) || self.next_number == 0;
        self.connection.as_ref().is_some_and(|Connection { in_flight, is_welcome, .. }| {
            let has_room = in_flight.len() < WINDOW && self.bytes_in_flight() < QUEUE_BYTES;
            wants_more && *is_welcome && has_room && self.line.link.has_room()
        })
    }

    fn bytes_in_flight(&self) -> u64 {
        let messages = self.connection.iter().flat_map(|connection| &connection.in_flight);
        messages.map(|&(number, _)| content::size(number, self.traffic.size) as u64).sum()
    }

    /// How long the next echo may take on a link that is slow, but works.
    fn patience(&self) -> Duration {
        self.silence_timeout
            + Duration::from_secs(self.bytes_in_flight() / SLOWEST_RATE).min(LONGEST_TRANSFER)
    }

    fn send(&mut self, now: Instant) -> Result<(), Error> {
        while self.next_send <= now
            && self.may_send()
            && let Some(connection) = &mut self.connection
        {
            let number = self.next_number;
            let mut body = self.line.pool.take(content::size(number, self.traffic.size))?;
            content::fill(&mut body, self.incarnation, number);
            if let Some(bandwidth) = self.traffic.bandwidth {
                let pause =
                    Duration::from_secs_f64(body.len().max(1) as f64 / bandwidth.max(1) as f64);
                self.next_send = self.next_send.max(now.checked_sub(BURST).unwrap_or(now)) + pause;
            }
            self.line
                .link
                .send(Request::Check(number).message(body.freeze()))
                .expect("there is room");
            if connection.in_flight.is_empty() {
                connection.waiting_since = now;
            }
            connection.in_flight.push_back((number, Instant::now()));
            connection.is_settled = false;
            self.next_number += 1;
            lock(&self.notebook).sample.counts.sent += 1;
        }
        if let Some(connection) = &mut self.connection
            && let after_all_echoes = connection.in_flight.is_empty()
            && let Asking::Due(due) = connection.status
            && (now >= due || (after_all_echoes && self.ending_since.is_some()))
            && self.line.ask(&Ask::Status)?
        {
            connection.status = Asking::Asked { after_all_echoes };
        }
        Ok(())
    }

    fn judge(&mut self, number: u64, was_right: bool, body: &[u8]) {
        let now = Instant::now();
        let Some(connection) = &mut self.connection else { return };
        let mut notebook = lock(&self.notebook);
        if std::mem::take(&mut connection.is_stalled) {
            let text = format!("echoes are back after {:.1?}", now - connection.waiting_since);
            notebook.note(EventKind::Recovery, text);
        }
        connection.waiting_since = now;
        let Some((_, sent_at)) = connection.in_flight.pop_front().filter(|(due, _)| *due == number)
        else {
            notebook.sample.counts.wrong += 1;
            notebook.note(EventKind::Damage, format!("message {number} came out of order"));
            return self
                .line
                .link
                .reconnect(Disconnect::Dropped("its messages are out of order"), now);
        };
        drop(notebook);
        let is_right = body.len() == content::size(number, self.traffic.size)
            && content::is_right(body, self.incarnation, number);

        let mut notebook = lock(&self.notebook);
        if was_right && is_right {
            notebook.sample.counts.verified += 1;
            notebook.sample.counts.bytes += body.len() as u64;
            notebook.round_trips.record(now - sent_at);
        } else {
            let way = if was_right { "back" } else { "out" };
            notebook.sample.counts.wrong += 1;
            notebook.note(
                EventKind::Damage,
                format!("message {number} passed its CRC but was changed on the way {way}"),
            );
        }
    }

    fn take_status(&mut self, status: &Status, now: Instant) {
        let (Some(connection), Some((_, reported))) = (&mut self.connection, &mut self.server)
        else {
            return;
        };
        let was_last = matches!(connection.status, Asking::Asked { after_all_echoes: true });
        connection.is_settled = was_last && connection.in_flight.is_empty();
        connection.status = Asking::Due(now + STATUS_PERIOD);

        let mut notebook = lock(&self.notebook);
        notebook.sample.usage = status.usage;
        let counts = &mut notebook.sample.counts;
        if let Some((near, far)) = self.line.link.segments().zip(status.segments) {
            counts.packets_out.advance(&mut connection.near_segments, segment_counts(near));
            counts.packets_back.advance(&mut connection.far_segments, far);
        }
        let damaged = status.damaged_frames.saturating_sub(*reported);
        *reported = status.damaged_frames;
        counts.crc_errors = counts.crc_errors.saturating_add(damaged);
        if damaged > 0 {
            notebook.note(EventKind::Damage, "a frame failed its checks on the way out".into());
        }
    }

    fn connect(&mut self, incarnation: u64, now: Instant) {
        let has_restarted = self.server.take_if(|(known, _)| *known != incarnation).is_some();
        self.server.get_or_insert((incarnation, 0));
        self.connection = Some(Connection {
            in_flight: VecDeque::with_capacity(WINDOW),
            waiting_since: now,
            is_stalled: false,
            is_welcome: false,
            status: Asking::Due(now),
            is_settled: false,
            near_segments: [0; 3],
            far_segments: [0; 3],
        });
        if let Some(lost_at) = self.lost_at {
            let to = if has_restarted { ", to a new process" } else { "" };
            lock(&self.notebook).sample.counts.reconnects += 1;
            self.note(
                EventKind::Recovery,
                format!("connected again after {:.1?}{to}", now - lost_at),
            );
        } else if now - self.started >= self.traffic.stall {
            lock(&self.notebook).sample.counts.stalls += 1;
            self.note(
                EventKind::Stall,
                format!("no connection for the first {:.1?}", now - self.started),
            );
        }
    }

    fn lose(&mut self, cause: &Disconnect, now: Instant) {
        self.hang_up();
        self.lost_at = Some(now);
        let mut notebook = lock(&self.notebook);
        notebook.sample.counts.lost_connections += 1;
        if let Disconnect::Damaged(_) = cause {
            notebook.sample.counts.crc_errors += 1;
            notebook.note(EventKind::Damage, format!("{cause} on the way back"));
        } else {
            notebook.note(EventKind::Lost, format!("lost the connection: {cause}"));
        }
    }

    fn hang_up(&mut self) {
        let in_flight = self.connection.take().map_or(0, |connection| connection.in_flight.len());
        lock(&self.notebook).sample.counts.unconfirmed += in_flight as u64;
    }

    fn watch_echoes(&mut self, now: Instant) {
        let longest = self.traffic.stall + 2 * self.silence_timeout + self.patience();
        let waiting =
            self.connection.as_mut().filter(|connection| !connection.in_flight.is_empty());
        let Some(connection) = waiting else { return };
        let waited = now - connection.waiting_since;
        if waited >= self.traffic.stall && !std::mem::replace(&mut connection.is_stalled, true) {
            lock(&self.notebook).sample.counts.stalls += 1;
            self.note(EventKind::Stall, format!("no echo for {waited:.1?}"));
        } else if waited >= longest {
            // Heartbeats still come, so the path fails only on the way out, or for large packets.
            self.line.link.reconnect(Disconnect::Dropped("heartbeats came, but no echo"), now);
        }
    }

    fn has_ended(&self, now: Instant) -> bool {
        let Some(since) = self.ending_since else { return false };
        match &self.connection {
            None => now - since >= LAST_DIAL,
            Some(connection) if connection.is_settled && self.next_number > 0 => true,
            Some(connection) => now - since.max(connection.waiting_since) >= self.patience(),
        }
    }

    fn note(&self, kind: EventKind, text: String) {
        lock(&self.notebook).note(kind, text);
    }
}
