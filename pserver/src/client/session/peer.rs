//! What a trainer knows of one shard, and the requests that it has pending there.

use std::io;
use std::time::Instant;

use outrigger_transport::{BufMut, Disconnect, Message, Pool};

use super::log::ReplayCursor;
use super::pulls::ShardPulls;
use crate::wire::{
    CopyPlace, Described, MAX_BLOB, MAX_STATE_BYTES, Progress, Pulled, Reply, RunInfo,
};
use crate::{Error, FailureKind};

/// A session's view of one shard: the connection, the shard's checkpoints, and the pending request.
#[derive(Default)]
pub struct ShardPeer {
    /// The name for messages, such as `shard 2 (node7:7164)`.
    pub name: String,
    pub address: String,
    /// Where the shard's second copy is, unless the job has only one pserver.
    pub copy: Option<CopyPlace>,
    pub connection: ConnectionState,
    /// Identifies the shard's process as of the latest connection.
    pub incarnation: Option<u64>,
    /// The shard's folder, once it has answered a Check.
    pub folder: String,
    /// The shards whose second copies this shard holds, once it has answered a Check.
    pub held_shards: Vec<u32>,
    /// Identifies the shard's folder, once it has answered a Claim.
    pub storage_id: u64,
    /// The shard's checkpoints, as it last listed them.
    pub checkpoints: Vec<u64>,
    /// The latest version at which the shard was known, on this connection, to be writing no
    /// checkpoint.
    pub idle_disk_version: u64,
    /// Whether the shard's last reply to a pull asked to skip periodic checkpoints.
    pub wants_pause: bool,
    /// Whether the shard was uploading a checkpoint, as of its latest reply to a pull.
    pub is_uploading: bool,
    /// The shard's newest checkpoint at its last greeting, if its version was behind that checkpoint.
    pub replay_target: Option<u64>,
    /// The first step that was never sent to the shard. Sending an earlier one is a replay.
    pub first_unsent_step: u64,
    /// The shard's version at its last greeting.
    pub greeted_version: u64,
    /// The connections that broke since the shard last answered or made progress, if any.
    pub flaps: Option<FlapCounter>,
    pub pulls: ShardPulls,
    /// The one request besides pulls that may be in flight.
    pub pending: Option<PendingRequest>,
    /// The reply to the last request and its body, until the caller collects them.
    pub reply: Option<(Reply, Vec<BufMut>)>,
    /// The reply whose body is on its way.
    pub arriving: Option<Reply>,
}

/// Counts the connections to a shard that have broken since it last answered or made progress.
pub struct FlapCounter {
    /// When the first of the connections broke.
    pub since: Instant,
    pub first_cause: String,
    pub count: u64,
}

/// How far a trainer's connection to one shard has come.
#[derive(Clone, Copy, Default)]
pub enum ConnectionState {
    #[default]
    Down,
    /// The connection is open. A trainer that holds its rank must say Hello before anything else.
    Fresh,
    /// Hello has been sent, and its reply has not come.
    Greeting,
    /// The shard has answered Hello, and gets the pushes from this cursor on.
    Ready(ReplayCursor),
}

/// A request that is sent again on each new connection, until it is answered.
pub struct PendingRequest {
    pub message: Message,
    pub expects: ExpectedReply,
    /// Whether the request has been sent on the present connection.
    pub is_sent: bool,
}

/// The kind of reply that answers a pending request, with what is needed to receive its body.
pub enum ExpectedReply {
    /// The job or, if the request allowed that, a reply that the shard has none.
    Job {
        allow_vacant: bool,
    },
    Surveyed,
    Resharded,
    Checked,
    /// The list of checkpoints, once the trainer has its ranks.
    Claimed,
    /// The list of checkpoints, once the shard has reached this version.
    Listed {
        version: u64,
    },
    Inspected,
    /// The rank's saved state.
    State,
    /// A page of a scan, with up to `limit` rows of `width` values.
    Rows {
        limit: u64,
        width: u64,
    },
    /// A Farewell. A Refused or an Aborted will do as well, since the trainer is leaving.
    Farewell,
}

impl ShardPeer {
    pub fn new(name: String) -> Self {
        Self { name, ..Self::default() }
    }

    pub fn is_down(&self) -> bool {
        matches!(self.connection, ConnectionState::Down)
    }

    /// The run that the shard named in its reply to Check, if it has a job.
    pub fn checked_run(&self) -> Option<RunInfo> {
        match &self.reply {
            Some((Reply::Checked(checked), _)) => checked.run,
            _ => None,
        }
    }

