//! A trainer's client of the shards. Its calls block, and they reconnect and replay as needed.

mod background;
pub(crate) mod driver;
mod holders;
pub(crate) mod keys;
mod options;
pub(crate) mod session;
mod step;
mod tensors;
mod warm_start;

use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use outrigger_transport::{Options, Pool};

pub use keys::Keys;
pub use options::{ClientOptions, default_replay_memory};
pub use session::{PendingPull, Resume};
pub use step::{Step, Write};
pub use tensors::{Gradient, Pulled, Rows, TableState, Want};

use crate::placement::Layout;
use crate::random::random_u64;
use crate::settings::{RECONNECT_TIMEOUT, SAVE_DIR};
use crate::status::{ClientStatus, Monitor};
use crate::wire::Failure;
use crate::{Content, Error, FailureKind, Job, Severity, Stats, StepKind};
use background::SharedDriver;
use driver::{ClientDriver, Interrupt};
use keys::Router;
use session::PushProgress;

/// How long a trainer that leaves waits for the shards to hear of it.
pub(crate) const LEAVE_TIMEOUT: Duration = Duration::from_secs(3);
/// A streamed gradient is checked only as fast as it is sent, so that each chunk is still in cache
/// for its checksum. Once a chunk has waited this long, the rest are checked without waiting.
const MAX_CHUNK_WAIT: Duration = Duration::from_millis(20);

/// One rank's connection to all shards of a job.
///
/// 1. [`join`](Self::join), and restore the state that it gives.
/// 2. For each step, [`pull`](Self::pull) and then [`push`](Self::push). All ranks take the same steps.
/// 3. [`finish`](Self::finish), record the result, and say [`goodbye`](Self::goodbye).
///
/// Any of these may return [`Error::StartOver`]; then [`resume`](Self::resume) and go on from what
/// that gives. The result keeps its bits as long as the same weights and state give the same gradient.
///
/// This loop moves one weight towards 8. It may be killed and run again at any point:
///
/// ```
/// use outrigger_pserver::*;
/// # use outrigger_transport::{Options, TransportKind};
///
/// fn train(client: &mut Client, from: &Resume) -> Result<(), Error> {
///     // A real trainer restores its place in the data from `from.state`, and pushes the next one.
///     for _ in from.step..3 {
///         let weight = client.pull(&[Want::Dense(0)])?.values[0].as_slice::<f32>()[0];
///         let gradient = client.pool().copy(&[weight - 8.0])?;
///         client.push(vec![Gradient::Dense(0, gradient)], 1, Vec::new)?;
///     }
///     client.finish(Vec::new)
/// }
///
/// # fn main() -> Result<(), Error> {
/// # let folder = tempfile::tempdir().unwrap();
/// # let options = Options::new(TransportKind::Tcp.open()?, SERVICE);
/// # let pserver = Pserver::bind(&"127.0.0.1:0".parse()?, 1, folder.path(), &options)?;
/// # let shards = vec![pserver.addresses()[0].into()];
/// # let serving = std::thread::spawn(|| pserver.run());
/// let sgd = Optimizer::Sgd { rate: 0.5 };
/// let table = Table::new("w", Shape::Dense { len: 1 }, Init::Constant(0.0), sgd);
/// let mut client = Client::connect(&ClientOptions::new(shards, 0), &options)?;
/// let mut from = client.join(&Job::new(1, vec![table]))?;
/// loop {
///     match train(&mut client, &from) {
///         Err(Error::StartOver) => from = client.resume()?,
///         outcome => break outcome?,
///     }
/// }
/// assert_eq!(client.pull(&[Want::Dense(0)])?.values[0].as_slice::<f32>(), [7.0]);
/// client.goodbye();
/// # serving.join().unwrap().map(drop)
/// # }
/// ```
pub struct Client {
    driver: SharedDriver,
    layout: Layout,
    pool: Pool,
    router: Mutex<Router>,
    /// The `reconnect_timeout` of the transport options.
    timeout: Duration,
}

impl Client {
    /// Starts to dial the shards, and returns at once.
    pub fn connect(client: &ClientOptions, options: &Options) -> Result<Self, Error> {
        let pool = Pool::new();
        let driver =
            ClientDriver::new(client, options, pool.clone(), random_u64(), Instant::now())?;
        let driver = SharedDriver::start(driver)?;
        Ok(Self {
            driver,
            layout: client.layout(),
            pool,
            router: Mutex::new(Router::new(random_u64())),
            timeout: options.reconnect_timeout,
        })
    }

