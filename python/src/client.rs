//! The client's calls, for flat arrays. A call that waits releases the GIL, and lets Python's
//! signal handlers run.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};

use numpy::{PyArray1, PyReadonlyArray1};
use outrigger_pserver::{self as core, Buf, Error, Job, Pool, Want, WarmStart};
use pyo3::prelude::*;

use crate::config::Settings;
use crate::error::{OrRaise, usage};
use crate::fork::ForkGuard;
use crate::pserver::RunningPserver;
use crate::tensors::{Gradient, Keys, for_tables};
use crate::{arrays, job, rows};

type Array<'py, T> = Bound<'py, PyArray1<T>>;

/// One rank's connection to its job, with the pserver that the rank embeds, if any.
#[pyclass(frozen, module = "outrigger._native")]
pub struct Client {
    resources: ForkGuard<Resources>,
    job: Job,
    /// The earlier job that `init_model_path` names.
    earlier: Option<WarmStart>,
    replay_warning: job::ReplayWarning,
}

/// The parts of a [`Client`] that a forked child must neither use nor drop.
struct Resources {
    /// `None` once closed.
    client: Mutex<Option<core::Client>>,
    pool: Pool,
    pserver: Option<Arc<RunningPserver>>,
    /// What ended a wait: a signal handler's exception, or the failure of this process's pserver.
    interruption: Arc<Mutex<Option<PyErr>>>,
}

#[pymethods]
impl Client {
    /// Starts to dial, and returns at once. `agreed` holds further settings, by name, that all ranks
    /// must give alike.
    #[new]
    fn new(
        py: Python<'_>,
        settings: Settings,
        tables: Vec<(String, Bound<'_, PyAny>)>,
        agreed: Vec<(String, String)>,
    ) -> PyResult<Self> {
        let config = settings.rank_config()?;
        let network = py.detach(|| config.network()).or_raise()?;
        let mut job = job::new(&settings, tables, agreed)?;
        let earlier = match &settings.init_model_path {
            Some(path) => Some(py.detach(|| job::continue_from(path, &mut job)).or_raise()?),
            None => None,
        };
        let (pserver, mut client) = if config.embeds_pserver() {
            let (pserver, client) =
                RunningPserver::embed(py, &config, settings.save_dir, &network)?;
            (Some(Arc::new(pserver)), client)
        } else {
            (None, config.connect(&network).or_raise()?)
        };
        let interruption = interrupt_waits(&mut client, pserver.clone());
        let pool = client.pool().clone();
        let resources = Resources { client: Mutex::new(Some(client)), pool, pserver, interruption };
        let replay_warning = job::ReplayWarning::new(&job, config.replay_bytes());
        Ok(Self { resources: ForkGuard::new(resources), job, earlier, replay_warning })
    }

    /// Joins the job. Returns the id of the run, this rank's state, and whether the job has finished.
    fn join(&self, py: Python<'_>, expected_run: Option<u64>) -> PyResult<(u64, Vec<u8>, bool)> {
        let join = |client: &mut core::Client| {
            if let Some(run) = expected_run {
                client.expect_run(run);
            }
            client.join(&self.job)
        };
        let resume = self.call(py, join)?;
        if resume.step > 0 {
            self.replay_warning.disable();
        }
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
        self.call(py, |client| client.route(keys)).map(|keys| Keys(ForkGuard::new(keys)))
    }

    /// See [`rows::deduplicate`].
    fn deduplicate<'py>(
        &self,
        py: Python<'py>,
        keys: PyReadonlyArray1<'_, u64>,
        padding: Option<u64>,
    ) -> PyResult<(Array<'py, u64>, Array<'py, i64>)> {
        let keys = keys.as_slice()?;
        let (distinct, indices) =
            self.call(py, |client| Ok(rows::deduplicate(&client.route(keys)?, padding)))?;
        Ok((PyArray1::from_vec(py, distinct), PyArray1::from_vec(py, indices)))
    }

