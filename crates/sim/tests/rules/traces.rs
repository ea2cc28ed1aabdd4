//! Reading traces. The samples are made up, in the layouts of the real ones.

use std::io::Write;

use allot_api::cluster::ClusterFile;
use allot_api::parse;
use allot_api::value::Duration;
use allot_core::Span;
use allot_sim::trace::{self, Options, Source, TraceSummary};
use allot_sim::{Scenario, Simulation};
use serde_json::json;

use crate::lab::{Run, assert_says, nodes};

fn load(traces: &[(&str, &[u8])], options: &Options) -> Result<(Scenario, Vec<TraceSummary>), String> {
    let folder = tempfile::tempdir().unwrap();
    let source = |&(name, content): &(&str, &[u8])| {
        std::fs::write(folder.path().join(name), content).unwrap();
        Source {
            text: None,
            path: folder.path().join(name),
            workspace: name.split_once('+').map(|(team, _)| team.to_owned()),
        }
    };
    let mut file: Scenario = parse::yaml::<ClusterFile>(&nodes("n1:8 n2:8"), "").unwrap().into();
    let summaries = trace::add_to(&mut file, &traces.iter().map(source).collect::<Vec<_>>(), options)
        .map_err(|refusal| refusal.message)?;
    Ok((file, summaries))
}

/// Returns the keys that each job sets, as `key=value`.
fn outline(file: &Scenario) -> Vec<String> {
    let keys =
        ["name", "workspace", "user", "at", "duration", "time_limit", "workers", "gpus", "gpu_model", "cpus", "memory"];
    let line = |job: serde_json::Value| {
        keys.iter()
            .filter(|&key| !job[key].is_null())
            .map(|key| format!("{key}={}", job[key]).replace('"', ""))
            .collect::<Vec<_>>()
            .join(" ")
    };
    let whole = file.workload.jobs.iter().map(|job| {
        let mut keys = serde_json::to_value(&job.template.file).unwrap();
        keys["name"] = json!(job.name);
        keys["user"] = json!(job.template.simulation.user);
        keys["at"] = json!(Duration(Span(job.at.0)));
        keys["duration"] = json!(job.duration.map(Duration));
        keys["time_limit"] = json!(job.time_limit.map(Duration));
        keys
    });
    whole.map(line).collect()
}

fn jobs(text: &str) -> Vec<String> {
    outline(&load(&[("trace", text.as_bytes())], &Options::default()).unwrap().0)
}

fn refusal(text: &str) -> String {
    load(&[("trace", text.as_bytes())], &Options::default()).err().expect("the trace is refused")
}

const OURS: &str = "name,at,duration,gpus,gpu_model\na,0,10m,0.5,a100|h100\nb,90,60,,\n";

#[test]
fn our_own_format_has_defaults_lists_and_bare_seconds() {
    assert_eq!(jobs(OURS), ["name=a at=0s duration=10m gpus=0.5 gpu_model=[a100,h100]", "name=b at=1m30s duration=1m"]);
}

#[test]
fn a_trace_as_people_save_it_gives_the_same_jobs() {
    let saved = [
        format!("\u{feff}{}", OURS.replace('\n', "\r\n")),
        OURS.replace('\n', "\r"),
        OURS.replace(',', ";"),
        OURS.replace(',', ";").replace("0.5", "0,5"),
        OURS.replace(',', "\t"),
        format!("Jobs of March,,,,\n\n{}\n,,,,\n\n", OURS.replace("\nb", "\n\nb")),
        "Duration, GPU Model ,NAME,gpus,At,\n\"10m\",a100|h100,a,0.5,0,\n60,,b,,90,".to_owned(),
    ];
    saved.iter().for_each(|text| assert_eq!(jobs(text), jobs(OURS), "{text}"));

    let mut gzipped = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    gzipped.write_all(OURS.as_bytes()).unwrap();
    assert_eq!(outline(&load(&[("trace.gz", &gzipped.finish().unwrap())], &Options::default()).unwrap().0), jobs(OURS));
}