    /// The rank whose push comes next. For a client with one rank, that is this trainer's number.
    pub fn rank(&self) -> u32 {
        self.driver.inspect().session.rank()
    }

    /// The ranks that this client computes, once it has joined. There are several only if the job has
    /// fewer [workers](ClientOptions::workers) than ranks.
    ///
    /// Such a client ends each step once for each of its ranks, in order, with [`push`](Self::push),
    /// [`load`](Self::load) or [`finish`](Self::finish). One pull may serve them all. The result has
    /// the same bits as with a client for each rank, so a job may resume with other workers.
    pub fn ranks(&self) -> Range<u32> {
        self.driver.inspect().session.ranks()
    }

    /// The newest checkpoint that this client knows to be on every shard.
    pub fn checkpoint(&self) -> Option<u64> {
        self.driver.inspect().session.checkpoint()
    }

    /// Agrees to the checkpoints that any rank [requests](Step::requests_checkpoint). Any push may then
    /// ask for the state, which must not be empty. Call this before [`join`](Self::join).
    pub fn allow_extra_checkpoints(&mut self) {
        self.driver.inspect().session.allows_extra_checkpoints = true;
    }

    /// Whether some rank has requested a checkpoint of the version that the next push leads to.
    pub fn is_extra_checkpoint_due(&self) -> bool {
        self.driver.inspect().session.is_extra_checkpoint_due()
    }

    /// The step to pull and push next.
    pub fn step(&self) -> u64 {
        self.driver.inspect().session.step()
    }

    /// Whether the next [`push`](Self::push) or [`load`](Self::load) will ask for the state.
    pub fn needs_state(&self) -> bool {
        self.driver.inspect().session.may_make_checkpoint(StepKind::Update)
    }

    /// The joined job's fewest steps from one checkpoint to the next. It differs from a
    /// [suggested](crate::Period::Suggested) period if the job began with another.
    pub fn checkpoint_period(&self) -> Result<u64, Error> {
        let driver = self.driver.inspect();
        driver.session.job().map(|_| driver.session.period())
    }

    /// Makes calls that wait ask `is_wanted` every 50 ms, on the caller's thread, and fail with
    /// [`Error::Interrupted`] once it returns true. The call may then be repeated, or left undone; after
    /// [`join`](Self::join), call [`resume`](Self::resume). `is_wanted` must not use this client.
    pub fn interrupt_when(&mut self, is_wanted: impl FnMut() -> bool + Send + 'static) {
        let interrupt =
            Interrupt { should_interrupt: Box::new(is_wanted), next_check: Instant::now() };
        self.driver.inspect().interrupt = Some(interrupt);
    }

    /// The client's buffer pool. Gradients in its buffers are sent and replayed without a copy.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Counts of the reconnections, replays and restarts that this client has gone through.
    pub fn stats(&self) -> Stats {
        self.driver.inspect().session.stats()
    }

    /// A view of this client for other threads, which also answers while a call waits.
    pub fn monitor(&self) -> Monitor<ClientStatus> {
        self.driver.inspect().publisher.monitor(Instant::now())
    }

    /// Waits until some trainer has joined, and gives its job. Call this before [`join`](Self::join).
    pub fn published_job(&mut self) -> Result<Job, Error> {
        let mut driver = self.driver.enter();
        driver.session.describe(false)?;
        // A missing shard has a deadline and a message of its own, which must come first.
        let deadline = Instant::now().checked_add(self.timeout.saturating_add(LEAVE_TIMEOUT));
        let job = driver.wait_until(deadline, |session| session.poll_described())?.flatten();
        job.ok_or_else(|| Error::gave_up(FailureKind::Timeout, format!(
                "rank 0 has not brought the job to the shards within {:?}; start it, or raise {RECONNECT_TIMEOUT}",
                self.timeout
)))
    }

    /// Gives the job that the shards hold, or `None` if no trainer has brought one yet. Call it before
    /// [`join`](Self::join), as often as needed.
    ///
    /// The call waits for a shard that is unreachable or is still loading its folder, as `join` does.
    /// It takes no rank, so a shard that has a job still expects this trainer to join in time.
    pub fn stored_job(&mut self) -> Result<Option<Job>, Error> {
        let mut driver = self.driver.enter();
        driver.session.describe(true)?;
        driver.wait(|session| session.poll_described())
    }

