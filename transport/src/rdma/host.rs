//! What all connections of one RDMA back end share: the settings, and the host's ports.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::RdmaError;
use super::ports::{PeerPort, PortAddress, Ports};
use super::verbs::Device;
use crate::setting::RDMA_DEVICES;
use crate::sync::lock;
use crate::{BitFlipper, RdmaSettings};

/// How long a list of the ports is used. Reading one takes milliseconds on a host with many cards.
const PORTS_LIFETIME: Duration = Duration::from_secs(5);

/// Gives each new connection its port.
pub struct Host {
    pub settings: RdmaSettings,
    pub bit_flipper: Option<BitFlipper>,
    /// The last list of the ports, with the time at which it was read.
    ports: Mutex<Option<(Instant, Arc<Ports>)>>,
    /// Counts dialled connections. It starts at the process id, so that the processes of a host
    /// begin on different ports.
    turn: AtomicUsize,
    /// The devices and ports whose use has been logged.
    logged: Mutex<BTreeSet<(String, u8)>>,
}

impl Host {
    pub fn new(settings: RdmaSettings, bit_flipper: Option<BitFlipper>) -> Self {
        let turn = AtomicUsize::new(std::process::id() as usize);
        Self { settings, bit_flipper, ports: Mutex::default(), turn, logged: Mutex::default() }
    }

    pub fn ports(&self) -> Result<Arc<Ports>, RdmaError> {
        let mut cached = lock(&self.ports);
        if let Some((read_at, ports)) = &*cached
            && read_at.elapsed() < PORTS_LIFETIME
        {
            return Ok(ports.clone());
        }
        // In a container, sysfs also lists the cards that the process may not use.
        let ports = Arc::new(Ports::of_this_host(|device| Device::open(device).is_ok())?);
        *cached = Some((Instant::now(), ports.clone()));
        Ok(ports)
    }

    /// The next port in turn, and its rail. So a port that fails is not the next attempt's.
    pub fn port_for_dialler(&self, own_ip: IpAddr) -> Result<(PortAddress, u8), RdmaError> {
        let (ports, turn) = (self.ports()?, self.turn.fetch_add(1, Ordering::Relaxed));
        let (port, rail) = ports.for_dialler(&self.settings.devices, own_ip, turn)?;
        self.log_first_use(port, &ports)?;
        Ok((port.clone(), rail))
    }

    pub fn port_for_listener(
        &self,
        own_ip: IpAddr,
        peer: PeerPort,
    ) -> Result<PortAddress, RdmaError> {
        let ports = self.ports()?;
        let port = ports.for_listener(&self.settings.devices, own_ip, peer)?;
        self.log_first_use(port, &ports)?;
        Ok(port.clone())
    }

    pub fn traffic_class(&self, port: &PortAddress) -> u8 {
        self.settings.traffic_class.unwrap_or(port.default_traffic_class)
    }

    fn log_first_use(&self, port: &PortAddress, ports: &Ports) -> Result<(), RdmaError> {
        if !lock(&self.logged).insert((port.device.clone(), port.port)) {
            return Ok(());
        }
        let gigabits = |port: &PortAddress| f64::from(port.megabits) / 1e3;
        let mtu = Device::open(&port.device)?.port_state(port.port)?.mtu_bytes();
        tracing::info!(
            "RDMA uses {port}: {}, {} Gb/s, MTU {mtu}, traffic class {}",
            port.fabric,
            gigabits(port),
            self.traffic_class(port)
        );
        if let Some(faster) = ports.faster_than(port).filter(|_| self.settings.devices.is_empty()) {
            tracing::warn!(
                "{} has {} Gb/s, and {} only {}; if it reaches the other hosts, name it in {RDMA_DEVICES}",
                faster.device,
                gigabits(faster),
                port.device,
                gigabits(port)
            );
        }
        Ok(())
    }
}
