//! The pushes that a trainer holds on to, so that it can send them again.

use std::collections::VecDeque;

use outrigger_transport::Message;

/// The number of pushes that are held however little memory is allowed: one that a shard may not
/// have applied, and the one after it.
const MIN_STEPS: usize = 2;
/// About the memory that a pooled buffer takes besides its bytes, which matters for tiny pushes.
const BUFFER_OVERHEAD: u64 = 128;
/// A log with needless pushes gets shorter by one push in this many steps.
const SHRINK_PERIOD: u64 = 16;

/// A trainer's recent pushes. Every push is sent from here, both the first time and in a replay.
///
/// As far as its memory allows, the log holds the pushes since the last common checkpoint, and at
/// least those of two periods.
pub struct PushLog {
    /// The oldest step that is held.
    first: u64,
    /// The closed pushes, from step `first` on.
    closed: VecDeque<LoggedPush>,
    /// The parts that were sent ahead in the step that is not closed yet.
    open: LoggedPush,
    /// The fewest steps from one periodic checkpoint to the next.
    period: u64,
    /// The limit on the memory of the closed pushes.
    max_bytes: u64,
    last_common_checkpoint: u64,
    /// The memory of the pushes that were made while the last common checkpoint was being written.
    bytes_during_write: u64,
    /// The memory of the largest push so far.
    largest_push: u64,
}

