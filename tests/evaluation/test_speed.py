from itertools import count

import numpy as np
import pytest

from framer.cli.main import main
from framer.evaluation.speed import random_wan, wan


def test_speed_flow_prints_one_complete_row_per_job(capsys):
    assert main(["speed", "flow", "--size", "64x64", "--frames", "4"]) == 0
    lines = capsys.readouterr().out.splitlines()
    header, _, *rows = (line.strip("| ").split(" | ") for line in lines if line.startswith("|"))
    assert [row[0] for row in rows] == ["pairs at 2x", "pairs at 8x", "file to file at 2x"]
    assert all(len(row) == len(header) for row in rows)
    assert lines[-1].endswith("would remain on the host beside a GPU")


@pytest.mark.slow
def test_speed_wan_extrapolates_stock_steps(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(
        random_wan,
        "TRANSFORMER_CONFIG",
        {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 32, "text_dim": 32},
    )
    monkeypatch.setattr(
        random_wan, "TEXT_CONFIG", {"vocab_size": 300, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_heads": 2}
    )
    monkeypatch.setattr(random_wan, "VAE_CONFIG", {"base_dim": 4, "num_res_blocks": 1})
    monkeypatch.setattr(wan, "user_cache_path", lambda *_, **__: tmp_path)
    monkeypatch.setattr(wan, "_run_in_new_process", lambda measure: measure())
    ticks = count()
    monkeypatch.setattr(wan, "_read_clocks", lambda _: np.full(2, float(next(ticks))))
    assert main(["speed", "wan", "--size=64x64", "--frames=5", "--timed-steps=2", "--depth=0.03", "--device=cpu"]) == 0
    _, _, *rows = (
        line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("|")
    )
    # The clock advances by 1 at each reading: 4 timed passes take 9 ticks, and the other 96 passes one each.
    assert [row[:2] for row in rows[:2]] == [["stock", "105.0"], ["paper", "105.0"]]
    assert rows[2][0] == "fast"
