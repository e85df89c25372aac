//! What pushes do to tables, and what pulls and scans give back.

use outrigger_pserver::*;

use crate::cluster::*;

const OPTIMIZERS: [Optimizer; 5] = [
    Optimizer::Sgd { rate: 0.5 },
    Optimizer::Momentum { rate: 0.5, momentum: 0.75 },
    Optimizer::Adagrad { rate: 0.5, epsilon: 0.125, initial_accumulator: 0.25 },
    Optimizer::Adam { rate: 0.5, beta1: 0.75, beta2: 0.875, epsilon: 0.125 },
    Optimizer::Ftrl { rate: 0.5, beta: 0.25, l1: 0.75, l2: 0.125 },
];
const L2: f32 = 0.25;
const CLIP: f32 = 1.5;

/// The documented formula in f64, from a weight of 1. `None` is an update that leaves the value out.
fn by_formula(optimizer: Optimizer, is_regularized: bool, gradients: &[Option<f64>]) -> f64 {
    let (mut w, mut first, mut second, mut beta1_t, mut beta2_t) = (1.0, 0.0, 0.0, 1.0, 1.0);
    // FTRL as the paper has it, from the `z` that stands for a weight of 1.
    let mut z = -(0.25 / 0.5 + 0.125) - 0.75;
    for g in gradients {
        (beta1_t, beta2_t) = (beta1_t * 0.75, beta2_t * 0.875);
        let Some(mut g) = *g else { continue };
        if is_regularized {
            g = g.clamp((-CLIP).into(), CLIP.into()) + f64::from(L2) * w;
        }
        if let Optimizer::Ftrl { .. } = optimizer {
            z += g - (f64::sqrt(first + g * g) - f64::sqrt(first)) / 0.5 * w;
            first += g * g;
            w = (z.clamp(-0.75, 0.75) - z) / ((0.25 + first.sqrt()) / 0.5 + 0.125);
            continue;
        }
        w -= 0.5
            * match optimizer {
                Optimizer::Sgd { .. } => g,
                Optimizer::Momentum { .. } => {
                    first = 0.75 * first + g;
                    first
                }
                Optimizer::Adagrad { .. } => {
                    first += g * g;
                    g / (f64::sqrt(0.25 + first) + 0.125)
                }
                _ => {
                    (first, second) = (0.75 * first + 0.25 * g, 0.875 * second + 0.125 * g * g);
                    f64::sqrt(1.0 - beta2_t) / (1.0 - beta1_t) * first / (second.sqrt() + 0.125)
                }
            };
    }
    w
}

#[test]
fn each_optimizer_follows_its_formula_on_both_kinds_of_table() {
    let cases =
        OPTIMIZERS.into_iter().flat_map(|optimizer| [(optimizer, false), (optimizer, true)]);
    for (optimizer, is_regularized) in cases {
        let cluster = Cluster::start(3);
        let mut job = Job::new(2, vec![dense(2, 1.0, optimizer), sparse(1, 1.0, optimizer)]);
        if is_regularized {
            job.tables.iter_mut().for_each(|table| (table.l2, table.clip) = (L2, Some(CLIP)));
        }
        let mut clients = cluster.join(&job);
        // Divided by 4 samples, these sums make the gradients 1, -2, 0.5, 3 and -1.
        for (step, (a, b)) in [(1.0, 3.0), (-6.0, -2.0), (4.0, -2.0), (2.0, 10.0), (-1.0, -3.0)]
            .into_iter()
            .enumerate()
        {
            let (keys, rows) = ([7, 7, 9], [a - 5.0, 5.0, a + b]);
            let count = if step % 2 == 0 { 3 } else { 2 };
            let first = vec![
                dense_gradient(&clients[0], 0, &[a, -a]),
                rows_gradient(&clients[0], 1, &keys[..count], &rows[..count]),
            ];
            let second = vec![
                dense_gradient(&clients[1], 0, &[b, -b]),
                rows_gradient(&clients[1], 1, &[7], &[b]),
            ];
            clients[0].push(first, 1, Vec::new).unwrap();
            clients[1].push(second, 3, Vec::new).unwrap();
        }
        let every_step = [1.0, -2.0, 0.5, 3.0, -1.0].map(Some);
        let negated = every_step.map(|g| g.map(|g: f64| -g));
        let expected = [
            every_step,
            negated,
            every_step,
            [Some(1.0), None, Some(0.5), None, Some(-1.0)],
            [None; 5],
        ];
        let found =
            [pull_dense(&mut clients[0], 0), pull_rows(&mut clients[1], 1, &[7, 9, 11])].concat();
        for (found, gradients) in found.into_iter().zip(expected) {
            assert!(
                (f64::from(found) - by_formula(optimizer, is_regularized, &gradients)).abs() < 1e-6,
                "{optimizer:?} on {gradients:?}: {found}"
            );
        }
    }
}

