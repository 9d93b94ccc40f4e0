/** The folder of `serve --documents`, and how far its index is. */
export interface Folder {
  name: string;
  indexing: boolean;
  files: number;
  done: number;
  fault: string | null;
  notices: string[];
}

/** A quote that an answer rests on. */
export interface Quote {
  /** By which the answer cites it. */
  number: number;
  quote: string;
  before: string;
  /** Its file's, within the folder or as it was attached. */
  name: string;
  place: string;
  page: number | null;
  attachment: string | null;
  /** The SHA-256 of an attached file. */
  digest: string | null;
}
