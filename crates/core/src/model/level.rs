//! The levels of a network, from the widest to a single node.

use std::fmt;
use std::str::FromStr;

use crate::refusal::{Refusal, keyword};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Level {
    Region,
    Zone,
    Switch,
    Rack,
    Node,
}

impl Level {
    pub const NAMED: [(&str, Level); 5] = [
        ("region", Level::Region),
        ("zone", Level::Zone),
        ("switch", Level::Switch),
        ("rack", Level::Rack),
        ("node", Level::Node),
    ];
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Level::NAMED[*self as usize].0)
    }
}

impl FromStr for Level {
    type Err = Refusal;
    fn from_str(word: &str) -> Result<Level, Refusal> {
        keyword("level of the network", word, &Level::NAMED)
    }
}
