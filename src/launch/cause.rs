//! Why a child ended, and whether that is the job's first cause or only follows from it.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use outrigger_bench::drill::Process;
use serde::{Deserialize, Serialize};

use super::run::Remains;
use outrigger_cluster::Failure;

/// So that any cause fits a message to the other nodes.
const MAX_TEXT: usize = 4000;

/// Why the job ends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cause {
    pub line: String,
    pub status: u8,
    /// It is of a process that gave up on another, so the real cause may be a lost node.
    pub is_timeout: bool,
}

pub struct Death {
    /// As in "trainer 1 on node7: …".
    pub line: String,
    pub verdict: Verdict,
    status: Option<i32>,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// A restart may help.
    Crash,
    /// Exit status 2 or 3.
    Final,
    /// It has waited all of `--reconnect_timeout`, which a restart would only multiply.
    Timeout,
    /// Another process ended the job, and its own node will say so.
    Echo,
}

impl Cause {
    pub fn new(status: u8, line: String) -> Self {
        Self { line, status, is_timeout: false }
    }
}

impl From<Cause> for Failure {
    fn from(Cause { line, status, .. }: Cause) -> Self {
        use outrigger_transport::Severity::{Fatal, Transient, Usage};
        Self::new([Transient, Usage, Fatal][usize::from(status.clamp(1, 3)) - 1], line)
    }
}

impl Death {
    pub fn new(process: Process, host: &str, status: ExitStatus, remains: &Remains) -> Self {
        let own_words = remains.last_line.as_ref().map(|line| line.text.as_str());
        let how = match status.signal() {
            Some(libc::SIGKILL) => "killed by SIGKILL, from outside or for lack of memory".into(),
            Some(signal) => {
                let name = signal_hook::low_level::signal_name(signal);
                format!("killed by {}", name.map_or_else(|| format!("signal {signal}"), Into::into))
            }
            None => format!("exited with status {}", status.code().unwrap_or_default()),
        };
        let text = match own_words {
            // Its remedy is to run it again, which is our part.
            Some(words) if words.starts_with("stopped by SIG") => {
                words.split(';').next().unwrap_or(words).to_owned()
            }
            Some(words) => words.to_owned(),
            None if remains.stray.is_empty() => how,
            None => format!("{how}: {}", remains.stray.join(" ")),
        };
        let verdict = judge(process, status.code(), &text);
        let text: String = text.chars().take(MAX_TEXT).collect();
        Self { line: format!("{process} on {host}: {text}"), verdict, status: status.code() }
    }

    pub fn into_cause(self) -> Cause {
        let status = match self.status {
            Some(status @ (2 | 3)) => status as u8,
            _ => 1,
        };
        Cause { line: self.line, status, is_timeout: self.verdict == Verdict::Timeout }
    }
}

/// An abort travels as text, so its words are all that tells the sender from the rest.
fn aborter(text: &str) -> Option<Process> {
    if let Some(rest) = text.strip_prefix("the pserver of \"") {
        let (own_folder, _) = rest.split_once("\": ")?.0.rsplit_once("/shard-")?;
        return own_folder.rsplit_once("pserver-")?.1.parse().ok().map(Process::Pserver);
    }
    text.strip_prefix("rank ")?.split_once(" ended the job")?.0.parse().ok().map(Process::Trainer)
}

fn judge(process: Process, status: Option<i32>, text: &str) -> Verdict {
    match status {
        _ if aborter(text).is_some_and(|aborter| aborter != process) => Verdict::Echo,
        Some(2 | 3) => Verdict::Final,
        Some(1) if text.ends_with("raise --reconnect_timeout") => Verdict::Timeout,
        _ => Verdict::Crash,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_rank_that_ended_the_job_is_its_cause() {
        let text = "rank 1 ended the job at step 4: the gradient is not finite";
        assert_eq!(judge(Process::Trainer(1), Some(3), text), Verdict::Final);
        assert_eq!(judge(Process::Trainer(0), Some(3), text), Verdict::Echo);
        assert_eq!(judge(Process::Pserver(1), Some(3), text), Verdict::Echo);
    }

    #[test]
    fn only_the_pserver_that_ended_the_job_is_its_cause() {
        let text = r#"the pserver of "pserver-2/pserver-1/shard-10.0.0.1-7164": it is full"#;
        assert_eq!(judge(Process::Pserver(1), Some(3), text), Verdict::Final);
        assert_eq!(judge(Process::Pserver(2), Some(3), text), Verdict::Echo);
        assert_eq!(judge(Process::Trainer(1), Some(3), text), Verdict::Echo);
    }

    #[test]
    fn a_panic_is_a_crash_and_gives_its_message() {
        let stray = vec!["thread 'main' panicked at a.rs:1:".into(), "oops".into()];
        let remains = Remains { stray, ..Remains::default() };
        let death = Death::new(Process::Pserver(2), "b", ExitStatus::from_raw(101 << 8), &remains);
        assert_eq!(death.verdict, Verdict::Crash);
        assert_eq!(
            death.line,
            "pserver 2 on b: exited with status 101: thread 'main' panicked at a.rs:1: oops"
        );
    }
}
