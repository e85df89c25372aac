//! Reading checkpoints without a job.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use outrigger_pserver::*;

use crate::cluster::*;

const LEN: usize = 900_001;
const ROWS: u64 = 30_000;

/// After `n` steps, value `i` of either table is `n * i`. Checkpoints 2, 4 and 6 hold 2, 4 and 5.
fn finished(shards: usize) -> (Cluster, Vec<PathBuf>) {
    let stateful = Optimizer::Momentum { rate: 1.0, momentum: 0.0 };
    let tables = vec![sparse(2, 0.0, stateful), dense(LEN as u64, 0.0, stateful)];
    let cluster = Cluster::start(shards);
    let job = with(Job::new(1, tables), |job| job.checkpoint_period = Period::Exactly(2));
    let mut client = cluster.join(&job).remove(0);
    let values: Vec<_> = (0..LEN).map(|index| -(index as f32)).collect();
    for _ in 0..5 {
        let rows =
            rows_gradient(&client, 0, &Vec::from_iter(0..ROWS), &values[..2 * ROWS as usize]);
        client.push(vec![rows, dense_gradient(&client, 1, &values)], 1, Vec::new).unwrap();
    }
    client.finish(Vec::new).unwrap();
    let directories = (0..shards).rev().map(|shard| cluster.save_dir(shard)).collect();
    (cluster, directories)
}

#[track_caller]
fn assert_holds(checkpoint: &Checkpoint, updates: u64) {
    let (mut whole, mut rows) = (Vec::<f32>::new(), BTreeMap::new());
    let keep = |piece: &[f32]| {
        whole.extend(piece);
        Ok::<_, Error>(())
    };
    checkpoint.dense(1, keep).unwrap();
    let keep = |key, row: &[f32]| {
        assert_eq!(rows.insert(key, row.to_vec()), None);
        Ok::<_, Error>(())
    };
    checkpoint.rows(0, keep).unwrap();
    let expected = |len| (0..len).map(|index| (updates * index) as f32);
    assert_eq!((checkpoint.updates(), checkpoint.row_count(0)), (updates, ROWS));
    assert!(whole.into_iter().eq(expected(LEN as u64)));
    assert!(rows.into_values().flatten().eq(expected(2 * ROWS)));
}

#[test]
fn the_newest_version_is_read_beside_live_shards_and_after_its_deletion() {
    let (cluster, directories) = finished(3);
    let checkpoint = Checkpoint::newest_in(&directories).unwrap();
    cluster.files(1, "checkpoint").iter().for_each(|file| fs::remove_file(file).unwrap());
    assert_eq!((checkpoint.step(), checkpoint.is_finished()), (6, true));
    assert_holds(&checkpoint, 5);
}

#[test]
fn the_second_copy_or_parity_stands_in_for_any_one_file_and_no_folder_changes() {
    for shards in [1, 2] {
        let (mut cluster, directories) = finished(shards);
        (0..shards).for_each(|shard| cluster.stop(shard));
        let id = WarmStart::open(&directories).unwrap().id();
        for file in ["checkpoint", "parity"].into_iter().flat_map(|it| cluster.files(0, it)) {
            let intact = fs::read(&file).unwrap();
            let flipped = with(intact.clone(), |bytes| bytes[intact.len() / 2] ^= 1);
            for damaged in [Some(flipped), None] {
                match &damaged {
                    Some(bytes) => fs::write(&file, bytes).unwrap(),
                    None => fs::remove_file(&file).unwrap(),
                }
                assert_holds(&Checkpoint::newest_in(&directories).unwrap(), 5);
                assert_eq!(WarmStart::open(&directories).unwrap().id(), id, "{file:?}");
                assert!(fs::read(&file).ok() == damaged);
            }
            fs::write(&file, intact).unwrap();
        }
    }
}

#[test]
fn a_second_copy_stands_in_for_a_whole_folder() {
    let (cluster, _) = finished(2);
    for shard in 0..2 {
        assert_holds(&Checkpoint::newest_in(&[cluster.save_dir(shard)]).unwrap(), 5);
    }
}

#[test]
fn without_copies_damage_leads_to_an_earlier_version_until_there_is_none() {
    let (cluster, directories) = finished(2);
    cluster.delete_copies();
    let damage = |shard, file: usize, change: fn(&mut Vec<u8>)| {
        let path = &cluster.files(shard, "checkpoint")[file];
        let mut bytes = fs::read(path).unwrap();
        change(&mut bytes);
        fs::write(path, bytes).unwrap();
    };
    damage(1, 2, |bytes| bytes[2_000_000] ^= 1);
    assert_holds(&Checkpoint::newest_in(&directories).unwrap(), 4);
    damage(0, 1, Vec::clear);
    assert_holds(&Checkpoint::newest_in(&directories).unwrap(), 2);
    damage(1, 0, |bytes| bytes.truncate(bytes.len() - 1));
    let refused = Checkpoint::newest_in(&directories).map(drop);
    assert_fails(refused, Severity::Fatal, &["no intact checkpoint of one step"]);
    assert!(cluster.files(1, "damaged").is_empty());
}

#[test]
fn folders_that_are_not_one_whole_run_are_refused_by_name() {
    let ((cluster, _), (twin, _)) = (finished(2), finished(2));
    cluster.delete_copies();
    let (first, second) = (cluster.save_dir(0), cluster.save_dir(1));
    let (empty, absent) = (tempfile::tempdir().unwrap(), first.join("absent"));
    for (directories, words) in [
        (vec![&first], "shard 1 of 2 is missing"),
        (vec![&second], "shard 0 of 2 is missing"),
        (vec![&first, &second, &first], "are both shard 0 of 2"),
        (vec![&first, &twin.save_dir(1)], "different runs"),
        (vec![&first, &empty.path().to_owned()], "holds no checkpoints"),
        (vec![&absent], "cannot list"),
    ] {
        assert_fails(Checkpoint::newest_in(&directories).map(drop), Severity::Usage, &[words]);
    }
    let shard_folder = cluster.files(0, "checkpoint")[0].parent().unwrap().to_owned();
    for directories in [&[shard_folder, second][..], &[first.parent().unwrap().to_owned()]] {
        assert_eq!(Checkpoint::newest_in(directories).unwrap().step(), 6);
    }
}
