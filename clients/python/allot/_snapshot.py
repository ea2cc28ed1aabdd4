"""A job's code: the commit that it comes from, and the snapshot of its folder."""

import fnmatch
import gzip
import io
import os
import re
import shlex
import stat
import subprocess
import tarfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path

from ._transport import Error

MOST_BYTES = 256 << 20
MOST_FILES = 50_000
SURVEY_SECONDS = 1
GIT_SECONDS = 2


def _repository(folder: Path) -> Path | None:
    return next((it for it in (folder, *folder.parents) if (it / ".git").exists()), None)


def _git(folder: Path, *words: str) -> str | None:
    try:
        ran = subprocess.run(
            ["git", "--no-optional-locks", *words],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=GIT_SECONDS,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(ran.stdout)


def _tracked_though_ignored(folder: Path) -> Iterator[Path]:
    if not _repository(folder):
        return
    words = ("ls-files", "-z", "--cached", "--ignored", "--exclude-per-directory")
    of_git, ours = (
        set((_git(folder, *words, file) or "").split("\0"))
        for file in (".gitignore", ".allotignore")
    )
    for path in map(Path, sorted(of_git - ours - {""})):
        is_outside = any((folder / above).is_symlink() for above in path.parents[:-1])
        if os.path.lexists(folder / path) and not is_outside:
            yield folder / path


def git_state(folder: Path) -> dict[str, object] | None:
    if not _repository(folder) or not (commit := _git(folder, "rev-parse", "HEAD")):
        return None
    changes = _git(folder, "status", "--porcelain")
    return {"commit": commit.strip(), "dirty": None if changes is None else bool(changes)}


def names_a_file(command: str | Sequence[object], folder: Path) -> bool:
    """Also as an option's value, a module, or a word of a script."""
    argv = ["sh", command] if isinstance(command, str) else [str(word) for word in command]
    words = [word for word in argv[:1] if "/" in word or "." in word] + argv[1:]
    for script in argv[1:]:
        try:
            words += shlex.split(script)
        except ValueError:
            continue
    modules = [b.replace(".", "/") for a, b in pairwise(words) if a == "-m"]
    words += [module + end for module in modules for end in (".py", "/__main__.py")]
    words += ["Makefile"] if "make" in argv + words else []
    paths = (Path(word.rstrip(";").rpartition("=")[2]) for word in words)
    inside = (path for path in paths if not path.is_absolute() and ".." not in path.parts)
    return any(os.path.isfile(folder / path) for path in inside)


def _matches(pattern: Sequence[str], names: Sequence[str]) -> bool:
    if not pattern or not names:
        return not pattern and not names
    if pattern[0] == "**":
        return not pattern[1:] or _matches(pattern[1:], names) or _matches(pattern, names[1:])
    return fnmatch.fnmatchcase(names[0], pattern[0]) and _matches(pattern[1:], names[1:])


@dataclass(frozen=True)
class _Rule:
    """A line of a .gitignore or an .allotignore."""

    folder: Path
    pattern: list[str]
    keeps: bool
    is_for_folders: bool

    def applies(self, path: Path, is_folder: bool) -> bool:
        names = path.parts[len(self.folder.parts) :]
        return (is_folder or not self.is_for_folders) and _matches(self.pattern, names)


def _rules(file: Path) -> Iterator[_Rule]:
    for line in file.read_text("utf-8-sig", "replace").splitlines() if file.is_file() else []:
        text = re.sub(r"(?<!\\)\s+$", "", line)
        if text and not text.startswith("#"):
            glob = text.removeprefix("!").rstrip("/").replace("[^", "[!")
            glob = re.sub(r"\\(.)", lambda it: "!" if it[1] == "!" else f"[{it[1]}]", glob)
            pattern = glob.lstrip("/").split("/") if "/" in glob else ["**", glob]
            yield _Rule(file.parent, pattern, text.startswith("!"), text.endswith("/"))


def _walk(folder: Path, of_git: list[_Rule], ours: list[_Rule]) -> Iterator[Path]:
    of_git = [*of_git, *_rules(folder / ".gitignore")]
    ours = [*ours, *_rules(folder / ".allotignore")]
    for path in sorted(folder.iterdir()):
        is_folder = path.is_dir() and not path.is_symlink()
        rule = next((it for it in reversed(of_git + ours) if it.applies(path, is_folder)), None)
        if path.name not in (".git", ".allot") and (rule is None or rule.keeps):
            yield path
            if is_folder:
                yield from _walk(path, of_git, ours)


def _list(folder: Path) -> list[Path]:
    root = _repository(folder)
    above = [it for it in reversed(folder.parents) if root and it.is_relative_to(root)]
    of_git, ours = (
        [rule for it in above for rule in _rules(it / name)]
        for name in (".gitignore", ".allotignore")
    )
    paths, parts, size, deadline = [], Counter[str](), 0, None
    for path in chain(_walk(folder, of_git, ours), _tracked_though_ignored(folder)):
        found = path.lstat()
        length = found.st_size if stat.S_ISREG(found.st_mode) else 0
        paths.append(path)
        size += length
        parts[path.relative_to(folder).parts[0]] += max(length, MOST_BYTES // MOST_FILES)
        if size > MOST_BYTES or len(paths) > MOST_FILES:
            deadline = deadline or time.monotonic() + SURVEY_SECONDS
            if time.monotonic() > deadline:
                break
    if deadline:
        largest = ", ".join(name for name, _ in parts.most_common(4))
        raise Error(
            "too_large",
            f"{folder} is too large for a snapshot, which may have 256Mi and {MOST_FILES} files; "
            f"its largest parts are {largest}; name what the job does not need in .allotignore",
        )
    return sorted(set(paths))


def pack(folder: Path) -> bytes:
    """The same files give the same bytes, so they are stored once."""
    packed = io.BytesIO()
    with (
        gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=1, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w", format=tarfile.GNU_FORMAT) as archive,
    ):
        for path in _list(folder):
            found, entry = path.lstat(), tarfile.TarInfo(str(path.relative_to(folder)))
            entry.mode, data = found.st_mode & 0o777, b""
            if path.is_symlink():
                target = path.parent / path.readlink()
                stays = Path(os.path.normpath(target)).is_relative_to(folder)
                entry.type = tarfile.SYMTYPE
                entry.linkname = str(path.readlink() if stays else target)
            elif path.is_dir():
                entry.type = tarfile.DIRTYPE
            elif path.is_file():
                data = path.read_bytes()
                entry.size, entry.mtime = len(data), max(1, int(found.st_mtime))
            else:
                continue
            archive.addfile(entry, io.BytesIO(data))
    return packed.getvalue()
