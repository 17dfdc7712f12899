"""Turns a row in the form of transformers, OpenAI or ShareGPT into what a chat template takes."""

import copy
import json
from typing import Any, Literal, NamedTuple

from regkit import UserError, suggest
from regkit.components.datasets.metadata import NewRefusal

TrainOn = Literal["assistant", "last", "all"]
Messages = list[dict[str, Any]]
_TOOL_ROLES = ("tool", "function", "ipython")
_ROLES = ("system", "developer", "user", "assistant", *_TOOL_ROLES)
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function_response"], "tool"),
}
_LOSS_KEYS = {
    **dict.fromkeys(["weight", "loss", "loss_mask", "step_loss_mask"], True),
    **dict.fromkeys(["train", "training", "trainable"], True),
    "masked": False,
}
"""The keys by which trainers select turns, each with the value that puts a turn in the loss."""
_KNOWN_KEYS = {"role", "content", "tool_calls", "tool_call_id", "reasoning_content", *_LOSS_KEYS}
_CALL_KEYS = {"id", "index", "type", "function", "name", "arguments"}
_EMPTY: tuple[Any, ...] = (None, "", [], {})
_TEXT_PARTS = ("text", "input_text", "output_text")


class Conversation(NamedTuple):
    messages: Messages
    tools: Any
    options: dict[str, Any]
    """The row's own variables for the template."""
    unknown_keys: list[str]
    """The keys in messages that only the template could give a meaning."""

    def turns(self) -> list[int]:
        return [at for at, message in enumerate(self.messages) if message["role"] == "assistant"]

    def learned_turns(self, train_on: TrainOn) -> list[int]:
        chosen = self.turns()[-1:] if train_on == "last" else self.turns()
        return [at for at in chosen if all(_loss_flags(self.messages[at]).values())]

    def learned_text(self, train_on: TrainOn) -> str:
        chosen = range(len(self.messages)) if train_on == "all" else self.learned_turns(train_on)
        messages = [self.messages[at] for at in chosen]
        calls = [json.dumps(c, ensure_ascii=False) for each in messages for c in calls_in(each)]
        return "\n".join([*(each["content"] for each in messages), *calls])


class ConversationReader(NamedTuple):
    field: str
    ignored_keys: tuple[str, ...]
    train_on: TrainOn | None
    """None for prompts, of which nothing is learned."""

    def read(self, row: dict[str, Any], is_strict: bool) -> Conversation:
        row = self._present(row)
        is_sharegpt = self.field == "messages" and "messages" not in row
        found = (is_sharegpt and row.get("conversations")) or row.get(self.field)
        found = _parsed(found) if isinstance(found, str) and found.startswith("[") else found
        if not found or not isinstance(found, list) or not all(isinstance(m, dict) for m in found):
            hint = suggest(self.field, row)
            raise UserError(f"there is no list of messages in '{self.field}'. {hint}")
        found = list(map(self._present, found))
        if is_strict:
            contents = (m.get(key) for m in found for key in ("content", "value"))
            for content in (row.get("system"), row.get("system_prompt"), *contents):
                self._check_parts(content)
        messages = list(map(_standard_message, found))
        for call in (each for message in messages for each in _objects_of_calls(message)):
            for key in call.keys() & set(self.ignored_keys) - _CALL_KEYS:
                del call[key]
            if is_strict:
                _refuse_keys("a tool call", [key for key in call if key in _LOSS_KEYS], call)
        if row.get("functions") or any(each.get("function_call") for each in messages):
            raise UserError("chat templates know no function_call. Use tools and tool_calls.")
        for key in ("system", "system_prompt"):
            if row.get(key):
                messages = _with_system(messages, key, _text_of(row[key]), is_strict)
        for message in messages if is_strict and self.train_on else ():
            _check_loss_flags(message, self.train_on == "all")
        unknown = dict.fromkeys(key for each in messages for key in _unknown_keys(each))
        options = _parsed(row.get("chat_template_kwargs") or {})
        return Conversation(messages, _parsed(row.get("tools") or None), options, list(unknown))

    def _present(self, entries: dict[str, Any]) -> dict[str, Any]:
        """Drop nulls, which a table's export has for absent keys, as templates test for keys."""
        return {k: v for k, v in entries.items() if v is not None and k not in self.ignored_keys}

    def _check_parts(self, content: Any) -> None:
        """Refuse content parts that hold more than text, since only text reaches the template."""
        for part in content if isinstance(content, list) and _text_of(content) != content else ():
            if (kind := part.get("type") or "text") not in _TEXT_PARTS:
                raise NewRefusal(f"a part of a content has the type {kind!r}. Only text is read.")
            keys = [key for key in self._present(part) if key not in ("type", "text")]
            _refuse_keys("a part of a content", keys, part)


