//! Works out a table's columns from the first rows of the training data.

use super::head::{Form, Head, SAMPLE_BYTES, SAMPLE_ROWS};
use super::placement::Placement;
use super::tally::{Tally, is_word};
use super::{criteo, header};
use crate::data::files::{Kind, Source};
use crate::data::reading::Purpose;
use crate::data::request::{DataSpec, Request};
use crate::data::roles::{Guess, Traits, folded};
use crate::data::row::Row;
use crate::data::schema::{Column, MAX_COLUMNS, Role, Schema};
use crate::data::values::Scaling;
use crate::error::{Result, listed, quoted};

const ONE_FIELD: &str = "the line has only one field; a table needs at least two columns, separated by \
                         commas, tabs, semicolons or bars, or by what --delimiter says";

pub(in crate::data) fn infer(
    mut head: Head,
    later: &[Source],
    spec: &DataSpec,
    request: &Request,
) -> Result<Schema> {
    let expects_bad_lines = request.options.skip_bad_lines;
    let (mut columns, header) = name_columns(&head, spec, expects_bad_lines)?;
    let place = head.place(header.unwrap_or(0));

    let placement = Placement::find(&head, &columns, Purpose::Training)?;
    let forms: Vec<Form> = placement
        .fields
        .iter()
        .map(|field| field.map_or(Form::Value, |field| head.form(field)))
        .collect();
    let sample = Sample::gather(&mut head, placement, later, &columns, spec)?;
    let tallies: Vec<Tally> =
        (0..columns.len()).map(|index| sample.column(index).collect()).collect();

    let is_criteo = criteo::is_layout_of(sample.rows.iter());
    if is_criteo && columns[0].name.is_none() {
        columns.iter_mut().zip(criteo::names()).for_each(|(column, name)| column.name = Some(name));
    }
    for (index, column) in columns.iter_mut().enumerate() {
        let is_nameless = column.name.as_ref().is_none_or(String::is_empty);
        column.role = match forms[index] {
            _ if is_criteo && index < criteo::WIDTH => criteo::role(index),
            Form::List => Role::Sequence,
            _ if is_nameless && sample.column(index).all(<[u8]>::is_empty) => Role::Blank,
            // Row numbers, as pandas and R write them.
            _ if is_nameless && index == 0 && column.name.is_some() => Role::Ignored,
            _ if tallies[index].is_numeric(expects_bad_lines) => Role::Number,
            _ => Role::Category,
        };
    }

    let traits = tallies.iter().map(|tally| Traits {
        has_values: tally.values() > 0,
        is_whole: tally.fractions * 100 <= tally.numbers,
    });
    let scaling = if is_criteo { Scaling::Log } else { Scaling::Standard };
    let guess = Guess { columns, traits: traits.collect(), scaling };
    let mut schema =
        guess.into_schema(spec, &request.needs).map_err(|problem| place.refuse(problem))?;
    doubts(&schema, &sample, &tallies).iter().for_each(|doubt| tracing::warn!("{doubt}"));
    drop_artefacts(&mut schema);
    Ok(schema)
}

/// The columns, with no roles yet, and the header's place if they were named by it.
fn name_columns(
    head: &Head,
    spec: &DataSpec,
    expects_bad_lines: bool,
) -> Result<(Vec<Column>, Option<usize>)> {
    let named = |names: Vec<String>| {
        names.into_iter().map(|name| Column::new(Some(name), Role::Category)).collect()
    };
    let width = match head.width(0) {
        _ if !spec.columns.is_empty() => spec.columns.len(),
        Some(width) => width,
        None => return Err(head.place(0).refuse(head.rows[0].fault.unwrap_or(ONE_FIELD))),
    };
    if width > MAX_COLUMNS {
        let problem = format!("the table has more than {MAX_COLUMNS} columns; use LibSVM's format");
        return Err(head.place(0).refuse(problem));
    } else if width < 2 {
        return Err(head.place(0).refuse(head.rows[0].fault.unwrap_or(ONE_FIELD)));
    } else if !spec.columns.is_empty() {
        return Ok((named(folded(&spec.columns)), None));
    }
    Ok(match header::find(head, width, spec, expects_bad_lines)? {
        Some(index) if head.rows[index].len() <= MAX_COLUMNS => {
            (named(folded(head.rows[index].fields())), Some(index))
        }
        _ => (vec![Column::new(None, Role::Category); width], None),
    })
}

