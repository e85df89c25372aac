//! Reads one rank's share of a warm start, step by step.

use std::ops::Range;

use outrigger_disk::Files;

use super::plan::{self, PlannedPart};
use super::{WarmStart, damaged};
use crate::checkpoint::reader::rows::{RowCursor, RowFiles, ShardRows};
use crate::store::{RowSet, UpdateNumber, key_of};
use crate::{Content, Error, Initializer, Job};

/// One rank's plan for a warm start, with the means to read the data of each load step.
pub struct WarmStartSource<'a> {
    steps: Vec<Vec<PlannedPart>>,
    reader: PartReader<'a>,
}

/// The data that one load step carries for one table of the new job.
pub struct WarmStartPart {
    pub table: usize,
    pub content: Content,
    /// The earlier table's count of updates.
    pub updates: u64,
    /// The earlier table's initializer, if a reset had replaced it. Only the table's first part has it.
    pub initializer: Option<Initializer>,
    /// The keys of the rows in `values`. `None` for a dense table.
    pub keys: Option<Vec<u64>>,
    pub values: Vec<f32>,
}

/// Reads planned parts from the earlier job's checkpoints, and keeps its position from one part to
/// the next.
struct PartReader<'a> {
    earlier: &'a WarmStart,
    /// The new job.
    job: &'a Job,
    /// The index and the rows of the earlier shard that is being read. A shard's rows are checked
    /// only when they are first needed, and only by the rank that sends them.
    shard: Option<(usize, ShardRows)>,
    /// The cursor of the last part, which the next part continues if it starts at that position.
    cursor: Option<(RowPosition, RowCursor)>,
}

/// A position among the live rows of one set of one earlier shard.
#[derive(PartialEq)]
struct RowPosition {
    shard: usize,
    set: usize,
    row: u64,
}

impl WarmStart {
    pub(crate) fn source<'a>(
        &'a self,
        job: &'a Job,
        rank: u32,
    ) -> Result<WarmStartSource<'a>, Error> {
        let reader = PartReader { earlier: self, job, shard: None, cursor: None };
        Ok(WarmStartSource { steps: plan::plan(self, job, rank)?, reader })
    }
}

impl WarmStartSource<'_> {
    /// The number of load steps, which is the same for every rank.
    pub fn steps(&self) -> u64 {
        self.steps.len() as u64
    }

    pub fn read(&mut self, step: u64) -> Result<Vec<WarmStartPart>, Error> {
        self.steps[step as usize].iter().map(|planned| self.reader.read(planned)).collect()
    }
}

impl PartReader<'_> {
    fn read(&mut self, planned: &PlannedPart) -> Result<WarmStartPart, Error> {
        let &PlannedPart { table, earlier_table, content, ref rows } = planned;
        let updates = self.earlier.first_header().table_updates[earlier_table];
        let is_first =
            content == Content::WholeRows && matches!(rows, Some((0, Range { start: 0, .. })));
        let replaced = self.earlier.first_header().initializers.get(&earlier_table);
        let initializer = replaced.filter(|_| is_first).cloned();
        let mut keys = None;
        let mut values = Vec::new();
        if let Some((shard, rows)) = rows {
            let set = RowSet::of(content);
            keys = Some(self.read_rows(*shard, (earlier_table, set), rows, &mut values)?);
        }
        if let Some(plane) = content.plane() {
            for (shard, dense) in &self.earlier.shards {
                dense.read(shard, earlier_table, plane, &mut |piece: &[f32]| {
                    values.extend_from_slice(piece);
                    Ok::<_, Error>(())
                })?;
            }
            if let Some((map, _)) = self.earlier.column_maps.get(&earlier_table) {
                values = map.plane(plane, &values, &self.job.tables[table], self.job.seed);
            }
        }
        Ok(WarmStartPart { table, content, updates, initializer, keys, values })
    }

    /// Appends the `wanted` live rows of the earlier shard `shard_index` to `values`, each with its
    /// exported stamp in front. Returns the rows' keys.
    fn read_rows(
        &mut self,
        shard_index: usize,
        (table, set): (usize, RowSet),
        wanted: &Range<u64>,
        values: &mut Vec<f32>,
    ) -> Result<Vec<u64>, Error> {
        let (shard, dense) = &self.earlier.shards[shard_index];
        let rows = match self.shard.take().filter(|(open_index, _)| *open_index == shard_index) {
            Some((_, rows)) => rows,
            None => match shard.folder.repairing(|| RowFiles::open(shard)?.check(shard, dense)) {
                Ok(rows) => rows,
                Err(file_error) => {
                    return Err(damaged(&file_error.into_damage(shard.folder.path())?));
                }
            },
        };
        let (_, rows) = self.shard.insert((shard_index, rows));
        let export = |row: &[f32], now, values: &mut Vec<f32>| {
            let (stamp, rest) = self.earlier.job.tables[table].export_row(set, row, now);
            values.extend(stamp);
            values.extend_from_slice(rest);
        };
        let set = set.number(table);
        let position_of = |row| RowPosition { shard: shard_index, set, row };
        let (first, mut cursor) = match self.cursor.take() {
            Some((cursor_position, cursor)) if cursor_position == position_of(wanted.start) => {
                (wanted.start, cursor)
            }
            _ => (0, RowCursor::new(shard, set)),
        };
        let now = UpdateNumber::after(shard.header.progress.updates);
        let mut keys = Vec::new();
        for index in first..wanted.end {
            let Some(row) = cursor.next(shard, rows)? else { break };
            if wanted.contains(&index) {
                keys.push(key_of(row));
                export(row, now, values);
            }
        }
        self.cursor = Some((position_of(wanted.end), cursor));
        Ok(keys)
    }
}
