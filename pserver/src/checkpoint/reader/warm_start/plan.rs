//! Cuts a warm start into load steps, and shares them among the ranks.
//!
//! The cut depends only on the checkpoints' manifests and the new job, so every rank and every
//! restart comes to the same one.

use std::ops::Range;

use super::WarmStart;
use crate::store::{KEY_LEN, RowSet};
use crate::wire::Content;
use crate::{Error, Job, Shape};

/// A rank sends at most this in a step, or one plane of a dense table.
const STEP_BYTES: u64 = 16 << 20;

/// One table's share of a step.
pub struct PlannedPart {
    pub table: usize,
    pub earlier_table: usize,
    pub content: Content,
    /// For rows and counters: an earlier shard, and which of its live ones. It may have fewer.
    pub rows: Option<(usize, Range<u64>)>,
}

#[derive(Default)]
struct StepPacker {
    steps: Vec<Vec<PlannedPart>>,
    /// What the last step can still take.
    room: u64,
}

/// This rank's pieces for each step.
pub fn plan(earlier: &WarmStart, job: &Job, rank: u32) -> Result<Vec<Vec<PlannedPart>>, Error> {
    let mut pairs = Vec::new();
    for (index, table) in job.tables.iter().enumerate() {
        pairs.extend(earlier.match_table(table)?.map(|earlier| (index, table, earlier)));
    }
    for &(_, table, earlier_table) in &pairs {
        let was = (earlier.job.seed, earlier.job.tables[earlier_table].init);
        if matches!(table.shape, Shape::Sparse { rows: Some(_), .. })
            && was != (job.seed, table.init)
        {
            tracing::warn!(
                "the rows of table {:?} that were never trained get new first values, since the seed or init has changed",
                table.name
            );
        }
    }
    let mut ranks: Vec<_> = (0..job.trainers).map(|_| StepPacker::default()).collect();
    for content in Content::PLANES {
        for &(index, table, earlier_table) in &pairs {
            if let (Shape::Dense { len }, Some(_)) = (table.shape, content.width(table)) {
                let piece = PlannedPart { table: index, earlier_table, content, rows: None };
                ranks[index % job.trainers as usize].add(piece, 4 * len);
            }
        }
    }
    for (number, (shard, _)) in earlier.shards.iter().enumerate() {
        let steps = &mut ranks[number % job.trainers as usize];
        for (set, content) in
            [(RowSet::Rows, Content::WholeRows), (RowSet::Counters, Content::Counters)]
        {
            for &(index, table, earlier_table) in &pairs {
                let Some(width) = content.width(table) else { continue };
                let row_bytes = 4 * (KEY_LEN + width) as u64;
                let len = u64::from(shard.head.sets[set.number(earlier_table)].len);
                // Even a table with no rows has its count of updates to carry.
                let (len, most) = (len.max((number == 0).into()), (STEP_BYTES / row_bytes).max(1));
                for first in (0..len).step_by(most as usize) {
                    let count = most.min(len - first);
                    let rows = Some((number, first..first + count));
                    steps.add(
                        PlannedPart { table: index, earlier_table, content, rows },
                        count * row_bytes,
                    );
                }
            }
        }
    }
    let count = ranks.iter().map(|rank| rank.steps.len()).max().unwrap_or(0);
    let mut own = ranks.swap_remove(rank as usize).steps;
    own.resize_with(count, Vec::new);
    Ok(own)
}

impl StepPacker {
    /// Small pieces share a step, which takes each table once.
    fn add(&mut self, piece: PlannedPart, bytes: u64) {
        let is_new = |step: &[PlannedPart]| step.iter().all(|other| other.table != piece.table);
        match self.steps.last_mut() {
            Some(step) if bytes <= self.room && is_new(step) => step.push(piece),
            _ => {
                self.steps.push(vec![piece]);
                self.room = STEP_BYTES;
            }
        }
        self.room = self.room.saturating_sub(bytes);
    }
}
