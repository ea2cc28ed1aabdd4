//! ML Space's own client, with a profile that names only our server. It exits 0 after most errors, so all output is checked.

use std::process::Command;

use serde_json::{Value, json};

use super::notebooks::{Visitor, teams_with_jupyter};
use super::{Teams, each, python_folder};
use crate::site::{Guard, Said, assert_says, eventually};

struct Mls<'a> {
    teams: &'a Teams,
    user: &'a str,
}

impl<'a> Mls<'a> {
    fn of(teams: &'a Teams, user: &'a str) -> Mls<'a> {
        let profile = teams.allot(user, "user mls-profile -w vision");
        assert!(profile.contains("endpoint_url = http://127.0.0.1:"));
        std::fs::create_dir_all(teams.site.path(&format!("{user}/.mls"))).unwrap();
        ["config", "credentials"]
            .into_iter()
            .for_each(|file| teams.site.write(&format!("{user}/.mls/{file}"), &profile));
        Mls { teams, user }
    }

    fn command(&self, words: &str) -> Command {
        let mut mls = Command::new(python_folder().join("bin/mls"));
        mls.args(shlex::split(words).unwrap()).current_dir(self.teams.site.path("")).env_clear();
        mls.env("HOME", self.teams.site.path(self.user)).envs([("PYTHONUNBUFFERED", "1"), ("PYTHONUTF8", "1")]);
        mls
    }

    #[track_caller]
    fn text(&self, words: &str) -> String {
        let said = Said::from(self.command(words).output().unwrap());
        assert_eq!(said.code, 0, "mls {words}: {}{}", said.out, said.err);
        said.out + &said.err
    }

    #[track_caller]
    fn json(&self, words: &str) -> Value {
        let text = self.text(words);
        serde_json::from_str(&text).unwrap_or_else(|_| panic!("mls {words}: {text}"))
    }
}

fn word(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is no text")).to_owned()
}

#[test]
#[ignore = "needs the Python packages"]
fn python_mls_runs_every_job_command() {
    let teams = Teams::new();
    let (mls, site) = (Mls::of(&teams, "alice"), &teams.site);
    assert_says(&mls.text("job types"), &["binary", "pytorch2"]);
    assert_says(&mls.text("job regions"), &["SR006"]);
    // The client's own sample, with our names in it.
    let names = [
        ("my-favorite-allocation", "main"),
        ("my-favorite-queue", "default"),
        ("a100.1gpu", "a100.2gpu"),
        ("conda_name: conda_name", ""),
    ];
    site.write(
        "job.yaml",
        &names.iter().fold(mls.text("job yaml binary"), |file, (theirs, ours)| file.replace(theirs, ours)),
    );
    let script = "'echo один $ENV_1; until [ -e ../go ]; do sleep 0.02; done; echo two'";
    let submitted = mls.json(&format!("job submit -c job.yaml -d training -s {script}"));
    assert_says(
        &submitted["warnings"].to_string(),
        &["`checkpoint_dir`", "`logs_dir`", "`internet`", "`sub_actions`", "on the host"],
    );
    let first = word(&submitted["job_name"]);
    site.await_state(&first, "running");
    assert_eq!(mls.json(&format!("job status {first}"))["status"], "running");

    let second = word(&mls.json(&format!("job restart {first}"))["job_name"]);
    assert_eq!(each(&mls.json("job list")["jobs"], "status"), ["Pending", "Running"]);
    let running = mls.json("job list -s Running -a main -b 2020-01-02");
    assert_eq!(
        json!([running["count"], running["jobs"][0]["job_name"], running["jobs"][0]["gpu_count"]]),
        json!([1, first, 2])
    );
    assert_eq!(mls.json("job list -e 2020-01-02")["count"], 0);
    assert_says(&mls.text("job table -d training"), &["Pending", "Running", "a100.2gpu", "training"]);
    assert_eq!(each(&mls.json(&format!("job pods {first}"))["pods"], "job_version"), ["mpimaster-0"]);
    assert_eq!(mls.json(&format!("job kill {second}"))["status"], "deleted");
    assert_eq!(mls.json(&format!("job status {second}"))["status"], "stopped");

    let out = std::fs::File::create(site.path("followed")).unwrap();
    let mut follower = Guard(mls.command(&format!("job logs {first} -w")).stdout(out).spawn().unwrap());
    site.await_text("followed", "один True");
    site.write("go", "");
    assert_eq!(follower.exit_code(), Some(0));
    let lines = |text: String| text.lines().filter(|line| !line.is_empty()).map(str::to_owned).collect::<Vec<_>>();
    assert_eq!(lines(site.read("followed")), ["один True", "two --flag1=True --flag2=True"]);
    assert_eq!(lines(mls.text(&format!("job logs {first} -t 1"))), ["two --flag1=True --flag2=True"]);
    assert_eq!(mls.json(&format!("job status {first}"))["status"], "completed");
    assert_says(&mls.text("job status 99"), &["there is no job"]);
}

