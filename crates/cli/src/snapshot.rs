//! Deciding whether a job needs a snapshot, packing its folder, and uploading that.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, IsTerminal, Read, Seek};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};

use allot_api::admin::ServerStatus;
use allot_api::job::{JobFile, POD_FOLDER};
use allot_api::limits::{SNAPSHOT_BYTES, SNAPSHOT_FILES};
use allot_api::status::JobStatus;
use allot_api::value::Words;
use allot_core::RefusalKind;
use allot_core::refusal::quoted;
use allot_core::units::{bytes, count};
use anyhow::{Context, Result, bail, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use futures_util::StreamExt;
use reqwest::Method;
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

use crate::client::{Client, has_code};
use crate::output;

/// A folder that is past the limit is surveyed for this much longer, to name its largest parts.
const SURVEY_TIME: Duration = Duration::from_secs(1);
const PARTS_NAMED: usize = 4;
const PROGRESS_EVERY: Duration = Duration::from_secs(1);

/// Returns the files in a folder that a command names, also as an option's value, a module or a word of a script.
fn named_files(argv: &[String], folder: &Path) -> Vec<PathBuf> {
    let mut words: Vec<String> = argv.iter().flat_map(|word| shlex::split(word).unwrap_or_default()).collect();
    words.extend_from_slice(argv);
    let modules = words.windows(2).filter(|pair| pair[0] == "-m").map(|pair| pair[1].replace('.', "/"));
    let modules = modules.flat_map(|module| [format!("{module}.py"), format!("{module}/__main__.py")]);
    let modules = modules.chain(words.iter().any(|word| word == "make").then(|| "Makefile".to_owned()));
    // A bare program is looked for on the PATH.
    let plain = words.iter().filter(|word| Some(*word) != argv.first() || word.contains(['/', '.']));
    let plain = plain.filter_map(|word| word.trim_end_matches(';').rsplit('=').next()).map(str::to_owned);
    let paths = plain
        .chain(modules)
        .map(|word| Path::new(&word).components().filter(|part| *part != Component::CurDir).collect());
    let is_inside = |path: &PathBuf| path.components().all(|part| matches!(part, Component::Normal(_)));
    paths.filter(is_inside).filter(|path| folder.join(path).is_file()).collect()
}

/// Whether a job names a file that its worker would not have.
async fn needs_one(client: &Client, job: &JobFile, folder: &Path) -> Result<bool> {
    if job.workdir.is_some() || named_files(Words::of(&job.command), folder).is_empty() {
        return Ok(false);
    }
    let server: ServerStatus = match client.get(&["server"]).await {
        // An application master may not ask, and its children get its own snapshot.
        Err(error) if has_code(&error, RefusalKind::Forbidden) => return Ok(false),
        server => server?,
    };
    Ok(server.executor == "kubernetes" && !server.shared_folders.iter().any(|shared| folder.starts_with(shared)))
}

/// Lists what goes into the snapshot, in an order that does not change.
fn list(folder: &Path, tracked: Vec<PathBuf>) -> Result<BTreeMap<PathBuf, Metadata>> {
    let mut walk = ignore::WalkBuilder::new(folder);
    walk.hidden(false).ignore(false).git_global(false).git_exclude(false).add_custom_ignore_filename(".allotignore");
    // As in git, the files of the folders above count only within a repository.
    let is_in_repository = crate::git::is_in_repository(folder);
    walk.require_git(is_in_repository).parents(is_in_repository);
    walk.filter_entry(|entry| entry.file_name() != ".git" && entry.file_name() != ".allot");
    let (mut files, mut parts) = (BTreeMap::new(), BTreeMap::<PathBuf, (u64, usize)>::new());
    let (mut size, mut entries, mut too_large_since) = (0, 0, None);
    let walked = walk.build().skip(1).map(|entry| entry.map(ignore::DirEntry::into_path));
    for path in walked.chain(tracked.into_iter().map(Ok)) {
        let path = path.context("the folder cannot be copied; name what cannot be read in .allotignore")?;
        let (metadata, path) = (path.symlink_metadata()?, path.strip_prefix(folder)?);
        let length = if metadata.is_file() { metadata.len() } else { 0 };
        let part = parts.entry(path.iter().take(1).collect()).or_default();
        *part = (part.0 + length, part.1 + 1);
        (size, entries) = (size + length, entries + 1);
        if size > SNAPSHOT_BYTES || entries > SNAPSHOT_FILES {
            if too_large_since.get_or_insert_with(Instant::now).elapsed() > SURVEY_TIME {
                break;
            }
        } else if metadata.is_file() || metadata.is_dir() || metadata.is_symlink() {
            files.insert(path.to_owned(), metadata);
        }
    }
    if too_large_since.is_some() {
        let mut parts = Vec::from_iter(parts);
        parts.sort_by_key(|&(_, (size, files))| {
            std::cmp::Reverse(size.max(files as u64 * (SNAPSHOT_BYTES / SNAPSHOT_FILES)))
        });
        let describe = |(name, (size, files)): &(PathBuf, _)| {
            format!("{} ({}, {})", name.display(), bytes(*size), count(*files, "file"))
        };
        bail!(
            "{} is too large for a snapshot, which may have {} and {SNAPSHOT_FILES} files; its largest parts are {}; name \
             what the job does not need in .allotignore, or give --snapshot=false",
            folder.display(),
            bytes(SNAPSHOT_BYTES),
            parts.iter().take(PARTS_NAMED).map(describe).collect::<Vec<_>>().join(", "),
        );
    }
    ensure!(!files.is_empty(), "{} has no files for a snapshot; check .gitignore and .allotignore", folder.display());
    Ok(files)
}

/// Returns a link's target. One that leaves the folder is made absolute, so that it leads to the same place from the copy.
fn link_target(folder: &Path, link: &Path) -> io::Result<PathBuf> {
    let target = fs::read_link(folder.join(link))?;
    let ups = target.components().take_while(|part| *part == Component::ParentDir).count();
    let leaves = ups >= link.components().count();
    Ok(if leaves { folder.join(link).with_file_name("").join(target) } else { target })
}

fn append(archive: &mut Builder<impl io::Write>, folder: &Path, path: &Path, metadata: &Metadata) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_mode(metadata.mode() & 0o777);
    header.set_size(0);
    if metadata.is_symlink() {
        header.set_entry_type(EntryType::Symlink);
        return archive.append_link(&mut header, path, link_target(folder, path)?);
    } else if metadata.is_dir() {
        header.set_entry_type(EntryType::Directory);
        return archive.append_data(&mut header, path, io::empty());
    }
    // It is read whole first, since its size may change meanwhile.
    let mut data = Vec::new();
    let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW).open(folder.join(path))?;
    file.take(SNAPSHOT_BYTES).read_to_end(&mut data)?;
    header.set_size(data.len() as u64);
    header.set_mtime(metadata.mtime().max(1) as u64);
    archive.append_data(&mut header, path, &data[..])
}

