// Calls to the server, under this browser's session.

import { queryString } from "./route.js";

const PROOF = `allot-proof ${location.pathname}`;
const PATIENCE = 40_000;

export class Refusal extends Error {
  /** @param {number} status 0 where no answer came. @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const isSignedIn = () => localStorage.getItem(PROOF) !== null;

/** @typedef {{query?: Query, body?: unknown, headers?: Record<string, string>}} Options */

/** @type {(method: string, path: string[], options?: Options) => Promise<Response>} */
export async function send(method, path, { query = {}, body, headers = {} } = {}) {
  // A browser would resolve these, and a shared link could then aim a button at another route.
  if (path.some((part) => /^\.*$/.test(part))) throw new Refusal(404, "there is nothing of that name");
  const proof = localStorage.getItem(PROOF) ?? "";
  const response = await fetch(`api/v1/${path.map(encodeURIComponent).join("/")}${queryString(query)}`, {
    method,
    headers: { "Allot-Proof": proof, ...headers },
    body: body === undefined ? undefined : JSON.stringify(body),
    signal: AbortSignal.timeout(PATIENCE),
    cache: "no-store",
  }).catch(() => Promise.reject(new Refusal(0, "the server does not answer; check that it is running")));
  if (response.ok) return response;
  if (response.status === 401 && !headers.Authorization && localStorage.getItem(PROOF) === proof) {
    localStorage.removeItem(PROOF);
  }
  const reply = await response.json().catch(() => null);
  throw new Refusal(response.status, reply?.error?.message ?? `the server answered ${response.status}`);
}

/** @type {<Reply>(method: string, path: string[], options?: Options) => Promise<Reply>} */
export const call = async (method, path, options) => (await send(method, path, options)).json();

/** @type {<Reply>(path: string[], query?: Query) => Promise<Reply>} */
export const get = (path, query) => call("GET", path, { query });

/** @type {(token: string) => Promise<void>} */
export async function signIn(token) {
  if (!/^[!-~]+$/.test(token)) throw new Refusal(401, "that is not a token; paste one with nothing around it");
  /** @type {Api<"SessionStatus">} */
  const session = await call("POST", ["session"], { headers: { Authorization: `Bearer ${token}` } });
  localStorage.setItem(PROOF, session.proof);
}

export async function signOut() {
  await send("DELETE", ["session"]).finally(() => localStorage.removeItem(PROOF));
}
