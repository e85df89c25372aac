use std::fmt::Write;
use std::os::unix::fs::FileExt;

use tempfile::TempDir;

use super::schema::Role;
use super::*;

const WHOLE: Share = Share { rank: 0, ranks: 1 };
const PEOPLE: &str = "age,city,label\n20,Oslo,0\n40,Rome,1\n20,Rome,1\n40,Oslo,0\n";
// From Python's xxhash.xxh3_64_intdigest(value, seed=0).
const OSLO: u64 = 17642621972333071091;
const ROME: u64 = 3247286455497517163;

struct Scratch {
    dir: TempDir,
    hints: ColumnHints,
}

impl Scratch {
    fn new() -> Self {
        Self { dir: tempfile::tempdir().unwrap(), hints: ColumnHints::default() }
    }

    fn hinted(label: &str, categorical: &[&str]) -> Self {
        let categorical = categorical.iter().map(|&name| name.to_owned()).collect();
        Self { hints: ColumnHints { label: Some(label.to_owned()), categorical }, ..Self::new() }
    }

    fn files(&self, stem: &str, contents: &[impl AsRef<[u8]>]) -> Files {
        let write = |(index, content)| {
            let path = self.dir.path().join(format!("{stem}{index}"));
            fs::write(&path, content).unwrap();
            path
        };
        Files::digest(&contents.iter().enumerate().map(write).collect::<Vec<_>>()).unwrap()
    }

    fn share(&self, contents: &[impl AsRef<[u8]>], share: Share) -> Result<Dataset> {
        let folder = Folder::open(self.dir.path(), share.rank)?;
        Dataset::for_training(
            &self.files("train", contents),
            &Request {
                options: DataOptions {
                    label: self.hints.label.clone(),
                    categorical: self.hints.categorical.clone(),
                    ..Default::default()
                },
                ..Default::default()
            },
            None,
            share,
            &folder,
        )
    }

    fn train(&self, content: impl AsRef<[u8]>) -> Dataset {
        self.share(&[content], WHOLE).unwrap()
    }

    fn test(&self, content: &str, train: &Dataset) -> Result<Dataset> {
        Dataset::for_testing(
            &self.files("test", &[content]),
            &Request::default(),
            train.encoding(),
            &Folder::open(self.dir.path(), 0)?,
        )
    }

    /// The error's message, without the scratch folder's path.
    fn message(&self, outcome: Result<Dataset>) -> String {
        let message = outcome.err().expect("the data was accepted").to_string();
        message.replace(&format!("{}/", self.dir.path().display()), "")
    }
}

fn everything(dataset: &Dataset) -> Batch {
    let mut batch = Batch::default();
    let mut sampler = dataset.sampler(dataset.encoding(), Order::AsInFiles);
    sampler.fill(&mut batch, usize::MAX, &mut Position::default()).unwrap();
    batch
}

fn roles(dataset: &Dataset) -> Vec<Role> {
    let Schema::Table { columns } = &dataset.encoding().schema else { panic!("not a table") };
    columns.iter().map(|column| column.role).collect()
}

/// LibSVM lines whose only feature is their number. The first half is class 0.
fn numbered(numbers: std::ops::Range<u64>, total: u64) -> String {
    numbers.fold(String::new(), |mut text, number| {
        writeln!(text, "{} {number}:1", number * 2 / total).unwrap();
        text
    })
}

/// The keys of each batch from `position` to the end of its pass, in windows of 64 KiB.
fn batches(dataset: &Dataset, seed: u64, mut position: Position) -> Vec<(Position, Vec<u64>)> {
    let order = Order::Shuffled { seed, rank: 0 };
    let mut sampler =
        Sampler::new(&dataset.cache, Encoder::new(dataset.encoding()), order, 64 << 10);
    let mut batch = Batch::default();
    std::iter::from_fn(|| {
        let start = position;
        sampler.fill(&mut batch, 500, &mut position).unwrap();
        (batch.rows() > 0).then(|| (start, batch.keys.clone()))
    })
    .collect()
}

