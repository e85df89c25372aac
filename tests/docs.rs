//! Checks that the manual agrees with the code, and that its links work.

#[allow(dead_code, reason = "these tests use only some of the module's helpers")]
mod watched;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use watched::{outrigger, run};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const MODEL_FILE: &str = include_str!("../docs/model-file.md");

type Names = BTreeSet<String>;

/// The first word of each `code span`.
fn spans(text: &str) -> Names {
    let first_word = |span: &str| span.split(' ').next().unwrap().to_owned();
    text.split('`').skip(1).step_by(2).map(first_word).collect()
}

/// The keys or kinds that the trainer lists as valid when it refuses the word `unknown` in `model`.
fn alternatives(model: &str) -> Names {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("model.toml"), model).unwrap();
    let mut command = outrigger("train --config model.toml --train_data generated:9 --save_dir .");
    let message = run(command.current_dir(&folder)).log.pop().unwrap();
    match message.split_once("available keys: ") {
        Some((_, keys)) => keys.split(", ").map(String::from).collect(),
        None => spans(message.split_once("unknown`").expect(&message).1),
    }
}

/// Reads the first table after `heading`. Maps each name in its first column to the names in the
/// second column of the same row.
fn table(page: &str, heading: &str) -> BTreeMap<String, Names> {
    let lines = page.split_once(&format!("# {heading}\n")).expect(heading).1.lines();
    let rows =
        lines.skip_while(|line| !line.starts_with('|')).take_while(|line| line.starts_with('|'));
    let entries = rows.skip(2).flat_map(|row| {
        let cells: Vec<_> = row.split('|').collect();
        spans(cells[1]).into_iter().map(move |name| (name, spans(cells[2])))
    });
    entries.collect()
}

#[test]
fn the_model_file_reference_has_every_kind_and_key_and_no_other() {
    let weights: Names = table(MODEL_FILE, "Weights").into_keys().collect();
    for (heading, start, common) in [
        ("Layers", "[[layer]]", Some("name")),
        ("Losses", "[loss]", None),
        ("Optimizers", "[optimizer]", None),
        ("`[schedule]`", "[schedule]", Some("warmup")),
    ] {
        let kinds = table(MODEL_FILE, heading);
        let known = alternatives(&format!("{start}\nkind = 'unknown'"));
        assert_eq!(known, kinds.keys().cloned().collect());
        for (kind, mut keys) in kinds {
            keys.extend(common.map(String::from));
            if ["dense", "embedding", "sequence_conv", "conv", "cross"].contains(&kind.as_str()) {
                keys.extend(weights.clone());
            }
            assert_eq!(
                alternatives(&format!("{start}\nkind = '{kind}'\nunknown = 1")),
                keys,
                "{kind}"
            );
        }
    }
    let regularization = table(MODEL_FILE, "`[regularization]`").into_keys().collect();
    assert_eq!(alternatives("[regularization]\nunknown = 1"), regularization);

    let data = include_str!("../docs/data.md");
    let before_table = data.split_once("\n| `label` |").unwrap().0;
    let heading = before_table.rsplit_once("# ").unwrap().1.lines().next().unwrap();
    assert_eq!(alternatives("[data]\nunknown = 1"), table(data, heading).into_keys().collect());
}

#[test]
fn every_link_leads_to_a_file_and_a_heading_that_exist() {
    let docs =
        fs::read_dir(Path::new(ROOT).join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let top = ["README.md", "CONTRIBUTING.md"].map(|name| Path::new(ROOT).join(name));
    let anchor = |heading: &str| {
        let kept = heading.trim_start_matches('#').trim().chars();
        let kept = kept.filter(|&letter| letter.is_alphanumeric() || " -_".contains(letter));
        kept.collect::<String>().to_lowercase().replace(' ', "-")
    };
    let mut links = 0;
    for page in docs.chain(top).filter(|path| path.extension().unwrap() == "md") {
        let text = fs::read_to_string(&page).unwrap();
        let prose: String = text.split("```").step_by(2).collect();
        let targets = prose.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0);
        for target in targets.filter(|target| !target.contains("://")) {
            let (file, wanted) = target.split_once('#').unwrap_or((target, ""));
            let file = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading = || {
                let text = fs::read_to_string(&file).unwrap();
                text.lines().any(|line| line.starts_with('#') && anchor(line) == wanted)
            };
            assert!(file.exists() && (wanted.is_empty() || has_heading()), "{page:?}: {target}");
            links += 1;
        }
    }
    assert!(links > 50);
}

#[test]
fn bash_completes_a_flag_as_it_is_spelt() {
    let script = String::from_utf8(outrigger("completions bash").output().unwrap().stdout).unwrap();
    let ask =
        "COMP_WORDS=(outrigger train --init_m); COMP_CWORD=2; _outrigger outrigger --init_m train";
    let mut bash = std::process::Command::new("bash");
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("try"), format!("{script}\n{ask}; echo ${{COMPREPLY[@]}}"))
        .unwrap();
    assert_eq!(
        bash.arg(folder.path().join("try")).output().unwrap().stdout,
        b"--init_model_path\n"
    );
}
