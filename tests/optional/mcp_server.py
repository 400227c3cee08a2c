"""An MCP server with one tool. It appends the arguments of each call to the file that it is given."""

import json
import sys
from pathlib import Path

TOOL = {
    "name": "high_tide",
    "description": "When the tide is high.",
    "inputSchema": {"type": "object", "properties": {"port": {"type": "string"}}},
    "annotations": {"readOnlyHint": True},
}

for request in map(json.loads, sys.stdin):
    parameters = request.get("params", {})
    if request["method"] == "tools/call":
        with Path(sys.argv[1]).open("a") as log:
            print(json.dumps(parameters["arguments"]), file=log)
    results = {
        "initialize": {
            "protocolVersion": parameters.get("protocolVersion"),
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "tides", "version": "1"},
        },
        "tools/list": {"tools": [TOOL]},
        "tools/call": {"content": [{"type": "text", "text": "14:05"}]},
    }
    if "id" in request:
        print(
            json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": results.get(request["method"], {})}),
            flush=True,
        )