#[test]
fn numbers_are_standardised_and_categories_hashed() {
    let batch = everything(&Scratch::new().train(PEOPLE));
    assert_eq!(batch.labels, [0.0, 1.0, 1.0, 0.0]);
    assert_eq!(batch.numbers, [-1.0, 1.0, -1.0, 1.0]);
    assert_eq!(batch.keys, [OSLO, ROME, ROME, OSLO]);
    assert_eq!(batch.field_ends, [1, 2, 3, 4]);
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let clean = everything(&Scratch::new().train(PEOPLE));
    for saved in [
        "20,Oslo,0\n40,Rome,1\n20,Rome,1\n40,Oslo,0",
        "\u{feff}age,city,label\r\n20,Oslo,0\r\n\r\n40,Rome,1\r\n,,\r\n20,Rome,1\r\n40,Oslo,0\r\n",
        "age\tcity\tlabel\n20\t\"Oslo\"\t-1\n40\tRome\t+1\n20\tRome\t1.0\n40\tOslo\t-1\n",
        "20, Oslo, <=50K\n40, Rome, >50K\n20, \"Rome\", >50K\n40, Oslo, <=50K\n\n",
        "20|Oslo|0|\n40|Rome|1|\n20|Rome|1|\n40|Oslo|0|\n",
        "Target;age;city;\nNo;2e1;Oslo;\nYES;40.0;Rome;\nyes;20;Rome;\nno;40;Oslo;\n",
        ",age,city,bought\n0,20,Oslo,False\n1,40,Rome,True\n2,20,Rome,True\n3,40,Oslo,False\n",
    ] {
        assert_eq!(everything(&Scratch::new().train(saved)), clean, "{saved}");
    }
}

#[test]
fn missing_and_constant_numbers_count_as_the_mean() {
    let batch = everything(&Scratch::new().train("1,7,0\n?,7,1\n,7,1\n3,7,0\n"));
    assert_eq!(batch.numbers, [-1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0, 0.0]);
}

#[test]
fn a_header_is_found_above_words_alone() {
    assert_eq!(Scratch::new().train("colour,kind\nred,a\nblue,b\nred,a\n").size().records, 3);
    assert_eq!(Scratch::new().train("green,a\nblue,b\nred,a\n").size().records, 3);
}

#[test]
fn columns_are_chosen_by_name_or_number() {
    let expected = [Role::Label, Role::Category, Role::Category];
    assert_eq!(roles(&Scratch::hinted("age", &["label"]).train(PEOPLE)), expected);
    assert_eq!(roles(&Scratch::hinted("1", &["3"]).train(PEOPLE)), expected);

    let scratch = Scratch::hinted("lable", &[]);
    assert_eq!(
        scratch.message(scratch.share(&[PEOPLE], WHOLE)),
        r#"train0:1: --label "lable" is not a column; give a number from 1 to 3, or one of "age", "city", "label""#
    );
}

#[test]
fn a_late_value_in_a_blank_column_is_not_dropped() {
    let scratch = Scratch::new();
    let content = "1,,0\n2,,1\n".repeat(6_000) + "1,late,0\n";
    let message = scratch.message(scratch.share(&[content], WHOLE));
    assert!(message.starts_with("train0:12001: column 2 is empty in the first rows"), "{message}");
}

#[test]
fn long_whole_numbers_are_ids() {
    let dataset = Scratch::new().train("10000169349117863715,0\n1000009418151094273,1\n");
    assert_eq!(roles(&dataset), [Role::Category, Role::Label]);
}

#[test]
fn classes_are_in_numeric_order() {
    assert_eq!(Scratch::new().train("1,10\n2,9\n3,-1\n").encoding().classes, ["-1", "9", "10"]);
}

#[test]
fn libsvm_ids_are_kept_exactly() {
    let text =
        "# note\n+1 2147483648:0.5 4294967297:2 # why\n-1\n-1 qid:3 7:0\t18446744073709551615:1 \n";
    let batch = everything(&Scratch::new().train(text));
    assert_eq!(batch.labels, [1.0, 0.0, 0.0]);
    assert_eq!(batch.keys, [1 << 31, (1 << 32) + 1, u64::MAX]);
    assert_eq!(batch.weights, [0.5, 2.0, 1.0]);
    assert_eq!(batch.field_ends, [2, 2, 3]);
}

