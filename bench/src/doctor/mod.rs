//! Looks for what would stop or slow a job: on this host, and on the path to each pserver.

mod devices;
mod finding;
mod host;
mod path;

pub use finding::{Diagnosis, Finding, Level, LocatedFinding};
pub use host::host;
pub use path::paths;
