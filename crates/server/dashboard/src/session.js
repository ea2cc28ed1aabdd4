// What every page knows: who is signed in, and what they may see.

import { get } from "./api.js";
import { setClock } from "./format.js";

const COLOURS = 10;

export const known = {
  me: /** @type {Api<"UserStatus">} */ ({}),
  server: /** @type {Api<"ServerStatus">} */ ({}),
  overview: /** @type {Api<"Overview">} */ ({}),
};

/** @type {Map<string, string>} */
const colours = new Map();

/** @type {(number: number) => string} Past the palette, each turn by the golden angle finds the widest gap in hue. */
const nthColour = (number) =>
  number < COLOURS ? `var(--queue-${number})` : `oklch(${[50, 76, 63][number % 3]}% 0.15 ${(number * 137.5) % 360})`;

export async function learn() {
  /** @type {[typeof known.me, typeof known.server, typeof known.overview]} */
  const [me, server, overview] = await Promise.all([get(["me"]), get(["server"]), get(["overview"])]);
  Object.assign(known, { me, server, overview });
  setClock(overview.at);
  colours.clear();
  for (const { name, queues } of overview.allocations) {
    const owners = queues.filter((it) => it.kind !== "shared" && it.figures.gpus + it.figures.cpus > 0);
    for (const queue of queues.length ? owners.map((it) => it.name) : [""]) {
      colours.set(`${name}/${queue}`, nthColour(colours.size));
    }
  }
}

/** @type {(allocation: string, queue: string | null | undefined) => string} */
export const colourOf = (allocation, queue) => colours.get(`${allocation}/${queue ?? ""}`) ?? "var(--queue-none)";

/**
 * The one that is named, or the first.
 * @type {(name: string | undefined) => Api<"AllocationOverview"> | undefined}
 */
export function allocationNamed(name) {
  const found = known.overview.allocations.find((it) => it.name === (name ?? it.name));
  if (name && !found) throw new Error(`there is no allocation \`${name}\` that you may see`);
  return found;
}
