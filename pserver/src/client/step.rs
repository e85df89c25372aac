//! What a rank pushes in one step, and the messages that carry it to each shard.

use std::collections::VecDeque;
use std::ops::Range;

use outrigger_transport::{Buf, Message};

use super::tensors::{self, Gradient, Selection};
use crate::placement::Layout;
use crate::wire::{self, Close, MAX_WRITES, Request, write};
use crate::{Content, Error, Hyperparameters, Initializer, Job, Shape, StepKind};

/// The most writes in one message, and the most tables' hyperparameters. With a gradient for every
/// table besides, they fit a head.
const ENTRIES_PER_MESSAGE: usize = 200;

/// One rank's part in a step, for [`Client::push_step`](crate::Client::push_step). The default is an
/// update with nothing in it.
///
/// ```
/// use outrigger_pserver::{Step, StepKind, Write};
///
/// let mut step = Step::new(StepKind::Save);
/// step.writes.push(Write::Reset { table: 0, clear: true, initializer: None });
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Step {
    /// The kind of step, which all ranks must agree on.
    pub kind: StepKind,
    /// At most one gradient for each table.
    pub gradients: Vec<Gradient>,
    /// The number of samples in this rank's batch.
    pub samples: u64,
    /// Up to 65,536 changes. The shards apply them before any gradient, in the order of the ranks
    /// and then of this list.
    pub writes: Vec<Write>,
    /// Values that replace the job's in this step alone, each with the index of its table. Ranks
    /// that have samples must use the same values for every table, or the job is aborted.
    pub hyperparameters: Vec<(usize, Hyperparameters)>,
    /// Tells all ranks, through [`Pulled::has_more`](crate::Pulled::has_more), that this rank has
    /// work left.
    pub has_more: bool,
    /// If this step ends a period, its checkpoint is not [skipped](crate::Period::AtLeast).
    pub insists_on_checkpoint: bool,
    /// Asks for a checkpoint after the next step, whatever the period. It is written if all ranks
    /// [allow](crate::Client::allow_extra_checkpoints) that. Unlike a save, this changes no step, so it
    /// may depend on timing.
    pub requests_checkpoint: bool,
}

/// A change to a table that runs no optimizer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Write {
    /// Replaces values, bit for bit. A key that has no row gets one, and needs no admission.
    Values {
        /// The table and its new values. See [`Client::arrange`](crate::Client::arrange).
        values: Gradient,
        /// What the values are. Writing only the weights of a row keeps its optimizer state.
        content: Content,
        /// Replaces the table's count of updates, which Adam's bias correction uses.
        updates: Option<u64>,
    },
    /// Resets a sparse table. Its count of updates stays.
    Reset {
        /// The table's index.
        table: usize,
        /// Whether to drop all rows and occurrence counts.
        clear: bool,
        /// From now on, gives the values of the keys that have no row.
        initializer: Option<Initializer>,
    },
}

/// The contents of a push, checked against the job and ready to be cut up among the shards.
pub struct CheckedPush<'a> {
    gradients: Vec<(Selection<'a>, &'a Buf)>,
    /// The dense gradients that follow in chunks, in the order of their tables.
    streamed: Vec<(Selection<'a>, &'a Buf)>,
    writes: Vec<CheckedWrite<'a>>,
    /// Only the values that differ from the job's.
    hyperparameters: Vec<wire::Hyperparameters>,
}

enum CheckedWrite<'a> {
    Values { selection: Selection<'a>, values: &'a Buf, updates: Option<u64> },
    Reset(write::Reset),
}

impl Step {
    /// A step of this kind with nothing in it.
    pub fn new(kind: StepKind) -> Self {
        Self { kind, ..Self::default() }
    }

    /// An update with these gradients, which are sums over this many samples.
    pub fn update(gradients: Vec<Gradient>, samples: u64) -> Self {
        Self { gradients, samples, ..Self::default() }
    }
}

impl<'a> CheckedPush<'a> {
    pub fn new(step: &'a Step, job: &Job, layout: Layout) -> Result<Self, Error> {
        if step.kind != StepKind::Update && (step.samples > 0 || !step.gradients.is_empty()) {
            let kind = step.kind.name();
            return Err(Error::Invalid(format!(
                "this step is {kind}, and takes no gradients or samples"
            )));
        }
        let max_writes = if step.kind == StepKind::Last { 0 } else { MAX_WRITES };
        if step.writes.len() > max_writes {
            let (kind, count) = (step.kind.name(), step.writes.len());
            return Err(Error::Invalid(format!(
                "this step is {kind}, and takes at most {max_writes} writes, not {count}"
            )));
        }
        let gradients = step.gradients.iter().map(|gradient| {
            Ok((Selection::of_values(gradient, Content::Weights, job, layout)?, gradient.values()))
        });
        let writes = step.writes.iter().map(|write| CheckedWrite::new(write, job, layout));
        Ok(Self {
            gradients: gradients.collect::<Result<_, Error>>()?,
            streamed: Vec::new(),
            writes: writes.collect::<Result<_, _>>()?,
            hyperparameters: changed_hyperparameters(&step.hyperparameters, job)?,
        })
    }

    /// The index of each gradient's table.
    pub fn tables(&self) -> impl Iterator<Item = usize> {
        self.gradients.iter().chain(&self.streamed).map(|(selection, _)| selection.table)
    }

