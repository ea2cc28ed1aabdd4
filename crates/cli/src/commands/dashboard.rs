//! `allot dashboard`.

use allot_api::notebook::Ticket;
use anyhow::Result;
use reqwest::{Method, Url};

use crate::connect::{self, SOCKET_HOST};
use crate::{browser, output};

#[derive(clap::Args)]
pub struct Args {
    /// Only print the link
    #[arg(long)]
    no_browser: bool,
}

pub async fn run(args: Args, json: bool) -> Result<()> {
    let client = connect::existing_or_new().await?;
    let response = client.send(Method::POST, &["tickets"], |request| request).await?;
    let reached = response.url().clone();
    let mut ticket: Ticket = response.json().await?;
    // The server does not know the name by which others reach it.
    if reached.host_str() != Some(SOCKET_HOST) {
        let mut link = reached.join("../../")?;
        link.set_fragment(Url::parse(&ticket.url)?.fragment());
        ticket.url = link.into();
    }
    if json { output::json(&ticket) } else { browser::offer(&ticket.url, args.no_browser) }
}
