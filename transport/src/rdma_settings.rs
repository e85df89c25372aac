//! How the RDMA back end uses a host's cards.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::Error;

/// The RDMA part of [`TransportSettings`](crate::TransportSettings). Other back ends ignore it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RdmaSettings {
    /// The ports over which connections are spread, round-robin. With none, a connection takes the port
    /// that has its IP address, or else the fastest ports.
    pub devices: Vec<RdmaDevice>,
    /// The traffic class of RoCE and iWARP packets: the DSCP times four, plus the ECN bits. By
    /// default it is the port's `default_roce_tos`, or 0.
    pub traffic_class: Option<u8>,
    /// InfiniBand's service level, up to [`MAX_SERVICE_LEVEL`](Self::MAX_SERVICE_LEVEL).
    pub service_level: u8,
    /// A card waits 4.096 µs times two to this power for an acknowledgement, and tries seven times.
    /// With the default of 17 it gives a dead path up after four seconds, and not a congested one.
    pub ack_timeout: u8,
    /// Whether PCIe may reorder a card's accesses to large buffers, which some hosts need to reach
    /// 200 Gb/s. That is safe, since data is used only after its completion. On by default.
    pub relaxed_ordering: bool,
}

impl RdmaSettings {
    /// The greatest `service_level`.
    pub const MAX_SERVICE_LEVEL: u8 = 15;
    /// The values that `ack_timeout` may have. Zero would mean to wait for ever.
    pub const ACK_TIMEOUTS: RangeInclusive<u8> = 1..=31;
}

impl Default for RdmaSettings {
    fn default() -> Self {
        Self {
            devices: Vec::new(),
            traffic_class: None,
            service_level: 0,
            ack_timeout: 17,
            relaxed_ordering: true,
        }
    }
}

/// An RDMA device, and perhaps one of its ports and one of that port's GIDs. It parses from and
/// prints as `NAME[:PORT[:GID_INDEX]]`, such as `mlx5_0` or `mlx5_0:1:3`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RdmaDevice {
    pub(crate) name: String,
    pub(crate) port: Option<u8>,
    pub(crate) gid_index: Option<u8>,
}

impl FromStr for RdmaDevice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = || {
            Error::Unavailable(
                "write NAME[:PORT[:GID_INDEX]], with a name that `rdma link` lists".into(),
            )
        };
        // `rdma link` itself puts a slash before the port.
        let mut parts = text.trim().split([':', '/']);
        let name = parts.next().filter(|name| !name.is_empty()).ok_or_else(invalid)?.to_owned();
        let mut number = || parts.next().map(str::parse).transpose().map_err(|_| invalid());
        let (port, gid_index) = (number()?, number()?);
        if parts.next().is_some() { Err(invalid()) } else { Ok(Self { name, port, gid_index }) }
    }
}

impl fmt::Display for RdmaDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        [self.port, self.gid_index].iter().flatten().try_for_each(|number| write!(f, ":{number}"))
    }
}

#[cfg(test)]
#[test]
fn a_device_parses_with_or_without_its_port_and_gid() {
    let printed = |text: &str| text.parse::<RdmaDevice>().ok().map(|device| device.to_string());
    for (text, expected) in
        [("mlx5_0", "mlx5_0"), (" rxe0/1", "rxe0:1"), ("mlx5_0:2:3", "mlx5_0:2:3")]
    {
        assert_eq!(printed(text).as_deref(), Some(expected));
    }
    assert_eq!(["", ":1", "a:", "a:x", "a:1:256", "a:1:2:3"].map(printed), [const { None }; 6]);
}
