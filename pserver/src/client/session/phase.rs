//! The phases of a trainer's session. Each phase holds the data that exists only in that phase.

use std::sync::Arc;

use super::pulls::PendingPull;
use crate::Job;
use crate::wire::{RunInfo, Scope};

/// Where a trainer is between joining and leaving its job.
pub enum Phase {
    /// The trainer has not begun to join, so its connections open without a Hello.
    Outside,
    /// The trainer is taking its rank, for the first time or because it starts over.
    Joining(Joining),
    /// The trainer holds its rank, and every connection opens with a Hello.
    Member(Membership),
    /// The trainer is ending the job. It still says Hello, since only a rank may abort.
    Aborting,
    /// The trainer asks whether it may leave, or says goodbye. Neither needs a Hello.
    SayingGoodbye,
}

/// A join that is under way.
#[derive(Clone)]
pub struct Joining {
    pub job: Arc<Job>,
    /// The run that the shards hold, once one of them has named it.
    pub run: Option<RunInfo>,
    pub stage: JoinStage,
    /// Whether the trainer has held its rank before, so that its generation is settled.
    pub is_starting_over: bool,
}

/// The stages of a join. Each stage sends one kind of request to the shards.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum JoinStage {
    /// The shards say which tables or checkpoints they have.
    Surveying(Scope),
    /// Every shard builds its part of a new generation.
    Moving,
    /// Worker 0 must move the job, and then claims its rank.
    AwaitingMove,
    /// Every shard checks the job.
    Checking,
    /// One shard had no job while another had taken steps. The first reply may merely be old, so
    /// every shard checks again.
    Rechecking,
    /// Shard 0 is claimed alone, since it decides the id and the checkpoint period of a new run.
    CreatingRun,
    /// Every shard is claimed.
    Claiming,
    /// The shards have no checkpoint in common. Claim again, and have them fetch their object store's.
    Fetching,
}

/// What a trainer knows while it holds its rank.
pub struct Membership {
    pub job: Arc<Job>,
    pub run: RunInfo,
    pub step_state: StepState,
    /// How many of the trainer's ranks have closed their pushes of the present step.
    pub closed_ranks: u32,
    /// The latest step after which some rank has requested a checkpoint.
    pub checkpoint_request: Option<u64>,
    /// The latest version, up to the present step, that gets a checkpoint unless that is skipped.
    pub latest_possible_checkpoint: u64,
}

/// How far a member has come in its present step.
pub enum StepState {
    /// The trainer has joined or started over, and its caller has yet to fetch the saved states.
    MustResume {
        /// The states of the first ranks, which have been fetched.
        states: Vec<Vec<u8>>,
    },
    /// The trainer must pull before it pushes, which keeps it within one step of every shard.
    MustPull {
        /// The empty pull that stands in, if the caller pushes without having pulled.
        barrier: Option<PendingPull>,
    },
    /// Every shard has answered a pull at this step, so the trainer may push.
    Pulled {
        /// The tables in the parts of this step's push that were sent ahead.
        pushed_tables: Vec<usize>,
    },
    /// The job's last step has been pushed.
    Finished,
}

impl Phase {
    /// The run, once it is known and until the trainer leaves.
    pub fn run(&self) -> Option<RunInfo> {
        match self {
            Self::Joining(joining) => joining.run,
            Self::Member(member) => Some(member.run),
            Self::Outside | Self::Aborting | Self::SayingGoodbye => None,
        }
    }

    pub fn step_state(&self) -> Option<&StepState> {
        match self {
            Self::Member(member) => Some(&member.step_state),
            _ => None,
        }
    }

    /// The membership, for code that runs only while the trainer holds its rank.
    #[track_caller]
    pub fn expect_member(&mut self) -> &mut Membership {
        match self {
            Self::Member(member) => member,
            _ => panic!("this trainer does not hold its rank"),
        }
    }

    pub fn is_member(&self) -> bool {
        matches!(self, Self::Member(_))
    }

    /// Whether the caller must resume before it takes another step.
    pub fn must_resume(&self) -> bool {
        matches!(self, Self::Joining(_))
            || matches!(self.step_state(), Some(StepState::MustResume { .. }))
    }

    pub fn is_leaving(&self) -> bool {
        matches!(self, Self::Aborting | Self::SayingGoodbye)
    }

    /// Whether a new connection opens with a Hello.
    pub fn says_hello(&self) -> bool {
        matches!(self, Self::Member(_) | Self::Aborting)
    }
}
