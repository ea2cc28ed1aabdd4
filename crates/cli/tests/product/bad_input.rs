//! Each slip gets one sentence that names the value and the remedy, and changes nothing.

use std::process::{Command, Stdio};

use serde_json::json;

use crate::site::{Guard, Said, Site, assert_says, eventually};
use crate::teams::{answer, http};

#[test]
fn bad_jobs_are_refused() {
    let site = Site::new();
    site.write("typo.yaml", "command: 'true'\ngpu: 1\n");
    site.write("plain.txt", "");
    let table: &[(&str, &[&str])] = &[
        ("--queue shraed -- true", &["`shraed`", "did you mean `shared`?"]),
        ("--workspace nobody -- true", &["`nobody`", "use `default`"]),
        ("--priority urgent -- true", &["`urgent`", "`high`"]),
        ("--priority shared-low -- true", &["`shared-low`", "use `high`, `medium` or `low`"]),
        ("--gpus 9 -- true", &["9 GPUs", "8 GPUs", "ask for less"]),
        ("--gpus -1 -- true", &["`-1` is negative", "write"]),
        ("--gpus 1.5 -- true", &["`1.5`", "fraction of one GPU"]),
        ("--cpus NaN -- true", &["`NaN`", "500m"]),
        ("--cpus 0 -- true", &["0 CPUs", "at least"]),
        ("--memory 99999999999999999999Gi -- true", &["too large", "limit is 1Pi"]),
        ("--time-limit -5m -- true", &["`-5m`", "1h30m"]),
        ("--workers 0 -- true", &["`0`", "from 1 to 4096"]),
        ("--workers 4097 -- true", &["`4097`", "limit is 4096"]),
        ("--array 0-99999999999 -- true", &["limit of 100000", "split"]),
        ("--after 77 -- true", &["`77`", "already submitted"]),
        ("--instance-type huge -- true", &["`huge`", "cluster file"]),
        ("--image python -- true", &["`python`", "container_runtime"]),
        ("--env ALLOT_WORKER=3 -- true", &["`ALLOT_WORKER`", "leave it out"]),
        ("--env UNSET_HERE -- true", &["`UNSET_HERE`", "NAME=VALUE"]),
        ("--workdir nowhere -- true", &["nowhere`", "create it"]),
        ("-- no-such-program", &["`no-such-program`", "install it"]),
        ("-- ./plain.txt", &["`./plain.txt`", "chmod +x"]),
        ("-- 'echo hi'", &["`echo hi`", "sh -c"]),
        ("typo.yaml", &["`typo.yaml`", "put -f"]),
        ("A=1 true", &["--env"]),
        ("--gpus 1", &["no command", "after `--`"]),
        ("-f typo.yaml", &["typo.yaml, line 2", "`gpu`", "did you mean `gpus`?"]),
        ("-f absent.yaml", &["absent.yaml", "No such file"]),
    ];
    for (flags, words) in table {
        let refusal = site.refusal(&format!("submit {flags}"));
        assert_says(refusal.lines().next().unwrap(), words);
    }
    assert_eq!(site.try_allot("run -- no-such-program").code, 127);
    assert_eq!(site.json("jobs --all"), json!([]));
}

#[test]
fn bad_cluster_files_are_refused() {
    let site = Site::new();
    let bomb = (1..30).fold("nodes:\n  - {name: n, labels: &a0 {a: b, c: d}}\n".to_owned(), |text, n| {
        text + &format!("  - {{name: n, labels: &a{n} {{<<: [*a{0}, *a{0}, *a{0}, *a{0}]}}}}\n", n - 1)
    });
    let table: &[(&str, &[&str])] = &[
        ("allocations:\n  - name: main\n    backfil: true\n", &["line 3", "did you mean `backfill`?"]),
        ("allocations: [{name: main, nodes: [n2]}]", &["unknown node `n2`"]),
        ("allocations: [{name: main, nodes: all, size: {gpus: 1}}]", &["both", "keep one"]),
        ("allocations: [{name: main, placement: {policy: best}}]", &["`best`", "`pack`"]),
        ("allocations: [{name: 'a/b'}]", &["`a/b` is not a usable allocation name"]),
        ("allocations: [{name: main, queues: [{name: q}]}]", &["`q` has no capacity"]),
        ("nodes: [{name: a}, {name: a}]", &["`a` is given twice"]),
        ("nodes: [{name: a, count: 99999999}]", &["limit is 100000"]),
        ("nodes: [{name: a, gpus: .nan}]", &["line 1", "`.nan`"]),
        ("nodes: []\nnodes: []", &["line 2", "nodes"]),
        ("nodes:\n\t- {name: a}", &["line 2"]),
        ("nodes:\n  - name:\u{a0}a", &["line 2", "no-break space"]),
        ("nodes: [n1]", &["line 1", "`key: value`"]),
        ("jobs: [{duration: 1}]", &["`jobs`", "allot sim run"]),
        (&bomb, &["bad.yaml"]),
    ];
    let before = [site.json("node list"), site.json("queue list")];
    for (file, words) in table {
        site.write("bad.yaml", file);
        let refusal = site.refusal("apply -f bad.yaml");
        assert_eq!(refusal.lines().count(), 1, "{refusal}");
        assert_says(&refusal, words);
    }
    assert_eq!([site.json("node list"), site.json("queue list")], before);
}

