//! A warm start in which a dense matrix gets other columns.

use std::thread;

use outrigger_pserver::ColumnSource::{Earlier, Initial, Zero};
use outrigger_pserver::*;

use crate::cluster::*;

/// The shards and trainers of the second job. Most of these split the matrix within a row.
const CLUSTERS: [(usize, u32); 3] = [(1, 1), (3, 2), (5, 3)];

/// Makes a 2 × 4 matrix from a 2 × 3 one, and drops the middle column.
fn map() -> ColumnMap {
    ColumnMap { earlier_columns: 3, columns: vec![Earlier(2), Zero, Earlier(0), Initial] }
}

fn bias() -> Table {
    with(dense(2, 0.0, COUNTING), |table| table.name = "bias".into())
}

/// A finished job on two shards, in which a 2 × 3 matrix of tens has had one gradient.
fn earlier_job(optimizer: Optimizer, gradient: [f32; 6]) -> WarmStart {
    let cluster = Cluster::start(2);
    let tables = vec![dense(6, 10.0, optimizer), bias(), sparse(2, 0.0, COUNTING)];
    let mut client = cluster.join(&Job::new(1, tables)).remove(0);
    let gradients =
        vec![dense_gradient(&client, 0, &gradient), dense_gradient(&client, 1, &[-1.0, -2.0])];
    client.push(gradients, 1, Vec::new).unwrap();
    client.finish(Vec::new).unwrap();
    WarmStart::open(&[cluster.save_dir(0), cluster.save_dir(1)]).unwrap()
}

/// Continues with a matrix whose initial weights are 20, on each size of cluster. Expects its
/// weights before and after one more gradient, which reveals the optimizer state.
#[track_caller]
fn assert_continued_job(
    mut earlier: WarmStart,
    optimizer: Optimizer,
    gradient: [f32; 8],
    [before, after]: [[f32; 8]; 2],
) {
    earlier.map_columns("dense", map()).unwrap();
    for (shards, trainers) in CLUSTERS {
        let mut cluster = Cluster::start(shards);
        // The tables have changed places, so the map must follow the name.
        let mut clients =
            cluster.join(&Job::new(trainers, vec![bias(), dense(8, 20.0, optimizer)]));
        thread::scope(|scope| {
            for client in &mut clients {
                scope.spawn(|| client.warm_start(&earlier).unwrap());
            }
        });
        cluster.restart(shards - 1);
        let (first, others) = clients.split_first_mut().unwrap();
        assert_eq!(pull_dense(first, 0), [1.0, 2.0]);
        assert_eq!(pull_dense(first, 1), before, "{shards} shards");
        first.push(vec![dense_gradient(first, 1, &gradient)], 1, Vec::new).unwrap();
        others.iter_mut().for_each(|other| other.push(Vec::new(), 0, Vec::new).unwrap());
        assert_eq!(pull_dense(first, 1), after, "{shards} shards");
    }
}

