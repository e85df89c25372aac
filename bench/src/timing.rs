//! How long to measure.

use std::time::Duration;

const MAX_WARM_UP: Duration = Duration::from_secs(1);

/// How long one measurement warms up and runs. Start from [`Timing::new`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Timing {
    /// How long to run uncounted, while buffers are mapped and the congestion window opens.
    pub warm_up: Duration,
    /// How long to measure. The last message or step is always finished.
    pub duration: Duration,
}

impl Timing {
    /// Warms up for a fifth of `duration`, or a second at most.
    pub fn new(duration: Duration) -> Self {
        Self { warm_up: (duration / 5).min(MAX_WARM_UP), duration }
    }
}
