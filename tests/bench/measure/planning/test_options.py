"""Flags and configs: what they plan, and how mistakes in them are refused."""

import subprocess
import sys
from pathlib import Path

import pytest

import fastrnn_bench as fb
from fastrnn_bench.measure.manager.session import new_run, resumed_run
from fastrnn_bench.measure.planning.config import load_config, presets
from fastrnn_bench.measure.planning.options import Options, parse_options
from fastrnn_bench.measure.planning.plan import make_plan, shuffled
from tests.bench.helpers import UNINSTALLED

pytestmark = pytest.mark.usefixtures("no_gpu")

CASES = """
models = ["cudnn", "py"]
phase = "train"
batch = 2
[[case]]
name = "narrow"
hidden_size = [8, 16]
[[case]]
name = "deep"
layers = 3
batch = 5
rounds = 1
"""


def plan(config=None, **flags):
    if config is not None:
        Path("my.toml").write_bytes(config if isinstance(config, bytes) else config.encode())
    return make_plan(parse_options(flags), None if config is None else load_config("my.toml"))


def assert_refused(finished, message):
    assert (finished.status, finished.stdout) == (2, "")
    assert finished.stderr.count("\n") == 1
    assert message in finished.stderr
    assert not Path("results").exists()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--models cudn", "unknown model 'cudn'. Did you mean 'cudnn'?"),
        ("--group lsmt", "Did you mean 'lstm'?"),
        ("--precision bf61", "Did you mean 'bf16'?"),
        ("--phase xyz", "Choose from: inference, forward, backward, train"),
        ("--hidden-size 256,0", "'--hidden-size': 0 is not in the range 1<=x"),
        ("--hidden-size 512,1,024", "a comma separates items, so write 1,024 as 1024"),
        ("--batch -3", "'--batch': -3 is not in the range"),
        ("--seq-len 1.5", "'1.5' is not a valid integer"),
        ("--layers ,", "'--layers': it is empty"),
        ("--rounds 0", "'--rounds': 0 is not in the range"),
        ("--timeout nan", "'nan' is not a valid number of seconds"),
        ("--timeout 0", "'--timeout': 0.0 is not in the range"),
        ("--device gpu", "cpu, cuda or cuda:N"),
        ("--device cuda", "torch sees no GPU"),
        ("--hiden-size 3", "--hidden-size"),
        ("--config smal", "Did you mean 'small'?"),
        ("--config absent.toml", "cannot read absent.toml"),
        ("--plugin absent.py", "absent.py is not an existing .py file"),
        ("--resume", "--resume needs --out"),
        ("--resume --out nowhere", "no run to resume in nowhere"),
        ("--batch 1,2,3,4,5,6 --seq-len 1,2,3,4,5 --layers 1,2,3,4,5", "the limit for one run is 5,000"),
        ("--fuser nvfuser", "unknown fuser 'nvfuser'"),
        ("verify --models gru_tritn", "Did you mean 'gru_triton'?"),
        ("profile --group gru --models jit", "'jit' is in the group lstm, not gru"),
        ("fastrnns --device cpu --rnns jit cudn", "Did you mean 'cudnn'?"),
        ("fastrnns --device cpu --group rnn", "Did you mean 'rnns'?"),
        ("fastrnns --device cpu --seqLength 0", "--seqLength: 0 is not in the range"),
        ("fastrnns --print-json xml", "invalid choice: 'xml'"),
        ("fastrnns", "torch sees no GPU"),
        ("lst", "Did you mean 'list'?"),
        ("plot absent", "cannot read absent"),
    ],
)
def test_a_bad_option_gets_one_line_and_exit_2(bench, args, message):
    assert_refused(bench(*args.split()), message)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hiden_size = 3", "my.toml: unknown option 'hiden_size'. Did you mean 'hidden_size'?"),
        ("batch = true", "my.toml: invalid value for batch: 'True' is not a valid integer"),
        ("batch = [2, 1.5]", "'1.5' is not a valid integer"),
        ("hidden_size = '1,024'", "hidden_size: a comma separates items, so write 1,024 as 1024"),
        ("hidden_size = '8,192'", "hidden_size has 8,192, which may be one size or 2. Write 8192 or [8, 192]"),
        ("[[case]]\nname = 'a'\nSeq-Len = '512, 16,384'", "Seq-Len has 16,384, which may be one size or 2"),
        ("hidden_size = ['1,024']", "'1,024' is not a valid integer"),
        ("hidden_size = '1.024'", "'1.024' is not a valid integer"),
        ("nloops = '1,000'", "'1,000' is not a valid integer"),
        ("batch = []", "batch: it is empty"),
        ("rounds = [1, 2]", "rounds: [1, 2] is not a single value"),
        ("out = false", "out: False is not text"),
        ("bidirectional = ''", "bidirectional: it is empty"),
        ("bidirectional = 'both'", "'both' is not a valid boolean"),
        ("batch = 1\nBatch = 2", "batch is given twice"),
        ("batch = [1, ", "my.toml: "),
        ("", "sets no options"),
        ("[case]\nname = 'a'", "[[case]]"),
        ("[[case]]\nbatch = 1", "needs a name"),
        ("[[case]]\nname = 'a'\n[[case]]\nname = 'a'", "two cases are named 'a'"),
        ("[[case]]\nname = 'a'\ndevice = 'cpu'", "device holds for the whole run"),
    ],
)
def test_a_bad_config_gets_one_line_and_exit_2(bench, text, message):
    Path("my.toml").write_text(text)
    assert_refused(bench("--config", "my.toml"), message)


def test_a_plugin_that_raises_is_named(bench):
    Path("broken.py").write_text("import no_such_module")
    assert_refused(bench("--plugin", "broken.py"), "broken.py: ModuleNotFoundError")


