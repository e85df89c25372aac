//! RDMA devices, network interfaces and GPUs, as the kernel lists them.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;
use std::path::Path;

use outrigger_transport::{TransportKind, TransportSettings};

use super::finding::{Finding, Level};
use crate::procfs::{field, names_in, read_value};

/// An interface gets a warning if it has more than one error in this many packets.
const PACKETS_PER_TOLERATED_ERROR: u64 = 1_000_000;

/// Checks that the RDMA transport opens, and then checks each RDMA port. `classes` is `/sys/class`.
pub fn rdma(classes: &Path, is_needed: bool, settings: &TransportSettings) -> Vec<Finding> {
    let opened =
        TransportKind::Rdma.open_with(settings).and_then(|transport| transport.local_host());
    let mut findings = vec![match opened {
        Ok(address) => Finding::ok("RDMA", format!("ready; listeners take {address} by default")),
        Err(error) => {
            let level = if is_needed { Level::Failure } else { Level::Note };
            Finding::new(level, "RDMA", error.to_string(), "see docs/rdma.md")
        }
    }];
    findings.extend(rdma_ports(classes));
    findings
}

/// Checks every port of every RDMA device.
fn rdma_ports(classes: &Path) -> Vec<Finding> {
    let mut findings = Vec::new();
    for device in names_in(classes.join("infiniband")) {
        let ports = classes.join("infiniband").join(&device).join("ports");
        for port in names_in(&ports) {
            findings.push(rdma_port(&format!("{device} port {port}"), &ports.join(&port)));
        }
    }
    findings
}

/// Checks the state and the error counters of the port whose sysfs folder is `port`.
fn rdma_port(name: &str, port: &Path) -> Finding {
    let read = |name: &str| read_value(port.join(name)).unwrap_or_default();
    let (state, layer, rate) = (read("state"), read("link_layer"), read("rate"));
    let state = state.rsplit(' ').next().unwrap_or_default().to_lowercase();
    // RoCE lists its interface's IP addresses as GIDs, each once for each version of the protocol.
    let mut addresses = BTreeMap::new();
    for index in names_in(port.join("gids")) {
        let gid = read(&format!("gids/{index}")).parse::<Ipv6Addr>().ok();
        let interface = read(&format!("gid_attrs/ndevs/{index}"));
        let is_roce = read(&format!("gid_attrs/types/{index}")).contains("RoCE v2");
        if let Some(gid) =
            gid.filter(|gid| is_roce && !gid.is_unspecified() && !gid.is_unicast_link_local())
        {
            addresses.insert(gid.to_canonical(), interface);
        }
    }
    let mut text = format!("{name} is {state}: {layer}, {rate}");
    text.extend(addresses.iter().map(|(address, interface)| format!(", {address} on {interface}")));
    let mut has_errors = false;
    for counter in ["symbol_error", "link_downed", "port_rcv_errors"] {
        if let Ok(count @ 1..) = read(&format!("counters/{counter}")).parse::<u64>() {
            text += &format!(", {counter} {count}");
            has_errors = true;
        }
    }
    let remedy = match state.as_str() {
        "init" => "no subnet manager has configured it; start opensm on one host, or the switch's",
        _ => "check its cable and switch port, and bring its interface up",
    };
    Finding::ok("RDMA device", text).raise_if(state != "active", Level::Warning, remedy).raise_if(
        has_errors,
        Level::Warning,
        "if these counters grow during a soak, change the cable or the transceiver",
    )
}

/// Checks each network interface that has an address, except loopback. `classes` is `/sys/class`.
pub fn interfaces(classes: &Path) -> Vec<Finding> {
    let mut addresses = BTreeMap::<_, Vec<_>>::new();
    for interface in if_addrs::get_if_addrs().unwrap_or_default() {
        if !interface.is_loopback() && !interface.is_link_local() {
            addresses.entry(interface.name.clone()).or_default().push(interface.ip().to_string());
        }
    }
    if addresses.is_empty() {
        let remedy = "for a job on several hosts, give an interface an address; see `ip address`";
        return vec![Finding::new(
            Level::Note,
            "interface",
            "only loopback has an address",
            remedy,
        )];
    }
    addresses
        .iter()
        .map(|(name, addresses)| {
            interface(name, &addresses.join(" and "), &classes.join("net").join(name))
        })
        .collect()
}

