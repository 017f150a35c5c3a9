"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Response

from tokenmill.frontend.speech.languages import LANGUAGE_NAMES
from tokenmill.frontend.types.arguments import renamed_fields
from tokenmill.frontend.types.transcription import Transcript
from tokenmill.server.apis.audio.schema import AudioReply, AudioRequest, TimedSegment
from tokenmill.server.apis.common.served import Served, ServedModel
from tokenmill.server.http.context import request_id
from tokenmill.server.http.errors import report_in_stream
from tokenmill.server.http.form import FormRoute, documented_form, parsed_form
from tokenmill.server.http.transport import DONE, EventStream, documented, event, json_response

_Task = Literal["transcribe", "translate"]
_Form = Annotated[AudioRequest, Depends(parsed_form)]
_REPLIES = documented(
    AudioReply, events="`transcript.text.delta`, and at the end `transcript.text.done`"
)
_BODY = documented_form(AudioRequest)

router = APIRouter(route_class=FormRoute)


@router.post("/v1/audio/transcriptions", responses=_REPLIES, openapi_extra=_BODY)
async def create_transcription(body: _Form, served: Served) -> Response:
    """The text of a recording of any length, in its own language."""
    return await _answer(served, body, "transcribe")


@router.post("/v1/audio/translations", responses=_REPLIES, openapi_extra=_BODY)
async def create_translation(body: _Form, served: Served) -> Response:
    """The same in English."""
    return await _answer(served, body, "translate")


async def _answer(served: ServedModel, body: AudioRequest, task: _Task) -> Response:
    served.check_name(body.model)
    with renamed_fields(audio="file", task="model", max_tokens="max_completion_tokens"):
        arguments = body.file, body.params(task), request_id()
        if body.stream:
            transcripts = served.llm.transcribe_stream(*arguments, priority=body.priority)
            await anext(transcripts)  # Any refusal comes here, before the status line.
            return EventStream(_events(transcripts))
        transcript = await served.llm.transcribe(*arguments, priority=body.priority)
    match body.response_format:
        case "text":
            return Response(transcript.text + "\n", media_type="text/plain")
        case "srt":
            return Response(transcript.as_srt(), media_type="text/plain")
        case "vtt":
            return Response(transcript.as_vtt(), media_type="text/vtt")
    seconds = math.ceil(transcript.duration)
    reply = AudioReply(text=transcript.text, usage={"type": "duration", "seconds": seconds})
    if body.response_format == "verbose_json":
        # In OpenAI's API, a translation's language is that of its text.
        reply["language"] = LANGUAGE_NAMES[(task == "transcribe" and transcript.language) or "en"]
        reply["task"], reply["duration"] = task, transcript.duration
        reply["segments"] = _segments(transcript)
    return json_response(reply)


def _segments(transcript: Transcript) -> list[TimedSegment]:
    return [
        TimedSegment(
            id=index,
            seek=segment.seek,
            start=segment.start,
            end=segment.end,
            text=segment.text,
            tokens=segment.token_ids,
            temperature=segment.temperature,
            avg_logprob=segment.avg_logprob,
            compression_ratio=segment.compression_ratio,
            no_speech_prob=segment.no_speech_prob,
        )
        for index, segment in enumerate(transcript.segments)
    ]


async def _events(transcripts: AsyncGenerator[Transcript, None]) -> AsyncGenerator[bytes, None]:
    sent = ""
    try:
        async with aclosing(transcripts):
            async for transcript in transcripts:
                if delta := transcript.text[len(sent) :]:
                    sent = transcript.text
                    yield event({"type": "transcript.text.delta", "delta": delta})
        yield event({"type": "transcript.text.done", "text": sent})
    except Exception as error:
        yield event(report_in_stream(error).for_openai())
    yield DONE
