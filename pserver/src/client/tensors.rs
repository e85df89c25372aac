//! What callers pull and push, and how it is cut into each shard's share without a copy.

use std::ops::Range;

use outrigger_transport::{Buf, BufMut, Message, Pool};

use super::keys::Keys;
use crate::placement::Layout;
use crate::wire::{self, Close, Content, PartHeader, Progress, Request};
use crate::{Error, Job, Shape, vectors};

/// Weights to pull. A table is named by its index in [`Job::tables`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Want<'a> {
    /// A whole dense table.
    Dense(usize),
    /// Rows of a sparse table. A key with no row gives its first values, or zeros if the table
    /// has an [`admit_after`](crate::Table::admit_after) above 1.
    Rows(usize, &'a Keys),
    /// As `Rows`, but a key with no row always gives zeros. It is for testing a model.
    StoredRows(usize, &'a Keys),
}

/// `f32` values to push: sums over the batch, which the shards divide by the total weight.
#[derive(Clone, Debug)]
pub enum Gradient {
    /// For a whole dense table.
    Dense(usize, Buf),
    /// For rows of a sparse table, in the order of [`Keys::distinct`].
    Rows(usize, Keys, Buf),
}

/// One table's share of a push.
pub struct PushPart {
    pub gradient: Gradient,
    pub content: Content,
    /// Present in what a warm start carries over: the table's count of updates.
    pub updates: Option<u64>,
}

/// The weights at the present step.
#[derive(Debug)]
#[non_exhaustive]
pub struct Pulled {
    /// The `f32` values of each [`Want`], in order.
    pub values: Vec<Buf>,
    /// All ranks' weights in the step before. Zero shows that every rank has run out of batches.
    pub step_weight: u64,
    /// All ranks' weights in all steps so far.
    pub total_weight: u64,
    /// The steps so far that ran an optimizer.
    pub updates: u64,
}

/// A page of a sparse table.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Rows {
    /// Rising. Empty at the table's end.
    pub keys: Vec<u64>,
    /// Each key's weights.
    pub values: Vec<f32>,
    /// The rows in the whole table.
    pub total: u64,
}

/// A checked table and, if it is sparse, its keys.
pub struct Selection<'a> {
    pub table: usize,
    extent: Extent<'a>,
    layout: Layout,
    content: Content,
    updates: Option<u64>,
}

enum Extent<'a> {
    Dense { len: u64 },
    Rows { keys: &'a Keys, width: usize, stored_only: bool },
}

impl PushPart {
    pub fn of_each(gradients: Vec<Gradient>) -> Vec<Self> {
        let plain = |gradient| Self { gradient, content: Content::Weights, updates: None };
        gradients.into_iter().map(plain).collect()
    }
}

impl Gradient {
    pub(super) fn want(&self) -> Want<'_> {
        match self {
            Self::Dense(table, _) => Want::Dense(*table),
            Self::Rows(table, keys, _) => Want::Rows(*table, keys),
        }
    }

    pub(super) fn values(&self) -> &Buf {
        match self {
            Self::Dense(_, values) | Self::Rows(_, _, values) => values,
        }
    }

    pub(super) fn is_finite(&self) -> bool {
        const EXPONENT: u32 = 0x7f80_0000;
        // Only an exponent of all ones carries into the top bit. With no branch, this vectorizes.
        let carries = |all, bits: &u32| all | ((bits & EXPONENT) + (1 << 23));
        let bits = self.values().as_slice::<u32>();
        vectors::widest(
            #[inline(always)]
            || bits.iter().fold(0, carries),
        ) >> 31
            == 0
    }
}

impl<'a> Selection<'a> {
    pub fn new(want: Want<'a>, job: &Job, layout: Layout) -> Result<Self, Error> {
        let (Want::Dense(table) | Want::Rows(table, _) | Want::StoredRows(table, _)) = want;
        let found = job
            .tables
            .get(table)
            .ok_or_else(|| Error::Invalid(format!("the job has no table {table}")))?;
        let invalid =
            |problem: String| Err(Error::Invalid(format!("table {:?} {problem}", found.name)));
        let extent = match (want, found.shape) {
            (Want::Dense(_), Shape::Dense { len }) => Extent::Dense { len },
            (Want::Dense(_), Shape::Sparse { .. }) => {
                return invalid("is sparse, and needs keys".into());
            }
            (Want::Rows(..) | Want::StoredRows(..), Shape::Dense { .. }) => {
                return invalid("is dense, and takes no keys".into());
            }
            (Want::Rows(_, keys) | Want::StoredRows(_, keys), _) if keys.layout() != layout => {
                return invalid("got another client's keys".into());
            }
            (Want::Rows(_, keys) | Want::StoredRows(_, keys), Shape::Sparse { width, rows }) => {
                if let Some(rows) = rows
                    && let Some(key) = keys.distinct().iter().filter(|&&key| key >= rows).max()
                {
                    return invalid(format!("has {rows} rows, so id {key} is out of range"));
                }
                let stored_only = matches!(want, Want::StoredRows(..));
                Extent::Rows { keys, width: width as usize, stored_only }
            }
        };
        Ok(Self { table, extent, layout, content: Content::Weights, updates: None })
    }

