//! This host's limits, its TCP settings and its disk.

use std::io::{self, Write};
use std::path::Path;
use std::time::Instant;

use outrigger_disk::LockOutcome;
use outrigger_transport::{TransportKind, TransportSettings};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::devices;
use super::finding::{Finding, Level};
use crate::procfs::read_value;
use crate::settings::SAVE_DIR;
use outrigger_text::units;

/// A lower limit on open files gets a warning. A shard has a connection from each trainer, and a
/// connection over iWARP takes several descriptors.
const RECOMMENDED_FILES: u64 = 4096;
/// A lower limit on open files is a failure.
const MIN_FILES: u64 = 256;
/// Less locked memory than this does not hold the rings of a few RDMA connections.
const MIN_LOCKED_BYTES: u64 = 8 << 20;
/// A lower `net.core.somaxconn` gets a warning.
const RECOMMENDED_BACKLOG: u64 = 1024;
/// Less free disk space than this gets a warning.
const RECOMMENDED_FREE_BYTES: u64 = 1 << 30;
/// The size of the file that is written and synced to check the disk.
const TEST_FILE_BYTES: usize = 1 << 20;
/// The file system type that `statfs` reports for tmpfs.
const TMPFS: u64 = 0x0102_1994;

/// Checks this host for a job over `transport` that listens on `port` and saves under `save_dir`.
pub fn host(
    transport: TransportKind,
    settings: &TransportSettings,
    port: u16,
    save_dir: &Path,
) -> Vec<Finding> {
    let needs_rdma = transport == TransportKind::Rdma;
    let mut findings = vec![open_files(), locked_memory(needs_rdma)];
    let rdma_settings = if needs_rdma { settings } else { &TransportSettings::default() };
    findings.extend(devices::rdma(Path::new("/sys/class"), needs_rdma, rdma_settings));
    if transport != TransportKind::Shm {
        findings.extend(devices::interfaces(Path::new("/sys/class")));
    }
    if transport == TransportKind::Tcp {
        findings.extend([congestion_control(), tcp_windows()]);
    }
    findings.extend([listening(port), devices::cuda(Path::new("/proc")), directory(save_dir)]);
    findings
}

fn open_files() -> Finding {
    // The hard limit is what counts, because every command raises its soft limit to it.
    let hard_limit = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let remedy = "raise nofile in /etc/security/limits.conf, or LimitNOFILE in the service";
    Finding::ok("open files", format!("at most {hard_limit}; a shard needs one for each trainer"))
        .raise_if(hard_limit < RECOMMENDED_FILES, Level::Warning, remedy)
        .raise_if(hard_limit < MIN_FILES, Level::Failure, remedy)
}

fn locked_memory(needs_rdma: bool) -> Finding {
    const CHECK: &str = "locked memory";
    // The hard limit is what counts, because the RDMA back end raises the soft limit to it.
    let Some(limit) = getrlimit(Resource::Memlock).maximum else {
        return Finding::ok(CHECK, "unlimited");
    };
    let text = format!("at most {}", units::memory(limit));
    if capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK)) {
        return Finding::ok(CHECK, text + ", but this process has CAP_IPC_LOCK");
    }
    let level = if !needs_rdma {
        Level::Note
    } else if limit >= MIN_LOCKED_BYTES {
        Level::Warning
    } else {
        Level::Failure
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
    let read =
        |name| read_value(format!("/proc/sys/net/ipv4/tcp_{name}")).unwrap_or("unknown".into());
    let (chosen, available) = (read("congestion_control"), read("available_congestion_control"));
    let remedy = "BBR paces, which can halve bulk rates on a fast local network; compare `bench throughput` \
                  under another with `sysctl net.ipv4.tcp_congestion_control=NAME`";
    Finding::ok("congestion control", format!("{chosen} (available: {available})")).raise_if(
        chosen.starts_with("bbr"),
        Level::Note,
        remedy,
    )
}

