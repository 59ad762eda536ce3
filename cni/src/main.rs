//! `podlane-cni`: the CNI plugin. It checks the runtime's input and has the agent do the work.

mod config;
mod environment;
mod loopback;
mod previous;
mod result;
mod verbs;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use podlane_cni::{
    CNI_VERSIONS,
    error::{Code, Error},
};
use serde_json::{Value, json};

use crate::{config::Config, environment::Verb};

fn main() -> ExitCode {
    let mut version = CNI_VERSIONS[CNI_VERSIONS.len() - 1].to_owned();
    let (output, status) = match run(&mut version) {
        Ok(None) => return ExitCode::SUCCESS,
        Ok(Some(result)) => (result, ExitCode::SUCCESS),
        Err(Error { code, msg }) => {
            (json!({"cniVersion": version, "code": code, "msg": msg}), ExitCode::FAILURE)
        }
    };
    writeln!(io::stdout(), "{output}").map_or(ExitCode::FAILURE, |()| status)
}

/// Sets `version` to the caller's as soon as that is known, for an error to be worded in.
fn run(version: &mut String) -> Result<Option<Value>, Error> {
    let verb = Verb::from_environment()?;
    let input = config::read_input()?;
    if let Some(stated) = config::stated_version(&input) {
        *version = stated;
    }
    if verb == Verb::Version {
        return Ok(Some(json!({"cniVersion": version, "supportedVersions": CNI_VERSIONS})));
    }
    let config = Config::parse(&input)?;
    if config.version.as_str() < verb.since() {
        let message =
            format!("this CNI_COMMAND needs cniVersion {} or later, not {version}", verb.since());
        return Err(Code::INCOMPATIBLE_VERSION.because(message));
    }
    if config.plugin == "loopback" {
        return loopback::run(verb, &config);
    }
    match verb {
        Verb::Add => verbs::add(&config).map(Some),
        Verb::Del => verbs::del().map(|()| None),
        Verb::Check => verbs::check(&config).map(|()| None),
        Verb::Gc => verbs::gc(&config).map(|()| None),
        Verb::Status | Verb::Version => verbs::status().map(|()| None),
    }
}
