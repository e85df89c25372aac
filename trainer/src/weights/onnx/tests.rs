//! The file's structure and the refusals. `ci/onnx` compares the scores with ONNX Runtime's.

use std::fs;
use std::path::Path;

use bytemuck::{Pod, pod_read_unaligned};
use prost::Message;
use serde_json::json;

use super::messages::{ModelProto, NodeProto, TensorProto};
use super::*;
use crate::weights::sources::{RowSink, ValueSink};

/// A table that announces this many rows, and streams two.
struct TwoRows(u64);

impl WeightSource for TwoRows {
    fn dense(&mut self, table: usize, sink: ValueSink<'_>) -> Result<()> {
        sink(if table == 1 { &[5.0, 6.0] } else { &[7.0] })
    }

    fn row_count(&mut self, _: usize) -> Result<u64> {
        Ok(self.0)
    }

    fn rows(&mut self, _: usize, _: usize, sink: RowSink<'_>) -> Result<()> {
        sink(&[9], &[1.0, 2.0])?;
        sink(&[u64::MAX], &[3.0, 4.0])
    }
}

/// Exports a model whose embedding reads two columns, and returns the outcome and the file.
/// With the pooling `none`, an activation reads the sequence.
fn export(rows: u64, second_role: &str, pooling: &str) -> (Result<u64>, Vec<u8>) {
    let mut description = json!({
        "format": 2,
        "seed": 0,
        "model": {
            "optimizer": {"kind": "sgd", "rate": 1},
            "loss": {"kind": "cross_entropy", "input": "score"},
            "layer": [
                {"name": "keys", "kind": "embedding", "input": "categories", "width": 2,
                 "merge": true, "pooling": pooling},
                {"name": "score", "kind": "dense", "input": "keys", "width": 1},
            ],
        },
        "encoding": {
            "format": "table", "target": "classes", "scaling": "standard", "groups": {},
            "columns": [
                {"name": "unread", "type": "float", "role": "number"},
                {"name": "user", "type": "integer", "role": "category"},
                {"name": "tags", "type": "string", "role": second_role},
                {"name": "label", "role": "label"},
            ],
            "moments": [{"mean": 0, "std": 1}],
            "classes": ["0", "1"],
        },
    });
    if pooling == "none" {
        let layers = &mut description["model"]["layer"];
        *layers = json!([
            {"name": "words", "kind": "embedding", "input": "categories", "width": 2, "pooling": "none"},
            {"name": "curved", "kind": "tanh", "input": "words"},
            {"name": "keys", "kind": "sequence_pool", "input": "curved", "pooling": "max"},
            layers[1],
        ]);
    }
    let (file, path) = (tempfile::NamedTempFile::new().unwrap(), Path::new("model.onnx"));
    let description = Description::parse(description.to_string().as_bytes(), path).unwrap();
    let (graph, output) = (description.graph(path).unwrap(), OutputFile::new(file.as_file(), path));
    (write(&mut TwoRows(rows), &description, &graph, &output), fs::read(&file).unwrap())
}

/// The fields that a writer appends, by their numbers in ONNX's specification.
#[derive(Message)]
struct Nested {
    #[prost(bytes, repeated, tag = 5)]
    fifth: Vec<Vec<u8>>,
    #[prost(bytes, tag = 9)]
    raw_data: Vec<u8>,
}

#[derive(Message)]
struct Model {
    #[prost(message, required, tag = 7)]
    graph: NodesAndTensors,
}

#[derive(Message)]
struct NodesAndTensors {
    #[prost(bytes, repeated, tag = 1)]
    nodes: Vec<Vec<u8>>,
    #[prost(bytes, repeated, tag = 5)]
    initializers: Vec<Vec<u8>>,
}

fn decode<T: Message + Default>(bytes: &[u8]) -> T {
    T::decode(bytes).unwrap()
}

