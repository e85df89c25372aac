//! Checked traffic on one link or between every pair of hosts, for any time, in constant memory.
//!
//! The dialling end of each link runs a probe, here or in a server elsewhere. A [`Soak`] collects
//! their samples into [`Interval`]s, and ends with a [`SoakResult`] that names its [`Suspect`]s.

mod blame;
mod history;
mod hosts;
mod link;
mod log;
mod notebook;
mod probe;
mod probes;
mod tally;

use std::collections::HashSet;
use std::time::{Duration, Instant};

use outrigger_transport::{self as transport, Address, Options, Poller};

use crate::context::Context;
use crate::hash::hash;
pub use crate::protocol::{Counts, EventKind, Packets, Traffic};
use crate::protocol::{MAX_HOSTS, Order};
use crate::{Client, Error, Machine, Stopper};
pub use blame::Suspect;
pub use history::{Ending, Event, Interval, SoakResult};
use history::{History, Standing};
use hosts::Host;
pub use link::{Health, LinkResult};
pub use log::Log;
pub(crate) use log::{Record, Replay};
pub(crate) use probes::{LEASE, Probes};
use tally::Tally;

/// How long the start waits for all hosts. One that is down is a finding, and no reason to wait.
const GATHERING: Duration = Duration::from_secs(10);
/// The longest time between two rounds of samples, and between two at the end.
const ROUND: Duration = Duration::from_secs(2);
const LAST_ROUND: Duration = Duration::from_millis(20);
/// Samples that take longer count in a later interval.
const LATE: Duration = Duration::from_millis(500);
/// How long the end waits for a host that can be asked, and for one that cannot.
const LAST_WORDS: Duration = Duration::from_secs(60);
const LAST_DIAL: Duration = Duration::from_secs(3);
/// A host is untested if it paused for more than one part in this many.
const MOST_PAUSED: u32 = 10;

/// What to send, for how long, and how to judge it. Start from [`SoakPlan::new`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SoakPlan {
    /// How long to send.
    pub duration: Duration,
    /// The length of an [`Interval`].
    pub interval: Duration,
    /// What to send.
    pub traffic: Traffic,
    /// A link that loses a larger share of its packets is degraded.
    pub max_loss: f64,
}

impl SoakPlan {
    /// Messages of up to 4 MiB as fast as they go, stalls from one second, a loss of 0.1%, and
    /// intervals of one second, ten seconds or a minute.
    pub fn new(duration: Duration) -> Self {
        let interval = match duration.as_secs() {
            ..=120 => 1,
            121..=3600 => 10,
            _ => 60,
        };
        let traffic = Traffic { size: 4 << 20, bandwidth: None, stall: Duration::from_secs(1) };
        Self { duration, interval: Duration::from_secs(interval), traffic, max_loss: 0.001 }
    }

    fn order<'a>(&self, peers: impl Iterator<Item = &'a Address>, options: &Options) -> Order {
        Order {
            id: options.incarnation,
            round: 0,
            peers: peers.map(|peer| (peer.host().into(), peer.port())).collect(),
            traffic: self.traffic,
            reconnect_timeout: options.reconnect_timeout,
            seconds: 0.0,
            is_ending: false,
        }
    }
}

/// A running soak. Call [`next_interval`](Self::next_interval) until `None`, then [`finish`](Self::finish).
/// A stop ends it early, with a result all the same.
pub struct Soak {
    plan: SoakPlan,
    hosts: Vec<Host>,
    far_ends: Vec<Machine>,
    poller: Poller,
    stopper: Stopper,
    start: Instant,
    next_boundary: Instant,
    tally: Tally,
    history: History,
    log: Option<Log>,
    ending: Option<Ending>,
}

impl Soak {
    /// Soaks the link from here to one server, once that has answered.
    pub fn to_peer(
        peer: &Address,
        plan: SoakPlan,
        options: &Options,
        stopper: &Stopper,
    ) -> Result<Self, Error> {
        let server = Client::connect(peer, options, stopper)?;
        server.check_size(plan.traffic.size)?;
        let here = Host::here(plan.order([peer].into_iter(), options), options)?;
        let soak = Self::new(plan, vec![here], stopper.poller(options)?, stopper);
        Ok(Self { far_ends: vec![server.far_end().clone()], ..soak })
    }

