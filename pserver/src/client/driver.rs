//! Connects a session to its links and the clock.

use std::num::NonZeroUsize;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use mio::Token;
use outrigger_transport::{Event, Link, Options, Poller, Pool};

use super::holders;
use super::options::ClientOptions;
use super::session::{Session, SessionAction, SessionConfig};
use crate::Error;
use crate::status::{ClientStatus, Publisher};
use crate::wire::Worker;
use crate::workers::Workers;

/// How long a shard is missing before the first log line says so.
const FIRST_OUTAGE_REPORT: Duration = Duration::from_secs(2);
/// The time between two log lines about missing shards.
const OUTAGE_REPORT_PERIOD: Duration = Duration::from_secs(10);
/// The most shards that a log line about missing shards names.
const MAX_NAMED_SHARDS: usize = 4;
/// How often a waiting call asks its caller whether to give up.
const INTERRUPT_PERIOD: Duration = Duration::from_millis(50);

/// Transfers are shared between the I/O threads once they add up to this many bytes.
const MIN_SHARED_BYTES: u64 = 512 << 10;

/// The caller's test of whether to give up a wait.
pub struct Interrupt {
    pub should_interrupt: Box<dyn FnMut() -> bool + Send>,
    /// When to ask next. This runs on across waits, since one call may consist of many short waits.
    pub next_check: Instant,
}

/// Feeds the events of a trainer's links to its session, and sends the session's messages. A real
/// client and the simulator both run a session through this.
pub struct ClientDriver {
    pub session: Session,
    links: Vec<Link>,
    poller: Poller,
    io_threads: Workers,
    /// The failure that ended this client, which every later call returns.
    failure: Option<Error>,
    /// When to look for missing shards to log.
    next_outage_report: Instant,
    /// Counts the caller's calls, so that the background thread can tell when the caller is away.
    pub calls: u64,
    /// Whether the background thread sleeps until the links have an event, and not for a short time.
    pub is_background_parked: bool,
    pub interrupt: Option<Interrupt>,
    pub publisher: Publisher<ClientStatus>,
    /// Holds the status's byte counts and waiting times. `status` fills in the other fields.
    counters: ClientStatus,
}

impl ClientDriver {
    /// `session_id` must be random.
    pub fn new(
        client: &ClientOptions,
        options: &Options,
        pool: Pool,
        session_id: u64,
        now: Instant,
    ) -> Result<Self, Error> {
        let poller = Poller::with_spin(options.spin)?;
        let link = |(index, address)| {
            Link::new(
                format!("shard {index} ({address})"),
                address,
                options,
                &poller,
                Token(index),
                now,
            )
        };
        let addresses = client.addresses()?;
        let links: Vec<_> = addresses.iter().cloned().enumerate().map(link).collect();
        let names = links.iter().map(|link| link.peer().to_owned()).collect();
        let config = SessionConfig {
            worker: Worker { index: client.rank, count: client.workers.map_or(0, Into::into) },
            layout: client.layout(),
            replay_memory: client.replay_memory,
            timeout: options.reconnect_timeout,
            session_id,
        };
        let mut session = Session::new(config, names, pool);
        let pservers = client.pservers.map(NonZeroUsize::get);
        session.use_holders(&addresses, &holders::choose(&addresses, client.layout(), pservers));
        Ok(Self {
            session,
            links,
            poller,
            io_threads: Workers::new(client.io_threads(), "io")?,
            failure: None,
            next_outage_report: now + FIRST_OUTAGE_REPORT,
            calls: 0,
            is_background_parked: false,
            interrupt: None,
            publisher: Publisher::new(),
            counters: ClientStatus::default(),
        })
    }

    /// Drives the links until `poll` gives a result, or gives `None` at the deadline.
    pub fn wait_until<T>(
        &mut self,
        deadline: Option<Instant>,
        poll: impl FnMut(&mut Session) -> Result<Option<T>, Error>,
    ) -> Result<Option<T>, Error> {
        let result = self.drive(deadline, poll);
        self.wake_background_if_due();
        self.counters.time_waiting += std::mem::take(&mut self.counters.waited);
        result
    }

