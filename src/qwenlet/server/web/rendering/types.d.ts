/** A tag, its attributes and its children. The page builds its DOM from these, and parses no HTML. */
export type Branch = [tag: string, attributes: Record<string, string>, children: Tree[]];
export type Tree = string | Branch;

/** A text's blocks. No later text can change the settled ones, so a stream need not render their source again. */
export interface RenderedText {
  blocks: Tree[];
  numSettledBlocks: number;
  settledLength: number;
}
