//! Runs a pserver on other threads, while the calling thread keeps answering Python's signals.

use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use outrigger_cluster::Failure;
use outrigger_cluster::config::{BackgroundPserver, EmbeddedPserver, RankConfig};
use outrigger_pserver::Client;
use outrigger_pserver::status::{Monitor, Presence, ShardStatus};
use outrigger_transport::Options;
use pyo3::prelude::*;
use tempfile::TempDir;

use crate::error::OrRaise;

/// How often a wait lets Python's signal handlers run.
const SIGNAL_PERIOD: Duration = Duration::from_millis(50);
/// How long ports and folders may stay in use. A killed trainer's data loaders hold them until they
/// notice that it is gone, which takes 5 s.
const IN_USE_TIMEOUT: Duration = Duration::from_secs(8);

/// A pserver that runs inside the Python process.
pub struct RunningPserver {
    background: BackgroundPserver,
    /// The temporary folder of a pserver that was given no `save_dir`.
    scratch: Option<TempDir>,
    /// The status of each shard.
    monitors: Vec<Monitor<ShardStatus>>,
}

impl RunningPserver {
    /// Starts the pserver that a rank embeds, and returns it with the rank's client.
    pub fn embed(
        py: Python<'_>,
        config: &RankConfig,
        save_dir: Option<PathBuf>,
        network: &Options,
    ) -> PyResult<(Self, Client)> {
        let (save_dir, scratch) = match save_dir {
            Some(save_dir) => (save_dir, None),
            None => {
                tracing::info!(
                    "with neither pservers nor a save_dir, the tables end with this process"
                );
                let scratch = TempDir::with_prefix("outrigger-");
                let scratch =
                    scratch.map_err(Failure::cannot("make a temporary folder")).or_raise()?;
                (scratch.path().to_owned(), Some(scratch))
            }
        };
        let deadline = Instant::now() + IN_USE_TIMEOUT.min(network.reconnect_timeout);
        let mut signals = Ok(());
        let should_retry = || {
            thread::sleep(SIGNAL_PERIOD);
            signals = Python::attach(|py| py.check_signals());
            signals.is_ok() && Instant::now() < deadline
        };
        let embedded = py.detach(|| config.embed(&save_dir, network, should_retry));
        signals?;
        let EmbeddedPserver { mut pserver, client } = embedded.or_raise()?;
        let monitors = pserver.monitors();
        // A failure is picked up by `check` or `wait`.
        let background = BackgroundPserver::start(pserver, |_| {}).or_raise()?;
        Ok((Self { background, scratch, monitors }, client))
    }

    /// Raises the pserver's failure, if it has failed.
    pub fn check(&self) -> PyResult<()> {
        self.background.wait(Duration::ZERO).unwrap_or(Ok(())).or_raise()
    }

    /// Waits until the pserver has ended, and raises its failure.
    pub fn wait(&self, py: Python<'_>) -> PyResult<()> {
        self.wait_for_exit(py)?.or_raise()
    }

    /// Waits until no rank is connected or the pserver has ended, for at most `timeout`.
    pub fn wait_for_ranks_to_leave(&self, py: Python<'_>, timeout: Duration) -> PyResult<()> {
        let start = Instant::now();
        // These statuses may be from before a rank connected, so only later ones count.
        let earlier: Vec<_> = self.monitors.iter().map(Monitor::latest).collect();
        let is_deserted = |(monitor, earlier): (&Monitor<ShardStatus>, &Arc<ShardStatus>)| {
            let status = monitor.latest();
            !Arc::ptr_eq(&status, earlier)
                && status.ranks.iter().all(|rank| rank.presence != Presence::Connected)
        };
        while !self.monitors.iter().zip(&earlier).all(is_deserted)
            && start.elapsed() < timeout
            && py.detach(|| self.background.wait(SIGNAL_PERIOD)).is_none()
        {
            py.check_signals()?;
        }
        Ok(())
    }

    /// Stops the pserver, and returns once its ports and folders are free. To the job this is the
    /// same as a crash.
    pub fn stop(&self, py: Python<'_>) -> PyResult<()> {
        self.background.stop();
        // The caller has no more use for the pserver, and so none for its failure.
        let _ = self.wait_for_exit(py)?;
        if let Some(scratch) = &self.scratch {
            let _ = std::fs::remove_dir_all(scratch);
        }
        Ok(())
    }

    /// Waits for the pserver's result. The outer error is a signal handler's exception.
    fn wait_for_exit(&self, py: Python<'_>) -> PyResult<Result<(), Failure>> {
        loop {
            if let Some(result) = py.detach(|| self.background.wait(SIGNAL_PERIOD)) {
                return Ok(result);
            }
            py.check_signals()?;
        }
    }
}
