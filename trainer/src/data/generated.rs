//! Makes data up, for speed runs: pictures of noise, or a table with a planted signal.
//!
//! A table's label follows a sum of effects, one for each number and each key. The effects do not
//! depend on the seed, so what is learned from one seed holds for another.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::Rng;
use twox_hash::XxHash3_64;

use super::cell;
use super::reading::Reading;
use super::record::{Next, Reader, Record};
use super::request::{DataSpec, Needs};
use super::roles::{Guess, Traits, folded, pattern};
use super::sampler::{below, generator};
use super::schema::{Column, Format, Label, MAX_COLUMNS, Role, Schema};
use super::table::logarithm;
use super::values::{MAX_CLASSES, Scaling, Selector};
use crate::error::{Place, Result, quoted};

const USAGE: &str = "write generated:ROWS[,numbers=N][,categories=N][,keys=N][,classes=N][,seed=N]";
const MAX_SEQUENCE: u64 = 8;
/// The noise's standard deviation, where the signal's is about 1.
const NOISE: f32 = 0.3;

/// What follows `generated:`.
#[derive(Debug)]
pub(super) struct Recipe {
    rows: u64,
    numbers: Option<usize>,
    categories: Option<usize>,
    /// The different values of each column.
    keys: u64,
    pub classes: Option<usize>,
    seed: u64,
}

impl FromStr for Recipe {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const MOST: u64 = MAX_COLUMNS as u64 / 4;
        let mut recipe =
            Self { rows: 0, numbers: None, categories: None, keys: 10_000, classes: None, seed: 1 };
        for (index, part) in text.split(',').enumerate() {
            let (name, value) =
                if index == 0 { ("", part) } else { part.split_once('=').unwrap_or((part, "")) };
            let within = |least: u64, most: u64| {
                let number = value.parse().ok().filter(|number| (least..=most).contains(number));
                number.ok_or_else(|| {
                    format!("{} needs a whole number from {least} to {most}; {USAGE}", quoted(part))
                })
            };
            match name {
                "" if index == 0 => recipe.rows = within(1, u64::MAX)?,
                "numbers" => recipe.numbers = Some(within(0, MOST)? as usize),
                "categories" => recipe.categories = Some(within(0, MOST)? as usize),
                "keys" => recipe.keys = within(1, u64::MAX)?,
                "classes" => recipe.classes = Some(within(2, MAX_CLASSES as u64)? as usize),
                "seed" => recipe.seed = within(0, u64::MAX)?,
                _ => return Err(format!("{} is not a setting; {USAGE}", quoted(part))),
            }
        }
        Ok(recipe)
    }
}

impl Recipe {
    pub fn schema(&self, spec: &DataSpec, needs: &Needs) -> Result<Schema, String> {
        let columns = self.columns(spec, needs);
        let traits = vec![Traits { has_values: true, is_whole: false }; columns.len()];
        Guess { columns, traits, scaling: Scaling::Standard }.into_schema(spec, needs)
    }

    /// The model file's `columns`; or else n1…, c1…, one for each other name that it uses, and a label.
    fn columns(&self, spec: &DataSpec, needs: &Needs) -> Vec<Column> {
        let column = |role| move |name| Column::new(Some(name), role);
        if !spec.columns.is_empty() {
            return folded(&spec.columns).into_iter().map(column(Role::Category)).collect();
        }
        let numbered =
            |letter: char, count| (1..=count).map(move |number| format!("{letter}{number}"));
        let numbers = numbered('n', self.numbers.unwrap_or(13)).map(column(Role::Number));
        let categories = numbered('c', self.categories.unwrap_or(26)).map(column(Role::Category));
        let mut columns: Vec<Column> = numbers.chain(categories).collect();

        let inputs = spec
            .groups
            .values()
            .flatten()
            .chain(&spec.sequences)
            .chain(&spec.categorical)
            .chain(&spec.ignore);
        let others = spec.weight.iter().chain(&spec.label).map(Selector::text);
        let wanted = needs.counted.iter().cloned().chain(inputs.map(Selector::text)).chain(others);
        for wanted in wanted.chain(spec.label.is_none().then(|| "label".to_owned())) {
            let wanted = wanted.trim().to_lowercase();
            let pattern = pattern(&wanted);
            let fits = |name: &String| {
                *name == wanted || pattern.as_ref().is_some_and(|pattern| pattern.matches(name))
            };
            if wanted.parse::<usize>().is_err()
                && !columns.iter().flat_map(|column| &column.name).any(fits)
            {
                columns.push(Column::new(Some(wanted.replace('*', "")), Role::Category));
            }
        }
        columns
    }
}