    /// Returns all of each dense table, and for a sparse one a row for each key given to `route`.
    fn pull<'py>(
        &self,
        py: Python<'py>,
        wanted: Vec<(usize, Option<Py<Keys>>)>,
    ) -> PyResult<Vec<Array<'py, f32>>> {
        let mut wants = Vec::new();
        for (table, keys) in &wanted {
            wants.push(match keys {
                None => Want::Dense(*table),
                Some(keys) => Want::Rows(*table, keys.get().0.get()?),
            });
        }
        let pull = |client: &mut core::Client| {
            let pulled = client.pull(&wants)?.values.into_iter().zip(&wants);
            let arrange = |(values, want): (Buf, &Want<'_>)| match want {
                Want::Rows(_, keys) | Want::StoredRows(_, keys) => {
                    rows::spread(values, keys, client.pool())
                }
                _ => rows::writable(values, client.pool()),
            };
            pulled.map(arrange).collect::<Result<Vec<_>, _>>()
        };
        self.call(py, pull)?.into_iter().map(|values| arrays::lend(py, values)).collect()
    }

    /// Waits for the previous step, and returns the sum of all ranks' sample counts in it.
    fn last_sample_count(&self, py: Python<'_>) -> PyResult<u64> {
        self.call(py, |client| Ok(client.pull(&[])?.step_weight))
    }

    fn scan<'py>(
        &self,
        py: Python<'py>,
        table: usize,
        after: Option<u64>,
        limit: usize,
    ) -> PyResult<(Array<'py, u64>, Array<'py, f32>)> {
        let page = self.call(py, |client| client.scan(table, after, limit))?;
        Ok((PyArray1::from_vec(py, page.keys), PyArray1::from_vec(py, page.values)))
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
        let keys = keys.map(|keys| keys.0.get()).transpose()?;
        py.detach(|| Gradient::new(keys, values, pool)).or_raise()
    }

    /// Sums several gradients of one sparse table.
    fn add(&self, py: Python<'_>, parts: Vec<Py<Gradient>>) -> PyResult<Gradient> {
        let parts = parts.iter().map(|part| part.get().0.get()).collect::<PyResult<Vec<_>>>()?;
        self.call(py, |client| Gradient::add(&parts, client))
    }

    fn push(
        &self,
        py: Python<'_>,
        gradients: BTreeMap<usize, Py<Gradient>>,
        sample_count: u64,
        state: &[u8],
    ) -> PyResult<()> {
        let gradients = for_tables(&gradients)?;
        self.replay_warning.check(&gradients);
        self.call(py, |client| client.push(gradients, sample_count, || state.to_vec()))
    }

    fn load(&self, py: Python<'_>, values: BTreeMap<usize, Py<Gradient>>) -> PyResult<()> {
        let values = for_tables(&values)?;
        self.call(py, |client| client.load(values, Vec::new))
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
        let client = self.resources.get()?.lock_client()?.take();
        py.detach(|| drop(client));
        Ok(())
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
    /// Runs `call` without the GIL. If a wait was interrupted, that exception is raised.
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut core::Client) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let resources = self.resources.get()?;
        let mut client = resources.lock_client()?;
        let client = client.as_mut().ok_or_else(|| usage("this client is closed"))?;
        let result = py.detach(|| call(client));
        match lock(&resources.interruption).take() {
            Some(exception) => Err(exception),
            None => result.or_raise(),
        }
    }
}

impl Resources {
    /// Locks the client without waiting, since this very thread may hold the lock, below a signal
    /// handler.
    fn lock_client(&self) -> PyResult<MutexGuard<'_, Option<core::Client>>> {
        self.client.try_lock().or_else(|error| match error {
            TryLockError::Poisoned(poisoned) => Ok(poisoned.into_inner()),
            TryLockError::WouldBlock => Err(usage(
                "this client is in the middle of another call; use it from one thread at a time, \
                 and not in a signal handler",
            )),
        })
    }
}

/// Has the client's waits end on a signal handler's exception, or on the failure of `pserver`.
/// Returns the slot in which that exception is left.
fn interrupt_waits(
    client: &mut core::Client,
    pserver: Option<Arc<RunningPserver>>,
) -> Arc<Mutex<Option<PyErr>>> {
    let interruption = Arc::<Mutex<_>>::default();
    let slot = interruption.clone();
    client.interrupt_when(move || {
        let check = |py: Python<'_>| {
            py.check_signals()?;
            pserver.as_ref().map_or(Ok(()), |pserver| pserver.check())
        };
        let Some(Err(exception)) = Python::try_attach(check) else { return false };
        *lock(&slot) = Some(exception);
        true
    });
    interruption
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
