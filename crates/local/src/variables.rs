//! A worker's environment.

use std::collections::BTreeMap;

use allot_api::job::Environment;
use allot_executor::{Launch, LaunchWorker, MASTER_ADDRESSES, Program, RANK_VARIABLES};

use crate::account::Account;
use crate::protocol::{Header, TAG_VARIABLE};

pub type Variables = BTreeMap<String, String>;

/// The worker's GPUs by the node's numbers, which CUDA's need not be.
pub const GPUS_VARIABLE: &str = "ALLOT_GPUS";
/// The server's variables that a job inherits if it has no environment of its own and runs as the server's account.
const BASICS: [&str; 6] = ["PATH", "HOME", "USER", "LOGNAME", "LANG", "TZ"];

fn inherited(program: &Program, environment: &Environment, account: Option<&Account>) -> Variables {
    let own = || BASICS.iter().filter_map(|&name| Some((name.to_owned(), std::env::var(name).ok()?))).collect();
    let basics = || account.map_or_else(own, Account::variables);
    if program.image.is_some() { Variables::new() } else { environment.inherited.clone().unwrap_or_else(basics) }
}

pub fn search_path(program: &Program, environment: &Environment, account: Option<&Account>) -> Option<String> {
    environment.stated.get("PATH").cloned().or_else(|| inherited(program, environment, account).remove("PATH"))
}

/// Returns the folder in which a job with no `workdir` runs.
pub fn default_folder(account: Option<&Account>) -> String {
    let home = account.map_or_else(|| std::env::var("HOME").ok(), |account| Some(account.home().to_owned()));
    home.filter(|home| crate::program::check_folder(home).is_ok()).unwrap_or_else(|| "/".to_owned())
}

pub fn for_worker(
    launch: &Launch,
    worker: &LaunchWorker,
    header: &Header,
    devices: &[String],
    account: Option<&Account>,
) -> Variables {
    let numbers = header.gpus.iter().map(u16::to_string).collect::<Vec<_>>().join(",");
    let owned = |(name, value): (&str, String)| (name.to_owned(), value);

    // Later ones win: a job's own `env` may override what we set for torch, and what it merely inherited may not.
    let mut variables: Variables =
        launch.default_variables(worker, header.container.is_some()).into_iter().map(owned).collect();
    variables.extend(inherited(launch.program, launch.environment, account));
    variables.retain(|name, _| !RANK_VARIABLES.contains(&&**name));
    variables.extend(launch.program.workdir.clone().map(|folder| ("PWD".to_owned(), folder)));
    variables.extend(MASTER_ADDRESSES.map(|name| owned((name, "127.0.0.1".to_owned()))));
    variables.extend(launch.torch_variables(worker, header.master_port).into_iter().map(owned));
    variables.extend(header.spare_port.map(|port| owned(("PET_MASTER_PORT", port.to_string()))));
    variables.extend(launch.environment.stated.clone());
    variables.extend(launch.identity(worker).into_iter().map(owned));
    variables.extend(
        [(TAG_VARIABLE, header.tag.clone()), (GPUS_VARIABLE, numbers), ("CUDA_VISIBLE_DEVICES", devices.join(","))]
            .map(owned),
    );
    variables
}
