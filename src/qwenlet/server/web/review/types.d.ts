import type { Citation } from "../pages/types.js";

/** From a row to one of its values, such as ["lines", 2, "amount"]. */
export type Steps = (string | number)[];

export interface Summary {
  key: string;
  number: number;
  title: string;
  state: "doubtful" | "open" | "checked";
  problem: string;
}

export interface Overview {
  job: string;
  name: string;
  revision: string;
  isFileBehind: boolean;
  fault: string;
  rows?: Summary[];
}

interface Place {
  steps: Steps;
  path: string;
  label: string;
  description: string;
}

export interface Leaf extends Place {
  text: string;
  kind: "text" | "date" | "number" | "integer";
  choices: string[];
  evidence: Citation & { status: "found" | "seen" | "inferred" | "absent" | "doubtful" | "corrected" };
}

export interface List extends Place {
  items: FormNode[][];
}

export type FormNode = Leaf | List;

export interface Row extends Summary {
  values: Record<string, unknown>;
  nodes: FormNode[];
  problems: { text: string; paths: string[] }[];
  notices: string;
}

/** server/review/changes.py explains the members. */
export interface Change {
  key: string;
  action: "set" | "add" | "remove" | "accept" | "reopen";
  steps?: Steps;
  seen?: unknown;
  text?: string;
  is_exact?: boolean;
  replaces?: string[];
  picked?: Citation;
  item?: unknown;
}

export interface Refusal {
  message: string;
  choices: string[];
}

/** A change that is not saved: on its way, or refused. */
export interface Unsaved {
  id: string;
  change: Change;
  refusal?: Refusal;
}
