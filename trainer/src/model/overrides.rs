//! Replaces keys of a model file with values that the user gives when a job starts.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::error::{listed, quoted};

/// No key of a model file lies this deep.
const MAX_DEPTH: usize = 8;
/// The keys of `[data]` that hold a list of columns, besides those in `groups`.
const COLUMN_LISTS: [&str; 5] = ["columns", "numeric", "categorical", "sequences", "ignore"];

/// A value for one key of the model file, written as `optimizer.rate=0.1`. A layer is addressed by
/// its name, as in `layer.hidden1.width=128`.
#[derive(Clone, Debug)]
pub struct Override {
    /// The names of the tables that lead to the key, and then the key.
    path: Vec<String>,
    /// The value as the user wrote it.
    written: String,
    /// A TOML value. Anything else stands for itself as a string.
    value: String,
}

impl FromStr for Override {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected KEY=VALUE, such as optimizer.rate=0.1";
        let (key, value) = text.split_once('=').ok_or(EXPECTED)?;
        let path: Vec<_> = key.split('.').map(|name| name.trim().to_owned()).collect();
        let written = value.trim().to_owned();
        if written.is_empty() || path.iter().any(String::is_empty) {
            return Err(EXPECTED);
        } else if path.len() > MAX_DEPTH {
            return Err("no key of a model file has so many parts");
        }
        Ok(Self { value: as_toml(&path, &written), path, written })
    }
}

/// Rewrites what flags accept and TOML does not: a number such as `.1`, and names such as `a,b`
/// for a key that holds a list.
fn as_toml(path: &[String], value: &str) -> String {
    let holds_names = match Vec::from_iter(path.iter().map(String::as_str))[..] {
        ["data", key] => COLUMN_LISTS.contains(&key),
        ["data", "groups", _] | ["layer", _, "inputs"] | ["loss", "inputs"] => true,
        _ => false,
    };
    let has_bare_point = || value.contains('.') && DeValue::parse(value).is_err();
    if holds_names && value.starts_with(['"', '\'']) {
        format!("[{value}]")
    } else if holds_names && !value.starts_with(['[', '{']) {
        toml::Value::from(Vec::from_iter(value.split(',').map(str::trim))).to_string()
    } else if let Some(number) = value.parse::<f64>().ok().filter(|_| has_bare_point()) {
        toml::Value::from(number).to_string()
    } else {
        value.to_owned()
    }
}

impl fmt::Display for Override {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.path.join("."), self.written)
    }
}

impl Override {
    /// Sets the key in `document`, and adds any tables that lead to it. All that is added gets
    /// `span`, by which a later error finds this override. Whether a model file may have such a key
    /// is checked later, with the file's own keys.
    pub(super) fn apply<'a>(
        &'a self,
        document: &mut DeTable<'a>,
        span: &Range<usize>,
    ) -> Result<(), String> {
        let empty_table = || Spanned::new(span.clone(), DeValue::Table(DeTable::new()));
        let key = |name: &'a str| Spanned::new(span.clone(), name.into());
        let mut place = document.entry(key(&self.path[0])).or_insert_with(empty_table);
        for (depth, name) in self.path.iter().enumerate().skip(1) {
            place = match place.get_mut() {
                DeValue::Table(table) => table.entry(key(name)).or_insert_with(empty_table),
                DeValue::Array(layers) if self.path[..depth] == ["layer"] => {
                    find_layer(layers, name)?
                }
                _ => {
                    let parent = quoted(self.path[..depth].join("."));
                    return Err(format!("{parent} is not a table; set it as a whole"));
                }
            };
        }
        *place = with_span(self.toml_value()?, span);
        Ok(())
    }

    fn toml_value(&self) -> Result<DeValue<'_>, String> {
        match DeValue::parse(&self.value) {
            Ok(value) => Ok(value.into_inner()),
            Err(error) if self.value.starts_with(['[', '{', '"', '\'']) => {
                Err(format!("the value is not TOML: {}", error.message()))
            }
            Err(_) => Ok(DeValue::String(self.value.as_str().into())),
        }
    }
}

fn find_layer<'l, 'a>(
    layers: &'l mut [Spanned<DeValue<'a>>],
    name: &str,
) -> Result<&'l mut Spanned<DeValue<'a>>, String> {
    fn name_of<'l>(layer: &'l Spanned<DeValue<'_>>) -> Option<&'l str> {
        layer.get_ref().get("name")?.get_ref().as_str()
    }

    match layers.iter().position(|layer| name_of(layer) == Some(name)) {
        Some(index) => Ok(&mut layers[index]),
        None => {
            let known = listed(layers.iter().filter_map(name_of).map(quoted));
            Err(format!("no layer is named {}; use one of {known}", quoted(name)))
        }
    }
}

/// Gives `span` to `value`, and to every key and value inside it.
fn with_span<'a>(value: DeValue<'a>, span: &Range<usize>) -> Spanned<DeValue<'a>> {
    let inner = |value: Spanned<DeValue<'a>>| with_span(value.into_inner(), span);
    let value = match value {
        DeValue::Array(items) => DeValue::Array(items.into_iter().map(inner).collect()),
        DeValue::Table(table) => DeValue::Table(
            table
                .into_iter()
                .map(|(key, value)| (Spanned::new(span.clone(), key.into_inner()), inner(value)))
                .collect(),
        ),
        other => other,
    };
    Spanned::new(span.clone(), value)
}
