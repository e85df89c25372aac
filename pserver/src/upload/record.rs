//! The small objects under a job's prefix. Each holds one message, in checksummed blocks.

use std::io::{self, Read};

use outrigger_disk::{ContentTag, ObjectFolder};
use prost::Message;

use crate::checkpoint::blocks::{BlockReader, BlockWriter};

/// A small object as it was read.
pub struct Record<M> {
    /// `None` if the object is damaged.
    pub message: Option<M>,
    pub tag: ContentTag,
}

/// Reads the object `name`. `None` if there is none.
pub fn read<M: Message + Default>(
    folder: &dyn ObjectFolder,
    name: &str,
) -> io::Result<Option<Record<M>>> {
    Ok(folder.read_tagged(name)?.map(|(bytes, tag)| Record { message: decode(&bytes), tag }))
}

pub fn encode(message: &impl Message) -> Vec<u8> {
    let mut blocks = BlockWriter::new(Vec::new());
    let written = blocks.write(&message.encode_to_vec()).and_then(|()| blocks.finish());
    written.expect("a vector takes any bytes").0
}

fn decode<M: Message + Default>(object: &[u8]) -> Option<M> {
    let mut bytes = Vec::new();
    BlockReader::new(object).read_to_end(&mut bytes).ok()?;
    M::decode(bytes.as_slice()).ok()
}
