//! The files that a command reads and writes: saved results, web pages and a soak's log.

use std::fs::{self, OpenOptions};
use std::io::{ErrorKind, Read};
use std::path::Path;

use outrigger_cluster::Failure;

use super::page::page;
use super::results::Measurement;

/// How a saved result and a page begin. An existing file is replaced only by one of its own kind.
const RESULT_STARTS: &[&str] = &["{\n  \"measures\"", "{\n  \"runs\""];
const PAGE_STARTS: &[&str] = &["<!DOCTYPE html>"];

/// The files to which the user wants a result written.
#[derive(Clone, Copy, Debug)]
pub struct OutputPaths<'a> {
    /// Where to save the result as JSON.
    pub json: Option<&'a Path>,
    /// Where to write the result as a web page.
    pub page: Option<&'a Path>,
}

impl OutputPaths<'_> {
    /// Checks that these files and a soak's `log` are distinct and can be written. Call it before
    /// the run, so that a wrong path does not cost the result.
    pub fn check(self, log: Option<&Path>) -> Result<(), Failure> {
        let mut checked = Vec::new();
        for (path, starts) in
            [(log, &[""][..]), (self.json, RESULT_STARTS), (self.page, PAGE_STARTS)]
        {
            if let Some(path) = path {
                check_writable(path, starts, &checked)?;
                checked.push(path);
            }
        }
        Ok(())
    }

    /// Writes `measurement` to each file. The page is written even if the JSON could not be.
    pub fn write(self, measurement: Measurement) -> Result<(), Failure> {
        let mut saved = Ok(());
        if let Some(path) = self.json {
            let json =
                serde_json::to_string_pretty(&measurement).expect("every map key is a string");
            saved = write(path, &(json + "\n"));
        }
        let mut drawn = Ok(());
        if let Some(path) = self.page {
            let name = measurement.command().to_owned();
            drawn = write(path, &page(&[(name, measurement)]));
        }
        saved.and(drawn)
    }
}

/// Reads saved results, and draws them all on one page if `page_path` is given. Each result comes
/// with a name that tells it from the others.
pub fn read_and_draw(
    files: &[&Path],
    page_path: Option<&Path>,
) -> Result<Vec<(String, Measurement)>, Failure> {
    if let Some(path) = page_path {
        check_writable(path, PAGE_STARTS, files)?;
    }
    let mut reports = Vec::new();
    for path in files {
        reports.push((short_name(path, files), Measurement::read(path)?));
    }
    if let Some(path) = page_path {
        write(path, &page(&reports))?;
    }
    Ok(reports)
}

/// The file's name, or its whole path if another of `files` has the same name.
fn short_name(path: &Path, files: &[&Path]) -> String {
    let same_name_count =
        files.iter().filter(|other| other.file_name() == path.file_name()).count();
    match path.file_name() {
        Some(name) if same_name_count == 1 => name.display().to_string(),
        _ => path.display().to_string(),
    }
}

/// Checks that `path` can be written, without changing the file. An existing file must be empty or
/// begin with one of `starts`, and must not be one of `in_use`.
fn check_writable(path: &Path, starts: &[&str], in_use: &[&Path]) -> Result<(), Failure> {
    let resolve = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
    if in_use.iter().any(|other| resolve(other) == resolve(path)) {
        return Err(Failure::usage(format_args!(
            "{path:?} is named twice; give each file a name of its own"
        )));
    }
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    let opened = match fs::metadata(path) {
        // Do not open a pipe: opening waits for its reader, and closing would end the reader's input.
        Ok(found) if !found.is_file() && !found.is_dir() => return Ok(()),
        Ok(_) => OpenOptions::new().read(true).append(true).open(path),
        Err(_) => tempfile::tempfile_in(folder.unwrap_or(Path::new("."))),
    };
    let mut found = Vec::new();
    let longest = starts.iter().map(|start| start.len()).max().unwrap_or(0);
    let read = opened.and_then(|file| file.take(longest as u64).read_to_end(&mut found));
    let problem = match read {
        Ok(_) if found.is_empty() => return Ok(()),
        Ok(_) if starts.iter().any(|start| found.starts_with(start.as_bytes())) => return Ok(()),
        Ok(_) => "it holds something else".into(),
        Err(cause) if cause.kind() == ErrorKind::NotFound => "its folder is missing".into(),
        Err(cause) => cause.kind().to_string(),
    };
    Err(Failure::usage(format_args!("cannot write {path:?}: {problem}; choose another file")))
}

/// Writes a file whose path has been [checked](OutputPaths::check), and logs that.
pub fn write(path: &Path, text: &str) -> Result<(), Failure> {
    fs::write(path, text).map_err(Failure::cannot(format_args!("write {path:?}")))?;
    tracing::info!("wrote {path:?}");
    Ok(())
}
