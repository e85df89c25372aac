//! Lists the parameters in a tar, plain or gzipped, or in a pass folder.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs;
use std::io::{self, BufReader, ErrorKind, Read};
use std::path::Path;
use std::sync::Arc;

use blake3::Hasher;
use prost::Message as _;

use super::{CONFIG_SUFFIX, Config, Header, is_transposed, needs_declared_size, shape_of};
use crate::error::{Error, Location, Result, quoted};
use crate::model::{Parameter, Role};
use crate::weights::stream::{PIECE_BYTES, Stream};
use crate::weights::tensor::{Stored, Tensor, bytes_in};

const MAX_MEMBERS: usize = 1 << 13;
/// For a member's headers, and for a `.protobuf`. The tar crate holds a long name whole.
const MAX_HEAD_BYTES: u64 = 4 << 10;
const HEADER_BYTES: u64 = size_of::<Header>() as u64;

#[derive(Default)]
pub struct PaddleFiles {
    tensors: BTreeMap<String, Tensor>,
    /// A folder has none, nor has a tar for filters.
    dims: BTreeMap<String, Vec<u64>>,
    /// A folder's other files, and why each is no parameter.
    others: BTreeMap<String, Error>,
}

/// Hashes what passes, and lets only so much pass.
struct Metered<'a, R> {
    source: R,
    digest: &'a mut Hasher,
    allowance: &'a Cell<u64>,
}

impl PaddleFiles {
    /// Reads it all once, into `digest`.
    pub fn open_tar(stream: Stream, digest: &mut Hasher) -> Result<Self> {
        let stream = Arc::new(stream.unpacked());
        let allowance = &Cell::new(0);
        let source = BufReader::with_capacity(PIECE_BYTES, stream.reader());
        let mut archive = tar::Archive::new(Metered { source, digest, allowance });
        let mut files = Self::default();
        let mut members = archive.entries().map_err(stream.failure())?;
        for index in 0.. {
            allowance.set(MAX_HEAD_BYTES);
            let Some(member) = members.next() else { break };
            let mut member = member.map_err(|cause| match index {
                0 => neither_format(&stream),
                _ => stream
                    .refuse(format!("the tar is damaged or cut short ({cause}); copy it again")),
            })?;
            if index == MAX_MEMBERS {
                return Err(
                    stream.refuse(format!("it has over {MAX_MEMBERS} members; name a model"))
                );
            }
            allowance.set(u64::MAX);
            files.add(&mut member, &stream)?;
        }
        // To the very end, where gzip has its checksum.
        allowance.set(u64::MAX);
        io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(stream.failure())?;

        let unpaired = (files.tensors.keys().chain(files.dims.keys()))
            .find(|&name| files.tensors.contains_key(name) != files.dims.contains_key(name));
        match unpaired {
            Some(name) => Err(stream.refuse(format!(
                "{} lacks its values or its {CONFIG_SUFFIX}, so the tar is incomplete; copy it again",
                quoted(name)
            ))),
            None if files.tensors.is_empty() => Err(neither_format(&stream)),
            None => Ok(files),
        }
    }

    /// Reads each parameter once, into `digest`.
    pub fn open_folder(folder: &Path, digest: &mut Hasher) -> Result<Self> {
        let mut files = Self::default();
        for entry in fs::read_dir(folder).map_err(Error::unreadable(folder))? {
            let entry = entry.map_err(Error::unreadable(folder))?;
            let name = entry.file_name().to_string_lossy().into_owned();
            let tensor = Stream::open(&entry.path()).and_then(|stream| {
                let stream = Arc::new(stream);
                read_header(&name, &mut stream.reader(), &stream, 0, stream.len())
            });
            match tensor {
                Ok(tensor) => drop(files.tensors.insert(name, tensor)),
                Err(problem) => drop(files.others.insert(name, problem)),
            }
        }
        if files.tensors.is_empty() {
            return Err(Location::file(folder).refuse(
                "it holds neither model.safetensors nor Paddle's parameter files; \
                 name a saved model, or a folder such as pass-00000",
            ));
        }
        for (name, Tensor { stream, .. }) in &files.tensors {
            digest.update(name.as_bytes()).update(&[0]);
            digest.update_reader(stream.reader()).map_err(stream.failure())?;
        }
        Ok(files)
    }

    pub fn names(&self) -> Vec<String> {
        self.tensors.keys().cloned().collect()
    }

