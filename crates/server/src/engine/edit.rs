//! Changing the configuration.

use std::collections::BTreeSet;

use allot_api::admin::Applied;
use allot_api::budget::BudgetStatus;
use allot_api::forecast::Effects;
use allot_api::notebook::PauseRules;
use allot_core::edit::{Edit, differences};
use allot_core::network::Topology;
use allot_core::refusal::quoted;
use allot_core::units::{count, jobs};
use allot_core::{Refusal, RefusalKind, refuse};

use super::{EngineState, Failure, ServerSettings};
use crate::access::registry::{OutsideScheduler, User};
use crate::access::{ADMIN, Caller, Right, must_pay_for_what_runs};

/// The setting that holds the digest of the cluster file last applied.
pub(super) const CONFIG_DIGEST: &str = "start_file_digest";

/// What was read from the cluster file that a server was started with.
#[derive(Clone)]
pub struct Config {
    pub name: String,
    pub digest: String,
    pub edit: Edit,
    pub settings: ServerSettings,
    pub force: bool,
}

#[derive(Clone, Default)]
pub struct EditOptions {
    pub force: bool,
    /// A dry run that the caller has agreed to.
    pub agreed: Option<Applied>,
    /// How the budgets that are given stand.
    pub budgets: Vec<BudgetStatus>,
}

pub fn outdated() -> Refusal {
    let message = "things have changed since that preview, so nothing was done; look at the new one, and confirm again";
    Refusal::new(RefusalKind::Conflict, message)
}

impl EngineState {
    /// Changes the layout and the server's settings together, or neither.
    pub fn edit(
        &mut self,
        caller: &Caller,
        mut edit: Edit,
        given: ServerSettings,
        options: EditOptions,
    ) -> Result<Applied, Failure> {
        let cell = self.scheduler.cell();
        let mut notes = Vec::new();
        caller.must_have_a_say(cell.layout())?;
        caller.must_see_target(&edit)?;
        let mut kept = self.settings.clone();
        if let Edit::Apply { spec, prune } = &mut edit {
            let is_blank = |settings: &ServerSettings| {
                settings.changes(&ServerSettings::default()).map(|changes| changes.is_empty())
            };
            let is_configured = !is_blank(&self.settings)? || cell.layout().nodes().any(|(_, node)| node.declared);
            if *prune && spec.is_empty() && is_blank(&given)? && is_configured {
                refuse!(
                    Invalid,
                    "the file is empty, so --prune would remove all that is configured; check that it is whole"
                );
            }
            if *prune {
                kept = ServerSettings::default();
            }
            if !self.executor.capabilities().allows_pretend_nodes && !std::mem::take(&mut spec.nodes).is_empty() {
                notes.push("pretend `nodes` are left out, since the cluster has its own".to_owned());
            }
            let has_pools =
                spec.allocations.iter().any(|it| it.node_pools.as_ref().is_some_and(|pools| !pools.is_empty()));
            if has_pools && self.executor.capabilities().runs_on_host {
                refuse!(
                    Invalid,
                    "`node_pools` need a cluster's autoscaler; leave them out, or serve with --executor kubernetes"
                );
            }
        }
        // The settings come first, since they say which of a node's resources is a GPU.
        let executors = std::sync::Arc::new(kept.executors.overridden(&given.executors));
        (self.check_settings)(&executors)?;
        let machines = self.executor.machines(&executors, cell)?;
        let layout = self
            .scheduler
            .layout_after(&edit, &machines, &caller.name, self.now, options.force)
            .map_err(|refusal| caller.redact(refusal))?;
        if !caller.may(Right::Administer) {
            // Changes that node discovery has made meanwhile do not count against the caller.
            caller.must_be_allowed(&Edit::refresh().perform(cell, &machines, &caller.name, self.now)?, &layout)?;
            if !options.force {
                must_pay_for_what_runs(cell, &layout)?;
            }
        }
        drop(machines);
        let settings = kept.overridden(given, &layout).map_err(|refusal| caller.redact(refusal))?;
        let overridden = settings.changes(&self.settings)?;
        let mut changes = differences(cell.layout(), &layout);
        if (&layout.links, &layout.registry) != (&cell.layout().links, &cell.layout().registry) {
            let note =
                |site| format!("site {} has no nodes; unless only data lies there, check its name", quoted(site));
            notes.extend(Topology::of(&layout).nodeless(&layout).map(note));
        }
        changes.extend(overridden.iter().map(|(name, _)| settings.describe_change(name, &self.settings)).chain(notes));
        let impact = self.scheduler.impact_of(&layout, options.force)?;
        if !caller.may(Right::Administer) {
            let mut victims = impact.cancelled.iter().chain(&impact.evicted);
            if !overridden.is_empty()
                || victims.any(|&id| !caller.may_disrupt(cell.layout(), &layout, cell[id].spec.queue))
            {
                caller.must(Right::Administer)?;
            }
        }
        let mut doomed = cell.doomed_by(&impact.cancelled);
        doomed.retain(|&id| caller.may(Right::SeeOutline(&cell[id].spec)));
        if let Some(agreed) = &options.agreed {
            let named: BTreeSet<&String> = agreed.cancelled.iter().chain(&agreed.evicted).collect();
            if changes != agreed.changes
                || impact
                    .cancelled
                    .iter()
                    .chain(&impact.evicted)
                    .chain(&doomed)
                    .any(|id| !named.contains(&id.to_string()))
            {
                return Err(outdated().into());
            }
        }
        let impact = self.scheduler.reconfigure(self.now, layout, options.force)?;
        let [cancelled, evicted]: [Vec<String>; 2] = [[impact.cancelled, doomed].concat(), impact.evicted]
            .map(|ids| ids.iter().map(ToString::to_string).collect());
        self.forget_deleted_workspaces();
        if !overridden.is_empty() {
            self.pending.settings.extend(overridden);
            self.settings = settings;
            super::roles::follow_groups(self);
            super::budgets::follow_settings(self, &options.budgets);
        }
        let forced = [("cancelled", &cancelled), ("evicted", &evicted)].into_iter().filter(|(_, ids)| !ids.is_empty());
        let forced = forced.map(|(verb, ids)| format!("{verb} {} by force", jobs(ids)));
        for what in changes.iter().cloned().chain(forced) {
            self.audit(&caller.name, what);
        }
        Ok(Applied { dry_run: false, changes, cancelled, evicted, effects: Effects::default(), fingerprint: None })
    }

