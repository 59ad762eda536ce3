//! What `kubectl podlane` asks an agent, and the two kinds of object that can carry a question and its answer.
//!
//! The agent's command `podlane answer` reads a [`Question`] and prints JSON. The plugin runs it by `exec`, or
//! creates a [`Query`], and then each agent runs it and writes its output to an [`Answer`].

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use k8s_openapi::{ByteString, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use serde::{Deserialize, Serialize};

use crate::{predictions::Trial, probes::Probe, record::Verdict};

pub const GROUP: &str = "podlane.io";
pub const VERSION: &str = "v1";
/// An answer has its query's name in this label.
pub const QUERY_LABEL: &str = "podlane.io/query";
/// A query that has not changed for this long is abandoned, and an agent deletes it.
pub const QUERY_LIFETIME: Duration = Duration::from_mins(2);

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "kebab-case")]
pub enum Question {
    Status,
    Doctor,
    SupportBundle,
    Flows {
        among: Among,
        port: Option<u16>,
        limit: usize,
    },
    Drops {
        among: Among,
    },
    Policies {
        namespace: Option<String>,
    },
    Top {
        namespace: Option<String>,
    },
    Traffic {
        namespace: Option<String>,
    },
    /// The answer has a [`crate::record::Line`] on each line.
    Observe {
        namespace: Option<String>,
        port: Option<u16>,
        verdicts: Vec<Verdict>,
        seconds: Option<u32>,
    },
    /// The answer has a [`crate::record::Edge`] on each line.
    Edges {
        namespace: Option<String>,
        seconds: u32,
        with_labels: bool,
    },
    Predict {
        trials: Vec<Trial>,
    },
    Resolve {
        host: String,
    },
    ProbeSources,
    Probe {
        probes: Vec<Probe>,
    },
}

/// The addresses of the pods that a question is about, unless it is about all.
pub type Among = Option<BTreeSet<IpAddr>>;

impl Question {
    /// Whether its answer comes over time.
    pub fn is_stream(&self) -> bool {
        matches!(self, Self::Observe { .. } | Self::Edges { .. })
    }
}

/// One that is in the agents' namespace is answered in full. Any other is answered for its own namespace alone.
#[derive(Clone, Serialize, Deserialize)]
pub struct Query {
    pub metadata: ObjectMeta,
    pub spec: QuerySpec,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct QuerySpec {
    /// A [`Question`], as JSON.
    pub question: String,
    /// The nodes that are to answer.
    pub nodes: Vec<String>,
    /// Every other node answers too, if it has something to say.
    pub other_nodes: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    pub metadata: ObjectMeta,
    pub spec: AnswerPart,
}

/// Each write of an answer replaces the part before it, so the plugin watches.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AnswerPart {
    pub node: String,
    /// The first is 0.
    pub number: u32,
    /// The next bytes that the command has printed, compressed with gzip.
    pub output: ByteString,
    pub is_last: bool,
    /// Why the command has failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl AnswerPart {
    pub fn set_output(&mut self, output: &[u8]) -> std::io::Result<()> {
        self.output.0.clear();
        let mut encoder = flate2::read::GzEncoder::new(output, flate2::Compression::fast());
        std::io::copy(&mut encoder, &mut self.output.0).map(drop)
    }

    pub fn output(&self) -> std::io::Result<Vec<u8>> {
        let mut output = Vec::new();
        std::io::copy(&mut flate2::read::GzDecoder::new(&self.output.0[..]), &mut output)?;
        Ok(output)
    }
}
