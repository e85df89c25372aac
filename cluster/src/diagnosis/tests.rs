use std::time::Duration;

use outrigger_pserver::status::{Presence, RankStatus, ShardStatus, Silence, Stage};
use outrigger_transport::Address;

use super::*;

/// A job in which every shard has waited 12 s at step 120, and every rank has pushed.
fn job(shards: usize, ranks: usize) -> Vec<ShardView> {
    let rank = |number: usize| {
        let mut rank = RankStatus::default();
        (rank.presence, rank.has_pushed) = (Presence::Connected, true);
        rank.host = Some([10, 0, 0, number as u8].into());
        rank
    };
    let shard = |number: usize| {
        let mut status = ShardStatus::default();
        (status.stage, status.step, status.checkpoint) = (Stage::Serving, Some(120), Some(100));
        (status.run, status.shards, status.counts.steps) = (Some(7), shards as u64, 120);
        (status.waited, status.step_time) = (Duration::from_secs(12), Duration::from_millis(50));
        (status.memory, status.rows) = ((number as u64 + 1) << 20, vec![("user".into(), 1500)]);
        status.ranks = (0..ranks).map(rank).collect();
        ShardView {
            number,
            address: Address::new(format!("node{number}"), 7164),
            status: Ok(status),
        }
    };
    (0..shards).map(shard).collect()
}

fn change_each(job: &mut [ShardView], change: impl Fn(&mut ShardStatus)) {
    job.iter_mut().filter_map(|shard| shard.status.as_mut().ok()).for_each(change);
}

fn diagnosis(job: &[ShardView]) -> JobDiagnosis {
    JobDiagnosis::of(job, Duration::from_secs(60))
}

#[track_caller]
fn assert_waits(job: &[ShardView], state: JobState, text: &str) {
    let JobDiagnosis { state: found, summary, .. } = diagnosis(job);
    assert_eq!((found, summary), (state, format!("step 120 has waited 12.0 s for {text}")));
}

#[test]
fn a_shard_comes_before_the_ranks_that_wait_for_it() {
    let mut job = job(3, 2);
    change_each(&mut job, |status| {
        status.ranks.iter_mut().for_each(|rank| rank.has_pushed = false)
    });
    change_each(&mut job[1..2], |status| status.step = Some(104));
    assert_waits(&job, JobState::Waiting, "shard 1 (node1:7164): catching up");
    change_each(&mut job[1..2], |status| (status.step, status.stage) = (Some(120), Stage::Saving));
    assert_waits(&job, JobState::Training, "shard 1 (node1:7164): writing a checkpoint");
    change_each(&mut job[1..2], |status| {
        (status.step, status.stage) = (Some(119), Stage::Applying)
    });
    assert_waits(&job, JobState::Training, "shard 1 (node1:7164): applying it");
    change_each(&mut job[1..2], |status| (status.step, status.stage) = (None, Stage::Loading));
    assert_waits(&job, JobState::Waiting, "shard 1 (node1:7164): loading");
    change_each(&mut job[1..2], |status| status.stage = Stage::Vacant);
    assert_waits(&job, JobState::Stalled, "shard 1 (node1:7164): holding no job");

    job[1].status = Err(Silence::new("refused"));
    // Rank 0 has never connected, but cannot join without shard 1, and so is not blamed.
    change_each(&mut job, |status| status.ranks[0].presence = Presence::NeverCame);
    assert_waits(&job, JobState::Stalled, "shard 1 (node1:7164): refused");
    change_each(&mut job, |status| status.ranks[1].presence = Presence::Gone);
    let both = "shard 1 (node1:7164): refused; and for rank 1 (10.0.0.1): not connected";
    assert_waits(&job, JobState::Stalled, both);
}

#[test]
fn an_absent_rank_comes_before_a_late_one_and_a_broken_path_is_named() {
    let mut job = job(3, 3);
    change_each(&mut job, |status| status.ranks[0].has_pushed = false);
    assert_waits(&job, JobState::Training, "rank 0 (10.0.0.0): connected, but no push yet");
    assert_eq!(JobDiagnosis::of(&job, Duration::from_secs(12)).state, JobState::Stalled);

    // Rank 2's push has not reached shard 1, so nobody can push to the others.
    change_each(&mut job[1..2], |status| {
        (status.step, status.ranks[0].has_pushed, status.ranks[2].has_pushed) =
            (Some(119), true, false);
    });
    let path = "rank 2 (10.0.0.2): connected, but no push yet at shard 1 (node1:7164)";
    assert_waits(&job, JobState::Training, path);
    change_each(&mut job[1..2], |status| status.ranks[2].presence = Presence::Gone);
    assert_waits(
        &job,
        JobState::Stalled,
        "rank 2 (10.0.0.2): not connected to shard 1 (node1:7164)",
    );
    change_each(&mut job, |status| status.ranks[2].presence = Presence::Gone);
    assert_waits(&job, JobState::Stalled, "rank 2 (10.0.0.2): not connected");
}

