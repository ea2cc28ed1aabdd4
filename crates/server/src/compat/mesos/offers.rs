//! Offers on their way to frameworks, and the answers to them.

use std::collections::{BTreeMap, BTreeSet};

use allot_api::limits;
use allot_core::cell::Offer;
use allot_core::machine::Machine;
use allot_core::offers::{Answer, Notice};
use allot_core::refusal::quoted;
use allot_core::resources::Resources;
use allot_core::units::WHOLE;
use allot_core::{JobId, NodeId, Refusal, RefusalKind, Span, refuse};
use serde_json::{Value, json};

use super::call::Response;
use super::launch::{Candidate, MEGABYTE};
use super::status::{Phase, Status};
use super::{Framework, Master};
use crate::engine::Failure;

const DEFAULT_REFUSAL: Span = Span::secs(5);
const LONGEST_REFUSAL: Span = Span::secs(365 * 86_400);

fn describe(offer: &Offer, id: Value, machine: &Machine, role: &str) -> Value {
    let Resources { gpu, cpu, memory } = offer.size;
    let amounts =
        [("cpus", cpu as f64 / WHOLE as f64), ("mem", (memory / MEGABYTE) as f64), ("gpus", (gpu / WHOLE) as f64)];
    let resources = amounts.into_iter().filter(|&(name, value)| name != "gpus" || value > 0.0).map(|(name, value)| {
        json!({"name": name, "type": "SCALAR", "scalar": {"value": value}, "role": "*", "allocation_info": {"role": role}})
    });
    let labels = machine.labels.iter().map(|(name, value)| (&**name, &**value));
    let own_attributes = machine
        .model
        .as_deref()
        .map(|model| ("gpu_model", model))
        .into_iter()
        .chain(offer.evicts.then_some(("evicts", "true")));
    let attributes = labels
        .chain(own_attributes)
        .map(|(name, value)| json!({"name": name, "type": "TEXT", "text": {"value": value}}));
    json!({
        "id": id,
        "framework_id": {"value": offer.framework},
        "agent_id": {"value": machine.name},
        "hostname": machine.name,
        "resources": Value::from_iter(resources),
        "attributes": Value::from_iter(attributes),
        "allocation_info": {"role": role},
    })
}

