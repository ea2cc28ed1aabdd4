// The API's types are made from its OpenAPI document by scripts/lint.
type Schemas = import("openapi").components["schemas"];
type Api<Name extends keyof Schemas> = Schemas[Name];
type Job = Api<"JobStatus">;

type Child = Node | string | number | false | null | undefined | Child[];
type Query = Record<string, string | number | boolean | null | undefined>;

interface Route {
  path: string[];
  query: Record<string, string | undefined>;
}

/** `load` is called every so many milliseconds while the page is seen, and `draw` whenever anything has changed. */
interface Page<Data> {
  title: string;
  every?: number;
  load(): Promise<Data>;
  draw(data: Data): Child;
}

/** A value that held for a time, drawn from `base` up. */
interface Stretch {
  from: number;
  to: number;
  value: number;
  base?: number;
}

interface Layer {
  name: string;
  colour: string;
  style: "area" | "faint" | "line" | "dashed";
  stretches: Stretch[];
}

interface Axis {
  from: number;
  to: number;
  /** Set where the axis goes on into the future. */
  now?: number;
}