/// It makes records for the schema, which may have come from other data.
pub(super) struct GeneratedReader<'a> {
    path: PathBuf,
    schema: &'a Schema,
    random: ChaCha8Rng,
    rows: u64,
    made: u64,
    keys: u64,
    classes: usize,
}

impl<'a> GeneratedReader<'a> {
    pub fn open(path: &Path, recipe: &Recipe, reading: &Reading<'a, '_>) -> Result<Self> {
        let schema = reading.schema;
        let named = |letter: char| {
            let names = schema
                .columns
                .iter()
                .filter_map(|column| column.name.as_ref()?.strip_prefix(letter));
            names.filter(|number| number.parse::<usize>().is_ok()).count()
        };
        if recipe.numbers.is_some_and(|count| count != named('n'))
            || recipe.categories.is_some_and(|count| count != named('c'))
        {
            return Err(Place::file(path).refuse(
                "the training data or the model file has fixed other columns; leave out numbers= and categories=",
            ));
        }
        Ok(Self {
            path: path.to_owned(),
            schema,
            random: generator([recipe.seed, u64::MAX, 0, 0]),
            rows: recipe.rows,
            made: 0,
            keys: recipe.keys,
            classes: recipe.classes.or(reading.classes).unwrap_or(2),
        })
    }

    /// Fills in the columns, and gives the signal with its noise.
    fn make_row(&mut self, record: &mut Record) -> f32 {
        let (mut sum, mut terms) = (0.0, 0u32);
        for (index, column) in self.schema.columns.iter().enumerate() {
            let length = match column.role {
                Role::Number => {
                    let number = centred(self.random.next_u32());
                    record.numbers.push(if self.schema.scaling == Scaling::Log {
                        logarithm(number)
                    } else {
                        number
                    });
                    sum += number * effect(index, 0);
                    terms += 1;
                    continue;
                }
                Role::Category => 1,
                Role::Sequence => {
                    let length = 1 + below(MAX_SEQUENCE, &mut self.random) as u32;
                    record.lengths.push(length);
                    length
                }
                _ => continue,
            };
            for _ in 0..length {
                let id = self
                    .skewed_below(column.id_limit.map_or(self.keys, |limit| limit.min(self.keys)));
                record.keys.push(if column.id_limit.is_some() {
                    id
                } else {
                    cell::key(&id.to_le_bytes())
                });
                sum += effect(index, id);
            }
            terms += length;
        }
        sum / (terms.max(1) as f32).sqrt() + NOISE * centred(self.random.next_u32())
    }

    /// A few keys are frequent and most are rare, as in real logs.
    fn skewed_below(&mut self, bound: u64) -> u64 {
        let times = |a: u64, b: u64| ((u128::from(a) * u128::from(b)) >> 64) as u64;
        let uniform = self.random.next_u64();
        times(times(times(uniform, uniform), uniform), bound)
    }
}

impl Reader for GeneratedReader<'_> {
    fn read(&mut self, record: &mut Record) -> Result<Next> {
        if self.made == self.rows {
            return Ok(Next::End);
        }
        self.made += 1;
        let class = if self.schema.format == Format::Pictures {
            record.pixels.resize(self.schema.pixels(), 0);
            self.random.fill_bytes(&mut record.pixels);
            record.target = centred(self.random.next_u32());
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
        Ok(Next::Record)
    }

    fn place(&self) -> Place {
        Place::line(&self.path, self.made)
    }
}

fn effect(column: usize, id: u64) -> f32 {
    centred(XxHash3_64::oneshot_with_seed(column as u64, &id.to_le_bytes()) as u32)
}

/// Uniform, with a mean of 0 and a variance of 1.
fn centred(word: u32) -> f32 {
    word as i32 as f32 / i32::MAX as f32 * 3f32.sqrt()
}
