//! A model at one step, which never changes while it is served.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use outrigger_cluster::Failure;
use outrigger_pserver::LoadedCheckpoint;
use outrigger_trainer::{Predictor, RecordScorer};

/// A model that can score JSON records, and the step of training that its weights are from.
pub struct Snapshot {
    pub(crate) predictor: Predictor,
    /// `None` for a model file, which does not record its step.
    pub(crate) step: Option<u64>,
    /// The file from which rows are still read, and its stamp when the model was opened.
    file_in_use: Option<(File, Stamp)>,
}

/// The snapshot that new requests get. There is none before a job's first checkpoint.
#[derive(Default)]
pub struct CurrentSnapshot(Mutex<Option<Arc<Snapshot>>>);

/// A file's size and the time of its last write.
type Stamp = (u64, SystemTime);

impl Snapshot {
    /// Opens a model file, or the folder that holds one. Large tables stay on disk.
    pub fn open(path: &Path) -> Result<Self, Failure> {
        let predictor = Predictor::open(path)?;
        RecordScorer::new(&predictor)?;
        // An object store itself fails the reads of an object that has been replaced.
        let file_in_use = predictor.file_in_use().filter(|path| path.is_file()).map(|path| {
            let opened = File::open(path).and_then(|file| stamp(&file).map(|stamp| (file, stamp)));
            opened.map_err(Failure::cannot(format!("read {}", path.display())))
        });
        Ok(Self { file_in_use: file_in_use.transpose()?, predictor, step: None })
    }

    /// The model in a checkpoint of the job at `location`. It shares what it can with `previous`.
    pub(crate) fn of_checkpoint(
        checkpoint: Arc<LoadedCheckpoint>,
        location: &Path,
        previous: Option<&Self>,
    ) -> Result<Self, Failure> {
        let step = Some(checkpoint.updates());
        let previous = previous.map(|snapshot| &snapshot.predictor);
        let predictor = Predictor::of_checkpoint(checkpoint, location, previous)?;
        RecordScorer::new(&predictor)?;
        Ok(Self { predictor, step, file_in_use: None })
    }

    /// The label of each class. Empty if the model predicts a number or a similarity.
    pub fn classes(&self) -> &[String] {
        self.predictor.classes()
    }

    /// Whether the file from which rows are read has been written to, so that they may be another
    /// model's. A file that is renamed into its place does no harm.
    pub(crate) fn is_overwritten(&self) -> bool {
        self.file_in_use.as_ref().is_some_and(|(file, opened)| stamp(file).ok() != Some(*opened))
    }
}

impl CurrentSnapshot {
    pub fn get(&self) -> Option<Arc<Snapshot>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn replace(&self, snapshot: Snapshot) {
        let old = self.0.lock().unwrap_or_else(PoisonError::into_inner).replace(Arc::new(snapshot));
        // Freeing a large model takes time, so it happens after the lock has been released.
        drop(old);
    }
}

fn stamp(file: &File) -> io::Result<Stamp> {
    let metadata = file.metadata()?;
    Ok((metadata.len(), metadata.modified()?))
}
