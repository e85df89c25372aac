//! Chooses the RDMA port that carries each connection.

mod sysfs;
#[cfg(test)]
mod tests;

use std::fmt;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;

use sysfs::Interface;

use super::RdmaError;
use crate::RdmaDevice;
use crate::setting::RDMA_DEVICES;

/// The kind of network that an RDMA port is on. The numbers are those on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fabric {
    Iwarp = 1,
    Roce = 2,
    InfiniBand = 3,
}

/// An active port, with one of the addresses under which it can be reached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortAddress {
    pub device: String,
    pub port: u8,
    pub fabric: Fabric,
    /// The link's rate in Mb/s.
    pub megabits: u32,
    pub gid_index: u8,
    /// On RoCE and iWARP, this is the IP address.
    pub gid: Ipv6Addr,
    /// Selects the partition on InfiniBand.
    pub pkey_index: u16,
    pub default_traffic_class: u8,
    /// The IP address and the length of its network's prefix, if the port has one.
    pub subnet: Option<(IpAddr, u8)>,
}

/// The addresses of a host's active ports.
pub struct Ports(Vec<PortAddress>);

/// What a listener knows of the port that the dialler has chosen.
#[derive(Clone, Copy)]
pub struct PeerPort {
    pub fabric: Fabric,
    pub gid: Ipv6Addr,
    /// The port's place among those that the dialler could have chosen.
    pub rail: u8,
}

impl Ports {
    /// The ports of the devices for whose names `is_usable` holds.
    pub fn of_this_host(is_usable: impl Fn(&str) -> bool) -> Result<Self, RdmaError> {
        let listed =
            if_addrs::get_if_addrs().map_err(|cause| RdmaError::call("getifaddrs", &cause))?;
        // A link-local IPv6 address is of no use without its scope.
        let usable =
            listed.into_iter().filter(|listed| listed.ip().is_ipv4() || !listed.is_link_local());
        let interface = |listed: if_addrs::Interface| {
            let prefix_len = match &listed.addr {
                if_addrs::IfAddr::V4(address) => address.prefixlen,
                if_addrs::IfAddr::V6(address) => address.prefixlen,
            };
            Interface { ip: listed.ip(), name: listed.name, prefix_len }
        };
        let mut interfaces: Vec<_> = usable.map(interface).collect();
        interfaces.sort_by_key(|interface| interface.ip.is_ipv6());
        let mut addresses = sysfs::port_addresses(Path::new("/sys"), &interfaces);
        addresses.retain(|address| is_usable(&address.device));
        Ok(Self(addresses))
    }

    /// The IP address of the fastest port that has one, among `named` if there are any.
    pub fn default_ip(&self, named: &[RdmaDevice]) -> Option<IpAddr> {
        let allowed = self.0.iter().filter(|address| named.is_empty() || address.is_among(named));
        let with_ip = allowed.filter_map(|address| Some((address.megabits, address.ip()?)));
        with_ip.min_by_key(|&(megabits, ip)| (ip.is_ipv6(), u32::MAX - megabits)).map(|(_, ip)| ip)
    }

    /// The port for a dialler's connection number `turn`, and its rail. `own_ip` is this end's
    /// address on the TCP connection.
    pub fn for_dialler(
        &self,
        named: &[RdmaDevice],
        own_ip: IpAddr,
        turn: usize,
    ) -> Result<(&PortAddress, u8), RdmaError> {
        let rails = rails(self.0.iter(), named, own_ip);
        let rail = turn.checked_rem(rails.len()).ok_or_else(|| none_active(named))?;
        Ok((rails[rail], rail as u8))
    }

    /// The port with which a listener answers `peer`: one in the peer's subnet if there is any, and
    /// among several the one on the same rail.
    pub fn for_listener(
        &self,
        named: &[RdmaDevice],
        own_ip: IpAddr,
        peer: PeerPort,
    ) -> Result<&PortAddress, RdmaError> {
        let allowed =
            || self.0.iter().filter(|address| named.is_empty() || address.is_among(named));
        let Some(any) = allowed().next() else { return Err(none_active(named)) };
        let is_ipv4 = |gid: Ipv6Addr| gid.to_ipv4_mapped().is_some();
        let compatible = allowed().filter(|address| {
            address.fabric == peer.fabric && is_ipv4(address.gid) == is_ipv4(peer.gid)
        });
        let mut choices =
            rails(compatible.clone().filter(|address| address.is_near(peer.gid)), named, own_ip);
        if choices.is_empty() {
            choices = rails(compatible, named, own_ip);
        }
        // The right port, here or at the dialler, may be down only for a moment, so a link dials again.
        let rail = usize::from(peer.rail).checked_rem(choices.len()).ok_or_else(|| {
            RdmaError::Io(ErrorKind::NetworkUnreachable, format!(
                "the dialler is on {} (GID {}), and no port here can reach that: the first is {any} on {}; \
                 name ports of one fabric in {RDMA_DEVICES}",
                peer.fabric, peer.gid, any.fabric
            ))
        })?;
        Ok(choices[rail])
    }

