//! Classes and targets.

use super::*;

fn table(labels: &str) -> String {
    labels.split(' ').fold("x,label\n".to_owned(), |text, label| text + "1," + label + "\n")
}

fn with_target(target: Target) -> Scratch {
    Scratch::new().with_requirements(DataRequirements { target, ..DataRequirements::default() })
}

#[test]
fn labels_become_classes_in_their_order() {
    for (spec, labels, classes, expected) in [
        ("", "10 9 -1", &["-1", "9", "10"][..], [2.0, 1.0, 0.0]),
        ("", "dog cat dog", &["cat", "dog"], [1.0, 0.0, 1.0]),
        ("", "TRUE no 1", &["0", "1"], [1.0, 0.0, 1.0]),
        ("", "Y N y", &["0", "1"], [1.0, 0.0, 1.0]),
        ("", "T F N", &["F", "N", "T"], [2.0, 0.0, 1.0]),
        ("", "N F N", &["F", "N"], [1.0, 0.0, 1.0]),
        ("classes = 4", "3 0 3", &["0", "1", "2", "3"], [3.0, 0.0, 3.0]),
        ("classes = 2", "0 0 0", &["0", "1"], [0.0; 3]),
    ] {
        let dataset = Scratch::with(spec).train(table(labels));
        assert_eq!(dataset.encoding().classes, classes, "{labels}");
        assert_eq!(read_all(&dataset).labels, expected, "{labels}");
    }
}

#[test]
fn a_label_outside_the_declared_classes_is_refused() {
    let scratch = Scratch::with("classes = 3");
    assert_contains(
        &scratch.refusal(table("0 2 3 1")),
        r#"train:4: the label "3" is out of range"#,
    );
    assert_contains(&scratch.refusal(table("a b c d")), "there are 4 labels");
}

#[test]
fn a_number_to_predict_is_kept_as_written() {
    let scratch = with_target(Target::Number);
    let dataset = scratch.train(table("2.5 -1e3 0"));
    assert_eq!(read_all(&dataset).labels, [2.5, -1000.0, 0.0]);
    assert_eq!(dataset.encoding().layout().classes, 0);
    assert_contains(
        &scratch.refusal(table("1 2 inf")),
        r#"train:4: the label "inf" is not a finite"#,
    );
}

#[test]
fn a_label_is_optional_or_unused_if_the_model_says_so() {
    const PAIRS: &str = "user,item\na,x\nb,y\na,y\n";
    let unlabelled = with_target(Target::OptionalClasses).train(PAIRS);
    assert_eq!(roles(&unlabelled), [Role::Category; 2]);
    assert_eq!(read_all(&unlabelled).labels, [1.0; 3]);

    let labelled = with_target(Target::OptionalClasses).train(PEOPLE);
    assert_eq!(read_all(&labelled).labels, [0.0, 1.0, 1.0, 0.0]);
    let positives = with_target(Target::OptionalClasses).train(table("1 1"));
    assert_eq!(read_all(&positives).labels, [1.0; 2]);
}

#[test]
fn an_in_batch_loss_takes_no_negative_row() {
    let scratch = with_target(Target::None);
    assert_contains(&scratch.refusal(PEOPLE), r#"train:2: the label is "0", but an in_batch loss"#);
    let positives = scratch.skipping_bad_lines().train(PEOPLE);
    assert_eq!(read_all(&positives).keys, [ROME, ROME]);

    let ignoring = Scratch::with("ignore = ['label']").with_requirements(DataRequirements {
        target: Target::None,
        ..DataRequirements::default()
    });
    assert_eq!(roles(&ignoring.train(PEOPLE)), [Role::Number, Role::Category, Role::Ignored]);
}

#[test]
fn a_pairwise_label_must_be_a_yes_or_a_no() {
    let scratch = with_target(Target::OptionalClasses);
    for labels in ["1 2 1", "left right left", "1 0 -1"] {
        assert_contains(&scratch.refusal(table(labels)), "whether the first input ranks higher");
    }
    assert_eq!(read_all(&scratch.train(table("1 -1"))).labels, [1.0, 0.0]);
}

#[test]
fn fractions_are_no_classes() {
    assert_contains(
        &Scratch::new().refusal(table("0.25 0.75 0.25 0.75")),
        "the label has fractions",
    );
}

#[test]
fn a_rare_third_label_is_refused_however_large_the_data_is() {
    let text =
        rows("x,label", 30_000, |row| format!("1,{}", if row % 1000 == 7 { 2 } else { row % 2 }));
    assert_contains(&Scratch::new().refusal(&text), r#"train:9: the label "2" is unlike"#);
    assert_eq!(Scratch::with("classes = 3").train(&text).encoding().classes, ["0", "1", "2"]);

    let counts = rows("x,click", 90, |row| format!("1,{}", row % 3));
    assert_contains(&Scratch::new().refusal(counts), r#"train:4: the label "2" is unlike"#);
}
