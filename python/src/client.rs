//! The client's calls, for flat arrays. A wait releases the GIL, and runs signal handlers.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};

use numpy::{PyArray1, PyReadonlyArray1};
use outrigger_pserver::{self as core, Buf, ClientOptions, Error, Job, Pool, Want, WarmStart};
use outrigger_transport::Address;
use pyo3::prelude::*;

use crate::error::{OrRaise, usage};
use crate::fork::Unforked;
use crate::network::Network;
use crate::pserver::Pserver;
use crate::tensors::{Gradient, Keys, for_tables};
use crate::{arrays, job, rows};

type Array<'py, T> = Bound<'py, PyArray1<T>>;

#[pyclass(frozen, module = "outrigger._native")]
pub struct Client {
    shared: Unforked<Shared>,
    job: Job,
    earlier: Option<WarmStart>,
    replay_room: job::ReplayRoom,
}

struct Shared {
    /// `None` once closed.
    client: Mutex<Option<core::Client>>,
    pool: Pool,
    /// What ended a wait: a signal handler's exception, or the failure of this process's pserver.
    interruption: Arc<Mutex<Option<PyErr>>>,
}

#[pymethods]
impl Client {
    /// Starts to dial, and returns at once. `agreed` is whatever else all ranks must give alike.
    #[new]
    fn new(
        py: Python<'_>,
        network: &Network,
        shards: (Vec<String>, Vec<String>),
        own_pserver: Option<Py<Pserver>>,
        settings: job::Settings,
        tables: Vec<(String, Bound<'_, PyAny>)>,
        agreed: Vec<(String, String)>,
    ) -> PyResult<Self> {
        let mut job = job::new(&settings, tables, agreed)?;
        let open = |path| py.detach(|| job::continue_from(path, &mut job)).or_raise();
        let earlier = settings.init_model_path.as_deref().map(open).transpose()?;

        let parse = |all: Vec<String>| -> Result<Vec<Address>, _> {
            all.iter().map(|address| address.parse()).collect()
        };
        let mut options = ClientOptions::new(parse(shards.0).or_raise()?, settings.rank);
        options.sparse_shards = parse(shards.1).or_raise()?;
        // Nothing is ever replayed to a pserver that ends with its only trainer.
        let is_alone = own_pserver.is_some() && settings.world_size == 1;
        options.replay_memory = if is_alone { 0 } else { settings.replay_memory };
        let replay_room = job::ReplayRoom::new(&job, options.replay_memory);
        let mut client = core::Client::connect(&options, &network.options).or_raise()?;

        let interruption = Arc::<Mutex<_>>::default();
        let cause = interruption.clone();
        client.interrupt_when(move || {
            let check = |py: Python<'_>| {
                py.check_signals()?;
                own_pserver.as_ref().map_or(Ok(()), |pserver| pserver.get().check())
            };
            let Some(Err(error)) = Python::try_attach(check) else { return false };
            *lock(&cause) = Some(error);
            true
        });
        let (pool, client) = (client.pool().clone(), Mutex::new(Some(client)));
        Ok(Self {
            shared: Unforked::new(Shared { client, pool, interruption }),
            job,
            earlier,
            replay_room,
        })
    }

    /// Gives the run, this rank's state, and whether the job has finished.
    fn join(&self, py: Python<'_>, expected_run: Option<u64>) -> PyResult<(u64, Vec<u8>, bool)> {
        let join = |client: &mut core::Client| {
            expected_run.into_iter().for_each(|run| client.expect_run(run));
            client.join(&self.job)
        };
        let resume = self.call(py, join)?;
        if resume.step > 0 {
            self.replay_room.stop_watching();
        }
        Ok((resume.run, resume.state, resume.finished))
    }

    fn resume(&self, py: Python<'_>) -> PyResult<(u64, Vec<u8>, bool)> {
        let resume = self.call(py, core::Client::resume)?;
        Ok((resume.run, resume.state, resume.finished))
    }

    /// Whether a table begins where the earlier job left it.
    fn continues(&self, table: usize) -> bool {
        let both = self.earlier.as_ref().zip(self.job.tables.get(table));
        both.is_some_and(|(earlier, table)| matches!(earlier.match_table(table), Ok(Some(_))))
    }

