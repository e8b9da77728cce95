"""The APIs that latbench can measure. A row holds everything in which one API differs from another."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from latbench.datasets.rows import Content, Message, plain_text
from latbench.protocol import messages_api, pooling, responses_api
from latbench.protocol.chat_form import Fields as Fields
from latbench.protocol.chat_form import Reuse, chat_turn
from latbench.protocol.events import Delta, Event, decode_openai_event, decode_reply_id


def _bearer_headers(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


@dataclass(frozen=True)
class Api:
    name: str
    """As `workload.api` spells it."""
    path: str
    """The end of the URL, after the version."""
    request_body: Callable[[list[Message], Fields], Fields]
    """Takes the prompt as chat messages and the output limit, such as {"max_tokens": 100}."""
    limit_fields: tuple[str, ...]
    """The names that servers have for the output limit, in the order that preflight tries them."""
    optional_fields: Callable[[bool, Fields], list[Fields]]
    """The sets of optional fields that preflight tries, the fullest first and the empty one last.

    Takes whether replies are streamed, and the engine's extra stream options.
    """
    tokenize_body: Callable[[list[Message]], Fields]
    """The prompt as /tokenize takes it."""
    decode_event: Callable[[bytes], Event]
    """Reads one streamed event, or a whole reply that is not streamed. It raises one of `DECODE_ERRORS` if it cannot.

    This decides what counts as a token: whatever it puts in the event's `Delta`, as answer, reasoning or tool call.
    An API with events of another form translates them, with its usage and its finish reason.
    """
    next_turn: Callable[[list[Delta], Content], list[Message]]
    """The messages that a conversation grows by. Takes the deltas of the last reply and the user's next text."""
    max_common_prefix_tokens: int
    """How many tokens all prompts may begin with alike, so that they hit the prefix cache without a shared prefix."""
    translate: Callable[[Fields], Fields] = lambda body: body
    """Rewrites a whole body from the form of the chat API, in which datasets give their tools and formats."""
    mark_for_cache: Callable[[Fields, Reuse], None] | None = None
    """Where a provider caches only on request: marks in a translated body what is to be cached."""
    headers: Callable[[str | None], dict[str, str]] = _bearer_headers
    """The headers that each request needs. Takes the API key, if there is one."""
    reply_id: Callable[[bytes], str] = lambda data: decode_reply_id(data).id
    """Reads the server's id for the reply from the first event that has a choice."""
    continuation: Callable[[list[Message]], tuple[list[Message], Fields]] | None = None
    """Where the server can store a conversation: the messages that it lacks, and the field that names the rest."""
    check_outputs: Callable[[bytes, int, Fields], pooling.Checked] | None = None
    """For an API that generates no tokens: checks a whole reply.

    Also takes the number of inputs and the request's fields. Such an API has no output limit, so its `limit_fields`
    are the names that servers have for the inputs.
    """


def _chat_prompt(messages: list[Message]) -> Fields:
    return {"messages": messages}


def _text_prompt(messages: list[Message]) -> Fields:
    return {"prompt": plain_text(messages)}


def _openai_optional_fields(stream: bool, extra_stream_options: Fields) -> list[Fields]:
    """The least standard field is dropped first."""
    usage_choices: list[Fields] = []
    if stream and extra_stream_options:
        usage_choices.append({"stream_options": {"include_usage": True, **extra_stream_options}})
    if stream:
        usage_choices.append({"stream_options": {"include_usage": True}})
    usage_choices.append({})
    length_choices: list[Fields] = [{"ignore_eos": True}, {}]
    return [usage | length for usage in usage_choices for length in length_choices]


CHAT = Api(
    name="Chat",
    path="chat/completions",
    request_body=lambda messages, output_limit: output_limit | _chat_prompt(messages),
    limit_fields=("max_tokens", "max_completion_tokens"),
    optional_fields=_openai_optional_fields,
    tokenize_body=_chat_prompt,
    decode_event=decode_openai_event,
    next_turn=chat_turn,
    max_common_prefix_tokens=96,  # a chat template with a default system prompt
)
COMPLETIONS = Api(
    name="Completions",
    path="completions",
    request_body=lambda messages, output_limit: output_limit | _text_prompt(messages),
    limit_fields=("max_tokens",),
    optional_fields=_openai_optional_fields,
    tokenize_body=_text_prompt,
    decode_event=decode_openai_event,
    next_turn=chat_turn,
    max_common_prefix_tokens=4,  # the start-of-sequence token, and first words that are equal by chance
)
RESPONSES = replace(
    CHAT,
    name="Responses",
    path="responses",
    limit_fields=("max_output_tokens",),
    optional_fields=responses_api.optional_fields,
    decode_event=responses_api.decode_event,
    next_turn=responses_api.next_turn,
    translate=responses_api.translate,
    reply_id=responses_api.reply_id,
    continuation=responses_api.continuation,
)
MESSAGES = replace(
    CHAT,
    name="Messages",
    path="messages",
    limit_fields=("max_tokens",),
    optional_fields=messages_api.optional_fields,
    decode_event=messages_api.decode_event,
    next_turn=messages_api.next_turn,
    translate=messages_api.translate,
    mark_for_cache=messages_api.mark_for_cache,
    headers=messages_api.headers,
    reply_id=messages_api.reply_id,
)
EMBEDDINGS = replace(
    COMPLETIONS,
    name="Embeddings",
    path="embeddings",
    request_body=pooling.inputs_body,
    limit_fields=("input",),
    optional_fields=lambda stream, options: [{"encoding_format": "base64"}, {}],  # as OpenAI's client libraries ask
    check_outputs=pooling.check_embeddings,
)
RERANK = replace(
    COMPLETIONS,
    name="Rerank",
    path="rerank",
    request_body=pooling.rerank_body,
    limit_fields=("documents", "texts"),
    optional_fields=lambda stream, options: [{}],
    check_outputs=pooling.check_scores,
    max_common_prefix_tokens=96,  # a template, and the query that a request's documents share
)
APIS = {api.name: api for api in (CHAT, COMPLETIONS, RESPONSES, MESSAGES, EMBEDDINGS, RERANK)}
