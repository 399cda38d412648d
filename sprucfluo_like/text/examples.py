"""What the stages that turn conversations into examples share: batching, tallies and located errors."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import IterDataPipe

from ..core.context import Context, Run, logger
from ..core.conversation import BadConversation, Conversation, checked_conversation
from ..core.cursor import BlockCursor, Cursor, State, starved
from ..core.errors import DataError, check_choice, check_int
from ..core.stage import Stage
from .encoders import BACKENDS, Encoder, check_tokenizer, make_encoder
from .unigram import ScoreKeeper

# A resume rebuilds a batch, so saved states count on both figures.
_BATCH_CONVERSATIONS, _BATCH_CHARACTERS = 256, 2**19
_MAX_FRUITLESS = 100_000


class Examples(NamedTuple):
    """What one conversation gave, and what was left out of it, by reason."""

    samples: list[Any]
    left_out: Mapping[str, int] = {}


Outcome = Examples | BadConversation


class ConversationStage(Stage):
    def __init__(self, source: IterDataPipe, tokenizer: Any, backend: str, on_error: str, max_errors: int) -> None:
        super().__init__(source)
        self.tokenizer = check_tokenizer(tokenizer)
        self._scores = ScoreKeeper(self.tokenizer)
        self.backend = check_choice("backend", backend, BACKENDS)
        self.skips = check_choice("on_error", on_error, ("raise", "skip")) == "skip"
        self.max_errors = check_int("max_errors", max_errors, 0)
        self.runs_user_code = not hasattr(self.tokenizer, "get_vocab")

    def encoder(self, run: Run) -> Encoder:
        key = ("encoder", id(self.tokenizer), self.backend)
        return run.shared(key, lambda: make_encoder(self.tokenizer, self.backend))

    def contents(self, run: Run) -> Any:
        return self.skips and self.max_errors + 1

    def examples(self, conversations: list[Conversation], context: Context) -> Iterator[Outcome]:
        """One outcome for each conversation, in order."""
        raise NotImplementedError

    def open(self, context: Context, state: State | None = None) -> Cursor:
        return _ExamplesCursor(self.open_source(context, state), self, context, state)


def _checked(item: Any) -> Conversation | BadConversation:
    try:
        if not isinstance(item, Mapping):
            return checked_conversation(item)
        if "messages" not in item:
            raise BadConversation("it has no 'messages'; use load_conversations, or .map(sf.as_conversation)")
        return checked_conversation(item["messages"], item.get("tools"))
    except BadConversation as error:
        return error


class _ExamplesCursor(BlockCursor):
    def __init__(self, source: Cursor, pipe: ConversationStage, context: Context, state: State | None) -> None:
        super().__init__(source, context, state)
        self._pipe, self._context = pipe, context
        self._counts: dict[str, int] = state["counts"] if state else {}
        self._fruitless = 0

    def _pull_block(self) -> Iterator[Any]:
        batch: list[tuple[Any, Conversation | BadConversation]] = []
        room, failure = _BATCH_CHARACTERS, None
        try:
            for item in self._source:
                batch.append((item, checked := _checked(item)))
                if isinstance(checked, Conversation):
                    room -= sum(len(message["content"]) for message in checked["messages"])
                if room <= 0 or len(batch) == _BATCH_CONVERSATIONS:
                    break
        except Exception as error:
            failure = error  # What came before it goes out first.
        if not batch:
            raise failure or StopIteration
        return self._hand_out(batch, failure)

    def _hand_out(self, batch: list[tuple[Any, Any]], failure: Exception | None) -> Iterator[Any]:
        good = [checked for _, checked in batch if isinstance(checked, Conversation)]
        outcomes = self._pipe.examples(good, self._context)
        for item, checked in batch:
            outcome = next(outcomes) if isinstance(checked, Conversation) else checked
            self.current = item  # For `trace`.
            if not self._rebuilding:  # The state's tallies already hold what a rebuild passes over.
                self._account(item, outcome)
            if isinstance(outcome, Examples):
                yield from outcome.samples
        if failure:
            raise failure

    def _account(self, item: Any, outcome: Outcome) -> None:
        pipe = self._pipe
        if isinstance(outcome, BadConversation):
            problem = f"{getattr(item, 'where', None) or f'the conversation {item!r:.120}'}: {outcome}"
            if not pipe.skips:
                raise DataError(f"{problem} ({pipe.stage}(on_error='skip') passes over it)")
            if self._counts.get("bad_conversations", 0) >= pipe.max_errors:
                raise DataError(f"{problem} (not skipped: max_errors={pipe.max_errors} is used up)")
            logger.warning("skipping a conversation: %s", problem)
            outcome = Examples([], {"bad_conversations": 1})
        for reason, count in outcome.left_out.items():
            self._counts = {**self._counts, reason: self._counts.get(reason, 0) + count}
        self._fruitless = 0 if outcome.samples else self._fruitless + 1
        if self._fruitless == _MAX_FRUITLESS and pipe.unbounded:
            raise starved(pipe.stage, self._fruitless)

    def state(self) -> State:
        return {**super().state(), "counts": self._counts}
