//! Stops a pserver's growth before the kernel would kill it.
//!
//! The budget uses the kernel's measurements, so buffers, other shards and other processes all
//! count.

mod gauge;
mod linux;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

#[cfg(test)]
pub use gauge::CgroupMemory;
pub use gauge::MemoryGauge;
use linux::LinuxGauge;

use crate::Error;
use crate::settings::MEMORY_LIMIT;

/// A real process is measured each time that this many more bytes have been charged.
const MEASURE_INTERVAL: usize = 4 << 20;
/// The bytes kept free below a limit, for what is charged between two measurements and for stopping.
const HEADROOM: u64 = 24 << 20;
/// A host with fewer bytes available than this is already thrashing.
const HOST_HEADROOM: u64 = 128 << 20;

/// Decides whether a pserver process may take more memory. All shards of the process share one budget.
pub struct MemoryBudget {
    /// The user's limit on the resident bytes.
    limit: Option<u64>,
    gauge: Box<dyn MemoryGauge>,
    /// The gauge is read each time that this many more bytes have been charged.
    measure_interval: usize,
    usage: Mutex<BudgetUsage>,
}

/// What has been charged to a budget, and what its latest measurement found.
#[derive(Default)]
struct BudgetUsage {
    /// The bytes charged since the latest measurement.
    unmeasured_bytes: usize,
    /// The bytes charged for each table, so that a message can name the largest.
    bytes_by_table: BTreeMap<Arc<str>, u64>,
    /// The bytes allocated for messages that are still arriving. The kernel does not count them yet.
    reserved_bytes: u64,
    /// Whether the latest measurement found the process close to its lowest ceiling.
    is_tight: bool,
    /// Whether the present shortage has been logged.
    has_warned: bool,
}

/// Makes a budget count memory that is allocated but not yet touched, until this is dropped.
pub struct Reservation {
    budget: Arc<MemoryBudget>,
    bytes: u64,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.usage().reserved_bytes -= self.bytes;
    }
}

/// One bound on the memory of this process: the user's limit, a cgroup or the host.
struct Ceiling {
    /// The bytes that this process may still take.
    bytes_left: u64,
    /// The bound and its size, as a clause for messages.
    description: String,
    /// How the user can raise the bound.
    remedy: String,
}

impl MemoryBudget {
    /// The budget of this process, as Linux measures it.
    pub fn new(limit: Option<u64>) -> Self {
        Self::with_gauge(LinuxGauge::new("/".into()), limit, MEASURE_INTERVAL)
    }

    pub fn with_gauge(
        gauge: impl MemoryGauge + 'static,
        limit: Option<u64>,
        measure_interval: usize,
    ) -> Self {
        Self { limit, gauge: Box::new(gauge), measure_interval, usage: Mutex::default() }
    }

    /// The most bytes that this process could ever have.
    pub fn capacity(&self) -> u64 {
        let cgroup_limits = self.gauge.cgroups().into_iter().map(|cgroup| cgroup.limit);
        cgroup_limits.chain(self.limit).chain(self.gauge.total()).min().unwrap_or(u64::MAX)
    }

    fn usage(&self) -> MutexGuard<'_, BudgetUsage> {
        self.usage.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the memory left below the lowest ceiling is less than a quarter of the memory in
    /// use.
    pub fn is_tight(&self) -> bool {
        let mut usage = self.usage();
        // A process that has stopped growing charges nothing, and would never see a shortage end.
        if usage.is_tight {
            self.measure(&mut usage);
        }
        usage.is_tight
    }

    /// Counts `bytes` as in use until the reservation is dropped.
    pub fn reserve(self: &Arc<Self>, bytes: usize) -> Reservation {
        self.usage().reserved_bytes += bytes as u64;
        Reservation { budget: self.clone(), bytes: bytes as u64 }
    }

