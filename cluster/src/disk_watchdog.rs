//! Gives a process's file operations a deadline.
//!
//! A read or a write on a hung disk cannot be interrupted, and the process's heartbeats go on, so
//! its peers would wait for ever. The watchdog asks the kernel about each thread of the process. A
//! thread is stuck if it waits in a file operation, and has not run at all since the last check. So a
//! slow disk that still delivers anything is left alone.

use std::collections::HashMap;
use std::ffi::c_long;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

use outrigger_transport::Setting;

use crate::failure::Failure;
use crate::threads;

/// The watchdog waits this much longer than `reconnect_timeout`, so that a shard in this
/// process gives up on its disk first. The shard also tells its trainers why.
const MARGIN: Duration = Duration::from_secs(10);
/// The deadline has passed when a thread has been stuck for this many checks. Checks are counted
/// and not timed, so that the time for which the whole process was suspended does not count.
const STUCK_CHECKS: u32 = 20;

/// System calls whose first argument is a file descriptor.
const DESCRIPTOR_CALLS: [c_long; 10] = [
    libc::SYS_read,
    libc::SYS_write,
    libc::SYS_pread64,
    libc::SYS_pwrite64,
    libc::SYS_readv,
    libc::SYS_writev,
    libc::SYS_fsync,
    libc::SYS_fdatasync,
    libc::SYS_getdents64,
    libc::SYS_close,
];
/// System calls that look up a path.
const PATH_CALLS: [c_long; 2] = [libc::SYS_openat, libc::SYS_statx];

/// A thread's wait for the disk, as one check finds it.
#[derive(PartialEq)]
struct DiskWait {
    /// How often the thread has gone to sleep since it started. It changes whenever the thread runs.
    context_switches: u64,
    /// The file, if the system call has one open.
    file: Option<PathBuf>,
}

/// Starts the watchdog's thread. It calls `give_up` once a thread has been stuck for too long.
pub fn start(
    reconnect_timeout: Duration,
    give_up: impl FnOnce(Failure) + Send + 'static,
) -> Result<(), Failure> {
    let timeout = reconnect_timeout.saturating_add(MARGIN);
    threads::spawn("disk watchdog", move || {
        let file = match wait_for_stuck_thread(timeout / STUCK_CHECKS) {
            Some(file) => format!("{file:?}"),
            None => "one of its files".to_owned(),
        };
        give_up(Failure::timeout(format_args!(
            "this process has waited {timeout:.0?} for the disk under {file}; check that disk or \
             file server, or raise {}",
            Setting("reconnect_timeout")
        )));
    })?;
    Ok(())
}

/// Returns the file that a stuck thread waits for, if that is known.
fn wait_for_stuck_thread(period: Duration) -> Option<PathBuf> {
    let mut waits: HashMap<PathBuf, (DiskWait, u32)> = HashMap::new();
    loop {
        thread::sleep(period);
        let earlier = std::mem::take(&mut waits);
        for task in fs::read_dir("/proc/self/task").into_iter().flatten().flatten() {
            let task = task.path();
            let Some(wait) = disk_wait(&task) else { continue };
            let checks = match earlier.get(&task) {
                Some((same, checks)) if *same == wait => checks + 1,
                _ => 0,
            };
            if checks == STUCK_CHECKS {
                return wait.file;
            }
            waits.insert(task, (wait, checks));
        }
    }
}

/// `None` unless the thread with this folder in /proc is waiting for a disk.
fn disk_wait(task: &Path) -> Option<DiskWait> {
    let status = fs::read_to_string(task.join("status")).ok()?;
    let field = |name| Some(status.lines().find_map(|line| line.strip_prefix(name))?.trim());
    let context_switches = field("voluntary_ctxt_switches:")?.parse().ok()?;
    // Local disks and NFS put a thread in uninterruptible sleep. FUSE does not.
    let is_uninterruptible = field("State:")?.starts_with('D');

    // The file has the call's number and its arguments, or `running`.
    let call = fs::read_to_string(task.join("syscall")).unwrap_or_default();
    let mut words = call.split(' ');
    let number = words.next().and_then(|word| word.parse().ok()).unwrap_or(-1);
    let file = match words.next() {
        Some(descriptor) if DESCRIPTOR_CALLS.contains(&number) => file_of(descriptor),
        _ => None,
    };
    let is_waiting = is_uninterruptible || file.is_some() || PATH_CALLS.contains(&number);
    is_waiting.then_some(DiskWait { context_switches, file })
}

/// The file behind a descriptor in hexadecimal. Sockets, pipes, devices and the standard streams
/// are left out: they wait for other programs, which may rightly take any time.
fn file_of(descriptor: &str) -> Option<PathBuf> {
    let descriptor = u32::from_str_radix(descriptor.strip_prefix("0x")?, 16).ok()?;
    let file = fs::read_link(format!("/proc/self/fd/{descriptor}")).ok()?;
    let is_on_disk = file.is_absolute() && !file.starts_with("/dev") && !file.starts_with("/proc");
    (descriptor > 2 && is_on_disk).then_some(file)
}
