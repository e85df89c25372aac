//! Steps that save whatever the period, and the flag by which ranks say that they have more.

use outrigger_pserver::*;

use crate::cluster::*;

fn job(trainers: u32) -> Job {
    let job = Job::new(trainers, vec![dense(2, 0.0, COUNTING)]);
    with(job, |job| job.checkpoint_period = Period::Exactly(3))
}

fn count(client: &mut Client) {
    client.push(vec![dense_gradient(client, 0, &[-1.0; 2])], 1, || b"periodic".into()).unwrap();
}

fn save(client: &mut Client) {
    let state = format!("saved in step {}", client.step());
    client.push_step(&Step::new(StepKind::Save), || state.into()).unwrap();
}

#[test]
fn a_job_resumes_from_a_save_beside_periodic_checkpoints() {
    let mut cluster = Cluster::start(2);
    let mut client = cluster.join(&job(1)).remove(0);
    // The versions 2 and 4 are saves, and 3 is periodic.
    count(&mut client);
    save(&mut client);
    count(&mut client);
    save(&mut client);
    client.wait_until_saved().unwrap();
    for shard in 0..2 {
        let files = cluster.files(shard, "checkpoint");
        let versions = files.iter().map(|file| file.file_stem().unwrap().to_str().unwrap());
        assert!(versions.eq(["000000000002", "000000000003", "000000000004"]), "{files:?}");
    }
    count(&mut client);
    drop(client);
    (0..2).for_each(|shard| cluster.restart(shard));

    let mut client = cluster.client(0);
    let resume =
        client.join(&with(job(1), |job| job.checkpoint_period = Period::Suggested(9))).unwrap();
    assert_eq!(
        (resume.step, &resume.state[..], resume.finished),
        (4, &b"saved in step 3"[..], false)
    );
    assert_eq!(
        (pull_dense(&mut client, 0), client.checkpoint_period().unwrap()),
        (vec![2.0; 2], 3)
    );
}

#[test]
fn a_save_takes_no_gradients_and_all_ranks_must_agree_on_it() {
    let cluster = Cluster::start(1);
    let mut clients = cluster.join(&job(2));
    let with_samples = with(Step::new(StepKind::Save), |step| step.samples = 1);
    assert_fails(
        clients[0].push_step(&with_samples, Vec::new),
        Severity::Usage,
        &["no gradients or samples"],
    );
    save(&mut clients[0]);
    count(&mut clients[1]);
    let line = "step 0 is a save for rank 0 but an update for rank 1";
    assert_fails(clients[0].wait_until_saved(), Severity::Fatal, &[line]);
}

#[test]
fn a_pull_says_whether_any_rank_had_more_in_the_step_before() {
    let cluster = Cluster::start(2);
    let mut clients = cluster.join(&job(2));
    for (flags, expected) in [([true, false], true), ([false, false], false), ([false, true], true)]
    {
        for (client, has_more) in clients.iter_mut().zip(flags) {
            client
                .push_step(&with(Step::default(), |step| step.has_more = has_more), Vec::new)
                .unwrap();
        }
        assert_eq!(clients[0].pull(&[]).unwrap().has_more, expected);
    }
}
