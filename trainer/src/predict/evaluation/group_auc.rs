//! AUC within each group of records, such as those of one user, and its mean over the groups.

use serde::Serialize;
use twox_hash::XxHash3_64;

use crate::loss::Sample;
use crate::metrics::{add_pairs, auc, by_class};
use crate::option_names::AUC_BY;

/// The mean AUC of the groups that one column's values make.
#[derive(Debug, Serialize)]
pub(super) struct GroupAuc {
    pub column: String,
    /// The mean over the groups that have both classes, each of which counts by its weight.
    pub auc: Option<f64>,
    pub groups: u64,
    pub groups_with_both_classes: u64,
    /// The number of records in the groups that have both classes.
    pub samples: u64,
}

/// Holds every record until the end, since a group's records may be anywhere in the data.
pub(super) struct GroupAucCounter {
    column: String,
    records: Vec<GroupedRecord>,
}

struct GroupedRecord {
    /// A hash of the group's value.
    group: u64,
    logit: f32,
    is_positive: bool,
    weight: f64,
}

impl GroupAucCounter {
    pub fn new(column: String) -> Self {
        Self { column, records: Vec::new() }
    }

    /// Adds a record to the group `value`. A record without a value is in no group.
    pub fn add(
        &mut self,
        value: Option<&str>,
        logit: f32,
        sample: Sample<'_>,
    ) -> Result<(), String> {
        let Some(value) = value else { return Ok(()) };
        self.records.try_reserve(1).map_err(|_| {
            let records = self.records.len();
            format!("{AUC_BY} has no memory for over {records} records; evaluate fewer at a time")
        })?;
        self.records.push(GroupedRecord {
            group: XxHash3_64::oneshot(value.as_bytes()),
            logit,
            is_positive: sample.label == 1.0,
            weight: sample.weight,
        });
        Ok(())
    }

    pub fn finish(self) -> GroupAuc {
        let Self { column, mut records } = self;
        records.sort_unstable_by(|a, b| a.group.cmp(&b.group).then(a.logit.total_cmp(&b.logit)));
        let class_weights = |records: &[GroupedRecord]| {
            let weights = records.iter().map(|record| by_class(record.is_positive, record.weight));
            weights.fold([0.0; 2], add_pairs)
        };
        let (mut groups, mut groups_with_both_classes, mut samples) = (0, 0, 0);
        let (mut total_weight, mut weighted_aucs) = (0.0, 0.0);
        for group in records.chunk_by(|a, b| a.group == b.group) {
            groups += 1;
            let ties = group.chunk_by(|a, b| a.logit == b.logit);
            if let Some(auc) = auc(ties.map(class_weights)) {
                let weight: f64 = group.iter().map(|record| record.weight).sum();
                groups_with_both_classes += 1;
                samples += group.len() as u64;
                total_weight += weight;
                weighted_aucs += weight * auc;
            }
        }
        let auc = (groups_with_both_classes > 0).then(|| weighted_aucs / total_weight);
        GroupAuc { column, auc, groups, groups_with_both_classes, samples }
    }
}
