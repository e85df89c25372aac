//! Lists the parameters in a tar, plain or gzipped, or in a pass folder.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs;
use std::io::{self, BufReader, ErrorKind, Read};
use std::path::Path;
use std::sync::Arc;

use blake3::Hasher;
use prost::Message as _;

use super::{
    CONFIG_SUFFIX, Header, ParameterConfig, hashed_table_message, is_transposed, shape_of,
};
use crate::error::{Error, Location, Result, quoted};
use crate::model::{Parameter, ParameterRole};
use crate::weights::input::{CHUNK_BYTES, InputFile};
use crate::weights::tensor::{FileTensor, StoredParameter, checked_byte_size};

/// The limit on the number of members in a tar.
const MAX_MEMBERS: usize = 1 << 13;
/// The limit on a member's headers, and on a `.protobuf` member. The tar crate reads a long name
/// into memory whole.
const MAX_METADATA_BYTES: u64 = 4 << 10;
const HEADER_BYTES: u64 = size_of::<Header>() as u64;

/// An index of the parameters in one of Paddle's tars or pass folders.
#[derive(Default)]
pub struct PaddleFiles {
    tensors: BTreeMap<String, FileTensor>,
    /// The shape of each parameter. A folder stores no shapes, and a tar stores none for filters.
    dims: BTreeMap<String, Vec<u64>>,
    /// A folder's other files, each with the reason why it is not a parameter.
    invalid_files: BTreeMap<String, Error>,
}

/// Hashes the bytes that are read through it, and fails once more than `read_limit` bytes are read.
struct HashingReader<'a, R> {
    source: R,
    digest: &'a mut Hasher,
    read_limit: &'a Cell<u64>,
}

impl PaddleFiles {
    /// Lists a tar's parameters. Reads the whole tar once, and adds its bytes to `digest`.
    pub fn open_tar(input: InputFile, digest: &mut Hasher) -> Result<Self> {
        let input = Arc::new(input.decompressed());
        let read_limit = &Cell::new(0);
        let source = BufReader::with_capacity(CHUNK_BYTES, input.reader());
        let mut archive = tar::Archive::new(HashingReader { source, digest, read_limit });
        let mut files = Self::default();
        let mut members = archive.entries().map_err(input.failure())?;
        for index in 0.. {
            read_limit.set(MAX_METADATA_BYTES);
            let Some(member) = members.next() else { break };
            let mut member = member.map_err(|cause| match index {
                0 => unknown_format(&input),
                _ => input
                    .refuse(format!("the tar is damaged or cut short ({cause}); copy it again")),
            })?;
            if index == MAX_MEMBERS {
                return Err(
                    input.refuse(format!("it has over {MAX_MEMBERS} members; name a model"))
                );
            }
            read_limit.set(u64::MAX);
            files.add(&mut member, &input)?;
        }
        // Read to the very end, where gzip has its checksum.
        read_limit.set(u64::MAX);
        io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(input.failure())?;

        let unpaired = (files.tensors.keys().chain(files.dims.keys()))
            .find(|&name| files.tensors.contains_key(name) != files.dims.contains_key(name));
        match unpaired {
            Some(name) => Err(input.refuse(format!(
                "{} lacks its values or its {CONFIG_SUFFIX}, so the tar is incomplete; copy it again",
                quoted(name)
            ))),
            None if files.tensors.is_empty() => Err(unknown_format(&input)),
            None => Ok(files),
        }
    }

    /// Lists a folder's parameters. Reads each parameter once, and adds its bytes to `digest`.
    pub fn open_folder(folder: &Path, digest: &mut Hasher) -> Result<Self> {
        let mut files = Self::default();
        for entry in fs::read_dir(folder).map_err(Error::unreadable(folder))? {
            let entry = entry.map_err(Error::unreadable(folder))?;
            let name = entry.file_name().to_string_lossy().into_owned();
            let tensor = InputFile::open(&entry.path()).and_then(|input| {
                let input = Arc::new(input);
                read_header(&name, &mut input.reader(), &input, 0, input.len())
            });
            match tensor {
                Ok(tensor) => {
                    files.tensors.insert(name, tensor);
                }
                Err(problem) => {
                    files.invalid_files.insert(name, problem);
                }
            }
        }
        if files.tensors.is_empty() {
            return Err(Location::file(folder).refuse(
                "it holds neither model.safetensors nor Paddle's parameter files; \
                 name a saved model, or a folder such as pass-00000",
            ));
        }
        for (name, FileTensor { input, .. }) in &files.tensors {
            digest.update(name.as_bytes()).update(&[0]);
            digest.update_reader(input.reader()).map_err(input.failure())?;
        }
        Ok(files)
    }

    pub fn names(&self) -> Vec<String> {
        self.tensors.keys().cloned().collect()
    }

