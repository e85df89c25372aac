//! Tables as people and programs save them.

use super::*;

#[test]
fn numbers_are_standardised_and_categories_hashed() {
    let batch = read_all(&Scratch::new().train(PEOPLE));
    assert_eq!(batch.labels, [0.0, 1.0, 1.0, 0.0]);
    assert_eq!(batch.numbers, [-1.0, 1.0, -1.0, 1.0]);
    assert_eq!(batch.keys, [OSLO, ROME, ROME, OSLO]);
    assert!(batch.field_ends.is_empty() && batch.weights.is_empty());
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let clean = read_all(&Scratch::new().train(PEOPLE));
    for saved in [
        "20,Oslo,0\n40,Rome,1\n20,Rome,1\n40,Oslo,0",
        "\u{feff}age,city,label\r\n20,Oslo,0\r\n\r\n40,Rome,1\r\n,,\r\n20,Rome,1\r\n40,Oslo,0\r\n",
        "age\tcity\tlabel\n20\t\"Oslo\"\t-1\n40\tRome\t+1\n20\tRome\t1.0\n40\tOslo\t-1\n",
        "20, Oslo, <=50K\n40, Rome, >50K\n20, \"Rome\", >50K\n40, Oslo, <=50K\n\n",
        "20|Oslo|0|\n40|Rome|1|\n20|Rome|1|\n40|Oslo|0|\n",
        "Target;age;city;\nNo;2e1;Oslo;\nYES;40.0;Rome;\nyes;20;Rome;\nno;40;Oslo;\n",
        ",age,city,bought\n0,20,Oslo,False\n1,40,Rome,True\n2,20,Rome,True\n3,40,Oslo,False\n",
    ] {
        assert_eq!(read_all(&Scratch::new().train(saved)), clean, "{saved}");
    }
}

#[test]
fn missing_and_constant_numbers_count_as_the_mean() {
    let batch = read_all(&Scratch::new().train("1,7,0\n?,7,1\n,7,1\n3,7,0\n"));
    assert_eq!(batch.numbers, [-1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0, 0.0]);
}

#[test]
fn a_header_is_found_above_words_alone() {
    assert_eq!(Scratch::new().train("colour,kind\nred,a\nblue,b\nred,a\n").size().records, 3);
    assert_eq!(Scratch::new().train("green,a\nblue,b\nred,a\n").size().records, 3);
}

#[test]
fn long_whole_numbers_are_ids() {
    let dataset = Scratch::new().train("10000169349117863715,0\n1000009418151094273,1\n");
    assert_eq!(roles(&dataset), [Role::Category, Role::Label]);
}

#[test]
fn a_spreadsheets_file_gives_the_same_encoding_and_records() {
    const CLEAN: &str = "price,city,label\n1234.5,Köln,0\n0.25,Rome,1\n-3,Köln,1\n";
    const GERMAN: &str =
        "price;city;label\r\n1.234,5;Köln;FALSCH\r\n0,25;Rome;WAHR\r\n-3;Köln;WAHR\r\n";
    let utf16 = |order: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{}", CLEAN.replace(',', "\t")).encode_utf16().flat_map(order).collect()
    };
    let clean = Scratch::new().train(CLEAN);
    let saved: [Vec<u8>; _] = [
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        GERMAN.into(),
        format!("sep=;\n{GERMAN}").into(),
        format!("Sales in May,,\n,,\nExported on Monday\n{CLEAN},,\n").into(),
        CLEAN.replace("ö", "o\u{308}").replace('\n', "\r").into(),
        CLEAN.replace("1234.5", "\"1,234.50\"").replace("price", " PRICE\u{a0}").into(),
        gzip(CLEAN.as_bytes()),
        zstd::encode_all(CLEAN.as_bytes(), 1).unwrap(),
    ];
    for (index, saved) in saved.iter().enumerate() {
        let saved = Scratch::new().train(saved);
        assert_eq!(saved.encoding(), clean.encoding(), "variant {index}");
        assert_eq!(read_all(&saved), read_all(&clean), "variant {index}");
    }
}

#[test]
fn quotes_mean_the_same_between_tabs_but_need_not_be_closed() {
    let keys = |text| read_all(&Scratch::new().train(text)).keys;
    assert_eq!(
        keys("size\tlabel\n\"5\"\" disk\"\t0\n\"open\t1\n"),
        keys("size,label\n\"5\"\" disk\",0\n\"\"\"open\",1\n")
    );
}

