//! Remembers why a link has no connection.

use std::fmt;
use std::time::Instant;

use crate::Disconnect;

/// The time that a link has spent without a connection. It prints as its causes.
#[derive(Debug)]
pub struct Outage {
    since: Instant,
    first_cause: Option<String>,
    last_cause: Option<String>,
}

impl Outage {
    /// When the connection was lost, or first dialled.
    pub fn since(&self) -> Instant {
        self.since
    }

    /// Why the last attempt or connection failed, if one has.
    pub fn last_cause(&self) -> Option<&str> {
        self.last_cause.as_deref().or(self.first_cause.as_deref())
    }

    pub(crate) fn starting(since: Instant) -> Self {
        Self { since, first_cause: None, last_cause: None }
    }

    pub(crate) fn record(&mut self, cause: &Disconnect) {
        let slot =
            if self.first_cause.is_none() { &mut self.first_cause } else { &mut self.last_cause };
        *slot = Some(cause.to_string());
    }
}

impl fmt::Display for Outage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.first_cause, &self.last_cause) {
            (Some(first), Some(last)) if first != last => write!(f, "{first}, then {last}"),
            (Some(first), _) => f.write_str(first),
            (None, _) => f.write_str("no answer yet"),
        }
    }
}
