// The address says all that a page shows, so that any view can be shared as a link.

/** @type {(query: Query) => string} */
export function queryString(query) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given.map(([name, value]) => [name, String(value)]))}` : "";
}

/** @type {(path: string[], query?: Query) => string} */
export const href = (path, query = {}) => `#/${path.map(encodeURIComponent).join("/")}${queryString(query)}`;

/** @type {() => Route} */
export function here() {
  const [path, ...query] = location.hash.slice(1).split("?");
  // This decodes as a query does, and so takes a broken escape as it stands.
  const decode = (/** @type {string} */ part) => new URLSearchParams(`_=${part}`).get("_") ?? "";
  return {
    path: path.split("/").filter(Boolean).map(decode),
    query: Object.fromEntries(new URLSearchParams(query.join("?"))),
  };
}

/** @type {(changes: Query) => string} */
export const hrefWith = (changes) => href(here().path, { ...here().query, ...changes });

/**
 * With no new entry in the browser's history.
 * @type {(changes: Query) => void}
 */
export const adjust = (changes) => location.replace(hrefWith(changes));

/** Draws the page again, from the data that it has. */
export const redraw = () => void dispatchEvent(new Event("allot-redraw"));

/** Loads its data again too. */
export const refresh = () => void dispatchEvent(new Event("allot-refresh"));
