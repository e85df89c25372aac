//! The parameter files of PaddlePaddle's 2017 trainer, in a tar or in a pass folder.
//!
//! A parameter file is a header and values, with no name, shape or checksum. In a tar, the member
//! `NAME.protobuf` follows it with the shape.

mod read;
mod write;

use bytemuck::{Pod, Zeroable};

pub use self::read::{PaddleFiles, is_tar};
pub use self::write::{check_writable, write};
use super::tensor::fixed_shape;
use crate::model::{Parameter, ParameterRole};

const CONFIG_SUFFIX: &str = ".protobuf";

/// The 16 bytes that start each of Paddle's parameter files.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    format: i32,
    value_bytes: u32,
    count: u64,
}

/// The fields of Paddle's `ParameterConfig` that `from_tar` needs.
#[derive(prost::Message)]
struct ParameterConfig {
    #[prost(string, required, tag = 1)]
    name: String,
    #[prost(uint64, required, tag = 2)]
    size: u64,
    #[prost(uint64, repeated, packed = "false", tag = 9)]
    dims: Vec<u64>,
}

/// Returns the shape in which Paddle holds a parameter, or `None` for a hashed table.
fn shape_of(parameter: &Parameter) -> Option<Vec<u64>> {
    let mut shape = fixed_shape(parameter)?;
    match parameter.role {
        ParameterRole::Matrix => shape.reverse(),
        ParameterRole::Bias => shape = vec![1, parameter.len() as u64],
        ParameterRole::FilterBias => shape = vec![parameter.len() as u64, 1],
        ParameterRole::Filters | ParameterRole::Embedding => {}
    }
    Some(shape)
}

/// Whether Paddle's values come in another order than ours.
fn is_transposed(parameter: &Parameter) -> bool {
    matches!(parameter.role, ParameterRole::Matrix) && parameter.shape.iter().all(|&len| len > 1)
}

fn hashed_table_message(parameter: &Parameter) -> String {
    format!(
        "Paddle's formats hold only tables of a declared size, and \"{}\" is hashed; \
         give its layer `rows = N` and ids below N, or use safetensors",
        parameter.table.name
    )
}