#[test]
fn a_job_that_moves_is_not_said_to_wait_for_a_shard_that_only_we_cannot_reach() {
    let mut job = job(2, 2);
    change_each(&mut job, |status| status.waited = Duration::from_millis(3));
    job[0].status = Err(Silence::new("no route"));
    let JobDiagnosis { state, summary, .. } = diagnosis(&job);
    assert_eq!(state, JobState::Unreachable);
    assert!(summary.starts_with("no answer from shard 0 (node0:7164): no route; "), "{summary}");
}

#[test]
fn a_short_or_mixed_list_of_shards_is_noted() {
    let mut job = job(3, 1);
    assert_eq!(verdict::list_mismatch(&job), None);
    assert!(verdict::list_mismatch(&job[..1]).unwrap().starts_with("the job has 3 shards, not 1;"));
    change_each(&mut job[2..], |status| status.run = Some(8));
    assert!(
        verdict::list_mismatch(&job).unwrap().contains("2 (node2:7164) belong to different jobs")
    );
}

#[test]
fn a_hundred_shards_by_a_hundred_ranks_fit_a_screen() {
    let mut job = job(100, 100);
    change_each(&mut job, |status| {
        status.ranks.iter_mut().for_each(|rank| rank.lateness = Duration::from_millis(2));
        (status.ranks[63].lateness, status.ranks[63].last_share) = (Duration::from_millis(32), 0.9);
    });
    for shard in [3, 4, 5, 6, 40] {
        job[shard].status = Err(Silence::new("refused"));
    }
    let lines = |all| to_lines(&job, &diagnosis(&job), all).into_iter().map(|(_, line)| line);
    let expected = "\
shard  address           step  checkpoint    memory     rows    ranks  state
    3  node3:7164           -           -         -        -        -  refused
    4  node4:7164           -           -         -        -        -  refused
    5  node5:7164           -           -         -        -        -  refused
    6  node6:7164           -           -         -        -        -  refused
   40  node40:7164          -           -         -        -        -  refused
   95  node95:7164        120         100  96.0 MiB    1,500  100/100  serving
   96  node96:7164        120         100  97.0 MiB    1,500  100/100  serving
   97  node97:7164        120         100  98.0 MiB    1,500  100/100  serving
   98  node98:7164        120         100  99.0 MiB    1,500  100/100  serving
   99  node99:7164        120         100   100 MiB    1,500  100/100  serving
  all  95 of 100 answer   120         100  4.87 GiB  142,500
10 of 100 shards: the troubled, then the largest; see all

Recent steps took 50.0 ms each
Slowest: rank 63 (10.0.0.63) pushes 30.0 ms after the others, and last in 90% of steps
Stalled: step 120 has waited 12.0 s for shards 3-6, 40: refused";
    assert_eq!(lines(false).collect::<Vec<_>>().join("\n"), expected);
    assert_eq!(lines(true).count(), 106);
    let report = to_json(&job, &diagnosis(&job), "");
    assert_eq!([&report["slowest_rank"], &report["ranks"][63]["connected_shards"]], [63, 95]);
    assert!(report.to_string().len() < 64 << 10);

    let every_other: Vec<_> = (0..100).step_by(2).collect();
    assert_eq!(names::ranks(&every_other, &job), "ranks 0, 2, 4, 6, 8, 10, 12, 14 and 42 more");
}

#[test]
fn no_mix_of_answers_makes_a_diagnosis_panic() {
    for seed in 0..3000u32 {
        let mut choices = blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof();
        let mut pick = |among: usize| {
            let mut byte = [0];
            choices.fill(&mut byte);
            usize::from(byte[0]) % among
        };
        let numbers = [0, 1, 2, u64::MAX];
        let mut job = job(1 + pick(5), 4);
        for shard in &mut job {
            shard.number = [shard.number, 0, u32::MAX as usize][pick(3)];
            let status = shard.status.as_mut().unwrap();
            let stages = [Stage::Loading, Stage::Vacant, Stage::Applying, Stage::Finished];
            status.stage = stages.get(pick(8)).cloned().unwrap_or(Stage::Serving);
            (status.step, status.run) =
                (numbers.get(pick(5)).copied(), numbers.get(pick(5)).copied());
            (status.memory, status.rows[0].1) = (numbers[pick(4)], numbers[pick(4)]);
            status.waited = Duration::from_micros(numbers[pick(4)]);
            status.step_time = Duration::from_micros(numbers[pick(4)]);
            status.ranks.truncate(pick(5));
            for rank in &mut status.ranks {
                let presences = [Presence::NeverCame, Presence::Gone];
                rank.presence = presences.get(pick(8)).copied().unwrap_or(Presence::Connected);
                rank.has_pushed = pick(2) == 0;
                rank.lateness = Duration::from_micros(numbers[pick(4)]);
            }
            if pick(8) == 0 {
                shard.status = Err(Silence::new("no route"));
            }
        }
        let diagnosis = diagnosis(&job);
        let last_line = to_lines(&job, &diagnosis, false).pop().unwrap().1;
        let report = to_json(&job, &diagnosis, "");
        assert!(last_line.ends_with(report["summary"].as_str().unwrap()), "seed {seed}");
    }
}
