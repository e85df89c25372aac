//! The optimizers' arithmetic.
//!
//! Every operation is rounded as IEEE 754 says and never fused. All are elementwise, except for
//! row-wise Adagrad's sum over a row, whose order is fixed. So the bits depend neither on how a
//! table is split nor on the width of the host's vectors.

use std::array;

use crate::{Hyperparameters, Optimizer, Schedule};

/// Keeps FTRL's step finite while `beta`, `l2` and all gradients so far are zero.
const MIN_DIVISOR: f32 = 1e-20;

/// A moving average below this is flushed to zero. It would otherwise decay into the subnormal
/// numbers and stay there, and some processors compute a hundred times slower on those.
const MIN_AVERAGE: f32 = 1e-30;

/// Row-wise Adagrad adds a row's squares in this many interleaved sums. The number decides the
/// result's bits, so it never changes.
const SQUARE_SUMS: usize = 8;

/// The two planes of optimizer state for some weights. A plane that the optimizer does not use is
/// empty.
pub type OptimizerState<'a> = [&'a mut [f32]; 2];

impl Optimizer {
    /// The initial value of each plane of state that this optimizer uses.
    pub(crate) fn initial_state(&self) -> &[f32] {
        match self {
            Self::Sgd { .. } => &[],
            Self::Momentum { .. } => &[0.0],
            Self::Adagrad { initial_accumulator, .. }
            | Self::RowWiseAdagrad { initial_accumulator, .. } => {
                std::slice::from_ref(initial_accumulator)
            }
            Self::Adam { .. } | Self::Ftrl { .. } => &[0.0, 0.0],
        }
    }

    /// As `initial_state`, with zeros for the planes that the optimizer does not use.
    pub(super) fn padded_initial_state(&self) -> [f32; 2] {
        array::from_fn(|plane| self.initial_state().get(plane).copied().unwrap_or(0.0))
    }

    /// The optimizer's name, without its options.
    pub(crate) fn kind(&self) -> &'static str {
        match self {
            Self::Sgd { .. } => "sgd",
            Self::Momentum { .. } => "momentum",
            Self::Adagrad { .. } => "adagrad",
            Self::RowWiseAdagrad { .. } => "rowwise_adagrad",
            Self::Adam { .. } => "adam",
            Self::Ftrl { .. } => "ftrl",
        }
    }

    fn rate_mut(&mut self) -> &mut f32 {
        let (Self::Sgd { rate }
        | Self::Momentum { rate, .. }
        | Self::Adagrad { rate, .. }
        | Self::RowWiseAdagrad { rate, .. }
        | Self::Adam { rate, .. }
        | Self::Ftrl { rate, .. }) = self;
        rate
    }
}

/// One table's optimizer, set up for one update. It turns the sums of the ranks' gradients into
/// changes of the weights.
#[derive(Clone, Copy)]
pub struct OptimizerKernel {
    /// The table's optimizer, whose rate has been scaled by the schedule and by Adam's bias
    /// correction.
    optimizer: Optimizer,
    /// The sample count of all ranks together, by which the sums are divided.
    total_samples: f32,
    regularization: Option<Regularization>,
}

/// The clipping and the L2 penalty that are applied to a gradient before the optimizer gets it.
#[derive(Clone, Copy)]
struct Regularization {
    clip: f32,
    l2: f32,
}

/// The number of an update, counted from 1 in two ways.
#[derive(Clone, Copy)]
pub struct UpdateCounts {
    /// The number among the updates of this table, for Adam's bias correction.
    pub table: u64,
    /// The number among the updates of the whole job, for the schedule.
    pub job: u64,
}

