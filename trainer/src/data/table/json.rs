//! Reads records that come as JSON objects, from column name to value, into a batch.
//!
//! JSON gives each value a type, as Parquet does, and the values become numbers and keys by the same
//! code as those of files. Names that the model does not read are skipped, as in a file.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;

use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::convert::RowConverter;
use super::plan::ReadPlan;
use crate::data::batch::{Batch, Encoder, Weighting};
use crate::data::context::Purpose;
use crate::data::encoding::Encoding;
use crate::data::normalise::{normalised, unquoted};
use crate::data::profile::PartialProfile;
use crate::data::record::{Record, RecordLayout, RowError};
use crate::data::request::DataSpec;
use crate::data::schema::{Column, Format, Fractions, MAX_COLUMNS, Role, Schema, ValueType};
use crate::data::settings::Decimal;
use crate::data::value::number::{DecimalNotation, Parsed, is_whole};
use crate::data::value::{RowValues, Value};
use crate::error::quoted;

/// The most items in all the lists of one record. The longest vector of numbers fits.
const MAX_ITEMS: usize = MAX_COLUMNS;
/// The parser rounds a whole number outside this range to a float.
const EXACT_INTEGERS: Range<f64> = (i64::MIN as f64).next_up()..u64::MAX as f64;
/// This many of a record's first names are remembered, each of up to [`MAX_RECENT_NAME`] bytes.
const MAX_RECENT_NAMES: usize = 4096;
const MAX_RECENT_NAME: usize = 256;

/// Why a record cannot be scored.
#[derive(Debug)]
pub struct BadRecord {
    /// The column at fault, if the problem lies in one.
    pub column: Option<String>,
    /// What is wrong, in a sentence that names the column.
    pub problem: String,
}

/// Turns JSON objects into the rows of a batch.
pub(crate) struct JsonReader<'a> {
    row: JsonRow<'a>,
    converter: RowConverter<'a>,
    encoder: Encoder<'a>,
    record: Record,
    packed: Vec<u8>,
}

/// The values of one record. Its fields are the columns of the schema.
struct JsonRow<'a> {
    schema: &'a Schema,
    /// How strings write numbers. A model does not record the mark that its training files had.
    notation: DecimalNotation,
    names: ColumnFinder,
    /// The value of each column, or `None` if the record has not named the column.
    cells: Vec<Option<Cell>>,
    contents: Contents,
    /// The column whose value is being parsed.
    current: Option<usize>,
}

/// One value of a record.
#[derive(Clone)]
enum Cell {
    Scalar(Value<'static>),
    /// A range of [`Contents::text`].
    String(Range<usize>),
    /// A range of [`Contents::text`] that is read as a field of a CSV file is.
    Text(Range<usize>),
    /// A range of [`Contents::items`].
    List(Range<usize>),
}

/// The strings and list items of one record, one after the other.
#[derive(Default)]
struct Contents {
    text: Vec<u8>,
    items: Vec<Cell>,
}

/// Finds the column that a name stands for: exactly, or else in any case.
struct ColumnFinder {
    /// The index of each column by its name, or `None` for a column that is not read.
    by_name: HashMap<String, Option<usize>>,
    /// The names of the previous record in order, which the next one most likely repeats.
    recent: Vec<(String, Option<usize>)>,
}

fn is_input(column: &Column) -> bool {
    column.role.is_feature() && !column.is_dropped
}

impl<'a> JsonReader<'a> {
    /// Fails with the reason if the model's input cannot be written as JSON objects.
    pub fn new(encoding: &'a Encoding, spec: &DataSpec) -> Result<Self, String> {
        let schema = &encoding.schema;
        match schema.format {
            Format::Table => {}
            Format::LibSvm => return Err("it reads LibSVM, which has no columns".into()),
            Format::Pictures => return Err("it reads pictures, which have no columns".into()),
        }
        let fields =
            (0..).zip(&schema.columns).map(|(index, column)| is_input(column).then_some(index));
        let mut plan = ReadPlan::new(fields.collect(), Vec::new());
        plan.locale.notation =
            spec.decimal.map_or(DecimalNotation::LikelyPoint, DecimalNotation::Known);
        let mut converter = RowConverter::new(schema, Purpose::Prediction, plan);
        converter.gives_remedies = false;
        let layout = RecordLayout::unlabelled(schema);
        Ok(Self {
            row: JsonRow {
                schema,
                notation: match spec.decimal {
                    Some(Decimal::Point) => DecimalNotation::POINT,
                    Some(Decimal::Comma) => DecimalNotation::LikelyComma,
                    None => DecimalNotation::Unknown,
                },
                names: ColumnFinder::new(schema)?,
                cells: vec![None; schema.columns.len()],
                contents: Contents::default(),
                current: None,
            },
            converter,
            encoder: Encoder::new(encoding, layout, None, Weighting::AsWritten),
            record: Record::default(),
            packed: Vec::new(),
        })
    }

