//! Encodings, PaddleRec's slots, and the layouts of well-known data sets.

use super::*;

#[test]
fn text_is_utf_8_unless_its_encoding_is_named() {
    let clean = read_all(&Scratch::new().train("city,label\nOslo,0\n北京,1\n"));
    for (encoding, city) in [("gbk", &b"\xb1\xb1\xbe\xa9"[..]), ("shift_jis", b"\x96\x6b\x8b\x9e")]
    {
        let text = [b"city,label\nOslo,0\n", city, b",1\n"].concat();
        for scratch in [Scratch::new(), Scratch::new().skipping_bad_lines()] {
            assert_contains(
                &scratch.refusal(&text),
                "train:3: the line is not UTF-8 text; name the file's encoding with encoding",
            );
        }
        assert_eq!(
            read_all(&Scratch::with(&format!("encoding = '{encoding}'")).train(text)),
            clean
        );
    }
    let late =
        [rows("city,label", 30_000, |row| format!("Oslo,{}", row % 2)).as_bytes(), b"K\xf6ln,1\n"]
            .concat();
    assert_contains(&Scratch::new().refusal(late), "train:30002: the line is not UTF-8");
}

#[test]
fn slots_are_columns_in_any_order_and_number() {
    let scratch = Scratch::with("scaling = 'none'");
    let text = "click:1 dense_feature:0.5 dense_feature:2 10:7 2:8 2:7\n2:8 dense_feature:3 click:0 dense_feature:4\n";
    let train = scratch.train(text);
    assert_eq!(roles(&train), [Role::Sequence, Role::Sequence, Role::Label, Role::Number]);
    let batch = read_all(&train);
    assert_eq!(
        (&batch.labels[..], &batch.numbers[..]),
        (&[1.0, 0.0][..], &[0.5, 2.0, 3.0, 4.0][..])
    );
    let (eight, seven) = (batch.keys[0], batch.keys[1]);
    assert_eq!(
        (batch.keys, batch.field_ends),
        (vec![eight, seven, seven, eight], vec![2, 3, 4, 4])
    );

    let unlabelled = scratch.scored("10:8 other:1\n", &train).unwrap();
    assert_eq!(
        (unlabelled.numbers, unlabelled.keys, unlabelled.field_ends),
        (vec![0.0; 2], vec![eight], vec![0, 1])
    );
    for (text, problem) in [
        ("10:8\n10:7\n10:8 oops\n", r#"new:3: "oops" is not a slot:value pair"#),
        ("10:8 dense_feature:1\n", r#"new:1: column "dense_feature" holds vectors of 2 numbers"#),
        ("other:1\n", "none of the training data's slots"),
    ] {
        assert_contains(&scratch.message(scratch.scored(text, &train)), problem);
    }
    assert_contains(&scratch.refusal("1:0.5 3:1\n2:1 3:1\n"), "LibSVM without labels");
}

#[test]
fn well_known_layouts_need_no_option() {
    let avazu = "id,click,hour,C1,banner_pos,site_id,C14\n1000009418151094273,0,14102100,1005,0,1fbe01fe,15706\n7,1,14102101,1002,1,85f751fd,15704\n";
    assert_eq!(
        roles(&Scratch::new().train(avazu)),
        [&[Role::Ignored, Role::Label][..], &[Role::Category; 5]].concat()
    );

    let names = (1..=13)
        .map(|number| format!(",I{number}"))
        .chain((1..=26).map(|number| format!(",C{number}")));
    let encoded_criteo = rows(&format!("label{}", String::from_iter(names)), 2, |row| {
        format!("{row}{}", format!(",{row}").repeat(39))
    });
    assert_eq!(
        roles(&Scratch::new().train(encoded_criteo)),
        [&[Role::Label][..], &[Role::Number; 13], &[Role::Category; 26]].concat()
    );

    let recbole =
        "label:float\tage:token\tgenres:token_seq\tuser_id:float\n1\t24\t3 4\t7\n0\t53\t4\t8\n";
    assert_eq!(
        roles(&Scratch::new().train(recbole)),
        [Role::Label, Role::Category, Role::Sequence, Role::Number]
    );
}

#[test]
fn spaces_are_advised_as_the_delimiter_only_where_they_make_a_table() {
    const ALIGNED: &str = " 1.5  10 0\n12.5   2 1\n";
    assert_contains(&Scratch::new().refusal(ALIGNED), "delimiter space");
    let batch = read_all(&Scratch::with("delimiter = 'space'\nscaling = 'none'").train(ALIGNED));
    assert_eq!(batch.numbers, [1.5, 10.0, 12.5, 2.0]);
    for text in ["1 a b\n0 c\n", "1 a:b:c\n0 d:e:f\n"] {
        assert!(!Scratch::new().refusal(text).contains("delimiter space"), "{text}");
    }
}

#[test]
fn a_binary_format_is_refused_by_its_name_and_a_header_that_begins_like_one_is_not() {
    for (start, name) in [
        (&b"ORC\x0a\x03\x00"[..], "ORC"),
        (b"Obj\x01\x04", "Avro"),
        (b"\x93NUMPY\x01\x00", "NumPy"),
        (b"\x20\0\0\0\0\0\0\0abcd\x0a\x1e", "TFRecord"),
    ] {
        assert_contains(&Scratch::new().refusal(start), name);
    }
    for name in ["ORCID", "PAR1", "PARENT"] {
        assert_eq!(Scratch::new().train(format!("{name}\tlabel\na\t0\nb\t1\n")).size().records, 2);
    }
}