#[test]
fn ftrl_holds_a_weight_at_zero_until_its_gradients_outweigh_l1() {
    // With a vast `beta`, the step is 1 throughout.
    let ftrl = Optimizer::Ftrl { rate: 1e12, beta: 1e12, l1: 2.0, l2: 0.0 };
    let cluster = Cluster::start(1);
    let mut client = cluster.join(&Job::new(1, vec![dense(1, 0.0, ftrl)])).remove(0);
    client.load(vec![dense_gradient(&client, 0, &[3.0])], Vec::new).unwrap();
    // `z` starts at -5, and is -4, -1, 1, 3, 0 and -2.5.
    let weights = [1.0, 3.0, 2.0, 2.0, -3.0, -2.5].map(|gradient| {
        client.push(vec![dense_gradient(&client, 0, &[gradient])], 1, Vec::new).unwrap();
        pull_dense(&mut client, 0)[0]
    });
    assert_eq!(weights, [2.0, 0.0, 0.0, -1.0, 0.0, 0.5]);
}

#[test]
fn a_rate_changes_at_its_step_on_every_shard_whatever_restarts() {
    let schedule = Schedule { warmup: 0, decay: Decay::Steps(vec![(10, 0.25)]) };
    let tables = [dense(3, 0.0, COUNTING), sparse(1, 0.0, COUNTING)]
        .map(|table| with(table, |table| table.schedule = schedule.clone()));
    let job = with(Job::new(1, tables.into()), |job| job.checkpoint_period = Period::Exactly(8));
    let (mut cluster, keys) = (Cluster::start(3), Vec::from_iter(0..20));
    let mut client = cluster.join(&job).remove(0);
    client.load(Vec::new(), Vec::new).unwrap();
    for step in 1..=14 {
        let mut gradients = vec![dense_gradient(&client, 0, &[-1.0; 3])];
        // The schedule counts the job's updates, even for a table that was not pushed in some of them.
        gradients.extend((step >= 9).then(|| rows_gradient(&client, 1, &keys, &[-1.0; 20])));
        client.push(gradients, 1, Vec::new).unwrap();
        if step == 10 {
            assert_eq!(pull_dense(&mut client, 0), [9.25; 3]);
        } else if step == 12 {
            cluster.restart(1);
        }
    }
    assert_eq!(pull_dense(&mut client, 0), [10.25; 3]);
    assert_eq!(pull_rows(&mut client, 1, &keys), [2.25; 20]);
    assert_eq!(client.stats().reconnects, 1);
}

