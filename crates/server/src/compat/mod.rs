//! Other products' APIs. These only translate, and have no rule that our own API lacks.

pub mod mesos;
pub mod mlspace;
