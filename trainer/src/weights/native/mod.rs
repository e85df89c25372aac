//! Our own format: safetensors, with the description and a checksum under one metadata key.
//!
//! The checksum is the CRC-32 of the whole file with its own eight digits as zeros.

mod read;
mod write;

pub use self::read::Safetensors;
pub use self::write::write;
use crate::model::Parameter;

/// The only metadata key, since safetensors would write several keys in random order.
const METADATA_KEY: &str = "outrigger";
/// The bytes before the checksum's digits in the header. They are escaped, since our JSON is a
/// string inside the header's JSON.
const CHECKSUM_MARK: &[u8] = br#"{\"checksum\":\""#;
const BLANK_CHECKSUM: &str = "00000000";

/// The name of the tensor that holds a hashed table's keys.
fn keys_name(parameter: &Parameter) -> String {
    format!("{}.keys", parameter.table.name)
}

/// The name of the tensor that holds a parameter's values.
fn values_name(parameter: &Parameter) -> String {
    let suffix = if parameter.is_sparse() { ".weight" } else { "" };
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
