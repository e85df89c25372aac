//! How a supervisor treats its children.

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use crate::config::TOKEN_VARIABLE;
use crate::log::LogRecord;
use crate::process::Process;

const LONGEST_FREEZE: Duration = Duration::from_secs(60);
/// Several heartbeats, so that one late heartbeat never counts as a freeze.
const SHORTEST_FREEZE: Duration = Duration::from_secs(2);

/// Receives the children's log lines, on the threads that read them. It may block.
pub type LogSink = Arc<dyn Fn(Process, LogRecord) + Send + Sync>;

/// The restart policy of a [`Supervisor`](super::Supervisor), and what it gives its children.
pub struct SupervisorOptions {
    /// How often a process is restarted without progress in between. With `None`, any crash is a
    /// failure. A crash that the supervisor's owner has injected is always restarted, at once.
    pub max_restarts: Option<u32>,
    /// How long the job's processes wait for each other. A frozen child is replaced well before.
    pub reconnect_timeout: Duration,
    /// The shortest time between two step reports of a trainer. With zero, it reports every step.
    pub step_period: Duration,
    /// This host's name, if failures are to mention it.
    pub host: Option<String>,
    /// Changes to the children's environment. `None` removes a variable.
    pub environment: Vec<(OsString, Option<OsString>)>,
    /// Whether the children obey [`Supervisor::flip_bit`](super::Supervisor::flip_bit).
    pub allows_bit_flips: bool,
    pub log: LogSink,
}

impl SupervisorOptions {
    /// For the processes that a demo, a drill or a benchmark starts for its own use. A crash that
    /// nobody asked for fails the command, and the children's lines are logged at debug level.
    /// Without a `token`, the children find the same one as this process.
    pub fn for_helpers(reconnect_timeout: Duration, token: Option<&str>) -> Self {
        let token = token.map(|token| (TOKEN_VARIABLE.into(), Some(token.into())));
        Self {
            max_restarts: None,
            reconnect_timeout,
            step_period: Duration::ZERO,
            host: None,
            environment: token.into_iter().collect(),
            allows_bit_flips: false,
            log: Arc::new(|process, record| tracing::debug!("{process}: {}", record.text)),
        }
    }

    /// How long a child may be frozen. Half of `reconnect_timeout` is left for its replacement to start.
    pub(super) fn freeze_timeout(&self) -> Duration {
        (self.reconnect_timeout / 2).clamp(SHORTEST_FREEZE, LONGEST_FREEZE)
    }
}