    /// Waits up to `timeout` for a connection to shard 0, and says whether there is one. A caller can
    /// thus do other work first, in place of waiting in [`stored_job`](Self::stored_job).
    pub fn reaches_first_shard(&mut self, timeout: Duration) -> Result<bool, Error> {
        let is_connected =
            |session: &mut session::Session| Ok(session.is_connected(0).then_some(()));
        let deadline = Instant::now().checked_add(timeout);
        Ok(self.driver.enter().wait_until(deadline, is_connected)?.is_some())
    }

    /// Makes [`join`](Self::join) refuse shards that hold another run or none, so that lost folders
    /// never pass for a fresh start.
    pub fn expect_run(&mut self, run: u64) {
        self.driver.enter().session.expected_run = Some(run);
    }

    /// Takes this rank on every shard, from any trainer that had it, and says where to take up the job.
    ///
    /// If the job's checkpoints are those of other shards, trainer 0 first moves the job to the present
    /// ones, and the other trainers wait for that.
    pub fn join(&mut self, job: &Job) -> Result<Resume, Error> {
        self.driver.enter().session.join(job)?;
        self.resume()
    }

    /// After [`Error::StartOver`], says where to take up the job again.
    pub fn resume(&mut self) -> Result<Resume, Error> {
        self.driver.enter().wait(|session| session.poll_resumed())
    }

    /// Merges repeated keys and groups them by shard. The result serves any sparse table.
    pub fn route(&self, keys: &[u64]) -> Result<Keys, Error> {
        let mut router = self.router.lock().unwrap_or_else(PoisonError::into_inner);
        router.route(keys, self.layout, &self.pool)
    }

    /// Copies a table's values into a buffer of the pool, in the order in which they are pushed.
    /// For a sparse table, `values` has a row for each of `keys`, which must be distinct.
    pub fn arrange(
        &self,
        table: usize,
        keys: Option<&[u64]>,
        values: &[f32],
    ) -> Result<Gradient, Error> {
        let Some(keys) = keys else { return Ok(Gradient::Dense(table, self.pool.copy(values)?)) };
        let (routed, width) = (self.route(keys)?, (values.len() / keys.len().max(1)).max(1));
        if routed.len() < keys.len() {
            return Err(Error::Invalid("the rows to write hold a key twice".into()));
        }
        if values.len() != width * keys.len() {
            let (values, keys) = (values.len(), keys.len());
            return Err(Error::Invalid(format!(
                "{values} values do not make a row for each of {keys} keys"
            )));
        }
        let mut by_shard = self.pool.take(size_of_val(values))?;
        let targets = by_shard.as_mut_slice::<f32>();
        for (&slot, row) in routed.slots().iter().zip(values.chunks_exact(width)) {
            targets[slot as usize * width..][..width].copy_from_slice(row);
        }
        Ok(Gradient::Rows(table, routed, by_shard.freeze()))
    }

