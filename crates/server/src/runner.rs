//! Whichever executor this server has.

use std::sync::Arc;

use allot_core::executor::Executor;
use allot_kube::KubeExecutor;
use allot_local::LocalExecutor;

#[derive(Clone)]
pub enum Runner {
    Local(Arc<LocalExecutor>),
    Kubernetes(KubeExecutor),
    #[cfg(test)]
    Simulated(Arc<dyn Executor>),
}

impl std::ops::Deref for Runner {
    type Target = dyn Executor;

    fn deref(&self) -> &Self::Target {
        match self {
            Runner::Local(executor) => &**executor,
            Runner::Kubernetes(executor) => executor,
            #[cfg(test)]
            Runner::Simulated(executor) => &**executor,
        }
    }
}

impl Runner {
    pub fn local(&self) -> Option<&Arc<LocalExecutor>> {
        if let Runner::Local(executor) = self { Some(executor) } else { None }
    }

    pub fn log_limit(&self) -> u64 {
        match self {
            Runner::Local(executor) => executor.log_limit(),
            Runner::Kubernetes(executor) => executor.log_limit(),
            #[cfg(test)]
            Runner::Simulated(_) => 0,
        }
    }

    /// Why the cluster cannot be seen.
    pub fn trouble(&self) -> Option<String> {
        self.kubernetes()?.trouble()
    }

    pub fn kubernetes(&self) -> Option<&KubeExecutor> {
        if let Runner::Kubernetes(executor) = self { Some(executor) } else { None }
    }
}