impl OptimizerKernel {
    /// The kernel for one update of a table.
    pub fn update(
        hyperparameters: Hyperparameters,
        schedule: &Schedule,
        counts: UpdateCounts,
        total_samples: u64,
    ) -> Self {
        let Hyperparameters { mut optimizer, l2, clip } = hyperparameters;
        let mut scaled_rate = f64::from(*optimizer.rate_mut()) * schedule.factor(counts.job);
        if let Optimizer::Adam { beta1, beta2, .. } = optimizer {
            let correction = |beta: f32| 1.0 - libm::pow(beta.into(), counts.table as f64);
            scaled_rate = scaled_rate * correction(beta2).sqrt() / correction(beta1);
        }
        *optimizer.rate_mut() = scaled_rate as f32;
        let regularization = (clip.is_some() || l2 > 0.0)
            .then(|| Regularization { clip: clip.unwrap_or(f32::INFINITY), l2 });
        Self { optimizer, total_samples: total_samples as f32, regularization }
    }

    /// The value of each plane of optimizer state in a row that this update creates.
    pub fn initial_state(&self) -> [f32; 2] {
        self.optimizer.padded_initial_state()
    }

    /// Whether each weight is updated on its own, so that [`apply`](Self::apply) serves for rows too.
    pub fn is_elementwise(&self) -> bool {
        !matches!(self.optimizer, Optimizer::RowWiseAdagrad { .. })
    }

    /// Updates one row of a sparse table. `state` is all of the row's optimizer state.
    #[inline(always)]
    pub fn apply_to_row(&self, weights: &mut [f32], state: &mut [f32], sums: &[f32]) {
        let Optimizer::RowWiseAdagrad { rate, epsilon, .. } = self.optimizer else {
            let planes = state.split_at_mut(weights.len().min(state.len()));
            return self.apply(weights, planes.into(), sums);
        };
        let (accumulator, samples) = (&mut state[0], self.total_samples);
        match self.regularization {
            None => {
                row_wise_adagrad(weights, accumulator, sums, rate, epsilon, |_, sum| sum / samples)
            }
            Some(regularization) => {
                let gradient = |w, sum| regularization.apply(w, sum / samples);
                row_wise_adagrad(weights, accumulator, sums, rate, epsilon, gradient);
            }
        }
    }

    /// Updates `weights` and their `state`, element by element, with `sums`, which are the ranks'
    /// gradients added up.
    #[inline(always)]
    pub fn apply(&self, weights: &mut [f32], state: OptimizerState<'_>, sums: &[f32]) {
        // For rows this short, the compiler vectorizes the loop only if it knows the length.
        match weights.len() {
            8 => self.apply_fixed_len::<8>(weights, state, sums),
            16 => self.apply_fixed_len::<16>(weights, state, sums),
            _ => {
                let [first, second] = state;
                self.apply_to_planes(weights, first, second, sums);
            }
        }
    }

    #[inline(always)]
    fn apply_fixed_len<const LEN: usize>(
        &self,
        weights: &mut [f32],
        [first, second]: OptimizerState<'_>,
        sums: &[f32],
    ) {
        // Work on copies, since the compiler cannot see that one row's planes do not overlap.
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
        let Self { optimizer, total_samples, regularization } = *self;
        let pairs = weights.iter_mut().zip(sums.iter().map(|sum| sum / total_samples));
        match regularization {
            None => optimizer.apply_rule(pairs, first, second),
            Some(regularization) => {
                let regularized = pairs.map(|(w, g)| {
                    let g = regularization.apply(*w, g);
                    (w, g)
                });
                optimizer.apply_rule(regularized, first, second);
            }
        }
    }
}

impl Regularization {
    #[inline(always)]
    fn apply(self, w: f32, g: f32) -> f32 {
        g.max(-self.clip).min(self.clip) + self.l2 * w
    }
}

