//! Having a pod's signals reach its program, from an image that holds nothing of ours.
//!
//! A kubelet signals only a container's main process, which is often a shell or a launcher. So a `preStop` hook stops
//! the processes in its place. That also serves a drain, and needs no server. In an image with no `sh` the hook fails,
//! and the kubelet sends SIGTERM as usual.

use std::sync::LazyLock;

use allot_core::Span;
use allot_executor::{HELPERS, LAUNCHERS, RANK_THREADS, SHELLS, Signalling, TASK_RUNNERS};
use k8s_openapi::api::core::v1::{ExecAction, LifecycleHandler, PodSpec};

/// What a warning prints if no process took it.
pub const NOBODY: &str = "nobody";
/// The index of the hook's argument that selects its mode: `stop`, `warn` or `kill`.
const MODE: usize = 4;

static SCRIPT: LazyLock<String> = LazyLock::new(|| compact(include_str!("stop.sh")));

/// Strips a script's comments and indents, since every pod holds a copy.
pub fn compact(script: &str) -> String {
    let lines = script.lines().map(str::trim);
    lines.filter(|line| !line.is_empty() && !line.starts_with('#')).collect::<Vec<_>>().join("\n")
}

fn hook(Signalling { signal, to, ends_at_warning }: Signalling, grace: Span) -> Vec<String> {
    let number = (signal as u8).to_string();
    let hundredths = grace.0.div_ceil(10).to_string();
    let command = ["sh", "-c", &SCRIPT, "allot-stop", "stop", signal.name(), &number, to.name(), &hundredths];
    command
        .into_iter()
        .chain([SHELLS, LAUNCHERS, TASK_RUNNERS, HELPERS, RANK_THREADS, &ends_at_warning.to_string()])
        .map(str::to_owned)
        .collect()
}

/// Returns a pod's hook as the command to `warn` or to `kill` the pod, or `None` if it has no hook of ours.
pub fn hook_in_mode(spec: &PodSpec, mode: &str) -> Option<Vec<String>> {
    let hook = spec.containers.first()?.lifecycle.as_ref()?.pre_stop.as_ref()?.exec.as_ref()?.command.as_ref()?;
    let start = hook.iter().rposition(|word| word == "allot-stop")?.checked_sub(MODE - 1)?;
    let mut command = hook[start..].to_vec();
    *command.get_mut(MODE)? = mode.to_owned();
    Some(command)
}

/// Returns a command prefix that runs a template's own hook, and then the command that follows the prefix.
fn template_first(theirs: LifecycleHandler) -> Vec<String> {
    let sleep = theirs.sleep.map(|sleep| vec!["sleep".to_owned(), sleep.seconds.to_string()]);
    let Some(command) = theirs.exec.and_then(|exec| exec.command).or(sleep) else { return Vec::new() };
    let words: Vec<_> = (1..=command.len()).map(|at| format!("\"${{{at}}}\"")).collect();
    let script = format!("{}; shift {}; exec \"$@\"", words.join(" "), command.len());
    ["sh".to_owned(), "-c".to_owned(), script, "sh".to_owned()].into_iter().chain(command).collect()
}

/// Adds our `preStop` hook to a pod, and keeps its program from being process 1.
pub fn add_stop_hook(spec: &mut PodSpec, signalling: Signalling, grace: Span) {
    // Process 1 can be neither paused nor ended from inside its container, so the program must not be that. Shared
    // processes would show a job its sidecars' secrets, so beside those a shell takes the place.
    let sidecars = spec.init_containers.iter().flatten().filter(|container| container.restart_policy.is_some()).count();
    let is_alone = spec.containers.len() + sidecars == 1;
    let has_other_init = spec.host_pid == Some(true) || *spec.share_process_namespace.get_or_insert(is_alone);
    let main = &mut spec.containers[0];
    if !has_other_init {
        let shell = ["sh", "-c", r#""$$@"; exit $$?"#, "allot"].map(str::to_owned);
        main.command.get_or_insert_default().splice(..0, shell);
    }
    let pre_stop = &mut main.lifecycle.get_or_insert_default().pre_stop;
    // A container has one hook, and no shell can be relied on to make a request.
    if pre_stop.as_ref().is_none_or(|theirs| theirs.http_get.is_none()) {
        let command = [pre_stop.take().map(template_first).unwrap_or_default(), hook(signalling, grace)].concat();
        *pre_stop = Some(LifecycleHandler { exec: Some(ExecAction { command: Some(command) }), ..Default::default() });
    }
}
