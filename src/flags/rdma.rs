//! The flags that set the RDMA transport up.

use std::ffi::OsString;

use clap::{ArgAction, Args, value_parser};
use outrigger_transport::{RdmaDevice, RdmaSettings};

use super::spelling::flag;

// The flags of `RdmaSettings`.
#[derive(Args, Clone)]
pub struct RdmaFlags {
    /// Spread RDMA connections over these ports [default: the port that has the connection's IP address, or else the fastest]
    #[arg(long, value_name = "NAME[:PORT[:GID]],...", value_delimiter = ',', action = ArgAction::Set)]
    rdma_devices: Vec<RdmaDevice>,
    /// The traffic class on RoCE and iWARP, such as 106 for DSCP 26 with ECN [default: the port's own]
    #[arg(long, value_name = "0..255")]
    rdma_tos: Option<u8>,
    /// The service level on InfiniBand
    #[arg(long, value_name = "0..15", default_value_t = RdmaSettings::default().service_level)]
    #[arg(value_parser = value_parser!(u8).range(..=i64::from(RdmaSettings::MAX_SERVICE_LEVEL)))]
    rdma_service_level: u8,
    /// A card waits 4.096 µs times two to this power before it sends a packet again
    #[arg(long, value_name = "1..31", default_value_t = RdmaSettings::default().ack_timeout)]
    #[arg(value_parser = value_parser!(u8).range(1..=i64::from(*RdmaSettings::ACK_TIMEOUTS.end())))]
    rdma_ack_timeout: u8,
    /// Turn PCIe's relaxed ordering off, for a host on which it is slower
    #[arg(long)]
    rdma_strict_ordering: bool,
}

impl RdmaFlags {
    pub fn settings(&self) -> RdmaSettings {
        let mut settings = RdmaSettings::default();
        settings.devices.clone_from(&self.rdma_devices);
        settings.traffic_class = self.rdma_tos;
        settings.service_level = self.rdma_service_level;
        settings.ack_timeout = self.rdma_ack_timeout;
        settings.relaxed_ordering = !self.rdma_strict_ordering;
        settings
    }

    /// The same flags, for a child process.
    pub fn for_child(&self) -> Vec<OsString> {
        let mut flags = vec![
            flag("rdma_service_level", self.rdma_service_level),
            flag("rdma_ack_timeout", self.rdma_ack_timeout),
        ];
        let devices: Vec<_> = self.rdma_devices.iter().map(RdmaDevice::to_string).collect();
        flags.extend((!devices.is_empty()).then(|| flag("rdma_devices", devices.join(","))));
        flags.extend(self.rdma_tos.map(|class| flag("rdma_tos", class)));
        flags.extend(self.rdma_strict_ordering.then(|| "--rdma_strict_ordering".into()));
        flags
    }
}
