//! What a result says about the run that it came from.

use std::collections::BTreeMap;

use outrigger_transport::{Encrypt, TransportKind};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Machine;

/// The key in [`RunContext::settings`] that is there if encryption was turned on or off.
pub const ENCRYPT_KEY: &str = "encrypt";

/// The description that is saved with a result: what was measured, when, how and where.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RunContext {
    /// What the figures mean, in words.
    pub measures: String,
    /// The transport's name, such as `tcp`.
    pub transport: String,
    /// The address of the server, or a list of addresses.
    pub peer: String,
    /// When the run started, in UTC.
    pub started: String,
    /// The value of each option that affects the figures.
    pub settings: BTreeMap<String, Value>,
    /// The host on which the command ran.
    pub machine: Machine,
    /// The hosts of the servers that took part.
    pub far_ends: Vec<Machine>,
}

impl RunContext {
    /// The context of a run over this transport. The other fields are left empty.
    pub fn over(transport: TransportKind, encrypt: Encrypt) -> Self {
        let mut context = Self { transport: transport.to_string(), ..Self::default() };
        if encrypt != Encrypt::Auto {
            context.settings.insert(ENCRYPT_KEY.into(), encrypt.to_string().into());
        }
        context
    }

    /// What tells this run from others beside it, such as `shm` or `encrypted tcp`.
    pub fn label(&self) -> String {
        let encrypt = self.settings.get(ENCRYPT_KEY).and_then(|value| value.as_str()?.parse().ok());
        match (self.transport.parse(), encrypt) {
            (Ok(TransportKind::Tcp), Some(Encrypt::On)) => "encrypted tcp".into(),
            (Ok(TransportKind::Tcp), Some(Encrypt::Off)) => "plain tcp".into(),
            _ => self.transport.clone(),
        }
    }

    /// A one-line title, such as `tcp to node1:7163: the whole round trip`.
    pub fn title(&self) -> String {
        format!("{} to {}: {}", self.transport, self.peer, self.measures)
    }

    /// What the title leaves out, as names and values. Servers that are alike are described once.
    pub fn details(&self) -> Vec<(&'static str, String)> {
        let settings = self.settings.iter().filter(|(_, value)| !value.is_null());
        let settings: Vec<_> =
            settings.map(|(name, value)| format!("{name}={}", setting_text(value))).collect();
        let mut details = vec![
            ("started", self.started.clone()),
            ("settings", settings.join(" ")),
            ("here", self.machine.to_string()),
        ];
        let is_alike = |first: &Machine, second: &Machine| {
            *first == Machine { host: first.host.clone(), ..second.clone() }
        };
        for alike in self.far_ends.chunk_by(is_alike) {
            let mut hosts: Vec<_> = alike.iter().map(|machine| machine.host.as_str()).collect();
            hosts.dedup();
            let merged = Machine { host: hosts.join(", "), ..alike[0].clone() };
            let description =
                if merged == self.machine { "the same machine".into() } else { merged.to_string() };
            details.push(("far end", description));
        }
        details
    }
}

/// A setting as text, without the quotes of JSON.
pub fn setting_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) => number.as_f64().unwrap_or_default().to_string(),
        other => other.to_string(),
    }
}
