//! Sends checked traffic on one link or between every pair of hosts, for any length of time, in
//! constant memory.
//!
//! The dialling end of each link runs a probe, in this process or in a bench server elsewhere. A
//! [`Soak`] collects the probes' samples into [`Interval`]s, and ends with a [`SoakResult`] that
//! names the [`Suspect`] hosts and links.

mod aggregator;
mod health;
mod history;
mod hosts;
mod log;
mod probe;
mod probe_thread;
mod recorder;
mod suspects;

use std::collections::HashSet;
use std::time::{Duration, Instant};

use outrigger_transport::{self as transport, Address, Options, Poller};

use crate::context::RunContext;
use crate::hash::hash;
pub use crate::protocol::{LinkEventKind, PacketCounts, SoakCounts, Traffic};
use crate::protocol::{MAX_HOSTS, SoakRequest};
use crate::settings::{HOSTS, PEER};
use crate::{Client, Error, Machine, Stopper};
use aggregator::Aggregator;
pub use health::{Health, LinkResult};
pub use history::{EndReason, Interval, LinkEvent, SoakResult};
use history::{History, Totals};
use hosts::SoakHost;
pub use log::SoakLog;
pub(crate) use log::{LogRecord, LogReplay};
pub(crate) use probe_thread::{LEASE, ProbeThread};
pub use suspects::Suspect;

/// How long the start waits for all hosts. After that, a host that is down is reported as a
/// finding.
const START_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest time between two requests for samples.
const SAMPLE_PERIOD: Duration = Duration::from_secs(2);
/// The time between two requests for samples while the soak is ending.
const ENDING_SAMPLE_PERIOD: Duration = Duration::from_millis(20);
/// How long to wait for requested samples. Samples that take longer count in a later interval.
const SAMPLE_TIMEOUT: Duration = Duration::from_millis(500);
/// How long the end of a soak waits for the last samples of a host that is connected.
const END_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the end of a soak waits for a host that is unreachable or refuses requests.
const END_DIAL_TIMEOUT: Duration = Duration::from_secs(3);
/// A host counts as untested if it was paused for more than the soak's duration divided by this.
const MAX_PAUSE_DIVISOR: u32 = 10;

