/** A model runs only if its manifest has this as `machine.interface`. site/folder.py has the same number. */
export const INTERFACE = 1;
