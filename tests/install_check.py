"""`make install-check`: installs the last commit as a stranger would, without extras, and tries it.

Each Python gets a clean environment outside the checkout. The project goes into it from the built wheel, and
then from a git URL. This file then runs again inside, where it can't see the checkout's code.
"""

import argparse
import gzip
import importlib.metadata
import importlib.util
import json
import os
import re
import runpy
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = "sprucfluo_like"
BUNDLES = {"all", "dev"}
# For each extra: the module that it brings, and a use that must be refused without it.
EXTRAS = {
    "s3": ("s3fs", lambda sf: sf.load_corpus("s3://bucket/00.jsonl.zst")),
    "gcs": ("gcsfs", lambda sf: sf.load_corpus("gs://bucket/00.jsonl.zst")),
    "hf": ("datasets", lambda sf: sf.load_hf("owner/name")),
    "mds": ("cramjam", lambda sf: sf.write_mds([{"text": "a"}], "unwritten", compression="br")),
    "ray": ("ray", lambda sf: sf.prepare_domains("web", "unwritten", "openai-community/gpt2", ray="127.0.0.1:1")),
}


def require(condition, problem):
    if not condition:
        sys.exit(f"install-check: {problem}")


def run(*command, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = list(map(str, command))
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    require(result.returncode == 0, f"{' '.join(command)} failed:\n{result.stdout[-3000:]}{result.stderr[-6000:]}")
    return result.stdout


def check_extras(sf):
    """Each missing extra names its install line at once, before any connection or output."""
    watching, attempts = True, []

    def refuse_connections(event, arguments):
        if watching and event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
            attempts.append(event)
            raise RuntimeError(f"{event} before the install line")

    sys.addaudithook(refuse_connections)
    extras = sorted(set(importlib.metadata.metadata(PROJECT).get_all("Provides-Extra")) - BUNDLES)
    for extra in extras:
        require(extra in EXTRAS, f"add the extra {extra!r} to EXTRAS in {__file__}")
        module, use = EXTRAS[extra]
        require(importlib.util.find_spec(module) is None, f"{module} is here, though [{extra}] was not asked for")
        try:
            use(sf)
            message = "no error"
        except ImportError as error:
            message = str(error)
        require(f"pip install '{PROJECT}[{extra}]'" in message, f"without [{extra}]: {message}")
        require(not attempts and not Path("unwritten").exists(), f"without [{extra}], work began: {attempts}")
    watching = False
    print(f"  install lines: {', '.join(extras)}")


def write_corpora():
    import zstandard

    for folder, suffix, compress in (("web", "zst", zstandard.compress), ("books", "gz", gzip.compress)):
        Path(folder).mkdir()
        for number in range(8):
            texts = [f"{folder} file {number} document {n} " + "and some more words " * 50 for n in range(40)]
            lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
            Path(folder, f"{number:02d}.jsonl.{suffix}").write_bytes(compress(lines.encode()))


def check_readme():
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL | re.MULTILINE)
    namespace = {"__name__": "example"}
    with runpy.run_path(str(ROOT / "tests" / "support" / "server.py"))["FileServer"](Path.cwd()) as server:
        for block in blocks:
            exec(compile(block.replace("https://example.org", server.url), "README.md", "exec"), namespace)
    require(server.sent and namespace.get("state"), "the README's example read nothing, or reached no step")
    require(len(next(iter(namespace["data"]))["input_ids"]) == 1024, "the README's last recipe yields no row")
    print(f"  README: {len(blocks)} examples")


def check_command():
    command = Path(sysconfig.get_path("scripts")) / "sprucfluo"
    require("peek" in run(command, "--help"), "`sprucfluo --help` doesn't list peek")
    require("web file 0 document 0" in run(command, "peek", "web/00.jsonl.zst"), "`sprucfluo peek` shows no document")
    print("  sprucfluo --help, sprucfluo peek")


def check_inside():
    import sprucfluo_like as sf

    require(Path(sf.__file__).is_relative_to(sys.prefix), f"{sf.__file__} is not the installed copy")
    write_corpora()
    check_extras(sf)
    check_readme()
    check_command()


def check_python(python, folder):
    version = run(python, "-c", "import platform; print(platform.python_version())").strip()
    inside = folder / version / "bin" / "python"
    if not inside.exists():
        run(python, "-m", "venv", folder / version)
    pip = [inside, "-m", "pip", "--quiet"]
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        # Built from a clone, so that the wheel holds no stray file and the checkout gets no build folder.
        run("git", "clone", "--quiet", ROOT, scratch / "clone")
        run(*pip, "wheel", "--no-deps", "--wheel-dir", scratch, scratch / "clone")
        commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
        for route, source in {"wheel": next(scratch.glob("*.whl")), "git": f"git+{ROOT.as_uri()}@{commit}"}.items():
            print(f"Python {version}, commit {commit[:7]}, from {route}", flush=True)
            (scratch / route).mkdir()
            run(*pip, "uninstall", "--yes", PROJECT, cwd=scratch / route)
            run(*pip, "install", source, cwd=scratch / route)
            print(run(inside, "-I", Path(__file__).resolve(), "--inside", cwd=scratch / route), end="", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="*", default=[sys.executable], help="the interpreters to try")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the environments, to use them again")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        return check_inside()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (arguments.keep or Path(temporary)).resolve()
        require(not folder.is_relative_to(ROOT), f"{folder} must lie outside the checkout")
        folder.mkdir(parents=True, exist_ok=True)
        for python in arguments.pythons:
            check_python(python, folder)


if __name__ == "__main__":
    main()
