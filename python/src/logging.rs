//! Log lines go straight to stderr, so that no thread of ours ever waits for the GIL.

use std::{env, io};

use pyo3::prelude::*;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::error::usage;

const FILTER_VARIABLE: &str = "OUTRIGGER_LOG";

/// Starts to log at the level of `OUTRIGGER_LOG`. Only the first call that succeeds has an effect.
#[pyfunction]
pub fn start_logging() -> PyResult<()> {
    let filter = env::var(FILTER_VARIABLE).ok().filter(|filter| !filter.is_empty());
    let targets: Targets = filter.as_deref().unwrap_or("info").parse().map_err(|cause| {
        usage(format_args!("{FILTER_VARIABLE} is no filter: {cause}; try `debug`"))
    })?;
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_ansi(false)
        .with_target(false)
        .log_internal_errors(false);
    let _ = tracing_subscriber::registry().with(targets).with(lines).try_init();
    Ok(())
}

#[pyfunction]
pub fn info(line: &str) {
    tracing::info!("{line}");
}
