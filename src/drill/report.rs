//! What the drill prints, and its verdict.

use std::collections::BTreeMap;
use std::fmt::Display;

use indicatif::DecimalBytes;
use outrigger_bench::drill::{
    Audit, DisturbedRun, DrillPlan, FaultKind, FaultRecord, FaultSummary,
};
use outrigger_transport::Severity;

use super::Flags;
use crate::output::Output;
use outrigger_cluster::Failure;
use outrigger_text::colour::Colour;

/// Prints a drill's progress and its result.
pub struct DrillReport<'a> {
    pub flags: &'a Flags,
    pub plan: &'a DrillPlan,
    pub output: &'a Output,
}

impl DrillReport<'_> {
    pub fn begin(&self) -> Result<(), Failure> {
        let DrillPlan { trainers, pservers, seed, .. } = self.plan;
        let job = self.flags.config().map(|config| format!("{config:?}"));
        self.output.text(format_args!(
            "Drilling {} over {}. Trainers: {trainers}. Pservers: {pservers}. Seed: {seed}.",
            job.as_deref().unwrap_or("a job that counts every update"),
            self.flags.transport.rdma_tcp.to_string().to_uppercase()
        ))?;
        self.heading("Run 1: under faults")?;
        self.columns("      time      step  time lost  fault")
    }

    pub fn fault(&self, record: &FaultRecord) -> Result<(), Failure> {
        let FaultRecord { seconds, step, fault, .. } = record;
        let size = |bytes| format!(" (checkpoint: {})", DecimalBytes(bytes));
        let (lost, size) = (time(record.seconds_lost), record.checkpoint_bytes.map(size));
        let size = size.unwrap_or_default();
        self.output.text(format_args!("{seconds:8.2} s{step:10}{lost:>11}  {fault}{size}"))
    }

    pub fn begin_undisturbed(&self, steps: u64) -> Result<(), Failure> {
        self.heading(format_args!("Run 2: the same {steps} steps, undisturbed"))
    }

    /// Prints the audit, and fails unless the drill passed. `undisturbed` is the digest of the run
    /// without faults, if there was one.
    pub fn conclude(&self, run: &DisturbedRun, undisturbed: Option<&str>) -> Result<(), Failure> {
        let DisturbedRun { audit, timeline, damage_reports } = run;
        let Audit { steps, sent, applied, lost, doubled, findings, digest, .. } = audit;
        let summary = |&kind| (kind, FaultSummary::of(kind, timeline));
        let summaries: BTreeMap<_, _> = self.plan.kinds.iter().map(summary).collect();
        let kills: usize = timeline.iter().map(|record| record.kills).sum();
        let flips = FaultSummary::of(FaultKind::Flip, timeline).fired;
        let counted = if self.flags.config().is_some() { "samples" } else { "updates" };
        let identical = undisturbed.is_some() && digest.as_deref() == undisturbed;
        let verdict = self.judge(audit, identical, &summaries);

        self.output.json(&serde_json::json!({
            "transport": self.flags.transport.rdma_tcp.to_string(),
            "seed": self.plan.seed,
            "passed": verdict.is_ok(),
            "identical": identical,
            "digest": digest,
            "undisturbed_digest": undisturbed,
            "kills": kills,
            "flips": flips,
            "damage_reports": damage_reports,
            "steps": steps,
            "counted": counted,
            "sent": sent,
            "applied": applied,
            "lost": lost,
            "doubled": doubled,
            "findings": findings,
            "faults": summaries,
            "timeline": timeline,
        }))?;

        self.print_time_lost(&summaries)?;
        self.heading("Audit")?;
        let mut lines = vec![
            format!(
                "{kills} processes killed; {flips} bits flipped, {damage_reports} reported as damage"
            ),
            format!("{counted}: {sent} sent, {applied} applied, {lost} lost, {doubled} doubled"),
        ];
        lines.extend(findings.iter().cloned());
        lines.extend(digest.iter().map(|digest| format!("BLAKE3 of run 1  {digest}")));
        lines.extend(undisturbed.map(|digest| format!("BLAKE3 of run 2  {digest}")));
        lines.iter().try_for_each(|line| self.output.text(format_args!("   {line}")))?;
        verdict?;
        let passed = "Nothing was lost, nothing was doubled, and the bits are identical.";
        self.output.text(format_args!("\n{}", self.output.palette.paint(Colour::Green, passed)))
    }

    /// Fails if the audit has a finding, the bits differ, or too few faults fired.
    fn judge(
        &self,
        audit: &Audit,
        identical: bool,
        summaries: &BTreeMap<FaultKind, FaultSummary>,
    ) -> Result<(), Failure> {
        let changed = (!identical).then_some("the bits differ from the undisturbed run's");
        if let Some(wrong) = audit.findings.first().map(String::as_str).or(changed) {
            let line = format_args!("{wrong}; without --sabotage, that is a bug to report");
            return Err(Failure::new(Severity::Fatal, line));
        }
        let planned = self.plan.min_faults;
        match summaries.iter().find(|(_, summary)| summary.fired < planned) {
            None => Ok(()),
            Some((kind, FaultSummary { fired, .. })) => Err(Failure::new(
                Severity::Transient,
                format_args!(
                    "the job ended with {fired} of {planned} planned faults of kind {} fired, so \
                     it shows too little; raise --num_passes, or lower --pause or --min_checkpoint",
                    kind.name()
                ),
            )),
        }
    }

    fn print_time_lost(
        &self,
        summaries: &BTreeMap<FaultKind, FaultSummary>,
    ) -> Result<(), Failure> {
        self.heading("Time lost")?;
        self.columns("   fault          fired     median       most")?;
        summaries.iter().try_for_each(|(kind, summary)| {
            let (median, max) =
                (time(summary.median_seconds_lost), time(summary.most_seconds_lost));
            let (name, fired) = (kind.name(), summary.fired);
            self.output.text(format_args!("   {name:13}{fired:7}{median:>11}{max:>11}"))
        })
    }

    fn heading(&self, title: impl Display) -> Result<(), Failure> {
        self.output.text(format_args!("\n{}", self.output.palette.paint(Colour::Bold, title)))
    }

    fn columns(&self, names: &str) -> Result<(), Failure> {
        self.output.text(self.output.palette.paint(Colour::Dim, names))
    }
}

fn time(seconds: Option<f64>) -> String {
    seconds.map_or("-".into(), |seconds| format!("{seconds:.3} s"))
}
