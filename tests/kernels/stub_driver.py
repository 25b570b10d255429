"""Stand-ins for the CUDA driver, so that kernels can be planned, compiled and "launched" without a GPU."""

import re
import subprocess
import tempfile
from types import SimpleNamespace

from fastrnn_kernels.gpu import Gpu
from fastrnn_kernels.nn import route
from fastrnn_kernels.planning import planner
from fastrnn_kernels.runtime import launch, prepared
from fastrnn_kernels.sizes import KB, MB

GPUS = {
    "A100": Gpu(80, 108, 163 * KB, 40 * MB),
    "RTX 3090": Gpu(86, 82, 99 * KB, 6 * MB),
    "RTX 4090": Gpu(89, 128, 99 * KB, 72 * MB),
    "H100": Gpu(90, 132, 227 * KB, 50 * MB, clusters=(132, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7)),
    "B200": Gpu(100, 148, 227 * KB, 126 * MB),
    "RTX 5090": Gpu(120, 170, 99 * KB, 96 * MB),
}
STREAM = 77


def load_binary(name, cubin, *args):
    """Like the driver, it says how many registers a thread has, and how many words of local memory."""
    import triton

    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(cubin)
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return None, name, registers, stack // 4, 1024


class StubDriver:
    """Triton compiles and loads kernels for this driver as for a real one. It only records their launches."""

    def __init__(self, gpu):
        self.gpu, self.launches = gpu, []
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": gpu.shared_bytes},
            load_binary=load_binary,
            cuOccupancyMaxActiveClusters=lambda function, shared_bytes, size: 1,
        )

    def get_current_device(self):
        return self  # Triton keeps kernels by device, and so no other driver's are reused

    def get_current_stream(self, device):
        return STREAM

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.gpu.capability, 32)

    def launcher_cls(self, source, metadata):
        def record(x, y, z, stream, function, packed_metadata, launch_metadata, enter_hook, exit_hook, *args):
            if enter_hook is not None:
                enter_hook(launch_metadata)
            launched = {"function": function, "packed_metadata": packed_metadata, "grid": (x, y, z), "stream": stream}
            self.launches.append(SimpleNamespace(metadata=metadata, args=args, **launched))

        return record


def pretend(gpu, precision, monkeypatch):
    """Calls on CPU tensors are then planned and compiled for this GPU, and launched on the stub that is returned."""
    import triton

    driver = StubDriver(gpu)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(launch, "_kernels", {})
    prepared.prepare.cache_clear()
    route._planned.cache_clear()
    monkeypatch.setattr(route, "obstacle", lambda *args: "")
    monkeypatch.setattr(planner, "precision", lambda *args, **options: precision)
    monkeypatch.setattr(planner, "gpu_for", lambda device: gpu)
    return driver
