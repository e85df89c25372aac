//! Stops a pserver's growth before the kernel would kill it.
//!
//! It goes by what the kernel reports, so buffers, other shards and other processes all count.

mod kernel;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use kernel::Kernel;

use crate::Error;

/// The kernel is asked each time that this many bytes have been taken.
const STRIDE: usize = 4 << 20;
/// For what is taken between two looks, and for stopping.
const RESERVE: u64 = 24 << 20;
/// A host with less than this available is already thrashing.
const HOST_RESERVE: u64 = 128 << 20;

/// One for each process.
pub struct MemoryBudget {
    limit: Option<u64>,
    kernel: Kernel,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    unseen_bytes: usize,
    bytes_by_table: BTreeMap<Arc<str>, u64>,
    /// Taken for messages that are still arriving, and so unknown to the kernel.
    reserved_bytes: u64,
    has_warned: bool,
}

/// Counts some untouched memory as used, until it is dropped.
pub struct Reservation(Arc<MemoryBudget>, u64);

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.state().reserved_bytes -= self.1;
    }
}

/// One thing that bounds the memory.
struct Ceiling {
    /// What this process may still take.
    room: u64,
    name: String,
    remedy: &'static str,
}

impl MemoryBudget {
    pub fn new(limit: Option<u64>) -> Self {
        Self::under("/".into(), limit)
    }

    fn under(root: PathBuf, limit: Option<u64>) -> Self {
        Self { limit, kernel: Kernel::new(root), state: Mutex::default() }
    }

