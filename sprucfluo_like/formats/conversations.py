"""The forms in which chat data comes, told apart record by record."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from ..core.conversation import (
    BadConversation,
    Conversation,
    Message,
    called_function,
    checked_conversation,
    is_plain,
    text_of,
)

_ROLE_NAMES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function": "tool",
    "ipython": "tool",
}

Record = Mapping[str, Any]


def _parsed(value: Any, what: str) -> Any:
    """CSV files, and many exports, hold nested values as JSON in a string."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise BadConversation(f"{what} must be JSON, and is {value!r:.60} ({error})") from None


def _objects(value: Any, key: str) -> list[Record]:
    entries = _parsed(value, repr(key))
    if not isinstance(entries, list) or not all(isinstance(entry, (dict, Mapping)) for entry in entries):
        raise BadConversation(f"{key!r} must be a list of objects, not {value!r:.60}")
    return entries


def _tool_call(call: Any) -> Any:
    """Templates print the arguments as JSON, so a string of them would come out quoted twice."""
    function = called_function(call)
    if not isinstance(function, Mapping):
        return call
    arguments = _parsed(function.get("arguments"), "a tool call's arguments")
    rest = {key: value for key, value in call.items() if value is not None and key not in ("name", "arguments")}
    return {"type": "function", **rest, "function": {**function, "arguments": {} if arguments is None else arguments}}


def _message(entry: Record) -> Message:
    message = dict(entry)
    if is_plain(message):
        return message
    speaker, value = message.pop("from", None), message.pop("value", None)
    role = speaker if message.get("role") is None else message["role"]
    content = value if message.get("content") is None else message["content"]
    calls = message.get("tool_calls") or message.pop("function_call", None)
    if role == "function_call":
        role, content, calls = "assistant", "", content
    message.update(role=_ROLE_NAMES.get(role, role) if isinstance(role, str) else role, content=content)
    if calls := _parsed(calls, "a tool call"):
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _messages(record: Record, key: str) -> list[Message]:
    return [_message(entry) for entry in _objects(record[key], key)]


def _round(question: Any, answer: Any, role: Any = "user") -> list[Message]:
    asked = _message({"role": role, "content": question})
    return [asked] if answer is None else [asked, {"role": "assistant", "content": answer}]


def _paragraph(record: Record, key: str) -> list[Message]:
    messages = []
    for number, entry in enumerate(_objects(record[key], key), 1):
        role = entry.get("role") or "user"
        if role != "system" and entry.get("a") is None:
            raise BadConversation(f"round {number} is unanswered; give it an 'a' or remove it")
        messages += _round(entry.get("q"), None if role == "system" else entry["a"], role)
    return messages


def _alpaca(record: Record, key: str) -> list[Message]:
    history = _parsed(record.get("history"), "'history'") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadConversation(f"'history' must be a list of [question, answer] pairs, not {history!r:.60}")
    parts = [text_of(record[name], repr(name)) for name in (key, "input") if record.get(name) is not None]
    rounds = [*history, ("\n\n".join(filter(None, parts)), _answer(record, "output"))]
    return [message for pair in rounds for message in _round(*pair)]


def _prompt(record: Record, key: str) -> list[Message]:
    def side(value: Any, role: str) -> list[Message]:
        listed = isinstance(value, list) and all(isinstance(one, Mapping) and "role" in one for one in value)
        return list(map(_message, value)) if listed and value else [{"role": role, "content": value}]

    # Answers inside the prompt are context, so they get no labels.
    context = [{**one, "weight": 0} if one["role"] == "assistant" else one for one in side(record[key], "user")]
    return context + side(_answer(record, "completion"), "assistant")


def _answer(record: Record, key: str) -> Any:
    if record.get(key) is None:
        raise BadConversation(f"the record is unanswered: it has no {key!r}")
    return record[key]


_FORMS: dict[str, Callable[[Record, str], list[Message]]] = {
    "messages": _messages,
    "conversations": _messages,
    "paragraph": _paragraph,
    "instruction": _alpaca,
    "prompt": _prompt,
}


def read_conversation(record: Any) -> Conversation:
    """Raises BadConversation."""
    if not isinstance(record, Mapping):
        raise BadConversation(f"the record must be an object, not {record!r:.60}")
    # A table has the columns of all its forms, empty where a row is in another.
    present = [key for key in _FORMS if record.get(key) is not None]
    if not present:
        raise BadConversation(
            f"the record has none of the keys {', '.join(map(repr, _FORMS))}; its keys are {list(record)!r:.300}"
        )
    key = next((key for key in present if record[key]), present[-1])
    messages = _FORMS[key](record, key)
    if record.get("system") and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": record["system"]})
    return checked_conversation(messages, _parsed(record.get("tools"), "'tools'"))
