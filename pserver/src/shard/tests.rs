//! One shard on a virtual clock, with connections and a disk that the test plays by hand.

use std::sync::Arc;

use prost::Message as _;

use super::*;
use crate::fixtures::{LAYOUT, initial_store, job};
use crate::store::{ChunkConfig, Store};
use crate::wire::status::Stage;
use crate::wire::{self, Claim, Close, Describe, Described, Hello, Push, Status, write};
use crate::{FailureKind, Hyperparameters, Period, StepKind};

const TIMEOUT_SECONDS: u64 = 60;
const ASK_FOR_STORED_JOB: Request = Request::Describe(Describe { allow_vacant: true, scope: 0 });

/// A shard with a timeout of 60 seconds, and the actions that it has asked for.
struct Harness {
    shard: Shard,
    start: Instant,
    now: Instant,
    actions: Vec<ShardAction>,
}

impl Harness {
    /// A shard that has yet to read its folder.
    fn opening() -> Self {
        let config = ShardConfig {
            folder: "slow".into(),
            timeout: Duration::from_secs(TIMEOUT_SECONDS),
            memory_limit: u64::MAX,
            new_storage_id: 0,
            keeps_second_copy: true,
        };
        let now = Instant::now();
        let shard = Shard::new(config, Allocator::default(), now);
        Self { shard, start: now, now, actions: Vec::new() }
    }

    /// A shard at version 2 whose disk has not finished that checkpoint. Ranks 0 and 1 are on
    /// connections 0 and 1.
    fn writing(store: Store) -> Self {
        let mut harness = Self::opening();
        harness.load(store);
        for rank in 0..2 {
            harness.connect(rank);
            harness.send(rank, hello(rank as u32, 0));
        }
        for step in 0..2 {
            harness.push(0, step);
            harness.push(1, step);
            harness.shard.work(harness.now, &|_| true);
        }
        assert_eq!(harness.shard.writing(), Some(2));
        harness
    }

    fn load(&mut self, store: Store) {
        self.shard.handle_disk(DiskDone::Loaded { store, checkpoints: [0].into() }, self.now);
    }

    fn read_folder(&mut self, has_job: bool) {
        if has_job {
            self.load(initial_store());
        } else {
            self.shard.handle_disk(DiskDone::Blank, self.now);
        }
    }

    fn connect(&mut self, id: usize) {
        self.shard.handle_event(ConnectionId(id), Event::Connected { incarnation: 0 }, self.now);
    }

    fn disconnect(&mut self, id: usize) {
        let lost = Event::Lost { cause: Disconnect::Closed, unfilled: Vec::new() };
        self.shard.handle_event(ConnectionId(id), lost, self.now);
    }

    /// Sends a request that has no body.
    fn send(&mut self, id: usize, request: Request) {
        let head = request.with_body(Vec::new()).into_parts().0;
        for event in [Event::Head { head, body_len: 0 }, Event::Body(Vec::new())] {
            self.shard.handle_event(ConnectionId(id), event, self.now);
        }
    }

    fn push(&mut self, id: usize, step: u64) {
        let close = Some(Close::default());
        self.send(id, Request::Push(Push { step, close, ..Push::default() }));
    }

    /// Moves the clock second by second, up to `seconds` after the start.
    fn advance_to(&mut self, seconds: u64) {
        while self.now < self.start + Duration::from_secs(seconds) {
            self.now += Duration::from_secs(1);
            self.shard.handle_timeout(self.now);
        }
    }

    /// The messages that the shard has sent since the last call.
    fn take_messages(&mut self) -> Vec<Message> {
        let mut messages = Vec::new();
        while let Some(action) = self.shard.poll_action() {
            match action {
                ShardAction::Send(_, message) => messages.push(message),
                other => self.actions.push(other),
            }
        }
        messages
    }

    fn take_replies(&mut self) -> Vec<Reply> {
        let messages = self.take_messages();
        messages.iter().map(|message| Reply::from_head(message.head()).unwrap()).collect()
    }

