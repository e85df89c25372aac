//! Connects a session to its links and the clock.

use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use mio::Token;
use outrigger_transport::{Event, Link, Options, Poller, Pool};

use super::options::ClientOptions;
use super::session::{Session, SessionAction};
use crate::Error;
use crate::status::{ClientStatus, Publisher};

/// How long shards are missing before the first line says so, and between two lines.
const FIRST_REPORT: Duration = Duration::from_secs(2);
const REPORT_PERIOD: Duration = Duration::from_secs(10);
const NAMED_SHARDS: usize = 4;
/// How often waiting asks whether to give up.
const INTERRUPT_PERIOD: Duration = Duration::from_millis(50);

type Interrupt = Box<dyn FnMut() -> bool + Send>;

pub struct ClientDriver {
    pub session: Session,
    links: Vec<Link>,
    poller: Poller,
    /// Given to the caller once, and from then on as its text.
    failure: Option<Error>,
    next_report: Instant,
    /// Counts the caller's calls, so that the background thread can tell when it is away.
    pub calls: u64,
    /// With when to ask next. That runs across waits, since one call may be many short ones.
    pub interrupt: Option<(Interrupt, Instant)>,
    pub publisher: Publisher<ClientStatus>,
    /// Those of its fields that are counted here.
    counts: ClientStatus,
}

impl ClientDriver {
    pub fn new(
        client: &ClientOptions,
        options: &Options,
        pool: Pool,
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
        let links: Vec<_> = client.addresses()?.into_iter().enumerate().map(link).collect();
        let names = links.iter().map(|link| link.peer().to_owned()).collect();
        let session = Session::new(
            client.rank,
            client.layout(),
            names,
            client.replay_memory,
            options.reconnect_timeout,
            pool,
        );
        Ok(Self {
            session,
            links,
            poller,
            failure: None,
            next_report: now + FIRST_REPORT,
            calls: 0,
            interrupt: None,
            publisher: Publisher::new(),
            counts: ClientStatus::default(),
        })
    }

    /// Drives the links until `poll` gives a result, or gives `None` at the deadline.
    pub fn wait_until<T>(
        &mut self,
        deadline: Option<Instant>,
        poll: impl FnMut(&mut Session, Instant) -> Result<Option<T>, Error>,
    ) -> Result<Option<T>, Error> {
        let result = self.drive(deadline, poll);
        self.counts.time_waiting += std::mem::take(&mut self.counts.waited);
        result
    }

    fn drive<T>(
        &mut self,
        deadline: Option<Instant>,
        mut poll: impl FnMut(&mut Session, Instant) -> Result<Option<T>, Error>,
    ) -> Result<Option<T>, Error> {
        let start = Instant::now();
        let mut now = start;
        loop {
            self.take_failure()?;
            if let Some(result) = poll(&mut self.session, now)? {
                return Ok(Some(result));
            }
            if deadline.is_some_and(|deadline| now >= deadline) {
                return Ok(None);
            }
            if let Some((is_wanted, due)) = self.interrupt.as_mut().filter(|(_, due)| now >= *due) {
                *due = now + INTERRUPT_PERIOD;
                if is_wanted() {
                    self.session.abandon_questions();
                    return Err(Error::Interrupted);
                }
            }
            if !self.turn(now) {
                let ask_at = self.interrupt.as_ref().map(|(_, due)| *due);
                let timers = [self.wake_at(), self.session.wake_at(), deadline, ask_at];
                self.sleep(timers.into_iter().flatten().min());
                now = Instant::now();
                self.counts.waited = now - start;
            }
        }
    }

    pub fn wait<T>(
        &mut self,
        poll: impl FnMut(&mut Session, Instant) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        Ok(self.wait_until(None, poll)?.expect("only a deadline ends a wait without a result"))
    }

