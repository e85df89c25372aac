//! This host's limits, its TCP settings and its disk.

use std::io::{self, Write};
use std::path::Path;
use std::time::Instant;

use outrigger_transport::TransportKind;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::{Finding, Level, devices};
use crate::kernel::setting;
use outrigger_text::units;

/// A shard has a connection from each trainer, and one over RDMA takes several descriptors.
const AMPLE_FILES: u64 = 4096;
const LEAST_FILES: u64 = 256;
/// Less than this does not hold the rings of a few RDMA connections.
const LEAST_LOCKED: u64 = 8 << 20;
const AMPLE_BACKLOG: u64 = 1024;
const AMPLE_SPACE: u64 = 1 << 30;
const TRIAL_BYTES: usize = 1 << 20;
const TMPFS: u64 = 0x0102_1994;

/// Checks this host for a job over `transport` that listens on `port` and saves under `save_dir`.
pub fn host(transport: TransportKind, port: u16, save_dir: &Path) -> Vec<Finding> {
    let needs_rdma = transport == TransportKind::Rdma;
    let mut findings = vec![open_files(), locked_memory(needs_rdma)];
    findings.extend(devices::rdma(Path::new("/sys/class"), needs_rdma));
    findings.extend(devices::interfaces(Path::new("/sys/class")));
    findings.extend([
        congestion_control(),
        listening(port),
        devices::cuda(Path::new("/proc")),
        directory(save_dir),
    ]);
    findings
}

fn open_files() -> Finding {
    // Every command raises its soft limit to this one.
    let most = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let remedy = "raise nofile in /etc/security/limits.conf, or LimitNOFILE in the service";
    Finding::ok("open files", format!("at most {most}; a shard needs one for each trainer"))
        .unless(most < AMPLE_FILES, Level::Warning, remedy)
        .unless(most < LEAST_FILES, Level::Failure, remedy)
}

fn locked_memory(needs_rdma: bool) -> Finding {
    const CHECK: &str = "locked memory";
    let Some(limit) = getrlimit(Resource::Memlock).current else {
        return Finding::ok(CHECK, "unlimited");
    };
    let text = format!("at most {}", units::memory(limit));
    if capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK)) {
        return Finding::ok(CHECK, text + ", but this process has CAP_IPC_LOCK");
    }
    let level = match (needs_rdma, limit) {
        (false, _) => Level::Note,
        (true, LEAST_LOCKED..) => Level::Warning,
        (true, _) => Level::Failure,
    };
    let remedy = "for RDMA, set memlock to unlimited in /etc/security/limits.conf, or LimitMEMLOCK=infinity in the service";
    Finding::new(
        level,
        CHECK,
        text + "; RDMA locks every buffer that it moves, and TCP none",
        remedy,
    )
}

fn congestion_control() -> Finding {
    let read = |name| setting(format!("/proc/sys/net/ipv4/tcp_{name}")).unwrap_or("unknown".into());
    let (chosen, available) = (read("congestion_control"), read("available_congestion_control"));
    let remedy = "BBR paces, which can halve bulk rates on a fast local network; compare `bench throughput` \
                  under another with `sysctl net.ipv4.tcp_congestion_control=NAME`";
    Finding::ok("congestion control", format!("{chosen} (available: {available})")).unless(
        chosen.starts_with("bbr"),
        Level::Note,
        remedy,
    )
}

fn listening(port: u16) -> Finding {
    let backlog = setting("/proc/sys/net/core/somaxconn").and_then(|text| text.parse::<u64>().ok());
    let range = setting("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    let range: Vec<u16> = range.split_whitespace().filter_map(|port| port.parse().ok()).collect();
    let (Some(backlog), &[first, last]) = (backlog, range.as_slice()) else {
        return Finding::new(
            Level::Note,
            "listening",
            "the kernel's settings cannot be read",
            "mount /proc",
        );
    };
    let taken = format!(
        "while a pserver restarts, a dial may take port {port}; keep its ports outside net.ipv4.ip_local_port_range"
    );
    Finding::ok(
        "listening",
        format!("a backlog of {backlog}; outgoing connections take ports {first} to {last}"),
    )
    .unless((first..=last).contains(&port), Level::Warning, taken)
    .unless(
        backlog < AMPLE_BACKLOG,
        Level::Warning,
        "all trainers dial at once; run `sysctl net.core.somaxconn=4096`",
    )
}

/// A job makes its folder, so one that is missing is judged by the nearest that is there.
fn directory(save_dir: &Path) -> Finding {
    const CHECK: &str = "directory";
    let folder = save_dir.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    let trial = || -> io::Result<_> {
        let (mut file, start) = (tempfile::tempfile_in(folder)?, Instant::now());
        file.write_all(&vec![1; TRIAL_BYTES])?;
        file.sync_all()?;
        Ok((start.elapsed(), rustix::fs::fstatfs(&file)?))
    };
    let (took, disk) = match trial() {
        Ok(found) => found,
        Err(cause) => {
            let text = format!("cannot write in {folder:?}: {}", cause.kind());
            return Finding::new(
                Level::Failure,
                CHECK,
                text,
                "give --save_dir a folder that this user can write, with free space",
            );
        }
    };
    let free = disk.f_bavail.saturating_mul(disk.f_bsize as u64);
    let took = units::time(took.as_secs_f64() * 1e6);
    let place = match folder == save_dir {
        true => format!("{folder:?}"),
        false => format!("{save_dir:?} is not there yet; {folder:?}"),
    };
    Finding::ok(
        CHECK,
        format!("{place} has {} free, and synced 1 MiB in {took}", units::memory(free)),
    )
    .unless(
        disk.f_type as u64 == TMPFS,
        Level::Warning,
        "it is in memory, so a reboot loses the checkpoints; give --save_dir a disk",
    )
    .unless(
        free < AMPLE_SPACE,
        Level::Warning,
        "a shard keeps three checkpoints; free some space, or choose another --save_dir",
    )
}
