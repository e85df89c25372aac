//! Sorts the folders that were found by their shards, and checks that together they are one run.

use std::path::Path;

use outrigger_disk::Files;

use super::search::{self, FoundFolder};
use crate::Error;
use crate::checkpoint::redundant::RedundantFolder;
use crate::settings::SAVE_DIR;
use crate::store::ShardIdentity;
use crate::wire::ShardPosition;

/// One shard of a run, with every copy of its files.
pub struct FoundShard {
    pub identity: ShardIdentity,
    pub folder: RedundantFolder,
}

/// Each shard of the run under `directories`, in order. There is at least one.
///
/// A second copy stands in for a shard whose own folder is missing, or has no intact header.
pub fn find_shards(directories: &[impl AsRef<Path>]) -> Result<Vec<FoundShard>, Error> {
    let mut folders = Vec::new();
    for directory in directories.iter().map(AsRef::as_ref) {
        let found = search::shard_folders(directory)?;
        if found.is_empty() {
            let remedy = match outrigger_disk::is_url(directory) {
                true => "check the URL".into(),
                false => format!("name each pserver's {SAVE_DIR}"),
            };
            return Err(Error::Invalid(format!("{directory:?} holds no checkpoints; {remedy}")));
        }
        folders.extend(found);
    }
    folders.sort_by_key(|folder| folder.is_copy);
    let (mut shards, mut ruined, mut stand_ins) = (Vec::<FoundShard>::new(), None, Vec::new());
    for FoundFolder { files, is_copy } in folders {
        let mut damages = Vec::new();
        let Some(header) = RedundantFolder::new(files.clone()).newest_header(&mut damages)? else {
            ruined.get_or_insert(Error::no_intact_checkpoint(files.path(), &damages));
            continue;
        };
        let identity = header.identity;
        if is_copy {
            if let Some(shard) = shards.iter_mut().find(|shard| shard.identity == identity) {
                shard.folder.add_copy(files);
                continue;
            }
            // A copy that an earlier job has left behind is no reason to refuse the folders.
            let conflicts = |shard: &FoundShard| {
                shard.identity.run != identity.run || shard.identity.position == identity.position
            };
            if shards.iter().any(conflicts) {
                continue;
            }
            stand_ins.push((identity.position, files.path().to_owned()));
        }
        shards.push(FoundShard { identity, folder: RedundantFolder::new(files) });
    }
    shards.sort_by_key(|shard| shard.identity.position.index);
    check_one_run(&shards)?;
    check_complete(&shards).map_err(|incomplete| ruined.unwrap_or(incomplete))?;
    for (position, path) in stand_ins {
        tracing::warn!("found no folder of {position}; using its second copy in {path:?}");
    }
    Ok(shards)
}

/// Checks that the shards, which are sorted by index, are of one run, and that none is there twice.
fn check_one_run(shards: &[FoundShard]) -> Result<(), Error> {
    let refuse = |problem| Err(Error::Invalid(problem));
    for [earlier, shard] in shards.array_windows() {
        let (ShardIdentity { job, position, run, .. }, identity) =
            (&earlier.identity, &shard.identity);
        let paths = format!("{:?} and {:?}", earlier.folder.path(), shard.folder.path());
        if identity.run != *run
            || identity.position != (ShardPosition { index: identity.position.index, ..*position })
            || identity.job.tables != job.tables
        {
            return refuse(format!("{paths} are of different runs; name the folders of one"));
        }
        if identity.position == *position {
            return refuse(format!("{paths} are both {position}; name it once"));
        }
    }
    Ok(())
}

/// Checks that no shard of the run is missing.
fn check_complete(shards: &[FoundShard]) -> Result<(), Error> {
    let Some(first) = shards.first() else {
        return Err(Error::Invalid("name a directory to read".into()));
    };
    let shards_before_gap =
        (0..).zip(shards).take_while(|(index, shard)| shard.identity.position.index == *index);
    let first_missing =
        ShardPosition { index: shards_before_gap.count() as u32, ..first.identity.position };
    if first_missing.is_valid() {
        return Err(Error::Invalid(format!(
            "{first_missing} is missing from the run in {:?}; name every pserver's {SAVE_DIR}",
            first.folder.path()
        )));
    }
    Ok(())
}
