//! Pulls and scans. Each has a start, and a poll that gives its result.

use outrigger_transport::BufMut;

use super::Session;
use super::peer::ExpectedReply;
use crate::client::tensors::{self, Pulled, Rows, ScanPage, Selection, Want};
use crate::wire::{self, Progress, Reply, Request, page_rows};
use crate::{Error, Job, Shape};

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
            .map(|&want| Selection::new(want, job, self.layout))
            .collect::<Result<Vec<_>, _>>()?;
        let requests = tensors::pull_messages(self.step(), &selections, self.layout, &self.pool)?;
        for (shard, (message, pieces)) in requests.into_iter().enumerate() {
            self.ask(shard, message, ExpectedReply::Weights { count: pieces.len(), pieces });
        }
        Ok(())
    }

    pub fn poll_pulled(&mut self) -> Result<Option<Pulled>, Error> {
        self.job()?;
        if !self.is_answered() {
            return Ok(None);
        }
        self.has_pulled = true;
        let progress = match self.peers[0].reply {
            Some((Reply::Pulled(progress), _)) => progress,
            _ => Progress::default(),
        };
        Ok(Some(Pulled::assemble(progress, self.take_replies().map(|(_, pieces)| pieces))))
    }

    pub fn scan(&mut self, table: usize, after: Option<u64>, limit: usize) -> Result<(), Error> {
        let (width, limit) = self.page_shape(table, limit)?;
        let scan =
            wire::Scan { version: self.step(), table: table as u32, after, limit: limit as u64 };
        for shard in 0..self.peers.len() {
            self.ask(
                shard,
                Request::Scan(scan).with_body(Vec::new()),
                ExpectedReply::Rows { limit: scan.limit, width: width as u64 },
            );
        }
        Ok(())
    }

    /// Takes the same table and limit as `scan`.
    pub fn poll_scanned(&mut self, table: usize, limit: usize) -> Result<Option<Rows>, Error> {
        let (width, asked) = self.page_shape(table, limit)?;
        if !self.is_answered() {
            return Ok(None);
        }
        let page =
            |(answer, body): (Reply, Vec<BufMut>)| match (answer, <[BufMut; 2]>::try_from(body)) {
                (Reply::Scanned(scanned), Ok([keys, values])) => Some(ScanPage {
                    keys: keys.freeze(),
                    values: values.freeze(),
                    rows_in_shard: scanned.rows_in_shard,
                }),
                _ => None,
            };
        let pages: Vec<_> = self.take_replies().filter_map(page).collect();
        Ok(Some(Rows::merge(&pages, asked, limit, width)))
    }

    /// A table's width, and how many rows to ask of each shard.
    fn page_shape(&self, table: usize, limit: usize) -> Result<(usize, usize), Error> {
        let holders = if self.layout.sparse > 0 { self.layout.sparse } else { self.layout.dense };
        match self.job()?.tables.get(table).map(|table| table.shape) {
            Some(Shape::Sparse { width, .. }) if limit > 0 => {
                let width = width as usize;
                Ok((width, limit.div_ceil(holders as usize).min(page_rows(width))))
            }
            _ => Err(Error::Invalid(format!(
                "a scan needs a sparse table and a limit above 0, not table {table} and {limit}"
            ))),
        }
    }
}
