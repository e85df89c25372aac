//! Puts a running job through seeded faults, and audits the result.
//!
//! A [`DrillRun`] runs the job under the supervisor that `launch` uses. A fault injector takes faults
//! from a [`DrillPlan`], applies them to the processes, proxies and files, and times each in a
//! [`FaultRecord`]. The [`Workload`] is a job whose every update can be counted. It runs as far as
//! its [`StepLimit`], and ends in an [`Audit`].

mod audit;
mod injector;
mod job_files;
mod ledger;
mod losses;
mod run;
mod schedule;
mod step_limit;
mod timeline;
mod workload;

pub use audit::Audit;
pub use run::{DisturbedRun, DrillJob, DrillRun};
pub use schedule::{DrillPlan, FaultKind, FlipSite};
pub use step_limit::StepLimit;
pub use timeline::{FaultRecord, FaultSummary};
pub use workload::{Sabotage, Workload};
