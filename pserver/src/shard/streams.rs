//! Updates large dense tables chunk by chunk, while the ranks' gradients are still arriving.
//!
//! Each updated chunk is a copy, which is *staged*: it replaces the table's own chunk only once every
//! push is complete. A trainer on another host gets the staged chunks at once in its pull ahead, but
//! uses no value of a pull before the pull's last reply. So a push that breaks off changes nothing that
//! anyone can see.

use outrigger_transport::ConnectionId;

use super::Shard;
use super::state::{LoadedTables, ShardState};
use crate::Error;

impl Shard {
    /// Stages the table's next chunk, if every rank's gradient for that chunk is here.
    pub(super) fn stage_next_chunk(&mut self, table: usize) -> Result<(), Error> {
        let store = self.state.serving_store().expect("a push is served between steps");
        // The kernel depends on every rank's sample count, and writes come before gradients.
        let is_known = self.ranks.iter().all(|(_, slot)| {
            let is_written = slot.push.writes.iter().any(|(written, _)| *written == table);
            (slot.push.is_streamed || slot.closed_as.is_some()) && !is_written
        });
        if !is_known || self.hyperparameter_conflict(store).is_some() || self.allocator.is_tight() {
            return Ok(());
        }
        let pushes = self.ranks.iter().map(|(_, slot)| &slot.push);
        let Some(kernel) = store.next_kernel(table, pushes) else { return Ok(()) };
        let LoadedTables { store, staged, .. } = self.state.expect_loaded();
        let index = staged.get(&table).map_or(0, Vec::len);
        let mut gradients: Vec<_> =
            self.ranks.pushes_mut().filter_map(|push| push.dense_parts.get_mut(&table)).collect();
        if gradients.iter().any(|chunks| chunks.len() <= index) {
            return Ok(());
        }
        // The gradients' buffers return to the pool, and take the next chunks while still in cache.
        let gradients: Vec<_> =
            gradients.iter_mut().map(|chunks| std::mem::take(&mut chunks[index])).collect();
        let dense = store.dense(table).expect("only a dense table is streamed");
        let chunk = dense.updated_chunk(index, &gradients, &kernel, &store.allocator)?;
        staged.entry(table).or_default().push(chunk);
        Ok(())
    }

    /// Forgets the staged chunks, because a push that went into them is being dropped. The other
    /// ranks' gradients for those chunks are gone, and those ranks may have been sent the chunks. So
    /// all but `kept_connection` must connect again.
    pub(super) fn drop_staged_chunks(&mut self, kept_connection: ConnectionId) {
        if let ShardState::Loaded(tables) = &mut self.state
            && !std::mem::take(&mut tables.staged).is_empty()
        {
            self.disconnect_ranks(Some(kept_connection));
        }
    }

    /// Whether some chunks of the next version have been computed.
    pub fn has_staged_chunks(&self) -> bool {
        matches!(&self.state, ShardState::Loaded(tables) if !tables.staged.is_empty())
    }
}
