import pytest

from framer.cli.main import main
from framer.training.config import load_config
from tests.training.runs import ROOT


def test_stage_configs_match_paper_hyperparameters():
    stage_1, stage_2 = (load_config(ROOT / f"configs/stage{stage}.yaml", ["data.path=x"]) for stage in (1, 2))
    assert (stage_1.steps, stage_2.steps) == (100_000, 10_000)
    for config in (stage_1, stage_2):
        assert (config.batch_size, config.optimizer.lr, config.data.max_tracks) == (16, 1e-5, 10)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stpes=3", "stpes"),
        ("optimizer.rate=1", "optimizer.rate"),
        ("steps=many", "steps"),
        ("steps=0", "at least 1"),
        ("steps", "key=value"),
        ("precision=fp8", "bf16, fp16, fp32"),
        ("ema_decay=1", "ema_decay"),
        ("flow.generated=1.5", "flow.generated"),
        ("noise.log_sigma_mean=.nan", "noise.log_sigma_mean"),
        ("optimizer.lr=.nan", "optimizer.lr"),
        ("optimizer.betas=[0.9]", "two numbers"),
        ("data.path=???", "data.path="),
    ],
)
def test_invalid_override_prints_one_line_error(capsys, override, message):
    assert main(["train", str(ROOT / "configs/stage1.yaml"), "data.path=x", override]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("text", ["steps: [", "- 1", "steps: 1\nsteps: 2", "stpes: 1", "3"])
def test_invalid_config_file_prints_one_line_error(tmp_path, capsys, text):
    (tmp_path / "run.yaml").write_text(text)
    assert main(["train", str(tmp_path / "run.yaml"), "data.path=x", "output_dir=x"]) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1
