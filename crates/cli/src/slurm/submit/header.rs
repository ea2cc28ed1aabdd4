//! Reading a batch script's `#SBATCH` lines, by sbatch's own rules.

use allot_api::limits;
use allot_core::refusal::quoted;
use allot_core::units::bytes;
use anyhow::{Result, bail, ensure};

use crate::slurm::options::{MISUSE, Options, SBATCH};
use crate::slurm::{Exit, getopt};

/// A batch script, as bytes that a shell can run.
pub struct Script {
    pub name: String,
    pub text: Vec<u8>,
}

/// Splits what follows `#SBATCH`. A backslash protects a quote or a `#`, and no space. An empty word ends the line.
fn split(line: &str) -> Option<Vec<String>> {
    let mut words = vec![String::new()];
    let mut quote = None;
    let mut is_escaped = false;
    let mut is_in_word = false;
    for c in line.chars() {
        let was_escaped = std::mem::take(&mut is_escaped);
        match c {
            _ if c.is_whitespace() && quote.is_none() => {
                if std::mem::take(&mut is_in_word) {
                    words.push(String::new());
                }
                continue;
            }
            _ if was_escaped => words.last_mut()?.push(c),
            '\\' => is_escaped = true,
            '#' if quote.is_none() => break,
            '"' | '\'' if quote.is_none() => quote = Some(c),
            _ if quote == Some(c) => quote = None,
            _ => words.last_mut()?.push(c),
        }
        is_in_word = true;
    }
    quote.is_none().then(|| words.into_iter().take_while(|word| !word.is_empty()).collect())
}

fn directive(line: &str) -> Option<&str> {
    line.strip_prefix("#SBATCH").or_else(|| line.strip_prefix("#SLURM "))
}

fn is_command(line: &str) -> bool {
    !line.trim().is_empty() && !line.trim_start().starts_with('#')
}

impl Script {
    /// Takes a script as an editor on any system may have saved it.
    pub fn new(name: &str, saved: &[u8]) -> Result<Script> {
        let most = bytes(limits::SCRIPT_BYTES as u64);
        ensure!(saved.len() <= limits::SCRIPT_BYTES, "{name} is over {most} long; have it call another for the bulk");
        ensure!(!saved.contains(&0), "{name} has a NUL, so it is no script; save it as UTF-8, or use --wrap");
        let saved = saved.strip_prefix("\u{feff}".as_bytes()).unwrap_or(saved);
        let line_end = if saved.contains(&b'\n') { b'\n' } else { b'\r' };
        let lines: Vec<_> =
            saved.split(|&byte| byte == line_end).map(|it| it.strip_suffix(b"\r").unwrap_or(it)).collect();
        Ok(Script { name: name.to_owned(), text: lines.join(&b'\n') })
    }

    /// Whether its header has a directive. Those after the first command may be another script's, which this one writes.
    pub fn has_options(&self) -> bool {
        let text = String::from_utf8_lossy(&self.text);
        text.lines().take_while(|line| !is_command(line)).any(|line| directive(line).is_some())
    }

    pub fn options(&self) -> Result<Options> {
        let name = &self.name;
        let mut words = Vec::new();
        let mut line_of_word = Vec::new();
        let text = String::from_utf8_lossy(&self.text);
        for (number, line) in (1..).zip(text.lines()).take_while(|(_, line)| !is_command(line)) {
            let Some(rest) = directive(line) else { continue };
            let Some(more) = split(rest) else { bail!("{name}, line {number}: a quote is not closed; close it") };
            let starts_component = |word: &String| ["hetjob", "packjob", ":"].contains(&&*word.to_lowercase());
            if more.iter().any(starts_component) {
                bail!("{name}, line {number}: allot has no heterogeneous jobs; ask for the same on every node");
            }
            words.extend(more);
            line_of_word.resize(words.len(), number);
        }
        let place = |at: usize| format!("{name}, line {}", line_of_word[at]);
        let parsed =
            getopt::parse(SBATCH, &words, true).map_err(|it| Exit(MISUSE, format!("{}: {it}", place(it.at))))?;
        let mut options = Options::default();
        options.add(parsed.options, |at| format!("{}, ", place(at)))?;
        if let Some(stray) = parsed.operands.first() {
            let place = place(words.len() - parsed.operands.len());
            bail!(Exit(MISUSE, format!("{place}: {} is no option; write one such as --time=60", quoted(stray))));
        }
        if !options.has("ignore-pbs")
            && words.is_empty()
            && text.lines().any(|it| it.starts_with("#PBS") || it.starts_with("#BSUB"))
        {
            bail!("{name} has only #PBS or #BSUB lines, which allot does not read; rewrite them, or give --ignore-pbs");
        }
        Ok(options)
    }

    /// Returns a sentence for each thing in it that probably does not do what its author means.
    pub fn remarks(&self, nodes: u32) -> Vec<String> {
        let name = &self.name;
        let text = String::from_utf8_lossy(&self.text);
        let header = text.lines().take_while(|line| !is_command(line)).count();
        let is_unread = |&(at, line): &(usize, &str)| {
            directive(line.trim_start()).is_some() && (at >= header || directive(line).is_none())
        };
        let unread = text.lines().enumerate().find(is_unread).map(|(at, _)| {
            format!("{name}, line {}: an #SBATCH line is ignored if it is indented, or after the first command", at + 1)
        });
        let mut words =
            text.lines().filter(|line| is_command(line)).flat_map(|it| it.split(|c: char| !c.is_alphanumeric()));
        let idle = (nodes > 1 && !words.any(|word| ["srun", "mpirun", "mpiexec"].contains(&word))).then(|| {
            format!("{name} runs only on the first of its {nodes} nodes, and never calls srun; put `srun` before the command that is to run on all")
        });
        unread.into_iter().chain(idle).collect()
    }
}
