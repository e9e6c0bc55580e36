"""Checks an installed wheel as a user would, with the real weights, from outside the checkout.

Run it with the Python of the environment that holds the wheel: python .ci/check_install.py
"""

import contextlib
import importlib
import importlib.util
import json
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import grounding_jax
from grounding_jax.ops.boxes import iou

CHECKOUT = Path(__file__).resolve().parents[1]
PACKAGE = Path(grounding_jax.__file__).parent
PROGRAM = Path(sys.executable).with_name("grounding-jax")
# Each source directory, with its path inside the installed package.
SOURCE_DIRECTORIES = {"grounding_jax": "", "configs": "configs", "data_prep": "data_prep"}
QUERY = "the helmet next to the woman"
EXPECTED_BOX = (278, 343, 505, 512)  # In examples/astronaut.jpg. Model-labelled.


def run_command(*arguments: str, expected_status: int = 0) -> subprocess.CompletedProcess[str]:
    print("grounding-jax", shlex.join(arguments), flush=True)
    result = subprocess.run([PROGRAM, *arguments], capture_output=True, text=True)
    assert result.returncode == expected_status, result.stderr
    return result


def assert_expected_box(groundings: list[dict[str, Any]]) -> None:
    assert iou(np.array(groundings[0]["box"]), np.array(EXPECTED_BOX)) >= 0.5, groundings


def check_contents() -> None:
    """Checks that each tracked file is installed, and that each module imports."""
    assert not PACKAGE.is_relative_to(CHECKOUT), f"{PACKAGE} is the checkout, not an installed copy"
    for source, target in SOURCE_DIRECTORIES.items():
        tracked = subprocess.check_output(["git", "ls-files"], cwd=CHECKOUT / source, text=True)
        missing = [name for name in tracked.splitlines() if not (PACKAGE / target / name).exists()]
        assert not missing, f"the wheel lacks {missing} of {source}/"
    for module in pkgutil.walk_packages([str(PACKAGE)], "grounding_jax."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)


def check_readme_commands() -> None:
    """Runs the commands of the README's block that starts with `pip install .`."""
    readme = (CHECKOUT / "README.md").read_text()
    [block] = re.findall(r"^```sh\npip install \.\n(.*?)^```", readme, re.MULTILINE | re.DOTALL)
    commands = re.findall(r"^grounding-jax (.*)", block, re.MULTILINE)
    assert commands
    for name in ("photo.jpg", "other.jpg"):
        shutil.copy(CHECKOUT / "examples/astronaut.jpg", name)
    for command in commands:
        run_command(*shlex.split(command, comments=True))
    assert Path("why.html").stat().st_size and Image.open("out.png").size


def check_rgba_image() -> None:
    Path("images").mkdir()
    Image.open(CHECKOUT / "examples/astronaut.jpg").convert("RGBA").save("images/rgba.png")
    assert_expected_box(
        json.loads(run_command("ground", "images/rgba.png", QUERY, "--json").stdout)
    )


def check_batch_commands() -> None:
    record = {"image": "images/rgba.png", "sentences": [{"text": QUERY}]}
    Path("queries.jsonl").write_text(json.dumps(record))
    run_command("predict", "queries.jsonl", "--out", "results.jsonl")
    assert_expected_box(json.loads(Path("results.jsonl").read_text())["sentences"][0]["groundings"])

    shutil.copy(CHECKOUT / "examples/coins.jpg", "images")
    run_command("label", "images", "--class=coin", "--format=coco", "--out=labels")
    report = run_command("teach", "labels", "--out", "model", "--json").stdout
    assert json.loads(report)["classes"].keys() == {"coin"}


def check_server() -> None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen([PROGRAM, "serve", "--port=0"], stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            url = server.stdout.readline().decode().split()[-1] + "/api/scenes"
            scene = json.load(opener.open(url, Path("images/rgba.png").read_bytes()))["scene"]
            reply = opener.open(f"{url}/{scene}/ground", json.dumps({"text": QUERY}).encode())
            assert_expected_box(json.load(reply)["groundings"])
        finally:
            server.kill()


def check_prepared_data_is_refused() -> None:
    for command in [
        "prepare queries.jsonl --config dga --out data",
        "train --config dga --data data --workdir run",
    ]:
        [message] = run_command(*command.split(), expected_status=1).stderr.splitlines()
        assert "needs Python 3.14" in message, message


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        check_contents()
        check_readme_commands()
        check_rgba_image()
        # The test suite needs prepared data, so here it cannot cover the other commands.
        if not importlib.util.find_spec("array_record"):
            check_batch_commands()
            check_server()
            check_prepared_data_is_refused()
    print(f"the wheel works on Python {sys.version.split()[0]}")


if __name__ == "__main__":
    main()