/// Says how far a slow step has come.
struct Progress {
    what: &'static str,
    done: u64,
    total: u64,
    told: Instant,
}

impl Progress {
    fn new(what: &'static str, total: u64) -> Progress {
        Progress { what, done: 0, total, told: Instant::now() }
    }

    fn add(&mut self, amount: u64) {
        self.done += amount;
        if self.told.elapsed() >= PROGRESS_EVERY * if io::stderr().is_terminal() { 1 } else { 5 } {
            self.told = Instant::now();
            output::note(&format!("{} the snapshot: {} of {}", self.what, bytes(self.done), bytes(self.total)));
        }
    }
}

/// Returns the archive and its id.
fn pack(folder: &Path, files: &BTreeMap<PathBuf, Metadata>) -> Result<(File, String)> {
    let size = |metadata: &Metadata| if metadata.is_file() { metadata.len() } else { 0 };
    let total = files.values().map(size).sum();
    output::note(&format!(
        "taking a snapshot of {}: {}, {}",
        folder.display(),
        count(files.len(), "file"),
        if total < 1024 { count(total as usize, "byte") } else { bytes(total) }
    ));
    let mut progress = Progress::new("packing", total);
    let mut archive = Builder::new(GzEncoder::new(BufWriter::new(tempfile::tempfile()?), Compression::fast()));
    for (path, metadata) in files {
        let remedy = || format!("{} cannot be copied; mend that, or name it in .allotignore", path.display());
        append(&mut archive, folder, path, metadata).with_context(remedy)?;
        progress.add(size(metadata));
    }
    let mut file = archive.into_inner()?.finish()?.into_inner()?;
    let (mut digest, mut buffer) = (Sha256::new(), vec![0; 1 << 20]);
    file.rewind()?;
    while let length @ 1.. = file.read(&mut buffer)? {
        digest.update(&buffer[..length]);
    }
    Ok((file, hex::encode(digest.finalize())))
}

