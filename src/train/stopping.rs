//! Ends a trainer on a signal. After SIGTERM, which announces a preemption, the job first writes a
//! checkpoint. Nothing else needs cleaning up, since a trainer can resume after dying at any point.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use outrigger_cluster::Failure;
use outrigger_cluster::signals::{self, Interrupt};
use outrigger_pserver::status::{ClientStatus, Monitor};
use signal_hook::consts::SIGTERM;

use crate::exit;

/// A shard or a trainer that has been missing for this long is taken to have been stopped too.
const LONGEST_OUTAGE: Duration = Duration::from_secs(1);

/// What the thread that catches signals shares with the training loop.
#[derive(Clone, Default)]
pub struct Stopping {
    request: Arc<AtomicBool>,
    /// The client's status, once the trainer has joined its job and so has steps to lose.
    client: Arc<OnceLock<Monitor<ClientStatus>>>,
}

impl Stopping {
    pub fn on_signals(is_json: bool) -> Result<Self, Failure> {
        let stopping = Self::default();
        let Self { request, client } = stopping.clone();
        Interrupt::catch_with(move |signal| {
            if let Some(client) = client.get().filter(|_| signal == SIGTERM) {
                // The training loop ends the process once it has the checkpoint.
                request.store(true, Ordering::Relaxed);
                signals::wait_within_grace(|| has_job_stopped(&client.latest()));
                if is_saved(&client.latest()) {
                    log_saved();
                } else {
                    tracing::warn!(
                        "stopping without a new checkpoint, since the job could not write one in time"
                    );
                }
            }
            exit::now(&failure(signal), is_json)
        })?;
        Ok(stopping)
    }

    /// The flag that SIGTERM sets.
    pub fn request(&self) -> Arc<AtomicBool> {
        self.request.clone()
    }

    pub fn note_joined(&self, client: &Monitor<ClientStatus>) {
        self.client.get_or_init(|| client.clone());
    }
}

/// Whether the shards have gone, or another trainer has left after its checkpoint.
fn has_job_stopped(client: &ClientStatus) -> bool {
    client.outages.iter().any(|&(_, outage)| outage >= LONGEST_OUTAGE)
        || (client.waited >= LONGEST_OUTAGE && is_saved(client))
}

/// Whether every shard has a checkpoint of all steps but the one that this trainer waits for.
fn is_saved(client: &ClientStatus) -> bool {
    client.checkpoint.is_some_and(|checkpoint| checkpoint + 1 >= client.step)
}

pub fn log_saved() {
    tracing::info!("every shard has a checkpoint of the last step that was taken");
}

pub fn failure(signal: c_int) -> Failure {
    Failure::signal(signal).with_remedy("run the same command to carry on")
}
