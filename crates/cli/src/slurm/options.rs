//! The options that `sbatch`, `srun` and `salloc` share, and where each was given.

use std::collections::BTreeMap;

use allot_api::job::BatchSignal;
use allot_core::refusal::quoted;
use anyhow::{Context, Result, anyhow, bail, ensure};

use super::getopt::{self, Given, Misuse, Table};
use super::{Exit, values};

/// The options that allot honours.
const COMMON: &str = "account/A= begin/b= chdir/D= comment= constraint/C= cpus-per-gpu= cpus-per-task/c= \
    dependency/d= distribution/m= exclude/x= exclusive? gpu-bind= gpus/G= gpus-per-node= gpus-per-task= gres= help/h hold/H \
    job-name/J= mail-type= mail-user= mem= mem-per-cpu= mem-per-gpu= mincpus= nodefile/F= nodelist/w= nodes/N= \
    ntasks/n= ntasks-per-gpu= ntasks-per-tres>ntasks-per-gpu= ntasks-per-node= tasks-per-node>ntasks-per-node= \
    overcommit/O partition/p= qos/q= quiet/Q signal= time/t= usage version/V";
const FILES: &str = "error/e= export= input/i= open-mode= output/o= test-only";
/// These tune how fast a job runs or how it is accounted for, or ask for what allot does anyway.
const HARMLESS: &str = "acctg-freq= cluster>clusters= clusters/M= contiguous cpu-freq= delay-boot= gpu-freq= \
    gres-flags= hint= mcs-label= mem-bind= no-kill/k? ntasks-per-core= oversubscribe/s power= prefer= profile= \
    spread-job switches= threads-per-core= time-min= use-min-nodes verbose/v wckey=";
const HARMLESS_IN_SBATCH: &str = "get-user-env? ignore-pbs kill-on-invalid-dep= propagate? wait-all-nodes=";
const HARMLESS_IN_SRUN: &str = "accel-bind= cpu-bind= cpu_bind>cpu-bind= disable-status/X exact interactive msg-timeout= \
    preserve-env/E propagate? quit-on-interrupt resv-ports? slurmd-debug= threads/T= whole";
const HARMLESS_IN_SALLOC: &str = "bell get-user-env? kill-command/K? no-bell wait-all-nodes=";
/// These only choose among nodes or among waiting jobs, so a job gives the same result without them.
pub const NOTICED: &str = "cores-per-socket= extra-node-info/B= nice? priority= sockets-per-node= tmp=";
/// Ignoring one of these would change the result.
const REFUSED: &str = "bb= bbf= cluster-constraint= container= context= core-spec/S= deadline= gid= gpus-per-socket= \
    licenses/L= network= ntasks-per-socket= reboot reservation= thread-spec= uid=";
const REFUSED_IN_SBATCH: &str = "batch= export-file=";
const REFUSED_IN_SRUN: &str = "bcast? bcast-exclude= compress? epilog= het-group= multi-prog no-allocate/Z pack-group= \
    prolog= send-libs? task-epilog= task-prolog= x11?";

const ONLY_SBATCH: &str = "array/a= no-requeue parsable requeue wait/W wrap=";
const ONLY_SRUN: &str =
    "immediate/I? jobid= kill-on-bad-exit/K? label/l mpi= overlap? pty relative/r= unbuffered/u wait/W=";
const ONLY_SALLOC: &str = "immediate/I? no-shell";

pub const SBATCH: Table =
    &[COMMON, FILES, ONLY_SBATCH, HARMLESS, HARMLESS_IN_SBATCH, NOTICED, REFUSED, REFUSED_IN_SBATCH];
pub const SRUN: Table = &[COMMON, FILES, ONLY_SRUN, HARMLESS, HARMLESS_IN_SRUN, NOTICED, REFUSED, REFUSED_IN_SRUN];
pub const SALLOC: Table = &[COMMON, ONLY_SALLOC, HARMLESS, HARMLESS_IN_SALLOC, NOTICED, REFUSED, "x11?"];

pub const MEMORY: [&str; 3] = ["mem", "mem-per-cpu", "mem-per-gpu"];
/// Slurm exits with this for an option that it cannot read, and with 1 for a bad count or a job that it refuses.
pub const MISUSE: u8 = 255;

