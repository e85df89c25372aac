//! Gives a trainer replies that are right, nearly right and wrong, while its caller goes on.

use std::time::{Duration, Instant};

use outrigger_transport::{BufMut, Disconnect, Event, Pool};
use prost::Message as _;

use super::input::FuzzInput;
use crate::client::keys::Router;
use crate::client::session::{PushProgress, Session, SessionAction, SessionConfig};
use crate::client::{Keys, PendingPull, Want};
use crate::fixtures::{LAYOUT, job};
use crate::wire::{
    Checked, Described, Failure, Greeted, Inspected, Inventory, Listed, MAX_STATE_BYTES, Progress,
    PullId, Pulled, Reply, Request, Resharded, RunInfo, Scanned, ShardName, ShardPosition,
    StoredShard, Surveyed, Waiting,
};
use crate::{Content, Error, Init, Initializer, Step, StepKind};

/// The operation that the session's caller is waiting for.
#[derive(Clone, Copy)]
enum ClientCall {
    Describe { allow_vacant: bool },
    Resume,
    Pull,
    Scan(Content),
    Inspect,
    Push(StepKind),
    WaitUntilSaved,
    Finish,
}

/// Plays both shards to one real session, as the fuzzer's input directs.
struct FuzzedShards<'a> {
    input: FuzzInput<'a>,
    session: Session,
    now: Instant,
    keys: Keys,
    is_connected: [bool; 2],
    /// The pulls that the caller has started, oldest first.
    pulls: Vec<PendingPull>,
    /// The body of the latest Surveyed.
    inventory: Vec<u8>,
}

/// Says whether the session pushed a step.
pub fn play(input: FuzzInput<'_>) -> bool {
    let pool = Pool::new();
    let keys = Router::new(0).route(&[1, 2, 3], LAYOUT, &pool).unwrap();
    let config = SessionConfig {
        worker: Default::default(),
        layout: LAYOUT,
        replay_memory: 0,
        timeout: Duration::from_secs(20),
        session_id: 0,
    };
    let session = Session::new(config, vec!["a".into(), "b".into()], pool);
    let mut shards = FuzzedShards {
        input,
        session,
        now: Instant::now(),
        keys,
        is_connected: [false; 2],
        pulls: Vec::new(),
        inventory: Vec::new(),
    };
    let (mut call, mut has_stepped) = (shards.describe_or_join().unwrap(), false);
    while !shards.input.is_empty() && (0..2).try_for_each(|shard| shards.serve(shard)).is_ok() {
        shards.now += Duration::from_secs(1);
        match shards.advance(call) {
            Ok(Some(next)) => {
                has_stepped |= matches!(call, ClientCall::Push(_));
                call = next;
            }
            Ok(None) => {}
            Err(Error::StartOver) => call = ClientCall::Resume,
            Err(_) => break,
        }
    }
    has_stepped
}

