//! Validates a job, and finds the first difference between two jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use super::{Hyperparameters, Init, Job, Optimizer, Period, Shape, Table};

const MAX_WIDTH: u32 = 1 << 20;
const MAX_DENSE_LEN: u64 = 1 << 40;
/// A message quotes at most this many characters of a setting, which may be megabytes long.
const MAX_QUOTED_CHARS: usize = 200;

impl Job {
    /// The limit on tables. A message's head must be able to describe one part for each table.
    pub(crate) const MAX_TRAINERS: u32 = 1 << 16;
    pub(crate) const MAX_TABLES: usize = 1024;

    /// Checks every limit of the job and its tables. The error says which limit is broken.
    pub(crate) fn validate(&self) -> Result<(), String> {
        if !(1..=Self::MAX_TRAINERS).contains(&self.trainers) {
            return Err(format!(
                "a job has 1 to {} trainers, not {}",
                Self::MAX_TRAINERS,
                self.trainers
            ));
        }
        if self.checkpoint_period.steps() == 0 {
            return Err("the checkpoint period must be at least one step".into());
        }
        if self.tables.len() > Self::MAX_TABLES {
            return Err(format!(
                "a job has at most {} tables, not {}",
                Self::MAX_TABLES,
                self.tables.len()
            ));
        }
        let mut names = BTreeSet::new();
        for table in &self.tables {
            let is_unique = names.insert(&table.name);
            let problem = if is_unique { table.problem() } else { Some("its name is taken") };
            if let Some(problem) = problem {
                return Err(format!("table {:?}: {problem}", table.name));
            }
        }
        Ok(())
    }

    /// The first field in which a trainer's job differs from this stored one, with both values.
    pub(crate) fn difference(&self, theirs: &Self) -> Option<String> {
        let period = match theirs.checkpoint_period {
            Period::Exactly(steps) => steps,
            Period::Suggested(_) | Period::AtLeast(_) => self.checkpoint_period.steps(),
        };
        let digest = |job: &Self| blake3::hash(&job.description).to_hex()[..16].to_owned();
        field_difference("the number of trainers", self.trainers, theirs.trainers)
            .or_else(|| field_difference("the seed", self.seed, theirs.seed))
            .or_else(|| {
                field_difference("the checkpoint period", self.checkpoint_period.steps(), period)
            })
            .or_else(|| self.settings_difference(theirs))
            .or_else(|| {
                field_difference("the number of tables", self.tables.len(), theirs.tables.len())
            })
            .or_else(|| self.tables.iter().zip(&theirs.tables).find_map(|(a, b)| a.difference(b)))
            .or_else(|| field_difference("the description's digest", digest(self), digest(theirs)))
    }

    /// The first setting whose value differs between the two jobs, with both values.
    fn settings_difference(&self, theirs: &Self) -> Option<String> {
        fn by_name(job: &Job) -> BTreeMap<&String, &String> {
            job.settings.iter().map(|(name, value)| (name, value)).collect()
        }
        let (our_values, their_values) = (by_name(self), by_name(theirs));
        self.settings.iter().chain(&theirs.settings).find_map(|(name, _)| {
            let [ours, theirs] = [&our_values, &their_values]
                .map(|values| values.get(name).map_or("unset", |value| value));
            if ours == theirs {
                return None;
            }
            let common_prefix_len =
                ours.chars().zip(theirs.chars()).take_while(|(a, b)| a == b).count();
            Some(mismatch(
                name,
                excerpt(ours, common_prefix_len),
                excerpt(theirs, common_prefix_len),
            ))
        })
    }
}

impl Table {
    /// The greatest number of updates without a key that a last-update stamp can represent.
    pub(crate) const MAX_IDLE: u64 = (1 << 47) - 1;

