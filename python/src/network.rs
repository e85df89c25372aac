//! How a client and a pserver reach each other.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use outrigger_pserver::SERVICE;
use outrigger_transport::{Address, InProcess, Options, Secret, TransportKind};
use pyo3::prelude::*;

use crate::error::{OrRaise, usage};

#[pyclass(frozen, module = "outrigger._native")]
pub struct Network {
    pub options: Options,
    kind: TransportKind,
}

#[pymethods]
impl Network {
    #[new]
    fn new(
        rdma_tcp: &str,
        reconnect_timeout: f64,
        spin_us: u64,
        job_name: String,
        token: Option<&[u8]>,
        terms: BTreeMap<String, String>,
        insecure: bool,
    ) -> PyResult<Self> {
        let kind: TransportKind = rdma_tcp.parse().or_raise()?;
        if kind == TransportKind::Rdma && !cfg!(feature = "rdma") {
            return Err(usage(
                "this build lacks the feature `rdma`; install pkg-config, libclang-dev, \
                 libibverbs-dev and librdmacm-dev, and run \
                 `pip install ./python -C build-args='--features rdma'`",
            ));
        }
        let mut options = Options::new(kind.open().or_raise()?, SERVICE);
        options.reconnect_timeout = Duration::try_from_secs_f64(reconnect_timeout)
            .map_err(|cause| usage(format_args!("cannot use reconnect_timeout: {cause}")))?;
        options.spin = Duration::from_micros(spin_us);
        options.job = job_name;
        options.secret = token.map(Secret::new);
        options.terms = terms;
        options.insecure = insecure;
        Ok(Self { options, kind })
    }

    /// One that only this process can use. Whoever asks for RDMA wants to see it work.
    fn private(&self) -> Self {
        let mut options = self.options.clone();
        options.secret = Some(Secret::random());
        if self.kind == TransportKind::Tcp {
            options.transport = Arc::new(InProcess::default());
        }
        Self { options, kind: self.kind }
    }

    /// Loopback, or with RDMA the first device's address.
    fn local_host(&self) -> PyResult<String> {
        Ok(self.options.transport.local_host().or_raise()?.to_string())
    }

    /// The addresses of the `count` shards of a pserver at `HOST` or `HOST:PORT`.
    #[staticmethod]
    fn shards(pserver: &str, default_port: u16, count: usize) -> PyResult<Vec<String>> {
        let first = Address::parse_with_default_port(pserver, default_port).or_raise()?;
        if first.port() == 0 {
            return Err(usage(format_args!(
                "nothing listens at {first}; check --pservers and --port"
            )));
        }
        let all = first.consecutive(count).map_err(|_| {
            usage(format_args!(
                "{count} shards from {first} on pass port 65535; check --pservers and --ports_num"
            ))
        })?;
        Ok(all.iter().map(Address::to_string).collect())
    }
}
