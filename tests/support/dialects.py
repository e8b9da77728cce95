"""Dresses a known timeline of tokens as each server and provider streams it, and reads it back as a stage.

The shapes follow the servers' sources and the providers' client libraries. Only vLLM and llama.cpp were recorded; see
tests/captures.
"""

import json
from dataclasses import dataclass
from itertools import groupby

from latbench.analysis.group_run import GroupRun
from latbench.analysis.record_store import RecordStore
from latbench.analysis.records import SentRequest, WorkerHealth, pack
from latbench.analysis.stage import analyse
from latbench.manifest.reader import parse_spec
from latbench.plan.commands import WorkerConfig
from latbench.plan.input_data import InputData
from latbench.plan.planner import Planner
from latbench.plan.requests import first_request
from latbench.protocol.apis import CHAT, MESSAGES, RESPONSES
from latbench.protocol.reply import Reply

START_NS = 10**18
PROMPT_TOKENS = 800
WORDS = [" the", " river", " runs", " under", " an", " old", " bridge", " and", " carries", " leaves", ",", " past"]
ARGUMENTS = ['{"', "city", '":', ' "', "Paris", '",', ' "', "days", '":', " 3", ","]


@dataclass
class Token:
    at_ms: float
    text: str
    kind: str = "answer"  # or reasoning, or tool


def timeline(rng, reasoning=0, answer=0, tool=0, jitter=0.05):
    at_ms, gap_ms, tokens = rng.uniform(300, 2000), rng.uniform(5, 30), []
    for kind, length in {"reasoning": reasoning, "answer": answer, "tool": tool}.items():
        for place in range(length):
            text = ARGUMENTS[place % len(ARGUMENTS)] if kind == "tool" else rng.choice(WORDS)
            tokens.append(Token(round(at_ms, 3), text, kind))
            at_ms += gap_ms * rng.uniform(1 - jitter, 1 + jitter)
    return tokens


def chunk(delta, finish=None, **fields):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}], **fields}


def usage(completion, reasoning=None, total=None):
    counts = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": completion}
    counts["total_tokens"] = PROMPT_TOKENS + (total or completion)
    return counts if reasoning is None else {**counts, "completion_tokens_details": {"reasoning_tokens": reasoning}}


def reasoning_in(tokens):
    return sum(token.kind == "reasoning" for token in tokens)


def delta_of(token, reasoning_field="reasoning_content"):
    if token.kind == "tool":
        return {"tool_calls": [{"index": 0, "function": {"arguments": token.text}}]}
    return {reasoning_field if token.kind == "reasoning" else "content": token.text}


def stream(tokens, delta=delta_of, counts=None, finish="length", opening=None):
    """The common shape: a role event, an event a token, a finish event and a usage event. Each with its time."""
    end_ms = tokens[-1].at_ms
    return [
        (2, chunk(opening or {"role": "assistant", "content": ""})),
        *[(token.at_ms, chunk(delta(token))) for token in tokens],
        (end_ms, chunk({}, finish)),
        (end_ms, {"choices": [], "usage": counts or usage(len(tokens))}),
    ]


def vllm(tokens):
    """A running count, and the finish reason with the last token."""
    events = [(2, chunk({"role": "assistant", "content": ""}, usage=usage(0)))]
    for made, token in enumerate(tokens, 1):
        finish = "length" if made == len(tokens) else None
        events.append((token.at_ms, chunk(delta_of(token, "reasoning"), finish, usage=usage(made))))
    return [*events, (tokens[-1].at_ms, {"choices": [], "usage": usage(len(tokens), reasoning_in(tokens))})]


def sglang(tokens):
    nulls = dict.fromkeys(("role", "content", "reasoning_content", "tool_calls"))
    counts = {**usage(len(tokens)), "prompt_tokens_details": None, "reasoning_tokens": reasoning_in(tokens)}
    return stream(tokens, lambda token: nulls | delta_of(token), counts)


