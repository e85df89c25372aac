//! The pulls that a trainer has in flight to one shard, and the buffers that their replies fill.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use outrigger_transport::{BufMut, Message, Pool};

use crate::vectors::copy_row;
use crate::wire::{Progress, Pulled};

/// Why a reply cannot be received, as a clause for messages.
type Problem = &'static str;

/// A pull that has been started. [`Client::wait`](crate::Client::wait) gives its result, and
/// dropping it gives the pull up.
#[derive(Debug)]
#[must_use = "dropping a pull gives it up"]
pub struct PendingPull(pub(super) Arc<PullPlan>);

/// What all shards' shares of one pull have in common.
#[derive(Debug)]
pub struct PullPlan {
    pub version: u64,
    /// For each part of the request, the index of the caller's `Want`.
    pub wants: Vec<usize>,
    /// For each sparse part, the bytes of a row. The sparse parts come first in the request.
    pub row_bytes: Vec<usize>,
}

/// One shard's share of a pull.
pub struct ShardPull {
    id: u64,
    version: u64,
    /// Dangles once the pull has been given up.
    plan: Weak<PullPlan>,
    /// A copy of [`PullPlan::row_bytes`], since a pull that was given up is still answered.
    row_bytes: Vec<usize>,
    request: Message,
    stage: PullStage,
    /// The bytes of each part's values.
    part_lens: Vec<usize>,
    /// The fragments of the result that have been received, in order. Once the pull is answered,
    /// there is one buffer for each part.
    filled: Vec<BufMut>,
    /// The fragments of the result that have yet to be received, in order.
    unfilled: VecDeque<BufMut>,
}

#[derive(Clone, Copy, PartialEq)]
enum PullStage {
    /// The request has not been sent on the present connection.
    Unsent,
    Sent,
    Answered(Progress),
}

/// The pulls to one shard that are in flight or not yet collected, oldest first.
#[derive(Default)]
pub struct ShardPulls {
    pulls: Vec<ShardPull>,
    /// The id of the pull whose reply is arriving, and how many of its fragments the link holds.
    arriving: Option<(u64, usize)>,
}

impl PendingPull {
    /// The step whose weights this pull gives.
    pub fn step(&self) -> u64 {
        self.0.version
    }
}

impl ShardPull {
    /// `pieces` has a buffer for each part of `request`.
    pub fn new(id: u64, pull: &PendingPull, request: Message, pieces: Vec<BufMut>) -> Self {
        Self {
            id,
            version: pull.step(),
            plan: Arc::downgrade(&pull.0),
            row_bytes: pull.0.row_bytes.clone(),
            request,
            stage: PullStage::Unsent,
            part_lens: pieces.iter().map(|piece| piece.len()).collect(),
            filled: Vec::with_capacity(pieces.len()),
            unfilled: pieces.into_iter().filter(|piece| !piece.is_empty()).collect(),
        }
    }

    fn is_wanted(&self) -> bool {
        self.plan.strong_count() > 0
    }

    fn is_answered(&self) -> bool {
        matches!(self.stage, PullStage::Answered(_))
    }

    fn unfilled_len(&self) -> u64 {
        self.unfilled.iter().map(|fragment| fragment.len() as u64).sum()
    }

    /// Takes the fragments for the next `len` bytes, which must be no more than are unfilled.
    fn take_fragments(&mut self, mut len: usize) -> Vec<BufMut> {
        let mut fragments = Vec::new();
        while len > 0 {
            let fragment = if self.unfilled[0].len() > len {
                self.unfilled[0].split_to(len)
            } else {
                self.unfilled.pop_front().expect("the front was just read")
            };
            len -= fragment.len();
            fragments.push(fragment);
        }
        fragments
    }

    /// The bytes of the positions and of the values of each sparse part's changed rows.
    fn patch_lens(&self, changed_rows: &[u64]) -> Option<Vec<usize>> {
        if ![0, self.row_bytes.len()].contains(&changed_rows.len()) {
            return None;
        }
        let mut lens = Vec::with_capacity(2 * changed_rows.len());
        for (part, &count) in changed_rows.iter().enumerate() {
            let row_bytes = self.row_bytes[part];
            if count > (self.part_lens[part] / row_bytes) as u64 {
                return None;
            }
            lens.extend([4, row_bytes].map(|bytes| bytes * count as usize));
        }
        Some(lens)
    }

    /// Joins the fragments of each part, and replaces the rows that changed after they were sent.
    fn complete(&mut self, progress: Progress, patches: &[BufMut]) -> Result<(), Problem> {
        let mut fragments = std::mem::take(&mut self.filled).into_iter();
        for &len in &self.part_lens {
            let mut piece = BufMut::default();
            while piece.len() < len {
                let next = fragments.next().expect("every fragment has been filled");
                piece.join(next).expect("fragments keep the order in which they were split");
            }
            self.filled.push(piece);
        }
        for (part, [positions, rows]) in patches.as_chunks().0.iter().enumerate() {
            let (targets, width) = (self.filled[part].as_mut_slice(), self.row_bytes[part] / 4);
            let rows = rows.as_slice::<f32>().chunks_exact(width);
            for (&position, row) in positions.as_slice::<u32>().iter().zip(rows) {
                let start = position as usize * width;
                let target = targets.get_mut(start..start + width);
                copy_row(target.ok_or("it sent a row that was not asked for")?, row);
            }
        }
        self.stage = PullStage::Answered(progress);
        Ok(())
    }
}

impl ShardPulls {
    pub fn add(&mut self, pull: ShardPull) {
        self.pulls.push(pull);
    }

