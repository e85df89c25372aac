//! The words that mean yes and no.

/// Other spellings of 0 and 1, in that order.
pub(in crate::data) const TRUTH_WORDS: [[&str; 2]; 8] = [
    ["false", "true"],
    ["no", "yes"],
    ["falsch", "wahr"],
    ["faux", "vrai"],
    ["f", "t"],
    ["F", "T"],
    ["n", "y"],
    ["N", "Y"],
];

/// The truth value of a label, or `None` if the label means neither yes nor no.
pub(in crate::data) fn truth(label: &str) -> Option<bool> {
    let mut pairs = [["0", "1"]].iter().chain(&TRUTH_WORDS);
    pairs.find(|pair| pair.contains(&label)).map(|pair| pair[1] == label)
}
