//! Finds what a layer's input names: an earlier layer, or some of the data.

use super::GraphBuilder;
use crate::data::Group;
use crate::error::{Result, listed, quoted};
use crate::model::spec::{Name, split_group};
use crate::model::{Form, Image, Op};
use crate::option_names::GROUP;

const NUMBERS: &str = "numbers";
const CATEGORIES: &str = "categories";
const IMAGE: &str = "image";
/// The inputs that name a part of the data. No layer may have one of these names.
pub(super) const DATA_NAMES: [&str; 3] = [NUMBERS, CATEGORIES, IMAGE];

impl GraphBuilder<'_> {
    /// Returns the node that `name` refers to, and adds a node if the name refers to the data.
    pub(super) fn input(&mut self, name: &Name) -> Result<usize> {
        if let Some(layer) = self.layers.get_mut(name.get_ref().as_str()) {
            layer.is_used = true;
            return Ok(layer.node);
        }
        let problem = match (split_group(name), self.layout.image) {
            ((group, NUMBERS), _) => {
                let numbers = self.group(name, group)?.numbers;
                for &number in &numbers {
                    self.is_number_read[number] = true;
                }
                let form = Form::Vector(numbers.len());
                return Ok(self.push(Op::Numbers(numbers), form));
            }
            ((None, IMAGE), Some([channels, height, width])) => {
                self.is_number_read.fill(true);
                let image = Image { channels, height, width };
                return Ok(self.push(Op::Image(image), Form::Image(image)));
            }
            ((None, IMAGE), None) => {
                "the data holds no pictures; train on IDX files or a folder of \
                 pictures, or give a table's pixels their shape with `image` in [data]"
                    .to_owned()
            }
            ((_, CATEGORIES), _) => {
                format!("only an embedding can read {}; put one in between", quoted(name.get_ref()))
            }
            _ => {
                let layers =
                    self.file.spec.layers.iter().map(|layer| layer.name().get_ref().as_str());
                let known = [NUMBERS].into_iter().chain(layers.take(self.layers.len()));
                let (name, known) = (quoted(name.get_ref()), listed(known.map(quoted)));
                format!("no earlier layer is named {name}; use one of {known}")
            }
        };
        Err(self.file.refuse(name, problem))
    }

    /// Returns the input as a vector or a sequence of vectors. An image is flattened.
    pub(super) fn flat_input(&mut self, name: &Name) -> Result<usize> {
        let input = self.input(name)?;
        Ok(match self.form(input) {
            Form::Image(image) => self.push(Op::Flatten(input, image), Form::Vector(image.len())),
            _ => input,
        })
    }

    /// Returns the fields that an embedding's input names, and marks them as read.
    pub(super) fn fields(&mut self, name: &Name) -> Result<Vec<usize>> {
        let (group, CATEGORIES) = split_group(name) else {
            let problem =
                format!("an embedding's input is \"{CATEGORIES}\" or \"GROUP.{CATEGORIES}\"");
            return Err(self.file.refuse(name, problem));
        };
        let fields = self.group(name, group)?.fields;
        for &field in &fields {
            self.is_field_read[field] = true;
        }
        Ok(fields)
    }

    /// Returns the columns of `group`, or all columns if it is `None`. `name` locates an error.
    fn group(&self, name: &Name, group: Option<&str>) -> Result<Group> {
        let Some(group) = group else {
            let (numbers, fields) = (0..self.layout.numbers, 0..self.layout.fields);
            return Ok(Group { numbers: numbers.collect(), fields: fields.collect() });
        };
        self.layout.groups.get(group).cloned().ok_or_else(|| {
            let problem = format!(
                "no group of columns is named {}; list its columns in [data.groups], or with {GROUP} NAME=A,B",
                quoted(group)
            );
            self.file.refuse(name, problem)
        })
    }
}
