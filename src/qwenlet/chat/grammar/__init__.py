"""Holds a reply to a schema, a regex, some choices or the tools' formats, token by token, through llguidance.

rules    collects a grammar in llguidance's Lark dialect
spacing  says what white space JSON may have
values   writes the rules for JSON that fits a schema
calls    writes the rules for tool calls
matcher  joins them into the grammar of a turn, compiles it, and follows a reply through it
"""
