//! Lists a host's active RDMA ports, as the kernel describes them in sysfs.

use std::fs;
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;

use super::{Fabric, PortAddress};
use crate::RdmaDevice;

/// Where an administrator sets the traffic class of all RoCE connections, below `/sys`.
const DEFAULT_CLASSES: &str = "kernel/config/rdma_cm";
/// The bit of a partition key that marks full membership.
const FULL_MEMBER: u16 = 0x8000;

/// One IP address of a network interface.
pub struct Interface {
    pub name: String,
    pub ip: IpAddr,
    pub prefix_len: u8,
}

/// Every usable address of every active port. `sys` is `/sys`. A port's addresses stand together,
/// with the one to use by default first.
pub fn port_addresses(sys: &Path, interfaces: &[Interface]) -> Vec<PortAddress> {
    let mut addresses = Vec::new();
    let devices = sys.join("class/infiniband");
    for device in names_in(&devices) {
        let (folder, node_type) =
            (devices.join(&device), read(devices.join(&device).join("node_type")));
        for port in
            names_in(&folder.join("ports")).iter().filter_map(|port| port.parse::<u8>().ok())
        {
            let folder = folder.join(format!("ports/{port}"));
            let fabric =
                match (node_type.rsplit(' ').next(), read(folder.join("link_layer")).as_str()) {
                    (Some("RNIC"), _) => Fabric::Iwarp,
                    (Some("CA"), "InfiniBand") => Fabric::InfiniBand,
                    (Some("CA"), "Ethernet") => Fabric::Roce,
                    // A device such as AWS's EFA has no reliable connections.
                    _ => continue,
                };
            if !read(folder.join("state")).ends_with(" ACTIVE") {
                continue;
            }
            let rate = read(folder.join("rate"));
            let class =
                sys.join(format!("{DEFAULT_CLASSES}/{device}/ports/{port}/default_roce_tos"));
            let port = PortAddress {
                device: device.clone(),
                port,
                fabric,
                megabits: rate
                    .split(' ')
                    .next()
                    .and_then(|gigabits| gigabits.parse().ok())
                    .map_or(0, |gigabits: f64| (gigabits * 1e3) as u32),
                gid_index: 0,
                gid: read(folder.join("gids/0")).parse().unwrap_or(Ipv6Addr::UNSPECIFIED),
                pkey_index: 0,
                default_traffic_class: read(class).parse().unwrap_or(0),
                subnet: None,
            };
            addresses.extend(match fabric {
                Fabric::Roce => roce_addresses(&port, &folder, interfaces),
                Fabric::InfiniBand => infiniband_addresses(port, &folder, sys, interfaces),
                Fabric::Iwarp => iwarp_addresses(&port, sys, interfaces),
            });
        }
    }
    addresses
}

/// Says which part of `named` its device lacks, if any. A port that is down may have lost its GIDs
/// only for now.
pub fn missing_part(sys: &Path, named: &RdmaDevice) -> Option<String> {
    let (name, port) = (&named.name, named.port?);
    let ports = sys.join(format!("class/infiniband/{name}/ports"));
    let folder = ports.join(port.to_string());
    if !folder.exists() {
        return Some(format!("{name} has no port {port}, only {}", names_in(&ports).join(", ")));
    }
    let index = named.gid_index?;
    let gid = read(folder.join(format!("gids/{index}"))).parse::<Ipv6Addr>();
    let is_missing = !gid.is_ok_and(|gid| !gid.is_unspecified());
    (is_missing && read(folder.join("state")).ends_with(" ACTIVE"))
        .then(|| format!("{name} port {port} has no GID {index}; `ibv_devinfo -v` lists them"))
}

/// RoCE lists each IP address as a GID, once for each version of the protocol. Version 2 and IPv4
/// come first, since those pass routers.
fn roce_addresses(port: &PortAddress, folder: &Path, interfaces: &[Interface]) -> Vec<PortAddress> {
    let mut found = Vec::new();
    for gid_index in 0..=u8::MAX {
        let gid = read(folder.join(format!("gids/{gid_index}"))).parse::<Ipv6Addr>();
        let Some(gid) = gid.ok().filter(|gid| !gid.is_unspecified()) else { continue };
        let version = read(folder.join(format!("gid_attrs/types/{gid_index}")));
        let interface = interfaces.iter().find(|interface| interface.ip == gid.to_canonical());
        // A container also sees the GIDs of other network namespaces. Some drivers hide their type.
        if version.is_empty() || (interface.is_none() && !gid.is_unicast_link_local()) {
            continue;
        }
        let order =
            (!version.ends_with("v2"), gid.to_ipv4_mapped().is_none(), gid.is_unicast_link_local());
        found.push((
            order,
            PortAddress { gid_index, gid, subnet: interface.map(subnet), ..port.clone() },
        ));
    }
    found.sort_by_key(|(order, _)| *order);
    found.into_iter().map(|(_, address)| address).collect()
}

/// An InfiniBand port needs no IP address. It may have IPoIB interfaces, each in its own partition,
/// whose hardware addresses end in the port's GID.
fn infiniband_addresses(
    port: PortAddress,
    folder: &Path,
    sys: &Path,
    interfaces: &[Interface],
) -> Vec<PortAddress> {
    let partition = |file| u16::from_str_radix(read(file).trim_start_matches("0x"), 16).ok();
    let mut found = vec![port.clone()];
    for interface in interfaces {
        if hardware_address(sys, interface).ends_with(&port.gid.octets()) {
            let wanted = partition(sys.join(format!("class/net/{}/pkey", interface.name)));
            let table = (0..).map_while(|index: u16| {
                Some((index, partition(folder.join(format!("pkeys/{index}")))?))
            });
            let matching = table
                .filter(|&(_, key)| Some(key | FULL_MEMBER) == wanted.map(|key| key | FULL_MEMBER));
            // Two limited members cannot reach each other, so a full membership comes first.
            let pkey_index = matching.max_by_key(|&(_, key)| key).map_or(0, |(index, _)| index);
            found.push(PortAddress { pkey_index, subnet: Some(subnet(interface)), ..port.clone() });
        }
    }
    found
}

/// An iWARP port is reached by IP address alone. Its one GID begins with its interface's MAC address.
fn iwarp_addresses(port: &PortAddress, sys: &Path, interfaces: &[Interface]) -> Vec<PortAddress> {
    let is_own =
        |interface: &&Interface| hardware_address(sys, interface) == port.gid.octets()[..6];
    let address = |interface: &Interface| {
        let gid = match interface.ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        PortAddress { gid, subnet: Some(subnet(interface)), ..port.clone() }
    };
    interfaces.iter().filter(is_own).map(address).collect()
}

fn subnet(interface: &Interface) -> (IpAddr, u8) {
    (interface.ip, interface.prefix_len)
}

fn hardware_address(sys: &Path, interface: &Interface) -> Vec<u8> {
    let text = read(sys.join(format!("class/net/{}/address", interface.name)));
    text.split(':').filter_map(|byte| u8::from_str_radix(byte, 16).ok()).collect()
}

/// A file's text without its line end. It is empty if the file cannot be read.
fn read(file: impl AsRef<Path>) -> String {
    fs::read_to_string(file).unwrap_or_default().trim().to_owned()
}

/// The names in a folder, in order.
pub fn names_in(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}
