//! Looks after one node of a job. A scheduler, or the user, places the nodes.
//!
//! `node` finds out which node this is, and `plan` which processes it runs. `run` runs them
//! under a supervisor, and tells the other nodes how they fare through the `rendezvous`.

mod config;
mod folder;
mod hostfile;
mod interfaces;
mod lookup;
mod node;
mod plan;
mod rendezvous;
mod run;
mod settings;
mod token;
mod token_file;

use std::env;
use std::ffi::OsString;
use std::thread;
use std::time::Duration;

use crate::config::TOKEN_VARIABLE;
use crate::failure::Failure;
use crate::signals::Interrupt;
use crate::supervisor::{LogSink, Supervisor, SupervisorOptions};
pub use config::LaunchConfig;
pub use hostfile::parse_count;
pub use node::Node;
pub use plan::Plan;
use rendezvous::Rendezvous;
use run::NodeRun;
pub use run::{CommandLines, LaunchResult};
use token::JobToken;
use token_file::TokenFile;

/// A trainer reports its step at most this often, which is enough to see progress between crashes.
const STEP_PERIOD: Duration = Duration::from_millis(10);

/// Runs the node's processes until the job has finished. They die with the calling thread.
pub fn run(
    config: &LaunchConfig,
    plan: &Plan,
    command_lines: CommandLines<'_>,
    log: LogSink,
) -> Result<LaunchResult, Failure> {
    tracing::info!("{plan}");
    warn_if_pinned(plan);

    // A job of one node picks new ports and has no coordinator, so only this keeps out a second one.
    let _lock = if plan.node.count == 1 {
        folder::lock(&config.pserver_dir(0), config.listener.connection.reconnect_timeout)?
    } else {
        None
    };
    let token = JobToken::find(config, plan)?;
    let supervisor = Supervisor::new(SupervisorOptions {
        max_restarts: Some(config.max_restarts),
        reconnect_timeout: config.listener.connection.reconnect_timeout,
        step_period: STEP_PERIOD,
        host: Some(plan.node.host_name()),
        environment: child_environment(&token),
        allows_bit_flips: false,
        log,
    })?;
    Interrupt::catch_with(supervisor.interrupter())?;
    let rendezvous = Rendezvous::join(config, plan, &token)?;
    let token_keeper = token.file().map(TokenFile::keep).transpose()?;
    let result = NodeRun::new(plan, command_lines, supervisor, rendezvous).run(token_keeper)?;
    if let Some(file) = token.file().filter(|_| plan.runs_first_pserver()) {
        file.remove();
    }
    Ok(result)
}

fn child_environment(token: &JobToken) -> Vec<(OsString, Option<OsString>)> {
    // Paddle's variables have become flags, and would be wrong for all children but one.
    let names = env::vars_os().map(|(name, _)| name);
    let paddles = names.filter(|name| name.as_encoded_bytes().starts_with(b"PADDLE_"));
    let mut changes: Vec<_> = paddles.map(|name| (name, None)).collect();
    changes.push((TOKEN_VARIABLE.into(), token.for_children()));
    changes
}

/// mpirun gives a task one core unless it is told otherwise.
fn warn_if_pinned(plan: &Plan) {
    let has_one_core = thread::available_parallelism().is_ok_and(|cores| cores.get() == 1);
    if has_one_core && plan.node.is_scheduled && plan.processes().count() > 1 {
        tracing::warn!(
            "this node's processes share one core; pass --bind-to none to mpirun, or \
             --cpus-per-task to srun"
        );
    }
}
