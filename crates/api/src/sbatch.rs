//! A Slurm batch script as a job. docs/guides/moving.md says what each `#SBATCH` option becomes.

use std::collections::BTreeMap;
use std::str::FromStr;

use allot_core::job::OnPreempt;
use allot_core::refusal::quoted;
use allot_core::units::{WHOLE, listing};
use allot_core::{Refusal, Span, refuse};

use crate::job::JobFile;
use crate::value::*;
use crate::{limits, quantity};

const DIRECTIVE: &str = "#SBATCH";
/// A wrapper that runs a copy of the script, passed in a variable. As in Slurm, later edits to the file have no effect.
const STARTER: &str = include_str!("sbatch.sh");
const TEXT_VARIABLE: &str = "SBATCH_SCRIPT";
const COPY: &str = "/dev/fd/9";
/// The Slurm variables that a script gets, without their `SLURM_` prefix.
const VARIABLES: &str =
    "JOB_ID JOB_NAME SUBMIT_DIR ARRAY_JOB_ID ARRAY_TASK_ID CPUS_PER_TASK NODEID NNODES JOB_NUM_NODES";
/// The options that are read, each with its letter if it has one.
const OPTIONS: &str = "job-name:J partition:p account:A time:t nodes:N ntasks:n cpus-per-task:c gpus:G array:a \
    dependency:d chdir:D hold:H ntasks-per-node cpus-per-gpu gres gpus-per-node gpus-per-task mem mem-per-cpu \
    mem-per-gpu comment requeue no-requeue";
const SWITCHES: [&str; 3] = ["hold", "requeue", "no-requeue"];

/// An option's line number and value.
type GivenOption = (usize, String);

/// A batch script with its `#SBATCH` options parsed.
pub struct Script {
    path: String,
    text: String,
    options: BTreeMap<&'static str, GivenOption>,
    ignored: Vec<String>,
}

/// Returns the long name of a supported option, given a flag such as `--time` or `-t`.
fn long_name(flag: &str) -> Option<&'static str> {
    let mut all = OPTIONS.split_whitespace().map(|entry| entry.split_once(':').unwrap_or((entry, "")));
    all.find(|(name, letter)| match flag.strip_prefix("--") {
        Some("tasks-per-node") => *name == "ntasks-per-node",
        Some(long) => long == *name,
        None => !letter.is_empty() && flag.strip_prefix('-') == Some(letter),
    })
    .map(|(name, _)| name)
}

/// Parses `--time`. A bare number is minutes, `1:30` is minutes and seconds, and `1-12` is days and hours.
fn time_limit(text: &str) -> Result<Option<Duration>, Refusal> {
    if ["infinite", "unlimited", "-1"].contains(&&*text.to_lowercase()) {
        return Ok(None);
    }
    let parts: Vec<_> = text.split(['-', ':']).collect();
    let units = match (text.split(':').next().is_some_and(|first| first.contains('-')), parts.len()) {
        (true, 2..=4) => &["d", "h", "m", "s"][..],
        (false, 1 | 2) => &["m", "s"],
        (false, 3) => &["h", "m", "s"],
        _ => &[],
    };
    if units.is_empty() || text.matches('-').count() > 1 || parts.iter().any(|part| part.parse::<u32>().is_err()) {
        refuse!(Invalid, "{} is not a time; write minutes, H:MM:SS or D-H:MM:SS", quoted(text));
    }
    let limit: Duration = String::from_iter(parts.iter().zip(units).flat_map(|(part, unit)| [*part, unit])).parse()?;
    Ok(Some(limit).filter(|limit| limit.0 != Span::ZERO))
}

/// Parses a memory size. A bare number is mebibytes, and every unit is binary.
fn memory(text: &str) -> Result<u64, Refusal> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit = text[digits.len()..].trim_end_matches(['b', 'B', 'i']);
    quantity::bytes(&format!("{digits}{}i", if unit.is_empty() { "M" } else { unit }))
        .map_err(|_| Refusal::invalid(format!("{} is not an amount of memory; write 4000M or 64G", quoted(text))))
}

fn count(text: &str) -> Result<u64, Refusal> {
    quantity::whole(text, "a count", 1, 1 << 20)
}

