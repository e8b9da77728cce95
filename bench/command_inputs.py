"""Made-up inputs of any size for the study of the commands. Their text is Python's own documentation."""

import csv
import gzip
import json
import random
from datetime import datetime, timedelta
from pydoc_data.topics import topics

from latbench.report.formats import FORMATS
from latbench.result.capacity import Curve
from latbench.spec.benchmark import BenchmarkSpec
from latbench.verdict.build import build_result
from support.modelled import modelled_target

PARAGRAPHS = [part for topic in topics.values() for part in topic.split("\n\n") if len(part.split()) > 8]


def sharegpt(path, rows):
    draw = random.Random(rows)

    def conversation():
        roles = ["human", "gpt"] * draw.randint(1, 5)
        return [{"from": role, "value": "\n\n".join(draw.choices(PARAGRAPHS, k=draw.randint(1, 4)))} for role in roles]

    path.write_text(json.dumps([{"id": str(n), "conversations": conversation()} for n in range(rows)], indent=1))


def prompts_csv(path, rows):
    draw = random.Random(rows)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("Question", "Answer"), *(draw.choices(PARAGRAPHS, k=2) for _ in range(rows))])


def gzipped_prompts(path, gibibytes):
    """Copies of one gzipped part, as packing all of it would take minutes."""
    part = "".join(json.dumps({"prompt": each}) + "\n" for each in PARAGRAPHS).encode()
    packed = gzip.compress(part)
    with path.open("wb") as file:
        file.writelines([packed] * (gibibytes * 2**30 // len(part)))


def _arrivals(rows):
    draw, at_s = random.Random(rows), 0
    for _ in range(rows):
        at_s += draw.expovariate(20)
        yield at_s, min(round(draw.lognormvariate(8.8, 0.7)), 30_000), draw.randint(1, 40)


def azure(path, rows):
    start = datetime(2024, 5, 10)
    lines = (f"{start + timedelta(seconds=at_s)},{prompt},{output}\n" for at_s, prompt, output in _arrivals(rows))
    path.write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(lines))


def weka(path, sessions):
    """Each session has 50 requests, and its prompt grows to 16,000 tokens."""
    requests = [
        {"t": 2 * turn, "in": 320 * turn, "out": 8, "hash_ids": list(range(5 * turn)), "api_time": 1}
        for turn in range(1, 51)
    ]
    path.write_text((json.dumps({"block_size": 64, "requests": requests}) + "\n") * sessions)


def mooncake(path, rows):
    """Each prompt starts with one of 50 shared blocks."""
    with path.open("w") as file:
        for number, (at_s, prompt, output) in enumerate(_arrivals(rows)):
            ids = [number % 50, *range(64 * (number + 1), 64 * (number + 1) + (prompt - 1) // 512)]
            row = {"timestamp": round(at_s * 1000), "input_length": prompt, "output_length": output, "hash_ids": ids}
            file.write(json.dumps(row) + "\n")


def searched(path, targets):
    """A result whose searches fitted servers that batch, with lengths that vary."""
    draw, found = random.Random(targets), []
    for number in range(targets):
        target = modelled_target(f"t{number}", 20, step_ms=8)
        model, speed = target.capacity.model, draw.uniform(0.7, 1.4)
        model.server.step_time.by_tokens = Curve(counts=[0, 128, 2048], ms=[8 * speed, 10 * speed, 80 * speed])
        model.server.max_sequences, model.server.kv_tokens, model.server.front_end_ms = 256, 400_000, 3
        model.classes[0].prompt_tokens = [draw.randint(200, 1400) for _ in range(100)]
        model.classes[0].output_tokens = [draw.randint(20, 180) for _ in range(100)]
        model.objectives[0].max_ms = 10_000
        found.append(target)
    listed = [{"name": each.name, "url": "http://llm", "price": {"perGpuHour": 2, "gpus": 1}} for each in found]
    spec = BenchmarkSpec.model_validate({"targets": listed, "load": {"search": {}}})
    path.write_text(FORMATS["json"].render(build_result("searched", spec, found)))


def tuned_pools(path, pools):
    pool = {"gpus": 4, "nodeSelector": {"gpu": "h100"}, "price": {"perGpuHour": 2}, "tune": {}}
    path.write_text(json.dumps({"pools": {f"p{number}": pool for number in range(pools)}}))
