//! The attributes that take a queue pair from one state to the next on InfiniBand and RoCE. On iWARP
//! the connection manager supplies them.

use std::mem;

use rdma_sys::ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
use rdma_sys::{ibv_access_flags, ibv_qp_attr, ibv_qp_attr_mask as Mask, ibv_qp_state};

use super::device::{PortState, ReadDepth};
use crate::rdma::endpoint::Endpoint;
use crate::rdma::ports::{Fabric, PortAddress};

/// How often the device resends a packet. The maximum is 7, but rxe takes that to mean for ever.
const RETRIES: u8 = 6;
const HOP_LIMIT: u8 = 64;

/// This side's part of a connection's path.
pub struct Route {
    pub port_state: PortState,
    pub first_psn: u32,
    pub traffic_class: u8,
    pub service_level: u8,
    pub ack_timeout: u8,
}

/// Attributes for `ibv_modify_qp`, with the mask that selects them.
pub type Transition = (ibv_qp_attr, i32);

fn blank(qp_state: ibv_qp_state::Type) -> ibv_qp_attr {
    // SAFETY: zeros are valid attributes.
    ibv_qp_attr { qp_state, ..unsafe { mem::zeroed() } }
}

/// To the state in which receives can be posted.
pub fn to_init(port: &PortAddress) -> Transition {
    let access =
        ibv_access_flags::IBV_ACCESS_REMOTE_READ | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
    let attributes = ibv_qp_attr {
        pkey_index: port.pkey_index,
        port_num: port.port,
        qp_access_flags: access.0,
        ..blank(IBV_QPS_INIT)
    };
    let mut mask = Mask::IBV_QP_STATE | Mask::IBV_QP_ACCESS_FLAGS | Mask::IBV_QP_PORT;
    if port.fabric != Fabric::Iwarp {
        mask |= Mask::IBV_QP_PKEY_INDEX;
    }
    (attributes, mask.0 as i32)
}

pub fn to_ready_to_receive(
    port: &PortAddress,
    route: &Route,
    depth: ReadDepth,
    peer: &Endpoint,
) -> Transition {
    let mut attributes = ibv_qp_attr {
        path_mtu: route.port_state.mtu.min(peer.mtu).into(),
        dest_qp_num: peer.queue_pair,
        rq_psn: peer.first_psn,
        max_dest_rd_atomic: depth.incoming,
        ..blank(IBV_QPS_RTR)
    };
    let address = &mut attributes.ah_attr;
    (address.port_num, address.dlid, address.sl) = (port.port, peer.lid, route.service_level);
    // Between physical InfiniBand ports, the LID is enough.
    if port.fabric == Fabric::Roce
        || route.port_state.needs_global_route
        || peer.needs_global_route != 0
    {
        address.is_global = 1;
        address.grh.dgid.raw = peer.gid;
        address.grh.sgid_index = port.gid_index;
        address.grh.hop_limit = HOP_LIMIT;
        address.grh.traffic_class = route.traffic_class;
    }
    let mask = Mask::IBV_QP_STATE
        | Mask::IBV_QP_AV
        | Mask::IBV_QP_PATH_MTU
        | Mask::IBV_QP_DEST_QPN
        | Mask::IBV_QP_RQ_PSN
        | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
        | Mask::IBV_QP_MIN_RNR_TIMER;
    (attributes, mask.0 as i32)
}

pub fn to_ready_to_send(route: &Route, depth: ReadDepth, peer: &Endpoint) -> Transition {
    let attributes = ibv_qp_attr {
        sq_psn: route.first_psn,
        timeout: route.ack_timeout,
        retry_cnt: RETRIES,
        // Credits guarantee that a receive is always posted. A retry would only hide a bug.
        rnr_retry: 0,
        max_rd_atomic: depth.outgoing.min(peer.max_reads),
        ..blank(IBV_QPS_RTS)
    };
    let mask = Mask::IBV_QP_STATE
        | Mask::IBV_QP_SQ_PSN
        | Mask::IBV_QP_TIMEOUT
        | Mask::IBV_QP_RETRY_CNT
        | Mask::IBV_QP_RNR_RETRY
        | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
    (attributes, mask.0 as i32)
}

/// To the state in which the device drops all that arrives, as on a dead path.
#[cfg(test)]
pub fn to_reset() -> Transition {
    (blank(ibv_qp_state::IBV_QPS_RESET), Mask::IBV_QP_STATE.0 as i32)
}