/// Parses `2`, `a100:2` or `a100` into a model and a count.
fn gpus(text: &str) -> Result<(Option<String>, u64), Refusal> {
    let amount = |text| quantity::whole(text, "a number of GPUs", 0, 1 << 20);
    match text.rsplit_once(':') {
        _ if text.contains(',') => refuse!(Invalid, "a job has one kind of GPU; give one model, or none"),
        Some((model, number)) => Ok((Some(model.to_owned()), amount(number)?)),
        None if text.starts_with(char::is_alphabetic) => Ok((Some(text.to_owned()), 1)),
        None => Ok((None, amount(text)?)),
    }
}

/// Returns the jobs that must succeed and the jobs that need only end. Other kinds of dependency are refused, since
/// ignoring them would start the job too soon.
fn dependencies(text: &str) -> Result<[Option<Words>; 2], Refusal> {
    let mut lists = [Vec::new(), Vec::new()];
    for part in text.split(',') {
        match part.split_once(':').filter(|_| !part.contains('?')) {
            Some(("afterok", ids)) => lists[0].extend(ids.split(':').map(str::to_owned)),
            Some(("afterany", ids)) => lists[1].extend(ids.split(':').map(str::to_owned)),
            _ => refuse!(Invalid, "{} has no equivalent here; write afterok:ID or afterany:ID", quoted(part)),
        }
    }
    Ok(lists.map(|ids| (!ids.is_empty()).then_some(Words::Many(ids))))
}

