//! Good input, mangled at random. It may be refused, but must cause no panic and no 5xx.
//!
//! `ALLOT_TEST_SEEDS=0..1000000` tries more. A debug build also panics at any overflow.

use std::panic::catch_unwind;
use std::process::Command;

use allot_api::cluster::ClusterFile;
use allot_api::value::*;
use allot_api::{parse, quantity};
use allot_core::{JobId, Refusal, Time, WorkerId};
use allot_sim::{Scenario, Simulation, trace};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::site::{ONE_NODE, Said, Site};
use crate::teams::{http, python_folder};

const ODDITIES: &str = "0 1 -1 0.5 .5 1. 7 255 65536 4294967296 9223372036854775807 18446744073709551615 \
    99999999999999999999999 1e3 1e-9 1e308 NaN inf 0x10 + - _ . , : ; = % * / | # \" ' \\ [ ] { } & ! < é ß İ \u{1f680} \
    \u{a0} \u{feff} \u{2028} \0 \n \r \t m s h d Gi null true none all shared default *a &a <<: --";

/// Whole words and numbers are replaced most often, since that gets furthest into a reader.
fn mangled(text: &str, dice: &mut ChaCha8Rng) -> String {
    let (characters, oddities) = (Vec::from_iter(text.chars()), Vec::from_iter(ODDITIES.split(' ').chain([" ", ""])));
    let is_one_word = |a: &char, b: &char| a.is_numeric() && b.is_numeric() || a.is_alphabetic() && b.is_alphabetic();
    let mut words = Vec::from_iter(characters.chunk_by(is_one_word).map(String::from_iter).chain([String::new()]));
    let numbers = Vec::from_iter((0..words.len()).filter(|&at| words[at].starts_with(char::is_numeric)));
    for _ in 0..dice.random_range(1..=3) {
        let [at, other] = [(); 2].map(|()| dice.random_range(0..words.len()));
        let oddity = oddities[dice.random_range(0..oddities.len())];
        match dice.random_range(0..8) {
            0 => words[at] = oddity.to_owned(),
            1 => words[at] += oddity,
            2 => words[at] = words[other].clone(),
            3 => words.iter_mut().skip(at).take(other % 8 + 1).for_each(String::clear),
            4 => words[at] = words[at].repeat(dice.random_range(2..40)),
            _ => words[*numbers.get(other % numbers.len().max(1)).unwrap_or(&at)] = oddities[at % 18].to_owned(),
        }
    }
    words.concat()
}

