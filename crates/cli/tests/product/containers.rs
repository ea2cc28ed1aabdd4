//! Jobs with an image, through real Podman with a store of its own and an image made of BusyBox.

use std::process::Command;

use crate::site::{ONE_NODE, Site, assert_says};

const SET_UP: &str = r#"
mkdir -p root/bin && cp "$(command -v busybox)" root/bin/
for applet in sh env sleep cat; do ln -s busybox root/bin/$applet; done
printf '[storage]\ndriver="vfs"\ngraphroot="%s/graph"\nrunroot="%s/run"\n' "$PWD" "$PWD" > storage.conf
printf '[containers]\ncgroups="disabled"\ndefault_ulimits=[]\n[engine]\ncgroup_manager="cgroupfs"\n' > containers.conf
printf 'events_logger="none"\nlock_type="file"\ntmp_dir="%s/tmp"\nruntime="%s/crun"\n' "$PWD" "$PWD" >> containers.conf
# crun refuses a machine that has both versions of cgroups mounted, even when it is to use neither.
cat > crun <<'END'
#!/bin/sh
exec unshare --mount sh -c 'umount /sys/fs/cgroup/unified 2>/dev/null; exec crun "$@"' crun "$@"
END
chmod +x crun
tar -C root -cf root.tar . && podman import --quiet root.tar localhost/busybox
"#;

fn shell(site: &Site, script: &str) -> String {
    let output = Command::new("sh")
        .args(["-ec", script])
        .current_dir(site.path(""))
        .envs(site.env.iter().cloned())
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn site_with_podman() -> Site {
    let mut site = Site::without_server();
    site.env = vec![
        ("CONTAINERS_CONF", site.path("containers.conf").into()),
        ("CONTAINERS_STORAGE_CONF", site.path("storage.conf").into()),
    ];
    shell(&site, SET_UP);
    site.configure(&format!("{ONE_NODE}local: {{container_runtime: podman}}"));
    site.start();
    site
}

#[test]
#[ignore = "needs root and Podman"]
fn podman_runs_a_batch_script_and_its_steps_in_an_image_with_no_c_library() {
    let site = site_with_podman();
    site.write(
        "job.sh",
        "#!/bin/sh\n#SBATCH -N2\n[ -e /usr/bin ] || srun sh -c 'echo task $ALLOT_WORKER >$SLURM_PROCID'\nsqueue -ho %T",
    );
    assert_eq!(site.allot("run --image localhost/busybox job.sh"), "RUNNING\n");
    assert_eq!([site.read("0"), site.read("1")], ["task 0\n", "task 1\n"]);
}

#[test]
#[ignore = "needs root and Podman"]
fn podman_runs_an_image_in_the_jobs_folder_with_only_its_env() {
    let mut site = site_with_podman();
    site.env.push(("INHERITED", "x".into()));
    site.write("input", "from the host\n");
    let said = site.try_allot(
        "run --image localhost/busybox --env 'STATED=a b' -- sh -c 'cat input; env; [ -e /usr/bin ] || exit 3'",
    );
    assert_eq!(said.code, 3, "{}{}", said.out, said.err);
    assert_says(&said.out, &["from the host\n", "STATED=a b\n", "ALLOT_JOB_ID=1\n"]);
    assert!(!said.out.contains("INHERITED"));

    let failed = site.try_allot("run --image localhost/busybox -- no-such-program");
    assert!(failed.code > 0 && failed.err.contains("No such file"), "{}", failed.err);

    let id = site.submit("--image localhost/busybox --grace 1s --env STATED=x", "echo ready; sleep 600");
    site.await_log(&id, "ready");
    let beside = site.try_allot(&format!("exec {id} -- sh -c 'cat input; echo $STATED; [ -e /usr/bin ] || exit 3'"));
    assert_eq!((beside.code, &*beside.out), (3, "from the host\nx\n"), "{}", beside.err);
    assert_says(&site.refusal("submit --image=--privileged -- true"), &["not an image"]);
}

#[test]
#[ignore = "needs root and Podman"]
fn podman_containers_get_sigterm_then_sigkill_and_are_removed() {
    let mut site = site_with_podman();
    let wrapped = |trap: &str| {
        format!(
            "trap : TERM; sh -c 'trap \"{trap}\" TERM; echo ready; while :; do sleep 0.05; done' & while ! wait; do :; done"
        )
    };
    let polite = site.submit("--image localhost/busybox --grace 2m", &wrapped("echo bye; exit"));
    let stubborn = site.submit("--image localhost/busybox --grace 300ms", &wrapped(":"));
    [&polite, &stubborn].into_iter().for_each(|id| site.await_log(id, "ready"));
    site.crash();
    site.start();
    site.allot("cancel --all");
    site.await_state(&polite, "cancelled");
    assert_says(&site.logs(&polite), &["bye"]);
    assert_eq!(site.await_state(&stubborn, "cancelled")["exit_code"], 137);
    assert_eq!(shell(&site, "podman ps --all --quiet"), "");
}
