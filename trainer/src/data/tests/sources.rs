//! Several files, and their sharing among ranks.

use super::*;

#[test]
fn libsvm_ids_are_kept_exactly() {
    let text =
        "# note\n+1 2147483648:0.5 4294967297:2 # why\n-1\n-1 qid:3 7:0\t18446744073709551615:1 \n";
    let batch = read_all(&Scratch::new().train(text));
    assert_eq!(batch.labels, [1.0, 0.0, 0.0]);
    assert_eq!(batch.keys, [1 << 31, (1 << 32) + 1, u64::MAX]);
    assert_eq!(batch.weights, [0.5, 2.0, 1.0]);
    assert_eq!(batch.field_ends, [2, 2, 3]);
}

#[test]
fn ranks_share_out_every_line_once() {
    let scratch = Scratch::new();
    scratch.write("data/1", numbered(0..3, 20).trim_end());
    scratch.write("data/2", numbered(3..10, 20).replace('\n', "\r\n"));
    scratch.write("data/3", "");
    scratch.write("data/4", numbered(10..11, 20));
    scratch.write("data/5", gzip(numbered(11..20, 20).as_bytes()));
    for ranks in (1..=7).chain([23]) {
        for rank in 0..ranks {
            let dataset = scratch.share(&["data"], Share { rank, ranks }).unwrap();
            let expected: Vec<u64> = (u64::from(rank)..20).step_by(ranks as usize).collect();
            assert_eq!(read_all(&dataset).keys, expected);
        }
    }
}

#[test]
fn folders_and_globs_give_their_files_in_the_order_of_their_names() {
    let scratch = Scratch::new();
    scratch.write("data/b/part.txt", "1 3:1\n");
    scratch.write("data/a/part-1.txt", "1 2:1\n");
    scratch.write("data/a/part-0.txt", "0 1:1\n");
    scratch.write("data/a/.part-0.txt.crc", "\0");
    scratch.write("data/_SUCCESS", "done");
    for (names, keys) in [
        (&["data"][..], &[1, 2, 3][..]),
        (&["data/*"], &[1, 2, 3]),
        (&["data/*/part-?.txt"], &[1, 2]),
        (&["data/b", "data/a/*"], &[3, 1, 2]),
    ] {
        assert_eq!(read_all(&scratch.share(names, SINGLE_RANK).unwrap()).keys, keys, "{names:?}");
    }
    fs::create_dir(scratch.path("empty")).unwrap();
    assert_contains(
        &scratch.message(scratch.open("empty")),
        "empty: the folder holds no data files",
    );
    assert_contains(&scratch.message(scratch.open("data/*.csv")), "no file matches this pattern");
}

#[test]
fn the_save_dir_is_data_only_where_it_is_named() {
    let scratch = Scratch::new();
    scratch.write("data/a/1.csv", PEOPLE);
    scratch.write("data/out/2.csv", PEOPLE);
    scratch.write("data/out/more/3.csv", PEOPLE);
    let save_dir = scratch.path("data/a/../out");
    let digest = |name: &str| Files::pin(&[scratch.path(name)], Some(&save_dir));
    for (name, only) in [
        ("data", "data/a/1.csv"),
        ("data/*", "data/a/1.csv"),
        ("data/**/*.csv", "data/a/1.csv"),
        ("data/out/*.csv", "data/out/2.csv"),
        ("data/out/more", "data/out/more/3.csv"),
    ] {
        let found: Vec<_> = digest(name).unwrap().paths().map(PathBuf::from).collect();
        assert_eq!(found, [scratch.path(only)], "{name}");
    }
    assert_contains(&scratch.message(digest("data/out")), "this is the save_dir");
}

#[test]
fn each_file_of_a_table_may_be_saved_in_its_own_way() {
    let scratch = Scratch::new();
    scratch.write("data/0", "age,city,label\n20,Oslo,0\n");
    scratch.write("data/1", "label;age;city\nyes;40,0;Rome\n");
    scratch.write("data/2", "age,city,label\n");
    scratch.write("data/3", "20\tRome\t1\n40\tOslo\t0\n");
    assert_eq!(read_all(&scratch.open("data").unwrap()), read_all(&scratch.train(PEOPLE)));
}
