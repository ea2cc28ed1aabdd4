//! What workers need, and the rules on where they may go.

use std::sync::Arc;

use allot_core::level::Level;
use allot_core::resources::{Counters, Demand, Group, Resources, Shape};
use allot_core::rules::*;

use super::{Stored, record, variants};

/// A shape's models are stored once, and not with each group.
struct StoredShape {
    groups: Vec<Group>,
    models: Vec<String>,
    gpu_weight: Option<u64>,
    selector: Labels,
    nodes: Vec<String>,
    excluded: Vec<String>,
    within: Option<Level>,
}

impl Stored for Shape {
    type Record = ShapeRecord;

    fn to_record(&self) -> ShapeRecord {
        let Shape { groups, gpu_weight, selector, nodes, excluded, within } = self.clone();
        StoredShape { groups, models: self.models().to_vec(), gpu_weight, selector, nodes, excluded, within }
            .to_record()
    }

    fn from_record(record: ShapeRecord) -> Shape {
        let StoredShape { groups, models, gpu_weight, selector, nodes, excluded, within } = Stored::from_record(record);
        Shape { groups, gpu_weight, selector, nodes, excluded, within }.with_models(&models)
    }
}

record! {
    StoredShape as ShapeRecord {
        "groups" => groups: Vec<Group>,
    }
    optional {
        "models" => models: Vec<String>,
        "gpu_weight" => gpu_weight: Option<u64>,
        "selector" => selector: Labels,
        "nodes" => nodes: Vec<String>,
        "excluded" => excluded: Vec<String>,
        "within" => within: Option<Level>,
    }
}

variants! {
    Level as LevelRecord {
        "region" => Region,
        "zone" => Zone,
        "switch" => Switch,
        "rack" => Rack,
        "node" => Node,
    }
}

record! {
    Group as GroupRecord {
        "workers" => workers: u32,
        "demand" => demand: Demand,
    }
}

record! {
    Demand as DemandRecord {
        "size" => size: Resources,
    }
    optional {
        "counters" => counters: Counters,
        "rules" => rules: Option<Arc<Rules>>,
        "spread" => is_spread: bool,
    }
    unstored { models }
}

record! {
    Resources as ResourcesRecord {
        "gpu" => gpu: u64,
        "cpu" => cpu: u64,
        "memory" => memory: u64,
    }
}

record! {
    Rules as RulesRecord {}
    optional {
        "affinities" => affinities: Vec<Affinity>,
        "tolerations" => tolerations: Vec<Toleration>,
        "bears" => bears: Marks,
        "shuns" => shuns: Marks,
        "blocked" => blocked: Option<String>,
    }
}

record! {
    Affinity as AffinityRecord {
        "source" => source: String,
        "alternatives" => alternatives: Vec<Vec<Requirement>>,
    }
}

record! {
    Requirement as RequirementRecord {
        "key" => key: String,
        "test" => test: Test,
    }
}

variants! {
    Test as TestRecord {
        "in" => In(values: Vec<String>),
        "not_in" => NotIn(values: Vec<String>),
        "exists" => Exists,
        "absent" => Absent,
        "above" => Above(bound: i64),
        "below" => Below(bound: i64),
    }
}

record! {
    Toleration as TolerationRecord {}
    optional {
        "key" => key: Option<String>,
        "value" => value: Option<String>,
        "effect" => effect: Option<String>,
    }
}

record! {
    Taint as TaintRecord {
        "key" => key: String,
        "value" => value: String,
        "effect" => effect: String,
    }
}

record! {
    Mark as MarkRecord {
        "name" => name: String,
    }
    optional {
        "scope" => scope: Option<String>,
        "public_name" => public_name: Option<String>,
    }
}
