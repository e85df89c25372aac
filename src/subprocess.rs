//! The system calls that start and signal another process of this binary.

#![allow(unsafe_code)]

use std::os::unix::process::{CommandExt, parent_id};
use std::process::{self, Child, Command, Stdio};
use std::{env, io, mem};

/// This binary, with its stderr piped. It dies with the *thread* that starts it.
pub fn own_binary() -> Command {
    // Once the file has been replaced, only this link still leads to the same build.
    let path = env::current_exe().ok().filter(|path| path.exists());
    let mut command = Command::new(path.unwrap_or_else(|| "/proc/self/exe".into()));
    command.stdin(Stdio::null()).stderr(Stdio::piped());
    // In a group of its own it is spared Ctrl-C, so its end is never blamed for ours.
    die_with_parent(command.process_group(0));
    command
}

/// Says whether the process was still there.
pub fn signal(process: &mut Child, signal: libc::c_int) -> io::Result<bool> {
    if process.try_wait()?.is_some() {
        return Ok(false);
    }
    // SAFETY: it touches no memory. The child has not been reaped, so the id is still its own.
    match unsafe { libc::kill(process.id() as libc::pid_t, signal) } {
        0 => Ok(true),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Waits for a SIGSTOP to take effect, which nothing can refuse. An exit is left for `wait`.
pub fn await_stop(process: &Child) -> io::Result<bool> {
    let options = libc::WSTOPPED | libc::WEXITED | libc::WNOWAIT;
    // SAFETY: it holds only integers and raw pointers, for which zero is a value.
    let mut info: libc::siginfo_t = unsafe { mem::zeroed() };
    // SAFETY: `info` is valid for writing throughout the call.
    match unsafe { libc::waitid(libc::P_PID, process.id(), &mut info, options) } {
        0 => Ok(info.si_code == libc::CLD_STOPPED),
        _ => Err(io::Error::last_os_error()),
    }
}

fn die_with_parent(command: &mut Command) -> &mut Command {
    let parent = process::id();
    let arm = move || {
        // SAFETY: this option takes a signal's number, and touches no memory.
        if unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) } != 0 {
            return Err(io::Error::last_os_error());
        }
        // The parent may have died just before that.
        if parent_id() == parent { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::ESRCH)) }
    };
    // SAFETY: between fork and exec, `arm` makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(arm) }
}