    fn take_notices(&mut self) -> Vec<String> {
        let notice = |reply| match reply {
            Reply::Waiting(notice) => Some(notice.to_string()),
            _ => None,
        };
        self.take_replies().into_iter().filter_map(notice).collect()
    }

    /// Asks for the status on a new connection.
    fn ask_stage(&mut self, id: usize) -> Stage {
        self.connect(id);
        self.send(id, Request::Status(Default::default()));
        let message = self.take_messages().pop().unwrap();
        Status::decode(&message.body()[0][..]).unwrap().stage()
    }

    fn take_exit(&mut self) -> Option<Result<(), Error>> {
        self.take_messages();
        self.actions.drain(..).find_map(|action| match action {
            ShardAction::Exit(result) => Some(result),
            _ => None,
        })
    }
}

/// The Hello of a trainer that is at `step`, and holds no earlier push.
fn hello(rank: u32, step: u64) -> Request {
    Request::Hello(Hello {
        worker: Some(wire::Worker { index: rank, count: 0 }),
        session_id: 0,
        storage_id: 0,
        first: step,
        step,
        ..Hello::default()
    })
}

#[test]
fn a_request_that_waits_for_the_disk_is_told_so() {
    let mut harness = Harness::opening();
    harness.connect(1);
    harness.send(1, Request::Describe(Default::default()));
    harness.advance_to(12);
    let expected =
        [5, 10].map(|seconds| format!("step 0 has waited {seconds}s for the disk under \"slow\""));
    assert_eq!(harness.take_notices(), expected);
}

#[test]
fn a_rank_that_dies_during_a_long_write_is_named_and_given_up_on_time() {
    let mut harness = Harness::writing(initial_store());
    harness.push(0, 2);
    harness.disconnect(1);
    harness.advance_to(5);
    assert_eq!(harness.take_notices(), ["step 2 has waited 5s for rank 1 (not connected)"]);
    harness.advance_to(TIMEOUT_SECONDS);
    let error = harness.take_exit().unwrap().unwrap_err();
    assert!(error.to_string().starts_with("rank 1 stayed away for 60s at step 2"), "{error}");
}

#[test]
fn a_rank_whose_hello_waits_for_a_slow_write_is_not_taken_for_absent() {
    // These rows go into a row file, so the checkpoint needs the store until all are copied.
    let allocator = Allocator::new(ChunkConfig::TINY, None);
    let mut store = Store::new(initial_store().identity, &allocator).unwrap();
    for (_, set) in store.sets_mut() {
        for key in 0..100 {
            set.add(key).unwrap();
        }
    }
    let mut harness = Harness::writing(store);
    harness.disconnect(1);
    harness.connect(2);
    harness.send(2, hello(1, 0));
    harness.advance_to(5);
    assert_eq!(harness.take_notices(), ["step 2 has waited 5s for the disk under \"slow\""]);
    harness.advance_to(3 * TIMEOUT_SECONDS);
    assert!(harness.take_exit().is_none());
}

#[test]
fn a_slow_disk_is_left_alone_and_a_hung_one_ends_the_job() {
    for mut harness in [Harness::opening(), Harness::writing(initial_store())] {
        harness.connect(7);
        // Each call takes a second less than the timeout.
        for call in 1..=4 {
            harness.shard.note_disk_call(Some(harness.now));
            harness.advance_to(call * (TIMEOUT_SECONDS - 1));
        }
        assert!(harness.take_exit().is_none());

        harness.advance_to(4 * (TIMEOUT_SECONDS - 1) + 1);
        let Some(Reply::Aborted(told)) = harness.take_replies().pop() else { panic!("not told") };
        for error in [told.into_error(), harness.take_exit().unwrap().unwrap_err()] {
            assert_eq!((error.kind(), error.origin()), (FailureKind::Timeout, None));
            assert_eq!(
                error.to_string(),
                "the pserver of \"slow\": its disk has not answered for 60s; check that disk or \
                 its mount and start the job again, or raise reconnect_timeout"
            );
        }
    }
}