    /// Finds `parameter` by its Paddle names. A file that has such a name but does not fit is an
    /// error.
    pub fn find(&mut self, parameter: &Parameter) -> Result<Option<StoredParameter>> {
        for name in &parameter.paddle_names {
            if let Some(problem) = self.invalid_files.remove(name) {
                return Err(problem);
            }
            let Some(values) = self.tensors.get(name).cloned() else { continue };
            let needed = shape_of(parameter)
                .ok_or_else(|| values.input.refuse(hashed_table_message(parameter)))?;
            let dims = self.dims.get(name).filter(|dims| !dims.is_empty());
            let is_matrix =
                matches!(parameter.role, ParameterRole::Matrix | ParameterRole::Embedding);
            if let Some(dims) = dims
                && is_matrix
                && *dims != needed
            {
                return Err(values.shape_mismatch(dims, parameter, &needed));
            }
            if checked_byte_size(&needed, 1) != Some(values.len) {
                return Err(values.shape_mismatch(&[values.len], parameter, &needed));
            }
            let is_transposed = is_transposed(parameter);
            return Ok(Some(StoredParameter { values, keys: None, is_transposed }));
        }
        Ok(None)
    }

    /// Adds a tar member to the index, and reads the member to its end.
    fn add(
        &mut self,
        member: &mut tar::Entry<'_, impl Read>,
        input: &Arc<InputFile>,
    ) -> Result<()> {
        let path = String::from_utf8_lossy(&member.path_bytes()).into_owned();
        let (name, size) = (path.trim_start_matches("./"), member.size());
        let refuse = |problem| input.refuse(format!("member {} {problem}", quoted(name)));
        let kind = member.header().entry_type();
        let is_repeated = if kind.is_dir() || kind.is_pax_global_extensions() {
            return Ok(());
        } else if !kind.is_file() {
            return Err(refuse("is not a plain file; name a tar from Paddle's to_tar"));
        } else if let Some(parameter) = name.strip_suffix(CONFIG_SUFFIX) {
            let mut bytes = vec![0; size.min(MAX_METADATA_BYTES) as usize];
            member.read_exact(&mut bytes).map_err(input.failure())?;
            let config = ParameterConfig::decode(bytes.as_slice())
                .ok()
                .filter(|_| size <= MAX_METADATA_BYTES);
            let config = config.ok_or_else(|| refuse("is damaged; copy the tar again"))?;
            self.dims.insert(parameter.to_owned(), config.dims).is_some()
        } else {
            let offset = member.raw_file_position();
            let tensor = read_header(name, member, input, offset, size)?;
            let rest = &mut BufReader::with_capacity(CHUNK_BYTES, member);
            if io::copy(rest, &mut io::sink()).map_err(input.failure())? + HEADER_BYTES < size {
                return Err(input.cut_short());
            }
            self.tensors.insert(name.to_owned(), tensor).is_some()
        };
        if is_repeated { Err(refuse("is there twice; remove one")) } else { Ok(()) }
    }
}

/// Whether the file, plain or gzipped, begins as a tar does.
pub fn is_tar(input: InputFile) -> bool {
    let mut header = tar::Header::new_old();
    input.decompressed().reader().read_exact(header.as_mut_bytes()).is_ok()
        && (header.as_gnu().is_some() || header.as_ustar().is_some())
}

/// Reads and checks a parameter file's header. `file` reads the `size` bytes that lie at `offset`
/// in `input`.
fn read_header(
    name: &str,
    file: &mut impl Read,
    input: &Arc<InputFile>,
    offset: u64,
    size: u64,
) -> Result<FileTensor> {
    let mut bytes = [0; HEADER_BYTES as usize];
    if size >= HEADER_BYTES {
        file.read_exact(&mut bytes).map_err(input.failure())?;
    }
    let Header { format, value_bytes, count } = bytemuck::cast(bytes);
    let tensor = FileTensor {
        name: name.to_owned(),
        input: input.clone(),
        offset: offset + HEADER_BYTES,
        len: count,
        is_64_bit: value_bytes == 8,
    };
    match (format, value_bytes) {
        (0, 4 | 8)
            if checked_byte_size(&[count], value_bytes.into()) == Some(size - HEADER_BYTES) =>
        {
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

fn unknown_format(input: &InputFile) -> Error {
    input.refuse("it is damaged, or neither safetensors nor Paddle's tar; name a saved model")
}

impl<R: Read> Read for HashingReader<'_, R> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let len = self.source.read(target)?;
        self.digest.update(&target[..len]);
        let Some(remaining) = self.read_limit.get().checked_sub(len as u64) else {
            return Err(io::Error::new(ErrorKind::InvalidData, "a name is too long"));
        };
        self.read_limit.set(remaining);
        Ok(len)
    }
}
