// What was billed and used.

import { get, send } from "../api.js";
import { download, h } from "../dom.js";
import { now, number, percent } from "../format.js";
import { bar, button, empty, footnotes, heading, input, stat, table, tabs } from "../parts.js";
import { adjust } from "../route.js";
import { known } from "../session.js";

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
    ["Lost", (row) => number(row.gpu_hours_lost), "number wide"],
    ["CPU hours", (row) => number(row.cpu_hours_used), isPriced ? "number wide" : "number"],
    isPriced && ["Worth of use", (row) => money(row.worth_used, row.currency), owns ? "number wide" : "number"],
    isPriced && owns && ["Bill", (row) => money(row.bill, row.currency), "number"],
  ]);
}

/** @type {(route: Route) => Page<Row[]>} */
export function usagePage({ query }) {
  const hasBills = () => known.me.admin || known.me.projects.length + known.me.allocations.length > 0;
  const [from, until] = [query.from ?? `${date(now()).slice(0, 8)}01`, query.until ?? date(now())];
  // People name the last day that counts, and the API the first that does not.
  const asked = () => ({
    from,
    to: Date.parse(until) ? date(Date.parse(until) + DAY) : until,
    by: query.by ?? (hasBills() ? "queue" : "workspace"),
  });
  /** @type {(label: string, key: string, value: string) => Node} */
  function day(label, key, value) {
    /** @type {(event: Event) => void} */
    function onchange({ target }) {
      const box = /** @type {HTMLInputElement} */ (target);
      if (box.reportValidity()) adjust({ [key]: box.value });
    }
    const bounds = key === "from" ? { min: "2000-01-01", max: until } : { min: from, max: date(now()) };
    return h("label.inline", { key }, label, input(key, { type: "date", "data-value": value, onchange, ...bounds }));
  }
  const save = async () =>
    download(`allot-usage-${from}-${until}.csv`, await (await send("GET", ["usage.csv"], { query: asked() })).blob());
  return {
    title: "Usage",
    every: 30_000,
    load: () => get(["usage"], asked()),
    draw(rows) {
      const { by } = asked();
      const owns = !["workspace", "user"].includes(by);
      return [
        heading("Use and bills", button("Export CSV", save)),
        h(
          "div.tools.filters",
          { key: "filters" },
          tabs("Group by", "by", [...(hasBills() ? ["project", "allocation", "queue"] : []), "workspace", "user"], by),
          day("From", "from", from),
          day("Until", "until", until),
        ),
        rows.length > 0 && totals(rows, owns),
        h(
          "div.card",
          { key: "list" },
          rows.length
            ? usageTable(rows, by, owns)
            : empty("Nothing was used", "no job that you may see ran in this period"),
        ),
        footnotes(["days are in UTC. A bill is for capacity around the clock, whatever was used"]),
      ];
    },
  };
}
