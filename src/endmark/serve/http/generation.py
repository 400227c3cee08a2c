"""The routes that generate text, and those that show or count the prompt."""

from functools import partial
from typing import Any

from fastapi import FastAPI, Response

from endmark.backends.errors import EngineError
from endmark.serve.generate.dialects.dialect import Dialect
from endmark.serve.generate.dialects.messages import Messages
from endmark.serve.generate.dialects.messages_reply import MessagesReply
from endmark.serve.generate.dialects.responses import Responses
from endmark.serve.generate.dialects.responses_reply import ResponsesReply
from endmark.serve.generate.generator import Generator
from endmark.serve.http.responses import BARE, WITH_DONE, Framing, Streaming, respond, respond_or_stream
from endmark.serve.requests import Chat, Completion, Generation, Infill
from endmark.serve.session import Session

_STREAMS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}


def add_generation_routes(app: FastAPI, session: Session) -> None:
    generator = partial(session.service_for, Generator, "generate")
    streaming, served = partial(app.post, responses=_STREAMS), session.served

    def reply(request: Generation, result: Any, framing: Framing) -> Response:
        asked = request.sse_ping_interval
        options = Streaming(
            framing=framing,
            slots=served.engine.slot,
            ping_seconds=served.policy.sse_ping_interval if asked is None else asked,
            will_be_accepted=partial(generator().accepts, request) if isinstance(request, Chat) else None,
        )
        return respond_or_stream(result, options)

    async def reply_in(dialect: Dialect, chat: Chat) -> Response:
        framing = Framing(dialect=dialect)
        try:
            return reply(chat, await generator().chat_in(chat, dialect), framing)
        except EngineError as error:
            if not (chat.stream and dialect.refuses_in_a_stream(error)):
                raise
            return Response(framing.failure(error, is_mid_answer=False), media_type="text/event-stream")

    async def as_chat(request: Messages) -> Chat:
        # Claude Code always sends an effort, so one that the template does not know must not fail the request.
        takes_effort = await generator().takes_effort(request.effort)
        return request.as_chat(not served.engine.is_known_to_refuse_images, takes_effort)

    @streaming("/v1/chat/completions")
    @streaming("/chat/completions")
    async def chat(request: Chat) -> Response:
        return reply(request, await generator().chat(request), WITH_DONE)

    @streaming("/v1/responses")
    @streaming("/responses")
    async def responses(request: Responses) -> Response:
        return await reply_in(ResponsesReply(served.name, request), request.as_chat())

    @streaming("/v1/messages")
    async def messages(request: Messages) -> Response:
        return await reply_in(MessagesReply(served.name), await as_chat(request))

    @streaming("/v1/completions")
    async def completions(request: Completion) -> Response:
        return reply(request, await generator().complete(request, native=False), WITH_DONE)

    @streaming("/completion")
    @streaming("/completions")
    async def native_completion(request: Completion) -> Response:
        return reply(request, await generator().complete(request, native=True), BARE)

    @streaming("/infill")
    async def infill(request: Infill) -> Response:
        return reply(request, await generator().infill(request), BARE)

    @app.post("/apply-template")
    async def apply_template(request: Chat) -> Response:
        return respond({"prompt": await generator().chat_text(request)})

    @app.post("/v1/messages/count_tokens")
    async def count_messages(request: Messages) -> Response:
        length = await generator().chat_length(await as_chat(request), MessagesReply.names_stop_string)
        return respond({"input_tokens": length})

    @app.post("/v1/chat/completions/input_tokens")
    @app.post("/chat/completions/input_tokens")
    async def count_chat(request: Chat) -> Response:
        return respond({"object": "response.input_tokens", "input_tokens": await generator().chat_length(request)})

    @app.post("/v1/responses/input_tokens")
    @app.post("/responses/input_tokens")
    async def count_responses(request: Responses) -> Response:
        return await count_chat(request.as_chat())