    /// The version that the shard named in its reply to Check.
    pub fn checked_version(&self) -> u64 {
        match &self.reply {
            Some((Reply::Checked(checked), _)) => checked.version,
            _ => 0,
        }
    }

    /// Decodes the head of a reply, and gives the buffers for its body.
    pub fn receive_head(
        &mut self,
        head: &[u8],
        body_len: u64,
        pool: &Pool,
    ) -> Result<Vec<BufMut>, Disconnect> {
        let reply = Reply::from_head(head)
            .ok_or_else(|| Disconnect::Protocol("an unknown answer".into()))?;
        let buffers = self.buffers_for(&reply, body_len, pool)?;
        self.arriving = Some(reply);
        Ok(buffers)
    }

    /// Fails unless the reply and the length of its body fit the pending request.
    fn buffers_for(
        &mut self,
        reply: &Reply,
        body_len: u64,
        pool: &Pool,
    ) -> Result<Vec<BufMut>, Disconnect> {
        use ExpectedReply as Expected;
        let sent = self.pending.as_mut().filter(|pending| pending.is_sent);
        let allocate = |len: u64| pool.take(len as usize).map_err(io::Error::other);
        let misfit = || Disconnect::Protocol("a reply that fits no request".into());
        match (reply, sent.map(|pending| &mut pending.expects), body_len) {
            (Reply::Greeted(_), _, 0) if matches!(self.connection, ConnectionState::Greeting) => {
                Ok(Vec::new())
            }
            (Reply::Waiting(_) | Reply::Refused(_) | Reply::Aborted(_), _, 0)
            | (
                Reply::Described(Described { is_vacant: true }),
                Some(Expected::Job { allow_vacant: true }),
                0,
            )
            | (Reply::Resharded(_), Some(Expected::Resharded), 0)
            | (
                Reply::Outdated(_),
                Some(Expected::Resharded | Expected::Checked | Expected::Claimed),
                0,
            )
            | (Reply::Checked(_), Some(Expected::Checked), 0)
            | (Reply::Listed(_), Some(Expected::Claimed | Expected::Listed { .. }), 0)
            | (Reply::Inspected(_), Some(Expected::Inspected), 0)
            | (Reply::Farewell(_), Some(Expected::Farewell), 0) => Ok(Vec::new()),
            (
                Reply::Described(Described { is_vacant: false }),
                Some(Expected::Job { .. }),
                ..=MAX_BLOB,
            )
            | (Reply::Surveyed(_), Some(Expected::Surveyed), ..=MAX_BLOB)
            | (Reply::Pulled(Pulled { id: 0, .. }), Some(Expected::State), ..=MAX_STATE_BYTES) => {
                Ok(vec![allocate(body_len)?])
            }
            (Reply::Values(pull), _, _) => {
                self.pulls.buffers_for_values(pull.id, body_len).ok_or_else(misfit)
            }
            (Reply::Pulled(pulled), _, _) => {
                let buffers = self.pulls.buffers_for_last_reply(pulled, body_len, pool);
                buffers.map_err(io::Error::other)?.ok_or_else(misfit)
            }
            (Reply::Scanned(page), Some(Expected::Rows { limit, width }), _)
                if page.rows <= *limit && page.rows * (8 + 4 * *width) == body_len =>
            {
                Ok(vec![allocate(8 * page.rows)?, allocate(4 * *width * page.rows)?])
            }
            _ => Err(misfit()),
        }
    }

    /// Takes the body of a reply to a pull. `progress` is given with the pull's last reply.
    pub fn receive_values(
        &mut self,
        body: Vec<BufMut>,
        progress: Option<Progress>,
    ) -> Result<(), Error> {
        let received = self.pulls.receive_body(body, progress);
        received.map_err(|problem| self.give_up(FailureKind::Other, problem))
    }

    /// Records the end of the connection, and makes the pending requests ready to be sent again.
    /// `unfilled` has the buffers of a body that was arriving. Fails if a pull has lost any of them.
    pub fn go_down(&mut self, unfilled: Vec<BufMut>) -> Result<(), Error> {
        self.connection = ConnectionState::Down;
        self.arriving = None;
        self.idle_disk_version = 0;
        if let Some(pending) = &mut self.pending {
            pending.is_sent = false;
        }
        let recovered = self.pulls.handle_lost(unfilled);
        recovered.map_err(|problem| self.give_up(FailureKind::Other, problem))
    }

    /// The error with which a trainer gives up on this shard.
    pub fn give_up(&self, kind: FailureKind, cause: &str) -> Error {
        Error::gave_up(kind, format!("cannot go on with {}: {cause}", self.name))
    }
}
