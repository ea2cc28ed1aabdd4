//! Making one job of external pods. Their labels are checked as any submission is, and are read only at admission.

use std::cmp::Reverse;
use std::str::FromStr;
use std::sync::Arc;

use allot_api::job::JobFile;
use allot_api::limits;
use allot_api::value::{OnPreemptName, PriorityName, Words};
use allot_core::job::{EXTERNAL_USER, Kind, OnPreempt, Origin};
use allot_core::layout::Defaults;
use allot_core::refusal::{keyword, quoted};
use allot_core::resources::{Demand, Group, Shape};
use allot_core::{JobId, Refusal, RefusalKind, Scheduler, Span, Time, refuse};

use crate::Settings;
use crate::cache::{Cache, NO_DEVICES};
use crate::executor::KubeState;
use crate::facts::{Peers, Pod};

/// The longest grace that a job file can hold and still be read back.
const LONGEST_GRACE: Span = Span::secs(limits::DAYS * 86_400);
const LABELS: [&str; 15] = [
    "allot/allocation",
    "allot/queue",
    "allot/priority",
    "allot/borrow",
    "allot/gpu-model",
    "allot/time-limit",
    "allot/inputs",
    "allot/expected-duration",
    "allot/image-size",
    "allot/sync-size",
    "allot/sync-every",
    "allot/within",
    "allot/patience",
    "allot/gang",
    "allot/gang-size",
];

/// What the admission of external pods needs during one reconciliation.
pub struct Context<'a> {
    pub shared: &'a Arc<KubeState>,
    pub cache: &'a Cache,
    pub settings: &'a Settings,
    pub now: Time,
}

/// Returns the value of a setting. All the pods that give it must agree.
fn setting<'a>(pods: &'a [Arc<Pod>], key: &str) -> Result<Option<&'a str>, Refusal> {
    let mut values = pods.iter().filter_map(|pod| pod.setting(key));
    let first = values.next();
    match first.zip(values.find(|&other| Some(other) != first)) {
        Some((one, other)) => refuse!(
            Invalid,
            "its gang has both {} and {} as `{key}`; give all its pods the same",
            quoted(one),
            quoted(other)
        ),
        None => Ok(first),
    }
}

fn keyed<T: FromStr<Err = Refusal>>(key: &str, text: &str) -> Result<T, Refusal> {
    text.parse().map_err(|refusal| Refusal::invalid(format!("`{key}`: {refusal}")))
}

fn parsed<T: FromStr<Err = Refusal>>(pods: &[Arc<Pod>], key: &str) -> Result<Option<T>, Refusal> {
    setting(pods, key)?.map(|text| keyed(key, text)).transpose()
}