    /// Fails if the process cannot take `bytes` more. Call it before touching new memory, and name
    /// the table if a table keeps that memory.
    pub fn charge(&self, bytes: usize, table: Option<&Arc<str>>) -> Result<(), Error> {
        let mut usage = self.usage();
        if let Some(table) = table {
            *usage.bytes_by_table.entry(table.clone()).or_default() += bytes as u64;
        }
        usage.unmeasured_bytes += bytes;
        if usage.unmeasured_bytes < self.measure_interval {
            return Ok(());
        }
        usage.unmeasured_bytes = 0;
        let Some((used, ceiling)) = self.measure(&mut usage) else { return Ok(()) };
        let is_full = ceiling.bytes_left < bytes as u64;
        let should_warn = usage.is_tight && !usage.has_warned;
        if !is_full && !should_warn {
            return Ok(());
        }
        let largest = usage.bytes_by_table.iter().max_by_key(|(_, bytes)| **bytes);
        let table = largest.map_or("", |(table, _)| table).to_owned();
        let summary = format!("{} MiB, and {}", used >> 20, ceiling.description);
        if is_full {
            return Err(Error::OutOfMemory { table, usage: summary, remedy: ceiling.remedy });
        }
        usage.has_warned = true;
        tracing::warn!(
            "memory is running out, mostly for table {table:?}: the pserver uses {summary}; \
             it will stop the job after {} MiB more",
            ceiling.bytes_left >> 20
        );
        Ok(())
    }

    /// Reads the gauge and updates `usage`. Gives the bytes in use and the lowest ceiling, both
    /// with the reserved bytes counted, or `None` if nothing bounds the memory.
    fn measure(&self, usage: &mut BudgetUsage) -> Option<(u64, Ceiling)> {
        let resident = self.gauge.resident();
        let mut ceiling = self.lowest_ceiling(resident)?;
        ceiling.bytes_left = ceiling.bytes_left.saturating_sub(usage.reserved_bytes);
        let used = resident + usage.reserved_bytes;
        usage.is_tight = ceiling.bytes_left < used / 4;
        // Allow a new warning only well above the threshold, so that a process that hovers around
        // the threshold warns only once.
        if ceiling.bytes_left >= used / 2 {
            usage.has_warned = false;
        }
        Some((used, ceiling))
    }

