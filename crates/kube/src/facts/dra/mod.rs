//! Dynamic resource allocation: the devices that drivers publish, and the claims on them.

mod allocator;
mod selector;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allot_core::gpu_model::short_name;
use allot_core::machine::Machine;
use allot_core::rules::Affinity;
use k8s_openapi::api::core::v1::NodeSelector;
use k8s_openapi::api::resource::v1 as api;
use k8s_openapi::api::resource::v1::{DeviceAttribute, DeviceClass, DeviceSelector, ResourceClaim, ResourceSlice};

pub use self::allocator::Outlook;
use self::selector::Selector;
use super::Key;
use super::constraints::alternatives;

/// The label of a machine whose GPUs come by DRA, with their class. On a DeviceClass it says that its devices are GPUs.
pub const GPU_CLASS: &str = "allot/gpu-class";
const GPU_CLASSES: [&str; 3] = ["gpu.nvidia.com", "gpu.amd.com", "gpu.intel.com"];
/// Each memo is emptied when it has this many entries.
const MEMO_SIZE: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceId {
    driver: String,
    pool: String,
    name: String,
}

struct Device {
    id: DeviceId,
    /// These two have each name with its domain.
    attributes: BTreeMap<String, DeviceAttribute>,
    capacity: BTreeMap<String, String>,
    verdicts: RefCell<BTreeMap<String, Result<bool, String>>>,
}

impl Device {
    /// Returns `None` for a device that can be handed out only under rules that we do not implement.
    fn of(driver: &str, pool: &str, device: api::Device) -> Option<Device> {
        let has_rules = device.consumes_counters.is_some()
            || device.binding_conditions.is_some()
            || device.taints.iter().flatten().any(|taint| taint.effect != "None");
        let qualified = |name: String| if name.contains('/') { name } else { format!("{driver}/{name}") };
        (!has_rules).then(|| Device {
            id: DeviceId { driver: driver.to_owned(), pool: pool.to_owned(), name: device.name },
            attributes: device.attributes.into_iter().flatten().map(|(name, value)| (qualified(name), value)).collect(),
            capacity: device.capacity.into_iter().flatten().map(|(name, it)| (qualified(name), it.value.0)).collect(),
            verdicts: RefCell::default(),
        })
    }
}

struct Slice {
    driver: String,
    pool: api::ResourcePool,
    /// It is empty for a slice that several nodes reach.
    node: String,
    node_selector: Option<NodeSelector>,
    devices: Vec<Device>,
}

#[derive(Default)]
pub struct Dra {
    slices: BTreeMap<Key, Slice>,
    by_node: BTreeMap<String, BTreeSet<Key>>,
    by_pool: BTreeMap<(String, String), BTreeSet<Key>>,
    pub classes: BTreeMap<Key, DeviceClass>,
    pub claims: BTreeMap<Key, ResourceClaim>,
    /// The devices of each claim that has been allocated, or that we are about to allocate.
    held: BTreeMap<Key, Vec<DeviceId>>,
    busy: BTreeSet<DeviceId>,
    selectors: RefCell<BTreeMap<String, Result<Arc<Selector>, String>>>,
    /// The pods of one template ask the same, and an answer looks at every node.
    outlooks: RefCell<BTreeMap<String, Result<Outlook, String>>>,
}

fn memo<T: Clone>(all: &RefCell<BTreeMap<String, T>>, key: &str, make: impl FnOnce() -> T) -> T {
    if let Some(known) = all.borrow().get(key) {
        return known.clone();
    }
    let made = make();
    let mut all = all.borrow_mut();
    if all.len() == MEMO_SIZE {
        all.clear();
    }
    all.insert(key.to_owned(), made.clone());
    made
}

fn allocated(claim: &ResourceClaim) -> Option<&api::AllocationResult> {
    claim.status.as_ref()?.allocation.as_ref()
}

fn devices_of(allocation: &api::AllocationResult) -> Vec<DeviceId> {
    let results = allocation.devices.iter().flat_map(|devices| devices.results.iter().flatten());
    let own = results.filter(|result| result.admin_access != Some(true));
    own.map(|it| DeviceId { driver: it.driver.clone(), pool: it.pool.clone(), name: it.device.clone() }).collect()
}

fn admits(selector: &Option<NodeSelector>, machine: &Machine) -> bool {
    selector
        .as_ref()
        .is_none_or(|it| Affinity { source: String::new(), alternatives: alternatives(it) }.admits(machine))
}

impl Dra {
    pub fn slice_keys(&self) -> Vec<Key> {
        self.slices.keys().cloned().collect()
    }

    pub fn has_slices(&self) -> bool {
        !self.slices.is_empty()
    }

    /// Forgets what was worked out from nodes, devices or claims that have changed.
    pub fn invalidate(&mut self) {
        self.outlooks.get_mut().clear();
    }

    pub fn set_slice(&mut self, key: Key, slice: Option<ResourceSlice>) {
        self.invalidate();
        if let Some(old) = self.slices.remove(&key) {
            self.by_node.entry(old.node.clone()).or_default().remove(&key);
            self.by_pool.entry((old.driver.clone(), old.pool.name.clone())).or_default().remove(&key);
            self.by_node.extract_if(old.node.clone()..=old.node, |_, keys| keys.is_empty()).for_each(drop);
            let pool = (old.driver, old.pool.name);
            self.by_pool.extract_if(pool.clone()..=pool, |_, keys| keys.is_empty()).for_each(drop);
        }
        let Some(ResourceSlice { spec, .. }) = slice else { return };
        let devices = spec.devices.into_iter().flatten().filter(|_| spec.per_device_node_selection != Some(true));
        let devices = devices.filter_map(|device| Device::of(&spec.driver, &spec.pool.name, device)).collect();
        let node = spec.node_name.unwrap_or_default();
        self.by_node.entry(node.clone()).or_default().insert(key.clone());
        self.by_pool.entry((spec.driver.clone(), spec.pool.name.clone())).or_default().insert(key.clone());
        self.slices.insert(
            key,
            Slice { driver: spec.driver, pool: spec.pool, node, node_selector: spec.node_selector, devices },
        );
    }