    /// A port that is faster than `chosen`, if there is one.
    pub fn faster_than(&self, chosen: &PortAddress) -> Option<&PortAddress> {
        let faster = self.0.iter().filter(|address| address.megabits > chosen.megabits);
        faster.min_by_key(|address| u32::MAX - address.megabits)
    }
}

/// One address for each port that connections may be spread over: the `named` ports; or else the
/// port that has `own_ip`; or else the best ports.
fn rails<'a>(
    addresses: impl Iterator<Item = &'a PortAddress>,
    named: &[RdmaDevice],
    own_ip: IpAddr,
) -> Vec<&'a PortAddress> {
    let has_own_ip = |address: &PortAddress| address.ip() == Some(own_ip.to_canonical());
    let allowed: Vec<_> =
        addresses.filter(|address| named.is_empty() || address.is_among(named)).collect();
    let by_port = allowed
        .chunk_by(|first, second| (&first.device, first.port) == (&second.device, second.port));
    let mut rails: Vec<_> = by_port
        .map(|port| *port.iter().find(|address| has_own_ip(address)).unwrap_or(&port[0]))
        .collect();
    if named.is_empty() {
        // A RoCE port that nobody has given an address is seldom cabled to the other hosts.
        let merit = |address: &PortAddress| {
            let is_configured = address.fabric == Fabric::InfiniBand || address.subnet.is_some();
            (has_own_ip(address), is_configured, address.megabits, address.fabric)
        };
        let best = rails.iter().map(|address| merit(address)).max();
        rails.retain(|address| Some(merit(address)) == best);
    } else {
        rails.sort_by_key(|address| named.iter().position(|device| address.is(device)));
    }
    rails
}

/// A port may be down only for a moment, so this error lets a link dial again.
fn none_active(named: &[RdmaDevice]) -> RdmaError {
    let among = if named.is_empty() { String::new() } else { format!(" among {RDMA_DEVICES}") };
    let text = format!(
        "no RDMA port{among} is active; see `rdma link`, and check the cable and the subnet manager"
    );
    RdmaError::Io(ErrorKind::NetworkDown, text)
}

/// The names of the RDMA devices that the kernel knows, whether or not this process may use them.
pub fn device_names() -> Vec<String> {
    sysfs::names_in(Path::new("/sys/class/infiniband"))
}

/// Fails if a device lacks the port or the GID that `named` gives it.
pub fn check_parts(named: &[RdmaDevice]) -> Result<(), RdmaError> {
    match named.iter().find_map(|device| sysfs::missing_part(Path::new("/sys"), device)) {
        Some(problem) => {
            Err(RdmaError::Unavailable(format!("cannot use {RDMA_DEVICES}: {problem}")))
        }
        None => Ok(()),
    }
}

impl PortAddress {
    fn ip(&self) -> Option<IpAddr> {
        self.subnet.map(|(ip, _)| ip)
    }

    fn is(&self, device: &RdmaDevice) -> bool {
        self.device == device.name
            && device.port.is_none_or(|port| port == self.port)
            && device.gid_index.is_none_or(|index| index == self.gid_index)
    }

    fn is_among(&self, named: &[RdmaDevice]) -> bool {
        named.iter().any(|device| self.is(device))
    }

    /// Whether `gid` is in this port's subnet.
    fn is_near(&self, gid: Ipv6Addr) -> bool {
        let prefix_len = match (self.fabric, self.subnet) {
            (Fabric::InfiniBand, _) | (_, None) => 64,
            (_, Some((IpAddr::V4(_), len))) => 96 + u32::from(len),
            (_, Some((IpAddr::V6(_), len))) => u32::from(len),
        };
        (self.gid.to_bits() ^ gid.to_bits()).leading_zeros() >= prefix_len
    }
}

/// Names the device, port and GID, which are what to check when no data passes.
impl fmt::Display for PortAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, port, gid_index, gid, .. } = self;
        match self.fabric {
            Fabric::Iwarp => write!(f, "{device} port {port} ({})", gid.to_canonical()),
            _ => write!(f, "{device} port {port} (GID {gid_index}, {gid})"),
        }
    }
}

impl fmt::Display for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Iwarp => "iWARP",
            Self::Roce => "RoCE",
            Self::InfiniBand => "InfiniBand",
        })
    }
}
