//! What a trainer knows of one shard, and the one question that it may have open there.

use std::time::Instant;

use outrigger_transport::{BufMut, Disconnect, Message, Pool};

use super::log::Cursor;
use crate::wire::{Answer, Described, MAX_BLOB};

pub struct Peer {
    /// Such as `shard 2 (node7:7164)`.
    pub name: String,
    pub stage: Stage,
    pub incarnation: Option<u64>,
    /// The shard's folder, once it has answered a check.
    pub folder: String,
    pub origin: u64,
    /// Its latest list.
    pub checkpoints: Vec<u64>,
    /// Its newest checkpoint at the last hello, if it was behind that.
    pub replays_towards: Option<u64>,
    /// The first step that was never sent to it.
    pub unsent: u64,
    /// The version in its last greeting.
    pub greeted_at: u64,
    /// Its connections that have broken since it last answered or moved on.
    pub futile: Option<Futile>,
    pub question: Option<Question>,
    pub reply: Option<(Answer, Vec<BufMut>)>,
    /// The answer whose body is on its way.
    pub arriving: Option<Answer>,
}

pub struct Futile {
    pub since: Instant,
    pub first_cause: String,
    pub count: u64,
}

#[derive(Clone, Copy)]
pub enum Stage {
    Down,
    /// Connected. A member must say hello before anything else.
    Fresh,
    Greeting,
    Ready(Cursor),
}

/// A request that is sent again on each new connection, until it is answered.
pub struct Question {
    pub message: Message,
    pub expects: Expects,
    pub is_sent: bool,
}

pub enum Expects {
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

impl Peer {
    pub fn new(name: String) -> Self {
        Self {
            name,
            stage: Stage::Down,
            incarnation: None,
            folder: String::new(),
            origin: 0,
            checkpoints: Vec::new(),
            replays_towards: None,
            unsent: 0,
            greeted_at: 0,
            futile: None,
            question: None,
            reply: None,
            arriving: None,
        }
    }

    /// Whether a pull is open, or answered and not yet collected.
    pub fn is_pulling(&self) -> bool {
        matches!(self.question, Some(Question { expects: Expects::Weights { .. }, .. }))
            || matches!(self.reply, Some((Answer::Pulled(_), _)))
    }

    /// Checks an answer against the open question, and gives the buffers for its body.
    pub fn land(
        &mut self,
        answer: &Answer,
        body_len: u64,
        pool: &Pool,
    ) -> Result<Vec<BufMut>, Disconnect> {
        let expects = self
            .question
            .as_mut()
            .filter(|question| question.is_sent)
            .map(|question| &mut question.expects);
        let take = |len: u64| pool.take(len as usize).map_err(std::io::Error::other);
        match (answer, expects, body_len) {
            (Answer::Greeted(_), _, 0) if matches!(self.stage, Stage::Greeting) => Ok(Vec::new()),
            (Answer::Waiting(_) | Answer::Refused(_) | Answer::Aborted(_), _, 0)
            | (
                Answer::Described(Described { is_vacant: true }),
                Some(Expects::Job { allow_vacant: true }),
                0,
            )
            | (Answer::Checked(_), Some(Expects::Checked), 0)
            | (Answer::Listed(_), Some(Expects::Listed), 0)
            | (Answer::Farewell(_), Some(Expects::Parting), 0) => Ok(Vec::new()),
            (
                Answer::Described(Described { is_vacant: false }),
                Some(Expects::Job { .. }),
                ..=MAX_BLOB,
            )
            | (Answer::Pulled(_), Some(Expects::State), ..=MAX_BLOB) => Ok(vec![take(body_len)?]),
            (Answer::Pulled(_), Some(Expects::Weights { pieces, .. }), _)
                if pieces.iter().map(|piece| piece.len() as u64).sum::<u64>() == body_len =>
            {
                Ok(std::mem::take(pieces))
            }
            (Answer::Scanned(page), Some(Expects::Rows { limit, width }), _)
                if page.rows <= *limit && page.rows * (8 + 4 * *width) == body_len =>
            {
                Ok(vec![take(8 * page.rows)?, take(4 * *width * page.rows)?])
            }
            _ => Err(Disconnect::Protocol("an answer that fits no question".into())),
        }
    }

    /// Notes the end of the connection. Says whether the open question can be asked again.
    pub fn go_down(&mut self, unfilled: Vec<BufMut>) -> bool {
        self.stage = Stage::Down;
        let was_arriving = self.arriving.take();
        let Some(question) = &mut self.question else { return true };
        question.is_sent = false;
        match &mut question.expects {
            Expects::Weights { pieces, count }
                if matches!(was_arriving, Some(Answer::Pulled(_))) =>
            {
                *pieces = unfilled;
                pieces.len() == *count
            }
            _ => true,
        }
    }
}
