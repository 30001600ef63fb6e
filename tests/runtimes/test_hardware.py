import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="NVML is loaded this way on Linux")
def test_a_gpu_is_read_through_nvml(tmp_path):
    subprocess.run(
        ["cc", "-shared", "-fPIC", Path(__file__).with_name("nvml.c"), "-o", tmp_path / "libnvidia-ml.so.1"], check=True
    )
    code = (
        "from leyden.runtimes.hardware import *; import json; print(json.dumps([hardware().model_dump(), readings()]))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)})
    machine, readings = json.loads(printed)
    card = {"name": "NVIDIA H100 80GB HBM3", "memory_bytes": 80 << 30, "driver": "580.126.20"}
    assert machine["gpus"] == [card | {"power_limit_w": 700, "most_sm_mhz": 1980}]
    assert machine["cpus"] == os.cpu_count()
    gpu = {name: value for name, value in readings.items() if name.startswith("gpu")}
    assert gpu == {"gpu0_sm_mhz": 1755, "gpu0_memory_mhz": 2619, "gpu0_celsius": 61}