def tgi(tokens):
    """The role in every event, and no opening event."""
    *events, _, last = stream(tokens, lambda token: {"role": "assistant", **delta_of(token, "reasoning")})[1:]
    events[-1][1]["choices"][0]["finish_reason"] = "length"
    return [*events, last]


def ollama(tokens):
    """The role and a content in every event, the finish event included."""
    blank = {"role": "assistant", "content": ""}
    events = stream(tokens, lambda token: blank | delta_of(token, "reasoning"))[1:]
    events[-2] = tokens[-1].at_ms, chunk(blank, "length")
    return events


def llama_cpp(tokens):
    """With return_progress, the opening event is repeated while the prompt is read."""
    opening, *events = stream(tokens, opening={"role": "assistant", "content": None})
    return [*[(at_ms, {**opening[1], "prompt_progress": {"processed": at_ms}}) for at_ms in (2, 90, 180)], *events]


def litellm(tokens):
    """Usage comes late, in an event with an empty choice."""
    *events, (end_ms, _) = stream(tokens)
    return [*events, (end_ms + 60, chunk({}, usage=usage(len(tokens), reasoning_in(tokens))))]


def azure(tokens):
    """Events with filter results alone, and `usage: null` in the others."""
    events = [(at_ms, {"usage": None, **event}) for at_ms, event in stream(tokens)]
    annotation = {"choices": [{"index": 0, "finish_reason": None, "content_filter_results": {}}]}
    return [(1, {"choices": [], "prompt_filter_results": []}), *events, (tokens[-1].at_ms + 200, annotation)]


def openrouter(tokens):
    def delta(token):
        details = [{"type": "reasoning.text", "text": token.text}] if token.kind == "reasoning" else []
        return {"role": "assistant", "content": "", "reasoning_details": details, **delta_of(token, "reasoning")}

    *events, (end_ms, last) = stream(tokens, delta)
    return [*events, (end_ms + 90, chunk({"role": "assistant", "content": ""}, usage=last["usage"]))]


def mistral(tokens):
    """Content as a list of parts, and usage with the finish reason."""

    def delta(token):
        part = {"type": "text", "text": token.text}
        if token.kind == "tool":
            return {"content": "", **delta_of(token)}
        return {"content": [{"type": "thinking", "thinking": [part]} if token.kind == "reasoning" else part]}

    return [*stream(tokens, delta)[:-2], (tokens[-1].at_ms, chunk({"content": ""}, "length", usage=usage(len(tokens))))]


def groq(tokens):
    last = chunk({}, "length", x_groq={"usage": usage(len(tokens))})
    return [*stream(tokens, lambda token: delta_of(token, "reasoning"))[:-2], (tokens[-1].at_ms, last)]


def xai(tokens):
    """completion_tokens leaves the reasoning out."""
    reasoning = reasoning_in(tokens)
    return stream(tokens, counts=usage(len(tokens) - reasoning, reasoning, total=len(tokens)))


def anthropic_gateway(tokens):
    """The prompt's count and one output token in the opening event, and the output's count alone at the end."""
    _, *events, finish, _ = stream(tokens)
    opening = chunk({"role": "assistant", "content": ""}, usage=usage(1))
    counts = chunk({}, usage={"prompt_tokens": 0, "completion_tokens": len(tokens)})
    return [(2, opening), *events, (finish[0] + 30, counts), (finish[0] + 30, finish[1])]


def legacy_functions(tokens):
    def delta(token):
        return {"function_call": {"arguments": token.text}} if token.kind == "tool" else delta_of(token)

    return stream(tokens, delta)


def custom_tools(tokens):
    def delta(token):
        call = {"index": 0, "custom": {"input": token.text}}
        return {"tool_calls": [call]} if token.kind == "tool" else delta_of(token)

    return stream(tokens, delta)


