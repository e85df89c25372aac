//! The drill's own job: two ledgers to count updates in, and two tables with real gradients.
//!
//! Sums of integers hide the order of additions and the optimizer's state. So the other gradients
//! depend on every bit that their rank has ever pulled, and go through momentum and Adam.

use std::str::FromStr;

use outrigger_pserver::{
    Client, Error, Gradient, Init, Job, Keys, Optimizer, PendingPull, Period, Pulled, Resume,
    Shape, Stats, Table, Want,
};

use super::audit::Audit;
use super::ledger::Ledger;
use crate::hash::{hash, mix};

/// One step in this many has a plain pull, so that faults meet both kinds. The others pull ahead.
const PLAIN_PULL_PERIOD: u64 = 5;

// The numbers of the job's four tables.
const DENSE_LEDGER: usize = 0;
const SPARSE_LEDGER: usize = 1;
const DENSE: usize = 2;
const SPARSE: usize = 3;

/// Large enough that a shard's part of the dense table takes several reads from a socket.
const DENSE_LEN: u64 = 32 << 10;
/// The number of distinct keys in the sparse table.
const ROWS: u64 = 4096;
/// The values in a row of the sparse table.
const WIDTH: usize = 8;
/// The keys that a rank draws in each step.
const BATCH_KEYS: u64 = 32;
const SABOTAGED_STEP: u64 = 20;

/// A wrong push made on purpose, by the last rank at step 20, to show that the audit notices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    /// The push adds nothing to the ledgers.
    Drop,
    /// The push adds to the ledgers twice.
    Double,
    /// The ledgers are right, and one real gradient is not.
    Nudge,
}

impl Sabotage {
    /// The sabotage's name in options.
    pub fn name(self) -> &'static str {
        match self {
            Self::Drop => "drop",
            Self::Double => "double",
            Self::Nudge => "nudge",
        }
    }
}

impl FromStr for Sabotage {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let found = [Self::Drop, Self::Double, Self::Nudge]
            .into_iter()
            .find(|sabotage| sabotage.name() == text);
        found.ok_or("choose drop, double or nudge")
    }
}

/// The drill's own job, which each worker runs in place of a model.
pub struct Workload {
    job: Job,
    ledger: Ledger,
    ledger_keys: Vec<u64>,
    sabotage: Option<Sabotage>,
}

/// The pull of one step's weights, with its keys.
struct StartedPull {
    rank: u32,
    /// The number of updates that the weights must have had.
    step: u64,
    batch: Keys,
    cells: Keys,
    pull: PendingPull,
}

/// What a rank has pulled for one step.
struct PulledStep {
    audit: Audit,
    /// A hash of the real tables' bits, in this pull and all before it. It is the rank's state.
    history: u64,
    batch: Keys,
    pulled: Pulled,
}

impl Workload {
    /// The most ranks for which the ledgers' sums are exact.
    pub const MAX_TRAINERS: u32 = 256;

    /// A job that begins on `shards` shards, each of which holds both kinds of table.
    pub fn new(
        trainers: u32,
        shards: usize,
        seed: u64,
        checkpoint_period: u64,
        sabotage: Option<Sabotage>,
    ) -> Self {
        let ledger = Ledger::new(trainers, shards);
        let counting = (Init::Constant(0.0), Optimizer::Sgd { rate: 1.0 });
        let random = Init::Uniform { bound: 1.0 };
        let momentum = Optimizer::Momentum { rate: 0.01, momentum: 0.9 };
        let adam = Optimizer::Adam { rate: 0.01, beta1: 0.9, beta2: 0.999, epsilon: 1e-8 };
        let tables = [
            ("dense ledger", Shape::Dense { len: ledger.len() as u64 }, counting),
            ("sparse ledger", Shape::Sparse { width: 1, rows: None }, counting),
            ("dense", Shape::Dense { len: DENSE_LEN }, (random, momentum)),
            ("sparse", Shape::Sparse { width: WIDTH as u32, rows: None }, (random, adam)),
        ]
        .map(|(name, shape, (init, optimizer))| Table::new(name, shape, init, optimizer));
        let checkpoint_period = Period::Exactly(checkpoint_period);
        let mut job = Job::new(trainers, tables.into());
        (job.seed, job.checkpoint_period) = (seed, checkpoint_period);
        Self { job, ledger_keys: ledger.keys(), ledger, sabotage }
    }

