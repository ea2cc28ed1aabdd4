use super::Real;
use crate::conformance::{Backend, conformance_tests};
use crate::kube::IMAGE;

fn on_kubelets() -> (Backend, Real) {
    let real = Real::without_server("", "");
    let section =
        format!("kubernetes: {{image: '{IMAGE}', workspaces: {{default: {{namespace: {}}}}}}}", real.space.name);
    (Backend::Kubernetes(real.space.cluster.join("kubeconfig"), section), real)
}

conformance_tests!(on_kubelets(), ignore = "needs kubelets");
