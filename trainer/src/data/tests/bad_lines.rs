//! What is refused, and what is skipped on request.

use super::*;

#[test]
fn a_bad_line_is_refused_with_its_number_or_skipped_without_a_trace() {
    // Line 2 is blank, and a quoted value spans lines 3 and 4, so the bad one is line 65.
    let table = format!("x,c,label\r\n\r\n1,\"a\nb\",0\r\n{}", "1,a,0\n2,b,1\n".repeat(30));
    let libsvm = "0 1:1\n1 2:1\n".repeat(32);
    let long = format!("1,{},0", "a".repeat(5 << 20));
    for (start, line, problem) in [
        (&table, "one,a,0", r#"column "x" holds numbers, but here it is "one""#),
        (&table, "inf,a,0", "write a finite number"),
        (&table, "9,a,NaN", "the label is missing"),
        (&table, "9,a,0.5", r#"the label "0.5" is unlike"#),
        (&table, "1e39,a,0", "write a finite number"),
        (&table, "$5,a,0", "write numbers plainly"),
        (&table, "9,a,7", r#"the label "7" is unlike"#),
        (&table, "9,a,oops", r#"the label "oops" is unlike"#),
        (&table, "9,a,", "the label is missing"),
        (&table, "9,a", "the line has 2 field(s), but the table has 3"),
        (&table, "9,\0\x01,0", "binary data"),
        (&table, "x,c,label", "the header is repeated"),
        (&table, &long, "longer than the limit of 4 MiB"),
        (&libsvm, "1 18446744073709551616:1", "not a whole number from 0 to 2^64-1"),
        (&libsvm, "1 5:1 3:inf", "not a finite number"),
        (&libsvm, "1 3", "not an id:value pair"),
        (&libsvm, "1,2 3:1", "not one label"),
    ] {
        let rest = start.lines().last().unwrap();
        let text = format!("{start}{line}\n{rest}\n");
        let message = Scratch::new().refusal(&text);
        assert!(message.starts_with("train:65: ") && message.contains(problem), "{message}");

        let skipped = Scratch::new().skipping_bad_lines().train(&text);
        let clean = Scratch::new().train(format!("{start}{rest}\n"));
        assert_eq!(skipped.size().skipped, 1, "{problem}");
        assert_eq!(read_all(&skipped), read_all(&clean), "{problem}");
    }
}

#[test]
fn an_open_quote_is_never_skipped_since_it_swallows_good_lines() {
    for rest in ["1,a,0\n".to_owned(), "1,a,0\n".repeat(1 << 20), "1,a,0\n2,b,\"1\n".to_owned()] {
        let message =
            Scratch::new().skipping_bad_lines().refusal(format!("1,a,0\n2,b,1\n2,\"b,1\n{rest}"));
        assert!(message.starts_with("train:3: ") && message.contains("never closed"), "{message}");
    }
}

#[test]
fn a_late_value_in_a_blank_column_is_not_dropped() {
    let dataset = Scratch::new().train("1.5,,0\n2,,1\n".repeat(6_000) + "1,late,0\n");
    assert_eq!(roles(&dataset), [Role::Number, Role::Category, Role::Label]);
}

#[test]
fn a_file_that_cannot_be_learned_from_is_refused() {
    let measurements: String = (0..60).map(|row| format!("1,{row}.5\n")).collect();
    let too_wide = format!("{}0\n", "1,".repeat(100_000)).repeat(2);
    let (gzip, zstd) = (gzip(PEOPLE.as_bytes()), zstd::encode_all(PEOPLE.as_bytes(), 1).unwrap());
    for (content, problem) in [
        (b"".as_slice(), "there are no records"),
        (b"x,label\n", "there are no records"),
        (b"1,a\n2,a\n", r#"every label is "a""#),
        (b"x,z,label\ncm,kg,none\n1,2,0\n3,4,1\n5,6,0\n", "train:2: this row and the one above"),
        (b"1 2 3\n4 5 6\n", "only one field"),
        (b"1\0,\x000\0\n\0", "binary data"),
        (b"PK\x03\x04", "a zip archive or a workbook"),
        (&gzip[..gzip.len() - 1], "cannot read"),
        (&zstd[..zstd.len() - 1], "cannot read"),
        (too_wide.as_bytes(), "more than 100000 columns"),
        (measurements.as_bytes(), "column 2 holds fractions"),
    ] {
        let message = Scratch::new().refusal(content);
        assert!(message.contains("train") && message.contains(problem), "{message}");
    }
}
