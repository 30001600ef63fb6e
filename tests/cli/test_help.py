import subprocess
import sys

SCRIPT = """
import sys
from leyden.cli import app

app(["--help"], standalone_mode=False)
print(*sys.modules, file=sys.stderr)
"""


def test_help_lists_the_commands_without_importing_what_they_need():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    assert "serve" in result.stdout
    slow = {"aiohttp", "fastapi", "huggingface_hub", "matplotlib", "numpy", "pydantic", "scipy", "temporalio"}
    assert not slow & set(result.stderr.split())