def _refuse_keys(what: str, keys: list[str], entries: dict[str, Any]) -> None:
    if keys := [key for key in keys if entries[key] not in _EMPTY]:
        raise NewRefusal(
            f"{what} has {' and '.join(map(repr, keys))}, which regkit does not read there. Only "
            "a whole message can be left out of the loss, by its own weight: 0. If nothing "
            f"depends on it, give the dataset ignore_keys: [{', '.join(keys)}]."
        )


def _objects_of_calls(message: dict[str, Any]) -> list[dict[str, Any]]:
    return [*(message.get("tool_calls") or ()), *calls_in(message)]


def with_key(messages: Messages, key: str, value: Any) -> Messages:
    """Return a copy with `key` set in each message and in the calls that have it. None drops it."""
    copies = copy.deepcopy(messages)
    for message in copies:
        calls = [each for each in _objects_of_calls(message) if key in each.keys() - _CALL_KEYS]
        for entries in (message, *calls):
            entries.pop(key, None)
            entries |= {} if value is None else {key: value}
    return copies


def with_arguments_as_text(messages: Messages) -> Messages:
    copies = copy.deepcopy(messages)
    for call in (each for message in copies for each in calls_in(message) if "arguments" in each):
        call["arguments"] = json.dumps(call["arguments"], ensure_ascii=False)
    return copies


def calls_in(message: dict[str, Any]) -> list[dict[str, Any]]:
    return [call.get("function", call) for call in message.get("tool_calls") or ()]


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _text_of(content: Any) -> Any:
    """Join OpenAI's list of parts, if all are text."""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        texts = [part.get("text") for part in content]
        return "".join(texts) if all(isinstance(text, str) for text in texts) else content
    return content


def _standard_message(message: dict[str, Any]) -> dict[str, Any]:
    if "role" not in message and "from" in message:
        speaker = message.pop("from")
        message["role"] = _SHAREGPT_ROLES.get(str(speaker).lower(), str(speaker).lower())
        if speaker == "function_call":
            calls = _parsed(message.pop("value"))
            calls = calls if isinstance(calls, list) else [calls]
            message["tool_calls"] = [{"type": "function", "function": each} for each in calls]
        elif "content" not in message:
            message["content"] = message.pop("value", None)
    if isinstance(message.get("role"), str):
        message["role"] = message["role"].strip().lower()
    if (role := message.get("role")) not in _ROLES:
        what = f"has the role {role!r}" if role else "has no 'role'"
        raise UserError(f"a message {what}. Give it content and a role: {', '.join(_ROLES)}.")
    if message.get("weight") not in (None, 0, 1):
        raise UserError(f"a message has the weight {message['weight']!r}. Use 0 or 1.")
    content = _text_of(message.get("content"))
    message["content"] = "" if content is None and message.get("tool_calls") else content
    if not isinstance(message["content"], str):
        raise UserError(f"a message of the {role} has no text in 'content'.")
    for call in calls_in(message):
        if isinstance(call.get("arguments"), str):
            call["arguments"] = json.loads(call["arguments"] or "{}")
    return message


def _with_system(messages: Messages, key: str, text: Any, is_strict: bool) -> Messages:
    own = [each["content"] for each in messages if each["role"] in ("system", "developer")]
    if isinstance(text, str) and not own:
        return [{"role": "system", "content": text}, *messages]
    if is_strict and text not in own:
        problem = "differs from its system message" if own else "is not text"
        raise NewRefusal(
            f"its '{key}' {problem}. Remove that key, or give the dataset ignore_keys: [{key}]."
        )
    return messages


def _loss_flags(message: dict[str, Any]) -> dict[str, bool]:
    """Return, for each loss key of the message, whether it puts the turn in the loss."""
    stated = (key for key in message if key in _LOSS_KEYS and message[key] in (0, 1))
    return {key: message[key] == _LOSS_KEYS[key] for key in stated}


def _check_loss_flags(message: dict[str, Any], learns_all: bool) -> None:
    choices, role = _loss_flags(message), message["role"]
    for key in filter(_LOSS_KEYS.__contains__, message):
        if key not in choices:
            raise NewRefusal(f"a message has {key}: {message[key]!r:.40}. Use 0, 1, true or false.")
        is_neutral = key == "weight" and choices[key]  # 1 is the default of every message
        if role != "assistant" and choices[key] != learns_all and not is_neutral:
            wish, other = ("leaves out", "assistant") if learns_all else ("learns", "all")
            raise NewRefusal(
                f"'{key}' {wish} a turn of the {role}, and only the assistant's turns can be "
                f"chosen. Remove the key from that message, or set train_on: {other}."
            )


def _unknown_keys(message: dict[str, Any]) -> list[str]:
    """List the unknown keys that have a value. A tool's `name` is known from its call."""
    known = _KNOWN_KEYS | ({"name"} if message["role"] in _TOOL_ROLES else set())
    levels = [(message, known), *((each, _CALL_KEYS) for each in _objects_of_calls(message))]
    return [k for own, usual in levels for k in own if k not in usual and own[k] not in _EMPTY]
