//! A simulated trainer: the calls that a training loop makes on a client, as a state machine.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::ops::Range;
use std::time::{Duration, Instant};

use outrigger_transport::{Options, Pool};

use super::rewritten;
use super::rng::SeededRng;
use super::scenario::Scenario;
use super::workload::{ExtraRead, PulledKeys, Workload};
use crate::client::LEAVE_TIMEOUT;
use crate::client::driver::ClientDriver;
use crate::client::keys::Router;
use crate::client::session::PushProgress;
use crate::{ClientOptions, Error, PendingPull, Step, StepKind};

const LONGEST_BATCH: Duration = Duration::from_millis(5);
const LONGEST_READING: Duration = Duration::from_secs(1);
/// A scan with this limit gets a whole table in one page.
const SCAN_LIMIT: usize = 1000;

/// One trainer process, which runs the workload through the shipped session and links.
pub struct SimulatedTrainer {
    pub worker: u32,
    pub ranks: Range<u32>,
    /// The rank that is being computed.
    rank: u32,
    pub driver: ClientDriver,
    scenario: Scenario,
    pool: Pool,
    /// Each rank's saved state, which is a digest of every weight that the rank has pulled.
    digests: BTreeMap<u32, u64>,
    /// Whether shard 0 has told this process that it has no job.
    pub has_found_no_job: bool,
    /// Whether shard 0's job was only in its second copy at some turn of this process.
    has_seen_a_copy: bool,
    /// The version of the last save that this process has waited for, or 0.
    pub saved_version: u64,
    /// The first rank's pull that was started a step ahead, until a step uses it.
    pull_ahead: Option<StartedPull>,
    /// A pull that nobody waits for. It is given up a step later, and may still be in flight then.
    spare_pull: Option<PendingPull>,
    stage: TrainerStage,
}

/// Where shard 0's job is safely on disk. This serves only for checks.
#[derive(Clone, Copy, PartialEq)]
pub enum StoredJob {
    Nowhere,
    /// Another shard may find the job, as when shard 0 died after it had sent version 0 to its holder,
    /// and before it named its own.
    OnlyInCopy,
    InOwnFolder,
}

/// A pull in flight, with its keys.
type StartedPull = (PulledKeys, PendingPull);

/// Where a simulated trainer is in its training loop.
enum TrainerStage {
    /// Reading data, before joining or asking for the stored job.
    Reading {
        until: Instant,
    },
    AskingForJob {
        /// Whether shard 0 had a job safely on disk when the trainer asked.
        was_stored: bool,
    },
    Resuming,
    /// Reading more of the present version, before the step's pull.
    ReadingTables(ExtraRead),
    Pulling(StartedPull),
    /// Computing the gradients. The links are still driven meanwhile, as by the client's background thread.
    Computing {
        until: Instant,
        step: Step,
    },
    Pushing(Step),
    /// Pausing between two chunks of a push, so that the trainer may die with the push half sent.
    Streaming {
        until: Instant,
        progress: PushProgress,
    },
    WaitingUntilSaved,
    Finishing,
    /// Reading the last version, as for an export.
    Exporting(StartedPull),
    Leaving {
        until: Instant,
    },
}

impl SimulatedTrainer {
    pub fn start(
        (worker, workers): (u32, NonZeroU32),
        scenario: Scenario,
        options: &Options,
        records: &[Option<u64>],
        now: Instant,
        rng: &mut SeededRng,
    ) -> Self {
        let addresses: Vec<_> = (0..scenario.layout.shards()).map(Scenario::address).collect();
        let (dense, sparse) = addresses.split_at(scenario.layout.dense as usize);
        let client = ClientOptions {
            pservers: None,
            shards: dense.into(),
            sparse_shards: sparse.into(),
            rank: worker,
            workers: Some(workers),
            replay_memory: scenario.replay_memory,
            io_threads: Some(std::num::NonZeroUsize::MIN),
        };
        let pool = Pool::new();
        let mut driver =
            ClientDriver::new(&client, options, pool.clone(), rng.next_u64(), now).unwrap();
        driver.session.dense_chunk_len = scenario.chunk_config.dense_len;
        driver.session.allows_extra_checkpoints =
            scenario.requests_checkpoints && !(worker == 0 && scenario.has_refusing_worker);
        let stage = TrainerStage::Reading { until: now };
        let ranks = crate::ranks_of_worker(worker, workers, scenario.workload.trainers);
        let mut trainer = Self {
            worker,
            rank: ranks.start,
            ranks,
            driver,
            scenario,
            pool,
            digests: BTreeMap::new(),
            has_found_no_job: false,
            has_seen_a_copy: false,
            saved_version: 0,
            pull_ahead: None,
            spare_pull: None,
            stage,
        };
        if trainer.has_recorded(records) {
            trainer.leave(now);
        }
        trainer
    }

