//! What the two sides tell each other over TCP, so that they can connect their queue pairs.

use std::io::ErrorKind;
use std::net::Ipv6Addr;

use bytemuck::{Pod, Zeroable};

use super::RdmaError;
use super::ports::{Fabric, PeerPort};
use super::protocol::RemoteAddress;

/// The first byte of a message's head says what follows it.
const ENDPOINT: u8 = 1;
const FAILURE: u8 = 2;
const REFUSAL: u8 = 3;

/// One side's queue pair, laid out as it is on the wire.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Endpoint {
    /// The number of a [`Fabric`].
    pub fabric: u8,
    /// See [`PeerPort::rail`].
    pub rail: u8,
    /// The port's MTU, as verbs number it.
    pub mtu: u8,
    /// How many READs the queue pair answers at once.
    pub max_reads: u8,
    /// 1 if the port can be reached only with a global route header, as a virtual function can.
    pub needs_global_route: u8,
    pub gid: [u8; 16],
    pub lid: u16,
    pub queue_pair: u32,
    /// The sequence number of the first packet that the queue pair will send.
    pub first_psn: u32,
    /// The ring into which the other side may write.
    pub ring: RemoteAddress,
    /// On iWARP, the port at which the listener's connection manager waits for this one dialler.
    pub iwarp_port: u16,
    /// On iWARP, the random bytes by which the listener will know the dialler there.
    pub iwarp_cookie: [u8; 16],
}

impl Endpoint {
    pub fn encode(&self) -> Vec<u8> {
        [&[ENDPOINT], bytemuck::bytes_of(self)].concat()
    }

    /// The peer's endpoint, or the reason why it has none.
    pub fn decode(head: &[u8]) -> Result<Self, RdmaError> {
        let reason = |text| {
            let text = String::from_utf8_lossy(text).replace(char::is_control, " ");
            format!("its RDMA setup failed: {text}")
        };
        match head.split_first() {
            Some((&FAILURE, text)) => Err(RdmaError::Io(ErrorKind::Other, reason(text))),
            Some((&REFUSAL, text)) => Err(RdmaError::Refused(reason(text))),
            Some((&ENDPOINT, bytes)) if bytes.len() == size_of::<Self>() => {
                Ok(bytemuck::pod_read_unaligned(bytes))
            }
            _ => Err(RdmaError::Protocol("an unexpected message in the RDMA setup")),
        }
    }

    pub fn port(&self) -> Result<PeerPort, RdmaError> {
        let mut fabrics = [Fabric::Iwarp, Fabric::Roce, Fabric::InfiniBand].into_iter();
        let fabric = fabrics.find(|&fabric| fabric as u8 == self.fabric);
        let fabric = fabric.ok_or(RdmaError::Protocol("an unknown kind of RDMA fabric"))?;
        Ok(PeerPort { fabric, gid: Ipv6Addr::from(self.gid), rail: self.rail })
    }
}

/// What a listener sends in place of its endpoint. If its host lacks something, the dialler is
/// refused, since dialling again would not help.
pub fn encode_failure(failure: &RdmaError) -> Vec<u8> {
    let kind = if matches!(failure, RdmaError::Unavailable(_)) { REFUSAL } else { FAILURE };
    [&[kind], failure.to_string().as_bytes()].concat()
}
