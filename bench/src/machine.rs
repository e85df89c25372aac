//! Describes the host that a result came from, and the resources that this process uses.

use std::{fmt, thread};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::procfs::{bytes_field, field, names_in, read_value};
use outrigger_text::units;

const RDMA_DEVICES: &str = "/sys/class/infiniband";

/// A host's hardware and software, as saved with a result. A field is empty or zero if the kernel
/// does not report it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it")]
pub struct Machine {
    pub host: String,
    pub processor: String,
    /// The number of cores that the process may use.
    pub cores: usize,
    pub memory_bytes: u64,
    pub kernel: String,
    /// The TCP congestion control algorithm.
    pub congestion_control: String,
    pub rdma_devices: Vec<String>,
    /// The release of Outrigger.
    pub version: String,
}

impl Machine {
    /// Describes the host on which this process runs.
    pub fn here() -> Self {
        let system = rustix::system::uname();
        Self {
            host: system.nodename().to_string_lossy().into(),
            processor: field("/proc/cpuinfo", "model name")
                .unwrap_or_else(|| system.machine().to_string_lossy().into()),
            cores: thread::available_parallelism().map_or(0, usize::from),
            memory_bytes: bytes_field("/proc/meminfo", "MemTotal"),
            kernel: system.release().to_string_lossy().into(),
            congestion_control: read_value("/proc/sys/net/ipv4/tcp_congestion_control")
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
        for device in &self.rdma_devices {
            write!(f, ", {device}")?;
        }
        write!(f, ", Outrigger {version})")
    }
}

/// The memory and file descriptors that a process holds. A soak records them to reveal leaks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ResourceUsage {
    /// Resident memory.
    pub memory_bytes: u64,
    /// Open files and sockets.
    pub descriptors: u64,
}

impl ResourceUsage {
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

/// The CPU time that all threads of this process have used, in user and kernel mode.
pub fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}