    /// Whether all of this trainer's ranks have recorded their results.
    pub fn has_recorded(&self, records: &[Option<u64>]) -> bool {
        self.ranks.clone().all(|rank| records[rank as usize].is_some())
    }

    /// Whether some, but not all, of this trainer's ranks have pushed the present step.
    pub fn is_between_ranks(&self) -> bool {
        self.driver.session.rank() > self.driver.session.ranks().start
    }

    pub fn step(&self) -> u64 {
        self.driver.session.step()
    }

    pub fn awaits_stored_job(&self) -> bool {
        matches!(self.stage, TrainerStage::AskingForJob { was_stored: true })
    }

    pub fn is_resuming(&self) -> bool {
        matches!(self.stage, TrainerStage::Resuming)
    }

    /// Whether the trainer waits for a scan, or for a table's state.
    pub fn is_reading_tables(&self) -> bool {
        matches!(self.stage, TrainerStage::ReadingTables(_))
    }

    pub fn is_waiting_until_saved(&self) -> bool {
        matches!(self.stage, TrainerStage::WaitingUntilSaved)
    }

    /// Whether a step that can make no checkpoint waits for one all the same.
    pub fn is_waiting_for_room(&self) -> bool {
        let session = &self.driver.session;
        matches!(&self.stage, TrainerStage::Pushing(step)
            if !session.may_make_checkpoint(step.kind) && session.must_wait_for_disk(step))
    }

    pub fn is_exporting(&self) -> bool {
        matches!(self.stage, TrainerStage::Exporting(_))
    }

    pub fn is_pulling(&self) -> bool {
        matches!(self.stage, TrainerStage::Pulling(_))
    }

    pub fn has_pull_ahead(&self) -> bool {
        self.pull_ahead.as_ref().is_some_and(|(_, pull)| pull.step() > self.step())
    }

    pub fn wake_at(&self) -> Option<Instant> {
        let own = match self.stage {
            TrainerStage::Reading { until }
            | TrainerStage::Computing { until, .. }
            | TrainerStage::Streaming { until, .. }
            | TrainerStage::Leaving { until } => Some(until),
            _ => None,
        };
        own.into_iter().chain(self.driver.wake_at()).min()
    }

    /// Runs until it would sleep. Gives the process's result once it ends.
    pub fn run(
        &mut self,
        now: Instant,
        stored_job: StoredJob,
        records: &mut [Option<u64>],
        rng: &mut SeededRng,
    ) -> Option<Result<(), Error>> {
        self.has_seen_a_copy |= stored_job == StoredJob::OnlyInCopy;
        loop {
            let has_events = self.driver.turn(now);
            if let TrainerStage::Leaving { until } = self.stage {
                return (self.driver.session.has_left() || now >= until).then_some(Ok(()));
            }
            if let Err(error) = self.driver.take_failure() {
                return Some(Err(error));
            }
            match self.advance(now, stored_job, records, rng) {
                Ok(Some(())) => {}
                Ok(None) => {
                    // A poll may have made a request, which this turn sends.
                    let has_more_events = self.driver.turn(now);
                    if !has_events && !has_more_events {
                        return None;
                    }
                }
                Err(Error::StartOver) => self.stage = TrainerStage::Resuming,
                Err(error) => return Some(Err(error)),
            }
        }
    }

