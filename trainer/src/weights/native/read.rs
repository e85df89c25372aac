//! Opens a safetensors file, ours or another program's, and checks it before any tensor is used.

use std::io::Read;
use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;

use super::{
    BLANK_CHECKSUM, Contents, METADATA_KEY, TablesDescription, checksum_digits, format_checksum,
    keys_name, values_name,
};
use crate::error::{Error, Result};
use crate::model::Parameter;
use crate::weights::input::{CHUNK_BYTES, InputFile};
use crate::weights::tensor::{FileTensor, StoredParameter, fixed_shape};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// An open safetensors file whose header and checksum have been verified.
pub struct Safetensors {
    input: Arc<InputFile>,
    metadata: Metadata,
    data_offset: u64,
}

/// Detects a checksum that the user has turned off: this parses only from JSON whose `checksum` is
/// `null`.
#[derive(Deserialize)]
struct NullChecksum {
    #[serde(rename = "checksum", deserialize_with = "<()>::deserialize")]
    _checksum: (),
}

impl Safetensors {
    /// Whether the file starts like safetensors: a length, and then a JSON object.
    pub fn recognizes(input: &InputFile) -> bool {
        matches!(input.first_bytes(), Some([_, _, _, _, 0, 0, 0, 0, b'{']))
    }

    /// Verifies the file by reading it once, and passes every byte to `observe`. Refuses a file of
    /// [`Contents::Tables`].
    pub fn open(input: InputFile, mut observe: impl FnMut(&[u8])) -> Result<Self> {
        let (mut header, metadata) = read_header(&input)?;
        observe(&header);
        let file = Self { input: Arc::new(input), metadata, data_offset: header.len() as u64 };
        if let Some(Ok(TablesDescription { contents: Contents::Tables, .. })) =
            file.description().map(serde_json::from_str)
        {
            return Err(file.input.refuse(
                "it holds the tables of a Python job, whose model is in its script; \
                 load the file there, with the safetensors package",
            ));
        }
        let mut expected = None;
        if let Some(digits) = checksum_digits(&mut header) {
            expected = Some(digits.to_vec());
            digits.copy_from_slice(BLANK_CHECKSUM.as_bytes());
        }

        let mut crc = crc32fast::Hasher::new();
        crc.update(&header);
        let mut chunk = vec![0; CHUNK_BYTES];
        for offset in (file.data_offset..file.input.len()).step_by(CHUNK_BYTES) {
            chunk.truncate((file.input.len() - offset) as usize);
            file.input.read_at(&mut chunk, offset)?;
            crc.update(&chunk);
            observe(&chunk);
        }
        let is_intact = match (expected, file.description()) {
            (Some(expected), _) => expected == format_checksum(crc),
            (None, Some(json)) => serde_json::from_str::<NullChecksum>(json).is_ok(),
            (None, None) => true,
        };
        if !is_intact {
            return Err(file.input.refuse(
                "the file does not match its checksum; copy it again, or if you changed it on \
                 purpose, set \"checksum\" to null in its \"outrigger\" metadata",
            ));
        }
        Ok(file)
    }

    /// Returns the model's description as JSON, or `None` if another program wrote the file.
    pub fn description(&self) -> Option<&str> {
        self.metadata.metadata().as_ref()?.get(METADATA_KEY).map(String::as_str)
    }

    pub fn input(&self) -> &InputFile {
        &self.input
    }

    pub fn names(&self) -> Vec<String> {
        self.metadata.offset_keys()
    }

    /// The name that `find` looks for.
    pub fn name_of(parameter: &Parameter) -> String {
        values_name(parameter, Contents::Model)
    }

    /// Finds the tensors of `parameter`. A tensor that has the right name but does not fit is an
    /// error.
    pub fn find(&self, parameter: &Parameter) -> Result<Option<StoredParameter>> {
        let Some((values, shape)) =
            self.tensor(Self::name_of(parameter), [Dtype::F32, Dtype::F64])?
        else {
            return Ok(None);
        };
        let keys = self.tensor(keys_name(parameter), [Dtype::U64, Dtype::I64])?;
        let (needed, keys) = match (fixed_shape(parameter), keys) {
            (Some(shape), None) => (shape, None),
            (None, Some((keys, _))) => (vec![keys.len, parameter.len() as u64], Some(keys)),
            (Some(_), Some(_)) => {
                return Err(values.refuse(
                    "has hashed keys, but the model's table has a declared size; remove its `rows`",
                ));
            }
            (None, None) => {
                return Err(values.refuse(
                    "has no keys, but the model's table is hashed; declare its size with `rows`",
                ));
            }
        };
        if shape != needed {
            return Err(values.shape_mismatch(&shape, parameter, &needed));
        }
        Ok(Some(StoredParameter { values, keys, is_transposed: false }))
    }

    /// Finds the tensor `name`, which must have one of `dtypes`, and returns it with its shape.
    fn tensor(&self, name: String, dtypes: [Dtype; 2]) -> Result<Option<(FileTensor, Vec<u64>)>> {
        let Some(info) = self.metadata.info(&name) else { return Ok(None) };
        let (start, end) = info.data_offsets;
        let is_64_bit = info.dtype.bitsize() == 64;
        let tensor = FileTensor {
            name,
            input: self.input.clone(),
            offset: self.data_offset + start as u64,
            len: (end - start) as u64 / if is_64_bit { 8 } else { 4 },
            is_64_bit,
        };
        if !dtypes.contains(&info.dtype) {
            return Err(tensor.refuse(format!("is {}; convert it to {}", info.dtype, dtypes[0])));
        }
        Ok(Some((tensor, info.shape.iter().map(|&len| len as u64).collect())))
    }
}

/// Returns the header's bytes and its parsed form. Checks that the tensors fill the rest of the
/// file exactly.
fn read_header(input: &InputFile) -> Result<(Vec<u8>, Metadata)> {
    let damaged = |how: &dyn std::fmt::Display| -> Error {
        input.refuse(format!("it is damaged, or not a safetensors file ({how}); copy it again"))
    };
    let len = input.first_bytes().map(u64::from_le_bytes).ok_or_else(|| input.cut_short())?;
    if len > MAX_HEADER_BYTES {
        return Err(damaged(&"its header has an impossible length"));
    }
    let data_bytes = input.len().checked_sub(8 + len).ok_or_else(|| input.cut_short())?;
    let mut header = Vec::new();
    input.reader().take(8 + len).read_to_end(&mut header).map_err(input.failure())?;
    let json = header.get(8..).unwrap_or_default();
    let metadata: Metadata = serde_json::from_slice(json).map_err(|error| damaged(&error))?;
    match metadata.data_len() as u64 {
        needed if needed == data_bytes => Ok((header, metadata)),
        needed if needed > data_bytes => Err(input.cut_short()),
        _ => Err(damaged(&"it goes on past its last tensor")),
    }
}
