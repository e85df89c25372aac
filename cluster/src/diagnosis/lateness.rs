//! Which ranks are slow: how late their pushes come, over recent steps and all shards.

use std::time::Duration;

use super::shard::{ShardView, answered};

/// How late one rank's pushes arrive, on average.
pub struct Lateness {
    pub rank: usize,
    /// The time from a step's first push, by any rank, to this rank's push.
    pub seconds: f64,
    /// `seconds` minus the median of the other ranks. Negative for a fast rank.
    pub seconds_behind_others: f64,
    /// The fraction of steps in which this rank pushed last.
    pub last_share: f64,
}

/// All ranks, the slowest first. Empty until there are two ranks and a step to judge by.
pub fn ranking(shards: &[ShardView]) -> Vec<Lateness> {
    let timed = answered(shards)
        .map(|(_, status)| status)
        .filter(|status| status.step_time > Duration::ZERO);
    let ranks = timed.clone().map(|status| status.ranks.len()).max().unwrap_or(0);
    if ranks < 2 {
        return Vec::new();
    }
    let average = |rank: usize| {
        let views = timed.clone().filter_map(|status| status.ranks.get(rank));
        let count = views.clone().count() as f64;
        Lateness {
            rank,
            seconds: views.clone().map(|view| view.lateness.as_secs_f64()).sum::<f64>() / count,
            seconds_behind_others: 0.0,
            last_share: views.map(|view| view.last_share).sum::<f64>() / count,
        }
    };
    let mut ranking: Vec<_> = (0..ranks).map(average).collect();
    ranking.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    let sorted: Vec<_> = ranking.iter().map(|rank| rank.seconds).collect();
    for (position, rank) in ranking.iter_mut().enumerate() {
        // Indexes `sorted` as if this rank were not in it.
        let other = |index: usize| if index < position { sorted[index] } else { sorted[index + 1] };
        let median = (other((ranks - 2) / 2) + other((ranks - 1) / 2)) / 2.0;
        rank.seconds_behind_others = rank.seconds - median;
    }
    ranking
}

/// The time from one step to the next, as the median over the shards that have measured it.
pub fn step_time(shards: &[ShardView]) -> Option<Duration> {
    let times = answered(shards).map(|(_, status)| status.step_time).filter(|time| !time.is_zero());
    let mut times: Vec<_> = times.collect();
    times.sort();
    times.get(times.len() / 2).copied()
}
