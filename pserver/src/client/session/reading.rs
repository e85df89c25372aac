//! Pulls, scans and inspections. One method starts each of them, and another polls for its result.

use std::sync::Arc;

use outrigger_transport::BufMut;

use super::Session;
use super::peer::ExpectedReply;
use super::phase::StepState;
use super::pulls::{PendingPull, PullPlan, ShardPull};
use crate::client::tensors::{self, Pulled, Rows, ScanPage, Selection, TableState, Want};
use crate::placement::Layout;
use crate::wire::{self, Inspect, MAX_PULLS, Pull, Reply, Request, page_rows};
use crate::{Content, Error, FailureKind, Initializer, Job, Shape};

impl Session {
    /// Starts a pull of the present step or, with `is_ahead`, of the next.
    pub fn start_pull(&mut self, wants: &[Want<'_>], is_ahead: bool) -> Result<PendingPull, Error> {
        let job = self.job()?;
        if wants.len() > Job::MAX_TABLES {
            return Err(Error::Invalid(format!(
                "a pull has at most {} parts, not {}",
                Job::MAX_TABLES,
                wants.len()
            )));
        }
        if self.peers.iter().any(|peer| peer.pulls.awaited() >= MAX_PULLS) {
            return Err(Error::Invalid(format!(
                "{MAX_PULLS} pulls are in flight already; wait for one, or put more tables into each"
            )));
        }
        let layout = self.config.layout;
        let selections = wants.iter().map(|&want| Selection::new(want, job, layout));
        let mut selections: Vec<_> =
            selections.collect::<Result<Vec<_>, _>>()?.into_iter().enumerate().collect();
        // The parts are listed in the order in which a shard can send them early.
        selections.sort_by_key(|(_, selection)| {
            let is_dense = selection.row_bytes().is_none();
            (is_dense, !selection.is_streamed(self.dense_chunk_len), selection.table)
        });
        let (order, selections): (Vec<_>, Vec<_>) = selections.into_iter().unzip();
        let row_bytes = selections.iter().filter_map(Selection::row_bytes).collect();
        let version = self.step() + u64::from(is_ahead);
        let pull = PendingPull(Arc::new(PullPlan { version, wants: order, row_bytes }));
        self.last_pull_id += 1;
        let head = Pull { version, id: self.last_pull_id, is_ahead, ..Pull::default() };
        let requests = tensors::pull_messages(&head, &selections, layout, &self.pool)?;
        for (shard, (request, pieces)) in requests.into_iter().enumerate() {
            self.peers[shard].pulls.free_given_up();
            if self.peers[shard].pulls.in_flight() >= MAX_PULLS {
                self.reconnect(shard, "too many pulls were given up");
            }
            self.peers[shard].pulls.add(ShardPull::new(head.id, &pull, request, pieces));
        }
        Ok(pull)
    }

    /// Whether `pull` is of the present step, and has been neither collected nor given up.
    pub fn can_wait(&self, pull: &PendingPull) -> bool {
        pull.step() == self.step() && self.peers[0].pulls.has_answered(pull).is_some()
    }

    pub fn poll_pulled(&mut self, pull: &PendingPull) -> Result<Option<Pulled>, Error> {
        self.job()?;
        if !self.can_wait(pull) {
            let (pulled, present) = (pull.step(), self.step());
            return Err(Error::Invalid(if pulled == present {
                "this pull's result was taken already, or the client has started over since".into()
            } else {
                format!("this pull is for step {pulled}, but the client is at step {present}")
            }));
        }
        if !self.peers.iter().all(|peer| peer.pulls.has_answered(pull) == Some(true)) {
            return Ok(None);
        }
        let member = self.phase.expect_member();
        if matches!(member.step_state, StepState::MustPull { .. }) {
            member.step_state = StepState::Pulled { pushed_tables: Vec::new() };
        }
        let mut shares = self.peers.iter_mut().map(|peer| peer.pulls.collect(pull));
        let (progress, first) = shares.next().expect("a job has a shard");
        let pieces = [first].into_iter().chain(shares.map(|(_, pieces)| pieces));
        Ok(Some(Pulled::assemble(progress, &pull.0.wants, pieces)))
    }

    /// Gives up the pulls of the versions below `version`.
    pub(super) fn give_up_pulls_before(&mut self, version: u64) {
        for peer in &mut self.peers {
            peer.pulls.give_up_before(version);
        }
    }

    pub fn scan(
        &mut self,
        table: usize,
        content: Content,
        after: Option<u64>,
        limit: usize,
    ) -> Result<(), Error> {
        let (width, limit) = self.page_shape(table, content, limit)?;
        let scan = wire::Scan {
            version: self.step(),
            table: table as u32,
            after,
            limit: limit as u64,
            content: content.to_wire(),
        };
        for shard in 0..self.peers.len() {
            self.request(
                shard,
                Request::Scan(scan).with_body(Vec::new()),
                ExpectedReply::Rows { limit: scan.limit, width: width as u64 },
            );
        }
        Ok(())
    }

    /// Takes the same table, content and limit as `scan`.
    pub fn poll_scanned(
        &mut self,
        table: usize,
        content: Content,
        limit: usize,
    ) -> Result<Option<Rows>, Error> {
        let (width, rows_per_shard) = self.page_shape(table, content, limit)?;
        if !self.is_answered() {
            return Ok(None);
        }
        let mut pages = Vec::new();
        for (reply, body) in self.take_replies() {
            if let (Reply::Scanned(scanned), Ok([keys, values])) =
                (reply, <[BufMut; 2]>::try_from(body))
            {
                let (keys, values) = (keys.freeze(), values.freeze());
                pages.push(ScanPage { keys, values, rows_in_shard: scanned.rows_in_shard });
            }
        }
        Ok(Some(Rows::merge(&pages, rows_per_shard, limit, width)))
    }

    /// Asks shard 0 about a table. Every shard would give the same answer.
    pub fn inspect(&mut self, table: usize) -> Result<(), Error> {
        tensors::table_of(self.job()?, table)?;
        let request = Request::Inspect(Inspect { version: self.step(), table: table as u32 });
        self.request(0, request.with_body(Vec::new()), ExpectedReply::Inspected);
        Ok(())
    }

    pub fn poll_inspected(&mut self) -> Result<Option<TableState>, Error> {
        self.job()?;
        let peer = &mut self.peers[0];
        let Some((Reply::Inspected(inspected), _)) = peer.reply.take() else { return Ok(None) };
        match inspected.initializer.and_then(Initializer::from_wire) {
            Some(initializer) => Ok(Some(TableState { updates: inspected.updates, initializer })),
            None => Err(peer.give_up(FailureKind::Other, "it names an impossible initializer")),
        }
    }

    /// The number of values for each key, and how many rows to ask of each shard for a page of
    /// `limit` rows.
    fn page_shape(
        &self,
        table: usize,
        content: Content,
        limit: usize,
    ) -> Result<(usize, usize), Error> {
        let Layout { dense, sparse } = self.config.layout;
        let shards = if sparse > 0 { sparse } else { dense };
        match self.job()?.tables.get(table) {
            Some(table) if matches!(table.shape, Shape::Sparse { .. }) && limit > 0 => {
                let width = tensors::width_of(content, table)?;
                Ok((width, limit.div_ceil(shards as usize).min(page_rows(width))))
            }
            _ => Err(Error::Invalid(format!(
                "a scan needs a sparse table and a limit above 0, not table {table} and {limit}"
            ))),
        }
    }
}
