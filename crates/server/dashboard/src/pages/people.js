// Users, their tokens, and the list of who changed what.

import { call, get } from "../api.js";
import { openDialog } from "../dialog.js";
import { h } from "../dom.js";
import { faultIn } from "../faults.js";
import { moment } from "../format.js";
import {
  button,
  card,
  check,
  empty,
  field,
  heading,
  input,
  menu,
  sentence,
  some,
  table,
  toast,
  tools,
} from "../parts.js";
import { here, href, hrefWith } from "../route.js";
import { known } from "../session.js";
import { checkExistence } from "./edits.js";

const ENTRIES = 100;

/** @typedef {Api<"UserStatus">} User */

export const adminTabs = () =>
  known.me.admin &&
  h(
    "nav.tabs",
    { key: "admin", "aria-label": "Administration" },
    [
      ["admin", "Cluster"],
      ["users", "Users"],
      ["tokens", "Tokens"],
      ["audit", "Audit"],
    ].map(([path, name]) => h("a", { href: href([path]), "aria-current": here().path[0] === path && "true" }, name)),
  );

/** @type {(workspaces: string[], old?: User) => void} */
function editUser(workspaces, old) {
  const projects = [...new Set(known.overview.allocations.map((it) => it.project))];
  /** @type {(values: import("../dialog.js").Values) => Promise<void>} */
  async function act(values) {
    const name = old?.name ?? values.name ?? "";
    /** @type {User[]} */
    const users = await get(["users"]);
    checkExistence("user", name, !old, users);
    const present = users.find((it) => it.name === name);
    /** @type {(kind: "workspaces" | "projects", offered: string[]) => string[]} Only the boxes that were changed here count. */
    function ticked(kind, offered) {
      const isChanged = (/** @type {string} */ it) =>
        Boolean(values[`${kind} ${it}`]) !== Boolean(old?.[kind].includes(it));
      const changed = offered.filter(isChanged);
      return [
        ...(present?.[kind] ?? []).filter((it) => !changed.includes(it)),
        ...changed.filter((it) => values[`${kind} ${it}`]),
      ];
    }
    const roles = !old?.sso && {
      workspaces: ticked("workspaces", workspaces),
      projects: ticked("projects", projects),
      admin: Boolean(values.admin) === Boolean(old?.admin) ? undefined : Boolean(values.admin),
    };
    const account = (values.account ?? null) === (old?.account ?? null) ? undefined : (values.account ?? "");
    /** @type {User} */
    const user = await call("PUT", ["users", name], {
      body: { ...roles, account, shared_account: Boolean(values.shared) },
    });
    user.warnings.forEach((it) => toast("warning", sentence(it)));
  }
  openDialog({
    title: old ? `User ${old.name}` : "New user",
    verb: old ? "Save" : "Create",
    body: () => [
      !old && field("Name", input("name", { required: true })),
      field("Unix account", input("account", { value: old?.account }), "Their jobs run under it."),
      old?.sso
        ? h("p", {}, "Their roles follow their groups at the provider of single sign-on.")
        : [
            workspaces.map((it) =>
              check(`Member of workspace ${it}`, `workspaces ${it}`, old?.workspaces.includes(it)),
            ),
            projects.map((it) => check(`Administrator of project ${it}`, `projects ${it}`, old?.projects.includes(it))),
            check("Administrator of the server", "admin", old?.admin),
          ],
      !old && check("Share the server's account, if it is not root", "shared"),
    ],
    act,
  });
}

/** @type {(title: string, verb: string, effect: string, path: string[]) => Node} */
const removal = (title, verb, effect, path) =>
  button(verb, () =>
    openDialog({ title, verb, isDangerous: true, body: () => h("p", {}, effect), act: () => call("DELETE", path) }),
  );