#[test]
fn momentum_moves_with_its_column_and_new_columns_have_none() {
    let momentum = Optimizer::Momentum { rate: 1.0, momentum: 0.5 };
    let earlier = earlier_job(momentum, [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    // With no gradient, each weight moves by half of its first step.
    let before = [7.0, 0.0, 9.0, 20.0, 4.0, 0.0, 6.0, 20.0];
    let after = [5.5, 0.0, 8.5, 20.0, 1.0, 0.0, 4.0, 20.0];
    assert_continued_job(earlier, momentum, [0.0; 8], [before, after]);
}

#[test]
fn new_columns_start_from_the_new_table_s_adagrad_accumulator() {
    let adagrad =
        |initial_accumulator| Optimizer::Adagrad { rate: 5.0, epsilon: 1e-20, initial_accumulator };
    // The accumulators become the squares of this gradient, and each weight moves by 5.
    let earlier = earlier_job(adagrad(0.0), [4.0, 1.0, -8.0, -12.0, 1.0, 16.0]);
    // The old columns' steps are 5 × 6 / √(64 + 36) and the like, and the new ones' 5 × 4 / √(9 + 16).
    let gradient = [6.0, 4.0, 3.0, 4.0, 12.0, -4.0, 9.0, -4.0];
    let before = [15.0, 0.0, 5.0, 20.0, 5.0, 0.0, 15.0, 20.0];
    let after = [12.0, -4.0, 2.0, 16.0, 2.0, 4.0, 12.0, 24.0];
    assert_continued_job(earlier, adagrad(9.0), gradient, [before, after]);
}

#[test]
fn both_planes_of_ftrl_move_with_their_column() {
    let ftrl = Optimizer::Ftrl { rate: 20.0, beta: 0.0, l1: 8.0, l2: 0.0 };
    // Each n becomes g². A negative gradient takes its weight to 30. A positive one takes its
    // weight to 0, and leaves z = g − 10g / 20 − 8, which is −5 for 6 and −2 for 12.
    let earlier = earlier_job(ftrl, [6.0, 1.0, -3.0, -24.0, 1.0, 12.0]);
    let gradient = [4.0, 16.0, -8.0, 2.0, 16.0, -32.0, 32.0, -2.0];
    let before = [30.0, 0.0, 0.0, 20.0, 0.0, 0.0, 30.0, 20.0];
    // A weight of 30 moves by 20 × 4 / √(9 + 16) or the like. The zero weights that have a z become
    // (−8 + 13) × 20 / √(36 + 64) and (8 − 14) × 20 / √(144 + 256). New columns have no z or n.
    let after = [14.0, -10.0, 10.0, 0.0, -6.0, 15.0, 14.0, 40.0];
    assert_continued_job(earlier, ftrl, gradient, [before, after]);
}

#[test]
fn initial_columns_equal_those_of_the_new_job_without_a_warm_start() {
    let mut earlier = earlier_job(COUNTING, [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    earlier.map_columns("dense", map()).unwrap();
    let table = with(dense(8, 0.0, COUNTING), |table| table.init = Init::Normal { std: 1.0 });
    let job = with(Job::new(1, vec![table]), |job| job.seed = 99);
    let cluster = Cluster::start(3);
    let mut client = cluster.join(&job).remove(0);
    let fresh = pull_dense(&mut client, 0);
    let expected = [7.0, 0.0, 9.0, fresh[3], 4.0, 0.0, 6.0, fresh[7]];
    client.warm_start(&earlier).unwrap();
    assert_eq!(pull_dense(&mut client, 0), expected);

    let initializer = Initializer::new(99, &job.tables[0]);
    assert_eq!(map().weights(&[9.0, 8.0, 7.0, 6.0, 5.0, 4.0], &initializer), expected);
}

#[test]
fn a_trainer_that_restarts_between_two_planes_loads_the_rest() {
    let momentum = Optimizer::Momentum { rate: 1.0, momentum: 0.5 };
    let mut earlier = earlier_job(momentum, [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    earlier.map_columns("dense", map()).unwrap();
    let job = with(Job::new(1, vec![dense(8, 20.0, momentum)]), |job| {
        job.checkpoint_period = Period::Exactly(1)
    });
    // A load of the weights stands in for the first step of a trainer that was then killed.
    let cluster = Cluster::start(3);
    let mut killed = cluster.join(&job).remove(0);
    killed.load(vec![dense_gradient(&killed, 0, &[100.0; 8])], Vec::new).unwrap();
    pull_dense(&mut killed, 0);
    drop(killed);

    let mut client = cluster.client(0);
    assert_eq!(client.join(&job).unwrap().step, 1);
    assert_eq!(client.warm_start(&earlier).unwrap(), 2);
    client.push(vec![dense_gradient(&client, 0, &[0.0; 8])], 1, Vec::new).unwrap();
    assert_eq!(pull_dense(&mut client, 0), [98.5, 100.0, 99.5, 100.0, 97.0, 100.0, 98.0, 100.0]);
}

#[test]
fn a_map_that_does_not_fit_is_refused_and_one_that_does_sets_the_length() {
    let mut earlier = earlier_job(COUNTING, [0.0; 6]);
    for (table, earlier_columns, columns, problem) in [
        ("other", 3, vec![Zero], "no such table"),
        ("sparse", 2, vec![Zero], "not dense"),
        ("dense", 4, vec![Zero], "6 values do not make rows of 4"),
        ("dense", 0, vec![Zero], "at least one column"),
        ("dense", 3, vec![], "at least one column"),
        ("dense", 3, vec![Earlier(0), Earlier(3)], "no column 3 among 3"),
    ] {
        let result = earlier.map_columns(table, ColumnMap { earlier_columns, columns });
        assert_fails(result, Severity::Usage, &[table, problem]);
    }
    let (narrow, wide) = (dense(6, 0.0, COUNTING), dense(8, 0.0, COUNTING));
    assert_eq!(earlier.match_table(&narrow).unwrap(), Some(0));
    assert_fails(earlier.match_table(&wide), Severity::Usage, &["len: 6", "len: 8"]);

    earlier.map_columns("dense", map()).unwrap();
    assert_eq!(earlier.match_table(&wide).unwrap(), Some(0));
    assert_fails(earlier.match_table(&narrow), Severity::Usage, &["len: 8 } with its columns"]);
}
