"""Refuses a request's fields where they do not suit the API."""

from latbench.errors import BadInput
from latbench.plan.commands import RequestTemplate
from latbench.protocol.apis import Api

_INSTEAD = {
    "input": "use workload.dataset",
    "max_output_tokens": "set outputTokens",
    "previous_response_id": "set conversation.previousResponseId",
    "conversation": "set conversation.previousResponseId",
    "background": "a reply that is fetched later cannot be timed",
}


def check_fields(api: Api, template: RequestTemplate) -> None:
    body = template.body
    for field in api.reserved_fields:
        if body.get(field):
            raise BadInput(f"remove {field} from extraBody: {_INSTEAD[field]}")
    if template.stored_history and not api.continuation:
        raise BadInput(f"conversation.previousResponseId needs workload.api Responses, and it is {api.name}")
    if template.stored_history and body["store"] is False:
        raise BadInput("conversation.previousResponseId needs the server to store replies; remove store from extraBody")
    # Preflight sends the usual length, so it would not meet the server's refusal of the shorter ones.
    match body.get("thinking"), template.output_tokens:
        case {"budget_tokens": int(budget)}, [shortest, *_, longest] if shortest <= budget < longest:
            raise BadInput(
                f"outputTokens can be {shortest:,}, but the server needs more than thinking.budget_tokens"
                f" ({budget:,}); give the distribution a higher min"
            )
