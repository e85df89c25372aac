//! What a node and the coordinator send each other, as JSON. Each message holds the sender's whole
//! state, so one that is lost or repeated does no harm.

use outrigger_transport::{Error, Message, Pool};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::failure::Failure;

/// The limit on a message's size. It has room for the addresses of the largest job.
pub const MAX_BYTES: u64 = 16 << 20;

/// The size of a job, on which all its nodes must agree.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobShape {
    pub nodes: usize,
    pub trainers: usize,
    pub pservers: usize,
    /// A hash of the list of pservers.
    pub digest: String,
}

/// What a node tells the coordinator, every second and whenever its status changes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeReport {
    pub shape: JobShape,
    pub node: usize,
    pub host: String,
    /// A random number, which tells this launch from another launch of the same node.
    pub incarnation: u64,
    /// The number and address of each pserver that this node runs.
    pub pservers: Vec<(usize, String)>,
    /// Whether the node still needs the addresses of the other nodes' pservers.
    pub wants_pservers: bool,
    pub status: NodeStatus,
}

/// How the processes of one node are doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeStatus {
    pub finished_trainers: usize,
    pub restarts: u64,
    /// Why this node is ending the job.
    pub failure: Option<Failure>,
    /// Whether the node's processes are gone for good.
    pub is_leaving: bool,
}

/// The coordinator's reply to a report: how the whole job is doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobStatus {
    /// The address of every pserver, if the node wanted them and all are known.
    pub pservers: Option<Vec<String>>,
    /// The first few nodes that have never reported.
    pub missing_nodes: Vec<usize>,
    /// Whether the trainers of all nodes have finished.
    pub is_trained: bool,
    pub restarts: u64,
    /// Why the job ends, or why this node has no place in it.
    pub failure: Option<Failure>,
    /// Whether the node may exit. A scheduler answers one node's exit by killing the others, so a
    /// failed node stays until all have heard the cause.
    pub may_leave: bool,
}

pub fn encode(value: &impl Serialize, pool: &Pool) -> Result<Message, Error> {
    let bytes = serde_json::to_vec(value).expect("messages have only names for keys");
    Ok(Message::new(Vec::new(), vec![pool.copy(&bytes)?]))
}

pub fn decode<T: DeserializeOwned>(message: &Message) -> Option<T> {
    serde_json::from_slice(message.body().first()?.as_slice()).ok()
}
