"""Runs one real agent through `qwenlet launch` for one forced tool turn, and prints what was exchanged as JSON.

The test starts this in a network namespace that has only loopback. The tiny model cannot choose a coding agent's tool,
so a relay between the agent and a real server forces the choice: it pins the first request to the agent's shell tool
with one command, and lets the second, which must hold that command's output, say one fixed word.
"""

import http.server
import json
import socket
import subprocess
import sys
import threading

import httpx
from helpers import serving

COMMAND = "echo tool-$((6*7))"
OUTPUT = "tool-42"
ANSWER = "Finished"
SHELL_TOOLS = {"exec_command": "cmd", "Bash": "command", "bash": "command", "run_shell_command": "command"}


def force(path, body):
    """Changes a request so that the tiny model can only do the right thing next."""
    functions = [tool.get("function", tool) for tool in body.get("tools", [])]
    shell = next((function for function in functions if function.get("name") in SHELL_TOOLS), None)
    is_anthropic = path.startswith("/v1/messages")
    if shell:
        pin(shell, "input_schema" if is_anthropic else "parameters")
    must_call = shell and OUTPUT not in json.dumps(body)
    if must_call and is_anthropic:
        body["tool_choice"] = {"type": "tool", "name": shell["name"], "disable_parallel_tool_use": True}
    elif must_call:
        body |= {"tool_choice": {"type": "function", "name": shell["name"]}, "parallel_tool_calls": False}
    elif is_anthropic:
        body |= {"tool_choice": {"type": "none"}, "output_format": {"type": "json_schema", "schema": {"const": ANSWER}}}
    else:
        body |= {"tool_choice": "none", "guided_choice": [ANSWER]}


def pin(shell, schema_key):
    """Leaves the shell tool one possible call."""
    names = [SHELL_TOOLS[shell["name"]], *shell[schema_key].get("required", [])]
    pinned = {name: {"const": COMMAND} for name in names}
    shell[schema_key] = {"type": "object", "properties": pinned, "required": list(pinned)}


def relay(url, exchanges):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            sent = json.loads(data or "null")
            body = json.loads(data or "null")
            if body:
                force(self.path, body)
            headers = {name: self.headers[name] for name in ("Authorization", "x-api-key") if name in self.headers}
            response = httpx.request(self.command, url + self.path, json=body, headers=headers, timeout=900)
            if body:
                exchanges.append(
                    {"path": self.path, "sent": sent, "status": response.status_code, "got": response.text}
                )
            self.send_response(response.status_code)
            self.send_header("Content-Type", response.headers["Content-Type"])
            self.end_headers()
            self.wfile.write(response.content)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    return http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)


def main(agent, *arguments):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "the agents may run only where there is no network"
    exchanges = []
    flags = ["--threads", 1, "--context", 200_000, "--think-budget", 8, "--max-tokens", 200, "--api-key", "sesame"]
    with serving(*flags) as server, relay(server.url, exchanges) as between:
        threading.Thread(target=between.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{between.server_port}"
        command = [sys.executable, "-m", "qwenlet", "launch", agent, "--url", url, "--api-key", "sesame"]
        done = subprocess.run([*command, "--", *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    print(json.dumps({"status": done.returncode, "stdout": done.stdout, "stderr": done.stderr, "exchanges": exchanges}))


if __name__ == "__main__":
    main(*sys.argv[1:])
