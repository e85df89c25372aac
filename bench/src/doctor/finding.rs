//! What the doctor's checks return.

use serde::Serialize;

/// How much a doctor's finding matters. The variants are ordered from best to worst.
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

/// The result of one of the doctor's checks.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// How much the finding matters.
    pub level: Level,
    /// What was checked, such as `open files`.
    pub check: &'static str,
    /// What was seen.
    pub text: String,
    /// What the user should do. Every level but [`Level::Ok`] has a remedy.
    pub remedy: Option<String>,
}

/// All findings of one run of the doctor, for this host and for the paths to the pservers.
#[derive(Debug, Default)]
pub struct Diagnosis {
    /// The findings, in the order in which they were made.
    pub findings: Vec<LocatedFinding>,
}

/// A finding, with the place that it is about.
#[derive(Debug, Serialize)]
pub struct LocatedFinding {
    /// The address of the pserver whose path was checked, or `None` for a check of this host.
    pub pserver: Option<String>,
    /// What the check found.
    #[serde(flatten)]
    pub finding: Finding,
}

impl Finding {
    /// A finding that something is not as it should be.
    pub(super) fn new(
        level: Level,
        check: &'static str,
        text: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self { level, check, text: text.into(), remedy: Some(remedy.into()) }
    }

    pub(super) fn ok(check: &'static str, text: impl Into<String>) -> Self {
        Self { level: Level::Ok, check, text: text.into(), remedy: None }
    }

    /// Raises the finding to `level` with `remedy`, if `applies` holds and its level is lower.
    pub(super) fn raise_if(self, applies: bool, level: Level, remedy: impl Into<String>) -> Self {
        if applies && level > self.level {
            Self { level, remedy: Some(remedy.into()), ..self }
        } else {
            self
        }
    }
}

impl Diagnosis {
    /// Adds the findings for the path to `pserver`, or for this host if that is `None`.
    pub fn add(&mut self, pserver: Option<String>, findings: Vec<Finding>) {
        for finding in findings {
            self.findings.push(LocatedFinding { pserver: pserver.clone(), finding });
        }
    }

    /// The number of findings of exactly this level.
    pub fn count(&self, level: Level) -> usize {
        self.findings.iter().filter(|located| located.finding.level == level).count()
    }

    /// The first failure as one line, with its place and its remedy.
    pub fn first_failure(&self) -> Option<String> {
        let failed =
            self.findings.iter().find(|located| located.finding.level == Level::Failure)?;
        let place = failed.pserver.as_deref().unwrap_or("this host");
        let Finding { check, text, remedy, .. } = &failed.finding;
        Some(format!("{place}, {check}: {text}; {}", remedy.as_deref().unwrap_or_default()))
    }
}
