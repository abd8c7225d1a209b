"""Does what a page tells its reader to, here and now, and writes each block's output as JSON.

python -m manual.typing_in PAGE OUTPUTS
"""

import io
import json
import re
import socket
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

from manual.pages import SET_UP, blocks


def run_python(code, names):
    with redirect_stdout(io.StringIO()) as printed:
        exec(compile(code, "<a block of the page>", "exec"), names)
    return printed.getvalue()


def free_port():
    """A page's own may be taken by another run of the tests."""
    with socket.create_server(("localhost", 0)) as server:
        return server.getsockname()[1]


def run_shell(code):
    script = "\n".join(line for line in code.splitlines() if not line.startswith(SET_UP))
    script = re.sub(r"localhost:\d+", f"localhost:{free_port()}", script)
    script = f"trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{script}"
    command = ["bash", "-e", "-o", "pipefail", "-c", script]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout


def save(code):
    name = re.match(r"/[/*] (\w+\.\w+)", code)[1]
    Path(name).write_text(code, "utf-8")
    return ""


def read_net(code):
    import mlpfit

    assert mlpfit.Net.from_json(json.loads(code)).to_json() == json.loads(code)
    return ""


if __name__ == "__main__":
    page, outputs = map(Path, sys.argv[1:])
    names = {"__name__": "__main__"}
    actions = {
        "python": lambda code: run_python(code, names),
        "sh": run_shell,
        "js": save,
        "c": save,
        "json": read_net,
        "diagram": lambda picture: "",
    }
    outputs.write_text(json.dumps([actions[block.language](block.code) for block in blocks(page)]))