    /// Has the server at each address soak its link to every other, all at once.
    pub fn among(
        addresses: &[Address],
        plan: SoakPlan,
        options: &Options,
        stopper: &Stopper,
    ) -> Result<Self, Error> {
        let mut seen = HashSet::new();
        if let Some(twice) = addresses.iter().find(|address| !seen.insert(*address)) {
            return Err(Error::Invalid(format!("{twice} is listed twice; check --hosts")));
        }
        if !(2..=MAX_HOSTS).contains(&addresses.len()) {
            let given = addresses.len();
            return Err(Error::Invalid(format!(
                "--hosts takes 2 to {MAX_HOSTS} hosts, not {given}; for one, use --peer"
            )));
        }
        let poller = stopper.poller(options)?;
        let host = |(index, address)| {
            let mut order = plan.order(addresses.iter().filter(|peer| *peer != address), options);
            // One server may be listed under two names, as for each of its cards.
            order.id = hash([order.id, index as u64]);
            Host::there(address, order, options, &poller, index)
        };
        let hosts = addresses.iter().enumerate().map(host).collect();
        let mut soak = Self::new(plan, hosts, poller, stopper);
        soak.gather(options.reconnect_timeout)?;
        soak.far_ends = soak.hosts.iter().filter_map(Host::machine).cloned().collect();
        soak.start = Instant::now();
        soak.next_boundary = soak.start;
        soak.collect(false)?;
        Ok(soak)
    }

    fn new(plan: SoakPlan, hosts: Vec<Host>, poller: Poller, stopper: &Stopper) -> Self {
        let start = Instant::now();
        Self {
            plan,
            tally: Tally::new(hosts.iter().map(|host| (host.name.as_str(), host.peers()))),
            hosts,
            far_ends: Vec::new(),
            poller,
            stopper: stopper.clone(),
            start,
            next_boundary: start,
            history: History::default(),
            log: None,
            ending: None,
        }
    }

    /// The servers that answered at the start.
    pub fn far_ends(&self) -> &[Machine] {
        &self.far_ends
    }

    /// Writes `context` to `log`, and from now on each interval.
    pub fn log_to(&mut self, mut log: Log, context: &Context) -> Result<(), Error> {
        log.write(&[Record::Soak(context.clone())])?;
        self.log = Some(log);
        Ok(())
    }

    /// Waits for the end of the next interval. The last one lasts until every echo is back.
    pub fn next_interval(&mut self) -> Result<Option<Interval>, Error> {
        if self.ending.is_some() {
            return Ok(None);
        }
        let (interval, end) = (self.plan.interval.max(LAST_ROUND), self.start + self.plan.duration);
        // After a pause of this process, skip the boundaries that have passed.
        self.next_boundary =
            (self.next_boundary + interval).max(Instant::now() + interval / 2).min(end);
        let mut at = Instant::now();
        loop {
            at = self.next_boundary.min(at + ROUND);
            self.drive(at, |soak| soak.stopper.is_stopped(), Host::blame)?;
            self.ending = self.stopper.is_stopped().then_some(Ending::Interrupted);
            self.ending = self.ending.or((at == end).then_some(Ending::Finished));
            self.collect(self.ending.is_some())?;
            let is_abandoned = self.hosts.iter().all(|host| host.is_done);
            self.ending = self.ending.or(is_abandoned.then_some(Ending::Abandoned));
            if at == self.next_boundary || self.ending.is_some() {
                break;
            }
        }
        let sent_until = at.min(Instant::now());
        if self.ending.is_some() {
            self.await_last_samples()?;
        }
        let interval = self.tally.close_interval((sent_until - self.start).as_secs_f64().max(1e-3));
        self.history.add(interval.clone());
        if let Some(mut log) = self.log.take() {
            match log.add(&interval, self.standing(), self.ending) {
                Ok(()) => self.log = Some(log),
                Err(error) => tracing::error!("{error}; the soak goes on without its log"),
            }
        }
        Ok(Some(interval))
    }

    /// The result as of the last interval.
    pub fn finish(self) -> SoakResult {
        let standing = self.standing();
        self.history.conclude(standing, self.ending.unwrap_or(Ending::Unfinished))
    }

