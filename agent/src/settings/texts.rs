//! The texts of the settings files, which are kept while they are good, for a start with bad ones.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{
    Environment, Error, Loaded,
    document::{self, Document},
    resolve,
};

/// Each file's path and text, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Texts(Vec<(PathBuf, String)>);

impl Texts {
    pub fn read(files: &[PathBuf]) -> Result<Self, Error> {
        let read = |path: &PathBuf| Ok((path.clone(), document::read(path)?));
        files.iter().map(read).collect::<Result<_, _>>().map(Self)
    }

    pub fn load(&self, environment: &Environment) -> Result<Loaded, Error> {
        let documents = self.0.iter().map(|(path, text)| Document::parse(path, text));
        resolve(documents.collect::<Result<_, _>>()?, environment)
    }

    /// These texts, with each replaced by its file's present one if that has no mistake of its own.
    /// A mistake in one file must not hold back a change that is being rolled out in another.
    #[must_use]
    pub fn updated_where_good(&self) -> Self {
        let update = |(path, old): &(PathBuf, String)| {
            let new = document::read(path).ok().filter(|new| Document::parse(path, new).is_ok());
            (path.clone(), new.unwrap_or_else(|| old.clone()))
        };
        Self(self.0.iter().map(update).collect())
    }
}
