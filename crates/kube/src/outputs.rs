//! Keeping the files that a worker makes in its snapshot's folder, which goes with its pod.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use allot_api::job::POD_FOLDER;
use allot_core::WorkerId;
use allot_core::refusal::quoted;
use allot_executor::archives::{for_each_entry, visit_entries};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use tar::{Builder, Entry, EntryType, Header};

/// How many files are ranked by their age, if there is a limit.
const MOST_RANKED: usize = 100_000;
const LONGEST_LINE: u64 = 8 << 10;
const LIST_BYTES: usize = 32 << 20;
const LEFT_OUT_NAMED: usize = 1000;
const MOST_LINKS_FOLLOWED: usize = 40;

/// Prints the modification time, the size and the path of each file below the present folder, if its path is one line.
pub const LIST_FILES: &str = "find . \\( -type f -o -type l \\) ! -path '*\n*' -exec stat -c '%Y %s %n' {} +";
/// Prints the other files' paths, each ending in a NUL.
pub const LIST_OTHER_FILES: &str = "find . \\( -type f -o -type l \\) -path '*\n*' -print0";
/// Packs the files that standard input names, in one archive or several. GNU tar would otherwise read a backslash as an escape.
pub const PACK_FILES: &str = "tar --version 2>&- | grep -q GNU && set -- --no-unquote; xargs -0 -r tar \"$@\" -cf -";

/// Returns the name of a worker's archive. Each attempt replaces the last one's.
pub fn archive_name(worker: WorkerId) -> String {
    format!("outputs/{}/{}", worker.job, worker.worker)
}

/// Returns the name under which the list of the files that a worker has deleted is stored.
pub fn deletions_name(worker: WorkerId) -> String {
    format!("{}/deleted", archive_name(worker))
}

/// How many files are to be kept, and those that do not fit in an administrator's limit.
#[derive(Clone, Default)]
pub struct Choice {
    pub kept: usize,
    /// The files that it was given and has deleted, each name ending in a NUL.
    pub deleted: Vec<u8>,
    pub left_out: usize,
    /// Some of those, whose versions from an earlier attempt are kept in their place.
    pub outgrown: BTreeSet<PathBuf>,
    pub largest_left_out: (u64, String),
}

impl Choice {
    fn keep(&mut self, name: &[u8], names: &mut dyn Write) -> io::Result<()> {
        self.kept += 1;
        names.write_all(&with_nul(name))
    }

    fn leave_out(&mut self, size: u64, name: &[u8]) {
        self.left_out += 1;
        if self.outgrown.len() < LEFT_OUT_NAMED {
            self.outgrown.insert(plain(Path::new(OsStr::from_bytes(name))));
        }
        if size >= self.largest_left_out.0 {
            self.largest_left_out = (size, String::from_utf8_lossy(name).trim_start_matches("./").to_owned());
        }
    }
}

fn parse_line(line: &[u8]) -> Option<(i64, u64, &[u8])> {
    let mut fields = line.strip_suffix(b"\n")?.splitn(3, |&byte| byte == b' ');
    let mut text = || str::from_utf8(fields.next()?).ok();
    let (time, size) = (text()?.parse().ok()?, text()?.parse().ok()?);
    Some((time, size, fields.next().filter(|name| name.starts_with(b"./"))?))
}