    /// Reads one object, and adds it to `batch`. After an error, `object` may be only partly read.
    pub fn read<'de>(
        &mut self,
        object: impl Deserializer<'de>,
        batch: &mut Batch,
    ) -> Result<(), BadRecord> {
        self.row.clear();
        match object.deserialize_map(&mut self.row) {
            Ok(()) => self.append(batch),
            Err(error) => Err(match self.row.current {
                Some(index) => self.row.refuse(index, |title| format!("column {title}: {error}")),
                None => BadRecord { column: None, problem: error.to_string() },
            }),
        }
    }

    fn append(&mut self, batch: &mut Batch) -> Result<(), BadRecord> {
        let row = &self.row;
        let mut cells = row.cells.iter().zip(&row.schema.columns);
        if let Some(index) = cells.position(|(cell, column)| cell.is_none() && is_input(column)) {
            return Err(row.refuse(index, |title| {
                format!(
                    "the record lacks column {title}; add or rename it, and send null for no value"
                )
            }));
        }
        self.record.clear();
        let converted = self.converter.convert(row, &mut self.record, &mut PartialProfile::new(0));
        if let Err(RowError::BadLine(problem) | RowError::Fatal(problem)) = converted {
            let index = self.converter.first_bad_column(row);
            let column = index.map(|index| row.schema.columns[index].selector(index));
            return Err(BadRecord { column, problem });
        }
        // A string can hold a list too, whose items are counted only here.
        if self.record.lengths.iter().map(|&length| length as usize).sum::<usize>() > MAX_ITEMS {
            return Err(BadRecord { column: None, problem: too_many_items() });
        }
        self.packed.clear();
        self.encoder.record_layout.pack(&self.record, &mut self.packed);
        self.encoder.append(&self.packed, batch).expect("the record was read with this encoding");
        Ok(())
    }
}

fn too_many_items() -> String {
    format!("the record's lists have more than {MAX_ITEMS} items")
}

impl ColumnFinder {
    fn new(schema: &Schema) -> Result<Self, String> {
        let mut by_name = HashMap::new();
        for (index, column) in (0..).zip(&schema.columns).filter(|(_, column)| !column.is_dropped) {
            let (name, input) = (column.selector(index), is_input(column).then_some(index));
            if by_name.insert(name.clone(), input).is_some_and(|other| other.or(input).is_some()) {
                return Err(format!("it has two columns named {}", quoted(name)));
            }
        }
        Ok(Self { by_name, recent: Vec::new() })
    }

    /// The input column of a record's name number `position`, if the name stands for one.
    #[inline]
    fn find(&mut self, position: usize, name: &str) -> Option<usize> {
        match self.recent.get(position) {
            Some((recent, index)) if recent == name => *index,
            _ => self.look_up(position, name),
        }
    }

    fn look_up(&mut self, position: usize, name: &str) -> Option<usize> {
        let tidy = normalised(name);
        let tidy = tidy.trim();
        let found = self.by_name.get(tidy).or_else(|| self.by_name.get(&tidy.to_lowercase()));
        let index = found.copied().flatten();
        if name.len() <= MAX_RECENT_NAME && position < MAX_RECENT_NAMES {
            if let Some(recent) = self.recent.get_mut(position) {
                name.clone_into(&mut recent.0);
                recent.1 = index;
            } else {
                self.recent.push((name.to_owned(), index));
            }
        }
        index
    }
}

