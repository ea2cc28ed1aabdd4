//! The stated limits on input, each well above real use. docs/reference/api.md lists them.

pub const REQUEST_BYTES: usize = 4 << 20;
pub const FILE_BYTES: usize = 64 << 20;
pub const WORKERS: u64 = 4096;
pub const ARRAY_LENGTH: usize = 100_000;
pub const DEPENDENCIES: usize = 1000;
/// Times the array's length, since each member keeps its own list.
pub const DEPENDENCIES_IN_ARRAY: usize = 1_000_000;
pub const RETRIES: u64 = 1000;
pub const DEFAULT_MAX_REQUEUES: u32 = 20;
pub const NAME_CHARS: usize = 200;
/// Command and environment together. Linux starts programs with up to 2 MiB of them.
pub const COMMAND_BYTES: usize = 1 << 20;
/// Linux refuses any one argument or variable that is longer.
pub const ARGUMENT_BYTES: usize = 128 * 1024 - 1;
/// Entries in each of a job's other lists and maps.
pub const ENTRIES: usize = 256;
/// Names in one `shares` or `limits`.
pub const NAMED_SETTINGS: usize = 10_000;
pub const NODES: u64 = 100_000;
pub const GPUS_PER_NODE: u64 = 1024;
pub const GPUS: u64 = 10_000_000;
pub const CPUS: u64 = 100_000_000;
pub const BYTES: u64 = 1 << 50;
pub const DAYS: u64 = 36_500;
pub const PAGE: usize = 1000;
/// A page ends with the job that takes it past this.
pub const PAGE_BYTES: usize = 4 << 20;
/// Of each job's command, in a list.
pub const LISTED_COMMAND_BYTES: usize = 4 << 10;
pub const DEFAULT_LOG_BYTES: u64 = 1 << 30;
/// Smaller, since pods' logs are kept in the database.
pub const DEFAULT_POD_LOG_BYTES: u64 = 64 << 20;
pub const DESCRIPTION_CHARS: usize = 2000;
/// For each user.
pub const TOKENS: usize = 100;
pub const SESSIONS: usize = 20;
pub const NOTEBOOKS: usize = 100;
/// In one report of a probe.
pub const PROBED_PEERS: usize = 64;
/// In one transaction of an outside scheduler: jobs, and workers and victims together.
pub const PLACEMENTS: usize = 1000;
pub const PLACED_WORKERS: usize = 16_384;
pub const REQUESTS_AT_ONCE: usize = 1024;
pub const REQUESTS_OF_A_USER: usize = 512;
/// Of one outside scheduler or framework.
pub const REQUESTS_IN_HAND: usize = 8;
/// The jobs of an outside scheduler, unless it is given another cap, and the tasks of a framework.
pub const DELEGATED_JOBS: u64 = 10_000;
/// For each workspace.
pub const FRAMEWORKS: usize = 100;
pub const PLANNERS: u64 = 64;
