"""Where the answers are in a rendered conversation.

Nothing is searched for in the text, which may quote answers and role markers. The template is
rendered again with a placeholder for an answer, and what differs between the two is that answer.
"""

import contextlib
import re
from typing import Any, NamedTuple, TypeVar

from ..core.context import logger
from ..core.conversation import BadConversation, Message, called_function
from .template import ChatTemplate, describe

Span = tuple[int, int]
S = TypeVar("S", str, list[int])

_PLACEHOLDER = "Zq9Slot"
_THIN_SPACE = "\u2009"  # Put around a placeholder, it shows whether the template trims.
_SLOT = re.compile(f"({_THIN_SPACE}?){_PLACEHOLDER}([0-9]+)Z({_THIN_SPACE}?)")
_MARKER_LIKE = r"<[^<>\s]+>|\[[^\[\]\s]+\]"
_MAX_OUTLINES = 1024
_UNLOCATED = (
    "the answer in message {} can't be located in what the chat template renders; pass a chat_template= "
    "that prints each answer once, or that has {{% generation %}} around each"
)


def common_start(first: S, second: S) -> S:
    return first[: next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))]


class _Habits(NamedTuple):
    """What a template writes around any answer."""

    lead: str  # Between the generation prompt and the answer's words, such as an empty thought.
    closings: list[str]  # Each runs to the end of an end-of-turn token.

    def closing_length(self, after: str) -> int:
        return next((len(closing) for closing in self.closings if after.startswith(closing)), 0)


def _study(template: ChatTemplate, tools: Any) -> _Habits:
    render, tokenizer = template.render, template.tokenizer
    messages = [{"role": role, "content": _PLACEHOLDER} for role in ("user", "assistant") * 2]
    try:
        one = render(messages[:-2], tools)
    except BadConversation:  # It may insist on a system message.
        messages.insert(0, {"role": "system", "content": "system"})
        one = render(messages[:-2], tools)
    before, _, last = one.rpartition(_PLACEHOLDER)
    lead = after_question = between = ""
    with contextlib.suppress(BadConversation):
        prompt = render(messages[:-3], tools, prompt=True)
        shared = re.sub(r"<[^<>\s]*\Z", "", common_start(before, prompt))  # Not half of a marker.
        rest = before[len(shared) :]
        # Without a generation prompt, the rest may be the role's own header.
        if _PLACEHOLDER in shared and (not rest.strip() or prompt != render(messages[:-3], tools)):
            lead = rest
    with contextlib.suppress(BadConversation, ValueError):
        _, after_question, between, _, _ = render(messages, tools).split(_PLACEHOLDER)

    added = sorted((token for token in tokenizer.get_added_vocab() if token.strip() and token in one), key=len)
    marker = re.compile(rf"\s*(?:{'|'.join([*map(re.escape, reversed(added)), _MARKER_LIKE])})")
    eos, always = tokenizer.eos_token, common_start(last, between)
    closings = [always[: always.index(eos) + len(eos)]] if eos and eos in always else []
    if found := marker.match(last):
        # What follows a question and no earlier answer is the header of an answer to come.
        is_header = after_question.startswith(found[0]) and not between.startswith(found[0])
        if not is_header or found[0].strip() == eos:
            closings.append(found[0])
    # An earlier answer may close as a question does, with another token than the last answer.
    if (found := marker.match(after_question)) and between.startswith(found[0]):
        closings.append(found[0])
    if not closings and not template.has_markers(tools):
        logger.warning("the chat template for %s has no end-of-turn token to learn", describe(tokenizer))
    return _Habits(lead, closings)