#[test]
fn the_time_for_which_the_process_was_suspended_does_not_count_against_its_disk() {
    let mut harness = Harness::opening();
    harness.shard.note_disk_call(Some(harness.now));
    harness.now += Duration::from_secs(10 * TIMEOUT_SECONDS);
    harness.advance_to(11 * TIMEOUT_SECONDS);
    assert!(harness.take_exit().is_none());
    harness.advance_to(11 * TIMEOUT_SECONDS + 1);
    assert_eq!(harness.take_exit().unwrap().unwrap_err().kind(), FailureKind::Timeout);
}

#[test]
fn a_shard_says_whether_it_has_a_job_only_after_reading_its_folder() {
    for has_job in [false, true] {
        let mut harness = Harness::opening();
        harness.connect(1);
        harness.send(1, ASK_FOR_STORED_JOB);
        assert_eq!(harness.take_replies(), []);
        harness.read_folder(has_job);
        assert_eq!(harness.take_replies(), [Reply::Described(Described { is_vacant: !has_job })]);
    }
}

#[test]
fn asking_for_the_stored_job_does_not_change_how_long_a_shard_waits_for_an_idle_trainer() {
    // A shard with no job stays while a trainer is connected. A shard with a job needs its ranks.
    for (has_job, expected) in [(false, None), (true, Some(TIMEOUT_SECONDS))] {
        for asks in [false, true] {
            let mut harness = Harness::opening();
            harness.connect(1);
            if asks {
                harness.send(1, ASK_FOR_STORED_JOB);
            }
            harness.read_folder(has_job);
            let exit_second = (1..=600).find(|&second| {
                harness.advance_to(second);
                harness.take_exit().is_some()
            });
            assert_eq!(exit_second, expected);
        }
    }
}

#[test]
fn a_late_claim_on_an_older_connection_leaves_the_rank_to_the_newer() {
    let mut harness = Harness::opening();
    harness.load(initial_store());
    let (killed, replacement) = (1, 2);
    harness.connect(killed);
    harness.connect(replacement);
    let shard = &mut harness.shard;
    for (id, session_id) in [(replacement, 20), (killed, 10)] {
        let claim = Claim { session_id, position: Some(LAYOUT.position(0)), ..Claim::default() };
        shard.actions.clear();
        let body = [shard.allocator.pool.copy(&job().encode()).unwrap()];
        assert!(shard.dispatch(ConnectionId(id), &mut Request::Claim(claim), &body).is_ok());
    }
    assert!(matches!(shard.actions.make_contiguous(), [ShardAction::Close(ConnectionId(1))]));
    assert_eq!(shard.ranks[0].session_id, Some(20));
}

#[test]
fn observers_are_answered_during_a_load_and_keep_no_finished_shard_alive() {
    let mut harness = Harness::opening();
    assert_eq!(harness.ask_stage(1), Stage::Loading);

    let mut store = initial_store();
    store.progress.is_last = true;
    harness.load(store);
    // The first observer stays, and the second leaves just before the deadline.
    harness.advance_to(TIMEOUT_SECONDS - 1);
    assert_eq!(harness.ask_stage(2), Stage::Finished);
    harness.disconnect(2);
    assert!(harness.take_exit().is_none());
    harness.advance_to(TIMEOUT_SECONDS);
    assert!(matches!(
        harness.shard.actions.make_contiguous(),
        [
            ShardAction::Send(ConnectionId(1), _),
            ShardAction::CloseGently(_),
            ShardAction::Exit(Ok(()))
        ]
    ));
}

