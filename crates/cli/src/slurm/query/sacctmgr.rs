//! The little of `sacctmgr` that says which accounts a user has. Each workspace is an account.

use allot_api::admin::WorkspaceStatus;
use allot_core::refusal::quoted;
use anyhow::{Result, bail};

use super::job::Me;
use super::table::{Ruled, name_and_width, print_ruled};
use crate::slurm::getopt::Parsed;
use crate::slurm::site::CLUSTER;

pub const OPTIONS: &str = "associations/s noheader/n parsable/p parsable2/P";

pub async fn run(line: Parsed) -> Result<()> {
    let words: Vec<_> = line.operands.iter().map(|word| word.to_lowercase()).collect();
    let is_entity = |word: &str| ["users", "accounts", "associations"].iter().any(|it| it.starts_with(word));
    let conditions = match &words[..] {
        [verb, entity, ..] if ["list", "show"].contains(&&**verb) && is_entity(entity) => &line.operands[2..],
        _ => bail!(
            "allot's sacctmgr only lists your own accounts, as in `sacctmgr list user`; use `allot user` and `allot workspace`"
        ),
    };
    let client = crate::slurm::connect().await?;
    let me = Me::load(&client).await?;
    let mut workspaces: Vec<WorkspaceStatus> = client.get(&["workspaces"]).await?;
    let mut format = "Cluster,Account,User";
    let own_key = if words[1].starts_with("acc") { "account" } else { "user" };
    for condition in conditions.iter().filter(|word| !["where", "withassoc"].contains(&&*word.to_lowercase())) {
        let (key, value) = condition.split_once('=').unwrap_or((own_key, condition));
        match key.to_lowercase().trim_end_matches('s').replace("name", own_key).as_str() {
            "format" => format = value,
            "user" => workspaces.retain(|_| value.split(',').any(|user| me.in_allot(user) == me.name)),
            "account" => workspaces.retain(|workspace| value.split(',').any(|name| name == workspace.name)),
            _ => bail!("allot's sacctmgr has no condition {}; give user= or account=", quoted(key)),
        }
    }
    let mut columns = Vec::new();
    for (name, width) in format.split(',').map(name_and_width) {
        let Some(title) =
            ["Account", "Cluster", "User"].into_iter().find(|it| it.to_lowercase().starts_with(&name.to_lowercase()))
        else {
            bail!("allot's sacctmgr has no field {}; use Account, Cluster or User", quoted(name));
        };
        columns.push(Ruled { title, width: width.unwrap_or(10) });
    }
    let row = |workspace: &WorkspaceStatus| {
        let cell = |column: &Ruled| match column.title {
            "Account" => workspace.name.clone(),
            "Cluster" => CLUSTER.to_owned(),
            _ => me.account.clone(),
        };
        columns.iter().map(cell).collect()
    };
    print_ruled(&line, &columns, workspaces.iter().map(row).collect())
}