#[test]
fn a_flaw_is_named_with_its_line_and_column() {
    assert_says(&refusal("A title\r\nduration;gpus\r\n\r\n\r\n1;1,500\r\n"), &["line 5, column `gpus`", "`1,500`"]);
    assert_says(&refusal("duration;gpus\n3.600;0.125\n"), &["line 2, column `duration`", "thousands or a fraction"]);
    assert_says(&refusal("duration,gpu\n1,1\n"), &["line 1", "did you mean `gpus`?"]);
    assert_says(&refusal("duration,gpus,gpus\n1,1,2\n"), &["`gpus` is there twice"]);
    assert_says(&refusal("duration,gpus\n,1\n"), &["line 2, column `duration`", "empty"]);
    assert_says(&refusal("duration,gpus\n1,0,5\n"), &["line 2", "3 cells under 2 headings"]);
    assert_says(&refusal("duration,gpus\n1"), &["line 2", "1 cells"]);
    assert_says(&refusal("JobID|Submit|Elapsed\n1|01/02/2024 09:00|00:01:00\n"), &["column `submit`", "not a date"]);
    assert_says(&refusal("a,b\n1,2\n"), &["no header", "--trace-columns"]);
}

const SACCT_HEADER: &str = "JobID|User|Account|Submit|Start|End|Elapsed|Timelimit|AllocTRES|JobName";
const SACCT_ROWS: &str = "\
8_1|ana|vision|2024-03-01T10:05:00|2024-03-01T10:06:00|2024-03-02T12:06:00|1-02:00:00|2-00:00:00|cpu=16,gres/gpu=8,gres/gpu:a100=8,mem=62.50G,node=2|a \"b|c
8_1.batch|||2024-03-01T10:06:00|2024-03-01T10:06:00|2024-03-02T12:06:00|1-02:00:00||cpu=8,node=1|batch
7|ben|speech|2024-03-01T10:00:00|2024-03-01T10:00:00|2024-03-01T10:01:30|01:30|UNLIMITED|cpu=1,gres/gpu:t4=1,mem=500M,node=1|x
9|ben|speech|2024-03-01T10:07:00|None|2024-03-01T10:08:00|00:00:00|Partition_Limit||x
10|ben|speech|2024-03-01T10:07:00|2024-03-01T10:08:00|Unknown|00:05:00|01:00:00|cpu=1,node=1|x
";

#[test]
fn sacct_is_read_with_a_header_or_named_columns_and_what_it_skips_is_counted() {
    let expected = [
        "name=8_1 workspace=vision user=ana at=5m duration=1d2h time_limit=2d workers=2 gpus=4 cpus=8 memory=33554432000",
        "name=7 workspace=speech user=ben at=0s duration=1m30s workers=1 gpus=1 cpus=1 memory=524288000",
    ];
    assert_eq!(jobs(&format!("{SACCT_HEADER}\n{SACCT_ROWS}{SACCT_HEADER}\n")), expected);
    let options = Options { columns: SACCT_HEADER.split('|').map(str::to_owned).collect(), ignore_time_limits: true };
    let (file, summaries) = load(&[("trace", SACCT_ROWS.as_bytes())], &options).unwrap();
    assert_eq!(outline(&file), expected.map(|job| job.replace(" time_limit=2d", "")));
    assert_eq!(summaries[0].skipped, [("job step", 1), ("never started", 1), ("still running", 1)].into());
}

#[test]
fn swf_makes_each_processor_a_worker() {
    let text = "; Computer: made up\n 1 0 5 100 4 3.5 -1 4 600 -1 1 7 1 -1 -1 1 -1 -1\n2 9 0 -1 1 -1 -1 1 -1 -1 5 7 1 -1 -1 1 -1 -1\n3 10 0 50 -1 -1 -1 2 -1 -1 1 -1 1 -1 -1 1 -1 -1\n";
    assert_eq!(
        jobs(text),
        ["name=1 user=user-7 at=0s duration=1m40s time_limit=10m workers=4", "name=3 at=10s duration=50s workers=2"]
    );
    let (_, summaries) = load(&[("trace", text.replace(" 50 ", " 5o ").as_bytes())], &Options::default()).unwrap();
    assert_says(&summaries[0].flaws[0], &["line 4, field 4", "`5o`"]);
}

