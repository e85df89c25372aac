//! Splits a warm start into load steps, and shares them among the ranks.
//!
//! The plan depends only on the checkpoints' manifests and the new job, so every rank and every
//! restart arrives at the same plan.

use std::ops::Range;

use super::WarmStart;
use crate::store::{KEY_LEN, RowSet};
use crate::{Content, Error, Job, Shape};

/// A rank sends at most this many bytes in a step, unless one plane of a dense table is larger.
const STEP_BYTES: u64 = 16 << 20;

/// What one load step carries for one table: a plane of a dense table, or a range of rows or
/// counters.
pub struct PlannedPart {
    /// The table's index in the new job.
    pub table: usize,
    /// The table's index in the earlier job.
    pub earlier_table: usize,
    pub content: Content,
    /// For rows and counters: the index of an earlier shard, and a range of that shard's live rows.
    /// The range may reach past the last live row, since the manifest counts expired rows too.
    pub rows: Option<(usize, Range<u64>)>,
}

/// Packs one rank's parts into load steps of about `STEP_BYTES`.
#[derive(Default)]
struct StepPacker {
    steps: Vec<Vec<PlannedPart>>,
    /// How many more bytes the last step can take.
    bytes_left_in_step: u64,
}

/// The parts that `rank` sends in each step. Every rank gets the same number of steps.
pub fn plan(earlier: &WarmStart, job: &Job, rank: u32) -> Result<Vec<Vec<PlannedPart>>, Error> {
    // Each table that continues an earlier one: its index, the table, and the earlier index.
    let mut continued = Vec::new();
    for (index, table) in job.tables.iter().enumerate() {
        if let Some(earlier_table) = earlier.match_table(table)? {
            continued.push((index, table, earlier_table));
        }
    }
    for &(_, table, earlier_table) in &continued {
        let earlier_seed_and_init = (earlier.job.seed, earlier.job.tables[earlier_table].init);
        if matches!(table.shape, Shape::Sparse { rows: Some(_), .. })
            && earlier_seed_and_init != (job.seed, table.init)
            && !earlier.first_header().initializers.contains_key(&earlier_table)
        {
            tracing::warn!(
                "the rows of table {:?} that were never trained get new initial values, since the seed or init has changed",
                table.name
            );
        }
    }
    let mut packers: Vec<_> = (0..job.trainers).map(|_| StepPacker::default()).collect();
    // The dense tables are dealt out to the ranks by table.
    for content in Content::PLANES {
        for &(index, table, earlier_table) in &continued {
            if let (Shape::Dense { len }, Some(_)) = (table.shape, content.width(table)) {
                let part = PlannedPart { table: index, earlier_table, content, rows: None };
                packers[index % job.trainers as usize].add(part, 4 * len);
            }
        }
    }
    // The sparse rows are dealt out to the ranks by earlier shard.
    for (shard_index, (shard, _)) in earlier.shards.iter().enumerate() {
        let packer = &mut packers[shard_index % job.trainers as usize];
        for (set, content) in
            [(RowSet::Rows, Content::WholeRows), (RowSet::Counters, Content::Counters)]
        {
            for &(index, table, earlier_table) in &continued {
                let Some(width) = content.width(table) else { continue };
                let row_bytes = 4 * (KEY_LEN + width) as u64;
                let mut len = u64::from(shard.header.sets[set.number(earlier_table)].len);
                if shard_index == 0 {
                    // Even a table with no rows needs one part, to carry its count of updates
                    // and its initializer.
                    len = len.max(1);
                }
                let rows_per_step = (STEP_BYTES / row_bytes).max(1);
                for first in (0..len).step_by(rows_per_step as usize) {
                    let count = rows_per_step.min(len - first);
                    let rows = Some((shard_index, first..first + count));
                    packer.add(
                        PlannedPart { table: index, earlier_table, content, rows },
                        count * row_bytes,
                    );
                }
            }
        }
    }
    let count = packers.iter().map(|rank| rank.steps.len()).max().unwrap_or(0);
    let mut own_steps = packers.swap_remove(rank as usize).steps;
    own_steps.resize_with(count, Vec::new);
    Ok(own_steps)
}

impl StepPacker {
    /// Adds a part to the last step if it fits, and otherwise starts a new step. A step gets
    /// only one part for each table: stored jobs count these steps, so the packing never changes.
    fn add(&mut self, part: PlannedPart, bytes: u64) {
        let lacks_table = |step: &[PlannedPart]| step.iter().all(|other| other.table != part.table);
        match self.steps.last_mut() {
            Some(step) if bytes <= self.bytes_left_in_step && lacks_table(step) => step.push(part),
            _ => {
                self.steps.push(vec![part]);
                self.bytes_left_in_step = STEP_BYTES;
            }
        }
        self.bytes_left_in_step = self.bytes_left_in_step.saturating_sub(bytes);
    }
}