    /// The bound that leaves this process the fewest bytes, if there is any bound.
    fn lowest_ceiling(&self, resident: u64) -> Option<Ceiling> {
        let user_limit = self.limit.map(|limit| Ceiling {
            bytes_left: limit.saturating_sub(resident + HEADROOM),
            description: format!("{MEMORY_LIMIT} is {} MiB", limit >> 20),
            remedy: format!("raise {MEMORY_LIMIT}"),
        });
        let host = self.gauge.available().map(|available| Ceiling {
            bytes_left: available.saturating_sub(HOST_HEADROOM),
            description: format!("its host has {} MiB left", available >> 20),
            remedy: "give the host more memory".into(),
        });
        let cgroups = self.gauge.cgroups().into_iter().map(|cgroup| Ceiling {
            bytes_left: cgroup.limit.saturating_sub(cgroup.used + HEADROOM),
            description: format!(
                "its cgroup has used {} of {} MiB",
                cgroup.used >> 20,
                cgroup.limit >> 20
            ),
            remedy: "ask the scheduler or the container for more memory".into(),
        });
        cgroups.chain(user_limit).chain(host).min_by_key(|ceiling| ceiling.bytes_left)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tempfile::TempDir;

    use super::*;

    const MIB: u64 = 1 << 20;

    fn write_file(root: &TempDir, name: &str, text: &str) {
        let path = root.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    /// The budget of a process of 100 MiB, whose kernel has these other files.
    fn budget(limit: Option<u64>, files: &[(&str, String)]) -> (MemoryBudget, TempDir) {
        let root = TempDir::new().unwrap();
        write_file(&root, "proc/self/status", "VmPeak:\t 1 kB\nVmRSS:\t  102400 kB\n");
        for (name, text) in files {
            write_file(&root, name, text);
        }
        let gauge = LinuxGauge::new(root.path().into());
        (MemoryBudget::with_gauge(gauge, limit, MEASURE_INTERVAL), root)
    }

    /// The error that stops such a process from taking a few MiB more.
    fn refusal(limit: Option<u64>, files: &[(&str, String)]) -> Option<String> {
        let (budget, _root) = budget(limit, files);
        budget.charge(MEASURE_INTERVAL - 1, Some(&"large".into())).unwrap();
        let charged = budget.charge(MEASURE_INTERVAL / 2, Some(&"small".into()));
        charged.err().map(|error| error.to_string())
    }

    fn host_with(available_mib: u64) -> [(&'static str, String); 1] {
        [("proc/meminfo", format!("MemAvailable:   {} kB\n", available_mib << 10))]
    }

    #[test]
    fn each_ceiling_stops_growth_and_is_named_with_the_largest_table() {
        assert_eq!(refusal(None, &[]), None);
        assert_eq!(refusal(Some(130 * MIB), &[]), None);
        let user_limit = refusal(Some(125 * MIB), &[]).unwrap();
        assert!(
            user_limit.contains("\"large\"") && user_limit.contains("memory_limit is 125 MiB"),
            "{user_limit}"
        );

        assert_eq!(refusal(None, &host_with(140)), None);
        let host = refusal(Some(999 * MIB), &host_with(129)).unwrap();
        assert!(host.contains("host has 129 MiB left"), "{host}");
    }

    #[test]
    fn memory_is_no_longer_tight_once_a_shortage_has_passed() {
        let (budget, root) = budget(None, &host_with(140));
        assert!(!budget.is_tight());
        budget.charge(MEASURE_INTERVAL, None).unwrap();
        assert!(budget.is_tight());
        let [(name, text)] = host_with(1000);
        write_file(&root, name, &text);
        assert!(!budget.is_tight());
    }

    #[test]
    fn memory_that_a_message_will_fill_counts_until_it_has_come() {
        let (budget, _root) = budget(Some(200 * MIB), &[]);
        let budget = Arc::new(budget);
        let reservation = budget.reserve(70 << 20);
        assert!(budget.charge(10 << 20, None).is_err());
        drop(reservation);
        assert!(budget.charge(10 << 20, None).is_ok());
    }

    #[test]
    fn a_limit_on_any_cgroup_above_counts_and_the_page_cache_does_not() {
        let version_2 = |cached: u64| {
            [
                ("proc/self/cgroup", "0::/job/step\n".to_owned()),
                ("sys/fs/cgroup/job/step/memory.max", "max\n".to_owned()),
                ("sys/fs/cgroup/job/memory.max", format!("{}\n", 500 * MIB)),
                ("sys/fs/cgroup/job/memory.current", format!("{}\n", 499 * MIB)),
                ("sys/fs/cgroup/job/memory.stat", format!("anon 1\ninactive_file {cached}\n")),
            ]
        };
        assert_eq!(budget(None, &version_2(0)).0.capacity(), 500 * MIB);
        assert_eq!(refusal(None, &version_2(100 * MIB)), None);
        assert!(refusal(None, &version_2(MIB)).unwrap().contains("used 498 of 500 MiB"));

        // In a container, the mount's root is the container's own cgroup.
        let version_1 = [
            ("proc/self/cgroup", "5:cpu,cpuacct:/x\n4:memory:/docker/1\n".to_owned()),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", format!("{}\n", 200 * MIB)),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", format!("{}\n", 200 * MIB)),
            ("sys/fs/cgroup/memory/memory.stat", format!("total_active_file {}\n", 10 * MIB)),
        ];
        assert!(refusal(None, &version_1).unwrap().contains("used 190 of 200 MiB"));
    }
}
