// Calls to the server, under this browser's session.

import { queryString } from "./route.js";

const PROOF = `allot-proof ${location.pathname}`;
const SIGN_ON = `allot-sign-on ${location.pathname}`;
const WRITE_PATIENCE = 40_000;
const LEAST_READ_PATIENCE = 5000;

/** It grows while the server is slow but there, so that a hung connection is soon given up and a long report still comes. */
let readPatience = LEAST_READ_PATIENCE;

/** @type {(error: unknown) => Promise<never>} */
async function unanswered(error) {
  if (error instanceof DOMException && error.name === "TimeoutError") {
    const before = readPatience;
    const isThere = await fetch("healthz", { signal: AbortSignal.timeout(1500), cache: "no-store" }).then(
      Boolean,
      () => false,
    );
    readPatience = isThere ? Math.min(2 * before, WRITE_PATIENCE) : LEAST_READ_PATIENCE;
  }
  throw new Refusal(0, "the server does not answer; check that it is running");
}

export class Refusal extends Error {
  /** @param {number} status 0 where no answer came. @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const isSignedIn = () => localStorage.getItem(PROOF) !== null;

/** @typedef {{query?: Query, body?: unknown, headers?: Record<string, string>, isDownload?: boolean}} Options */

/** @type {(method: string, path: string[], options?: Options) => Promise<Response>} */
export async function send(method, path, { query = {}, body, headers = {}, isDownload } = {}) {
  // A browser would resolve these, and a shared link could then aim a button at another route.
  if (path.some((part) => /^\.*$/.test(part))) throw new Refusal(404, "there is nothing of that name");
  const proof = localStorage.getItem(PROOF) ?? "";
  const response = await fetch(`api/v1/${path.map(encodeURIComponent).join("/")}${queryString(query)}`, {
    method,
    headers: { "Allot-Proof": proof, ...headers },
    body: body === undefined ? undefined : JSON.stringify(body),
    signal: isDownload ? null : AbortSignal.timeout(method === "GET" ? readPatience : WRITE_PATIENCE),
    cache: "no-store",
  }).catch(unanswered);
  if (response.ok) return response;
  if (response.status === 401 && !headers.Authorization && localStorage.getItem(PROOF) === proof) {
    localStorage.removeItem(PROOF);
  }
  const reply = await response.json().catch(() => null);
  throw new Refusal(response.status, reply?.error?.message ?? `the server answered ${response.status}`);
}

/** @type {<Reply>(method: string, path: string[], options?: Options) => Promise<Reply>} */
export const call = async (method, path, options) => (await send(method, path, options)).json().catch(unanswered);

/** @type {<Reply>(path: string[], query?: Query) => Promise<Reply>} */
export const get = (path, query) => call("GET", path, { query });

/** @type {(token: string) => Promise<void>} */
export async function signIn(token) {
  if (!/^[!-~]+$/.test(token)) throw new Refusal(401, "that is not a token; paste one with nothing around it");
  /** @type {Api<"SessionStatus">} */
  const session = await call("POST", ["session"], { headers: { Authorization: `Bearer ${token}` } });
  localStorage.setItem(PROOF, session.proof);
}

/** A request that is repeated with the same key has its effect only once. */
export const newKey = () => crypto.getRandomValues(new BigUint64Array(4)).join("-");

/** Leaves for the provider of single sign-on. */
export async function beginSignOn() {
  const secret = newKey();
  /** @type {{url: string, state: string}} */
  const { url, state } = await call("POST", ["sso", "start"], { body: { secret } });
  sessionStorage.setItem(SIGN_ON, JSON.stringify({ secret, state, hash: location.hash }));
  location.assign(url);
}

/** @type {(answer: URLSearchParams) => Promise<void>} Signs in with what the provider has sent back. */
export async function finishSignOn(answer) {
  const { secret, state, hash } = JSON.parse(sessionStorage.getItem(SIGN_ON) ?? "{}");
  sessionStorage.removeItem(SIGN_ON);
  if (answer.get("state") !== state) throw new Error("that sign-in did not begin in this tab; begin again");
  history.replaceState(null, "", location.pathname + hash);
  if (!answer.has("code")) throw new Error(`the provider has refused, with \`${answer.get("error")}\``);
  /** @type {{credential: string}} */
  const { credential } = await call("POST", ["sso", "finish"], { body: { secret, code: answer.get("code") } });
  await signIn(credential);
}

export async function signOut() {
  // A draft may hold secrets.
  sessionStorage.clear();
  await send("DELETE", ["session"]).finally(() => localStorage.removeItem(PROOF));
}
