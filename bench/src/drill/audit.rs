//! The result of a run, and how that compares with an undisturbed one.

use serde::{Deserialize, Serialize};

/// What a run sent and applied, and a digest of its result. The [`Workload`](super::Workload)
/// counts updates, where an update is one rank's push of one step to one shard. A model counts
/// samples.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Audit {
    /// The steps taken, up to the first finding if there is one.
    pub steps: u64,
    /// The updates or samples that the ranks sent. Each counts once, however often it was replayed.
    pub sent: u64,
    /// The updates or samples that the shards applied.
    pub applied: u64,
    /// The updates or samples that were sent and not applied.
    pub lost: u64,
    /// The updates or samples that were applied more than once.
    pub doubled: u64,
    /// One message for each discrepancy in the counts.
    pub findings: Vec<String>,
    /// BLAKE3 of the result. `None` if a finding cut the run short.
    pub digest: Option<String>,
}

impl Audit {
    /// The audit of a model's run. It has no findings until it is compared with an undisturbed run.
    pub fn of_model(steps: u64, samples: u64, digest: blake3::Hash) -> Self {
        let digest = Some(digest.to_string());
        Self { steps, sent: samples, applied: samples, digest, ..Self::default() }
    }

    /// Combines the ranks' audits. Returns the first one with a finding, or else rank 0's with a
    /// digest that covers all ranks.
    pub fn of_ranks(ranks: &[Self]) -> Self {
        if let Some(failed) = ranks.iter().find(|audit| !audit.findings.is_empty()) {
            return failed.clone();
        }
        let digests: String = ranks.iter().filter_map(|audit| audit.digest.as_deref()).collect();
        let digest = Some(blake3::hash(digests.as_bytes()).to_string());
        Self { digest, ..ranks.first().cloned().unwrap_or_default() }
    }

    /// Compares the counts with an undisturbed run's, and records any difference as a finding.
    pub fn compare_counts(&mut self, undisturbed: &Self) {
        if !undisturbed.findings.is_empty() {
            for finding in &undisturbed.findings {
                self.findings.push(format!("with no faults, {finding}"));
            }
            return;
        }
        self.sent = undisturbed.applied;
        self.lost += self.sent.saturating_sub(self.applied);
        self.doubled += self.applied.saturating_sub(self.sent);
        if (self.steps, self.applied) != (undisturbed.steps, self.sent) {
            self.findings.push(format!(
                "the shards counted {} in {} steps, and with no faults {} in {}",
                self.applied, self.steps, self.sent, undisturbed.steps
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_with_other_counts_than_the_undisturbed_one_has_a_finding() {
        let model = |steps, samples| Audit::of_model(steps, samples, blake3::hash(b""));
        for (steps, samples, expected) in
            [(10, 100, (0, 0, 0)), (10, 92, (8, 0, 1)), (10, 103, (0, 3, 1)), (11, 100, (0, 0, 1))]
        {
            let mut audit = model(steps, samples);
            audit.compare_counts(&model(10, 100));
            assert_eq!((audit.lost, audit.doubled, audit.findings.len()), expected);
        }
    }
}