    /// Moves on to the next stage, or gives `None` if the trainer must wait.
    fn advance(
        &mut self,
        now: Instant,
        stored_job: StoredJob,
        records: &mut [Option<u64>],
        rng: &mut SeededRng,
    ) -> Result<Option<()>, Error> {
        let (workload, step) = (self.scenario.workload, self.step());
        let session = &mut self.driver.session;
        match &mut self.stage {
            TrainerStage::Reading { until } if now < *until => return Ok(None),
            TrainerStage::Reading { .. } if rng.one_in(3) => {
                session.describe(true)?;
                self.stage =
                    TrainerStage::AskingForJob { was_stored: stored_job == StoredJob::InOwnFolder };
            }
            TrainerStage::Reading { .. } => {
                session.join(&workload.job(self.scenario.period))?;
                self.stage = TrainerStage::Resuming;
            }
            TrainerStage::AskingForJob { was_stored } => {
                let Some(stored) = session.poll_described()? else { return Ok(None) };
                if let Some(job) = &stored {
                    assert!(
                        stored_job != StoredJob::Nowhere || self.has_seen_a_copy,
                        "a shard gave a job that is not safely on its disk"
                    );
                    assert_eq!(*job, workload.job(self.scenario.period));
                } else {
                    assert!(!*was_stored, "a shard whose folder holds a job said that it has none");
                    self.has_found_no_job = true;
                }
                self.stage = TrainerStage::Reading { until: now + rng.delay(LONGEST_READING) };
            }
            TrainerStage::Resuming => {
                let Some(resume) = session.poll_resumed()? else { return Ok(None) };
                let states = [resume.state].into_iter().chain(resume.further_states);
                for (rank, state) in self.ranks.clone().zip(states) {
                    assert_eq!(state.is_empty(), resume.step == 0);
                    self.digests.insert(rank, state.try_into().map_or(0, u64::from_le_bytes));
                }
                self.begin_step(rng)?;
            }
            TrainerStage::ReadingTables(read) => {
                if let Some((table, content)) = read.scanned() {
                    let Some(page) = session.poll_scanned(table, content, SCAN_LIMIT)? else {
                        return Ok(None);
                    };
                    workload.check_scan(step, content, &page);
                } else {
                    let Some(state) = session.poll_inspected()? else { return Ok(None) };
                    workload.check_table_state(step, &state);
                }
                self.stage = TrainerStage::Pulling(self.pull(rng)?);
            }
            TrainerStage::Pulling((keys, pull)) => {
                let Some(pulled) = session.poll_pulled(pull)? else { return Ok(None) };
                let digest = workload.check_pull(step, keys, &pulled, self.digests[&self.rank]);
                self.digests.insert(self.rank, digest);
                let route = |keys: &[u64]| {
                    Router::new(0).route(keys, self.scenario.layout, &self.pool).unwrap()
                };
                let mut step = workload.step(self.rank, step, digest, &keys[1], route, &self.pool);
                step.insists_on_checkpoint = rng.one_in(8);
                step.requests_checkpoint = self.scenario.requests_checkpoints && rng.one_in(6);
                if rng.one_in(3) {
                    session.poll_may_push(None)?.expect("a part that follows a pull never waits");
                    let ahead = step.gradients.split_off(step.gradients.len() / 2);
                    let progress = session.push(&Step::update(ahead, 0), None)?;
                    assert!(matches!(progress, PushProgress::Done));
                }
                self.stage =
                    TrainerStage::Computing { until: now + rng.delay(LONGEST_BATCH), step };
            }
            TrainerStage::Computing { until, .. } if now < *until => return Ok(None),
            TrainerStage::Computing { step, .. } => {
                self.stage = TrainerStage::Pushing(std::mem::take(step))
            }
            TrainerStage::Pushing(step) => {
                let Some(()) = session.poll_may_push(Some(step))? else {
                    return Ok(None);
                };
                let state = self.digests[&self.rank].to_le_bytes();
                let state = if session.may_make_checkpoint(step.kind) { &state[..] } else { &[] };
                let progress = session.push(step, Some(state))?;
                if !matches!(progress, PushProgress::Done) {
                    self.stage = TrainerStage::Streaming { until: now, progress };
                } else if step.kind == StepKind::Save
                    && self.rank + 1 == self.ranks.end
                    && rng.one_in(2)
                {
                    self.stage = TrainerStage::WaitingUntilSaved;
                } else {
                    self.begin_step(rng)?;
                }
            }
            TrainerStage::Streaming { until, .. } if now < *until => return Ok(None),
            TrainerStage::Streaming { until, progress } => {
                match std::mem::replace(progress, PushProgress::Done) {
                    PushProgress::Streaming(stream) => *progress = session.push_chunk(stream)?,
                    PushProgress::Done => return self.begin_step(rng).map(Some),
                    PushProgress::NotFinite(table) => panic!("{table} has diverged"),
                }
                *until = if rng.one_in(4) { now + rng.delay(LONGEST_BATCH) } else { now };
            }
            TrainerStage::WaitingUntilSaved => {
                let Some(()) = session.poll_saved()? else { return Ok(None) };
                self.saved_version = step;
                self.begin_step(rng)?;
            }
            TrainerStage::Finishing => {
                let Some(()) = session.poll_finished()? else { return Ok(None) };
                self.stage = TrainerStage::Exporting(self.pull(rng)?);
            }
            TrainerStage::Exporting((keys, pull)) => {
                let Some(pulled) = session.poll_pulled(pull)? else { return Ok(None) };
                let result = workload.check_pull(step, keys, &pulled, self.digests[&self.rank]);
                assert_eq!(
                    *records[self.rank as usize].get_or_insert(result),
                    result,
                    "two processes of one rank disagree"
                );
                self.rank += 1;
                if self.ranks.contains(&self.rank) {
                    self.stage = TrainerStage::Exporting(self.pull(rng)?);
                } else {
                    self.leave(now);
                }
            }
            TrainerStage::Leaving { .. } => unreachable!(),
        }
        Ok(Some(()))
    }

