//! A temporary folder and processes to work in it, none of which outlasts the command.

use std::env;
use std::path::Path;

use crate::children::Children;
use crate::signals::Interrupt;
use outrigger_cluster::Failure;

/// Runs `work`, which SIGINT and SIGTERM interrupt. The folder's name has `command` in it.
pub fn with_children(
    command: &str,
    work: impl FnOnce(&mut Children, &Path) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let mut children = Children::new();
    let interrupt = Interrupt::catch(children.interrupter())?;
    let prefix = format!("outrigger-{command}-");
    let folder = tempfile::Builder::new().prefix(&prefix).tempdir().map_err(|cause| {
        Failure::usage(format_args!(
            "cannot make a folder in {:?}: {}; set TMPDIR to a writable one",
            env::temp_dir(),
            cause.kind()
        ))
    })?;
    let result = work(&mut children, folder.path());
    // First, so that none is still writing when the folder is removed.
    drop(children);
    interrupt.check().and(result)
}
