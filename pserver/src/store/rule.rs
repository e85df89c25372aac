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

    #[inline(always)]
    pub fn apply(&self, weights: &mut [f32], state: State<'_>, sums: &[f32]) {
        // A loop of unknown length leaves a row this short to scalar code.
        match weights.len() {
            8 => self.apply_to::<8>(weights, state, sums),
            16 => self.apply_to::<16>(weights, state, sums),
            _ => {
                let [first, second] = state;
                self.apply_to_planes(weights, first, second, sums);
            }
        }
    }

    #[inline(always)]
    fn apply_to<const LEN: usize>(
        &self,
        weights: &mut [f32],
        [first, second]: State<'_>,
        sums: &[f32],
    ) {
        // On copies, since the compiler cannot see that one row's planes do not overlap.
        let copy = |values: &[f32]| values.first_chunk().copied().unwrap_or([0.0; LEN]);
        let mut copies = [copy(weights), copy(first), copy(second)];
        let [new_weights, new_first, new_second] = &mut copies;
        self.apply_to_planes(new_weights, new_first, new_second, &copy(sums));
        for (plane, values) in [weights, first, second].into_iter().zip(copies) {
            if let Some(plane) = plane.first_chunk_mut() {
                *plane = values;
            }
        }
    }

    #[inline(always)]
    fn apply_to_planes(
        &self,
        weights: &mut [f32],
        first: &mut [f32],
        second: &mut [f32],
        sums: &[f32],
    ) {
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

#[inline(always)]
pub fn add(sums: &mut [f32], values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
}

#[cfg(test)]
mod tests {
    use pulp::Arch;

    use super::*;
    use crate::placement::mix;

    fn bits_after(arch: Arch, rule: Rule, len: usize) -> Vec<u32> {
        let value = |index| (mix(index) >> 40) as f32 / 3e6 + 1e-3;
        let mut values: Vec<_> = (0..4 * len as u64).map(value).collect();
        let (weights, rest) = values.split_at_mut(len);
        let (first, rest) = rest.split_at_mut(len);
        let (second, sums) = rest.split_at_mut(len);
        arch.dispatch(
            #[inline(always)]
            || rule.apply(weights, [first, second], sums),
        );
        bytemuck::cast_vec(values)
    }

    #[test]
    fn the_bits_do_not_depend_on_the_width_of_the_vectors() {
        #[allow(unused_mut, reason = "other processors have one width")]
        let mut widths = vec![Arch::new()];
        #[cfg(target_arch = "x86_64")]
        widths.extend(pulp::x86::V3::try_new().map(Arch::V3));
        let (rate, epsilon) = (0.3, 1e-6);
        for optimizer in [
            Optimizer::Sgd { rate },
            Optimizer::Momentum { rate, momentum: 0.9 },
            Optimizer::Adagrad { rate, epsilon, initial_accumulator: 0.1 },
            Optimizer::Adam { rate, beta1: 0.9, beta2: 0.99, epsilon },
        ] {
            let rule = Rule::update(optimizer, 3, 7);
            for (&arch, len) in widths.iter().flat_map(|arch| (1..200).map(move |len| (arch, len)))
            {
                let expected = bits_after(Arch::Scalar, rule, len);
                assert!(
                    bits_after(arch, rule, len) == expected,
                    "{optimizer:?}, {len} on {arch:?}"
                );
            }
        }
    }
}
