//! The kinds of step, and the contents that a step can write. Clients and shards share both.

use crate::wire;

/// What a step does. All ranks must give the same kind for each step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum StepKind {
    /// Runs the optimizers, if any rank has samples. No other kind has gradients or samples.
    #[default]
    Update,
    /// Only writes values, as when a model is imported.
    Load,
    /// Makes a checkpoint whatever the period. The job goes on.
    Save,
    /// Makes a checkpoint and ends the job. It has no writes.
    /// [`Client::finish`](crate::Client::finish) takes this step.
    Last,
}

/// Which of a table's values are read or written.
///
/// A *stamp* is a `u64` in the bits of two `f32` values. It is the number of updates that have
/// passed without the key, times 2¹⁶, plus the key's occurrence count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Content {
    /// The weights alone.
    #[default]
    Weights,
    /// A dense table's first array of optimizer state, such as Adam's `m`.
    FirstState,
    /// A dense table's second array of optimizer state, such as Adam's `v`.
    SecondState,
    /// For each row of a sparse table: its stamp, its weights, and its optimizer state.
    WholeRows,
    /// For each key that a sparse table has yet to admit: its stamp.
    Counters,
}

impl StepKind {
    /// Whether a step of this kind makes a checkpoint whatever the period.
    pub(crate) fn always_makes_checkpoint(self) -> bool {
        matches!(self, Self::Save | Self::Last)
    }

    /// Whether a step of this kind from version `step` makes a checkpoint, unless that is skipped.
    pub(crate) fn may_make_checkpoint(self, step: u64, period: u64) -> bool {
        self.always_makes_checkpoint() || (step + 1).is_multiple_of(period)
    }

    /// The kind's name, to follow "this step is" in a message.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Update => "an update",
            Self::Load => "a load",
            Self::Save => "a save",
            Self::Last => "the last",
        }
    }

    pub(crate) fn to_wire(self) -> i32 {
        i32::from(match self {
            Self::Update => wire::StepKind::Update,
            Self::Load => wire::StepKind::Load,
            Self::Save => wire::StepKind::Save,
            Self::Last => wire::StepKind::Last,
        })
    }

    pub(crate) fn from_wire(number: i32) -> Option<Self> {
        Some(match wire::StepKind::try_from(number).ok()? {
            wire::StepKind::Update => Self::Update,
            wire::StepKind::Load => Self::Load,
            wire::StepKind::Save => Self::Save,
            wire::StepKind::Last => Self::Last,
        })
    }
}

impl Content {
    /// The planes of a dense table: its weights, and then each array of optimizer state.
    pub(crate) const PLANES: [Self; 3] = [Self::Weights, Self::FirstState, Self::SecondState];

    /// The index of this content in `PLANES`.
    pub(crate) fn plane(self) -> Option<usize> {
        Self::PLANES.iter().position(|&plane| plane == self)
    }

    pub(crate) fn to_wire(self) -> i32 {
        i32::from(match self {
            Self::Weights => wire::Content::Weights,
            Self::FirstState => wire::Content::FirstState,
            Self::SecondState => wire::Content::SecondState,
            Self::WholeRows => wire::Content::WholeRows,
            Self::Counters => wire::Content::Counters,
        })
    }

    pub(crate) fn from_wire(number: i32) -> Option<Self> {
        Some(match wire::Content::try_from(number).ok()? {
            wire::Content::Weights => Self::Weights,
            wire::Content::FirstState => Self::FirstState,
            wire::Content::SecondState => Self::SecondState,
            wire::Content::WholeRows => Self::WholeRows,
            wire::Content::Counters => Self::Counters,
        })
    }
}
