//! Sends a shard requests that are right, nearly right and wrong, in any order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outrigger_transport::{ConnectionId, Disconnect, Event};
use prost::Message as _;

use super::input::FuzzInput;
use super::pushes;
use crate::fixtures::{LAYOUT, MemoryFiles, files_of, initial_store, job};
use crate::shard::{Shard, ShardAction, ShardConfig};
use crate::status::ShardStatus;
use crate::storage::{CheckpointFolder, DiskDone, DiskTask, HeldCopies, VisibleFolders};
use crate::store::{Allocator, ChunkConfig};
use crate::wire::{
    Claim, CopyPlace, CopyRequest, Describe, Failure, Hello, Inspect, Pull, Reply, Request,
    Reshard, ReshardPlan, Scan, ShardName, ShardPosition, Survey, copy_request,
};

/// Plays both trainers to one real shard, as the fuzzer's input directs.
struct FuzzedTrainers<'a> {
    input: FuzzInput<'a>,
    shard: Shard,
    allocator: Allocator,
    now: Instant,
    /// Each rank's connection, if it has one.
    connections: [Option<ConnectionId>; 2],
    /// The number of connections opened so far.
    opened: usize,
    /// The connections whose last head has no buffers yet.
    stalled: Vec<ConnectionId>,
    tasks: VecDeque<DiskTask>,
    folder: CheckpointFolder,
    held_copies: HeldCopies,
    /// The body of the latest Reshard.
    plan: Vec<u8>,
}

/// Says whether the shard applied a step.
pub fn play(mut input: FuzzInput<'_>) -> bool {
    let (allocator, now) = (Allocator::new(ChunkConfig::TINY, None), Instant::now());
    let config = ShardConfig {
        folder: "folder".into(),
        timeout: Duration::from_secs(600),
        memory_limit: 1 << 20,
        new_storage_id: 0,
        keeps_second_copy: true,
    };
    let shard = Shard::new(config, allocator.clone(), now);
    let is_vacant = input.byte() >= 224;
    let files = if is_vacant { MemoryFiles::default() } else { files_of(&mut initial_store()) };
    let folder = files.folder();
    let (connections, stalled, tasks) = Default::default();
    let mut trainers = FuzzedTrainers {
        input,
        shard,
        allocator,
        now,
        connections,
        opened: 0,
        stalled,
        tasks,
        folder,
        held_copies: HeldCopies::new(
            VisibleFolders::alone(Arc::new(files)),
            Default::default(),
            now,
        ),
        plan: Vec::new(),
    };
    let mut has_stepped = false;
    for turn in 0.. {
        trainers.act(turn % 2);
        has_stepped |= trainers.shard.version().is_some_and(|version| version > 0);
        if trainers.input.is_empty() {
            break;
        }
    }
    has_stepped
}

fn copy_place(input: &mut FuzzInput<'_>) -> Option<CopyPlace> {
    let holder = match input.byte() {
        ..240 => return None,
        240..250 => "localhost:1".into(),
        _ => String::from_utf8_lossy(&input.bytes()).into(),
    };
    Some(CopyPlace { shard: input.number(0) as u32, holder, former_holder: String::new() })
}

fn copy_request(input: &mut FuzzInput<'_>) -> CopyRequest {
    let names =
        ["000000000000.checkpoint", "000000000000-0.rows", "000000000000-0.parity", "../lock"];
    let (name, offset) = (names[usize::from(input.byte()) % names.len()].into(), input.number(0));
    let kind = match input.byte() % 4 {
        0 => Some(copy_request::Kind::Write(copy_request::Write {
            name,
            offset,
            file_bytes: input.number(12),
            kept_versions: vec![input.number(0)],
        })),
        1 => Some(copy_request::Kind::Read(copy_request::Read {
            name,
            offset,
            limit: input.number(9) as u32,
            folder: if input.flag() { "folder".into() } else { String::new() },
            from_parity: input.flag(),
        })),
        2 => Some(copy_request::Kind::List(Default::default())),
        _ => None,
    };
    let storage_id = (!input.flag()).then(|| input.number(0));
    CopyRequest { shard: input.number(1) as u32, generation: input.number(0), storage_id, kind }
}