impl JsonRow<'_> {
    fn clear(&mut self) {
        self.cells.fill(None);
        self.contents.text.clear();
        self.contents.items.clear();
        self.current = None;
    }

    /// Blames a column. `problem` is given the column's title.
    fn refuse(&self, index: usize, problem: impl FnOnce(String) -> String) -> BadRecord {
        let column = &self.schema.columns[index];
        BadRecord { column: Some(column.selector(index)), problem: problem(column.title(index)) }
    }

    #[inline]
    fn value_of(&self, cell: &Cell) -> Value<'_> {
        match cell {
            Cell::Scalar(value) => *value,
            Cell::String(range) => Value::String(&self.contents.text[range.clone()]),
            Cell::Text(range) => Value::Text(unquoted(&self.contents.text[range.clone()])),
            Cell::List(range) => Value::List(range.len()),
        }
    }
}

impl RowValues for JsonRow<'_> {
    #[inline]
    fn value(&self, field: usize) -> Value<'_> {
        self.cells[field].as_ref().map_or(Value::Null, |cell| self.value_of(cell))
    }

    fn item(&self, field: usize, index: usize) -> Value<'_> {
        match &self.cells[field] {
            Some(Cell::List(range)) => self.value_of(&self.contents.items[range.start + index]),
            _ => Value::Null,
        }
    }
}

impl<'de> Visitor<'de> for &mut JsonRow<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object with a value for each column")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        for position in 0.. {
            let name = NameParser { names: &mut self.names, position };
            let Some(input) = object.next_key_seed(name)? else { break };
            let Some(index) = input else {
                object.next_value::<IgnoredAny>()?;
                continue;
            };
            self.current = Some(index);
            if self.cells[index].is_some() {
                return Err(de::Error::custom("it is given twice"));
            }
            let parser = CellParser {
                contents: &mut self.contents,
                column: &self.schema.columns[index],
                separator: self.schema.separator,
                notation: self.notation,
                is_item: false,
            };
            self.cells[index] = Some(object.next_value_seed(parser)?);
            self.current = None;
        }
        Ok(())
    }
}

/// Parses a name in an object, and gives the input column that the name stands for.
struct NameParser<'a> {
    names: &'a mut ColumnFinder,
    position: usize,
}

impl<'de> DeserializeSeed<'de> for NameParser<'_> {
    type Value = Option<usize>;

    fn deserialize<D: Deserializer<'de>>(self, name: D) -> Result<Option<usize>, D::Error> {
        name.deserialize_str(self)
    }
}

impl Visitor<'_> for NameParser<'_> {
    type Value = Option<usize>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a column's name")
    }

    fn visit_str<E>(self, name: &str) -> Result<Option<usize>, E> {
        Ok(self.names.find(self.position, name))
    }
}

/// Parses a column's value, or an item of its list.
struct CellParser<'a> {
    contents: &'a mut Contents,
    column: &'a Column,
    separator: Option<char>,
    notation: DecimalNotation,
    is_item: bool,
}

impl CellParser<'_> {
    /// Whether the value's key is a hash of its spelling.
    fn is_hashed(&self) -> bool {
        self.column.role.is_field() && self.column.id_limit.is_none()
    }

    /// Refuses an item that is several items in a text file, but one in a list of Parquet's.
    fn check_item<E: de::Error>(&self, item: &str) -> Result<(), E> {
        let remedy = match self.separator {
            Some(separator) if item.contains(separator) => "",
            None if item.trim_ascii().contains(|c: char| c.is_ascii_whitespace()) => {
                ", or to keep it whole, send the list as a string such as \"['New York', 'Oslo',]\""
            }
            _ => return Ok(()),
        };
        Err(E::custom(format_args!(
            "the item {} holds the model's separator, so it may be one item or several; send its \
             parts as items{remedy}",
            quoted(item)
        )))
    }
}

/// The error for a category that training may have spelled in several ways, such as `examples`.
fn unknown_spelling<E: de::Error>(value: impl fmt::Display, examples: &str) -> E {
    E::custom(format_args!(
        "the category {value} has several spellings, such as {examples}; send a string, spelled as \
         in the training data"
    ))
}

