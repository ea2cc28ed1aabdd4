//! A terminal for a client to run in.

use std::fs::File;
use std::io::{Read, Write};

use rustix::pty::OpenptFlags;
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use crate::site::{Guard, Site, eventually};

pub struct Terminal {
    keyboard: File,
    device: File,
    pub screen: String,
}

impl Terminal {
    pub fn open(rows: u16) -> Terminal {
        let keyboard = rustix::pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        rustix::pty::unlockpt(&keyboard).unwrap();
        rustix::io::ioctl_fionbio(&keyboard, true).unwrap();
        let device =
            rustix::pty::ioctl_tiocgptpeer(&keyboard, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)
                .unwrap();
        let terminal = Terminal { keyboard: keyboard.into(), device: device.into(), screen: String::new() };
        terminal.resize(rows);
        terminal
    }

    pub fn resize(&self, rows: u16) {
        tcsetwinsize(&self.keyboard, Winsize { ws_row: rows, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    }

    pub fn run(&self, site: &Site, words: &str) -> Guard {
        let [input, output, errors] = [(); 3].map(|()| self.device.try_clone().unwrap());
        Guard(site.command(words).env_remove("NO_COLOR").stdin(input).stdout(output).stderr(errors).spawn().unwrap())
    }

    pub fn is_raw(&self) -> bool {
        !tcgetattr(&self.device).unwrap().local_modes.contains(LocalModes::ICANON)
    }

    #[track_caller]
    pub fn type_and_expect(&mut self, keys: &str, text: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        eventually(&format!("{text:?} on the terminal"), || {
            let mut bytes = Vec::new();
            _ = self.keyboard.read_to_end(&mut bytes);
            self.screen += &String::from_utf8_lossy(&bytes);
            self.screen.contains(text).then_some(())
        });
    }
}