    /// Takes what is left of the steps that carry the earlier job over, and gives their number.
    fn warm_start(&self, py: Python<'_>) -> PyResult<u64> {
        self.call(py, |client| self.earlier.as_ref().map_or(Ok(0), |it| client.warm_start(it)))
    }

    fn step(&self, py: Python<'_>) -> PyResult<u64> {
        self.call(py, |client| Ok(client.step()))
    }

    fn needs_state(&self, py: Python<'_>) -> PyResult<bool> {
        self.call(py, |client| Ok(client.needs_state()))
    }

    fn route(&self, py: Python<'_>, keys: PyReadonlyArray1<'_, u64>) -> PyResult<Keys> {
        let keys = keys.as_slice()?;
        self.call(py, |client| client.route(keys)).map(|keys| Keys(Unforked::new(keys)))
    }

    /// As `rows::number`.
    fn number<'py>(
        &self,
        py: Python<'py>,
        keys: PyReadonlyArray1<'_, u64>,
        padding: Option<u64>,
    ) -> PyResult<(Array<'py, u64>, Array<'py, i64>)> {
        let keys = keys.as_slice()?;
        let (distinct, places) =
            self.call(py, |client| Ok(rows::number(&client.route(keys)?, padding)))?;
        Ok((PyArray1::from_vec(py, distinct), PyArray1::from_vec(py, places)))
    }

    /// Gives a dense table whole, and of a sparse one a row for each key as it was routed.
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

    /// Waits for the step before, and gives all ranks' weights in it.
    fn last_weight(&self, py: Python<'_>) -> PyResult<u64> {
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

    /// Unlike the other calls, it may run beside one: autograd has a thread for each device.
    fn gradient(
        &self,
        py: Python<'_>,
        keys: Option<&Keys>,
        values: PyReadonlyArray1<'_, f32>,
    ) -> PyResult<Gradient> {
        let (pool, values) = (&self.shared.get()?.pool, values.as_slice()?);
        let keys = keys.map(|keys| keys.0.get()).transpose()?;
        py.detach(|| Gradient::new(keys, values, pool)).or_raise()
    }

    fn add(&self, py: Python<'_>, parts: Vec<Py<Gradient>>) -> PyResult<Gradient> {
        let parts = parts.iter().map(|part| part.get().0.get()).collect::<PyResult<Vec<_>>>()?;
        self.call(py, |client| Gradient::add(&parts, client))
    }

    fn push(
        &self,
        py: Python<'_>,
        gradients: BTreeMap<usize, Py<Gradient>>,
        weight: u64,
        state: &[u8],
    ) -> PyResult<()> {
        let gradients = for_tables(&gradients)?;
        self.replay_room.check(&gradients);
        self.call(py, |client| client.push(gradients, weight, || state.to_vec()))
    }

    fn load(&self, py: Python<'_>, values: BTreeMap<usize, Py<Gradient>>) -> PyResult<()> {
        let values = for_tables(&values)?;
        self.call(py, |client| client.load(values, Vec::new))
    }

    fn finish(&self, py: Python<'_>, state: &[u8]) -> PyResult<()> {
        self.call(py, |client| client.finish(|| state.to_vec()))
    }

    fn goodbye(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, |client| Ok(client.goodbye())).map(drop)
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
        let client = self.shared.get()?.enter()?.take();
        py.detach(|| drop(client));
        Ok(())
    }
}

impl Client {
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut core::Client) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let shared = self.shared.get()?;
        let mut client = shared.enter()?;
        let client = client.as_mut().ok_or_else(|| usage("this client is closed"))?;
        let result = py.detach(|| call(client));
        lock(&shared.interruption).take().map_or_else(|| result.or_raise(), Err)
    }
}

impl Shared {
    /// It never waits, since the holder may be this very thread, under a signal handler.
    fn enter(&self) -> PyResult<MutexGuard<'_, Option<core::Client>>> {
        self.client.try_lock().or_else(|error| match error {
            TryLockError::Poisoned(poisoned) => Ok(poisoned.into_inner()),
            TryLockError::WouldBlock => Err(usage(
                "this client is in the middle of another call; use it from one thread at a time, \
                 and not in a signal handler",
            )),
        })
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
