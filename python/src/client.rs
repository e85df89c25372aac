//! The client's calls, for flat arrays. A call that waits releases the GIL, and lets Python's
//! signal handlers run.

use std::collections::BTreeMap;
use std::time::Duration;

use numpy::{PyArray1, PyReadonlyArray1};
use outrigger_pserver::{
    self as core, Content, Error, Initializer, Job, Step, Table, Want, WarmStart,
};
use pyo3::prelude::*;

use crate::config::Settings;
use crate::error::{OrRaise, usage};
use crate::fork::ForkGuard;
use crate::pserver::RunningPserver;
use crate::pulls::{self, PendingPull, Wanted};
use crate::resources::Resources;
use crate::step::{self, Write};
use crate::tensors::{Gradient, Keys, for_tables};
use crate::{job, table};

type Array<'py, T> = Bound<'py, PyArray1<T>>;

/// One rank's connection to its job, with the pserver that the rank embeds, if any.
#[pyclass(frozen, module = "outrigger._native")]
pub struct Client {
    resources: ForkGuard<Resources>,
    /// The job, without the settings that `join` is given.
    job: Job,
    /// The earlier job that `init_model_path` names.
    earlier: Option<WarmStart>,
    replay_warning: job::ReplayWarning,
    reconnect_timeout: Duration,
}