def no_finish_reason(tokens):
    return stream(tokens, finish=None)


def blocks(tokens):
    for index, (kind, block) in enumerate(groupby(tokens, lambda token: token.kind)):
        yield index, kind, list(block)


def responses(tokens, counts=None, reasoning_event="reasoning_text"):
    """Each item opens before its first token, but a call's first token is the event that names it."""
    names = {"reasoning": reasoning_event, "answer": "output_text", "tool": "function_call_arguments"}
    opened = {"id": "resp_1", "status": "in_progress", "output": [], "usage": None, "error": None}
    events = [(2, {"type": f"response.{name}", "response": opened}) for name in ("created", "in_progress")]
    for index, kind, block in blocks(tokens):
        item = {"type": "message" if kind == "answer" else "reasoning", "content": []}
        opened_ms = events[-1][0]
        if kind == "tool":
            item = {"type": "function_call", "call_id": "call_1", "name": "f", "arguments": ""}
            opened_ms = block.pop(0).at_ms
        about = {"output_index": index, "item_id": "item_1"}
        events.append((opened_ms, {"type": "response.output_item.added", "item": item, **about}))
        events += [
            (each.at_ms, {"type": f"response.{names[kind]}.delta", "delta": each.text, **about}) for each in block
        ]
        done = {"type": f"response.{names[kind]}.done", "text": "".join(token.text for token in block), **about}
        events += [(events[-1][0], done), (events[-1][0], {"type": "response.output_item.done", "item": item, **about})]
    output, reasoning = counts or (len(tokens), reasoning_in(tokens))
    stated = {"input_tokens": PROMPT_TOKENS, "output_tokens": output, "total_tokens": PROMPT_TOKENS + output}
    stated |= {"input_tokens_details": {"cached_tokens": 512}, "output_tokens_details": {"reasoning_tokens": reasoning}}
    ended = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}, "usage": stated}
    return [*events, (events[-1][0] + 40, {"type": "response.incomplete", "response": opened | ended})]


def anthropic(tokens, prompt_tokens=PROMPT_TOKENS, counts=None):
    """The prompt's count comes in three parts at the start, and only the uncached part is repeated at the end."""
    read_tokens, written = prompt_tokens // 2, prompt_tokens // 4
    fresh = {"input_tokens": prompt_tokens - read_tokens - written}
    stated = fresh | {
        "cache_read_input_tokens": read_tokens,
        "cache_creation_input_tokens": written,
        "output_tokens": 1,
    }
    events = [(2, {"type": "message_start", "message": {"id": "msg_1", "content": [], "usage": stated}})]
    for index, kind, block in blocks(tokens):
        key = {"reasoning": "thinking", "answer": "text", "tool": "partial_json"}[kind]
        opened, opened_ms = {"type": key, key: ""}, events[-1][0]
        if kind == "tool":
            opened = {"type": "tool_use", "id": "toolu_1", "name": "f", "input": {}}
            opened_ms, block[0] = block[0].at_ms, Token(block[0].at_ms, "")
        events.append((opened_ms, {"type": "content_block_start", "index": index, "content_block": opened}))
        name = "input_json" if kind == "tool" else key
        deltas = [(token.at_ms, {"type": f"{name}_delta", key: token.text}) for token in block]
        if kind == "reasoning":
            deltas.append((block[-1].at_ms, {"type": "signature_delta", "signature": "signed"}))
        events += [(at_ms, {"type": "content_block_delta", "index": index, "delta": delta}) for at_ms, delta in deltas]
        events.append((events[-1][0], {"type": "content_block_stop", "index": index}))
    output, thinking = counts or (len(tokens), reasoning_in(tokens))
    stated = fresh | {"output_tokens": output, "output_tokens_details": {"thinking_tokens": thinking}}
    last = {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, "usage": stated}
    return [*events, (events[-1][0] + 40, last), (events[-1][0] + 40, {"type": "message_stop"})]


