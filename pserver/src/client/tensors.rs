//! What callers pull and push, and how it is cut into each shard's share without a copy.

use std::ops::Range;

use outrigger_transport::{Buf, BufMut, Message, Pool};

use super::keys::Keys;
use crate::placement::Layout;
use crate::wire::{PartHeader, Progress, Pull, Request};
use crate::{Content, Error, Initializer, Job, Shape, Table, vectors};

/// A dense gradient is streamed if each shard's range of it has at least this many chunks.
const MIN_STREAMED_CHUNKS: usize = 3;

/// Values to pull. A table is named by its index in [`Job::tables`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Want<'a> {
    /// All of a dense table.
    Dense(usize),
    /// Rows of a sparse table. A key with no row gives its initial values, or zeros if the table
    /// has an [`admit_after`](crate::Table::admit_after) above 1.
    Rows(usize, &'a Keys),
    /// As `Rows`, but a key with no row always gives zeros. Use this to evaluate a model.
    StoredRows(usize, &'a Keys),
    /// A dense table's [`FirstState`](Content::FirstState) or [`SecondState`](Content::SecondState).
    DenseState(usize, Content),
}

/// `f32` values to push: sums over the batch, which the shards divide by all ranks' samples.
#[derive(Clone, Debug)]
pub enum Gradient {
    /// The values for all of a dense table.
    Dense(usize, Buf),
    /// The values for rows of a sparse table, in the order of [`Keys::distinct`].
    Rows(usize, Keys, Buf),
}

/// The weights at the present step.
#[derive(Debug)]
#[non_exhaustive]
pub struct Pulled {
    /// The `f32` values of each [`Want`], in order.
    pub values: Vec<Buf>,
    /// All ranks' samples in the step before.
    pub step_weight: u64,
    /// All ranks' samples in all steps so far.
    pub total_weight: u64,
    /// The steps so far that ran an optimizer.
    pub updates: u64,
    /// Whether any rank set [`Step::has_more`](crate::Step::has_more) in the step before.
    pub has_more: bool,
}

/// What a table has at the present step besides its values.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TableState {
    /// The table's count of updates, which Adam's bias correction uses.
    pub updates: u64,
    /// What gives the values of a key that has no row.
    pub initializer: Initializer,
}

/// A page of a sparse table.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Rows {
    /// The keys in rising order. There are none at the table's end.
    pub keys: Vec<u64>,
    /// Each key's weights, or whatever other content was asked for.
    pub values: Vec<f32>,
    /// The rows in the whole table, or its counters if those were asked for.
    pub total: u64,
}

/// The values of one table that a pull or a push is about, checked against the job. A selection
/// knows which of those values belong to each shard.
pub struct Selection<'a> {
    pub table: usize,
    selected: SelectedValues<'a>,
    layout: Layout,
    content: Content,
}

/// Which of a table's values are selected: a whole dense table, or some rows of a sparse one.
enum SelectedValues<'a> {
    Dense { len: u64 },
    Rows { keys: &'a Keys, width: usize, stored_only: bool },
}

/// The job's table with this index.
pub fn table_of(job: &Job, index: usize) -> Result<&Table, Error> {
    job.tables.get(index).ok_or_else(|| Error::Invalid(format!("the job has no table {index}")))
}

/// The number of values that `content` has for each key or dense weight of `table`.
pub fn width_of(content: Content, table: &Table) -> Result<usize, Error> {
    content.width(table).ok_or_else(|| {
        let what = match content {
            Content::Weights => "weights",
            Content::FirstState => "first dense array of optimizer state",
            Content::SecondState => "second dense array of optimizer state",
            Content::WholeRows => "rows",
            Content::Counters => "occurrence counts, since it admits every key at once",
        };
        Error::Invalid(format!("table {:?} has no {what}", table.name))
    })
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
}

