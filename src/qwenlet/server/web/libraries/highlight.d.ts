// The package has no types. These are of the part that is used.

export interface Scope {
  scope?: string;
  children: (Scope | string)[];
}

declare const highlighter: {
  getLanguage(name: string): object | undefined;
  registerLanguage(name: string, grammar: unknown): void;
  highlight(code: string, options: { language: string }): { _emitter: { root: Scope } };
};
export default highlighter;