/// A soak's configuration: what to send, for how long, and how to judge the links. Start from
/// [`SoakPlan::new`].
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
    /// The default plan: messages of up to 4 MiB at full speed, stalls from one second, and a loss
    /// limit of 0.1%. An interval is one second, ten seconds or a minute, depending on `duration`.
    pub fn new(duration: Duration) -> Self {
        let interval = match duration.as_secs() {
            ..=120 => 1,
            121..=3600 => 10,
            _ => 60,
        };
        let traffic = Traffic { size: 4 << 20, bandwidth: None, stall: Duration::from_secs(1) };
        Self { duration, interval: Duration::from_secs(interval), traffic, max_loss: 0.001 }
    }

    /// The first request for a host that is to dial `peers`.
    fn request<'a>(
        &self,
        peers: impl Iterator<Item = &'a Address>,
        options: &Options,
    ) -> SoakRequest {
        SoakRequest {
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

/// A running soak test, which collects and judges the samples of all links.
///
/// Call [`next_interval`](Self::next_interval) until it returns `None`, and then
/// [`finish`](Self::finish). A [`Stopper`] ends the soak early, still with a result.
pub struct Soak {
    plan: SoakPlan,
    hosts: Vec<SoakHost>,
    /// The hosts of the servers that answered at the start.
    far_ends: Vec<Machine>,
    poller: Poller,
    stopper: Stopper,
    start: Instant,
    /// When the current interval ends.
    next_boundary: Instant,
    aggregator: Aggregator,
    history: History,
    log: Option<SoakLog>,
    /// Why the soak has ended, or `None` while it runs.
    ending: Option<EndReason>,
}

impl Soak {
    /// Soaks the link from this process to one server. Waits until that server has answered.
    pub fn to_peer(
        peer: &Address,
        plan: SoakPlan,
        options: &Options,
        stopper: &Stopper,
    ) -> Result<Self, Error> {
        let server = Client::connect(peer, options, stopper)?;
        server.check_size(plan.traffic.size)?;
        let here = SoakHost::local(plan.request([peer].into_iter(), options), options)?;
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
        if let Some(duplicate) = addresses.iter().find(|address| !seen.insert(*address)) {
            return Err(Error::Invalid(format!("{duplicate} is listed twice; check {HOSTS}")));
        }
        if !(2..=MAX_HOSTS).contains(&addresses.len()) {
            let given = addresses.len();
            return Err(Error::Invalid(format!(
                "{HOSTS} takes 2 to {MAX_HOSTS} hosts, not {given}; for one, use {PEER}"
            )));
        }
        let poller = stopper.poller(options)?;
        let host = |(index, address)| {
            let mut request =
                plan.request(addresses.iter().filter(|peer| *peer != address), options);
            // Give each address its own id: one server may be listed once for each network card.
            request.id = hash([request.id, index as u64]);
            SoakHost::remote(address, request, options, &poller, index)
        };
        let hosts = addresses.iter().enumerate().map(host).collect();
        let mut soak = Self::new(plan, hosts, poller, stopper);
        soak.await_hosts(options.reconnect_timeout)?;
        soak.far_ends = soak.hosts.iter().filter_map(SoakHost::machine).cloned().collect();
        soak.start = Instant::now();
        soak.next_boundary = soak.start;
        soak.collect(false)?;
        Ok(soak)
    }

    fn new(plan: SoakPlan, hosts: Vec<SoakHost>, poller: Poller, stopper: &Stopper) -> Self {
        let start = Instant::now();
        Self {
            plan,
            aggregator: Aggregator::new(
                hosts.iter().map(|host| (host.name.as_str(), host.peers())),
            ),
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
    pub fn log_to(&mut self, mut log: SoakLog, context: &RunContext) -> Result<(), Error> {
        log.write(&[LogRecord::Soak(context.clone())])?;
        self.log = Some(log);
        Ok(())
    }

    /// Waits for the end of the next interval. The last one lasts until every echo is back.
    pub fn next_interval(&mut self) -> Result<Option<Interval>, Error> {
        if self.ending.is_some() {
            return Ok(None);
        }
        let (interval, end) =
            (self.plan.interval.max(ENDING_SAMPLE_PERIOD), self.start + self.plan.duration);
        // After a pause of this process, skip the boundaries that have passed.
        self.next_boundary =
            (self.next_boundary + interval).max(Instant::now() + interval / 2).min(end);
        let mut at = Instant::now();
        loop {
            at = self.next_boundary.min(at + SAMPLE_PERIOD);
            self.drive(at, |soak| soak.stopper.is_stopped(), SoakHost::record_refusal)?;
            if self.stopper.is_stopped() {
                self.ending = Some(EndReason::Interrupted);
            } else if at == end {
                self.ending = Some(EndReason::Finished);
            }
            self.collect(self.ending.is_some())?;
            if self.ending.is_none() && self.hosts.iter().all(|host| host.is_done) {
                self.ending = Some(EndReason::Abandoned);
            }
            if at == self.next_boundary || self.ending.is_some() {
                break;
            }
        }
        let sent_until = at.min(Instant::now());
        if self.ending.is_some() {
            self.await_last_samples()?;
        }
        let interval =
            self.aggregator.close_interval((sent_until - self.start).as_secs_f64().max(1e-3));
        self.history.add(interval.clone());
        if let Some(mut log) = self.log.take() {
            match log.add(&interval, self.totals(), self.ending) {
                Ok(()) => self.log = Some(log),
                Err(error) => tracing::error!("{error}; the soak goes on without its log"),
            }
        }
        Ok(Some(interval))
    }

    /// The result as of the last interval.
    pub fn finish(self) -> SoakResult {
        let totals = self.totals();
        self.history.conclude(totals, self.ending.unwrap_or(EndReason::Unfinished))
    }

    fn totals(&self) -> Totals {
        self.aggregator.totals(self.plan.max_loss, |index| self.why_untested(&self.hosts[index]))
    }

    /// Why the samples of `host` are missing or incomplete, if they are.
    fn why_untested(&self, host: &SoakHost) -> Option<String> {
        if host.paused > self.start.elapsed() / MAX_PAUSE_DIVISOR {
            return Some(format!(
                "it sent nothing for {:.0?}, while it was not asked",
                host.paused
            ));
        }
        if host.is_done {
            return None;
        }
        match host.problem() {
            None if self.ending.is_some() => Some("it did not finish".into()),
            problem => problem,
        }
    }

    /// Waits a short time for all hosts to answer. If none has, waits up to `timeout` for the first.
    fn await_hosts(&mut self, timeout: Duration) -> Result<(), Error> {
        for (wait, min_hosts) in [(START_TIMEOUT.min(timeout), self.hosts.len()), (timeout, 1)] {
            let refusal = self.await_welcomes(min_hosts, wait)?;
            for host in &self.hosts {
                if let Some(problem) = host.problem() {
                    tracing::warn!("no answer from {}: {problem}", host.name);
                }
            }
            if let Some(error) = refusal {
                return Err(error);
            }
            if self.hosts_answered() > 0 {
                return Ok(());
            }
        }
        let peer = format!("every bench server of {HOSTS}");
        let cause = self.hosts[0].problem().unwrap_or_default();
        Err(transport::Error::Unreachable { peer, waited: timeout, cause }.into())
    }

    /// Waits until `min_hosts` hosts have answered, or `wait` has passed since the start. Returns early
    /// with the error of a host that refuses the soak.
    fn await_welcomes(&mut self, min_hosts: usize, wait: Duration) -> Result<Option<Error>, Error> {
        let mut refusal = None;
        let (mut until, deadline) = (self.start, self.start + wait);
        while self.hosts_answered() < min_hosts && refusal.is_none() && until < deadline {
            until = (until + SAMPLE_PERIOD).min(deadline);
            let is_over =
                |soak: &Self| soak.hosts_answered() >= min_hosts || soak.stopper.is_stopped();
            self.drive(until, is_over, |_, error| refusal = Some(error))?;
            if self.stopper.is_stopped() {
                return Err(Error::Stopped);
            }
        }
        Ok(refusal)
    }

    fn hosts_answered(&self) -> usize {
        self.hosts.iter().filter_map(SoakHost::machine).count()
    }

    /// Collects samples until every host has sent its last one or has timed out.
    fn await_last_samples(&mut self) -> Result<(), Error> {
        let since = Instant::now();
        let is_awaited = |host: &SoakHost| {
            let timeout = if host.problem().is_some() { END_DIAL_TIMEOUT } else { END_TIMEOUT };
            !host.is_done && since.elapsed() < timeout
        };
        let mut has_logged = false;
        while self.hosts.iter().any(is_awaited) {
            if !has_logged && since.elapsed() > SAMPLE_TIMEOUT {
                tracing::info!(
                    "waiting for the last echoes; a second signal ends it without a report"
                );
                has_logged = true;
            }
            self.drive(Instant::now() + ENDING_SAMPLE_PERIOD, |_| false, SoakHost::record_refusal)?;
            self.collect(true)?;
        }
        Ok(())
    }

    /// Asks every host for its samples, and waits a little for them.
    fn collect(&mut self, is_ending: bool) -> Result<(), Error> {
        let now = Instant::now();
        let was_late: Vec<_> = self.hosts.iter().map(SoakHost::is_request_pending).collect();
        for (index, host) in self.hosts.iter_mut().enumerate() {
            if let Some(samples) =
                host.request_samples((now - self.start).as_secs_f64(), is_ending)?
            {
                self.aggregator.add(index, samples);
            }
        }
        let have_answered = |soak: &Self| {
            soak.hosts
                .iter()
                .zip(&was_late)
                .all(|(host, &was_late)| was_late || !host.is_request_pending())
        };
        self.drive(
            now + SAMPLE_TIMEOUT.min(self.plan.interval / 2),
            have_answered,
            SoakHost::record_refusal,
        )
    }

    /// Drives the connections to the hosts until `until`, or until `is_over` holds. `on_refusal` is
    /// called for a host that cannot be used.
    fn drive(
        &mut self,
        until: Instant,
        is_over: impl Fn(&Self) -> bool,
        mut on_refusal: impl FnMut(&mut SoakHost, Error),
    ) -> Result<(), Error> {
        loop {
            let now = Instant::now();
            for (index, host) in self.hosts.iter_mut().enumerate() {
                loop {
                    match host.poll(now) {
                        Ok(Some(samples)) => self.aggregator.add(index, samples),
                        Ok(None) => break,
                        Err(error) => {
                            on_refusal(host, error);
                            break;
                        }
                    }
                }
            }
            if now >= until || is_over(self) {
                return Ok(());
            }
            let links = self.hosts.iter_mut().filter_map(|host| host.link()?.wake_at());
            let wake_at = links.chain([until]).min();
            self.poller.wait(wake_at, &mut |token: mio::Token, readiness| {
                if let Some(link) = self.hosts[token.0].link() {
                    link.notify(readiness);
                }
            })?;
        }
    }
}
