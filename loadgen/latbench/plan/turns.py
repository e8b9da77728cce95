"""Starts a conversation or a recorded session, and makes the turns that follow each reply."""

from dataclasses import replace
from hashlib import blake2b
from typing import NamedTuple

from latbench.datasets.steps import NO_SOURCE, Recording
from latbench.plan.commands import QUANTILE_COUNT, Quantiles
from latbench.plan.prompts import passage, question
from latbench.plan.requests import FRAMING_TOKENS, Request, next_request
from latbench.plan.session import Session, id_header
from latbench.protocol.events import assistant_message
from latbench.protocol.reply import Reply

# Odd and far apart, so that no two of these texts start alike.
_SALT_PER_STEP = 0x2545F4914F6D
_SUMMARY_SALT = 1 << 44


class Turn(NamedTuple):
    pause_s: float
    request: Request


def _draw(request: Request, purpose: str) -> int:
    """A random number that depends only on the seed, the turn and the purpose."""
    return int.from_bytes(blake2b(f"{request.seed} {request.turn} {purpose}".encode(), digest_size=4).digest())


def _drawn(table: Quantiles, request: Request, purpose: str) -> int:
    return table[_draw(request, purpose) % len(table)] if len(table) > 1 else table[0]


def _words(request: Request, tokens: float) -> int:
    return max(0, round(tokens / request.template.calibration.tokens_per_word))


class TurnMaker:
    def __init__(self, recording: Recording | None, prefix_salt: int) -> None:
        self._recording, self._prefix_salt = recording, prefix_salt

    def start(self, request: Request) -> list[Turn]:
        """The turns that wait for no reply. The first has no pause, and others come only from a recorded session."""
        template = request.template
        if (
            template.give_up_share
            and _draw(request, "patience") % QUANTILE_COUNT < template.give_up_share * QUANTILE_COUNT
        ):
            request.give_up_s = max(_drawn(template.give_up_ms, request, "give up"), 1) / 1e3
        if not template.turn_counts:
            return [Turn(0, request)]
        header = id_header(template.session_header, request.number)
        request.session = session = Session(header, request.messages, request.prompt_tokens)
        request.turns = min(request.turns, _drawn(template.turn_counts, request, "turns"))
        request.context_tokens = request.prompt_tokens
        if not (template.is_recorded and self._recording):
            return [Turn(0, request)]
        recorded = self._recording.sessions[request.seed % len(self._recording.sessions)]
        session.steps, session.first_step = self._recording.steps_of(recorded)[: request.turns], recorded.first_step
        session.first_messages = []
        request.turns = len(session.steps)
        for index, step in enumerate(session.steps):
            for earlier in step.after:
                session.waiting_for.setdefault(earlier, []).append(index)
        roots = [index for index, step in enumerate(session.steps) if not step.after]
        session.open_requests = len(roots)
        pauses_s = [session.steps[index].pause_s if index else 0 for index in roots]
        return [
            Turn(pause_s, self._recorded_request(request, session, index, pause_s))
            for index, pause_s in zip(roots, pauses_s, strict=True)
        ]

    def follow(self, request: Request, session: Session, reply: Reply, took_s: float) -> list[Turn]:
        """The turns that were waiting for this reply. If none is left, the request is marked as its session's last."""
        end_s = request.offset_s + took_s
        session.spans_s[request.turn] = request.offset_s, end_s
        session.uncertainty_ns += reply.setup_uncertainty_ns + reply.last_uncertainty_ns
        session.failed |= reply.error is not None
        if request.images and not request.turn and reply.usage:  # only the server knows what the images come to
            session.first_tokens = reply.usage.prompt_tokens or session.first_tokens
        if request.template.keeps_cookies:
            session.keep_cookies(reply.cookies)
        turns = []
        if session.steps and not session.failed:
            turns = self._recorded_turns(request, session, reply)
        elif request.turn + 1 < request.turns and not session.failed:
            pause_s = _drawn(request.template.think_ms, request, "pause") / 1e3
            turn = _compacted(_continued(request, reply), session)
            turn.offset_s = end_s + pause_s
            turns = [Turn(pause_s, turn)]
        session.open_requests += len(turns) - 1
        if not session.open_requests:
            request.ends_session = True
            session.first_messages = []
        return turns

    def _recorded_turns(self, request: Request, session: Session, reply: Reply) -> list[Turn]:
        turns = []
        for index in session.waiting_for.get(request.turn, []):
            step = session.steps[index]
            if not all(earlier in session.spans_s for earlier in step.after):
                continue
            offset_s = max(session.spans_s[earlier][1] for earlier in step.after) + step.pause_s
            if step.added_tokens:
                turn = _continued(request, reply, step.added_tokens)
                turn.output_tokens, turn.offset_s = step.output_tokens, offset_s
            else:
                turn = self._recorded_request(request, session, index, offset_s)
            turns.append(Turn(step.pause_s, turn))
        return turns

    def _recorded_request(self, request: Request, session: Session, index: int, offset_s: float) -> Request:
        step = session.steps[index]
        text_tokens = step.prompt_tokens - request.template.calibration.overhead_tokens
        text = self._recorded_text(request, session.first_step + index, max(_words(request, text_tokens), 1))
        return replace(
            request,
            messages=[{"role": "user", "content": text}],
            prompt_tokens=step.prompt_tokens,
            output_tokens=step.output_tokens,
            reusable_tokens=max(step.shared_tokens, step.common_tokens),
            turn=index,
            offset_s=offset_s,
        )

    def _recorded_text(self, request: Request, index: int, words: int) -> str:
        """Built from its end. Text that sessions have in common is always the same, and the rest is new each time."""
        assert self._recording
        pieces = []
        while words and index != NO_SOURCE:
            step = self._recording.steps[index]
            own_from = _words(request, step.shared_tokens)
            private_from = max(own_from, _words(request, step.common_tokens))
            for start, salt in ((private_from, request.number), (own_from, self._prefix_salt)):
                if words > start:
                    pieces.append(passage(salt + (index + 1) * _SALT_PER_STEP, words - start))
                    words = start
            index = step.source
        return " ".join(reversed(pieces))


