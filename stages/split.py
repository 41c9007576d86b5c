"""`split`: a record for each chunk of a text, counted in a model's tokens."""

from collections.abc import Callable, Iterator, Sequence

from ..protocol.errors import RequestError
from ..protocol.stages import SplitStage
from ..translation import Reply
from .cells import Cells, Record
from .columns import INTEGER, TEXT, TEXTS, Columns
from .records import Operation, Records

Spans = Callable[[str], Sequence[tuple[int, int]]]  # of a text's tokens, in characters
_MARGIN_TOKENS = 16  # at the end of a stretch, which may have been cut within a word
_USUAL_CHARACTERS = 5  # to a token


class Split(Operation[SplitStage]):
    kinds = ("generation", "embedding", "reward")

    def declare(self, columns: Columns) -> None:
        output = self.stage.output
        columns.read(self.stage.column, "column", TEXTS)
        columns.multiply(None)
        columns.add(output, TEXT)
        columns.add(f"{output}_start", INTEGER)
        columns.add(f"{output}_end", INTEGER)

    def check(self, max_n: int) -> None:
        if self.model and self.stage.tokens > (most := self.model.max_length):
            message = (
                f"chunks of {self.stage.tokens:,} tokens are more than the {most:,} that the model takes"
            )
            raise RequestError(message, param="tokens")

    def apply(self, row: Cells, records: Records, replies: Sequence[Reply]) -> Records:
        stage, output = self.stage, self.stage.output
        assert row.translator and self.model
        tokens = max(min(stage.tokens, self.model.max_length - row.translator.framing_tokens), 1)
        made: list[Record] = []
        for record in records:
            text = row.text(record, stage.column, "column")
            for start, end in chunks(
                text, row.translator.token_spans, tokens, min(stage.overlap, tokens - 1)
            ):
                row.check_records(len(made) + 1)
                row.count_text(end - start)
                made.append(
                    record | {output: text[start:end], f"{output}_start": start, f"{output}_end": end}
                )
        return made


def chunks(text: str, spans_of: Spans, tokens: int, overlap: int) -> Iterator[tuple[int, int]]:
    """They cover the text. Tokenized alone, each has at most `tokens`, unless it is one character.

    Only a stretch is tokenized at a time, since tokens take a hundred times their text's memory.
    """
    start, size = 0, _USUAL_CHARACTERS * (tokens + _MARGIN_TOKENS)
    while True:
        spans = spans_of(text[start : start + size])
        if len(spans) <= tokens + _MARGIN_TOKENS and start + size < len(text):
            size *= 2
            continue
        count = min(tokens, len(spans))
        end = len(text) if count == len(spans) else start + _boundary(spans, count)
        while count > 1 and end < len(text) and len(spans_of(text[start:end])) > tokens:
            count -= 1  # the end of a word that is cut may be spelled in more tokens
            end = start + _boundary(spans, count)
        yield start, end
        if end == len(text):
            return
        size = (end - start) * 5 // 4 + 2 * _USUAL_CHARACTERS * _MARGIN_TOKENS
        start += _boundary(spans, max(count - overlap, 1))


def _boundary(spans: Sequence[tuple[int, int]], count: int) -> int:
    """After so many tokens, and never within a character that several of them spell."""
    return max(min(spans[count - 1][1], spans[count][0]), 1)
