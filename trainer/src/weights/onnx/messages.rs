//! The fields of ONNX's protobuf messages that an export needs.
//!
//! A field that may hold a table is not in the structs. It is appended to its encoded message by
//! one of the tags below, so that no table is ever in memory.

use bytemuck::Pod;
use prost::Message;

pub const MODEL_GRAPH: u32 = 7;
pub const GRAPH_NODE: u32 = 1;
pub const GRAPH_INITIALIZER: u32 = 5;
pub const NODE_ATTRIBUTE: u32 = 5;
pub const ATTRIBUTE_TENSOR: u32 = 5;
pub const TENSOR_RAW_DATA: u32 = 9;

/// The domain of the operators for classical machine learning.
pub const ML_DOMAIN: &str = "ai.onnx.ml";

/// A type that a tensor's values may have.
pub trait Element: Pod {
    /// The type's number in `TensorProto.DataType`.
    const DATA_TYPE: i32;
}

impl Element for f32 {
    const DATA_TYPE: i32 = 1;
}

impl Element for i64 {
    const DATA_TYPE: i32 = 7;
}

/// A truth value, which ONNX stores as a byte.
impl Element for u8 {
    const DATA_TYPE: i32 = 9;
}

impl Element for f64 {
    const DATA_TYPE: i32 = 11;
}

#[derive(Message)]
pub struct ModelProto {
    #[prost(int64, tag = 1)]
    pub ir_version: i64,
    #[prost(string, tag = 2)]
    pub producer_name: String,
    #[prost(message, repeated, tag = 8)]
    pub opset_import: Vec<OperatorSetIdProto>,
    #[prost(message, repeated, tag = 14)]
    pub metadata_props: Vec<StringStringEntryProto>,
}

#[derive(Message)]
pub struct OperatorSetIdProto {
    #[prost(string, tag = 1)]
    pub domain: String,
    #[prost(int64, tag = 2)]
    pub version: i64,
}

#[derive(Message)]
pub struct StringStringEntryProto {
    #[prost(string, tag = 1)]
    pub key: String,
    #[prost(string, tag = 2)]
    pub value: String,
}

#[derive(Message)]
pub struct GraphProto {
    #[prost(string, tag = 2)]
    pub name: String,
    #[prost(message, repeated, tag = 11)]
    pub input: Vec<ValueInfoProto>,
    #[prost(message, repeated, tag = 12)]
    pub output: Vec<ValueInfoProto>,
}

#[derive(Message)]
pub struct NodeProto {
    #[prost(string, repeated, tag = 1)]
    pub input: Vec<String>,
    #[prost(string, repeated, tag = 2)]
    pub output: Vec<String>,
    #[prost(string, tag = 3)]
    pub name: String,
    #[prost(string, tag = 4)]
    pub op_type: String,
    #[prost(string, tag = 7)]
    pub domain: String,
}

#[derive(Message)]
pub struct AttributeProto {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(int64, optional, tag = 3)]
    pub i: Option<i64>,
    #[prost(int64, repeated, packed = "false", tag = 8)]
    pub ints: Vec<i64>,
    #[prost(enumeration = "AttributeType", tag = 20)]
    pub r#type: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, prost::Enumeration)]
pub enum AttributeType {
    Undefined = 0,
    Int = 2,
    Tensor = 4,
    Ints = 7,
}

#[derive(Message)]
pub struct TensorProto {
    #[prost(uint64, repeated, packed = "false", tag = 1)]
    pub dims: Vec<u64>,
    #[prost(int32, tag = 2)]
    pub data_type: i32,
    #[prost(string, tag = 8)]
    pub name: String,
}

#[derive(Message)]
pub struct ValueInfoProto {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(message, required, tag = 2)]
    r#type: TypeProto,
}

#[derive(Message)]
struct TypeProto {
    #[prost(message, required, tag = 1)]
    tensor_type: TensorType,
}

#[derive(Message)]
struct TensorType {
    #[prost(int32, tag = 1)]
    elem_type: i32,
    #[prost(message, required, tag = 2)]
    shape: TensorShapeProto,
}

#[derive(Message)]
struct TensorShapeProto {
    #[prost(message, repeated, tag = 1)]
    dim: Vec<Dimension>,
}

#[derive(Message)]
struct Dimension {
    #[prost(uint64, optional, tag = 1)]
    dim_value: Option<u64>,
    #[prost(string, optional, tag = 2)]
    dim_param: Option<String>,
}

impl ValueInfoProto {
    /// Describes an input or output with `width` values for each record. Without a width, it has
    /// one value for each record, and one dimension.
    pub fn batch<T: Element>(name: &str, width: Option<usize>) -> Self {
        let records = Dimension { dim_value: None, dim_param: Some("records".into()) };
        let width = width.map(|width| Dimension { dim_value: Some(width as u64), dim_param: None });
        let shape = TensorShapeProto { dim: [records].into_iter().chain(width).collect() };
        let tensor_type = TensorType { elem_type: T::DATA_TYPE, shape };
        Self { name: name.into(), r#type: TypeProto { tensor_type } }
    }

    /// Describes an input with `count` lists for each record, whose one length the caller chooses.
    pub fn batch_of_lists<T: Element>(name: &str, count: usize) -> Self {
        let mut info = Self::batch::<T>(name, Some(count));
        let length = Dimension { dim_value: None, dim_param: Some("length".into()) };
        info.r#type.tensor_type.shape.dim.push(length);
        info
    }
}
