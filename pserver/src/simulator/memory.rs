//! A memory gauge that shows whatever the simulation sets.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::memory::{CgroupMemory, MemoryBudget, MemoryGauge};

const LIMIT: u64 = 200 << 20;

/// How near a simulated pserver is to its memory limit.
#[derive(Clone, Copy, Debug)]
pub enum MemoryPressure {
    None,
    /// Steps wait for the disk sooner than usual.
    Tight,
    /// The next new allocation ends the job.
    Full,
}

/// The gauge of one simulated pserver. Clones show the same number of resident bytes.
#[derive(Clone, Default)]
pub struct SimulatedGauge(Arc<AtomicU64>);

impl SimulatedGauge {
    /// A budget that reads this gauge at every charge, since the simulated tables are tiny.
    pub fn budget(&self) -> Arc<MemoryBudget> {
        Arc::new(MemoryBudget::with_gauge(self.clone(), Some(LIMIT), 0))
    }

    pub fn set(&self, pressure: MemoryPressure) {
        let resident = match pressure {
            MemoryPressure::None => LIMIT / 2,
            MemoryPressure::Tight => LIMIT / 5 * 4,
            MemoryPressure::Full => LIMIT,
        };
        self.0.store(resident, Ordering::Relaxed);
    }
}

impl MemoryGauge for SimulatedGauge {
    fn resident(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    fn total(&self) -> Option<u64> {
        None
    }

    fn available(&self) -> Option<u64> {
        None
    }

    fn cgroups(&self) -> Vec<CgroupMemory> {
        Vec::new()
    }
}
