import subprocess
import sys
import zipfile
from pathlib import Path

from tests.bench.helpers import UNINSTALLED, build_wheel


def test_a_wheel_holds_both_packages_and_finds_its_presets():
    with zipfile.ZipFile(build_wheel(Path.cwd())) as wheel:
        wheel.extractall("site")
    assert Path("site/fastrnn_kernels/__init__.py").exists()

    program = "from fastrnn_bench.measure.planning.config import presets; print(presets()['small'])"
    environment = UNINSTALLED | {"PYTHONPATH": "site"}
    found = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True)
    assert Path(found.stdout.strip()).resolve().is_relative_to(Path("site").resolve())