impl Master<'_> {
    /// Returns the prefix of this server's offer ids, since an earlier server's offers may have had the same numbers.
    fn offer_prefix(&self) -> String {
        format!("{:x}-", self.state.epoch)
    }

    /// Queues the market's new and rescinded offers on their frameworks' streams.
    pub(super) fn forward_notices(&mut self) {
        let mut made: BTreeMap<_, Vec<(NodeId, Offer)>> = BTreeMap::new();
        let notices = self.state.scheduler.market_mut().take_notices();
        let prefix = self.offer_prefix();
        let id_of = |offer: &Offer| json!({"value": format!("{prefix}{}", offer.id)});
        for notice in notices {
            match notice {
                Notice::Offered(node, offer) => made.entry(offer.framework.clone()).or_default().push((node, offer)),
                Notice::Rescinded(offer) => {
                    let stream = self.frameworks.0.get_mut(&*offer.framework).and_then(Framework::stream);
                    if let Some(stream) = stream {
                        stream.push("RESCIND", json!({"offer_id": id_of(&offer)}));
                    }
                }
            }
        }
        for (id, mut offers) in made {
            let Some(stream) = self.frameworks.0.get_mut(&*id).and_then(Framework::stream) else { continue };
            // Most frameworks take the first that fits, which should then evict nobody.
            offers.sort_by_key(|(_, offer)| offer.evicts);
            let layout = self.state.scheduler.cell().layout();
            let role = &self.state.registry.frameworks[&*id].role;
            let offers = offers.iter().map(|(node, offer)| describe(offer, id_of(offer), &layout[*node].machine, role));
            stream.push("OFFERS", json!({"offers": Value::from_iter(offers)}));
        }
    }

    /// Admits a task as a pending job, and subtracts its size from what is `left` of its offers.
    fn admit_task(
        &mut self,
        id: &str,
        candidate: Candidate,
        node: &str,
        left: &mut Resources,
    ) -> Result<JobId, Failure> {
        let (size, job) = candidate.job?;
        let tasks = &self.frameworks.0[id].tasks;
        if tasks.latest(&candidate.task).is_some() {
            refuse!(Invalid, "its id is that of another task; use a new one");
        }
        if tasks.count() as u64 >= limits::DELEGATED_JOBS {
            refuse!(
                LimitReached,
                "the framework has {} tasks, which is the limit; acknowledge those that have ended",
                tasks.count()
            );
        }
        if let Some(named) = candidate.node.filter(|named| named != node) {
            refuse!(Invalid, "it names agent {}, and its offer is of `{node}`; name that", quoted(&named));
        }
        if !left.covers(size) {
            refuse!(Invalid, "it asks for {size}, and what is left of its offers is {left}; ask for less");
        }
        let job = self.state.admit(job, |_| Vec::new())?;
        *left = *left - size;
        let status = Status::of(
            &candidate.task,
            &self.state.scheduler.cell()[job],
            node.to_owned(),
            &self.state.registry.frameworks[id],
            self.state.now,
        );
        if let Some(framework) = self.frameworks.0.get_mut(id) {
            framework.tasks.record(status);
        }
        Ok(job)
    }

    /// Handles an ACCEPT, or with no tasks a DECLINE. The offers that are still valid are used up, whatever becomes of
    /// the tasks.
    pub fn respond(&mut self, id: &str, response: Response, candidates: Vec<Candidate>) {
        let prefix = self.offer_prefix();
        let now = self.state.now;
        let mut is_stale = self.state.executor.unavailable().is_some();
        let mut by_node: BTreeMap<NodeId, (Vec<u64>, Resources)> = BTreeMap::new();
        let numbers = response.offer_ids.iter().map(|offer| offer.value.strip_prefix(&prefix)?.parse().ok());
        for number in numbers.collect::<BTreeSet<Option<u64>>>() {
            match number.and_then(|number| self.state.scheduler.market().offer(self.state.scheduler.cell(), id, number))
            {
                Some((node, offer)) => {
                    let (numbers, size) = by_node.entry(node).or_default();
                    numbers.push(offer.id);
                    *size = *size + offer.size;
                }
                None => is_stale = true,
            }
        }
        let only = by_node.first_key_value().filter(|_| by_node.len() == 1 && !is_stale);
        let mut usable =
            only.map(|(&node, &(_, size))| (self.state.scheduler.cell().layout()[node].machine.name.clone(), size));
        let mut jobs = Vec::new();
        for candidate in candidates {
            let task = candidate.task.clone();
            let node = candidate.node.clone();
            let (phase, reason, message) = match usable
                .as_mut()
                .map(|(node, left)| self.admit_task(id, candidate, node, left))
            {
                Some(Ok(job)) => {
                    jobs.push(job);
                    continue;
                }
                Some(Err(Failure::Refused(Refusal { kind, message, .. }))) if kind != RefusalKind::LimitReached => {
                    (Phase::Error, "TASK_INVALID", message)
                }
                Some(Err(transient)) => (Phase::Dropped, "INVALID_OFFERS", transient.to_string()),
                None => {
                    (Phase::Dropped, "INVALID_OFFERS", "its offers are used, rescinded or of several agents".to_owned())
                }
            };
            self.send_once(id, &Status { node, ..Status::jobless(&task, phase, reason, message, now) });
        }
        let seconds = response.filters.and_then(|filters| filters.refuse_seconds).filter(|&seconds| seconds >= 0.0);
        let refuse_for = seconds.map_or(DEFAULT_REFUSAL, Span::of_secs_f64).min(LONGEST_REFUSAL);
        for (node, (offers, _)) in by_node {
            let results = self.state.scheduler.answer_offers(
                now,
                Answer { framework: id, node, offers: &offers, refuse_for },
                &jobs,
            );
            let conflicts = jobs.iter().zip(results).filter_map(|(&job, result)| Some((job, result.err()?)));
            for (job, conflict) in conflicts {
                self.state.scheduler.drop_task(now, job, conflict);
            }
        }
    }
}
