//! The pushes that a trainer holds on to, so that it can send them again.

use std::collections::VecDeque;

use outrigger_transport::Message;

/// However little memory is allowed: one that a shard may not have applied, and the next.
const FEWEST_STEPS: usize = 2;

pub struct PushLog {
    first: u64,
    /// The closed pushes, from step `first` on.
    closed: VecDeque<LoggedPush>,
    /// The parts so far of the push after those.
    open: LoggedPush,
    bytes: u64,
    most_steps: u64,
    most_bytes: u64,
}

#[derive(Default)]
struct LoggedPush {
    /// For each part, one message to each shard.
    parts: Vec<Vec<Message>>,
    bytes: u64,
}

/// The next message for one shard.
#[derive(Clone, Copy)]
pub struct ReplayCursor {
    pub step: u64,
    part: usize,
}

impl ReplayCursor {
    pub fn at(step: u64) -> Self {
        Self { step, part: 0 }
    }
}

impl PushLog {
    pub fn new(step: u64, most_steps: u64, most_bytes: u64) -> Self {
        Self {
            first: step,
            closed: VecDeque::new(),
            open: LoggedPush::default(),
            bytes: 0,
            most_steps,
            most_bytes,
        }
    }

    /// The oldest step that is held.
    pub fn first(&self) -> u64 {
        self.first
    }

    /// The step that is not pushed yet.
    pub fn step(&self) -> u64 {
        self.first + self.closed.len() as u64
    }

    /// Of the closed pushes.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn add_part(&mut self, messages: Vec<Message>) {
        self.open.bytes += messages.iter().map(Message::footprint).sum::<u64>();
        self.open.parts.push(messages);
    }

    /// Ends the step with a last part, and forgets what no longer fits.
    pub fn close(&mut self, messages: Vec<Message>) {
        self.add_part(messages);
        self.bytes += self.open.bytes;
        self.closed.push_back(std::mem::take(&mut self.open));
        while self.closed.len() > FEWEST_STEPS
            && (self.closed.len() as u64 > self.most_steps || self.bytes > self.most_bytes)
            && let Some(oldest) = self.closed.pop_front()
        {
            self.bytes -= oldest.bytes;
            self.first += 1;
        }
    }

    /// The message at the cursor, which moves on. The cursor's step must be held.
    pub fn next(&self, cursor: &mut ReplayCursor, shard: usize) -> Option<Message> {
        let closed = self.closed.get((cursor.step - self.first) as usize);
        let message = closed.unwrap_or(&self.open).parts.get(cursor.part)?[shard].clone();
        cursor.part += 1;
        if closed.is_some_and(|push| push.parts.len() == cursor.part) {
            *cursor = ReplayCursor::at(cursor.step + 1);
        }
        Some(message)
    }
}
