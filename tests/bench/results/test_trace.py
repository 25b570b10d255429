import json

from fastrnn_bench.results.trace import Kernel, Summary, summarise


def test_gpu_time_counts_overlapping_kernels_once_and_the_gaps_as_idle():
    events = [
        ("user_annotation", "## forward ##", 1000, 500),
        ("cpu_op", "aten::mm", 1100, 300),
        ("kernel", "gemm", 2000, 1000),
        ("kernel", "gemm", 2500, 1000),
        ("gpu_memset", "Memset", 5000, 500),
        ("gpu_user_annotation", "## forward ##", 2000, 3500),
    ]
    trace = [dict(zip(("cat", "name", "ts", "dur"), event, strict=True)) for event in events]
    summary = summarise(json.dumps({"traceEvents": [{"name": "process_name"}, *trace]}), on_gpu=True)
    assert summary == Summary(3, 2.0, 2.5, [Kernel("gemm", 2, 2.0), Kernel("Memset", 1, 0.5)])
    assert summarise(json.dumps({"traceEvents": trace[:2]}), on_gpu=True) is None
