//! Hard constraints beyond size: which nodes a worker may use, and which workers it may not run beside.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::units::listing;

pub type Labels = BTreeMap<String, String>;

/// As the key of a requirement, this stands for the node's name. No label can have it.
pub const NODE_NAME: &str = "node name";
/// As the scope of a mark, this stands for all nodes.
pub const EVERYWHERE: &str = "";

/// A test of a label's value.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Test {
    In(Vec<String>),
    NotIn(Vec<String>),
    Exists,
    Absent,
    Above(i64),
    Below(i64),
}

/// A test that the label named `key` must pass.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Requirement {
    pub key: String,
    pub test: Test,
}

impl Requirement {
    pub fn equal(key: &str, value: &str) -> Requirement {
        Requirement { key: key.to_owned(), test: Test::In(vec![value.to_owned()]) }
    }

    pub fn holds_for(&self, labels: &Labels) -> bool {
        self.passes(labels.get(&self.key))
    }

    pub(crate) fn passes(&self, value: Option<&String>) -> bool {
        let number = || value?.parse::<i64>().ok();
        match &self.test {
            Test::In(values) => value.is_some_and(|value| values.contains(value)),
            Test::NotIn(values) => value.is_none_or(|value| !values.contains(value)),
            Test::Exists => value.is_some(),
            Test::Absent => value.is_none(),
            Test::Above(bound) => number().is_some_and(|number| number > *bound),
            Test::Below(bound) => number().is_some_and(|number| number < *bound),
        }
    }
}

impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = &self.key;
        match &self.test {
            Test::In(values) => write!(f, "{key}={}", values.join("|")),
            Test::NotIn(values) => write!(f, "{key}!={}", values.join("|")),
            Test::Exists => write!(f, "{key}"),
            Test::Absent => write!(f, "!{key}"),
            Test::Above(bound) => write!(f, "{key}>{bound}"),
            Test::Below(bound) => write!(f, "{key}<{bound}"),
        }
    }
}

/// A node must meet all the requirements of any one alternative.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Affinity {
    /// A description of what imposes this affinity, for messages.
    pub source: String,
    pub alternatives: Vec<Vec<Requirement>>,
}

impl fmt::Display for Affinity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let alternatives = self.alternatives.iter().map(|requirements| listing(requirements, "and"));
        write!(f, "{} ({})", self.source, listing(alternatives, "or"))
    }
}

/// A taint keeps workers that do not tolerate it off a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let equals = if self.value.is_empty() { "" } else { "=" };
        write!(f, "{}{equals}{}:{}", self.key, self.value, self.effect)
    }
}

/// A pattern for the taints that a worker tolerates. A field that is `None` matches anything.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Toleration {
    pub key: Option<String>,
    pub value: Option<String>,
    pub effect: Option<String>,
}

impl Toleration {
    pub(crate) fn covers(&self, taint: &Taint) -> bool {
        let parts = [(&self.key, &taint.key), (&self.value, &taint.value), (&self.effect, &taint.effect)];
        parts.into_iter().all(|(tolerated, found)| tolerated.as_ref().is_none_or(|tolerated| tolerated == found))
    }
}

/// Something that a worker brings to a node and that others may be unable to share it with, such as a host port.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mark {
    pub name: String,
    /// A label key. The mark reaches every node with the same value for that label. With `None` it reaches only the
    /// worker's own node.
    pub scope: Option<String>,
    /// The name to show in a waiting reason, where the real name is private to another team.
    pub public_name: Option<String>,
}

impl Mark {
    pub fn new(name: String, scope: Option<String>) -> Mark {
        Mark { name, scope, public_name: None }
    }
}

/// A sorted list of marks without duplicates.
pub type Marks = Vec<Arc<Mark>>;

/// A worker's placement constraints.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rules {
    pub affinities: Vec<Affinity>,
    pub tolerations: Vec<Toleration>,
    /// The marks that the worker brings to its node.
    pub bears: Marks,
    /// The marks that the worker cannot run beside. This must be symmetric: if one worker shuns a mark of another, the
    /// other must shun a mark of the first.
    pub shuns: Marks,
    /// A description of what keeps the worker off every node for now.
    pub blocked: Option<String>,
}

impl Rules {
    /// Returns the first shunned mark that is among `marks`.
    pub fn clash<'a>(&self, marks: &'a Marks) -> Option<&'a Arc<Mark>> {
        self.shuns.iter().find_map(|shunned| Some(&marks[marks.binary_search(shunned).ok()?]))
    }
}

pub fn add_marks<'a>(marks: &mut Marks, more: impl IntoIterator<Item = &'a Arc<Mark>>) {
    for mark in more {
        if let Err(at) = marks.binary_search(mark) {
            marks.insert(at, mark.clone());
        }
    }
}
