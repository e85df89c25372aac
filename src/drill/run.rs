//! Sees one run of the job through, under faults or without.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use outrigger_bench::drill::{Audit, Director, Entry, Horizon, Plan};
use outrigger_bench::proxy::Proxy;
use outrigger_trainer::Report;
use outrigger_transport::{Address, Damage};

use super::Flags;
use crate::children::Children;
use crate::job::{Event, Job, Settings};
use outrigger_cluster::Failure;

const TICK: Duration = Duration::from_millis(5);

/// What a run under faults came to.
pub struct Disturbed {
    pub audit: Audit,
    pub timeline: Vec<Entry>,
    /// The connections that a process logged as lost to a damaged frame.
    pub damage_reports: u64,
}

pub struct Run<'a> {
    flags: &'a Flags,
    settings: &'a Settings,
    job: Job<'a>,
    horizon_file: PathBuf,
    /// `train` pays it no heed, and ends with its data.
    horizon: Horizon,
    /// A rank's audit with a finding, which ends the run.
    failed: Option<Audit>,
}

impl<'a> Run<'a> {
    pub fn start(
        children: &'a mut Children,
        flags: &'a Flags,
        settings: &'a Settings,
        folder: PathBuf,
    ) -> Result<Self, Failure> {
        fs::create_dir(&folder).map_err(Failure::cannot(format_args!("make {folder:?}")))?;
        let horizon_file = folder.join("horizon");
        let horizon = Horizon::new(horizon_file.clone());
        let job = Job::start(children, settings, folder)?;
        Ok(Self { flags, settings, job, horizon_file, horizon, failed: None })
    }

    /// `steps` is the length of the drill's own job.
    pub fn undisturbed(mut self, steps: u64) -> Result<Audit, Failure> {
        self.move_horizon(|horizon| horizon.end_at(steps))?;
        let command = self.flags.trainer_command(&self.horizon_file, false);
        self.job.start_trainers(&command, &self.job.addresses())?;
        while self.is_running() {
            self.poll(Duration::MAX)?;
        }
        self.finish()
    }

    /// Shows each fault once the job has recovered from it.
    pub fn under_faults(
        mut self,
        plan: &Plan,
        mut show: impl FnMut(&Entry) -> Result<(), Failure>,
    ) -> Result<Disturbed, Failure> {
        let (mut addresses, mut proxies) = (self.job.addresses(), Vec::new());
        if plan.kinds.iter().any(|kind| kind.needs_proxy()) {
            proxies = addresses.iter().map(|it| self.proxy_to(it)).collect::<Result<_, _>>()?;
            addresses = proxies.iter().map(|proxy| proxy.address().into()).collect();
        }
        let mut director = Director::new(plan.clone(), proxies);
        self.move_horizon(|horizon| horizon.keep_ahead_of(0))?;
        let command = self.flags.trainer_command(&self.horizon_file, true);
        self.job.start_trainers(&command, &addresses)?;

        let (mut has_begun, mut shown, mut damage_reports) = (false, 0, 0);
        while self.is_running() {
            match self.poll(TICK)? {
                Some(Event::Reached { trainer, step, at }) => {
                    director.note_step(trainer, step, at);
                    self.move_horizon(|horizon| horizon.keep_ahead_of(step))?;
                    has_begun = has_begun || self.has_grown();
                }
                Some(Event::Logged { text, .. }) => damage_reports += u64::from(is_damage(&text)),
                Some(Event::Ended { .. }) | None => {}
            }
            if has_begun && self.is_running() {
                director.turn(&mut self.job)?;
            }
            if director.is_done() {
                self.move_horizon(|horizon| horizon.end_at(0))?;
            }
            director.recovered()[shown..].iter().try_for_each(&mut show)?;
            shown = director.recovered().len();
        }
        let audit = self.finish()?;
        let timeline = director.finish();
        timeline[shown..].iter().try_for_each(show)?;
        Ok(Disturbed { audit, timeline, damage_reports })
    }

    fn is_running(&self) -> bool {
        self.failed.is_none() && self.job.is_running()
    }

    fn poll(&mut self, patience: Duration) -> Result<Option<Event>, Failure> {
        let event = self.job.poll(patience)?;
        if let Some(Event::Ended { stdout }) = &event {
            let audit = serde_json::from_str::<Audit>(stdout).ok();
            self.failed = audit.filter(|audit| !audit.findings.is_empty());
        }
        Ok(event)
    }

    /// A pserver that was killed after a goodbye would stay for the whole `reconnect_timeout`.
    fn finish(mut self) -> Result<Audit, Failure> {
        let audit = match self.failed.take() {
            Some(failed) => failed,
            None if self.flags.config().is_some() => {
                let Report { steps, samples, .. } = self.job.report(0)?;
                Audit::of_model(steps, samples, self.job.model_digest()?)
            }
            None => {
                let ranks = (0..self.settings.trainers).map(|rank| self.job.report(rank));
                Audit::of_ranks(&ranks.collect::<Result<Vec<_>, _>>()?)
            }
        };
        self.job.halt().map(|()| audit)
    }

    fn has_grown(&self) -> bool {
        let mut sizes = (0..self.settings.pservers).map(|index| self.job.checkpoint_bytes(index));
        self.flags.min_checkpoint().is_none_or(|least| sizes.all(|size| size >= Some(least)))
    }

    fn proxy_to(&self, pserver: &Address) -> Result<Proxy, Failure> {
        let pserver = SocketAddr::new(self.settings.host, pserver.port());
        Proxy::start((Ipv4Addr::LOCALHOST, 0).into(), pserver)
            .map_err(Failure::cannot("start a proxy"))
    }

    fn move_horizon(
        &mut self,
        change: impl FnOnce(&mut Horizon) -> io::Result<()>,
    ) -> Result<(), Failure> {
        change(&mut self.horizon)
            .map_err(Failure::cannot(format_args!("write {:?}", self.horizon_file)))
    }
}

/// A process's counters die with it, and its log does not.
fn is_damage(line: &str) -> bool {
    let by_one_bit = [Damage::Magic, Damage::HeaderCrc, Damage::PayloadCrc];
    line.starts_with("lost ") && by_one_bit.iter().any(|damage| line.contains(&damage.to_string()))
}