/// Writes the names of the files that have changed, each ending in a NUL. `lists` has two from [`LIST_FILES`] and one from
/// [`LIST_OTHER_FILES`], with empty lines between them. Under a limit the newest go first, since a checkpoint is newer
/// than the data that was fetched for it.
pub fn choose(lists: impl Read, limit: Option<u64>, names: &mut dyn Write) -> io::Result<Choice> {
    let mut lists = BufReader::new(lists);
    let mut next = |end: u8| {
        let mut line = Vec::new();
        (&mut lists).take(LONGEST_LINE).read_until(end, &mut line)?;
        io::Result::Ok(Some(line).filter(|line| line.len() > 1))
    };
    let (mut given, mut given_bytes) = (BTreeMap::new(), 0);
    while let Some(line) = next(b'\n')? {
        given_bytes += line.len();
        if let Some((time, size, name)) = parse_line(&line).filter(|_| given_bytes < LIST_BYTES) {
            given.insert(name.to_vec(), (time, size));
        }
    }
    let (mut choice, mut newest) = (Choice::default(), BinaryHeap::new());
    while let Some(line) = next(b'\n')? {
        let (time, size, name) = parse_line(&line).ok_or_else(|| io::Error::other("their list is malformed"))?;
        match limit {
            _ if given.remove(name) == Some((time, size)) => {}
            None => choice.keep(name, names)?,
            Some(limit) if size > limit => choice.leave_out(size, name),
            Some(_) => newest.push((Reverse(time), size, name.to_vec())),
        }
        if newest.len() > MOST_RANKED
            && let Some((_, size, name)) = newest.pop()
        {
            choice.leave_out(size, &name);
        }
    }
    while let Some(mut name) = next(0)? {
        name.pop();
        // Its size is not known.
        if limit.is_some() {
            choice.leave_out(0, &name);
        } else {
            choice.keep(&name, names)?;
        }
    }
    let mut room = limit.unwrap_or(0);
    for (_, size, name) in newest.into_sorted_vec() {
        match room.checked_sub(size) {
            Some(rest) => {
                room = rest;
                choice.keep(&name, names)?;
            }
            None => choice.leave_out(size, &name),
        }
    }
    choice.deleted = given.keys().flat_map(|name| with_nul(name)).collect();
    Ok(choice)
}

fn with_nul(name: &[u8]) -> Vec<u8> {
    [name, b"\0"].concat()
}

fn plain(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.strip_prefix(POD_FOLDER).unwrap_or(path).components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir if plain.file_name().is_some() => _ = plain.pop(),
            _ => plain.push(part),
        }
    }
    plain
}

fn header_like(entry: &Entry<impl Read>, kind: EntryType) -> io::Result<Header> {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(entry.header().mode()? & 0o777);
    header.set_mtime(entry.header().mtime()?);
    header.set_size(if kind.is_file() { entry.size() } else { 0 });
    Ok(header)
}

/// Writes a pod's archive afresh, within the limit. The `tar` that made it is the image's, and so may be anything. The
/// choice is known only once all has been packed.
pub fn rewrite(
    packed: impl Read,
    choice: impl FnOnce() -> io::Result<Choice>,
    limit: Option<u64>,
    earlier: Option<impl Read>,
    to: &mut dyn Write,
) -> io::Result<()> {
    let (limit, most_files) = limit.map_or((u64::MAX, usize::MAX), |limit| (limit, MOST_RANKED));
    // Checkpoints hardly shrink, and the pod holds its GPUs meanwhile.
    let mut kept = Builder::new(GzEncoder::new(to, Compression::none()));
    let (mut size, mut count) = (0_u64, 0);
    visit_entries(packed, true, |entry| {
        (size, count) = (size.saturating_add(entry.size()), count + 1);
        if size > limit || count > most_files {
            return Err(io::Error::other("they have grown while they were read"));
        }
        let (kind, path) = (entry.header().entry_type(), plain(&entry.path()?));
        let mut header = header_like(entry, kind)?;
        match (kind, entry.link_name()?.map(|target| target.into_owned())) {
            (EntryType::Regular, _) => kept.append_data(&mut header, path, entry),
            (EntryType::Link, Some(target)) => kept.append_link(&mut header, path, plain(&target)),
            (EntryType::Symlink, Some(target)) => kept.append_link(&mut header, path, target),
            _ => Ok(()),
        }
    })?;
    let Choice { kept: files, outgrown, .. } = choice()?;
    if count < files {
        return Err(io::Error::other("their archive was cut short"));
    }
    // An old checkpoint is better than none.
    if let Some(earlier) = earlier.filter(|_| !outgrown.is_empty()) {
        let mut room = limit;
        for_each_entry(GzDecoder::new(earlier), |entry| {
            let path = entry.path()?.into_owned();
            if entry.header().entry_type().is_file() && outgrown.contains(&path) && entry.size() <= room {
                room -= entry.size();
                kept.append_data(&mut header_like(entry, EntryType::Regular)?, path, entry)?;
            }
            Ok(())
        })?;
    }
    kept.into_inner()?.finish().map(drop)
}

/// The links in an archive.
#[derive(Default)]
pub struct Links {
    symbolic: BTreeMap<PathBuf, PathBuf>,
    /// Each file's further names.
    hard: BTreeMap<PathBuf, Vec<PathBuf>>,
}

