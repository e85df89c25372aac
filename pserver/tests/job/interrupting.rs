//! Waits that the caller gives up.

use outrigger_pserver::*;

use crate::cluster::*;

#[test]
fn an_interrupted_call_changes_nothing_and_may_be_repeated_or_left_undone() {
    let mut cluster = Cluster::start(2);
    let job = with(Job::new(2, vec![dense(2, 0.0, COUNTING)]), |job| {
        job.checkpoint_period = Period::Exactly(2)
    });
    let [mut eager, mut late] = cluster.join(&job).try_into().ok().unwrap();
    let push = |client: &mut Client| {
        client.push(vec![dense_gradient(client, 0, &[-1.0, -2.0])], 1, Vec::new)
    };

    eager.interrupt_when(|| true);
    push(&mut eager).unwrap();
    assert!(matches!(eager.pull(&[Want::Dense(0)]), Err(Error::Interrupted)));
    assert!(matches!(push(&mut eager), Err(Error::Interrupted)));
    assert_eq!((eager.step(), eager.needs_state(), late.needs_state()), (1, true, false));
    eager.interrupt_when(|| false);
    push(&mut late).unwrap();
    assert_eq!(pull_dense(&mut eager, 0), [1.0, 2.0]);

    // A pull that is left undone must not follow the step's push to the shard.
    cluster.stop(1);
    eager.interrupt_when(|| true);
    assert!(matches!(eager.pull(&[Want::Dense(0)]), Err(Error::Interrupted)));
    eager.interrupt_when(|| false);
    push(&mut eager).unwrap();
    cluster.restart(1);
    for _ in 0..2 {
        push(&mut late).unwrap();
        push(&mut eager).unwrap();
    }
    push(&mut late).unwrap();
    assert_eq!(pull_dense(&mut eager, 0), [4.0, 8.0]);
}
