//! A simulated trainer: the calls that a training loop makes on a client, as a state machine.

use std::time::{Duration, Instant};

use outrigger_transport::{Address, Options, Pool};

use super::chance::Chance;
use super::workload::Workload;
use super::world::Setup;
use crate::client::driver::Driver;
use crate::client::keys::Router;
use crate::client::session::Closing;
use crate::client::{PARTING, Parcel};
use crate::wire::StepKind;
use crate::{ClientOptions, Error, Gradient, Keys};

const LONGEST_BATCH: Duration = Duration::from_millis(5);

pub struct Trainer {
    pub rank: u32,
    pub driver: Driver,
    setup: Setup,
    pool: Pool,
    /// The state: a digest of every weight that this rank has pulled.
    digest: u64,
    stage: Stage,
}

enum Stage {
    Resuming,
    Pulling([Keys; 3]),
    /// The links are still driven meanwhile, as by the client's background thread.
    Computing {
        until: Instant,
        gradients: Vec<Gradient>,
    },
    Pushing(StepKind, Vec<Gradient>),
    Finishing,
    /// Reading the last version, as for an export.
    Exporting([Keys; 3]),
    Leaving {
        until: Instant,
    },
}

impl Trainer {
    pub fn start(
        rank: u32,
        setup: Setup,
        options: &Options,
        has_record: bool,
        now: Instant,
    ) -> Self {
        let addresses: Vec<_> =
            (0..setup.layout.shards()).map(Setup::address).collect::<Vec<Address>>();
        let (dense, sparse) = addresses.split_at(setup.layout.dense as usize);
        let client = ClientOptions {
            shards: dense.into(),
            sparse_shards: sparse.into(),
            rank,
            replay_memory: setup.replay_memory,
        };
        let pool = Pool::new();
        let driver = Driver::new(&client, options, pool.clone(), now).unwrap();
        let mut trainer = Self { rank, driver, setup, pool, digest: 0, stage: Stage::Resuming };
        if has_record {
            trainer.leave(now);
        } else {
            trainer.driver.session.join(&setup.workload.job(setup.period)).unwrap();
        }
        trainer
    }

    pub fn step(&self) -> u64 {
        self.driver.session.step()
    }

    pub fn is_resuming(&self) -> bool {
        matches!(self.stage, Stage::Resuming)
    }

    pub fn is_pulling(&self) -> bool {
        matches!(self.stage, Stage::Pulling(_))
    }

    pub fn wake_at(&self) -> Option<Instant> {
        let own = match self.stage {
            Stage::Computing { until, .. } | Stage::Leaving { until } => Some(until),
            _ => self.driver.session.wake_at(),
        };
        own.into_iter().chain(self.driver.wake_at()).min()
    }

    /// Runs until it would sleep. Gives the process's result once it ends.
    pub fn run(
        &mut self,
        now: Instant,
        record: &mut Option<u64>,
        chance: &mut Chance,
    ) -> Option<Result<(), Error>> {
        loop {
            let has_news = self.driver.turn(now);
            if let Stage::Leaving { until } = self.stage {
                return (self.driver.session.has_left() || now >= until).then_some(Ok(()));
            }
            match self.driver.take_failure().and_then(|()| self.advance(now, record, chance)) {
                Ok(Some(())) => {}
                // A poll may have asked a question, which the next turn sends.
                Ok(None) if has_news | self.driver.turn(now) => {}
                Ok(None) => return None,
                Err(Error::StartOver) => self.stage = Stage::Resuming,
                Err(error) => return Some(Err(error)),
            }
        }
    }

    fn advance(
        &mut self,
        now: Instant,
        record: &mut Option<u64>,
        chance: &mut Chance,
    ) -> Result<Option<()>, Error> {
        let (workload, step) = (self.setup.workload, self.step());
        let session = &mut self.driver.session;
        match &mut self.stage {
            Stage::Resuming => {
                let Some(resume) = session.poll_resumed()? else { return Ok(None) };
                assert_eq!(resume.state.is_empty(), resume.step == 0);
                self.digest = resume.state.try_into().map_or(0, u64::from_le_bytes);
                self.begin_step()?;
            }
            Stage::Pulling(keys) => {
                let Some(pulled) = session.poll_pulled()? else { return Ok(None) };
                self.digest = workload.absorb(step, keys, &pulled, self.digest);
                let route = |keys: &[u64]| {
                    Router::default().route(keys, self.setup.layout, &self.pool).unwrap()
                };
                let mut gradients =
                    workload.gradients(self.rank, step, self.digest, &keys[1], route, &self.pool);
                if chance.one_in(3) {
                    session
                        .poll_may_push(None, now)?
                        .expect("a part that follows a pull never waits");
                    session
                        .push(&Parcel::of_each(gradients.split_off(gradients.len() / 2)), None)?;
                }
                self.stage =
                    Stage::Computing { until: now + chance.delay(LONGEST_BATCH), gradients };
            }
            Stage::Computing { until, .. } if now < *until => return Ok(None),
            Stage::Computing { gradients, .. } => {
                self.stage = Stage::Pushing(StepKind::Update, std::mem::take(gradients))
            }
            Stage::Pushing(kind, gradients) => {
                let Some(()) = session.poll_may_push(Some(*kind), now)? else { return Ok(None) };
                let state = self.digest.to_le_bytes();
                let state = if session.makes_checkpoint(*kind) { &state[..] } else { &[] };
                let weight =
                    if *kind == StepKind::Last { 0 } else { Workload::weight(self.rank, step) };
                let closing = Closing { kind: *kind, weight, state };
                session.push(&Parcel::of_each(gradients.clone()), Some(closing))?;
                self.begin_step()?;
            }
            Stage::Finishing => {
                let Some(()) = session.poll_finished(now)? else { return Ok(None) };
                self.stage = Stage::Exporting(self.pull()?);
            }
            Stage::Exporting(keys) => {
                let Some(pulled) = session.poll_pulled()? else { return Ok(None) };
                let result = workload.absorb(step, keys, &pulled, self.digest);
                assert_eq!(
                    *record.get_or_insert(result),
                    result,
                    "two processes of one rank disagree"
                );
                self.leave(now);
            }
            Stage::Leaving { .. } => unreachable!(),
        }
        Ok(Some(()))
    }

    fn begin_step(&mut self) -> Result<(), Error> {
        let (workload, step) = (self.setup.workload, self.step());
        self.stage = if self.driver.session.is_finished() {
            Stage::Finishing
        } else if step == workload.steps {
            Stage::Pushing(StepKind::Last, Vec::new())
        } else {
            Stage::Pulling(self.pull()?)
        };
        Ok(())
    }

    fn pull(&mut self) -> Result<[Keys; 3], Error> {
        let route =
            |keys: Vec<u64>| Router::default().route(&keys, self.setup.layout, &self.pool).unwrap();
        let keys = self.setup.workload.keys(self.rank, self.step()).map(route);
        self.driver.session.pull(&Workload::wants(&keys))?;
        Ok(keys)
    }

    fn leave(&mut self, now: Instant) {
        self.driver.session.leave(None);
        self.stage = Stage::Leaving { until: now + PARTING };
    }
}
