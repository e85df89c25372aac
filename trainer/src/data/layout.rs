//! The shape of a batch's rows, which is all that a model needs to know of the data.

use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Layout {
    pub numbers: usize,
    /// If the numbers are a picture: its channels, height and width, stored in that order.
    pub image: Option<[usize; 3]>,
    /// Categorical and multi-valued columns. LibSVM's pairs are one.
    pub fields: usize,
    /// 0 if the target is a number, or there is no label.
    pub classes: usize,
    pub groups: BTreeMap<String, Group>,
}

/// Places among a row's numbers and fields, in the group's order.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Group {
    pub numbers: Vec<usize>,
    pub fields: Vec<usize>,
}