    fn begin_step(&mut self, rng: &mut SeededRng) -> Result<(), Error> {
        let (workload, step) = (self.scenario.workload, self.step());
        self.rank = self.driver.session.rank();
        self.stage = if self.driver.session.is_finished() {
            TrainerStage::Finishing
        } else if step == workload.steps {
            TrainerStage::Pushing(Step::new(StepKind::Last))
        } else if rng.one_in(3) {
            let (read, session) = (rng.pick(&ExtraRead::ALL).unwrap(), &mut self.driver.session);
            match read.scanned() {
                Some((table, content)) => session.scan(table, content, None, SCAN_LIMIT)?,
                None => session.inspect(rewritten::TABLE)?,
            }
            TrainerStage::ReadingTables(read)
        } else {
            TrainerStage::Pulling(self.pull(rng)?)
        };
        Ok(())
    }

    /// Gives the present step's pull, which may have been started a step ago. It mostly starts the
    /// next step's pull too.
    fn pull(&mut self, rng: &mut SeededRng) -> Result<StartedPull, Error> {
        if self.rank > self.ranks.start {
            return self.start_pull(false);
        }
        let spare = rng.one_in(8).then(|| self.start_pull(rng.one_in(2))).transpose()?;
        self.spare_pull = spare.map(|(_, pull)| pull);
        let session = &self.driver.session;
        let usable = self.pull_ahead.take().filter(|(_, pull)| session.can_wait(pull));
        let present = match usable.filter(|_| !rng.one_in(8)) {
            Some(started) => started,
            None => self.start_pull(false)?,
        };
        if self.scenario.looks_ahead && !rng.one_in(6) {
            self.pull_ahead = Some(self.start_pull(true)?);
        }
        Ok(present)
    }

    fn start_pull(&mut self, is_ahead: bool) -> Result<StartedPull, Error> {
        let route =
            |keys: Vec<u64>| Router::new(0).route(&keys, self.scenario.layout, &self.pool).unwrap();
        let step = self.step() + u64::from(is_ahead);
        let keys = self.scenario.workload.keys(self.rank, step).map(route);
        let pull = self.driver.session.start_pull(&Workload::wants(&keys), is_ahead)?;
        Ok((keys, pull))
    }

    fn leave(&mut self, now: Instant) {
        self.driver.session.say_goodbye();
        self.stage = TrainerStage::Leaving { until: now + LEAVE_TIMEOUT };
    }
}
