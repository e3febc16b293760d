"""Writes the gRPC replies of the tasks that are not chat: vectors, scores, classes, transcripts."""

from collections.abc import Iterable

from llm_gateway.dialects.classify import ClassifyRequest
from llm_gateway.dialects.openai_audio import TranscriptionRequest
from llm_gateway.dialects.openai_embeddings import EmbeddingRequest
from llm_gateway.dialects.scoring import RerankRequest, ScoreRequest
from llm_gateway.rpc.generated import gateway_pb2 as pb
from llm_text import Delta, Segment


def embeddings(request: EmbeddingRequest, replies: list[Delta]) -> pb.Embeddings:
    return pb.Embeddings(vectors=[request.vector(reply).tobytes() for reply in replies])


def scores(request: ScoreRequest, replies: list[Delta]) -> pb.Scores:
    return _scores(enumerate(request.scores(replies)))


def ranking(request: RerankRequest, replies: list[Delta]) -> pb.Scores:
    return _scores(request.ranked(replies))


def classes(request: ClassifyRequest, replies: list[Delta]) -> pb.Classes:
    found = request.classes(replies)
    return pb.Classes(results=[pb.Classification(label=label, probs=p) for label, p in found])


def transcript(request: TranscriptionRequest, replies: list[Delta]) -> pb.Transcript:
    return transcript_of(request, request.transcription.segments)


def transcript_of(request: TranscriptionRequest, segments: Iterable[Segment]) -> pb.Transcript:
    """These segments, with what is known of the recording so far."""
    return pb.Transcript(
        segments=list(map(_segment, segments)),
        language=request.transcription.language,
        duration=request.transcription.duration,
    )


def _scores(scored: Iterable[tuple[int, float]]) -> pb.Scores:
    return pb.Scores(results=[pb.Scored(index=index, score=score) for index, score in scored])


def _segment(segment: Segment) -> pb.Segment:
    return pb.Segment(
        start=segment.start,
        end=segment.end,
        text=segment.text,
        avg_logprob=segment.avg_logprob,
        no_speech_prob=segment.no_speech_prob,
    )
