//! The part of a job file that the scheduler needs.

use allot_core::job::{Condition, Dependency, OnPreempt, Silence, Warning};
use allot_core::job::{PlacementHints, Sync};
use allot_core::layout::{Defaults, InstanceType};
use allot_core::scheduler::Request;
use allot_core::{JobId, Refusal, Span};

use super::{JobFile, models};
use crate::limits;
use crate::value::{Duration, Words};

const DEFAULT_SYNC_EVERY: Span = Span::secs(1);

fn span(duration: &Option<Duration>) -> Option<Span> {
    duration.as_ref().map(|duration| duration.0)
}

impl JobFile {
    /// Validates the file and builds the scheduler's request. `find` resolves each name in `after` and `after_any` to a
    /// job.
    pub fn request(&self, user: &str, find: impl Fn(&str) -> Result<JobId, Refusal>) -> Result<Request, Refusal> {
        self.check()?;
        let JobFile {
            name,
            workspace,
            allocation,
            queue,
            priority,
            workers,
            gpus,
            gpu_model,
            cpus,
            memory,
            resources,
            instance_type,
            node_selector,
            nodes,
            scheduler,
            master,
            time_limit,
            warn_before,
            max_requeues,
            max_wait,
            max_silence,
            max_idle,
            on_silence,
            stop_signal,
            grace,
            on_preempt,
            borrow,
            retries,
            restart,
            after,
            after_any,
            after_failure,
            after_each,
            singleton,
            begin,
            batch,
            exclude_nodes,
            spread,
            array,
            hold,
            image,
            inputs,
            expected_duration,
            image_size,
            sync_size,
            sync_every,
            within,
            patience,
            description: _,
            command: _,
            params: _,
            grid: _,
            notify: _,
            on_time_limit: _,
            signal_to: _,
            env: _,
            inherited_env: _,
            inherited_umask: _,
            inherited_ulimits: _,
            inherited_workdir: _,
            workdir: _,
            pty: _,
            snapshot: _,
            snapshot_id: _,
            git: _,
            output: _,
            separate_stderr: _,
            stdin: _,
            detach_timeout: _,
            terminal_size: _,
        } = self;
        let mut dependencies = Vec::new();
        for (names, condition) in
            [(after, Condition::Succeeds), (after_any, Condition::Ends), (after_failure, Condition::Fails)]
        {
            for name in Words::of(names) {
                dependencies.push(Dependency { on: find(name)?, condition });
            }
        }
        let means_exit = stop_signal.as_ref().map(|name| name.0).unwrap_or_default().means_exit();
        let max_requeues = max_requeues.as_ref().map_or(limits::DEFAULT_MAX_REQUEUES, |most| most.0);
        let sync_every = span(sync_every).unwrap_or(DEFAULT_SYNC_EVERY);
        Ok(Request {
            name: name.clone().unwrap_or_else(|| self.default_name()),
            user: user.to_owned(),
            workspace: workspace.clone(),
            destination: Defaults { allocation: allocation.clone(), queue: queue.clone() },
            priority: priority.as_ref().map(|priority| priority.0),
            workers: workers.as_ref().map(|workers| workers.0),
            instance_type: instance_type.clone(),
            size: InstanceType {
                gpu: gpus.as_ref().map(|gpus| gpus.0),
                cpu: cpus.as_ref().map(|cpus| cpus.0),
                memory: memory.as_ref().map(|memory| memory.0),
                models: models(gpu_model),
            },
            counters: resources.iter().map(|(name, amount)| (name.clone(), amount.0)).collect(),
            selector: node_selector.clone(),
            nodes: Words::of(nodes).iter().map(|name| name.trim().to_owned()).collect(),
            scheduler: scheduler.as_deref().map(|name| name.trim().into()),
            is_master: *master,
            within: within.as_ref().map(|level| level.0),
            work: PlacementHints {
                expected: span(expected_duration),
                inputs: inputs.iter().map(|input| (input.at.clone(), input.size.0)).collect(),
                image: image_size.as_ref().map(|size| (image.clone().unwrap_or_else(|| size.to_string()), size.0)),
                sync: sync_size.as_ref().map(|size| Sync { bytes: size.0, every: sync_every }),
                patience: span(patience),
            },
            time_limit: span(time_limit),
            warning: span(warn_before).map(|before| Warning { before, means_exit }),
            max_requeues: self.requeues_at_limit().then_some(max_requeues),
            max_wait: span(max_wait),
            silence: span(max_silence)
                .map(|limit| Silence { limit, then: on_silence.as_ref().map_or(OnPreempt::End, |choice| choice.0) }),
            max_idle: span(max_idle),
            grace: span(grace),
            on_preempt: on_preempt.as_ref().map(|choice| choice.0),
            borrow: *borrow,
            retries: retries.as_ref().map_or(0, |retries| retries.0),
            restart_always: restart.as_ref().is_some_and(|restart| restart.0),
            after: dependencies,
            after_each: Words::of(after_each).iter().map(|name| find(name)).collect::<Result<_, _>>()?,
            singleton: *singleton,
            begin: begin.as_ref().map(|moment| moment.0),
            numbers_members: batch.is_some(),
            excluded: Words::of(exclude_nodes).iter().map(|name| name.trim().to_owned()).collect(),
            spread: *spread,
            array: array.as_ref().map(|array| array.0.clone()),
            held: *hold,
            ..Request::default()
        })
    }
}
