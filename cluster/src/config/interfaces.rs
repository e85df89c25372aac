//! Finds the addresses of network interfaces that the user names.

use std::collections::BTreeMap;
use std::fs;
use std::net::{IpAddr, Ipv4Addr};

use outrigger_transport::Setting;

use crate::Failure;
use outrigger_text::units::list;

const NICS: Setting = Setting("nics");

/// Each interface's addresses, the primary one first.
type Interfaces = BTreeMap<String, Vec<IpAddr>>;

/// An address for each interface in a list such as `eth0,eth1`: its first IPv4 address, or else its
/// first IPv6 one that is not link-local. An empty list stands for 0.0.0.0. The result is never empty.
pub fn interface_addresses(names: &str) -> Result<Vec<IpAddr>, Failure> {
    choose(names, &interfaces()?).map_err(Failure::usage)
}

fn interfaces() -> Result<Interfaces, Failure> {
    // This file also lists interfaces without an address. Unlike `/sys`, it follows the network
    // namespace.
    let all = fs::read_to_string("/proc/net/dev").unwrap_or_default();
    let names = all.lines().filter_map(|line| Some(line.rsplit_once(':')?.0.trim().to_owned()));
    let mut interfaces: Interfaces = names.map(|name| (name, Vec::new())).collect();
    for found in if_addrs::get_if_addrs().map_err(Failure::cannot("list network interfaces"))? {
        let address = found.ip();
        if address.is_ipv4() || !found.is_link_local() {
            interfaces.entry(found.name).or_default().push(address);
        }
    }
    for addresses in interfaces.values_mut() {
        addresses.sort_by_key(IpAddr::is_ipv6);
    }
    Ok(interfaces)
}

/// Picks the primary address of each interface in `names`, without duplicates.
fn choose(names: &str, interfaces: &Interfaces) -> Result<Vec<IpAddr>, String> {
    if names.trim().is_empty() {
        return Ok(vec![Ipv4Addr::UNSPECIFIED.into()]);
    }
    let mut chosen = Vec::new();
    for name in names.split(',').map(str::trim) {
        let problem = match interfaces.get(name).map(|addresses| addresses.first()) {
            Some(Some(address)) if chosen.contains(address) => continue,
            Some(Some(address)) => {
                chosen.push(*address);
                continue;
            }
            Some(None) => format!("the interface {name:?} has no address"),
            None => format!("this host has no interface {name:?}"),
        };
        return Err(format!("{problem}; give {NICS} some of these: {}", describe(interfaces)));
    }
    Ok(chosen)
}

/// Lists the interfaces for a message. A host of containers has hundreds without an address, so only
/// a few of those are named.
fn describe(interfaces: &Interfaces) -> String {
    let (usable, without_address): (Vec<_>, Vec<_>) =
        interfaces.iter().partition(|(_, addresses)| !addresses.is_empty());
    let usable: Vec<_> =
        usable.iter().map(|(name, addresses)| format!("{name} ({})", addresses[0])).collect();
    let without_address: Vec<_> = without_address.into_iter().map(|(name, _)| name).collect();
    let usable = if usable.is_empty() { "none".to_owned() } else { usable.join(", ") };
    if without_address.is_empty() {
        usable
    } else {
        format!("{usable}; no address: {}", list(&without_address))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(names: &str) -> Result<String, String> {
        let interfaces = [("eth0", "10.0.0.1 10.0.0.9 fd00::1"), ("ib0", "fd00::2"), ("wl0", "")];
        let parse =
            |text: &str| text.split_whitespace().map(|address| address.parse().unwrap()).collect();
        let interfaces = interfaces.map(|(name, text)| (name.to_owned(), parse(text))).into();
        choose(names, &interfaces).map(|addresses| list(&addresses))
    }

    #[test]
    fn each_name_gives_one_address_and_no_name_gives_all() {
        assert_eq!(chosen("ib0, eth0,ib0").unwrap(), "fd00::2, 10.0.0.1");
        assert_eq!(chosen("").unwrap(), "0.0.0.0");
    }

    #[test]
    fn an_absent_or_bare_interface_is_refused_with_the_choices() {
        let choices = "give nics some of these: eth0 (10.0.0.1), ib0 (fd00::2); no address: wl0";
        for (names, problem) in [
            ("eth0,xgbe0", r#"this host has no interface "xgbe0""#),
            (",", r#"this host has no interface """#),
            ("wl0", r#"the interface "wl0" has no address"#),
        ] {
            assert_eq!(chosen(names).unwrap_err(), format!("{problem}; {choices}"));
        }
    }
}
