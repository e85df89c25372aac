//! Generates synthetic data for speed runs: pictures of noise, or a table with a planted signal.
//!
//! A table's label follows a sum of effects, one for each number and each key. Where a model has
//! two groups or more, each group's keys share a topic, and half of the signal is whether the
//! topics are the same. None of this depends on the seed, so a model that is trained on the data of
//! one seed also fits the data of another.

mod recipe;

use std::path::{Path, PathBuf};

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::Rng;
use twox_hash::XxHash3_64;

pub(super) use self::recipe::Recipe;
use super::context::{Purpose, ReadContext};
use super::random::{below, generator};
use super::record::{ReadOutcome, Record, RecordReader};
use super::schema::{Format, Label, Role, Schema};
use super::value::key;
use crate::error::{Location, Result};

const DEFAULT_VOCABULARY_SIZE: u64 = 10_000;
const MAX_SEQUENCE_LENGTH: u64 = 8;
/// A key's topic is its id modulo this number.
const TOPICS: u64 = 4;
/// The noise's standard deviation, where the signal's is about 1.
const NOISE_STD: f32 = 0.3;

/// Generates records that fit a schema. The schema may have come from other data.
pub(super) struct GeneratedReader<'a> {
    path: PathBuf,
    schema: &'a Schema,
    /// The ids that each column draws from.
    vocabularies: Vec<Vocabulary>,
    /// For each group, the topic of the current row. Empty if there are fewer than two groups.
    topics: Vec<u64>,
    random: ChaCha8Rng,
    rows: u64,
    rows_generated: u64,
    classes: usize,
    allows_missing_ids: bool,
}

/// The ids from which one generated column draws its values.
struct Vocabulary {
    /// The number of different ids.
    keys: u64,
    /// The index in `topics` of the first group that has the column.
    group: Option<usize>,
}

impl<'a> GeneratedReader<'a> {
    pub fn open(path: &Path, recipe: &Recipe, context: &ReadContext<'a>) -> Result<Self> {
        let schema = context.schema;
        let count_numbered_columns = |letter: char| {
            let names = schema.columns.iter().flat_map(|column| &column.name);
            names.filter_map(|name| name.strip_prefix(letter)?.parse::<usize>().ok()).count()
        };
        if recipe.numbers.is_some_and(|count| count != count_numbered_columns('n'))
            || recipe.categories.is_some_and(|count| count != count_numbered_columns('c'))
        {
            return Err(Location::file(path).refuse(
                "the training data or the model file has fixed other columns; leave out numbers= and categories=",
            ));
        }
        let groups = if schema.groups.len() > 1 { schema.groups.len() } else { 0 };
        let vocabularies = schema.columns.iter().enumerate().map(|(index, column)| Vocabulary {
            keys: recipe
                .keys
                .into_iter()
                .chain(column.id_limit)
                .min()
                .unwrap_or(DEFAULT_VOCABULARY_SIZE),
            group: schema.groups.values().take(groups).position(|group| group.contains(&index)),
        });
        // Test data uses another random stream, so that the same recipe gives other rows.
        let stream = u64::from(context.purpose != Purpose::Training);
        Ok(Self {
            path: path.to_owned(),
            schema,
            vocabularies: vocabularies.collect(),
            topics: vec![0; groups],
            random: generator([recipe.seed, u64::MAX, stream, 0]),
            rows: recipe.rows,
            rows_generated: 0,
            allows_missing_ids: context.purpose.allows_missing_ids(),
            classes: recipe.classes.or(context.classes).unwrap_or(2),
        })
    }

    /// Fills in the columns, and returns the signal plus noise.
    fn make_row(&mut self, record: &mut Record) -> f32 {
        let signal = if self.topics.is_empty() {
            self.fill_columns(record)
        } else {
            let agreement = if self.choose_topics() { 1.0 } else { -1.0 };
            // Towers with much dropout do not learn from the agreement alone, so the effects are
            // added.
            0.7 * (agreement + self.fill_columns(record))
        };
        signal + NOISE_STD * centred_uniform(self.random.next_u32())
    }

