//! The client's calls, for flat arrays. A wait releases the GIL, and runs signal handlers.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};

use numpy::{PyArray1, PyReadonlyArray1};
use outrigger_pserver::{self as core, Buf, ClientOptions, Error, Job, Period, Pool, Shape, Want};
use outrigger_transport::Address;
use pyo3::prelude::*;

use crate::error::{OrRaise, usage};
use crate::fork::Unforked;
use crate::network::Network;
use crate::pserver::Pserver;
use crate::{arrays, job, rows};

/// A job's checkpoint period is fixed before any batch is seen, so it assumes this many rows of
/// each sparse table in a push.
const USUAL_ROWS: u64 = 10_000;

type Array<'py, T> = Bound<'py, PyArray1<T>>;

#[pyclass(frozen, module = "outrigger._native")]
pub struct Client {
    shared: Unforked<Shared>,
    job: Job,
}

struct Shared {
    /// `None` once closed.
    client: Mutex<Option<core::Client>>,
    pool: Pool,
    /// What ended a wait: a signal handler's exception, or the failure of this process's pserver.
    interruption: Arc<Mutex<Option<PyErr>>>,
}

/// A batch's keys, merged and grouped by shard.
#[pyclass(frozen, module = "outrigger._native")]
pub struct Keys(Unforked<core::Keys>);

/// A table's part of a push, in memory that Python cannot reach, since a replay may send it again.
#[pyclass(frozen, module = "outrigger._native")]
pub struct Gradient(Unforked<(Option<core::Keys>, Buf)>);

/// What `outrigger._options.Settings` holds for the client itself.
#[derive(FromPyObject)]
struct Settings {
    rank: u32,
    world_size: u32,
    seed: u64,
    saving_period_by_batches: Option<u64>,
    replay_memory: u64,
}

#[pymethods]
impl Client {
    /// Starts to dial, and returns at once. `agreed` is whatever else all ranks must give alike.
    #[new]
    fn new(
        network: &Network,
        shards: (Vec<String>, Vec<String>),
        own_pserver: Option<Py<Pserver>>,
        settings: Settings,
        tables: Vec<(String, Bound<'_, PyAny>)>,
        agreed: Vec<(String, String)>,
    ) -> PyResult<Self> {
        let tables = tables.into_iter().map(|(name, table)| job::table(&name, table));
        let mut job = Job::new(settings.world_size, tables.collect::<PyResult<_>>()?);
        (job.seed, job.settings) = (settings.seed, agreed);
        job.checkpoint_period = match settings.saving_period_by_batches {
            Some(steps) => Period::Exactly(steps),
            None => Period::fitting(usual_push_bytes(&job), settings.replay_memory),
        };

        let parse = |all: Vec<String>| -> Result<Vec<Address>, _> {
            all.iter().map(|address| address.parse()).collect()
        };
        let mut options = ClientOptions::new(parse(shards.0).or_raise()?, settings.rank);
        options.sparse_shards = parse(shards.1).or_raise()?;
        // Nothing is ever replayed to a pserver that ends with its only trainer.
        let is_alone = own_pserver.is_some() && settings.world_size == 1;
        options.replay_memory = if is_alone { 0 } else { settings.replay_memory };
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
        Ok(Self { shared: Unforked::new(Shared { client, pool, interruption }), job })
    }

    /// Gives the run, this rank's state, and whether the job has finished.
    fn join(&self, py: Python<'_>, expected_run: Option<u64>) -> PyResult<(u64, Vec<u8>, bool)> {
        let join = |client: &mut core::Client| {
            expected_run.into_iter().for_each(|run| client.expect_run(run));
            client.join(&self.job)
        };
        self.call(py, join).map(|resume| (resume.run, resume.state, resume.finished))
    }

    fn resume(&self, py: Python<'_>) -> PyResult<(u64, Vec<u8>, bool)> {
        let resume = self.call(py, core::Client::resume)?;
        Ok((resume.run, resume.state, resume.finished))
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
                Want::Dense(_) => rows::writable(values, client.pool()),
                Want::Rows(_, keys) | Want::StoredRows(_, keys) => {
                    rows::spread(values, keys, client.pool())
                }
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

    /// Copies a dense table's values, or sums a row for each key as it was routed. Unlike the other
    /// calls, it may run beside one: autograd has a thread for each device.
    fn gradient(
        &self,
        py: Python<'_>,
        keys: Option<&Keys>,
        values: PyReadonlyArray1<'_, f32>,
    ) -> PyResult<Gradient> {
        let (pool, values) = (&self.shared.get()?.pool, values.as_slice()?);
        let keys = keys.map(|keys| keys.0.get()).transpose()?;
        let merged = py.detach(|| match keys {
            Some(keys) if !rows::is_in_callers_order(keys) => {
                let width = width_of(values, keys.slots().len())?;
                rows::sum(values.chunks_exact(width), width, keys, pool)
            }
            _ => Ok(pool.copy(values)?),
        });
        Ok(Gradient(Unforked::new((keys.cloned(), merged.or_raise()?))))
    }

    /// The sum of several gradients for one sparse table, added in this order.
    fn add(&self, py: Python<'_>, parts: Vec<Py<Gradient>>, width: usize) -> PyResult<Gradient> {
        let (mut keys, mut values) = (Vec::new(), Vec::new());
        for part in &parts {
            let (own_keys, own_values) = part.get().0.get()?;
            let own_keys = own_keys.as_ref().map_or(&[][..], core::Keys::distinct);
            if width == 0 || own_keys.len().checked_mul(width) != Some(own_values.len() / 4) {
                return Err(usage(format_args!("a gradient has no rows of {width} values")));
            }
            keys.extend_from_slice(own_keys);
            values.push(own_values.as_slice::<f32>());
        }
        self.call(py, |client| {
            let keys = client.route(&keys)?;
            let rows = values.iter().flat_map(|values| values.chunks_exact(width));
            let sums = rows::sum(rows, width, &keys, client.pool())?;
            Ok(Gradient(Unforked::new((Some(keys), sums))))
        })
    }

    fn push(
        &self,
        py: Python<'_>,
        gradients: BTreeMap<usize, Py<Gradient>>,
        weight: u64,
        state: &[u8],
    ) -> PyResult<()> {
        let gradients = for_tables(&gradients)?;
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

#[pymethods]
impl Keys {
    fn has_repeats(&self) -> PyResult<bool> {
        self.0.get().map(|keys| keys.len() < keys.slots().len())
    }
}

fn for_tables(gradients: &BTreeMap<usize, Py<Gradient>>) -> PyResult<Vec<core::Gradient>> {
    let for_table = |(&table, gradient): (&usize, &Py<Gradient>)| {
        Ok(match gradient.get().0.get()?.clone() {
            (None, values) => core::Gradient::Dense(table, values),
            (Some(keys), values) => core::Gradient::Rows(table, keys, values),
        })
    };
    gradients.iter().map(for_table).collect()
}

fn width_of(values: &[f32], rows: usize) -> Result<usize, Error> {
    let width = values.len().checked_div(rows).filter(|&it| it > 0 && it * rows == values.len());
    width.ok_or_else(|| Error::Invalid(format!("{} values make no {rows} rows", values.len())))
}

fn usual_push_bytes(job: &Job) -> u64 {
    let bytes = job.tables.iter().map(|table| match table.shape {
        Shape::Dense { len } => len.saturating_mul(4),
        Shape::Sparse { width, .. } => USUAL_ROWS * (8 + 4 * u64::from(width)),
    });
    bytes.fold(0, u64::saturating_add)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
