//! One pserver or trainer through all its runs: when it is restarted, and when it is given up.

use std::ffi::c_int;
use std::process::Command;
use std::time::{Duration, Instant};

use outrigger_bench::drill::Process;

use super::cause::Death;
use super::run::{News, Remains, Run};
use crate::logging::Label;

const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(5);
/// A run of this length ends a streak of crashes.
const STABLE_AFTER: Duration = Duration::from_secs(60);

pub struct Ward {
    pub process: Process,
    pub has_listened: bool,
    pub has_finished: bool,
    pub restarts: u32,
    label: Label,
    run: Option<Run>,
    start_at: Option<Instant>,
    streak: Option<Streak>,
}

/// Crashes in quick succession.
struct Streak {
    first: String,
    delay: Duration,
}

impl Ward {
    pub fn new(process: Process, host: &str) -> Self {
        Self {
            process,
            has_listened: false,
            has_finished: false,
            restarts: 0,
            label: Label { process: process.to_string(), host: host.to_owned() },
            run: None,
            start_at: Some(Instant::now()),
            streak: None,
        }
    }

    pub fn is_pserver(&self) -> bool {
        matches!(self.process, Process::Pserver(_))
    }

    pub fn is_running(&self) -> bool {
        self.run.is_some()
    }

    pub fn is_due(&self) -> bool {
        self.start_at.is_some_and(|at| Instant::now() >= at)
    }

    /// An error is the line of a crash.
    pub fn start(
        &mut self,
        command: Command,
        tell: impl Fn(News) + Send + 'static,
    ) -> Result<(), String> {
        let Label { process, host } = &self.label;
        self.start_at = None;
        let run = Run::start(command, self.label.clone(), tell)
            .map_err(|cause| format!("{process} on {host}: cannot be started: {cause}"))?;
        tracing::info!(pid = run.id(), "started {process}");
        self.run = Some(run);
        Ok(())
    }

    pub fn signal(&mut self, signal: c_int) {
        if let Some(run) = &mut self.run {
            run.signal(signal);
            // A stopped process takes no other signal until it goes on.
            run.signal(libc::SIGCONT);
        }
    }

    /// `None` if it has finished.
    pub fn end(&mut self, remains: &Remains, was_asked_to: bool) -> Option<Death> {
        let run = self.run.take().expect("only a run reports its end");
        if run.since.elapsed() >= STABLE_AFTER {
            self.streak = None;
        }
        let status = run.reap();
        if let Some(line) = &remains.last_line
            && !(was_asked_to && status.code().is_none_or(|code| code > 128))
        {
            line.relay(&self.label);
        }
        self.has_finished = status.success();
        (!self.has_finished).then(|| Death::new(self.process, &self.label.host, status, remains))
    }

    /// An error is the job's last line.
    pub fn plan_restart(&mut self, crash: String, limit: u32) -> Result<(), String> {
        let Streak { first, delay } =
            self.streak.get_or_insert_with(|| Streak { first: crash.clone(), delay: FIRST_DELAY });
        if self.restarts >= limit {
            let last = crash.split_once(": ").filter(|_| crash != *first);
            let last = last.map(|(_, text)| format!("; the last time: {text}"));
            return Err(format!(
                "{first}; it failed {} time(s), and --max_restarts is {limit}{}",
                u64::from(limit) + 1,
                last.unwrap_or_default()
            ));
        }
        self.restarts += 1;
        tracing::warn!("{crash}; restart {} of at most {limit} in {delay:?}", self.restarts);
        self.start_at = Some(Instant::now() + *delay);
        *delay = LONGEST_DELAY.min(*delay * 2);
        Ok(())
    }
}
