//! Decides from a survey of the shards whether a job can go on where it is, or must first move.
//!
//! Each version has only one possible value. So any generation of which every shard has one version
//! somewhere will do as the source of a move, and the only question is which loses the fewest steps.

use std::collections::{BTreeMap, BTreeSet};

use crate::Error;
use crate::generation::Generation;
use crate::placement::Layout;
use crate::settings::{CHECKPOINT_URL, PSERVERS, SAVE_DIR};
use crate::wire::stored_shard::Place;
use crate::wire::{Inventory, Scope, ShardName, ShardPosition, Surveyed, one_line, reshard_plan};

/// The most folders that a plan names for one earlier shard.
const MAX_SOURCES: usize = 4;
/// A version is given up once this many moves from it have failed. The first may have met a folder
/// that was lost after the survey.
const MAX_FAILURES: usize = 2;

/// One shard's answers to the surveys so far.
pub struct ShardSurvey {
    /// The shard's name for messages.
    pub name: String,
    pub address: String,
    pub surveyed: Surveyed,
    pub inventory: Inventory,
}

/// All that a trainer knows when it decides.
pub struct Situation<'a> {
    /// In the order of the trainer's shards.
    pub shards: &'a [ShardSurvey],
    pub layout: Layout,
    /// The widest scope that has been surveyed.
    pub scope: Scope,
    pub expected_run: Option<u64>,
    pub failed_moves: &'a [FailedMove],
}

/// A move that met a damaged file.
pub struct FailedMove {
    pub source: Generation,
    pub version: u64,
    pub damage: String,
}

/// What a trainer does after a survey.
#[derive(Debug, PartialEq)]
pub enum Decision {
    /// Join this generation. A shard that lacks its checkpoints will fetch them, or say that it cannot.
    Stay(Generation),
    Move(Move),
    /// Survey this wider scope.
    Widen(Scope),
}

/// How to build a new generation.
#[derive(Clone, Debug, PartialEq)]
pub struct Move {
    pub run: u64,
    pub target: Generation,
    pub source: Generation,
    pub source_layout: Layout,
    pub version: u64,
    pub sources: Vec<reshard_plan::Source>,
    pub shards_in_store: Vec<u32>,
}

/// Which shard of which generation some tables or checkpoints are.
#[derive(Clone, Copy, PartialEq)]
struct Name {
    run: u64,
    generation: Generation,
    position: ShardPosition,
}

/// A folder of checkpoints that some shard has reported.
struct Folder<'a> {
    name: Name,
    versions: &'a [u64],
    path: &'a str,
    place: Place,
    /// The index of the shard that has reported the folder.
    reporter: usize,
}

/// The folders of one run, and what each of the trainer's shards is at present.
struct Run<'a> {
    situation: &'a Situation<'a>,
    id: u64,
    folders: Vec<Folder<'a>>,
    present: Vec<Option<Name>>,
}

impl Name {
    fn from_wire(name: Option<ShardName>) -> Option<Self> {
        let ShardName { run, generation, position } = name?;
        let position = position.filter(ShardPosition::is_valid)?;
        Some(Self { run, generation: Generation(generation), position })
    }
}

