//! What we keep of Kubernetes objects, and what it means for fit.

pub mod attachments;
pub mod budgets;
mod constraints;
pub mod dra;
mod needs;
mod node;
mod peers;
mod pod;
mod progress;
mod topology;
mod volumes;

use std::fmt;

use allot_core::job::ExternalWorker;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

pub use self::constraints::Constraints;
pub use self::needs::Amounts;
pub use self::node::Node;
pub use self::peers::{HOST_LABEL, Peer, Peers};
pub use self::pod::{GangSize, Pod, PodObject};
pub use self::progress::Progress;
pub use self::topology::{Surroundings, Topology};
pub use self::volumes::{Claim, Class, Pool, Preparation, Storage, Volume};

/// Names an object. The namespace is empty for one that has none.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(namespace: &str, name: &str) -> Key {
        Key { namespace: namespace.to_owned(), name: name.to_owned() }
    }

    pub fn of(metadata: &ObjectMeta) -> Key {
        Key::new(metadata.namespace.as_deref().unwrap_or_default(), metadata.name.as_deref().unwrap_or_default())
    }
}

impl From<&ExternalWorker> for Key {
    fn from(pod: &ExternalWorker) -> Key {
        Key::new(&pod.namespace, &pod.name)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}
