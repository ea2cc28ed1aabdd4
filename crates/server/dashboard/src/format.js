// Figures and times, in words.

export const UNKNOWN = "unknown";

/** @typedef {number | null | undefined} Figure */

let skew = 0;
/** @type {number | undefined} */
let frozenAt;

/** By the server's clock. It stands still while the page is out of date. */
export const now = () => frozenAt ?? Date.now() + skew;

/** @type {(at: number | undefined) => void} */
export const freezeClock = (at) => void (frozenAt = at);

/** @type {(moment: string) => void} */
export function setClock(moment) {
  const behind = Date.parse(moment) - Date.now();
  // The moment may be some seconds old.
  skew = Math.abs(behind) > 10_000 ? behind : 0;
}

const NUMBERS = [0, 1, 2].map((digits) => new Intl.NumberFormat("en", { maximumFractionDigits: digits }));

/** @type {(value: Figure) => string} */
export const number = (value) =>
  value == null ? UNKNOWN : NUMBERS[value < 10 ? 2 : value < 100 ? 1 : 0].format(value);

/** @type {(value: Figure) => string} */
export const percent = (value) => (value == null ? UNKNOWN : `${Math.round(value)}%`);

/** @type {(value: Figure, base: number, units: string[]) => string} */
function scaled(value, base, units) {
  if (value == null) return UNKNOWN;
  const power = Math.min(units.length - 1, Math.floor(Math.log(Math.max(1, value)) / Math.log(base) + 1e-9));
  const amount = value / base ** power;
  return `${NUMBERS[amount < 100 && power > 0 ? 1 : 0].format(amount)}\u00a0${units[power]}`;
}

/** @type {(value: Figure) => string} */
export const bytes = (value) => scaled(value, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]);

/** @type {(value: Figure) => string} */
export const byteRate = (value) => scaled(value, 1024, ["B/s", "KiB/s", "MiB/s", "GiB/s"]);

/** @type {(value: Figure) => string} */
export const bitRate = (value) => scaled(value, 1000, ["bit/s", "kbit/s", "Mbit/s", "Gbit/s", "Tbit/s"]);

/** @type {(seconds: number) => string} */
export const latency = (seconds) => scaled(seconds * 1e6, 1000, ["µs", "ms", "s"]);

/** @type {(amount: number, noun: string) => string} */
export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

/**
 * In its two largest units.
 * @type {(seconds: number) => string}
 */
export function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  const amounts = [whole / 86_400, (whole / 3600) % 24, (whole / 60) % 60, whole % 60].map(Math.floor);
  const first = whole ? amounts.findIndex(Boolean) : 3;
  const parts = amounts.map((amount, unit) => `${amount}${"dhms"[unit]}`);
  return parts.slice(first, first + (amounts[first + 1] ? 2 : 1)).join("\u00a0");
}

/** @type {(from: string, to?: string | null) => string} */
export const since = (from, to) => duration(((to ? Date.parse(to) : now()) - Date.parse(from)) / 1000);

/** @type {(moment: string) => string} */
export function until(moment) {
  const seconds = (Date.parse(moment) - now()) / 1000;
  return seconds < 1 ? "now" : `in ${duration(seconds)}`;
}

export const CLOCK = new Intl.DateTimeFormat(undefined, { hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
export const DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });

/** @type {(moment: string | number) => string} */
export function moment(moment) {
  const date = new Date(moment);
  return date.toDateString() === new Date(now()).toDateString()
    ? CLOCK.format(date)
    : `${DAY.format(date)}, ${CLOCK.format(date)}`;
}

/** @type {(job: {workers?: number, gpus: number, cpus: number}) => string} */
export function size({ workers = 1, gpus, cpus }) {
  return (workers > 1 ? `${workers} × ` : "") + (gpus ? count(gpus, "GPU") : count(cpus, "CPU"));
}

/** @type {(it: {allocation: string, queue?: string | null}) => string} */
export const place = ({ allocation, queue }) => (queue ? `${allocation} / ${queue}` : allocation);

/** @type {(workspace: Api<"WorkspaceStatus">, allocation: string) => string[]} */
export const grantedIn = (workspace, allocation) =>
  (workspace.grants ?? []).filter((it) => it.allocation === allocation).map((it) => it.queue);
