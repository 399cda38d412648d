"""The one form of a conversation, which its readers and its tokenizers must agree on."""

from collections.abc import Mapping
from typing import Any

ROLES = ("system", "developer", "user", "assistant", "tool")
INSTRUCTING_ROLES = ("system", "developer")

Message = dict[str, Any]


class BadConversation(Exception):
    """What is wrong with one conversation. Whoever knows where it came from adds that."""


class Conversation(dict[str, Any]):
    """`{"messages": [...]}`, and "tools" if it has any.

    `where` is for error messages alone. It is no part of the dict, so it enters no hash or comparison.
    """

    where: str | None = None


def text_of(content: Any, what: str) -> str:
    """A text, a list of its lines, or a list of text parts, as one string."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise BadConversation(f"{what} is {content!r:.60}; it must be a string or a list of parts")
    if all(isinstance(line, str) for line in content):
        return "\n".join(content)
    for part in content:
        if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            raise BadConversation(f"{what} has a part of type {kind!r:.40}; only text can be tokenized, so remove it")
    return "".join(part["text"] for part in content)


def called_function(call: Any) -> Any:
    """A tool call's name and arguments, which may or may not be wrapped in "function"."""
    return (call.get("function") or call) if isinstance(call, Mapping) else None


def is_plain(message: Any) -> bool:
    """Whether it is a known role and a text, and nothing else, as nearly all are."""
    return (
        type(message) is dict
        and len(message) == 2
        and type(message.get("content")) is str
        and message.get("role") in ROLES
    )


def _checked_message(given: Any, number: int) -> Message:
    if is_plain(given) and given["content"] and not given["content"].isspace():
        return given
    if not isinstance(given, Mapping):
        raise BadConversation(f"message {number} is {given!r:.60}; it must be an object with 'role' and 'content'")
    # Tables give every message every column, and templates test for the keys.
    message = {key: value for key, value in given.items() if value is not None}
    role, calls = message.get("role"), message.pop("tool_calls", None)
    if role not in ROLES:
        raise BadConversation(f"message {number} has the unknown role {role!r:.40}; use one of {', '.join(ROLES)}")
    if calls:
        functions = map(called_function, calls) if isinstance(calls, list) else [None]
        if not all(isinstance(one, Mapping) and isinstance(one.get("name"), str) for one in functions):
            raise BadConversation(f"the tool_calls of message {number} must be a list of functions, each with a 'name'")
        message.setdefault("content", "")
        message["tool_calls"] = calls
    if type(message.get("content")) is not str:
        message["content"] = text_of(message.get("content"), f"the content of message {number}")
    if role == "assistant" and not calls and (not message["content"] or message["content"].isspace()):
        raise BadConversation(f"message {number} is an empty answer; fill it in or remove its round")
    return message


def checked_conversation(messages: Any, tools: Any = None) -> Conversation:
    """The conversation, with each content as a string. Raises BadConversation if it can't be trained on."""
    if not isinstance(messages, (list, tuple)):
        raise BadConversation(f"the messages must be a list, not {messages!r:.60}")
    checked = [_checked_message(message, number) for number, message in enumerate(messages, 1)]
    speakers = [message["role"] for message in checked if message["role"] not in INSTRUCTING_ROLES]
    if not speakers:
        raise BadConversation("the conversation is empty; it needs a question and an answer")
    if speakers[-1] != "assistant":
        raise BadConversation(f"the last {speakers[-1]} message is unanswered; add the answer or remove the message")
    if speakers.count("assistant") == len(checked):
        raise BadConversation("the conversation has answers alone; add the question")
    conversation = Conversation(messages=checked)
    if tools:
        if not isinstance(tools, list) or not all(isinstance(tool, Mapping) for tool in tools):
            raise BadConversation(f"the tools must be a list of JSON schemas, not {tools!r:.60}")
        conversation["tools"] = tools
    return conversation
