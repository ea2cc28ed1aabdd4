//! Resubmitting a job: the copy has the same request, and waits for the current runs of the same dependencies.

use std::collections::{BTreeMap, BTreeSet};

use allot_api::control::Resubmission;
use allot_api::job::JobFile;
use allot_api::value::{Array, Words};
use allot_core::job::{Job, Kind, State};
use allot_core::{JobId, Refusal, refuse};
use allot_store::Filter;

use super::Jobs;
use crate::access::{Caller, Right};
use crate::engine::{Failure, NewJob, Source};

type Variables = BTreeMap<String, String>;

const UNSUCCESSFUL: [State; 5] = [State::Failed, State::Cancelled, State::Preempted, State::TimedOut, State::Expired];
const LIVE: [State; 4] = [State::Pending, State::Starting, State::Running, State::Stopping];

/// A copy of a job that is ready to submit.
pub struct Copy {
    pub job: NewJob,
    /// How the copy differs from the original.
    pub warnings: Vec<String>,
}

impl Jobs {
    /// Returns the inherited environment for another run of a job: the caller's own, or else the job's, which is erased
    /// when the job ends. If the job needs one and there is neither, it fails, since the copy could run under another
    /// Python.
    pub async fn environment_for_copy(
        &self,
        of: JobId,
        caller_env: Option<Variables>,
        remedy: &str,
    ) -> Result<Option<Variables>, Failure> {
        if caller_env.is_some() {
            return Ok(caller_env);
        }
        let (request, environment) = self.engine.reader.submission(of.root()).await?;
        if environment.inherited.is_none() && request.details()?.inherits_env {
            refuse!(
                Conflict,
                "job {of} ran with the environment of its submitter's shell, which was erased when it ended; run \
                 `{remedy}` from such a shell"
            );
        }
        Ok(environment.inherited)
    }

    async fn members(&self, id: JobId, states: &[State]) -> Result<Vec<JobId>, Failure> {
        Ok(self.engine.reader.ids(&Filter { id: Some(id), states: states.into(), ..Filter::default() }).await?)
    }

    /// Returns the jobs that a copy of `old` waits for in place of `parent`: for each member of `parent`, the newest
    /// run that has not failed.
    async fn successors(&self, old: &Job, parent: JobId, must_succeed: bool) -> Result<Vec<JobId>, Failure> {
        let mut unmatched: BTreeSet<_> = self.members(parent, &[]).await?.into_iter().map(JobId::array_index).collect();
        if unmatched.is_empty() && must_succeed && old.attempts.is_empty() {
            let id = old.id;
            refuse!(Conflict, "job {id} waited for job {parent}, whose record has expired; submit it afresh");
        } else if unmatched.is_empty() {
            return Ok(Vec::new());
        }
        let original = self.job(parent).await?.job.spec.copy_of.unwrap_or(parent.root());
        let copies = self.engine.reader.copies(original).await?.into_iter().filter(|&copy| copy > parent.root());
        let mut successors = Vec::new();
        for run in copies.chain([parent.root()]) {
            let mut take = |members: Vec<JobId>| {
                members.into_iter().filter(|member| unmatched.remove(&member.array_index())).collect::<Vec<_>>()
            };
            let live = take(self.members(run, &LIVE).await?);
            let succeeded = take(self.members(run, &[State::Succeeded]).await?);
            let matched = (live.len() + succeeded.len()) as u64;
            if matched == self.engine.reader.states(run).await?.values().sum::<u64>() {
                successors.push(run);
            } else {
                successors.extend(live);
            }
        }
        if must_succeed && !unmatched.is_empty() {
            refuse!(
                Conflict,
                "job {} runs after job {parent}, which did not succeed; `allot resubmit {parent}` first",
                old.id
            );
        }
        Ok(successors)
    }

    /// Replaces each dependency in `parents` with its successors.
    async fn remap_dependencies(
        &self,
        old: &Job,
        parents: &Option<Words>,
        must_succeed: bool,
    ) -> Result<Option<Words>, Failure> {
        let mut successors = Vec::new();
        for parent in Words::of(parents) {
            let found = self.successors(old, parent.parse()?, must_succeed).await?;
            successors.extend(found.iter().map(JobId::to_string));
        }
        Ok((!successors.is_empty()).then_some(Words::Many(successors)))
    }