    /// The loop of `wait_until`. It keeps `counters.waited` up to date, so that a monitor sees a
    /// wait that is still going on.
    fn drive<T>(
        &mut self,
        deadline: Option<Instant>,
        mut poll: impl FnMut(&mut Session) -> Result<Option<T>, Error>,
    ) -> Result<Option<T>, Error> {
        let start = Instant::now();
        let mut now = start;
        loop {
            self.take_failure()?;
            if let Some(result) = poll(&mut self.session)? {
                return Ok(Some(result));
            }
            if deadline.is_some_and(|deadline| now >= deadline) {
                return Ok(None);
            }
            if let Some(interrupt) = &mut self.interrupt
                && now >= interrupt.next_check
            {
                interrupt.next_check = now + INTERRUPT_PERIOD;
                if (interrupt.should_interrupt)() {
                    self.session.cancel_operation();
                    return Err(Error::Interrupted);
                }
            }
            if !self.turn(now) {
                let interrupt_check_at =
                    self.interrupt.as_ref().map(|interrupt| interrupt.next_check);
                let timers = [self.wake_at(), deadline, interrupt_check_at];
                self.sleep(timers.into_iter().flatten().min());
                now = Instant::now();
                self.counters.waited = now - start;
            }
        }
    }

    /// Drives the links until `poll` gives a result.
    pub fn wait<T>(
        &mut self,
        poll: impl FnMut(&mut Session) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        Ok(self.wait_until(None, poll)?.expect("only a deadline ends a wait without a result"))
    }

    /// Takes in the events that are waiting and does what is due, without sleeping.
    pub fn catch_up(&mut self) {
        let now = Instant::now();
        self.sleep(Some(now));
        self.turn(now);
    }

    /// Drives the links until they have taken every push in the log. Returns false at the deadline.
    pub fn send_pushes(&mut self, deadline: Instant) -> bool {
        loop {
            let now = Instant::now();
            self.turn(now);
            let is_sent = !self.session.has_unsent_pushes();
            if is_sent || now >= deadline || self.failure.is_some() {
                return is_sent;
            }
            self.sleep(self.wake_at().into_iter().chain([deadline]).min());
        }
    }

    /// Sends what can be sent, and says whether anything arrived. A failure is kept for the caller.
    pub fn turn(&mut self, now: Instant) -> bool {
        let mut has_events = false;
        // An event from one shard can make work for another, so go round until no event comes.
        while self.failure.is_none() {
            match self.drive_all_links(now) {
                Ok(false) => break,
                Ok(true) => {}
                Err(error) => self.fail(error),
            }
            has_events = true;
        }
        self.report_outages(now);
        self.wake_background_if_due();
        if self.publisher.is_due(now) {
            self.publisher.publish(self.status(now), now);
        }
        has_events
    }

    /// Wakes a parked background thread if a link has work left, since the caller may leave now, and
    /// no event would announce that work.
    fn wake_background_if_due(&self) {
        if self.is_background_parked && self.wake_at().is_some_and(|due| due <= Instant::now()) {
            // If this fails, the thread's own timeout wakes it.
            let _ = self.poller.waker().wake();
        }
    }

    /// Says whether any link had an event.
    fn drive_all_links(&mut self, now: Instant) -> Result<bool, Error> {
        if self.io_threads.threads() > 1 {
            self.share_transfers(now);
        }
        let mut has_events = false;
        for shard in 0..self.links.len() {
            has_events |= self.drive_link(shard, now)?;
        }
        Ok(has_events)
    }

    /// Lets the I/O threads move the bytes of the large transfers that can make progress. The session
    /// stays on this thread, and hears of the results when the links are polled.
    fn share_transfers(&mut self, now: Instant) {
        let is_ready = |link: &&mut Link| {
            link.bulk_bytes() > 0 && link.wake_at().is_some_and(|due| due <= now)
        };
        let mut ready: Vec<_> = self.links.iter_mut().filter(is_ready).collect();
        let bytes: u64 = ready.iter().map(|link| link.bulk_bytes()).sum();
        self.io_threads.run(bytes >= MIN_SHARED_BYTES, &mut ready, |link| link.move_bytes(now));
    }

