// The page for those who are not signed in.

import { Refusal, beginSignOn, finishSignOn, get, isSignedIn, signIn } from "./api.js";
import { h, valuesOf } from "./dom.js";
import { button, callout, field, input, sentence, toast, trouble } from "./parts.js";
import { redraw } from "./route.js";

/** @type {{trouble?: unknown, hasSso?: boolean, terminalCode?: string | null}} */
export const gate = {};

/** @type {(attempt: Promise<void>) => Promise<void>} */
async function report(attempt) {
  try {
    await attempt;
    gate.trouble = undefined;
  } catch (error) {
    const isWrong = error instanceof Refusal && error.message.includes("Authorization");
    gate.trouble = isWrong ? new Error("that token is wrong, or has been revoked") : error;
    if (isSignedIn()) toast("error", trouble(gate.trouble));
  }
}

/** @type {(token: string) => Promise<void>} */
export const enter = (token) => report(signIn(token));

/** Takes the provider's answer, if the address has one. */
export async function returnFromProvider() {
  const answer = new URLSearchParams(location.search);
  if (!answer.has("state")) return;
  history.replaceState(null, "", location.pathname);
  if (answer.get("state")?.startsWith("terminal-") && answer.has("code")) gate.terminalCode = answer.get("code");
  else await report(finishSignOn(answer));
}

export async function lookForSso() {
  gate.hasSso = await get(["sso"]).then(Boolean, () => gate.hasSso);
  redraw();
}

const brand = () => h("h1.brand", {}, h("img", { src: "dashboard/icon.svg", alt: "" }), "allot");

/** @type {(code: string) => Node} */
export const terminalCodePage = (code) =>
  h(
    "main.gate",
    { key: "code" },
    h(
      "div.card",
      {},
      brand(),
      h("p", {}, sentence("paste this code into the `allot login` that you have just run, and give it to nobody")),
      field("Code", input("code", { value: code, readonly: true })),
    ),
  );

/** @type {(then: () => unknown) => Node} */
export function signInPage(then) {
  /** @param {Event} event */
  async function onsubmit(event) {
    event.preventDefault();
    await enter(valuesOf(event.target).token ?? "");
    then();
  }
  const hint = "run `allot dashboard` for a link that signs you in, or paste a token from `allot token create`";
  return h(
    "main.gate",
    { key: "gate" },
    h(
      "form.card",
      { onsubmit },
      brand(),
      gate.hasSso && button("Use single sign-on", () => report(beginSignOn()), "primary"),
      h("p", { key: "hint" }, sentence(gate.hasSso ? `or ${hint}` : hint)),
      field("Token", input("token", { type: "password", required: true, autofocus: true })),
      gate.trouble ? callout("error", trouble(gate.trouble)) : null,
      h("button", { key: "enter", class: !gate.hasSso && "primary" }, "Sign in"),
    ),
  );
}