    /// Draws a topic for each group, and returns whether all are the same. Without a label, every
    /// row is a match.
    fn choose_topics(&mut self) -> bool {
        let is_match = matches!(self.schema.target, Label::None | Label::Positive)
            || below(2, &mut self.random) == 1;
        let first = below(TOPICS, &mut self.random);
        self.topics.fill(first);
        if !is_match {
            for topic in &mut self.topics[1..] {
                *topic = (first + 1 + below(TOPICS - 1, &mut self.random)) % TOPICS;
            }
        }
        is_match
    }

    /// Fills in the columns, and returns the sum of their effects, scaled to a variance of about 1.
    fn fill_columns(&mut self, record: &mut Record) -> f32 {
        let (schema, mut sum) = (self.schema, 0.0);
        for (index, column) in schema.columns.iter().enumerate() {
            if column.is_dropped {
                record.numbers.resize(record.numbers.len() + column.numbers(), f64::NAN);
                record.lengths.extend(column.has_key_list().then_some(0));
                continue;
            }
            let length = match column.role {
                Role::Number => {
                    for item in 0..column.numbers() {
                        let number = centred_uniform(self.random.next_u32());
                        record.numbers.push(schema.scaling.apply(number.into()));
                        sum += number * effect(index, item as u64);
                    }
                    continue;
                }
                // In `predict` a declared id may be missing, so its field has a length.
                Role::Category if self.allows_missing_ids && column.id_limit.is_some() => {
                    record.lengths.push(1);
                    1
                }
                Role::Category => 1,
                Role::Sequence => {
                    let length = 1 + below(MAX_SEQUENCE_LENGTH, &mut self.random) as u32;
                    record.lengths.push(length);
                    length
                }
                _ => continue,
            };
            for _ in 0..length {
                let id = self.draw_id(index);
                record
                    .keys
                    .push(column.id_limit.map_or_else(|| key::hash(&id.to_le_bytes()), |_| id));
                sum += effect(index, id);
            }
        }
        sum / ((record.numbers.len() + record.keys.len()).max(1) as f32).sqrt()
    }

    /// Draws an id by Zipf's law, as in real logs: the first thousand of a million ids make up half
    /// of the draws.
    fn draw_id(&mut self, column: usize) -> u64 {
        let Vocabulary { keys, group } = self.vocabularies[column];
        let uniform = self.random.next_u64() as f64 / u64::MAX as f64;
        let id = (libm::expm1(uniform * libm::log1p(keys as f64)) as u64).min(keys - 1);
        let on_topic = group.map(|group| id - id % TOPICS + self.topics[group]);
        on_topic.filter(|&id| id < keys).unwrap_or(id)
    }
}

impl RecordReader for GeneratedReader<'_> {
    fn read(&mut self, record: &mut Record) -> Result<ReadOutcome> {
        if self.rows_generated == self.rows {
            return Ok(ReadOutcome::End);
        }
        self.rows_generated += 1;
        let class = if self.schema.format == Format::Pictures {
            record.pixels.resize(self.schema.pixels(), 0);
            self.random.fill_bytes(&mut record.pixels);
            record.target = centred_uniform(self.random.next_u32());
            below(self.classes as u64, &mut self.random) as usize
        } else {
            record.target = self.make_row(record);
            // Close to the normal distribution function, so the classes are about equally frequent.
            let quantile = 1.0 / (1.0 + libm::expf(-1.7 * record.target));
            ((quantile * self.classes as f32) as usize).min(self.classes - 1)
        };
        if self.schema.target == Label::Classes {
            record.label = class.to_string();
        }
        Ok(ReadOutcome::Record)
    }

    fn location(&self) -> Location {
        Location::line(&self.path, self.rows_generated)
    }
}

/// The fixed contribution of one id in one column to the signal.
fn effect(column: usize, id: u64) -> f32 {
    centred_uniform(XxHash3_64::oneshot_with_seed(column as u64, &id.to_le_bytes()) as u32)
}

/// Maps random bits to a uniform number with a mean of 0 and a variance of 1.
fn centred_uniform(word: u32) -> f32 {
    word as i32 as f32 / i32::MAX as f32 * 3f32.sqrt()
}
