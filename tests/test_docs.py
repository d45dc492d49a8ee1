"""The examples in the README, the docs and the tutorial run as written."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torchvision
from safetensors.torch import save_file

from dab_tools.utils.output_directory import read_log
from tests.helpers import ROOT, TINY_FLAGS, create_hub_snapshot

TUTORIAL_PATH = ROOT / "docs/tutorial.ipynb"


def extract_examples(markdown):
    return re.findall(r"```python\n(.*?)```", markdown, re.S)


def read_tutorial_cells():
    return json.loads(TUTORIAL_PATH.read_bytes())["cells"]


def run_program(program):
    """Return the output of `program`, which can import only the working directory's files."""
    env = os.environ | {"MPLBACKEND": "Agg", "PYTHONPATH": ""}
    return subprocess.check_output([sys.executable, "-c", program], env=env, text=True)


@pytest.fixture
def standalone_model_file():
    """Copy dab_detr.py to the working directory, and cache random weights as ImageNet's."""
    shutil.copy(ROOT / "dab_detr.py", ".")
    snapshot = create_hub_snapshot("timm/resnet18.tv_in1k")
    save_file(torchvision.models.resnet18().state_dict(), snapshot / "model.safetensors")


def test_readme_example_needs_only_the_model_file(standalone_model_file):
    [example] = extract_examples((ROOT / "README.md").read_text("utf-8"))
    block_pycocotools = "import sys; sys.modules['pycocotools'] = None\n"
    assert "boxes" in run_program(block_pycocotools + example + "\nprint(detections)")


def test_shortened_tutorial_runs_with_its_exercises(standalone_model_file, shapes):
    shutil.copy(ROOT / "dab_quick.py", ".")
    blocks = []
    for cell in read_tutorial_cells():
        source = "".join(cell["source"])
        blocks += [source] if cell["cell_type"] == "code" else extract_examples(source)

    program = "\n".join(blocks)
    for original, replacement in [
        ("STEPS = 400", "STEPS = 2"),
        ("steps=200", "steps=2"),
        ("BATCH_SIZE = 8", "BATCH_SIZE = 2"),
        ("size=112", "size=48"),
        ("size=160", "size=48"),
        ("range(1000)", "range(40)"),
        ("range(100)", "range(2)"),
        ('"ace", "jack", "king"', '"ellipse", "rectangle", "triangle"'),
        ("cards/annotations/instances_", "cards/"),
        ("cards/", f"{shapes.as_posix()}/"),
        ("2017", ""),
    ]:
        assert original in program
        program = program.replace(original, replacement)
    output = run_program(program)
    assert "decode matches the model: True" in output
    assert len(re.findall(r"step 2: loss \d.*AP \d", output)) == 8  # 3 sections and 5 exercises


def test_tutorial_stores_the_outputs_of_one_clean_run():
    cells = [cell for cell in read_tutorial_cells() if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    for cell in cells:
        has_plot = any("image/png" in output.get("data", {}) for output in cell["outputs"])
        show_call = re.search(r"^(plt\.show|show_detections)\(", "".join(cell["source"]), re.M)
        assert has_plot == bool(show_call)
        assert all(output.get("name") != "stderr" for output in cell["outputs"])
    assert TUTORIAL_PATH.stat().st_size < 1_500_000


def test_documented_variant_trains(shapes):
    example, *_ = extract_examples((ROOT / "docs/variants.md").read_text("utf-8"))
    Path("mine.py").write_text(example)
    flags = [*TINY_FLAGS, f"--coco={shapes}", "--epochs=1", "--out=run", "--focus=2"]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "mine.py", *flags], check=True, env=env)
    assert len(read_log("run")) == 1


def test_the_experiment_script_runs(shapes, capsys):
    pytest.importorskip("torch.utils.tensorboard")
    [script] = extract_examples((ROOT / "docs/experiments.md").read_text())
    flags = " ".join([str(shapes), "--epochs=2", *TINY_FLAGS])
    exec(script.replace("my_export", flags), {})
    assert re.search(r"\| ellipse \| [\d.]+ \|", capsys.readouterr().out)
    assert list(Path("runs/tensorboard").rglob("events.*"))