    /// The most that this process could ever have.
    pub fn most(&self) -> u64 {
        let others = self.kernel.cgroups().map(|cgroup| cgroup.limit);
        others.chain(self.limit).chain(self.kernel.total()).min().unwrap_or(u64::MAX)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether memory has come near a ceiling.
    pub fn is_tight(&self) -> bool {
        self.state().has_warned
    }

    pub fn reserve(self: &Arc<Self>, bytes: usize) -> Reservation {
        self.state().reserved_bytes += bytes as u64;
        Reservation(self.clone(), bytes as u64)
    }

    /// Call it before touching new memory, with the table if that keeps it.
    pub fn charge(&self, bytes: usize, table: Option<&Arc<str>>) -> Result<(), Error> {
        let mut state = self.state();
        if let Some(table) = table {
            *state.bytes_by_table.entry(table.clone()).or_default() += bytes as u64;
        }
        state.unseen_bytes += bytes;
        if state.unseen_bytes < STRIDE {
            return Ok(());
        }
        state.unseen_bytes = 0;
        let used = self.kernel.resident();
        let Some(Ceiling { room, name, remedy }) = self.lowest_ceiling(used) else { return Ok(()) };
        let (room, used) = (room.saturating_sub(state.reserved_bytes), used + state.reserved_bytes);
        let (is_full, is_near) = (room < bytes as u64, room < used / 4);
        if !is_full && (!is_near || std::mem::replace(&mut state.has_warned, true)) {
            return Ok(());
        }
        let largest = state.bytes_by_table.iter().max_by_key(|(_, bytes)| **bytes);
        let table = largest.map_or("", |(table, _)| table).to_owned();
        let usage = format!("{} MiB, and {name}", used >> 20);
        if is_full {
            return Err(Error::OutOfMemory { table, usage, remedy });
        }
        tracing::warn!(
            "memory is running out, mostly for table {table:?}: the pserver uses {usage}; \
             it will stop the job after {} MiB more",
            room >> 20
        );
        Ok(())
    }

    fn lowest_ceiling(&self, used: u64) -> Option<Ceiling> {
        let own = self.limit.map(|limit| Ceiling {
            room: limit.saturating_sub(used + RESERVE),
            name: format!("--memory_limit is {} MiB", limit >> 20),
            remedy: "raise --memory_limit",
        });
        let host = self.kernel.available().map(|available| Ceiling {
            room: available.saturating_sub(HOST_RESERVE),
            name: format!("its host has {} MiB left", available >> 20),
            remedy: "give the host more memory",
        });
        let cgroups = self.kernel.cgroups().map(|cgroup| Ceiling {
            room: cgroup.limit.saturating_sub(cgroup.used + RESERVE),
            name: format!(
                "its cgroup has used {} of {} MiB",
                cgroup.used >> 20,
                cgroup.limit >> 20
            ),
            remedy: "ask the scheduler or the container for more memory",
        });
        cgroups.chain(own).chain(host).min_by_key(|ceiling| ceiling.room)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const MIB: u64 = 1 << 20;

    /// What stops a process of 100 MiB from taking 4 more, given these files of the kernel's.
    fn refusal(limit: Option<u64>, files: &[(&str, String)]) -> Option<String> {
        let root = tempfile::tempdir().unwrap();
        let status = ("proc/self/status", "VmPeak:\t 1 kB\nVmRSS:\t  102400 kB\n".to_owned());
        for (name, text) in files.iter().chain([&status]) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let memory_budget = MemoryBudget::under(root.path().into(), limit);
        memory_budget.charge(STRIDE - 1, Some(&"large".into())).unwrap();
        memory_budget.charge(STRIDE / 2, Some(&"small".into())).err().map(|error| error.to_string())
    }

    #[test]
    fn each_ceiling_stops_growth_and_is_named_with_the_largest_table() {
        assert_eq!(refusal(None, &[]), None);
        assert_eq!(refusal(Some(130 * MIB), &[]), None);
        let own = refusal(Some(125 * MIB), &[]).unwrap();
        assert!(own.contains("\"large\"") && own.contains("--memory_limit is 125 MiB"), "{own}");

        let host = |mib: u64| [("proc/meminfo", format!("MemAvailable:   {} kB\n", mib << 10))];
        assert_eq!(refusal(None, &host(140)), None);
        assert!(refusal(Some(999 * MIB), &host(129)).unwrap().contains("host has 129 MiB left"));
    }

    #[test]
    fn memory_that_a_message_will_fill_counts_until_it_has_come() {
        let root = tempfile::tempdir().unwrap();
        let memory_budget = Arc::new(MemoryBudget::under(root.path().into(), Some(100 * MIB)));
        let reserve = memory_budget.reserve(70 << 20);
        assert!(memory_budget.charge(10 << 20, None).is_err());
        drop(reserve);
        assert!(memory_budget.charge(10 << 20, None).is_ok());
    }

    #[test]
    fn a_limit_on_any_cgroup_above_counts_and_the_page_cache_does_not() {
        let second = |cached: u64| {
            [
                ("proc/self/cgroup", "0::/job/step\n".to_owned()),
                ("sys/fs/cgroup/job/step/memory.max", "max\n".to_owned()),
                ("sys/fs/cgroup/job/memory.max", format!("{}\n", 500 * MIB)),
                ("sys/fs/cgroup/job/memory.current", format!("{}\n", 499 * MIB)),
                ("sys/fs/cgroup/job/memory.stat", format!("anon 1\ninactive_file {cached}\n")),
            ]
        };
        assert_eq!(refusal(None, &second(100 * MIB)), None);
        assert!(refusal(None, &second(MIB)).unwrap().contains("used 498 of 500 MiB"));

        // In a container, the mount's root is the container's own cgroup.
        let first = [
            ("proc/self/cgroup", "5:cpu,cpuacct:/x\n4:memory:/docker/1\n".to_owned()),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", format!("{}\n", 200 * MIB)),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", format!("{}\n", 200 * MIB)),
            ("sys/fs/cgroup/memory/memory.stat", format!("total_active_file {}\n", 10 * MIB)),
        ];
        assert!(refusal(None, &first).unwrap().contains("used 190 of 200 MiB"));
    }
}