/// The messages of one step's push.
#[derive(Default)]
struct LoggedPush {
    /// For each part, one message to each shard.
    parts: Vec<Vec<Message>>,
    /// The memory of all earlier pushes, including those that have been forgotten.
    bytes_before: u64,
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
    pub fn new(step: u64, period: u64, max_bytes: u64) -> Self {
        Self {
            first: step,
            closed: VecDeque::new(),
            open: LoggedPush::default(),
            period,
            max_bytes,
            last_common_checkpoint: step,
            bytes_during_write: 0,
            largest_push: 0,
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
        self.bytes_from(self.first)
    }

    /// The memory of the held pushes from `step` on.
    fn bytes_from(&self, step: u64) -> u64 {
        let push = self.closed.get(step.saturating_sub(self.first) as usize);
        push.map_or(0, |push| self.open.bytes_before - push.bytes_before)
    }

    /// The memory that the next `steps` pushes will take, judged by the latest ones.
    fn expected_bytes(&self, steps: u64) -> u64 {
        let count = steps.min(self.closed.len() as u64);
        (self.bytes_from(self.step() - count) / count.max(1)).saturating_mul(steps)
    }

    /// Whether `bytes` more fit beside the pushes since the last common checkpoint.
    fn has_room_for(&self, bytes: u64) -> bool {
        self.bytes_from(self.last_common_checkpoint).saturating_add(bytes) <= self.max_bytes
    }

    /// Whether a push since the last common checkpoint has been forgotten for lack of memory.
    pub fn has_overflowed(&self) -> bool {
        self.first > self.last_common_checkpoint
    }

    /// Whether the next push might overflow the log, only because checkpoints have been skipped.
    pub fn is_full_from_skipping(&self) -> bool {
        self.step() - self.last_common_checkpoint >= self.period.saturating_mul(2)
            && !self.has_overflowed()
            && !self.has_room_for(self.largest_push.saturating_mul(2))
    }

    /// Whether there is room for this step's push, for one more period, and for the pushes that are
    /// made while a checkpoint is then written. A log with no memory has no replay to protect.
    pub fn can_wait_a_period(&self) -> bool {
        let more = self.expected_bytes(self.period).saturating_add(self.largest_push);
        let fits = self.has_room_for(more.saturating_add(self.bytes_during_write));
        self.max_bytes == 0 || (fits && !self.has_overflowed())
    }

    /// Records that every shard has the checkpoint of `version`, which is at most the present step.
    pub fn note_common_checkpoint(&mut self, version: u64) {
        if version > self.last_common_checkpoint {
            self.last_common_checkpoint = version;
            self.bytes_during_write = self.bytes_from(version);
        }
    }

    /// Whether the log has a message at the cursor.
    pub fn has_next(&self, cursor: ReplayCursor) -> bool {
        cursor.step < self.step() || cursor.part < self.open.parts.len()
    }

    pub fn add_part(&mut self, messages: Vec<Message>) {
        self.open.parts.push(messages);
    }

    /// Ends the step with a last part, and forgets what no longer fits.
    pub fn close_step(&mut self, messages: Vec<Message>) {
        self.add_part(messages);
        let bytes: u64 = self.open.parts.iter().flatten().map(memory_of).sum();
        self.largest_push = self.largest_push.max(bytes);
        let next = LoggedPush { parts: Vec::new(), bytes_before: self.open.bytes_before + bytes };
        self.closed.push_back(std::mem::replace(&mut self.open, next));
        // Two periods reach back to the checkpoint before the last, in case the last is damaged.
        let two_periods_ago = self.step().saturating_sub(self.period.saturating_mul(2));
        let oldest_needed = self.last_common_checkpoint.min(two_periods_ago);
        // Forget needless pushes hardly faster than new ones come. The pool would free the memory of
        // many, and the next pushes would have to fault it in again.
        let most_forgotten = 1 + u64::from(self.step().is_multiple_of(SHRINK_PERIOD));
        let oldest_kept = oldest_needed.min(self.first + most_forgotten);
        while self.closed.len() > MIN_STEPS
            && (self.first < oldest_kept || self.bytes() > self.max_bytes)
        {
            self.closed.pop_front();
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

fn memory_of(message: &Message) -> u64 {
    message.footprint() + BUFFER_OVERHEAD * message.body().len() as u64
}

#[cfg(test)]
mod tests {
    use outrigger_transport::Pool;

    use super::*;
    use crate::wire::Request;

    fn message() -> Message {
        Request::Echo(Default::default()).with_body(vec![Pool::new().take(4096).unwrap().freeze()])
    }

    /// A log with a period of 3 steps, and the memory for this many pushes.
    fn log_for(pushes: u64) -> PushLog {
        PushLog::new(0, 3, pushes * memory_of(&message()))
    }

    fn push_until(log: &mut PushLog, step: u64) {
        while log.step() < step {
            log.close_step(vec![message()]);
        }
    }

    #[test]
    fn a_log_reaches_back_to_the_last_common_checkpoint_and_at_least_two_periods() {
        let mut log = log_for(100);
        push_until(&mut log, 20);
        assert_eq!(log.first(), 0);
        log.note_common_checkpoint(18);
        push_until(&mut log, 23);
        assert_eq!((log.first(), log.bytes()), (3, 20 * memory_of(&message())));
        push_until(&mut log, 50);
        assert_eq!((log.first(), log.has_overflowed()), (18, false));

        let mut log = log_for(100);
        for step in 1..20 {
            log.note_common_checkpoint((step - 1) / 3 * 3);
            push_until(&mut log, step);
            assert_eq!(log.first(), step.saturating_sub(6));
        }
    }

    #[test]
    fn a_log_shrinks_again_after_one_long_pause() {
        let mut log = log_for(100);
        push_until(&mut log, 50);
        for step in 51..1000 {
            log.note_common_checkpoint(step - 1);
            push_until(&mut log, step);
        }
        assert_eq!(log.first(), 993);
    }

    #[test]
    fn a_checkpoint_is_put_off_only_while_its_write_would_still_fit() {
        let mut log = log_for(12);
        let answers_at = |log: &mut PushLog, steps: [u64; 2]| {
            steps.map(|step| {
                push_until(log, step);
                log.can_wait_a_period()
            })
        };
        assert_eq!(answers_at(&mut log, [8, 11]), [true, false]);
        assert!(log.is_full_from_skipping());
        push_until(&mut log, 12);

        // The checkpoint of version 9 took three steps to write, so the next one is due sooner.
        log.note_common_checkpoint(9);
        assert_eq!(answers_at(&mut log, [14, 17]), [true, false]);
    }

    #[test]
    fn a_log_that_is_too_small_for_two_periods_never_holds_steps_up() {
        let mut log = log_for(5);
        for step in 0..20 {
            push_until(&mut log, step);
            assert_eq!((log.is_full_from_skipping(), log.has_overflowed()), (false, step > 5));
        }
        assert!(!log.can_wait_a_period() && log_for(0).can_wait_a_period());
    }
}