    pub fn apply_config(&mut self, Config { name, digest, edit, settings, force }: Config) -> Result<(), Failure> {
        let applied = self.edit(&Caller::server(), edit, settings, EditOptions { force, ..EditOptions::default() })?;
        self.audit(ADMIN, format!("applied {name}, which the server was started with"));
        tracing::info!("applied {name}, with {}", count(applied.changes.len(), "change"));
        self.store_setting(CONFIG_DIGEST, digest);
        Ok(())
    }

    /// A workspace that is made again under an old name must not inherit its members.
    fn forget_deleted_workspaces(&mut self) {
        let layout = self.scheduler.cell().layout().clone();
        let registry = self.registry.clone();
        let is_gone = |name: &String| !layout.workspaces.contains_key(name);
        for (name, user) in registry.users.iter().filter(|(_, user)| user.workspaces.iter().any(is_gone)) {
            let workspaces = user.workspaces.iter().filter(|name| !is_gone(name)).cloned().collect();
            self.put(name, Some(User { workspaces, ..user.clone() }));
        }
        for (name, scheduler) in
            registry.schedulers.iter().filter(|(_, scheduler)| scheduler.workspaces.iter().any(is_gone))
        {
            let workspaces = scheduler.workspaces.iter().filter(|name| !is_gone(name)).cloned().collect();
            self.put(name, Some(OutsideScheduler { workspaces, ..scheduler.clone() }));
        }
        for name in registry.workspace_pause_rules.keys().filter(|name| is_gone(name)) {
            self.put::<PauseRules>(name, None);
        }
    }
}
