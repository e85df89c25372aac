//! Writes this crate's types as JSON, with or without a checksum.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The stored form of a JSON value with its checksum.
#[derive(Serialize, Deserialize)]
struct Checksummed {
    crc32: u32,
    content: serde_json::Value,
}

/// Returns `content` as JSON that carries its own checksum.
pub(crate) fn seal(content: &impl Serialize) -> Vec<u8> {
    let content = serde_json::to_value(content).expect("our types have only string keys");
    let crc32 = crc32fast::hash(content.to_string().as_bytes());
    to_json(&Checksummed { crc32, content }).into_bytes()
}

/// Returns the content that was given to [`seal`], or `None` if the bytes have changed since.
pub(crate) fn unseal<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let Checksummed { crc32, content } = serde_json::from_slice(bytes).ok()?;
    if crc32 != crc32fast::hash(content.to_string().as_bytes()) {
        return None;
    }
    serde_json::from_value(content).ok()
}

pub(crate) fn to_json(content: &impl Serialize) -> String {
    serde_json::to_string(content).expect("our types have only string keys")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_digit_fails_the_checksum() {
        let sealed = String::from_utf8(seal(&[0.25, 0.125])).unwrap();
        assert_eq!(unseal(sealed.as_bytes()), Some([0.25, 0.125]));
        assert_eq!(unseal::<[f64; 2]>(sealed.replace("0.25", "0.26").as_bytes()), None);
    }
}
