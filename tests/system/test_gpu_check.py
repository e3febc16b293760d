import shutil
import subprocess
import sys


def test_a_failed_stage_does_not_hide_the_later_ones(pytestconfig, tmp_path):
    """These tests see no GPU, so every benchmark fails."""
    shutil.copytree(pytestconfig.rootpath / "tools", tmp_path / "tools")  # away from any .wheels
    (tmp_path / "configs").symlink_to(pytestconfig.rootpath / "configs")
    command = [sys.executable, "tools/gpu-check", "--only=8B, one stream", "--out", tmp_path]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stdout.count("FAILED") == done.stdout.count("cannot use the device") == 3
    assert "skipped the stages over NCCL" in done.stdout
    assert len(list(tmp_path.glob("*.log"))) == 3