def api_of(events):
    types = {event.get("type") for _, event in events}
    return RESPONSES if "response.created" in types else MESSAGES if "message_start" in types else CHAT


DIALECTS = [
    *(stream, vllm, sglang, tgi, ollama, llama_cpp, litellm, azure, openrouter, mistral, groq, xai),
    *(anthropic_gateway, legacy_functions, custom_tools, no_finish_reason, responses, anthropic),
]


def with_keep_alives(events, rng):
    """Empty events while the prompt is read, and one after the end."""
    blank_call = {"tool_calls": [{"index": 0, "function": {"arguments": ""}}]}
    empty = rng.choice([{}, {"content": ""}, {"content": None}, {"content": []}, blank_call])
    keep_alive = chunk(empty) if api_of(events) is CHAT else {"type": "ping"}
    added = [(at_ms, keep_alive) for at_ms in rng.sample(range(150), rng.randint(1, 4))]
    return sorted([*events, *added, (events[-1][0] + 5, keep_alive)], key=lambda timed: timed[0])


def read(events, asked, rng=None, **options):
    """With `rng`, the framing is any that the standard for server-sent events allows, under any label."""
    ending, field, label, indent, between, opening = "\n", "data: ", "text/event-stream", None, "", ""
    if rng:
        ending, field = rng.choice(["\n", "\r\n", "\r"]), rng.choice(["data: ", "data:"])
        label, indent = rng.choice([label, "application/json", "text/plain"]), rng.choice([None, None, None, 1])
        between = rng.choice(["", ": keep-alive\n\n", "event: message\nid: 7\n", "retry: 9\ndata:\n\n"])
        opening = rng.choice(["", "", "\ufeff", "\n"])
    reply = Reply(True, asked, api=api_of(events), **options)
    reply.start_ns = START_NS
    reply.feed(f"HTTP/1.1 200 OK\r\ncontent-type: {label}\r\ntransfer-encoding: chunked\r\n\r\n".encode(), START_NS)
    for at_ms, event in [*events, (events[-1][0], None)]:
        lines = json.dumps(event, indent=indent, ensure_ascii=False).split("\n") if event else ["[DONE]"]
        text = opening + "".join(f"{field}{line}\n" for line in lines) + "\n" + between
        data, opening = text.replace("\n", ending).encode(), ""
        cut = rng.randrange(len(data)) if rng and rng.random() < 0.2 else 0
        for piece in filter(None, (data[:cut], data[cut:])):
            reply.feed(b"%x\r\n%b\r\n" % (len(piece), piece), START_NS + round(at_ms * 1e6))
    reply.feed(b"0\r\n\r\n", reply.now_ns)
    return reply


def stage_of(replies, asked, objectives=None, **workload):
    """The stage that these replies make, as answers to requests for `asked` tokens under ignore_eos."""
    load = {"warmup": "0s", "stages": [{"concurrency": 1, "duration": "60s"}]}
    workload = {"promptTokens": PROMPT_TOKENS, "outputTokens": asked, **workload}
    spec = {"targets": [{"name": "t", "url": "http://h"}], "load": load, "workload": workload}
    spec = parse_spec(spec | ({"objectives": objectives} if objectives else {}))
    planner = Planner(spec, InputData())
    stage_group, record_store = planner.stage_group(planner.stages(), 0), RecordStore(1)
    call = first_request(stage_group, stage_group.periods[1], 0, WorkerConfig(0, 1, [], False))
    if "ignore_eos" not in call.template.body:
        call.fields["ignore_eos"] = True
    batch = pack([SentRequest(call, reply, 1, 0, 0, (reply.now_ns - START_NS) / 1e9) for reply in replies])
    batch.health = {1: WorkerHealth(seconds=60)}
    record_store.add(0, batch)
    return analyse(GroupRun(spec, planner.stages(), stage_group, record_store), 1, [])
