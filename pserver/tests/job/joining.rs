//! Who may join a job, and how a job ends.

use std::num::NonZeroU32;
use std::thread;
use std::time::Duration;

use outrigger_pserver::*;
use outrigger_transport::Address;

use crate::cluster::*;

fn job() -> Job {
    let settings = vec![("batch_size".into(), "32".into())];
    let tables = vec![dense(2, 0.0, COUNTING), sparse(4, 0.0, COUNTING)];
    with(Job::new(1, tables), |job| {
        job.seed = 7;
        job.settings = settings;
        job.description = b"columns".into();
        job.checkpoint_period = Period::Exactly(2);
    })
}

/// Takes a step, and checks that nothing has disturbed this trainer.
#[track_caller]
fn assert_undisturbed(client: &mut Client) {
    let before = pull_dense(client, 0)[0];
    client.push(vec![dense_gradient(client, 0, &[-1.0, -1.0])], 1, Vec::new).unwrap();
    assert_eq!((pull_dense(client, 0), client.stats()), (vec![before + 1.0; 2], Stats::default()));
}

#[test]
fn a_trainer_that_disagrees_is_refused_with_the_field_and_both_values() {
    let cluster = Cluster::start(2);
    let mut running = cluster.join(&job()).remove(0);
    let changed = |change: fn(&mut Job)| {
        let mut job = job();
        change(&mut job);
        job
    };
    for (other, words) in [
        (changed(|job| job.seed = 8), ["the seed is 7", "and 8"]),
        (changed(|job| job.trainers = 3), ["number of trainers is 1", "and 3"]),
        (changed(|job| job.checkpoint_period = Period::Exactly(5)), ["period is 2", "and 5"]),
        (
            changed(|job| job.settings[0].1 = "6\n4".into()),
            [r#"batch_size is "32""#, r#"and "6\n4""#],
        ),
        (
            changed(|job| job.tables[1].name = "rows".into()),
            [r#"name of table "sparse""#, r#""rows""#],
        ),
        (
            changed(|job| job.tables[1] = sparse(5, 0.0, COUNTING)),
            [r#"shape of table "sparse""#, "width: 5"],
        ),
        (
            changed(|job| job.tables[0].optimizer = Optimizer::Sgd { rate: 0.5 }),
            [r#"optimizer of table "dense""#, "0.5"],
        ),
        (changed(|job| job.tables[0].l2 = 0.5), [r#"l2 of table "dense" is 0.0"#, "0.5"]),
        (changed(|job| job.tables[1].clip = Some(2.0)), [r#"clip of table "sparse""#, "2.0"]),
        (
            changed(|job| job.tables[0].schedule.warmup = 9),
            [r#"schedule of table "dense""#, "warmup: 9"],
        ),
        (changed(|job| job.description.clear()), ["description", "start afresh"]),
    ] {
        assert_fails(cluster.client(0).join(&other), Severity::Usage, &words);
    }
    assert_undisturbed(&mut running);
}

#[test]
fn a_wrong_list_of_shards_or_a_wrong_rank_is_refused_and_disturbs_no_one() {
    let (cluster, twin, blank) = (Cluster::start(2), Cluster::start(2), Cluster::start(1));
    let (mut running, mut other) = (cluster.join(&job()).remove(0), twin.join(&job()).remove(0));
    assert_undisturbed(&mut running);
    let join = |shards: &[&Address], rank| {
        let options = ClientOptions::new(shards.iter().copied().cloned().collect(), rank);
        Client::connect(&options, &cluster.options)?.join(&job())
    };
    let (first, second) = (&cluster.addresses[0], &cluster.addresses[1]);
    assert_fails(
        join(&[second, first], 0),
        Severity::Usage,
        &["shard 0 of 2", "shard 1 of 2", "the same pservers"],
    );
    assert_fails(join(&[first], 0), Severity::Usage, &["it is shard 0 of 2", "for shard 0 of 1"]);
    assert_fails(join(&[first, first], 0), Severity::Usage, &["listed as two shards"]);
    assert_fails(join(&[first, &twin.addresses[1]], 0), Severity::Fatal, &["hold different runs"]);
    assert_fails(
        join(&[first, &blank.addresses[0]], 0),
        Severity::Fatal,
        &["has nothing in", "shard 1 is running in another pserver"],
    );
    assert_fails(join(&[first, second], 1), Severity::Usage, &["no rank 1 among 1"]);
    assert_undisturbed(&mut running);
    assert_undisturbed(&mut other);
}

#[test]
fn an_impossible_job_is_refused() {
    let cluster = Cluster::start(1);
    let nan = Optimizer::Sgd { rate: f32::NAN };
    for (tables, words) in [
        (vec![dense(0, 0.0, COUNTING)], "must hold"),
        (vec![dense(1, 0.0, nan)], "its rate"),
        (
            vec![dense(1 << 40, 0.0, Optimizer::Momentum { rate: 1.0, momentum: 0.5 })],
            "takes 8796093022208 bytes",
        ),
        (vec![dense(1, 0.0, COUNTING); 2], "name is taken"),
        (vec![dense(1, 0.0, COUNTING); 1025], "at most 1024 tables"),
    ] {
        assert_fails(cluster.client(0).join(&Job::new(1, tables)), Severity::Usage, &[words]);
    }
}

#[test]
fn the_most_tables_fit_one_push() {
    let cluster = Cluster::start(1);
    let tables = (0..1024)
        .map(|index| with(sparse(1, 0.0, COUNTING), |table| table.name = index.to_string()))
        .collect();
    let mut client = cluster.join(&Job::new(1, tables)).remove(0);
    let keys: Vec<u64> = (0..200).collect();
    client
        .push(
            (0..1024).map(|table| rows_gradient(&client, table, &keys, &[-1.0; 200])).collect(),
            1,
            Vec::new,
        )
        .unwrap();
    assert_eq!(pull_rows(&mut client, 1023, &[199]), [1.0]);
}

#[test]
fn a_later_rank_learns_the_job_and_its_period_from_the_first() {
    let cluster = Cluster::start(2);
    let first = with(job(), |job| {
        job.trainers = 2;
        job.checkpoint_period = Period::Suggested(1);
    });
    let mut second = cluster.client(1);
    let waiting = thread::spawn(move || (second.published_job().unwrap(), second));
    cluster.client(0).join(&first).unwrap();
    let (published, mut second) = waiting.join().unwrap();
    assert_eq!(published, first);

    second.join(&with(first, |job| job.checkpoint_period = Period::Suggested(9))).unwrap();
    let mut made_a_checkpoint = false;
    let state = || {
        made_a_checkpoint = true;
        Vec::new()
    };
    second.push(Vec::new(), 1, state).unwrap();
    assert!(made_a_checkpoint);
}

#[test]
fn the_stored_job_is_none_until_a_trainer_joins_and_outlives_a_restart() {
    let mut cluster = Cluster::start(2);
    let (mut first, mut other) = (cluster.client(0), cluster.client(0));
    for _ in 0..2 {
        assert_eq!([first.stored_job().unwrap(), other.stored_job().unwrap()], [None, None]);
    }
    first.join(&job()).unwrap();
    assert_eq!(other.stored_job().unwrap(), Some(job()));
    assert_eq!(other.published_job().unwrap(), job());
    assert_eq!(other.stored_job().unwrap(), Some(job()));
    assert_undisturbed(&mut first);
    assert_fails(first.stored_job(), Severity::Usage, &["already joined"]);

    cluster.stop(0);
    let asking = thread::spawn(move || other.stored_job().unwrap());
    cluster.restart(0);
    assert_eq!(asking.join().unwrap(), Some(job()));
}

#[test]
fn the_stored_job_may_be_asked_for_after_an_interrupted_wait_for_the_published_job() {
    let cluster = Cluster::start(1);
    let mut client = cluster.client(0);
    assert_eq!(client.stored_job().unwrap(), None);
    let mut checks = 0;
    client.interrupt_when(move || {
        checks += 1;
        checks == 2
    });
    assert!(matches!(client.published_job(), Err(Error::Interrupted)));
    assert_eq!(client.stored_job().unwrap(), None);
    assert_eq!(client.join(&job()).unwrap().step, 0);
}

#[test]
fn asking_a_shard_that_never_comes_for_its_job_is_given_up_by_address() {
    let mut cluster = Cluster::start(1);
    cluster.stop(0);
    cluster.options.reconnect_timeout = Duration::from_millis(300);
    let address = format!("shard 0 ({}) unreachable", cluster.addresses[0]);
    assert_fails(cluster.client(0).stored_job(), Severity::Transient, &[&address]);
}

#[test]
fn a_setting_of_megabytes_is_stored_whole_and_quoted_only_around_a_difference() {
    let padding = "é".repeat(1 << 20);
    let job_with = |file: &str| {
        with(job(), |job| job.settings.push(("files".into(), format!("{padding}{file}{padding}"))))
    };
    let mut cluster = Cluster::start(1);
    cluster.join(&job_with("monday"));
    cluster.restart(0);
    assert!(cluster.client(0).stored_job().unwrap() == Some(job_with("monday")));

    let quote = |file| format!("\"...{}{file}{}...\"", "é".repeat(100), "é".repeat(94));
    let difference = format!(
        "files is {} in the shard's job and {} in this trainer's",
        quote("monday"),
        quote("friday")
    );
    let refusal = cluster.client(0).join(&job_with("friday"));
    assert_fails(refusal, Severity::Usage, &[&difference, "start afresh"]);
}

#[test]
fn a_replaced_trainer_is_fenced() {
    let cluster = Cluster::start(2);
    let mut old = cluster.join(&job()).remove(0);
    let mut new = cluster.join(&job()).remove(0);
    assert_fails(old.pull(&[]), Severity::Fatal, &["another process has taken rank 0"]);
    assert_undisturbed(&mut new);
}

#[test]
fn a_trainer_with_another_number_of_workers_pushes_out_no_running_one() {
    let cluster = Cluster::start(1);
    let job = with(job(), |job| job.trainers = 2);
    let mut running = cluster.join(&job);
    let options = with(ClientOptions::new(cluster.addresses.clone(), 0), |options| {
        options.workers = NonZeroU32::new(1);
    });
    let mut stray = Client::connect(&options, &cluster.options).unwrap();
    let words = ["would have ranks 0", "but a running one has rank 0", "num_workers"];
    assert_fails(stray.join(&job), Severity::Transient, &words);
    assert_eq!(pull_dense(&mut running[0], 0), [0.0; 2]);
}

#[test]
fn ranks_that_take_different_steps_end_the_job() {
    let cluster = Cluster::start(1);
    let mut clients = cluster.join(&with(job(), |job| job.trainers = 2));
    clients[0].push(Vec::new(), 1, Vec::new).unwrap();
    assert_fails(
        clients[1].finish(Vec::new),
        Severity::Fatal,
        &["an update for rank 0 but the last for rank 1"],
    );
}

#[test]
fn a_trainer_that_connects_just_after_an_abort_hears_its_cause() {
    let cluster = Cluster::start(1);
    let job = with(job(), |job| job.trainers = 2);
    let mut first = cluster.client(0);
    first.join(&job).unwrap();
    first.abort(Severity::Usage, "a bad line");
    assert_fails(
        cluster.client(1).join(&job),
        Severity::Usage,
        &["rank 0 ended the job at step 0: a bad line"],
    );
}

#[test]
fn a_rank_that_stays_away_ends_the_job_by_name() {
    let mut cluster = Cluster::with_timeout(1, Duration::from_secs(2));
    let mut client = cluster.client(0);
    client.join(&with(job(), |job| job.trainers = 2)).unwrap();
    client.push(Vec::new(), 1, Vec::new).unwrap();
    let words = ["rank 1 stayed away for 2s at step 0"];
    let (heard, own) = (client.pull(&[]), cluster.wait(0));
    assert_eq!(kind_and_origin(&heard), (FailureKind::Timeout, Some(Origin::Shard(0))));
    assert_eq!(kind_and_origin(&own), (FailureKind::Timeout, None));
    assert_fails(heard, Severity::Transient, &words);
    assert_fails(own, Severity::Transient, &words);
    // Later calls repeat the failure.
    assert_eq!(kind_and_origin(&client.pull(&[])), (FailureKind::Timeout, Some(Origin::Shard(0))));
}

#[test]
fn a_shard_that_never_comes_is_given_up_by_address() {
    let mut cluster = Cluster::start(2);
    cluster.stop(1);
    cluster.options.reconnect_timeout = Duration::from_millis(300);
    let address = format!("shard 1 ({}) unreachable", cluster.addresses[1]);
    assert_fails(
        cluster.client(0).join(&job()),
        Severity::Transient,
        &[&address, "Connection refused"],
    );
    assert!(cluster.files(0, "checkpoint").is_empty());
}

#[test]
fn a_finished_job_ends_at_its_goodbyes_and_takes_no_further_step() {
    let mut cluster = Cluster::start(2);
    let mut client = cluster.join(&job()).remove(0);
    assert_undisturbed(&mut client);
    client.finish(|| b"result".into()).unwrap();
    drop(client);

    cluster.restart(1);
    let mut client = cluster.client(0);
    let resume = client.join(&job()).unwrap();
    assert_eq!((resume.step, resume.state, resume.finished), (2, b"result".into(), true));
    assert_fails(client.push(Vec::new(), 1, Vec::new), Severity::Usage, &["has finished"]);
    client.finish(Vec::new).unwrap();
    drop(client);

    cluster.client(0).goodbye();
    assert_eq!([cluster.wait(0).unwrap(), cluster.wait(1).unwrap()], [Outcome::Finished; 2]);
}

#[test]
fn a_folder_is_never_shared_and_never_mistaken_for_a_fresh_one() {
    let mut cluster = Cluster::start(1);
    let mut client = cluster.join(&job()).remove(0);
    let elsewhere = Address::new(cluster.addresses[0].host(), 0);
    let bind = |shards| {
        Pserver::bind(&elsewhere, shards, &cluster.save_dir(0), &cluster.options).map(|_| ())
    };
    assert_fails(bind(1), Severity::Usage, &["is in use by another pserver"]);
    assert_fails(bind(2), Severity::Usage, &["is in use by another pserver"]);
    assert_undisturbed(&mut client);
    client.finish(Vec::new).unwrap();

    cluster.addresses[0] = elsewhere;
    cluster.restart(0);
    assert!(cluster.client(0).join(&job()).unwrap().finished);
}
