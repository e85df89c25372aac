//! Judges the health of one link by its counts.

use serde::{Deserialize, Serialize};

use crate::protocol::SoakCounts;
use outrigger_text::units::{self, plural};

/// Fewer lost packets than this do not make a link degraded, whatever their share.
const MIN_LOST_PACKETS: u64 = 10;
/// A link counts as slow if the median link carried this many times as many bytes.
const SLOW_FACTOR: u64 = 5;
/// The seconds that a soak must have run before any link counts as slow.
const MIN_SECONDS_FOR_SLOW: f64 = 5.0;

/// A soak's verdict on one link, or on all links. The variants are ordered from best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    /// Nothing went wrong.
    #[default]
    Clean,
    /// Everything arrived, but with lost packets, with stalls, or slowly.
    Degraded,
    /// The host that was to dial the link did not report.
    Untested,
    /// Data was damaged, a connection was lost, or no connection was made.
    Failed,
}

/// The health, rate, round-trip times and counts of one link over a whole soak.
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
    pub counts: SoakCounts,
}

/// The limits against which a link's counts are judged.
pub struct HealthCriteria {
    /// The largest share of lost packets that is still clean.
    pub max_loss: f64,
    /// How long the soak has run.
    pub seconds: f64,
    /// The bytes that the median link has carried.
    pub median_bytes: u64,
}

impl Health {
    /// The name that JSON uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::Clean => "clean",
            Self::Degraded => "degraded",
            Self::Untested => "untested",
            Self::Failed => "failed",
        }
    }
}

impl HealthCriteria {
    /// Returns the link's health and its symptoms. `outage` is why the link has no connection, and
    /// `untested` is why the dialling host's samples are missing.
    pub fn judge(
        &self,
        counts: &SoakCounts,
        [from, to]: [&str; 2],
        outage: Option<&str>,
        untested: Option<&str>,
    ) -> (Health, Vec<String>) {
        let mut symptoms = Vec::new();
        for (count, noun) in [
            (counts.wrong, "wrong message"),
            (counts.crc_errors, "CRC error"),
            (counts.lost_connections, "lost connection"),
        ] {
            if count > 0 {
                symptoms.push((Health::Failed, plural(count, noun)));
            }
        }
        if let Some(cause) = untested {
            symptoms.push((Health::Untested, format!("no report from {from}: {cause}")));
        } else if let Some(cause) = outage {
            symptoms.push((Health::Failed, format!("not connected: {cause}")));
        } else if counts.unconfirmed > 0 && counts.lost_connections == 0 {
            let messages = plural(counts.unconfirmed, "message");
            symptoms.push((Health::Failed, format!("no echo of {messages}")));
        }
        for (packets, target) in [(counts.packets_out, to), (counts.packets_back, from)] {
            if packets.lost() >= MIN_LOST_PACKETS && packets.loss() > self.max_loss {
                let loss = units::percent(packets.loss());
                symptoms.push((Health::Degraded, format!("{loss} of packets to {target} lost")));
            }
        }
        if counts.stalls > 0 {
            symptoms.push((Health::Degraded, plural(counts.stalls, "stall")));
        }
        if symptoms.is_empty()
            && self.seconds >= MIN_SECONDS_FOR_SLOW
            && counts.bytes < self.median_bytes / SLOW_FACTOR
        {
            let share = units::percent(counts.bytes as f64 / self.median_bytes as f64);
            symptoms.push((Health::Degraded, format!("only {share} of the median link's rate")));
        }
        let worst = symptoms.iter().map(|(health, _)| *health).max().unwrap_or_default();
        (worst, symptoms.into_iter().map(|(_, text)| text).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::PacketCounts;

    #[test]
    fn loss_counts_only_above_the_limit_and_without_needless_repeats() {
        let criteria = HealthCriteria { max_loss: 0.001, seconds: 10.0, median_bytes: 1000 };
        let judge = |bytes, sent, resent, spurious| {
            let counts = SoakCounts {
                bytes,
                packets_back: PacketCounts { sent, resent, spurious },
                ..SoakCounts::default()
            };
            let (health, words) = criteria.judge(&counts, ["a", "b"], None, None);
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
