//! Changing the configuration.

use allot_api::admin::Applied;
use allot_api::forecast::Effects;
use allot_core::layout::{Edit, Machine, differences};
use allot_core::network::Topology;
use allot_core::refusal::quoted;
use allot_core::refuse;
use allot_core::units::jobs;

use super::{Desk, Failure, ServerSettings};
use crate::access::{Caller, Right, must_pay_for_what_runs};

#[derive(Clone, Copy, Default)]
pub struct EditOptions {
    pub force: bool,
}

impl Desk {
    /// Changes the layout and the server's settings together, or neither.
    pub fn edit(
        &mut self,
        caller: &Caller,
        mut edit: Edit,
        stated: ServerSettings,
        options: EditOptions,
    ) -> Result<Applied, Failure> {
        let (cell, mut notes) = (self.scheduler.cell(), Vec::new());
        caller.must_have_a_say(cell.layout())?;
        caller.must_see_target(&edit)?;
        let mut kept = self.settings.clone();
        if let Edit::Apply { spec, prune } = &mut edit {
            let is_blank =
                |settings: &ServerSettings| settings.changes(&ServerSettings::default()).map(|it| it.is_empty());
            let is_configured = !is_blank(&self.settings)? || cell.layout().nodes().any(|(_, node)| node.declared);
            if *prune && spec.is_empty() && is_blank(&stated)? && is_configured {
                refuse!(
                    Invalid,
                    "the file is empty, so --prune would remove all that is configured; check that it is whole"
                );
            }
            if *prune {
                kept = ServerSettings::default();
            }
            if self.cluster.is_some() && !std::mem::take(&mut spec.nodes).is_empty() {
                notes.push("pretend `nodes` are left out, since the cluster has its own".to_owned());
            }
        }
        // Which resource is a GPU decides what the nodes have.
        let pod_settings = allot_kube::Settings::new(&kept.kubernetes.clone().restated(stated.kubernetes.clone()))?;
        let in_cluster = self.cluster.iter().flat_map(|cluster| cluster.machines(&pod_settings, cell));
        let machines: Vec<Machine> = in_cluster.chain(self.this_machine.clone()).collect();
        let layout = self
            .scheduler
            .layout_after(&edit, &machines, &caller.name, self.now, options.force)
            .map_err(|refusal| caller.discreet(refusal))?;
        if !caller.may(Right::Administer) {
            // What discovery has found meanwhile is not their doing.
            caller.must_be_allowed(&Edit::refresh().perform(cell, &machines, &caller.name, self.now)?, &layout)?;
            if !options.force {
                must_pay_for_what_runs(cell, &layout)?;
            }
        }
        drop(machines);
        let settings = kept.restated(stated, &layout).map_err(|refusal| caller.discreet(refusal))?;
        let (pod_settings, restated) =
            (allot_kube::Settings::new(&settings.kubernetes)?, settings.changes(&self.settings)?);
        let mut changes = differences(cell.layout(), &layout);
        if (&layout.links, &layout.registry) != (&cell.layout().links, &cell.layout().registry) {
            let note =
                |site| format!("site {} has no nodes; unless only data lies there, check its name", quoted(site));
            notes.extend(Topology::of(&layout).nodeless(&layout).map(note));
        }
        changes.extend(restated.iter().map(|(name, _)| settings.describe_change(name)).chain(notes));
        if !caller.may(Right::Administer) {
            let upset = self.scheduler.foresee(&layout, options.force)?;
            let mut victims = upset.cancelled.iter().chain(&upset.evicted);
            if !restated.is_empty() || victims.any(|&id| !caller.may_upset(cell.layout(), &layout, cell[id].spec.queue))
            {
                caller.must(Right::Administer)?;
            }
        }
        let upset = self.scheduler.reconfigure(self.now, layout, options.force)?;
        let [cancelled, evicted]: [Vec<String>; 2] =
            [upset.cancelled, upset.evicted].map(|ids| ids.iter().map(ToString::to_string).collect());
        self.forget_deleted_workspaces();
        if !restated.is_empty() {
            self.unstored_settings.extend(restated);
            (self.settings, self.pod_settings) = (settings, pod_settings.into());
        }
        let upsets = [("cancelled", &cancelled), ("evicted", &evicted)].into_iter().filter(|(_, ids)| !ids.is_empty());
        let upsets = upsets.map(|(verb, ids)| format!("{verb} {} by force", jobs(ids)));
        changes.iter().cloned().chain(upsets).for_each(|what| self.record(&caller.name, what));
        Ok(Applied { dry_run: false, changes, cancelled, evicted, effects: Effects::default() })
    }
}