/// Reports what limits the bytes that one TCP connection has in flight.
fn tcp_windows() -> Finding {
    let read = |name| read_value(format!("/proc/sys/net/ipv4/tcp_{name}")).unwrap_or_default();
    let largest = |name| {
        let bytes = read(name).split_whitespace().last().and_then(|bytes| bytes.parse().ok());
        bytes.map_or("an unknown size".into(), units::memory)
    };
    let text =
        format!("up to {} for sending, and {} for receiving", largest("wmem"), largest("rmem"));
    let remedy = "after a step of over 200 ms, each push begins in slow start; between hosts, run \
                  `sysctl net.ipv4.tcp_slow_start_after_idle=0`";
    Finding::ok("TCP buffers", text).raise_if(
        read("slow_start_after_idle") == "1",
        Level::Note,
        remedy,
    )
}

/// Checks the accept backlog, and that `port` is outside the range of ephemeral ports.
fn listening(port: u16) -> Finding {
    let backlog =
        read_value("/proc/sys/net/core/somaxconn").and_then(|text| text.parse::<u64>().ok());
    let range = read_value("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    let range: Vec<u16> = range.split_whitespace().filter_map(|port| port.parse().ok()).collect();
    let (Some(backlog), &[first, last]) = (backlog, range.as_slice()) else {
        return Finding::new(
            Level::Note,
            "listening",
            "the kernel's settings cannot be read",
            "mount /proc",
        );
    };
    let port_remedy = format!(
        "while a pserver restarts, a dial may take port {port}; keep its ports outside net.ipv4.ip_local_port_range"
    );
    Finding::ok(
        "listening",
        format!("a backlog of {backlog}; outgoing connections take ports {first} to {last}"),
    )
    .raise_if((first..=last).contains(&port), Level::Warning, port_remedy)
    .raise_if(
        backlog < RECOMMENDED_BACKLOG,
        Level::Warning,
        "all trainers dial at once; run `sysctl net.core.somaxconn=4096`",
    )
}

/// Checks that checkpoints can be written under `save_dir`. A job creates a missing folder, so the
/// nearest existing ancestor is checked in its place.
fn directory(save_dir: &Path) -> Finding {
    const CHECK: &str = "directory";
    let folder = save_dir.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    let write_test_file = || -> io::Result<_> {
        let (mut draft, start) = (tempfile::NamedTempFile::new_in(folder)?, Instant::now());
        draft.write_all(&vec![1; TEST_FILE_BYTES])?;
        draft.as_file().sync_all()?;
        let (took, lock) = (start.elapsed(), outrigger_disk::try_lock(draft.as_file())?);
        // A checkpoint is renamed over its final name, which some object stores' mounts cannot do.
        let target = tempfile::NamedTempFile::new_in(folder)?.into_temp_path();
        let file = draft.persist(&target)?;
        outrigger_disk::sync_folder(folder)?;
        Ok((took, lock, rustix::fs::fstatfs(&file)?))
    };
    let (took, lock, disk) = match write_test_file() {
        Ok(found) => found,
        Err(cause) => {
            let text = format!("cannot write in {folder:?}: {}", cause.kind());
            return Finding::new(
                Level::Failure,
                CHECK,
                text,
                format!("give {SAVE_DIR} a folder that this user can write, with free space"),
            );
        }
    };
    let free = disk.f_bavail.saturating_mul(disk.f_bsize as u64);
    let took = units::time(took.as_secs_f64() * 1e6);
    let place = if folder == save_dir {
        format!("{folder:?}")
    } else {
        format!("{save_dir:?} is not there yet; {folder:?}")
    };
    Finding::ok(
        CHECK,
        format!("{place} has {} free, and synced 1 MiB in {took}", units::memory(free)),
    )
    .raise_if(
        lock == LockOutcome::Unsupported,
        Level::Warning,
        "its file system has no locks, so nothing keeps two jobs out of one folder; mount Lustre with `-o flock`",
    )
    .raise_if(
        disk.f_type as u64 == TMPFS,
        Level::Warning,
        format!("it is in memory, so a reboot loses the checkpoints; give {SAVE_DIR} a disk"),
    )
    .raise_if(
        free < RECOMMENDED_FREE_BYTES,
        Level::Warning,
        format!("a shard keeps three checkpoints; free some space, or choose another {SAVE_DIR}"),
    )
}