/// A move of the job from its two shards to one, of which only the first can be found.
fn reshard(input: &mut FuzzInput<'_>) -> (Reshard, ReshardPlan) {
    let mut name = |generation, shards| {
        let position = ShardPosition {
            index: input.number(0) as u32,
            dense_shards: input.number(shards) as u32 % 1000,
            sparse_shards: input.number(0) as u32 % 1000,
        };
        Some(ShardName {
            run: input.number(0),
            generation: input.number(generation),
            position: Some(position),
        })
    };
    let (target, earlier) = (name(1, 1), name(0, 2));
    let plan = ReshardPlan {
        job: Some(job().to_wire()),
        earlier,
        version: input.number(0),
        sources: Vec::new(),
        shards_in_store: vec![input.number(0) as u32],
    };
    (Reshard { target, copy: copy_place(input) }, plan)
}

impl FuzzedTrainers<'_> {
    /// Takes one turn for a trainer: connects, disconnects or sends a request.
    fn act(&mut self, usual_rank: u64) {
        self.now += Duration::from_secs(self.input.number(0).min(1000));
        self.shard.handle_timeout(self.now);
        let rank = self.input.number(usual_rank) as usize % 2;
        match (self.connections[rank], self.input.byte()) {
            (None, _) => {
                self.opened += 1;
                let id = *self.connections[rank].insert(ConnectionId(self.opened));
                self.shard.handle_event(id, Event::Connected { incarnation: 0 }, self.now);
                self.send(id, rank, true);
            }
            (Some(id), 250..) => {
                self.connections[rank] = None;
                self.shard.handle_event(
                    id,
                    Event::Lost { cause: Disconnect::Closed, unfilled: Vec::new() },
                    self.now,
                );
            }
            (Some(id), _) if !self.stalled.contains(&id) => self.send(id, rank, false),
            _ => {}
        }
        self.settle();
    }

    fn send(&mut self, id: ConnectionId, rank: usize, is_first: bool) {
        let (request, body_len) = self.request(rank as u64, is_first);
        let head = if self.input.byte() == u8::MAX {
            self.input.bytes()
        } else {
            request.with_body(Vec::new()).into_parts().0
        };
        // A long body that the shard might accept would only make the fuzzer slow.
        let body_len = self.input.number(body_len);
        let body_len = if (1 << 16..1 << 50).contains(&body_len) { 0 } else { body_len };
        self.stalled.push(id);
        self.shard.handle_event(id, Event::Head { head, body_len }, self.now);
    }

    /// A request, and the length that its body should have.
    fn request(&mut self, rank: u64, is_first: bool) -> (Request, u64) {
        let input = &mut self.input;
        let (version, rank) =
            (input.number(self.shard.version().unwrap_or(0)), input.number(rank) as u32);
        let worker = crate::wire::Worker { index: rank, count: input.number(0) as u32 };
        match input.byte() % 16 {
            choice if choice == 1 || (is_first && choice == 0) => {
                let (session_id, storage_id, first) =
                    (input.number(0), input.number(0), input.number(version.saturating_sub(2)));
                let copy = copy_place(input);
                (
                    Request::Hello(Hello {
                        worker: Some(worker),
                        session_id,
                        storage_id,
                        first,
                        step: version,
                        copy,
                        shard: input.number(0) as u32,
                        generation: input.number(0),
                    }),
                    0,
                )
            }
            choice @ 2..4 => {
                let position = ShardPosition {
                    index: input.number(0) as u32,
                    dense_shards: input.number(2) as u32,
                    ..LAYOUT.position(0)
                };
                let claim = Claim {
                    worker: Some(worker),
                    session_id: input.number(0),
                    position: Some(position),
                    run: input.flag().then(|| input.number(0)),
                    copy: copy_place(input),
                    fetch_elsewhere: input.flag(),
                    generation: input.number(0),
                };
                (
                    if choice == 2 { Request::Check(claim) } else { Request::Claim(claim) },
                    job().encode().len() as u64,
                )
            }
            4..7 => {
                let parts: Vec<_> =
                    (0..2).rev().map(|table| pushes::part(input, table, 230)).collect();
                let body_len =
                    parts.iter().fold(0, |sum, part| part.rows.wrapping_mul(8).wrapping_add(sum));
                let (state_of, id, is_ahead) =
                    (input.flag().then_some(rank), input.number(1), input.byte() % 2 == 1);
                let version = version.wrapping_add(is_ahead.into());
                (Request::Pull(Pull { version, parts, state_of, id, is_ahead }), body_len)
            }
            7 => {
                let (table, after) =
                    (input.number(1) as u32, input.flag().then(|| input.number(0)));
                let (limit, content) = (input.number(2), i32::from(input.byte() % 6));
                (Request::Scan(Scan { version, table, after, limit, content }), 0)
            }
            8 if input.flag() => {
                (Request::Inspect(Inspect { version, table: input.number(1) as u32 }), 0)
            }
            8 => (Request::List(Default::default()), 0),
            9 if input.flag() => (Request::Goodbye(worker), 0),
            9 if input.flag() => (Request::MayLeave(Default::default()), 0),
            9 if input.flag() => (Request::Echo(Default::default()), input.number(1)),
            9 => {
                let (allow_vacant, scope) = (input.flag(), input.number(1) as i32);
                (Request::Describe(Describe { allow_vacant, scope }), 0)
            }
            13 if input.flag() => {
                let (scope, awaits_rank) = (input.number(1) as i32, input.flag());
                (Request::Survey(Survey { scope, awaits_rank, loaded_generation: None }), 0)
            }
            14 if input.flag() => {
                let (request, plan) = reshard(input);
                self.plan = plan.encode_to_vec();
                (Request::Reshard(request), self.plan.len() as u64)
            }
            12 if input.flag() => (Request::Copy(copy_request(input)), input.number(12)),
            11 if input.flag() => (Request::Status(Default::default()), 0),
            10 if input.byte() > 240 => (
                Request::Abort(Failure {
                    severity: input.number(0) as i32,
                    cause: "\n".into(),
                    kind: input.number(0) as i32,
                    origin: None,
                }),
                0,
            ),
            _ => {
                let (push, body_len) = pushes::push(input, version);
                (Request::Push(push), body_len)
            }
        }
    }

    /// Carries out the shard's actions. The input may hold back the shard's work and its disk.
    fn settle(&mut self) {
        let mut is_held_back = self.input.byte() >= 200;
        loop {
            if let Some(action) = self.shard.poll_action() {
                self.perform(action);
            } else if !is_held_back && self.shard.has_work(&|_| true) {
                self.shard.work(self.now, &|_| true);
            } else if !is_held_back && let Some(task) = self.tasks.pop_front() {
                let done = self.folder.perform(task, &self.allocator).unwrap();
                // No holder ever answers here, so a task that needs one is repeated without end.
                let is_stalled =
                    matches!(done, DiskDone::Stalled { .. } | DiskDone::Located { .. });
                self.shard.handle_disk(done, self.now);
                is_held_back = is_stalled;
            } else {
                return;
            }
        }
    }

    fn perform(&mut self, action: ShardAction) {
        match action {
            ShardAction::Land(id, mut buffers) => {
                self.stalled.retain(|stalled| *stalled != id);
                match (&mut buffers[..], job().encode()) {
                    ([only], job) if only.len() == job.len() => {
                        only.copy_from_slice(&job);
                        only[usize::from(self.input.byte()) % job.len()] ^=
                            self.input.number(0) as u8;
                    }
                    ([only], _) if only.len() == self.plan.len() => {
                        only.copy_from_slice(&self.plan)
                    }
                    (buffers, _) => self.input.fill(buffers),
                }
                self.shard.handle_event(id, Event::Body(buffers), self.now);
            }
            ShardAction::Close(id) | ShardAction::CloseGently(id) => {
                self.connections = self.connections.map(|open| open.filter(|open| *open != id));
            }
            ShardAction::Disk(task) => self.tasks.push_back(task),
            ShardAction::Hold(task) => {
                let done = self.held_copies.serve(task, self.now).unwrap();
                self.shard.handle_held(done, self.now);
            }
            ShardAction::Send(_, message) => {
                if let Some(Reply::Status(_)) = Reply::from_head(message.head()) {
                    // Decodes the status as an observer would, first intact and then damaged.
                    let mut bytes = message.body()[0].to_vec();
                    assert_eq!(ShardStatus::decode(&bytes).unwrap().folder, "folder");
                    bytes.iter_mut().zip(self.input.bytes()).for_each(|(byte, mask)| *byte ^= mask);
                    ShardStatus::decode(&bytes);
                }
            }
            ShardAction::Exit(_) => {}
        }
    }
}
