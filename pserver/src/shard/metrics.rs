//! What a shard counts and times for those who watch it. None of it reaches the job.

use std::net::IpAddr;
use std::time::{Duration, Instant};

/// An average is the mean of its first so many steps. From then on each new one has this share.
const RECENT_STEPS: u32 = 32;

#[derive(Default)]
pub struct ShardMetrics {
    pub steps: u64,
    /// From each step's first push until it is applied.
    pub time_waiting: Duration,
    pub received_bytes: u64,
    pub sent_bytes: u64,
    pub checkpoints_written: u64,
    pub checkpoint_time: Duration,
    pub rollbacks: u64,
    pub reconnects: u64,
    pub damaged_frames: u64,
    pub refused_connections: u64,
    pub step_seconds: f64,
    pub ranks: Vec<RankMetrics>,
    /// The steps in the averages.
    averaged: u32,
    /// When the last step began to be applied. `None` after a rank has come, since the step that
    /// waited for it says nothing of the usual pace.
    last_step: Option<Instant>,
    writing_since: Option<Instant>,
}

#[derive(Clone, Default)]
pub struct RankMetrics {
    pub host: Option<IpAddr>,
    pub seconds_late: f64,
    pub last_share: f64,
    pushed_at: Option<Instant>,
}

impl ShardMetrics {
    pub fn rank_came(&mut self, rank: u32, host: Option<IpAddr>, was_here_before: bool) {
        self.ranks[rank as usize].host = host;
        self.reconnects += u64::from(was_here_before);
        self.last_step = None;
    }

    pub fn pushed(&mut self, rank: u32, now: Instant) {
        self.ranks[rank as usize].pushed_at = Some(now);
    }

    /// Every rank has pushed.
    pub fn begin_step(&mut self, now: Instant) {
        let times = || self.ranks.iter().filter_map(|rank| rank.pushed_at);
        let (first, last) = (times().min().unwrap_or(now), times().max().unwrap_or(now));
        self.steps += 1;
        self.time_waiting += now - first;
        let Some(before) = self.last_step.replace(now) else { return };
        self.averaged = RECENT_STEPS.min(self.averaged + 1);
        let share = 1.0 / f64::from(self.averaged);
        let blend = |average: &mut f64, value: f64| {
            *average += share * (value - *average);
            // Or it would decay into the numbers that processors are slow at.
            *average = if *average < 1e-12 { 0.0 } else { *average };
        };
        blend(&mut self.step_seconds, (now - before).as_secs_f64());
        for rank in &mut self.ranks {
            let pushed_at = rank.pushed_at.unwrap_or(first);
            blend(&mut rank.seconds_late, (pushed_at - first).as_secs_f64());
            blend(&mut rank.last_share, f64::from(pushed_at == last && last > first));
        }
    }

    pub fn begin_write(&mut self, now: Instant) {
        self.writing_since = Some(now);
    }

    pub fn end_write(&mut self, now: Instant) {
        self.checkpoints_written += 1;
        self.checkpoint_time = now - self.writing_since.take().unwrap_or(now);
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
            metrics.pushed(1 - late_rank, now);
            now += Duration::from_secs(seconds);
            metrics.pushed(late_rank, now);
            metrics.begin_step(now);
        };
        let late = |metrics: &ShardMetrics| [0, 1].map(|rank| metrics.ranks[rank].seconds_late);
        for (late_rank, seconds) in [(0, 500), (1, 2), (1, 6)] {
            step(&mut metrics, late_rank, seconds);
        }
        metrics.rank_came(0, None, true);
        step(&mut metrics, 0, 500);
        assert_eq!((late(&metrics), metrics.step_seconds), ([0.0, 4.0], 4.0));
        assert_eq!([metrics.ranks[0].last_share, metrics.ranks[1].last_share], [0.0, 1.0]);
        assert_eq!(metrics.time_waiting, Duration::from_secs(1008));

        (0..200).for_each(|_| step(&mut metrics, 0, 1));
        assert!(late(&metrics)[0] > 0.99 && late(&metrics)[1] < 0.01, "{:?}", late(&metrics));
    }
}
