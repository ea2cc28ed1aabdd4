//! `allot doctor`.

use std::process::ExitCode;

use allot_api::admin::{Check, Health};
use anyhow::Result;

use super::serve::StateFlags;
use crate::{client, connect, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    state: StateFlags,
    /// Ask no server, and check from here what one with this executor would need
    #[arg(long, value_parser = ["local", "kubernetes"])]
    executor: Option<String>,
}

/// Runs the checks. A running server makes them itself, since its account, cgroup and machine may differ from ours.
async fn checks(Args { state, executor }: Args) -> Result<Vec<Check>> {
    let mut outage = None;
    if executor.is_none() {
        let source = connect::Source::from_environment()?;
        let is_expected = !matches!(source, connect::Source::Home(_));
        match connect::existing_at(source).await?.once(&["server", "checks"]).await {
            Err(error) if client::is_outage(&error) => outage = Some((is_expected, format!("{error:#}"))),
            answer => return answer,
        }
    }
    let mut checks = state.installation(executor.as_deref() == Some("kubernetes")).await?.examine().await?;
    if let Some((is_expected, cause)) = outage {
        checks.push(Check {
            subject: "server".to_owned(),
            state: if is_expected { Health::Failed } else { Health::Ok },
            finding: format!(
                "{}, so these checks were made from here",
                if is_expected { &cause } else { "none is running" }
            ),
            remedy: is_expected.then(|| "start it, and see what it says".to_owned()),
        });
    }
    Ok(checks)
}

pub async fn run(args: Args, json: bool) -> Result<ExitCode> {
    let checks = checks(args).await?;
    if json {
        output::json(&checks)?;
    } else {
        let rows = checks.iter().flat_map(|Check { subject, state, finding, remedy }| {
            let state = ["ok", "warning", "failed"][*state as usize].to_owned();
            let mend = remedy.iter().map(|remedy| [" ".to_owned(), " ".to_owned(), format!("to mend it: {remedy}")]);
            [[subject.clone(), state, finding.clone()]].into_iter().chain(mend)
        });
        output::table(["CHECK", "STATE", "FINDING"], rows)?;
    }
    Ok(if checks.iter().any(|check| check.state == Health::Failed) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
