//! A parity file holds the exclusive or of a few other files, its members. Any one member can be
//! rebuilt from the parity file and the other members. `docs/protocol.md` has the layout.

use std::io::{self, Read, Write};

use outrigger_disk::Files;
use prost::Message as _;

use super::FileReader;
use super::blocks::{BlockReader, BlockWriter, damaged};
use super::checker::{BlockChecker, CheckedReader};
use super::format::FileError;
use super::names::FileName;
use crate::wire::{ParityHeader, parity_header};

/// The last character is the number of the format.
const MAGIC: [u8; 8] = *b"OTRGPAR1";
const MAX_HEADER_BYTES: u64 = 64 << 10;
/// How many bytes are combined at a time.
const SLICE_BYTES: usize = 256 << 10;

/// A file that a parity file covers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Member {
    pub name: FileName,
    pub bytes: u64,
}

/// A parity file whose header has been read.
pub struct Parity {
    name: String,
    pub members: Vec<Member>,
    blocks: BlockReader<FileReader>,
}

/// Why a parity file or a member could not be produced.
pub enum ParityError {
    Read(FileError),
    Write(io::Error),
}

/// One of the streams of bytes that are combined, with the name of its file.
struct Input<'a> {
    name: &'a str,
    bytes: u64,
    reader: &'a mut dyn Read,
}

impl From<FileError> for ParityError {
    fn from(error: FileError) -> Self {
        Self::Read(error)
    }
}

impl Parity {
    pub fn open(files: &dyn Files, name: FileName) -> Result<Self, FileError> {
        let name = name.to_string();
        let mut blocks =
            BlockReader::new(FileReader::open(files, &name).map_err(FileError::of(&name))?);
        let members = read_members(&mut blocks).map_err(FileError::of(&name))?;
        Ok(Self { name, members, blocks })
    }

    /// Writes the bytes of the member `lost` to `sink`. They count only if this succeeds.
    pub fn rebuild(
        mut self,
        files: &dyn Files,
        lost: FileName,
        mut sink: impl Write,
    ) -> Result<(), ParityError> {
        let lost_member = self.members.iter().find(|member| member.name == lost);
        let changed = || FileError::of(&self.name)(damaged("its members have changed"));
        let bytes = lost_member.ok_or_else(changed)?.bytes;
        let mut others = Vec::new();
        for member in self.members.iter().filter(|member| member.name != lost) {
            let name = member.name.to_string();
            let reader = FileReader::open(files, &name).map_err(FileError::of(&name))?;
            others.push((name, member.bytes, reader));
        }
        let mut inputs = vec![Input { name: &self.name, bytes, reader: &mut self.blocks }];
        inputs.extend(others.iter_mut().map(|(name, bytes, reader)| Input {
            name,
            bytes: *bytes,
            reader,
        }));
        // Damage in any input shows in the result's own checksums.
        let (mut checker, lost) = (BlockChecker::default(), lost.to_string());
        combine(&mut inputs, bytes, |slice| {
            checker.update(slice).map_err(FileError::of(&lost))?;
            sink.write_all(slice).map_err(ParityError::Write)
        })?;
        Ok(checker.finish(None).map_err(FileError::of(&lost))?)
    }
}

/// Writes a parity file that covers the file `name`, which `file` reads, and the members of `earlier`.
pub fn write(
    name: FileName,
    mut file: CheckedReader,
    mut earlier: Option<Parity>,
    sink: impl Write,
) -> Result<(), ParityError> {
    let mut members = earlier.as_ref().map_or(Vec::new(), |parity| parity.members.clone());
    let earlier_bytes = content_bytes(&members);
    members.push(Member { name, bytes: file.size() });
    let mut blocks = BlockWriter::new(sink);
    write_members(&members, &mut blocks).map_err(ParityError::Write)?;

    let name = &name.to_string();
    let mut inputs = vec![Input { name, bytes: file.size(), reader: &mut file }];
    if let Some(Parity { name, blocks, .. }) = &mut earlier {
        inputs.push(Input { name, bytes: earlier_bytes, reader: blocks });
    }
    combine(&mut inputs, content_bytes(&members), |slice| {
        blocks.write(slice).map_err(ParityError::Write)
    })?;
    file.finish().map_err(FileError::of(name))?;
    blocks.finish().map(drop).map_err(ParityError::Write)
}

/// The length of a parity file's content, which is that of its longest member.
pub fn content_bytes(members: &[Member]) -> u64 {
    members.iter().map(|member| member.bytes).max().unwrap_or(0)
}

/// Passes the first `bytes` of the inputs' exclusive or to `output`, in slices. An input counts as
/// zeros past its end.
fn combine(
    inputs: &mut [Input<'_>],
    bytes: u64,
    mut output: impl FnMut(&[u8]) -> Result<(), ParityError>,
) -> Result<(), ParityError> {
    let slice_len = |bytes_left: u64| bytes_left.min(SLICE_BYTES as u64) as usize;
    let (mut sum, mut term) = (vec![0; slice_len(bytes)], vec![0; slice_len(bytes)]);
    for offset in (0..bytes).step_by(SLICE_BYTES) {
        let sum = &mut sum[..slice_len(bytes - offset)];
        sum.fill(0);
        for input in &mut *inputs {
            let term = &mut term[..slice_len(input.bytes.min(bytes).saturating_sub(offset))];
            input.reader.read_exact(term).map_err(FileError::of(input.name))?;
            sum.iter_mut().zip(term).for_each(|(sum, term)| *sum ^= *term);
        }
        output(sum)?;
    }
    Ok(())
}

fn write_members(members: &[Member], blocks: &mut BlockWriter<impl Write>) -> io::Result<()> {
    let to_wire = |member: &Member| parity_header::Member {
        name: member.name.to_string(),
        bytes: member.bytes,
    };
    let header = ParityHeader { members: members.iter().map(to_wire).collect() }.encode_to_vec();
    blocks.write(&MAGIC)?;
    blocks.write_u64(header.len() as u64)?;
    blocks.write(&header)
}

fn read_members(blocks: &mut BlockReader<impl Read>) -> io::Result<Vec<Member>> {
    if blocks.read_u64()?.to_le_bytes() != MAGIC {
        return Err(damaged("it is not a parity file"));
    }
    let mut header = vec![0; blocks.read_u64()?.min(MAX_HEADER_BYTES) as usize];
    blocks.read_exact(&mut header)?;
    let from_wire = |member: parity_header::Member| {
        let name = FileName::parse(&member.name)?;
        (!matches!(name, FileName::Parity { .. })).then_some(Member { name, bytes: member.bytes })
    };
    let header = ParityHeader::decode(&header[..]).ok();
    let members = header.and_then(|header| header.members.into_iter().map(from_wire).collect());
    members.ok_or_else(|| damaged("its header is impossible"))
}
