//! What a result says about the host that it came from, and what this process uses of it.

use std::{fmt, thread};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::kernel::{bytes_field, field, names_in, setting};
use outrigger_text::units;

const RDMA_DEVICES: &str = "/sys/class/infiniband";

/// A host, and the release that runs on it. What the kernel does not tell is empty or zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it")]
pub struct Machine {
    pub host: String,
    pub processor: String,
    /// Those that the process may use.
    pub cores: usize,
    pub memory_bytes: u64,
    pub kernel: String,
    /// TCP's.
    pub congestion_control: String,
    pub rdma_devices: Vec<String>,
    /// Outrigger's.
    pub version: String,
}

impl Machine {
    /// This one.
    pub fn here() -> Self {
        let system = rustix::system::uname();
        Self {
            host: system.nodename().to_string_lossy().into(),
            processor: field("/proc/cpuinfo", "model name")
                .unwrap_or_else(|| system.machine().to_string_lossy().into()),
            cores: thread::available_parallelism().map_or(0, usize::from),
            memory_bytes: bytes_field("/proc/meminfo", "MemTotal"),
            kernel: system.release().to_string_lossy().into(),
            congestion_control: setting("/proc/sys/net/ipv4/tcp_congestion_control")
                .unwrap_or_default(),
            rdma_devices: names_in(RDMA_DEVICES),
            version: env!("CARGO_PKG_VERSION").into(),
        }
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, processor, cores, kernel, congestion_control, version, .. } = self;
        let memory = units::memory(self.memory_bytes);
        write!(f, "{host} ({cores} × {processor}, {memory}, Linux {kernel}, {congestion_control}")?;
        self.rdma_devices.iter().try_for_each(|device| write!(f, ", {device}"))?;
        write!(f, ", Outrigger {version})")
    }
}

/// What a process holds. A leak shows as growth.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// Resident.
    pub memory_bytes: u64,
    /// Open files and sockets.
    pub descriptors: u64,
}

impl Usage {
    pub(crate) fn now() -> Self {
        Self {
            memory_bytes: bytes_field("/proc/self/status", "VmRSS"),
            descriptors: names_in("/proc/self/fd").len() as u64,
        }
    }

    pub(crate) fn max(self, other: Self) -> Self {
        Self {
            memory_bytes: self.memory_bytes.max(other.memory_bytes),
            descriptors: self.descriptors.max(other.descriptors),
        }
    }
}

/// The time that all threads of this process have run, in the kernel too.
pub fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}