#[test]
fn a_bad_line_is_refused_with_its_number() {
    // Line 2 is blank, and a quoted value spans lines 3 and 4, so the bad one is line 65.
    let table = format!("x,c,label\r\n\r\n1,\"a\nb\",0\r\n{}", "1,a,0\n2,b,1\n".repeat(30));
    let libsvm = "0 1:1\n1 2:1\n".repeat(32);
    let long = format!("1,{},0", "a".repeat(5 << 20));
    for (start, line, problem) in [
        (&table, "one,a,0", r#"column "x" holds numbers, but here it is "one""#),
        (&table, "nan,a,0", "write a finite number"),
        (&table, "1e39,a,0", "write a finite number"),
        (&table, "\"1,5\",a,0", "write numbers plainly"),
        (&table, "1,a,7", r#"the label "7" is unlike"#),
        (&table, "1,a,oops", r#"the label "oops" is unlike"#),
        (&table, "1,a,", "the label is missing"),
        (&table, "1,a", "the line has 2 fields, but the table has 3"),
        (&table, "1,\0\x01,0", "binary data"),
        (&table, "1,a,\"0", "never closed"),
        (&table, &long, "longer than the limit of 4 MiB"),
        (&libsvm, "1 18446744073709551616:1", "not a whole number from 0 to 2^64-1"),
        (&libsvm, "1 3:inf", "not a finite number"),
        (&libsvm, "1 3", "not an id:value pair"),
        (&libsvm, "1,2 3:1", "not one label"),
    ] {
        let scratch = Scratch::new();
        let rest = start.lines().last().unwrap();
        let message = scratch.message(scratch.share(&[format!("{start}{line}\n{rest}\n")], WHOLE));
        assert!(message.starts_with("train0:65: ") && message.contains(problem), "{message}");
    }
}

#[test]
fn a_file_that_cannot_be_learned_from_is_refused() {
    let measurements: String = (0..60).map(|row| format!("1,{row}.5\n")).collect();
    for (content, problem) in [
        (b"".as_slice(), "there are no records"),
        (b"x,label\n", "there are no records"),
        (b"1,a\n2,a\n", r#"every label is "a""#),
        (b"Report,,\nx,z,label\n1,2,0\n3,4,1\n", "train0:1: the next row looks like a header"),
        (b"1 2 3\n4 5 6\n", "only one field"),
        (b"\xff\xfe1\0,\0", "UTF-16"),
        (b"\x1f\x8b\x08\0\0\0\0\0", "cannot read"),
        (b"x;label\n1,5;0\n2,5;1\n", "write numbers plainly"),
        (measurements.as_bytes(), "60 different values in 60 records"),
    ] {
        let scratch = Scratch::new();
        let message = scratch.message(scratch.share(&[content], WHOLE));
        assert!(message.contains("train0") && message.contains(problem), "{message}");
    }
}

#[test]
fn test_data_is_read_as_the_training_data_was() {
    let scratch = Scratch::new();
    let train = scratch.train(PEOPLE);
    for test in ["label,note,city,age\n1,x,Oslo,60\n", "60,Oslo,1\n"] {
        let batch = everything(&scratch.test(test, &train).unwrap());
        assert_eq!((batch.labels, batch.numbers, batch.keys), (vec![1.0], vec![3.0], vec![OSLO]));
    }
    for (test, problem) in [
        ("age,label\n60,1\n", r#"test0:1: the header lacks column "city""#),
        (
            "60,Oslo,1\n60,Oslo,2\n",
            r#"test0:2: the label "2" is none of the training data's: "0", "1""#,
        ),
    ] {
        let message = scratch.message(scratch.test(test, &train));
        assert!(message.starts_with(problem), "{message}");
    }
}

#[test]
fn ranks_share_out_every_line_once() {
    let files = [
        numbered(0..3, 20).trim_end().to_owned(),
        numbered(3..10, 20).replace('\n', "\r\n"),
        String::new(),
        numbered(10..11, 20),
        numbered(11..20, 20),
    ];
    for ranks in [1, 2, 3, 7, 23] {
        for rank in 0..ranks {
            let dataset = Scratch::new().share(&files, Share { rank, ranks }).unwrap();
            let expected: Vec<u64> = (u64::from(rank)..20).step_by(ranks as usize).collect();
            assert_eq!(everything(&dataset).keys, expected);
        }
    }
}

#[test]
fn a_pass_deals_each_record_once_and_resumes_anywhere() {
    let dataset = Scratch::new().train(numbered(0..20_123, 20_123));
    let pass = batches(&dataset, 1, Position::default());
    let mut keys: Vec<u64> = pass.iter().flat_map(|(_, keys)| keys.clone()).collect();
    keys.sort_unstable();
    assert!(keys.into_iter().eq(0..20_123));
    assert!(pass[..40].iter().all(|(_, keys)| keys.len() == 500));

    for step in [1, 17, 40] {
        assert_eq!(batches(&dataset, 1, pass[step].0), pass[step..]);
    }
    assert_ne!(batches(&dataset, 2, Position::default())[0].1, pass[0].1);
    assert_ne!(batches(&dataset, 1, Position::default().next_pass())[0].1, pass[0].1);
}

#[test]
fn a_sorted_file_larger_than_the_window_gives_mixed_batches() {
    // Nine windows of only four blocks each.
    let dataset = Scratch::new().train(numbered(0..21_000, 21_000));
    for (_, keys) in batches(&dataset, 1, Position::default()) {
        let positives = keys.iter().filter(|&&key| key >= 10_500).count();
        assert!((175..=325).contains(&positives), "{positives} of 500");
    }
}

#[test]
fn the_cache_is_reused_until_the_data_changes() {
    let scratch = Scratch::new();
    let inode = || {
        std::os::unix::fs::MetadataExt::ino(
            &fs::metadata(scratch.dir.path().join("trainer-0/train.cache")).unwrap(),
        )
    };
    let _held_open = scratch.train(PEOPLE);
    let first = inode();
    assert_eq!(everything(&scratch.train(PEOPLE)).labels, [0.0, 1.0, 1.0, 0.0]);
    assert_eq!(inode(), first);
    assert_eq!(
        everything(&scratch.train(PEOPLE.replacen("Oslo,0", "Oslo,1", 1))).labels,
        [1.0, 1.0, 1.0, 0.0]
    );
}

#[test]
fn no_damaged_byte_of_the_cache_is_used() {
    let scratch = Scratch::new();
    let path = scratch.dir.path().join("trainer-0/train.cache");
    let clean = everything(&scratch.train(PEOPLE));
    let intact = fs::read(&path).unwrap();
    let mut noticed_late = 0;
    for (offset, byte) in intact.iter().enumerate() {
        fs::write(&path, &intact).unwrap();
        File::options()
            .write(true)
            .open(&path)
            .unwrap()
            .write_all_at(&[byte ^ 1], offset as u64)
            .unwrap();
        // Damage to the summary means that the cache is not opened, and so is rebuilt at once.
        let fingerprint =
            fingerprint(&scratch.files("train", &[PEOPLE]), (None::<&str>, [""; 0], 0, 1));
        let Some(cache) = Cache::open(&path, &fingerprint) else { continue };
        let dataset = Dataset { cache };
        let (mut batch, mut position) = (Batch::default(), Position::default());
        match dataset.sampler(dataset.encoding(), Order::AsInFiles).fill(
            &mut batch,
            4,
            &mut position,
        ) {
            Ok(()) => assert_eq!(batch, clean, "offset {offset}"),
            Err(error) => {
                assert!(matches!(error, Error::DamagedCache { .. }) && !path.exists());
                noticed_late += 1;
            }
        }
    }
    // Four records of 28 bytes, the block's checksum, and two offsets.
    assert_eq!(noticed_late, 4 * 28 + 4 + 16);
}