async fn upload(client: &Client, mut archive: File, id: &str) -> Result<()> {
    let path = ["snapshots", id];
    match client.send(Method::GET, &path, |request| request).await {
        Err(error) if has_code(&error, RefusalKind::NotFound) => {}
        stored => return stored.map(drop),
    }
    archive.rewind()?;
    let mut progress = Progress::new("uploading", archive.metadata()?.len());
    let chunks = allot_executor::produce_blocking(move |to| io::copy(&mut archive, to).map(drop));
    let chunks = chunks.inspect(move |chunk| progress.add(chunk.as_ref().map_or(0, |chunk| chunk.len() as u64)));
    client.send(Method::PUT, &path, |request| request.body(reqwest::Body::wrap_stream(chunks))).await.map(drop)
}

/// Uploads a snapshot of the job's folder if it asks for one or needs one, and names that in the job.
pub async fn add_to(client: &Client, job: &mut JobFile) -> Result<()> {
    let Some(folder) = job.workdir.clone().or(job.inherited_workdir.clone()).map(PathBuf::from) else { return Ok(()) };
    if job.snapshot == Some(false)
        || job.snapshot_id.is_some()
        || job.snapshot.is_none() && !needs_one(client, job, &folder).await?
    {
        return Ok(());
    }
    ensure!(folder.is_dir(), "there is no folder {} to take a snapshot of; name another `workdir`", folder.display());
    let files = list(&folder, crate::git::tracked_though_ignored(&folder).await)?;
    let is_copied = |path: &PathBuf| path.ancestors().any(|part| files.get(part).is_some_and(|found| !found.is_dir()));
    if let Some(missing) = named_files(Words::of(&job.command), &folder).into_iter().find(|path| !is_copied(path)) {
        let name = quoted(&missing.to_string_lossy());
        output::note(&format!(
            "{name} is ignored, so it is not in the snapshot; if the job reads it, give its full path"
        ));
    }
    let (archive, id) = pack(&folder, &files)?;
    upload(client, archive, &id).await?;
    job.inherited_workdir = job.workdir.take().or(job.inherited_workdir.take());
    job.snapshot = Some(true);
    job.snapshot_id = Some(id);
    Ok(())
}

/// Says where the relative paths of a job with a snapshot lead.
pub fn mention_folder(job: &JobStatus) {
    let id = &job.facts.id;
    match job.workdir.as_deref().filter(|_| job.snapshot_id.is_some()) {
        Some(POD_FOLDER) => output::note(&format!(
            "job {id} runs in a copy in its pod; `allot cp {id}:PATH .` fetches what it writes there"
        )),
        Some(folder) => {
            output::note(&format!("job {id} runs in {folder}, where its relative paths lead and its outputs stay"))
        }
        None => {}
    }
}