#[test]
fn a_push_that_no_client_would_send_is_refused() {
    let reset = |table| {
        let reset = write::Reset { table, clear: true, initializer: None };
        vec![wire::Write { kind: Some(write::Kind::Reset(reset)) }]
    };
    let given = |table, values: Hyperparameters| {
        vec![wire::Hyperparameters { table, values: Some(values.to_wire()) }]
    };
    let close =
        |kind: StepKind, samples| Some(Close { kind: kind.to_wire(), samples, ..Close::default() });
    let (of_table_0, empty) = (job().tables[0].hyperparameters(), Push::default);
    for (push, words) in [
        (Push { writes: reset(0), ..empty() }, "an impossible write"),
        (Push { writes: reset(2), ..empty() }, "an impossible write"),
        (Push { hyperparameters: given(1, of_table_0), ..empty() }, "impossible hyperparameters"),
        (
            Push {
                hyperparameters: given(0, Hyperparameters { l2: -1.0, ..of_table_0 }),
                ..empty()
            },
            "impossible hyperparameters",
        ),
        (Push { writes: reset(1), close: close(StepKind::Last, 0), ..empty() }, "does not suit"),
        (Push { close: close(StepKind::Save, 1), ..empty() }, "does not suit"),
    ] {
        let mut harness = Harness::opening();
        harness.load(initial_store());
        harness.connect(0);
        harness.send(0, hello(0, 0));
        harness.send(0, Request::Push(push));
        let Some(Reply::Refused(failure)) = harness.take_replies().pop() else { panic!("{words}") };
        assert!(failure.cause.contains(words), "{}", failure.cause);
    }
}

#[test]
fn an_echo_is_answered_during_a_load() {
    let mut harness = Harness::opening();
    harness.connect(1);
    harness.send(1, Request::Echo(Default::default()));
    // A request that still waited would now be told of the disk, which `echo` does not expect.
    harness.advance_to(6);
    assert_eq!(harness.take_replies(), [Reply::Echoed(Default::default())]);
}

/// A shard whose checkpoint of version 2 is being written, in a job with this period.
fn writing_with(checkpoint_period: Period) -> Harness {
    let mut store = initial_store();
    Arc::get_mut(&mut store.identity).unwrap().job.checkpoint_period = checkpoint_period;
    Harness::writing(store)
}

#[test]
fn a_shard_asks_for_a_pause_of_nine_writes_and_at_most_a_minute() {
    for (write_seconds, pause_end) in [(2, 20), (30, 90)] {
        let mut harness = writing_with(Period::AtLeast(2));
        harness.advance_to(write_seconds);
        assert!(harness.shard.wants_pause());
        harness.shard.handle_disk(DiskDone::Written(2), harness.now);
        harness.advance_to(pause_end - 1);
        assert!(harness.shard.wants_pause());
        harness.advance_to(pause_end);
        assert!(!harness.shard.wants_pause());
    }
    assert!(!writing_with(Period::Suggested(2)).shard.wants_pause());
}

#[test]
fn a_checkpoint_is_skipped_only_if_every_rank_can_do_without_it() {
    for (may_skip, written) in [([true, true], None), ([true, false], Some(4))] {
        let mut harness = writing_with(Period::AtLeast(2));
        harness.shard.handle_disk(DiskDone::Written(2), harness.now);
        for step in 2..4 {
            for (rank, may_skip_checkpoint) in may_skip.into_iter().enumerate() {
                let close = Some(Close { may_skip_checkpoint, ..Close::default() });
                harness.send(rank, Request::Push(Push { step, close, ..Push::default() }));
            }
            harness.shard.work(harness.now, &|_| true);
        }
        assert_eq!((harness.shard.version(), harness.shard.writing()), (Some(4), written));
    }
}

#[test]
fn a_shard_that_ends_does_not_wait_for_the_owner_of_a_held_copy_to_hang_up() {
    let mut harness = Harness::opening();
    harness.read_folder(true);
    harness.connect(7);
    harness.send(
        7,
        Request::Copy(wire::CopyRequest { shard: 1, storage_id: Some(1), ..Default::default() }),
    );
    harness.shard.end(None);
    harness.connect(8);
    harness.take_messages();
    let closed = harness.actions.iter().filter_map(|action| match action {
        ShardAction::Close(id) => Some(id.0),
        _ => None,
    });
    assert_eq!(Vec::from_iter(closed), [7, 8]);
}
