//! How a table's learning rate changes over a job.

use std::f64::consts::PI;

/// A learning-rate schedule. The optimizer's rate is multiplied by a warm-up factor and by a decay
/// factor.
///
/// The step `t` of the formulas is the job's count of updates, from 1, so it is the same on every
/// shard and for every table. Loads and empty steps do not count.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Schedule {
    /// The length of the warm-up. The warm-up factor is `t / warmup` until that reaches 1.
    pub warmup: u64,
    /// How the rate falls.
    pub decay: Decay,
}

/// The factor by which a learning rate falls, as a function of the step `t`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the formulas define the fields")]
pub enum Decay {
    /// The factor is always 1.
    #[default]
    None,
    /// Pairs of a step and the factor that applies from that step on. The steps must ascend. Before
    /// the first step, the factor is 1.
    Steps(Vec<(u64, f32)>),
    /// `factor^((t − 1) / steps)`
    Exponential { factor: f32, steps: u64 },
    /// 1 until `steps`, and then `√(steps / t)`
    InverseSqrt { steps: u64 },
    /// A straight line from 1 at the warm-up's end to `floor` at `steps`, where it stays
    Linear { steps: u64, floor: f32 },
    /// Half a cosine from 1 at the warm-up's end to `floor` at `steps`, where it stays
    Cosine { steps: u64, floor: f32 },
}

impl Schedule {
    /// The factor for the job's `step`-th update, from 1.
    pub(crate) fn factor(&self, step: u64) -> f64 {
        let warmup_factor = if step < self.warmup { step as f64 / self.warmup as f64 } else { 1.0 };
        let decay_progress = |steps: u64| {
            step.min(steps).saturating_sub(self.warmup) as f64
                / steps.saturating_sub(self.warmup).max(1) as f64
        };
        let above_floor =
            |floor: f32, share: f64| f64::from(floor) + (1.0 - f64::from(floor)) * share;
        let decay_factor = match self.decay {
            Decay::None => 1.0,
            Decay::Steps(ref changes) => {
                let past_changes = changes.partition_point(|&(from, _)| from <= step);
                changes[..past_changes].last().map_or(1.0, |&(_, factor)| factor.into())
            }
            Decay::Exponential { factor, steps } => {
                libm::pow(factor.into(), step.saturating_sub(1) as f64 / steps as f64)
            }
            Decay::InverseSqrt { steps } => (steps as f64 / step.max(steps) as f64).sqrt(),
            Decay::Linear { steps, floor } => above_floor(floor, 1.0 - decay_progress(steps)),
            Decay::Cosine { steps, floor } => {
                above_floor(floor, (1.0 + libm::cos(PI * decay_progress(steps))) / 2.0)
            }
        };
        warmup_factor * decay_factor
    }

    /// The limit that the schedule breaks, if any, as a clause about its table.
    pub(super) fn problem(&self) -> Option<&'static str> {
        let (is_valid, problem) = match self.decay {
            Decay::None => return None,
            Decay::Steps(ref changes) => (
                changes.is_sorted_by(|earlier, later| earlier.0 < later.0)
                    && changes.iter().all(|(_, factor)| (0.0..f32::INFINITY).contains(factor)),
                "its schedule's steps must rise, and their factors be 0 or more",
            ),
            Decay::Exponential { factor, steps } => (
                factor > 0.0 && factor <= 1.0 && steps > 0,
                "its schedule needs a factor above 0 and at most 1, and 1 step or more",
            ),
            Decay::InverseSqrt { steps } => (steps > 0, "its schedule needs 1 step or more"),
            Decay::Linear { steps, floor } | Decay::Cosine { steps, floor } => (
                steps > self.warmup && (0.0..=1.0).contains(&floor),
                "its schedule must end after the warm-up, at a floor from 0 to 1",
            ),
        };
        (!is_valid).then_some(problem)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_decay_gives_its_factors() {
        let (steps, floor) = (6, 0.25);
        for (warmup, decay, expected) in [
            (0, Decay::None, [1.0; 7]),
            (4, Decay::None, [0.25, 0.5, 0.75, 1.0, 1.0, 1.0, 1.0]),
            (2, Decay::Steps(vec![(3, 0.5), (6, 2.0)]), [0.5, 1.0, 0.5, 0.5, 0.5, 2.0, 2.0]),
            (
                0,
                Decay::Exponential { factor: 0.25, steps: 2 },
                [1.0, 0.5, 0.25, 0.125, 0.0625, 0.031_25, 0.015_625],
            ),
            (0, Decay::InverseSqrt { steps: 4 }, [1.0, 1.0, 1.0, 1.0, 0.894_43, 0.816_5, 0.755_93]),
            (2, Decay::Linear { steps, floor }, [0.5, 1.0, 0.8125, 0.625, 0.4375, 0.25, 0.25]),
            (2, Decay::Cosine { steps, floor }, [0.5, 1.0, 0.890_17, 0.625, 0.359_83, 0.25, 0.25]),
        ] {
            let schedule = Schedule { warmup, decay };
            assert_eq!(schedule.problem(), None);
            for (step, expected) in (1..).zip(expected) {
                assert!((schedule.factor(step) - expected).abs() < 1e-5, "{schedule:?} at {step}");
            }
        }
    }
}