class AnswerFinder:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._outlines: dict[tuple[str, ...], list[str] | None] = {}
        self._habits: dict[bool, _Habits] = {}  # With tools, a tokenizer may use another template.

    def spans(self, messages: list[Message], tools: Any, text: str, wanted: list[int]) -> list[Span]:
        """The characters of each wanted message's answer, with its end-of-turn token."""
        if bool(tools) not in self._habits:
            self._habits[bool(tools)] = _study(self._template, tools)
        # Where no end-of-turn token was recognized, the template's own markers know better.
        if not self._habits[bool(tools)].closings and (marked := self._by_markers(messages, tools, text, wanted)):
            return marked
        if not tools and (known := self._by_outline(messages, text)):
            with contextlib.suppress(KeyError):
                return [known[index] for index in wanted]
        try:
            return [
                self._checked(messages, tools, text, i, self._by_swapping(messages, tools, text, i)) for i in wanted
            ]
        except BadConversation:
            if marked := self._by_markers(messages, tools, text, wanted):
                return marked
            raise

    def _by_markers(self, messages: list[Message], tools: Any, text: str, wanted: list[int]) -> list[Span] | None:
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        marked = self._template.marked_spans(messages, tools)
        if marked is None or len(marked) != len(answers):
            return None
        return [self._checked(messages, tools, text, i, marked[answers.index(i)]) for i in wanted]

    def _checked(self, messages: list[Message], tools: Any, text: str, index: int, span: Span) -> Span:
        """An answer must hold its tool calls, and none of their results."""
        if "tool_calls" not in messages[index]:
            return span
        if not all(called_function(call)["name"] in text[slice(*span)] for call in messages[index]["tool_calls"]):
            raise BadConversation(
                f"the chat template leaves out the tool call in message {index + 1}; "
                "pass a chat_template= that prints tool calls"
            )
        other_results = [
            {**one, "content": _PLACEHOLDER + one["content"]} if at > index and one["role"] == "tool" else one
            for at, one in enumerate(messages)
        ]
        if not self._template.render(other_results, tools).startswith(text[: span[1]]):
            raise BadConversation(
                f"the chat template prints a tool's result inside message {index + 1}, where it would get labels; "
                "pass a chat_template= that has {% generation %} around each answer alone"
            )
        return span

    def _outline(self, roles: tuple[str, ...]) -> list[str] | None:
        """Fixed text, then for each slot: the space before, its message's number, the space after, fixed text."""
        if roles not in self._outlines:
            if len(self._outlines) == _MAX_OUTLINES:
                self._outlines.clear()
            slots = [
                {"role": role, "content": f"{_THIN_SPACE}{_PLACEHOLDER}{index}Z{_THIN_SPACE}"}
                for index, role in enumerate(roles)
            ]
            self._outlines[roles] = None
            with contextlib.suppress(BadConversation):
                parts = _SLOT.split(self._template.render(slots))
                answers = [index for index in map(int, parts[2::4]) if roles[index] == "assistant"]
                if len(answers) == len(set(answers)):
                    self._outlines[roles] = parts
        return self._outlines[roles]

    def _by_outline(self, messages: list[Message], text: str) -> dict[int, Span] | None:
        """The quick way: fills in the outline of these roles, and counts only if that gives the very text."""
        parts = self._outline(tuple([message["role"] for message in messages]))
        if parts is None:
            return None
        filled, spans, at = [parts[0]], {}, len(parts[0])
        for slot in range(1, len(parts), 4):
            keeps_left, number, keeps_right, after = parts[slot : slot + 4]
            message = messages[int(number)]
            content = message["content"] if keeps_left else message["content"].lstrip()
            content = content if keeps_right else content.rstrip()
            if message["role"] == "assistant" and "tool_calls" not in message:
                spans[int(number)] = (at, at + len(content) + self._habits[False].closing_length(after))
            filled += (content, after)
            at += len(content) + len(after)
        return spans if "".join(filled) == text else None

    def _by_swapping(self, messages: list[Message], tools: Any, text: str, index: int) -> Span:
        span = self._swapped_span(messages, tools, text, index)
        if span is None and index + 1 < len(messages):
            # Later messages can depend on this one, as a tool's result does on the call.
            head = self._template.render(messages[: index + 1], tools)
            span = self._swapped_span(messages[: index + 1], tools, head, index)
            span = span if span and text.startswith(head[: span[1]]) else None
        if span is None:
            raise BadConversation(_UNLOCATED.format(index + 1))
        return span

    def _swapped_span(self, messages: list[Message], tools: Any, text: str, index: int) -> Span | None:
        placeholder = _PLACEHOLDER
        while placeholder in text:
            placeholder += "x"
        swapped = [*messages[:index], {"role": "assistant", "content": placeholder}, *messages[index + 1 :]]
        try:
            before, after = self._template.render(swapped, tools).split(placeholder)
        except (BadConversation, ValueError):
            return None
        habits = self._habits[bool(tools)]
        if not text.startswith(before):  # Its reasoning or its tool call begins where the lead does.
            before = before.removesuffix(habits.lead)
        closing = habits.closing_length(after)
        start, stop = len(before), len(text) - len(after) + closing
        return (start, stop) if start < stop and text.startswith(before) and text.endswith(after[closing:]) else None
