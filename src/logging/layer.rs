//! Turns the events of the `tracing` crate into log records.

use std::fmt::{self, Write};

use outrigger_cluster::log::LogRecord;
use serde_json::Value;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::{LookupSpan, Scope};

/// Makes a record of each event, with the fields of the spans around it, and passes it to a function.
pub struct RecordLayer(pub fn(LogRecord));

/// The fields of one event or span, in both forms that a record has.
#[derive(Default)]
struct Fields {
    /// As ` message name=value…`.
    text: String,
    values: Vec<(String, Value)>,
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for RecordLayer {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        if let Some(span) = context.span(id) {
            let mut fields = Fields::default();
            attributes.record(&mut fields);
            span.extensions_mut().insert(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut own = Fields::default();
        event.record(&mut own);
        let (mut text, mut fields) = (String::new(), own.values);
        for span in context.event_scope(event).into_iter().flat_map(Scope::from_root) {
            if let Some(of_span) = span.extensions().get::<Fields>() {
                let _ = write!(text, " {}{}:", span.name(), of_span.text);
                fields.extend_from_slice(&of_span.values);
            }
        }
        text += &own.text;
        let text = text.strip_prefix(' ').unwrap_or_default().to_owned();
        self.0(LogRecord { time: None, level: (*event.metadata().level()).into(), text, fields });
    }
}

impl Fields {
    fn add(&mut self, field: &Field, value: impl fmt::Debug + Into<Value>) {
        let _ = write!(self.text, " {}={value:?}", field.name());
        self.values.push((field.name().to_owned(), value.into()));
    }
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let value = format!("{value:?}");
        let _ = match field.name() {
            "message" => write!(self.text, " {value}"),
            name => write!(self.text, " {name}={value}"),
        };
        self.values.push((field.name().to_owned(), value.into()));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.add(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.add(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.add(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.add(field, value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.add(field, value);
    }
}
