//! One event, as a line of text or as a JSON object.

use std::fmt::{self, Write as _};

use serde_json::Value;
use tracing::Level;
use tracing::field::{Field, Visit};
use tracing_subscriber::field::RecordFields;

use super::{Format, Label, PALETTE, escape, misleads, timestamp};
use crate::colour::Colour;

pub struct Entry<'a> {
    pub time: String,
    level: Level,
    label: Option<&'a Label>,
    /// Those that the event lies within, from the outside in.
    pub spans: Vec<Span>,
    pub fields: Fields,
}

#[derive(Clone)]
pub struct Span {
    pub name: &'static str,
    pub fields: Fields,
}

#[derive(Clone, Default)]
pub struct Fields {
    /// As ` message name=value…`.
    text: String,
    values: Vec<(&'static str, Value)>,
}

impl<'a> Entry<'a> {
    pub fn new(level: Level, label: Option<&'a Label>, fields: Fields) -> Self {
        Self { time: timestamp(), level, label, spans: Vec::new(), fields }
    }

    pub fn write(&self) {
        super::write_line(match super::format() {
            Format::Text => self.to_text(),
            Format::Json => self.to_json(),
        });
    }

    /// `TIME LEVEL [process on host] span name=value…: message name=value…`
    fn to_text(&self) -> String {
        let colour = match self.level {
            Level::ERROR => Colour::Red,
            Level::WARN => Colour::Yellow,
            Level::INFO => Colour::Green,
            _ => Colour::Dim,
        };
        let time = PALETTE.paint(Colour::Dim, escape(&self.time));
        let level = PALETTE.paint(colour, format_args!("{:>5}", self.level));
        let label = self.label.map(|Label { process, host }| format!(" [{process} on {host}]"));
        let spans = self.spans.iter().map(|span| format!(" {}{}:", span.name, span.fields.text));
        let text: String = label.into_iter().chain(spans).collect();
        format!("{time} {level}{}{}", escape(&text), escape(&self.fields.text))
    }

    /// One flat object. A field whose name is taken gets an underscore before it.
    pub fn to_json(&self) -> String {
        let level = self.level.as_str().to_ascii_lowercase();
        let mut pairs = vec![("time".to_owned(), self.time.as_str().into())];
        pairs.push(("level".into(), level.into()));
        pairs.extend(self.label.into_iter().flat_map(label_pairs));
        let of_spans = self.spans.iter().flat_map(|span| &span.fields.values);
        for (name, value) in self.fields.values.iter().chain(of_spans) {
            let mut name = (*name).to_owned();
            while matches!(&*name, "process" | "host") || pairs.iter().any(|pair| pair.0 == name) {
                name.insert(0, '_');
            }
            pairs.push((name, value.clone()));
        }
        format!("{{{}}}", members(pairs))
    }
}

pub fn label_pairs(Label { process, host }: &Label) -> [(String, Value); 2] {
    [("process".into(), process.as_str().into()), ("host".into(), host.as_str().into())]
}

/// An object's members in the given order, safe to show on a terminal.
pub fn members(pairs: impl IntoIterator<Item = (String, Value)>) -> String {
    let member = |(name, value)| format!("{}:{value}", Value::String(name));
    let mut text = String::new();
    for letter in pairs.into_iter().map(member).collect::<Vec<_>>().join(",").chars() {
        if misleads(letter) {
            let _ = write!(text, "\\u{:04x}", u32::from(letter));
        } else {
            text.push(letter);
        }
    }
    text
}

impl Fields {
    pub fn of(source: &impl RecordFields) -> Self {
        let mut fields = Self::default();
        source.record(&mut fields);
        fields
    }

    pub fn message(text: &str) -> Self {
        Self { text: format!(" {text}"), values: vec![("message", text.into())] }
    }

    pub fn add(&mut self, name: &'static str, value: impl fmt::Debug + Into<Value>) {
        let _ = write!(self.text, " {name}={value:?}");
        self.values.push((name, value.into()));
    }
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let value = format!("{value:?}");
        let _ = match field.name() {
            "message" => write!(self.text, " {value}"),
            name => write!(self.text, " {name}={value}"),
        };
        self.values.push((field.name(), value.into()));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.add(field.name(), value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.add(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.add(field.name(), value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.add(field.name(), value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.add(field.name(), value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_keeps_types_and_order_and_holds_no_control_character() {
        let label = Label { process: "trainer 1".into(), host: "node7".into() };
        let mut fields = Fields::message("a\n\"b\"\u{9b}\u{2028}é");
        fields.add("step", 7);
        fields.add("loss", f64::NAN);
        fields.add("time", "007");
        let entry = Entry { time: "T".into(), ..Entry::new(Level::WARN, Some(&label), fields) };
        assert_eq!(
            entry.to_json(),
            concat!(
                r#"{"time":"T","level":"warn","process":"trainer 1","host":"node7","#,
                r#""message":"a\n\"b\"\u009b\u2028é","step":7,"loss":null,"_time":"007"}"#
            )
        );
    }
}
