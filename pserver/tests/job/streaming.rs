//! Dense gradients that are large enough to be streamed.

use outrigger_pserver::*;

use crate::cluster::*;

/// On two shards, one shard's range ends with a chunk of a single value, which the other lacks.
const LEN: usize = 6 * (1 << 18) + 1;
const MOMENTUM: Optimizer = Optimizer::Momentum { rate: 1.0, momentum: 0.5 };

fn job(trainers: u32) -> Job {
    let bias = with(dense(3, 0.0, MOMENTUM), |table| table.name = "bias".into());
    Job::new(trainers, vec![bias, dense(LEN as u64, 0.0, MOMENTUM)])
}

fn ramp(factor: f32) -> Vec<f32> {
    (0..LEN).map(|index| factor * (index % 1001) as f32).collect()
}

#[test]
fn streamed_gradients_are_summed_with_a_whole_one_and_follow_a_write() {
    let cluster = Cluster::start(2);
    let mut clients = cluster.join(&job(2));
    // The velocity is -1, -1.5 and -1.75 ramps, and the write comes before the third update.
    for (step, expected) in [1.0, 2.5, 11.75].into_iter().enumerate() {
        let wants = [Want::Dense(0), Want::Dense(1)];
        let pulls =
            Vec::from_iter(clients.iter_mut().map(|it| it.start_pull_ahead(&wants).unwrap()));
        for (client, factor) in clients.iter_mut().zip([-3.0, 1.0]) {
            let mut push = Step::update(vec![dense_gradient(client, 1, &ramp(factor))], 1);
            if step == 1 && client.rank() == 0 {
                client.push_part(std::mem::take(&mut push.gradients)).unwrap();
            } else if step == 2 && client.rank() == 0 {
                let values = dense_gradient(client, 1, &ramp(10.0));
                push.writes.push(Write::Values {
                    values,
                    content: Content::Weights,
                    updates: None,
                });
            }
            client.push_step(&push, Vec::new).unwrap();
        }
        for (client, pull) in clients.iter_mut().zip(&pulls) {
            let pulled = client.wait(pull).unwrap();
            assert!(pulled.values[1].as_slice::<f32>() == ramp(expected), "step {step}");
        }
    }
}

#[test]
fn a_last_value_that_is_not_finite_changes_no_checkpoint_and_no_other_ranks_pull() {
    let mut cluster = Cluster::start(1);
    let job = with(job(2), |job| job.checkpoint_period = Period::Exactly(1));
    let mut clients = cluster.join(&job);
    let ahead = clients[0].start_pull_ahead(&[Want::Dense(1)]).unwrap();
    let gradient = dense_gradient(&clients[0], 1, &ramp(1.0));
    clients[0].push(vec![gradient], 1, Vec::new).unwrap();
    let bad = with(ramp(1.0), |values| values[LEN - 1] = f32::NAN);
    let gradient = dense_gradient(&clients[1], 1, &bad);

    assert_fails(clients[1].push(vec![gradient], 1, Vec::new), Severity::Fatal, &["is not finite"]);
    assert_fails(clients[0].wait(&ahead), Severity::Fatal, &["is not finite"]);
    assert!(cluster.wait(0).is_err());
    assert_eq!(cluster.files(0, "checkpoint").len(), 1);
}
