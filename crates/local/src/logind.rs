//! Whether systemd-logind would delete a running job's shared memory.

use std::collections::BTreeMap;
use std::path::Path;

/// logind's configuration folders, from the lowest precedence to the highest.
const FOLDERS: [&str; 4] = ["usr/lib/systemd", "usr/local/lib/systemd", "run/systemd", "etc/systemd"];

/// Whether logind runs below this root, and removes a user's files in /dev/shm at their last logout.
pub fn removes_ipc(root: &Path) -> bool {
    let folders = FOLDERS.map(|folder| root.join(folder));
    let main = folders.iter().map(|folder| folder.join("logind.conf")).rfind(|file| file.exists());
    let drop_ins =
        folders.iter().flat_map(|folder| std::fs::read_dir(folder.join("logind.conf.d"))).flatten().flatten();
    let drop_ins: BTreeMap<_, _> = drop_ins.map(|file| (file.file_name(), file.path())).collect();
    let drop_ins = drop_ins.into_values().filter(|file| file.extension().is_some_and(|end| end == "conf"));
    let texts: Vec<_> = main.into_iter().chain(drop_ins).filter_map(|file| std::fs::read(file).ok()).collect();
    let text = String::from_utf8_lossy(&texts.join(&b'\n')).into_owned();
    let last = text.lines().filter_map(|line| line.split_once('=')).rfind(|(key, _)| key.trim() == "RemoveIPC");
    let is_off = |value: &str| ["no", "n", "false", "f", "off", "0"].contains(&&*value.trim().to_lowercase());
    root.join("run/systemd/seats").is_dir() && !last.is_some_and(|(_, value)| is_off(value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_drop_in_decides_and_the_default_is_to_remove() {
        let root = tempfile::tempdir().unwrap();
        let after = |file: &str, text: &str| {
            std::fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(file), text).unwrap();
            removes_ipc(root.path())
        };
        assert!(!after("etc/systemd/logind.conf", "[Login]\n#RemoveIPC=no\n"));
        assert!(after("run/systemd/seats/seat0", ""));
        assert!(!after("etc/systemd/logind.conf", "[Login]\r\n RemoveIPC = No\r\n"));
        assert!(after("usr/lib/systemd/logind.conf.d/50-a.conf", "[Login]\nRemoveIPC=yes"));
        assert!(after("etc/systemd/logind.conf.d/90-b.conf.bak", "[Login]\nRemoveIPC=no"));
        assert!(!after("etc/systemd/logind.conf.d/50-a.conf", ""));
    }
}