/// Good rows of the first files, with their fields in the columns' order.
struct Sample {
    rows: Vec<Row>,
    bytes: usize,
}

impl Sample {
    fn gather(
        head: &mut Head,
        placement: Placement,
        later: &[Source],
        columns: &[Column],
        spec: &DataSpec,
    ) -> Result<Self> {
        let mut sample = Self { rows: Vec::new(), bytes: 0 };
        sample.add(head, &placement)?;
        for source in
            later.iter().filter(|source| matches!(source.kind, Kind::Text | Kind::Parquet))
        {
            if sample.room() == 0 {
                break;
            }
            let mut head = Head::open(source, spec)?;
            // A file that does not fit is refused when it is read, once the roles are known.
            if let Ok(placement) = Placement::find(&head, columns, Purpose::Training) {
                sample.add(&mut head, &placement)?;
            }
        }
        Ok(sample)
    }

    fn room(&self) -> usize {
        if self.bytes < SAMPLE_BYTES { SAMPLE_ROWS - self.rows.len() } else { 0 }
    }

    fn add(&mut self, head: &mut Head, placement: &Placement) -> Result<()> {
        head.extend(placement.start + self.room())?;
        for row in head.body(placement.start, placement.width).take(self.room()) {
            let fields = placement
                .fields
                .iter()
                .map(|field| field.map_or(&[][..], |field| row.field(field)));
            let mut raw = csv::ByteRecord::with_capacity(row.bytes(), placement.fields.len());
            raw.extend(fields);
            self.bytes += row.bytes();
            self.rows.push(Row { raw, ..Row::default() });
        }
        Ok(())
    }

    fn column(&self, index: usize) -> impl Iterator<Item = &[u8]> {
        self.rows.iter().map(move |row| row.field(index))
    }
}

/// Warnings about categorical columns that may be meant as something else.
fn doubts(schema: &Schema, sample: &Sample, tallies: &[Tally]) -> Vec<String> {
    let categorical =
        || (0..tallies.len()).filter(|&index| schema.columns[index].role == Role::Category);
    let title = |index: usize| schema.columns[index].title(index);
    let mixed = listed(
        categorical().filter(|&index| tallies[index].is_mostly_numbers()).filter_map(|index| {
            let word = sample.column(index).find(|text| is_word(text))?;
            Some(format!("{} (for {})", title(index), quoted(word)))
        }),
    );
    let is_text = |&index: &usize| {
        // Under a name, two words are more often a place or a person than a text.
        let least_spaces = if schema.columns[index].name.is_some() { 2 } else { 1 };
        let texts = sample
            .column(index)
            .filter(|text| memchr::memchr_iter(b' ', text).count() >= least_spaces);
        texts.count() * 2 > sample.rows.len()
    };
    let texts = listed(categorical().filter(is_text).map(title));
    let doubts = [
        ("columns that are mostly numbers, but count as categorical", mixed),
        (
            "columns of text, each whole value of which is one category; to read them word by word, name them in --sequences",
            texts,
        ),
    ];
    doubts
        .iter()
        .filter(|(_, columns)| !columns.is_empty())
        .map(|(doubt, columns)| format!("{doubt}: {columns}"))
        .collect()
}

/// Drops the columns that come from how the file was saved: blanks at the end, and row numbers.
fn drop_artefacts(schema: &mut Schema) {
    while schema.columns.pop_if(|column| column.role == Role::Blank).is_some() {}
    let is_nameless = |column: &Column| column.name.as_deref() == Some("");
    if let [first, rest @ ..] = schema.columns.as_slice()
        && first.role == Role::Ignored
        && is_nameless(first)
        && !rest.is_empty()
        && !rest.iter().any(is_nameless)
    {
        tracing::info!("the first column has no name, and is left out as row numbers");
        schema.columns.remove(0);
        schema
            .groups
            .values_mut()
            .flatten()
            .chain(&mut schema.counted)
            .for_each(|index| *index -= 1);
    }
}