impl Script {
    pub fn read(path: &str, text: &str) -> Result<Script, Refusal> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let text = if text.contains('\n') { text } else { text.replace('\r', "\n") };
        let mut options = BTreeMap::new();
        let mut ignored = Vec::new();
        let mut is_past_header = false;
        for (number, line) in (1..).zip(text.lines().map(str::trim)) {
            let is_command = !line.is_empty() && !line.starts_with('#');
            if is_command {
                is_past_header = true;
            }
            let Some(rest) = line.strip_prefix(DIRECTIVE).filter(|rest| rest.starts_with(char::is_whitespace)) else {
                continue;
            };
            if is_past_header {
                ignored.push(format!("line {number}, which comes after the first command"));
                continue;
            }
            let Some(words) = shlex::split(&rest.replace('\u{a0}', " ")) else {
                refuse!(Invalid, "{path}, line {number}: a quote is not closed; close it");
            };
            let mut words = words.into_iter().peekable();
            while let Some(word) = words.next() {
                let (flag, joined) = match word.split_once('=') {
                    _ if !word.starts_with('-') => {
                        refuse!(
                            Invalid,
                            "{path}, line {number}: {} is no option; write one such as --time=60",
                            quoted(&word)
                        )
                    }
                    Some((flag, value)) if word.starts_with("--") => (flag, Some(value)),
                    _ if word.starts_with("--") => (&*word, None),
                    _ => word
                        .split_at_checked(2)
                        .map_or((&*word, None), |(flag, rest)| (flag, Some(rest).filter(|rest| !rest.is_empty()))),
                };
                let name = long_name(flag);
                let value = joined.map(str::to_owned).or_else(|| words.next_if(|next| !next.starts_with('-')));
                match (name, value) {
                    (None, _) => ignored.push(quoted(flag)),
                    (Some(name), None) if !SWITCHES.contains(&name) => {
                        refuse!(Invalid, "{path}, line {number}: --{name} has no value; give it one")
                    }
                    (Some(name), value) => {
                        options.insert(name, (number, value.unwrap_or_default()));
                    }
                }
            }
        }
        Ok(Script { path: path.to_owned(), text, options, ignored })
    }

    /// Whether the header has any `#SBATCH` option. Lines after the first command do not count, since they belong to
    /// another script that this one writes.
    pub fn has_options(&self) -> bool {
        !self.options.is_empty() || self.ignored.iter().any(|what| what.starts_with('`'))
    }

    /// Returns the value of an option, such as `partition` or `account`.
    pub fn option(&self, name: &str) -> Option<&str> {
        self.options.get(name).map(|(_, value)| &**value)
    }

    /// Drops an option, and records the reason for the remarks.
    pub fn ignore(&mut self, name: &str, reason: &str) {
        if let Some((_, value)) = self.options.remove(name) {
            self.ignored.push(format!("{} ({reason})", quoted(&format!("--{name}={value}"))));
        }
    }

    fn get<T>(&self, name: &str, parse: impl Fn(&str) -> Result<T, Refusal>) -> Result<Option<T>, Refusal> {
        let placed = |line, refusal| Refusal::invalid(format!("{}, line {line}, --{name}: {refusal}", self.path));
        self.options.get(name).map(|(line, value)| parse(value).map_err(|refusal| placed(line, refusal))).transpose()
    }

    /// Fills in the job's size, with one worker for each Slurm node. Returns the CPUs of each task.
    fn fill_size(&mut self, job: &mut JobFile) -> Result<u64, Refusal> {
        let nodes = self.get("nodes", |text| Workers::from_str(text.split('-').next().unwrap_or(text)))?;
        job.workers = job.workers.take().or(nodes);
        let workers = job.workers.as_ref().map_or(1, |nodes| nodes.0.into());
        let in_all = self.get("ntasks", count)?.map(|tasks| tasks.div_ceil(workers));
        let tasks = self.get("ntasks-per-node", count)?.or(in_all).unwrap_or(1);

        let gres = self.option("gres").unwrap_or_default().to_owned();
        let (ours, others): (Vec<_>, Vec<_>) =
            gres.split_terminator(',').partition(|resource| resource.split(':').next() == Some("gpu"));
        self.ignored.extend(others.iter().map(|other| quoted(&format!("--gres={other}"))));
        let of_gres = |_: &str| ours.first().map(|gpu| gpus(gpu.strip_prefix("gpu:").unwrap_or("1"))).transpose();
        let given = [
            self.get("gres", of_gres)?.flatten(),
            self.get("gpus-per-node", gpus)?,
            self.get("gpus-per-task", gpus)?.map(|(model, each)| (model, each * tasks)),
            self.get("gpus", gpus)?.map(|(model, all)| (model, all.div_ceil(workers))),
        ];
        let (model, gpus) = given.into_iter().flatten().next().unwrap_or_default();
        let gpus = job.gpus.as_ref().map_or(gpus, |own| own.0.div_ceil(WHOLE));

        let for_gpus = self.get("cpus-per-gpu", count)?.map(|each| each.saturating_mul(gpus));
        let cpus = self.get("cpus-per-task", count)?.map(|each| each * tasks).or(for_gpus).unwrap_or(tasks).max(1);
        let cpus = job.cpus.as_ref().map_or(cpus, |own| own.0.div_ceil(WHOLE));
        if self.get("mem", memory)? == Some(0) {
            self.ignore("mem", "no memory is reserved");
        }
        let given = [("mem", 1), ("mem-per-cpu", cpus), ("mem-per-gpu", gpus)]
            .map(|(name, times)| Ok(self.get(name, memory)?.map(|each| each.saturating_mul(times))));
        let memory = given.into_iter().find_map(Result::<_, Refusal>::transpose).transpose()?;

        job.gpu_model = job.gpu_model.take().or(model.map(Words::One));
        if job.instance_type.is_none() {
            job.gpus = job.gpus.take().or((gpus > 0).then_some(Gpus(gpus.saturating_mul(WHOLE))));
            let sets_cpus = cpus > 1 || self.option("cpus-per-task").is_some();
            job.cpus = job.cpus.take().or(sets_cpus.then_some(Cpus(cpus.saturating_mul(WHOLE))));
            job.memory = job.memory.take().or(memory.filter(|&bytes| bytes > 0).map(Memory));
        }
        Ok((cpus / tasks).max(1))
    }

    /// Returns a sentence for each way in which the script will behave differently than under Slurm.
    fn remarks(&self, job: &JobFile) -> Vec<String> {
        let code = self.text.lines().filter(|line| !line.trim_start().starts_with('#'));
        let mut words: Vec<_> = code.flat_map(|line| line.split(|c: char| !c.is_alphanumeric() && c != '_')).collect();
        words.sort_unstable();
        words.dedup();
        let is_set = |name: &str| VARIABLES.split(' ').any(|known| known == name);
        let unset: Vec<_> =
            words.iter().filter(|word| word.strip_prefix("SLURM_").is_some_and(|name| !is_set(name))).collect();
        let loads_modules = self.text.lines().any(|line| line.trim_start().starts_with("module "));
        let tools = ["srun", "scontrol", "sbatch", "squeue"].into_iter().filter(|tool| words.contains(tool));
        let tools: Vec<_> = tools.chain(loads_modules.then_some("module")).collect();
        let remarks = [
            (!self.ignored.is_empty(), format!("these #SBATCH options are ignored: {}", self.ignored.join(", "))),
            (!unset.is_empty(), format!("it uses {}, which will not be set", listing(&unset, "and"))),
            (!tools.is_empty(), format!("it calls {}, which allot does not provide", listing(&tools, "and"))),
            (
                job.workers.as_ref().is_some_and(|workers| workers.0 > 1),
                "it will run on every worker, not only the first".to_owned(),
            ),
        ];
        remarks
            .into_iter()
            .filter(|(applies, _)| *applies)
            .map(|(_, remark)| format!("{}: {remark}", self.path))
            .collect()
    }

    /// Fills the job's unset keys from the script. The job's command must be the script and its arguments. Returns
    /// remarks for the user.
    pub fn fill(mut self, job: &mut JobFile, present_folder: &str) -> Result<Vec<String>, Refusal> {
        // A container needs the variable's value on one line.
        let escaped = self.text.replace('\\', r"\\").replace('\n', r"\n").replace('\r', r"\r");
        if escaped.len() + TEXT_VARIABLE.len() >= limits::ARGUMENT_BYTES {
            refuse!(Invalid, "{} is over about 128Ki long; have it call another script for the bulk", self.path);
        }
        let cpus_per_task = self.fill_size(job)?;
        let text = |name| self.option(name).map(str::to_owned);
        let name = job.name.take().or(text("job-name")).unwrap_or_else(|| job.default_name());
        let [after, after_any] = self.get("dependency", dependencies)?.unwrap_or_default();
        job.description = job.description.take().or(text("comment"));
        job.workspace = job.workspace.take().or(text("account"));
        job.queue = job.queue.take().or(text("partition"));
        job.workdir = job.workdir.take().or(text("chdir"));
        job.time_limit = job.time_limit.take().or(self.get("time", time_limit)?.flatten());
        job.array = job.array.take().or(self.get("array", str::parse)?);
        job.after = job.after.take().or(after);
        job.after_any = job.after_any.take().or(after_any);
        if text("hold").is_some() {
            job.hold = true;
        }
        let requeues = text("no-requeue").map(|_| OnPreempt::End).or(text("requeue").map(|_| OnPreempt::Requeue));
        job.on_preempt = job.on_preempt.take().or(requeues.map(OnPreemptName));

        let variables = [
            ("SLURM_JOB_NAME", Some(name.clone())),
            ("SLURM_SUBMIT_DIR", Some(present_folder.to_owned())),
            ("SLURM_CPUS_PER_TASK", text("cpus-per-task").map(|_| cpus_per_task.to_string())),
            (TEXT_VARIABLE, Some(escaped)),
        ];
        for (variable, value) in variables.into_iter().filter_map(|(variable, value)| Some((variable, value?))) {
            job.env.entry(variable.to_owned()).or_insert(value);
        }
        // Split the `#!` line as the kernel does: a program, and at most one argument.
        let first = self.text.lines().next().and_then(|line| line.strip_prefix("#!")).map(str::trim);
        let interpreter =
            first.filter(|line| !line.is_empty()).unwrap_or("/bin/sh").splitn(2, [' ', '\t']).map(str::trim);
        let arguments = Words::of(&job.command).iter().skip(1).map(String::as_str);
        let command = ["sh", "-c", STARTER, &self.path].into_iter().chain(interpreter).chain([COPY]).chain(arguments);
        job.name = Some(name);
        job.command = Some(Words::Many(command.map(str::to_owned).collect()));
        Ok(self.remarks(job))
    }
}

