//! Making a copy of a job that is the same job, and that keeps its place after others.

use std::collections::{BTreeMap, BTreeSet};

use allot_api::job::JobFile;
use allot_api::status::Resubmission;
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

pub struct Copy {
    pub job: NewJob,
    /// How it differs from the original.
    pub warnings: Vec<String>,
}

impl Jobs {
    /// The inherited environment for another run of a job: the caller's own, or else the job's, which is erased when
    /// that ends. With neither, the copy would run under another Python.
    pub async fn environment_for_copy(
        &self,
        of: JobId,
        callers: Option<Variables>,
        remedy: &str,
    ) -> Result<Option<Variables>, Failure> {
        if callers.is_some() {
            return Ok(callers);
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

    /// What a copy of `old` waits for in place of `parent`: for each of its members, the newest run that has not failed.
    async fn successors(&self, old: &Job, parent: JobId, must_succeed: bool) -> Result<Vec<JobId>, Failure> {
        let mut unmatched = BTreeSet::from_iter(self.members(parent, &[]).await?.into_iter().map(JobId::array_index));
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
                Vec::from_iter(members.into_iter().filter(|member| unmatched.remove(&member.array_index())))
            };
            let live = take(self.members(run, &LIVE).await?);
            let succeeded = take(self.members(run, &[State::Succeeded]).await?);
            match (live.len() + succeeded.len()) as u64 == self.engine.reader.states(run).await?.values().sum::<u64>() {
                true => successors.push(run),
                false => successors.extend(live),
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

    async fn follow(&self, old: &Job, parents: &Option<Words>, must_succeed: bool) -> Result<Option<Words>, Failure> {
        let mut successors = Vec::new();
        for parent in Words::of(parents) {
            let found = self.successors(old, parent.parse()?, must_succeed).await?;
            successors.extend(found.iter().map(JobId::to_string));
        }
        Ok((!successors.is_empty()).then_some(Words::Many(successors)))
    }

    pub async fn copy(&self, caller: &Caller, id: JobId, options: Resubmission) -> Result<Copy, Failure> {
        let old = self.job_for(caller, id).await?.job;
        caller.must(Right::SeeJob(&old.spec))?;
        if old.is_outside() {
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
        let mut file = JobFile {
            workspace: Some(old.spec.workspace.clone()),
            env: environment.stated,
            inherited_env: match caller.master() {
                // A child gets its application master's.
                Some(_) => options.inherited_env,
                None => self.environment_for_copy(id, options.inherited_env, &format!("allot resubmit {id}")).await?,
            },
            after: self.follow(&old, &file.after, true).await?,
            after_any: self.follow(&old, &file.after_any, false).await?,
            hold: false,
            ..file
        };
        if let Some(Array(array)) = &mut file.array {
            let states = if options.all || id == old.id { &[][..] } else { &UNSUCCESSFUL };
            array.indices = self.members(id, states).await?.into_iter().filter_map(JobId::array_index).collect();
            if array.indices.is_empty() {
                refuse!(
                    Conflict,
                    "no member of array {id} has ended without succeeding; pass --all to repeat them all"
                );
            }
        }
        let source = Source::Copy { of: old.spec.copy_of.unwrap_or(id.root()), translation: details.translation };
        let job = self.engine.prepare(caller, file, source).await?;
        let (used, found) = (&details.required_paths, &job.details.required_paths);
        let moved = used.iter().find(|path| !found.contains(path)).zip(found.iter().find(|path| !used.contains(path)));
        let warning = moved.map(|(was, is)| format!("job {id} ran {was}, and in this environment its copy runs {is}"));
        Ok(Copy { job, warnings: warning.into_iter().collect() })
    }
}
