//! The choice of ports, on made-up hosts whose files are laid out as in sysfs.

use std::fs;

use super::*;

/// A host under construction: a folder that stands for `/sys`, and the interfaces' addresses.
struct Host(tempfile::TempDir, Vec<Interface>);

impl Host {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap(), Vec::new())
    }

    fn file(self, path: &str, text: impl fmt::Display) -> Self {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
        self
    }

    fn port_file(self, device: &str, name: &str, text: impl fmt::Display) -> Self {
        self.file(&format!("class/infiniband/{device}/ports/1/{name}"), text)
    }

    fn card(self, device: &str, node_type: &str, layer: &str, gigabits: f32) -> Self {
        self.file(&format!("class/infiniband/{device}/node_type"), node_type)
            .port_file(device, "link_layer", layer)
            .port_file(device, "state", "4: ACTIVE")
            .port_file(device, "rate", format_args!("{gigabits} Gb/sec (4X EDR)"))
    }

    fn interface(mut self, name: &str, ip: &str) -> Self {
        self.1.push(Interface { name: name.into(), ip: ip.parse().unwrap(), prefix_len: 24 });
        self
    }

    fn infiniband(self, device: &str, gigabits: f32, gid: &str) -> Self {
        self.card(device, "1: CA", "InfiniBand", gigabits).port_file(device, "gids/0", gid)
    }

    /// A RoCE card with the usual table: a link-local and an IPv4 GID, each for both versions.
    fn roce(self, device: &str, gigabits: f32, ip: &str) -> Self {
        let mut host = self.card(device, "1: CA", "Ethernet", gigabits).interface(device, ip);
        for index in 0..4 {
            let gid = if index < 2 { "fe80::1".into() } else { format!("::ffff:{ip}") };
            host = host.port_file(device, &format!("gids/{index}"), gid).port_file(
                device,
                &format!("gid_attrs/types/{index}"),
                ["IB/RoCE v1", "RoCE v2"][index % 2],
            );
        }
        host.port_file(device, "gids/4", "0000:0000:0000:0000:0000:0000:0000:0000")
    }

    fn ports(&self) -> Ports {
        Ports(sysfs::port_addresses(self.0.path(), &self.1))
    }
}

fn named(list: &str) -> Vec<RdmaDevice> {
    list.split_terminator(',').map(|device| device.parse().unwrap()).collect()
}

/// The ports of a dialler's first three connections, as `device:gid_index`.
fn dialled(ports: &Ports, list: &str, own_ip: &str) -> [String; 3] {
    [0, 1, 2].map(|turn| {
        let (chosen, _) = ports.for_dialler(&named(list), own_ip.parse().unwrap(), turn).unwrap();
        format!("{}:{}", chosen.device, chosen.gid_index)
    })
}

fn answered(ports: &Ports, fabric: Fabric, gid: &str, rail: u8) -> Result<String, RdmaError> {
    let peer = PeerPort { fabric, gid: gid.parse().unwrap(), rail };
    Ok(ports.for_listener(&[], "192.168.0.1".parse().unwrap(), peer)?.device.clone())
}

fn front_end_and_two_rails() -> Host {
    Host::new()
        .roce("front", 25.0, "10.0.0.1")
        .roce("rail0", 400.0, "10.1.0.1")
        .roce("rail1", 400.0, "10.2.0.1")
}

#[test]
fn a_dialler_takes_the_named_ports_or_its_address_or_else_the_fastest() {
    let ports = front_end_and_two_rails().ports();
    assert_eq!(dialled(&ports, "", "192.168.0.1"), ["rail0:3", "rail1:3", "rail0:3"]);
    assert_eq!(dialled(&ports, "", "10.0.0.1"), ["front:3"; 3]);
    assert_eq!(dialled(&ports, "rail1:1:1,front", "10.0.0.1"), ["rail1:1", "front:3", "rail1:1"]);

    let (front, _) = ports.for_dialler(&named("front"), [10, 0, 0, 1].into(), 0).unwrap();
    assert_eq!(ports.faster_than(front).unwrap().device, "rail0");
    assert_eq!(ports.default_ip(&[]), Some([10, 1, 0, 1].into()));
    assert_eq!(ports.default_ip(&named("front")), Some([10, 0, 0, 1].into()));
}

