//! Ends the process from another thread, while its main thread may be stuck.

use std::thread;
use std::time::Duration;

use outrigger_cluster::{Failure, disk_watchdog, threads};

use crate::logging;
use crate::output::Output;

/// How long the last line may take to write. The log may be on the very disk that hangs.
const REPORT_TIMEOUT: Duration = Duration::from_secs(10);

/// Reports `failure` as the command's result and last line, and exits with its status.
pub fn now(failure: &Failure, is_json: bool) -> ! {
    let status = failure.status().into();
    let _ = threads::spawn("exit timer", move || {
        thread::sleep(REPORT_TIMEOUT);
        signal_hook::low_level::exit(status)
    });
    Output::new(is_json).failed(failure);
    logging::last_line(failure);
    signal_hook::low_level::exit(status)
}

/// Exits if a file operation of any thread hangs.
pub fn on_hung_disk(reconnect_timeout: Duration, output: &Output) -> Result<(), Failure> {
    let is_json = output.is_json();
    disk_watchdog::start(reconnect_timeout, move |failure| now(&failure, is_json))
}