/// Checks the state and the error counters of the interface whose sysfs folder is `folder`.
fn interface(name: &str, addresses: &str, folder: &Path) -> Finding {
    let read = |name: &str| read_value(folder.join(name)).unwrap_or_default();
    let count = |name: &str| read(&format!("statistics/{name}")).parse::<u64>().unwrap_or(0);
    let errors = count("rx_errors") + count("tx_errors");
    let packets = count("rx_packets") + count("tx_packets");
    let is_down = read("operstate").ends_with("down");

    let mut text = format!("{name} has {addresses}");
    if let Ok(mtu) = read("mtu").parse::<u32>() {
        text += &format!(", MTU {mtu}");
    }
    if let Ok(speed) = read("speed").parse::<u32>() {
        text += &format!(", {speed} Mbit/s");
    }
    if errors > 0 {
        text += &format!(", {errors} errors in {packets} packets");
    }
    if is_down {
        text += ", and is down";
    }
    let down_remedy =
        format!("if the job uses it, check its cable, and run `ip link set {name} up`");
    let errors_remedy = format!(
        "see `ethtool -S {name}`; if the errors grow during a soak, change the cable or the port"
    );
    Finding::ok("interface", text).raise_if(is_down, Level::Warning, down_remedy).raise_if(
        errors > packets / PACKETS_PER_TOLERATED_ERROR,
        Level::Warning,
        errors_remedy,
    )
}

/// Reports the NVIDIA driver and its GPUs. `proc` is `/proc`.
pub fn cuda(proc: &Path) -> Finding {
    let driver = proc.join("driver/nvidia");
    let Some(banner) = read_value(driver.join("version")) else {
        return Finding::new(
            Level::Note,
            "CUDA",
            "no NVIDIA driver is loaded",
            "only a job on GPUs needs one; `nvidia-smi` shows whether it works",
        );
    };
    let is_version = |word: &&str| {
        word.contains('.') && word.chars().all(|letter| letter == '.' || letter.is_ascii_digit())
    };
    let version = banner.split_whitespace().find(is_version).unwrap_or("of an unknown version");
    let model = |bus: &String| field(driver.join("gpus").join(bus).join("information"), "Model");
    let models: Vec<_> = names_in(driver.join("gpus")).iter().filter_map(model).collect();
    let gpus = if models.is_empty() { "no GPU".into() } else { models.join(", ") };
    Finding::ok("CUDA", format!("driver {version}, with {gpus}")).raise_if(
        models.is_empty(),
        Level::Note,
        "see `nvidia-smi`; a container must be given the GPUs",
    )
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// Makes a temporary folder that holds these files, to stand in for `/sys` or `/proc`.
    fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        root
    }

    #[test]
    fn an_rdma_port_shows_its_addresses_and_one_without_a_subnet_manager_says_so() {
        let root = tree(&[
            ("infiniband/mlx5_0/ports/1/state", "4: ACTIVE"),
            ("infiniband/mlx5_0/ports/1/link_layer", "Ethernet"),
            ("infiniband/mlx5_0/ports/1/rate", "100 Gb/sec (4X EDR)"),
            ("infiniband/mlx5_0/ports/1/gids/1", "fe80:0000:0000:0000:0000:00ff:fe00:0001"),
            ("infiniband/mlx5_0/ports/1/gid_attrs/types/1", "RoCE v2"),
            ("infiniband/mlx5_0/ports/1/gids/3", "0000:0000:0000:0000:0000:ffff:c000:0201"),
            ("infiniband/mlx5_0/ports/1/gid_attrs/types/3", "RoCE v2"),
            ("infiniband/mlx5_0/ports/1/gid_attrs/ndevs/3", "eth2"),
            ("infiniband/mlx5_1/ports/1/state", "2: INIT"),
        ]);
        let [active, waiting] = &rdma_ports(root.path())[..] else { panic!() };
        assert_eq!(
            active.text,
            "mlx5_0 port 1 is active: Ethernet, 100 Gb/sec (4X EDR), 192.0.2.1 on eth2"
        );
        assert_eq!((active.level, waiting.level), (Level::Ok, Level::Warning));
        assert!(waiting.remedy.as_ref().unwrap().contains("subnet manager"));
    }

    #[test]
    fn an_interface_with_more_than_rare_errors_gets_a_warning() {
        for (errors, level) in [("5", Level::Ok), ("6", Level::Warning)] {
            let root = tree(&[
                ("mtu", "9000"),
                ("speed", "-1"),
                ("statistics/rx_errors", errors),
                ("statistics/rx_packets", "5000000"),
            ]);
            let found = interface("eth0", "192.0.2.1", root.path());
            assert_eq!(
                found.text,
                format!("eth0 has 192.0.2.1, MTU 9000, {errors} errors in 5000000 packets")
            );
            assert_eq!(found.level, level);
        }
    }

    #[test]
    fn a_loaded_driver_gives_its_version_and_its_gpus() {
        let root = tree(&[
            (
                "driver/nvidia/version",
                "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue\nGCC version: 12.2.0",
            ),
            ("driver/nvidia/gpus/0000:01:00.0/information", "Model: \t\t NVIDIA H100\nIRQ: 16"),
        ]);
        assert_eq!(cuda(root.path()).text, "driver 550.54.15, with NVIDIA H100");
        assert_eq!(cuda(&root.path().join("none")).level, Level::Note);
    }
}
