//! Reads one rank's share of a warm start, step by step.

use std::ops::Range;

use super::plan::{self, PlannedPart};
use super::{WarmStart, damaged};
use crate::checkpoint::reader::rows::{RowCursor, RowFiles, ShardRows};
use crate::store::{KEY_LEN, RowSet, STAMP_LEN, UpdateNumber, UpdateStamp, key_of};
use crate::wire::Content;
use crate::{Error, Job};

pub struct WarmStartSource<'a> {
    steps: Vec<Vec<PlannedPart>>,
    reader: PartReader<'a>,
}

/// What a piece comes to. A dense one has no keys.
pub struct WarmStartPart {
    pub table: usize,
    pub content: Content,
    pub updates: u64,
    pub keys: Option<Vec<u64>>,
    pub values: Vec<f32>,
}

struct PartReader<'a> {
    earlier: &'a WarmStart,
    /// The new job.
    job: &'a Job,
    /// The shard that is being read. Its rows are checked only now, and only by this rank.
    shard: Option<(usize, ShardRows)>,
    /// With its shard, its set and the rows that it has given.
    cursor: Option<((usize, usize, u64), RowCursor)>,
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
    /// The same for every rank.
    pub fn steps(&self) -> u64 {
        self.steps.len() as u64
    }

    pub fn read(&mut self, step: u64) -> Result<Vec<WarmStartPart>, Error> {
        self.steps[step as usize].iter().map(|piece| self.reader.read(piece)).collect()
    }
}

impl PartReader<'_> {
    fn read(&mut self, piece: &PlannedPart) -> Result<WarmStartPart, Error> {
        let &PlannedPart { table, earlier_table, content, ref rows } = piece;
        let updates = self.earlier.shards[0].0.head.table_updates[earlier_table];
        let (mut keys, mut values) = (None, Vec::new());
        if let Some((shard, rows)) = rows {
            let set = if content == Content::Counters { RowSet::Counters } else { RowSet::Rows };
            keys = Some(self.read_rows(*shard, (earlier_table, set), rows, &mut values)?);
        }
        for (plane, (shard, dense)) in content.plane().into_iter().cycle().zip(&self.earlier.shards)
        {
            dense.read(shard, earlier_table, plane, &mut |piece: &[f32]| {
                values.extend_from_slice(piece);
                Ok::<_, Error>(())
            })?;
        }
        if let Some((map, _)) = self.earlier.column_maps.get(&earlier_table)
            && let Some(plane) = content.plane()
        {
            values = map.plane(plane, &values, &self.job.tables[table], self.job.seed);
        }
        Ok(WarmStartPart { table, content, updates, keys, values })
    }

    fn read_rows(
        &mut self,
        number: usize,
        (table, set): (usize, RowSet),
        wanted: &Range<u64>,
        values: &mut Vec<f32>,
    ) -> Result<Vec<u64>, Error> {
        let (shard, dense) = &self.earlier.shards[number];
        let rows = match self.shard.take().filter(|(open, _)| *open == number) {
            Some((_, rows)) => rows,
            None => match RowFiles::open(shard).and_then(|files| files.check(shard, dense)) {
                Ok(rows) => rows,
                Err(file_error) => return Err(damaged(&file_error.into_damage(&shard.folder)?)),
            },
        };
        let (_, rows) = self.shard.insert((number, rows));
        let (head_len, set) = (self.earlier.job.tables[table].head_len(set), set.number(table));
        let (first, mut cursor) = match self.cursor.take() {
            Some((at, cursor)) if at == (number, set, wanted.start) => (wanted.start, cursor),
            _ => (0, RowCursor::new(shard, set)),
        };
        let (now, mut keys) = (UpdateNumber::after(shard.head.progress.updates), Vec::new());
        for index in first..wanted.end {
            let Some(row) = cursor.next(shard, rows)? else { break };
            if wanted.contains(&index) {
                keys.push(key_of(row));
                let has_stamp = head_len > KEY_LEN;
                values.extend(if has_stamp {
                    UpdateStamp::of(row).export(now)
                } else {
                    [0.0; STAMP_LEN]
                });
                values.extend_from_slice(&row[head_len..]);
            }
        }
        self.cursor = Some(((number, set, wanted.end), cursor));
        Ok(keys)
    }
}
