//! The pushes that a trainer holds on to, so that it can send them again.

use std::collections::VecDeque;

use outrigger_transport::Message;

/// The number of pushes that are held however little memory is allowed: one that a shard may not
/// have applied, and the one after it.
const MIN_STEPS: usize = 2;

/// A trainer's recent pushes. Every push is sent from here, both the first time and in a replay.
pub struct PushLog {
    /// The oldest step that is held.
    first: u64,
    /// The closed pushes, from step `first` on.
    closed: VecDeque<LoggedPush>,
    /// The parts that were sent ahead in the step that is not closed yet.
    open: LoggedPush,
    /// The memory that the closed pushes take.
    bytes: u64,
    /// The limit on the number of closed pushes.
    max_steps: u64,
    /// The limit on `bytes`.
    max_bytes: u64,
}

/// The messages of one step's push.
#[derive(Default)]
struct LoggedPush {
    /// For each part, one message to each shard.
    parts: Vec<Vec<Message>>,
    bytes: u64,
}

/// Points at the next message in the push log that one shard is to get.
#[derive(Clone, Copy)]
pub struct ReplayCursor {
    pub step: u64,
    /// The index of the next part within the step's push.
    part: usize,
}

impl ReplayCursor {
    pub fn at(step: u64) -> Self {
        Self { step, part: 0 }
    }
}

impl PushLog {
    pub fn new(step: u64, max_steps: u64, max_bytes: u64) -> Self {
        Self {
            first: step,
            closed: VecDeque::new(),
            open: LoggedPush::default(),
            bytes: 0,
            max_steps,
            max_bytes,
        }
    }

    /// The oldest step that can be replayed.
    pub fn first(&self) -> u64 {
        self.first
    }

    /// The step that is not pushed yet.
    pub fn step(&self) -> u64 {
        self.first + self.closed.len() as u64
    }

    /// The memory that the closed pushes take.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn add_part(&mut self, messages: Vec<Message>) {
        self.open.bytes += messages.iter().map(Message::footprint).sum::<u64>();
        self.open.parts.push(messages);
    }

    /// Ends the step with a last part, and forgets what no longer fits.
    pub fn close_step(&mut self, messages: Vec<Message>) {
        self.add_part(messages);
        self.bytes += self.open.bytes;
        self.closed.push_back(std::mem::take(&mut self.open));
        while self.closed.len() > MIN_STEPS
            && (self.closed.len() as u64 > self.max_steps || self.bytes > self.max_bytes)
            && let Some(oldest) = self.closed.pop_front()
        {
            self.bytes -= oldest.bytes;
            self.first += 1;
        }
    }

    /// Gives the shard's message at the cursor, if there is one yet, and moves the cursor past it.
    pub fn next(&self, cursor: &mut ReplayCursor, shard: usize) -> Option<Message> {
        assert!((self.first..=self.step()).contains(&cursor.step), "the cursor has left the log");
        let closed = self.closed.get((cursor.step - self.first) as usize);
        let message = closed.unwrap_or(&self.open).parts.get(cursor.part)?[shard].clone();
        cursor.part += 1;
        if closed.is_some_and(|push| push.parts.len() == cursor.part) {
            *cursor = ReplayCursor::at(cursor.step + 1);
        }
        Some(message)
    }
}