    pub fn set_claim(&mut self, key: Key, claim: Option<ResourceClaim>) {
        let was_allocated = self.claims.remove(&key).is_some_and(|old| allocated(&old).is_some());
        match claim.as_ref().map(allocated) {
            Some(Some(allocation)) => self.hold(&key, devices_of(allocation)),
            // Our own allocation may be on its way.
            Some(None) if !was_allocated => {}
            _ => self.hold(&key, Vec::new()),
        }
        if let Some(mut claim) = claim {
            claim.metadata.managed_fields = None;
            self.claims.insert(key, claim);
        }
    }

    /// Records the devices that a claim has, in place of those that it had.
    fn hold(&mut self, claim: &Key, devices: Vec<DeviceId>) {
        self.invalidate();
        for device in self.held.remove(claim).unwrap_or_default() {
            self.busy.remove(&device);
        }
        self.busy.extend(devices.iter().cloned());
        self.held.extend((!devices.is_empty()).then(|| (claim.clone(), devices)));
    }

    /// Frees the devices that were set aside for a claim whose allocation was not written.
    pub fn give_up(&mut self, claim: &Key) {
        if self.claims.get(claim).and_then(allocated).is_none() {
            self.hold(claim, Vec::new());
        }
    }

    /// Only a pool's latest generation counts, and only once all of its slices are there.
    fn is_current(&self, slice: &Slice) -> bool {
        let pool = self.by_pool[&(slice.driver.clone(), slice.pool.name.clone())]
            .iter()
            .map(|key| self.slices[key].pool.generation);
        pool.clone().all(|generation| generation <= slice.pool.generation)
            && pool.filter(|&generation| generation == slice.pool.generation).count() as i64
                >= slice.pool.resource_slice_count
    }

    fn devices_on(&self, machine: &Machine) -> Vec<(&Slice, &Device)> {
        let keys = [&*machine.name, ""].into_iter().filter_map(|node| self.by_node.get(node)).flatten();
        let slices =
            keys.map(|key| &self.slices[key]).filter(|it| admits(&it.node_selector, machine) && self.is_current(it));
        slices.flat_map(|slice| slice.devices.iter().map(move |device| (slice, device))).collect()
    }

    fn selects(&self, selectors: &Option<Vec<DeviceSelector>>, device: &Device) -> Result<bool, String> {
        for expression in selectors.iter().flatten().filter_map(|selector| Some(&selector.cel.as_ref()?.expression)) {
            let compiled = || memo(&self.selectors, expression, || Selector::compile(expression).map(Arc::new));
            let verdict = memo(&device.verdicts, expression, || compiled()?.selects(device));
            if !verdict.map_err(|error| format!("a selector of its devices fails: {error}"))? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns the class by which a device of one node is a GPU, if it is one.
    fn gpu_class(&self, (slice, device): (&Slice, &Device)) -> Option<&String> {
        let mut classes = self.classes.iter().filter(|(key, class)| {
            GPU_CLASSES.contains(&&*key.name)
                || class.metadata.labels.as_ref().is_some_and(|it| it.contains_key(GPU_CLASS))
        });
        let found = classes
            .find(|(_, class)| !slice.node.is_empty() && self.selects(&class.spec.selectors, device) == Ok(true));
        found.map(|(key, _)| &key.name)
    }

    /// Gives a machine the GPUs of its slices, unless a device plugin gives it some.
    pub fn add_gpus(&self, machine: &mut Machine) {
        let devices = if machine.gpus == 0 && self.has_slices() { self.devices_on(machine) } else { Vec::new() };
        let gpus = Vec::from_iter(devices.into_iter().filter_map(|found| Some((self.gpu_class(found)?, found.1))));
        let Some(&(class, first)) = gpus.first() else { return };
        let product =
            first.attributes.get(&format!("{}/productName", first.id.driver)).and_then(|it| it.string.as_ref());
        machine.gpus = gpus.len().min(allot_api::limits::GPUS_PER_NODE as usize) as u16;
        machine.model = machine.model.take().or(product.map(|name| short_name(name).into()));
        machine.labels.insert(GPU_CLASS.to_owned(), class.clone());
    }

    /// Returns the GPUs of a machine that a pod holds. A claim that several pods share counts for the first.
    pub fn gpus_held(&self, claims: impl Iterator<Item = Key>, uid: &str, machine: &Machine) -> u64 {
        let is_first = |key: &Key| {
            let consumers = self.claims.get(key).and_then(|claim| claim.status.as_ref()?.reserved_for.as_ref());
            consumers.and_then(|all| all.first()).is_some_and(|first| first.uid == uid)
        };
        self.gpus_among(
            &Vec::from_iter(claims.filter(is_first).filter_map(|key| self.held.get(&key)).flatten()),
            machine,
        )
    }

    fn gpus_among(&self, ids: &[&DeviceId], machine: &Machine) -> u64 {
        let devices = if ids.is_empty() { Vec::new() } else { self.devices_on(machine) };
        devices.into_iter().filter(|&found| ids.contains(&&found.1.id) && self.gpu_class(found).is_some()).count()
            as u64
    }
}
