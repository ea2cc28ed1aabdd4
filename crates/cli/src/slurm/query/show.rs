//! The records that `scontrol show` prints. Each is a list of lines.

use crate::slurm::site::Partition;
use allot_api::limits;
use allot_api::node::NodeStatus;
use jiff::Timestamp;

use super::job::Job;
use super::sinfo;
use super::squeue::MIN_JOB_AGE;
use crate::slurm::values::{show_memory, show_moment, show_time};
use crate::slurm::{VERSION, hostlist, site};

pub fn job(job: &Job) -> Vec<String> {
    let status = &job.status;
    let facts = &status.facts;
    let options = job.options();
    let moment = |at: Option<Timestamp>| at.map_or("Unknown".to_owned(), show_moment);
    let or_null = |text: Option<&str>| text.unwrap_or("(null)").to_owned();
    let array = if job.indices.is_empty() {
        String::new()
    } else {
        format!(" ArrayJobId={} ArrayTaskId={}", job.id.serial(), job.index_text())
    };
    let throttle =
        status.batch.as_ref().and_then(|batch| batch.array_limit).map(|limit| format!(" ArrayTaskThrottle={limit}"));
    let memory = match options.mem_per_cpu {
        Some(each) => format!("MinMemoryCPU={}", show_memory(each)),
        None => format!("MinMemoryNode={}", show_memory(facts.size.memory >> 20)),
    };
    let dependency = options.dependency.as_deref().filter(|_| job.reason() == "Dependency");
    let requeue = u8::from(status.batch.as_ref().is_none_or(|batch| batch.requeue));
    let folder = std::path::Path::new(&options.submit_dir);
    let command = status.command.iter().enumerate().map(|(at, word)| match at {
        0 if options.default_output => folder.join(word).to_string_lossy().into_owned(),
        _ => word.clone(),
    });
    let [input, output, errors] = job.files();
    let mut lines = vec![
        format!("JobId={}{array}{} JobName={}", job.number(), throttle.unwrap_or_default(), facts.name),
        format!("UserId={}({})", job.user, job.uid.map(|uid| uid.to_string()).unwrap_or_default()),
        format!("Priority={} Nice=0 Account={} QOS=normal", job.priority(), facts.workspace),
        format!("JobState={} Reason={} Dependency={}", job.state(), job.reason(), or_null(dependency)),
        format!(
            "Requeue={requeue} Restarts={} BatchFlag={} ExitCode={}",
            job.restarts(),
            u8::from(options.default_output),
            job.exit_code()
        ),
        format!(
            "RunTime={} TimeLimit={}",
            show_time(job.elapsed()),
            job.limit().map_or("UNLIMITED".to_owned(), show_time)
        ),
        format!("SubmitTime={}", show_moment(status.submitted_at)),
        format!("StartTime={} EndTime={}", moment(job.start().or(status.start.estimated_start)), moment(job.end())),
        format!("Partition={}", job.partition()),
        format!("NodeList={}", job.node_list()),
    ];
    lines.extend(job.nodes().first().map(|first| format!("BatchHost={first}")));
    let (tasks, cpus_per_task) = (options.tasks.unwrap_or(facts.workers), options.cpus_per_task.unwrap_or(1));
    lines.extend([
        format!("NumNodes={} NumCPUs={} NumTasks={tasks} CPUs/Task={cpus_per_task}", facts.workers, job.cpus()),
        format!("TRES={}", job.tres(facts.workers)),
        format!("NtasksPerN:B:S:C={}:0:*:*", options.tasks_per_node.unwrap_or(0)),
        format!("MinCPUsNode={} {memory}", job.cpus_per_node()),
        format!("Features={}", or_null(options.constraint.as_deref())),
        format!("Command={}", command.collect::<Vec<_>>().join(" ")),
        format!("WorkDir={}", or_null(status.workdir.as_deref())),
    ]);
    lines.extend(status.description.as_ref().map(|comment| format!("Comment={comment}")));
    lines.extend([format!("StdErr={errors}"), format!("StdIn={input}"), format!("StdOut={output}")]);
    lines.extend(job.gres().map(|gres| format!("TresPerNode={gres}")));
    lines
}

