//! Keeping a cgroup's processes from opening some character devices: by the controller on v1, and by eBPF on v2.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;

/// A character device's major and minor numbers.
pub type DeviceNumber = (u32, u32);

pub fn deny(group: &Path, files: &[DeviceNumber]) -> io::Result<()> {
    let list = group.join("devices.deny");
    if list.exists() {
        return files.iter().try_for_each(|(major, minor)| std::fs::write(&list, format!("c {major}:{minor} rw")));
    }
    attach(&filter(files), &File::open(group)?)
}

/// The kernel's `struct bpf_insn`.
#[repr(C)]
struct Instruction {
    opcode: u8,
    registers: u8,
    offset: i16,
    immediate: u32,
}

const LOAD_WORD: u8 = 0x61;
const MOVE: u8 = 0xb7;
const JUMP_IF_EQUAL: u8 = 0x15;
const JUMP_UNLESS_EQUAL: u8 = 0x55;
const AND: u8 = 0x57;
const EXIT: u8 = 0x95;

/// Returns a program that is given the kind of access and device, the major and the minor, and returns 0 to deny.
fn filter(files: &[DeviceNumber]) -> Vec<Instruction> {
    const CHARACTER_DEVICE: u32 = 2;
    const MAKING_ONE: u32 = 1 << 16 | CHARACTER_DEVICE;
    let [result, context, kind, major, minor] = [0, 1, 2, 3, 4];
    let step = |opcode, to: u8, offset, immediate| {
        let from = if opcode == LOAD_WORD { context } else { 0 };
        let registers = if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
        Instruction { opcode, registers, offset, immediate }
    };
    let exit = || step(EXIT, 0, 0, 0);
    let mut program = vec![
        step(MOVE, result, 0, 1),
        step(LOAD_WORD, kind, 0, 0),
        step(LOAD_WORD, major, 4, 0),
        step(LOAD_WORD, minor, 8, 0),
        step(JUMP_IF_EQUAL, kind, 2, MAKING_ONE),
        step(AND, kind, 0, 0xffff),
        step(JUMP_IF_EQUAL, kind, 1, CHARACTER_DEVICE),
        exit(),
    ];
    for file in files {
        program.extend([
            step(JUMP_UNLESS_EQUAL, major, 3, file.0),
            step(JUMP_UNLESS_EQUAL, minor, 2, file.1),
            step(MOVE, result, 0, 0),
            exit(),
        ]);
    }
    program.push(exit());
    program
}

/// The start of the kernel's `union bpf_attr`, for loading a program.
#[repr(C)]
struct Load {
    program_type: u32,
    length: u32,
    instructions: u64,
    licence: u64,
}

/// The same, for attaching one.
#[repr(C)]
struct Attach {
    cgroup: i32,
    program: i32,
    attach_type: u32,
    flags: u32,
}

/// The program stays for as long as the cgroup does, beside any that its parents have.
#[allow(unsafe_code)]
fn attach(program: &[Instruction], cgroup: &File) -> io::Result<()> {
    const PROG_LOAD: i32 = 5;
    const PROG_ATTACH: i32 = 8;
    const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
    const CGROUP_DEVICE: u32 = 6;
    const ALLOW_MULTI: u32 = 2;
    let checked = |result| if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) };
    let load = Load {
        program_type: PROG_TYPE_CGROUP_DEVICE,
        length: program.len() as u32,
        instructions: program.as_ptr() as u64,
        licence: c"Apache-2.0".as_ptr() as u64,
    };
    // SAFETY: the kernel reads the struct and what it points to, which outlive the call, and returns a new descriptor.
    let loaded = unsafe {
        OwnedFd::from_raw_fd(checked(libc::syscall(libc::SYS_bpf, PROG_LOAD, &raw const load, size_of::<Load>()))?)
    };
    let attach = Attach {
        cgroup: cgroup.as_raw_fd(),
        program: loaded.as_raw_fd(),
        attach_type: CGROUP_DEVICE,
        flags: ALLOW_MULTI,
    };
    // SAFETY: the kernel only reads the struct.
    checked(unsafe { libc::syscall(libc::SYS_bpf, PROG_ATTACH, &raw const attach, size_of::<Attach>()) }).map(drop)
}
