//! What a node and the chair send each other, as JSON. Each holds all that there is to say, so
//! one that is lost or repeated does no harm.

use outrigger_transport::{Error, Message, Pool};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::launch::cause::Cause;

/// Room for the addresses of the most pservers.
pub const MAX_BYTES: u64 = 16 << 20;

/// What all nodes must agree on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub nodes: usize,
    pub trainers: usize,
    pub pservers: usize,
    /// Of the list of pservers.
    pub digest: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub shape: Shape,
    pub node: usize,
    pub host: String,
    /// Tells this launch from another of the same node.
    pub id: u64,
    /// Its own, by number.
    pub pservers: Vec<(usize, String)>,
    pub wants_pservers: bool,
    pub state: State,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub finished_trainers: usize,
    pub restarts: u64,
    pub failure: Option<Cause>,
    /// Its children are gone for good.
    pub is_leaving: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    /// All of them, if they were wanted and are known.
    pub pservers: Option<Vec<String>>,
    /// The first few nodes that have never reported.
    pub missing: Vec<usize>,
    pub is_trained: bool,
    pub restarts: u64,
    /// Why the job ends, or why this node has no place in it.
    pub cause: Option<Cause>,
    /// The node may exit: no scheduler can now kill another before that knows the cause.
    pub may_leave: bool,
}

pub fn encode(value: &impl Serialize, pool: &Pool) -> Result<Message, Error> {
    let bytes = serde_json::to_vec(value).expect("messages have only names for keys");
    Ok(Message::new(Vec::new(), vec![pool.copy(&bytes)?]))
}

pub fn decode<T: DeserializeOwned>(message: &Message) -> Option<T> {
    serde_json::from_slice(message.body().first()?.as_slice()).ok()
}