    fn standing(&self) -> Standing {
        self.tally.standing(self.plan.max_loss, |index| {
            let host = &self.hosts[index];
            if host.paused > self.start.elapsed() / MOST_PAUSED {
                return Some(format!(
                    "it sent nothing for {:.0?}, while it was not asked",
                    host.paused
                ));
            }
            let host = Some(host).filter(|host| !host.is_done)?;
            host.problem().or_else(|| self.ending.map(|_| "it did not finish".into()))
        })
    }

    /// Waits until all hosts have answered, or some have and the others have had their time.
    fn gather(&mut self, patience: Duration) -> Result<(), Error> {
        let answered = |soak: &Self| soak.hosts.iter().filter_map(Host::machine).count();
        let mut refusal = None;
        for (wait, enough) in [(GATHERING.min(patience), self.hosts.len()), (patience, 1)] {
            let mut until = self.start;
            while answered(self) < enough && refusal.is_none() && until < self.start + wait {
                until = (until + ROUND).min(self.start + wait);
                let is_over = |soak: &Self| answered(soak) >= enough || soak.stopper.is_stopped();
                self.drive(until, is_over, |_, error| refusal = Some(error))?;
                if self.stopper.is_stopped() {
                    return Err(Error::Stopped);
                }
            }
            for (host, problem) in
                self.hosts.iter().filter_map(|host| Some((&host.name, host.problem()?)))
            {
                tracing::warn!("no answer from {host}: {problem}");
            }
            if answered(self) > 0 || refusal.is_some() {
                return refusal.map_or(Ok(()), Err);
            }
        }
        let (peer, cause) =
            ("every bench server of --hosts".into(), self.hosts[0].problem().unwrap_or_default());
        Err(transport::Error::Unreachable { peer, waited: patience, cause }.into())
    }

    fn await_last_samples(&mut self) -> Result<(), Error> {
        let since = Instant::now();
        let is_awaited = |host: &Host| {
            !host.is_done
                && since.elapsed() < if host.problem().is_some() { LAST_DIAL } else { LAST_WORDS }
        };
        let mut notice =
            Some("waiting for the last echoes; a second signal ends it without a report");
        while self.hosts.iter().any(is_awaited) {
            if let Some(notice) = notice.take_if(|_| since.elapsed() > LATE) {
                tracing::info!("{notice}");
            }
            self.drive(Instant::now() + LAST_ROUND, |_| false, Host::blame)?;
            self.collect(true)?;
        }
        Ok(())
    }

    /// Asks every host for its samples, and waits a little for them.
    fn collect(&mut self, is_ending: bool) -> Result<(), Error> {
        let now = Instant::now();
        let was_late: Vec<_> = self.hosts.iter().map(Host::is_asked).collect();
        for (index, host) in self.hosts.iter_mut().enumerate() {
            if let Some(samples) = host.ask((now - self.start).as_secs_f64(), is_ending)? {
                self.tally.add(index, samples);
            }
        }
        let have_answered = |soak: &Self| {
            soak.hosts.iter().zip(&was_late).all(|(host, &was_late)| was_late || !host.is_asked())
        };
        self.drive(now + LATE.min(self.plan.interval / 2), have_answered, Host::blame)
    }

    /// Serves the connections to the hosts until `until`, or until it `is_over`.
    fn drive(
        &mut self,
        until: Instant,
        is_over: impl Fn(&Self) -> bool,
        mut refused: impl FnMut(&mut Host, Error),
    ) -> Result<(), Error> {
        loop {
            let now = Instant::now();
            for (index, host) in self.hosts.iter_mut().enumerate() {
                while let Some(samples) = host.poll(now).unwrap_or_else(|error| {
                    refused(host, error);
                    None
                }) {
                    self.tally.add(index, samples);
                }
            }
            if now >= until || is_over(self) {
                return Ok(());
            }
            let links = self.hosts.iter_mut().filter_map(|host| host.link()?.wake_at());
            let wake_at = links.chain([until]).min();
            self.poller.wait(wake_at, &mut |token: mio::Token, readiness| {
                self.hosts[token.0].link().into_iter().for_each(|link| link.notify(readiness));
            })?;
        }
    }
}