    /// Runs the job to its end as the client's ranks, and gives their audits. The first pull with a
    /// finding ends the run, with only that audit.
    ///
    /// `includes` says whether a step, from 0, is part of the job, and must tell every rank the same.
    /// After each push, `observe` gets the number of steps and the client's counters.
    pub fn run<E: From<Error>>(
        &self,
        client: &mut Client,
        mut includes: impl FnMut(u64) -> Result<bool, E>,
        mut observe: impl FnMut(u64, Stats),
    ) -> Result<Vec<Audit>, E> {
        let (mut step, mut histories) = resume_position(client.join(&self.job)?)?;
        let mut ahead = None;
        loop {
            let outcome = match includes(step)? {
                true => self.take_steps(client, step, &mut histories, &mut ahead),
                false => self.conclude(client, step, &histories).map(Some),
            };
            match outcome {
                Ok(Some(audits)) => return Ok(audits),
                Ok(None) => {
                    step += 1;
                    observe(step, client.stats());
                }
                Err(Error::StartOver) => (step, histories) = resume_position(client.resume()?)?,
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Takes one step for each rank. Returns an audit only if a pull shows something wrong.
    /// `ahead` carries the first rank's next pull from one call to the next.
    fn take_steps(
        &self,
        client: &mut Client,
        step: u64,
        histories: &mut [u64],
        ahead: &mut Option<StartedPull>,
    ) -> Result<Option<Vec<Audit>>, Error> {
        let mut started = ahead.take().filter(|started| client.can_wait(&started.pull));
        for (rank, history) in client.ranks().zip(histories) {
            let started = started.take().map_or_else(|| self.start_pull(client, rank, step), Ok)?;
            if rank == client.ranks().start && !(step + 1).is_multiple_of(PLAIN_PULL_PERIOD) {
                *ahead = Some(self.start_pull(client, rank, step + 1)?);
            }
            if let Some(audit) = self.take_step(client, started, history)? {
                return Ok(Some(vec![audit]));
            }
        }
        Ok(None)
    }

    /// Waits for one rank's pull, and pushes that rank's step.
    fn take_step(
        &self,
        client: &mut Client,
        started: StartedPull,
        history: &mut u64,
    ) -> Result<Option<Audit>, Error> {
        let step = started.step;
        let pulled_step = self.wait_and_check(client, started, *history)?;
        if !pulled_step.audit.findings.is_empty() {
            return Ok(Some(pulled_step.audit));
        }
        *history = pulled_step.history;
        let is_saboteur = step == SABOTAGED_STEP && client.rank() + 1 == self.job.trainers;
        let sabotage = self.sabotage.filter(|_| is_saboteur);
        let gradients = [
            self.ledger_gradients(client, step, sabotage)?,
            real_gradients(client, pulled_step, sabotage)?,
        ];
        client.push(gradients.concat(), 1, || history.to_le_bytes().into())?;
        Ok(None)
    }

    /// Finishes the job, and audits each rank.
    fn conclude(
        &self,
        client: &mut Client,
        steps: u64,
        histories: &[u64],
    ) -> Result<Vec<Audit>, Error> {
        for history in histories {
            client.finish(|| history.to_le_bytes().into())?;
        }
        let ranks = client.ranks().zip(histories);
        ranks.map(|(rank, &history)| self.audit_end(client, rank, steps, history)).collect()
    }

    /// Checks the ledgers of a finished job, and hashes the final weights.
    fn audit_end(
        &self,
        client: &mut Client,
        rank: u32,
        steps: u64,
        history: u64,
    ) -> Result<Audit, Error> {
        let started = self.start_pull(client, rank, steps)?;
        let PulledStep { mut audit, history, .. } =
            self.wait_and_check(client, started, history)?;
        let mut digest = blake3::Hasher::new();
        digest.update(&history.to_le_bytes());
        let mut after = None;
        loop {
            let page = client.scan(SPARSE, after, ROWS as usize)?;
            for (key, row) in page.keys.iter().zip(page.values.chunks(WIDTH)) {
                digest.update(&key.to_le_bytes()).update(bytemuck::cast_slice(row));
            }
            let Some(&last) = page.keys.last() else { break };
            after = Some(last);
        }
        audit.digest = audit.findings.is_empty().then(|| digest.finalize().to_string());
        Ok(audit)
    }

    /// Starts to pull all four tables, for the present step or the next.
    fn start_pull(&self, client: &mut Client, rank: u32, step: u64) -> Result<StartedPull, Error> {
        let key = |index| mix(hash([rank.into(), step, index]) % ROWS);
        let batch = client.route(&(0..BATCH_KEYS).map(key).collect::<Vec<_>>())?;
        let cells = client.route(&self.ledger_keys)?;
        let wants = [
            Want::Dense(DENSE_LEDGER),
            Want::Rows(SPARSE_LEDGER, &cells),
            Want::Dense(DENSE),
            Want::Rows(SPARSE, &batch),
        ];
        let is_ahead = step > client.step();
        let pull =
            if is_ahead { client.start_pull_ahead(&wants) } else { client.start_pull(&wants) }?;
        Ok(StartedPull { rank, step, batch, cells, pull })
    }

    /// Waits for a pull, and checks the ledgers.
    fn wait_and_check(
        &self,
        client: &mut Client,
        StartedPull { rank, step, batch, cells, pull }: StartedPull,
        history: u64,
    ) -> Result<PulledStep, Error> {
        let pulled = client.wait(&pull)?;
        let values = |table: usize| pulled.values[table].as_slice::<f32>();
        let sparse_ledger = in_given_order(values(SPARSE_LEDGER), &cells, 1);
        let mut audit = self.ledger.audit(step, values(DENSE_LEDGER), &sparse_ledger);
        let Pulled { updates, total_weight, .. } = pulled;
        if (updates, total_weight) != (step, step * u64::from(self.job.trainers)) {
            let counts = format!("{total_weight} pushes in {updates} steps");
            audit.findings.push(format!("shard 0 at version {step} has counted {counts}"));
        }
        let rows = in_given_order(values(SPARSE), &batch, WIDTH);
        let bits = values(DENSE).iter().chain(&rows).map(|weight| weight.to_bits().into());
        let history = hash([history, rank.into()].into_iter().chain(bits));
        Ok(PulledStep { audit, history, batch, pulled })
    }

    /// The gradients that add this rank's increments of `step` to both ledgers.
    fn ledger_gradients(
        &self,
        client: &Client,
        step: u64,
        sabotage: Option<Sabotage>,
    ) -> Result<[Gradient; 2], Error> {
        let times = match sabotage {
            Some(Sabotage::Drop) => 0.0,
            Some(Sabotage::Double) => 2.0,
            Some(Sabotage::Nudge) | None => 1.0,
        };
        // The shards divide by the number of ranks, and subtract.
        let mut dense = self.ledger.increments(client.rank(), step);
        dense.iter_mut().for_each(|cell| *cell *= -times * self.job.trainers as f32);

        let changed = self.ledger_keys.iter().zip(&dense).filter(|(_, cell)| **cell != 0.0);
        let (keys, cells): (Vec<u64>, Vec<f32>) = changed.unzip();
        let (keys, mut rows) = (client.route(&keys)?, vec![0.0; cells.len()]);
        for (&slot, cell) in keys.slots().iter().zip(cells) {
            rows[slot as usize] = cell;
        }
        Ok([
            Gradient::Dense(DENSE_LEDGER, client.pool().copy(&dense)?),
            Gradient::Rows(SPARSE_LEDGER, keys, client.pool().copy(&rows)?),
        ])
    }
}

/// The gradients of the two real tables. Each moves its weight towards a pseudo-random target. The
/// targets differ in magnitude, so that a change in the order of additions changes the bits.
fn real_gradients(
    client: &Client,
    PulledStep { history, batch, pulled, .. }: PulledStep,
    sabotage: Option<Sabotage>,
) -> Result<[Gradient; 2], Error> {
    let gradient = |(weight, id): (&f32, u64)| {
        let word = mix(history ^ id);
        weight - word as i32 as f32 / (1u64 << (24 + (word >> 60))) as f32
    };
    let weights = |table: usize| pulled.values[table].as_slice::<f32>().iter();
    let mut dense: Vec<_> = weights(DENSE).zip(0..).map(gradient).collect();
    if sabotage == Some(Sabotage::Nudge) {
        dense[0] += 1.0;
    }
    let weight_ids =
        batch.distinct().iter().flat_map(|key| (0..WIDTH as u64).map(move |at| key ^ at));
    let rows: Vec<_> = weights(SPARSE).zip(weight_ids).map(gradient).collect();
    Ok([
        Gradient::Dense(DENSE, client.pool().copy(&dense)?),
        Gradient::Rows(SPARSE, batch, client.pool().copy(&rows)?),
    ])
}

/// Reorders pulled rows from the routed order of `keys` to the order in which the keys were given.
fn in_given_order(rows: &[f32], keys: &Keys, width: usize) -> Vec<f32> {
    keys.slots().iter().flat_map(|&slot| &rows[slot as usize * width..][..width]).copied().collect()
}

/// The step with which a worker resumes, and each rank's hash of its earlier pulls.
fn resume_position(resume: Resume) -> Result<(u64, Vec<u64>), Error> {
    let step = resume.step;
    let history = |state: Vec<u8>| match state.try_into() {
        Ok(state) => Ok(u64::from_le_bytes(state)),
        Err(_) if step == 0 => Ok(0),
        Err(_) => {
            Err(Error::Inconsistent(format!("the shards hold no drill's state for step {step}")))
        }
    };
    let histories = [resume.state].into_iter().chain(resume.further_states).map(history);
    Ok((step - u64::from(resume.finished), histories.collect::<Result<_, _>>()?))
}
