//! Where a memory budget gets its measurements, so that tests can supply their own.

/// Measures the memory of this process, its host and its cgroups. All numbers are bytes, and
/// what a gauge cannot measure sets no limit.
pub trait MemoryGauge: Send + Sync {
    /// The memory that this process has resident.
    fn resident(&self) -> u64;
    /// All of the host's memory.
    fn total(&self) -> Option<u64>;
    /// The memory that the host can still give without swapping.
    fn available(&self) -> Option<u64>;
    /// This process's cgroup and its ancestors, where they have a limit.
    fn cgroups(&self) -> Vec<CgroupMemory>;
}

/// The memory limit of one cgroup, and how much of it is used.
pub struct CgroupMemory {
    pub limit: u64,
    /// Does not count the page cache, which the kernel takes back before it kills a process.
    pub used: u64,
}
