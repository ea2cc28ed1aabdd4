//! The errors that NVIDIA's driver reports by number, and whose fault each is.

use std::fmt;

#[derive(Clone, Copy)]
pub struct Xid(pub u64);

#[derive(Clone, Copy, PartialEq)]
pub enum Blame {
    /// The program has caused it, or it does no harm.
    Program,
    /// The hardware has spoiled the program that ran, and can go on to the next.
    Contained,
    Gpu,
}

impl Xid {
    /// The GPU is blamed where NVIDIA's catalogue asks for a reset or more, but for 109, which programs often cause.
    pub fn blame(self) -> Blame {
        match self.0 {
            46 | 48 | 62 | 64 | 74 | 79 | 95 | 110 | 119 | 120 | 136 | 140 | 143 | 155 | 156 | 158 => Blame::Gpu,
            94 => Blame::Contained,
            _ => Blame::Program,
        }
    }
}

impl fmt::Display for Xid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meaning = match self.0 {
            13 => "an engine exception, which is most often the program's own bug",
            31 => "a page fault, which is most often the program's own bug",
            43 => "it stopped a program that had faulted",
            48 => "a double-bit memory error",
            62 => "its controller halted",
            63 => "it remapped a row of memory",
            64 => "a row of memory could not be remapped",
            74 => "an NVLink error",
            79 => "it fell off the bus",
            92 => "many single-bit memory errors",
            94 => "a contained memory error",
            95 => "an uncontained memory error",
            109 => "a context switch timed out",
            119 | 120 => "its system processor failed",
            140 => "an unrecovered memory error",
            code => return write!(f, "Xid {code}"),
        };
        write!(f, "Xid {} ({meaning})", self.0)
    }
}
