//! A job's configuration, shared by the `outrigger` command and the Python package.

mod nodelist;
pub mod scheduler;

pub use nodelist::MAX_COUNT;