fn seeds(usual: &str) -> std::ops::Range<u64> {
    let seeds = std::env::var("ALLOT_TEST_SEEDS").unwrap_or(usual.to_owned());
    let (first, end) = seeds.split_once("..").expect("ALLOT_TEST_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

fn fuzz(samples: &[&str], usual_seeds: &str, read: fn(&str) -> Result<(), Refusal>) {
    samples.iter().for_each(|sample| read(sample).unwrap());
    let (mut taken, mut refused) = (0, 0);
    for seed in seeds(usual_seeds) {
        let text = mangled(samples[seed as usize % samples.len()], &mut ChaCha8Rng::seed_from_u64(seed));
        match catch_unwind(|| read(&text)).unwrap_or_else(|_| panic!("seed {seed} panicked on {text:?}")) {
            Ok(()) => taken += 1,
            Err(_) => refused += 1,
        }
    }
    println!("{taken} taken, {refused} refused");
    assert!(taken > refused / 100 && refused > taken / 100, "{taken} taken and {refused} refused test too little");
}

#[test]
fn what_is_read_as_a_value_is_written_so_that_it_reads_the_same() {
    let samples = "4|0.25|500m|64Gi|1.5GB|1h30m|2-03:04:05|2ms|10Gbit|25%|2.5|0-99:3,200%8|*/5 19 1-7 1,3 1-5|\
        2026-03-01T09:00:00+01:00|dacs:0.25|12_3|12_3.1.0";
    fuzz(&Vec::from_iter(samples.split('|')), "0..20000", |text| {
        let mut is_any = text.parse::<JobId>().is_ok() | WorkerId::parse(text).is_some();
        is_any |= quantity::kubernetes(text, 1000).is_some() | text.parse::<PolicyName>().is_ok();
        macro_rules! each {
            ($($kind:ty)*) => {$(
                if let Ok(value) = text.parse::<$kind>() {
                    assert_eq!(value.to_string().parse::<$kind>().map(|it| it.to_string()), Ok(value.to_string()));
                    is_any = true;
                }
            )*};
        }
        each!(Gpus Cpus Memory Bytes Duration Latency Bandwidth Speed Contention Percent TimeLimit Lifetime Money Array);
        each!(Cron Moment Workers Amount);
        text.parse().into_iter().for_each(|Cron(it)| _ = it.is_due(Time(1 << 40), Time((1 << 40) + 600_000)));
        is_any.then_some(()).ok_or(Refusal::invalid("it is no value"))
    });
}

/// Far enough for its jobs to be placed. A file with very many nodes or jobs is only read.
fn simulate(scenario: &Scenario) -> Result<(), Refusal> {
    let nodes = scenario.cluster.nodes.iter().filter_map(|node| Some(node.count.as_ref()?.0));
    let members = scenario.workload.files().filter_map(|job| Some(job.array.as_ref()?.0.indices.len() as u32));
    if nodes.chain(members).all(|count| count < 300) {
        Simulation::new(scenario)?.run_to(Time(1_000_000));
    }
    Ok(())
}

#[test]
fn cluster_files_and_their_jobs_are_read_and_run() {
    let file = "nodes: [{name: n, count: 2, gpus: 8, cpus: 32, memory: 64Gi, speed: 2, contention: 0.3, resources: {r: 2}}]
links: [{from: n-1, to: n-2, rtt: 2ms, bandwidth: 10Gbit}]
instance_types: {big: {gpus: 4, cpus: 8, memory: 8Gi}}
allocations:
  - name: main
    size: {gpus: 14, cpus: 50}
    price: {currency: EUR, gpu_hour: 2.5, cpu_hour: 0.1}
    node_timeout: 60
    order: fair
    half_life: 1h
    shares: {default: {weight: 3, guarantee: 50%, ceiling: 90%}}
    limits: {each_user: {running_gpus: 12, waiting_jobs: 9}}
    workspaces: [default]
    queues: [{name: q, size: {gpus: 4}, workspaces: [default], placement: delay, patience: 20, max_time_limit: 1d}]
jobs:
  - &a {name: a, at: 0, duration: 100, gpus: 0.5, cpus: 2, memory: 1Gi, time_limit: 200, array: 0-3%2, retries: 1}
  - {<<: *a, name: b, at: 5, workers: 2, gpus: 2, queue: q, inputs: [{at: n-1, size: 5GB}], sync_size: 1MB, sync_every: 2}
  - {name: c, at: 9, duration: 50, instance_type: big, priority: high, grace: 30, max_wait: 500, resources: {r: 1}}
events: [{at: 20, node_down: n-2}, {at: 90, node_up: n-2}]
";
    fuzz(&[file], "0..1500", |text| simulate(&parse::yaml::<ClusterFile>(text, "it")?.into()));
}

#[test]
fn traces_are_read_and_run() {
    let samples = [
        "name,at,duration,gpus,gpu_model,workers,cpus,memory,time_limit\na,0,10m,0.5,a100|h100,1,2,1Gi,1h\n\"b\",90,60,,,2,,,\n",
        "JobID|User|Account|Submit|Start|End|Elapsed|Timelimit|AllocTRES|JobName\n8_1|ana|vision|2024-03-01T10:05:00|\
         2024-03-01T10:06:00|2024-03-02T12:06:00|1-02:00:00|2-00:00:00|cpu=16,gres/gpu=8,gres/gpu:a100=8,mem=62.50G,node=2|a\n",
        "; Computer: made up\n 1 0 5 100 4 3.5 -1 4 600 -1 1 7 1 -1 -1 1 -1 -1\n3 10 0 50 -1 -1 -1 2 -1 -1 1 -1 1 -1 -1 1 -1 -1\n",
        "job_id,submission_time,duration,num_gpu\nj,5,600,16\n",
        "job_id,arrival_s,service_sec,gpu_count\nj,5.0,60.0,12\n",
        "job_id,user,tenant,submit_time,num_chips,duration_s,walltime_limit_s\nj,u,t,5000000,2,24.0,30.0\n",
        "job_id,user,vc,gpu_num,cpu_num,submit_time,duration\nj,u,t,16,64,2020-09-01 00:00:09,7\n",
        "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time,scheduled_time\np,500,1,1,460,T4|G2,5,70,10\n",
    ];
    fuzz(&samples, "0..3000", |text| {
        let mut scenario = parse::yaml::<ClusterFile>(ONE_NODE, "it")?.into();
        let source = trace::Source { path: "it".into(), workspace: None, text: Some(text.to_owned()) };
        trace::add_to(&mut scenario, &[source], &trace::Options::default())?;
        simulate(&scenario)
    });
}

/// Its one node is drained, so that no mangled command runs.
fn idle_site() -> Site {
    let mut site = Site::without_server();
    site.configure(&format!(
        "{ONE_NODE}allocations: [{{name: main, queues: [], workspaces: [vision]}}]\nnotebooks: {{command: [echo]}}"
    ));
    site.serve_flags += " --mesos-listen 127.0.0.1:0";
    site.start();
    site.allot("node drain n1");
    site.submit("--workspace vision", "true");
    site
}

#[test]
fn slurms_commands_answer_mangled_scripts_and_lines_without_a_panic() {
    let mut site = idle_site();
    crate::slurm::link(&mut site, &[]);
    let samples = [
        "#!/bin/bash -l\n#SBATCH -J 'a b' -t 1-2:03:04 -N1-3 -n 2 -c4 --mem-per-cpu=2G # note\n#SBATCH --gres=gpu:a100:2 -o %4j",
        "#!/bin/sh\n#SBATCH --gpus-per-task=2 --ntasks-per-node=4 --cpus-per-gpu=2 --mem-per-gpu 500 -a 0-9:2%1 -H -t 5",
        "#!/bin/sh\n#SBATCH -G 4 --ntasks-per-gpu=2 -w n[1-1] -C '(a100|x)' --signal=B:10@60 -b now+5minutes --exclusive",
        "squeue -j 1,2_[1-3] -o %.18i%9P%Z -S -t,i",
        "sacct -S now-1day -o jobid%-20,state%3 -j 1.batch",
        "sinfo -N -O nodelist:.9,memory:7 -n n[1-2]",
        "scontrol show hostnames n[01-03,7]x[1-2]",
        "scontrol update JobId=1 TimeLimit=+5 MinMemoryNode=2G",
    ];
    let mut codes = std::collections::BTreeSet::new();
    for seed in seeds("0..320") {
        let (sample, dice) = (samples[seed as usize % samples.len()], &mut ChaCha8Rng::seed_from_u64(seed));
        let (name, rest) = sample.split_once(' ').filter(|_| !sample.starts_with('#')).unwrap_or(("sbatch", sample));
        let text = mangled(rest, dice);
        site.write("job.sh", &text);
        let words = if name == "sbatch" { vec!["job.sh"] } else { text.split([' ', '\0']).collect() };
        let said = Said::from(site.command(&format!("slurm {name}")).args(words).output().unwrap());
        assert!([0, 1, 255].contains(&said.code), "seed {seed}: {text:?}: {}", said.err);
        codes.insert(said.code);
    }
    assert_eq!(codes.len(), 3);
}

#[test]
fn the_apis_that_our_document_leaves_out_answer_no_mangled_request_with_5xx() {
    let site = idle_site();
    let server = site.info().unwrap();
    let subscription = r#"{"type": "SUBSCRIBE", "subscribe": {"framework_info":
        {"name": "f", "principal": "vision", "role": "shared", "failover_timeout": 1.5, "id": null}}}"#;
    let routes =
        crate::teams::matrix::ML_SPACE.trim().lines().map(|line| Vec::from_iter(line.split('|').map(str::trim)));
    let routes = Vec::from_iter(routes.filter(|route| !route[0].ends_with("/logs")));
    let client = http();
    for seed in seeds("0..1500") {
        let (route, dice) = (&routes[seed as usize % routes.len()], &mut ChaCha8Rng::seed_from_u64(seed));
        let (method, path) = route[0].split_once(' ').unwrap();
        let names = [("job", "1"), ("workspace", "vision"), ("allocation", "main"), ("queue", "shared")];
        let path = names.iter().fold(path.to_owned(), |path, (key, name)| path.replace(&format!("{{{key}}}"), name));
        let query =
            format!("{}&limit=5&offset=1&status=pending&start_date=2026-01-01", route[1].trim_start_matches('?'));
        let request = match seed % 10 {
            0 => client
                .post(format!("{}/api/v1/scheduler", server.url))
                .basic_auth("vision", Some(&server.token))
                .header("content-type", "application/json")
                .body(mangled(subscription, dice)),
            _ => client
                .request(method.parse().unwrap(), format!("{}/public/v2{path}?{}", server.url, mangled(&query, dice)))
                .bearer_auth(&server.token)
                .header("x-workspace-id", "vision")
                .body(mangled(route[2], dice)),
        };
        let reply = request.send().unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        assert!(!reply.status().is_server_error(), "seed {seed}: {}", reply.text().unwrap());
    }
}

