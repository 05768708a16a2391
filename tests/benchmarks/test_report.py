import json

from benchmarks import report


def row(contender, ms, latency_ms, status="ok", **fields):
    return {"contender": contender, "status": status, "ms": ms, "latency_ms": latency_ms, **fields}


def test_ratios_are_against_the_fastest_peer_with_right_outputs():
    ours = row("tensorkiln-fp16", 1.0, 2.0, precision="fp16")
    int8 = row("tensorkiln-int8", 0.5, 0.5, precision="int8")
    peers = [row("eager", 4.0, 5.0), row("graphs", 3.0, 7.0), row("compile", 0.1, 0.1, "wrong")]
    report.add_ratios([*peers, {"contender": "tensorrt", "status": "skipped"}, ours, int8])
    assert (ours["best_peer"], ours["ratio"], ours["latency_ratio"]) == ("graphs", 3.0, 2.5)
    assert int8["ratio"] == 6.0


def test_wrong_outputs_earn_no_ratio():
    ours = row("tensorkiln-fp16", 1.0, 1.0, "wrong", precision="fp16")
    report.add_ratios([row("eager", 4.0, 4.0), ours])
    assert "ratio" not in ours


def test_a_case_that_died_shows_in_the_summary(capsys):
    report.print_summary([{"model": "vit", "batch": 1, "rows": [], "status": "failed", "reason": "code -11"}])
    assert "FAILED: code -11" in capsys.readouterr().out


def test_nan_is_written_as_valid_json(tmp_path):
    report.write_json(tmp_path / "results.json", {"error": float("nan")})
    assert json.loads((tmp_path / "results.json").read_text()) == {"error": None}