#[test]
fn bad_names_and_addresses_are_refused() {
    let site = Site::new();
    for command in ["status", "why", "logs", "wait", "cancel", "hold", "resubmit"] {
        for id in ["99", "1_x", "../server", "99999999999999999999"] {
            assert_says(&site.refusal(&format!("{command} {id}")), &[&format!("no job `{id}`")]);
        }
    }
    assert_says(&site.refusal("jobs --workspace defualt"), &["did you mean `default`?"]);
    assert_says(&site.refusal("jobs --state done"), &["unknown state `done`"]);
    assert_says(&site.refusal("node drain n9"), &["unknown node `n9`"]);

    let other = Site::without_server();
    let taken = site.info().unwrap().url.replace("http://", "");
    assert_says(&other.refusal(&format!("serve --listen {taken}")), &[&taken, "another --listen"]);
    assert_says(&other.refusal("server start --config absent.yaml"), &["did not start", "absent.yaml"]);
    let refusal = other.refusal("serve --database mysql://user:password@localhost/allot");
    assert!(refusal.contains("`mysql`") && !refusal.contains("password"));
}

/// A limit on its heap stops it, and one on its processor time, since this must not depend on the machine's load.
fn capped(site: &Site, words: &str) -> Command {
    let (allot, mut shell) = (site.command(words), Command::new("sh"));
    shell.args(["-c", r#"ulimit -d 300000 && ulimit -t 30 && exec "$0" "$@""#]).arg(allot.get_program());
    shell.args(allot.get_args()).current_dir(site.path("")).env("ALLOT_HOME", site.home());
    shell
}

#[test]
fn bombs_and_huge_or_deep_input_are_refused_within_a_memory_cap() {
    let site = Site::without_server();
    let _server = Guard(capped(&site, "serve --listen 127.0.0.1:0").stderr(Stdio::null()).spawn().unwrap());
    let server = eventually("the server", || site.info());
    let template = |value: &str| format!("kubernetes: {{pod_template: {value}}}");
    let laughs = (1..12).fold("{a0: &a0 [x, x]".to_owned(), |text, n| {
        format!("{text}, a{n}: &a{n} [{}]", vec![format!("*a{}", n - 1); 9].join(", "))
    });
    let long_word = format!("{{a: &a {}, b: [{}]}}", "x".repeat(1 << 20), vec!["*a"; 5000].join(", "));
    let deep = |open: &str, close: &str| open.repeat(200_000) + &close.repeat(200_000);
    for value in [laughs + "}", long_word, deep("[", "]"), deep("{a: ", "}"), "&a [*a]".to_owned()] {
        site.write("bad.yaml", &template(&value));
        for words in ["apply -f bad.yaml", "sim run bad.yaml"] {
            let said = Said::from(capped(&site, words).output().unwrap());
            assert!(said.code == 1 && said.err.contains("bad.yaml"), "{}: {}", &value[..7], said.err);
        }
    }
    for words in ["submit -f /dev/zero", "apply -f /dev/zero", "sim run /dev/zero"] {
        assert_says(&Said::from(capped(&site, words).output().unwrap()).err, &["larger than the limit"]);
    }

    let nested = format!(r#"{{"kubernetes": {{"pod_template": {}}}}}"#, deep("[", "]"));
    let many_nodes =
        json!({"nodes": Vec::from_iter((0..500).map(|n| json!({"name": format!("n{n}"), "count": 99_999})))});
    let many_members = json!({"command": "true", "array": vec!["0-99999"; 100_000].join(",")});
    let bodies = [("apply", nested), ("apply", many_nodes.to_string()), ("jobs", many_members.to_string())];
    for (path, body) in bodies.into_iter().chain([("jobs", " ".repeat(8 << 20))]) {
        let (status, reply) =
            answer(http().post(format!("{}/api/v1/{path}", server.url)).bearer_auth(&server.token).body(body));
        assert!([400, 413].contains(&status) && reply.to_string().contains("limit"), "{status} {reply}");
    }
    site.allot("server status");
}
