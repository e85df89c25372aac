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
        let gradients = gradient.chunks_exact_mut(outputs.len() / batch.rows());
        let differentiate = |(sample, gradient): (Sample<'_>, &mut [f32])| {
            let Sample { outputs, label, weight } = sample;
            if self == Self::SquaredError {
                gradient[0] = (2.0 * weight * (f64::from(outputs[0]) - f64::from(label))) as f32;
                return weight * self.of(sample);
            }
            let (log_normalizer, first_class) =
                (self.log_normalizer(outputs), u32::from(self == Self::Logistic));
            for ((gradient, &logit), class) in gradient.iter_mut().zip(outputs).zip(first_class..) {
                let probability = libm::exp(f64::from(logit) - log_normalizer);
                *gradient = (weight * (probability - f64::from(class == label as u32))) as f32;
            }
            weight * (log_normalizer - self.logit(outputs, label))
        };
        self.samples(outputs, batch).zip(gradients).map(differentiate).sum()
    }

    /// Returns the probability of each logit's class.
    pub fn probabilities(self, logits: &[f32]) -> impl Iterator<Item = f64> {
        let log_normalizer = self.log_normalizer(logits);
        logits.iter().map(move |&logit| libm::exp(f64::from(logit) - log_normalizer))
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
        let largest = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
        if self == Self::Logistic {
            return largest.max(0.0) + libm::log1p(libm::exp(-largest.abs()));
        }
        let sum = logits.iter().map(|&logit| libm::exp(f64::from(logit) - largest)).sum();
        largest + libm::log(sum)
    }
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
