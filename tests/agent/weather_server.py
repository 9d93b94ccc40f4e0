"""An MCP server for the tests, made with the official SDK. The first argument says how it behaves."""

import io
import os
import sys
import time
from pathlib import Path

from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

mode = sys.argv[1]
server = MCPServer("weather")


@server.tool()
def get_weather(city: str, days: int = 1):
    """Get the weather."""
    if "CALLS" in os.environ:
        with Path(os.environ["CALLS"]).open("a") as calls:
            print(city, os.getpid(), file=calls)
    if mode == "dies":
        print("out of \x1b[31mclouds", file=sys.stderr, flush=True)
        os._exit(3)
    if mode == "hangs":
        time.sleep(600)
    if city == "Atlantis":
        raise ToolError("no such city")
    if city == "Map":
        import PIL.Image

        png = io.BytesIO()
        PIL.Image.new("RGB", (64, 64), "red").save(png, "PNG")
        return ["A map.", Image(data=png.getvalue(), format="png")]
    if city == "Icon":
        return [Image(data=b"\0\0\1\0\1\0", format="x-icon"), "rainy"]
    return "rainy\n" * 5000 if mode == "wordy" else "rainy"


if mode in ("streamable-http", "sse"):
    server.run(mode, host="127.0.0.1", port=0)
else:
    server.run()
