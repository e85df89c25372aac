//! Makes pushes for the fixture's job that are right, nearly right and wrong.

use super::input::FuzzInput;
use crate::fixtures::job;
use crate::wire::{self, Close, PartHeader, Push, write};
use crate::{Content, Init, Initializer, Optimizer, StepKind};

/// One message of a push, and the length that its body should have.
pub fn push(input: &mut FuzzInput<'_>, step: u64) -> (Push, u64) {
    let kind =
        if input.byte() < 200 { input.number(0) as i32 } else { i32::from(input.byte() % 4) };
    if input.byte() > 230 {
        let chunk_of = Some(input.number(0) as u32);
        return (Push { step, chunk_of, ..Push::default() }, input.number(4));
    }
    let stream = (input.byte() > 200).then(|| crate::wire::Stream {
        tables: vec![input.number(0) as u32],
        samples: input.number(1),
    });
    let is_update = kind == StepKind::Update.to_wire();
    let gradient_count = input.number(if is_update { 2 } else { 0 }).min(2);
    let first_table = u64::from(stream.is_some());
    let parts: Vec<_> =
        (first_table..gradient_count).map(|table| part(input, table, 250)).collect();
    let writes: Vec<_> = (0..input.byte().saturating_sub(128) % 4).map(|_| write(input)).collect();
    let hyperparameters = (0..input.byte().saturating_sub(200) % 3)
        .map(|table| hyperparameters(input, table))
        .collect();
    let close = Close {
        requests_checkpoint: input.flag(),
        agrees_to_checkpoint: input.flag(),
        may_skip_checkpoint: input.flag(),
        kind,
        samples: input.number(is_update.into()),
        state_len: input.number(1),
        has_more: input.flag(),
        skip_upload: input.flag(),
    };
    let close = (input.byte() < 240 && stream.is_none()).then_some(close);
    let written = writes.iter().filter_map(|write| match write.kind? {
        write::Kind::Values(values) => values.part,
        write::Kind::Reset(_) => None,
    });
    let state_len = close.map_or(0, |close| close.state_len);
    let body_len =
        parts.iter().copied().chain(written).map(bytes_of).fold(state_len, u64::wrapping_add);
    (Push { step, parts, close, writes, hyperparameters, stream, chunk_of: None }, body_len)
}

/// A part for table 0, which is dense, or table 1. It has another content than weights if a byte of
/// the input is above `threshold`.
pub fn part(input: &mut FuzzInput<'_>, table: u64, threshold: u8) -> PartHeader {
    PartHeader {
        table: input.number(table) as u32,
        rows: input.number(2 * table),
        stored_only: input.flag(),
        content: if input.byte() > threshold {
            let usual = 1 + 2 * table + u64::from(input.flag());
            input.number(usual) as i32
        } else {
            0
        },
    }
}

fn bytes_of(part: PartHeader) -> u64 {
    match (part.table, Content::from_wire(part.content)) {
        (0, _) => 4,
        (_, Some(Content::WholeRows)) => part.rows.wrapping_mul(40),
        _ => part.rows.wrapping_mul(16),
    }
}

fn write(input: &mut FuzzInput<'_>) -> wire::Write {
    let kind = match input.byte() {
        255 => None,
        choice if choice % 4 == 3 => {
            let initializer =
                Initializer { init: Init::Uniform { bound: input.float(1.0) }, seed: 1 };
            Some(write::Kind::Reset(write::Reset {
                table: input.number(1) as u32,
                clear: !input.flag(),
                initializer: input.flag().then(|| initializer.to_wire()),
            }))
        }
        choice => Some(write::Kind::Values(write::Values {
            part: (choice < 250).then(|| part(input, u64::from(choice % 4 < 2), 100)),
            updates: input.flag().then(|| input.number(1)),
        })),
    };
    wire::Write { kind }
}

fn hyperparameters(input: &mut FuzzInput<'_>, table: u8) -> wire::Hyperparameters {
    let mut values = job().tables[usize::from(table)].hyperparameters();
    if let Optimizer::Adam { rate, beta1: other, .. } | Optimizer::Ftrl { rate, beta: other, .. } =
        &mut values.optimizer
    {
        (*rate, *other) = (input.float(*rate), input.float(*other));
    }
    values.l2 = input.float(values.l2);
    values.clip = values.clip.map(|clip| input.float(clip));
    wire::Hyperparameters {
        table: input.number(table.into()) as u32,
        values: (input.byte() < 250).then(|| values.to_wire()),
    }
}
