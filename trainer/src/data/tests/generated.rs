//! Generated data.

use std::collections::BTreeSet;

use super::*;

#[test]
fn the_default_table_is_like_criteos_and_depends_only_on_the_seed() {
    let rows = |recipe| read_all(&Scratch::new().open(recipe).unwrap());
    let batch = rows("generated:100");
    assert_eq!((batch.rows(), batch.numbers.len(), batch.keys.len()), (100, 1_300, 2_600));
    assert_eq!(rows("generated:100,seed=1"), batch);
    assert_ne!(rows("generated:100,seed=2").keys, batch.keys);

    let small = rows("generated:100,numbers=0,categories=2,keys=3");
    assert_eq!((small.numbers.len(), small.keys.len()), (0, 200));
    assert_eq!(BTreeSet::from_iter(small.keys).len(), 3);
}

#[test]
fn a_test_on_the_same_recipe_has_other_rows() {
    let scratch = Scratch::new();
    let train = scratch.open("generated:10").unwrap();
    let test = scratch.open_test("generated:10", &train).unwrap();
    assert_ne!(read_all(&test).keys, read_all(&train).keys);
}

#[test]
fn pictures_have_the_model_files_shape_and_classes() {
    let dataset =
        Scratch::with("image = [3, 227, 227]\nclasses = 1000").open("generated:4").unwrap();
    let layout = dataset.encoding().layout();
    assert_eq!((layout.image, layout.classes), (Some([3, 227, 227]), 1000));
    let batch = read_all(&dataset);
    assert_eq!(batch.numbers.len(), 4 * 154_587);
    assert!(batch.labels.iter().any(|&label| label > 1.0));
}

#[test]
fn the_label_of_two_groups_mostly_says_whether_their_topics_match() {
    let needs =
        DataRequirements { id_limits: vec![(None, 5_000_000)], ..DataRequirements::default() };
    let scratch =
        Scratch::with("groups = { user = ['user*'], item = ['item*'] }").with_requirements(needs);
    let batch = read_all(&scratch.open("generated:1000").unwrap());
    assert_eq!((batch.numbers.len(), batch.keys.len()), (0, 2_000));
    assert!((1_000_000..5_000_000).contains(batch.keys.iter().max().unwrap()));
    let rows = batch.keys.chunks(2).zip(&batch.labels);
    let agreeing = rows.filter(|(ids, label)| (ids[0] % 4 == ids[1] % 4) == (**label == 1.0));
    // The rest of the signal, with a deviation of 0.76, outweighs 0.7 in about 18% of the rows.
    assert!(agreeing.count() > 750);
}

#[test]
fn a_wrong_recipe_is_refused() {
    for (spec, recipe, problem) in [
        ("", "generated:0", r#""0" needs a whole number from 1"#),
        ("", "generated:9,rows=3", r#""rows=3" is not a setting"#),
        ("columns = ['a', 'label']", "generated:9,numbers=3", "leave out numbers="),
    ] {
        let scratch = Scratch::with(spec);
        assert_contains(&scratch.message(scratch.open(recipe)), problem);
    }
}
