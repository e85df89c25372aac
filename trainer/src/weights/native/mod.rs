//! Our own format: safetensors, with the description and a checksum under one metadata key.
//!
//! The checksum is the CRC-32 of the whole file with its own eight digits as zeros.

mod read;
mod write;

use serde::{Deserialize, Serialize};

pub use self::read::Safetensors;
pub use self::write::write;
use super::sources::KeyOrder;
use crate::model::Parameter;

/// The only metadata key, since safetensors would write several keys in random order.
const METADATA_KEY: &str = "outrigger";
/// The bytes before the checksum's digits in the header. They are escaped, since our JSON is a
/// string inside the header's JSON.
const CHECKSUM_MARK: &[u8] = br#"{\"checksum\":\""#;
const BLANK_CHECKSUM: &str = "00000000";

/// What a file holds, which decides its tensors' names and the type of its keys.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Contents {
    /// A model of `outrigger train`.
    Model,
    /// The tables of a job whose model is in a script. Each keeps its name, which is its
    /// parameter's in PyTorch, and the keys are signed, like PyTorch's ids.
    Tables,
}

/// What a file of [`Contents::Tables`] has in place of a model's description.
#[derive(Serialize, Deserialize)]
pub struct TablesDescription {
    pub contents: Contents,
    pub seed: u64,
}

impl Contents {
    pub fn key_order(self) -> KeyOrder {
        match self {
            Self::Model => KeyOrder::Unsigned,
            Self::Tables => KeyOrder::Signed,
        }
    }
}

/// The name of the tensor that holds a hashed table's keys.
fn keys_name(parameter: &Parameter) -> String {
    format!("{}.keys", parameter.table.name)
}

/// The name of the tensor that holds a parameter's values.
fn values_name(parameter: &Parameter, contents: Contents) -> String {
    let suffix = if parameter.is_sparse() && contents == Contents::Model { ".weight" } else { "" };
    format!("{}{suffix}", parameter.table.name)
}

/// Finds the checksum's eight hexadecimal digits in a file's header.
fn checksum_digits(header: &mut [u8]) -> Option<&mut [u8]> {
    let start = memchr::memmem::find(header, CHECKSUM_MARK)? + CHECKSUM_MARK.len();
    header.get_mut(start..start + BLANK_CHECKSUM.len())
}

fn format_checksum(crc: crc32fast::Hasher) -> Vec<u8> {
    format!("{:08x}", crc.finalize()).into_bytes()
}