impl Context<'_> {
    pub fn workspace(&self, namespace: &str) -> Result<&String, Refusal> {
        self.settings.workspaces.get(namespace).ok_or_else(|| {
            let remedy = "an administrator binds it to one under `kubernetes.workspaces` in the cluster file";
            Refusal::invalid(format!("namespace `{namespace}` belongs to no workspace; {remedy}"))
        })
    }

    fn file(&self, name: &str, pods: &[Arc<Pod>]) -> Result<JobFile, Refusal> {
        if let Some(key) = pods.iter().flat_map(|pod| pod.setting_keys()).find(|key| !LABELS.contains(key)) {
            let known = LABELS.map(|label| &label["allot/".len()..]);
            return Err(Refusal::unknown("`allot/` label", &key["allot/".len()..], known));
        }
        let borrow = setting(pods, "allot/borrow")?
            .map(|word| keyword("`allot/borrow`", word, &[("true", true), ("false", false)]));
        let inputs = setting(pods, "allot/inputs")?.into_iter().flat_map(|list| list.split(','));
        Ok(JobFile {
            name: Some(name.chars().filter(|c| !c.is_control()).take(limits::NAME_CHARS).collect()),
            workspace: Some(self.workspace(&pods[0].key.namespace)?.clone()),
            allocation: setting(pods, "allot/allocation")?.map(str::to_owned),
            queue: setting(pods, "allot/queue")?.map(str::to_owned),
            priority: parsed(pods, "allot/priority")?,
            gpu_model: setting(pods, "allot/gpu-model")?.map(|model| Words::One(model.to_owned())),
            time_limit: parsed(pods, "allot/time-limit")?,
            borrow: borrow.transpose()?,
            inputs: inputs.map(|input| keyed("allot/inputs", input)).collect::<Result<_, _>>()?,
            expected_duration: parsed(pods, "allot/expected-duration")?,
            image_size: parsed(pods, "allot/image-size")?,
            sync_size: parsed(pods, "allot/sync-size")?,
            sync_every: parsed(pods, "allot/sync-every")?,
            within: parsed(pods, "allot/within")?,
            patience: parsed(pods, "allot/patience")?,
            grace: pods
                .iter()
                .filter_map(|pod| pod.grace)
                .max()
                .map(|grace| allot_api::value::Duration(grace.min(LONGEST_GRACE))),
            on_preempt: Some(OnPreemptName(OnPreempt::End)),
            image: pods[0].image.clone(),
            ..JobFile::default()
        })
    }

    /// Returns the priority that the pods' class stands for, if their queue has it.
    fn priority_by_class(&self, scheduler: &Scheduler, file: &JobFile, pods: &[Arc<Pod>]) -> Option<PriorityName> {
        let priority = *self.settings.priority_classes.get(pods[0].priority_class.as_ref()?)?;
        let layout = scheduler.cell().layout();
        let workspace = file.workspace.as_ref()?;
        let named = Defaults { allocation: file.allocation.clone(), queue: file.queue.clone() };
        let queue =
            layout.destination(workspace, &named, layout.workspaces.get(workspace)?.defaults(Kind::Job)).ok()?;
        layout.priority_in(queue, Kind::Job, Some(priority)).ok().map(|_| PriorityName(priority))
    }

    pub fn admit(&self, scheduler: &mut Scheduler, name: &str, pods: &[Arc<Pod>]) -> Result<(JobId, JobFile), Refusal> {
        let mut file = self.file(name, pods)?;
        let is_own = |pod: &Pod| {
            pods.iter()
                .any(|other| other.key != pod.key && pod.constraints.topology.depends_on(other, &self.cache.peers))
        };
        if pods.iter().any(|pod| !pod.constraints.topology.is_empty() && is_own(pod)) {
            refuse!(
                Invalid,
                "the pods of its gang have a required `podAffinity` or a spread among themselves, which allot does not \
                 implement; use the label `allot/within`, or anti-affinity over hosts"
            );
        }
        file.priority = file.priority.take().or_else(|| self.priority_by_class(scheduler, &file, pods));
        let mut request = file.request(EXTERNAL_USER, str::parse)?;
        let demand = |pod: &Pod| {
            let (size, counters) = self.cache.needs(pod, &self.settings.gpu_resource, None);
            Demand { size, counters, rules: Some(self.cache.rules(pod).into()), ..Demand::default() }
        };
        let mut members: Vec<(Demand, &Pod)> = pods.iter().map(|pod| (demand(pod), &**pod)).collect();
        // The largest are the hardest to place.
        members.sort_by(|(a, one), (b, other)| (Reverse(a), &one.key).cmp(&(Reverse(b), &other.key)));
        let groups = members
            .chunk_by(|a, b| a.0 == b.0)
            .map(|same| Group { workers: same.len() as u32, demand: same[0].0.clone() });
        let shape = Shape { groups: groups.collect(), ..Shape::default() }.with_models(&request.size.models);

        let rules = shape.groups.iter().filter_map(|group| Some((&**group.demand.rules.as_ref()?, group.workers)));
        if let Some(cause) =
            rules.clone().find_map(|(rules, _)| rules.blocked.clone()).or_else(|| Peers::gang_conflict(rules))
        {
            let kind = if cause == NO_DEVICES { RefusalKind::NeverFits } else { RefusalKind::Invalid };
            return Err(Refusal::new(kind, cause));
        }
        request.origin = Origin::External(members.iter().map(|(_, pod)| pod.reference()).collect());
        Ok((scheduler.submit_shaped(self.now, request, shape, |_| Vec::new())?, file))
    }
}
