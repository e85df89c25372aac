//! Rates and other options that a push gives for one step.

use outrigger_pserver::*;

use crate::cluster::*;

fn values(optimizer: Optimizer) -> Hyperparameters {
    dense(1, 0.0, optimizer).hyperparameters()
}

/// Pushes a gradient for table 0, which has one value, with these hyperparameters.
fn push(
    client: &mut Client,
    gradient: f32,
    samples: u64,
    given: &[(usize, Hyperparameters)],
) -> Result<(), Error> {
    let mut step = Step::update(vec![dense_gradient(client, 0, &[gradient])], samples);
    step.hyperparameters = given.into();
    client.push_step(&step, Vec::new)
}

#[test]
fn values_count_for_one_step_under_the_schedule_and_survive_a_replay() {
    let mut cluster = Cluster::start(2);
    let momentum = |rate, momentum| Optimizer::Momentum { rate, momentum };
    let halved = Schedule { warmup: 0, decay: Decay::Steps(vec![(1, 0.5)]) };
    let table = with(dense(1, 16.0, momentum(2.0, 0.5)), |table| table.schedule = halved);
    let mut client = cluster.join(&Job::new(1, vec![table])).remove(0);
    let regularized =
        with(values(momentum(1.0, 0.25)), |values| (values.l2, values.clip) = (0.5, Some(1.0)));
    for (gradient, given, expected) in [
        // v = 2, and w = 16 - 0.5 * 4 * 2.
        (2.0, Some(values(momentum(4.0, 0.5))), 12.0),
        // The job's values again: v = 1 + 3, and w = 12 - 0.5 * 2 * 4.
        (3.0, None, 8.0),
        // A rate of 0 still moves the state: v = 2 + 6.
        (6.0, Some(values(momentum(0.0, 0.5))), 8.0),
        // g = 1 + 0.5 * 8, v = 2 + 5, and w = 8 - 0.5 * 7.
        (100.0, Some(regularized), 4.5),
    ] {
        push(&mut client, gradient, 1, given.map(|given| (0, given)).as_slice()).unwrap();
        assert_eq!(pull_dense(&mut client, 0), [expected]);
    }
    (0..2).for_each(|shard| cluster.restart(shard));
    assert_eq!(pull_dense(&mut client, 0), [4.5]);
    assert_eq!(client.stats().replayed_steps, 8);
}

#[test]
fn only_ranks_with_samples_must_agree_and_on_every_table() {
    let mut cluster = Cluster::start(1);
    let mut clients =
        cluster.join(&Job::new(3, vec![dense(1, 0.0, COUNTING), sparse(1, 0.0, COUNTING)]));
    let sgd = |rate| values(Optimizer::Sgd { rate });
    push(&mut clients[0], 0.0, 0, &[(0, sgd(100.0))]).unwrap();
    push(&mut clients[1], 1.0, 1, &[(0, sgd(3.0))]).unwrap();
    push(&mut clients[2], 3.0, 1, &[(0, sgd(3.0)), (1, sgd(1.0))]).unwrap();
    assert_eq!(pull_dense(&mut clients[0], 0), [-6.0]);

    // No rank has a gradient for the table on which they differ.
    clients.iter_mut().for_each(|client| drop(client.pull(&[]).unwrap()));
    push(&mut clients[0], 0.0, 0, &[]).unwrap();
    push(&mut clients[1], 1.0, 1, &[]).unwrap();
    push(&mut clients[2], 1.0, 1, &[(1, sgd(0.25))]).unwrap();
    let line = "in step 1, the rate of table \"sparse\" is 1 for rank 1 but 0.25 for rank 2";
    assert_fails(clients[0].pull(&[]), Severity::Usage, &[line]);
    assert_fails(cluster.wait(0), Severity::Usage, &[line]);
}

#[test]
fn impossible_values_are_refused_and_leave_the_step_open() {
    let cluster = Cluster::start(1);
    let mut client = cluster.join(&Job::new(1, vec![dense(1, 0.0, COUNTING)])).remove(0);
    let plain = values(COUNTING);
    let adagrad = Optimizer::Adagrad { rate: 1.0, epsilon: 1.0, initial_accumulator: 0.0 };
    for (given, words) in [
        (
            vec![(0, values(Optimizer::Momentum { rate: 1.0, momentum: 0.5 }))],
            "a momentum from the start",
        ),
        (vec![(0, values(adagrad))], "has the optimizer sgd, and cannot take a step with adagrad"),
        (vec![(0, values(Optimizer::Sgd { rate: f32::NAN }))], "rate must be 0 or more"),
        (vec![(0, with(plain, |values| values.clip = Some(0.0)))], "clip must be above 0"),
        (vec![(0, plain), (0, plain)], "twice"),
        (vec![(1, plain)], "no table 1"),
    ] {
        assert_fails(push(&mut client, 1.0, 1, &given), Severity::Usage, &[words]);
    }
    push(&mut client, 1.0, 1, &[]).unwrap();
    assert_eq!((client.step(), pull_dense(&mut client, 0)), (1, vec![-1.0]));
}

#[test]
fn a_step_may_have_a_gradient_writes_and_values_for_each_of_1024_tables() {
    let mut cluster = Cluster::start(2);
    let ftrl = |rate| Optimizer::Ftrl { rate, beta: 1.0, l1: 1e-30, l2: 1e-30 };
    let table =
        |index: usize| with(sparse(1, 0.0, ftrl(1.0)), |table| table.name = index.to_string());
    let mut client = cluster.join(&Job::new(1, (0..1024).map(table).collect())).remove(0);
    let mut step = Step::update(Vec::new(), 1);
    let keys = Vec::from_iter(0..300);
    for table in 0..1024 {
        step.gradients.push(rows_gradient(&client, table, &keys, &[3.0; 300]));
        let initializer = Some(Initializer { init: Init::Constant(-1.0), seed: u64::MAX });
        step.writes.push(Write::Reset { table, clear: true, initializer });
        let values = client.arrange(table, Some(&keys), &[5000.0; 300]).unwrap();
        step.writes.push(Write::Values {
            values,
            content: Content::Weights,
            updates: Some(u64::MAX),
        });
        let given = with(self::values(ftrl(4.0 * table as f32)), |given| {
            (given.l2, given.clip) = (1e-30, Some(9.0))
        });
        step.hyperparameters.push((table, given));
    }
    client.push_step(&step, Vec::new).unwrap();
    cluster.restart(0);
    for table in [0, 199, 200, 1023] {
        // w -= rate / (beta + √9) * 3
        let expected = 5000.0 - 3.0 * table as f32;
        assert_eq!(pull_rows(&mut client, table, &[0, 299, 300]), [expected, expected, -1.0]);
    }
}
