//! Looks for what would stop or slow a job: on this host, and on the path to each pserver.

mod devices;
mod host;
mod path;

use serde::Serialize;

pub use host::host;
pub use path::paths;

/// How much a finding matters. A later one is worse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    /// Nothing to do.
    Ok,
    /// Something is absent that only some jobs need.
    Note,
    /// A job may be slow, or fail as it grows.
    Warning,
    /// A job will fail.
    Failure,
}

/// The result of one check.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// How much it matters.
    pub level: Level,
    /// What was checked, such as `open files`.
    pub check: &'static str,
    /// What was seen.
    pub text: String,
    /// What to do about it. Only [`Level::Ok`] has none.
    pub remedy: Option<String>,
}

impl Finding {
    /// Something that is not as it should be.
    pub fn new(
        level: Level,
        check: &'static str,
        text: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self { level, check, text: text.into(), remedy: Some(remedy.into()) }
    }

    fn ok(check: &'static str, text: impl Into<String>) -> Self {
        Self { level: Level::Ok, check, text: text.into(), remedy: None }
    }

    /// The same finding with a remedy, if it `applies`.
    fn unless(self, applies: bool, level: Level, remedy: impl Into<String>) -> Self {
        if applies && level > self.level {
            Self { level, remedy: Some(remedy.into()), ..self }
        } else {
            self
        }
    }
}
