//! Writes and resets in the middle of a job, and reading what they take.

use std::collections::BTreeMap;

use outrigger_pserver::*;

use crate::cluster::*;

const MOMENTUM: Optimizer = Optimizer::Momentum { rate: 1.0, momentum: 0.5 };

fn reset(clear: bool, init: Option<Init>) -> Write {
    Write::Reset { table: 0, clear, initializer: init.map(|init| Initializer { init, seed: 9 }) }
}

/// The two values that hold an exported stamp.
fn stamp(idle_updates: u32, occurrences: u32) -> [f32; 2] {
    [f32::from_bits(idle_updates << 16 | occurrences), 0.0]
}

fn push_rows(client: &mut Client, keys: &[u64], values: &[f32]) {
    client.push(vec![rows_gradient(client, 0, keys, values)], 1, Vec::new).unwrap();
}

#[test]
fn writes_go_in_rank_order_and_list_order_before_any_gradient() {
    let cluster = Cluster::start(2);
    let mut clients =
        cluster.join(&Job::new(2, vec![sparse(1, 0.0, COUNTING), dense(2, 0.0, COUNTING)]));
    let rows = |client: &Client, keys: &[u64], value| {
        write(client, 0, Some(keys), &vec![value; keys.len()], Content::Weights)
    };
    // Rank 1 pushes first, and has no samples.
    let writes = vec![
        rows(&clients[1], &[2, 3], 30.0),
        rows(&clients[1], &[3], 40.0),
        write(&clients[1], 1, None, &[5.0, 6.0], Content::Weights),
    ];
    push_writes(&mut clients[1], StepKind::Update, writes).unwrap();
    let client = &mut clients[0];
    let gradients = vec![
        rows_gradient(client, 0, &[1, 3, 4], &[1.0; 3]),
        dense_gradient(client, 1, &[1.0, 2.0]),
    ];
    let mut step = Step::update(gradients, 1);
    step.writes = vec![
        rows(client, &[0], 10.0),
        reset(true, Some(Init::Constant(7.0))),
        rows(client, &[1, 2], 20.0),
    ];
    client.push_step(&step, Vec::new).unwrap();
    assert_eq!(pull_rows(client, 0, &[0, 1, 2, 3, 4]), [7.0, 19.0, 30.0, 39.0, 6.0]);
    assert_eq!(pull_dense(client, 1), [4.0, 4.0]);
    assert_eq!((client.step(), client.scan(0, None, 9).unwrap().total), (1, 4));
}

#[test]
fn a_clear_of_many_slices_drops_rows_and_counters_and_spares_the_checkpoint_before_it() {
    // The rows take 28 MB, so they go into a row file while the next step is applied.
    const ROWS: u64 = 100_000;
    const WIDTH: usize = 68;
    let mut cluster = Cluster::start(1);
    let table = with(sparse(WIDTH as u32, 0.0, COUNTING), |table| table.admit_after = 2);
    let mut client = cluster.join(&Job::new(1, vec![table])).remove(0);
    push_rows(&mut client, &[ROWS], &[1.0; WIDTH]);
    let values = Vec::from_iter((0..ROWS).flat_map(|key| [key as f32; WIDTH]));
    let rows = write(&client, 0, Some(&Vec::from_iter(0..ROWS)), &values, Content::Weights);
    push_writes(&mut client, StepKind::Save, vec![rows]).unwrap();
    let one_row = write(&client, 0, Some(&[5]), &[-1.0; WIDTH], Content::Weights);
    push_writes(&mut client, StepKind::Load, vec![reset(true, None), one_row]).unwrap();
    client.wait_until_saved().unwrap();

    let (saved, mut count) = (Checkpoint::newest_in(&[cluster.save_dir(0)]).unwrap(), 0);
    let check = |key, row: &[f32]| {
        count += u64::from(row == [key as f32; WIDTH]);
        Ok::<_, Error>(())
    };
    saved.rows(0, check).unwrap();
    assert_eq!((saved.step(), count), (2, ROWS));
    for _ in 0..2 {
        assert_eq!(scan(&mut client, 0), BTreeMap::from([(5, vec![-1.0; WIDTH])]));
        assert_eq!(client.scan_content(0, Content::Counters, None, 9).unwrap().total, 0);
        cluster.restart(0);
    }
}

#[test]
fn a_new_initializer_outlives_a_restart_and_a_warm_start() {
    let (job, normal) = (Job::new(1, vec![sparse(3, 1.0, COUNTING)]), Init::Normal { std: 2.0 });
    let (initializer, mut expected) = (Initializer { init: normal, seed: 9 }, [0.0; 3]);
    initializer.fill(8, 0, &mut expected);
    let mut cluster = Cluster::start(2);
    let mut client = cluster.join(&job).remove(0);
    assert_eq!(client.table_state(0).unwrap().initializer, Initializer::new(0, &job.tables[0]));
    push_rows(&mut client, &[7], &[1.0, 2.0, 3.0]);
    push_writes(&mut client, StepKind::Load, vec![reset(false, Some(normal))]).unwrap();
    client.finish(Vec::new).unwrap();
    (0..2).for_each(|shard| cluster.restart(shard));

    let (folders, next) = ([cluster.save_dir(0), cluster.save_dir(1)], Cluster::start(3));
    assert_eq!(
        Checkpoint::newest_in(&folders).unwrap().initializer(0).as_ref(),
        Some(&initializer)
    );
    let mut continued = next.join(&job).remove(0);
    continued.warm_start(&WarmStart::open(&folders).unwrap()).unwrap();
    for client in [&mut client, &mut continued] {
        assert_eq!(pull_rows(client, 0, &[7, 8]), [[0.0, -1.0, -2.0], expected].concat());
        assert_eq!(client.table_state(0).unwrap().initializer, initializer);
    }
}

