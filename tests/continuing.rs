//! A model that is trained further while its columns and its model file change.

#[allow(dead_code, reason = "these tests start no processes that they must look for")]
mod watched;

use std::fs;

use tempfile::TempDir;
use watched::{Ending, outrigger, run};

const CTR: &str = include_str!("../examples/ctr.toml");
const DCN: &str = include_str!("../examples/dcn.toml");
const DEEPFM: &str = include_str!("../examples/deepfm.toml");
const DLRM: &str = include_str!("../examples/dlrm.toml");
const DSSM: &str = include_str!("../examples/dssm.toml");
const RAND: &str = "--load_missing_parameter_strategy rand";
/// The two things that a job can start from: an earlier job's checkpoints, or its weights alone.
const INIT_MODEL_PATHS: [&str; 2] = ["monday", "monday/model.safetensors"];

/// A folder in which a model is trained on Monday, and trained further on Tuesday.
struct Days(TempDir);

impl Days {
    /// Trains the first day's model.
    fn new(model: &str, data: &str) -> Self {
        let days = Self(TempDir::new().unwrap());
        days.train("monday", model, data, "--num_passes 2").json();
        days
    }

    fn run(&self, arguments: &str) -> Ending {
        run(outrigger(arguments).current_dir(&self.0))
    }

    /// Trains `model` on `data` in the folder `day`, and tests it on the same data.
    fn train(&self, day: &str, model: &str, data: &str, flags: &str) -> Ending {
        let _ = fs::remove_dir_all(self.0.path().join(day));
        fs::write(self.0.path().join("model.toml"), model).unwrap();
        fs::write(self.0.path().join(format!("{day}.csv")), data).unwrap();
        self.run(&format!("train --json --config model.toml --train_data {day}.csv --test_data {day}.csv --save_dir {day} {flags}"))
    }

    fn scores(&self, model: &str, data: &str) -> Vec<f64> {
        let scores = self
            .run(&format!("predict --json --allow_unseen --model {model} --data {data}.csv"))
            .json()["scores"]
            .take();
        serde_json::from_value(scores).unwrap()
    }

    /// Asserts that Tuesday's model gives the same scores as Monday's.
    #[track_caller]
    fn assert_undisturbed(&self, data: &str) {
        let (before, after) = (self.scores("monday", data), self.scores("tuesday", data));
        assert!(before.iter().any(|score| (score - before[0]).abs() > 0.01));
        assert!(
            before.len() == after.len()
                && before.iter().zip(&after).all(|(a, b)| (a - b).abs() < 1e-5)
        );
    }
}

fn table(header: &str, row: impl Fn(u32) -> String) -> String {
    (0..600).fold(format!("{header}\n"), |text, number| text + &row(number) + "\n")
}

fn monday() -> String {
    table("user,age,flat,item,label", |row| {
        format!("u{},{}.5,0,i{},{}", row % 20, row % 7, row % 9, row % 2)
    })
}

fn edited(model: &str, from: &str, to: &str) -> String {
    assert!(model.contains(from), "{from}");
    model.replace(from, to)
}

/// Monday's columns in another order, with two new ones, and with values in the one that was constant.
fn tuesday() -> String {
    table("site,item,price,flat,age,user,label", |row| {
        format!(
            "s{},i{},{}.25,{},{}.5,u{},{}",
            row % 3,
            row % 9,
            row % 11,
            row % 5,
            row % 7,
            row % 20,
            row % 2
        )
    })
}

