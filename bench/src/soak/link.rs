//! Judges one link by its counts.

use serde::{Deserialize, Serialize};

use crate::protocol::Counts;
use outrigger_text::units::{self, plural};

/// Fewer lost packets than this prove nothing.
const LEAST_LOST: u64 = 10;
/// A link is slow if the median link carried this many times as much, over at least `SETTLED` seconds.
const SLOW: u64 = 5;
const SETTLED: f64 = 5.0;

/// How a link fared, or all of them. A later one is worse.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    /// Nothing went wrong.
    #[default]
    Clean,
    /// Everything arrived, but with lost packets, with stalls, or slowly.
    Degraded,
    /// The host that was to dial it did not report.
    Untested,
    /// There was damage, a lost connection, or none at all.
    Failed,
}

/// One link over the whole soak.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the rate is one way, and the times are round trips under load")]
pub struct LinkResult {
    /// The host that dialled.
    pub from: String,
    pub to: String,
    pub health: Health,
    /// What was wrong, in words.
    pub symptoms: Vec<String>,
    pub bytes_per_second: f64,
    pub p50_us: f64,
    pub p99_us: f64,
    pub max_us: f64,
    #[serde(flatten)]
    pub counts: Counts,
}

/// What links are measured against.
pub struct Yardstick {
    pub max_loss: f64,
    pub seconds: f64,
    pub median_bytes: u64,
}

impl Health {
    /// As in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Clean => "clean",
            Self::Degraded => "degraded",
            Self::Untested => "untested",
            Self::Failed => "failed",
        }
    }
}

impl Yardstick {
    /// The link's health, and its symptoms.
    pub fn judge(
        &self,
        counts: &Counts,
        [from, to]: [&str; 2],
        outage: Option<&str>,
        unheard: Option<&str>,
    ) -> (Health, Vec<String>) {
        let mut found = Vec::new();
        for (count, noun) in [
            (counts.wrong, "wrong message"),
            (counts.crc_errors, "CRC error"),
            (counts.lost_connections, "lost connection"),
        ] {
            found.extend((count > 0).then(|| (Health::Failed, plural(count, noun))));
        }
        match (unheard, outage) {
            (Some(cause), _) => {
                found.push((Health::Untested, format!("no report from {from}: {cause}")))
            }
            (_, Some(cause)) => found.push((Health::Failed, format!("not connected: {cause}"))),
            _ if counts.unconfirmed > 0 && counts.lost_connections == 0 => {
                found.push((
                    Health::Failed,
                    format!("no echo of {}", plural(counts.unconfirmed, "message")),
                ));
            }
            _ => {}
        }
        for (packets, target) in [(counts.packets_out, to), (counts.packets_back, from)] {
            if packets.lost() >= LEAST_LOST && packets.loss() > self.max_loss {
                let loss = units::percent(packets.loss());
                found.push((Health::Degraded, format!("{loss} of packets to {target} lost")));
            }
        }
        found.extend(
            (counts.stalls > 0).then(|| (Health::Degraded, plural(counts.stalls, "stall"))),
        );
        if found.is_empty() && self.seconds >= SETTLED && counts.bytes < self.median_bytes / SLOW {
            let share = units::percent(counts.bytes as f64 / self.median_bytes as f64);
            found.push((Health::Degraded, format!("only {share} of the median link's rate")));
        }
        let worst = found.iter().map(|(health, _)| *health).max().unwrap_or_default();
        (worst, found.into_iter().map(|(_, text)| text).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Packets;

    #[test]
    fn loss_counts_only_above_the_limit_and_without_needless_repeats() {
        let yardstick = Yardstick { max_loss: 0.001, seconds: 10.0, median_bytes: 1000 };
        let judge = |bytes, sent, resent, spurious| {
            let counts = Counts {
                bytes,
                packets_back: Packets { sent, resent, spurious },
                ..Counts::default()
            };
            let (health, words) = yardstick.judge(&counts, ["a", "b"], None, None);
            (health, words.join(", "))
        };
        for clean in [judge(200, 100_000, 100, 0), judge(200, 1000, 50, 45), judge(200, 100, 9, 0)]
        {
            assert_eq!(clean, (Health::Clean, String::new()));
        }
        assert_eq!(
            judge(200, 1000, 25, 5),
            (Health::Degraded, "2.00% of packets to a lost".into())
        );
        assert_eq!(
            judge(100, 0, 0, 0),
            (Health::Degraded, "only 10.0% of the median link's rate".into())
        );
    }
}
