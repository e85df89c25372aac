//! `outrigger drill`: runs a job under faults and then without, and holds one against the other.

mod flags;
mod report;
mod run;
pub mod trainer;

pub use flags::Flags;

use crate::output::Output;
use crate::scratch;
use outrigger_cluster::Failure;
use report::Report;
use run::Run;

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    let (plan, settings) = (flags.plan()?, flags.settings()?);
    let report = Report { flags: &flags, plan: &plan, transport: settings.transport, output };
    scratch::with_children("drill", |children, folder| {
        report.begin()?;
        let run = Run::start(children, &flags, &settings, folder.join("1"))?;
        let mut disturbed = run.under_faults(&plan, |entry| report.fault(entry))?;

        // A finding cuts the run short, and leaves nothing to compare.
        if !disturbed.audit.findings.is_empty() {
            return report.conclude(&disturbed, None);
        }
        report.begin_undisturbed(disturbed.audit.steps)?;
        let run = Run::start(children, &flags, &settings, folder.join("2"))?;
        let undisturbed = run.undisturbed(disturbed.audit.steps)?;
        disturbed.audit.compare_counts(&undisturbed);
        report.conclude(&disturbed, undisturbed.digest.as_deref())
    })
}