#[pymethods]
impl Client {
    /// Starts to dial, and returns at once.
    #[new]
    fn new(
        py: Python<'_>,
        settings: Settings,
        tables: Vec<(String, Bound<'_, PyAny>)>,
    ) -> PyResult<Self> {
        let config = settings.rank_config()?;
        let network = py.detach(|| config.network()).or_raise()?;
        let mut job = job::new(&settings, tables)?;
        let earlier = match &settings.init_model_path {
            Some(path) => Some(py.detach(|| job::continue_from(path, &mut job)).or_raise()?),
            None => None,
        };
        let (pserver, client) = if config.embeds_pserver() {
            let (pserver, client) =
                RunningPserver::embed(py, &config, settings.save_dir, &network)?;
            (Some(pserver), client)
        } else {
            (None, config.connect(&network).or_raise()?)
        };
        let resources = Resources::new(client, pserver);
        let replay_warning = job::ReplayWarning::new(config.replay_bytes());
        Ok(Self {
            resources: ForkGuard::new(resources),
            job,
            earlier,
            replay_warning,
            reconnect_timeout: network.reconnect_timeout,
        })
    }

    /// The settings of the job that the pservers hold, or `None` if they hold none. Call this
    /// before `join`.
    fn stored_settings(&self, py: Python<'_>) -> PyResult<Option<Vec<(String, String)>>> {
        Ok(self.call(py, core::Client::stored_job)?.map(|job| job.settings))
    }

    /// Joins the job. `agreed` holds further settings, by name, that all ranks must give alike.
    /// Returns the id of the run, this rank's state, and whether the job has finished.
    fn join(
        &self,
        py: Python<'_>,
        expected_run: Option<u64>,
        agreed: Vec<(String, String)>,
    ) -> PyResult<(u64, Vec<u8>, bool)> {
        let mut job = self.job.clone();
        job.settings.splice(..0, agreed);
        let join = |client: &mut core::Client| {
            if let Some(run) = expected_run {
                client.expect_run(run);
            }
            client.join(&job)
        };
        let resume = self.call(py, join)?;
        Ok((resume.run, resume.state, resume.finished))
    }

    /// Goes back to the job's checkpoint after a `Restart`. Returns what `join` does.
    fn resume(&self, py: Python<'_>) -> PyResult<(u64, Vec<u8>, bool)> {
        let resume = self.call(py, core::Client::resume)?;
        Ok((resume.run, resume.state, resume.finished))
    }

    /// Whether a table begins where the earlier job left it.
    fn continues(&self, table: usize) -> bool {
        match (&self.earlier, self.job.tables.get(table)) {
            (Some(earlier), Some(table)) => matches!(earlier.match_table(table), Ok(Some(_))),
            _ => false,
        }
    }

    /// Takes the remaining steps that load the earlier job's tables. Returns how many there are in all.
    fn warm_start(&self, py: Python<'_>) -> PyResult<u64> {
        self.call(py, |client| {
            self.earlier.as_ref().map_or(Ok(0), |earlier| client.warm_start(earlier))
        })
    }

    fn step(&self, py: Python<'_>) -> PyResult<u64> {
        self.call(py, |client| Ok(client.step()))
    }

    fn needs_state(&self, py: Python<'_>) -> PyResult<bool> {
        self.call(py, |client| Ok(client.needs_state()))
    }

    fn route(&self, py: Python<'_>, keys: PyReadonlyArray1<'_, u64>) -> PyResult<Keys> {
        let keys = keys.as_slice()?;
        self.call(py, |client| Keys::route(keys, client))
    }

    fn route_many(
        &self,
        py: Python<'_>,
        batches: Vec<PyReadonlyArray1<'_, u64>>,
    ) -> PyResult<Vec<Keys>> {
        let batches = batches.iter().map(|keys| keys.as_slice()).collect::<Result<Vec<_>, _>>()?;
        self.call(py, |client| batches.iter().map(|keys| Keys::route(keys, client)).collect())
    }

    /// Routes each table's keys and pulls. Returns the routed keys, and a row for each distinct one.
    fn look_up<'py>(
        &self,
        py: Python<'py>,
        wanted: Vec<(usize, PyReadonlyArray1<'_, u64>)>,
    ) -> PyResult<Vec<(Keys, Array<'py, f32>)>> {
        let wanted = wanted.iter().map(|(table, keys)| Ok((*table, keys.as_slice()?)));
        let wanted = wanted.collect::<PyResult<Vec<_>>>()?;
        let look_up = |client: &mut core::Client| {
            let routed = wanted.iter().map(|(_, keys)| client.route(keys));
            let routed = routed.collect::<Result<Vec<_>, _>>()?;
            let wants = wanted.iter().zip(&routed).map(|(it, keys)| Want::Rows(it.0, keys));
            let pulled = client.pull(&wants.collect::<Vec<_>>())?;
            Ok((routed, pulls::as_received(pulled, client.pool())?))
        };
        let ((routed, rows), pool) = (self.call(py, look_up)?, &self.resources.get()?.pool);
        let keys = routed.into_iter().map(|keys| Keys::new(keys, pool));
        Ok(keys.zip(pulls::lend_all(py, rows)?).collect())
    }

    /// Sums several gradients of one sparse table.
    fn add(&self, py: Python<'_>, parts: Vec<Py<Gradient>>) -> PyResult<Gradient> {
        let parts = parts.iter().map(|part| part.get().0.get()).collect::<PyResult<Vec<_>>>()?;
        self.call(py, |client| Gradient::add(&parts, client))
    }

    /// Returns all of each dense table, and for a sparse one a row for each key given to `route`.
    fn pull<'py>(
        &self,
        py: Python<'py>,
        wanted: Vec<(usize, Option<Py<Keys>>)>,
    ) -> PyResult<Vec<Array<'py, f32>>> {
        let wanted = Wanted::new(&wanted)?;
        let pull =
            |client: &mut core::Client| wanted.spread(client.pull(&wanted.wants())?, client.pool());
        pulls::lend_all(py, self.call(py, pull)?)
    }

    /// Starts a pull of the present step, or of the next one if `ahead`, and returns at once.
    fn start_pull(
        &self,
        py: Python<'_>,
        wanted: Vec<(usize, Option<Py<Keys>>)>,
        ahead: bool,
    ) -> PyResult<PendingPull> {
        let wanted = Wanted::new(&wanted)?;
        let start = if ahead { core::Client::start_pull_ahead } else { core::Client::start_pull };
        let pull = self.call(py, |client| start(client, &wanted.wants()))?;
        Ok(PendingPull(ForkGuard::new((pull, wanted))))
    }

    /// Whether the pull is of the present step, and its result has not been taken.
    fn can_wait(&self, py: Python<'_>, pending: &PendingPull) -> PyResult<bool> {
        let (pull, _) = pending.0.get()?;
        self.call(py, |client| Ok(client.can_wait(pull)))
    }

    /// Returns what `pull` does.
    fn wait<'py>(&self, py: Python<'py>, pending: &PendingPull) -> PyResult<Vec<Array<'py, f32>>> {
        let (pull, wanted) = pending.0.get()?;
        let values = self.call(py, |client| wanted.spread(client.wait(pull)?, client.pool()))?;
        pulls::lend_all(py, values)
    }

    /// As `wait`, with a row for each distinct key.
    fn wait_for_distinct<'py>(
        &self,
        py: Python<'py>,
        pending: &PendingPull,
    ) -> PyResult<Vec<Array<'py, f32>>> {
        let (pull, _) = pending.0.get()?;
        let rows = self.call(py, |client| pulls::as_received(client.wait(pull)?, client.pool()))?;
        pulls::lend_all(py, rows)
    }

    /// Waits for the previous step. Returns the sum of all ranks' sample counts in it, and whether
    /// any rank set `has_more`.
    fn last_step(&self, py: Python<'_>) -> PyResult<(u64, bool)> {
        self.call(py, |client| client.pull(&[])).map(|pulled| (pulled.step_weight, pulled.has_more))
    }

    /// Returns a page of keys, their values, and the number of keys in the whole table.
    #[pyo3(signature = (table, after, limit, content = "weights"))]
    fn scan<'py>(
        &self,
        py: Python<'py>,
        table: usize,
        after: Option<u64>,
        limit: usize,
        content: &str,
    ) -> PyResult<(Array<'py, u64>, Array<'py, f32>, u64)> {
        let content = step::content_named(content)?;
        let page = self.call(py, |client| client.scan_content(table, content, after, limit))?;
        Ok((PyArray1::from_vec(py, page.keys), PyArray1::from_vec(py, page.values), page.total))
    }

    /// Returns each array of a dense table's optimizer state.
    fn dense_state<'py>(&self, py: Python<'py>, table: usize) -> PyResult<Vec<Array<'py, f32>>> {
        let definition = self.table(table)?;
        if !matches!(definition.shape, core::Shape::Dense { .. }) {
            return Err(usage(format_args!(
                "table {:?} is sparse; scan its rows",
                definition.name
            )));
        }
        let wants: Vec<_> = [Content::FirstState, Content::SecondState]
            .into_iter()
            .filter(|content| content.width(definition).is_some())
            .map(|content| Want::DenseState(table, content))
            .collect();
        let planes =
            self.call(py, |client| pulls::as_received(client.pull(&wants)?, client.pool()))?;
        pulls::lend_all(py, planes)
    }

    /// The table's count of updates.
    fn updates(&self, py: Python<'_>, table: usize) -> PyResult<u64> {
        Ok(self.call(py, |client| client.table_state(table))?.updates)
    }

    /// The table's present initial values, and their seed.
    fn initializer<'py>(
        &self,
        py: Python<'py>,
        table: usize,
    ) -> PyResult<(Bound<'py, PyAny>, u64)> {
        let Initializer { init, seed } =
            self.call(py, |client| client.table_state(table))?.initializer;
        Ok((table::init_to_python(py, init)?, seed))
    }

    /// Copies a gradient into pooled memory. This call alone may run at the same time as another,
    /// since autograd has a thread for each device.
    fn gradient(
        &self,
        py: Python<'_>,
        keys: Option<&Keys>,
        values: PyReadonlyArray1<'_, f32>,
    ) -> PyResult<Gradient> {
        let (pool, values) = (&self.resources.get()?.pool, values.as_slice()?);
        let keys = keys.map(Keys::routed).transpose()?;
        py.detach(|| Gradient::new(keys, values, pool)).or_raise()
    }

    /// Copies values for a push to write, bit for bit. The keys must be distinct.
    #[pyo3(signature = (table, keys, values, content = "weights", updates = None))]
    fn write(
        &self,
        py: Python<'_>,
        table: usize,
        keys: Option<PyReadonlyArray1<'_, u64>>,
        values: PyReadonlyArray1<'_, f32>,
        content: &str,
        updates: Option<u64>,
    ) -> PyResult<Write> {
        let (content, values) = (step::content_named(content)?, values.as_slice()?);
        let keys = keys.as_ref().map(|keys| keys.as_slice()).transpose()?;
        step::check_write(self.table(table)?, content, keys, values.len())?;
        let values = self.call(py, |client| client.arrange(table, keys, values))?;
        Ok(Write(ForkGuard::new(core::Write::Values { values, content, updates })))
    }

    /// A write that empties a sparse table, or replaces its initial values, or both.
    fn reset(
        &self,
        table: usize,
        clear: bool,
        initializer: Option<(Bound<'_, PyAny>, u64)>,
    ) -> PyResult<Write> {
        let name = &self.table(table)?.name;
        let initializer = match initializer {
            Some((init, seed)) => Some(Initializer { init: table::read_init(name, init)?, seed }),
            None => None,
        };
        Ok(Write(ForkGuard::new(core::Write::Reset { table, clear, initializer })))
    }

    /// Ends the present step. `optimizers` replace the tables' own for this step alone.
    #[pyo3(signature = (
        gradients, sample_count, state, *,
        kind = "update", writes = Vec::new(), optimizers = BTreeMap::new(), has_more = false,
        insists_on_checkpoint = false,
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
    fn push(
        &self,
        py: Python<'_>,
        gradients: BTreeMap<usize, Py<Gradient>>,
        sample_count: u64,
        state: &[u8],
        kind: &str,
        writes: Vec<Py<Write>>,
        optimizers: BTreeMap<usize, Bound<'_, PyAny>>,
        has_more: bool,
        insists_on_checkpoint: bool,
    ) -> PyResult<()> {
        let mut step = Step::update(for_tables(&gradients)?, sample_count);
        step.insists_on_checkpoint = insists_on_checkpoint;
        (step.kind, step.has_more) = (step::kind_named(kind)?, has_more);
        for write in &writes {
            step.writes.push(write.get().0.get()?.clone());
        }
        for (table, optimizer) in optimizers {
            let values = table::read_hyperparameters(self.table(table)?, optimizer)?;
            step.hyperparameters.push((table, values));
        }
        self.call(py, |client| {
            self.replay_warning.check(&step.gradients, client.checkpoint_period()?);
            client.push_step(&step, || state.to_vec())
        })
    }

    /// Waits until the latest checkpoint, such as that of a save, is on every pserver's disk.
    fn wait_until_saved(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, core::Client::wait_until_saved)
    }

    fn finish(&self, py: Python<'_>, state: &[u8]) -> PyResult<()> {
        self.call(py, |client| client.finish(|| state.to_vec()))
    }

    fn goodbye(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, |client| Ok(client.goodbye()))?;
        Ok(())
    }

    /// The counts under their names in `train --json`, and the seconds lost.
    fn stats(&self, py: Python<'_>) -> PyResult<(BTreeMap<&'static str, u64>, f64)> {
        let stats = self.call(py, |client| Ok(client.stats()))?;
        let counts = [
            ("reconnects", stats.reconnects),
            ("shard_restarts", stats.shard_restarts),
            ("damaged_frames", stats.damaged_frames),
            ("replayed_steps", stats.replayed_steps),
            ("restarts", stats.restarts),
        ];
        Ok((counts.into(), stats.time_lost.as_secs_f64()))
    }

    /// Hangs up.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.resources.get()?.close(py)
    }

    /// After `close`, waits until no rank is connected to the embedded pserver, if there is one.
    fn wait_for_other_ranks(&self, py: Python<'_>) -> PyResult<()> {
        match &self.resources.get()?.pserver {
            Some(pserver) if self.job.trainers > 1 => {
                pserver.wait_for_ranks_to_leave(py, self.reconnect_timeout)
            }
            _ => Ok(()),
        }
    }

    /// Waits until the embedded pserver, if there is one, has ended by itself.
    fn wait_for_pserver(&self, py: Python<'_>) -> PyResult<()> {
        self.resources.get()?.pserver.as_ref().map_or(Ok(()), |pserver| pserver.wait(py))
    }

    /// Stops the embedded pserver, if there is one.
    fn stop_pserver(&self, py: Python<'_>) -> PyResult<()> {
        self.resources.get()?.pserver.as_ref().map_or(Ok(()), |pserver| pserver.stop(py))
    }
}

impl Client {
    /// See [`Resources::call`].
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut core::Client) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        self.resources.get()?.call(py, call)
    }

    fn table(&self, index: usize) -> PyResult<&Table> {
        self.job
            .tables
            .get(index)
            .ok_or_else(|| usage(format_args!("the job has no table {index}")))
    }
}