#[test]
fn impossible_options_are_refused_by_name() {
    let cluster = Cluster::start(1);
    let changed = |change: fn(&mut Table)| with(dense(1, 0.0, COUNTING), change);
    for (table, words) in [
        (changed(|table| table.l2 = f32::NAN), "l2 must"),
        (changed(|table| table.clip = Some(0.0)), "clip must"),
        (changed(|table| table.schedule.decay = Decay::Steps(vec![(2, 1.0); 2])), "must rise"),
        (changed(|table| table.schedule.decay = Decay::InverseSqrt { steps: 0 }), "1 step"),
        (changed(|table| table.schedule.decay = Decay::Linear { steps: 5, floor: 2.0 }), "floor"),
        (dense(1, 0.0, Optimizer::Ftrl { rate: 1.0, beta: 1.0, l1: -1.0, l2: 0.0 }), "optimizer"),
    ] {
        let refused = cluster.client(0).join(&Job::new(1, vec![table]));
        assert_fails(refused, Severity::Usage, &[r#"table "dense""#, words]);
    }
}

#[test]
fn a_key_with_no_row_reads_as_zeros_among_the_stored_rows() {
    let cluster = Cluster::start(1);
    let mut client = cluster.join(&Job::new(1, vec![sparse(1, 5.0, COUNTING)])).remove(0);
    client.push(vec![rows_gradient(&client, 0, &[1], &[1.0])], 1, Vec::new).unwrap();
    let keys = client.route(&[1, 2]).unwrap();
    let pulled = client.pull(&[Want::StoredRows(0, &keys), Want::Rows(0, &keys)]).unwrap();
    assert_eq!(pulled.values[0].as_slice::<f32>(), [4.0, 0.0]);
    assert_eq!(pulled.values[1].as_slice::<f32>(), [4.0, 5.0]);
}

#[test]
fn ranks_are_added_in_their_order_whatever_the_order_of_arrival() {
    for arrival in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let cluster = Cluster::start(1);
        let mut clients =
            cluster.join(&Job::new(3, vec![dense(1, 0.0, COUNTING), sparse(1, 0.0, COUNTING)]));
        for rank in arrival {
            let (client, value) = (&mut clients[rank], [[1e8, -1e8, 1.0][rank]]);
            let gradients =
                vec![dense_gradient(client, 0, &value), rows_gradient(client, 1, &[5], &value)];
            client.push(gradients, (rank == 0).into(), Vec::new).unwrap();
        }
        // If the 1 were added to either large value first, it would be lost.
        assert_eq!(
            [pull_dense(&mut clients[0], 0), pull_rows(&mut clients[0], 1, &[5])],
            [[-1.0], [-1.0]]
        );
    }
}

#[test]
fn extreme_keys_stay_distinct_through_pull_checkpoint_and_scan() {
    let keys = [0, 1, 1 << 32, (1 << 53) + 1, 1 << 63, u64::MAX];
    let mut cluster = Cluster::start(3);
    let job = Job::new(1, vec![sparse(1, 0.0, COUNTING)]);
    let mut client = cluster.join(&job).remove(0);
    client
        .push(
            vec![rows_gradient(&client, 0, &keys, &[-1.0, -2.0, -3.0, -4.0, -5.0, -6.0])],
            1,
            Vec::new,
        )
        .unwrap();
    client.finish(Vec::new).unwrap();
    drop(client);

    (0..3).for_each(|shard| cluster.restart(shard));
    let mut client = cluster.join(&job).remove(0);
    assert_eq!(pull_rows(&mut client, 0, &keys), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    assert_eq!(pull_rows(&mut client, 0, &[2]), [0.0]);
    let rows = client.scan(0, None, 100).unwrap();
    assert_eq!(
        (rows.keys, rows.values, rows.total),
        (keys.to_vec(), vec![1.0, 2.0, 3.0, 4.0, 5.0, 6.0], 6)
    );
    assert!(client.scan(0, Some(u64::MAX), 100).unwrap().keys.is_empty());
}

#[test]
fn a_scan_pages_through_a_growing_table_in_key_order() {
    let cluster = Cluster::start(3);
    let mut options = ClientOptions::new(cluster.addresses[..1].to_vec(), 0);
    options.sparse_shards = cluster.addresses[1..].to_vec();
    let mut client = Client::connect(&options, &cluster.options).unwrap();
    client.join(&Job::new(1, vec![sparse(8, 0.0, COUNTING)])).unwrap();
    for (from, to) in [(0, 50_000), (50_000, 50_010), (50_010, 90_000)] {
        let keys: Vec<u64> = (from..to).rev().collect();
        let values: Vec<f32> = keys.iter().flat_map(|&key| [-(key as f32); 8]).collect();
        client.push(vec![rows_gradient(&client, 0, &keys, &values)], 1, Vec::new).unwrap();

        let mut next = 0;
        while let page = client.scan(0, u64::checked_sub(next, 1), 7001).unwrap()
            && !page.keys.is_empty()
        {
            assert!(page.keys.len() <= 7001 && page.total == to);
            for (key, row) in page.keys.iter().zip(page.values.chunks(8)) {
                assert_eq!((*key, row), (next, &[next as f32; 8][..]));
                next += 1;
            }
        }
        assert_eq!(next, to);
    }
}

#[test]
fn large_tables_get_the_same_bits_on_any_number_of_shards() {
    const LEN: usize = 1_300_001;
    let train = |shards| {
        let random = |table: Table| with(table, |table| table.init = Init::Uniform { bound: 1.0 });
        let tables = vec![
            random(dense(LEN as u64, 0.0, OPTIMIZERS[3])),
            random(sparse(3, 0.0, OPTIMIZERS[3])),
        ];
        let cluster = Cluster::start(shards);
        let mut clients = cluster.join(&Job::new(2, tables));
        let keys: Vec<u64> = (0..60_000).collect();
        for _ in 0..2 {
            for (client, keys) in clients.iter_mut().zip([&keys[..40_000], &keys[20_000..]]) {
                let (weights, rows) = (pull_dense(client, 0), pull_rows(client, 1, keys));
                client.push_part(vec![rows_gradient(client, 1, keys, &rows)]).unwrap();
                client.push(vec![dense_gradient(client, 0, &weights)], 3, Vec::new).unwrap();
            }
        }
        [pull_dense(&mut clients[0], 0), pull_rows(&mut clients[0], 1, &keys)].concat()
    };
    let alone = train(1);
    assert_eq!(alone.len(), LEN + 180_000);
    for shards in [2, 5] {
        assert!(
            bytemuck::cast_slice::<_, u32>(&train(shards))
                == bytemuck::cast_slice::<_, u32>(&alone),
            "{shards} shards"
        );
    }
}

#[test]
fn a_load_replaces_weights_and_neither_it_nor_an_empty_step_is_an_update() {
    let cluster = Cluster::start(2);
    let mut clients =
        cluster.join(&Job::new(2, vec![dense(3, 0.0, OPTIMIZERS[1]), sparse(1, 0.0, COUNTING)]));
    let values = vec![
        dense_gradient(&clients[0], 0, &[1.0, 2.0, 3.0]),
        rows_gradient(&clients[0], 1, &[4], &[5.0]),
    ];
    clients[0].load(values, Vec::new).unwrap();
    clients[1].load(Vec::new(), Vec::new).unwrap();
    for weight in [2, 0] {
        for client in &mut clients {
            client.push(vec![dense_gradient(client, 0, &[4.0; 3])], weight, Vec::new).unwrap();
        }
    }
    assert_eq!(
        [pull_dense(&mut clients[1], 0), pull_rows(&mut clients[1], 1, &[4])].concat(),
        [0.0, 1.0, 2.0, 5.0]
    );
    let pulled = clients[0].pull(&[]).unwrap();
    assert_eq!((pulled.step_weight, pulled.total_weight, pulled.updates), (0, 4, 1));
}

#[test]
fn a_new_row_with_a_zero_gradient_stays_finite() {
    let adagrad = Optimizer::Adagrad { rate: 1.0, epsilon: 1e-10, initial_accumulator: 0.0 };
    let ftrl = Optimizer::Ftrl { rate: 1.0, beta: 0.0, l1: 0.1, l2: 0.0 };
    for optimizer in [adagrad, ftrl, OPTIMIZERS[3], OPTIMIZERS[4]] {
        let cluster = Cluster::start(1);
        let mut client = cluster.join(&Job::new(1, vec![sparse(1, 2.0, optimizer)])).remove(0);
        client.push(vec![rows_gradient(&client, 0, &[1], &[0.0])], 1, Vec::new).unwrap();
        assert_eq!(pull_rows(&mut client, 0, &[1]), [2.0]);
    }
}

#[test]
fn a_gradient_that_is_not_finite_ends_every_process_and_reaches_no_checkpoint() {
    for poison in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        let mut cluster = Cluster::start(2);
        let job = with(Job::new(2, vec![dense(2, 1.0, COUNTING)]), |job| {
            job.checkpoint_period = Period::Exactly(1)
        });
        let mut clients = cluster.join(&job);
        let (large, bad) = (
            dense_gradient(&clients[0], 0, &[f32::MAX, 0.0]),
            dense_gradient(&clients[1], 0, &[0.0, poison]),
        );
        clients[0].push(vec![large], 1, Vec::new).unwrap();
        let words = ["rank 1", "step 0", r#"table "dense" is not finite"#];
        let own = clients[1].push(vec![bad], 1, Vec::new);
        assert_eq!(kind_and_origin(&own), (FailureKind::NonFinite, None));
        assert_fails(own, Severity::Fatal, &words);
        let from_rank_1 = (FailureKind::NonFinite, Some(Origin::Rank(1)));
        let heard = clients[0].pull(&[]);
        assert_eq!(kind_and_origin(&heard), from_rank_1);
        assert_fails(heard, Severity::Fatal, &words);
        for shard in 0..2 {
            let heard = cluster.wait(shard);
            assert_eq!(kind_and_origin(&heard), from_rank_1);
            assert_fails(heard, Severity::Fatal, &words);
            cluster.restart(shard);
        }
        assert_eq!(pull_dense(&mut cluster.join(&job)[0], 0), [1.0, 1.0]);
    }
}

#[test]
fn a_callers_mistake_is_refused_and_costs_no_step() {
    let cluster = Cluster::start(2);
    let ids = Table::new(
        "ids",
        Shape::Sparse { width: 1, rows: Some(10) },
        Init::Constant(0.0),
        COUNTING,
    );
    let mut client = cluster.join(&Job::new(1, vec![dense(2, 0.0, COUNTING), ids])).remove(0);
    let good = dense_gradient(&client, 0, &[-1.0, -2.0]);
    for (gradients, words) in [
        (vec![dense_gradient(&client, 0, &[1.0])], "needs 8 bytes"),
        (vec![dense_gradient(&client, 1, &[1.0])], "is sparse"),
        (vec![dense_gradient(&client, 2, &[1.0])], "no table 2"),
        (vec![rows_gradient(&client, 0, &[1], &[1.0])], "is dense"),
        (vec![rows_gradient(&client, 1, &[10], &[1.0])], "id 10 is out of range"),
        (vec![good.clone(), good.clone()], "pushed twice"),
    ] {
        assert_fails(client.push(gradients, 1, Vec::new), Severity::Usage, &[words]);
    }
    client.push(vec![good], 1, Vec::new).unwrap();
    assert_eq!(pull_dense(&mut client, 0), [1.0, 2.0]);
}

#[test]
fn gradients_that_went_ahead_are_never_loaded_as_weights() {
    let cluster = Cluster::start(1);
    let mut client = cluster.join(&Job::new(1, vec![dense(2, 5.0, COUNTING)])).remove(0);
    client.push_part(vec![dense_gradient(&client, 0, &[1.0, 2.0])]).unwrap();
    assert_fails(client.load(Vec::new(), Vec::new), Severity::Usage, &["cannot be a load"]);
    client.push(Vec::new(), 1, Vec::new).unwrap();
    assert_eq!(pull_dense(&mut client, 0), [4.0, 3.0]);
}

#[test]
fn steady_steps_take_no_new_buffers() {
    let cluster = Cluster::start(2);
    let mut options = ClientOptions::new(cluster.addresses.clone(), 0);
    options.replay_memory = 0;
    let mut client = Client::connect(&options, &cluster.options).unwrap();
    client.join(&Job::new(1, vec![dense(1 << 18, 0.0, COUNTING)])).unwrap();
    for _ in 0..50 {
        let weights = client.pull(&[Want::Dense(0)]).unwrap().values.remove(0);
        client.push(vec![Gradient::Dense(0, weights)], 1, Vec::new).unwrap();
    }
    // The two pushes that are held, and the pull: a megabyte each, and no copy.
    assert_eq!(client.pool().allocated_bytes() >> 20, 3);
}

#[test]
fn ranks_with_ten_seven_and_no_batches_count_each_sample_once_and_alike() {
    // Sample `n` of a rank has its own row. The last batch of each rank is short.
    let samples = [38u64, 26, 0];
    let cluster = Cluster::start(2);
    let mut clients = cluster.join(&Job::new(3, vec![sparse(1, 0.0, COUNTING)]));
    let mut totals = Vec::new();
    while totals.last() != Some(&0) {
        let first = 4 * totals.len() as u64;
        for (rank, client) in clients.iter_mut().enumerate() {
            let keys: Vec<_> =
                (first..samples[rank].min(first + 4)).map(|n| 100 * rank as u64 + n).collect();
            let gradient = (!keys.is_empty())
                .then(|| rows_gradient(client, 0, &keys, &vec![-24.0; keys.len()]));
            client.push(gradient.into_iter().collect(), keys.len() as u64, Vec::new).unwrap();
        }
        totals.push(clients[2].pull(&[]).unwrap().step_weight);
    }
    assert_eq!(totals, [8, 8, 8, 8, 8, 8, 6, 4, 4, 2, 0]);
    let rows = clients[0].scan(0, None, 1000).unwrap();
    assert_eq!(rows.keys, Vec::from_iter((0..38).chain(100..126)));
    for (key, value) in rows.keys.into_iter().zip(rows.values) {
        assert_eq!(value * totals[key as usize % 100 / 4] as f32, 24.0);
    }
}

/// Pushes each value's index into a table of `len` values, restarts its shard, and pulls it.
fn assert_arrives_whole(len: usize) {
    let value = |index: usize| (index % 16_777_213) as f32;
    let (mut cluster, job) =
        (Cluster::start(1), Job::new(1, vec![dense(len as u64, 0.0, COUNTING)]));
    let mut client = cluster.join(&job).remove(0);
    let mut gradient = client.pool().take(4 * len).unwrap();
    gradient
        .as_mut_slice::<f32>()
        .iter_mut()
        .enumerate()
        .for_each(|(index, slot)| *slot = -value(index));
    client.push(vec![Gradient::Dense(0, gradient.freeze())], 1, Vec::new).unwrap();
    client.finish(Vec::new).unwrap();
    cluster.restart(0);
    let pulled = client.pull(&[Want::Dense(0)]).unwrap();
    assert!(
        pulled.values[0].as_slice::<f32>().iter().copied().eq((0..len).map(value)),
        "{len} values"
    );
}

#[test]
fn tables_just_under_at_and_over_a_frame_arrive_whole() {
    for frame in [1 << 16, 1 << 18] {
        (frame - 1..=frame + 1).for_each(assert_arrives_whole);
    }
}

#[test]
#[ignore = "takes 7 GiB of memory and 5 GiB of disk; ci/long runs it"]
fn a_table_over_2_gib_arrives_whole() {
    assert_arrives_whole((1 << 29) + 1001);
}