#[test]
fn a_bad_first_row_is_not_taken_for_a_header() {
    for first in ["25,#DIV/0!,Oslo,no", "old,dear,Oslo,no"] {
        let message = Scratch::new().refusal(format!("{first}\n20,1.5,Oslo,no\n30,2.5,Rome,yes\n"));
        assert!(message.starts_with("train:1: column") && message.contains("numbers"), "{message}");
    }
}

#[test]
fn an_ambiguous_number_is_refused_until_the_mark_is_given() {
    const TEXT: &str = "x;label\n1.234;0\n2;1\n";
    for scratch in [Scratch::new(), Scratch::new().skipping_bad_lines()] {
        assert_contains(
            &scratch.refusal(TEXT),
            r#"train:2: "1.234" may have a fraction or thousands"#,
        );
    }
    for (mark, first) in [('.', 1.234), (',', 1234.0)] {
        let scratch = Scratch::with(&format!("decimal = '{mark}'\nscaling = 'none'"));
        assert_eq!(read_all(&scratch.train(TEXT)).numbers, [first, 2.0]);
    }
}

#[test]
fn criteos_layout_is_known_although_its_categories_look_like_numbers() {
    let line = |label, count: &str| {
        format!("{label}{}{}\t\n", format!("\t{count}").repeat(13), "\t12345e67".repeat(25))
    };
    let dataset = Scratch::new().train([line(0, "-2"), line(1, "3"), line(1, "")].concat());
    assert_eq!(
        roles(&dataset),
        [&[Role::Label][..], &[Role::Number; 13], &[Role::Category; 26]].concat()
    );
    let resaved = [line(0, "-2.0"), line(1, "3e0"), line(1, "")].concat();
    let resaved = resaved.replace("\n1\t", "\n1e0\t").replace('\n', "\t\n");
    assert_eq!(Scratch::new().train(resaved).encoding(), dataset.encoding());
    // The mean of ln(1 + 0) and ln(1 + 3).
    assert!((dataset.encoding().moments[0].mean - std::f64::consts::LN_2).abs() < 1e-6);
    assert_eq!(read_all(&dataset).numbers, [[-1.0; 13], [1.0; 13], [0.0; 13]].concat());
}

#[test]
fn test_data_is_read_as_the_training_data_was() {
    let scratch = Scratch::new();
    let train = scratch.train(PEOPLE);
    for test in
        ["label,note,city,age\n1,x,Oslo,60\n", "60,Oslo,1\n", "City;Age;Label\nOslo;60,0;yes"]
    {
        let batch = read_all(&scratch.test(test, &train).unwrap());
        assert_eq!((batch.labels, batch.numbers, batch.keys), (vec![1.0], vec![3.0], vec![OSLO]));
    }
    for (test, problem) in [
        ("age,label\n60,1\n", r#"test:1: the header lacks column "city""#),
        (
            "60,Oslo,1\n60,Oslo,2\n",
            r#"test:2: the label "2" is none of the training data's: "0", "1""#,
        ),
        ("1 3:1\n", "test: the training data is a table, but this is not"),
    ] {
        assert_contains(&scratch.message(scratch.test(test, &train)), problem);
    }
}

#[test]
fn an_encoding_that_contradicts_itself_fails_its_check() {
    let saved = serde_json::to_value(Scratch::new().train(PEOPLE).encoding()).unwrap();
    for (key, value) in [
        ("columns", "[]"),
        ("moments", "[]"),
        ("classes", r#"["0"]"#),
        ("fields", &format!("[{0}, {0}]", saved["fields"][0])),
        ("image", "[1, 2, 2]"),
        ("groups", r#"{"user": [3]}"#),
        ("counted", "0"),
    ] {
        let mut altered = saved.clone();
        altered[key] = serde_json::from_str(value).unwrap();
        assert_contains(
            &serde_json::from_value::<Encoding>(altered).unwrap().check().unwrap_err(),
            key,
        );
    }
}

#[test]
fn prediction_reads_every_row_in_order_with_or_without_labels() {
    let scratch = Scratch::new().skipping_bad_lines();
    let train = scratch.train(PEOPLE);
    for text in ["city,age\nRome,50\n\nOslo,10\n", "50,Rome\n10,Oslo", "50,Rome,\n10,Oslo,maybe\n"]
    {
        scratch.write("new", text);
        let batch = scratch.stream("new", &train).unwrap();
        assert_eq!((batch.numbers, batch.keys), (vec![2.0, -2.0], vec![ROME, OSLO]), "{text}");
    }
    scratch.write("new", "50,Rome\nold,Oslo\n");
    assert_contains(
        &scratch.message(scratch.stream("new", &train)),
        r#"new:2: column "age" holds numbers"#,
    );
}
