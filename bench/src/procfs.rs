//! Reads the small files in `/proc` and `/sys`.

use std::fs;
use std::path::Path;

/// The trimmed text of one of the kernel's small files.
pub fn read_value(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

/// The sorted names of a folder's entries. The list is empty if the folder cannot be read.
pub fn names_in(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

/// The value on the file's first line of the form `name: value`.
pub fn field(path: impl AsRef<Path>, name: &str) -> Option<String> {
    let text = read_value(path)?;
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    Some(pairs.find(|(key, _)| key.trim() == name)?.1.trim().to_owned())
}

/// Converts a [`field`] in kibibytes to bytes. Returns zero if the field is missing.
pub fn bytes_field(path: &str, name: &str) -> u64 {
    let kibibytes =
        field(path, name).and_then(|text| text.strip_suffix(" kB")?.parse::<u64>().ok());
    kibibytes.unwrap_or(0) << 10
}