    /// Prepares a copy of a job without submitting it.
    pub async fn copy(&self, caller: &Caller, id: JobId, options: Resubmission) -> Result<Copy, Failure> {
        let old = self.job_for(caller, id).await?.job;
        caller.must(Right::SeeJob(&old.spec))?;
        if old.is_external() {
            refuse!(
                Conflict,
                "job {id} was made of pods that are not allot's own; have their controller make new ones"
            );
        }
        caller.must(Right::ActAsJob(&old.spec))?;
        if old.spec.kind == Kind::Notebook {
            refuse!(Conflict, "job {id} was a run of a notebook; use `allot notebook resume`");
        }
        let (request, environment) = self.engine.reader.submission(id).await?;
        let details = request.details()?;
        let file = request
            .file()
            .map_err(|error| Refusal::invalid(format!("job {id} cannot be copied, since {error}; submit it afresh")))?;
        if file.pty {
            refuse!(Conflict, "job {id} had a terminal, which a copy would lack; use `allot run --pty` again");
        }
        if file.stdin {
            refuse!(
                Conflict,
                "job {id} read its submitter's input, which a copy would lack; use `allot run --stdin` again"
            );
        }
        let mut changes = options.changes.unwrap_or_default();
        changes.inherited_env = None;
        if changes.pty || changes.stdin {
            refuse!(Invalid, "a copy cannot have a terminal or an input; use `allot run`");
        }
        file.batch.iter().try_for_each(|batch| batch.check_resize(&changes))?;
        let has_new_members = changes.array.is_some() || !changes.sweep().is_empty();
        // Dependencies that are being replaced need no successors.
        let after = file.after.clone().filter(|_| changes.after.is_none());
        if file.after_each.is_some() && changes.after_each.is_none() {
            refuse!(
                Conflict,
                "job {id} waited for another array member by member; name that with --after-each, or give ''"
            );
        }
        let after_any = file.after_any.clone().filter(|_| changes.after_any.is_none());
        let mut file = JobFile {
            workspace: Some(old.spec.workspace.clone()),
            env: environment.stated,
            inherited_env: match caller.master() {
                // A child job inherits the environment of its application master.
                Some(_) => options.inherited_env,
                // It was submitted with an `--export` that takes nothing.
                None if file.batch.is_some() && !details.inherits_env => None,
                None => self.environment_for_copy(id, options.inherited_env, &format!("allot resubmit {id}")).await?,
            },
            after: self.remap_dependencies(&old, &after, true).await?,
            after_any: self.remap_dependencies(&old, &after_any, false).await?,
            // A copy is asked for once the failure is known.
            after_failure: None,
            after_each: None,
            hold: false,
            // Without its snapshot a copy runs whatever is in the folder by then.
            git: file.git.filter(|_| details.snapshot.is_some() && changes.snapshot.is_none()),
            ..file
        };
        if let Some(Array(array)) = file.array.as_mut().filter(|_| !has_new_members) {
            let states = if options.all || id == old.id { &[][..] } else { &UNSUCCESSFUL };
            array.indices = self.members(id, states).await?.into_iter().filter_map(JobId::array_index).collect();
            if array.indices.is_empty() {
                refuse!(
                    Conflict,
                    "no member of array {id} has ended without succeeding; pass --all to repeat them all"
                );
            }
        }
        if let Some(batch) = &mut file.batch {
            // Members often find their share of the data by the size of their array.
            let has_room = |&[lowest, highest, ..]: &[u32; 4]| {
                changes.array.iter().flat_map(|array| &array.0.indices).all(|index| (lowest..=highest).contains(index))
            };
            batch.array = details.array_shape().filter(|shape| has_room(shape) && changes.sweep().is_empty());
        }
        let source = Source::Copy { of: old.spec.copy_of.unwrap_or(id.root()), translation: details.translation };
        let job = self.engine.prepare(caller, file.changed(changes), source).await?;
        let used = &details.required_paths;
        let found = &job.details.required_paths;
        let moved = used.iter().find(|path| !found.contains(path)).zip(found.iter().find(|path| !used.contains(path)));
        let warning = moved.map(|(was, is)| format!("job {id} ran {was}, and in this environment its copy runs {is}"));
        Ok(Copy { job, warnings: warning.into_iter().collect() })
    }
}
