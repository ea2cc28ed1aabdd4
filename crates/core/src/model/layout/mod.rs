//! Who owns what: nodes, allocations, queues and workspaces.
//!
//! A layout is immutable once it is in use, and an `Edit` makes the next one. Nodes, allocations and queues are retired
//! and never removed, so that finished jobs keep their names.

mod billing;
mod effective;
mod policies;
mod routing;
mod size;
mod spec;
mod tables;
mod terms;

pub use self::policies::*;
pub use self::routing::the_only_workspace;
pub use self::size::Size;
pub use self::spec::*;
pub use self::tables::*;
pub use self::terms::*;