    /// Waits until every shard has applied all earlier steps, and gives the weights. It changes
    /// nothing, and may be repeated within a step.
    pub fn pull(&mut self, wants: &[Want<'_>]) -> Result<Pulled, Error> {
        let mut driver = self.driver.enter();
        let pull = driver.session.start_pull(wants, false)?;
        driver.wait(|session| session.poll_pulled(&pull))
    }

    /// Starts a [`pull`](Self::pull), and returns at once. Up to 32 pulls may be unanswered.
    pub fn start_pull(&mut self, wants: &[Want<'_>]) -> Result<PendingPull, Error> {
        self.start(wants, false)
    }

    /// Starts a pull of the step after the present one, and returns at once.
    ///
    /// The shards send the rows while the ranks compute the present step, and afterwards send again
    /// those that the step has changed. The result has the same bits as a plain pull's. To overlap
    /// the most work, start the next step's pull before waiting for this step's:
    ///
    /// ```
    /// # use outrigger_pserver::*;
    /// fn train(client: &mut Client, batches: &[Keys]) -> Result<(), Error> {
    ///     let mut pull = client.start_pull(&[Want::Rows(0, &batches[0])])?;
    ///     for (index, keys) in batches.iter().enumerate() {
    ///         let ahead = batches.get(index + 1).map(|next| client.start_pull_ahead(&[Want::Rows(0, next)]));
    ///         let gradient = client.wait(&pull)?.values.remove(0);
    ///         client.push(vec![Gradient::Rows(0, keys.clone(), gradient)], 1, Vec::new)?;
    ///         pull = ahead.transpose()?.unwrap_or(pull);
    ///     }
    ///     Ok(())
    /// }
    /// ```
    pub fn start_pull_ahead(&mut self, wants: &[Want<'_>]) -> Result<PendingPull, Error> {
        self.start(wants, true)
    }

    fn start(&mut self, wants: &[Want<'_>], is_ahead: bool) -> Result<PendingPull, Error> {
        let mut driver = self.driver.enter();
        driver.take_failure()?;
        let pull = driver.session.start_pull(wants, is_ahead)?;
        driver.turn(Instant::now());
        Ok(pull)
    }

    /// Waits for a pull that has been started, and gives its result. The pull must be one for which
    /// [`can_wait`](Self::can_wait) holds.
    pub fn wait(&mut self, pull: &PendingPull) -> Result<Pulled, Error> {
        self.driver.enter().wait(|session| session.poll_pulled(pull))
    }

    /// Whether `pull` is of the present step, and its result has not been taken. Ending a step
    /// gives up that step's pulls, and starting over gives up all pulls.
    pub fn can_wait(&self, pull: &PendingPull) -> bool {
        self.driver.inspect().session.can_wait(pull)
    }

    /// Gives up to `limit` rows of a sparse table at the present step, in key order, with keys above `after`.
    /// A page may be short; only an empty one is the end.
    pub fn scan(&mut self, table: usize, after: Option<u64>, limit: usize) -> Result<Rows, Error> {
        self.scan_content(table, Content::Weights, after, limit)
    }

    /// As [`scan`](Self::scan), for weights, whole rows or counters. The values have the form that
    /// a [`Write`] of that content takes.
    pub fn scan_content(
        &mut self,
        table: usize,
        content: Content,
        after: Option<u64>,
        limit: usize,
    ) -> Result<Rows, Error> {
        let mut driver = self.driver.enter();
        driver.session.scan(table, content, after, limit)?;
        driver.wait(|session| session.poll_scanned(table, content, limit))
    }

    /// Gives a table's count of updates and its initializer, at the present step.
    pub fn table_state(&mut self, table: usize) -> Result<TableState, Error> {
        let mut driver = self.driver.enter();
        driver.session.inspect(table)?;
        driver.wait(|session| session.poll_inspected())
    }

    /// Sends some of this step's gradients ahead. They count only once [`push`](Self::push) follows.
    pub fn push_part(&mut self, gradients: Vec<Gradient>) -> Result<(), Error> {
        self.send(&Step::update(gradients, 0), None)
    }

    /// Ends this step. `samples` is the number of samples in the batch, or 0 from a rank that has no batch left.
    ///
    /// `state` is called only if this step may make a checkpoint, and gives what [`Resume::state`]
    /// will be at the next step. A gradient that is not finite aborts the job.
    pub fn push(
        &mut self,
        gradients: Vec<Gradient>,
        samples: u64,
        state: impl FnOnce() -> Vec<u8>,
    ) -> Result<(), Error> {
        self.push_step(&Step::update(gradients, samples), state)
    }

    /// Ends this step with anything that a step can hold: gradients, writes and hyperparameters.
    /// `state` is as for [`push`](Self::push). A save always makes a checkpoint.
    ///
    /// After a restart, a rank must take the same steps again, saves included.
    pub fn push_step(&mut self, step: &Step, state: impl FnOnce() -> Vec<u8>) -> Result<(), Error> {
        // `state` is called without the lock, since it may take long.
        let needs_state = self.driver.enter().session.may_make_checkpoint(step.kind);
        let state = if needs_state { state() } else { Vec::new() };
        self.send(step, Some(&state))
    }

    /// Waits until the latest checkpoint that this rank's steps have made, such as that of a
    /// [save](StepKind::Save), is on every shard's disk. A restart then begins there or later.
    pub fn wait_until_saved(&mut self) -> Result<(), Error> {
        self.driver.enter().wait(|session| session.poll_saved())
    }

    /// Ends this step by replacing weights with `values`, to import a model. A load counts as no
    /// update. Every rank calls this for the same step, most with nothing.
    ///
    /// A load cannot follow a [`push_part`](Self::push_part). A value that is not finite aborts the job.
    pub fn load(
        &mut self,
        values: Vec<Gradient>,
        state: impl FnOnce() -> Vec<u8>,
    ) -> Result<(), Error> {
        let non_finite = self.driver.enter().session.find_non_finite(&values)?;
        if let Some(table) = non_finite {
            return Err(self.abort_as_non_finite(&mut self.driver.enter(), &table));
        }
        let write = |values| Write::Values { values, content: Content::Weights, updates: None };
        let writes = values.into_iter().map(write).collect();
        self.push_step(&Step { writes, ..Step::new(StepKind::Load) }, state)
    }

    /// Takes the job's last, empty step, and waits until it is on every shard's disk.
    pub fn finish(&mut self, state: impl FnOnce() -> Vec<u8>) -> Result<(), Error> {
        if !self.driver.enter().session.is_finished() {
            self.push_step(&Step::new(StepKind::Last), state)?;
        }
        let mut driver = self.driver.enter();
        if !driver.session.is_finished() {
            // The client's further ranks have yet to take the step.
            return driver.session.job().map(drop);
        }
        driver.wait(|session| session.poll_finished())
    }

    /// Tells the shards that answer within three seconds that this rank has recorded its result.
    /// The shards exit once all ranks have said goodbye. A goodbye needs no [`join`](Self::join).
    ///
    /// A client that has not joined gets `false` if a shard's job is not over after all, as when that
    /// shard has lost its last checkpoint. This rank must then join again, through a new client.
    pub fn goodbye(&mut self) -> bool {
        let mut driver = self.driver.enter();
        // Ask before saying goodbye, since the other shards would exit on hearing the goodbye.
        driver.session.ask_to_leave();
        if driver.session.is_leaving() {
            wait_until_left(&mut driver);
        }
        let is_over = !driver.session.is_still_needed();
        if is_over {
            driver.session.say_goodbye();
            hang_up(&mut driver);
        }
        is_over
    }

    /// Ends the job in every process, for a fault that a restart would meet again. The checkpoints
    /// stay. Before [`join`](Self::join), this only closes the connections.
    pub fn abort(&mut self, severity: Severity, cause: &str) {
        self.abort_with(&mut self.driver.enter(), severity, FailureKind::Other, cause);
    }

    /// Ends the job, and gives the error that this trainer itself ends with.
    fn abort_with(
        &self,
        driver: &mut ClientDriver,
        severity: Severity,
        kind: FailureKind,
        cause: &str,
    ) -> Error {
        let (rank, step) = (driver.session.rank(), driver.session.step());
        let cause = format!("rank {rank} ended the job at step {step}: {cause}");
        let failure = Failure::new(severity, cause).with_kind(kind);
        driver.session.abort(failure.clone());
        hang_up(driver);
        failure.into_error()
    }

    /// Ends the job, because the values for `table` are not finite.
    fn abort_as_non_finite(&self, driver: &mut ClientDriver, table: &str) -> Error {
        let cause = format!(
            "the gradient of table {table:?} is not finite; lower the learning rate, or check the data, and use a new {SAVE_DIR}"
        );
        self.abort_with(driver, Severity::Fatal, FailureKind::NonFinite, &cause)
    }

    /// Waits until a push is allowed, checks that its gradients are finite, and sends it. With a
    /// `state` this ends the step, and otherwise the gradients are sent ahead.
    fn send(&self, step: &Step, state: Option<&[u8]>) -> Result<(), Error> {
        let mut driver = self.driver.enter();
        driver.wait(|session| session.poll_may_push(state.map(|_| step)))?;
        let (mut progress, mut keeps_up) = (driver.session.push(step, state)?, true);
        loop {
            match progress {
                PushProgress::Done => break,
                PushProgress::NotFinite(table) => {
                    return Err(self.abort_as_non_finite(&mut driver, &table));
                }
                PushProgress::Streaming(stream) => {
                    keeps_up = keeps_up && driver.send_pushes(Instant::now() + MAX_CHUNK_WAIT);
                    driver.take_failure()?;
                    progress = driver.session.push_chunk(stream)?;
                }
            }
        }
        driver.turn(Instant::now());
        Ok(())
    }
}

/// Waits for the shards to hear that this trainer leaves, and then closes its links for good.
fn hang_up(driver: &mut ClientDriver) {
    wait_until_left(driver);
    driver.fail(Error::Invalid("this client has left its job".into()));
}

fn wait_until_left(driver: &mut ClientDriver) {
    let deadline = Some(Instant::now() + LEAVE_TIMEOUT);
    // A trainer that is leaving has no use for an error.
    let _ = driver.wait_until(deadline, |session| Ok(session.has_left().then_some(())));
}