#[test]
fn the_published_layouts_are_known_by_their_headers_and_gangs_round_up_to_whole_nodes() {
    let table = [
        ("job_id,submission_time,duration,num_gpu\nj,5,600,16\n", "name=j at=5s duration=10m workers=2 gpus=8"),
        ("job_id,arrival_s,service_sec,gpu_count\nj,5.0,60.0,12\n", "name=j at=5s duration=1m workers=2 gpus=8"),
        (
            "job_id,user,tenant,submit_time,num_chips,duration_s,walltime_limit_s\nj,u,t,5000000,2,24.0,24.0\n",
            "name=j workspace=t user=u at=5s duration=24s workers=1 gpus=2",
        ),
        (
            "job_id,user,vc,gpu_num,cpu_num,submit_time,duration\nj,u,t,16,64,2020-09-01 00:00:09,7\n",
            "name=j workspace=t user=u at=0s duration=7s workers=2 gpus=8 cpus=32",
        ),
        (
            "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time,scheduled_time\np,500,1,1,460,T4|G2,5,70,10\nq,1,1,0,0,,5,9,\n",
            "name=p at=5s duration=1m gpus=0.46 gpu_model=[T4,G2] cpus=0.5 memory=1048576",
        ),
    ];
    table.into_iter().for_each(|(text, job)| assert_eq!(jobs(text), [job]));
}

#[test]
fn unsorted_traces_of_several_teams_replay_on_a_cluster_that_names_none() {
    let traces: [(&str, &[u8]); 2] = [
        ("vision+a", b"name,at,duration,gpus\nlate,9,10,8\nearly,1,10,8\n"),
        ("b", b"name,at,duration,gpus\nother,2,50,8\n"),
    ];
    let mut run = Run(Simulation::new(&load(&traces, &Options::default()).unwrap().0).unwrap());
    assert_eq!(run.finish().starts(["early", "other", "late"]), [1, 2, 11]);
    assert_eq!(["late", "other"].map(|name| run.job(name).facts.workspace), ["vision", "default"]);
}

#[test]
fn a_row_of_totals_is_no_job_and_older_slurm_gives_its_gpus_as_gres() {
    let (file, summaries) =
        load(&[("t", b"job_id,submission_time,duration,num_gpu\na,1,2,3\nTotal,1,2,3\n,,,\n")], &Options::default())
            .unwrap();
    assert_eq!((file.workload.jobs.len(), summaries[0].skipped["totals"]), (1, 1));
    assert_says(&jobs("JobID|Submit|Elapsed|AllocGRES\n1|2024-01-01T00:00:00|00:01:00|gpu:v100:4\n")[0], &["gpus=4"]);
}

#[test]
fn a_trace_that_is_nearly_right_is_told_what_it_lacks() {
    for (text, words) in [
        ("job_id,submission_time,duration\na,1,2\n", "line 1: the header is like that of ITP, but lacks `num_gpu`"),
        (
            "JobID|Submit|Elapsed|AllocTRES\n1.0|2024-01-01T00:00:00|00:01:00|cpu=1\n",
            "no job that can be replayed (1 row: job step)",
        ),
        ("duration,workspace\n1,ml lab\n", "line 2, column `workspace`"),
        ("1 0 0 9 1 -1 -1 1 -1 -1 1 1 1 1 1 1 -1\n", "line 1: the row has 17 fields"),
    ] {
        assert_says(&load(&[("t", text.as_bytes())], &Options::default()).err().expect(text), &[words]);
    }
}

#[test]
fn what_can_be_read_is_read_and_the_rest_is_counted_and_named() {
    let sacct = b"JobID|JobName|Submit|Elapsed\n1|a|b|2024-03-01T10:00:00|00:01:00\n2|caf\xe9|2024-03-01T10:00:00|00:02:00\n3|x|soon|1\n";
    let (scenario, summaries) = load(&[("trace", sacct)], &Options::default()).unwrap();
    assert_eq!(outline(&scenario), ["name=1 at=0s duration=1m workers=1", "name=2 at=0s duration=2m workers=1"]);
    assert_eq!(summaries[0].skipped["unreadable"], 1);
    assert_says(&summaries[0].flaws[0], &["line 4, column `submit`"]);

    let row = "1 0 5 60 2 -1 -1 2 100 -1 1 7 1 -1 1 1 -1 -1";
    for swf in [format!("{row} 3 gpu\n"), format!("JobID Submit Wait Run Procs\n{row}\n"), format!("{row}\n2 0 5\n")] {
        assert_eq!(jobs(&swf), jobs(row), "{swf}");
    }
    let aligned = "JobID           JobName  Submit\n------------ ---------- -------\n1                 train 2024-03\n";
    assert_says(&refusal(aligned), &["--parsable2"]);
}