impl FuzzedShards<'_> {
    /// Polls `call`. If it is done, begins the next call and gives that.
    fn advance(&mut self, call: ClientCall) -> Result<Option<ClientCall>, Error> {
        if self.is_done(call)? { self.begin(call).map(Some) } else { Ok(None) }
    }

    fn is_done(&mut self, call: ClientCall) -> Result<bool, Error> {
        let session = &mut self.session;
        match call {
            ClientCall::Describe { allow_vacant } => {
                let Some(job) = session.poll_described()? else { return Ok(false) };
                assert!(job.is_some() || allow_vacant);
            }
            ClientCall::Resume => return Ok(session.poll_resumed()?.is_some()),
            ClientCall::Pull => {
                let Some(pull) = self.pulls.iter().find(|pull| session.can_wait(pull)) else {
                    return Ok(true);
                };
                let Some(pulled) = session.poll_pulled(pull)? else { return Ok(false) };
                assert_eq!(pulled.values[1].len(), 24);
            }
            ClientCall::Scan(content) => {
                let Some(rows) = session.poll_scanned(1, content, 3)? else { return Ok(false) };
                assert_eq!(
                    rows.values.len(),
                    content.width(&job().tables[1]).unwrap() * rows.keys.len()
                );
            }
            ClientCall::Inspect => return Ok(session.poll_inspected()?.is_some()),
            ClientCall::WaitUntilSaved => return Ok(session.poll_saved()?.is_some()),
            ClientCall::Push(kind) => {
                let Some(()) = session.poll_may_push(Some(&Step::new(kind)))? else {
                    return Ok(false);
                };
                assert!(matches!(session.push(&Step::new(kind), Some(&[]))?, PushProgress::Done));
            }
            ClientCall::Finish => return Ok(session.poll_finished()?.is_some()),
        }
        Ok(true)
    }

    fn describe_or_join(&mut self) -> Result<ClientCall, Error> {
        if self.input.byte() < 192 {
            return self.session.join(&job()).map(|()| ClientCall::Resume);
        }
        let allow_vacant = self.input.flag();
        self.session.describe(allow_vacant).map(|()| ClientCall::Describe { allow_vacant })
    }

    fn begin(&mut self, previous_call: ClientCall) -> Result<ClientCall, Error> {
        match (previous_call, self.input.byte() % 8) {
            (ClientCall::Describe { .. }, _) => self.describe_or_join(),
            (ClientCall::Push(StepKind::Last), _) => Ok(ClientCall::Finish),
            (ClientCall::Push(StepKind::Save), 0..4) => Ok(ClientCall::WaitUntilSaved),
            (_, choice @ 1..4) => {
                let wants = [Want::Dense(0), Want::Rows(1, &self.keys)];
                self.pulls.push(self.session.start_pull(&wants, choice == 3)?);
                if self.pulls.len() > 2 {
                    drop(self.pulls.remove(0));
                }
                Ok(ClientCall::Pull)
            }
            (_, 4) => {
                let contents = [Content::Weights, Content::WholeRows, Content::Counters];
                let content = contents[usize::from(self.input.byte() % 3)];
                self.session.scan(1, content, None, 3).map(|()| ClientCall::Scan(content))
            }
            (_, 5) => Ok(ClientCall::Push(StepKind::Last)),
            (_, 6) => Ok(ClientCall::Push(StepKind::Save)),
            (_, 7) => self.session.inspect(1).map(|()| ClientCall::Inspect),
            _ => Ok(ClientCall::Push(StepKind::Update)),
        }
    }

    /// Connects one shard if need be, and answers the session's next message to it.
    fn serve(&mut self, shard: usize) -> Result<(), Error> {
        self.take_actions()?;
        if !std::mem::replace(&mut self.is_connected[shard], true) {
            self.session.handle_event(
                shard,
                Event::Connected { incarnation: self.input.number(0) },
                self.now,
            )?;
        }
        let request =
            self.session.poll_message(shard).and_then(|message| Request::from_head(message.head()));
        let Some((reply, body_len)) = self.reply(shard, request) else { return Ok(()) };
        let head = if self.input.byte() == u8::MAX {
            self.input.bytes()
        } else {
            reply.with_body(Vec::new()).into_parts().0
        };
        // A state may be that large, but the fuzzer has no memory for it.
        let body_len = match self.input.number(body_len) {
            large if (1 << 30..=MAX_STATE_BYTES).contains(&large) => MAX_STATE_BYTES + 1,
            other => other,
        };
        self.session.handle_event(shard, Event::Head { head, body_len }, self.now)?;
        self.take_actions()
    }

    fn take_actions(&mut self) -> Result<(), Error> {
        while let Some(action) = self.session.poll_action() {
            match action {
                SessionAction::Land(shard, buffers) if self.input.byte() >= 240 => {
                    self.lose(shard, buffers)?
                }
                SessionAction::Land(shard, mut buffers) => {
                    match (&mut buffers[..], job().encode()) {
                        ([only], job) if only.len() == job.len() && !self.input.flag() => {
                            only.copy_from_slice(&job)
                        }
                        ([only], _) if only.len() == self.inventory.len() => {
                            only.copy_from_slice(&self.inventory)
                        }
                        (buffers, _) => self.input.fill(buffers),
                    }
                    self.session.handle_event(shard, Event::Body(buffers), self.now)?;
                }
                SessionAction::Reconnect(shard, _) => self.lose(shard, Vec::new())?,
            }
        }
        Ok(())
    }

    fn lose(&mut self, shard: usize, unfilled: Vec<BufMut>) -> Result<(), Error> {
        self.is_connected[shard] = false;
        self.session.handle_event(
            shard,
            Event::Lost { cause: Disconnect::Closed, unfilled },
            self.now,
        )
    }

    /// A reply, and the length that its body should have.
    fn reply(&mut self, shard: usize, request: Option<Request>) -> Option<(Reply, u64)> {
        let (input, step) = (&mut self.input, self.session.step());
        let run = |input: &mut FuzzInput<'_>| {
            (input.byte() < 240).then(|| RunInfo { id: input.number(0), period: input.number(2) })
        };
        let list =
            |input: &mut FuzzInput<'_>| vec![input.number(step - step % 2), input.number(step)];
        Some(match (input.byte(), request) {
            (251, _) => (Reply::Status(Default::default()), input.number(0)),
            (248..251, _) => (Reply::Values(PullId { id: input.number(1) }), input.number(8)),
            (252, _) => (
                Reply::Waiting(Waiting { step, for_whom: "\n".into(), seconds: input.number(0) }),
                0,
            ),
            (253, _) => (
                Reply::Aborted(Failure {
                    severity: input.number(0) as i32,
                    cause: "\n".into(),
                    kind: input.number(0) as i32,
                    origin: None,
                }),
                0,
            ),
            (254, _) | (_, Some(Request::Claim(_) | Request::List(_))) => (
                Reply::Listed(Listed {
                    checkpoints: list(input),
                    storage_id: input.number(0),
                    run: run(input),
                }),
                0,
            ),
            (255, _) | (_, Some(Request::Hello(_))) => {
                let (version, checkpoints, has_replay_gap) =
                    (input.number(step), list(input), input.flag());
                (
                    Reply::Greeted(Greeted {
                        version,
                        checkpoints,
                        has_replay_gap,
                        damaged_frames: input.number(0) as u32,
                    }),
                    0,
                )
            }
            (_, Some(Request::Describe(describe))) => {
                let is_vacant = describe.allow_vacant != input.flag();
                let body_len = if is_vacant { 0 } else { job().encode().len() as u64 };
                (Reply::Described(Described { is_vacant }), body_len)
            }
            (247, _) => (Reply::Outdated(Default::default()), 0),
            (_, Some(Request::Survey(_))) => {
                let name = |input: &mut FuzzInput<'_>| {
                    let position = ShardPosition {
                        index: input.number(shard as u64) as u32,
                        dense_shards: input.number(2) as u32,
                        sparse_shards: input.number(0) as u32,
                    };
                    let (run, generation) = (input.number(0), input.number(0));
                    (input.byte() < 224).then_some(ShardName {
                        run,
                        generation,
                        position: Some(position),
                    })
                };
                let stored = |input: &mut FuzzInput<'_>| StoredShard {
                    name: name(input),
                    versions: vec![input.number(0), input.number(2)],
                    folder: "\n".into(),
                    place: input.number(0) as i32,
                };
                let shards = (0..input.byte() % 4).map(|_| stored(input)).collect();
                self.inventory = Inventory { shards, ..Inventory::default() }.encode_to_vec();
                let surveyed = Surveyed {
                    responder: input.number(shard as u64),
                    loaded: name(input),
                    has_ranks: input.flag(),
                    has_store: input.flag(),
                    has_first_worker_left: input.flag(),
                    dropped_generation: None,
                };
                (Reply::Surveyed(surveyed), self.inventory.len() as u64)
            }
            (_, Some(Request::Reshard(_))) => {
                let damage = if input.flag() { "\n".into() } else { String::new() };
                (Reply::Resharded(Resharded { damage }), 0)
            }
            (_, Some(Request::Check(_))) => (
                Reply::Checked(Checked {
                    held_shards: vec![0],
                    run: run(input),
                    folder: "\n".into(),
                    version: input.number(0),
                }),
                0,
            ),
            (_, Some(Request::Pull(pull))) => {
                let dense = 4 * LAYOUT.position(shard).dense_range(3).len() as u64;
                let changed_rows = Vec::from_iter(input.flag().then(|| input.number(1)));
                let patch_len = changed_rows.iter().fold(0, |_, rows| rows.wrapping_mul(12));
                let body_len = pull.parts.first().map_or(0, |part| dense + 8 * part.rows);
                let progress =
                    Some(Progress { is_last: input.byte() > 250, ..Progress::default() });
                let pulled = Pulled {
                    is_checkpoint_requested: input.flag(),
                    id: input.number(pull.id),
                    progress,
                    changed_rows,
                    checkpoints: (0..input.byte() % 3)
                        .map(|_| input.number(pull.version))
                        .collect(),
                    is_writing: input.flag(),
                    wants_pause: input.flag(),
                    is_uploading: input.flag(),
                };
                (Reply::Pulled(pulled), body_len.wrapping_add(patch_len))
            }
            (_, Some(Request::Inspect(_))) => {
                let initializer =
                    Initializer { init: Init::Normal { std: input.float(1.0) }, seed: 0 };
                let initializer = (input.byte() < 240).then(|| initializer.to_wire());
                (Reply::Inspected(Inspected { updates: input.number(0), initializer }), 0)
            }
            (_, Some(Request::Scan(scan))) => {
                let row_bytes = if scan.content == Content::WholeRows.to_wire() { 40 } else { 16 };
                let rows = input.number(2);
                (
                    Reply::Scanned(Scanned { rows, rows_in_shard: input.number(9) }),
                    rows.wrapping_mul(row_bytes),
                )
            }
            _ => return None,
        })
    }
}
