//! The shape of a batch's rows, which is all that a model needs to know of the data.

use std::collections::BTreeMap;

/// The shape of each row of a batch, from which the model's layers take their sizes.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Layout {
    /// How many numbers a row has.
    pub numbers: usize,
    /// If the numbers are a picture: its channels, height and width, stored in that order.
    pub image: Option<[usize; 3]>,
    /// How many categorical and multi-valued columns a row has. LibSVM's pairs count as one.
    pub fields: usize,
    /// The number of classes. It is 0 if the label is a number, or if there is no label.
    pub classes: usize,
    pub groups: BTreeMap<String, Group>,
}

/// A named set of columns, as indices into a row's numbers and fields, in the group's order.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Group {
    pub numbers: Vec<usize>,
    pub fields: Vec<usize>,
}
