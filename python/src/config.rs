//! Binds `outrigger_cluster::config`: the defaults, the environment, and how messages name options.

use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use outrigger_cluster::config::{
    Connection, Listener, Ports, Pservers, RankConfig, environment, scheduler, values,
};
use outrigger_transport::{Setting, TransportKind, TransportSettings};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::error::{OrRaise, usage};

/// The fields of `outrigger._options.Settings`, which has checked each one.
#[derive(FromPyObject)]
pub struct Settings {
    rank: u32,
    pub world_size: NonZeroU32,
    single_host_job: Option<String>,
    pservers: Vec<String>,
    pub save_dir: Option<PathBuf>,
    checkpoint_url: Option<String>,
    pub init_model_path: Option<PathBuf>,
    pub seed: u64,
    pub saving_period_by_batches: Option<u64>,
    pub has_filler_steps: bool,
    pub replay_memory: u64,
    memory_limit: Option<u64>,
    reconnect_timeout: f64,
    rdma_tcp: String,
    encrypt: String,
    rdma_devices: Vec<String>,
    rdma_tos: Option<u8>,
    rdma_service_level: Option<u8>,
    rdma_ack_timeout: Option<u8>,
    rdma_strict_ordering: bool,
    io_threads: Option<NonZeroUsize>,
    token_file: Option<PathBuf>,
    job_name: String,
    port: u16,
    ports_num: NonZeroU16,
    ports_num_for_sparse: u16,
    spin_us: u16,
}

impl Settings {
    pub fn rank_config(&self) -> PyResult<RankConfig> {
        if self.world_size.get() > 1 && self.pservers.is_empty() && self.single_host_job.is_none() {
            return Err(usage(format_args!(
                "{} ranks that may be on several hosts need pservers; start `outrigger-pserver`, \
                 and name it in pservers= or OUTRIGGER_PSERVERS",
                self.world_size
            )));
        }
        let connection = self.connection()?;
        Ok(RankConfig {
            worker: self.rank,
            workers: self.world_size,
            trainers: Some(self.world_size),
            pservers: Pservers {
                entries: self.pservers.clone(),
                port: self.port,
                ports: self.ports(),
            },
            single_host_job: self.single_host_job.clone(),
            replay_memory: self.replay_memory,
            io_threads: self.io_threads,
            memory_limit: self.memory_limit,
            checkpoint_url: self.checkpoint_url.clone(),
            listener: Listener { host: None, nics: None, insecure: false, connection },
        })
    }

    fn ports(&self) -> Ports {
        Ports { dense: self.ports_num, sparse: self.ports_num_for_sparse }
    }

    fn transport_settings(&self) -> PyResult<TransportSettings> {
        let invalid = |option, text: &str, cause| {
            usage(format_args!("cannot use {option}={text:?}: {cause}"))
        };
        let mut settings = TransportSettings::default();
        settings.encrypt =
            self.encrypt.parse().map_err(|cause| invalid("encrypt", &self.encrypt, cause))?;
        let rdma = &mut settings.rdma;
        for device in &self.rdma_devices {
            rdma.devices
                .push(device.parse().map_err(|cause| invalid("rdma_devices", device, cause))?);
        }
        rdma.traffic_class = self.rdma_tos;
        rdma.service_level = self.rdma_service_level.unwrap_or(rdma.service_level);
        rdma.ack_timeout = self.rdma_ack_timeout.unwrap_or(rdma.ack_timeout);
        rdma.relaxed_ordering = !self.rdma_strict_ordering;
        Ok(settings)
    }

    fn connection(&self) -> PyResult<Connection> {
        let rdma_tcp = self.rdma_tcp.parse::<TransportKind>().or_raise()?;
        if rdma_tcp == TransportKind::Rdma && !cfg!(feature = "rdma") {
            return Err(usage(
                "this build lacks the feature `rdma`; install pkg-config, libclang-dev, \
                 libibverbs-dev and librdmacm-dev, and run \
                 `pip install ./python -C build-args='--features rdma'`",
            ));
        }
        let reconnect_timeout = Duration::try_from_secs_f64(self.reconnect_timeout)
            .map_err(|cause| usage(format_args!("cannot use reconnect_timeout: {cause}")))?;
        Ok(Connection {
            rdma_tcp,
            transport_settings: self.transport_settings()?,
            reconnect_timeout,
            spin_us: self.spin_us,
            job_name: self.job_name.clone(),
            token_file: self.token_file.clone(),
        })
    }
}

/// Has messages name options as the package's keyword arguments.
pub fn spell_as_keywords() {
    Setting::spell_with(|name, formatter| {
        formatter.write_str(match name {
            "trainer_id" => "rank",
            "num_trainers" | "num_gradient_servers" => "world_size",
            other => other,
        })
    });
}

/// The rank and the world size that a launcher has given this process, and the job's name if all
/// ranks share this host.
#[pyfunction]
pub fn launched_rank() -> PyResult<(usize, usize, Option<String>)> {
    let found = scheduler::launched_rank().or_raise()?;
    Ok((found.rank_in_job.index, found.rank_in_job.count, found.single_host_job))
}

/// The name and the value of the environment variable that sets `option`, if one does.
#[pyfunction]
pub fn option_variable(option: &str) -> Option<(String, String)> {
    environment::option(option)
}

#[pyfunction]
pub fn parse_bytes(text: &str) -> PyResult<u64> {
    values::bytes(text).map_err(PyValueError::new_err)
}

#[pyfunction]
pub fn parse_checkpoint_url(text: &str) -> PyResult<String> {
    values::checkpoint_url(text).map_err(PyValueError::new_err)
}

#[pyfunction]
pub fn parse_seconds(text: &str) -> PyResult<f64> {
    values::seconds(text).map(|seconds| seconds.as_secs_f64()).map_err(PyValueError::new_err)
}

#[pyfunction]
pub fn default_replay_memory(trainers: usize) -> u64 {
    outrigger_pserver::default_replay_memory(trainers)
}