/// Whether all `f32` values in a buffer are finite.
pub fn is_finite(values: &Buf) -> bool {
    const EXPONENT: u32 = 0x7f80_0000;
    // Only an exponent of all ones carries into the top bit. With no branch, this vectorizes.
    let carries = |all, bits: &u32| all | ((bits & EXPONENT) + (1 << 23));
    let all_carries = vectors::with_widest_simd(
        #[inline(always)]
        || values.as_slice::<u32>().iter().fold(0, carries),
    );
    all_carries >> 31 == 0
}

impl<'a> Selection<'a> {
    pub fn new(want: Want<'a>, job: &Job, layout: Layout) -> Result<Self, Error> {
        let content =
            if let Want::DenseState(_, content) = want { content } else { Content::Weights };
        Self::with_content(want, content, job, layout)
    }

    fn with_content(
        want: Want<'a>,
        content: Content,
        job: &Job,
        layout: Layout,
    ) -> Result<Self, Error> {
        let (Want::Dense(table)
        | Want::DenseState(table, _)
        | Want::Rows(table, _)
        | Want::StoredRows(table, _)) = want;
        let definition = table_of(job, table)?;
        let width = width_of(content, definition)?;
        let invalid =
            |problem: String| Err(Error::Invalid(format!("table {:?} {problem}", definition.name)));
        let selected = match (want, definition.shape) {
            (Want::Dense(_) | Want::DenseState(..), Shape::Dense { len }) => {
                SelectedValues::Dense { len }
            }
            (Want::Dense(_) | Want::DenseState(..), Shape::Sparse { .. }) => {
                return invalid("is sparse, and needs keys".into());
            }
            (Want::Rows(..) | Want::StoredRows(..), Shape::Dense { .. }) => {
                return invalid("is dense, and takes no keys".into());
            }
            (Want::Rows(_, keys) | Want::StoredRows(_, keys), _) if keys.layout() != layout => {
                return invalid("got another client's keys".into());
            }
            (Want::Rows(_, keys) | Want::StoredRows(_, keys), Shape::Sparse { rows, .. }) => {
                if let Some(rows) = rows
                    && let Some(key) = keys.distinct().iter().filter(|&&key| key >= rows).max()
                {
                    return invalid(format!("has {rows} rows, so id {key} is out of range"));
                }
                let stored_only = matches!(want, Want::StoredRows(..));
                SelectedValues::Rows { keys, width, stored_only }
            }
        };
        Ok(Self { table, selected, layout, content })
    }

    /// Also checks that `gradient` has the right number of values for `content`.
    pub fn of_values(
        gradient: &'a Gradient,
        content: Content,
        job: &Job,
        layout: Layout,
    ) -> Result<Self, Error> {
        let selection = Self::with_content(gradient.want(), content, job, layout)?;
        let (given_bytes, needed_bytes) = (gradient.values().len(), selection.bytes());
        if given_bytes != needed_bytes
            || (given_bytes > 0 && !gradient.values().as_ptr().cast::<f32>().is_aligned())
        {
            let name = &job.tables[selection.table].name;
            return Err(Error::Invalid(format!(
                "table {name:?} needs {needed_bytes} bytes of aligned f32 values, and got {given_bytes}"
            )));
        }
        Ok(selection)
    }

    /// The bytes of a row, if rows of a sparse table are selected.
    pub fn row_bytes(&self) -> Option<usize> {
        match self.selected {
            SelectedValues::Dense { .. } => None,
            SelectedValues::Rows { width, .. } => Some(4 * width),
        }
    }

    /// Whether this is a dense table whose gradients are streamed, in chunks of `chunk_len` values.
    pub fn is_streamed(&self, chunk_len: usize) -> bool {
        self.row_bytes().is_none() && self.bytes_of(0).len() >= MIN_STREAMED_CHUNKS * 4 * chunk_len
    }

    /// The size of all selected values.
    fn bytes(&self) -> usize {
        self.bytes_of(self.layout.shards() - 1).end
    }