    /// Refuses a file that is there and does not fit.
    pub fn find(&mut self, parameter: &Parameter) -> Result<Option<Stored>> {
        for name in &parameter.paddle_names {
            if let Some(problem) = self.others.remove(name) {
                return Err(problem);
            }
            let Some(values) = self.tensors.get(name).cloned() else { continue };
            let needed = shape_of(parameter)
                .ok_or_else(|| values.stream.refuse(needs_declared_size(parameter)))?;
            let dims = self.dims.get(name).filter(|dims| !dims.is_empty());
            let has_two_sides = matches!(parameter.role, Role::Matrix | Role::Embedding);
            let found = match dims {
                Some(dims) if has_two_sides && *dims != needed => dims,
                _ if bytes_in(&needed, 1) != Some(values.len) => &vec![values.len],
                _ => {
                    let is_transposed = is_transposed(parameter);
                    return Ok(Some(Stored { values, keys: None, is_transposed }));
                }
            };
            return Err(values.misfit(found, parameter, &needed));
        }
        Ok(None)
    }

    /// Reads a member to its end.
    fn add(&mut self, member: &mut tar::Entry<'_, impl Read>, stream: &Arc<Stream>) -> Result<()> {
        let path = String::from_utf8_lossy(&member.path_bytes()).into_owned();
        let (name, size) = (path.trim_start_matches("./"), member.size());
        let refuse = |problem| stream.refuse(format!("member {} {problem}", quoted(name)));
        let kind = member.header().entry_type();
        let is_repeated = if kind.is_dir() || kind.is_pax_global_extensions() {
            return Ok(());
        } else if !kind.is_file() {
            return Err(refuse("is not a plain file; name a tar from Paddle's to_tar"));
        } else if let Some(parameter) = name.strip_suffix(CONFIG_SUFFIX) {
            let mut bytes = vec![0; size.min(MAX_HEAD_BYTES) as usize];
            member.read_exact(&mut bytes).map_err(stream.failure())?;
            let config = Config::decode(bytes.as_slice()).ok().filter(|_| size <= MAX_HEAD_BYTES);
            let config = config.ok_or_else(|| refuse("is damaged; copy the tar again"))?;
            self.dims.insert(parameter.to_owned(), config.dims).is_some()
        } else {
            let offset = member.raw_file_position();
            let tensor = read_header(name, member, stream, offset, size)?;
            let rest = &mut BufReader::with_capacity(PIECE_BYTES, member);
            if io::copy(rest, &mut io::sink()).map_err(stream.failure())? + HEADER_BYTES < size {
                return Err(stream.cut_short());
            }
            self.tensors.insert(name.to_owned(), tensor).is_some()
        };
        if is_repeated { Err(refuse("is there twice; remove one")) } else { Ok(()) }
    }
}

/// Whether the file, plain or gzipped, begins as a tar does.
pub fn is_tar(stream: Stream) -> bool {
    let mut header = tar::Header::new_old();
    stream.unpacked().reader().read_exact(header.as_mut_bytes()).is_ok()
        && (header.as_gnu().is_some() || header.as_ustar().is_some())
}

/// `file` reads the `size` bytes that lie at `offset` in `stream`.
fn read_header(
    name: &str,
    file: &mut impl Read,
    stream: &Arc<Stream>,
    offset: u64,
    size: u64,
) -> Result<Tensor> {
    let mut bytes = [0; HEADER_BYTES as usize];
    if size >= HEADER_BYTES {
        file.read_exact(&mut bytes).map_err(stream.failure())?;
    }
    let Header { format, value_bytes, count } = bytemuck::cast(bytes);
    let tensor = Tensor {
        name: name.to_owned(),
        stream: stream.clone(),
        offset: offset + HEADER_BYTES,
        len: count,
        is_wide: value_bytes == 8,
    };
    match (format, value_bytes) {
        (0, 4 | 8) if bytes_in(&[count], value_bytes.into()) == Some(size - HEADER_BYTES) => {
            Ok(tensor)
        }
        (0, 4 | 8) => Err(tensor.refuse(format!(
            "claims {count} values of {value_bytes} bytes, but has {} bytes; copy it again, \
             or if it is a CSR or CSC weight, save it as a dense one",
            size - HEADER_BYTES
        ))),
        (1, 4 | 8) => Err(tensor.refuse("is in MKL-DNN's layout; save it without MKL-DNN")),
        _ => Err(tensor.refuse("is damaged, or not a parameter file of Paddle's; copy it again")),
    }
}

fn neither_format(stream: &Stream) -> Error {
    stream.refuse("it is damaged, or neither safetensors nor Paddle's tar; name a saved model")
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let len = self.source.read(target)?;
        self.digest.update(&target[..len]);
        let left = self.allowance.get().checked_sub(len as u64);
        let left = left.ok_or_else(|| io::Error::new(ErrorKind::InvalidData, "a name is too long"));
        left.map(|left| self.allowance.set(left)).map(|()| len)
    }
}