impl Links {
    pub fn of(outputs: impl Read) -> io::Result<Links> {
        let mut links = Links::default();
        for_each_entry(GzDecoder::new(outputs), |entry| {
            match (entry.path()?.into_owned(), entry.link_name()?.map(|target| target.into_owned())) {
                (path, Some(target)) if entry.header().entry_type().is_symlink() => {
                    _ = links.symbolic.insert(path, target)
                }
                (path, Some(target)) => links.hard.entry(target).or_default().push(path),
                (_, None) => {}
            }
            Ok(())
        })?;
        Ok(links)
    }

    fn resolve(&self, path: &Path) -> PathBuf {
        let follow = |path: &PathBuf| {
            let (link, target) = path.ancestors().find_map(|above| self.symbolic.get_key_value(above))?;
            Some(plain(&link.with_file_name("").join(target).join(path.strip_prefix(link).ok()?)))
        };
        std::iter::successors(Some(plain(path)), follow).take(MOST_LINKS_FOLLOWED).last().unwrap_or_default()
    }
}

/// Writes one path of the kept outputs, as a running worker would pack it.
pub fn pack_path(outputs: impl Read, links: &Links, given: &str, to: &mut dyn Write) -> io::Result<()> {
    let wanted = links.resolve(Path::new(given));
    // Nothing is written before something is found, so that a missing path is a plain refusal.
    let (mut to, mut packed) = (Some(to), None);
    for_each_entry(GzDecoder::new(outputs), |entry| {
        let (kind, path) = (entry.header().entry_type(), entry.path()?.into_owned());
        let all = [&path].into_iter().chain(links.hard.get(&path).into_iter().flatten());
        let mut names = all.filter_map(|name| name.strip_prefix(&wanted).ok());
        let Some(first) = names.next().filter(|_| !kind.is_hard_link()) else { return Ok(()) };
        let is_alone = first == Path::new("");
        if let Some(to) = to.take() {
            let packed = packed.insert(Builder::new(to));
            if !is_alone {
                let mut folder = header_like(entry, EntryType::Directory)?;
                folder.set_mode(0o755);
                packed.append_data(&mut folder, "./", io::empty())?;
            }
        }
        let Some(packed) = &mut packed else { return Ok(()) };
        let first = if is_alone { Path::new(wanted.file_name().unwrap_or_default()) } else { first };
        let (mut header, link) = (header_like(entry, kind)?, header_like(entry, EntryType::Link)?);
        match entry.link_name()?.map(|target| target.into_owned()) {
            Some(target) => packed.append_link(&mut header, first, target)?,
            None => packed.append_data(&mut header, first, entry)?,
        }
        names.try_for_each(|name| packed.append_link(&mut link.clone(), name, first))
    })?;
    let missing = || {
        io::Error::other(format!(
            "{} is not among the new and changed files that were kept from its pod",
            quoted(given)
        ))
    };
    packed.ok_or_else(missing)?.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    const LISTS: &str = "1 5 ./code\n1 5 ./edited\n1 5 ./gone\n\n\
        1 5 ./code\n2 5 ./edited\n3 60 ./data\n9 60 ./check point\n9 9999999999 ./huge\n\n./two\nlines\0";

    #[test]
    fn under_a_limit_the_newest_changes_are_kept_and_the_rest_are_counted() {
        let mut names = Vec::new();
        let choice = choose(LISTS.as_bytes(), Some(100), &mut names).unwrap();
        assert_eq!(String::from_utf8(names).unwrap(), "./check point\0./edited\0");
        assert_eq!(choice.deleted, b"./gone\0");
        assert_eq!((choice.left_out, choice.largest_left_out), (3, (9_999_999_999, "huge".to_owned())));
    }

    #[test]
    fn with_no_limit_every_change_is_kept() {
        let mut names = Vec::new();
        choose(LISTS.as_bytes(), None, &mut names).unwrap();
        assert_eq!(String::from_utf8(names).unwrap(), "./edited\0./data\0./check point\0./huge\0./two\nlines\0");
        let many: String = (0..=MOST_RANKED).map(|number| format!("1 1 ./{number}\n")).collect();
        assert_eq!(choose(format!("\n{many}\n").as_bytes(), None, &mut io::sink()).unwrap().kept, MOST_RANKED + 1);
    }
}