impl Situation<'_> {
    pub fn decide(&self) -> Result<Decision, Error> {
        let loaded =
            Vec::from_iter(self.shards.iter().map(|it| Name::from_wire(it.surveyed.loaded)));
        // A running job is never moved. Its shards refuse a trainer whose list differs.
        let running = self.shards.iter().zip(&loaded).find(|(shard, _)| shard.surveyed.has_ranks);
        if let Some((_, name)) = running {
            return Ok(Decision::Stay(name.map_or(Generation::FIRST, |name| name.generation)));
        }
        if let Some(first) = loaded[0]
            && loaded.iter().all(Option::is_some)
            && self.are_in_place(&loaded, first.generation)
        {
            return Ok(Decision::Stay(first.generation));
        }
        self.check_shards_differ()?;
        if self.scope == Scope::Memory {
            return Ok(Decision::Widen(Scope::Folders));
        }
        match self.find_run(loaded)? {
            Some(run) => run.decide(),
            None if self.can_widen() => Ok(Decision::Widen(Scope::Store)),
            None => self.check_all_readable().map(|()| Decision::Stay(Generation::FIRST)),
        }
    }

    fn can_widen(&self) -> bool {
        self.scope == Scope::Folders && self.shards[0].surveyed.has_store
    }

    /// Whether each shard that has a name is of `generation`, and is where the trainer's list puts it.
    fn are_in_place(&self, names: &[Option<Name>], generation: Generation) -> bool {
        names.iter().enumerate().all(|(shard, name)| {
            name.is_none_or(|it| {
                (it.generation, it.position) == (generation, self.layout.position(shard))
            })
        })
    }

    fn check_shards_differ(&self) -> Result<(), Error> {
        let mut seen = BTreeMap::new();
        for shard in self.shards {
            if let Some(other) = seen.insert(shard.surveyed.responder, &shard.name) {
                let name = &shard.name;
                return Err(Error::Invalid(format!(
                    "{other} and {name} are one and the same; check {PSERVERS}"
                )));
            }
        }
        Ok(())
    }

    /// Refuses to begin a new job beside checkpoints that cannot be read.
    fn check_all_readable(&self) -> Result<(), Error> {
        for ShardSurvey { name, inventory, .. } in self.shards {
            if let Some(problem) = inventory.unreadable_folders.first() {
                return Err(Error::Inconsistent(format!("{name}: {}", one_line(problem))));
            }
        }
        Ok(())
    }

    /// The run that the shards have in their own folders, or else the one of which they have found
    /// folders. `None` if they have found nothing.
    fn find_run(&self, mut present: Vec<Option<Name>>) -> Result<Option<Run<'_>>, Error> {
        let mut folders = Vec::new();
        for (reporter, shard) in self.shards.iter().enumerate() {
            for stored in &shard.inventory.shards {
                let (versions, path, place) =
                    (&stored.versions[..], &*stored.folder, stored.place());
                let folder = |name| Folder { name, versions, path, place, reporter };
                folders.extend(Name::from_wire(stored.name).map(folder));
            }
        }
        // While a pserver restarts, the others take its folder for an abandoned one.
        let in_use = folders.iter().filter(|it| it.place != Place::Abandoned).map(|it| it.path);
        let in_use = BTreeSet::from_iter(in_use);
        folders.retain(|folder| folder.place != Place::Abandoned || !in_use.contains(folder.path));
        let own = Vec::from_iter(folders.iter().filter(|folder| folder.place == Place::Own));
        let unloaded = Vec::from_iter(present.iter().map(Option::is_none));
        for folder in own.iter().filter(|folder| unloaded[folder.reporter]) {
            let name = &mut present[folder.reporter];
            if name.is_none_or(|name| name.generation < folder.name.generation) {
                *name = Some(folder.name);
            }
        }
        let is_expected = |folder: &&Folder| Some(folder.name.run) == self.expected_run;
        let expected = Vec::from_iter(folders.iter().filter(is_expected));
        let all = Vec::from_iter(&folders);
        let deciding =
            [own, expected, all].into_iter().find(|it| !it.is_empty()).unwrap_or_default();
        if let Some(other) = deciding.iter().find(|other| other.name.run != deciding[0].name.run) {
            let [first, other] = [deciding[0], other].map(|it| self.describe(it));
            return Err(Error::Inconsistent(format!(
                "{first} and {other} hold different runs; check {PSERVERS} and each pserver's {SAVE_DIR}"
            )));
        }
        let names =
            deciding.iter().map(|folder| folder.name).chain(present.iter().flatten().copied());
        let Some(id) = names.map(|name| name.run).next() else { return Ok(None) };
        folders.retain(|folder| folder.name.run == id);
        Ok(Some(Run { situation: self, id, folders, present }))
    }

    fn describe(&self, folder: &Folder) -> String {
        format!("{} in {:?}", self.shards[folder.reporter].name, one_line(folder.path))
    }
}

