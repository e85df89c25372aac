//! One test on one back end, and the other processes that it needs.

use std::env;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Arc;

use outrigger_transport::{Error, Transport};

const ROLE: &str = "CONFORMANCE_ROLE";
const REPORT: &str = "reporting: ";

/// One test on one back end. It can run the test again in other processes.
pub struct Case {
    /// The back end, or why it did not open. Some tests start a process under a limit at which
    /// opening must fail.
    transport: Result<Arc<dyn Transport>, Error>,
    /// The test's full name, by which another process runs it.
    name: &'static str,
}

impl Case {
    pub fn new(transport: Result<Arc<dyn Transport>, Error>, name: &'static str) -> Self {
        Self { transport, name }
    }

    pub fn transport(&self) -> Arc<dyn Transport> {
        self.transport.as_ref().unwrap().clone()
    }

    pub fn any_port(&self) -> SocketAddr {
        SocketAddr::new(self.transport().local_host().unwrap(), 0)
    }

    /// The role that `spawn` gave this process. `None` in the original process.
    pub fn role(&self) -> Option<String> {
        env::var(ROLE).ok()
    }

    /// Runs this test again in another process, in which `role()` returns `role`.
    pub fn spawn(&self, role: impl ToString) -> Process {
        self.spawn_under(&[], role)
    }

    fn spawn_under(&self, wrapper: &[&str], role: impl ToString) -> Process {
        let mut child = Command::new("env")
            .args(wrapper)
            .arg(env::current_exe().unwrap())
            .args([self.name, "--exact", "--include-ignored", "--nocapture"])
            .env(ROLE, role.to_string())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        Process { output: BufReader::new(child.stdout.take().unwrap()), child }
    }

    /// Runs `test` in a process with no other test in it, under a command such as `prlimit`.
    pub fn alone(&self, wrapper: &[&str], test: impl FnOnce()) {
        if self.role().is_some() {
            test();
            report("passed");
        } else {
            let mut process = self.spawn_under(wrapper, "alone");
            assert_eq!(process.next_report(), "passed");
            assert!(process.child.wait().unwrap().success());
        }
    }
}

/// Sends a line to the process that started this one.
pub fn report(text: impl std::fmt::Display) {
    println!("{REPORT}{text}");
}

/// A child process that runs the same test. It gets SIGKILL when this is dropped.
pub struct Process {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Process {
    pub fn next_report(&mut self) -> String {
        let mut lines = (&mut self.output).lines().map(Result::unwrap);
        let report = lines.find_map(|line| Some(line.split_once(REPORT)?.1.to_owned()));
        report.expect("the other process ended without a report")
    }

    pub fn kill(self) {}
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
