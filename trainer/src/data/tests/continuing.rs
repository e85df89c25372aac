//! Data for a model that is already there: to train it further, to test it, or to be scored.

use super::*;

const WEIGHTED: &str = "0,20,Oslo,1\n1,40,Rome,2\n1,20,Rome,1\n0,40,Oslo,3\n";

fn continued(first: &Dataset, scratch: &Scratch) -> Result<Dataset> {
    let files = Files::digest(&[scratch.write("more", PEOPLE)], None)?;
    Dataset::for_training(
        &files,
        &scratch.request,
        Some(first.encoding()),
        WHOLE,
        &scratch.folder(),
    )
}

#[test]
fn settings_may_be_repeated_or_left_out_but_not_changed() {
    let spec = "categorical = ['age']\ngroups = { who = ['age'] }\nlabel = 'label'";
    let scratch = Scratch::with(spec);
    let first = scratch.train(PEOPLE);
    for same in [spec, ""] {
        assert!(continued(&first, &Scratch::with(same)).unwrap().encoding() == first.encoding());
    }
    let regression = Needs { target: Target::Number, ..Needs::default() };
    for (other, difference) in [
        (Scratch::with("ignore = ['city']"), r#"column "city""#),
        (Scratch::with("label = 'age'"), r#"column "age""#),
        (Scratch::with("groups = { who = ['city'] }"), r#"the group "who""#),
        (Scratch::with("scaling = 'none'"), "--scaling"),
        (Scratch::with("classes = 3"), "the number of classes"),
        (Scratch::new().needing(regression), "the kind of label"),
    ] {
        assert_has(&other.message(continued(&first, &other)), &format!("differ in {difference};"));
    }
}

#[test]
fn an_encoding_that_is_inferred_anew_says_what_has_changed() {
    let (scratch, other) = (Scratch::new(), Scratch::new());
    let saved = scratch.train(PEOPLE);
    let change = |data: &str| other.train(data).encoding().change_from(saved.encoding());
    assert_eq!(change("age,city,label\n1,Bern,0\n2,Oslo,1\n"), None);
    assert_eq!(change("city,age,label\nBern,1,0\nOslo,2,1\n").unwrap(), r#"column "age""#);
    assert_eq!(change("age,city,label\n1,Bern,0\n2,Oslo,1\n3,Oslo,2\n").unwrap(), "the classes");
}

#[test]
fn without_a_header_columns_are_never_shifted() {
    let scratch = Scratch::with("label = 1\nweight = 4\nscaling = 'none'");
    let train = scratch.train(WEIGHTED);
    let stream = |content: &str| {
        scratch.write("new", content);
        scratch.stream("new", &train).map(|batch| (batch.numbers, batch.keys))
    };
    for whole_or_bare in ["0,30,Rome,1\n", "30,Rome\n"] {
        assert_eq!(stream(whole_or_bare).unwrap(), (vec![30.0], vec![ROME]));
    }
    for doubtful in ["0,30,Rome\n", "30,Rome,1\n", "30,Rome,\n"] {
        assert_has(&scratch.message(stream(doubtful)), "new:1: with no header, 3 fields");
    }
    let unweighted = everything(&scratch.test("1,30,Rome\n", &train).unwrap());
    assert_eq!((unweighted.labels, unweighted.keys), (vec![1.0], vec![ROME]));
}

#[test]
fn a_row_without_values_cannot_shift_the_scores() {
    let scratch = Scratch::new();
    let train = scratch.train(PEOPLE);
    scratch.write("new", "age,city\n20,Oslo\n\nNA,\n40,Rome\n,\n,\n");
    assert_eq!(scratch.stream("new", &train).unwrap().rows(), 3);
    scratch.write("new", "age,city\n20,Oslo\n,\n40,Rome\n");
    assert_has(&scratch.message(scratch.stream("new", &train)), "new:3: the row has no values");
}