pub fn partition(queue: &Partition, is_default: bool, nodes: &[NodeStatus]) -> Vec<String> {
    let own: Vec<_> = nodes.iter().filter_map(|node| Some((&node.name, site::share(node, queue)?))).collect();
    let (cpus, gpus, memory) = own
        .iter()
        .fold((0, 0, 0), |sum, (_, it)| (sum.0 + it.cpus as u64, sum.1 + it.gpus as u64, sum.2 + (it.memory >> 20)));
    let time = |seconds: Option<f64>, otherwise: &str| seconds.map_or(otherwise.to_owned(), |it| show_time(it as u64));
    let count = own.len();
    vec![
        format!("PartitionName={}", queue.name),
        format!("AllowGroups=ALL AllowAccounts={} AllowQos=ALL", queue.workspaces.join(",")),
        format!("Default={}", if is_default { "YES" } else { "NO" }),
        format!("DefaultTime={}", time(queue.default_time_limit, "NONE")),
        format!(
            "MaxNodes=UNLIMITED MaxTime={} MinNodes=0 MaxCPUsPerNode=UNLIMITED",
            time(queue.max_time_limit, "UNLIMITED")
        ),
        format!("Nodes={}", hostlist::compress(&own.iter().map(|(name, _)| name).collect::<Vec<_>>())),
        format!("State=UP TotalCPUs={cpus} TotalNodes={count}"),
        "DefMemPerNode=UNLIMITED MaxMemPerNode=UNLIMITED".to_owned(),
        format!("TRES=cpu={cpus},mem={},node={count},gres/gpu={gpus}", show_memory(memory)),
    ]
}

pub fn node(node: &NodeStatus, queues: &[Partition]) -> Vec<String> {
    let partitions: Vec<_> =
        queues.iter().filter(|queue| site::share(node, queue).is_some()).map(|queue| &*queue.name).collect();
    let tres = |it: allot_api::status::Amounts| {
        format!("cpu={},mem={},gres/gpu={}", it.cpus.ceil(), show_memory(it.memory >> 20), it.gpus.ceil())
    };
    vec![
        format!("NodeName={}", node.name),
        format!("CPUAlloc={} CPUTot={}", node.used.cpus.ceil(), node.size.cpus.floor()),
        format!("AvailableFeatures={}", sinfo::features(node)),
        format!("Gres={}", sinfo::gres(node, node.size.gpus)),
        format!("NodeAddr={0} NodeHostName={0}", node.name),
        format!("RealMemory={} AllocMem={}", node.size.memory >> 20, node.used.memory >> 20),
        format!("State={}", sinfo::state(node).1.to_uppercase()),
        format!("Partitions={}", partitions.join(",")),
        format!("CfgTRES={}", tres(node.size)),
        format!("AllocTRES={}", tres(node.used)),
    ]
}

pub fn config() -> Vec<String> {
    let settings = [
        ("AccountingStorageType", "accounting_storage/slurmdbd".to_owned()),
        ("ClusterName", site::CLUSTER.to_owned()),
        ("KillWait", format!("{} sec", allot_core::scheduler::DEFAULT_GRACE.0 / 1000)),
        ("MaxArraySize", limits::ARRAY_LENGTH.to_string()),
        ("MinJobAge", format!("{} sec", MIN_JOB_AGE.0 / 1000)),
        ("SLURM_VERSION", VERSION.to_owned()),
    ];
    let heading = format!("Configuration data as of {}", show_moment(Timestamp::now()));
    [heading].into_iter().chain(settings.map(|(name, value)| format!("{name:<23} = {value}"))).collect()
}
