//! Names the processes of a job.

use std::fmt;

/// One process of a job, by its role and number. The name stays the same through restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Process {
    /// The pserver at this position in the job's list.
    Pserver(usize),
    /// The trainer with this rank.
    Trainer(usize),
    /// A server that a benchmark or a soak test has started to answer its traffic.
    BenchServer(usize),
}

impl Process {
    pub fn is_pserver(self) -> bool {
        matches!(self, Self::Pserver(_))
    }

    pub fn is_trainer(self) -> bool {
        matches!(self, Self::Trainer(_))
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pserver(index) => write!(f, "pserver {index}"),
            Self::Trainer(rank) => write!(f, "trainer {rank}"),
            Self::BenchServer(index) => write!(f, "bench server {index}"),
        }
    }
}
