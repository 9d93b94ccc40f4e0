"""The tree that the page is sent in place of HTML."""

from dataclasses import dataclass, field


@dataclass
class Element:
    tag: str
    children: list["Node"] = field(default_factory=list)
    attributes: dict[str, str] = field(default_factory=dict)


Node = str | Element


def as_json(node: Node) -> object:
    """Text is a string, and an element is [tag, attributes, children]."""
    if isinstance(node, str):
        return node
    return [node.tag, node.attributes, [as_json(child) for child in node.children]]


def joined(nodes: list[Node]) -> list[Node]:
    """The same nodes, with neighbouring texts made one and empty ones left out."""
    result: list[Node] = []
    for node in nodes:
        if isinstance(node, str) and result and isinstance(result[-1], str):
            result[-1] += node
        elif node:
            result.append(node)
    return result
