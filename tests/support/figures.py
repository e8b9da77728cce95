"""Hand-made stage results, for tests of what is derived from them."""

from latbench.result.stage import ClientFigures, Lengths, Requests, StageLoad, StageResult, Window


def window(start, seconds, warmup=0, drain=0, after=0):
    return Window(start=start, seconds=seconds, warmup_seconds=warmup, drained=start + seconds + drain, after=after)


def stage_at(rate=10, prompt=800, output=100, **fields):
    sent = round(rate * 100)
    defaults = {
        "name": f"rate-{rate:g}",
        "valid": True,
        "passed": True,
        "requests": Requests(planned=sent, sent=sent, succeeded=sent, failed=0),
        "prompt_tokens": Lengths(total=round(sent * prompt), mean=prompt),
        "output_tokens": Lengths(total=round(sent * output), mean=output),
        "load": StageLoad(rate=rate),
        "window": window(1000, 100),
        "requests_per_second": rate,
        "output_tokens_per_second": rate * output,
        "client": ClientFigures(workers=1),
    }
    return StageResult(**defaults | fields)
