//! A table whose right value is known at every version, so that each update can be counted.
//!
//! Every shard holds a page of cells: a short ring for each rank, and a few that all ranks share.
//! At each step a rank adds 1 to the next cell of its ring and a small integer to each shared one.
//! Every pull is checked, so a wrong cell of a ring names the rank, the shard and the step.

use super::audit::Audit;
use crate::hash::{hash, mix};

/// The number of cells in each rank's ring.
const RING_CELLS: u64 = 8;
/// The number of cells on each shard that all ranks add to.
const SHARED_CELLS: usize = 4;
/// A ring's cell goes back to 0 here, long before an `f32` would round it.
const WRAP_AT: u64 = 1 << 16;

/// The layout of a counting table, which gives the right value of each cell at each version.
pub struct Ledger {
    ranks: u64,
    shards: usize,
    /// The cells of one shard. Every shard has the same layout.
    page: Vec<Cell>,
}

/// One counter: a slot in one rank's own ring, or a counter that all ranks add to.
#[derive(Clone, Copy)]
enum Cell {
    Own { rank: u64, slot: u64 },
    Shared(u64),
}

impl Cell {
    /// What `pusher` has added in the steps before `version`.
    fn added_by(self, pusher: u64, version: u64) -> i64 {
        match self {
            Self::Own { rank, .. } if rank != pusher => 0,
            Self::Own { slot, .. } => {
                (version.saturating_sub(slot).div_ceil(RING_CELLS) % WRAP_AT) as i64
            }
            Self::Shared(_) if version == 0 => 0,
            Self::Shared(index) => (hash([index, pusher, version]) % 1024) as i64,
        }
    }

    /// What `pusher` adds to the cell in `step`.
    fn increment(self, pusher: u64, step: u64) -> f32 {
        (self.added_by(pusher, step + 1) - self.added_by(pusher, step)) as f32
    }
}

impl Ledger {
    pub fn new(ranks: u32, shards: usize) -> Self {
        let rings = (0..ranks.into())
            .flat_map(|rank| (0..RING_CELLS).map(move |slot| Cell::Own { rank, slot }));
        let page = rings.chain((0..SHARED_CELLS as u64).map(Cell::Shared)).collect();
        Self { ranks: ranks.into(), shards, page }
    }

    /// The number of cells on all shards. A dense table of this length splits into one page a
    /// shard.
    pub fn len(&self) -> usize {
        self.shards * self.page.len()
    }

    /// The keys of the sparse ledger: one for each cell, chosen so that it hashes to the cell's
    /// shard.
    pub fn keys(&self) -> Vec<u64> {
        let shard_of = |key| ((u128::from(mix(key)) * self.shards as u128) >> 64) as usize;
        let page = |shard| (0..).filter(move |&key| shard_of(key) == shard).take(self.page.len());
        (0..self.shards).flat_map(page).collect()
    }

    /// What a rank adds to each cell in a step.
    pub fn increments(&self, rank: u32, step: u64) -> Vec<f32> {
        let page: Vec<_> = self.page.iter().map(|cell| cell.increment(rank.into(), step)).collect();
        page.repeat(self.shards)
    }

    /// Checks both tables, which must hold exactly the steps before `version`.
    pub fn audit(&self, version: u64, dense: &[f32], sparse: &[f32]) -> Audit {
        let mut audit = Audit { steps: version, ..Audit::default() };
        for (position, &cell) in self.page.iter().enumerate() {
            let expected =
                (0..self.ranks).map(|rank| cell.added_by(rank, version)).sum::<i64>() as f32;
            for shard in 0..self.shards {
                let index = shard * self.page.len() + position;
                let (mut lost, mut doubled) = (0, 0);
                for (table, found) in [("dense", dense[index]), ("sparse", sparse[index])] {
                    if found == expected {
                        continue;
                    }
                    let finding = match explain_excess(cell, version, found - expected) {
                        Some((rank, step, times)) => {
                            lost = lost.max(u64::from(times == 0));
                            doubled = doubled.max(times.saturating_sub(1));
                            format!("applied rank {rank}'s push of step {step} {times} times")
                        }
                        None => format!("has {found} for {expected} in cell {position}"),
                    };
                    let place = format!("the {table} ledger of shard {shard} at version {version}");
                    audit.findings.push(format!("{place} {finding}"));
                }
                audit.lost += lost;
                audit.doubled += doubled;
            }
        }
        audit.sent = version * self.ranks * self.shards as u64;
        audit.applied = audit.sent - audit.lost + audit.doubled;
        audit
    }
}

/// Explains a cell that is `excess` above its expected value. Returns the rank and the step of the
/// last push to the cell, and how many times that push must have been applied.
fn explain_excess(cell: Cell, version: u64, excess: f32) -> Option<(u64, u64, u64)> {
    let Cell::Own { rank, slot } = cell else { return None };
    let step = slot + version.checked_sub(slot + 1)? / RING_CELLS * RING_CELLS;
    let times = 1.0 + excess / cell.increment(rank, step);
    ((0.0..WRAP_AT as f32).contains(&times) && times.fract() == 0.0).then_some((
        rank,
        step,
        times as u64,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two ranks on one shard, after 11 steps.
    fn counted_by_hand() -> (Ledger, Vec<f32>) {
        let ledger = Ledger::new(2, 1);
        let mut cells = [2.0, 2.0, 2.0, 1.0, 1.0, 1.0, 1.0, 1.0].repeat(2);
        let pushes = || (0..11).flat_map(|step| [0, 1].map(|rank| ledger.increments(rank, step)));
        cells.extend((16..20).map(|cell| pushes().map(|push| push[cell]).sum::<f32>()));
        (ledger, cells)
    }

    #[test]
    fn a_wrong_cell_names_its_rank_step_and_shard() {
        let (ledger, expected) = counted_by_hand();
        assert_eq!(ledger.audit(11, &expected, &expected).findings, [""; 0]);

        let (mut dense, mut sparse) = (expected.clone(), expected);
        dense[2] = 1.0;
        sparse[8 + 7] = 2.0;
        let audit = ledger.audit(11, &dense, &sparse);
        assert_eq!((audit.sent, audit.applied, audit.lost, audit.doubled), (22, 22, 1, 1));
        assert_eq!(
            audit.findings,
            [
                "the dense ledger of shard 0 at version 11 applied rank 0's push of step 10 0 times",
                "the sparse ledger of shard 0 at version 11 applied rank 1's push of step 7 2 times"
            ]
        );
    }

    #[test]
    fn another_version_a_wrong_shared_cell_and_a_nan_are_findings() {
        let (ledger, expected) = counted_by_hand();
        for version in [0, 10, 12, 19] {
            assert!(!ledger.audit(version, &expected, &expected).findings.is_empty());
        }
        for (cell, change) in [(17, 1.0), (3, f32::NAN)] {
            let mut wrong = expected.clone();
            wrong[cell] += change;
            assert_eq!(ledger.audit(11, &expected, &wrong).findings.len(), 1);
        }
    }

    #[test]
    fn cells_stay_exact_however_long_the_run() {
        let cell = Cell::Own { rank: 0, slot: 0 };
        assert_eq!(cell.added_by(0, 8 * 65_535), 65_535);
        assert_eq!(cell.increment(0, 8 * 65_535), -65_535.0);
        assert_eq!(explain_excess(cell, 8 * 65_535 + 1, 65_535.0), Some((0, 8 * 65_535, 0)));
    }
}
