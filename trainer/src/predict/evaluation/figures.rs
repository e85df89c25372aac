//! The figures of one set of records: all the data, or the records with one value of a column.

use std::collections::BTreeMap;

use serde::Serialize;

use super::curves;
use super::recall::Rank;
use crate::loss::Sample;
use crate::metrics::{Metrics, MetricsAccumulator, ScoreHistogram};
use crate::model::Loss;

/// What a model predicts, which decides the figures that apply to it.
#[derive(Debug)]
pub(super) struct Task {
    pub loss: Loss,
    /// The number of classes. It is 0 if the label is a number, or if there is no label.
    pub classes: usize,
    /// Each K of recall at K, in ascending order.
    pub cutoffs: Vec<u32>,
}

/// What the model made of one record.
#[derive(Clone, Copy)]
pub(super) struct ScoredRecord<'a> {
    pub sample: Sample<'a>,
    /// The predicted number, or the probability of the second of two classes.
    pub prediction: Option<f64>,
    /// Where the record's item stands among all items, if they were ranked.
    pub rank: Option<Rank>,
}

/// Training's metrics and some more. A figure is `None` where it is undefined or does not apply.
#[derive(Debug, Serialize)]
pub(super) struct Figures {
    #[serde(flatten)]
    pub metrics: Metrics,
    pub average_precision: Option<f64>,
    pub normalized_entropy: Option<f64>,
    pub mean_prediction: Option<f64>,
    pub mean_label: Option<f64>,
    pub calibration: Option<f64>,
    pub mean_absolute_error: Option<f64>,
    pub r_squared: Option<f64>,
    /// The recall at each K.
    pub recall_at: BTreeMap<u32, Option<f64>>,
}

/// Adds up records one at a time, and computes their [`Figures`]. Every sum is weighted.
pub(super) struct FigureCounter {
    metrics: MetricsAccumulator,
    weight: f64,
    class_weights: BTreeMap<usize, f64>,
    predictions: f64,
    absolute_errors: f64,
    /// The running mean of the labels, and the sum of their squared deviations, by Welford's method.
    mean_label: f64,
    label_deviations: f64,
    /// For each K, the weight of the records whose item is among the first K.
    hits: Vec<f64>,
}

impl Task {
    pub fn record<'a>(&self, sample: Sample<'a>, rank: Option<Rank>) -> ScoredRecord<'a> {
        let prediction = match (self.loss, self.classes) {
            (Loss::SquaredError, _) => Some(sample.outputs[0].into()),
            (_, 2) => self.loss.probabilities(sample.outputs).last(),
            _ => None,
        };
        ScoredRecord { sample, prediction, rank }
    }

    pub fn is_regression(&self) -> bool {
        self.loss == Loss::SquaredError
    }
}

impl FigureCounter {
    pub fn new(task: &Task) -> Self {
        Self {
            metrics: MetricsAccumulator::new(task.loss),
            weight: 0.0,
            class_weights: BTreeMap::new(),
            predictions: 0.0,
            absolute_errors: 0.0,
            mean_label: 0.0,
            label_deviations: 0.0,
            hits: vec![0.0; task.cutoffs.len()],
        }
    }

    pub fn samples(&self) -> u64 {
        self.metrics.samples()
    }

    pub fn weight(&self) -> f64 {
        self.weight
    }

    /// The weight of each of two classes at each logit.
    pub fn logits(&self) -> &ScoreHistogram {
        self.metrics.histogram()
    }

    /// Halves the memory of [`logits`](Self::logits).
    pub fn shrink(&mut self) {
        self.metrics.shrink();
    }

    /// The class of all the records that have any weight, if they have the same one.
    pub fn only_class(&self) -> Option<usize> {
        self.class_weights.keys().next().copied().filter(|_| self.class_weights.len() == 1)
    }

    pub fn add(
        &mut self,
        task: &Task,
        ScoredRecord { sample, prediction, rank }: ScoredRecord<'_>,
    ) {
        self.metrics.add(sample);
        let (label, weight) = (f64::from(sample.label), sample.weight);
        if weight == 0.0 {
            return;
        }
        self.weight += weight;
        if task.classes > 0 {
            *self.class_weights.entry(label as usize).or_default() += weight;
        }
        if let Some(prediction) = prediction {
            self.predictions += weight * prediction;
            self.absolute_errors += weight * (prediction - label).abs();
            let deviation = label - self.mean_label;
            self.mean_label += deviation * (weight / self.weight);
            self.label_deviations += weight * deviation * (label - self.mean_label);
        }
        if let Some(rank) = rank {
            for (hits, &cutoff) in self.hits.iter_mut().zip(&task.cutoffs) {
                *hits += weight * rank.chance_within(cutoff);
            }
        }
    }

    pub fn figures(&self, task: &Task) -> Figures {
        let ratio = |above: Option<f64>, below: Option<f64>| {
            Some(above? / below.filter(|&below| below > 0.0)?)
        };
        let mean = |sum: f64| ratio(Some(sum), Some(self.weight));
        let (metrics, is_binary) = (self.metrics.metrics(), task.classes == 2);
        let mean_label = match is_binary {
            true => mean(self.class_weights.get(&1).copied().unwrap_or(0.0)),
            false => Some(self.mean_label).filter(|_| task.is_regression() && self.weight > 0.0),
        };
        let mean_prediction = mean_label.and(mean(self.predictions));
        let shares = self.class_weights.values().map(|weight| weight / self.weight);
        let entropy = shares.map(|share| -share * libm::log(share)).sum();
        let unexplained = ratio(metrics.mean_squared_error, mean(self.label_deviations));
        Figures {
            metrics,
            average_precision: metrics.auc.map(|_| curves::average_precision(self.logits())),
            normalized_entropy: ratio(metrics.log_loss, Some(entropy)),
            mean_prediction,
            mean_label,
            calibration: ratio(mean_prediction, mean_label).filter(|_| is_binary),
            mean_absolute_error: mean(self.absolute_errors).filter(|_| task.is_regression()),
            r_squared: unexplained.map(|share| 1.0 - share),
            recall_at: task
                .cutoffs
                .iter()
                .copied()
                .zip(self.hits.iter().copied().map(mean))
                .collect(),
        }
    }
}
