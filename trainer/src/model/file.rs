//! Reads a model file, and finds the line for any fault in it.

use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};

use outrigger_text::Malformed;
use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer};

use super::Override;
use super::spec::ModelSpec;
use crate::error::{Error, Location, Result, quoted};
use crate::option_names::{CONFIG, ENCODING, SET};

const MAX_BYTES: u64 = 1 << 20;
/// The keys whose tables have a `kind`.
const KEYS_WITH_KIND: [&str; 4] = ["layer", "loss", "optimizer", "schedule"];

/// A parsed model file, which keeps its text so that an error can name a line.
pub(crate) struct ModelFile {
    pub spec: ModelSpec,
    /// The keys as they were written or overridden, without `training`. Two files with equal keys
    /// describe the same model.
    pub keys: serde_json::Value,
    source: SourceText,
}

impl ModelFile {
    pub fn read(path: &Path, overrides: &[Override]) -> Result<Self> {
        let text = outrigger_text::read(path, MAX_BYTES).map_err(|cause| {
            if let Some(bytes) = Malformed::cause_of(&cause) {
                Location::line(path, bytes.line).refuse(format!(
                    "{bytes}; save the model file as UTF-8, since {ENCODING} is for data alone"
                ))
            } else if cause.kind() == ErrorKind::FileTooLarge {
                Location::file(path).refuse(format!(
                    "a model file is TOML in UTF-8, of at most 1 MiB; check {CONFIG}"
                ))
            } else {
                Error::unreadable(path)(cause)
            }
        })?;
        Self::parse_with(path, text, overrides)
    }

    pub fn parse(path: &Path, text: String) -> Result<Self> {
        Self::parse_with(path, text, &[])
    }

    pub(super) fn parse_with(path: &Path, text: String, overrides: &[Override]) -> Result<Self> {
        let source = SourceText { path: path.to_owned(), text, overrides: overrides.to_vec() };
        let refuse = |error: toml::de::Error| source.refuse(error.span(), error.message());
        let mut document = DeTable::parse(&source.text).map_err(refuse)?;
        for (index, change) in overrides.iter().enumerate() {
            let offset = source.first_override_offset() + index;
            let span = offset..offset;
            let applied = change.apply(document.get_mut(), &span);
            applied.map_err(|problem| source.refuse(Some(span), &problem))?;
        }
        let as_written = Deserializer::from(document.clone());
        source.nest_children(document.get_mut())?;
        let spec = ModelSpec::deserialize(Deserializer::from(document)).map_err(refuse)?;
        if let (None, Some(patience)) = (&spec.training.keep_best, &spec.training.patience) {
            let problem = "`patience` needs `keep_best`, which names the metric to watch";
            return Err(source.refuse(Some(patience.span()), problem));
        }
        let mut keys = serde_json::Map::deserialize(as_written).map_err(refuse)?;
        keys.remove("training");
        Ok(Self { spec, keys: keys.into(), source })
    }

    /// Makes an error at the line of `value`.
    pub fn refuse<T>(&self, value: &Spanned<T>, problem: String) -> Error {
        self.source.refuse(Some(value.span()), &problem)
    }
}

/// A model file's path and text, for turning byte offsets into line numbers.
struct SourceText {
    path: PathBuf,
    text: String,
    /// Each override has one offset past the end of the text.
    overrides: Vec<Override>,
}

impl SourceText {
    /// The offset of the text's end is left out, since a syntax error may lie there.
    fn first_override_offset(&self) -> usize {
        self.text.len() + 1
    }

    /// Makes an error that names the line or the override at `span`.
    fn refuse(&self, span: Option<Range<usize>>, problem: &str) -> Error {
        let index =
            span.as_ref().and_then(|span| span.start.checked_sub(self.first_override_offset()));
        if let Some(change) = index.and_then(|index| self.overrides.get(index)) {
            let change = quoted(change.to_string());
            return Location::file(&self.path).refuse(format!("{SET} {change}: {problem}"));
        }
        let line_of = |offset| {
            self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count() as u64 + 1
        };
        Location { path: self.path.clone(), line: span.map(|span| line_of(span.start)) }
            .refuse(problem)
    }

    /// Applies [`Self::nest_under_kind`] to each value of `table` that must have a `kind`.
    fn nest_children(&self, table: &mut DeTable<'_>) -> Result<()> {
        table
            .iter_mut()
            .filter(|(key, _)| KEYS_WITH_KIND.contains(&key.get_ref().as_ref()))
            .try_for_each(|(_, value)| self.nest_under_kind(value))
    }

    /// Turns `{ kind = "dense", width = 8 }` into `{ dense = { width = 8 } }`. Serde could read the
    /// first form itself, but would then lose the line of each key.
    fn nest_under_kind(&self, value: &mut Spanned<DeValue<'_>>) -> Result<()> {
        let span = value.span();
        let no_kind = || {
            self.refuse(Some(span.clone()), "expected a table with a line such as kind = \"...\"")
        };
        let table = match value.get_mut() {
            DeValue::Table(table) => table,
            DeValue::Array(items) => {
                return items.iter_mut().try_for_each(|item| self.nest_under_kind(item));
            }
            _ => return Err(no_kind()),
        };
        let kind = table.remove("kind").ok_or_else(no_kind)?;
        let kind_span = kind.span();
        let DeValue::String(kind) = kind.into_inner() else { return Err(no_kind()) };
        self.nest_children(table)?;
        let keys = Spanned::new(span, DeValue::Table(std::mem::take(table)));
        table.insert(Spanned::new(kind_span, kind), keys);
        Ok(())
    }
}
