//! The EC2 API. A call passes faults, IAM, rate limits and client tokens before it takes effect.

mod describe;
mod iam;
mod mutate;
mod query;
mod rate;
mod routes;

use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::Value;

use self::describe::LISTINGS;
use self::mutate::{MUTATIONS, Mutation};
use self::query::Query;
use crate::cloud::{Cloud, Refusal, refuse};
use crate::http::{Request, Response};
use crate::{Call, Calls, Families, Fault, Iam};

/// What a fault does to a call.
#[derive(Clone, PartialEq)]
pub enum Effect {
    Refuse(String),
    Delay(Duration),
    Stall,
    StallReply,
    LoseReply,
    Disconnect,
}

pub struct Ec2 {
    pub calls: Vec<Call>,
    faults: Vec<(Calls, Effect)>,
    /// How often the faults have been cleared: a held call waits for this to change.
    pub clearings: usize,
    longest_page: usize,
    policy: iam::Policy,
    rate_limits: rate::RateLimits,
    /// The parameters and the answer of the call that first used each client token.
    client_tokens: HashMap<String, (BTreeMap<String, String>, Value)>,
}

impl Ec2 {
    pub fn new(iam: Iam, families: Families) -> Self {
        Self {
            calls: Vec::new(),
            faults: Vec::new(),
            clearings: 0,
            longest_page: usize::MAX,
            policy: iam::Policy::new(iam, families),
            rate_limits: rate::RateLimits::default(),
            client_tokens: HashMap::new(),
        }
    }

    /// Applies any fault. Returns the id of what it made, if anything.
    pub fn inject(&mut self, cloud: &mut Cloud, fault: Fault) -> Result<Option<String>> {
        let (calls, effect) = match fault {
            Fault::Throttle(calls) => (calls, Effect::Refuse("RequestLimitExceeded".into())),
            Fault::Deny(calls) => (calls, Effect::Refuse("UnauthorizedOperation".into())),
            Fault::Error { calls, code } => (calls, Effect::Refuse(code)),
            Fault::Delay { calls, millis } => (calls, Effect::Delay(Duration::from_millis(millis))),
            Fault::Stall(calls) => (calls, Effect::Stall),
            Fault::StallReply(calls) => (calls, Effect::StallReply),
            Fault::LoseReply(calls) => (calls, Effect::LoseReply),
            Fault::Disconnect(calls) => (calls, Effect::Disconnect),
            Fault::ShortPages { items } => {
                ensure!(items > 0, "a page holds at least one item");
                self.longest_page = items;
                return Ok(None);
            }
            Fault::Clear => {
                self.faults.clear();
                self.clearings += 1;
                return cloud.change_from_outside(fault);
            }
            other => return cloud.change_from_outside(other),
        };
        let actions = LISTINGS.iter().map(|listing| listing.action);
        let actions: Vec<_> =
            actions.chain(MUTATIONS.iter().map(|mutation| mutation.action)).collect();
        let known = actions.iter().any(|action| calls.names(action));
        ensure!(known, "{} matches none of {}", calls.action, actions.join(", "));
        calls.node.as_deref().map(|node| cloud.node(node)).transpose()?;
        self.faults.push((calls, effect));
        Ok(None)
    }

    /// Records a call. Returns its number, and what a fault does to it.
    pub fn receive(
        &mut self,
        cloud: &Cloud,
        from: Ipv4Addr,
        request: &Request,
    ) -> (usize, Option<Effect>) {
        let in_url = request.target.split_once('?').map_or("", |(_, query)| query).as_bytes();
        let mut parameters: BTreeMap<_, _> = form_urlencoded::parse(in_url)
            .chain(form_urlencoded::parse(&request.body))
            .map(|(k, v)| (k.into_owned(), v.into_owned()))
            .collect();
        parameters.remove("Version");
        let call = Call {
            action: parameters.remove("Action").unwrap_or_default(),
            node: cloud.sender(from).map(|instance| instance.name.clone()),
            access_key: iam::credential(request)[0].into(),
            parameters,
            error: None,
        };
        let effect = self
            .faults
            .iter_mut()
            .find_map(|(calls, effect)| calls.applies_to(&call).then(|| effect.clone()));
        self.calls.push(call);
        (self.calls.len() - 1, effect)
    }

    /// Carries out the call of that number.
    pub fn answer(
        &mut self,
        cloud: &mut Cloud,
        number: usize,
        request: &Request,
        effect: Option<&Effect>,
    ) -> Response {
        let call = self.calls[number].clone();
        let outcome = match effect {
            Some(Effect::Refuse(code)) if code == "UnauthorizedOperation" => {
                iam::denied(&call.action, "*")
            }
            Some(Effect::Refuse(code)) => refuse(code, "The lab was told to refuse this call."),
            _ => iam::authenticate(cloud, request).and_then(|()| self.execute(cloud, &call)),
        };
        self.calls[number].error = outcome.as_ref().err().map(|refusal| refusal.code.clone());
        query::render(&call.action, number, outcome)
    }

    fn execute(&mut self, cloud: &mut Cloud, call: &Call) -> Result<Value, Refusal> {
        let query = Query(&call.parameters);
        if !self.rate_limits.admits(call, cloud.now) {
            return refuse("RequestLimitExceeded", "Request limit exceeded.");
        }
        self.policy.authorize(cloud, &call.action, query)?;
        if let Some(listing) = LISTINGS.iter().find(|listing| listing.action == call.action) {
            admit(call, &format!("DryRun Filter MaxResults NextToken {}", listing.ids.0))?;
            listing.answer(cloud, query, self.longest_page)
        } else if let Some(mutation) =
            MUTATIONS.iter().find(|mutation| mutation.action == call.action)
        {
            admit(call, mutation.parameters)?;
            self.apply_once(cloud, mutation, query)
        } else {
            refuse(
                "InvalidAction",
                format!("The action {} is not valid for this web service.", call.action),
            )
        }
    }

    fn apply_once(
        &mut self,
        cloud: &mut Cloud,
        mutation: &Mutation,
        query: Query,
    ) -> Result<Value, Refusal> {
        let Some(token) = query.0.get("ClientToken") else { return (mutation.apply)(cloud, query) };
        match self.client_tokens.get(token) {
            Some((parameters, answer)) if parameters == query.0 => Ok(answer.clone()),
            Some(_) => refuse(
                "IdempotentParameterMismatch",
                "The client token was used with other parameters.",
            ),
            None if token.len() > 64 => {
                refuse("InvalidParameterValue", "A client token has at most 64 characters.")
            }
            None => {
                let answer = (mutation.apply)(cloud, query)?;
                self.client_tokens.insert(token.clone(), (query.0.clone(), answer.clone()));
                Ok(answer)
            }
        }
    }
}

/// Ends a call that has an unknown parameter, or is only a dry run.
fn admit(call: &Call, known: &str) -> Result<(), Refusal> {
    let mut names = call.parameters.keys().filter_map(|name| name.split('.').next());
    match names.find(|&name| !known.split(' ').any(|known| known == name)) {
        Some(name) => refuse("UnknownParameter", format!("The parameter {name} is not recognized")),
        None if call.is_dry_run() => {
            refuse("DryRunOperation", "Request would have succeeded, but DryRun flag is set.")
        }
        None => Ok(()),
    }
}