    /// Checks that it has the right number of values.
    pub fn of_push_part(push_part: &'a PushPart, job: &Job, layout: Layout) -> Result<Self, Error> {
        let &PushPart { ref gradient, content, updates } = push_part;
        let mut selection = Self { content, updates, ..Self::new(gradient.want(), job, layout)? };
        if let Extent::Rows { width, .. } = &mut selection.extent {
            *width = content.width(&job.tables[selection.table]).unwrap_or(0);
        }
        let (given, needed) = (gradient.values().len(), selection.bytes());
        if given != needed || (given > 0 && !gradient.values().as_ptr().cast::<f32>().is_aligned())
        {
            let name = &job.tables[selection.table].name;
            return Err(Error::Invalid(format!(
                "table {name:?} needs {needed} bytes of aligned f32 values, and got {given}"
            )));
        }
        Ok(selection)
    }

    fn bytes(&self) -> usize {
        self.bytes_of(self.layout.shards() - 1).end
    }

    fn bytes_of(&self, shard: usize) -> Range<usize> {
        let (range, bytes_each) = match self.extent {
            Extent::Dense { len } => (self.layout.position(shard).dense_range(len), 4),
            Extent::Rows { keys, width, .. } => (keys.rows_of(shard), 4 * width),
        };
        range.start * bytes_each..range.end * bytes_each
    }

    fn part_for(&self, shard: usize) -> (PartHeader, Buf) {
        let (keys, stored_only) = match self.extent {
            Extent::Dense { .. } => (Buf::default(), false),
            Extent::Rows { keys, stored_only, .. } => (keys.keys_of(shard), stored_only),
        };
        let (table, rows) = (self.table as u32, keys.len() as u64 / 8);
        (
            PartHeader {
                table,
                rows,
                stored_only,
                content: self.content.into(),
                updates: self.updates,
            },
            keys,
        )
    }
}

/// A shard hears of a table even if it gets none of its values, since Adam counts every update.
pub fn push_message(
    shard: usize,
    step: u64,
    parts: &[(Selection<'_>, &Buf)],
    close: Option<Close>,
    state: Buf,
) -> Message {
    let mut push = wire::Push { step, parts: Vec::with_capacity(parts.len()), close };
    let mut body = Vec::with_capacity(2 * parts.len() + 1);
    for (selection, values) in parts {
        let (part, keys) = selection.part_for(shard);
        push.parts.push(part);
        body.extend([keys, values.slice(selection.bytes_of(shard))]);
    }
    body.push(state);
    Request::Push(push).with_body(body)
}

/// For each shard, its request and its pieces of the result.
pub fn pull_messages(
    version: u64,
    selections: &[Selection<'_>],
    layout: Layout,
    pool: &Pool,
) -> Result<Vec<(Message, Vec<BufMut>)>, Error> {
    let mut results = selections
        .iter()
        .map(|selection| pool.take(selection.bytes()))
        .collect::<Result<Vec<_>, _>>()?;
    let share = |shard| {
        let (parts, keys) = selections.iter().map(|selection| selection.part_for(shard)).unzip();
        let pieces = results
            .iter_mut()
            .zip(selections)
            .map(|(rest, selection)| rest.split_to(selection.bytes_of(shard).len()));
        (
            Request::Pull(wire::Pull { version, parts, wants_state: false }).with_body(keys),
            pieces.collect(),
        )
    };
    Ok((0..layout.shards()).map(share).collect())
}

impl Pulled {
    /// Joins the pieces that `pull_messages` made.
    pub(super) fn assemble(
        progress: Progress,
        pieces_by_shard: impl Iterator<Item = Vec<BufMut>>,
    ) -> Self {
        let joined = pieces_by_shard.reduce(|mut wholes, pieces| {
            for (whole, piece) in wholes.iter_mut().zip(pieces) {
                whole.join(piece).expect("pieces come back in the order in which they were split");
            }
            wholes
        });
        let values = joined.into_iter().flatten().map(BufMut::freeze).collect();
        let Progress { step_samples, total_samples, updates, .. } = progress;
        Self { values, step_weight: step_samples, total_weight: total_samples, updates }
    }
}

/// One shard's answer to a scan.
pub struct ScanPage {
    pub keys: Buf,
    pub values: Buf,
    pub rows_in_shard: u64,
}

impl Rows {
    /// Merges pages of at most `asked` rows. Past the end of a full one, its shard may have more.
    pub(super) fn merge(pages: &[ScanPage], asked: usize, limit: usize, width: usize) -> Self {
        let total = pages.iter().fold(0u64, |total, page| total.saturating_add(page.rows_in_shard));
        if let [ScanPage { keys, values, .. }] = pages {
            return Self { keys: keys.as_slice().into(), values: values.as_slice().into(), total };
        }
        let full = pages.iter().filter_map(|page| page.keys.as_slice::<u64>().get(asked - 1));
        let complete_to = full.copied().min().unwrap_or(u64::MAX);
        let rows = pages.iter().flat_map(|page| {
            page.keys
                .as_slice::<u64>()
                .iter()
                .copied()
                .zip(page.values.as_slice::<f32>().chunks_exact(width))
        });
        let mut rows: Vec<_> = rows.filter(|(key, _)| *key <= complete_to).collect();
        // Stable sorting merges the runs that are already there.
        rows.sort_by_key(|(key, _)| *key);
        rows.truncate(limit);
        Self {
            keys: rows.iter().map(|(key, _)| *key).collect(),
            values: rows.iter().flat_map(|(_, values)| *values).copied().collect(),
            total,
        }
    }
}