#[test]
#[ignore = "needs the Python packages"]
fn python_schemathesis_finds_no_5xx_and_nothing_that_the_document_does_not_say() {
    let site = idle_site();
    let server = site.info().unwrap();
    site.allot("notebook start lab");
    site.write("hooks.py", include_str!("hooks.py"));
    let checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_headers_conformance,\
        response_schema_conformance";
    let examples = std::env::var("ALLOT_TEST_EXAMPLES").unwrap_or("5".to_owned());
    let mut run = Command::new(python_folder().join("bin/schemathesis"));
    run.args(["run", &format!("{}/openapi.json", server.url)]).env("ADMIN_TOKEN", &server.token);
    run.env("SCHEDULER_TOKEN", site.allot("scheduler create own --workspaces vision").trim());
    run.args(["--checks", checks, "--max-examples", &examples, "--seed", "1", "--exclude-path", "/api/v1/server/stop"]);
    run.args([
        "--phases",
        if examples == "5" { "fuzzing" } else { "coverage,fuzzing" },
        "--suppress-health-check",
        "all",
    ]);
    run.env("SCHEMATHESIS_HOOKS", site.path("hooks.py")).env("NO_PROXY", "*").current_dir(site.path(""));
    let said = Said::from(run.output().unwrap());
    println!("{}", said.out);
    assert_eq!(said.code, 0, "{}", said.err);
}
