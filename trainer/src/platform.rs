//! The GPUs and libraries that compute a rank's layers, which decide the model's bits.
//!
//! Ranks may have different platforms, but each must keep its own. A rank stores its platform in
//! its folder, and in every checkpoint for the case that the folder is lost with its host.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::folder::Folder;

const FILE_NAME: &str = "gpus.json";

/// Properties such as the card and each library's version, by name. The CPU has none. The names
/// are stored, and must not change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Platform(pub BTreeMap<String, String>);

impl Platform {
    /// Checks that this platform is the one in the rank's folder and in its `checkpointed` states,
    /// unless the user `accepts_change`. Then stores it in the folder.
    pub fn bind(
        &self,
        folder: &Folder,
        checkpointed: impl Iterator<Item = Self>,
        accepts_change: bool,
    ) -> Result<()> {
        let in_folder = folder.read_json::<Self>(FILE_NAME)?;
        let mut earlier = in_folder.iter().cloned().chain(checkpointed);
        if let Some(change) = earlier.find_map(|earlier| self.change_since(&earlier)) {
            if !accepts_change {
                return Err(Error::OtherGpus { change });
            }
            tracing::warn!("{change}, so the model will differ from an undisturbed run's");
        }
        if in_folder.unwrap_or_default() != *self {
            folder.write_json(FILE_NAME, self)?;
        }
        Ok(())
    }

    /// Describes how this platform differs from an `earlier` one, if it does.
    fn change_since(&self, earlier: &Self) -> Option<String> {
        let (was, is) = (earlier.without(self), self.without(earlier));
        let describe = |own: &Self, whole: &Self, other: &Self| match own.0.is_empty() {
            true if whole.0.is_empty() => "the CPU".to_owned(),
            true => format!("no {}", Vec::from_iter(other.0.keys().cloned()).join(" or ")),
            false => own.to_string(),
        };
        (self != earlier).then(|| {
            let (then, now) = (describe(&was, earlier, &is), describe(&is, self, &was));
            format!("this trainer has so far computed with {then}, but this run has {now}")
        })
    }

    /// Returns the properties that `other` lacks, or has with another value.
    fn without(&self, other: &Self) -> Self {
        let mut own = self.clone();
        own.0.retain(|name, value| other.0.get(name) != Some(value));
        own
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let properties = self.0.iter().map(|(name, value)| format!("{name} {value}"));
        f.write_str(&Vec::from_iter(properties).join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_names_only_what_differs() {
        let [cpu, old, new, with_variable] = [
            "{}",
            r#"{"GPUs":"1 × H100","cuDNN":"9.14.0"}"#,
            r#"{"GPUs":"1 × H100","cuDNN":"9.19.0"}"#,
            r#"{"GPUs":"1 × H100","cuDNN":"9.19.0","NVIDIA_TF32_OVERRIDE":"0"}"#,
        ]
        .map(|stored| serde_json::from_str::<Platform>(stored).unwrap());
        assert_eq!(new.change_since(&new), None);
        for (earlier, later, words) in [
            (&old, &new, "with cuDNN 9.14.0, but this run has cuDNN 9.19.0"),
            (&old, &cpu, "with GPUs 1 × H100, cuDNN 9.14.0, but this run has the CPU"),
            (
                &new,
                &with_variable,
                "with no NVIDIA_TF32_OVERRIDE, but this run has NVIDIA_TF32_OVERRIDE 0",
            ),
        ] {
            let change = later.change_since(earlier).unwrap();
            assert!(change.ends_with(words), "{change}");
        }
    }
}
