"""One pipeline for the schemas of answers and of tools.

reading     takes a schema in any accepted form
normal      rewrites it in one dialect, with its references resolved
shapes      multiplies out its alternatives, for grammars and for typing a call's values
validation  says why a finished value does not fit it
patterns    translates its regular expressions
"""
