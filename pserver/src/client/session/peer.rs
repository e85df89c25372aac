//! What a trainer knows of one shard, and the one question that it may have open there.

use std::time::Instant;

use outrigger_transport::{BufMut, Disconnect, Message, Pool};

use super::log::ReplayCursor;
use crate::wire::{Described, MAX_BLOB, Reply};

pub struct ShardPeer {
    /// Such as `shard 2 (node7:7164)`.
    pub name: String,
    pub stage: ConnectionState,
    pub incarnation: Option<u64>,
    /// The shard's folder, once it has answered a check.
    pub folder: String,
    pub storage_id: u64,
    /// Its latest list.
    pub checkpoints: Vec<u64>,
    /// Its newest checkpoint at the last hello, if it was behind that.
    pub replays_towards: Option<u64>,
    /// The first step that was never sent to it.
    pub unsent: u64,
    /// The version in its last greeting.
    pub greeted_at: u64,
    /// Its connections that have broken since it last answered or moved on.
    pub flaps: Option<FlapCounter>,
    pub pending: Option<PendingRequest>,
    pub reply: Option<(Reply, Vec<BufMut>)>,
    /// The answer whose body is on its way.
    pub arriving: Option<Reply>,
}

pub struct FlapCounter {
    pub since: Instant,
    pub first_cause: String,
    pub count: u64,
}

#[derive(Clone, Copy)]
pub enum ConnectionState {
    Down,
    /// Connected. A member must say hello before anything else.
    Fresh,
    Greeting,
    Ready(ReplayCursor),
}

/// A request that is sent again on each new connection, until it is answered.
pub struct PendingRequest {
    pub message: Message,
    pub expects: ExpectedReply,
    pub is_sent: bool,
}

pub enum ExpectedReply {
    /// The job or, if the request allowed that, word that the shard has none.
    Job {
        allow_vacant: bool,
    },
    Checked,
    Listed,
    /// Weights, for these buffers. The channel has them while the body arrives.
    Weights {
        pieces: Vec<BufMut>,
        count: usize,
    },
    State,
    Rows {
        limit: u64,
        width: u64,
    },
    /// A farewell, or the end of the connection.
    Parting,
}

impl ShardPeer {
    pub fn new(name: String) -> Self {
        Self {
            name,
            stage: ConnectionState::Down,
            incarnation: None,
            folder: String::new(),
            storage_id: 0,
            checkpoints: Vec::new(),
            replays_towards: None,
            unsent: 0,
            greeted_at: 0,
            flaps: None,
            pending: None,
            reply: None,
            arriving: None,
        }
    }

    /// Whether a pull is open, or answered and not yet collected.
    pub fn is_pulling(&self) -> bool {
        matches!(self.pending, Some(PendingRequest { expects: ExpectedReply::Weights { .. }, .. }))
            || matches!(self.reply, Some((Reply::Pulled(_), _)))
    }

    /// Checks an answer against the open question, and gives the buffers for its body.
    pub fn land(
        &mut self,
        answer: &Reply,
        body_len: u64,
        pool: &Pool,
    ) -> Result<Vec<BufMut>, Disconnect> {
        let expects = self
            .pending
            .as_mut()
            .filter(|pending| pending.is_sent)
            .map(|pending| &mut pending.expects);
        let take = |len: u64| pool.take(len as usize).map_err(std::io::Error::other);
        match (answer, expects, body_len) {
            (Reply::Greeted(_), _, 0) if matches!(self.stage, ConnectionState::Greeting) => {
                Ok(Vec::new())
            }
            (Reply::Waiting(_) | Reply::Refused(_) | Reply::Aborted(_), _, 0)
            | (
                Reply::Described(Described { is_vacant: true }),
                Some(ExpectedReply::Job { allow_vacant: true }),
                0,
            )
            | (Reply::Checked(_), Some(ExpectedReply::Checked), 0)
            | (Reply::Listed(_), Some(ExpectedReply::Listed), 0)
            | (Reply::Farewell(_), Some(ExpectedReply::Parting), 0) => Ok(Vec::new()),
            (
                Reply::Described(Described { is_vacant: false }),
                Some(ExpectedReply::Job { .. }),
                ..=MAX_BLOB,
            )
            | (Reply::Pulled(_), Some(ExpectedReply::State), ..=MAX_BLOB) => {
                Ok(vec![take(body_len)?])
            }
            (Reply::Pulled(_), Some(ExpectedReply::Weights { pieces, .. }), _)
                if pieces.iter().map(|piece| piece.len() as u64).sum::<u64>() == body_len =>
            {
                Ok(std::mem::take(pieces))
            }
            (Reply::Scanned(page), Some(ExpectedReply::Rows { limit, width }), _)
                if page.rows <= *limit && page.rows * (8 + 4 * *width) == body_len =>
            {
                Ok(vec![take(8 * page.rows)?, take(4 * *width * page.rows)?])
            }
            _ => Err(Disconnect::Protocol("an answer that fits no question".into())),
        }
    }

    /// Notes the end of the connection. Says whether the open question can be asked again.
    pub fn go_down(&mut self, unfilled: Vec<BufMut>) -> bool {
        self.stage = ConnectionState::Down;
        let was_arriving = self.arriving.take();
        let Some(pending) = &mut self.pending else { return true };
        pending.is_sent = false;
        match &mut pending.expects {
            ExpectedReply::Weights { pieces, count }
                if matches!(was_arriving, Some(Reply::Pulled(_))) =>
            {
                *pieces = unfilled;
                pieces.len() == *count
            }
            _ => true,
        }
    }
}