    /// The first limit that the table breaks, as a clause about the table.
    fn problem(&self) -> Option<&'static str> {
        let shape_is_valid = match self.shape {
            Shape::Dense { len } => (1..=MAX_DENSE_LEN).contains(&len),
            Shape::Sparse { width, rows } => (1..=MAX_WIDTH).contains(&width) && rows != Some(0),
        };
        let is_hashed = matches!(self.shape, Shape::Sparse { rows: None, .. });
        [
            (shape_is_valid, "it must hold 1 to 2^40 dense values, or rows of 1 to 2^20 values"),
            (
                (1..=u16::MAX.into()).contains(&self.admit_after),
                "its admit_after must be 1 to 65535",
            ),
            (
                self.evict_after.is_none_or(|steps| (1..=Self::MAX_IDLE).contains(&steps)),
                "its evict_after must be above 0 and below 2^47",
            ),
            (
                is_hashed || (self.admit_after, self.evict_after) == (1, None),
                "only a sparse table of no declared size can have admit_after or evict_after",
            ),
        ]
        .into_iter()
        .find_map(|(is_valid, problem)| (!is_valid).then_some(problem))
        .or_else(|| self.init.problem())
        .or_else(|| self.hyperparameters().problem())
        .or_else(|| self.schedule.problem())
    }

    fn difference(&self, theirs: &Self) -> Option<String> {
        let field = |name| format!("the {name} of table {:?}", self.name);
        field_difference(&field("name"), &self.name, &theirs.name)
            .or_else(|| field_difference(&field("shape"), self.shape, theirs.shape))
            .or_else(|| field_difference(&field("initializer"), self.init, theirs.init))
            .or_else(|| field_difference(&field("optimizer"), self.optimizer, theirs.optimizer))
            .or_else(|| field_difference(&field("l2"), self.l2, theirs.l2))
            .or_else(|| field_difference(&field("clip"), self.clip, theirs.clip))
            .or_else(|| field_difference(&field("schedule"), &self.schedule, &theirs.schedule))
            .or_else(|| {
                field_difference(&field("admit_after"), self.admit_after, theirs.admit_after)
            })
            .or_else(|| {
                field_difference(&field("evict_after"), self.evict_after, theirs.evict_after)
            })
    }
}

impl Init {
    /// The limit that these initial values break, as a clause about their table.
    pub(crate) fn problem(self) -> Option<&'static str> {
        let is_valid = match self {
            Self::Constant(value) => value.is_finite(),
            Self::Uniform { bound: scale } | Self::Normal { std: scale } => is_non_negative(scale),
        };
        (!is_valid).then_some("its initial values must be finite, and their spread not negative")
    }
}

impl Hyperparameters {
    /// The first limit that these values break, as a clause about their table.
    pub(super) fn problem(&self) -> Option<&'static str> {
        let is_fraction = |value: f32| (0.0..1.0).contains(&value);
        // An epsilon of zero would divide 0 by 0 on a new row with no gradient.
        let is_positive = |value: f32| value.is_finite() && value > 0.0;
        let optimizer_is_valid = match self.optimizer {
            Optimizer::Sgd { rate } => is_non_negative(rate),
            Optimizer::Momentum { rate, momentum } => {
                is_non_negative(rate) && is_fraction(momentum)
            }
            Optimizer::Adagrad { rate, epsilon, initial_accumulator }
            | Optimizer::RowWiseAdagrad { rate, epsilon, initial_accumulator } => {
                is_non_negative(rate)
                    && is_positive(epsilon)
                    && is_non_negative(initial_accumulator)
            }
            Optimizer::Adam { rate, beta1, beta2, epsilon } => {
                is_non_negative(rate)
                    && is_fraction(beta1)
                    && is_fraction(beta2)
                    && is_positive(epsilon)
            }
            Optimizer::Ftrl { rate, beta, l1, l2 } => {
                [rate, beta, l1, l2].into_iter().all(is_non_negative)
            }
        };
        [
            (optimizer_is_valid, "its rate must be 0 or more, as must its optimizer's other options, epsilon above 0, and momentum, beta1 and beta2 below 1"),
            (is_non_negative(self.l2), "its l2 must be 0 or more"),
            (self.clip.is_none_or(is_positive), "its clip must be above 0"),
        ]
        .into_iter()
        .find_map(|(is_valid, problem)| (!is_valid).then_some(problem))
    }
}

fn is_non_negative(value: f32) -> bool {
    value.is_finite() && value >= 0.0
}

/// Describes the mismatch if the two values of a field differ.
fn field_difference<T: Debug + PartialEq>(field: &str, ours: T, theirs: T) -> Option<String> {
    (ours != theirs).then(|| mismatch(field, ours, theirs))
}

fn mismatch<T: Debug>(field: &str, ours: T, theirs: T) -> String {
    format!("{field} is {ours:?} in the shard's job and {theirs:?} in this trainer's")
}

/// All of a short value, or the part of a long value around the character with this index.
fn excerpt(value: &str, index: usize) -> String {
    let len = value.chars().count();
    let start =
        index.saturating_sub(MAX_QUOTED_CHARS / 2).min(len.saturating_sub(MAX_QUOTED_CHARS));
    let shown: String = value.chars().skip(start).take(MAX_QUOTED_CHARS).collect();
    let ellipsis = |is_cut| if is_cut { "..." } else { "" };
    format!("{}{shown}{}", ellipsis(start > 0), ellipsis(start + MAX_QUOTED_CHARS < len))
}
