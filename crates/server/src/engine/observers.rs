//! The two ways in which a feature joins the engine's loop without the engine knowing of it.

use std::sync::Arc;

use allot_core::Time;
use allot_core::cell::Outbox;
use allot_core::job::JobEvent;
use allot_core::layout::Layout;
use allot_store::Store;
use futures_util::future::BoxFuture;

use super::EngineState;
use crate::access::View;

/// An observer is told of stored events, and changes nothing. The engine's loop calls it, so it must be quick.
pub trait Observer: Send + Sync {
    fn observe(&self, layout: &Layout, events: &[JobEvent]);
}

/// A controller keeps state of its own in line with the engine's, and may change both.
pub trait Controller: Send {
    /// Loads the controller's state. It is called after the engine loads its own, at a start or after a failed commit.
    fn load<'a>(&'a mut self, store: &'a mut Store, state: &'a EngineState) -> BoxFuture<'a, allot_store::Result<()>>;

    /// When the engine must next take a step, if nothing else wakes it.
    fn next_deadline(&self) -> Option<Time>;

    /// Whether a change to users, tokens or the layout must be followed by another step.
    fn depends_on_view(&self) -> bool;

    fn before_planning(&mut self, state: &mut EngineState, view: &Arc<View>);

    /// Records that the controller stores here go into the same commit as the outbox.
    fn before_commit(&mut self, state: &mut EngineState, outbox: &Outbox);

    fn after_commit(&mut self, state: &mut EngineState);
}
