// The frame around the pages: signing in, moving between them, and keeping the one that is seen fresh.

import { Refusal, isSignedIn, signOut } from "./api.js";
import { forgetCursor } from "./chart.js";
import { closeDialogs } from "./dialog.js";
import { h, show } from "./dom.js";
import { messageOf } from "./faults.js";
import { freezeClock, moment, now } from "./format.js";
import { adminPage } from "./pages/admin.js";
import { jobPage } from "./pages/job.js";
import { jobsPage } from "./pages/jobs.js";
import { mapPage } from "./pages/map.js";
import { nodePage } from "./pages/node.js";
import { notebooksPage } from "./pages/notebooks.js";
import { overviewPage } from "./pages/overview.js";
import { auditPage, tokensPage, usersPage } from "./pages/people.js";
import { submitPage } from "./pages/submit.js";
import { timelinePage } from "./pages/timeline.js";
import { usagePage } from "./pages/usage.js";
import { button, callout, empty, heading, sentence, trouble } from "./parts.js";
import { here, href } from "./route.js";
import { known, learn } from "./session.js";
import { enter, gate, lookForSso, returnFromProvider, signInPage, terminalCodePage } from "./sign-in.js";

const USUAL_PAUSE = 2000;
/** A page whose next data are this late is out of date. */
const LATE = 2500;
const SECTIONS = [
  ["", "Overview"],
  ["map", "Map"],
  ["timeline", "Timeline"],
  ["jobs", "Jobs"],
  ["notebooks", "Notebooks"],
  ["usage", "Usage"],
  ["admin", "Admin"],
];

/** @type {Map<string, (route: Route) => Page<unknown>>} By path, with `*` for a name. */
const PAGES = new Map(
  Object.entries({
    "": overviewPage,
    map: mapPage,
    "nodes/*": nodePage,
    timeline: timelinePage,
    jobs: jobsPage,
    "jobs/*": jobPage,
    submit: submitPage,
    notebooks: notebooksPage,
    usage: usagePage,
    admin: adminPage,
    users: usersPage,
    tokens: tokensPage,
    audit: auditPage,
  }),
);

/** @type {() => Page<unknown>} */
const noSuchPage = () => ({
  title: "No such page",
  load: () => Promise.reject(new Error("there is no such page")),
  draw: () => null,
});

/** @typedef {{page: Page<unknown>, path: string, user?: string, loaded?: {data: unknown, at: number, due: number}, error?: unknown}} Visit */

const app = /** @type {HTMLElement} */ (document.getElementById("app"));
/** @type {Visit} The one that the address names. */
let wanted;
/** @type {Visit | undefined} The one that is seen, which stays until the next has its data. */
let shown;
let [timer, turn, learnedAt, isDrawing, wasStale] = [0, 0, -Infinity, false, false];

/** When the server last answered anything. */
let heardAt = 0;

const isStale = () =>
  Boolean(shown?.loaded && (shown.error || Date.now() > Math.min(shown.loaded.due, heardAt + USUAL_PAUSE) + LATE));

/** A page that is seldom loaded must not look live for all that time. */
function listen() {
  if (document.hidden || !shown?.loaded || Date.now() < heardAt + USUAL_PAUSE / 2) return;
  fetch("healthz", { signal: AbortSignal.timeout(LATE), cache: "no-store" }).then(
    (response) => response.ok && (heardAt = Date.now()),
    () => undefined,
  );
}

function topBar() {
  const section =
    { nodes: "map", submit: "jobs", users: "admin", audit: "admin", tokens: "admin" }[here().path[0]] ??
    here().path[0] ??
    "";
  const isManager = known.me.admin || known.overview.allocations?.some((it) => it.manageable);
  const links = SECTIONS.filter(([path]) => path !== "admin" || isManager).map(([path, name]) =>
    h("a", { href: href([path]), "aria-current": path === section && "page" }, name),
  );
  return h(
    "header.top",
    { key: "top" },
    h("button.skip", { onclick: focusHeading }, "Skip to the page"),
    h("a.brand", { href: href([]) }, h("img", { src: "dashboard/icon.svg", alt: "" }), "allot"),
    h("nav", { "aria-label": "Pages" }, links),
    h(
      "div.tools",
      {},
      h("a.button.primary", { href: href(["submit"]) }, "Submit a job"),
      h("a.user", { href: href(["tokens"]), title: "Tokens" }, known.me.name),
      button("Sign out", signOut, "quiet"),
    ),
  );
}

/** @type {(title: string, error: unknown) => Child} */
function failure(title, error) {
  const { path, query } = here();
  const way = Object.keys(query).length
    ? h("a.button", { href: href(path) }, "Clear the filters")
    : h("a.button", { href: href([]) }, "Go to the overview");
  return [heading(title), h("div.card", { role: "alert" }, empty("This cannot be shown", messageOf(error), way))];
}

/** @type {(visit: Visit) => Child} */
function body({ page, loaded, error }) {
  if (!loaded) return failure(page.title, error);
  const notices = known.server.troubles?.map((it) => callout("warning", sentence(it)));
  try {
    return [h("div.notices", { key: "notices" }, notices), page.draw(loaded.data)];
  } catch (error) {
    console.error(error);
    return failure(page.title, error);
  }
}