/// Recovers the script and its arguments from a command that [`Script::fill`] made.
pub fn as_typed(command: &[String]) -> Option<Vec<String>> {
    let ([_, _, starter, path], rest) = command.split_first_chunk()?;
    let arguments = rest.iter().skip_while(|word| *word != COPY).skip(1);
    (starter == STARTER).then(|| [path].into_iter().chain(arguments).cloned().collect())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn job(lines: &str) -> Result<(Value, String), Refusal> {
        let text = format!("#!/bin/bash\n#SBATCH {}\n", lines.replace('|', "\n#SBATCH "));
        let mut job = JobFile { command: Some(Words::Many(vec!["s.sh".into()])), ..JobFile::default() };
        let remarks = Script::read("s.sh", &text)?.fill(&mut job, "/")?;
        Ok((json!(job), remarks.join("\n")))
    }

    #[test]
    fn options_mean_what_they_do_in_slurm() {
        let gib = |count: u64| (count << 30).to_string();
        let table = [
            ("-t 90", "time_limit", json!("1h30m")),
            ("-t1:30", "time_limit", json!("1m30s")),
            ("--time 1:30:00 # an hour and a half", "time_limit", json!("1h30m")),
            ("--time=1-12", "time_limit", json!("1d12h")),
            ("--time=1-0:30", "time_limit", json!("1d30m")),
            ("--time=UNLIMITED|--hold", "time_limit", json!(null)),
            ("-t 5|-t 6", "time_limit", json!("6m")),
            ("--mem=2048", "memory", json!(gib(2))),
            ("--mem=64GB", "memory", json!(gib(64))),
            ("--mem-per-cpu=2g -c 3 -n 2", "memory", json!(gib(12))),
            ("--mem-per-gpu=8G|--gres=gpu:2", "memory", json!(gib(16))),
            ("--gres=gpu", "gpus", json!("1")),
            ("--gres=tmp:1G,gpu:a100:4", "gpu_model", json!("a100")),
            ("-N 2-4 --gpus=h100:16", "gpus", json!("8")),
            ("--ntasks-per-node=4 --gpus-per-task=1 --cpus-per-gpu=3", "cpus", json!("12")),
            ("-N2 -n8 -c2", "cpus", json!("8")),
            ("-J 'my run'", "name", json!("my run")),
            ("--array=0-8:4%2", "array", json!("0,4,8%2")),
            ("-d afterok:1:2,afterany:3", "after", json!(["1", "2"])),
            ("--no-requeue", "on_preempt", json!("end")),
        ];
        for (lines, key, expected) in table {
            assert_eq!(job(lines).unwrap().0[key], expected, "{lines}");
        }
    }

    #[test]
    fn sizes_follow_from_what_the_job_states_itself() {
        let script = Script::read("s.sh", "#SBATCH -G 8 --mem-per-gpu=1G -c 4").unwrap();
        let mut job = JobFile { workers: Some(Workers(4)), cpus: Some(Cpus(6 * WHOLE)), ..JobFile::default() };
        script.fill(&mut job, "/").unwrap();
        assert_eq!((job.gpus, job.memory), (Some(Gpus(2 * WHOLE)), Some(Memory(2 << 30))));
        assert_eq!(job.env["SLURM_CPUS_PER_TASK"], "6");
    }

    #[test]
    fn what_is_ignored_is_named_and_what_cannot_be_is_refused() {
        let remarks = job("-o %j.out --mail-type END --exclusive|--gres=tmp:1G\necho $SLURM_PROCID|-t 5").unwrap().1;
        for word in ["`-o`", "`--mail-type`", "`--exclusive`", "`--gres=tmp:1G`", "line 5", "SLURM_PROCID"] {
            assert!(remarks.contains(word), "{word} is not in: {remarks}");
        }
        let table =
            [("-H|-t 1h", "line 3, --time"), ("-d singleton", "afterok"), ("--mem", "no value"), ("-J 'a", "quote")];
        for (lines, word) in table {
            assert!(job(lines).unwrap_err().message.contains(word), "{lines}");
        }
        assert!(Script::read("s.sh", "cat <<END\n#SBATCH -t 5\nEND").is_ok_and(|script| !script.has_options()));
    }
}