#[test]
#[ignore = "needs the Python packages"]
fn python_mls_runs_every_command_for_workspaces_allocations_and_queues() {
    let teams = Teams::new();
    let mls = Mls::of(&teams, "alice");
    teams.submit("bob", "--gpus 1", "sleep 600");
    assert_eq!(each(&mls.json("ws list")["workspaces"], "name"), ["vision"]);
    let allocations = mls.json("allocation list");
    assert_eq!([each(&allocations, "name"), each(&allocations, "default_for_job")], [["main"], ["true"]]);
    let main = word(&allocations[0]["id"]);
    let queues = mls.json(&format!("queue list {main}"));
    assert_eq!(
        [each(&queues, "type"), each(&queues, "default_for_notebook")],
        [["default", "shared"], ["true", "false"]]
    );
    let types = mls.json(&format!("allocation inst-types {main}"));
    assert_eq!(
        [each(&types, "key"), each(&types, "availability")],
        [["a100.1gpu.8C.243G", "a100.2gpu", "free.0gpu"], ["3", "1", "127"]]
    );
    assert_eq!(
        each(&mls.json(&format!("queue inst-types {}", word(&queues[0]["id"]))), "availability"),
        ["1", "0", "63"]
    );
}

#[test]
#[ignore = "needs the Python packages"]
fn python_mls_runs_every_command_for_jupyter_servers() {
    let teams = teams_with_jupyter();
    let (mls, manager) = (Mls::of(&teams, "alice"), Mls::of(&teams, "admin"));
    assert_eq!(mls.json("js config")["regions"][0]["instances_types"][1]["key"], "a100.2gpu");
    let names = [
        ("namespace: default", "namespace: vision"),
        ("my-allocation", "main"),
        ("my-queue", "default"),
        ("45 * * * *", "0 0 29 2 *"),
    ];
    teams
        .site
        .write("js.yaml", &names.iter().fold(mls.text("js yaml"), |file, (theirs, ours)| file.replace(theirs, ours)));
    let created = mls.json("js create -c js.yaml");
    assert_says(&created["warnings"].to_string(), &["`s3_buckets`", "on the host"]);
    let id = word(&created["uid"]);
    let once = |status: &str| {
        eventually(status, || Some(mls.json(&format!("js get {id}"))).filter(|it| it["status"] == status))
    };
    assert_eq!(Visitor::by(&word(&once("running")["url"])).run("print(6 * 7)"), "42\n");
    assert_eq!(each(&mls.json("js list --status running,paused --search MY-")["notebooks"], "name"), ["my-notebook"]);
    assert_says(&mls.text("js create -c js.yaml"), &["already"]);

    let changed = mls.json(&format!("js modify {id} --shutdown-in 3600 --description mine"));
    let rules = &changed["autoshutdown_config"];
    assert_eq!(
        json!([changed["description"], rules["by_timer"]["shutdown_in"], rules["by_schedule"]["shutdown_at"]]),
        json!(["mine", 3600, "0 0 29 2 *"])
    );
    assert_says(&word(&mls.json(&format!("js pause {id}"))["reason"]), &["alice paused it"]);
    once("paused");
    assert_eq!(
        mls.json(&format!("js resume --namespace vision --region SR004 --instance-type a100.2gpu {id}"))["name"],
        "my-notebook"
    );
    assert_eq!(once("running")["instanceType"], "a100.2gpu");

    let workspace = word(&mls.json("ws list")["workspaces"][0]["id"]);
    assert_says(&mls.text(&format!("js autoshutdown set {workspace} --shutdown-in 60")), &["may not change"]);
    assert_eq!(
        manager.json(&format!("js autoshutdown set {workspace} --shutdown-in 7200"))["by_timer"]["is_enabled"],
        true
    );
    assert_eq!(mls.json(&format!("js autoshutdown get {workspace}"))["by_timer"]["shutdown_in"], 7200);
    assert!(!manager.text(&format!("js autoshutdown delete {workspace}")).contains("error"));
    assert_says(&mls.text(&format!("js autoshutdown get {workspace}")), &["has no rules"]);

    assert_eq!(mls.json(&format!("js delete {id}"))["status"], "deleting");
    assert_eq!(mls.json("js list"), json!({"notebooks": []}));
}
