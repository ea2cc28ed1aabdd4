//! Choosing the devices for a pod's claims on one node, as the KEP on structured parameters asks of a scheduler.

use std::collections::BTreeSet;

use allot_core::machine::Machine;
use k8s_openapi::api::resource::v1::{DeviceClaim, DeviceClass, DeviceConstraint, DeviceSelector, ResourceClaim};
use serde_json::{Value, json};

use super::{Device, Dra, Slice, admits, allocated, devices_of, memo};
use crate::facts::Key;

/// A search that has tried this many devices takes the node not to fit.
const STEPS: u32 = 10_000;

/// The nodes that could take a pod's claims, and how many GPUs those come to.
#[derive(Clone, Default)]
pub struct Outlook {
    pub nodes: Vec<String>,
    pub gpus: u64,
}

/// One way to meet a request.
struct Way<'a> {
    /// As `request`, or `request/alternative`.
    name: String,
    class: &'a DeviceClass,
    /// The node's devices that suit, by their number.
    candidates: Vec<usize>,
    count: usize,
}

struct Request<'a> {
    claim: usize,
    ways: Vec<Way<'a>>,
    constraints: &'a [DeviceConstraint],
}

/// A device, with the request and the way that it is for.
type Pick = (usize, usize, usize);

struct Search<'a> {
    devices: Vec<(&'a Slice, &'a Device)>,
    requests: Vec<Request<'a>>,
    is_taken: Vec<bool>,
    picks: Vec<Pick>,
    steps: u32,
}

fn binds(constraint: &DeviceConstraint, way: &Way) -> bool {
    let names = constraint.requests.as_deref().unwrap_or_default();
    names.is_empty() || names.iter().any(|name| *name == way.name || way.name.split('/').next() == Some(name))
}