fn values<T: Pod>(tensor: &[u8]) -> Vec<T> {
    decode::<Nested>(tensor).raw_data.chunks(size_of::<T>()).map(pod_read_unaligned).collect()
}

#[test]
fn the_file_maps_salted_keys_to_rows_and_other_keys_to_zeros() {
    let (size, file) = export(2, "category", "sum");
    assert_eq!(size.unwrap(), file.len() as u64);
    assert_eq!(
        decode::<ModelProto>(&file).metadata_props[0].value,
        r#"{"numbers":[],"keys":[{"name":"user","type":"integer"},{"name":"tags","type":"string"}],"classes":["0","1"]}"#
    );

    let graph = decode::<Model>(&file).graph;
    let nodes: Vec<NodeProto> = graph.nodes.iter().map(|node| decode(node)).collect();
    assert_eq!(
        nodes.iter().map(|node| node.op_type.as_str()).collect::<Vec<_>>().join(" "),
        "Add LabelEncoder Gather ReduceSum Reshape Gemm Neg Exp Add Reciprocal Reshape Identity"
    );
    let input = |node: usize, input: usize| {
        let is_it =
            |tensor: &&Vec<u8>| decode::<TensorProto>(tensor).name == nodes[node].input[input];
        graph.initializers.iter().find(is_it).unwrap()
    };
    assert_eq!(values::<u64>(input(0, 1)), [0, 0x9e37_79b9_7f4a_7c15]);
    let attributes = decode::<Nested>(&graph.nodes[1]).fifth;
    let lists = attributes.iter().map(|list| values::<i64>(&decode::<Nested>(list).fifth[0]));
    assert_eq!(lists.collect::<Vec<_>>(), [vec![9, -1], vec![0, 1], vec![-1]]);
    assert_eq!(decode::<TensorProto>(input(2, 0)).dims, [3, 2]);
    assert_eq!(values::<f32>(input(2, 0)), [1.0, 2.0, 3.0, 4.0, 0.0, 0.0]);
    assert_eq!((values(input(5, 1)), values(input(5, 2))), (vec![5f32, 6.0], vec![7f32]));
}

#[test]
fn lists_have_an_input_of_their_own_and_share_the_tables_keys() {
    for pooling in ["sum", "mean", "max"] {
        let (size, file) = export(2, "sequence", pooling);
        assert_eq!(size.unwrap(), file.len() as u64);
        assert_eq!(
            decode::<ModelProto>(&file).metadata_props[0].value,
            r#"{"numbers":[],"keys":[{"name":"user","type":"integer"}],"lists":[{"name":"tags","type":"string"}],"classes":["0","1"]}"#
        );
        let nodes = decode::<Model>(&file).graph.nodes;
        let count = |op_type: &str| {
            nodes.iter().filter(|node| decode::<NodeProto>(node).op_type == op_type).count()
        };
        assert_eq!(count("LabelEncoder"), 1);
        assert_eq!(
            (count("Div") > 0, count("ReduceMax") > 0),
            (pooling == "mean", pooling == "max")
        );
    }
}

#[test]
fn what_the_format_cannot_hold_is_refused_before_a_byte_is_written() {
    for (rows, role, pooling, words) in [
        (2, "sequence", "none", r#"its layer "curved" works on a sequence before it is pooled"#),
        // A row takes 8 bytes for its key, 8 for its number and 8 for its values.
        (100 << 20, "category", "sum", "it would take 2401 MiB"),
        (u64::MAX, "category", "sum", "must be under 2048 MiB"),
    ] {
        let (outcome, file) = export(rows, role, pooling);
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(words) && file.is_empty(), "{message}");
    }
}

#[test]
fn a_source_with_other_rows_than_it_announced_gives_no_model() {
    for rows in [1, 3] {
        let (outcome, file) = export(rows, "category", "sum");
        assert!(outcome.is_err() && ModelProto::decode(file.as_slice()).is_err());
    }
}
