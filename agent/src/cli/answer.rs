//! `podlane answer`: this node's part of a command of `kubectl podlane`.

use std::{io, process, thread};

use anyhow::{Context, Result};
use podlane_messages::question::Question;

use crate::{audience::Audience, inspect};

/// Answer the question of `kubectl podlane` that is the first line of standard input
#[derive(clap::Args)]
pub struct Args {
    /// Say no more than somebody may learn who has rights in this namespace alone
    #[arg(long, value_name = "NAMESPACE")]
    tenant: Option<String>,
    /// Write at most so many records of connections in a second
    #[arg(long, value_name = "RECORDS", default_value_t = usize::MAX)]
    per_second: usize,
}

pub async fn run(args: Args) -> Result<()> {
    let line = io::stdin().lines().next().context("no question has come")??;
    let question: Question = serde_json::from_str(&line).context("cannot read the question")?;
    // A container runtime does not end a command whose caller has gone, but closes its input.
    if question.is_stream() {
        thread::spawn(|| {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            process::exit(0)
        });
    }
    Box::pin(inspect::answer(
        question,
        args.tenant.map_or(Audience::Operator, Audience::Tenant),
        args.per_second,
    ))
    .await
}