impl Optimizer {
    /// Applies the update rule. `pairs` gives each weight with its gradient, and `first` and
    /// `second` are the planes of state.
    #[inline(always)]
    fn apply_rule<'a>(
        self,
        pairs: impl Iterator<Item = (&'a mut f32, f32)>,
        first: &mut [f32],
        second: &mut [f32],
    ) {
        match self {
            Self::Sgd { rate } => pairs.for_each(|(w, g)| *w -= rate * g),
            Self::Momentum { rate, momentum } => {
                for ((w, g), v) in pairs.zip(first) {
                    *v = flush_tiny_to_zero(momentum * *v + g);
                    *w -= rate * *v;
                }
            }
            Self::Adagrad { rate, epsilon, .. } | Self::RowWiseAdagrad { rate, epsilon, .. } => {
                for ((w, g), a) in pairs.zip(first) {
                    *a += g * g;
                    *w -= rate * g / (a.sqrt() + epsilon);
                }
            }
            Self::Adam { rate, beta1, beta2, epsilon } => {
                for (((w, g), m), v) in pairs.zip(first).zip(second) {
                    *m = flush_tiny_to_zero(beta1 * *m + (1.0 - beta1) * g);
                    *v = beta2 * *v + (1.0 - beta2) * (g * g);
                    // Flush `v` only once `m` is zero: with a tiny epsilon, only `v` keeps the step
                    // finite.
                    *v = if *m == 0.0 { flush_tiny_to_zero(*v) } else { *v };
                    *w -= rate * *m / (v.sqrt() + epsilon);
                }
            }
            Self::Ftrl { rate, beta, l1, l2 } => {
                for (((w, g), z), n) in pairs.zip(first).zip(second) {
                    *n += g * g;
                    let step = rate / (beta + n.sqrt() + rate * l2).max(MIN_DIVISOR);
                    (*w, *z) = ftrl_update(*w, *z, g, step, l1);
                }
            }
        }
    }
}

/// Updates one row with row-wise Adagrad. `gradient` makes `g` from a weight and its sum.
#[inline(always)]
fn row_wise_adagrad(
    weights: &mut [f32],
    accumulator: &mut f32,
    sums: &[f32],
    rate: f32,
    epsilon: f32,
    gradient: impl Fn(f32, f32) -> f32,
) {
    let width = weights.len();
    let (weight_blocks, last_weights) = weights.as_chunks_mut::<SQUARE_SUMS>();
    let (sum_blocks, last_sums) = sums[..width].as_chunks::<SQUARE_SUMS>();
    let mut squares = [0.0; SQUARE_SUMS];
    for (weights, sums) in weight_blocks.iter().zip(sum_blocks) {
        for lane in 0..SQUARE_SUMS {
            let g = gradient(weights[lane], sums[lane]);
            squares[lane] += g * g;
        }
    }
    let mut total = squares.iter().fold(0.0, |total, square| total + square);
    for (&w, &sum) in last_weights.iter().zip(last_sums) {
        let g = gradient(w, sum);
        total += g * g;
    }
    *accumulator += total / width as f32;
    // With a tiny epsilon the quotient may overflow, and a zero gradient would then give NaN.
    let step = (rate / (accumulator.sqrt() + epsilon)).min(f32::MAX);
    for (weights, &sums) in weight_blocks.iter_mut().zip(sum_blocks) {
        let old = *weights;
        *weights = array::from_fn(|lane| old[lane] - step * gradient(old[lane], sums[lane]));
    }
    for (w, &sum) in last_weights.iter_mut().zip(last_sums) {
        *w -= step * gradient(*w, sum);
    }
}

#[inline(always)]
fn flush_tiny_to_zero(average: f32) -> f32 {
    if average.abs() < MIN_AVERAGE { 0.0 } else { average }
}

/// FTRL's next `w` and `z`, where `step` is `1 / d` in the formula of [`Optimizer::Ftrl`]. A weight
/// other than 0 determines its `z`, so a `z` is stored only for a weight of 0.
///
/// The formula is written as a change to `w`, so that a zero gradient or rate leaves every bit of
/// `w` as it is.
#[inline(always)]
fn ftrl_update(w: f32, z: f32, g: f32, step: f32, l1: f32) -> (f32, f32) {
    let (offset, weight_term) = if w == 0.0 { (z, 0.0) } else { (-l1.copysign(w), w / step) };
    let if_positive = w - step * (g + (offset + l1));
    let if_negative = w - step * (g + (offset - l1));
    if if_positive > 0.0 {
        (if_positive, 0.0)
    } else if if_negative < 0.0 {
        (if_negative, 0.0)
    } else {
        (0.0, offset + g - weight_term)
    }
}

