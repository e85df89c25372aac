//! What a step holds besides gradients: its kind, and its writes.

use outrigger_pserver::{self as core, Content, StepKind, Table};
use pyo3::prelude::*;

use crate::error::usage;
use crate::fork::ForkGuard;

/// A change to a table, which any number of pushes may carry. Python cannot reach its memory, since
/// a replay may send it again.
#[pyclass(frozen, module = "outrigger._native")]
pub struct Write(pub ForkGuard<core::Write>);

pub fn kind_named(name: &str) -> PyResult<StepKind> {
    match name {
        "update" => Ok(StepKind::Update),
        "load" => Ok(StepKind::Load),
        "save" => Ok(StepKind::Save),
        _ => Err(usage(format_args!("a step is an update, a load or a save, not {name:?}"))),
    }
}

pub fn content_named(name: &str) -> PyResult<Content> {
    match name {
        "weights" => Ok(Content::Weights),
        "first_state" => Ok(Content::FirstState),
        "second_state" => Ok(Content::SecondState),
        "whole_rows" => Ok(Content::WholeRows),
        "counters" => Ok(Content::Counters),
        _ => Err(usage(format_args!("a table has no content {name:?}"))),
    }
}

/// Refuses a write whose keys or number of values do not suit its table. The push would refuse it
/// too, but far from the line that made it.
pub fn check_write(
    table: &Table,
    content: Content,
    keys: Option<&[u64]>,
    len: usize,
) -> PyResult<()> {
    let refusal = |problem: &str| usage(format_args!("table {:?} {problem}", table.name));
    let count = match (table.shape, keys) {
        (core::Shape::Dense { len }, None) => len as usize,
        (core::Shape::Sparse { .. }, Some(keys)) => keys.len(),
        (_, None) => return Err(refusal("is sparse, and needs keys")),
        (_, Some(_)) => return Err(refusal("is dense, and takes no keys")),
    };
    let width = content.width(table).ok_or_else(|| refusal(&format!("has no {content:?}")))?;
    let needed = count.saturating_mul(width);
    if len != needed {
        return Err(refusal(&format!("needs {needed} values for this write, not {len}")));
    }
    Ok(())
}
