//! What a shard counts and times for its status. No metric affects the job.

use std::net::IpAddr;
use std::time::{Duration, Instant};

/// An average is the plain mean of up to this many steps. After that it is a moving average, in
/// which each new step has a share of one over this number.
const RECENT_STEPS: u32 = 32;

/// A shard's counters and recent timings since its process started.
#[derive(Default)]
pub struct ShardMetrics {
    pub steps: u64,
    /// The total time from each step's first push until the step began to be applied.
    pub time_waiting: Duration,
    pub received_bytes: u64,
    pub sent_bytes: u64,
    pub checkpoints_written: u64,
    /// How long the latest checkpoint took to write.
    pub checkpoint_time: Duration,
    pub rollbacks: u64,
    pub reconnects: u64,
    pub damaged_frames: u64,
    pub refused_connections: u64,
    /// The average time from one step to the next.
    pub step_seconds: f64,
    pub ranks: Vec<RankMetrics>,
    /// The number of steps in the averages, up to `RECENT_STEPS`.
    averaged_steps: u32,
    /// When the last step began to be applied. It is `None` after a rank has joined, since a step
    /// that waited for that rank would distort the averages.
    last_step: Option<Instant>,
    /// When the checkpoint that is being written was begun.
    write_start: Option<Instant>,
}

/// Where one rank connects from, and how late its pushes arrive.
#[derive(Clone, Default)]
pub struct RankMetrics {
    pub host: Option<IpAddr>,
    /// The average time from a step's first push to this rank's push.
    pub seconds_late: f64,
    /// The share of recent steps in which this rank pushed last.
    pub last_share: f64,
    /// When the rank's latest push was complete.
    pushed_at: Option<Instant>,
}

impl ShardMetrics {
    pub fn note_join(&mut self, rank: u32, host: Option<IpAddr>, is_reconnection: bool) {
        self.ranks[rank as usize].host = host;
        self.reconnects += u64::from(is_reconnection);
        self.last_step = None;
    }

    pub fn note_push(&mut self, rank: u32, now: Instant) {
        self.ranks[rank as usize].pushed_at = Some(now);
    }

    /// Updates the averages. Call it when every rank has pushed and the step begins.
    pub fn begin_step(&mut self, now: Instant) {
        let times = || self.ranks.iter().filter_map(|rank| rank.pushed_at);
        let (first, last) = (times().min().unwrap_or(now), times().max().unwrap_or(now));
        self.steps += 1;
        self.time_waiting += now - first;
        let Some(previous_step) = self.last_step.replace(now) else { return };
        self.averaged_steps = RECENT_STEPS.min(self.averaged_steps + 1);
        let share = 1.0 / f64::from(self.averaged_steps);
        let blend = |average: &mut f64, value: f64| {
            *average += share * (value - *average);
            // Flush to zero: arithmetic on subnormal floats is slow.
            if *average < 1e-12 {
                *average = 0.0;
            }
        };
        blend(&mut self.step_seconds, (now - previous_step).as_secs_f64());
        for rank in &mut self.ranks {
            let pushed_at = rank.pushed_at.unwrap_or(first);
            blend(&mut rank.seconds_late, (pushed_at - first).as_secs_f64());
            blend(&mut rank.last_share, f64::from(pushed_at == last && last > first));
        }
    }

    pub fn begin_write(&mut self, now: Instant) {
        self.write_start = Some(now);
    }

    pub fn end_write(&mut self, now: Instant) {
        self.checkpoints_written += 1;
        self.checkpoint_time = now - self.write_start.take().expect("a write has begun");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lateness_is_the_mean_of_the_usual_steps_and_forgets_old_ones() {
        let mut metrics =
            ShardMetrics { ranks: vec![RankMetrics::default(); 2], ..ShardMetrics::default() };
        let mut now = Instant::now();
        let mut step = |metrics: &mut ShardMetrics, late_rank: u32, seconds: u64| {
            metrics.note_push(1 - late_rank, now);
            now += Duration::from_secs(seconds);
            metrics.note_push(late_rank, now);
            metrics.begin_step(now);
        };
        let late = |metrics: &ShardMetrics| [0, 1].map(|rank| metrics.ranks[rank].seconds_late);
        for (late_rank, seconds) in [(0, 500), (1, 2), (1, 6)] {
            step(&mut metrics, late_rank, seconds);
        }
        metrics.note_join(0, None, true);
        step(&mut metrics, 0, 500);
        assert_eq!((late(&metrics), metrics.step_seconds), ([0.0, 4.0], 4.0));
        assert_eq!([metrics.ranks[0].last_share, metrics.ranks[1].last_share], [0.0, 1.0]);
        assert_eq!(metrics.time_waiting, Duration::from_secs(1008));

        for _ in 0..200 {
            step(&mut metrics, 0, 1);
        }
        assert!(late(&metrics)[0] > 0.99 && late(&metrics)[1] < 0.01, "{:?}", late(&metrics));
    }
}
