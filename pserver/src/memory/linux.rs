//! Measures memory through `/proc` and `/sys/fs/cgroup`.

use std::fs;
use std::path::{Path, PathBuf};

use super::gauge::{CgroupMemory, MemoryGauge};

/// Version 1 of cgroups spells "no limit" as a number near 2^63.
const NO_LIMIT: u64 = 1 << 60;

/// The memory gauge of a real process. It reads the kernel's files afresh for each measurement.
pub struct LinuxGauge {
    /// The folder that holds `proc` and `sys`. It is `/`, except in tests.
    root: PathBuf,
    /// The folders of this process's cgroup and its ancestors, where they have a limit.
    cgroups: Vec<(PathBuf, &'static CgroupFiles)>,
}

/// The names under which one version of cgroups reports memory.
struct CgroupFiles {
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The fields of `memory.stat` that count the page cache.
    cache: [&'static str; 2],
}

static CGROUP_VERSIONS: [CgroupFiles; 2] = [
    CgroupFiles {
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        cache: ["total_active_file", "total_inactive_file"],
    },
    CgroupFiles {
        controller: "",
        limit: "memory.max",
        usage: "memory.current",
        cache: ["active_file", "inactive_file"],
    },
];

impl LinuxGauge {
    pub fn new(root: PathBuf) -> Self {
        let mut cgroups = Vec::new();
        for line in read(&root.join("proc/self/cgroup")).lines() {
            let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
                continue;
            };
            let is_listed = |version: &&CgroupFiles| {
                controllers.split(',').any(|name| name == version.controller)
            };
            let Some(version) = CGROUP_VERSIONS.iter().find(is_listed) else { continue };
            let mount = root.join("sys/fs/cgroup").join(version.controller);
            let folders = Path::new(path.trim_start_matches('/')).ancestors();
            cgroups.extend(folders.map(|folder| (mount.join(folder), version)));
        }
        cgroups.retain(|(folder, version)| version.read(folder).is_some());
        Self { root, cgroups }
    }

    /// Reads a field that is given in KiB, and converts it to bytes.
    fn bytes_in_field(&self, file: &str, name: &str) -> Option<u64> {
        field(&read(&self.root.join(file)), name)?.checked_mul(1024)
    }
}

impl MemoryGauge for LinuxGauge {
    fn resident(&self) -> u64 {
        self.bytes_in_field("proc/self/status", "VmRSS:").unwrap_or(0)
    }

    fn total(&self) -> Option<u64> {
        self.bytes_in_field("proc/meminfo", "MemTotal:")
    }

    fn available(&self) -> Option<u64> {
        self.bytes_in_field("proc/meminfo", "MemAvailable:")
    }

    fn cgroups(&self) -> Vec<CgroupMemory> {
        self.cgroups.iter().filter_map(|(folder, version)| version.read(folder)).collect()
    }
}

impl CgroupFiles {
    fn read(&self, folder: &Path) -> Option<CgroupMemory> {
        let number = |name| read(&folder.join(name)).trim().parse::<u64>().ok();
        let limit = number(self.limit).filter(|&limit| limit < NO_LIMIT)?;
        let stat = read(&folder.join("memory.stat"));
        let cached = self.cache.iter().filter_map(|name| field(&stat, name)).sum();
        Some(CgroupMemory { limit, used: number(self.usage)?.saturating_sub(cached) })
    }
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

/// The number that follows `name` at the start of a line.
fn field(text: &str, name: &str) -> Option<u64> {
    for line in text.lines() {
        let mut words = line.split_whitespace();
        if words.next() == Some(name) {
            return words.next()?.parse().ok();
        }
    }
    None
}
