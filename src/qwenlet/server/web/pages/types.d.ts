/** Left, top, right and bottom, from 0 to 1000 of the upright page. */
export type Box = [number, number, number, number];

/** Where a page is among a document's. */
export interface PageAddress {
  part: number;
  index: number;
  number: number | null;
  attachment: string | null;
}

export interface Word {
  text: string;
  box: Box;
}

export interface Picture {
  url: string;
  width: number;
  height: number;
  /** It is the whole page, and no picture within its text. */
  isPage: boolean;
}

export interface PageView {
  text: string;
  words: Word[];
  pictures: Picture[];
}

/** Gives a document's pages. The viewer shows the message of any error. */
export interface PageSource {
  outline(): Promise<PageAddress[]>;
  page(address: PageAddress): Promise<PageView>;
}

/** Some words of a document. What its format does not have is null. */
export interface Citation {
  quote: string | null;
  page: number | null;
  box: Box | null;
}
