//! AUC, log loss, accuracy and squared error over any number of samples, in bounded memory.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::loss::Sample;
use crate::model::Loss;

/// AUC is exact up to this many different scores. With more, the closest scores count as ties.
const MAX_SCORES: usize = 1 << 20;

/// How well the model does on the test data. Samples count by their weights, and a metric is `None`
/// where it is undefined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Metrics {
    /// The number of records that were scored.
    pub samples: u64,
    /// The area under the ROC curve, for a task of two classes of which both occur.
    pub auc: Option<f64>,
    /// The mean of the negative natural logarithm of the true class's probability.
    pub log_loss: Option<f64>,
    /// The share of records whose most probable class is the true one.
    pub accuracy: Option<f64>,
    /// The share of records whose most probable class is not the true one.
    pub classification_error: Option<f64>,
    /// The mean squared error, for a model that predicts a number.
    pub mean_squared_error: Option<f64>,
}

impl Metrics {
    /// Returns the metrics that are defined, each with the name that users see.
    pub fn named(&self) -> impl Iterator<Item = (&'static str, f64)> {
        let metrics = [
            ("AUC", self.auc),
            ("log loss", self.log_loss),
            ("accuracy", self.accuracy),
            ("classification error", self.classification_error),
            ("mean squared error", self.mean_squared_error),
        ];
        metrics.into_iter().filter_map(|(name, value)| Some((name, value?)))
    }
}

/// Adds up scored samples one at a time, and computes their [`Metrics`].
pub(crate) struct MetricsAccumulator {
    loss: Loss,
    samples: u64,
    /// The total weight of the samples that were classified wrongly.
    wrong_weight: f64,
    /// The total weight of the samples that were classified correctly.
    correct_weight: f64,
    loss_sum: f64,
    histogram: ScoreHistogram,
}

impl MetricsAccumulator {
    pub fn new(loss: Loss) -> Self {
        Self {
            loss,
            samples: 0,
            wrong_weight: 0.0,
            correct_weight: 0.0,
            loss_sum: 0.0,
            histogram: ScoreHistogram::default(),
        }
    }

    pub fn samples(&self) -> u64 {
        self.samples
    }

    /// Counts one sample, whose outputs are finite.
    pub fn add(&mut self, sample: Sample<'_>) {
        let Sample { outputs, label, weight } = sample;
        self.samples += 1;
        if self.loss.best_class(outputs) == label as usize {
            self.correct_weight += weight;
        } else {
            self.wrong_weight += weight;
        }
        self.loss_sum += weight * self.loss.of(sample);
        if let Some(logit) = self.loss.binary_logit(outputs) {
            self.histogram.add(logit, label == 1.0, weight);
        }
    }

    /// The logits so far. The histogram is empty unless the task has two classes.
    pub fn histogram(&self) -> &ScoreHistogram {
        &self.histogram
    }

    /// Halves the memory of the histogram, at the cost of ties between the closest logits.
    pub fn shrink(&mut self) {
        self.histogram.limit_to(self.histogram.counts.len() / 2);
    }

    pub fn metrics(&self) -> Metrics {
        let total_weight = self.wrong_weight + self.correct_weight;
        let mean = |sum: f64| (total_weight > 0.0).then(|| sum / total_weight);
        let undefined = Metrics { samples: self.samples, ..Metrics::default() };
        match self.loss {
            Loss::SquaredError => Metrics { mean_squared_error: mean(self.loss_sum), ..undefined },
            _ => Metrics {
                auc: self.histogram.auc(),
                log_loss: mean(self.loss_sum),
                accuracy: mean(self.correct_weight),
                classification_error: mean(self.wrong_weight),
                ..undefined
            },
        }
    }
}

/// Two sums for each score. For AUC, they are the weights of the negative and of the positive
/// samples.
pub(crate) struct ScoreHistogram {
    /// The sums at each score. The key is the score's bits, mapped so that keys ascend with the
    /// scores.
    counts: BTreeMap<u32, [f64; 2]>,
    max_scores: usize,
    /// The number of low bits that were dropped from every key, to stay within `max_scores`.
    dropped_bits: u32,
}

impl Default for ScoreHistogram {
    fn default() -> Self {
        Self::new(MAX_SCORES)
    }
}

impl ScoreHistogram {
    fn new(max_scores: usize) -> Self {
        Self { counts: BTreeMap::new(), max_scores, dropped_bits: 0 }
    }

    fn add(&mut self, score: f32, positive: bool, weight: f64) {
        self.add_to_sums(score, by_class(positive, weight));
    }

    pub fn add_to_sums(&mut self, score: f32, terms: [f64; 2]) {
        // Adding zero turns -0.0 into 0.0.
        let bits = (score + 0.0).to_bits();
        let ascending = if score < 0.0 { !bits } else { bits | 1 << 31 };
        let sums = self.counts.entry(ascending >> self.dropped_bits).or_default();
        *sums = add_pairs(*sums, terms);
        self.limit_to(self.max_scores);
    }

    /// Merges the closest scores until at most `max_scores` are left, which must be 2 or more.
    fn limit_to(&mut self, max_scores: usize) {
        while self.counts.len() > max_scores {
            self.dropped_bits += 1;
            for (score, sums) in std::mem::take(&mut self.counts) {
                let merged = self.counts.entry(score >> 1).or_default();
                *merged = add_pairs(*merged, sums);
            }
        }
    }

