//! Pulls, scans and inspections. One method starts each of them, and another polls for its result.

use outrigger_transport::BufMut;

use super::Session;
use super::peer::ExpectedReply;
use super::phase::StepState;
use crate::client::tensors::{self, Pulled, Rows, ScanPage, Selection, TableState, Want};
use crate::placement::Layout;
use crate::wire::{self, Inspect, Progress, Reply, Request, page_rows};
use crate::{Content, Error, FailureKind, Initializer, Job, Shape};

impl Session {
    pub fn pull(&mut self, wants: &[Want<'_>]) -> Result<(), Error> {
        let job = self.job()?;
        if wants.len() > Job::MAX_TABLES {
            return Err(Error::Invalid(format!(
                "a pull has at most {} parts, not {}",
                Job::MAX_TABLES,
                wants.len()
            )));
        }
        let selections = wants
            .iter()
            .map(|&want| Selection::new(want, job, self.config.layout))
            .collect::<Result<Vec<_>, _>>()?;
        let requests =
            tensors::pull_messages(self.step(), &selections, self.config.layout, &self.pool)?;
        for (shard, (message, pieces)) in requests.into_iter().enumerate() {
            self.request(
                shard,
                message,
                ExpectedReply::Weights { buffer_count: pieces.len(), buffers: pieces },
            );
        }
        Ok(())
    }

    pub fn poll_pulled(&mut self) -> Result<Option<Pulled>, Error> {
        self.job()?;
        if !self.is_answered() {
            return Ok(None);
        }
        let member = self.phase.expect_member();
        if matches!(member.step_state, StepState::MustPull) {
            member.step_state = StepState::Pulled { pushed_tables: Vec::new() };
        }
        let progress = match self.peers[0].reply {
            Some((Reply::Pulled(progress), _)) => progress,
            _ => Progress::default(),
        };
        Ok(Some(Pulled::assemble(progress, self.take_replies().map(|(_, pieces)| pieces))))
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
