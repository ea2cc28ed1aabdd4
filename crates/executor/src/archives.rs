//! Archives of jobs' files: where they are kept, and the commands that pack and unpack them beside a worker.
//!
//! The commands need only `sh` and `tar`, and run with the job's own rights.

use allot_core::JobId;
use futures_util::future::BoxFuture;

use crate::Chunks;

/// Storage for gzipped tar archives, by name.
pub trait ArchiveStore: Send + Sync {
    fn read<'a>(&'a self, name: &'a str) -> BoxFuture<'a, anyhow::Result<Option<Chunks>>>;

    /// Replaces an archive once all of it has come. One that is a job's own expires with that job.
    fn write<'a>(&'a self, name: &'a str, job: Option<JobId>, data: Chunks) -> BoxFuture<'a, anyhow::Result<()>>;
}

/// Returns the name of a snapshot's archive. Each user has their own, so nobody can claim or replace another's.
pub fn snapshot_name(user: &str, id: &str) -> String {
    format!("snapshot/{user}/{id}")
}

fn shell(script: &str, arguments: &[&str]) -> Vec<String> {
    ["/bin/sh", "-c", script, "allot"].iter().chain(arguments).map(|&word| word.to_owned()).collect()
}

/// Returns the command that unpacks a snapshot into a new folder. The folder appears whole or not at all, and one that
/// exists is left alone, since it has the outputs of earlier attempts.
pub fn unpack_snapshot(folder: &str) -> Vec<String> {
    let script = r#"
        [ ! -d "$1" ] || exit 0
        mkdir -p "${1%/*}" && cd "${1%/*}" && echo '*' >../.gitignore && t=$(mktemp -d .unpacking.XXXXXX) || exit
        mkdir "$t/${1##*/}" && tar -xzof - -C "$t/${1##*/}" && { mv "$t/${1##*/}" . || [ -d "$1" ]; }
        code=$?
        rm -rf "$t"
        exit $code"#;
    shell(script, &[folder])
}

/// Returns the command that writes a tar archive of a path. A folder's first entry is `./`.
pub fn pack_path(path: &str) -> Vec<String> {
    let script = r#"
        case $1 in /*) ;; *) set -- "$PWD/$1" ;; esac
        if [ -d "$1" ]; then cd "$1" && exec tar -cf - .
        elif [ -f "$1" ] && [ -r "$1" ]; then cd "${1%/*}/" && exec tar -chf - "./${1##*/}"
        else echo "there is no file or folder $1 that the job may read" >&2; exit 1; fi"#;
    shell(script, &[path])
}

/// Returns the command that unpacks a tar archive of one file or folder, as `cp -R` would copy that to a path.
pub fn unpack_to_path(path: &str) -> Vec<String> {
    // It is unpacked apart first, so that an upload that breaks off replaces nothing.
    let script = r#"
        case $1 in /*) ;; *) set -- "$PWD/$1" ;; esac
        if [ -d "$1" ]; then t=$1; else t=${1%/*}; fi
        mkdir -p "$t/" && t=$(mktemp -d "$t/.allot.XXXXXX") || exit
        tar -xof - -C "$t"
        code=$?
        for f in "$t"/* "$t"/.[!.]* "$t"/..?*; do
            [ $code = 0 ] && { [ -e "$f" ] || [ -L "$f" ]; } || continue
            if [ -d "$1/${f##*/}" ]; then cp -RPp "$f" "$1"; else mv -f "$f" "$1"; fi
            code=$?
        done
        rm -rf "$t"
        exit $code"#;
    shell(script, &[path])
}
