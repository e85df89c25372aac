//! Connects a session to its links and the clock.

use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use mio::Token;
use outrigger_transport::{Link, Options, Poller, Pool};

use super::session::{Action, Session};
use crate::{ClientOptions, Error};

/// How long shards are missing before the first line says so, and between two lines.
const FIRST_REPORT: Duration = Duration::from_secs(2);
const REPORT_PERIOD: Duration = Duration::from_secs(10);
const NAMED_SHARDS: usize = 4;

pub struct Driver {
    pub session: Session,
    links: Vec<Link>,
    poller: Poller,
    /// Given to the caller once, and from then on as its text.
    failure: Option<Error>,
    next_report: Instant,
    /// Counts the caller's calls, so that the background thread can tell when it is away.
    pub calls: u64,
}

impl Driver {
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
        })
    }

    /// Drives the links until `poll` gives a result, or gives `None` at the deadline.
    pub fn wait_until<T>(
        &mut self,
        deadline: Option<Instant>,
        mut poll: impl FnMut(&mut Session, Instant) -> Result<Option<T>, Error>,
    ) -> Result<Option<T>, Error> {
        let mut now = Instant::now();
        loop {
            self.take_failure()?;
            if let Some(result) = poll(&mut self.session, now)? {
                return Ok(Some(result));
            }
            if deadline.is_some_and(|deadline| now >= deadline) {
                return Ok(None);
            }
            if !self.turn(now) {
                let until =
                    [self.wake_at(), self.session.wake_at(), deadline].into_iter().flatten().min();
                self.sleep(until);
                now = Instant::now();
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
        has_news
    }

    fn serve(&mut self, shard: usize, now: Instant) -> Result<bool, Error> {
        let mut has_news = false;
        loop {
            while let Some(action) = self.session.poll_action() {
                match action {
                    Action::Land(shard, buffers) => self.links[shard].land(buffers),
                    Action::Reconnect(shard, cause) => self.links[shard].reconnect(cause, now),
                }
            }
            let link = &mut self.links[shard];
            while link.has_room()
                && let Some(message) = self.session.poll_message(shard)
            {
                link.send(message).expect("there is room");
            }
            let was_full = !link.has_room();
            if link.wake_at().is_none_or(|due| now < due) {
                return Ok(has_news);
            }
            match link.poll(now) {
                Ok(Some(event)) => self.session.handle_event(shard, event, now)?,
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
        self.links.iter().filter_map(Link::wake_at).min()
    }

    /// Hangs up on every shard, so that none waits for a trainer that is gone.
    pub fn fail(&mut self, error: Error) {
        self.links.clear();
        self.failure.get_or_insert(error);
    }

    pub fn take_failure(&mut self) -> Result<(), Error> {
        let Some(failure) = &mut self.failure else { return Ok(()) };
        let echo = Error::Aborted { cause: failure.to_string(), severity: failure.severity() };
        Err(std::mem::replace(failure, echo))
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
        tracing::warn!("waited {}s for {names}: {outage}", (now - outage.since()).as_secs());
    }
}

impl AsRawFd for Driver {
    fn as_raw_fd(&self) -> RawFd {
        self.poller.as_raw_fd()
    }
}
