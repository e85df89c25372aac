//! `outrigger drill`: runs a job under faults and then without, and compares the two runs.

mod flags;
mod report;
pub mod trainer;

use outrigger_bench::drill::{DrillRun, FlipSite};
use outrigger_cluster::Failure;
use outrigger_cluster::supervisor::SupervisorOptions;
use outrigger_transport::Secret;

use crate::job::LocalCommands;
use crate::output::Output;
use crate::scratch;
pub use flags::Flags;
use report::DrillReport;

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    let plan = flags.plan()?;
    let commands = LocalCommands::new(&flags.transport, flags.reconnect_timeout)?;
    let report = DrillReport { flags: &flags, plan: &plan, output };
    let token = Secret::random_token();
    let mut options = SupervisorOptions::for_helpers(flags.reconnect_timeout, Some(&token));
    options.allows_bit_flips = plan.flip_site == FlipSite::Receiver;
    scratch::with_supervisor("drill", options, |supervisor, scratch| {
        report.begin()?;
        let folder = scratch.join("1");
        let run = DrillRun::start(supervisor, &commands, &plan, flags.job(&folder, true), &folder)?;
        let mut disturbed = run.under_faults(|record| report.fault(record))?;

        // A finding cuts the run short, and leaves nothing to compare.
        if !disturbed.audit.findings.is_empty() {
            return report.conclude(&disturbed, None);
        }
        report.begin_undisturbed(disturbed.audit.steps)?;
        let folder = scratch.join("2");
        let run =
            DrillRun::start(supervisor, &commands, &plan, flags.job(&folder, false), &folder)?;
        let undisturbed = run.undisturbed(disturbed.audit.steps)?;
        disturbed.audit.compare_counts(&undisturbed);
        report.conclude(&disturbed, undisturbed.digest.as_deref())
    })
}
