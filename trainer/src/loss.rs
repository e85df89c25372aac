//! The loss functions and their gradients, on the CPU. No finite logit overflows.

use crate::data::Batch;
use crate::model::Loss;

/// The model's outputs for one sample, with the sample's label and weight.
#[derive(Clone, Copy)]
pub(crate) struct Sample<'a> {
    pub outputs: &'a [f32],
    /// A class, or the number to predict.
    pub label: f32,
    pub weight: f64,
}

impl Loss {
    /// Splits the graph's output for `batch` into samples.
    pub fn samples<'a>(
        self,
        outputs: &'a [f32],
        batch: &'a Batch,
    ) -> impl Iterator<Item = Sample<'a>> {
        let rows = outputs.chunks_exact(outputs.len() / batch.rows()).enumerate();
        rows.map(move |(row, outputs)| {
            let (label, weight) = self.label_and_weight(batch, row);
            Sample { outputs, label, weight: weight.into() }
        })
    }

    /// Returns the label and the weight of a row. In an in-batch loss, the label is the row's own
    /// index.
    pub fn label_and_weight(self, batch: &Batch, row: usize) -> (f32, f32) {
        let label = if self == Self::InBatch { row as f32 } else { batch.labels[row] };
        (label, batch.sample_weights.get(row).copied().unwrap_or(1.0))
    }

    /// Returns one sample's unweighted loss: the squared error, or the negative logarithm of the
    /// label's probability.
    pub fn of(self, Sample { outputs, label, .. }: Sample<'_>) -> f64 {
        match self {
            Self::SquaredError => {
                let error = f64::from(outputs[0]) - f64::from(label);
                error * error
            }
            _ => self.log_normalizer(outputs) - self.logit(outputs, label),
        }
    }

    /// Returns the weighted sum of the batch's losses, and writes its gradient with respect to `outputs`.
    pub fn differentiate(self, outputs: &[f32], batch: &Batch, gradient: &mut [f32]) -> f64 {
        let width = outputs.len() / batch.rows();
        let samples = self.samples(outputs, batch).zip(gradient.chunks_exact_mut(width));
        if self == Self::SquaredError {
            let differentiate = |(sample, gradient): (Sample<'_>, &mut [f32])| {
                let Sample { outputs, label, weight } = sample;
                gradient[0] = (2.0 * weight * (f64::from(outputs[0]) - f64::from(label))) as f32;
                weight * self.of(sample)
            };
            return samples.map(differentiate).sum();
        }
        // Each of the three slow functions has a loop of its own. No call then waits for the result
        // of the call before, so the processor overlaps them.
        let rows = outputs.chunks_exact(width);
        let mut log_normalizers: Vec<f64> =
            rows.clone().map(|row| self.exponentials(row)).collect();
        for (value, row) in log_normalizers.iter_mut().zip(rows) {
            *value = self.log_normalizer_from(row, *value);
        }
        let first_class = u32::from(self == Self::Logistic);
        let differentiate = |((sample, gradient), log_normalizer): ((_, &mut [f32]), f64)| {
            let Sample { outputs, label, weight } = sample;
            for ((gradient, &logit), class) in gradient.iter_mut().zip(outputs).zip(first_class..) {
                let probability = libm::exp(f64::from(logit) - log_normalizer);
                *gradient = (weight * (probability - f64::from(class == label as u32))) as f32;
            }
            weight * (log_normalizer - self.logit(outputs, label))
        };
        samples.zip(log_normalizers).map(differentiate).sum()
    }

    /// Returns the probability of each logit's class.
    pub fn probabilities(self, logits: &[f32]) -> impl Iterator<Item = f64> {
        let log_normalizer = self.log_normalizer(logits);
        logits.iter().map(move |&logit| libm::exp(f64::from(logit) - log_normalizer))
    }

    /// Returns the logit of the second class, if the outputs are those of a task of two classes.
    pub fn binary_logit(self, outputs: &[f32]) -> Option<f32> {
        match (self, outputs) {
            (Self::Logistic, &[logit]) => Some(logit),
            (Self::Softmax, &[negative, positive]) => Some(positive - negative),
            _ => None,
        }
    }

    /// Returns the most probable class. In a tie, the first class wins.
    pub fn best_class(self, logits: &[f32]) -> usize {
        if self == Self::Logistic {
            return usize::from(logits[0] > 0.0);
        }
        (0..logits.len())
            .fold(0, |best, class| if logits[class] > logits[best] { class } else { best })
    }

    /// Returns the logit of `class`. The logistic loss is a softmax in which the first class's
    /// logit is fixed at 0.
    fn logit(self, logits: &[f32], class: f32) -> f64 {
        match (self, class as usize) {
            (Self::Logistic, 0) => 0.0,
            (Self::Logistic, _) => logits[0].into(),
            (_, class) => logits[class].into(),
        }
    }

    /// The logarithm of the sum of `exp(logit)` over the classes.
    fn log_normalizer(self, logits: &[f32]) -> f64 {
        self.log_normalizer_from(logits, self.exponentials(logits))
    }

    /// The sum of `exp(logit - largest logit)` over the classes. For the logistic loss, the sum
    /// leaves out the larger logit, whose term is 1.
    #[inline]
    fn exponentials(self, logits: &[f32]) -> f64 {
        let largest = largest(logits);
        if self == Self::Logistic {
            return libm::exp(-largest.abs());
        }
        logits.iter().map(|&logit| libm::exp(f64::from(logit) - largest)).sum()
    }

    /// Completes [`Self::log_normalizer`], given the result of [`Self::exponentials`].
    #[inline]
    fn log_normalizer_from(self, logits: &[f32], exponentials: f64) -> f64 {
        match self {
            Self::Logistic => largest(logits).max(0.0) + libm::log1p(exponentials),
            _ => largest(logits) + libm::log(exponentials),
        }
    }
}

#[inline]
fn largest(logits: &[f32]) -> f64 {
    logits.iter().copied().fold(f32::MIN, f32::max).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn differentiate(loss: Loss, outputs: &[f32], label: f32, weight: f32) -> (f64, Vec<f32>) {
        let batch = Batch { labels: vec![label], sample_weights: vec![weight], ..Batch::default() };
        let mut gradient = vec![0.0; outputs.len()];
        (loss.differentiate(outputs, &batch, &mut gradient), gradient)
    }

    #[test]
    fn extreme_logits_give_a_finite_loss_and_gradient() {
        assert_eq!(differentiate(Loss::Logistic, &[-1000.0], 1.0, 1.0), (1000.0, vec![-1.0]));
        assert_eq!(
            differentiate(Loss::Softmax, &[1000.0, -1000.0], 1.0, 1.0),
            (2000.0, vec![1.0, -1.0])
        );
    }

    #[test]
    fn a_weight_multiplies_the_loss_and_its_gradient() {
        assert_eq!(differentiate(Loss::SquaredError, &[1.0], 4.0, 0.5), (4.5, vec![-3.0]));
        assert_eq!(differentiate(Loss::Logistic, &[1000.0], 0.0, 3.0), (3000.0, vec![3.0]));
    }
}
