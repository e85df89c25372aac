//! The ROC and calibration curves, and the figures that sum up a curve.

use serde::Serialize;

use super::figures::{FigureCounter, Task};
use crate::loss::Sample;
use crate::metrics::{ScoreHistogram, add_pairs};
use crate::model::Loss;

/// A point of the ROC curve is left out if its two neighbours are then within this distance, in
/// both rates together. At most 1,002 points remain.
const ROC_RESOLUTION: f64 = 0.004;
const CALIBRATION_BINS: usize = 10;

/// The shares of the negative and of the positive records that score at least some threshold.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(super) struct RocPoint {
    pub false_positive_rate: f64,
    pub true_positive_rate: f64,
}

/// The records between two deciles of the predictions.
#[derive(Debug, Serialize)]
pub(super) struct CalibrationBin {
    /// The bin's share of the weight of all records.
    pub share: f64,
    pub mean_prediction: f64,
    /// With more than two classes, the share of the records whose most probable class is right.
    pub mean_label: f64,
}

/// Collects the weight and the weighted labels at each prediction. A task of two classes adds
/// nothing here, since its histogram for AUC holds the same.
#[derive(Default)]
pub(super) struct CalibrationCounter(ScoreHistogram);

/// The ROC curve from (0, 0) to (1, 1), or nothing unless both classes occur.
pub(super) fn roc(logits: &ScoreHistogram) -> Vec<RocPoint> {
    let from_highest = logits.entries().rev().map(|(_, weights)| weights);
    let [negatives, positives] = from_highest.clone().fold([0.0; 2], add_pairs);
    if negatives == 0.0 || positives == 0.0 {
        return Vec::new();
    }
    let distance = |point: RocPoint| point.false_positive_rate + point.true_positive_rate;
    let (mut curve, mut above) = (vec![RocPoint::default()], [0.0; 2]);
    for weights in from_highest.filter(|&weights| weights != [0.0; 2]) {
        above = add_pairs(above, weights);
        let point = RocPoint {
            false_positive_rate: above[0] / negatives,
            true_positive_rate: above[1] / positives,
        };
        match &mut curve[..] {
            [.., before, last] if distance(point) - distance(*before) <= ROC_RESOLUTION => {
                *last = point
            }
            _ => curve.push(point),
        }
    }
    curve
}

/// The mean, over the positive records, of the precision among the records that score at least as
/// high. Some record must be positive.
pub(super) fn average_precision(logits: &ScoreHistogram) -> f64 {
    let (mut above, mut precisions) = ([0.0; 2], 0.0);
    for (_, weights @ [_, positives]) in logits.entries().rev() {
        above = add_pairs(above, weights);
        if positives > 0.0 {
            precisions += positives * above[1] / (above[0] + above[1]);
        }
    }
    precisions / above[1]
}

/// The mean distance of a record's bin from the diagonal.
pub(super) fn calibration_error(curve: &[CalibrationBin]) -> Option<f64> {
    let errors = curve.iter().map(|bin| bin.share * (bin.mean_prediction - bin.mean_label).abs());
    errors.reduce(|sum, error| sum + error)
}

impl CalibrationCounter {
    pub fn add(&mut self, task: &Task, Sample { outputs, label, weight }: Sample<'_>) {
        if task.is_regression() {
            self.0.add_to_sums(outputs[0], [weight, weight * f64::from(label)]);
        } else if task.classes > 2 {
            let best = task.loss.best_class(outputs);
            let probability = task.loss.probabilities(outputs).nth(best).expect("it is a class");
            let is_right = f64::from(best == label as usize);
            self.0.add_to_sums(probability as f32, [weight, weight * is_right]);
        }
    }

    /// The calibration curve of the records that both `self` and `overall` have counted.
    pub fn curve(&self, task: &Task, overall: &FigureCounter) -> Vec<CalibrationBin> {
        if task.classes != 2 {
            return bins(self.0.entries().map(|(score, sums)| (score.into(), sums)), overall);
        }
        let entries = overall.logits().entries().map(|(logit, [negatives, positives])| {
            let probability = Loss::Logistic.probabilities(&[logit]).sum();
            (probability, [negatives + positives, positives])
        });
        bins(entries, overall)
    }
}

/// Cuts the predictions at their deciles. `entries` gives each prediction, in ascending order, with
/// its weight and its weighted labels. Equal predictions share a bin, so some bins may be left out.
fn bins(
    entries: impl Iterator<Item = (f64, [f64; 2])>,
    overall: &FigureCounter,
) -> Vec<CalibrationBin> {
    let records = overall.samples() as f64;
    let mean_weight = overall.weight() / records;
    // The position of a decile among the sorted records, from 0, as NumPy's `percentile` has it.
    let decile = |index: usize| index as f64 * (records - 1.0) / CALIBRATION_BINS as f64;
    let (mut sums, mut bin, mut weight_below) = ([[0.0; 3]; CALIBRATION_BINS], 0, 0.0);
    for (prediction, [weight, labels]) in entries {
        while bin + 1 < CALIBRATION_BINS && decile(bin + 1) < weight_below / mean_weight {
            bin += 1;
        }
        let [bin_weight, bin_predictions, bin_labels] = &mut sums[bin];
        *bin_weight += weight;
        *bin_predictions += weight * prediction;
        *bin_labels += labels;
        weight_below += weight;
    }
    let bin = |[weight, predictions, labels]: [f64; 3]| {
        (weight > 0.0).then(|| CalibrationBin {
            share: weight / weight_below,
            mean_prediction: predictions / weight,
            mean_label: labels / weight,
        })
    };
    sums.into_iter().filter_map(bin).collect()
}
