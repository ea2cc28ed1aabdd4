//! Placement policies. To add one, write a file and list it in [`POLICIES`].

mod pack;

use crate::index::{NodeFilter, RoomIndex};
use crate::resources::{Demand, Devices, Shape};
use crate::{NodeId, Refusal};

pub const DEFAULT: &str = "pack";

const POLICIES: &[(&str, &dyn Policy)] = &[("pack", &pack::Pack)];

/// Chooses where one worker goes. A gang's workers are placed one after another.
pub trait Policy: Sync {
    /// Must choose a place whenever an allowed node has room.
    fn choose(
        &self,
        rooms: &RoomIndex,
        shape: &Shape,
        demand: &Demand,
        allowed: NodeFilter,
    ) -> Option<(NodeId, Devices)>;
}

pub fn by_name(name: &str) -> Result<&'static dyn Policy, Refusal> {
    crate::refusal::keyword("placement policy", name, POLICIES)
}
