"""Plain-text help that is grouped by topic. typer groups only when it draws boxes, which also wrap its errors."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand, TyperGroup

Rows = list[tuple[str, str]]


def _write_sections(formatter: Any, sections: dict[str, Rows]) -> None:
    for heading, rows in sections.items():
        with formatter.section(heading):
            formatter.write_dl(rows)


def _heading_of(item: object, default: str) -> str:
    heading = getattr(item, "rich_help_panel", None)
    return heading if isinstance(heading, str) else default


class CommandByTopic(TyperCommand):
    """Lists flags under their `rich_help_panel`, and shows the epilog as examples."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict[str, Rows](list)
        for parameter in sorted(self.get_params(ctx), key=lambda p: p.param_type_name != "argument"):
            if row := parameter.get_help_record(ctx):
                default = "Arguments" if parameter.param_type_name == "argument" else "Options"
                sections[_heading_of(parameter, default)].append(row)
        _write_sections(formatter, sections)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_examples(formatter, self.epilog)


class GroupByTopic(TyperGroup):
    """Lists commands under their `rich_help_panel`, each with its first sentence."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict[str, Rows](list)
        for name, command in self.commands.items():
            sections[_heading_of(command, "Commands")].append((name, command.get_short_help_str(200)))
        _write_sections(formatter, sections)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_examples(formatter, self.epilog)


def _write_examples(formatter: Any, examples: str | None) -> None:
    """Each on a line of its own, never wrapped, so that it can be copied."""
    if examples:
        with formatter.section("Examples"):
            for line in examples.splitlines():
                formatter.write(f"  {line}\n")
