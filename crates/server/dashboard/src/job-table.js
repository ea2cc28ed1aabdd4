// Jobs as rows, and what is said of when one starts.

import { h } from "./dom.js";
import { UNKNOWN, moment, now, since, size, until } from "./format.js";
import { badge, known, swatch, table } from "./parts.js";
import { href } from "./route.js";
import { colourOf } from "./session.js";

/** @type {(job: Job) => Node} */
export const jobName = ({ id, name, hidden }) =>
  hidden
    ? h("span.muted", {}, `${id} · another team's`)
    : h("a.job", { href: href(["jobs", id]), title: name }, h("span.muted", {}, id), " ", h("bdi", {}, name));

/** @type {(job: Job) => Node} */
export const jobBadge = (job) => badge(job.reason?.code === "held" ? "held" : job.state);

/** @type {(estimate: Partial<Api<"StartEstimate">>) => Child} */
export const startsIn = ({ estimated_start: start, estimated_start_basis: basis }) =>
  h("span", { title: basis }, known(start ? until(start) : UNKNOWN));

/** @type {(estimate: Api<"StartEstimate">) => string} */
export function startRange({ estimated_start_range: range }) {
  if (!range || range.earliest === range.latest) return "";
  const far = Date.parse(range.latest ?? range.earliest) - now() > 3_600_000;
  const say = far ? moment : until;
  const [earliest, latest] = [say(range.earliest), range.latest && say(range.latest)];
  if (!latest) return `${earliest} at the earliest`;
  return earliest === latest ? "" : `${earliest} to ${latest.replace(/^in /, "")}`;
}

/** @type {(job: Job) => Child} */
function progress(job) {
  const last = job.attempts.at(-1);
  if (job.ended_at) return `${since(job.ended_at)} ago`;
  if (job.state !== "pending") return last && `for ${since(last.started_at)}`;
  return job.estimated_start ? ["starts ", startsIn(job)] : `waiting ${since(job.submitted_at)}`;
}

/** @type {(jobs: Job[]) => Node} */
export const jobTable = (jobs) =>
  table(jobs, (job) => job.id, [
    ["Job", jobName, "name"],
    ["State", jobBadge],
    ["User", (job) => job.user, "wide"],
    ["Queue", (job) => [swatch(colourOf(job.allocation, job.queue)), job.queue ?? job.allocation], "wide"],
    ["Size", size, "wide"],
    ["Time", progress],
    [
      "Why",
      ({ reason }) => reason && h("span", { title: reason.message }, reason.message.replaceAll("`", "")),
      "wide clipped",
    ],
  ]);