fn ambiguous_number<E: de::Error>(string: &str) -> E {
    E::custom(format_args!(
        "{} may have a fraction or thousands; send a JSON number, not a string",
        quoted(string)
    ))
}

impl<'de> DeserializeSeed<'de> for CellParser<'_> {
    type Value = Cell;

    fn deserialize<D: Deserializer<'de>>(self, value: D) -> Result<Cell, D::Error> {
        value.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for CellParser<'_> {
    type Value = Cell;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string, a number, a boolean or null")?;
        if self.is_item { Ok(()) } else { f.write_str(", or a list of those") }
    }

    fn visit_unit<E>(self) -> Result<Cell, E> {
        Ok(Cell::Scalar(Value::Null))
    }

    fn visit_bool<E: de::Error>(self, truth: bool) -> Result<Cell, E> {
        let has_one_spelling = matches!(
            self.column.value_type,
            ValueType::Boolean | ValueType::Integer | ValueType::Null
        );
        if self.is_hashed() && !has_one_spelling {
            return Err(unknown_spelling(truth, if truth { "t and yes" } else { "f and no" }));
        }
        Ok(Cell::Scalar(Value::Boolean(truth)))
    }

    fn visit_i64<E>(self, integer: i64) -> Result<Cell, E> {
        Ok(Cell::Scalar(Value::Integer(integer.into())))
    }

    fn visit_u64<E>(self, integer: u64) -> Result<Cell, E> {
        Ok(Cell::Scalar(Value::Integer(integer.into())))
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Cell, E> {
        if self.column.role.is_field() && !EXACT_INTEGERS.contains(&number) {
            return Err(E::custom("an id of more than 64 bits must be sent as a string"));
        }
        let has_one_spelling =
            self.column.fractions.map_or(is_whole(number), |rule| rule == Fractions::Value);
        if self.is_hashed() && !has_one_spelling {
            return Err(unknown_spelling(number, "one with a final 0"));
        }
        Ok(Cell::Scalar(Value::Double(number)))
    }

    fn visit_str<E: de::Error>(self, string: &str) -> Result<Cell, E> {
        let Column { role, value_type, length, .. } = *self.column;
        let holds_list = !self.is_item && (role == Role::Sequence || length.is_some());
        let number = || self.notation.read(string.trim_ascii().as_bytes());
        match (role, value_type) {
            _ if holds_list => {}
            (Role::Sequence, _) => self.check_item(string)?,
            (_, ValueType::Time) => {}
            (Role::Number, _) => match number() {
                Parsed::Value(number) => return Ok(Cell::Scalar(Value::Double(number))),
                Parsed::Ambiguous => return Err(ambiguous_number(string)),
                Parsed::Missing | Parsed::Other => {}
            },
            (_, ValueType::Integer) if string.contains('.') && number() == Parsed::Ambiguous => {
                return Err(ambiguous_number(string));
            }
            (_, ValueType::Float)
                if self.column.fractions == Some(Fractions::Value)
                    && string.contains(',')
                    && number() == Parsed::Ambiguous =>
            {
                return Err(ambiguous_number(string));
            }
            _ => {}
        }
        let is_parsed = match value_type {
            ValueType::String | ValueType::Untyped => false,
            ValueType::Time => true,
            _ => role == Role::Category,
        };
        let is_text = is_parsed && !holds_list && !self.is_item && string.is_ascii();
        let start = self.contents.text.len();
        self.contents.text.extend_from_slice(string.as_bytes());
        let range = start..self.contents.text.len();
        Ok(if is_text { Cell::Text(range) } else { Cell::String(range) })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Cell, A::Error> {
        if self.is_item {
            return Err(de::Error::invalid_type(de::Unexpected::Seq, &self));
        }
        let Self { contents, column, separator, notation, .. } = self;
        let start = contents.items.len();
        while let Some(item) = list.next_element_seed(CellParser {
            contents,
            column,
            separator,
            notation,
            is_item: true,
        })? {
            if contents.items.len() == MAX_ITEMS {
                return Err(de::Error::custom(too_many_items()));
            }
            contents.items.push(item);
        }
        Ok(Cell::List(start..contents.items.len()))
    }
}
