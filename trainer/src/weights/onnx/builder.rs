//! Adds nodes and constants to an ONNX graph, and names their results.

use bytemuck::cast_slice;

use super::encoded::{Encoded, Piece};
use super::messages::{
    ATTRIBUTE_TENSOR, AttributeProto, AttributeType, Element, GRAPH_INITIALIZER, GRAPH_NODE,
    GraphProto, NODE_ATTRIBUTE, NodeProto, TENSOR_RAW_DATA, TensorProto,
};

/// The name of a tensor in the graph.
pub type Value = String;

/// An ONNX graph in the making. Nodes run in the order in which they are added.
#[derive(Default)]
pub struct Builder {
    graph: Encoded,
    names_given: usize,
}

/// The value of a node's attribute.
pub enum Attribute {
    Int(i64),
    Ints(&'static [i64]),
    Tensor(Encoded),
}

/// Encodes a tensor whose values are the bytes of `data`.
pub fn tensor<T: Element>(name: &str, dims: &[u64], data: Encoded) -> Encoded {
    let head = TensorProto { dims: dims.into(), data_type: T::DATA_TYPE, name: name.into() };
    Encoded::message(&head).with_field(TENSOR_RAW_DATA, data)
}

impl Builder {
    /// Adds a standard operator that needs no attribute.
    pub fn op(&mut self, op_type: &str, inputs: &[&str]) -> Value {
        self.op_with(op_type, inputs, [])
    }

    pub fn op_with<const N: usize>(
        &mut self,
        op_type: &str,
        inputs: &[&str],
        attributes: [(&str, Attribute); N],
    ) -> Value {
        self.op_in("", op_type, inputs, attributes)
    }

    /// Adds an operator of any domain.
    pub fn op_in<const N: usize>(
        &mut self,
        domain: &str,
        op_type: &str,
        inputs: &[&str],
        attributes: [(&str, Attribute); N],
    ) -> Value {
        let output = self.new_name(op_type);
        let mut node = node(domain, op_type, inputs, &output);
        for (name, attribute) in attributes {
            node.push_field(NODE_ATTRIBUTE, attribute.encode(name));
        }
        self.graph.push_field(GRAPH_NODE, node);
        output
    }

    /// Gives `value` the name by which the caller knows it.
    pub fn rename(&mut self, value: &str, name: &str) {
        self.graph.push_field(GRAPH_NODE, node("", "Identity", &[value], name));
    }

    pub fn initializer<T: Element>(&mut self, name: &str, dims: &[u64], data: Encoded) -> Value {
        let name = self.new_name(name);
        self.graph.push_field(GRAPH_INITIALIZER, tensor::<T>(&name, dims, data));
        name
    }

    pub fn scalar<T: Element>(&mut self, value: T) -> Value {
        self.constant(&[], &[value])
    }

    pub fn vector<T: Element>(&mut self, values: impl IntoIterator<Item = T>) -> Value {
        let values = Vec::from_iter(values);
        self.constant(&[values.len() as u64], &values)
    }

    /// Adds a vector of sizes, axes or positions.
    pub fn indices(&mut self, indices: impl IntoIterator<Item = usize>) -> Value {
        self.vector(indices.into_iter().map(|index| index as i64))
    }

    pub fn mask(&mut self, truths: impl IntoIterator<Item = bool>) -> Value {
        self.vector(truths.into_iter().map(u8::from))
    }

    pub fn cast<T: Element>(&mut self, value: &str) -> Value {
        self.op_with("Cast", &[value], [("to", Attribute::Int(T::DATA_TYPE.into()))])
    }

    /// Picks these positions along the axis after the records.
    pub fn select(&mut self, value: &str, positions: impl IntoIterator<Item = usize>) -> Value {
        let positions = self.indices(positions);
        self.op_with("Gather", &[value, &positions], [("axis", Attribute::Int(1))])
    }

    /// Joins values along the axis after the records.
    pub fn concat(&mut self, values: &[impl AsRef<str>]) -> Value {
        let values: Vec<&str> = values.iter().map(AsRef::as_ref).collect();
        self.op_with("Concat", &values, [("axis", Attribute::Int(1))])
    }

    /// Adds an axis of size 1 at this position.
    pub fn add_axis(&mut self, value: &str, axis: usize) -> Value {
        let axes = self.indices([axis]);
        self.op("Unsqueeze", &[value, &axes])
    }

    /// Gives each record's values this shape.
    pub fn reshape(&mut self, value: &str, shape: &[usize]) -> Value {
        // A size of 0 keeps the input's size, which is the number of records.
        let shape = self.indices([0].into_iter().chain(shape.iter().copied()));
        self.op("Reshape", &[value, &shape])
    }

    /// Adds up along the axis after the records, and keeps that axis with a size of 1.
    pub fn sum(&mut self, value: &str) -> Value {
        let axes = self.indices([1]);
        self.op("ReduceSum", &[value, &axes])
    }

    pub fn scale(&mut self, value: &str, factor: f32) -> Value {
        if factor == 1.0 {
            return value.to_owned();
        }
        let factor = self.scalar(factor);
        self.op("Mul", &[value, &factor])
    }

    /// Ends the graph. `interface` has its name, its inputs and its outputs.
    pub fn finish(mut self, interface: &GraphProto) -> Encoded {
        self.graph.push_fields(interface);
        self.graph
    }

    fn constant<T: Element>(&mut self, dims: &[u64], values: &[T]) -> Value {
        let data = Encoded::new([Piece::Bytes(cast_slice(values).to_vec())]);
        self.initializer::<T>("constant", dims, data)
    }

    /// Makes a name that no other value has, whatever the model calls its layers.
    fn new_name(&mut self, stem: &str) -> Value {
        self.names_given += 1;
        format!("{stem}_{}", self.names_given)
    }
}

fn node(domain: &str, op_type: &str, inputs: &[&str], output: &str) -> Encoded {
    Encoded::message(&NodeProto {
        input: inputs.iter().map(|&input| input.into()).collect(),
        output: vec![output.into()],
        name: output.into(),
        op_type: op_type.into(),
        domain: domain.into(),
    })
}

impl Attribute {
    fn encode(self, name: &str) -> Encoded {
        let head = |kind: AttributeType, i: Option<i64>, ints: &[i64]| {
            let (name, ints) = (name.into(), ints.into());
            Encoded::message(&AttributeProto { name, i, ints, r#type: kind.into() })
        };
        match self {
            Self::Int(value) => head(AttributeType::Int, Some(value), &[]),
            Self::Ints(values) => head(AttributeType::Ints, None, values),
            Self::Tensor(tensor) => {
                head(AttributeType::Tensor, None, &[]).with_field(ATTRIBUTE_TENSOR, tensor)
            }
        }
    }
}
