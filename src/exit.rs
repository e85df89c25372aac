//! Ends the process from another thread, while its main thread may be stuck.

use std::time::Duration;

use outrigger_cluster::{Failure, disk_watchdog};

use crate::logging;
use crate::output::Output;

/// Reports `failure` as the command's result and last line, and exits at once with its status.
pub fn now(failure: &Failure, is_json: bool) -> ! {
    Output::new(is_json).failed(failure);
    logging::last_line(failure);
    signal_hook::low_level::exit(failure.status().into())
}

/// Exits if a file operation of any thread hangs.
pub fn on_hung_disk(reconnect_timeout: Duration, output: &Output) -> Result<(), Failure> {
    let is_json = output.is_json();
    disk_watchdog::start(reconnect_timeout, move |failure| now(&failure, is_json))
}
