//! AUC, log loss and accuracy over any number of samples, in bounded memory.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::Loss;

/// AUC is exact up to this many different scores. Beyond it, the closest ones count as ties.
const MAX_SCORES: usize = 1 << 20;

/// How well the model does on the test data. A figure is `None` where it is undefined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Metrics {
    /// The records that were scored.
    pub samples: u64,
    /// The area under the ROC curve, for a task of two classes of which both occur.
    pub auc: Option<f64>,
    /// The mean of the negative natural logarithm of the true class's probability.
    pub log_loss: Option<f64>,
    /// The share of records whose most probable class is the true one.
    pub accuracy: Option<f64>,
}

pub(crate) struct Scorecard {
    loss: Loss,
    samples: u64,
    correct: u64,
    loss_sum: f64,
    ranking: Ranking,
}

impl Scorecard {
    pub fn new(loss: Loss) -> Self {
        Self { loss, samples: 0, correct: 0, loss_sum: 0.0, ranking: Ranking::new(MAX_SCORES) }
    }

    pub fn samples(&self) -> u64 {
        self.samples
    }

    /// Counts one sample, whose logits are finite.
    pub fn add(&mut self, logits: &[f32], label: u32) {
        let predicted = match *logits {
            [logit] => usize::from(logit > 0.0),
            _ => (0..logits.len())
                .fold(0, |best, class| if logits[class] > logits[best] { class } else { best }),
        };
        self.samples += 1;
        self.correct += u64::from(predicted == label as usize);
        self.loss_sum += self.loss.of(logits, label);
        match *logits {
            [logit] => self.ranking.add(logit, label == 1),
            [negative, positive] => self.ranking.add(positive - negative, label == 1),
            _ => {}
        }
    }

    pub fn metrics(&self) -> Metrics {
        let mean = |sum: f64| (self.samples > 0).then(|| sum / self.samples as f64);
        Metrics {
            samples: self.samples,
            auc: self.ranking.auc(),
            log_loss: mean(self.loss_sum),
            accuracy: mean(self.correct as f64),
        }
    }
}

/// How many negative and positive samples have each score.
struct Ranking {
    counts: BTreeMap<u32, [u64; 2]>,
    max_scores: usize,
    /// The low bits that scores have lost, to stay within `max_scores`.
    dropped_bits: u32,
}

impl Ranking {
    fn new(max_scores: usize) -> Self {
        Self { counts: BTreeMap::new(), max_scores, dropped_bits: 0 }
    }

    fn add(&mut self, score: f32, positive: bool) {
        let bits = (score + 0.0).to_bits();
        let ascending = if score < 0.0 { !bits } else { bits | 1 << 31 };
        self.counts.entry(ascending >> self.dropped_bits).or_default()[usize::from(positive)] += 1;
        while self.counts.len() > self.max_scores {
            self.dropped_bits += 1;
            for (score, [negatives, positives]) in std::mem::take(&mut self.counts) {
                let merged = self.counts.entry(score >> 1).or_default();
                *merged = [merged[0] + negatives, merged[1] + positives];
            }
        }
    }

    /// The chance that a positive sample outscores a negative one, a tie counting half.
    fn auc(&self) -> Option<f64> {
        let (mut all_negatives, mut all_positives, mut wins) = (0.0, 0.0, 0.0);
        for counts in self.counts.values() {
            let [negatives, positives] = counts.map(|count| count as f64);
            wins += positives * (all_negatives + negatives / 2.0);
            all_negatives += negatives;
            all_positives += positives;
        }
        let pairs = all_negatives * all_positives;
        (pairs > 0.0).then(|| wins / pairs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn score(loss: Loss, samples: &[(&[f32], u32)]) -> Metrics {
        let mut scorecard = Scorecard::new(loss);
        samples.iter().for_each(|(logits, label)| scorecard.add(logits, *label));
        scorecard.metrics()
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
    }

    #[test]
    fn undefined_figures_are_none() {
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
        let mut ranking = Ranking::new(100);
        (0..10_000).for_each(|score| {
            ranking.add(score as f32 - 3_000.0, score >= 5_000 || score % 2 == 0)
        });
        assert!(ranking.counts.len() <= 100);
        assert!((ranking.auc().unwrap() - 0.833_27).abs() < 0.005);
    }
}