    /// The next request to send, which then counts as sent.
    pub fn next_request(&mut self) -> Option<Message> {
        let is_due = |pull: &&mut ShardPull| pull.stage == PullStage::Unsent && pull.is_wanted();
        let pull = self.pulls.iter_mut().find(is_due)?;
        pull.stage = PullStage::Sent;
        Some(pull.request.clone())
    }

    /// The number of pulls that the caller still wants, and that the shard has not answered.
    pub fn awaited(&self) -> usize {
        self.pulls.iter().filter(|pull| pull.is_wanted() && !pull.is_answered()).count()
    }

    /// The number of unanswered pulls, including those that were sent and then given up.
    pub fn in_flight(&self) -> usize {
        let given_up = |pull: &&ShardPull| pull.stage == PullStage::Sent && !pull.is_wanted();
        self.awaited() + self.pulls.iter().filter(given_up).count()
    }

    /// Whether a pull of this version has been sent, and has yet to be answered.
    pub fn is_in_flight(&self, version: u64) -> bool {
        self.pulls.iter().any(|pull| pull.stage == PullStage::Sent && pull.version == version)
    }

    /// Gives up the pulls of the versions below `version`.
    pub fn give_up_before(&mut self, version: u64) {
        for pull in &mut self.pulls {
            if pull.version < version {
                pull.plan = Weak::new();
            }
        }
        self.free_given_up();
    }

    /// Frees the pulls that were given up. One that was sent stays until its replies have come.
    pub fn free_given_up(&mut self) {
        self.pulls.retain(|pull| pull.is_wanted() || pull.stage == PullStage::Sent);
    }

    /// Whether the shard has answered `pull`, or `None` if `pull` was collected or given up.
    pub fn has_answered(&self, pull: &PendingPull) -> Option<bool> {
        Some(self.pulls[self.position_of(pull)?].is_answered())
    }

    /// Takes the result of a pull that the shard has answered: a buffer for each part.
    pub fn collect(&mut self, pull: &PendingPull) -> (Progress, Vec<BufMut>) {
        let pull = self.pulls.remove(self.position_of(pull).expect("the pull is pending"));
        let PullStage::Answered(progress) = pull.stage else { panic!("the pull is unanswered") };
        (progress, pull.filled)
    }

    fn position_of(&self, pull: &PendingPull) -> Option<usize> {
        self.pulls.iter().position(|other| other.plan.as_ptr() == Arc::as_ptr(&pull.0))
    }

    fn sent(&mut self, id: u64) -> Option<&mut ShardPull> {
        self.pulls.iter_mut().find(|pull| pull.id == id && pull.stage == PullStage::Sent)
    }

    /// The buffers for a reply that brings the next `len` bytes of a pull. `None` if no pull in
    /// flight has room for them.
    pub fn buffers_for_values(&mut self, id: u64, len: u64) -> Option<Vec<BufMut>> {
        let pull = self.sent(id).filter(|pull| len <= pull.unfilled_len())?;
        let fragments = pull.take_fragments(len as usize);
        self.arriving = Some((id, fragments.len()));
        Some(fragments)
    }

    /// The buffers for a pull's last reply. `None` if the reply fits no pull in flight.
    pub fn buffers_for_last_reply(
        &mut self,
        reply: &Pulled,
        body_len: u64,
        pool: &Pool,
    ) -> Result<Option<Vec<BufMut>>, outrigger_transport::Error> {
        let Some(pull) = self.sent(reply.id) else { return Ok(None) };
        let Some(patch_lens) = pull.patch_lens(&reply.changed_rows) else { return Ok(None) };
        let values_len = pull.unfilled_len();
        if values_len + patch_lens.iter().sum::<usize>() as u64 != body_len {
            return Ok(None);
        }
        let patches = patch_lens.iter().map(|&len| pool.take(len));
        let patches = patches.collect::<Result<Vec<_>, _>>()?;
        let fragments = self.buffers_for_values(reply.id, values_len);
        Ok(fragments.map(|fragments| fragments.into_iter().chain(patches).collect()))
    }

    /// Takes back the filled buffers of a reply. `progress` is given with a pull's last reply.
    pub fn receive_body(
        &mut self,
        mut body: Vec<BufMut>,
        progress: Option<Progress>,
    ) -> Result<(), Problem> {
        let (id, fragments) = self.arriving.take().expect("a body follows its head");
        let pull = self.sent(id).expect("a pull stays while its reply arrives");
        pull.filled.extend(body.drain(..fragments));
        if let Some(progress) = progress {
            pull.complete(progress, &body)?;
            self.free_given_up();
        }
        Ok(())
    }

    /// Makes the unanswered pulls ready to be sent again, and forgets the values that they have
    /// received. `unfilled` has the buffers of a body that was arriving.
    pub fn handle_lost(&mut self, unfilled: Vec<BufMut>) -> Result<(), Problem> {
        if let Some((id, fragments)) = self.arriving.take() {
            if unfilled.len() < fragments {
                return Err("its connection ended, and the device kept its buffers");
            }
            let pull = self.sent(id).expect("a pull stays while its reply arrives");
            pull.filled.extend(unfilled.into_iter().take(fragments));
        }
        for pull in self.pulls.iter_mut().filter(|pull| pull.stage == PullStage::Sent) {
            pull.stage = PullStage::Unsent;
            pull.unfilled = pull.filled.drain(..).chain(pull.unfilled.drain(..)).collect();
        }
        self.free_given_up();
        Ok(())
    }
}
