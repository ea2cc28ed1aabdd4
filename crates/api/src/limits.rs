//! The documented limits on input, each well above real use. docs/reference/api.md lists them.

pub const REQUEST_BYTES: usize = 4 << 20;
pub const FILE_BYTES: usize = 64 << 20;
pub const WORKERS: u64 = 4096;
pub const ARRAY_LENGTH: usize = 100_000;
pub const DEPENDENCIES: usize = 1000;
/// The limit on dependencies multiplied by array length, since each member keeps its own list.
pub const DEPENDENCIES_IN_ARRAY: usize = 1_000_000;
/// The length of one value in a sweep.
pub const PARAMETER_BYTES: usize = 4 << 10;
/// The number of places that one job may notify.
pub const NOTIFIED: usize = 10;
pub const RETRIES: u64 = 1000;
pub const DEFAULT_MAX_REQUEUES: u32 = 20;
pub const NAME_CHARS: usize = 200;
/// The size of the command and environment together. Linux allows up to 2 MiB.
pub const COMMAND_BYTES: usize = 1 << 20;
/// The size of one argument or variable. Linux refuses longer ones.
pub const ARGUMENT_BYTES: usize = 128 * 1024 - 1;
/// Entries in each of a job's other lists and maps.
pub const ENTRIES: usize = 256;
/// The names in a job's `nodes`, and in its `exclude_nodes`.
pub const NAMED_NODES: usize = 4096;
/// The tasks of a batch job, and of each of its steps.
pub const TASKS: u64 = 1 << 16;
/// A batch script travels in its job's environment, which has a limit of its own.
pub const SCRIPT_BYTES: usize = 512 << 10;
/// Names in one `shares` or `limits`.
pub const NAMED_SETTINGS: usize = 10_000;
pub const NODES: u64 = 100_000;
pub const GPUS_PER_NODE: u64 = 1024;
pub const GPUS: u64 = 10_000_000;
pub const CPUS: u64 = 100_000_000;
pub const BYTES: u64 = 1 << 50;
pub const DAYS: u64 = 36_500;
pub const PAGE: usize = 1000;
/// A page of jobs ends with the job that takes it past this size.
pub const PAGE_BYTES: usize = 4 << 20;
/// How much of each job's command a list shows.
pub const LISTED_COMMAND_BYTES: usize = 4 << 10;
pub const DEFAULT_LOG_BYTES: u64 = 1 << 30;
/// Pods' logs have a smaller limit, since they are kept in the database.
pub const DEFAULT_POD_LOG_BYTES: u64 = 64 << 20;
/// The total size of a snapshot's files.
pub const SNAPSHOT_BYTES: u64 = 256 << 20;
pub const SNAPSHOT_FILES: u64 = 50_000;
pub const DESCRIPTION_CHARS: usize = 2000;
/// This limit and the next two apply to each user.
pub const TOKENS: usize = 100;
pub const SESSIONS: usize = 20;
pub const NOTEBOOKS: usize = 100;
/// The peers in one probe report.
pub const PROBED_PEERS: usize = 64;
/// The jobs in one transaction of an outside scheduler.
pub const PLACEMENTS: usize = 1000;
/// The workers and victims together in one such transaction.
pub const PLACED_WORKERS: usize = 16_384;
pub const REQUESTS_AT_ONCE: usize = 1024;
pub const REQUESTS_OF_A_USER: usize = 512;
/// The concurrent requests of one outside scheduler or framework.
pub const REQUESTS_IN_HAND: usize = 8;
/// The default cap on an outside scheduler's jobs, and the cap on a framework's tasks.
pub const DELEGATED_JOBS: u64 = 10_000;
/// The frameworks of one workspace.
pub const FRAMEWORKS: usize = 100;
pub const PLANNERS: u64 = 64;
