//! The name of a job that gives none.

use super::JobFile;
use crate::limits;
use crate::value::Words;

/// These run another program, which says more of the job than they do. A version may follow the name, as in `python3.12`.
const LAUNCHERS: [&str; 22] = [
    "accelerate",
    "bash",
    "conda",
    "dash",
    "deepspeed",
    "env",
    "ipython",
    "julia",
    "mamba",
    "micromamba",
    "mpiexec",
    "mpirun",
    "node",
    "perl",
    "pixi",
    "poetry",
    "python",
    "Rscript",
    "sh",
    "torchrun",
    "uv",
    "zsh",
];
const SCRIPT_ENDINGS: [&str; 7] = [".py", ".sh", ".bash", ".R", ".jl", ".js", ".pl"];
/// These modules are launchers too.
const LAUNCHER_MODULES: [&str; 2] = ["torch.distributed.", "accelerate."];

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Finds the script or the Python module among a launcher's arguments.
fn script<'a>(arguments: &[&'a str]) -> Option<&'a str> {
    for (index, word) in arguments.iter().enumerate() {
        let is_plain = !word.starts_with('-') && word.chars().all(|c| c.is_alphanumeric() || "._-/".contains(c));
        let is_module =
            index > 0 && arguments[index - 1] == "-m" && !LAUNCHER_MODULES.iter().any(|it| word.starts_with(it));
        if is_plain && (is_module || SCRIPT_ENDINGS.iter().any(|ending| word.ends_with(ending))) {
            return Some(base_name(word));
        }
    }
    None
}

impl JobFile {
    /// Returns the name of the job's script, or else that of its program.
    pub fn default_name(&self) -> String {
        let words: Vec<&str> = Words::of(&self.command).iter().flat_map(|word| word.split_whitespace()).collect();
        let program = words.first().map_or("", |path| base_name(path));
        let is_launcher = LAUNCHERS.contains(&program.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.'));
        let name = if is_launcher { script(&words[1..]).unwrap_or(program) } else { program };
        let name: String = name.chars().filter(|c| !c.is_control()).take(limits::NAME_CHARS).collect();
        if name.is_empty() { "job".to_owned() } else { name }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_named_after_what_its_launchers_run() {
        for (command, name) in [
            ("/opt/bin/python3.12 -u src/train.py --config a.py", "train.py"),
            ("torchrun --nproc-per-node 2 -m pkg.fit", "pkg.fit"),
            ("python -m torch.distributed.run train.py", "train.py"),
            ("uv run --with x accelerate launch --config=c.py fit.py", "fit.py"),
            ("bash -c python eval.py | tee log", "eval.py"),
            ("python -c print('a.py')", "python"),
            ("cat notes.py", "cat"),
            ("", "job"),
        ] {
            let command = Some(Words::Many(command.split(' ').map(str::to_owned).collect()));
            assert_eq!(JobFile { command, ..JobFile::default() }.default_name(), name);
        }
    }
}
