"""`qwenlet mcp`, through the official client."""

import asyncio
import json
import os
import shutil
import sys

import mcp
from helpers import DATA

from qwenlet.retrieval.mcp_server import PART_CHARACTERS

SECRET = "The vault opens with 5566."


def test_a_client_searches_and_reads_a_folder_and_nothing_else(search, embedder, folder):
    outside = folder.with_name("outside.txt")
    for path in (outside, folder / ".env.txt", folder / ".git/config.txt", folder.with_name("notes2") / "c.txt"):
        path.parent.mkdir(exist_ok=True)
        path.write_text(SECRET)
    (folder / "link.txt").symlink_to(outside)
    (folder / "unhidden.txt").symlink_to(folder / ".env.txt")
    (folder / "up").symlink_to(folder.parent)
    (folder / "alias.txt").symlink_to(folder / "lease.txt")
    shutil.copy(DATA / "released/index-0.2.0/share/report.pdf", folder)
    long_text = "Start." + " " * PART_CHARACTERS + "End."
    (folder / "long.txt").write_text(long_text)
    assert search("vault")[0].text == SECRET  # the owner's own search follows links, and shares its index
    arguments = ["-m", "qwenlet", "mcp", str(folder), "--embedder", str(embedder.folder), "--threads", "1"]

    async def use(client):
        async def call(tool, is_error=False, **arguments):
            result = await client.call_tool(tool, arguments)
            [content] = result.content
            assert result.is_error == is_error, content.text
            assert "5566" not in content.text
            return content.text

        assert [tool.name for tool in (await client.list_tools()).tools] == ["search", "read", "list_files"]
        [best] = json.loads(await call("search", query="Where do kites nest?", top=1))
        assert (best["file"], best["headings"]) == ("garden/birds.md", ["Birds"])
        assert await call("read", file=best["file"]) == (folder / best["file"]).read_text()
        [rent] = json.loads(await call("search", query="rent", top=1))
        assert {rent["file"], *rent["copies"]} == {"lease.txt", "alias.txt"}
        assert await call("read", file="report.pdf", page=1) == "[Page 1]\nThe boiler was serviced in May."
        assert "no page 9" in await call("read", True, file="report.pdf", page=9)
        first, _, rest = (await call("read", file="long.txt")).partition("\n")
        assert f"offset={PART_CHARACTERS}" in rest
        assert first + await call("read", file="long.txt", offset=PART_CHARACTERS) == long_text

        await call("search", query="vault", top=50)
        names = ["a.txt", "alias.txt", "b.txt", "garden/birds.md", "lease.txt", "long.txt", "report.pdf", "zh.txt"]
        assert (await call("list_files")).split() == names
        hidden = [".env.txt", ".git/config.txt", "link.txt", "unhidden.txt", "up/outside.txt"]
        for name in (*hidden, "../outside.txt", "garden/../../outside.txt", "../notes2/c.txt", str(outside), "a\0"):
            assert "no document" in await call("read", True, file=name)
            assert "No file matches" in await call("search", True, query="vault", only=name)

        (folder / "a.txt").unlink()
        (folder / "a.txt").symlink_to(outside)
        (folder / "new.txt").write_text("The ferry leaves at noon.")
        await call("read", True, file="a.txt")
        assert json.loads(await call("search", query="ferry"))[0]["file"] == "new.txt"

    async def connect():
        server = mcp.StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
        async with mcp.Client(server) as client:
            await use(client)

    asyncio.run(connect())
