//! What to measure, and for how long.

use std::time::Duration;

const LONGEST_WARM_UP: Duration = Duration::from_secs(1);

/// The settings of one measurement. Start from [`Plan::new`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The bytes in each message's body.
    pub size: u64,
    /// How long to run uncounted, while buffers are mapped and the congestion window opens.
    pub warm_up: Duration,
    /// How long to measure. The last message is always finished.
    pub duration: Duration,
}

impl Plan {
    /// Warms up for a fifth of `duration`, or a second at most.
    pub fn new(size: u64, duration: Duration) -> Self {
        Self { size, warm_up: (duration / 5).min(LONGEST_WARM_UP), duration }
    }
}