def test_the_small_preset_is_used_only_when_nothing_was_chosen():
    small = plan(group="lstm")
    assert small.uses_small_preset
    assert small.tasks[0].case.hidden_size == 64
    assert "compile" not in small.cases[""].models
    assert plan(models="compile").cases[""].models == ("compile",)
    for full in (plan(device="cpu"), plan(batch="2"), plan("seed = 1")):
        assert not full.uses_small_preset
        assert full.tasks[0].case.hidden_size == 512
        assert "compile" in full.cases[""].models


@pytest.mark.parametrize(
    ("text", "sizes"), [("256,512", (256, 512)), ("100, 200", (100, 200)), ("8,100,2000", (8, 100, 2000))]
)
def test_text_that_can_only_be_a_list_is_one(text, sizes):
    assert plan(f"models = 'py'\nhidden_size = '{text}'").cases[""].hidden_size == sizes


def test_lists_sweep_as_a_grid():
    tasks = plan(models="py", phase="train", hidden_size="8, 16,8", precision="fp32,BF16").tasks
    assert [(t.case.precision, t.case.hidden_size) for t in tasks] == [
        ("fp32", 8),
        ("fp32", 16),
        ("bf16", 8),
        ("bf16", 16),
    ]


def test_each_projection_is_a_variant_and_must_be_narrower_than_the_hidden_state(bench):
    tasks = plan(models="cudnn", phase="train", proj_size="0,128,256").tasks
    assert [task.columns["variant"] for task in tasks] == ["", "proj_size=128", "proj_size=256"]
    assert_refused(bench("--proj-size", 8, "--hidden-size", "8,16"), "8 is not below 8")


def test_a_case_overrides_its_file_and_flags_override_both():
    def cases(planned):
        return [
            (t.case_name, t.case.batch, t.case.hidden_size, t.case.layers) for t in planned.tasks if t.model == "py"
        ]

    assert cases(plan(CASES)) == [("narrow", 2, 8, 1), ("narrow", 2, 16, 1), ("deep", 5, 512, 3)]
    assert cases(plan(CASES, batch="7", hidden_size="4")) == [("narrow", 7, 4, 1), ("deep", 7, 4, 3)]
    assert cases(plan(CASES, batch="7", hidden_size="4", layers="2")) == [("narrow", 7, 4, 2)]
    assert "jit" in plan(CASES, group="lstm").cases["deep"].models


def test_only_a_flag_that_was_typed_overrides_the_config(bench, in_process):
    Path("my.toml").write_text("models = 'py'\nseq_len = 2\nbatch = 2\nbidirectional = true\nrounds = 1\nnloops = 1")
    sizes = "--batch", 64, "--input-size", 2, "--hidden-size", 2  # 64 is also the flag's default
    assert bench("--config", "my.toml", *sizes, "--phase", "inference", "--out", "run").status == 0
    (row,) = fb.load_results("run").itertuples()
    assert (row.seq_len, row.batch, row.bidirectional, row.rounds) == (2, 64, True, 1)


def test_regularised_lstms_run_only_on_request():
    assert not {"jit_dropout", "triton_zoneout"} & set(plan(group="lstm").cases[""].models)
    assert {"jit_dropout", "triton_zoneout"} <= set(plan(group="all").cases[""].models)
    assert plan(group="lstm", models="jit_zoneout").cases[""].models == ("jit_zoneout",)


def test_resnets_keep_their_own_batch_unless_one_is_given_and_ignore_other_sweeps():
    def batches(**flags):
        tasks = plan(models="resnet18,py", phase="train", hidden_size="8,16", **flags).tasks
        return [(task.model, task.case.batch) for task in tasks]

    assert batches() == [("resnet18", 32), ("py", 64), ("py", 64)]
    assert batches(batch="64") == [("resnet18", 64), ("py", 64), ("py", 64)]


def test_variants_and_own_batches_come_back_from_run_json():
    given = {"fuser": "none", "executor": "simple", "input_grad": False, "cuda_pointwise_block_size": 64}
    flags = parse_options({"models": "resnet18,jit", "device": "cpu", "out": "run", **given})
    with new_run(flags, None, "") as (first, _):
        variants = {task.columns["variant"] for task in first.tasks}
    assert variants == {"fuser=none executor=simple cuda_pointwise_block_size=64 input_grad=false"}
    with resumed_run(Options.of(out="run"), None) as (again, _):
        assert again.tasks == first.tasks
    assert {task.columns["variant"] for task in plan(fuser="default").tasks} == {""}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_saved_on_windows_plans_the_same(encoding):
    assert plan(f"# café{CASES}".replace("\n", "\r\n").encode(encoding)).tasks == plan(CASES).tasks


@pytest.mark.parametrize("name", presets())
def test_every_preset_makes_a_plan(name):
    assert make_plan(Options.of(device="cpu"), load_config(name)).tasks


def test_each_round_has_its_own_order_of_the_rows_that_it_covers():
    tasks = plan(group="lstm").tasks
    first, second = shuffled(tasks, 1), shuffled(tasks, 2)
    assert first != second
    assert len(first) == len(tasks) and set(first) == set(second) == set(tasks)
    assert {task.case_name for task in shuffled(plan(CASES).tasks, 2)} == {"narrow"}


def test_list_shows_models_presets_and_what_cannot_run(bench):
    finished = bench("list")
    assert finished.status == 0
    for text in ("jit_premul_bias", "Cannot run here: needs an NVIDIA GPU", "Does less work", "small"):
        assert text in finished.stdout


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "fastrnn_bench", "--help"]
    finished = subprocess.run(command, env=UNINSTALLED, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "pandas", "matplotlib", "numpy", "rich"}
