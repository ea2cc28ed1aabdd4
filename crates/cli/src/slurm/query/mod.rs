//! The commands that show and control jobs and nodes.

mod job;
mod sacct;
mod sacctmgr;
mod scancel;
mod scontrol;
mod show;
mod sinfo;
mod squeue;
mod table;

use anyhow::Result;

use super::getopt;

const COMMON: &str = "help usage version/V verbose/v cluster>clusters= clusters/M= local federation";

pub async fn run(name: &str, words: &[String]) -> Result<()> {
    let (own, unsupported) = match name {
        "squeue" => (squeue::OPTIONS, squeue::UNSUPPORTED),
        "sacct" => (sacct::OPTIONS, sacct::UNSUPPORTED),
        "sinfo" => (sinfo::OPTIONS, sinfo::UNSUPPORTED),
        "scancel" => (scancel::OPTIONS, scancel::UNSUPPORTED),
        "scontrol" => (scontrol::OPTIONS, ""),
        _ => (sacctmgr::OPTIONS, ""),
    };
    let Some(line) = super::read(name, &[own, unsupported, COMMON], words, &getopt::help(&[own]))? else {
        return Ok(());
    };
    line.refuse(unsupported)?;
    match name {
        "squeue" => squeue::run(line).await,
        "sacct" => sacct::run(line).await,
        "sinfo" => sinfo::run(line).await,
        "scancel" => scancel::run(line).await,
        "scontrol" => scontrol::run(line).await,
        _ => sacctmgr::run(line).await,
    }
}
