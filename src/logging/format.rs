//! Writes a log record as a line of text or as a JSON object.
//!
//! Control characters are escaped, so that text from a file or a peer can neither forge a line nor
//! drive the terminal.

use std::fmt::Write;

use outrigger_cluster::log::{LogLabel, LogLevel, LogRecord};
use outrigger_text::colour::{Colour, Palette};
use outrigger_text::{escape, is_misleading};
use serde_json::Value;

/// `TIME LEVEL [process on host] span name=value…: message name=value…`
pub fn to_text(
    record: &LogRecord,
    time: &str,
    label: Option<&LogLabel>,
    palette: Palette,
) -> String {
    let colour = match record.level {
        LogLevel::Error => Colour::Red,
        LogLevel::Warn => Colour::Yellow,
        LogLevel::Info => Colour::Green,
        LogLevel::Debug | LogLevel::Trace => Colour::Dim,
    };
    let time = palette.paint(Colour::Dim, time);
    let level = palette.paint(colour, format_args!("{:>5}", name(record.level).to_uppercase()));
    let text = match label {
        Some(LogLabel { process, host }) => format!("[{process} on {host}] {}", record.text),
        None => record.text.clone(),
    };
    format!("{time} {level} {}", escape(&text))
}

/// One flat object. A field whose name is taken gets an underscore before it.
pub fn to_json(record: &LogRecord, time: &str, label: Option<&LogLabel>) -> String {
    let mut pairs: Vec<(String, Value)> =
        vec![("time".into(), time.into()), ("level".into(), name(record.level).into())];
    if let Some(LogLabel { process, host }) = label {
        pairs.push(("process".into(), process.as_str().into()));
        pairs.push(("host".into(), host.as_str().into()));
    }
    for (name, value) in &record.fields {
        let mut name = name.clone();
        while matches!(&*name, "process" | "host") || pairs.iter().any(|pair| pair.0 == name) {
            name.insert(0, '_');
        }
        pairs.push((name, value.clone()));
    }

    let member = |(name, value)| format!("{}:{value}", Value::String(name));
    let members: Vec<_> = pairs.into_iter().map(member).collect();
    let mut object = String::new();
    for character in format!("{{{}}}", members.join(",")).chars() {
        if is_misleading(character) {
            let _ = write!(object, "\\u{:04x}", u32::from(character));
        } else {
            object.push(character);
        }
    }
    object
}

fn name(level: LogLevel) -> &'static str {
    match level {
        LogLevel::Error => "error",
        LogLevel::Warn => "warn",
        LogLevel::Info => "info",
        LogLevel::Debug => "debug",
        LogLevel::Trace => "trace",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_keeps_types_and_order_and_holds_no_control_character() {
        let label = LogLabel { process: "trainer 1".into(), host: "node7".into() };
        let mut record = LogRecord::message(LogLevel::Warn, "a\n\"b\"\u{9b}\u{2028}é");
        record.fields.push(("step".into(), 7.into()));
        record.fields.push(("loss".into(), f64::NAN.into()));
        record.fields.push(("time".into(), "007".into()));
        assert_eq!(
            to_json(&record, "T", Some(&label)),
            concat!(
                r#"{"time":"T","level":"warn","process":"trainer 1","host":"node7","#,
                r#""message":"a\n\"b\"\u009b\u2028é","step":7,"loss":null,"_time":"007"}"#
            )
        );
    }
}