    /// Where a shard's share lies in the buffer of all selected values.
    pub fn bytes_of(&self, shard: usize) -> Range<usize> {
        let (range, bytes_each) = match self.selected {
            SelectedValues::Dense { len } => (self.layout.position(shard).dense_range(len), 4),
            SelectedValues::Rows { keys, width, .. } => (keys.rows_of(shard), 4 * width),
        };
        range.start * bytes_each..range.end * bytes_each
    }

    /// The header and the keys of a shard's share.
    pub fn part_for(&self, shard: usize) -> (PartHeader, Buf) {
        let (keys, stored_only) = match self.selected {
            SelectedValues::Dense { .. } => (Buf::default(), false),
            SelectedValues::Rows { keys, stored_only, .. } => (keys.keys_of(shard), stored_only),
        };
        let (table, rows) = (self.table as u32, keys.len() as u64 / 8);
        (PartHeader { table, rows, stored_only, content: self.content.to_wire() }, keys)
    }
}

/// Gives each shard's request, which is `head` with that shard's parts, and the pieces of the result
/// buffers that its replies will fill.
pub fn pull_messages(
    head: &Pull,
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
        (Request::Pull(Pull { parts, ..*head }).with_body(keys), pieces.collect())
    };
    Ok((0..layout.shards()).map(share).collect())
}

impl Pulled {
    /// Joins the pieces that `pull_messages` made. `wants` says where in the result each part goes.
    pub(super) fn assemble(
        progress: Progress,
        wants: &[usize],
        pieces_by_shard: impl Iterator<Item = Vec<BufMut>>,
    ) -> Self {
        let joined = pieces_by_shard.reduce(|mut wholes, pieces| {
            for (whole, piece) in wholes.iter_mut().zip(pieces) {
                whole.join(piece).expect("pieces come back in the order in which they were split");
            }
            wholes
        });
        let mut values = vec![Buf::default(); wants.len()];
        for (&want, whole) in wants.iter().zip(joined.into_iter().flatten()) {
            values[want] = whole.freeze();
        }
        let Progress { step_samples, total_samples, updates, has_more, .. } = progress;
        Self { values, step_weight: step_samples, total_weight: total_samples, updates, has_more }
    }
}

/// One shard's reply to a scan.
pub struct ScanPage {
    pub keys: Buf,
    pub values: Buf,
    pub rows_in_shard: u64,
}

impl Rows {
    /// Merges the shards' pages, each of at most `rows_per_shard` rows. A shard whose page is full
    /// may have more keys after it, so the result ends where the first full page ends.
    pub(super) fn merge(
        pages: &[ScanPage],
        rows_per_shard: usize,
        limit: usize,
        width: usize,
    ) -> Self {
        let total = pages.iter().fold(0u64, |total, page| total.saturating_add(page.rows_in_shard));
        if let [ScanPage { keys, values, .. }] = pages {
            return Self { keys: keys.as_slice().into(), values: values.as_slice().into(), total };
        }
        let last_keys_of_full_pages =
            pages.iter().filter_map(|page| page.keys.as_slice::<u64>().get(rows_per_shard - 1));
        let last_complete_key = last_keys_of_full_pages.copied().min().unwrap_or(u64::MAX);
        let rows = pages.iter().flat_map(|page| {
            page.keys
                .as_slice::<u64>()
                .iter()
                .copied()
                .zip(page.values.as_slice::<f32>().chunks_exact(width))
        });
        let mut rows: Vec<_> = rows.filter(|(key, _)| *key <= last_complete_key).collect();
        // Each page is sorted already, so the stable sort only has to merge them.
        rows.sort_by_key(|(key, _)| *key);
        rows.truncate(limit);
        Self {
            keys: rows.iter().map(|(key, _)| *key).collect(),
            values: rows.iter().flat_map(|(_, values)| *values).copied().collect(),
            total,
        }
    }
}
