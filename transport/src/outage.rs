//! Remembers why a link has no connection.

use std::fmt;
use std::time::Instant;

use crate::Disconnect;

/// A period in which a [`Link`](crate::Link) has no connection: when the period began, and why
/// connecting fails. It displays as its first and last causes.
#[derive(Debug)]
pub struct Outage {
    since: Instant,
    first_cause: Option<String>,
    /// `None` until there has been a second failure.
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
        if self.first_cause.is_none() {
            self.first_cause = Some(cause.to_string());
        } else {
            self.last_cause = Some(cause.to_string());
        }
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
