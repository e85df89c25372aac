//! What a soak's probe of a link is told, and what it reports.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Usage;
use crate::times::Bins;

/// The most hosts in one soak.
pub const MAX_HOSTS: usize = 128;

/// What is sent on each link.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Traffic {
    /// The largest message.
    pub size: u64,
    /// The most bytes a second, each way.
    pub bandwidth: Option<u64>,
    /// A wait for an echo counts as a stall from here on.
    pub stall: Duration,
}

/// Asks a host for the samples of its links. It says all that a host needs to start them.
#[derive(Clone, Serialize, Deserialize)]
pub struct Order {
    /// Names the soak.
    pub id: u64,
    /// Rises once the last samples have arrived.
    pub round: u64,
    /// Hosts and ports.
    pub peers: Vec<(String, u16)>,
    pub traffic: Traffic,
    pub reconnect_timeout: Duration,
    /// How long the soak has run.
    pub seconds: f64,
    /// Send no more, and wait for the last echoes.
    pub is_ending: bool,
}

/// One link since its last sample.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Sample {
    pub counts: Counts,
    pub round_trips: Bins,
    pub events: Vec<(f64, EventKind, String)>,
    /// Why there is no connection now.
    pub outage: Option<String>,
    pub usage: Usage,
    pub is_done: bool,
}

/// What happened on one link or on all. In the end, `sent` is `verified + wrong + unconfirmed`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Counts {
    /// Messages.
    pub sent: u64,
    /// Those whose content was right at the far end, and again when it came back.
    pub verified: u64,
    /// Those that passed their CRCs with the wrong content, or out of order.
    pub wrong: u64,
    /// Those whose echo never came, as when their connection ended.
    pub unconfirmed: u64,
    /// In the verified messages, one way.
    pub bytes: u64,
    /// Frames that failed their checks, at either end. None was used.
    pub crc_errors: u64,
    /// Connections that ended, for whatever cause.
    pub lost_connections: u64,
    /// Connections after the first.
    pub reconnects: u64,
    /// Waits for an echo that were too long.
    pub stalls: u64,
    /// From the end that dialled. Only TCP counts packets.
    pub packets_out: Packets,
    /// To that end.
    pub packets_back: Packets,
}

/// TCP segments with data, one way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Packets {
    /// All of them.
    pub sent: u64,
    /// Retransmissions.
    pub resent: u64,
    /// Retransmissions of what had arrived after all.
    pub spurious: u64,
}

/// A kind of [`Event`](crate::soak::Event).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EventKind {
    /// A message was wrong, or a frame failed its checks.
    Damage,
    /// A connection ended, or could not be made.
    Lost,
    /// Echoes stopped.
    Stall,
    /// A connection or its echoes came back.
    Recovery,
}

impl Packets {
    /// Those that did not arrive.
    pub fn lost(&self) -> u64 {
        self.resent.saturating_sub(self.spurious)
    }

    /// The share that did not arrive.
    pub fn loss(&self) -> f64 {
        self.lost() as f64 / self.sent.max(1) as f64
    }

    /// Adds the growth of a connection's counters, which wrap.
    pub(crate) fn advance(&mut self, seen: &mut [u32; 3], now: [u32; 3]) {
        let [sent, resent, spurious] =
            [0, 1, 2].map(|index| now[index].wrapping_sub(seen[index]).into());
        self.add(Self { sent, resent, spurious });
        *seen = now;
    }

    fn add(&mut self, more: Self) {
        self.sent = self.sent.saturating_add(more.sent);
        self.resent = self.resent.saturating_add(more.resent);
        self.spurious = self.spurious.saturating_add(more.spurious);
    }
}

impl Counts {
    /// Both ways, or `None` if no packets were counted.
    pub fn retransmissions(&self) -> Option<u64> {
        let (out, back) = (self.packets_out, self.packets_back);
        (out.sent > 0).then(|| out.resent.saturating_add(back.resent))
    }

    /// The share of packets lost in the worse direction.
    pub fn loss(&self) -> Option<f64> {
        self.retransmissions().map(|_| self.packets_out.loss().max(self.packets_back.loss()))
    }

    pub(crate) fn add(&mut self, more: &Self) {
        for (sum, more) in [
            (&mut self.sent, more.sent),
            (&mut self.verified, more.verified),
            (&mut self.wrong, more.wrong),
            (&mut self.unconfirmed, more.unconfirmed),
            (&mut self.bytes, more.bytes),
            (&mut self.crc_errors, more.crc_errors),
            (&mut self.lost_connections, more.lost_connections),
            (&mut self.reconnects, more.reconnects),
            (&mut self.stalls, more.stalls),
        ] {
            *sum = sum.saturating_add(more);
        }
        self.packets_out.add(more.packets_out);
        self.packets_back.add(more.packets_back);
    }
}
