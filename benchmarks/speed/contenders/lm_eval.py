"""lm-evaluation-harness on a `transformers` model: tokenising and scoring, with no task file."""

import json

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from benchmarks.speed.contenders import Loop
from benchmarks.speed.workloads import SMOLLM2, Case


def build(case: Case, compiled: bool) -> Loop:
    # It sorts the requests by length, so a batch has little padding.
    size = 8 if case.device == "cpu" else 4 * case.rows
    model = HFLM(SMOLLM2, device=case.device, dtype=case.dtype, batch_size=size)
    records = list(map(json.loads, case.data.read_text().splitlines()))
    requests = [
        Instance("loglikelihood", record, (record["question"], f" {choice}"), number)
        for record in records
        for number, choice in enumerate(record["choices"])
    ]
    return Loop(lambda: model.loglikelihood(requests, disable_tqdm=True))
