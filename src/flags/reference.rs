//! Generates `docs/flags.md` from the command line, and tests that the file is current.

use std::collections::HashMap;
use std::fmt::Write;
use std::{env, fs};

use clap::{Arg, Command};

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/flags.md");
const HEAD: &str = "# Flags

This is every command's `--help`. Dashes in a name work as underscores do, and a flag's last use wins, unless it is a list. `train`, `pserver`
and `launch` also take [PaddlePaddle's flags and variables](from-paddle.md).
";
/// These commands describe the flags that others share, so they come first.
const LEADING: [&str; 2] = ["train", "pserver"];

/// The reference page while it is being written.
#[derive(Default)]
struct Page {
    text: String,
    /// For each table row, the first command that has it.
    rows: HashMap<String, String>,
}

impl Page {
    fn add(&mut self, command: &Command, name: &str) {
        let about = command.get_about().map(ToString::to_string).unwrap_or_default();
        write!(self.text, "\n## {name}\n\n{about}.\n").unwrap();
        let is_listed = |flag: &&Arg| {
            !flag.is_hide_set()
                && flag.get_id() != "help"
                && (name == "outrigger" || !flag.is_global_set())
        };
        let (mut table, mut shared) = (String::new(), Vec::<(String, Vec<String>)>::new());
        for flag in command.get_arguments().filter(is_listed) {
            let owner = self.rows.entry(row(flag)).or_insert_with(|| name.to_owned()).clone();
            let spelling = format!("`--{}`", flag.get_long().unwrap_or_default());
            if owner == name {
                table += &row(flag);
            } else if let Some((_, flags)) = shared.iter_mut().find(|(known, _)| *known == owner) {
                flags.push(spelling);
            } else {
                shared.push((owner, vec![spelling]));
            }
        }
        if !table.is_empty() {
            write!(self.text, "\n| Flag | Meaning |\n|---|---|\n{table}").unwrap();
        }
        for (owner, flags) in shared {
            write!(self.text, "\nAs for `{owner}`: {}.\n", flags.join(", ")).unwrap();
        }
        let mut children: Vec<_> = command.get_subcommands().collect();
        children.retain(|child| !child.is_hide_set() && child.get_name() != "help");
        children.sort_by_key(|child| !LEADING.contains(&child.get_name()));
        for child in children {
            self.add(
                child,
                format!("{name} {}", child.get_name()).trim_start_matches("outrigger "),
            );
        }
    }
}

fn row(flag: &Arg) -> String {
    let mut help = flag.get_help().map(ToString::to_string).unwrap_or_default();
    if flag.get_action().takes_values() {
        let choices = flag.get_possible_values();
        let choices: Vec<_> = choices.iter().map(|choice| choice.get_name()).collect();
        if !choices.is_empty() && !flag.to_string().contains('|') {
            write!(help, " [one of {}]", choices.join(", ")).unwrap();
        }
        if let ([default], false) = (flag.get_default_values(), flag.is_hide_default_value_set()) {
            write!(help, " [default: {}]", default.display()).unwrap();
        }
    }
    for alias in flag.get_visible_aliases().into_iter().flatten() {
        write!(help, " [also `--{alias}`]").unwrap();
    }
    let required = if flag.is_required_set() { " [required]" } else { "" };
    let [flag, help] = [flag.to_string(), help].map(|cell| cell.replace('|', "\\|"));
    format!("| `{flag}` | {help}{required} |\n")
}

#[test]
fn the_flag_reference_is_the_command_line() {
    let mut page = Page { text: HEAD.into(), ..Page::default() };
    page.add(&super::program::<crate::Cli>(), "outrigger");
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(PATH, &page.text).unwrap();
    }
    let is_current = fs::read_to_string(PATH).is_ok_and(|text| text == page.text);
    assert!(is_current, "run UPDATE_DOCS=1 cargo test --bin outrigger reference");
}