    /// Each score with its sums, from the lowest score up. Scores that were merged stand as the
    /// middle of their range.
    pub fn entries(
        &self,
    ) -> impl DoubleEndedIterator<Item = (f32, [f64; 2])> + ExactSizeIterator + Clone {
        self.counts.iter().map(|(key, sums)| {
            let ascending = key << self.dropped_bits | (1 << self.dropped_bits) >> 1;
            let bits = if ascending >> 31 == 0 { !ascending } else { ascending & !(1 << 31) };
            (f32::from_bits(bits), *sums)
        })
    }

    fn auc(&self) -> Option<f64> {
        auc(self.counts.values().copied())
    }
}

/// One sample's weight, as a negative and a positive weight.
pub(crate) fn by_class(positive: bool, weight: f64) -> [f64; 2] {
    if positive { [0.0, weight] } else { [weight, 0.0] }
}

pub(crate) fn add_pairs(left: [f64; 2], right: [f64; 2]) -> [f64; 2] {
    [left[0] + right[0], left[1] + right[1]]
}

/// The chance that a positive sample outscores a negative one, a tie counting half. `weights` has
/// the negative and the positive weight at each score, from the lowest score up.
pub(crate) fn auc(weights: impl Iterator<Item = [f64; 2]>) -> Option<f64> {
    let (mut negatives_so_far, mut positives_so_far, mut wins) = (0.0, 0.0, 0.0);
    for [negatives, positives] in weights {
        wins += positives * (negatives_so_far + negatives / 2.0);
        negatives_so_far += negatives;
        positives_so_far += positives;
    }
    let pairs = negatives_so_far * positives_so_far;
    (pairs > 0.0).then(|| wins / pairs)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn score(loss: Loss, samples: &[(&[f32], u32)]) -> Metrics {
        let mut accumulator = MetricsAccumulator::new(loss);
        for &(outputs, label) in samples {
            accumulator.add(Sample { outputs, label: label as f32, weight: 1.0 });
        }
        accumulator.metrics()
    }

    #[test]
    fn a_tie_counts_half() {
        // Of the six pairs, the positive sample wins four and ties one.
        let metrics = score(
            Loss::Logistic,
            &[(&[-2.0], 0), (&[-1.0], 1), (&[-1.0], 0), (&[0.5], 0), (&[3.0], 1)],
        );
        assert_eq!(metrics.auc, Some(0.75));
        assert_eq!(metrics.accuracy, Some(0.6));
        assert_eq!(metrics.classification_error, Some(0.4));
    }

    #[test]
    fn a_sample_of_weight_three_counts_as_three() {
        // Of the pairs' weight of 4 × 1, the positive sample wins 3.
        let mut accumulator = MetricsAccumulator::new(Loss::Logistic);
        for (logit, label, weight) in [(-1.0, 0.0, 3.0), (1.0, 1.0, 1.0), (2.0, 0.0, 1.0)] {
            accumulator.add(Sample { outputs: &[logit], label, weight });
        }
        let metrics = accumulator.metrics();
        assert_eq!((metrics.samples, metrics.auc, metrics.accuracy), (3, Some(0.75), Some(0.8)));
    }

    #[test]
    fn a_last_batch_of_one_record_has_no_wrong_item_to_choose() {
        assert_eq!(score(Loss::InBatch, &[(&[2.0], 0)]).accuracy, Some(1.0));
    }

    #[test]
    fn a_regression_has_only_its_squared_error() {
        let metrics = score(Loss::SquaredError, &[(&[1.0], 4), (&[0.0], 1)]);
        assert_eq!(
            metrics,
            Metrics { samples: 2, mean_squared_error: Some(5.0), ..Metrics::default() }
        );
    }

    #[test]
    fn undefined_metrics_are_none() {
        assert_eq!(score(Loss::Logistic, &[]), Metrics::default());
        assert_eq!(score(Loss::Logistic, &[(&[1.0], 1)]).auc, None);

        let three_classes = score(Loss::Softmax, &[(&[0.0, 0.0, 0.0], 0), (&[2.0, 2.0, 2.0], 1)]);
        assert_eq!((three_classes.auc, three_classes.accuracy), (None, Some(0.5)));
        assert!((three_classes.log_loss.unwrap() - 1.098_612).abs() < 1e-6);
    }

    #[test]
    fn auc_stays_close_when_scores_must_be_merged() {
        // Every score from 5,000 up is positive, and so is each even one below: 2,500 negatives,
        // which lose 5,000 × 2,500 + 2,500 × 2,499 / 2 of the 7,500 × 2,500 pairs.
        let mut histogram = ScoreHistogram::new(100);
        (0..10_000).for_each(|score| {
            histogram.add(score as f32 - 3_000.0, score >= 5_000 || score % 2 == 0, 1.0)
        });
        assert!(histogram.counts.len() <= 100);
        assert!((histogram.auc().unwrap() - 0.833_27).abs() < 0.005);
        let scores: Vec<f32> = histogram.entries().map(|(score, _)| score).collect();
        assert!(scores.is_sorted() && (scores[0] / -3_000.0 - 1.0).abs() < 0.2, "{scores:?}");
    }
}