/// Lists the options of a command that have an effect.
pub fn help(table: Table) -> String {
    let honoured = [COMMON, FILES, ONLY_SBATCH, ONLY_SRUN, ONLY_SALLOC];
    getopt::help(&table.iter().copied().filter(|part| honoured.contains(part)).collect::<Vec<_>>())
}

pub fn misuse(Misuse { message, .. }: Misuse) -> anyhow::Error {
    Exit(MISUSE, message).into()
}

/// Parses `2` or `2-4` into the fewest nodes and the most.
pub fn node_range(text: &str) -> Result<(u32, u32)> {
    let (least, most) = text.split_once('-').unwrap_or((text, text));
    let range = (values::count(least)?, values::count(most)?);
    ensure!(range.0 <= range.1, "{} counts down; write the lower number first", quoted(text));
    Ok(range)
}

/// Parses `[B:]SIGNAL[@SECONDS]`.
pub fn signal(text: &str) -> Result<BatchSignal> {
    let (flags, rest) = text.split_once(':').unwrap_or(("", text));
    let (name, before) = rest.split_once('@').unwrap_or((rest, "60"));
    let before = before.parse::<u16>().ok().filter(|_| flags.chars().all(|flag| "BbRr".contains(flag)));
    let before = before.with_context(|| format!("{} is not usable; write USR1@90 or B:USR1@90", quoted(text)))?;
    Ok(BatchSignal { number: values::signal(name)?, before: before.into(), to_script: flags.contains(['B', 'b']) })
}

/// Returns whether `--open-mode` appends.
pub fn appends(text: &str) -> Result<bool> {
    match text.chars().next() {
        Some('a' | 'A') => Ok(true),
        Some('t' | 'T') => Ok(false),
        _ => bail!("{} is no mode; write append or truncate", quoted(text)),
    }
}

/// Returns the words of a job's `notify` for `--mail-type`.
pub fn occasions(text: &str) -> Result<Vec<&'static str>> {
    let mut occasions = Vec::new();
    for word in text.to_uppercase().split(',') {
        occasions.extend_from_slice(match word {
            "ALL" => &["start", "evict", "end"],
            "BEGIN" => &["start"],
            "END" => &["end"],
            "FAIL" | "TIME_LIMIT" | "INVALID_DEPEND" => &["fail"],
            "REQUEUE" => &["evict"],
            "NONE" | "STAGE_OUT" | "ARRAY_TASKS" | "TIME_LIMIT_90" | "TIME_LIMIT_80" | "TIME_LIMIT_50" => &[],
            _ => bail!("{} is no type of mail; write BEGIN, END, FAIL, REQUEUE or ALL", quoted(word)),
        });
    }
    Ok(occasions)
}

/// Returns whether `--distribution` deals tasks out to the nodes in turn. What follows a colon is about sockets.
pub fn is_cyclic(text: &str) -> Result<bool> {
    match &*text.split([':', ',']).next().unwrap_or_default().to_lowercase() {
        "cyclic" => Ok(true),
        "block" | "*" | "pack" | "nopack" => Ok(false),
        _ => bail!("allot lays tasks out only by block or cyclic; write one of those"),
    }
}

/// Checks a value as soon as it is read, as Slurm does even for one that is overridden.
fn check(name: &str, value: &str) -> Result<(), (u8, anyhow::Error)> {
    let checked = match name {
        "ntasks" | "ntasks-per-node" | "ntasks-per-gpu" | "cpus-per-task" | "cpus-per-gpu" | "mincpus" => {
            return values::count(value).map(drop).map_err(|error| (1, error));
        }
        _ if getopt::has(&[REFUSED, REFUSED_IN_SBATCH, REFUSED_IN_SRUN], name) => {
            return Err((
                1,
                anyhow!("allot cannot honour this, and the job would not do the same without it; remove it"),
            ));
        }
        "mpi" if value != "none" => {
            return Err((1, anyhow!("allot's srun serves no PMI; remove this, and start an MPI program with mpirun")));
        }
        "exclusive" if !["", "exclusive", "user", "mcs", "topo"].contains(&value) => {
            Err(anyhow!("{} is not usable; leave the value out", quoted(value)))
        }
        "nodes" => node_range(value).map(drop),
        "time" => values::time_limit(value).map(drop),
        "mem" | "mem-per-cpu" | "mem-per-gpu" => values::memory(value).map(drop),
        "begin" => values::moment(value, true).map(drop),
        "signal" => signal(value).map(drop),
        "open-mode" => appends(value).map(drop),
        "mail-type" => occasions(value).map(drop),
        "distribution" => is_cyclic(value).map(drop),
        _ => Ok(()),
    };
    checked.map_err(|error| (MISUSE, error))
}

