import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support.servers import user_environment

ROOT = Path(__file__).parent.parent


def build(source, out):
    return subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", out],
        cwd=source,
        capture_output=True,
        text=True,
    )


def test_the_wheel_runs_the_demo_beside_a_users_own_flows_and_tasks(tmp_path):
    assert build(ROOT, tmp_path).returncode == 0
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name} == {"agem"}
        wheel.extractall(tmp_path / "site")
    project = tmp_path / "project"
    (project / "flows").mkdir(parents=True)
    for file in ("tasks.py", "flows/__init__.py"):
        (project / file).write_text("raise SystemExit('this is not agem')")
    script = f"import agem.cli; assert agem.__file__.startswith({str(tmp_path)!r}); agem.cli.main()"
    shell = user_environment(tmp_path) | {"PYTHONPATH": str(tmp_path / "site")}
    result = subprocess.run(
        [sys.executable, "-c", script, "demo"], cwd=project, env=shell, capture_output=True, text=True
    )
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert "Published snapshot 1" in result.stdout and "Training" in result.stdout
    assert "pagoda/" in result.stdout.partition("query.jpg\n")[2].splitlines()[0]


def test_a_checkout_without_symlinks_does_not_build(tmp_path):
    (tmp_path / "agem").mkdir()
    (tmp_path / "agem/flows").write_text("../flows")
    for name in ("pyproject.toml", "hatch_build.py", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    result = build(tmp_path, tmp_path / "dist")
    assert result.returncode and "must be a symlink" in result.stderr
