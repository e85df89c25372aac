//! The cross-entropy of one sample, computed so that no finite logit overflows.

use crate::model::Loss;

impl Loss {
    /// The negative logarithm of the probability that `logits` give to the class `label`.
    pub fn of(self, logits: &[f32], label: u32) -> f64 {
        self.log_normalizer(logits) - self.logit(logits, label)
    }

    /// Returns the loss, and writes its gradient with respect to `logits`.
    pub(super) fn differentiate(self, logits: &[f32], label: u32, gradient: &mut [f32]) -> f64 {
        let log_normalizer = self.log_normalizer(logits);
        let first_class = u32::from(self == Self::Logistic);
        for ((gradient, &logit), class) in gradient.iter_mut().zip(logits).zip(first_class..) {
            let probability = libm::exp(f64::from(logit) - log_normalizer);
            *gradient = (probability - f64::from(class == label)) as f32;
        }
        log_normalizer - self.logit(logits, label)
    }

    /// The logistic loss is a softmax in which the first class's logit is fixed at 0.
    fn logit(self, logits: &[f32], class: u32) -> f64 {
        match (self, class) {
            (Self::Logistic, 0) => 0.0,
            (Self::Logistic, _) => logits[0].into(),
            (Self::Softmax, _) => logits[class as usize].into(),
        }
    }

    /// The logarithm of the sum of `exp(logit)` over the classes.
    fn log_normalizer(self, logits: &[f32]) -> f64 {
        let largest = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
        match self {
            Self::Logistic => largest.max(0.0) + libm::log1p(libm::exp(-largest.abs())),
            Self::Softmax => {
                let sum = logits.iter().map(|&logit| libm::exp(f64::from(logit) - largest)).sum();
                largest + libm::log(sum)
            }
        }
    }
}
