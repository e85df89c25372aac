//! The optimizers' arithmetic.
//!
//! Every operation is elementwise, rounded as IEEE 754 says and never fused, so the bits depend
//! neither on how a table is split nor on the width of the host's vectors.

use crate::Optimizer;

/// An optimizer's state beside some weights. The planes that it does not use are empty.
pub type State<'a> = [&'a mut [f32]; 2];

impl Optimizer {
    /// The first value of each plane of state.
    pub(crate) fn first_state(&self) -> &[f32] {
        match self {
            Self::Sgd { .. } => &[],
            Self::Momentum { .. } => &[0.0],
            Self::Adagrad { initial_accumulator, .. } => std::slice::from_ref(initial_accumulator),
            Self::Adam { .. } => &[0.0, 0.0],
        }
    }
}

/// What one step does to one table.
#[derive(Clone, Copy)]
pub enum Rule {
    Update { optimizer: Optimizer, total_weight: f32 },
    Load,
}

impl Rule {
    /// The rule for a table's `count`-th update, from 1.
    pub fn update(mut optimizer: Optimizer, count: u64, total_weight: u64) -> Self {
        if let Optimizer::Adam { rate, beta1, beta2, .. } = &mut optimizer {
            let correction = |beta: f32| 1.0 - libm::pow(beta.into(), count as f64);
            *rate = (f64::from(*rate) * correction(*beta2).sqrt() / correction(*beta1)) as f32;
        }
        Self::Update { optimizer, total_weight: total_weight as f32 }
    }

    #[inline]
    pub fn apply(&self, weights: &mut [f32], [first, second]: State<'_>, sums: &[f32]) {
        let Self::Update { optimizer, total_weight } = *self else {
            return weights.copy_from_slice(sums);
        };
        let pairs = weights.iter_mut().zip(sums.iter().map(|sum| sum / total_weight));
        match optimizer {
            Optimizer::Sgd { rate } => pairs.for_each(|(w, g)| *w -= rate * g),
            Optimizer::Momentum { rate, momentum } => {
                for ((w, g), v) in pairs.zip(first) {
                    *v = momentum * *v + g;
                    *w -= rate * *v;
                }
            }
            Optimizer::Adagrad { rate, epsilon, .. } => {
                for ((w, g), a) in pairs.zip(first) {
                    *a += g * g;
                    *w -= rate * g / (a.sqrt() + epsilon);
                }
            }
            Optimizer::Adam { rate, beta1, beta2, epsilon } => {
                for (((w, g), m), v) in pairs.zip(first).zip(second) {
                    *m = beta1 * *m + (1.0 - beta1) * g;
                    *v = beta2 * *v + (1.0 - beta2) * (g * g);
                    *w -= rate * *m / (v.sqrt() + epsilon);
                }
            }
        }
    }
}

pub fn add(sums: &mut [f32], values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
}