#[test]
fn whole_rows_and_counters_are_read_as_a_write_takes_them() {
    let table = with(sparse(1, 10.0, MOMENTUM), |table| {
        (table.admit_after, table.evict_after) = (2, Some(3))
    });
    let job = Job::new(1, vec![table]);
    let clusters = [Cluster::start(2), Cluster::start(3)];
    let [mut client, mut copy] = clusters.each_ref().map(|cluster| cluster.join(&job).remove(0));
    // Key 1 gets a row and key 2 a counter, and both expire. Keys 3 and 4 get rows that stay.
    for keys in [&[1][..], &[1, 2, 3], &[3, 4], &[3, 4, 5], &[3, 6]] {
        push_rows(&mut client, keys, &vec![4.0; keys.len()]);
    }
    let rows = client.scan_content(0, Content::WholeRows, None, 99).unwrap();
    // Key 3 has had three gradients: v is 4, 6 and 7.
    let expected = [stamp(0, 0), [-7.0, 7.0], stamp(1, 0), [6.0, 4.0]].concat();
    assert_eq!((&rows.keys, &rows.values, rows.total), (&vec![3, 4], &expected, 2));
    let counters = client.scan_content(0, Content::Counters, None, 99).unwrap();
    assert_eq!(
        (&counters.keys, &counters.values),
        (&vec![5, 6], &[stamp(1, 1), stamp(0, 1)].concat())
    );
    assert_eq!(client.table_state(0).unwrap().updates, 5);

    let writes = [(rows, Content::WholeRows), (counters, Content::Counters)]
        .map(|(page, content)| write(&copy, 0, Some(&page.keys), &page.values, content));
    push_writes(&mut copy, StepKind::Load, writes.into()).unwrap();
    for client in [&mut client, &mut copy] {
        push_rows(client, &[3, 5], &[0.5, 1.0]);
        push_rows(client, &[7], &[1.0]);
        assert_eq!(scan(client, 0), BTreeMap::from([(3, vec![-11.0]), (5, vec![9.0])]));
    }
}

#[test]
fn a_dense_table_s_state_and_count_of_updates_can_be_read_and_written() {
    let cluster = Cluster::start(2);
    let adam = Optimizer::Adam { rate: 1.0, beta1: 0.5, beta2: 0.75, epsilon: 1e-30 };
    let mut client = cluster.join(&Job::new(1, vec![dense(2, 0.0, adam)])).remove(0);
    let planes = |client: &mut Client| {
        let wants =
            [Content::FirstState, Content::SecondState].map(|plane| Want::DenseState(0, plane));
        let pulled = client.pull(&wants).unwrap().values;
        Vec::from_iter(pulled.iter().flat_map(|plane| plane.as_slice::<f32>()).copied())
    };
    client.push(vec![dense_gradient(&client, 0, &[2.0, -4.0])], 1, Vec::new).unwrap();
    assert_eq!(planes(&mut client), [1.0, -2.0, 1.0, 4.0]);

    // After 1000 updates there is no bias to correct, so w -= m / √v.
    let values = client.arrange(0, None, &[4.0, 16.0]).unwrap();
    let mut step = Step::update(vec![dense_gradient(&client, 0, &[2.0, -4.0])], 1);
    step.writes.push(Write::Values { values, content: Content::SecondState, updates: Some(1000) });
    client.push_step(&step, Vec::new).unwrap();
    assert_eq!(planes(&mut client), [1.5, -3.0, 4.0, 16.0]);
    assert_eq!(pull_dense(&mut client, 0), [-1.75, 1.75]);
    assert_eq!(client.table_state(0).unwrap().updates, 1001);
}

#[test]
fn a_write_or_a_read_that_does_not_suit_its_table_is_refused() {
    let cluster = Cluster::start(1);
    let mut client = cluster
        .join(&Job::new(1, vec![sparse(2, 0.0, MOMENTUM), dense(1, 0.0, MOMENTUM)]))
        .remove(0);
    for (kind, write, words) in [
        (
            StepKind::Load,
            write(&client, 0, Some(&[1]), &[0.0; 2], Content::WholeRows),
            "needs 24 bytes",
        ),
        (StepKind::Load, write(&client, 1, None, &[0.0], Content::SecondState), "has no second"),
        (StepKind::Load, Write::Reset { table: 1, clear: true, initializer: None }, "is dense"),
        (StepKind::Load, reset(true, Some(Init::Constant(f32::NAN))), "must be finite"),
        (StepKind::Last, reset(true, None), "at most 0 writes"),
    ] {
        assert_fails(push_writes(&mut client, kind, vec![write]), Severity::Usage, &[words]);
    }
    assert_fails(client.arrange(0, Some(&[1, 1]), &[0.0; 4]), Severity::Usage, &["a key twice"]);
    assert_fails(client.arrange(0, Some(&[1, 2]), &[0.0; 3]), Severity::Usage, &["3 values"]);
    assert_fails(
        client.scan_content(0, Content::Counters, None, 1),
        Severity::Usage,
        &["no occurrence counts"],
    );
    assert_fails(
        client.pull(&[Want::DenseState(0, Content::WholeRows)]),
        Severity::Usage,
        &["is sparse"],
    );
    assert_fails(client.table_state(2), Severity::Usage, &["no table 2"]);
    assert_eq!(client.step(), 0);
}