/** @type {() => Page<[User[], Api<"WorkspaceStatus">[]]>} */
export const usersPage = () => ({
  title: "Users",
  every: 5000,
  load: () => Promise.all([get(["users"]), get(["workspaces"])]),
  draw([users, workspaces]) {
    const names = workspaces.map((it) => it.name);
    const roles = (/** @type {User} */ it) => [
      ...(it.admin ? ["server administrator"] : []),
      ...it.projects.map((name) => `administrator of ${name}`),
      ...it.allocations.map((name) => `owner of ${name}`),
    ];
    const actions = (/** @type {User} */ it) =>
      tools(
        button("Change", () => editUser(names, it)),
        removal(`Delete user ${it.name}?`, "Delete", "Their tokens and sessions end. No file is touched.", [
          "users",
          it.name,
        ]),
      );
    return [
      heading("Users", adminTabs()),
      card(
        "All users",
        button("New user", () => editUser(names)),
        table(users, (it) => it.name, [
          ["User", (it) => [it.name, it.sso && h("span.muted", {}, " · single sign-on")], "prose"],
          ["Workspaces", (it) => some(it.workspaces, String), "prose"],
          ["Roles", (it) => some(roles(it), String), "wide prose"],
          ["Account", (it) => it.account, "wide"],
          ["Actions", actions, "number"],
        ]),
      ),
    ];
  },
});

/** A session cannot make a token, which would outlast it. So one of the user's own is asked for. */
const newToken = () =>
  openDialog({
    title: "New token",
    verb: "Create",
    body: () => [
      known.me.admin && field("For user", input("user", { value: known.me.name, required: true })),
      field("Label", input("name")),
      field("Expires in", input("expires_in", { value: "90d" })),
      field(
        "A token of yours",
        input("own", { type: "password", required: true }),
        "Revoking that revokes the new one too.",
      ),
    ],
    async act({ own = "", ...body }) {
      if (!/^[!-~]+$/.test(own)) throw faultIn("own", "that is not a token");
      /** @type {Api<"TokenStatus">} */
      const made = await call("POST", ["tokens"], { body, headers: { Authorization: `Bearer ${own}` } }).catch(
        (error) =>
          Promise.reject(error.status === 401 ? faultIn("own", "that token is wrong, or has been revoked") : error),
      );
      const shown = () =>
        field("Token", input("token", { value: made.token, readonly: true }), "It is never shown again.");
      openDialog({ title: `Token for ${made.user}`, verb: "Done", body: shown, act: async () => undefined });
    },
  });

/** @type {() => Page<Api<"TokenStatus">[]>} */
export const tokensPage = () => ({
  title: "Tokens",
  every: 5000,
  load: () => get(["tokens"]),
  draw: (tokens) => [
    heading("Tokens", adminTabs()),
    card(
      known.me.admin ? "Everyone's" : "Yours",
      button("New token", newToken),
      tokens.length
        ? table(tokens, (it) => it.id, [
            ["Id", (it) => h("code", {}, it.id)],
            ["User", (it) => it.user, "prose"],
            ["Label", (it) => it.name, "wide prose"],
            ["Made", (it) => moment(it.created_at), "wide"],
            ["Expires", (it) => it.expires_at?.slice(0, 10) ?? "never", "wide"],
            [
              "Actions",
              (it) =>
                removal(
                  `Revoke token ${it.id}?`,
                  "Revoke",
                  "The tokens and sessions that were made with it end too. Jobs go on.",
                  ["tokens", it.id],
                ),
              "number",
            ],
          ])
        : empty("No tokens", "a token lets a program or the command line act as its user"),
    ),
  ],
});

/** @type {(route: Route) => Page<[Api<"AuditEntry">[], User[]]>} */
export const auditPage = ({ query: { user, before } }) => ({
  title: "Audit",
  every: 5000,
  load: () => Promise.all([get(["audit"], { user, before, limit: ENTRIES }), get(["users"])]),
  draw: ([entries, users]) => [
    heading(
      "Audit",
      menu("User", "user", [["", "All users"], ...users.map((it) => it.name)], user, { before: null }),
      adminTabs(),
    ),
    h(
      "div.card",
      { key: "list" },
      entries.length
        ? table(entries, (it) => String(it.number), [
            ["When", (it) => moment(it.at)],
            ["Who", (it) => it.user, "prose"],
            ["What", (it) => sentence(it.what), "prose"],
          ])
        : empty("Nothing", "changes to the configuration, users and jobs are listed here"),
    ),
    h(
      "nav.tools",
      { key: "pages", "aria-label": "More entries" },
      before && h("a.button", { href: hrefWith({ before: null }) }, "Newest"),
      entries.length === ENTRIES && h("a.button", { href: hrefWith({ before: entries.at(-1)?.number }) }, "Older"),
    ),
  ],
});
