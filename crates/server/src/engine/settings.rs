//! The parts of a cluster file that are not the layout. Each executor ignores the other's, so one file serves both.

use std::sync::Arc;

use allot_api::budget::Budget;
use allot_api::cluster::{ClusterFile, Retention};
use allot_api::notebook::NotebookSettings;
use allot_api::notify::NotifySettings;
use allot_api::sso::SsoSettings;
use allot_api::value::Lifetime;
use allot_core::layout::Layout;
use allot_core::{Refusal, Span};
use allot_executor::ExecutorSettings;
use allot_store::Store;
use serde::de::DeserializeOwned;

const LOCAL: &str = "local";
const KUBERNETES: &str = "kubernetes";
const NOTEBOOKS: &str = "notebooks";
const RETENTION: &str = "retention";
const NOTIFY: &str = "notify";
const BUDGETS: &str = "budgets";
const SSO: &str = "sso";

#[derive(Clone, Default, PartialEq)]
pub struct ServerSettings {
    pub executors: Arc<ExecutorSettings>,
    pub notebooks: NotebookSettings,
    pub retention: Retention,
    pub notify: NotifySettings,
    pub budgets: Option<Vec<Budget>>,
    pub sso: Option<SsoSettings>,
}

impl ServerSettings {
    pub fn of(file: ClusterFile) -> ServerSettings {
        let ClusterFile { local, kubernetes, notebooks, retention, notify, budgets, sso, .. } = file;
        ServerSettings {
            executors: ExecutorSettings { local, kubernetes }.into(),
            notebooks,
            retention,
            notify,
            budgets,
            sso,
        }
    }

    pub(super) async fn load(store: &mut Store) -> allot_store::Result<ServerSettings> {
        async fn part<T: Default + DeserializeOwned>(store: &mut Store, name: &str) -> allot_store::Result<T> {
            Ok(store.setting(name).await?.map(|text| serde_json::from_str(&text)).transpose()?.unwrap_or_default())
        }
        Ok(ServerSettings {
            executors: ExecutorSettings {
                local: part(store, LOCAL).await?,
                kubernetes: part(store, KUBERNETES).await?,
            }
            .into(),
            notebooks: part(store, NOTEBOOKS).await?,
            retention: part(store, RETENTION).await?,
            notify: part(store, NOTIFY).await?,
            budgets: part(store, BUDGETS).await?,
            sso: part(store, SSO).await?,
        })
    }

    /// Returns the name and the stored JSON of each part that differs from `before`.
    pub(super) fn changes(&self, before: &ServerSettings) -> serde_json::Result<Vec<(&'static str, String)>> {
        let ExecutorSettings { local, kubernetes } = &*self.executors;
        let parts = [
            (*local != before.executors.local, LOCAL, serde_json::to_string(local)?),
            (*kubernetes != before.executors.kubernetes, KUBERNETES, serde_json::to_string(kubernetes)?),
            (self.notebooks != before.notebooks, NOTEBOOKS, serde_json::to_string(&self.notebooks)?),
            (self.retention != before.retention, RETENTION, serde_json::to_string(&self.retention)?),
            (self.notify != before.notify, NOTIFY, serde_json::to_string(&self.notify)?),
            (self.budgets != before.budgets, BUDGETS, serde_json::to_string(&self.budgets)?),
            (self.sso != before.sso, SSO, serde_json::to_string(&self.sso)?),
        ];
        Ok(parts.into_iter().filter_map(|(differs, name, text)| differs.then_some((name, text))).collect())
    }

    pub(super) fn describe_change(&self, name: &str, before: &ServerSettings) -> String {
        let when = |lifetime: &Option<Lifetime>| match lifetime.as_ref().filter(|lifetime| lifetime.0 != Span::FOREVER)
        {
            Some(lifetime) => format!("after {lifetime}"),
            None => "never".to_owned(),
        };
        let Retention { jobs, logs } = &self.retention;
        match name {
            RETENTION => {
                format!("retention: ended jobs are removed {}, and logs by themselves {}", when(jobs), when(logs))
            }
            BUDGETS => {
                let [old, new] = [before, self].map(|settings| settings.budgets.as_deref().unwrap_or_default());
                let set = new.iter().filter(|budget| !old.contains(budget)).map(|budget| {
                    let was = old.iter().find(|other| other.key() == budget.key());
                    was.map_or_else(|| format!("set {budget}"), |was| format!("set {budget}, in place of {was}"))
                });
                let gone = old.iter().filter(|budget| new.iter().all(|other| other.key() != budget.key()));
                let all = Vec::from_iter(set.chain(gone.map(|budget| format!("removed {budget}"))));
                format!("budgets: {}", if all.is_empty() { "reordered".to_owned() } else { all.join("; ") })
            }
            _ => format!("{name} settings: changed"),
        }
    }

    /// Returns these settings overridden by `given`, and limited to the workspaces of `layout`.
    pub(super) fn overridden(&self, given: ServerSettings, layout: &Layout) -> Result<ServerSettings, Refusal> {
        for name in given.executors.workspaces() {
            layout.workspace_named(name)?;
        }
        let mut executors = self.executors.overridden(&given.executors);
        executors.keep_workspaces_of(layout);
        executors.check_storage()?;
        let retention = Retention {
            jobs: given.retention.jobs.or(self.retention.jobs.clone()),
            logs: given.retention.logs.or(self.retention.logs.clone()),
        };
        let notebooks = self.notebooks.clone().overridden(given.notebooks)?;
        Budget::check_all(given.budgets.as_deref().unwrap_or_default(), layout)?;
        given.sso.as_ref().map(|sso| sso.check(layout)).transpose()?;
        let mut budgets = given.budgets.or(self.budgets.clone()).unwrap_or_default();
        budgets.retain(|budget| budget.workspace.as_ref().is_none_or(|name| layout.workspaces.contains_key(name)));
        let mut sso = given.sso.or(self.sso.clone());
        if let Some(sso) = &mut sso {
            sso.issuer.truncate(sso.issuer.trim_end_matches('/').len());
        }
        for roles in sso.iter_mut().flat_map(|sso| sso.groups.values_mut()) {
            roles.workspaces.retain(|name| layout.workspaces.contains_key(name));
        }
        Ok(ServerSettings {
            executors: executors.into(),
            budgets: Some(budgets).filter(|budgets| !budgets.is_empty()),
            sso,
            retention,
            notebooks,
            notify: self.notify.overridden(given.notify)?,
        })
    }
}