/// Adds `values` to `sums`, element by element.
#[inline(always)]
pub fn add(sums: &mut [f32], values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
}

#[cfg(test)]
mod tests {
    use pulp::Arch;

    use super::*;
    use crate::placement::mix;

    fn bits_after(arch: Arch, kernel: OptimizerKernel, len: usize) -> Vec<u32> {
        let value = |index| (mix(index) >> 40) as f32 / 3e6 + 1e-3;
        let mut values: Vec<_> = (0..4 * len as u64).map(value).collect();
        let (weights, rest) = values.split_at_mut(len);
        let (state, sums) = rest.split_at_mut(2 * len);
        arch.dispatch(
            #[inline(always)]
            || kernel.apply_to_row(weights, state, sums),
        );
        bytemuck::cast_vec(values)
    }

    #[test]
    fn state_that_gets_no_more_gradient_decays_to_zero() {
        for optimizer in [
            Optimizer::Momentum { rate: 0.1, momentum: 0.9 },
            Optimizer::Adam { rate: 0.1, beta1: 0.9, beta2: 0.99, epsilon: 1e-8 },
        ] {
            let kernel = OptimizerKernel { optimizer, total_samples: 1.0, regularization: None };
            let (mut weight, mut first, mut second) = ([0.0], [0.0], [0.0]);
            for step in 0..20_000 {
                kernel.apply(&mut weight, [&mut first, &mut second], &[f32::from(step == 0)]);
                assert!(!first[0].is_subnormal() && !second[0].is_subnormal(), "{optimizer:?}");
            }
            assert_eq!([first, second], [[0.0]; 2]);
        }
    }

    #[test]
    fn a_zero_gradient_leaves_a_new_row_alone_under_the_smallest_epsilon() {
        let optimizer =
            Optimizer::RowWiseAdagrad { rate: 1.0, epsilon: 1e-45, initial_accumulator: 0.0 };
        let kernel = OptimizerKernel { optimizer, total_samples: 1.0, regularization: None };
        let mut weights = [2.0; 9];
        kernel.apply_to_row(&mut weights, &mut [0.0], &[0.0; 9]);
        assert_eq!(weights, [2.0; 9]);
    }

    #[test]
    fn the_bits_do_not_depend_on_the_width_of_the_vectors() {
        #[allow(unused_mut, reason = "other processors have one width")]
        let mut widths = vec![Arch::new()];
        #[cfg(target_arch = "x86_64")]
        widths.extend(pulp::x86::V3::try_new().map(Arch::V3));
        let (rate, epsilon) = (0.3, 1e-6);
        for (optimizer, l2, clip) in [
            Optimizer::Sgd { rate },
            Optimizer::Momentum { rate, momentum: 0.9 },
            Optimizer::Adagrad { rate, epsilon, initial_accumulator: 0.1 },
            Optimizer::RowWiseAdagrad { rate, epsilon, initial_accumulator: 0.1 },
            Optimizer::Adam { rate, beta1: 0.9, beta2: 0.99, epsilon },
            Optimizer::Ftrl { rate: 9.0, beta: 0.1, l1: 0.2, l2: 0.01 },
        ]
        .into_iter()
        .flat_map(|optimizer| [(optimizer, 0.0, None), (optimizer, 0.01, Some(0.4))])
        {
            let kernel = OptimizerKernel::update(
                Hyperparameters { optimizer, l2, clip },
                &Schedule::default(),
                UpdateCounts { table: 3, job: 4 },
                7,
            );
            for (&arch, len) in widths.iter().flat_map(|arch| (1..200).map(move |len| (arch, len)))
            {
                let expected = bits_after(Arch::Scalar, kernel, len);
                assert!(
                    bits_after(arch, kernel, len) == expected,
                    "{optimizer:?}, {len} on {arch:?}"
                );
            }
        }
    }
}
