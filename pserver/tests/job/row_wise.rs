//! Row-wise Adagrad, which keeps one accumulator for each row.

use outrigger_pserver::*;

use crate::cluster::*;

fn row_wise(rate: f32, initial_accumulator: f32) -> Optimizer {
    Optimizer::RowWiseAdagrad { rate, epsilon: 1.0, initial_accumulator }
}

fn whole_rows(client: &mut Client) -> Vec<f32> {
    client.scan_content(0, Content::WholeRows, None, 99).unwrap().values
}

#[test]
fn a_row_of_any_width_has_one_accumulator_of_its_mean_square() {
    for repeats in [1, 4, 5, 64] {
        let cluster = Cluster::start(2);
        let table = sparse(2 * repeats as u32, 10.0, row_wise(77.0, 11.0));
        let mut client = cluster.join(&Job::new(1, vec![table])).remove(0);
        for (sums, weights, accumulator) in [
            // g is 1 and -7, so a = 11 + 25, and w -= 77 / (6 + 1) * g.
            ([2.0, -14.0], [-1.0, 87.0], 36.0),
            // g is -8 and 8, so a = 36 + 64, and w -= 77 / (10 + 1) * g.
            ([-16.0, 16.0], [55.0, 31.0], 100.0),
        ] {
            let gradient = rows_gradient(&client, 0, &[3], &sums.repeat(repeats));
            client.push(vec![gradient], 2, Vec::new).unwrap();
            let expected = [&[0.0; 2][..], &weights.repeat(repeats), &[accumulator]].concat();
            assert_eq!(whole_rows(&mut client), expected);
        }
    }
}

#[test]
fn clipping_and_decay_enter_the_accumulator_and_a_dense_table_has_one_for_each_weight() {
    let cluster = Cluster::start(2);
    let regularized = with(sparse(2, 8.0, row_wise(7.0, 11.0)), |table| {
        (table.l2, table.clip) = (0.5, Some(3.0))
    });
    let mut client =
        cluster.join(&Job::new(1, vec![regularized, dense(2, 8.0, row_wise(12.0, 9.0))])).remove(0);
    let gradients = vec![
        rows_gradient(&client, 0, &[3], &[-50.0, 50.0]),
        dense_gradient(&client, 1, &[4.0, 0.0]),
    ];
    client.push(gradients, 1, Vec::new).unwrap();
    // g is -3 + 4 and 3 + 4.
    assert_eq!(whole_rows(&mut client), [0.0, 0.0, 7.0, 1.0, 36.0]);
    let pulled = client.pull(&[Want::Dense(1), Want::DenseState(1, Content::FirstState)]).unwrap();
    assert_eq!(pulled.values[0].as_slice::<f32>(), [0.0, 8.0]);
    assert_eq!(pulled.values[1].as_slice::<f32>(), [25.0, 9.0]);
}

#[test]
fn accumulators_are_saved_and_carried_into_a_warm_start() {
    let job = Job::new(1, vec![sparse(2, 10.0, row_wise(7.0, 11.0))]);
    let (earlier, next) = (Cluster::start(1), Cluster::start(3));
    let mut client = earlier.join(&job).remove(0);
    let mut step = Step::update(vec![rows_gradient(&client, 0, &[3], &[1.0, -7.0])], 1);
    step.writes.push(write(&client, 0, Some(&[4]), &[1.0, 2.0], Content::Weights));
    // The step's initial accumulator is for the row that its gradient creates: a = 0 + 25.
    step.hyperparameters.push((0, sparse(2, 0.0, row_wise(6.0, 0.0)).hyperparameters()));
    client.push_step(&step, Vec::new).unwrap();
    client.finish(Vec::new).unwrap();

    let mut saved = Vec::new();
    let keep = |key, row: &[f32]| {
        saved.push((key, row.to_vec()));
        Ok::<_, Error>(())
    };
    Checkpoint::newest_in(&[earlier.save_dir(0)]).unwrap().rows(0, keep).unwrap();
    saved.sort_by_key(|(key, _)| *key);
    assert_eq!(saved, [(3, vec![9.0, 17.0]), (4, vec![1.0, 2.0])]);
    let mut client = next.join(&job).remove(0);
    client.warm_start(&WarmStart::open(&[earlier.save_dir(0)]).unwrap()).unwrap();
    assert_eq!(whole_rows(&mut client), [0.0, 0.0, 9.0, 17.0, 25.0, 0.0, 0.0, 1.0, 2.0, 11.0]);
}
