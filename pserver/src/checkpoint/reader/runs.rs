//! Sorts the folders that were found by their shards, and checks that together they are one run.

use std::path::{Path, PathBuf};

use outrigger_disk::Files;

use crate::Error;
use crate::checkpoint::redundant::RedundantFolder;
use crate::checkpoint::search::{self, FoundFolder};
use crate::generation::Generation;
use crate::settings::SAVE_DIR;
use crate::store::ShardIdentity;
use crate::wire::ShardPosition;

/// One shard of a run, with every copy of its files.
pub struct FoundShard {
    pub identity: ShardIdentity,
    pub folder: RedundantFolder,
    /// Whether only a second copy was found.
    is_copy: bool,
}

/// Each shard of the run's newest generation under `directories`, in order. There is at least one.
///
/// A second copy stands in for a shard whose own folder is missing, or has no intact header. A
/// warning says so, unless the copy is in `copies_in_use`, which is then brought up to date.
pub fn find_shards(
    directories: &[impl AsRef<Path>],
    copies_in_use: &mut Vec<PathBuf>,
) -> Result<Vec<FoundShard>, Error> {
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
    let (mut shards, mut ruined) = (Vec::<FoundShard>::new(), None);
    for FoundFolder { files, is_copy, .. } in folders {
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
                shard.identity.run != identity.run || shard.identity.name() == identity.name()
            };
            if shards.iter().any(conflicts) {
                continue;
            }
        }
        shards.push(FoundShard { identity, folder: RedundantFolder::new(files), is_copy });
    }
    shards.sort_by_key(|shard| (shard.identity.generation, shard.identity.position.index));
    check_one_run(&shards)?;
    let generation = newest_generation(&shards)?;
    shards.retain(|shard| shard.identity.generation == generation);
    check_complete(&shards).map_err(|incomplete| ruined.unwrap_or(incomplete))?;
    let used_before = std::mem::take(copies_in_use);
    for FoundShard { identity, folder, .. } in shards.iter().filter(|shard| shard.is_copy) {
        let (position, path) = (identity.position, folder.path());
        if !used_before.iter().any(|used| used == path) {
            tracing::warn!("found no folder of {position}; using its second copy in {path:?}");
        }
        copies_in_use.push(path.to_owned());
    }
    Ok(shards)
}

/// Checks that the sorted shards are of one run, and that none is there twice.
fn check_one_run(shards: &[FoundShard]) -> Result<(), Error> {
    let refuse = |problem| Err(Error::Invalid(problem));
    for [earlier, shard] in shards.array_windows() {
        let (ShardIdentity { job, position, run, generation, .. }, identity) =
            (&earlier.identity, &shard.identity);
        let paths = format!("{:?} and {:?}", earlier.folder.path(), shard.folder.path());
        if identity.run != *run
            || (identity.generation == *generation
                && identity.position.layout() != position.layout())
            || identity.job.tables != job.tables
        {
            return refuse(format!("{paths} are of different runs; name the folders of one"));
        }
        if identity.name() == earlier.identity.name() {
            return refuse(format!("{paths} are both {position}; name it once"));
        }
    }
    Ok(())
}

/// The generation of the sorted shards in which all have the newest version in common. A move to
/// other shards may be unfinished, and a pserver that has left the job keeps its old folder.
///
/// If a later generation lacks a shard and has trained past that version, the result is the later
/// one. The caller then reports what is missing, and reads no outdated weights.
fn newest_generation(shards: &[FoundShard]) -> Result<Generation, Error> {
    let (mut complete, mut incomplete) = (Vec::new(), Vec::new());
    for shards in shards.chunk_by(|a, b| a.identity.generation == b.identity.generation) {
        let mut common = shards[0].folder.versions()?;
        for shard in &shards[1..] {
            common = &common & &shard.folder.versions()?;
        }
        let list = if check_complete(shards).is_ok() { &mut complete } else { &mut incomplete };
        list.push((common.last().copied(), shards[0].identity.generation));
    }
    let best = complete.into_iter().max();
    incomplete.retain(|it| best.is_none_or(|best| it.0 > best.0 && it.1 > best.1));
    Ok(incomplete.pop().or(best).map_or(Generation::FIRST, |(_, generation)| generation))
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
