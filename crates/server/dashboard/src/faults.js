// The server's refusals in the page's words, and on the field that they are about.

/** @type {[RegExp, string][]} */
const WORDS = [
  [/^request body, line \d+, column \d+(, key `[^`]*`)?: /, ""],
  [/pass --force/g, "tick “Force it”"],
  [/ with --shared-account/, " by ticking “Share the server's account”"],
  [/; map one with --account/, "; give them one"],
  [/`allot release \S+`/g, "Release"],
  [/`allot resubmit( \S+)?`/g, "Resubmit"],
  [/; `allot (status|token list)[^;]*/g, ""],
  [/(another )?`workdir`/g, "$1folder"],
];

/** @type {(text: string) => string} */
export const reworded = (text) => WORDS.reduce((text, [theirs, ours]) => text.replace(theirs, ours), text);

/** @type {(error: unknown) => string} */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/** @type {{keys: string[], message: string, isPlaced: boolean} | undefined} */
let current;

/**
 * Draws a form's fields, one of which may take the error. Returns them, and the error if none did.
 * @type {(error: unknown, draw: () => Child) => [Child, unknown]}
 */
export function withFault(error, draw) {
  const message = error ? messageOf(error) : "";
  const path = /^request body, [^:]*key `([^`]*)`/.exec(message)?.[1] ?? /`(workdir|notify|env)`/.exec(message)?.[1];
  const fault = (current = { keys: path?.split(/\W+/) ?? [], message, isPlaced: false });
  const fields = draw();
  current = undefined;
  return [fields, fault.isPlaced ? undefined : error];
}

/** @type {(name: string | null) => string | undefined} */
export function claimFault(name) {
  if (!current || current.isPlaced || !name || !current.keys.includes(name)) return undefined;
  current.isPlaced = true;
  return current.message;
}

/** @type {(name: string, message: string) => Error} A fault that the page itself finds in a field. */
export const faultIn = (name, message) => new Error(`request body, line 0, column 0, key \`${name}\`: ${message}`);
