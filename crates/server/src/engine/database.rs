//! The two calls that the engine's safety rests on: loading the state, and committing a change to it.

use std::ops::DerefMut;

use allot_core::Time;
use allot_core::cell::Saved;
use allot_store::{Batch, Result, Store};

use super::ServerSettings;
use super::clock::ClockBase;
use crate::access::registry::Registry;

/// All that the engine holds in memory, as it was last committed.
pub struct Loaded {
    pub cell: Saved,
    pub(super) settings: ServerSettings,
    pub(super) registry: Registry,
    pub(super) clock_base: Option<ClockBase>,
    pub(super) last_commit: Time,
    /// A sentence for each row that had to be left out.
    pub(super) unreadable: Vec<String>,
}

impl Loaded {
    pub async fn from(store: &mut Store) -> Result<Loaded> {
        Ok(Loaded {
            cell: store.load().await?,
            settings: ServerSettings::load(store).await?,
            registry: Registry::load(store).await?,
            clock_base: ClockBase::load(store).await?,
            last_commit: store.last_commit().await?,
            unreadable: store.take_unreadable(),
        })
    }
}

/// The engine's access to the store. A server uses the store directly, and the fault simulation wraps it to make these
/// calls fail.
pub trait Database: DerefMut<Target = Store> {
    async fn load_state(&mut self) -> Result<Loaded>;

    async fn commit_batch(&mut self, batch: Batch<'_>) -> Result<()>;
}

impl Database for Box<Store> {
    async fn load_state(&mut self) -> Result<Loaded> {
        Loaded::from(self).await
    }

    async fn commit_batch(&mut self, batch: Batch<'_>) -> Result<()> {
        self.commit(batch).await
    }
}