#[test]
fn a_listener_answers_in_the_diallers_subnet_or_else_on_its_rail() {
    let ports = front_end_and_two_rails().ports();
    for (gid, rail, expected) in [
        ("::ffff:10.2.0.7", 0, "rail1"),
        ("::ffff:10.0.0.7", 1, "front"),
        ("::ffff:10.9.0.7", 0, "rail0"),
        ("::ffff:10.9.0.7", 3, "rail1"),
    ] {
        assert_eq!(answered(&ports, Fabric::Roce, gid, rail).unwrap(), expected);
    }
    match answered(&ports, Fabric::InfiniBand, "fe80::9", 0) {
        Err(RdmaError::Io(_, text)) => assert!(text.contains("is on InfiniBand"), "{text}"),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_port_or_a_gid_that_does_not_exist_is_named_unless_the_link_is_down() {
    let missing = |host: &Host, device| sysfs::missing_part(host.0.path(), &named(device)[0]);
    let host = Host::new().roce("card", 100.0, "10.0.0.1");
    assert_eq!(
        ["card", "card:1", "card:1:3"].map(|device| missing(&host, device)),
        [None, None, None]
    );
    assert_eq!(missing(&host, "card:2").unwrap(), "card has no port 2, only 1");
    for device in ["card:1:4", "card:1:9"] {
        assert!(missing(&host, device).unwrap().starts_with("card port 1 has no GID"));
    }
    assert_eq!(missing(&host.port_file("card", "state", "1: DOWN"), "card:1:4"), None);
}

#[test]
fn a_container_passes_over_the_addresses_of_other_namespaces() {
    let mut host = Host::new().roce("shared", 100.0, "10.0.0.1");
    host.1.clear();
    let ports = host
        .port_file("shared", "gids/7", "::ffff:10.0.0.7")
        .port_file("shared", "gid_attrs/types/7", "RoCE v2")
        .interface("macvlan", "10.0.0.7")
        .ports();
    assert_eq!(dialled(&ports, "", "192.168.0.1"), ["shared:7"; 3]);
}

#[test]
fn infiniband_needs_no_ip_address_and_follows_the_partition_of_one() {
    let host = Host::new().infiniband("ib0", 200.0, "fe80::a").infiniband("ib1", 200.0, "fe80::b");
    assert_eq!(dialled(&host.ports(), "", "192.168.0.1"), ["ib0:0", "ib1:0", "ib0:0"]);
    assert_eq!(answered(&host.ports(), Fabric::InfiniBand, "fe80::9", 1).unwrap(), "ib1");
    assert_eq!(host.ports().default_ip(&[]), None);

    let ports = host
        .port_file("ib1", "pkeys/0", "0x7fff")
        .port_file("ib1", "pkeys/1", "0x0012")
        .port_file("ib1", "pkeys/2", "0x8012")
        .file(
            "class/net/ipoib/address",
            "00:00:01:07:fe:80:00:00:00:00:00:00:00:00:00:00:00:00:00:0b",
        )
        .file("class/net/ipoib/pkey", "0x8012")
        .interface("ipoib", "10.5.0.1")
        .ports();
    let (chosen, _) = ports.for_dialler(&[], [10, 5, 0, 1].into(), 0).unwrap();
    assert_eq!((chosen.device.as_str(), chosen.pkey_index), ("ib1", 2));
}

#[test]
fn a_port_that_is_down_or_has_no_reliable_connections_is_never_chosen() {
    let host = Host::new()
        .infiniband("ib0", 200.0, "fe80::a")
        .port_file("ib0", "state", "2: INIT")
        .card("efa0", "7: unspecified", "Unknown", 100.0);
    let failure = host.ports().for_dialler(&[], [10, 0, 0, 1].into(), 0).unwrap_err();
    assert!(failure.to_string().starts_with("no RDMA port is active"), "{failure}");

    let ports = host
        .roce("slow", 2.5, "10.0.0.1")
        .file("kernel/config/rdma_cm/slow/ports/1/default_roce_tos", 106)
        .ports();
    let (chosen, _) = ports.for_dialler(&[], [192, 168, 0, 1].into(), 0).unwrap();
    assert_eq!(
        (chosen.device.as_str(), chosen.megabits, chosen.default_traffic_class),
        ("slow", 2500, 106)
    );
}
