//! A temporary folder and a supervisor for the processes that work in it. Neither outlasts the command.

use std::env;
use std::path::Path;

use outrigger_cluster::Failure;
use outrigger_cluster::signals::Interrupt;
use outrigger_cluster::supervisor::{Supervisor, SupervisorOptions};

/// Runs `work`, which SIGINT and SIGTERM interrupt. The folder's name has `command` in it.
pub fn with_supervisor(
    command: &str,
    options: SupervisorOptions,
    work: impl FnOnce(&mut Supervisor, &Path) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let mut supervisor = Supervisor::new(options)?;
    let interrupt = Interrupt::catch_with(supervisor.interrupter())?;
    let prefix = format!("outrigger-{command}-");
    let folder = tempfile::Builder::new().prefix(&prefix).tempdir().map_err(|cause| {
        Failure::usage(format_args!(
            "cannot make a folder in {:?}: {}; set TMPDIR to a writable one",
            env::temp_dir(),
            cause.kind()
        ))
    })?;
    let result = work(&mut supervisor, folder.path());
    // The children go first, so that none is still writing when the folder is removed.
    drop(supervisor);
    interrupt.check().and(result)
}