/// Each option's last value, with words that say where it was given.
#[derive(Clone, Default)]
pub struct Options(BTreeMap<&'static str, (String, String)>);

impl Options {
    /// Adds options that override those so far. `place` names the source of the word at a position.
    pub fn add(&mut self, options: Vec<Given>, place: impl Fn(usize) -> String) -> Result<()> {
        let mut memory = None;
        for Given { name, mut value, at } in options {
            let place = format!("{}--{name}", place(at));
            check(name, &value).map_err(|(code, error)| Exit(code, format!("{place}: {error}")))?;
            if MEMORY.contains(&name) {
                let earlier = memory.replace(name).unwrap_or(name);
                ensure!(earlier == name, "{place}: it cannot go with --{earlier}; give one of them");
                self.0.retain(|other, _| !MEMORY.contains(other));
            } else if name == "requeue" {
                self.0.remove("no-requeue");
            } else if let Some(earlier) = self.get(name).filter(|_| name == "mail-type") {
                value = format!("{earlier},{value}");
            }
            self.0.insert(name, (value, place));
        }
        Ok(())
    }

    /// Adds the options that variables give. Each entry is `VARIABLE:option`.
    pub fn add_variables(&mut self, entries: &'static str) -> Result<()> {
        for (variable, name) in entries.split_whitespace().filter_map(|entry| entry.split_once(':')) {
            if let Ok(value) = std::env::var(variable) {
                self.add(vec![Given { name, value, at: 0 }], |_| format!("{variable}, as "))?;
            }
        }
        Ok(())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|(value, _)| &**value)
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.get(name).filter(|value| !value.is_empty()).map(str::to_owned)
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.0.keys().copied()
    }

    /// Parses an option's value. An error says where it was given.
    pub fn parse<T>(&self, name: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
        self.0.get(name).map(|(value, place)| parse(value).with_context(|| place.clone())).transpose()
    }

    pub fn count(&self, name: &str) -> Option<u32> {
        self.get(name)?.parse().ok()
    }

    /// Returns the names that `--nodelist`, `--nodefile` or `--exclude` gives. A value with a slash names a file.
    pub fn hosts(&self, name: &str) -> Result<Vec<String>> {
        let hosts = self.parse(name, |value| match name == "nodefile" || value.contains('/') {
            true => super::hostlist::expand(&allot_api::parse::read_text(value.as_ref())?),
            false => super::hostlist::expand(value),
        });
        let mut seen = std::collections::BTreeSet::new();
        Ok(hosts?.into_iter().flatten().filter(|host| seen.insert(host.clone())).collect())
    }

    /// Returns what `--gres` asks for, as each resource's name and the rest of its entry.
    pub fn gres(&self) -> impl Iterator<Item = (&str, &str)> {
        let entries = self.get("gres").filter(|value| !value.eq_ignore_ascii_case("none")).unwrap_or_default();
        let entries = entries.split_terminator(',').map(|entry| entry.strip_prefix("gres:").unwrap_or(entry));
        entries.map(|entry| entry.split_once(':').unwrap_or((entry, "1")))
    }

    /// Returns the model and the number of GPUs for each node.
    pub fn gpus_per_node(&self) -> Result<Option<(Option<String>, u32)>> {
        let of_gres =
            |_: &str| self.gres().filter(|(name, _)| *name == "gpu").last().map(|it| values::gpus(it.1)).transpose();
        Ok(self.parse("gres", of_gres)?.flatten().or(self.parse("gpus-per-node", values::gpus)?))
    }
}
