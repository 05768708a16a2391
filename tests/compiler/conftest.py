from collections import defaultdict
from types import SimpleNamespace

import pytest

import tensorkiln as tk
from tensorkiln.compiler import pipeline
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.tuning import trials, tuner
from tensorkiln.plan.program import Launch, walk
from tensorkiln.plan.targets import arch_target


@pytest.fixture(autouse=True)
def _elastic_however_short(request, monkeypatch):
    """So that small models too run their other shapes as one graph."""
    if request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("tensorkiln.runtime.cuda.elastic.LEAST_LAUNCHES", 1)


@pytest.fixture(name="gpu")
def made_up_gpu(monkeypatch, tmp_path):
    """Builds for an H100 without compiling. Larger tiles are faster, which the cost model does not expect."""
    state = SimpleNamespace(
        compiled=[], races=defaultdict(list), merged_us=1, rehearsals=[], graph_us=lambda kernels: 100
    )
    state.wrong = state.fails = lambda contest, name: False
    race, choose, ask = tuner.Tuner._race, tuner.Tuner.choose, tuner.Tuner.ask_timer

    def compile_all(self, wanted, stage):
        state.compiled += wanted
        for contest, name in wanted:
            if state.fails(contest, name):
                contest.failures[name] = "too large"
            else:
                contest.kernels[name] = tuner.as_kernel(contest.draft(name), 90)

    def made_up_race(self, contest, names):
        def microseconds(name):
            tactic, base = contest.tactics[name], state.merged_us if len(contest.template.parts) > 1 else 10
            return base + 1 / (getattr(tactic, "m", 1) * getattr(tactic, "n", 1) + getattr(tactic, "rows", 0))

        right = [name for name in names if not state.wrong(contest, name)]
        agreeing = right if len(right) > 1 else names[:1]
        state.races[contest.template].append(agreeing)
        monkeypatch.setattr(self._timer, "call", lambda *_: [microseconds(x) if x in agreeing else None for x in names])
        race(self, contest, names)

    def ask_timer(self, function, job, what):
        if function != "time_rehearsal":
            return ask(self, function, job, what)
        state.rehearsals.append(job)
        return [state.graph_us([job.kernels[launch.kernel] for launch in graph]) for graph in job.graphs]

    def recorded(self, templates):
        state.choices = choose(self, templates)
        return state.choices

    def build(model, cache=None):
        options = Options(arch_target("sm_90"), "fp16", gpu=0, timing_cache=cache)
        state.compiled = []
        with monkeypatch.context() as patch:
            patch.setattr(pipeline, "compile_plan", lambda *given: compile_plan(*given[:2], options))
            plan = tk.build(model, arch="sm_90", precision="fp16", cache_dir=None).plan
        return [step.tactic for step in walk(plan.programs[0].steps) if isinstance(step, Launch)]

    compile_plan, state.build = pipeline.compile_plan, build
    stand_ins = {"_compile": compile_all, "_race": made_up_race, "choose": recorded, "ask_timer": ask_timer}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(tuner.Tuner, name, stand_in)
    monkeypatch.setattr(tuner, "_in_background", lambda *_: None)
    monkeypatch.setattr(trials, "prepare", list)
    return state
