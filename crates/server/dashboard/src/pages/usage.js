// What was billed and used.

import { Refusal, get, send } from "../api.js";
import { download, h, valuesOf } from "../dom.js";
import { now, number, percent } from "../format.js";
import { bar, button, callout, empty, footnotes, heading, input, stat, table, tabs, trouble } from "../parts.js";
import { adjust } from "../route.js";
import { known } from "../session.js";
import { budgetCard } from "./budgets.js";

/** @typedef {Api<"UsageRow">} Row */

const DAY = 86_400_000;
const MONEY = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });

/** @type {(time: number) => string} */
const date = (time) => new Date(time).toISOString().slice(0, 10);

/** @type {(amount: string | number | null | undefined, currency?: string | null) => Child} */
const money = (amount, currency) =>
  amount == null ? h("span.muted", {}, "no price") : `${MONEY.format(Number(amount))}\u00a0${currency}`;

/** @type {(rows: Row[], figure: keyof Row) => number} */
const sum = (rows, figure) => rows.reduce((total, row) => total + Number(row[figure] ?? 0), 0);

/** @type {(rows: Row[], owns: boolean) => Node} */
function totals(rows, owns) {
  const currencies = [...new Set(rows.flatMap((row) => row.currency ?? []))];
  const [owned, idle] = [sum(rows, "gpu_hours"), sum(rows, "gpu_hours_idle")];
  return h(
    "div.stats",
    { key: "stats" },
    currencies.map((currency) => {
      const priced = rows.filter((row) => row.currency === currency);
      return stat(owns ? "Bill" : "Worth of use", String(money(sum(priced, owns ? "bill" : "worth_used"), currency)));
    }),
    stat("GPU hours used", number(sum(rows, "gpu_hours_used")), owns && `of ${number(owned)}`),
    owned > 0 && stat("Idle", percent((100 * idle) / owned), `${number(idle)} GPU hours`),
    stat("Borrowed", number(sum(rows, "gpu_hours_borrowed")), "GPU hours"),
    stat("Lost to evictions", number(sum(rows, "gpu_hours_lost")), "GPU hours"),
    stat("CPU hours used", number(sum(rows, "cpu_hours_used"))),
  );
}

/** @type {(rows: Row[], by: string, owns: boolean) => Node} */
function usageTable(rows, by, owns) {
  const most = rows.reduce((most, row) => Math.max(most, row.gpu_hours ?? 0, row.gpu_hours_used), 0);
  const isPriced = rows.some((row) => row.currency);
  return table(rows, (row) => `${row.name} ${row.currency}`, [
    [by[0].toUpperCase() + by.slice(1), (row) => row.name, "name"],
    most > 0 && [
      "Use",
      (row) =>
        bar(
          most,
          [row.gpu_hours_used - row.gpu_hours_borrowed, "var(--blue)"],
          [row.gpu_hours_borrowed, "var(--amber)", "striped"],
        ),
      "stretch wide",
    ],
    owns && ["GPU hours", (row) => number(row.gpu_hours), "number wide"],
    [owns ? "Used" : "GPU hours", (row) => number(row.gpu_hours_used), "number"],
    owns && ["Idle", (row) => number(row.gpu_hours_idle), "number wide"],
    owns && ["Lent", (row) => number(row.gpu_hours_lent), "number wide"],
    ["Borrowed", (row) => number(row.gpu_hours_borrowed), "number wide"],
    ["Wasted", (row) => number(row.gpu_hours_wasted), "number wide"],
    ["Lost", (row) => number(row.gpu_hours_lost), "number wide"],
    ["CPU hours", (row) => number(row.cpu_hours_used), isPriced ? "number wide" : "number"],
    isPriced && ["Worth of use", (row) => money(row.worth_used, row.currency), owns ? "number wide" : "number"],
    isPriced && owns && ["Bill", (row) => money(row.bill, row.currency), "number"],
  ]);
}

/** @type {(route: Route) => Page<[Row[] | Refusal, Api<"BudgetStatus">[]]>} */
export function usagePage({ query }) {
  const hasBills = () => known.me.admin || known.me.projects.length + known.me.allocations.length > 0;
  const [from, until] = [query.from ?? `${date(now()).slice(0, 8)}01`, query.until ?? date(now())];
  // People name the last day that counts, and the API the first that does not.
  const asked = () => ({
    from,
    to: date(Date.parse(until) + DAY),
    by: query.by ?? (hasBills() ? "queue" : "workspace"),
  });
  /** @type {() => Promise<Row[]>} */
  async function report() {
    const wrong = [from, until].find(
      (day) => !/^2\d{3}-/.test(day) || !Date.parse(day) || date(Date.parse(day)) !== day,
    );
    if (wrong !== undefined) throw new Refusal(400, `\`${wrong}\` is not a date; choose another`);
    if (until < from || date(now()) < from) throw new Refusal(400, "that period is empty; choose an earlier first day");
    return get(["usage"], asked());
  }
  /** @type {(label: string, key: string, value: string) => Node} */
  const day = (label, key, value) =>
    h(
      "label.inline",
      {},
      label,
      input(key, { type: "date", value, required: true, min: "2000-01-01", max: "2999-12-31" }),
    );
  /** A date is applied only when asked, since one that is half typed is a date too. @param {Event} event */
  function onsubmit(event) {
    event.preventDefault();
    adjust(valuesOf(event.target));
  }
  async function save() {
    const response = await send("GET", ["usage.csv"], { query: asked(), isDownload: true });
    download(`allot-usage-${from}-${until}.csv`, await response.blob());
  }
  return {
    title: "Usage",
    every: 30_000,
    load: () =>
      Promise.all([
        report().catch((error) => (error instanceof Refusal && error.status === 400 ? error : Promise.reject(error))),
        get(["budgets"]),
      ]),
    draw([rows, budgets]) {
      const by = query.by ?? (hasBills() ? "queue" : "workspace");
      const owns = !["workspace", "user"].includes(by);
      const filters = h(
        "div.tools.filters",
        { key: "filters" },
        tabs("Group by", "by", [...(hasBills() ? ["project", "allocation", "queue"] : []), "workspace", "user"], by),
        h(
          "form.tools",
          { key: `${from} ${until}`, onsubmit },
          day("From", "from", from),
          day("Until", "until", until),
          h("button", {}, "Show"),
        ),
      );
      if (rows instanceof Refusal) return [heading("Use and bills"), filters, callout("error", trouble(rows))];
      return [
        heading(["Use and bills ", h("span.muted", {}, `from ${from} until ${until}`)], button("Export CSV", save)),
        filters,
        rows.length > 0 && totals(rows, owns),
        h(
          "div.card",
          { key: "list" },
          rows.length
            ? usageTable(rows, by, owns)
            : empty("Nothing was used", "no job that you may see ran in this period"),
        ),
        budgetCard(budgets),
        footnotes([
          "days are in UTC, and the last one counts too. A bill is for capacity around the clock, whatever was used",
          "GPU hours are wasted while a job holds GPUs that do nothing",
        ]),
      ];
    },
  };
}
