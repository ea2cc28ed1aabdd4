// Budgets: how they stand, and changing them.

import { get } from "../api.js";
import { h } from "../dom.js";
import { count, number, percent } from "../format.js";
import { badge, bar, button, callout, card, empty, field, input, select, some, table, tools } from "../parts.js";
import { href } from "../route.js";
import { known } from "../session.js";
import { applying, edit } from "./edits.js";

/** @typedef {Api<"Budget">} Budget */

/** @type {(budget: Budget) => string} */
const holderOf = ({ workspace, user }) => (workspace ? `workspace ${workspace}` : `user ${user}`);

/** @type {(budget: Budget) => string} */
const keyOf = (budget) => `${holderOf(budget)} ${budget.currency} ${budget.period}`;

/** @type {(budgets: Api<"BudgetStatus">[]) => Child} */
export function budgetNotices(budgets) {
  const notices = [
    ["spent", "spent"],
    ["nearly_spent", "nearly spent"],
  ].map(([state, words]) => {
    const holders = budgets.filter((it) => it.state === state).map((it) => holderOf(it.budget));
    const link = h("a", { href: href(["usage"]) }, `${count(holders.length, "budget")} ${words}`);
    return holders.length > 0 && callout("warning", link, ": ", some(holders, String));
  });
  return h("div.notices", { key: "budgets" }, notices);
}

/** @type {(old: Budget | undefined, ...fresh: object[]) => Promise<import("./edits.js").Request>} */
async function replacing(old, ...fresh) {
  /** @type {Api<"BudgetStatus">[]} */
  const all = await get(["budgets"]);
  return applying({
    budgets: [...all.map((it) => it.budget).filter((it) => !old || keyOf(it) !== keyOf(old)), ...fresh],
  });
}

/** @type {(old?: Budget) => void} */
const editBudget = (old) =>
  edit(
    old ? `Budget of ${holderOf(old)}` : "New budget",
    "Save",
    () => [
      field("For a", select({ name: "kind" }, ["workspace", "user"], old?.user ? "user" : "workspace")),
      field("Name", input("name", { required: true, value: old?.workspace ?? old?.user })),
      field("Amount", input("amount", { required: true, inputmode: "decimal", value: old?.gpu_hours ?? old?.money })),
      field("Warn at", input("warn_at", { value: old?.warn_at, placeholder: "80%" })),
      field("Currency", input("currency", { value: old?.currency }), "Leave it empty for GPU hours."),
      field("Each", select({ name: "period" }, ["day", "week", "month", "quarter", "year"], old?.period ?? "month")),
      field(
        "Then new jobs",
        select({ name: "when_spent" }, ["wait", ["shared", "run only in shared"]], old?.when_spent),
      ),
    ],
    ({ kind = "", name, amount, ...rest }) =>
      name && amount
        ? replacing(old, {
            [kind]: name,
            [rest.currency ? "money" : "gpu_hours"]: amount,

            ...rest,
          })
        : undefined,
  );

/** @type {(budgets: Api<"BudgetStatus">[]) => Child} */
export function budgetCard(budgets) {
  const colours = { ok: "var(--blue)", nearly_spent: "var(--amber)", spent: "var(--red)" };
  const remove = (/** @type {Budget} */ it) =>
    edit(
      `Remove the budget of ${holderOf(it)}`,
      "Remove",
      () => null,
      () => replacing(it),
    );
  return (
    (budgets.length > 0 || known.me.admin) &&
    card(
      "Budgets",
      known.me.admin && button("New budget", () => editBudget()),
      budgets.length
        ? table(budgets, (it) => keyOf(it.budget), [
            ["Of", (it) => holderOf(it.budget), "prose"],
            ["Use", (it) => bar(it.limit, [it.used, colours[it.state]]), "stretch wide"],
            ["Used", (it) => `${number(it.used)} of ${number(it.limit)} ${it.unit} this ${it.budget.period}`, "prose"],
            ["Share", (it) => percent(Math.floor((100 * it.used) / it.limit)), "number wide"],
            ["Renews", (it) => it.renews_at.slice(0, 10), "wide"],
            ["State", (it) => badge(it.state)],
            known.me.admin && [
              "Actions",
              ({ budget }) =>
                tools(
                  button("Change", () => editBudget(budget)),
                  button("Remove", () => remove(budget)),
                ),
              "number",
            ],
          ])
        : empty("No budgets", "a budget bounds what a workspace or a user may use in a period"),
    )
  );
}
