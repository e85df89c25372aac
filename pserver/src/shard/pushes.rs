//! Checks the messages of a rank's push, and collects what they hold.

use outrigger_transport::Buf;

use super::protocol_violation;
use crate::store::{PushedTable, PushedWrite, RankPush};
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

/// Adds one message to what a rank has pushed. `pairs` has the keys and values of each of
/// [`parts_in_body`], whose tables, contents and lengths have been checked.
pub fn collect(
    collected: &mut RankPush,
    push: &Push,
    pairs: &[[Buf; 2]],
    job: &Job,
) -> Result<(), Failure> {
    let mut pairs =
        pairs.iter().cloned().map(|[keys, values]| PushedTable { keys, values, rows: None });
    for (header, part) in push.parts.iter().zip(&mut pairs) {
        if Content::from_wire(header.content) != Some(Content::Weights) {
            return Err(protocol_violation("a gradient of more than weights"));
        }
        if collected.parts.insert(header.table as usize, part).is_some() {
            return Err(protocol_violation("a table twice in one push"));
        }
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

/// The kind of step that `close` names, if the collected push suits that kind.
pub fn kind_of(close: Close, collected: &RankPush) -> Result<StepKind, Failure> {
    let kind = StepKind::from_wire(close.kind)
        .ok_or_else(|| protocol_violation("an unknown kind of step"))?;
    let suits_kind = match kind {
        StepKind::Update => true,
        StepKind::Load | StepKind::Save => close.samples == 0 && collected.parts.is_empty(),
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
