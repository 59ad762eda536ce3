//! The `loopback` plugin, which containerd runs for every pod and some node images lack.

use podlane_cni::{
    error::{Code, Error},
    link,
};
use serde_json::Value;

use crate::{
    config::Config,
    environment::{self, Namespace, Verb},
    result,
};

pub fn run(verb: Verb, config: &Config) -> Result<Option<Value>, Error> {
    if !matches!(verb, Verb::Add | Verb::Check | Verb::Del) {
        return Ok(None);
    }
    environment::attachment()?;
    let namespace = match Namespace::open() {
        Err(_) if verb == Verb::Del => return Ok(None),
        namespace => namespace?,
    };
    namespace.enter()?;
    let failed = |error| Code::WIRING.because(format!("lo in {}: {error}", namespace.path));
    if verb == Verb::Check {
        let is_up = link::is_up("lo").map_err(failed)?;
        return if is_up {
            Ok(None)
        } else {
            Err(Code::WIRING.because(format!("lo is down in {}", namespace.path)))
        };
    }
    link::set_up("lo", verb == Verb::Add).map_err(failed)?;
    Ok((verb == Verb::Add).then(|| result::of_loopback(config, &namespace.path)))
}
