//! A job's files are fixed when it begins.

use std::fs::File;

use super::*;

fn find(scratch: &Scratch, names: &[&str], pinned: &[PinnedFile]) -> Result<Vec<PathBuf>> {
    let paths: Vec<_> = names.iter().map(|name| scratch.path(name)).collect();
    let files =
        Files::find_pinned(&paths, None, pinned, crate::option_names::TRAIN_DATA, "the job")?;
    Ok(files.paths().map(PathBuf::from).collect())
}

#[test]
fn a_file_that_arrives_later_is_not_part_of_the_job() {
    let scratch = Scratch::new();
    let own = [scratch.write("logs/2", PEOPLE), scratch.write("logs/4", "x,label\n1,0\n")];
    let pinned = Files::pin(&[scratch.path("logs")], None).unwrap().pins();
    scratch.write("logs/1", "x,label\n2,1\n");
    scratch.write("logs/3", &gzip(PEOPLE.as_bytes())[..12]);
    scratch.write("logs/5", PEOPLE);
    for name in ["logs", "logs/*"] {
        assert_eq!(find(&scratch, &[name], &pinned).unwrap(), own);
    }
    let named = find(&scratch, &["logs/2", "logs/4", "logs/5"], &pinned);
    assert_contains(
        &scratch.message(named),
        "the job has train_data file 3 unset, but this run has logs/5",
    );

    fs::rename(scratch.path("logs"), scratch.path("moved")).unwrap();
    assert_eq!(find(&scratch, &["moved"], &pinned).unwrap().len(), 2);
    scratch.write("moved/4", "x,label\n1,1\n");
    assert_contains(
        &scratch.message(find(&scratch, &["moved"], &pinned)),
        "train_data file 2 logs/4, of 12 bytes",
    );
}

#[test]
fn a_file_that_changes_between_its_digest_and_its_last_row_is_refused() {
    let scratch = Scratch::new();
    let read_after = |change: &dyn Fn(&PathBuf)| {
        let path = scratch.write("train", PEOPLE);
        File::open(&path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        let files = Files::pin(std::slice::from_ref(&path), None).unwrap();
        change(&path);
        Dataset::for_training(
            &files,
            &scratch.request,
            EncodingSource::Inferred(None),
            SINGLE_RANK,
            &scratch.folder(),
        )
    };
    for text in
        [&PEOPLE[..35], &PEOPLE[..30], &PEOPLE.replace("20", "30"), &format!("{PEOPLE}9,Oslo,1\n")]
    {
        let outcome = read_after(&|path| fs::write(path, text).unwrap());
        assert_contains(&scratch.message(outcome), "train: the file changed while it was read");
        assert!(!scratch.path("trainer-0/train.cache").exists());
    }
    assert!(read_after(&|path| fs::hard_link(path, scratch.path("link")).unwrap()).is_ok());
}
