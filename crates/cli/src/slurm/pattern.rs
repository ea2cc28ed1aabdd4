//! The patterns of `--output`, `--error` and `--input`.

/// What `%a` stands for outside an array.
pub const NO_INDEX: u32 = 4_294_967_294;

/// What the patterns stand for.
#[derive(Clone, Copy, Default)]
pub struct Names<'a> {
    pub job: u64,
    /// The array's id and the member's index.
    pub member: Option<(u64, u32)>,
    pub name: &'a str,
    pub user: &'a str,
    pub restarts: u32,
    /// This is `None` for the script.
    pub step: Option<u32>,
    pub task: u32,
    pub node_index: usize,
    pub node: &'a str,
}

impl Names<'_> {
    pub fn default_pattern(&self) -> &'static str {
        if self.member.is_some() { "slurm-%A_%a.out" } else { "slurm-%j.out" }
    }

    pub fn expand(&self, pattern: &str) -> String {
        if pattern.contains('\\') {
            return pattern.split("\\\\").map(|part| part.replace('\\', "")).collect::<Vec<_>>().join("\\");
        }
        let mut path = String::new();
        let mut rest = pattern;
        while let Some((before, after)) = rest.split_once('%') {
            path += before;
            let tail = after.trim_start_matches(|c: char| c.is_ascii_digit());
            let width = after[..after.len() - tail.len()].parse().unwrap_or(0usize).min(10);
            let padded = |number: u64| format!("{number:0width$}");
            let value = match tail.chars().next() {
                Some('%') => "%".to_owned(),
                Some('j') => padded(self.job),
                Some('J') => padded(self.job) + &self.step.map(|step| format!(".{step}")).unwrap_or_default(),
                Some('A') => padded(self.member.map_or(self.job, |(array, _)| array)),
                Some('a') => padded(self.member.map_or(NO_INDEX, |(_, index)| index).into()),
                Some('s') => self.step.map_or("batch".to_owned(), |step| padded(step.into())),
                Some('t') => padded(self.task.into()),
                Some('n') => padded(self.node_index as u64),
                Some('r') => padded(self.restarts.into()),
                Some('N') => self.node.to_owned(),
                Some('x') => self.name.to_owned(),
                Some('u') => self.user.to_owned(),
                _ => {
                    path.push('%');
                    rest = after;
                    continue;
                }
            };
            path += &value;
            rest = &tail[1..];
        }
        path + rest
    }
}
