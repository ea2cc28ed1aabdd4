//! Events and conditions on pods, for `kubectl describe`. They give way to the requests that start and stop work.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use serde_json::json;
use tokio::sync::mpsc;

use crate::client::retry;
use crate::executor::KubeState;
use crate::facts::{Key, Pod};
use crate::{SCHEDULER, lock};

/// The capacity of the queue of notices. New notices are dropped while it is full.
pub const QUEUE_CAPACITY: usize = 20_000;
const CONCURRENCY: usize = 4;
const LONGEST_MESSAGE: usize = 1000;

pub enum EventReason {
    Scheduled,
    /// The pod waits. `lacks_room` says that more nodes would help, which makes a cluster autoscaler add some.
    Waiting {
        lacks_room: bool,
    },
    Preempted,
}

/// An event that waits to be written for a pod.
pub struct Notice {
    key: Key,
    uid: String,
    reason: EventReason,
    message: String,
    at: jiff::Timestamp,
}

impl KubeState {
    /// Queues an event for a pod.
    pub fn post_event(&self, pod: &Pod, reason: EventReason, message: &str) {
        let message = message.chars().take(LONGEST_MESSAGE).collect();
        _ = self.notices.try_send(Notice {
            key: pod.key.clone(),
            uid: pod.uid.clone(),
            reason,
            message,
            at: jiff::Timestamp::now(),
        });
    }

    async fn post(&self, Notice { key, uid, reason, message, at }: Notice) {
        while self.client.is_busy() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        let at = k8s_openapi::apimachinery::pkg::apis::meta::v1::Time(at);
        let (kind, reason) = match reason {
            EventReason::Scheduled => ("Normal", "Scheduled"),
            EventReason::Preempted => ("Normal", "Preempted"),
            EventReason::Waiting { lacks_room } => {
                let Some(pod) = lock(&self.cache).pod(&key, &uid).filter(|pod| pod.awaits_a_node()).cloned() else {
                    return;
                };
                let reason = if lacks_room { "Unschedulable" } else { "Waiting" };
                let condition = json!({"type": "PodScheduled", "status": "False", "reason": reason, "message": message, "lastTransitionTime": at});
                // The version keeps this from undoing a binding that we have not seen yet.
                if self.settings().workspaces.contains_key(&key.namespace) {
                    _ = self.client.set_condition(&key, json!({"resourceVersion": pod.version}), condition).await;
                }
                ("Warning", "FailedScheduling")
            }
        };
        let event = json!({
            "metadata": {"generateName": format!("{}-", key.name.chars().take(200).collect::<String>())},
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", "namespace": key.namespace, "name": key.name, "uid": uid},
            "type": kind, "reason": reason, "message": message, "source": {"component": SCHEDULER},
            "firstTimestamp": at, "lastTimestamp": at, "count": 1,
        });
        // The same news is not posted again for minutes, so a lost event would leave the pod with no explanation.
        if let Err(error) = retry(|| self.client.create("events", &key.namespace, &event, false)).await {
            tracing::debug!("an event for pod {key} was not written: {error}");
        }
    }
}

pub async fn keep_posting(shared: Arc<KubeState>, mut notices: mpsc::Receiver<Notice>) {
    let notices = futures_util::stream::poll_fn(|context| notices.poll_recv(context));
    notices.for_each_concurrent(CONCURRENCY, |notice| shared.post(notice)).await;
}
