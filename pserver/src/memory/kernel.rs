//! What Linux says about memory. Whatever it does not say sets no limit.

use std::fs;
use std::path::{Path, PathBuf};

/// Cgroups of the first version spell "no limit" as a number near 2^63.
const NO_LIMIT: u64 = 1 << 60;

pub struct Kernel {
    root: PathBuf,
    /// This process's cgroup and those above it, where they have a limit.
    cgroups: Vec<(PathBuf, &'static Version)>,
}

pub struct Cgroup {
    pub limit: u64,
    /// Without the page cache, which the kernel takes back before it kills.
    pub used: u64,
}

struct Version {
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    cache: [&'static str; 2],
}

static VERSIONS: [Version; 2] = [
    Version {
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        cache: ["total_active_file", "total_inactive_file"],
    },
    Version {
        controller: "",
        limit: "memory.max",
        usage: "memory.current",
        cache: ["active_file", "inactive_file"],
    },
];

impl Kernel {
    pub fn new(root: PathBuf) -> Self {
        let mut cgroups = Vec::new();
        for line in read(&root.join("proc/self/cgroup")).lines() {
            let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
                continue;
            };
            let is_used = |it: &&Version| controllers.split(',').any(|name| name == it.controller);
            let Some(version) = VERSIONS.iter().find(is_used) else { continue };
            let mount = root.join("sys/fs/cgroup").join(version.controller);
            let folders = Path::new(path.trim_start_matches('/')).ancestors();
            cgroups.extend(folders.map(|folder| (mount.join(folder), version)));
        }
        cgroups.retain(|(folder, version)| version.read(folder).is_some());
        Self { root, cgroups }
    }

    pub fn resident(&self) -> u64 {
        self.kibibytes("proc/self/status", "VmRSS:").unwrap_or(0)
    }

    pub fn total(&self) -> Option<u64> {
        self.kibibytes("proc/meminfo", "MemTotal:")
    }

    pub fn available(&self) -> Option<u64> {
        self.kibibytes("proc/meminfo", "MemAvailable:")
    }

    pub fn cgroups(&self) -> impl Iterator<Item = Cgroup> {
        self.cgroups.iter().filter_map(|(folder, version)| version.read(folder))
    }

    fn kibibytes(&self, file: &str, name: &str) -> Option<u64> {
        field(&read(&self.root.join(file)), name)?.checked_mul(1024)
    }
}

impl Version {
    fn read(&self, folder: &Path) -> Option<Cgroup> {
        let number = |name| read(&folder.join(name)).trim().parse::<u64>().ok();
        let limit = number(self.limit).filter(|&limit| limit < NO_LIMIT)?;
        let stat = read(&folder.join("memory.stat"));
        let cached = self.cache.iter().filter_map(|name| field(&stat, name)).sum();
        Some(Cgroup { limit, used: number(self.usage)?.saturating_sub(cached) })
    }
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn field(text: &str, name: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == name).then(|| words.next()?.parse().ok())?)
}