#[test]
fn new_and_moved_columns_change_no_score_until_they_are_trained() {
    // With the bottom network last, the new field's pairs come between the old pairs.
    let bottom_last = edited(DLRM, r#"["bottom2", "embedding"]"#, r#"["embedding", "bottom2"]"#);
    for model in [CTR, DEEPFM, DLRM, &bottom_last] {
        let days = Days::new(model, &monday());
        for start in INIT_MODEL_PATHS {
            let flags = format!("--init_model_path {start} --num_passes 0");
            days.train("tuesday", model, &tuesday(), &flags).json();
            days.assert_undisturbed("tuesday");
        }
    }
}

#[test]
fn a_cross_network_continues_only_with_as_many_columns() {
    let days = Days::new(DCN, &monday());
    for start in INIT_MODEL_PATHS {
        let flags = format!("--init_model_path {start} --num_passes 0");
        days.train("tuesday", DCN, &tuesday(), &flags)
            .assert_failed(2, r#"cross layer "cross1" is 18 wide and cannot become 27 wide"#);
        days.train("tuesday", DCN, &tuesday(), &format!("{flags} --ignore site,price")).json();
        days.assert_undisturbed("tuesday");
    }
    let flags = format!("--init_model_path monday --num_passes 0 {RAND}");
    let other_base = edited(DCN, r#"base = "features""#, "");
    days.train("tuesday", &other_base, &monday(), &flags)
        .assert_failed(2, r#"layer "cross2" is wired otherwise"#);
    let renamed = ["cross1", "cross2", "score"]
        .iter()
        .fold(DCN.to_owned(), |model, name| edited(&model, name, &format!("new_{name}")));
    days.train("tuesday", &renamed, &tuesday(), &flags).json();
}

#[test]
fn a_factorization_machine_takes_no_new_vector_that_would_change_its_sum() {
    let days = Days::new(DEEPFM, &monday());
    let extra = "name = 'extra'\nkind = 'dense'\ninput = 'numbers'\nwidth = 8\n\n[[layer]]\nname = \"pairs\"";
    let model = edited(DEEPFM, r#"name = "pairs""#, extra);
    let model = edited(&model, r#"["embedding"]"#, r#"["embedding", "extra"]"#);
    days.train("tuesday", &model, &monday(), &format!("--init_model_path monday {RAND}"))
        .assert_failed(2, r#"layer "pairs" would gain a vector"#);
}

#[test]
fn the_first_column_of_its_kind_joins_and_is_learnt() {
    let numbers = table("age,label", |row| format!("{}.5,{}", row % 2, row % 2));
    let categories = table("user,label", |row| format!("u{},{}", row % 2, row % 2));
    let both = |label: fn(u32) -> u32| {
        table("user,age,label", |row| format!("u{},{}.5,{}", row % 2, row / 2 % 2, label(row)))
    };
    let (by_user, by_age) = (both(|row| row % 2), both(|row| row / 2 % 2));
    for (model, monday, tuesday) in
        [(CTR, &numbers, &by_user), (CTR, &categories, &by_age), (DEEPFM, &numbers, &by_user)]
    {
        let days = Days::new(model, monday);
        for start in INIT_MODEL_PATHS {
            days.train(
                "tuesday",
                model,
                tuesday,
                &format!("--init_model_path {start} --num_passes 0"),
            )
            .json();
            days.assert_undisturbed("tuesday");
            let report = days
                .train(
                    "tuesday",
                    model,
                    tuesday,
                    &format!("--init_model_path {start} --num_passes 8"),
                )
                .json();
            assert_eq!(report["test"]["auc"], 1.0, "{start}");
        }
    }
}

#[test]
fn a_column_that_is_dropped_leaves_the_others_their_rows() {
    let days = Days::new(CTR, &monday());
    let without_user =
        table("age,flat,item,label", |row| format!("{}.5,0,i{},{}", row % 7, row % 9, row % 2));
    let flags = "--init_model_path monday --num_passes 0";
    days.train("tuesday", CTR, &without_user, flags).assert_failed(2, r#"column "user""#);
    days.train("tuesday", CTR, &without_user, &format!("{flags} {RAND}")).json();
    // A user whom Monday never saw has no row either.
    fs::write(days.0.path().join("new.csv"), monday().replace("\nu", "\nv")).unwrap();
    days.assert_undisturbed("new");
}

#[test]
fn layers_that_share_a_table_still_share_its_rows() {
    let model = edited(DSSM, r#"columns = ["source", "target", "label"]"#, "");
    let model = edited(
        &model,
        r#"{ source = ["source"], target = ["target"] }"#,
        r#"{ source = ["source*"], target = ["target*"] }"#,
    );
    let days = Days::new(
        &model,
        &table("source\ttarget\tlabel", |row| format!("w{}\tw{}\t{}", row % 8, row % 6, row % 2)),
    );
    let tuesday = table("target_tag\ttarget\tsource_tag\tsource\tlabel", |row| {
        format!("t{0}\tw{0}\tt{0}\tw{0}\t{1}", row % 6, row % 2)
    });
    days.train("tuesday", &model, &tuesday, "--init_model_path monday --num_passes 1").json();
    // Equal sides have a cosine of 1, which is a logit of 5.
    assert!(days.scores("tuesday", "tuesday").iter().all(|score| (score - 0.993_307).abs() < 1e-5));
}

#[test]
fn wiring_that_gives_stored_weights_another_meaning_is_refused() {
    let days = Days::new(CTR, &monday());
    let inserted = "[[layer]]\nname = 'extra'\nkind = 'dense'\ninput = 'hidden1'\nwidth = 64\n\n[[layer]]\nname = \"hidden2\"\nkind = \"dense\"\ninput = 'extra'";
    for (from, to, layer) in [
        (r#"["embedding", "numbers"]"#, r#"["numbers", "embedding"]"#, "features"),
        ("width = 64\nactivation = \"relu\"", "width = 64\nactivation = \"tanh\"", "hidden1"),
        ("width = 8", "width = 8\npooling = \"max\"", "embedding"),
        (
            "[[layer]]\nname = \"hidden2\"\nkind = \"dense\"\ninput = \"hidden1\"",
            inserted,
            "hidden2",
        ),
        (r#""wide_categories", "deep"]"#, r#""wide_categories", "deep", "deep"]"#, "score"),
    ] {
        for start in INIT_MODEL_PATHS {
            let ending = days.train(
                "tuesday",
                &edited(CTR, from, to),
                &monday(),
                &format!("--init_model_path {start} {RAND}"),
            );
            ending.assert_failed(2, &format!("layer \"{layer}\" is wired otherwise"));
        }
    }
    let other_classes = table("user,age,flat,item,label", |row| {
        format!("u1,1,0,i1,{}", ["cat", "dog"][row as usize % 2])
    });
    days.train("tuesday", CTR, &other_classes, &format!("--init_model_path monday {RAND}"))
        .assert_failed(2, "trained for other classes");
}

#[test]
fn wiring_that_keeps_every_meaning_is_accepted() {
    let days = Days::new(CTR, &monday());
    let flags = format!("--init_model_path monday --num_passes 0 {RAND}");
    let dropout = "[[layer]]\nname = 'thin'\nkind = 'dropout'\ninput = 'hidden2'\nrate = 0.5\n\n[[layer]]\nname = \"deep\"\nkind = \"dense\"\ninput = 'thin'";
    for model in [
        edited(
            CTR,
            r#"["wide_numbers", "wide_categories", "deep"]"#,
            r#"["deep", "wide_numbers", "wide_categories"]"#,
        ),
        edited(CTR, "[[layer]]\nname = \"deep\"\nkind = \"dense\"\ninput = \"hidden2\"", dropout),
        edited(CTR, r#""features""#, r#""joined""#),
        edited(CTR, r#"["embedding", "numbers"]"#, r#"["embedding", "wide_numbers", "numbers"]"#),
    ] {
        days.train("tuesday", &model, &monday(), &flags).json();
        days.assert_undisturbed("monday");
    }
    days.train("tuesday", &edited(CTR, r#""hidden1""#, r#""afresh""#), &monday(), &flags).json();
}