def _continued(request: Request, reply: Reply, added_tokens: int | None = None) -> Request:
    """The next turn, with the server's own reply in its prompt."""
    counted_tokens = (reply.usage.prompt_tokens or 0) if reply.usage else 0
    # The last output token never went through the model, so it is not in the cache.
    cacheable_tokens = counted_tokens + reply.output_tokens - 1 if reply.usage else 0
    turn = next_request(request, reply.api, reply.parts or [], cacheable_tokens, added_tokens)
    earlier_tokens = (counted_tokens or request.context_tokens) + reply.output_tokens
    # Each tool call gets the whole of the new text as its result.
    calls = assistant_message(reply.parts or []).get("tool_calls", []) if reply.content.called_tool else []
    turn.context_tokens = earlier_tokens + max(len(calls), 1) * (turn.added_tokens + FRAMING_TOKENS)
    return turn


def _compacted(turn: Request, session: Session) -> Request:
    """Past the limit, a summary takes the place of everything between the first prompt and the new text."""
    template = turn.template
    if not template.compact_at_tokens or turn.context_tokens <= template.compact_at_tokens:
        return turn
    kept_tokens = session.first_tokens + turn.added_tokens + FRAMING_TOKENS
    summary_tokens = max(template.compact_to_tokens - kept_tokens, 1)
    number = turn.number + (turn.turn << 32)
    summary = passage(number + _SUMMARY_SALT, max(_words(turn, summary_tokens), 1))
    turn.messages = [
        *session.first_messages,
        {"role": "assistant", "content": summary},
        {"role": "user", "content": question(number, max(_words(turn, turn.added_tokens), 1))},
    ]
    turn.context_tokens, turn.reusable_tokens = kept_tokens + summary_tokens, session.first_tokens
    return turn
