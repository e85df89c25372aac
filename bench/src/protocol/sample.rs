//! The control messages of a soak: what each host is asked to do, and what it reports of its links.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::ResourceUsage;
use crate::histogram::HistogramBins;

/// The most hosts in one soak.
pub const MAX_HOSTS: usize = 128;

/// The traffic that a soak sends on each link.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Traffic {
    /// The size of the largest message.
    pub size: u64,
    /// The most bytes a second, each way.
    pub bandwidth: Option<u64>,
    /// A wait for an echo that lasts this long counts as a stall.
    pub stall: Duration,
}

/// Asks a host for the samples of its links. Every request holds the soak's whole configuration, so
/// a host that has restarted can start its probes again.
#[derive(Clone, Serialize, Deserialize)]
pub struct SoakRequest {
    /// Tells this soak from others on the same server.
    pub id: u64,
    /// Increases each time that samples have arrived. A server that sees the same round again
    /// resends its last samples.
    pub round: u64,
    /// The host and port of each server to dial.
    pub peers: Vec<(String, u16)>,
    pub traffic: Traffic,
    pub reconnect_timeout: Duration,
    /// How long the soak has run so far.
    pub seconds: f64,
    /// Whether the probes should stop sending, and wait for the last echoes.
    pub is_ending: bool,
}

/// What a probe has seen on one link since the previous sample.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LinkSample {
    pub counts: SoakCounts,
    pub round_trips: HistogramBins,
    /// Each event's time in seconds since the soak began, its kind and its description.
    pub events: Vec<(f64, LinkEventKind, String)>,
    /// Why the link has no connection now, if it has none.
    pub outage: Option<String>,
    /// The resources that the dialled server uses.
    pub usage: ResourceUsage,
    /// Whether the probe has ended, so that this is its last sample.
    pub is_done: bool,
}

/// A soak's counters, for one link or summed over all. At the end of a soak, `sent` equals
/// `verified + wrong + unconfirmed`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct SoakCounts {
    /// Messages sent.
    pub sent: u64,
    /// Messages whose payload was right at the far end, and again when it came back.
    pub verified: u64,
    /// Messages that passed their CRCs but had the wrong payload, or came out of order.
    pub wrong: u64,
    /// Messages whose echo never came, for example because their connection ended.
    pub unconfirmed: u64,
    /// The payload bytes of the verified messages, one way.
    pub bytes: u64,
    /// Frames that failed their checks, at either end. The transport discarded all of them.
    pub crc_errors: u64,
    /// Connections that ended, for whatever cause.
    pub lost_connections: u64,
    /// Connections after the first.
    pub reconnects: u64,
    /// Waits for an echo that lasted at least [`Traffic::stall`].
    pub stalls: u64,
    /// Packets from the end that dialled. Only TCP counts packets.
    pub packets_out: PacketCounts,
    /// Packets to the end that dialled.
    pub packets_back: PacketCounts,
}

/// Counts of the TCP data segments in one direction, from which packet loss is estimated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PacketCounts {
    /// All segments sent.
    pub sent: u64,
    /// Retransmissions.
    pub resent: u64,
    /// Retransmissions of segments that had in fact arrived.
    pub spurious: u64,
}

/// What a soak's [`LinkEvent`](crate::soak::LinkEvent) reports about a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LinkEventKind {
    /// A message was wrong, or a frame failed its checks.
    Damage,
    /// A connection ended, or could not be made.
    Lost,
    /// Echoes stopped.
    Stall,
    /// A connection or its echoes came back.
    Recovery,
}

impl PacketCounts {
    /// The number of packets that did not arrive.
    pub fn lost(&self) -> u64 {
        self.resent.saturating_sub(self.spurious)
    }

    /// The share of packets that did not arrive.
    pub fn loss(&self) -> f64 {
        self.lost() as f64 / self.sent.max(1) as f64
    }

    /// Adds the growth of a connection's wrapping counters from `seen` to `now`, and updates
    /// `seen`.
    pub(crate) fn advance(&mut self, seen: &mut [u32; 3], now: [u32; 3]) {
        let [sent, resent, spurious] =
            [0, 1, 2].map(|index| now[index].wrapping_sub(seen[index]).into());
        self.add(Self { sent, resent, spurious });
        *seen = now;
    }

    fn add(&mut self, other: Self) {
        self.sent = self.sent.saturating_add(other.sent);
        self.resent = self.resent.saturating_add(other.resent);
        self.spurious = self.spurious.saturating_add(other.spurious);
    }
}

impl SoakCounts {
    /// The retransmissions in both directions, or `None` if no packets were counted.
    pub fn retransmissions(&self) -> Option<u64> {
        let (out, back) = (self.packets_out, self.packets_back);
        (out.sent > 0).then(|| out.resent.saturating_add(back.resent))
    }

    /// The share of packets lost in the worse direction.
    pub fn loss(&self) -> Option<f64> {
        self.retransmissions().map(|_| self.packets_out.loss().max(self.packets_back.loss()))
    }

    pub(crate) fn add(&mut self, other: &Self) {
        for (sum, other) in [
            (&mut self.sent, other.sent),
            (&mut self.verified, other.verified),
            (&mut self.wrong, other.wrong),
            (&mut self.unconfirmed, other.unconfirmed),
            (&mut self.bytes, other.bytes),
            (&mut self.crc_errors, other.crc_errors),
            (&mut self.lost_connections, other.lost_connections),
            (&mut self.reconnects, other.reconnects),
            (&mut self.stalls, other.stalls),
        ] {
            *sum = sum.saturating_add(other);
        }
        self.packets_out.add(other.packets_out);
        self.packets_back.add(other.packets_back);
    }
}