impl Search<'_> {
    fn agrees(&self, (device, request, way): Pick) -> bool {
        let Request { claim, ways, constraints } = &self.requests[request];
        constraints.iter().filter(|constraint| binds(constraint, &ways[way])).all(|constraint| {
            let value = |device: usize| self.devices[device].1.attributes.get(constraint.match_attribute.as_ref()?);
            let mut earlier = self.picks.iter().filter(|&&(_, request, way)| {
                self.requests[request].claim == *claim && binds(constraint, &self.requests[request].ways[way])
            });
            value(device).is_some() && earlier.all(|&(other, ..)| value(other) == value(device))
        })
    }

    fn meet_from(&mut self, request: usize) -> bool {
        let Some(own) = self.requests.get(request) else { return true };
        (0..own.ways.len()).any(|way| self.take((request, way), self.requests[request].ways[way].count, 0))
    }

    /// Takes `missing` more of a way's candidates, from the one at `from` on, and then meets the later requests.
    fn take(&mut self, (request, way): (usize, usize), missing: usize, from: usize) -> bool {
        if missing == 0 {
            return self.meet_from(request + 1);
        }
        let candidates = self.requests[request].ways[way].candidates.clone();
        let free =
            Vec::from_iter(candidates.into_iter().enumerate().skip(from).filter(|&(_, device)| !self.is_taken[device]));
        for &(at, device) in &free[..(free.len() + 1).saturating_sub(missing)] {
            self.steps += 1;
            if self.steps < STEPS && self.agrees((device, request, way)) {
                self.is_taken[device] = true;
                self.picks.push((device, request, way));
                if self.take((request, way), missing - 1, at + 1) {
                    return true;
                }
                self.picks.pop();
                self.is_taken[device] = false;
            }
        }
        false
    }

    fn result(&self, claim: usize, wanted: &DeviceClaim, node: &str) -> Value {
        let picks = self.picks.iter().filter(|&&(_, request, _)| self.requests[request].claim == claim);
        let picks = Vec::from_iter(
            picks.map(|&(device, request, way)| (self.devices[device], &self.requests[request].ways[way])),
        );
        let results = picks.iter().map(|((_, Device { id, .. }), way)| {
            json!({"request": way.name, "driver": id.driver, "pool": id.pool, "device": id.name})
        });
        let mut seen = BTreeSet::new();
        let of_classes = picks.iter().filter(|(_, way)| seen.insert(&way.name)).flat_map(|(_, way)| {
            let own = way.class.spec.config.iter().flatten();
            own.map(|it| json!({"source": "FromClass", "requests": [way.name], "opaque": it.opaque}))
        });
        let of_claim = wanted
            .config
            .iter()
            .flatten()
            .map(|it| json!({"source": "FromClaim", "requests": it.requests, "opaque": it.opaque}));
        let is_bound = picks.iter().any(|((slice, _), _)| !slice.node.is_empty() || slice.node_selector.is_some());
        let here = json!({"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]});
        let devices = json!({"results": Vec::from_iter(results), "config": Vec::from_iter(of_classes.chain(of_claim))});
        json!({"devices": devices, "nodeSelector": is_bound.then_some(here)})
    }
}

impl Dra {
    fn requests<'a>(
        &'a self,
        number: usize,
        claim: &'a DeviceClaim,
        devices: &[(&Slice, &Device)],
    ) -> Result<Vec<Request<'a>>, String> {
        let lacking = |what: &str| {
            Err(format!(
                "its claim has `{what}`, which allot does not implement; remove that, or use another scheduler"
            ))
        };
        let constraints = claim.constraints.as_deref().unwrap_or_default();
        if constraints.iter().any(|constraint| constraint.match_attribute.is_none()) {
            return lacking("distinctAttribute");
        }
        let way = |name,
                   class: &String,
                   selectors: &Option<Vec<DeviceSelector>>,
                   mode: &Option<String>,
                   count: Option<i64>| {
            let class = self
                .classes
                .get(&Key::new("", class))
                .ok_or_else(|| format!("DeviceClass `{class}` does not exist"))?;
            let mut candidates = Vec::new();
            for (at, (_, device)) in devices.iter().enumerate() {
                if self.selects(&class.spec.selectors, device)? && self.selects(selectors, device)? {
                    candidates.push(at);
                }
            }
            let count = if mode.as_deref() == Some("All") { candidates.len() } else { count.unwrap_or(1) as usize };
            Ok::<_, String>(Way { name, class, candidates, count: count.max(1) })
        };
        let mut requests = Vec::new();
        for request in claim.requests.iter().flatten() {
            let mut ways = Vec::new();
            if let Some(it) = &request.exactly {
                if it.admin_access == Some(true) || it.capacity.is_some() {
                    return lacking(if it.capacity.is_some() { "capacity" } else { "adminAccess" });
                }
                ways.push(way(
                    request.name.clone(),
                    &it.device_class_name,
                    &it.selectors,
                    &it.allocation_mode,
                    it.count,
                )?);
            }
            for it in request.first_available.iter().flatten() {
                if it.capacity.is_some() {
                    return lacking("capacity");
                }
                let name = format!("{}/{}", request.name, it.name);
                ways.push(way(name, &it.device_class_name, &it.selectors, &it.allocation_mode, it.count)?);
            }
            requests.push(Request { claim: number, ways, constraints });
        }
        Ok(requests)
    }

    /// Looks for devices for the claims that have none. With `frees_gpus`, no GPU counts as taken.
    fn search<'a>(
        &'a self,
        claims: &[&'a ResourceClaim],
        machine: &Machine,
        frees_gpus: bool,
    ) -> Result<Option<Search<'a>>, String> {
        if !claims.iter().filter_map(|claim| allocated(claim)).all(|it| admits(&it.node_selector, machine)) {
            return Ok(None);
        }
        let devices = self.devices_on(machine);
        let mut requests = Vec::new();
        for (number, claim) in claims.iter().enumerate().filter(|(_, claim)| allocated(claim).is_none()) {
            if let Some(wanted) = &claim.spec.devices {
                requests.extend(self.requests(number, wanted, &devices)?);
            }
        }
        let is_taken = |&found: &(&Slice, &Device)| {
            self.busy.contains(&found.1.id) && !(frees_gpus && self.gpu_class(found).is_some())
        };
        let mut search =
            Search { is_taken: devices.iter().map(is_taken).collect(), devices, requests, picks: Vec::new(), steps: 0 };
        Ok(search.meet_from(0).then_some(search))
    }

    fn claims_named(&self, keys: &[Key]) -> Result<Vec<&ResourceClaim>, String> {
        let find = |key: &Key| {
            let claim = self.claims.get(key).filter(|claim| claim.metadata.deletion_timestamp.is_none());
            claim.ok_or_else(|| format!("its ResourceClaim `{}` does not exist", key.name))
        };
        keys.iter().map(find).collect()
    }

    /// Returns where a pod's claims could be met. A node that lacks only enough free GPUs is among those, since it is for the
    /// core to wait or to evict there.
    pub fn outlook(&self, keys: &[Key], uid: &str, machines: impl Iterator<Item = Machine>) -> Result<Outlook, String> {
        let claims = self.claims_named(keys)?;
        let is_first = |claim: &ResourceClaim| {
            claim
                .status
                .as_ref()
                .and_then(|status| status.reserved_for.as_ref()?.first())
                .is_none_or(|first| first.uid == uid)
        };
        let question =
            json!(Vec::from_iter(claims.iter().map(|claim| (&claim.spec, allocated(claim), is_first(claim)))));
        memo(&self.outlooks, &question.to_string(), || {
            let held = Vec::from_iter(
                claims.iter().filter(|it| is_first(it)).filter_map(|it| allocated(it)).flat_map(devices_of),
            );
            let mut found = Vec::new();
            for machine in machines {
                let gpus = |search: &Search| {
                    search.picks.iter().filter(|pick| self.gpu_class(search.devices[pick.0]).is_some()).count()
                };
                let is_only_full = |search: &Search| {
                    let free = search
                        .devices
                        .iter()
                        .filter(|it| !self.busy.contains(&it.1.id) && self.gpu_class(**it).is_some());
                    free.count() < gpus(search)
                };
                let search = match self.search(&claims, &machine, false)? {
                    None => self.search(&claims, &machine, true)?.filter(is_only_full),
                    found => found,
                };
                let gpus =
                    search.map(|search| gpus(&search) as u64 + self.gpus_among(&Vec::from_iter(&held), &machine));
                found.extend(gpus.map(|gpus| (gpus, machine.name)));
            }
            // A job has one size, though `All` or a list of alternatives may come to another on each node.
            let gpus = found.iter().map(|&(gpus, _)| gpus).max().unwrap_or(0);
            Ok(Outlook {
                nodes: found.into_iter().filter(|&(own, _)| own == gpus).map(|(_, node)| node).collect(),
                gpus,
            })
        })
    }

    /// Sets devices aside for a pod's claims, and returns the `allocation` to write to each that has none. It returns `None` if
    /// the node cannot meet them at the moment.
    pub fn allocate(&mut self, keys: &[Key], machine: &Machine) -> Result<Option<Vec<Option<Value>>>, String> {
        let claims = self.claims_named(keys)?;
        let is_under_way =
            |(key, claim): (&Key, &&ResourceClaim)| self.held.contains_key(key) && allocated(claim).is_none();
        if keys.iter().zip(&claims).any(is_under_way) {
            return Ok(None);
        }
        let Some(search) = self.search(&claims, machine, false)? else { return Ok(None) };
        let result = |(number, claim): (usize, &&ResourceClaim)| {
            let wanted = claim.spec.devices.clone().unwrap_or_default();
            let own = search.picks.iter().filter(|pick| search.requests[pick.1].claim == number);
            let devices = Vec::from_iter(own.map(|pick| search.devices[pick.0].1.id.clone()));
            allocated(claim).is_none().then(|| (search.result(number, &wanted, &machine.name), devices))
        };
        let results = Vec::from_iter(claims.iter().enumerate().map(result));
        let set_aside = |(key, result): (&Key, Option<(Value, _)>)| {
            let (allocation, devices) = result?;
            self.hold(key, devices);
            Some(allocation)
        };
        Ok(Some(keys.iter().zip(results).map(set_aside).collect()))
    }
}