    /// Sends and receives on one link until it would block, and says whether it had an event. A large
    /// transfer that begins counts as an event, and is left for the I/O threads if there are any.
    fn drive_link(&mut self, shard: usize, now: Instant) -> Result<bool, Error> {
        let mut has_events = false;
        loop {
            while let Some(action) = self.session.poll_action() {
                match action {
                    SessionAction::Land(shard, buffers) => self.links[shard].land(buffers),
                    SessionAction::Reconnect(shard, cause) => {
                        self.links[shard].reconnect(cause, now)
                    }
                }
            }
            let (link, mut has_new_work) = (&mut self.links[shard], has_events);
            while link.has_room()
                && let Some(message) = self.session.poll_message(shard)
            {
                self.counters.sent_bytes += message.body_len();
                link.send(message).expect("there is room");
                has_new_work = true;
            }
            if has_new_work && self.io_threads.threads() > 1 && link.bulk_bytes() > 0 {
                return Ok(true);
            }
            let was_full = !link.has_room();
            if link.wake_at().is_none_or(|due| now < due) {
                return Ok(has_events);
            }
            match link.poll(now) {
                Ok(Some(event)) => {
                    if let Event::Body(buffers) = &event {
                        self.counters.received_bytes +=
                            buffers.iter().map(|buffer| buffer.len() as u64).sum::<u64>();
                    }
                    self.session.handle_event(shard, event, now)?
                }
                Ok(None) if was_full && link.has_room() => continue,
                Ok(None) => return Ok(has_events),
                // A shard that cannot be reached needs no goodbye.
                Err(_) if self.session.is_leaving() => return Ok(has_events),
                Err(error) => return Err(error.into()),
            }
            has_events = true;
        }
    }

    /// Waits for an event on any link, or until `until`.
    fn sleep(&mut self, until: Option<Instant>) {
        let mut waited = self.poller.wait(until, self.links.as_mut_slice());
        // After a spin, links in shared memory or on RDMA raise no events until a wait that does not spin. A parked
        // background thread needs those events, since the caller may leave in mid-transfer.
        if self.is_background_parked && waited.is_ok() {
            waited = self.poller.wait(Some(Instant::now()), self.links.as_mut_slice());
        }
        if let Err(error) = waited {
            self.fail(error.into());
        }
    }

    #[cfg(test)]
    pub fn notify(&mut self, token: Token, readiness: outrigger_transport::Readiness) {
        self.links[token.0].notify(readiness);
    }

    /// When the links next need a turn, even with no event.
    pub fn wake_at(&self) -> Option<Instant> {
        self.links.iter().filter_map(Link::wake_at).chain(self.publisher.wake_at()).min()
    }

    /// Hangs up on every shard, so that none waits for a trainer that is gone.
    pub fn fail(&mut self, error: Error) {
        self.links.clear();
        self.failure.get_or_insert(error);
    }

    /// Returns the failure that ended this client, if any. Later calls return a copy of it.
    pub fn take_failure(&mut self) -> Result<(), Error> {
        let Some(failure) = &mut self.failure else { return Ok(()) };
        let repeat = Error::Aborted {
            cause: failure.to_string(),
            severity: failure.severity(),
            kind: failure.kind(),
            origin: failure.origin(),
        };
        Err(std::mem::replace(failure, repeat))
    }

    fn status(&self, now: Instant) -> ClientStatus {
        let outage = |(shard, link): (usize, &Link)| Some((shard, now - link.outage()?.since()));
        ClientStatus {
            stats: self.session.stats(),
            step: self.session.step(),
            checkpoint: self.session.checkpoint(),
            time_waiting: self.counters.time_waiting + self.counters.waited,
            replay_bytes: self.session.replay_bytes(),
            outages: self.links.iter().enumerate().filter_map(outage).collect(),
            ..self.counters
        }
    }

    /// Logs the shards that have been missing for a while.
    fn report_outages(&mut self, now: Instant) {
        if now < self.next_outage_report || self.session.is_leaving() {
            return;
        }
        let outages = self.links.iter().filter_map(|link| Some((link.peer(), link.outage()?)));
        let missing: Vec<_> =
            outages.filter(|(_, outage)| now - outage.since() >= FIRST_OUTAGE_REPORT).collect();
        let Some((_, outage)) = missing.first() else {
            self.next_outage_report = now + FIRST_OUTAGE_REPORT / 4;
            return;
        };
        self.next_outage_report = now + OUTAGE_REPORT_PERIOD;
        let mut names = missing
            .iter()
            .take(MAX_NAMED_SHARDS)
            .map(|(name, _)| *name)
            .collect::<Vec<_>>()
            .join(", ");
        if missing.len() > MAX_NAMED_SHARDS {
            names += &format!(" and {} more", missing.len() - MAX_NAMED_SHARDS);
        }
        let step = self.session.member_step().map(|step| format!("step {step} has "));
        let (step, seconds) = (step.unwrap_or_default(), (now - outage.since()).as_secs());
        tracing::warn!("{step}waited {seconds}s for {names}: {outage}");
    }
}

impl AsRawFd for ClientDriver {
    fn as_raw_fd(&self) -> RawFd {
        self.poller.as_raw_fd()
    }
}
