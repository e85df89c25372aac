//! The system calls that start, signal and inspect another process of this executable.

use std::ffi::c_int;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::{env, fs, io};

use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions};

/// A command that runs this executable. The child dies with the *thread* that starts it.
pub fn own_executable() -> Command {
    // Once the file has been replaced, only the link in /proc still leads to the same build.
    let path = env::current_exe().ok().filter(|path| path.exists());
    let mut command = Command::new(path.unwrap_or_else(|| "/proc/self/exe".into()));
    // In a process group of its own, the child gets no Ctrl-C from the terminal. The supervisor
    // passes the signal on, and so never takes the child's exit for a crash.
    command.process_group(0);
    die_with_parent(&mut command);
    command
}

#[allow(unsafe_code)]
fn die_with_parent(command: &mut Command) {
    let parent = process::getpid();
    let arm = move || {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // The parent may have died just before the signal was armed.
        if process::getppid() == Some(parent) { Ok(()) } else { Err(Errno::SRCH.into()) }
    };
    // SAFETY: between fork and exec, `arm` makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(arm) };
}

/// Sends a signal, and says whether the child was still there to get it.
pub fn send_signal(child: &mut Child, signal: c_int) -> io::Result<bool> {
    // Until the child has been reaped, no other process can have its id.
    if child.try_wait()?.is_some() {
        return Ok(false);
    }
    let signal = Signal::from_named_raw(signal).ok_or(Errno::INVAL)?;
    process::kill_process(Pid::from_child(child), signal)?;
    Ok(true)
}

/// Waits until a SIGSTOP has taken effect, which no process can refuse. Returns false if the child
/// exited first. The exit status is left to be collected.
pub fn wait_until_stopped(child: &Child) -> io::Result<bool> {
    let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    let status = process::waitid(WaitId::Pid(Pid::from_child(child)), options)?;
    Ok(status.is_some_and(|status| status.stopped()))
}

/// What the kernel's scheduler knows of a process.
#[derive(Clone, Copy)]
pub struct CpuUse {
    /// The processor time of all its threads, in clock ticks.
    pub ticks: u64,
    /// Whether its main thread is running, or waiting for a free core.
    pub is_runnable: bool,
}

pub fn cpu_use(child: &Child) -> Option<CpuUse> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", child.id())).ok()?;
    // The command's name is in parentheses, and may hold anything. proc_pid_stat(5) lists the rest.
    let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
    let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
    let (user, system) = (number(11)?, number(12)?);
    Some(CpuUse { ticks: user + system, is_runnable: fields[0] == "R" })
}