    /// Takes in the events that are waiting and does what is due, without sleeping.
    pub fn catch_up(&mut self) {
        let now = Instant::now();
        self.sleep(Some(now));
        self.turn(now);
    }

    /// Sends what can be sent, and says whether anything arrived. A failure is kept for the caller.
    pub fn turn(&mut self, now: Instant) -> bool {
        let mut has_news = false;
        // News from one shard can make work for another, so go round until there is none.
        while self.failure.is_none() {
            match (0..self.links.len())
                .try_fold(false, |any, shard| Ok(self.serve(shard, now)? | any))
            {
                Ok(false) => break,
                Ok(true) => {}
                Err(error) => self.fail(error),
            }
            has_news = true;
        }
        self.report_outages(now);
        if self.publisher.is_due(now) {
            self.publisher.publish(self.status(now), now);
        }
        has_news
    }

    fn serve(&mut self, shard: usize, now: Instant) -> Result<bool, Error> {
        let mut has_news = false;
        loop {
            while let Some(action) = self.session.poll_action() {
                match action {
                    SessionAction::Land(shard, buffers) => self.links[shard].land(buffers),
                    SessionAction::Reconnect(shard, cause) => {
                        self.links[shard].reconnect(cause, now)
                    }
                }
            }
            let link = &mut self.links[shard];
            while link.has_room()
                && let Some(message) = self.session.poll_message(shard)
            {
                self.counts.sent_bytes += message.body_len();
                link.send(message).expect("there is room");
            }
            let was_full = !link.has_room();
            if link.wake_at().is_none_or(|due| now < due) {
                return Ok(has_news);
            }
            match link.poll(now) {
                Ok(Some(event)) => {
                    if let Event::Body(buffers) = &event {
                        self.counts.received_bytes +=
                            buffers.iter().map(|buffer| buffer.len() as u64).sum::<u64>();
                    }
                    self.session.handle_event(shard, event, now)?
                }
                Ok(None) if was_full && link.has_room() => continue,
                Ok(None) => return Ok(has_news),
                // A shard that cannot be reached needs no goodbye.
                Err(_) if self.session.is_leaving() => return Ok(has_news),
                Err(error) => return Err(error.into()),
            }
            has_news = true;
        }
    }

    fn sleep(&mut self, until: Option<Instant>) {
        if let Err(error) = self.poller.wait(until, self.links.as_mut_slice()) {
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

    pub fn take_failure(&mut self) -> Result<(), Error> {
        let Some(failure) = &mut self.failure else { return Ok(()) };
        let echo = Error::Aborted {
            cause: failure.to_string(),
            severity: failure.severity(),
            kind: failure.kind(),
            origin: failure.origin(),
        };
        Err(std::mem::replace(failure, echo))
    }

    fn status(&self, now: Instant) -> ClientStatus {
        let outage = |(shard, link): (usize, &Link)| Some((shard, now - link.outage()?.since()));
        ClientStatus {
            stats: self.session.stats(),
            checkpoint: self.session.checkpoint(),
            time_waiting: self.counts.time_waiting + self.counts.waited,
            replay_bytes: self.session.replay_bytes(),
            outages: self.links.iter().enumerate().filter_map(outage).collect(),
            ..self.counts
        }
    }

    fn report_outages(&mut self, now: Instant) {
        if now < self.next_report || self.session.is_leaving() {
            return;
        }
        let outages = self.links.iter().filter_map(|link| Some((link.peer(), link.outage()?)));
        let missing: Vec<_> =
            outages.filter(|(_, outage)| now - outage.since() >= FIRST_REPORT).collect();
        let Some((_, outage)) = missing.first() else {
            return self.next_report = now + FIRST_REPORT / 4;
        };
        self.next_report = now + REPORT_PERIOD;
        let mut names =
            missing.iter().take(NAMED_SHARDS).map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
        if missing.len() > NAMED_SHARDS {
            names += &format!(" and {} more", missing.len() - NAMED_SHARDS);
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
