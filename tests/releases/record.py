"""Records what a release wrote and documented, for the tests that it keeps working.

To add a release, run this on Python 3.8, whose files newer libraries can read too:

    python -m tests.releases.record COMMIT
"""

import io
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from tests.docs.pages import blocks_of

HERE = Path(__file__).parent
RECORDED = HERE / "recorded"
RELEASES = sorted(folder.name for folder in RECORDED.glob("*"))


def is_in_history(release):
    command = ["git", "cat-file", "-e", f"{release}^{{commit}}"]
    return bool(shutil.which("git")) and subprocess.run(command, cwd=HERE).returncode == 0


def unpack_project(release, folder):
    """The recorded user's working folder: data, stopped/NAME, finished/NAME and results.json."""
    shutil.unpack_archive(RECORDED / release / "project.zip", folder)


def run_release(release, folder, dropout):
    """Unpack the release into `folder`/source, and let it run user.py in `folder`/project."""
    source, project = folder / "source", folder / "project"
    archive = subprocess.check_output(
        ["git", "archive", "--format=zip", release], cwd=HERE.parents[1]
    )
    zipfile.ZipFile(io.BytesIO(archive)).extractall(source)
    project.mkdir()
    environment = {**os.environ, "PYTHONPATH": str(source)}
    command = [sys.executable, HERE / "user.py", source, str(dropout)]
    subprocess.run(command, cwd=project, env=environment, check=True)
    return source, project


def record(release):
    target = RECORDED / release
    (target / "manual").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        # Without dropout, whose masks depend on the kernels that a machine can build.
        source, project = run_release(release, Path(folder), dropout=0.0)
        shutil.copy(source / "tests/api/command_line.txt", target)
        shutil.make_archive(str(target / "project"), "zip", project)
        for page in [source / "README.md", *source.glob("docs/*.md")]:
            code = [block.text for block in blocks_of(page) if block.language == "python"]
            if code:
                (target / "manual" / f"{page.stem}.txt").write_text("\n\n".join(code), "utf-8")


if __name__ == "__main__":
    record(sys.argv[1])