    /// Sets the large dense gradients apart, to be streamed. Says whether there are any.
    pub fn stream_large_gradients(&mut self, chunk_len: usize) -> bool {
        let is_large = |(selection, _): &mut (Selection<'_>, _)| selection.is_streamed(chunk_len);
        self.streamed.extend(self.gradients.extract_if(.., is_large));
        self.streamed.sort_by_key(|(selection, _)| selection.table);
        !self.streamed.is_empty()
    }

    /// The first table whose gradient is not streamed, and is not finite.
    pub fn find_non_finite(&self) -> Option<usize> {
        let mut gradients = self.gradients.iter();
        gradients.find(|(_, values)| !tensors::is_finite(values)).map(|(it, _)| it.table)
    }

    /// The chunks of the streamed gradients in order: a table, and a chunk for each shard. A chunk
    /// is empty if its shard's range has ended.
    pub fn chunks(&self, shards: usize, chunk_len: usize) -> VecDeque<(usize, Vec<Buf>)> {
        let mut chunks = VecDeque::new();
        for (selection, values) in &self.streamed {
            let ranges: Vec<_> = (0..shards).map(|shard| selection.bytes_of(shard)).collect();
            let longest = ranges.iter().map(Range::len).max().unwrap_or(0);
            for offset in (0..longest).step_by(4 * chunk_len) {
                let cut = |range: &Range<usize>| {
                    let start = range.end.min(range.start + offset);
                    values.slice(start..range.end.min(start + 4 * chunk_len))
                };
                chunks.push_back((selection.table, ranges.iter().map(cut).collect()));
            }
        }
        chunks
    }

    /// How many messages each shard gets before any chunks. The last one has the other gradients.
    pub fn message_count(&self) -> usize {
        self.writes.len().max(self.hyperparameters.len()).div_ceil(ENTRIES_PER_MESSAGE).max(1)
    }

    /// A shard's message with this index. It names a table even if the shard gets none of that
    /// table's values, since every shard counts the table's updates.
    pub fn message(
        &self,
        index: usize,
        shard: usize,
        (step, samples): (u64, u64),
        closing: Option<(Close, Buf)>,
    ) -> Message {
        let is_last = index + 1 == self.message_count();
        let gradients = if is_last { &self.gradients[..] } else { &[] };
        let (close, state) = closing.unzip();
        let mut body = Vec::with_capacity(2 * gradients.len() + 1);
        let mut add_to_body = |selection: &Selection<'_>, values: &Buf| {
            let (header, keys) = selection.part_for(shard);
            body.extend([keys, values.slice(selection.bytes_of(shard))]);
            header
        };
        let parts =
            gradients.iter().map(|(selection, values)| add_to_body(selection, values)).collect();
        let writes = entries_of_message(&self.writes, index).iter().map(|write| {
            let kind = match *write {
                CheckedWrite::Values { ref selection, values, updates } => {
                    let part = Some(add_to_body(selection, values));
                    write::Kind::Values(write::Values { part, updates })
                }
                CheckedWrite::Reset(reset) => write::Kind::Reset(reset),
            };
            wire::Write { kind: Some(kind) }
        });
        let writes = writes.collect();
        let hyperparameters = entries_of_message(&self.hyperparameters, index).to_vec();
        body.push(state.unwrap_or_default());
        let tables = self.streamed.iter().map(|(selection, _)| selection.table as u32).collect();
        let stream =
            Some(wire::Stream { tables, samples }).filter(|it| is_last && !it.tables.is_empty());
        let push =
            wire::Push { step, parts, close, writes, hyperparameters, stream, chunk_of: None };
        Request::Push(push).with_body(body)
    }
}

impl<'a> CheckedWrite<'a> {
    fn new(write: &'a Write, job: &Job, layout: Layout) -> Result<Self, Error> {
        match *write {
            Write::Values { ref values, content, updates } => {
                let selection = Selection::of_values(values, content, job, layout)?;
                Ok(Self::Values { selection, values: values.values(), updates })
            }
            Write::Reset { table: index, clear, ref initializer } => {
                let table = tensors::table_of(job, index)?;
                let problem = match table.shape {
                    Shape::Dense { .. } => {
                        Some("it is dense, and cannot be reset; write its values")
                    }
                    Shape::Sparse { .. } => initializer.as_ref().and_then(|new| new.init.problem()),
                };
                if let Some(problem) = problem {
                    return Err(Error::Invalid(format!("table {:?}: {problem}", table.name)));
                }
                let initializer = initializer.as_ref().map(Initializer::to_wire);
                Ok(Self::Reset(write::Reset { table: index as u32, clear, initializer }))
            }
        }
    }
}

/// Validates a step's hyperparameters, and keeps those that differ from the job's.
fn changed_hyperparameters(
    given: &[(usize, Hyperparameters)],
    job: &Job,
) -> Result<Vec<wire::Hyperparameters>, Error> {
    let mut changed = Vec::new();
    for (position, &(index, values)) in given.iter().enumerate() {
        let table = tensors::table_of(job, index)?;
        if given[..position].iter().any(|&(earlier, _)| earlier == index) {
            let name = &table.name;
            return Err(Error::Invalid(format!(
                "table {name:?} has hyperparameters twice in one step"
            )));
        }
        if values != table.hyperparameters() {
            values.validate(table).map_err(Error::Invalid)?;
            changed.push(wire::Hyperparameters {
                table: index as u32,
                values: Some(values.to_wire()),
            });
        }
    }
    Ok(changed)
}

fn entries_of_message<T>(entries: &[T], index: usize) -> &[T] {
    entries.chunks(ENTRIES_PER_MESSAGE).nth(index).unwrap_or_default()
}
