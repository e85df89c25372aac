//! Checks the messages of a rank's push, and collects what they hold.

use outrigger_transport::Buf;

use super::protocol_violation;
use crate::store::{PushedTable, PushedWrite, RankPush, Store};
use crate::wire::{self, Close, Failure, MAX_WRITES, PartHeader, Push, write};
use crate::{Content, Hyperparameters, Initializer, Job, Shape, StepKind};

/// The headers of the parts whose keys and values are in a message's body, in their order there.
pub fn parts_in_body(push: &Push) -> impl Iterator<Item = PartHeader> {
    let written = push.writes.iter().filter_map(|write| match write.kind? {
        write::Kind::Values(values) => Some(values.part.unwrap_or_default()),
        write::Kind::Reset(_) => None,
    });
    push.parts.iter().copied().chain(written)
}

/// Adds one message to what a rank has pushed. `body` has the keys and values of each of
/// [`parts_in_body`], whose tables, contents and lengths have been checked, and one more buffer.
pub fn collect(
    collected: &mut RankPush,
    push: &Push,
    body: &[Buf],
    store: &Store,
) -> Result<(), Failure> {
    let Push { parts, writes, hyperparameters, stream, .. } = push;
    let is_bare = parts.is_empty() && writes.is_empty() && hyperparameters.is_empty();
    if (collected.is_streamed || push.chunk_of.is_some()) && !(is_bare && stream.is_none()) {
        return Err(protocol_violation("more than chunks in a stream"));
    }
    if let Some(table) = push.chunk_of {
        let is_added = push.close.is_none() && add_chunk(collected, table as usize, body, store);
        return if is_added {
            Ok(())
        } else {
            Err(protocol_violation("a chunk that fits no stream"))
        };
    }
    let (job, twice) = (&store.identity.job, || protocol_violation("a table twice in one push"));
    let pairs = body.as_chunks().0.iter().cloned();
    let mut pairs = pairs.map(|[keys, values]| PushedTable { keys, values, rows: None });
    for (header, part) in parts.iter().zip(&mut pairs) {
        if Content::from_wire(header.content) != Some(Content::Weights) {
            return Err(protocol_violation("a gradient of more than weights"));
        }
        let table = header.table as usize;
        let is_new = match store.dense(table) {
            Some(dense) => collected.dense_parts.insert(table, dense.cut(&part.values)).is_none(),
            None => collected.parts.insert(table, part).is_none(),
        };
        if !is_new {
            return Err(twice());
        }
    }
    if let Some(stream) = stream {
        for table in stream.tables.iter().map(|&table| table as usize) {
            store.dense(table).ok_or_else(|| protocol_violation("a stream of no dense table"))?;
            if collected.dense_parts.insert(table, Vec::new()).is_some() {
                return Err(twice());
            }
        }
        collected.is_streamed = true;
        collected.samples = stream.samples;
    }
    if collected.writes.len() + push.writes.len() > MAX_WRITES {
        return Err(protocol_violation("too many writes"));
    }
    for write in &push.writes {
        let write = read_write(write, &mut pairs, job);
        collected.writes.push(write.ok_or_else(|| protocol_violation("an impossible write"))?);
    }
    for given in &push.hyperparameters {
        let values = read_hyperparameters(given, job)
            .ok_or_else(|| protocol_violation("impossible hyperparameters"))?;
        if collected.hyperparameters.insert(given.table as usize, values).is_some() {
            return Err(protocol_violation("a table's hyperparameters twice in one push"));
        }
    }
    Ok(())
}

/// Adds the next chunk of a streamed gradient, and says whether it fits the table.
fn add_chunk(collected: &mut RankPush, table: usize, body: &[Buf], store: &Store) -> bool {
    let (Some(chunks), Some(dense), [chunk]) =
        (collected.dense_parts.get_mut(&table), store.dense(table), body)
    else {
        return false;
    };
    let fits = dense.weights().get(chunks.len()).is_some_and(|next| next.len() == chunk.len());
    chunks.extend(fits.then(|| chunk.clone()));
    fits
}

/// The kind of step that `close` names, if the collected push is complete and suits that kind.
pub fn kind_of(close: Close, collected: &RankPush, store: &Store) -> Result<StepKind, Failure> {
    let is_whole = |(&table, chunks): (&usize, &Vec<Buf>)| {
        store.dense(table).is_some_and(|dense| dense.weights().len() == chunks.len())
    };
    if collected.is_streamed
        && !(close.samples == collected.samples && collected.dense_parts.iter().all(is_whole))
    {
        return Err(protocol_violation("a push that does not end as its stream announced"));
    }
    let kind = StepKind::from_wire(close.kind)
        .ok_or_else(|| protocol_violation("an unknown kind of step"))?;
    let suits_kind = match kind {
        StepKind::Update => true,
        StepKind::Load | StepKind::Save => {
            close.samples == 0 && collected.parts.is_empty() && collected.dense_parts.is_empty()
        }
        // Gradients that were sent ahead of the last step are dropped, since it has no samples.
        StepKind::Last => close.samples == 0 && collected.writes.is_empty(),
    };
    if !suits_kind {
        return Err(protocol_violation("a push that does not suit its kind of step"));
    }
    Ok(kind)
}

fn read_write(
    write: &wire::Write,
    parts: &mut impl Iterator<Item = PushedTable>,
    job: &Job,
) -> Option<(usize, PushedWrite)> {
    match write.kind? {
        write::Kind::Values(write::Values { part: header, updates }) => {
            let (header, part) = (header?, parts.next()?);
            let content = Content::from_wire(header.content)?;
            Some((header.table as usize, PushedWrite::Values { part, content, updates }))
        }
        write::Kind::Reset(write::Reset { table, clear, initializer }) => {
            let Shape::Sparse { .. } = job.tables.get(table as usize)?.shape else { return None };
            let initializer = match initializer {
                Some(initializer) => Some(Initializer::from_wire(initializer)?),
                None => None,
            };
            Some((table as usize, PushedWrite::Reset { clear, initializer }))
        }
    }
}

fn read_hyperparameters(given: &wire::Hyperparameters, job: &Job) -> Option<Hyperparameters> {
    let values = Hyperparameters::from_wire(given.values.as_ref()?)?;
    values.validate(job.tables.get(given.table as usize)?).ok()?;
    Some(values)
}
