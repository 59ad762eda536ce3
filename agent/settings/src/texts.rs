//! The texts of the settings files, which are kept while they are good, for a start with bad ones.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{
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

    /// Candidates for when the files cannot all be used: the present files with one old text each,
    /// and then the old texts alone. A mistake in one file must not hold back a change that is being
    /// rolled out in another.
    pub fn fallbacks(&self) -> impl Iterator<Item = Self> {
        let with_old = |kept: usize| {
            let text = |(index, (path, old)): (usize, &(PathBuf, String))| {
                let new = document::read(path).ok().filter(|_| index != kept);
                (path.clone(), new.unwrap_or_else(|| old.clone()))
            };
            Self(self.0.iter().enumerate().map(text).collect())
        };
        (0..self.0.len()).map(with_old).chain([self.clone()])
    }
}