impl Run<'_> {
    fn decide(&self) -> Result<Decision, Error> {
        let situation = self.situation;
        let mut source_versions = self.source_versions();
        let later = source_versions.last().and_then(|&best| self.generation_ahead_of(best));
        if later.is_some() {
            source_versions.clear();
        }
        let best = source_versions.last().copied();
        let own_generation = self.present.iter().flatten().map(|name| name.generation).max();
        let generation = later.or(own_generation).or(best.map(|(_, source)| source));
        let generation = generation.unwrap_or(self.newest_generation());
        let fits = self.layout_of(generation) == Some(situation.layout)
            && situation.are_in_place(&self.present, generation);
        // If a shard's checkpoints are in an abandoned folder, the job moves, which deletes that folder.
        if fits && !self.of(generation).any(|folder| folder.place == Place::Abandoned) {
            let version = self.whole_versions(generation).pop_last();
            let is_being_created = generation == Generation::FIRST && self.is_untrained();
            if is_being_created
                || (version.is_some() && version >= best.map(|(version, _)| version))
            {
                return Ok(Decision::Stay(generation));
            }
        }
        let is_expected = situation.expected_run.is_none_or(|run| run == self.id);
        match best {
            // The store may be ahead of the folders, and a move would in the end delete what it has.
            _ if situation.can_widen() => Ok(Decision::Widen(Scope::Store)),
            Some((version, _)) if is_expected => {
                Ok(Decision::Move(self.plan(&source_versions, version)))
            }
            _ if fits && situation.failed_moves.is_empty() => Ok(Decision::Stay(generation)),
            _ if is_expected => Err(self.cannot_move(generation)),
            _ => Err(Error::Inconsistent(format!(
                "the pservers do not hold the run that this trainer was part of; give them their earlier {SAVE_DIR}, or this trainer a new one to start afresh"
            ))),
        }
    }

    fn of(&self, generation: Generation) -> impl Iterator<Item = &Folder<'_>> {
        self.folders.iter().filter(move |folder| folder.name.generation == generation)
    }

    fn names(&self) -> impl Iterator<Item = Name> {
        self.present.iter().flatten().copied().chain(self.folders.iter().map(|folder| folder.name))
    }

    fn newest_generation(&self) -> Generation {
        self.names().map(|name| name.generation).max().unwrap_or_default()
    }

    fn layout_of(&self, generation: Generation) -> Option<Layout> {
        self.names().find(|name| name.generation == generation).map(|name| name.position.layout())
    }

    /// Whether no shard has a checkpoint past version 0.
    fn is_untrained(&self) -> bool {
        self.folders.iter().flat_map(|folder| folder.versions).all(|&version| version == 0)
    }

    /// For each version of a generation, the shards that have it in some folder.
    fn shards_by_version(&self, generation: Generation) -> BTreeMap<u64, BTreeSet<u32>> {
        let (mut shards, layout) = (BTreeMap::<_, BTreeSet<_>>::new(), self.layout_of(generation));
        for folder in self.of(generation).filter(|it| Some(it.name.position.layout()) == layout) {
            for &version in folder.versions {
                shards.entry(version).or_default().insert(folder.name.position.index);
            }
        }
        shards
    }

    /// The versions that every shard of a generation has in some folder.
    fn whole_versions(&self, generation: Generation) -> BTreeSet<u64> {
        let (count, mut shards) =
            (self.layout_of(generation).map(Layout::shards), self.shards_by_version(generation));
        shards.retain(|_, shards| Some(shards.len()) == count);
        shards.into_keys().collect()
    }

    /// The versions from which a move can begin, each with its generation.
    fn source_versions(&self) -> BTreeSet<(u64, Generation)> {
        let mut sources = BTreeSet::new();
        for generation in BTreeSet::from_iter(self.folders.iter().map(|it| it.name.generation)) {
            // Version 0 follows from the job alone.
            let versions =
                if self.is_untrained() { [0].into() } else { self.whole_versions(generation) };
            sources.extend(versions.into_iter().map(|version| (version, generation)));
        }
        sources.retain(|&source| {
            let failures = self.situation.failed_moves.iter();
            failures.filter(|failed| (failed.version, failed.source) == source).count()
                < MAX_FAILURES
        });
        sources
    }

    /// A generation that lacks some shard, but has trained past the `best` source of a move. That source
    /// is then an outdated folder, and a move from it would delete the job's real checkpoints.
    fn generation_ahead_of(&self, (version, source): (u64, Generation)) -> Option<Generation> {
        // A job may always go back to its last upload.
        let mut uploaded = self.folders.iter().filter(|it| it.place == Place::ObjectStore);
        if uploaded.any(|it| !self.whole_versions(it.name.generation).is_empty()) {
            return None;
        }
        let ahead = self.folders.iter().filter(|folder| folder.versions.last() > Some(&version));
        let is_later = |it: &Generation| *it != source && it.number() >= source.number();
        let later = BTreeSet::from_iter(ahead.map(|it| it.name.generation).filter(is_later));
        later.into_iter().rfind(|&it| self.has_trained(it) && self.whole_versions(it).is_empty())
    }

    /// Whether a generation has some version other than the one with which it began.
    fn has_trained(&self, generation: Generation) -> bool {
        self.of(generation).any(|Folder { name, versions, .. }| {
            let begun_at =
                |version| Generation::new(generation.number(), name.position.layout(), version);
            versions.iter().any(|&version| begun_at(version) != generation)
        })
    }

    /// Continues the unfinished move from `version` if there is one, and otherwise begins a move.
    fn plan(&self, source_versions: &BTreeSet<(u64, Generation)>, version: u64) -> Move {
        let (layout, newest) = (self.situation.layout, self.newest_generation());
        let mut at_version =
            source_versions.iter().rev().filter(|it| it.0 == version).map(|it| it.1);
        let earlier = at_version.clone().find(|&source| source < newest);
        let (source, target) = match earlier.filter(|_| self.can_continue(newest, version)) {
            Some(source) => (source, newest),
            None => {
                let source = at_version.next().expect("the version is one of the sources");
                (source, Generation::new(newest.number().saturating_add(1), layout, version))
            }
        };
        let (mut folders, mut shards_in_store) = (BTreeMap::<_, Vec<&Folder>>::new(), Vec::new());
        for folder in self.of(source).filter(|folder| folder.versions.contains(&version)) {
            let shard = folder.name.position.index;
            if folder.place == Place::ObjectStore {
                shards_in_store.push(shard);
                continue;
            }
            // On a shared file system, every shard reports the same abandoned folders.
            let of_shard = folders.entry(shard).or_default();
            if folder.place != Place::Abandoned
                || of_shard.iter().all(|other| other.path != folder.path)
            {
                of_shard.push(folder);
            }
        }
        let mut sources = Vec::new();
        for (earlier_shard, mut folders) in folders {
            folders.sort_by_key(|folder| folder.place);
            sources.extend(folders.iter().take(MAX_SOURCES).map(|folder| reshard_plan::Source {
                earlier_shard,
                address: self.situation.shards[folder.reporter].address.clone(),
                folder: folder.path.into(),
            }));
        }
        let source_layout = self.layout_of(source).expect("a source has folders");
        Move { run: self.id, target, source, source_layout, version, sources, shards_in_store }
    }

    /// Whether `generation` is what a move from `version` to the trainer's shards has built so far.
    fn can_continue(&self, generation: Generation, version: u64) -> bool {
        let layout = self.situation.layout;
        let built = self.present.iter().map(|name| name.filter(|it| it.generation == generation));
        generation == Generation::new(generation.number(), layout, version)
            && self.situation.are_in_place(&Vec::from_iter(built), generation)
            && self
                .of(generation)
                .all(|it| it.place != Place::Abandoned && it.versions == [version])
    }

    /// The error for a job of which no version is whole. It names a shard that `generation` lacks.
    fn cannot_move(&self, generation: Generation) -> Error {
        let Situation { shards, layout, failed_moves, .. } = self.situation;
        if let Some(FailedMove { damage, .. }) = failed_moves.first() {
            return Error::Inconsistent(format!(
                "cannot move the job to {layout}: {damage}; restore that file"
            ));
        }
        // An unfinished move always lacks shards, so name one that the generation before it lacks.
        let is_unfinished = |&later: &Generation| {
            !self.has_trained(later) && self.folders.iter().any(|it| it.name.generation < later)
        };
        let earlier = self.names().map(|name| name.generation).filter(|&it| it <= generation);
        let generation = earlier.filter(|it| !is_unfinished(it)).max().unwrap_or(generation);
        let earlier_layout = self.layout_of(generation).unwrap_or(*layout);
        let fullest = self.shards_by_version(generation).into_values().max_by_key(BTreeSet::len);
        let fullest = fullest.unwrap_or_default();
        let missing = (0..).find(|&shard| !fullest.contains(&shard)).unwrap_or(0);
        let (missing, others) = (
            earlier_layout.position(missing as usize),
            earlier_layout.shards().saturating_sub(fullest.len() + 1),
        );
        let others = if others > 0 { format!(", or of {others} more") } else { String::new() };
        let own_folders = BTreeSet::from_iter(shards.iter().map(|it| &it.inventory.own_folder));
        let mut locked = shards.iter().flat_map(|shard| &shard.inventory.locked_folders);
        let in_use = match locked.find(|path| !own_folders.contains(path)) {
            Some(path) => format!(" (if it is in {:?}, stop the pserver there)", one_line(path)),
            None => String::new(),
        };
        let going_back = match self.source_versions().last().zip(generation.folder_name()) {
            Some(((version, _), folder)) => {
                format!("; to go back to step {version} instead, delete every folder {folder:?}")
            }
            None => String::new(),
        };
        Error::Inconsistent(format!(
            "cannot move the job from {earlier_layout} to {layout}: the pservers have no checkpoint of the earlier \
             {missing}{others}{in_use}; check {PSERVERS}, or bring that pserver or its folder back, or give the job's {CHECKPOINT_URL}{going_back}"
        ))
    }
}