function frame() {
  wasStale = isStale();
  const loaded = wasStale ? shown?.loaded : undefined;
  freezeClock(undefined);
  const cause = shown?.error ?? "the server is slow to answer";
  const banner = loaded && callout("error", h("strong", {}, `Not live: as of ${moment(loaded.at)}. `), trouble(cause));
  freezeClock(loaded?.at);
  const attributes = { key: `page ${shown?.path}`, class: loaded && "stale", "aria-busy": String(shown !== wanted) };
  return [topBar(), shown && h("main", attributes, body(shown)), h("div.staleness", { key: "staleness" }, banner)];
}

function draw() {
  // Removing an element that has the focus calls its handlers at once, and they may ask for another draw.
  if (isDrawing) return queueMicrotask(draw);
  isDrawing = true;
  try {
    document.title = `${isSignedIn() ? (shown ?? wanted).page.title : "Sign in"} · allot`;
    show(app, gate.terminalCode ? terminalCodePage(gate.terminalCode) : isSignedIn() ? frame() : signInPage(reopen));
  } finally {
    isDrawing = false;
  }
  // The address may have changed under a control, as it does when one goes back.
  for (const control of /** @type {NodeListOf<HTMLInputElement>} */ (app.querySelectorAll("[data-value]"))) {
    if (control !== document.activeElement && shown === wanted) control.value = control.dataset.value ?? "";
  }
}

function focusHeading() {
  app.querySelector("h1")?.focus({ preventScroll: true });
}

async function load() {
  const [visit, mine] = [wanted, ++turn];
  clearTimeout(timer);
  if (!isSignedIn()) {
    shown = visit.loaded = undefined;
    wasStale = false;
    closeDialogs();
    draw();
    return lookForSso();
  }
  const began = performance.now();
  /** @type {{data: unknown} | {error: unknown}} */
  let outcome;
  try {
    // A new page need not wait for what the last one has just learned.
    if (visit === shown || began - learnedAt > 2 * USUAL_PAUSE) {
      await learn();
      learnedAt = began;
    }
    // Another tab has signed in as someone else, and nothing of this user's may stay.
    visit.user ??= known.me.name;
    if (visit.user !== known.me.name) return reopen();
    outcome = { data: await visit.page.load() };
  } catch (error) {
    outcome = { error };
    if (!isSignedIn()) gate.trouble = error;
  }
  if (mine !== turn) return;
  if (!isSignedIn()) return load();
  // A page that is slow to come is asked for less often.
  const took = performance.now() - began;
  const usual = visit.page.every ?? USUAL_PAUSE;
  const next = "error" in outcome || wasStale ? USUAL_PAUSE : Math.min(30_000, Math.max(usual, 10 * took));
  timer = setTimeout(() => document.hidden || load(), next);
  freezeClock(undefined);
  if ("data" in outcome) heardAt = Date.now();
  visit.error = "error" in outcome ? outcome.error : undefined;
  if ("data" in outcome) visit.loaded = { data: outcome.data, at: now(), due: Date.now() + next };
  // What they may no longer see must not stay on the screen.
  else if (outcome.error instanceof Refusal && [403, 404].includes(outcome.error.status)) visit.loaded = undefined;
  const hasMoved = shown !== undefined && shown.path !== visit.path;
  shown = visit;
  draw();
  if (hasMoved) {
    scrollTo(0, 0);
    focusHeading();
  }
}

async function navigate() {
  const [first, secret] = here().path;
  if (first === "enter") history.replaceState(null, "", href([]));
  const route = here();
  const open = PAGES.get(route.path.map((part, at) => (at ? "*" : part)).join("/")) ?? noSuchPage;
  wanted = { page: open(route), path: route.path.join("/") };
  closeDialogs();
  forgetCursor();
  // Someone else's link must not replace a session. The server sees to that for tickets, and a demo's link has a token.
  if (first === "enter" && secret && (!isSignedIn() || secret.startsWith("allot_ticket_"))) {
    await enter(secret);
    learnedAt = -Infinity;
  }
  draw();
  await load();
}

/** Starts afresh, for whoever is signed in now. */
function reopen() {
  [shown, learnedAt] = [undefined, -Infinity];
  void navigate();
}

/** The second click of a double click would repeat the first, or land on the button that undoes it. */
function dropSecondClick(/** @type {MouseEvent} */ event) {
  if (event.detail < 2 || !(event.target instanceof Element && event.target.closest("button"))) return;
  event.preventDefault();
  event.stopPropagation();
}

document.body.append(h("div", { id: "toasts", role: "status" }));
await returnFromProvider();
addEventListener("click", dropSecondClick, { capture: true });
addEventListener("hashchange", navigate);
addEventListener("allot-refresh", load);
addEventListener("allot-redraw", draw);
addEventListener("storage", reopen);
document.addEventListener("visibilitychange", () => document.hidden || load());
setInterval(listen, USUAL_PAUSE / 2);
setInterval(() => isStale() === wasStale || draw(), 250);
await navigate();
