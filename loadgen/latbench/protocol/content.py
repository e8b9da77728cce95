"""Tells the reasoning, the answer and the tool calls in a reply apart."""

import re
from collections import deque

from latbench.protocol.events import Delta

MAX_PIECES = 32
MAX_PIECE_CHARACTERS = 2048
_MAX_TAG_PIECES = 12  # how many events a thinking tag may be split over
_OPENING_TAG = re.compile(r"<(?:seed:)?(?:think|thinking|thought)>")
_CLOSING_TAG = re.compile(r"</(?:seed:)?(?:think|thinking|thought)>")
_END_OF_SENTENCE = re.compile(r"""[.!?。！？`][\s"'”)\]*_]*$""")  # noqa: RUF001


class ReplyContent:
    """Keeps what is needed to find the answer's start and to check the server's count against the text."""

    __slots__ = (
        "_is_thinking _tags_are_text called_tool first_piece inline_thinking is_answering pieces reasoned"
        " reasoning_bytes unopened_thinking"
    ).split()

    def __init__(self) -> None:
        self.pieces: deque[str] = deque(maxlen=MAX_PIECES)
        """The text of the latest events."""
        self.first_piece = ""
        self.reasoning_bytes = 0
        """The size of the reasoning that came in a field of its own."""
        self.is_answering = self.reasoned = self.called_tool = False
        self.inline_thinking = False
        """Whether reasoning came as plain text, as from a server with no reasoning parser."""
        self.unopened_thinking = False
        """Whether that text ended with a closing tag alone, because the chat template held the opening one."""
        self._is_thinking = False  # whether the text is between the thinking tags
        self._tags_are_text = False  # whether any further tag is part of the answer

    @property
    def ends_a_sentence(self) -> bool:
        return bool(_END_OF_SENTENCE.search("".join(self.pieces)[-16:]))

    def add(self, delta: Delta) -> bool:
        """Returns whether the delta holds anything. A closing tag can turn is_answering off again."""
        answer, reasoning, calls = delta.answer_text(), delta.reasoning_text(), delta.calls()
        if not (answer or reasoning or calls):
            return False
        piece = reasoning + answer
        for call in calls:
            piece += call.text
        if not self.pieces:
            self.first_piece = piece[:MAX_PIECE_CHARACTERS]
        if reasoning:
            self.reasoned = self._tags_are_text = True
            self.reasoning_bytes += len(reasoning.encode())
        if answer:
            self._add_text(answer)
        if calls:
            self.called_tool = self.is_answering = True
        self.pieces.append(piece[-MAX_PIECE_CHARACTERS:])
        return True

    def _add_text(self, text: str) -> None:
        if ">" in text and not self._tags_are_text:
            text = self._text_after_tags(text)
        # Models put blank lines between their reasoning and their answer.
        if not self._is_thinking and (text.strip() or not self.reasoned):
            self.is_answering = True

    def _text_after_tags(self, text: str) -> str:
        """Follows the thinking tags, which may be split over events. Returns the text that may be the answer."""
        recent = "".join(list(self.pieces)[-_MAX_TAG_PIECES:]) + text
        opening, closing = _OPENING_TAG.search(recent), _CLOSING_TAG.search(recent)
        closes_first = opening and closing and closing.start() < opening.start()
        if opening and not self._is_thinking and not closes_first:
            if len(self.pieces) > _MAX_TAG_PIECES or recent[: opening.start()].strip():
                self._tags_are_text = True  # the answer began before it, and only mentions the tag
                return text
            self._is_thinking = self.reasoned = self.inline_thinking = True
            self.is_answering = False
        if not closing:
            return text
        self.unopened_thinking = not self._is_thinking
        self.reasoned = self.inline_thinking = self._tags_are_text = True
        self._is_thinking = self.is_answering = False
        return recent[closing.end() :]
